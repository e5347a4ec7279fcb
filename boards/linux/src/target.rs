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
use crate::mistake::require;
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

/// A broken rule of a simulated card fails even a run that went well.
pub(crate) fn ensure_no_violations(simulation: &Simulation) -> Result<()> {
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
    Ok(())
}

#[derive(Clone, Copy)]
pub(crate) enum Device {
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

    /// The type of the simulated card: cx2, cx3, cx3pro, cx2-2.6, cx2-2.8 or cx3-2.11 [default: cx3, or cx3pro with --link roce2]
    #[arg(long, value_name = "TYPE")]
    card: Option<CardType>,

    /// Simulate the card of a self-test's report, with its capabilities and refusals
    #[arg(long, value_name = "REPORT", conflicts_with = "card")]
    pub(crate) like: Option<PathBuf>,

    /// Let the simulated port sense its link, which is then the one that --link names
    #[arg(long, conflicts_with = "like")]
    auto_sense: bool,

    /// Reset and use a card that an earlier program left claimed
    #[arg(long)]
    take_over: bool,

    /// The card's port [default: 1, or the one that --like's report tested; `info` shows each that the card has]
    #[arg(long, value_name = "1|2")]
    pub(crate) card_port: Option<PortNumber>,

    /// What the port speaks [default: as its firmware is set or senses]
    #[arg(long)]
    link: Option<Link>,
}

/// Work for a card on any platform.
pub(crate) trait Job {
    /// `name` tells a reader which card this is.
    fn run<P: Platform>(
        self,
        platform: P,
        config: &Config,
        port: PortNumber,
        name: &str,
    ) -> Result<()>;
}

impl Target {
    pub(crate) fn run(&self, job: impl Job) -> Result<()> {
        let is_simulated = matches!(self.device, Some(Device::Simulated));
        for (option, is_given) in [
            ("--card", self.card.is_some()),
            ("--like", self.like.is_some()),
            ("--auto-sense", self.auto_sense),
        ] {
            require!(
                is_simulated || !is_given,
                "{option} goes only with --device sim"
            );
        }
        let like = self.like.as_deref().map(read_report).transpose()?;
        let reported = like
            .as_ref()
            .and_then(Report::port)
            .and_then(PortNumber::new);
        let port = self.card_port.or(reported).unwrap_or(PortNumber::One);
        let mut config = config().take_over(self.take_over);
        if let Some(link) = self.link.filter(|_| !self.auto_sense) {
            config = link.configure(config, Profile::for_connections(CONNECTIONS), port);
        }
        let address = match self.device {
            Some(Device::Simulated) => return self.simulate(like, &config, port, job),
            Some(Device::Pci(address)) => Some(address),
            None => None,
        };
        std::cfg_select! {
            target_os = "linux" => {
                let address = crate::card::choose(address)?;
                job.run(crate::card::open(Some(address), 0)?, &config, port, &address.to_string())
            }
            _ => {
                let card = address.map_or("a real card".into(), |address| address.to_string());
                Err(anyhow!("{card} can be opened only on Linux; try --device sim"))
            }
        }
    }

    fn simulate(
        &self,
        like: Option<Report>,
        config: &Config,
        port: PortNumber,
        job: impl Job,
    ) -> Result<()> {
        let simulation = Simulation::new(0);
        let machine = if let Some(report) = like {
            simulation.add_card_like(&report)
        } else {
            let link = self.link.unwrap_or(Link::Ib);
            let layer = link.simulated_layer();
            let mut model = simulation.next_model(link.simulated_card(self.card)?);
            model.dual_port = port == PortNumber::Two;
            let model = if self.auto_sense {
                model.with_auto_sensing()
            } else {
                model.with_link(layer)
            };
            let machine = simulation.add_card_with(model, Host::default());
            simulation.connect(machine.port(port.get()), simulation.add_tap(layer));
            machine
        };
        let outcome = job.run(machine.platform(), config, port, "a simulated card");
        ensure_no_violations(&simulation)?;
        outcome
    }
}
