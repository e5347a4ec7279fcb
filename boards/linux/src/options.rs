//! Options of the subcommands that talk to a peer.

use std::time::Duration;

use bareverbs::PortNumber;
use bareverbs_hal::PciAddress;

use crate::parse;

/// Which card and port to talk through.
#[derive(clap::Args)]
#[command(next_help_heading = "Card")]
pub(crate) struct PortOptions {
    /// The card's PCI address as lspci prints it, such as 03:00.0 [default: the only card]
    #[arg(long, short, value_name = "ADDRESS")]
    pub(crate) device: Option<PciAddress>,

    /// Reset and use a card that an earlier program left claimed
    #[arg(long)]
    pub(crate) take_over: bool,

    /// The card's port
    #[arg(long, value_name = "1|2", default_value = "1")]
    pub(crate) card_port: PortNumber,

    /// Wait for another subnet manager, instead of running one until another appears
    #[arg(long)]
    pub(crate) no_subnet_manager: bool,

    /// How long to wait for the port to become active
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = parse::duration)]
    pub(crate) timeout: Duration,
}
