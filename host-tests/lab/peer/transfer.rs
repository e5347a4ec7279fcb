//! A read, a write and a send in each direction, as `transport/examples/linux/peer.c` describes.

use std::io::Write;

use anyhow::{Context, Result, ensure};
use bareverbs::{Access, Buffer, Options, RemoteSlice, Transport};

use crate::{Endpoint, Node, Role, TIMEOUT};

const LENGTH: usize = 10_000;
/// The private data is this many zeros, then the exposed memory, then the greeting.
const LEADING_ZEROS: usize = 4;
const GREETING: &[u8] = b"hello from bareverbs";

fn pattern(of_listener: bool) -> Vec<u8> {
    let byte = |index: usize| (index % 251) as u8 + 1 + u8::from(of_listener);
    (0..LENGTH).map(byte).collect()
}

pub(crate) fn run(node: &mut Node, endpoint: Endpoint, out: &mut impl Write) -> Result<()> {
    let listens = endpoint.role == Role::Listen;
    let (mine, theirs) = (pattern(listens), pattern(!listens));
    let filled = |node: &mut Node, len| -> Result<Buffer> {
        let mut buffer = node.buffer(len)?;
        buffer[..LENGTH].copy_from_slice(&mine);
        Ok(buffer)
    };
    let mut connection = node.open(&Options::new())?;
    connection.receive(node.buffer(LENGTH)?)?;
    let memory = filled(node, 2 * LENGTH)?;
    let rights = Access::REMOTE_READ | Access::REMOTE_WRITE;
    let exposing = node.device_mut().expose(connection.pd(), memory, rights)?;
    let exposed = node.wait(exposing)?;

    let hello = [
        &[0; LEADING_ZEROS][..],
        &exposed.remote().to_bytes(),
        GREETING,
    ]
    .concat();
    let hello = endpoint.establish(node, &connection, Transport::Rc, &hello, out)?;
    let (remote, greeting) = hello[LEADING_ZEROS..].split_at(RemoteSlice::WIRE_LEN);
    let greeting = greeting.split(|&byte| byte == 0).next().unwrap_or_default();
    writeln!(out, "greeting: {}", greeting.escape_ascii())?;
    let remote = RemoteSlice::from_bytes(remote);
    let half = |index: u64| remote?.slice(index * LENGTH as u64, LENGTH as u64);
    let (source, sink) = half(0)
        .zip(half(1))
        .context("the peer exposes too little")?;

    connection.read(node.buffer(LENGTH)?, source)?;
    connection.write(filled(node, LENGTH)?, sink)?;
    connection.send(filled(node, LENGTH)?)?;
    // The peer's message may complete at any point among our three requests.
    let mut completions = Vec::new();
    for _ in ["receive", "read", "write", "send"] {
        completions.push(connection.wait(node, TIMEOUT)?);
    }
    let first = |is_receive| {
        let completion = completions.iter().find(|it| it.is_receive() == is_receive);
        completion
            .and_then(|it| it.buffer())
            .context("a buffer did not come back")
    };
    let mut written = vec![0; LENGTH];
    exposed.read(LENGTH, &mut written)?;
    for (operation, data) in [
        ("read", &first(false)?[..]),
        ("send", first(true)?),
        ("write", &written),
    ] {
        ensure!(data == theirs, "{operation}: the data is wrong");
        writeln!(out, "{operation}: {LENGTH} bytes correct")?;
    }
    endpoint.hang_up(node, &connection)
}
