//! Options that several subcommands share.

use bareverbs_hal::PciAddress;

/// Which card to drive.
#[derive(clap::Args)]
pub(crate) struct CardOptions {
    /// The card's PCI address as lspci prints it, such as 03:00.0 [default: the only card]
    #[arg(long, short, value_name = "ADDRESS")]
    pub(crate) device: Option<PciAddress>,

    /// Reset and use a card that an earlier program left claimed
    #[arg(long)]
    pub(crate) take_over: bool,
}

/// Which card and port to talk through.
#[derive(clap::Args)]
pub(crate) struct PortOptions {
    #[command(flatten)]
    pub(crate) card: CardOptions,

    /// The card's port
    #[arg(long, value_name = "1|2", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=2))]
    pub(crate) card_port: u8,
}
