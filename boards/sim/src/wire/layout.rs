//! InfiniBand headers as they lie on the wire.

use bitfield_struct::bitfield;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::GlobalRoute;

pub(crate) const ICRC_BYTES: usize = 4;
pub(crate) const GRH_BYTES: usize = size_of::<Grh>();
/// Packet lengths count, and payloads are padded to, words of this size.
pub(super) const WORD: usize = 4;
/// What follows an LRH.
pub(super) const NEXT_IS_BTH: u8 = 2;
pub(super) const NEXT_IS_GRH: u8 = 3;
/// The GRH's next-header code for a BTH.
pub(super) const GRH_NEXT_IS_BTH: u8 = 0x1b;

/// The local route header.
#[bitfield(u64, order = Msb, repr = U64, from = U64::new, into = U64::get)]
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
pub(crate) struct Lrh {
    #[bits(4)]
    pub(crate) lane: u8,
    #[bits(4)]
    __: u8,
    #[bits(4)]
    pub(crate) service_level: u8,
    #[bits(2)]
    __: u8,
    #[bits(2)]
    pub(crate) next_header: u8,
    pub(crate) destination: u16,
    #[bits(5)]
    __: u8,
    #[bits(11)]
    pub(crate) words: usize,
    pub(crate) source: u16,
}

#[bitfield(u32, order = Msb, repr = U32, from = U32::new, into = U32::get)]
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
pub(crate) struct Flow {
    #[bits(4)]
    pub(crate) version: u8,
    pub(crate) traffic_class: u8,
    #[bits(20)]
    pub(crate) label: u32,
}

/// The global route header, which is also the IPv6 header.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Grh {
    pub(crate) flow: Flow,
    pub(crate) payload_length: U16,
    pub(crate) next_header: u8,
    pub(crate) hop_limit: u8,
    pub(crate) source: [u8; 16],
    pub(crate) destination: [u8; 16],
}

impl Grh {
    pub(super) fn new(route: &GlobalRoute, next_header: u8, payload_length: usize) -> Self {
        Self {
            flow: Flow::new()
                .with_version(6)
                .with_traffic_class(route.traffic_class)
                .with_label(route.flow_label),
            payload_length: U16::new(payload_length as u16),
            next_header,
            hop_limit: route.hop_limit,
            source: route.source,
            destination: route.destination,
        }
    }

    pub(super) fn route(&self) -> GlobalRoute {
        GlobalRoute {
            traffic_class: self.flow.traffic_class(),
            flow_label: self.flow.label(),
            hop_limit: self.hop_limit,
            source: self.source,
            destination: self.destination,
        }
    }
}

#[bitfield(u8, order = Msb)]
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
pub(super) struct BthFlags {
    pub(super) solicited: bool,
    pub(super) migrated: bool,
    #[bits(2)]
    pub(super) padding: usize,
    #[bits(4)]
    __: u8,
}

/// A byte followed by a 24-bit number, the shape of most transport header words.
#[bitfield(u32, order = Msb, repr = U32, from = U32::new, into = U32::get)]
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
pub(super) struct Numbered {
    pub(super) high: u8,
    #[bits(24)]
    pub(super) number: u32,
}

/// In the high byte of the BTH's PSN word.
pub(super) const ACK_REQUEST: u8 = 0x80;

/// In the high byte of the BTH's QP word: the backward congestion notification.
pub(super) const BECN: u8 = 0x40;

/// The base transport header.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Bth {
    pub(super) opcode: u8,
    pub(super) flags: BthFlags,
    pub(super) partition_key: U16,
    pub(super) destination_qp: Numbered,
    pub(super) psn: Numbered,
}

/// The datagram extended transport header.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Deth {
    pub(super) queue_key: U32,
    pub(super) source_qp: Numbered,
}

/// The RDMA extended transport header.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Reth {
    pub(super) address: U64,
    pub(super) remote_key: U32,
    pub(super) length: U32,
}

/// The atomic extended transport header.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct AtomicEth {
    pub(super) address: U64,
    pub(super) remote_key: U32,
    pub(super) swap_or_add: U64,
    pub(super) compare: U64,
}
