//! For a USB stick: runs the self-test, writes its report to the stick, answers `rping` until a
//! key is pressed, and shuts the card down for the next operating system.

#![no_std]
#![no_main]

#[path = "../common/mod.rs"]
mod common;

use core::cell::Cell;
use core::convert::Infallible;
use core::fmt::{Display, Write};
use core::net::{IpAddr, Ipv4Addr};

use bareverbs::{Config, IpAddress, ManagerState, Node, PortNumber, Report};
use bareverbs_apps::selftest::{self, Line, Step, Summary};
use bareverbs_apps::{ping, task};
use bareverbs_uefi::{Stick, TextFile, Uefi};
use heapless::String;
use uefi::{Status, println, system};

use self::common::port::PortOptions;
use self::common::{Reported, complain, find_card, read_options};

/// A machine that hung starts the image again, so no report replaces an earlier one.
const MOST_REPORTS: u32 = 99;
const BUFFER_BYTES: usize = 2 << 20;
const ADDRESS: IpAddress = IpAddress::new(IpAddr::V4(Ipv4Addr::new(10, 0, 0, 2)), 24);
/// Asking the console is slow, and a USB keyboard's more so.
const POLLS_PER_KEY_CHECK: u32 = 1000;

#[uefi::entry]
fn main() -> Status {
    common::main(run)
}

fn run() -> Result<Status, Reported> {
    let mut stick = Stick::open();
    let mut options = PortOptions::new();
    read_options(stick.as_mut().ok(), &mut options)?;
    let address = options.address(Some(ADDRESS)).map_err(complain)?;
    let port = options.port;
    let (place, handle) = find_card()?;
    // No other driver runs now, so an owner could only be one that died before a warm reboot.
    let config = options.config().take_over(true);
    let version = env!("CARGO_PKG_VERSION");
    let title = format_args!("bareverbs {version} on UEFI, testing {place}");
    println!("{title}");
    let card = Uefi::open(handle, config.dma_bytes() + BUFFER_BYTES).map_err(complain)?;

    let file = stick.as_mut().map_err(|error| error.status());
    let (summary, card) = match file.and_then(create_report) {
        Ok((name, file)) => record(card, &config, port, &title, (&name, &file)),
        Err(status) => {
            complain(format_args!("cannot write a report to the stick: {status}"));
            let mut print = |line: &Line<'_>| println!("{line}");
            task::run(selftest::run(card, &config, port, &mut print))
        }
    };
    println!("{summary}");
    let card = card.filter(|_| summary.failed == 0).ok_or(Reported)?;

    // Like the next operating system, this start needs the last shutdown to have freed the card.
    let config = options.managing(options.config());
    let mut node = Node::start(card, &config).map_err(complain)?;
    node.add_address(address).map_err(complain)?;
    println!("answering rping on {address}; press a key to end");
    let mut polls = (0..POLLS_PER_KEY_CHECK).cycle();
    let mut manager = ManagerState::Off;
    let serving = ping::serve(&mut node, |node, event| {
        let before = core::mem::replace(&mut manager, node.subnet_manager(port));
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

fn create_report(stick: &mut Stick) -> Result<(String<16>, TextFile), Status> {
    for number in 1..=MOST_REPORTS {
        let mut name = String::new();
        write!(name, "report{number:02}.txt").map_err(|_| Status::BUFFER_TOO_SMALL)?;
        if let Some(file) = stick.create_new(&name).map_err(|error| error.status())? {
            return Ok((name, file));
        }
    }
    Err(Status::VOLUME_FULL)
}

/// Saving is slow. Bring-up is where a machine hangs, so there it follows each poll, and later each step.
fn record(
    card: Uefi,
    config: &Config,
    port: PortNumber,
    title: &dyn Display,
    (name, file): (&str, &TextFile),
) -> (Summary, Option<Uefi>) {
    let (mut writer, is_starting) = (file, Cell::new(true));
    let mut report = Report::new(&mut writer);
    report.comment(title);
    // A stick that fails here fails the last save too.
    let mut print = |line: &Line<'_>| {
        println!("{line}");
        is_starting.set(matches!(line, Line::Step(Step::Platform, _)));
        file.save().ok();
    };
    let test = selftest::record(card, config, port, &mut print, &mut report);
    let Ok(outcome) = task::run_while(test, || {
        is_starting.get().then(|| file.save());
        Ok::<(), Infallible>(())
    });
    match (report.finish(), file.save()) {
        (Ok(()), Ok(())) => println!("the report is in {name} on the stick"),
        _ => _ = complain(format_args!("cannot write all of {name} to the stick")),
    }
    outcome
}
