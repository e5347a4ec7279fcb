//! Finds and opens a real card.

use anyhow::{Context, Result, bail};
use bareverbs::driver::Model;
use bareverbs_hal::PciAddress;
use bareverbs_hal::vfio::{Function, Host, Vfio};

pub(crate) const NONE: &str = "this machine has no ConnectX-2 or ConnectX-3 card";
/// Rings and buffers of any subcommand at its default sizes.
const BUFFER_BYTES: usize = 8 << 20;

pub(crate) type Card = (Function, Model);

/// Every supported card, in address order.
pub(crate) fn all() -> Result<Vec<Card>> {
    let functions = Host::default()
        .functions()
        .context("cannot list the PCI devices")?;
    let supported = |function: Function| {
        Model::from_pci_id(function.vendor, function.device).map(|model| (function, model))
    };
    Ok(functions.into_iter().filter_map(supported).collect())
}

pub(crate) fn not_a_card(address: PciAddress) -> String {
    match Host::default().function(address) {
        Some(Function { vendor, device, .. }) => {
            format!(
                "the device at {address} ({vendor:04x}:{device:04x}) is not a ConnectX-2 or -3 physical function"
            )
        }
        None => format!("there is no PCI device at {address}"),
    }
}

/// The memory that a subcommand locks, and that `doctor` therefore checks for.
pub(crate) fn dma_bytes() -> usize {
    crate::target::config().dma_bytes() + BUFFER_BYTES
}

/// The card at `wanted`, or else the only one, or else the only one that is bound to vfio-pci.
pub(crate) fn choose(wanted: Option<PciAddress>) -> Result<PciAddress> {
    let cards: Vec<_> = all()?.into_iter().map(|(function, _)| function).collect();
    let bound: Vec<_> = cards
        .iter()
        .filter(|card| card.driver.as_deref() == Some("vfio-pci"))
        .collect();
    match (wanted, &cards[..], &bound[..]) {
        (Some(address), ..) if cards.iter().any(|card| card.address == address) => Ok(address),
        (Some(address), ..) => bail!("{}; `bareverbs list` shows the cards", not_a_card(address)),
        (None, [], _) => bail!(NONE),
        (None, [only], _) | (None, _, &[only]) => Ok(only.address),
        (None, ..) => {
            let addresses: Vec<_> = cards.iter().map(|card| card.address.to_string()).collect();
            bail!("choose a card with --device: {}", addresses.join(", "))
        }
    }
}

/// Opens the card that [`choose`] picks, with `extra_bytes` of DMA memory beyond the usual.
pub(crate) fn open(wanted: Option<PciAddress>, extra_bytes: usize) -> Result<Vfio> {
    let address = choose(wanted)?;
    Vfio::open(address, dma_bytes().saturating_add(extra_bytes))
        .with_context(|| format!("cannot open {address}"))
}
