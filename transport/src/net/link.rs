//! What differs between Ethernet and IPoIB: hardware addresses, link headers and groups.

#![cfg_attr(not(feature = "roce"), allow(dead_code, unused_imports))]

use core::net::IpAddr;

use bareverbs_mlx4::{Gid, MacAddress, PKey, Qpn};
use smoltcp::wire::{
    ArpHardware, ETHERNET_HEADER_LEN, EthernetAddress, EthernetFrame, EthernetProtocol,
};
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::Segment;

const VLAN_TAGGED: EthernetProtocol = EthernetProtocol::Unknown(0x8100);
const ARP_INFINIBAND: ArpHardware = ArpHardware::Unknown(32);
const VLAN_ID: u16 = 0x0fff;
pub(crate) const VLAN_TAG_BYTES: usize = size_of::<VlanTag>();
#[cfg(any(test, feature = "smoltcp-014"))]
const BOTH_MACS: usize = 2 * size_of::<MacAddress>();
const SHORTEST_ETHERNET_FRAME: usize = 60;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct VlanTag {
    priority_and_id: U16,
    protocol: U16,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct IpoibHeader {
    protocol: U16,
    reserved: U16,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct IpoibAddress {
    /// The top byte offers connected mode, which this side ignores and never offers.
    qpn: U32,
    gid: [u8; 16],
}

/// Where on its link an interface is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LinkAddress {
    #[cfg(feature = "roce")]
    Ethernet(MacAddress),
    InfiniBand {
        qpn: Qpn,
        gid: Gid,
        partition: PKey,
    },
}

/// Whom a frame is for. An Ethernet frame also says so itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Recipient {
    /// Whoever sent the frame that it answers.
    Sender,
    /// That port, at the queue pair in its IPoIB address. Some drivers send from other queue pairs.
    SendersQueue(Qpn),
    /// On IPoIB, all that is for any group goes to the broadcast group, which needs no further join.
    Group,
}

/// A frame that has been written to the start of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Outgoing {
    pub(crate) length: usize,
    pub(crate) to: Recipient,
}

impl Outgoing {
    /// Addresses an answer to the hardware address that its question gave.
    pub(super) fn to(self, asker: Option<LinkAddress>) -> Self {
        match asker {
            Some(LinkAddress::InfiniBand { qpn, .. }) => Self {
                to: Recipient::SendersQueue(qpn),
                ..self
            },
            _ => self,
        }
    }
}

/// A received frame.
pub(crate) struct Frame<'b> {
    /// The Ethernet source; IPoIB frames have none.
    source: MacAddress,
    pub(crate) vlan: Option<u16>,
    pub(crate) protocol: EthernetProtocol,
    pub(crate) payload: &'b [u8],
}

impl<'b> Frame<'b> {
    /// `stripped_tag` is the VLAN tag, if the card has taken it out of the frame.
    #[cfg(feature = "roce")]
    pub(crate) fn ethernet(bytes: &'b [u8], stripped_tag: Option<u16>) -> Option<Self> {
        let frame = EthernetFrame::new_checked(bytes).ok()?;
        let source =
            Some(MacAddress::new(frame.src_addr().0)).filter(|source| !source.is_multicast())?;
        let (mut tag, mut protocol, mut payload) =
            (stripped_tag, frame.ethertype(), frame.payload());
        if protocol == VLAN_TAGGED && tag.is_none() {
            let (inline, rest) = VlanTag::ref_from_prefix(payload).ok()?;
            (tag, protocol, payload) = (
                Some(inline.priority_and_id.get()),
                inline.protocol.get().into(),
                rest,
            );
        }
        // A tag with ID 0 carries only a priority.
        let vlan = tag.map(|tag| tag & VLAN_ID).filter(|&id| id != 0);
        Some(Self {
            source,
            vlan,
            protocol,
            payload,
        })
    }

    pub(crate) fn ipoib(bytes: &'b [u8]) -> Option<Self> {
        let (header, payload) = IpoibHeader::ref_from_prefix(bytes).ok()?;
        Some(Self {
            source: MacAddress::default(),
            vlan: None,
            protocol: header.protocol.get().into(),
            payload,
        })
    }

    /// Whether it is an Ethernet frame that the port itself has sent.
    pub(super) fn is_from(&self, own: LinkAddress) -> bool {
        match own {
            #[cfg(feature = "roce")]
            LinkAddress::Ethernet(mac) => mac == self.source,
            LinkAddress::InfiniBand { .. } => false,
        }
    }

    /// The envelope of an answer.
    pub(super) fn back(&self) -> LinkHeader {
        LinkHeader {
            destination: self.source,
            vlan: self.vlan,
            protocol: self.protocol,
        }
    }
}

/// What a link header says.
pub(super) struct LinkHeader {
    pub(super) destination: MacAddress,
    pub(super) vlan: Option<u16>,
    pub(super) protocol: EthernetProtocol,
}

impl LinkAddress {
    pub(crate) fn partition(self) -> PKey {
        match self {
            #[cfg(feature = "roce")]
            Self::Ethernet(_) => PKey::DEFAULT,
            Self::InfiniBand { partition, .. } => partition,
        }
    }

    /// Where a frame of this link is, if it has `vlan`.
    pub(super) fn segment(self, vlan: Option<u16>) -> Segment {
        let partition = Some(self.partition());
        Segment { vlan, partition }
    }

    pub(super) fn arp_type(self) -> ArpHardware {
        match self {
            #[cfg(feature = "roce")]
            Self::Ethernet(_) => ArpHardware::Ethernet,
            Self::InfiniBand { .. } => ARP_INFINIBAND,
        }
    }

    pub(super) fn length(self) -> usize {
        match self {
            #[cfg(feature = "roce")]
            Self::Ethernet(mac) => mac.octets().len(),
            Self::InfiniBand { .. } => size_of::<IpoibAddress>(),
        }
    }

    pub(super) fn bytes(self) -> heapless::Vec<u8, { size_of::<IpoibAddress>() }> {
        match self {
            #[cfg(feature = "roce")]
            Self::Ethernet(mac) => heapless::Vec::from_array(mac.octets()),
            Self::InfiniBand { qpn, gid, .. } => {
                let address = IpoibAddress {
                    qpn: qpn.get().into(),
                    gid: gid.octets(),
                };
                heapless::Vec::from_slice(address.as_bytes()).unwrap_or_default()
            }
        }
    }

    /// Reads the address of another port on the same kind of link, from the end of `bytes`.
    pub(super) fn read_neighbour(self, bytes: &[u8]) -> Option<Self> {
        let neighbour = match self {
            #[cfg(feature = "roce")]
            Self::Ethernet(_) => Self::Ethernet(
                Some(MacAddress::new(*bytes.last_chunk()?)).filter(|mac| !mac.is_multicast())?,
            ),
            Self::InfiniBand { partition, .. } => {
                let (_, address) = IpoibAddress::ref_from_suffix(bytes).ok()?;
                let gid = Some(Gid::read(&address.gid)).filter(|gid| !gid.is_multicast())?;
                Self::InfiniBand {
                    qpn: Qpn::new(address.qpn.get()),
                    gid,
                    partition,
                }
            }
        };
        // A port hears its own multicasts.
        (neighbour != self).then_some(neighbour)
    }

    /// Writes a link header to `out`, and returns the zeroed `length` bytes after it; None if they do not fit.
    pub(super) fn begin_frame<'o>(
        self,
        link_header: &LinkHeader,
        length: usize,
        out: &'o mut [u8],
    ) -> Option<(Outgoing, &'o mut [u8])> {
        let (header, shortest) = match self {
            #[cfg(feature = "roce")]
            Self::Ethernet(_) => (
                ETHERNET_HEADER_LEN + link_header.vlan.map_or(0, |_| VLAN_TAG_BYTES),
                SHORTEST_ETHERNET_FRAME,
            ),
            Self::InfiniBand { .. } => (size_of::<IpoibHeader>(), 0),
        };
        let Some(out) = out.get_mut(..shortest.max(header + length)) else {
            return super::dropped("no send buffer is free, or long enough");
        };
        out.fill(0);
        let protocol = u16::from(link_header.protocol).into();
        match self {
            #[cfg(feature = "roce")]
            Self::Ethernet(own) => {
                let mut frame = EthernetFrame::new_unchecked(&mut *out);
                frame.set_dst_addr(EthernetAddress(link_header.destination.octets()));
                frame.set_src_addr(EthernetAddress(own.octets()));
                frame.set_ethertype(
                    link_header
                        .vlan
                        .map_or(link_header.protocol, |_| VLAN_TAGGED),
                );
                if let Some(id) = link_header.vlan {
                    VlanTag {
                        priority_and_id: id.into(),
                        protocol,
                    }
                    .write_to_prefix(frame.payload_mut())
                    .ok()?;
                }
            }
            Self::InfiniBand { .. } => IpoibHeader {
                protocol,
                reserved: U16::ZERO,
            }
            .write_to_prefix(out)
            .ok()?,
        }
        let to = if link_header.destination.is_multicast() {
            Recipient::Group
        } else {
            Recipient::Sender
        };
        Some((
            Outgoing {
                length: out.len(),
                to,
            },
            &mut out[header..header + length],
        ))
    }
}

/// The frame without its VLAN tag, if it has one.
#[cfg(any(test, feature = "smoltcp-014"))]
pub(crate) fn remove_tag(frame: &mut [u8]) -> &[u8] {
    if !EthernetFrame::new_checked(&*frame).is_ok_and(|header| {
        header.ethertype() == VLAN_TAGGED && header.payload().len() >= VLAN_TAG_BYTES
    }) {
        return frame;
    }
    frame.copy_within(..BOTH_MACS, VLAN_TAG_BYTES);
    &frame[VLAN_TAG_BYTES..]
}

/// Tags a frame that has been written [`VLAN_TAG_BYTES`] into `buffer`.
#[cfg(any(test, feature = "smoltcp-014"))]
pub(crate) fn insert_tag(buffer: &mut [u8], vlan: u16) {
    buffer.copy_within(VLAN_TAG_BYTES..VLAN_TAG_BYTES + BOTH_MACS, 0);
    let tag = [u16::from(VLAN_TAGGED), vlan].map(U16::new);
    buffer[BOTH_MACS..][..VLAN_TAG_BYTES].copy_from_slice(tag.as_bytes());
}

/// The Ethernet group of an IP group (RFC 1112, RFC 2464).
pub(crate) fn ethernet_group(group: IpAddr) -> MacAddress {
    let [.., a, b, c, d] = Gid::from(group).octets();
    MacAddress::new(match group {
        IpAddr::V4(_) => [0x01, 0x00, 0x5e, b & 0x7f, c, d],
        IpAddr::V6(_) => [0x33, 0x33, a, b, c, d],
    })
}

/// The InfiniBand group of an IP group, or of the IPv4 broadcast address (RFC 4391).
#[cfg(feature = "ipoib")]
pub(crate) fn ipoib_group(group: IpAddr, pkey: PKey) -> Gid {
    const TRANSIENT_LINK_LOCAL: u64 = 0xff12;
    let (signature, id): (u64, u128) = match group {
        IpAddr::V4(group) if group.is_broadcast() => (0x401b, group.to_bits().into()),
        IpAddr::V4(group) => (0x401b, (group.to_bits() % (1 << 28)).into()),
        IpAddr::V6(group) => (0x601b, group.to_bits() % (1 << 80)),
    };
    let prefix = TRANSIENT_LINK_LOCAL << 48
        | signature << 32
        | u64::from(crate::path::full_member(pkey).get()) << 16;
    Gid::new((u128::from(prefix) << u64::BITS | id).to_be_bytes())
}
