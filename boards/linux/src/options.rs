//! Options of the subcommands that talk to a peer.

use std::net::IpAddr;
use std::time::Duration;

use bareverbs::driver::{LinkLayer, Profile};
use bareverbs::{Config, IpAddress, Options, PortNumber, RoceVersion};
use bareverbs_hal::PciAddress;

use crate::link::Link;
use crate::{parse, target};

/// Which card and port to talk through.
#[derive(clap::Args)]
#[command(next_help_heading = "Card")]
pub(crate) struct PortOptions {
    /// The card's PCI address as lspci prints it, such as 03:00.0 [default: the only card]
    #[arg(long, short, value_name = "ADDRESS")]
    pub(crate) device: Option<PciAddress>,

    /// Reset and use a card that an earlier program left claimed
    #[arg(long)]
    take_over: bool,

    /// The card's port
    #[arg(long, value_name = "1|2", default_value = "1")]
    pub(crate) card_port: PortNumber,

    /// What the port speaks [default: as its firmware is set, with the newest RoCE that it has]
    #[arg(long)]
    link: Option<Link>,

    /// An IP address for the port, such as 10.0.0.2/24; may be repeated
    #[arg(long, value_name = "ADDRESS/PREFIX")]
    ip: Vec<IpAddress>,

    /// The router to other subnets, for RoCE v2
    #[arg(long, value_name = "ADDRESS", requires = "ip")]
    gateway: Option<IpAddr>,

    /// The VLAN of the IP addresses, on Ethernet
    #[arg(long, value_name = "ID", requires = "ip", value_parser = clap::value_parser!(u16).range(1..=4094))]
    vlan: Option<u16>,

    /// Wait for another subnet manager, instead of running one until another appears
    #[arg(long)]
    no_subnet_manager: bool,

    /// How long to wait for the port to become active
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = parse::duration)]
    pub(crate) timeout: Duration,
}

impl PortOptions {
    pub(crate) fn config(&self) -> Config {
        let speaking = |layer| {
            target::config().profile(
                Profile::for_connections(target::CONNECTIONS).link_layer(self.card_port, layer),
            )
        };
        let config = match self.link {
            None => target::config(),
            Some(Link::Ib) => speaking(LinkLayer::InfiniBand),
            Some(Link::Roce1) => speaking(LinkLayer::Ethernet).roce(RoceVersion::V1),
            Some(Link::Roce2) => speaking(LinkLayer::Ethernet).roce(RoceVersion::V2),
        };
        config
            .take_over(self.take_over)
            .subnet_manager(!self.no_subnet_manager)
    }

    /// What each connection starts from.
    pub(crate) fn connection(&self) -> Options {
        Options::new().port(self.card_port)
    }

    pub(crate) fn addresses(&self) -> impl Iterator<Item = IpAddress> {
        self.ip.iter().map(|address| {
            let address = address.port(self.card_port);
            let address = self.vlan.map_or(address, |id| address.vlan(id));
            let gateway = self
                .gateway
                .filter(|gateway| gateway.is_ipv4() == address.ip().is_ipv4());
            gateway.map_or(address, |gateway| address.gateway(gateway))
        })
    }
}
