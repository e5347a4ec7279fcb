//! One XRC connection delivers to several shared receive queues. The domain that they are in is
//! local to the receiver, so the sender needs only their numbers, which come as private data.
//! `linux/xrc_peer.c` is either half as a Linux process.

use std::time::Duration;

use bareverbs::driver::SrqNumber;
use bareverbs::driver::queue::{SetOptions, SrqOptions};
use bareverbs::hal::Platform;
use bareverbs::{Address, Config, Error, Failure, Node, Options, Request, Stage, Transport};
use bareverbs_sim::{CardType, Simulation};

const TIMEOUT: Duration = Duration::from_secs(30);
const MESSAGES: [&[u8]; 3] = [b"for the first", b"for the second", b"for a stranger"];

/// Returns how each send ended.
fn sender(platform: impl Platform, receiver: Address) -> Result<Vec<Result<(), Failure>>, Error> {
    let mut node = Node::start(platform, &Config::new())?;
    node.wait_active(TIMEOUT)?;
    let mut connection = node.open(&Options::xrc_initiator())?;
    node.connect(&connection, receiver, b"")?;
    node.wait_connected(&connection, TIMEOUT)?;

    let numbers = node
        .private_data(&connection, Stage::Opening)
        .as_chunks()
        .0
        .to_vec();
    let mut outcomes = Vec::new();
    for (message, number) in MESSAGES.into_iter().zip(numbers) {
        connection.post(Request::send(message).srq(SrqNumber::new(u32::from_be_bytes(number))))?;
        outcomes.push(
            node.wait_for(TIMEOUT, "a send", |_| Ok(connection.poll()))?
                .status(),
        );
    }
    node.shutdown()?;
    Ok(outcomes)
}

/// Returns each message that arrived, with the tag of its queue.
fn receiver(platform: impl Platform, address: Address) -> Result<Vec<(u32, Vec<u8>)>, Error> {
    let mut node = Node::start(platform, &Config::new().subnet_manager(true))?;
    let listener = node.listen_for(address, Transport::Xrc, 1)?;
    let request = node.wait_request(listener, TIMEOUT)?;

    let device = node.device_mut();
    let (ours, other, pd) = (
        device.create_xrc_domain()?,
        device.create_xrc_domain()?,
        device.create_pd()?,
    );
    let pending = device.create_queue_set(&SetOptions::new().qps(0).srqs(3))?;
    let mut set = node.wait(pending)?;
    let mut numbers = Vec::new();
    for (tag, domain) in (1..).zip([&ours, &ours, &other]) {
        let options = SrqOptions::new(4).xrc(domain).tag(tag);
        let pending = node.device_mut().create_srq(&mut set, &pd, &options)?;
        let srq = node.wait(pending)?;
        set.receive_shared(srq, 0, node.buffer(64)?)?;
        numbers.extend(srq.number().get().to_be_bytes());
    }

    let target = node.open(&Options::xrc_target(&ours))?;
    node.accept(&request, &target, &numbers)?;
    node.wait_closed(&target, TIMEOUT)?;
    let completions = std::iter::from_fn(|| set.poll());
    Ok(completions
        .filter_map(|done| Some((done.tag(), done.buffer()?.to_vec())))
        .collect())
}

fn run() -> Result<String, Error> {
    let sim = Simulation::new(1);
    let cards = [(); 2].map(|()| sim.add_card(CardType::ConnectX3));
    sim.connect(&cards[0], &cards[1]);
    let address = Address::gid(cards[1].gid(1).into(), 7471);
    let (sent, received) = sim.run_both(
        || sender(cards[0].platform(), address),
        || receiver(cards[1].platform(), address),
    );
    let arrivals = received?
        .into_iter()
        .map(|(tag, bytes)| format!("queue {tag} got \"{}\"\n", bytes.escape_ascii()));
    let failures = sent?
        .into_iter()
        .filter_map(Result::err)
        .map(|failure| format!("a send failed: {failure}\n"));
    Ok(arrivals.chain(failures).collect())
}

fn main() -> Result<(), Error> {
    print!("{}", run()?);
    Ok(())
}

#[test]
fn the_queues_of_the_domain_get_their_messages_and_the_other_refuses() {
    let refusal = Failure::RemoteInvalidRequest;
    let expected = format!(
        "queue 1 got \"for the first\"\nqueue 2 got \"for the second\"\na send failed: {refusal}\n"
    );
    assert_eq!(run(), Ok(expected));
}
