//! Options of the subcommands that talk to a peer.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Result, bail};
use bareverbs::driver::{LinkLayer, Profile};
use bareverbs::{Address, Config, IpAddress, ManagerScope, Options, PKey, PortNumber};
use bareverbs_apps::copy;

use crate::fabric::FabricOptions;
use crate::link::Link;
use crate::mistake::{Mistake, refuse, require};
use crate::target::Device;
use crate::{parse, target};

/// What `send` and `recv` share.
#[derive(clap::Args)]
pub(crate) struct CopyOptions {
    /// The receiver's port number
    #[arg(long, short, default_value_t = copy::DEFAULT_PORT, value_parser = parse::port)]
    pub(crate) port: u16,

    /// Print the summary as JSON
    #[arg(long)]
    pub(crate) json: bool,

    #[command(flatten)]
    pub(crate) card: PortOptions,
}

/// Which card and port to talk through.
#[derive(clap::Args)]
#[command(next_help_heading = "Card")]
pub(crate) struct PortOptions {
    /// The card's PCI address as lspci prints it, such as 03:00.0, or `sim` for a simulated card on the fabric of `run` [default: the only card]
    #[arg(long, short, value_name = "ADDRESS|sim")]
    pub(crate) device: Option<Device>,

    /// Reset and use a card that an earlier program left claimed
    #[arg(long)]
    take_over: bool,

    /// The card's port
    #[arg(long, value_name = "1|2", default_value = "1")]
    pub(crate) card_port: PortNumber,

    /// What the port speaks [default: as its firmware is set or senses, with the newest RoCE that it has]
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

    /// The InfiniBand partition, such as 0x8001 [default: one that the peer shares]
    #[arg(long, value_name = "KEY", value_parser = parse::pkey)]
    pub(crate) pkey: Option<PKey>,

    /// The DSCP of our packets; on InfiniBand, a hint to the subnet manager's QoS policy
    #[arg(long, value_name = "0..63", value_parser = clap::value_parser!(u8).range(0..=63))]
    dscp: Option<u8>,

    /// The Ethernet priority of our packets [default: an eighth of the DSCP]
    #[arg(long, value_name = "0..7", value_parser = clap::value_parser!(u8).range(0..=7))]
    priority: Option<u8>,

    /// Priorities with flow control of their own, such as 3 or 3,4, in place of pause frames
    #[arg(long, value_name = "PRIORITIES", value_delimiter = ',', value_parser = clap::value_parser!(u8).range(0..=7))]
    pfc: Vec<u8>,

    /// The Ethernet MTU, as `ip link` gives it, such as 9000 [default: 1500]
    #[arg(long, value_name = "BYTES", value_parser = clap::value_parser!(u16).range(576..))]
    mtu: Option<u16>,

    /// Manage the subnet through switches too, if it has no manager [default: only a direct cable]
    #[arg(long, conflicts_with = "no_subnet_manager")]
    subnet_manager: bool,

    /// Leave even a direct cable to another subnet manager
    #[arg(long)]
    no_subnet_manager: bool,

    /// How long to wait for the port to become active
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = parse::duration)]
    pub(crate) timeout: Duration,

    #[command(flatten)]
    pub(crate) fabric: FabricOptions,

    /// Memory for large buffers. It is locked before the card starts, since that takes longer than
    /// a node may go unpolled.
    #[arg(skip)]
    pub(crate) extra_bytes: usize,
}

/// The IP address and port, if that is what `address` is.
pub(crate) fn socket_address(address: Address) -> Option<SocketAddr> {
    let socket = address.to_string().parse().ok()?;
    (address == Address::ip(socket)).then_some(socket)
}

impl PortOptions {
    fn is_simulated(&self) -> bool {
        matches!(self.device, Some(Device::Simulated))
    }

    /// `--link`, or on the simulated fabric what an outer `bareverbs run` has set.
    pub(crate) fn link(&self) -> Option<Link> {
        (self.link).or_else(|| Link::inherited().filter(|_| self.is_simulated()))
    }

    /// Refuses what cannot work on any card.
    pub(crate) fn check(&self) -> Result<()> {
        if self.is_simulated() {
            require!(
                !self.subnet_manager,
                "the simulated fabric has a subnet manager of its own"
            );
            require!(
                self.card_port == PortNumber::One,
                "a card on the simulated fabric has one port"
            );
        } else {
            self.fabric.ensure_unused()?;
        }
        if let (Some(one), Some(other)) = (
            self.needs(LinkLayer::InfiniBand),
            self.needs(LinkLayer::Ethernet),
        ) {
            refuse!("{one} is for InfiniBand, and {other} for Ethernet");
        }
        if let Some(gateway) = self.gateway {
            require!(
                self.has_address_like(gateway),
                "--gateway {gateway} needs an --ip of its version"
            );
            require!(
                self.link != Some(Link::Roce1),
                "RoCE v1 crosses no router: --gateway needs --link roce2"
            );
        }
        require!(
            self.priority.is_none() || self.vlan.is_some() || !self.pfc.is_empty(),
            "--priority has no effect without --vlan, whose tag carries it, or --pfc"
        );
        Ok(())
    }

    /// Refuses what cannot work on a port that has turned out to speak `layer`.
    pub(crate) fn check_layer(&self, layer: LinkLayer) -> Result<()> {
        let other = match layer {
            LinkLayer::InfiniBand => LinkLayer::Ethernet,
            LinkLayer::Ethernet => LinkLayer::InfiniBand,
        };
        match self.needs(other) {
            Some(option) => bail!(
                "{option} is for {other}, and port {} is set to {layer}; see --link",
                self.card_port
            ),
            None => Ok(()),
        }
    }

    /// An option that was given, and works only on `layer`.
    fn needs(&self, layer: LinkLayer) -> Option<&'static str> {
        let options: &[_] = match layer {
            LinkLayer::InfiniBand => &[
                ("--link ib", self.link == Some(Link::Ib)),
                ("--pkey", self.pkey.is_some()),
                ("--subnet-manager", self.subnet_manager),
            ],
            LinkLayer::Ethernet => &[
                ("--link roce1", self.link == Some(Link::Roce1)),
                ("--link roce2", self.link == Some(Link::Roce2)),
                ("--gateway", self.gateway.is_some()),
                ("--vlan", self.vlan.is_some()),
                ("--priority", self.priority.is_some()),
                ("--pfc", !self.pfc.is_empty()),
                ("--mtu", self.mtu.is_some()),
            ],
        };
        options
            .iter()
            .find_map(|&(name, is_given)| is_given.then_some(name))
    }

    fn has_address_like(&self, other: IpAddr) -> bool {
        self.ip
            .iter()
            .any(|own| own.ip().is_ipv4() == other.is_ipv4())
    }

    /// The peer that `text` names, unless it is plain already that it cannot be reached.
    pub(crate) fn peer(&self, text: &str, port: u16) -> Result<Address> {
        let address = parse::peer(text, port).map_err(Mistake)?;
        if let Some(socket) = socket_address(address).filter(|_| !self.is_simulated()) {
            let ip = socket.ip();
            require!(
                !ip.is_loopback(),
                "{ip} reaches another process only with --device sim"
            );
            require!(
                !(ip.is_unspecified() || ip.is_multicast()),
                "{ip} is no other host's address"
            );
            require!(
                self.has_address_like(ip),
                "to reach {ip}, give the port an address of that version with --ip"
            );
        }
        Ok(address)
    }

    pub(crate) fn config(&self) -> Config {
        let pfc = self
            .pfc
            .iter()
            .fold(0, |mask, priority| mask | 1 << priority);
        let mut profile = Profile::for_connections(target::CONNECTIONS).pfc(pfc);
        profile = self
            .mtu
            .map_or(profile, |bytes| profile.ethernet_mtu(bytes));
        let config = match self.link() {
            None => target::config().profile(profile),
            Some(link) => link.configure(target::config(), profile, self.card_port),
        };
        let scope = match (
            self.subnet_manager,
            self.no_subnet_manager || self.is_simulated(),
        ) {
            (true, _) => ManagerScope::Fabric,
            (_, true) => ManagerScope::Off,
            _ => ManagerScope::Cable,
        };
        config
            .take_over(self.take_over)
            .subnet_manager_on(self.card_port, scope)
    }

    /// What each connection starts from.
    pub(crate) fn connection(&self) -> Options {
        let mut options = Options::new().port(self.card_port);
        if let Some(pkey) = self.pkey {
            options = options.partition(pkey);
        }
        if let Some(dscp) = self.dscp {
            options = options.dscp(dscp);
        }
        if let Some(priority) = self.priority {
            options = options.priority(priority);
        }
        options
    }

    pub(crate) fn addresses(&self) -> impl Iterator<Item = IpAddress> {
        self.ip.iter().map(|address| {
            let address = address.port(self.card_port);
            let address = self.pkey.map_or(address, |pkey| address.partition(pkey));
            let address = self.vlan.map_or(address, |id| address.vlan(id));
            let gateway = self
                .gateway
                .filter(|gateway| gateway.is_ipv4() == address.ip().is_ipv4());
            gateway.map_or(address, |gateway| address.gateway(gateway))
        })
    }
}
