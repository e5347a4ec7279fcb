//! The packet headers of a management datagram, which software builds for QP0 and QP1.

use bitfield_struct::bitfield;
use zerocopy::big_endian::{U16, U32};
use zerocopy::{Immutable, IntoBytes};

use crate::queue::{Global, Path};
use crate::verbs::wqe::LONGEST_HEADERS;
use crate::{Lid, MAD_BYTES, PKey, Psn, QKey, Qpn};

/// The card computes the invariant CRC, but the packet must have room for it.
pub(super) const ICRC_LEN: usize = 4;
/// From the base transport header to the end of the ICRC.
const TRANSPORT_LEN: usize = size_of::<TransportHeaders>() + MAD_BYTES + ICRC_LEN;
pub(super) const MANAGEMENT_LANE: u8 = 15;
const NEXT_IS_TRANSPORT: u8 = 0x1b;
const DATAGRAM_SEND: u8 = 0x64;

#[bitfield(u16, order = Msb, repr = U16, from = U16::new, into = U16::get)]
#[derive(IntoBytes, Immutable)]
struct Link {
    #[bits(4)]
    lane: u8,
    #[bits(4)]
    __: u8,
    #[bits(4)]
    level: u8,
    #[bits(2)]
    __: u8,
    #[bits(1, default = true)]
    infiniband: bool,
    global: bool,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct LocalHeader {
    link: Link,
    destination: U16,
    words: U16,
    source: U16,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct GlobalHeader {
    class_and_flow: U32,
    len: U16,
    next: u8,
    hop_limit: u8,
    source: [u8; 16],
    destination: [u8; 16],
}

impl GlobalHeader {
    fn new(global: &Global, next: u8, len: usize) -> Self {
        const VERSION: u8 = 6;
        Self {
            class_and_flow: global
                .class_and_flow()
                .with_lead(VERSION)
                .into_bits()
                .into(),
            len: (len as u16).into(),
            next,
            hop_limit: global.hop_limit,
            source: global.source.octets(),
            destination: global.destination.octets(),
        }
    }
}

/// The base and datagram transport headers.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct TransportHeaders {
    opcode: u8,
    flags: u8,
    pkey: U16,
    destination: U32,
    psn: U32,
    qkey: U32,
    source: U32,
}

impl TransportHeaders {
    pub(super) fn new(source: Qpn, destination: Qpn, qkey: QKey, pkey: PKey, psn: Psn) -> Self {
        Self {
            opcode: DATAGRAM_SEND,
            flags: 0,
            pkey: pkey.get().into(),
            destination: destination.get().into(),
            psn: psn.get().into(),
            qkey: qkey.get().into(),
            source: source.get().into(),
        }
    }
}

/// Everything that goes before the datagram.
#[derive(Debug)]
pub(super) struct Headers(pub(super) heapless::Vec<u8, LONGEST_HEADERS, u8>);

impl Headers {
    /// `lane` is the virtual lane, on InfiniBand.
    pub(super) fn new(path: &Path, lane: u8, transport: &TransportHeaders) -> Self {
        let mut headers = Self(heapless::Vec::new());
        #[cfg(feature = "roce")]
        if let (Some(ethernet), Some(global)) = (&path.ethernet, &path.global) {
            headers.push_roce(path, ethernet, global);
        }
        if headers.0.is_empty() {
            headers.push_infiniband(path, lane);
        }
        headers.push(transport);
        headers
    }

    fn push(&mut self, header: &(impl IntoBytes + Immutable)) {
        let fits = self.0.extend_from_slice(header.as_bytes());
        debug_assert!(fits.is_ok());
    }

    fn push_infiniband(&mut self, path: &Path, lane: u8) {
        let global_len = path.global.map_or(0, |_| size_of::<GlobalHeader>());
        // The card adds our base LID to the path bits, unless the packet is for any neighbour.
        let source = if path.lid == Lid::PERMISSIVE {
            path.lid.get()
        } else {
            path.source().bits().into()
        };
        self.push(&LocalHeader {
            link: Link::new()
                .with_lane(lane)
                .with_level(path.level())
                .with_global(path.global.is_some()),
            destination: path.lid.get().into(),
            words: (((size_of::<LocalHeader>() + global_len + TRANSPORT_LEN) / 4) as u16).into(),
            source: source.into(),
        });
        if let Some(global) = &path.global {
            self.push(&GlobalHeader::new(global, NEXT_IS_TRANSPORT, TRANSPORT_LEN));
        }
    }
}

#[cfg(feature = "roce")]
mod roce {
    use core::net::IpAddr;

    use super::*;
    use crate::RoceVersion;
    use crate::queue::Ethernet;

    const VLAN: u16 = 0x8100;
    const ROCE_V1: u16 = 0x8915;
    const IPV4: u16 = 0x0800;
    const IPV6: u16 = 0x86dd;
    const UDP: u8 = 17;
    const UDP_LEN: usize = 8 + TRANSPORT_LEN;
    const SOURCE_PORT: u16 = 0xc000;
    const ROCE_PORT: u16 = 4791;

    #[derive(IntoBytes, Immutable)]
    #[repr(C)]
    struct Ipv4Header {
        version_and_words: u8,
        service: u8,
        len: U16,
        id: U16,
        fragment: U16,
        time_to_live: u8,
        protocol: u8,
        checksum: U16,
        source: [u8; 4],
        destination: [u8; 4],
    }

    impl Ipv4Header {
        fn new(global: &Global, source: [u8; 4], destination: [u8; 4]) -> Self {
            const DO_NOT_FRAGMENT: u16 = 0x4000;
            let header = Self {
                version_and_words: 0x45,
                service: global.traffic_class,
                len: ((size_of::<Self>() + UDP_LEN) as u16).into(),
                id: 0.into(),
                fragment: DO_NOT_FRAGMENT.into(),
                time_to_live: global.hop_limit,
                protocol: UDP,
                checksum: 0.into(),
                source,
                destination,
            };
            let sum = header
                .as_bytes()
                .as_chunks()
                .0
                .iter()
                .fold(0u16, |sum, word| {
                    let (sum, carry) = sum.overflowing_add(u16::from_be_bytes(*word));
                    sum + u16::from(carry)
                });
            Self {
                checksum: (!sum).into(),
                ..header
            }
        }
    }

    impl Headers {
        pub(super) fn push_roce(&mut self, path: &Path, ethernet: &Ethernet, global: &Global) {
            self.push(&[ethernet.destination.octets(), ethernet.source.octets()]);
            if let Some(tag) = path.vlan_tag() {
                self.push(&[VLAN, tag.into()].map(U16::new));
            }
            match (
                ethernet.version,
                global.source.to_ip(),
                global.destination.to_ip(),
            ) {
                (RoceVersion::V1, ..) => {
                    self.push(&U16::new(ROCE_V1));
                    return self.push(&GlobalHeader::new(global, NEXT_IS_TRANSPORT, TRANSPORT_LEN));
                }
                (_, IpAddr::V4(source), IpAddr::V4(destination)) => {
                    self.push(&U16::new(IPV4));
                    self.push(&Ipv4Header::new(
                        global,
                        source.octets(),
                        destination.octets(),
                    ));
                }
                _ => {
                    self.push(&U16::new(IPV6));
                    self.push(&GlobalHeader::new(global, UDP, UDP_LEN));
                }
            }
            // The ICRC stands in for the UDP checksum.
            self.push(&[SOURCE_PORT, ROCE_PORT, UDP_LEN as u16, 0].map(U16::new));
        }
    }
}
