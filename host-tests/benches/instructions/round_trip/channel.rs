//! The round trip of a `Channel`, with its credits and its copies.

use anyhow::{Context, Result, ensure};
use bareverbs::{Channel, ChannelOptions, Node, Received};
use bareverbs_hal::Instant;

use super::{MESSAGES, Pair};
use crate::host::Host;

/// None if anything was missing, or has failed.
#[inline(never)]
fn measured_round_trip_channel(
    node: &mut Node<Host>,
    channel: &mut Channel<Host>,
    now: Instant,
) -> Option<()> {
    node.poll(now);
    let Ok(Some(Received::Message(message))) = channel.receive() else {
        return None;
    };
    let message: [u8; 64] = message.try_into().ok()?;
    channel.send(&message).ok()
}

pub(super) fn run(mut pair: Pair) -> Result<()> {
    let nodes = pair.nodes.each_mut();
    let [client, server] = nodes.map(|node| Channel::open(node, &ChannelOptions::new()));
    let (mut ends, address) = ([client?, server?], pair.address()?);
    ends[0].connect(&mut pair.nodes[0], address)?;
    let request = pair.request()?;
    ends[1].accept(&mut pair.nodes[1], &request)?;
    pair.settle(ends.each_ref().map(Into::into))?;

    for (end, message) in ends.iter_mut().zip(MESSAGES) {
        end.send(&message)?;
    }
    pair.take_turns(|side, node, now| {
        measured_round_trip_channel(node, &mut ends[side], now).context("a turn failed")
    })?;
    for (end, expected) in ends.iter_mut().rev().zip(MESSAGES) {
        let is_same = matches!(end.receive()?, Some(Received::Message(last)) if last == expected);
        ensure!(is_same, "a message has changed");
    }
    drop(ends);
    pair.shut_down()
}
