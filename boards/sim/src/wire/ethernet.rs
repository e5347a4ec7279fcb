//! Ethernet, IP and UDP headers.

use std::net::{Ipv4Addr, Ipv6Addr};

use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub(crate) use super::layout::Grh as Ipv6;
use super::{GlobalRoute, MacRoute};

pub(crate) const TYPE_IPV4: u16 = 0x0800;
pub(crate) const TYPE_IPV6: u16 = 0x86dd;
pub(crate) const TYPE_VLAN: u16 = 0x8100;
pub(crate) const TYPE_ROCE: u16 = 0x8915;
pub(crate) const PROTOCOL_TCP: u8 = 6;
pub(crate) const PROTOCOL_UDP: u8 = 17;
/// The two MAC addresses, after which a VLAN tag goes.
pub(crate) const ADDRESS_BYTES: usize = 12;
pub(crate) const TAG_BYTES: usize = 4;
pub(crate) const VLAN_ID_MASK: u16 = 0x0fff;
/// Shorter frames are padded to this length.
pub(crate) const MINIMUM_FRAME: usize = 60;

const VERSION_4_WITHOUT_OPTIONS: u8 = 0x45;
const DONT_FRAGMENT: u16 = 0x4000;

/// Whether a MAC address names a group, broadcast included.
pub(crate) fn is_multicast(mac: [u8; 6]) -> bool {
    mac[0] & 1 != 0
}

/// Splits a frame into its header, its EtherType and the rest.
pub(crate) fn split(frame: &[u8]) -> Option<(MacRoute, u16, &[u8])> {
    let (&destination, rest) = frame.split_first_chunk()?;
    let (&source, rest) = rest.split_first_chunk()?;
    let (mut ether_type, mut rest) = U16::read_from_prefix(rest).ok()?;
    let mut vlan_tag = None;
    if ether_type == TYPE_VLAN {
        let tag;
        ([tag, ether_type], rest) = <[U16; 2]>::read_from_prefix(rest).ok()?;
        vlan_tag = Some(tag.get());
    }
    Some((
        MacRoute {
            destination,
            source,
            vlan_tag,
        },
        ether_type.get(),
        rest,
    ))
}

/// Appends an Ethernet header.
pub(crate) fn emit(route: &MacRoute, ether_type: u16, frame: &mut Vec<u8>) {
    frame.extend(route.destination);
    frame.extend(route.source);
    if let Some(tag) = route.vlan_tag {
        frame.extend(TYPE_VLAN.to_be_bytes());
        frame.extend(tag.to_be_bytes());
    }
    frame.extend(ether_type.to_be_bytes());
}

/// The one's-complement sum of `parts`, all but the last of which have an even length.
pub(crate) fn internet_sum(parts: &[&[u8]]) -> u16 {
    let words = parts.iter().flat_map(|part| part.chunks(2));
    let mut sum: u64 = words
        .map(|word| u64::from(u16::from_be_bytes([word[0], *word.get(1).unwrap_or(&0)])))
        .sum();
    while sum > u64::from(u16::MAX) {
        sum = (sum >> u16::BITS) + u64::from(sum as u16);
    }
    sum as u16
}

/// The fixed part of an IPv4 header.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Ipv4 {
    version_and_length: u8,
    pub(crate) type_of_service: u8,
    pub(crate) total_length: U16,
    pub(crate) identification: U16,
    fragment: U16,
    pub(crate) time_to_live: u8,
    pub(crate) protocol: u8,
    pub(crate) checksum: U16,
    pub(crate) source: [u8; 4],
    pub(crate) destination: [u8; 4],
}

impl Ipv4 {
    /// The header of a UDP datagram along `route`, if that joins IPv4-mapped GIDs.
    pub(super) fn for_udp(route: &GlobalRoute, udp_length: usize) -> Option<Self> {
        let address = |gid| {
            Ipv6Addr::from(gid)
                .to_ipv4_mapped()
                .map(|address| address.octets())
        };
        let mut header = Self {
            version_and_length: VERSION_4_WITHOUT_OPTIONS,
            type_of_service: route.traffic_class,
            total_length: U16::new((size_of::<Self>() + udp_length) as u16),
            identification: U16::ZERO,
            fragment: U16::new(DONT_FRAGMENT),
            time_to_live: route.hop_limit,
            protocol: PROTOCOL_UDP,
            checksum: U16::ZERO,
            source: address(route.source)?,
            destination: address(route.destination)?,
        };
        header.checksum.set(!internet_sum(&[header.as_bytes()]));
        Some(header)
    }

    pub(super) fn route(&self) -> GlobalRoute {
        let gid = |address| Ipv4Addr::from(address).to_ipv6_mapped().octets();
        GlobalRoute {
            traffic_class: self.type_of_service,
            flow_label: 0,
            hop_limit: self.time_to_live,
            source: gid(self.source),
            destination: gid(self.destination),
        }
    }

    /// The length of the header with its options.
    pub(crate) fn header_length(&self) -> usize {
        usize::from(self.version_and_length & 0xf) * 4
    }

    pub(crate) fn is_fragment(&self) -> bool {
        self.fragment.get() & !DONT_FRAGMENT != 0
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Udp {
    pub(crate) source_port: U16,
    pub(crate) destination_port: U16,
    pub(crate) length: U16,
    pub(crate) checksum: U16,
}
