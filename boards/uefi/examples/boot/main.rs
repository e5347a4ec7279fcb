//! Boots from a remote disk, over NVMe/RDMA or iSER: shows it to the firmware, starts the loader on
//! it, and stops the card when the operating system takes over.

#![no_std]
#![no_main]

#[path = "../common/mod.rs"]
mod common;
mod options;
mod remote;

use core::time::Duration;

use bareverbs::Node;
use bareverbs_storage::{Chap, Options};
use bareverbs_uefi::{Stick, Uefi};
use heapless::{String, format};
use uefi::proto::device_path::DevicePath;
use uefi::{Status, boot, println};

use self::common::{Reported, complain, find_card, read_options, read_text};
use self::options::BootOptions;
use self::remote::Remote;

/// For the disk's queues, and the buffer through which the loader's data passes.
const BUFFER_BYTES: usize = 2 << 20;
/// Well within the time that a subnet manager waits for an answer.
const TICK: Duration = Duration::from_millis(10);
/// So that a long wait says what it is for.
const LONGEST_ATTEMPT: Duration = Duration::from_secs(30);

#[uefi::entry]
fn main() -> Status {
    common::main(run)
}

fn run() -> Result<Status, Reported> {
    let mut options = BootOptions::new();
    let mut stick = Stick::open().ok();
    read_options(stick.as_mut(), &mut options)?;
    let disk_options = disk_options(&options, stick)?;
    let url = options.url.as_ref();
    let url = url
        .ok_or("no disk is named: put its URL, such as nvme+rdma://10.0.0.1/NQN/1, in a file called exactly bareverbs.txt")
        .map_err(complain)?;
    let name: String<320> = format!("{url}").map_err(complain)?;
    let address = options.card.address(None).map_err(complain)?;

    let (place, handle) = find_card()?;
    let version = env!("CARGO_PKG_VERSION");
    println!("bareverbs {version} on UEFI, at {address} on {place}, opening {url}");
    // No other driver runs now, so an owner could only be one that died before a warm reboot.
    let config = options.card.managing(options.card.config()).take_over(true);
    let card = Uefi::open(handle, config.dma_bytes() + BUFFER_BYTES).map_err(complain)?;
    let mut node = Node::start(card, &config).map_err(complain)?;
    node.add_address(address).map_err(complain)?;
    let (remote, geometry) = Remote::connect(&mut node, url, &disk_options, options.timeout)?;
    println!(
        "{} blocks of {} bytes",
        geometry.blocks, geometry.block_size
    );

    let booted = bareverbs_uefi::resident(TICK, &|| remote.tick(), &|| remote.stop(), || {
        let start = |disk: &DevicePath| start_loader(disk, options.loader());
        bareverbs_uefi::publish(handle, &name, geometry, &remote, start)
    });
    remote.stop();
    println!("the card is shut down");
    booted.flatten().map_err(|error| {
        let status = error.status();
        complain(format_args!(
            "the firmware does not take the disk: {status}"
        ))
    })?
}

/// The stick is given up here, for the loader to use.
fn disk_options(options: &BootOptions, mut stick: Option<Stick>) -> Result<Options, Reported> {
    let mut connection = bareverbs::Options::new().port(options.card.port);
    if let Some(pkey) = options.card.pkey {
        connection = connection.partition(pkey);
    }
    let mut disk = Options::new()
        .connection(connection)
        .timeout(options.timeout.min(LONGEST_ATTEMPT))
        .reconnect_time(options.timeout);
    if let Some(name) = &options.host_name {
        disk = disk.host_name(name.clone());
    }
    match (&options.chap_user, &options.secret_file) {
        (None, None) => Ok(disk),
        (Some(user), Some(file)) => {
            let text = read_text(stick.as_mut(), file)?;
            let text = text.ok_or_else(|| complain(format_args!("there is no file {file}")))?;
            let secret = Chap::secret_in(&text);
            let secret = secret.map_err(|why| complain(format_args!("{file}: {why}")))?;
            Ok(disk.chap(Chap::new(user, secret).map_err(complain)?))
        }
        _ => Err(complain("CHAP needs both --chap-user and --secret-file")),
    }
}

/// Returns only if the loader gives up, or is told to.
fn start_loader(disk: &DevicePath, file: &str) -> Result<Status, Reported> {
    let loader = bareverbs_uefi::load(disk, file).map_err(|error| match error.status() {
        Status::NO_MEDIA => complain("the disk has no file system that this firmware can read"),
        Status::NOT_FOUND => complain(format_args!("the disk has no {file}; see --loader")),
        status => complain(format_args!("cannot load {file}: {status}")),
    })?;
    println!("starting {file}");
    boot::start_image(loader)
        .map(|()| Status::SUCCESS)
        .map_err(|error| complain(format_args!("{file} ended with {}", error.status())))
}
