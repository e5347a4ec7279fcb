//! A member's addresses, which all follow from its number.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Range;

use crate::wire::MULTICAST_LIDS;
use crate::{CardType, Model};

/// Where the fabric's subnet manager and administrator are.
pub(super) const MANAGER_LID: u16 = 1;
pub(super) const NUMBERS: Range<u16> = MANAGER_LID + 1..MULTICAST_LIDS.start;
pub(super) const SUBNET_PREFIX: u64 = 0xfe80 << 48;

/// Set aside for test networks by RFC 2544.
const IPV4_NETWORK: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);
const IPV6_NETWORK: Ipv6Addr = Ipv6Addr::new(0xfd62, 0x7662, 0, 0, 0, 0, 0, 0);

/// The addresses of a [`Member`](super::Member), which no other live member of its fabric has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Peer(u16);

impl Peer {
    pub(super) fn from_lid(lid: u16) -> Option<Self> {
        NUMBERS.contains(&lid).then_some(Self(lid))
    }

    /// The member that would have this IP address or link-local GID, whether or not it exists.
    pub fn from_ip(ip: IpAddr) -> Option<Self> {
        match ip.to_canonical() {
            IpAddr::V4(ip) => Self::from_lid(ip.to_bits() as u16).filter(|it| it.ipv4() == ip),
            IpAddr::V6(ip) => (Self::from_lid(ip.to_bits() as u16).filter(|it| it.ipv6() == ip))
                .or_else(|| Self::from_gid(ip.octets()))
                .or_else(|| Self::from_link_local(ip)),
        }
    }

    pub(super) fn from_gid(gid: [u8; 16]) -> Option<Self> {
        Self::from_guid(u128::from_be_bytes(gid) as u64).filter(|it| it.gid().octets() == gid)
    }

    /// From the address that IPv6 and RoCE make of a MAC address.
    fn from_link_local(ip: Ipv6Addr) -> Option<Self> {
        const UNIVERSAL: u8 = 1 << 1;
        match ip.octets() {
            [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a, b, c, 0xff, 0xfe, d, e, f] => {
                Self::from_mac([a ^ UNIVERSAL, b, c, d, e, f])
            }
            _ => None,
        }
    }

    pub(super) fn from_mac(mac: [u8; 6]) -> Option<Self> {
        let ([a, b, c, d, e, f], [_, _, _, x, y, ..]) = (mac, Self(0).guid().to_be_bytes());
        Self::from_guid(u64::from_be_bytes([a, b, c, x, y, d, e, f])).filter(|it| it.mac() == mac)
    }

    fn from_guid(guid: u64) -> Option<Self> {
        let (first, spacing) = (Self(0).guid(), Self(1).guid() - Self(0).guid());
        Self::from_lid((guid.checked_sub(first)? / spacing).try_into().ok()?)
    }

    pub(super) fn model(self, card: CardType) -> Model {
        Model::new(card, self.0)
    }

    fn guid(self) -> u64 {
        self.model(CardType::ConnectX3).node_guid + 1
    }

    /// Its LID on InfiniBand.
    pub fn lid(self) -> u16 {
        self.0
    }

    /// Its GID on InfiniBand.
    pub fn gid(self) -> Ipv6Addr {
        Ipv6Addr::from_bits(u128::from(SUBNET_PREFIX) << 64 | u128::from(self.guid()))
    }

    /// Its MAC address on Ethernet.
    pub fn mac(self) -> [u8; 6] {
        let [a, b, c, _, _, d, e, f] = self.guid().to_be_bytes();
        [a, b, c, d, e, f]
    }

    /// The IPv4 address that is kept for it, in 198.18.0.0/16.
    pub fn ipv4(self) -> Ipv4Addr {
        Ipv4Addr::from_bits(IPV4_NETWORK.to_bits() | u32::from(self.0))
    }

    /// The IPv6 address that is kept for it, in fd62:7662::/64.
    pub fn ipv6(self) -> Ipv6Addr {
        Ipv6Addr::from_bits(IPV6_NETWORK.to_bits() | u128::from(self.0))
    }

    /// Whichever of those two has the IP version of `other`.
    pub fn ip_like(self, other: IpAddr) -> IpAddr {
        match other {
            IpAddr::V4(_) => self.ipv4().into(),
            IpAddr::V6(_) => self.ipv6().into(),
        }
    }
}

#[test]
fn every_address_leads_back_to_its_member() {
    for peer in NUMBERS.map(Peer) {
        let mapped = peer.ipv4().to_ipv6_mapped();
        for ip in [
            peer.ipv4().into(),
            peer.ipv6().into(),
            peer.gid().into(),
            mapped.into(),
        ] {
            assert_eq!(Peer::from_ip(ip), Some(peer));
        }
        assert_eq!(Peer::from_mac(peer.mac()), Some(peer));
    }
    for stranger in [
        "198.19.0.2",
        "198.18.0.1",
        "fd62:7663::2",
        "fe80::2:c903:b0:22",
    ] {
        assert_eq!(Peer::from_ip(stranger.parse().unwrap()), None);
    }
}
