//! The card of a subcommand that needs no peer: a real one, or a simulated one.

use std::str::FromStr;

use anyhow::{Result, anyhow, ensure};
use bareverbs::{Config, DeviceError, Error};
use bareverbs_hal::{ParsePciAddressError, PciAddress, Platform};
use bareverbs_sim::{CardType, LinkLayer, Simulation};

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

    /// The type of the simulated card: cx2, cx3 or cx3pro [default: cx3]
    #[arg(long, value_name = "TYPE")]
    card: Option<CardType>,

    /// Reset and use a card that an earlier program left claimed
    #[arg(long)]
    take_over: bool,
}

/// Work for a card on any platform.
pub(crate) trait Job {
    /// `name` tells a reader which card this is.
    fn run<P: Platform>(self, platform: P, config: &Config, name: &str) -> Result<()>;
}

impl Target {
    pub(crate) fn run(&self, job: impl Job) -> Result<()> {
        let config = config().take_over(self.take_over);
        let address = match self.device {
            Some(Device::Simulated) => {
                return simulate(self.card.unwrap_or(CardType::ConnectX3), &config, job);
            }
            Some(Device::Pci(address)) => Some(address),
            None => None,
        };
        ensure!(self.card.is_none(), "--card goes only with --device sim");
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
}

fn simulate(card: CardType, config: &Config, job: impl Job) -> Result<()> {
    let simulation = Simulation::new(0);
    let machine = simulation.add_card(card);
    simulation.connect(&machine, simulation.add_tap(LinkLayer::InfiniBand));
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
