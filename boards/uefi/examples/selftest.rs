//! For a USB stick: runs the self-test, answers `rping` until a key is pressed, and shuts the
//! card down for the next operating system.
//!
//! The address is 10.0.0.2/24, unless another follows the image's name on the shell's command line.
//! It manages the subnet only on a direct cable, unless `--subnet-manager` follows too.

#![no_std]
#![no_main]

use core::fmt::Display;
use core::net::Ipv4Addr;
use core::time::Duration;

use bareverbs::driver::Model;
use bareverbs::{Config, IpAddress, ManagerScope, ManagerState, Node, PortNumber};
use bareverbs_apps::{ping, selftest, task};
use bareverbs_uefi::Uefi;
use uefi::proto::loaded_image::LoadedImage;
use uefi::{Status, boot, println, system};

/// No other driver runs now, so an owner could only be one that died before a warm reboot.
const CONFIG: Config = Config::minimal().take_over(true);
const PORT: PortNumber = PortNumber::One;
const BUFFER_BYTES: usize = 2 << 20;
/// Codes below this are the firmware's own.
const WATCHDOG_CODE: u64 = 0x1_0000;
/// Asking the console is slow, and a USB keyboard's more so.
const POLLS_PER_KEY_CHECK: u32 = 1000;
/// The boot manager clears the screen as soon as the image ends.
const READING_TIME: Duration = Duration::from_secs(30);

#[uefi::entry]
fn main() -> Status {
    // Otherwise the firmware resets the machine after five minutes.
    boot::set_watchdog_timer(0, WATCHDOG_CODE, None).ok();
    run().unwrap_or_else(|()| {
        boot::stall(READING_TIME);
        Status::DEVICE_ERROR
    })
}

fn complain(error: impl Display) {
    println!("bareverbs: {error}");
}

fn run() -> Result<Status, ()> {
    let address = address().map_err(complain)?;
    let found = bareverbs_uefi::find(|vendor, device| Model::from_pci_id(vendor, device).is_some());
    let (place, handle) = found
        .ok_or("this machine has no ConnectX-2 or ConnectX-3 card")
        .map_err(complain)?;
    println!("bareverbs {}, testing {place}", env!("CARGO_PKG_VERSION"));
    let card = Uefi::open(handle, CONFIG.dma_bytes() + BUFFER_BYTES).map_err(complain)?;

    let (summary, card) = task::run(selftest::run(card, &CONFIG, PORT, &mut |line| {
        println!("{line}")
    }));
    println!("{summary}");
    let card = card.filter(|_| summary.failed == 0).ok_or(())?;

    // Like the next operating system, this start needs the last shutdown to have freed the card.
    let config = CONFIG.take_over(false).subnet_manager_on(PORT, scope());
    let mut node = Node::start(card, &config).map_err(complain)?;
    node.add_address(address).map_err(complain)?;
    println!("answering rping on {address}; press a key to end");
    let mut polls = (0..POLLS_PER_KEY_CHECK).cycle();
    let mut manager = ManagerState::Off;
    let serving = ping::serve(&mut node, |node, event| {
        let before = core::mem::replace(&mut manager, node.subnet_manager(PORT));
        if manager != before && matches!(manager, ManagerState::Aside(_)) {
            println!("{manager}");
        }
        event.inspect(|event| println!("{event}"));
        polls.next() != Some(0)
            || !system::with_stdin(|keys| matches!(keys.read_key(), Ok(Some(_))))
    });
    task::run(serving).map_err(complain)?;
    drop(node);
    println!("the card is shut down");
    Ok(if summary.is_pass() {
        Status::SUCCESS
    } else {
        Status::NOT_READY
    })
}

fn command_line() -> heapless::String<256> {
    let mut line = heapless::String::new();
    if let Ok(image) = boot::open_protocol_exclusive::<LoadedImage>(boot::image_handle())
        && let Ok(options) = image.load_options_as_cstr16()
    {
        options.as_str_in_buf(&mut line).ok();
    }
    line
}

fn scope() -> ManagerScope {
    let line = command_line();
    match line
        .split_whitespace()
        .any(|word| word == "--subnet-manager")
    {
        true => ManagerScope::Fabric,
        false => ManagerScope::Cable,
    }
}

/// The word of the command line that has a slash, if any has.
fn address() -> Result<IpAddress, impl Display> {
    let line = command_line();
    let given = line
        .split_whitespace()
        .find(|word| word.contains('/') && !word.ends_with(".efi"));
    given.map_or(
        Ok(IpAddress::new(Ipv4Addr::new(10, 0, 0, 2).into(), 24)),
        str::parse,
    )
}
