//! The round trip of a `Connection`.

use anyhow::{Context, Result, ensure};
use bareverbs::{Connection, Node, Options};
use bareverbs_hal::Instant;

use super::{MESSAGES, Pair};
use crate::host::Host;

/// None if anything was missing, or has failed.
#[inline(never)]
fn measured_round_trip(
    node: &mut Node<Host>,
    connection: &mut Connection<Host>,
    now: Instant,
) -> Option<()> {
    node.poll(now);
    for _ in 0..2 {
        let completion = connection.poll()?;
        completion.status().ok()?;
        match completion.is_receive() {
            true => connection.send(completion.into_buffer()?).ok()?,
            false => connection.receive(completion.into_buffer()?).ok()?,
        }
    }
    Some(())
}

pub(super) fn run(mut pair: Pair) -> Result<()> {
    let [client, server] = pair.nodes.each_mut().map(|node| {
        let mut connection = node.open(&Options::new())?;
        for _ in 0..2 {
            connection.receive(node.buffer(MESSAGES[0].len())?)?;
        }
        anyhow::Ok(connection)
    });
    let (mut ends, address) = ([client?, server?], pair.address()?);
    pair.nodes[0].connect(&ends[0], address, b"")?;
    let request = pair.request()?;
    pair.nodes[1].accept(&request, &ends[1], b"")?;
    pair.settle(ends.each_ref().map(Into::into))?;

    for side in 0..2 {
        let mut message = pair.nodes[side].buffer(MESSAGES[side].len())?;
        message.set(&MESSAGES[side])?;
        ends[side].send(message)?;
    }
    pair.take_turns(|side, node, now| {
        measured_round_trip(node, &mut ends[side], now).context("a turn failed")
    })?;
    for (end, expected) in ends.iter_mut().rev().zip(MESSAGES) {
        let last = std::iter::from_fn(|| end.poll()).find(|it| it.is_receive());
        let last = last.and_then(|it| it.into_buffer());
        ensure!(last.as_deref() == Some(&expected), "a message has changed");
    }
    drop(ends);
    pair.shut_down()
}
