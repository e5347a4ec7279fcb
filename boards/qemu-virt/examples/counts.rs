//! Times posts and polls on a queue pair that is its own peer. Under QEMU's `-icount shift=0` a
//! nanosecond is an instruction.

#![no_std]
#![no_main]

use core::time::Duration;

use bareverbs::driver::Mtu;
use bareverbs::driver::queue::{Path, QpOptions, Route, SetOptions};
use bareverbs::loopback::{LID, PortInfo};
use bareverbs::{Buffer, Config, Error, Node, NodeState, PortNumber, PortState, Request};
use bareverbs_qemu_virt::{Card, card, entry, or_exit};
use static_cell::StaticCell;

const PORT: PortNumber = PortNumber::One;
const MESSAGE: [u8; 64] = [0x5a; 64];
/// The requests that are timed together, since the clock ticks only every 16 ns.
const BATCH: usize = 32;
/// Several times round each ring.
const BATCHES: usize = 16;
const PATIENCE: Duration = Duration::from_secs(60);

static TABLES: StaticCell<[u8; 128 << 10]> = StaticCell::new();

entry!(main);

fn main() {
    let mut started = Node::start(card(TABLES.uninit().as_mut()), &Config::minimal());
    or_exit(count(or_exit(started.as_mut())));
}

/// Gives the port a LID, by which it reaches itself without a link.
fn address_port(node: &mut Node<Card>) -> Result<(), Error> {
    let is_running = |node: &mut Node<_>| Ok((node.state() == NodeState::Running).then_some(()));
    node.wait_for(PATIENCE, "the card to start", is_running)?;
    let asked = PortInfo::get(node.device_mut(), PORT)?;
    let info = PortInfo::parse(node.wait(asked)?)?;
    let told = info.set_lid(node.device_mut(), PORT, PortState::NoLink)?;
    node.wait(told).map(drop)
}

/// Adds the nanoseconds that `work` takes to `total`.
fn time<T>(node: &mut Node<Card>, total: &mut u64, work: impl FnOnce(&mut Node<Card>) -> T) -> T {
    let start = node.now();
    let outcome = work(node);
    *total += node.now().as_nanos() - start.as_nanos();
    outcome
}

fn count(node: &mut Node<Card>) -> Result<(), Error> {
    address_port(node)?;
    let depth = BATCH as u32;
    let options = QpOptions::reliable().send_depth(depth).receive_depth(depth);
    let pd = node.device_mut().create_pd()?;
    let set = (node.device_mut()).create_queue_set(&SetOptions::for_qps(1, &options))?;
    let mut set = node.wait(set)?;
    let qp = node.device_mut().create_qp(&mut set, &pd, &options)?;
    let qp = node.wait(qp)?;
    let route = Route::new(Path::infiniband(PORT, LID), qp.number(), Mtu::Bytes1024);
    let connected = node.device_mut().connect_qp(qp, &route)?;
    node.wait(connected)?;
    let memory = node.buffer(2 * BATCH * MESSAGE.len())?;
    let mut buffers: heapless::Vec<Buffer, { 2 * BATCH }> =
        memory.into_chunks(MESSAGE.len())?.collect();

    let [mut receive, mut send, mut poll, mut idle] = [0; 4];
    for _ in 0..BATCHES {
        for (index, buffer) in buffers.iter_mut().enumerate() {
            buffer.set(if index < BATCH { &MESSAGE } else { &[0; 64] })?;
        }
        time(node, &mut receive, |_| {
            let mut sinks = core::iter::from_fn(|| buffers.pop()).take(BATCH);
            sinks.try_for_each(|sink| set.receive(qp, 0, sink))
        })?;
        time(node, &mut send, |_| {
            let mut sources = core::iter::from_fn(|| buffers.pop());
            sources.try_for_each(|source| set.post(qp, Request::send(source)))
        })?;
        node.wait_for(PATIENCE, "the completions", |_| {
            Ok((set.entries_waiting() == 2 * depth).then_some(()))
        })?;
        time(node, &mut poll, |_| {
            while let Some(completion) = set.poll() {
                completion.status()?;
                _ = completion.into_buffer().map(|buffer| buffers.push(buffer));
            }
            Ok::<_, Error>(())
        })?;
        assert!(buffers.is_full() && buffers.iter().all(|buffer| **buffer == MESSAGE));

        let now = node.wait_for(PATIENCE, "a rest", |node| {
            let now = node.now();
            node.poll(now);
            Ok(node.device().idle_until(now).map(|_| now))
        })?;
        node.poll(now);
        time(node, &mut idle, |node| {
            (0..BATCH).for_each(|_| _ = core::hint::black_box(&mut *node).poll(now));
        });
    }
    let each = |total| total / (BATCH * BATCHES) as u64;
    defmt::info!(
        "nanoseconds: receive={=u64} send={=u64} poll={=u64} idle={=u64}",
        each(receive),
        each(send),
        each(poll) / 2,
        each(idle)
    );
    Ok(())
}
