//! `bareverbs list`: the cards in this machine.

use anyhow::Result;
use serde_json::{Value, json};

use crate::card;
use crate::output::say;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let cards = card::all()?;
    if args.json {
        let describe = |(function, model): &card::Card| {
            json!({
                "address": function.address.to_string(),
                "model": model.to_string(),
                "pci_id": format!("{:04x}:{:04x}", function.vendor, function.device),
                "driver": function.driver,
                "iommu_group": function.iommu_group,
            })
        };
        say!("{:#}", cards.iter().map(describe).collect::<Value>());
    } else if cards.is_empty() {
        say!("{}", card::NONE);
    } else {
        say!(
            "{:<14}{:<16}{:<12}IOMMU GROUP",
            "ADDRESS",
            "MODEL",
            "DRIVER"
        );
        for (function, model) in cards {
            let (address, model) = (function.address.to_string(), model.to_string());
            let driver = function.driver.as_deref().unwrap_or("none");
            let group = function
                .iommu_group
                .map_or("none".into(), |group| group.to_string());
            say!("{address:<14}{model:<16}{driver:<12}{group}");
        }
    }
    Ok(())
}
