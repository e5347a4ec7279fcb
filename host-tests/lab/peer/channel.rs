//! Echoes over a channel, small and large, as `transport/examples/linux/channel.c` describes.

use std::io::Write;

use anyhow::{Result, bail, ensure};
use bareverbs::{ChannelOptions, Received, Transport};
use bareverbs_hal::vfio::Vfio;

use crate::{Endpoint, Node, Role, TIMEOUT};

type Channel = bareverbs::Channel<Vfio>;

const LENGTHS: [usize; 6] = [0, 1, 100, 4096, 4097, 100_000];
const MESSAGES: usize = 48;

pub(crate) fn run(node: &mut Node, endpoint: Endpoint, out: &mut impl Write) -> Result<()> {
    // Another window than the C half's.
    let mut channel = Channel::open(node, &ChannelOptions::new().window(3))?;
    if endpoint.role == Role::Listen {
        endpoint.answer(node, Transport::Rc, out, |node, request| {
            Ok(channel.accept(node, request)?)
        })?;
        let mut count = 0;
        while let Some(message) = receive(node, &mut channel)? {
            send(node, &mut channel, &message)?;
            count += 1;
        }
        channel.wait(node, TIMEOUT, |channel| channel.finish().map(Some))?;
        writeln!(out, "echoed {count} messages")?;
    } else {
        channel.connect(node, endpoint.address)?;
        for (number, len) in LENGTHS.into_iter().cycle().take(MESSAGES).enumerate() {
            let message: Vec<u8> = (0..len).map(|index| (index * 5 + number) as u8).collect();
            send(node, &mut channel, &message)?;
            ensure!(
                receive(node, &mut channel)? == Some(message),
                "message {number} came back changed"
            );
        }
        channel.wait(node, TIMEOUT, |channel| channel.finish().map(Some))?;
        ensure!(
            receive(node, &mut channel)?.is_none(),
            "the peer sent a message too many"
        );
        writeln!(out, "{MESSAGES} messages came back whole")?;
        node.disconnect(&channel, b"")?;
    }
    node.wait_closed(&channel, TIMEOUT)?;
    Ok(())
}

fn send(node: &mut Node, channel: &mut Channel, message: &[u8]) -> Result<()> {
    if message.len() <= channel.max_message() {
        return Ok(channel.wait(node, TIMEOUT, |channel| channel.send(message).map(Some))?);
    }
    let mut buffer = node.buffer(message.len())?;
    buffer.copy_from_slice(message);
    let publishing = node.device_mut().publish(channel.pd(), &buffer.freeze())?;
    let region = node.wait(publishing)?;
    channel.wait(node, TIMEOUT, |channel| {
        channel.offer(region.remote()).map(Some)
    })?;
    Ok(channel.wait(node, TIMEOUT, |channel| {
        Ok(channel.is_flushed()?.then_some(()))
    })?)
}

fn receive(node: &mut Node, channel: &mut Channel) -> Result<Option<Vec<u8>>> {
    loop {
        match channel.wait_receive(node, TIMEOUT)? {
            Received::Message(message) => return Ok(Some(message.to_vec())),
            Received::Offer(len) => channel
                .fetch(node.buffer(len)?)
                .map_err(|refused| refused.error)?,
            Received::Fetched(message) => return Ok(Some(message.to_vec())),
            Received::End => return Ok(None),
            other => bail!("the channel gave {other:?}"),
        }
    }
}
