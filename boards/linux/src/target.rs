//! The card of a subcommand that needs no peer: a real one, or a simulated one.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};
use bareverbs::{Config, DeviceError, Error, PortNumber, Profile};
use bareverbs_hal::{ParsePciAddressError, PciAddress, Platform};
use bareverbs_sim::{CardType, Host, Report, Simulation};

use crate::link::Link;
use crate::output::shown;

pub(crate) const CONNECTIONS: u32 = 16;

/// The size of every subcommand's node.
pub(crate) fn config() -> Config {
    Config::for_connections(CONNECTIONS)
}

/// The error, with the option that gets past it if there is one.
pub(crate) fn advise(error: Error) -> anyhow::Error {
    match error {
        Error::Device(DeviceError::Owned) => anyhow!("{error} with --take-over"),
        _ => error.into(),
    }
}

/// The report that `--like` names.
pub(crate) fn read_report(path: &Path) -> Result<Report> {
    /// Many times any report, and short of what a wrong path could hold.
    const LIMIT: u64 = 16 << 20;
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(LIMIT).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", shown(path)))?;
    let report = String::from_utf8_lossy(&bytes).parse();
    report.with_context(|| format!("cannot build a card from {}", shown(path)))
}

#[derive(Clone, Copy)]
enum Device {
    Pci(PciAddress),
    Simulated,
}

impl FromStr for Device {
    type Err = ParsePciAddressError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "sim" {
            Ok(Self::Simulated)
        } else {
            text.parse().map(Self::Pci)
        }
    }
}

#[derive(clap::Args)]
pub(crate) struct Target {
    /// The card's PCI address as lspci prints it, or `sim` for a simulated card [default: the only card]
    #[arg(long, short, value_name = "ADDRESS|sim")]
    device: Option<Device>,

    /// The type of the simulated card: cx2, cx3, cx3pro, cx2-2.6, cx2-2.8 or cx3-2.11 [default: cx3]
    #[arg(long, value_name = "TYPE")]
    card: Option<CardType>,

    /// Simulate the card of a self-test's report, with its capabilities and refusals
    #[arg(long, value_name = "REPORT", conflicts_with = "card")]
    like: Option<PathBuf>,

    /// Reset and use a card that an earlier program left claimed
    #[arg(long)]
    take_over: bool,

    /// The card's port [default: 1, but `info` shows both]
    #[arg(long, value_name = "1|2")]
    pub(crate) card_port: Option<PortNumber>,

    /// What the port speaks [default: as its firmware is set or senses]
    #[arg(long)]
    link: Option<Link>,
}

/// Work for a card on any platform.
pub(crate) trait Job {
    /// `name` tells a reader which card this is.
    fn run<P: Platform>(self, platform: P, config: &Config, name: &str) -> Result<()>;
}

impl Target {
    pub(crate) fn port(&self) -> PortNumber {
        self.card_port.unwrap_or(PortNumber::One)
    }

    pub(crate) fn run(&self, job: impl Job) -> Result<()> {
        let mut config = config().take_over(self.take_over);
        if let Some(link) = self.link {
            config = link.configure(config, Profile::for_connections(CONNECTIONS), self.port());
        }
        let address = match self.device {
            Some(Device::Simulated) => return self.simulate(&config, job),
            Some(Device::Pci(address)) => Some(address),
            None => None,
        };
        ensure!(self.card.is_none(), "--card goes only with --device sim");
        ensure!(self.like.is_none(), "--like goes only with --device sim");
        std::cfg_select! {
            target_os = "linux" => {
                let address = crate::card::choose(address)?;
                job.run(crate::card::open(Some(address), 0)?, &config, &address.to_string())
            }
            _ => {
                let card = address.map_or("a real card".into(), |address| address.to_string());
                Err(anyhow!("{card} can be opened only on Linux; try --device sim"))
            }
        }
    }

    fn simulate(&self, config: &Config, job: impl Job) -> Result<()> {
        let simulation = Simulation::new(0);
        let machine = if let Some(path) = &self.like {
            simulation.add_card_like(&read_report(path)?)
        } else {
            let (link, port) = (self.link.unwrap_or(Link::Ib), self.port());
            let layer = link.simulated_layer();
            let mut model = simulation.next_model(link.simulated_card(self.card)?);
            model.dual_port = port == PortNumber::Two;
            let machine = simulation.add_card_with(model.with_link(layer), Host::default());
            simulation.connect(machine.port(port.get()), simulation.add_tap(layer));
            machine
        };
        let outcome = job.run(machine.platform(), config, "a simulated card");
        let violations: Vec<_> = simulation
            .take_violations()
            .iter()
            .map(ToString::to_string)
            .collect();
        ensure!(
            violations.is_empty(),
            "the driver broke the card's rules:\n{}",
            violations.join("\n")
        );
        outcome
    }
}
