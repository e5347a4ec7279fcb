//! The round trip of an `AsyncConnection` that spins, as the other rows do.

use std::cell::Cell;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use anyhow::{Context as _, Result, ensure};
use bareverbs::asynch::{AsyncConnection, AsyncNode};
use bareverbs::{Buffer, Error, Options};
use bareverbs_hal::Instant;
use bareverbs_host_tests::bench::Harness;
use futures_util::future::{FutureExt, join, maybe_done, try_join};

use super::{MESSAGES, PATIENCE, Pair, Wire};
use crate::host::Host;
use crate::instructions::TURNS;

type Task<'a> = Pin<&'a mut dyn Future<Output = Result<(), Error>>>;

type Turn = fn(&AsyncNode<Host>, Task<'_>, Instant) -> bool;

/// Sends each message back, and keeps the first byte of the last.
async fn echo(
    connection: &AsyncConnection<Host>,
    mut message: Buffer,
    seen: &Cell<u8>,
) -> Result<(), Error> {
    while let Some(spare) = connection.send(message).await?.into_buffer() {
        connection.post_receive(spare)?;
        let Some(next) = connection.receive().await?.into_buffer() else {
            break;
        };
        message = next;
        seen.set(message[0]);
    }
    Ok(())
}

/// False if the task has ended, which only a failure makes it do.
#[inline(always)]
fn turn(node: &AsyncNode<Host>, task: Task<'_>, now: Instant) -> bool {
    node.with(|node| node.poll(now));
    task.poll(&mut Context::from_waker(Waker::noop()))
        .is_pending()
}

#[inline(never)]
fn measured_round_trip_async(node: &AsyncNode<Host>, task: Task<'_>, now: Instant) -> bool {
    turn(node, task, now)
}

/// The other way round, or the compiler would make one function of the two.
#[inline(never)]
fn measured_round_trip_async_crossing(
    node: &AsyncNode<Host>,
    task: Task<'_>,
    now: Instant,
) -> bool {
    !turn(node, task, now)
}

/// Each side's send completes before the answer to it comes.
pub(super) fn in_turn(pair: Pair) -> Result<()> {
    run(pair, measured_round_trip_async, false)
}

/// Each message overtakes the completion of a send, and waits for its task to get to it.
pub(super) fn crossing(pair: Pair) -> Result<()> {
    run(
        pair,
        |node, task, now| !measured_round_trip_async_crossing(node, task, now),
        true,
    )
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

fn run(pair: Pair, measured: Turn, is_crossing: bool) -> Result<()> {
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
        for _ in 0..2 {
            end.post_receive(nodes[side].buffer(MESSAGES[side].len())?)?;
        }
    }
    for (side, end) in ends.iter().enumerate() {
        let mut first = nodes[side].buffer(MESSAGES[side].len())?;
        first.set(&MESSAGES[side])?;
        if side == 1 && !is_crossing {
            wire.deliver();
            let arrived = end.receive().now_or_never().context("nothing has come")??;
            first = arrived.into_buffer().context("it has no buffer")?;
        }
        let mut task = Box::pin(echo(end, first, &seen[side]));
        ensure!(turn(&nodes[side], task.as_mut(), wire.sim.now()));
        tasks.push(task);
    }
    let mut now = wire.sim.now();
    for index in 0..TURNS as usize {
        let side = index % 2;
        if side == 0 || !is_crossing {
            now = wire.deliver();
        }
        ensure!(
            measured(&nodes[side], tasks[side].as_mut(), now),
            "a turn failed"
        );
        let author = usize::from(is_crossing) * ((side + index / 2 + 1) % 2);
        ensure!(
            seen[side].take() == MESSAGES[author][0],
            "a turn was missed, or a message has changed"
        );
    }
    drop(tasks);
    block_on(
        &mut wire,
        &nodes,
        try_join(nodes[0].shutdown(), nodes[1].shutdown()),
    )
    .map(drop)
}
