//! An IP address of a port, with its subnet.

use core::fmt;
use core::net::IpAddr;
use core::str::FromStr;

use bareverbs_mlx4::{PKey, PortNumber, RoceVersion};

const HIGHEST_VLAN: u16 = 4094;

/// The part of a port's network that an address is in, or that a frame came by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Segment {
    pub(crate) vlan: Option<u16>,
    /// A full member's key; None for each partition that the port has IP in.
    pub(crate) partition: Option<PKey>,
}

impl Segment {
    pub(crate) fn is_in(self, partition: PKey) -> bool {
        self.partition
            .is_none_or(|own| own.partition() == partition.partition())
    }

    pub(crate) fn covers(self, other: Self) -> bool {
        self.vlan == other.vlan && other.partition.is_none_or(|other| self.is_in(other))
    }
}

/// An IP address for a port, written `10.0.0.1/24` or `fd00::1/64`.
///
/// On InfiniBand it is an IPoIB address. On Ethernet it is also a GID, which Linux can connect to
/// with any version of RoCE that the card has.
///
/// ```
/// use bareverbs::{IpAddress, RoceVersion};
///
/// let address = "10.0.0.1/24".parse::<IpAddress>()?.vlan(7).roce(RoceVersion::V1);
/// assert_eq!(address.to_string(), "10.0.0.1/24");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct IpAddress {
    pub(crate) address: IpAddr,
    prefix_length: u8,
    pub(crate) port: PortNumber,
    pub(crate) gateway: Option<IpAddr>,
    pub(crate) vlan: Option<u16>,
    pub(crate) partition: Option<PKey>,
    pub(crate) roce: Option<RoceVersion>,
    #[cfg(feature = "verbs-cm")]
    is_unique: bool,
}

impl IpAddress {
    /// An address on port 1, in a subnet of all that share its first `prefix_length` bits.
    pub const fn new(address: IpAddr, prefix_length: u8) -> Self {
        Self {
            address,
            prefix_length,
            port: PortNumber::One,
            gateway: None,
            vlan: None,
            partition: None,
            roce: None,
            #[cfg(feature = "verbs-cm")]
            is_unique: false,
        }
    }

    /// Puts it on another port.
    pub const fn port(self, port: PortNumber) -> Self {
        Self { port, ..self }
    }

    /// Reaches and answers other subnets through this router, which takes RoCE v2.
    pub const fn gateway(self, gateway: IpAddr) -> Self {
        Self {
            gateway: Some(gateway),
            ..self
        }
    }

    /// Puts it in an Ethernet VLAN, 1 to 4094.
    pub const fn vlan(self, id: u16) -> Self {
        Self {
            vlan: Some(id),
            ..self
        }
    }

    /// Puts it in one InfiniBand partition, as on Linux's `ib0.8001`; the membership bit is ignored.
    ///
    /// Unless set it is in each of the port's partitions that has IPoIB, up to three, of which full
    /// memberships come first.
    pub const fn partition(self, pkey: PKey) -> Self {
        Self {
            partition: Some(crate::path::full_member(pkey)),
            ..self
        }
    }

    /// Connects from it with this version of RoCE, and not with the newest that the card has.
    pub const fn roce(self, version: RoceVersion) -> Self {
        Self {
            roce: Some(version),
            ..self
        }
    }

    /// Vouches that no other host has it, so that the port uses it without asking first.
    #[cfg(feature = "verbs-cm")]
    pub const fn unique(self) -> Self {
        Self {
            is_unique: true,
            ..self
        }
    }

    pub(super) fn needs_probes(&self) -> bool {
        #[cfg(feature = "verbs-cm")]
        if self.is_unique {
            return false;
        }
        true
    }

    /// The address alone.
    #[must_use]
    pub const fn ip(&self) -> IpAddr {
        self.address
    }

    pub(crate) fn segment(&self) -> Segment {
        Segment {
            vlan: self.vlan,
            partition: self.partition,
        }
    }

    pub(super) fn check(&self) -> Result<(), &'static str> {
        let names_one_port = |address: IpAddr| match address {
            IpAddr::V4(ip) => {
                !(ip.is_unspecified() || ip.is_multicast() || ip.is_loopback() || ip.is_broadcast())
            }
            IpAddr::V6(ip) => {
                cfg!(feature = "ipv6")
                    && !(ip.is_unspecified() || ip.is_multicast() || ip.is_loopback())
                    && ip.to_ipv4_mapped().is_none()
            }
        };
        let is_neighbour = |gateway: IpAddr| match gateway {
            IpAddr::V6(gateway) if gateway.is_unicast_link_local() => self.address.is_ipv6(),
            _ => {
                names_one_port(gateway)
                    && self.is_on_link(gateway)
                    && !is_same(&gateway, &self.address)
            }
        };
        if !cfg!(feature = "ipv6") && self.address.is_ipv6() {
            Err("it needs the `ipv6` feature")
        } else if !names_one_port(self.address) {
            Err("it is unspecified, loopback, multicast or IPv4 written as IPv6")
        } else if self.prefix_length > bits(&self.address).1 {
            Err("the prefix is longer than the address")
        } else if self.has_broadcast(self.address) {
            Err("it is its subnet's broadcast address")
        } else if !self.gateway.is_none_or(is_neighbour) {
            Err("the gateway is not another address in its subnet")
        } else if self
            .vlan
            .is_some_and(|id| !(1..=HIGHEST_VLAN).contains(&id))
        {
            Err("a VLAN ID is 1 to 4094")
        } else if self.partition.is_some_and(|key| key.partition() == 0) {
            Err("a partition is 1 to 0x7fff, with or without the membership bit")
        } else {
            Ok(())
        }
    }

    pub(crate) fn is_on_link(&self, other: IpAddr) -> bool {
        let (own, other) = (bits(&self.address), bits(&other));
        own.1 == other.1 && (own.0 ^ other.0).leading_zeros() >= self.prefix_length.into()
    }

    /// Whether `other` stands for all hosts of its subnet. One of two addresses has no such thing.
    pub(crate) fn has_broadcast(&self, other: IpAddr) -> bool {
        let host_bits = u32::BITS.saturating_sub(self.prefix_length.into());
        matches!(other, IpAddr::V4(ip) if ip.to_bits().trailing_ones() >= host_bits)
            && host_bits > 1
            && self.is_on_link(other)
    }

    /// How well it suits as the source for `destination`; None if that cannot be reached from it.
    pub(crate) fn rank_for(&self, destination: IpAddr) -> Option<u8> {
        if self.is_on_link(destination) {
            return Some(self.prefix_length + 1);
        }
        let is_link_local = matches!(destination, IpAddr::V6(ip) if ip.is_unicast_link_local());
        self.gateway
            .filter(|gateway| gateway.is_ipv4() == destination.is_ipv4() && !is_link_local)
            .map(|_| 0)
    }
}

/// `==`, which on addresses is long, being byte by byte.
pub(super) fn is_same(one: &IpAddr, other: &IpAddr) -> bool {
    bits(one) == bits(other)
}

/// The address at the top of a number, and its length.
fn bits(address: &IpAddr) -> (u128, u8) {
    match address {
        IpAddr::V4(address) => (
            u128::from(address.to_bits()) << (u128::BITS - u32::BITS),
            u32::BITS as u8,
        ),
        IpAddr::V6(address) => (
            if cfg!(feature = "ipv6") {
                address.to_bits()
            } else {
                0
            },
            u128::BITS as u8,
        ),
    }
}

impl fmt::Display for IpAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address, self.prefix_length)
    }
}

/// Text that is no [`IpAddress`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}: write 10.0.0.1/24 or fd00::1/64")]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct ParseIpAddressError(&'static str);

impl FromStr for IpAddress {
    type Err = ParseIpAddressError;

    fn from_str(text: &str) -> Result<Self, ParseIpAddressError> {
        let (address, prefix_length) = text
            .split_once('/')
            .ok_or(ParseIpAddressError("no prefix length"))?;
        let parsed = Self::new(
            address
                .parse()
                .map_err(|_| ParseIpAddressError("not an IP address"))?,
            prefix_length
                .parse()
                .map_err(|_| ParseIpAddressError("not a prefix length"))?,
        );
        parsed.check().map(|()| parsed).map_err(ParseIpAddressError)
    }
}
