//! One XRC connection and four SRQs, as `transport/examples/linux/xrc_peer.c` describes.

use std::io::Write;

use anyhow::{Context, Result, bail, ensure};
use bareverbs::driver::SrqNumber;
use bareverbs::driver::queue::{SetOptions, SrqOptions};
use bareverbs::{Failure, Options, Request, Transport};

use crate::{Endpoint, Node, Role, TIMEOUT};

/// The SRQs of the connection's domain. One more, the last, is of another.
const OWN_QUEUES: usize = 3;
const NUMBER_BYTES: usize = 4;

pub(crate) fn run(node: &mut Node, endpoint: Endpoint, out: &mut impl Write) -> Result<()> {
    match endpoint.role {
        Role::Listen => be_target(node, endpoint, out),
        Role::Connect => be_initiator(node, endpoint, out),
    }
}

fn be_target(node: &mut Node, endpoint: Endpoint, out: &mut impl Write) -> Result<()> {
    let device = node.device_mut();
    let (domain, foreign) = (device.create_xrc_domain()?, device.create_xrc_domain()?);
    let pd = device.create_pd()?;
    let creating = device.create_queue_set(&SetOptions::new().srqs(OWN_QUEUES as u32 + 1))?;
    let mut queues = node.wait(creating)?;
    let mut numbers = Vec::new();
    for (id, domain) in (0..).zip([&domain; OWN_QUEUES].into_iter().chain([&foreign])) {
        let options = SrqOptions::new(1).xrc(domain);
        let creating = node.device_mut().create_srq(&mut queues, &pd, &options)?;
        let srq = node.wait(creating)?;
        queues.receive_shared(srq, id, node.buffer(NUMBER_BYTES)?)?;
        numbers.push(srq.number().get().to_be_bytes());
    }

    let connection = node.open(&Options::xrc_target(&domain))?;
    endpoint.establish(
        node,
        &connection,
        Transport::Xrc,
        numbers.as_flattened(),
        out,
    )?;
    for (id, number) in (0..).zip(&numbers[..OWN_QUEUES]) {
        let completion = node.wait_for(TIMEOUT, "a message", |_| Ok(queues.poll()))?;
        completion.status()?;
        let arrived = completion.buffer().is_some_and(|it| it[..] == number[..]);
        ensure!(
            arrived && completion.id() == id,
            "message {id} reached the wrong SRQ"
        );
        writeln!(out, "SRQ {:#x}: delivered", u32::from_be_bytes(*number))?;
    }
    // The refusal breaks the connection, before or after the initiator hangs up.
    node.wait_closed(&connection, TIMEOUT)?;
    ensure!(
        queues.poll().is_none(),
        "a message reached the SRQ of another domain"
    );
    Ok(writeln!(out, "foreign SRQ: untouched")?)
}

fn be_initiator(node: &mut Node, endpoint: Endpoint, out: &mut impl Write) -> Result<()> {
    let mut connection = node.open(&Options::xrc_initiator())?;
    let reply = endpoint.establish(node, &connection, Transport::Xrc, b"", out)?;
    let numbers = reply.as_chunks::<NUMBER_BYTES>().0.get(..=OWN_QUEUES);
    for (index, &bytes) in numbers
        .context("the reply is too short")?
        .iter()
        .enumerate()
    {
        let number = u32::from_be_bytes(bytes);
        connection
            .post(Request::send(&bytes).srq(SrqNumber::new(number)))
            .map_err(bareverbs::Error::from)?;
        let completion = node.wait_for(TIMEOUT, "a completion", |_| Ok(connection.poll()))?;
        match (index, completion.status()) {
            (..OWN_QUEUES, Ok(())) => writeln!(out, "SRQ {number:#x}: delivered")?,
            (
                OWN_QUEUES,
                Err(failure @ (Failure::RemoteInvalidRequest | Failure::RemoteAccess)),
            ) => {
                writeln!(out, "foreign SRQ: refused ({failure})")?;
            }
            (_, status) => bail!("the send to SRQ {number:#x} ended with {status:?}"),
        }
    }
    node.wait_closed(&connection, TIMEOUT)?;
    Ok(())
}
