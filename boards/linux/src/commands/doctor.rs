//! `bareverbs doctor`: what keeps this user from using a card, and the cure.

use anyhow::{Result, ensure};
use bareverbs_hal::PciAddress;
use bareverbs_hal::vfio::{Host, Obstacle};
use serde_json::{Value, json};

use crate::card;
use crate::output::say;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The card's PCI address as lspci prints it, such as 03:00.0 [default: every card]
    #[arg(long, short, value_name = "ADDRESS")]
    device: Option<PciAddress>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

struct Finding {
    device: Option<PciAddress>,
    name: &'static str,
    problem: String,
    cure: String,
}

impl Finding {
    fn new(device: PciAddress, obstacle: &Obstacle) -> Self {
        Self {
            device: Some(device),
            name: obstacle.name(),
            problem: obstacle.to_string(),
            cure: obstacle.cure(),
        }
    }

    fn no_card(device: Option<PciAddress>) -> Self {
        let problem = device.map_or(card::NONE.into(), card::not_a_card);
        Self {
            device,
            name: "no-card",
            problem,
            cure: "lspci -D -nn -d 15b3:  # if it lists nothing, reseat the card".into(),
        }
    }
}

pub(crate) fn run(args: Args) -> Result<()> {
    let mut cards = card::all()?;
    cards.retain(|(function, _)| args.device.is_none_or(|wanted| wanted == function.address));
    let (mut ready, mut findings) = (Vec::new(), Vec::new());
    if cards.is_empty() {
        findings.push(Finding::no_card(args.device));
    }
    for (function, _) in cards {
        let obstacles = Host::default().obstacles(function.address, card::dma_bytes());
        if obstacles.is_empty() {
            ready.push(function.address.to_string());
        }
        findings.extend(
            obstacles
                .iter()
                .map(|obstacle| Finding::new(function.address, obstacle)),
        );
    }

    if args.json {
        let describe = |Finding {
                            device,
                            name,
                            problem,
                            cure,
                        }: &Finding| {
            json!({"device": device.map(|it| it.to_string()), "name": name, "problem": problem, "cure": cure})
        };
        say!(
            "{:#}",
            json!({"ready": ready, "findings": findings.iter().map(describe).collect::<Value>()})
        );
    } else {
        for Finding {
            device,
            problem,
            cure,
            ..
        } in &findings
        {
            let subject = device
                .map(|address| format!("{address}: "))
                .unwrap_or_default();
            say!("{subject}{problem}\n  cure: {cure}");
        }
        for address in ready {
            say!("{address}: ready; try `bareverbs selftest --device {address}`");
        }
    }
    ensure!(findings.is_empty(), "problems found: {}", findings.len());
    Ok(())
}
