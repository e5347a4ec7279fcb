//! The round trip of an `AsyncConnection` that spins, as the other rows do.

use std::cell::Cell;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use anyhow::{Context as _, Result, ensure};
use bareverbs::asynch::{AsyncConnection, AsyncNode};
use bareverbs::{Buffer, Error, Options};
use bareverbs_hal::Instant;
use bareverbs_host_tests::bench::Harness;
use futures_util::future::{join, maybe_done, try_join};

use super::{MESSAGES, PATIENCE, Pair, Wire};
use crate::host::Host;
use crate::instructions::TURNS;

type Task<'a> = Pin<&'a mut dyn Future<Output = Result<(), Error>>>;

/// Sends each message back, and keeps the first byte of the last.
async fn echo(
    connection: &AsyncConnection<Host>,
    first: Buffer,
    seen: &Cell<(u64, u8)>,
) -> Result<(), Error> {
    let mut message = Some(first);
    while let Some(buffer) = message {
        if let Some(spare) = connection.send(buffer).await?.into_buffer() {
            connection.post_receive(spare)?;
        }
        message = connection.receive().await?.into_buffer();
        seen.set((
            seen.get().0 + 1,
            message.as_ref().map_or(0, |bytes| bytes[0]),
        ));
    }
    Ok(())
}

/// False if the task has ended, which only a failure makes it do.
#[inline(never)]
fn measured_round_trip_async(node: &AsyncNode<Host>, task: Task<'_>, now: Instant) -> bool {
    node.with(|node| node.poll(now));
    task.poll(&mut Context::from_waker(Waker::noop()))
        .is_pending()
}

/// Runs both nodes until `future` ends.
fn block_on<T>(
    wire: &mut Wire,
    nodes: &[AsyncNode<Host>; 2],
    future: impl Future<Output = Result<T, Error>>,
) -> Result<T> {
    let [client, server] = nodes.each_ref().map(|node| node.run(async |_| {}));
    let (mut running, mut future) = (pin!(maybe_done(join(client, server))), pin!(future));
    let context = &mut Context::from_waker(Waker::noop());
    let outcome = wire.sim.run_until(PATIENCE, |_| {
        _ = running.as_mut().poll(context);
        let outcome = future.as_mut().poll(context);
        wire.relay.before_waiting();
        match outcome {
            Poll::Ready(outcome) => Some(outcome),
            Poll::Pending => None,
        }
    });
    Ok(outcome.context("the nodes did not get there")??)
}

pub(super) fn run(pair: Pair) -> Result<()> {
    let address = pair.address()?;
    let Pair {
        nodes: [client, mut server],
        listener,
        mut wire,
    } = pair;
    server.stop_listening(listener)?;
    let nodes = [AsyncNode::new(client)?, AsyncNode::new(server)?];
    let (listener, options) = (nodes[1].listen(address)?, Options::new());
    let ends = block_on(&mut wire, &nodes, async {
        let ends = [
            nodes[0].open(&options).await?,
            nodes[1].open(&options).await?,
        ];
        let accepting = async { ends[1].accept(&listener.request().await?, b"").await };
        try_join(ends[0].connect(address, b""), accepting).await?;
        Ok(ends)
    })?;

    let seen = [Cell::default(), Cell::default()];
    let mut tasks = Vec::new();
    for (side, end) in ends.iter().enumerate() {
        end.spin(u32::MAX);
        let buffer = || nodes[side].buffer(MESSAGES[side].len());
        end.post_receive(buffer()?)?;
        end.post_receive(buffer()?)?;
        let mut first = buffer()?;
        first.set(&MESSAGES[side])?;
        let mut task = Box::pin(echo(end, first, &seen[side]));
        ensure!(
            task.as_mut()
                .poll(&mut Context::from_waker(Waker::noop()))
                .is_pending()
        );
        tasks.push(task);
    }
    for _ in 0..TURNS / 2 {
        let now = wire.deliver();
        for (node, task) in nodes.iter().zip(&mut tasks) {
            ensure!(
                measured_round_trip_async(node, task.as_mut(), now),
                "a turn failed"
            );
        }
    }
    let expected = MESSAGES.map(|message| (TURNS / 2, message[0]));
    ensure!(
        seen.each_ref().map(Cell::get) == expected,
        "a turn was missed, or a message has changed"
    );
    drop(tasks);
    block_on(
        &mut wire,
        &nodes,
        try_join(nodes[0].shutdown(), nodes[1].shutdown()),
    )
    .map(drop)
}
