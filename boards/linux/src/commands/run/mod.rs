//! `bareverbs run`: a program of libibverbs and librdmacm, on this stack.

mod library;
mod program;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Result, bail};
use bareverbs::{IpAddress, PortNumber};
use bareverbs_hal::PciAddress;
use bareverbs_sim::Member;
use clap::ValueEnum;
use rustix::io::FdFlags;

use crate::card;
use crate::fabric::FabricOptions;
use crate::link::Link;
use crate::mistake::require;
use crate::output::shown;
use crate::target::Device;

/// Run a program of libibverbs and librdmacm on this stack; needs no hardware
///
/// Each process that opens the device gets a simulated card, on a fabric that it shares with other
/// runs. This host's addresses, 127.0.0.1 included, reach whichever of them listens on that port.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    program: Vec<OsString>,

    /// A real card's PCI address as lspci prints it, such as 03:00.0 [default: sim]
    #[arg(long, short, value_name = "ADDRESS|sim")]
    device: Option<Device>,

    /// What the port speaks [default: ib, or as a real card's firmware is set]
    #[arg(long)]
    link: Option<Link>,

    #[command(flatten)]
    fabric: FabricOptions,

    #[command(flatten)]
    real: RealOptions,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Real card")]
struct RealOptions {
    /// An IP address for the port, such as 10.0.0.2/24; may be repeated
    #[arg(long, value_name = "ADDRESS/PREFIX", value_parser = address)]
    ip: Vec<String>,

    /// The router to other subnets, for RoCE v2
    #[arg(long, value_name = "ADDRESS", requires = "ip")]
    gateway: Option<IpAddr>,

    /// The card's port [default: 1]
    #[arg(long, value_name = "1|2")]
    card_port: Option<PortNumber>,

    /// Manage the subnet through switches too, if it has no manager [default: only a direct cable]
    #[arg(long)]
    subnet_manager: bool,

    /// Reset and use a card that an earlier program left claimed
    #[arg(long)]
    take_over: bool,
}

fn address(text: &str) -> Result<String, <IpAddress as std::str::FromStr>::Err> {
    text.parse::<IpAddress>().map(|_| text.into())
}

impl RealOptions {
    /// Each option, its variable, and its value if it was given.
    fn settings(&self) -> [(&'static str, &'static str, Option<String>); 5] {
        let flag = |is_set: bool| is_set.then(|| "1".into());
        let ip = (!self.ip.is_empty()).then(|| self.ip.join(","));
        [
            ("--ip", "BAREVERBS_IP", ip),
            (
                "--gateway",
                "BAREVERBS_GATEWAY",
                self.gateway.map(|it| it.to_string()),
            ),
            (
                "--card-port",
                "BAREVERBS_CARD_PORT",
                self.card_port.map(|it| it.to_string()),
            ),
            (
                "--subnet-manager",
                "BAREVERBS_SUBNET_MANAGER",
                flag(self.subnet_manager),
            ),
            ("--take-over", "BAREVERBS_TAKE_OVER", flag(self.take_over)),
        ]
    }
}

/// The program could not be started. Shells end with these statuses.
#[derive(Debug, thiserror::Error)]
#[error("cannot run {program}")]
pub(crate) struct NotStarted {
    program: String,
    source: std::io::Error,
}

impl NotStarted {
    pub(crate) fn status(&self) -> u8 {
        match self.source.kind() {
            ErrorKind::NotFound => 127,
            _ => 126,
        }
    }
}

pub(crate) fn run(args: Args) -> Result<()> {
    let name = &args.program[0];
    let not_started = |source| NotStarted {
        program: shown(name.as_ref()).to_string(),
        source,
    };
    // What can fail comes before a capture is emptied.
    program::check(name).map_err(not_started)?;
    let mut command = Command::new(name);
    command.args(&args.program[1..]);
    command.env("LD_LIBRARY_PATH", library::search_path()?);
    let link = args.link.and_then(|link| link.to_possible_value());
    command.envs(link.iter().map(|link| ("BAREVERBS_LINK", link.get_name())));
    let level = log::max_level().to_level();
    let filter = level.map(|level| level.to_string().into());
    let filter = filter.map(|level| std::env::var_os("RUST_LOG").unwrap_or(level));
    command.envs(filter.map(|filter| ("BAREVERBS_LOG", filter)));
    match args.device {
        Some(Device::Pci(address)) => use_real_card(&mut command, address, &args)?,
        Some(Device::Simulated) | None => use_simulated_card(&mut command, &args)?,
    }
    crate::output::flush()?;
    // This process becomes the program, so its signals and its status need no passing on.
    bail!(not_started(command.exec()))
}

fn use_real_card(command: &mut Command, address: PciAddress, args: &Args) -> Result<()> {
    args.fabric.ensure_unused()?;
    command.env("BAREVERBS_DEVICE", card::choose(Some(address))?.to_string());
    let settings = args.real.settings().into_iter();
    command.envs(settings.filter_map(|(_, name, value)| Some((name, value?))));
    Ok(())
}

fn use_simulated_card(command: &mut Command, args: &Args) -> Result<()> {
    for (option, _, value) in args.real.settings() {
        require!(
            value.is_none(),
            "{option} goes only with a real card; name one with --device"
        );
    }
    let (mut options, capture) = args.fabric.resolve(args.link, |_| Ok(()))?;
    // The program may give its children another TMPDIR.
    let fabric = options
        .fabric
        .take()
        .map_or_else(Member::private_fabric, Ok)?;
    options.fabric = Some(fabric.clone());
    // A program would only say that it finds no device.
    Member::join(&options)?;
    command.env("BAREVERBS_DEVICE", "sim");
    command.env("BAREVERBS_FABRIC", fabric);
    // A default would bind a child that chooses another link.
    command.envs(
        args.fabric
            .card()
            .map(|card| ("BAREVERBS_CARD", card.name())),
    );
    command.env("BAREVERBS_LOSS", options.loss.to_string());
    command.envs(options.pcap.map(|path| ("BAREVERBS_PCAP", path)));
    if let Some(capture) = capture {
        rustix::io::fcntl_setfd(&capture, FdFlags::empty())?;
        std::mem::forget(capture);
    }
    Ok(())
}
