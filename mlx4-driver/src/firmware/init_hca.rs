//! INIT_HCA's input, which tells the firmware where its tables are.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromZeros, Immutable, IntoBytes};

use super::Limits;
use crate::hw::PAGE;
use crate::icm::{IcmLayout, TableId};
use crate::{Capabilities, Feature, mcg};

/// Stands for the log of the EQ count on a card whose functions share a pool of them.
const SYSTEM_EQS: u8 = 0x1f;

/// A context address whose low byte may hold the log of the table's length.
type TableBase = U64;

#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C, align(4))]
pub(crate) struct InitHca {
    version: u8,
    _reserved0: [u8; 0x0d],
    cache_line: u8,
    _reserved1: [u8; 5],
    flags: U32,
    event_flags: U32,
    _reserved2: [u8; 0x14],
    qps: TableBase,
    _reserved3: [u8; 0x10],
    srqs: TableBase,
    cqs: TableBase,
    _reserved4: [u8; 8],
    alternate_paths: TableBase,
    _reserved5: [u8; 8],
    auxiliary: TableBase,
    _reserved6: [u8; 8],
    eqs: TableBase,
    _reserved7: [u8; 2],
    system_eqs: U16,
    _reserved8: [u8; 4],
    read_responses: TableBase,
    _reserved9: [u8; 0x28],
    multicast: TableBase,
    _reserved10: [u8; 0x0b],
    log_multicast_entry_bytes: u8,
    _reserved11: [u8; 3],
    log_multicast_buckets: u8,
    steering: u8,
    _reserved12: [u8; 2],
    log_multicast_entries: u8,
    _reserved13: [u8; 0x14],
    mpts: TableBase,
    windows: u8,
    _reserved14: [u8; 2],
    log_mpts: u8,
    _reserved15: [u8; 4],
    mtts: TableBase,
    cmpts: TableBase,
    _reserved16: [u8; 0x1a],
    log_doorbell_pages: u8,
    /// Zero for 4 KiB.
    log_doorbell_page_size: u8,
}
const _: () = assert!(size_of::<InitHca>() == 0x12c);

impl InitHca {
    const VERSION: u8 = 2;
    /// 64-byte lines, and the bit that makes the field count.
    const CACHE_LINE_64: u8 = 2 << 5 | 1 << 4;
    const CHECK_DATAGRAM_PORT: u32 = 1 << 0;
    const BIG_ENDIAN_HOST: u32 = 1 << 1;
    const IPOIB_CHECKSUM: u32 = 1 << 3;
    const COUNTERS: u32 = 1 << 4;
    const CABLE_EVENTS: u32 = 1 << 31;
    const STEER_BY_ADDRESS: u8 = 1 << 3;
    const WINDOWS: u8 = 1 << 7;

    /// Completion and event entries keep their default size of 32 bytes.
    // Inlined, it is built a byte at a time on CPUs that need aligned stores.
    #[inline(never)]
    pub(crate) fn new(card: &Capabilities, limits: &Limits, layout: &IcmLayout) -> Self {
        let base = |table| layout.address(table);
        let log = |table| layout.log_entries(table);
        let sized = |table, log: u8| (base(table) | u64::from(log)).into();
        let when = |feature, bits: u32| if card.has(feature) { bits } else { 0 };
        let big_endian = cfg!(target_endian = "big");
        let flags = Self::CHECK_DATAGRAM_PORT
            | if big_endian { Self::BIG_ENDIAN_HOST } else { 0 }
            | when(Feature::IpoibChecksum, Self::IPOIB_CHECKSUM)
            | when(Feature::Counters, Self::COUNTERS);
        let windows = when(Feature::MemoryWindow, Self::WINDOWS.into())
            | when(Feature::MemoryWindowType2, Self::WINDOWS.into());
        let log_eqs = match limits.system_eqs {
            0 => log(TableId::Eq),
            _ => SYSTEM_EQS,
        };
        let log_read_depth = log(TableId::ReadResponses) - log(TableId::Qp);
        Self {
            version: Self::VERSION,
            cache_line: Self::CACHE_LINE_64,
            flags: flags.into(),
            event_flags: when(Feature::CableEvents, Self::CABLE_EVENTS).into(),
            qps: sized(TableId::Qp, log(TableId::Qp)),
            srqs: sized(TableId::Srq, log(TableId::Srq)),
            cqs: sized(TableId::Cq, log(TableId::Cq)),
            alternate_paths: base(TableId::AlternatePath).into(),
            auxiliary: base(TableId::Auxiliary).into(),
            eqs: sized(TableId::Eq, log_eqs),
            system_eqs: limits.system_eqs.into(),
            read_responses: sized(TableId::ReadResponses, log_read_depth),
            multicast: base(TableId::Multicast).into(),
            log_multicast_entry_bytes: mcg::ENTRY_BYTES.ilog2() as u8,
            log_multicast_buckets: mcg::BUCKETS.ilog2() as u8,
            steering: when(Feature::AddressSteering, Self::STEER_BY_ADDRESS.into()) as u8,
            log_multicast_entries: log(TableId::Multicast),
            mpts: base(TableId::Mpt).into(),
            windows: windows as u8,
            log_mpts: log(TableId::Mpt),
            mtts: base(TableId::Mtt).into(),
            log_doorbell_pages: (card.doorbell_area_bytes / PAGE as u32).ilog2() as u8,
            ..Self::new_zeroed()
        }
    }
}
