//! Lets a peer write straight into another device's memory, which `ibv_reg_mr` refuses.
//!
//!     device_memory PCI_ADDRESS /sys/bus/pci/devices/0000:00:05.0/resource2
//!
//! The peer is `transport/examples/linux/peer.c`, run as `peer connect gid OUR_GID 7471`.

use std::fs::File;
use std::ptr::NonNull;
use std::time::Duration;

use anyhow::{Context, Result};
use bareverbs::hal::vfio::Vfio;
use bareverbs::{Access, Address, Config, Gid, Node, Options, RemoteSlice};
use memmap2::MmapOptions;

const WAIT: Duration = Duration::from_secs(120);
const PORT: u16 = 7471;
/// The peer reads this much from the start of our memory, and writes as much after it.
const LEN: usize = 10_000;
/// The private data of either side has this many zeros, then its memory.
const ZEROS: usize = 4;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [address, path] = &arguments[..] else {
        anyhow::bail!("usage: device_memory PCI_ADDRESS FILE")
    };
    let file = File::options()
        .read(true)
        .write(true)
        .open(path)
        .context(path.clone())?;
    // It is declared before the node, so it is unmapped after the card has stopped.
    let mapping = MmapOptions::new().len(2 * LEN).map_raw(&file)?;
    let start = NonNull::new(mapping.as_mut_ptr()).context("the mapping is at zero")?;
    let pattern: Vec<u8> = (2..=252).cycle().take(LEN).collect();
    for (index, &byte) in pattern.iter().enumerate() {
        // SAFETY: inside the mapping.
        unsafe { start.add(index).write_volatile(byte) };
    }

    let config = Config::minimal().subnet_manager(true);
    let mut node = Node::start(Vfio::open(address.parse()?, config.dma_bytes())?, &config)?;
    let port = node.wait_active(WAIT)?;
    let mut connection = node.open(&Options::new())?;
    let (memory, access) = (
        NonNull::slice_from_raw_parts(start, 2 * LEN),
        Access::REMOTE_READ | Access::REMOTE_WRITE,
    );
    // SAFETY: the mapping outlives the node, and no reference covers it.
    let pending = unsafe {
        node.device_mut()
            .register_memory(connection.pd(), memory, access)?
    };
    let region = node.wait(pending)?;

    let listener = node.listen(Address::gid(Gid::UNSPECIFIED, PORT))?;
    println!("listening on: {}", node.port(port)?.gid);
    let request = node.wait_request(listener, WAIT)?;
    let sink = RemoteSlice::from_bytes(&request.private_data()[ZEROS..])
        .and_then(|theirs| theirs.slice(LEN as u64, LEN as u64))
        .context("the peer's memory is too small")?;
    let ours = [&[0; ZEROS][..], &region.remote().to_bytes()].concat();
    connection
        .receive(node.buffer(LEN)?)
        .map_err(|refused| refused.error)?;
    node.accept(&request, &connection, &ours)?;
    node.wait_connected(&connection, WAIT)?;

    // The peer's message follows its write. It expects the same of us.
    connection.wait(&mut node, WAIT)?;
    println!("the peer's write has landed in {path}");
    let mut bytes = node.buffer(LEN)?;
    bytes.copy_from_slice(&pattern);
    let bytes = bytes.freeze();
    connection
        .write(bytes.clone(), sink)
        .and_then(|()| connection.send(bytes))
        .map_err(|refused| refused.error)?;
    node.wait_closed(&connection, WAIT)?;
    Ok(node.shutdown()?)
}
