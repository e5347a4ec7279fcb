//! XRC with a Linux process: first as the target of `xrc_peer connect`, then as the initiator
//! towards `xrc_peer listen` on the same host. `transport/examples/linux/xrc_peer.c` has the protocol.

#![no_std]
#![no_main]

use core::time::Duration;

use bareverbs::driver::SrqNumber;
use bareverbs::driver::queue::{SetOptions, SrqOptions};
use bareverbs::{Address, Error, Gid, Node, Options, Request, Stage, Transport};
use bareverbs_qemu_virt::{Card, card, entry, or_exit, programs};
use defmt::{Display2Format, info};
use static_cell::StaticCell;

const WAIT: Duration = Duration::from_secs(300);
const TARGET_PORT: u16 = 7472;
const PEER_PORT: u16 = 7473;
/// The last queue is in another domain, and must be out of the peer's reach.
const QUEUES: usize = 4;
const OWN_QUEUES: usize = QUEUES - 1;

static TABLES: StaticCell<[u8; 128 << 10]> = StaticCell::new();

entry!(main);

fn main() {
    let mut node = programs::node(card(TABLES.uninit().as_mut()));
    let peer = or_exit(be_target(&mut node));
    or_exit(be_initiator(&mut node, peer).and_then(|()| node.shutdown()));
}

fn be_target(node: &mut Node<Card>) -> Result<Gid, Error> {
    let port = node.wait_active(WAIT)?;
    let device = node.device_mut();
    let (pd, own, foreign) = (
        device.create_pd()?,
        device.create_xrc_domain()?,
        device.create_xrc_domain()?,
    );
    let pending = device.create_queue_set(&SetOptions::new().srqs(QUEUES as u32))?;
    let mut set = node.wait(pending)?;
    let mut numbers = [[0; 4]; QUEUES];
    for (index, number) in numbers.iter_mut().enumerate() {
        let options = SrqOptions::new(1).xrc(if index < OWN_QUEUES { &own } else { &foreign });
        let pending = node.device_mut().create_srq(&mut set, &pd, &options)?;
        let queue = node.wait(pending)?;
        set.receive_shared(queue, index as u64, node.buffer(number.len())?)?;
        *number = queue.number().get().to_be_bytes();
    }

    let listener = node.listen_for(
        Address::gid(Gid::UNSPECIFIED, TARGET_PORT),
        Transport::Xrc,
        1,
    )?;
    info!("listening on: {}", Display2Format(&node.port(port)?.gid));
    let request = node.wait_request(listener, WAIT)?;
    let connection = node.open(&Options::xrc_target(&own))?;
    node.accept(&request, &connection, numbers.as_flattened())?;
    for number in &numbers[..OWN_QUEUES] {
        let message = node.wait_for(WAIT, "a message", |_| Ok(set.poll()))?;
        let intact = message.buffer().is_some_and(|bytes| **bytes == *number)
            && numbers[message.id() as usize] == *number;
        or_exit(
            intact
                .then_some(())
                .ok_or("a message reached the wrong queue"),
        );
        info!("SRQ {=u32:#x}: received", u32::from_be_bytes(*number));
    }
    node.wait_closed(&connection, WAIT)?;
    or_exit(set.poll().map_or(Ok(()), |_| {
        Err("a message reached the queue of another domain")
    }));
    Ok(request.peer_gid())
}

fn be_initiator(node: &mut Node<Card>, peer: Gid) -> Result<(), Error> {
    let mut connection = node.open(&Options::xrc_initiator())?;
    node.connect(&connection, Address::gid(peer, PEER_PORT), &[])?;
    node.wait_connected(&connection, WAIT)?;
    for index in 0..OWN_QUEUES {
        let number = node
            .private_data(&connection, Stage::Opening)
            .as_chunks::<4>()
            .0[index];
        connection.post(Request::send(&number).srq(SrqNumber::new(u32::from_be_bytes(number))))?;
        connection.wait(node, WAIT)?;
        info!("SRQ {=u32:#x}: delivered", u32::from_be_bytes(number));
    }
    node.disconnect(&connection, &[])?;
    node.wait_closed(&connection, WAIT).map(drop)
}
