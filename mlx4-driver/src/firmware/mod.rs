//! The mailboxes of bring-up. Whatever the card reports is checked here before it is used.

mod init_hca;
#[cfg(test)]
mod tests;

use core::ops::RangeInclusive;

use bareverbs_hal::BarIndex;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, IntoBytes};

pub(crate) use self::init_hca::InitHca;
use crate::cmd::{Reply, parse};
use crate::hw::{Opcode, PAGE};
use crate::icm::{CardTables, MttRange};
use crate::{Capabilities, Error, Feature, FirmwareVersion, mcg};

/// The revision with QUERY_PORT, which every ConnectX-2 and later has.
const COMMAND_INTERFACE: u16 = 3;
/// Doorbell pages below this serve only event queues.
pub(crate) const FIRST_QUEUE_DOORBELL_PAGE: u32 = 128;
pub(crate) const EVENT_QUEUES_PER_PAGE: u32 = 4;
const MPT_ENTRY_BYTES: usize = 64;
/// Every card on record has 16.
const MAX_ERROR_WORDS: u32 = 64;
const LOG_MIB: u8 = 20;
/// The largest UAR area that a 32-bit offset reaches, with its BlueFlame pages.
const MAX_LOG_DOORBELL_MIB: u8 = 10;
/// Far beyond the 256 bytes of the largest context, but no threat to any arithmetic.
const MAX_ENTRY_BYTES: u16 = 4096;
/// What contexts and work requests can encode; every card on record is well inside.
const LOG_RING_ENTRIES: RangeInclusive<u8> = 8..=24;
const WQE_BYTES: RangeInclusive<u16> = 64..=1024;

pub(crate) fn usable(holds: bool, command: Opcode, field: &'static str) -> Result<(), Error> {
    match holds {
        true => Ok(()),
        false => Err(Error::BadReply { command, field }),
    }
}

/// Two to the power of the `mask` bits of `log`.
fn power(log: u8, mask: u8) -> u32 {
    1 << (log & mask).min(31)
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct QueryFw {
    pages: U16,
    major: U16,
    patch: U16,
    minor: U16,
    _reserved0: [u8; 2],
    interface: U16,
    _reserved1: [u8; 0x24],
    error_buffer: U64,
    error_buffer_words: U32,
    error_buffer_bar: u8,
}

/// What QUERY_FW reports.
pub(crate) struct Firmware {
    pub(crate) version: FirmwareVersion,
    pub(crate) area_bytes: usize,
    pub(crate) error_buffer: (BarIndex, u64),
    pub(crate) error_buffer_bytes: usize,
}

impl Firmware {
    pub(crate) fn parse(reply: &Reply) -> Result<Self, Error> {
        if reply.iter().all(|&byte| byte == 0) {
            return Err(Error::NoDma);
        }
        let raw: QueryFw = parse(reply);
        let check = |holds, field| usable(holds, Opcode::QueryFw, field);
        check(raw.interface == COMMAND_INTERFACE, "interface revision")?;
        check(raw.pages != 0, "firmware size")?;
        // The top two bits count 64-bit BARs.
        let bar = BarIndex((raw.error_buffer_bar >> 6) * 2);
        Ok(Self {
            version: FirmwareVersion {
                major: raw.major.get(),
                minor: raw.minor.get(),
                patch: raw.patch.get(),
            },
            area_bytes: usize::from(raw.pages.get()) * PAGE,
            error_buffer: (bar, raw.error_buffer.get()),
            error_buffer_bytes: raw.error_buffer_words.get().min(MAX_ERROR_WORDS) as usize * 4,
        })
    }
}

/// MOD_STAT_CFG's input that makes the firmware's page size 4 KiB, whatever its flash says.
pub(crate) const USE_4K_PAGES: [u8; 4] = [0, 0, 1, 0];

/// Fields named `log_…` hold a base-2 logarithm, in one nibble or under a mask.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct QueryDevCap {
    _reserved0: [u8; 0x10],
    log_srq_entries: u8,
    log_queue_entries: u8,
    log_reserved_qps: u8,
    _log_qps: u8,
    log_reserved_srqs: u8,
    _reserved1: [u8; 3],
    reserved_eqs: u8,
    log_cq_entries: u8,
    log_reserved_cqs: u8,
    _reserved2: [u8; 3],
    log_reserved_eqs: u8,
    _log_eqs: u8,
    log_reserved_mtts: u8,
    _reserved3: u8,
    log_reserved_mpts: u8,
    _reserved4: [u8; 3],
    system_eqs: U16,
    _reserved5: u8,
    log_initiator_depth: u8,
    _reserved6: u8,
    log_responder_depth: u8,
    _reserved7: [u8; 9],
    ack_delay: u8,
    _reserved8: u8,
    ports: u8,
    log_message_bytes: u8,
    _reserved9: [u8; 3],
    static_rates: U16,
    _pkeys: [u8; 2],
    flags: U64,
    reserved_doorbell_pages: u8,
    log_doorbell_mib: u8,
    _reserved10: u8,
    log_min_page: u8,
    blue_flame: u8,
    log_blue_flame_bytes: u8,
    _reserved11: [u8; 3],
    send_segments: u8,
    send_entry_bytes: U16,
    _reserved12: u8,
    receive_segments: u8,
    receive_entry_bytes: U16,
    _reserved13: [u8; 12],
    reserved_pds: u8,
    log_pds: u8,
    reserved_xrc_domains: u8,
    log_xrc_domains: u8,
    _reserved14: [u8; 0x18],
    read_response_bytes: U16,
    qp_bytes: U16,
    auxiliary_bytes: U16,
    alternate_path_bytes: U16,
    eq_bytes: U16,
    cq_bytes: U16,
    srq_bytes: U16,
    cmpt_bytes: U16,
    mtt_bytes: U16,
    mpt_bytes: U16,
    memory_flags: U32,
    reserved_local_key: U32,
    more_flags: U32,
    max_context_bytes: U64,
    _reserved15: [u8; 8],
    mad_demux: U32,
}
const _: () = assert!(size_of::<QueryDevCap>() == 0xb4);

impl QueryDevCap {
    fn features(&self) -> u32 {
        let flag = |bit: u32| self.flags.get() >> bit & 1 != 0;
        let memory = |bit: u32| self.memory_flags.get() >> bit & 1 != 0;
        let has = |feature| match feature {
            Feature::ReliableConnection => flag(0),
            Feature::UnreliableConnection => flag(1),
            Feature::Datagram => flag(2),
            Feature::Xrc => flag(3),
            Feature::SharedReceiveQueue => flag(6),
            Feature::IpoibChecksum => flag(7),
            Feature::MixedPorts => flag(12),
            Feature::MemoryWindow => flag(16),
            Feature::Atomics => flag(18),
            Feature::Multicast => flag(21),
            Feature::RoceV1 => flag(30),
            Feature::AddressSteering => flag(41) && flag(42),
            Feature::Counters => flag(48),
            Feature::LinkSensing => flag(55),
            Feature::MadDemux => self.mad_demux.get() & 1 != 0,
            Feature::PortManagementEvents => flag(59),
            Feature::MemoryWindowType2B => memory(9) && memory(1),
            Feature::LocalInvalidate => memory(6),
            Feature::RemoteInvalidate => memory(7),
            Feature::MemoryWindowType2 => memory(9),
            Feature::ReservedLocalKey => memory(10),
            Feature::FastRegistration => memory(11),
            Feature::RoceV2 => memory(19),
            Feature::CableEvents => self.more_flags.get() >> 7 & 1 != 0,
            Feature::BlueFlame => self.blue_flame >> 7 != 0,
        };
        let bit = |&feature: &Feature| u32::from(has(feature)) << feature as u32;
        Feature::ALL.iter().map(bit).sum()
    }
}

/// The parts of QUERY_DEV_CAP's reply that only bring-up needs.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Limits {
    pub(crate) tables: CardTables,
    /// Zero unless the card's functions share a pool of event queues.
    pub(crate) system_eqs: u16,
    pub(crate) static_rates: u16,
    pub(crate) first_eq: u32,
    /// The first usable number and the end, for each.
    pub(crate) protection_domains: (u32, u32),
    pub(crate) xrc_domains: (u32, u32),
    pub(crate) max_context_bytes: u64,
}

/// Reads QUERY_DEV_CAP's reply into `card`, and returns the rest of it.
pub(crate) fn parse_capabilities(reply: &Reply, card: &mut Capabilities) -> Result<Limits, Error> {
    let raw: QueryDevCap = parse(reply);
    let check = |holds, field| usable(holds, Opcode::QueryDevCap, field);
    let entry_bytes = [
        raw.qp_bytes,
        raw.read_response_bytes,
        raw.alternate_path_bytes,
        raw.auxiliary_bytes,
        raw.srq_bytes,
        raw.cq_bytes,
        raw.eq_bytes,
        raw.mpt_bytes,
        raw.mtt_bytes,
        mcg::ENTRY_BYTES.into(),
    ]
    .map(U16::get);
    let cmpt_entry_bytes = raw.cmpt_bytes.get();
    let log_doorbell_mib = raw.log_doorbell_mib & 0x3f;
    let sizes_fit = entry_bytes.iter().all(|&bytes| bytes <= MAX_ENTRY_BYTES)
        && cmpt_entry_bytes.is_power_of_two()
        && (MPT_ENTRY_BYTES as u16..=MAX_ENTRY_BYTES).contains(&cmpt_entry_bytes)
        && usize::from(raw.mtt_bytes.get()) == MttRange::ENTRY_BYTES
        && usize::from(raw.mpt_bytes.get()) == MPT_ENTRY_BYTES;
    let rings = [
        raw.log_queue_entries,
        raw.log_srq_entries,
        raw.log_cq_entries,
    ];
    let queues_fit = rings.iter().all(|log| LOG_RING_ENTRIES.contains(log))
        && [raw.send_entry_bytes, raw.receive_entry_bytes]
            .iter()
            .all(|bytes| WQE_BYTES.contains(&bytes.get()))
        && raw.send_segments.min(raw.receive_segments) > 1;
    check(raw.max_context_bytes != 0, "context memory size")?;
    check(sizes_fit, "context entry size")?;
    check(queues_fit, "queue limit")?;
    check(matches!(raw.ports & 0xf, 1 | 2), "port count")?;
    check(u32::from(raw.log_min_page) <= PAGE.ilog2(), "page size")?;
    check(log_doorbell_mib <= MAX_LOG_DOORBELL_MIB, "doorbell area")?;

    card.features = raw.features();
    card.port_count = raw.ports & 0xf;
    card.max_message_bytes = power(raw.log_message_bytes, 0x1f);
    card.max_queue_entries = power(raw.log_queue_entries, 0xff);
    card.max_srq_entries = power(raw.log_srq_entries, 0xff);
    card.max_cq_entries = power(raw.log_cq_entries, 0xff);
    card.max_send_entry_bytes = raw.send_entry_bytes.get();
    card.max_receive_entry_bytes = raw.receive_entry_bytes.get();
    card.max_send_segments = raw.send_segments;
    card.max_receive_segments = raw.receive_segments;
    // Contexts hold the log of a depth in three bits.
    card.max_initiator_depth = 1 << (raw.log_initiator_depth & 0x3f).min(7);
    card.max_responder_depth = 1 << (raw.log_responder_depth & 0x3f).min(7);
    card.ack_delay = raw.ack_delay & 0x1f;
    card.min_page_bytes = power(raw.log_min_page, 0xff);
    card.reserved_local_key = raw.reserved_local_key.get();
    card.doorbell_area_bytes = 1 << (log_doorbell_mib + LOG_MIB);
    card.blue_flame_bytes = match card.has(Feature::BlueFlame) {
        true => power(raw.log_blue_flame_bytes, 0x1f).min(PAGE as u32),
        false => 0,
    };

    // Linux reads the logarithm and iPXE the plain count, so stay clear of both.
    let reserved_eqs = power(raw.log_reserved_eqs, 0xf).max(raw.reserved_eqs.into());
    let first_eq = first_eq(reserved_eqs, raw.reserved_doorbell_pages >> 4);
    let system_eqs = raw.system_eqs.get() & 0xfff;
    let xrc_end = match card.has(Feature::Xrc) {
        true => power(raw.log_xrc_domains, 0x1f),
        false => 0,
    };
    Ok(Limits {
        tables: CardTables {
            entry_bytes,
            cmpt_entry_bytes,
            reserved_qps: power(raw.log_reserved_qps, 0xf),
            reserved_srqs: power(raw.log_reserved_srqs >> 4, 0xf),
            reserved_cqs: power(raw.log_reserved_cqs, 0xf),
            reserved_mpts: power(raw.log_reserved_mpts, 0xf),
            reserved_mtts: power(raw.log_reserved_mtts >> 4, 0xf),
            event_queues: match system_eqs {
                0 => first_eq + 1,
                _ => system_eqs.into(),
            },
        },
        system_eqs,
        static_rates: raw.static_rates.get(),
        first_eq,
        protection_domains: ((raw.reserved_pds >> 4).into(), power(raw.log_pds, 0x3f)),
        // Linux never uses domain 0, whatever the card reserves.
        xrc_domains: ((raw.reserved_xrc_domains >> 4).max(1).into(), xrc_end),
        max_context_bytes: raw.max_context_bytes.get(),
    })
}

/// An event queue whose doorbell lies on a reserved page is as good as reserved.
fn first_eq(reserved_eqs: u32, reserved_doorbell_pages: u8) -> u32 {
    reserved_eqs.max(u32::from(reserved_doorbell_pages) * EVENT_QUEUES_PER_PAGE)
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct QueryFunc {
    _address: [u8; 4],
    reserved_eqs: U16,
    eqs: U16,
    _reserved: [u8; 3],
    reserved_doorbell_pages: u8,
}

/// The first event queue that QUERY_FUNC's reply leaves to the driver.
pub(crate) fn parse_first_eq(reply: &Reply, limits: &Limits) -> Result<u32, Error> {
    let raw: QueryFunc = parse(reply);
    let reserved_pages = raw.reserved_doorbell_pages & 0xf;
    let first = first_eq(raw.reserved_eqs.get().into(), reserved_pages);
    let end = raw.eqs.get().min(limits.system_eqs);
    usable(first < end.into(), Opcode::QueryFunc, "event queue count")?;
    Ok(first)
}

/// The board ID in QUERY_ADAPTER's reply, where each word is reversed.
pub(crate) fn parse_board_id(reply: &Reply) -> [u8; 16] {
    const START: usize = 0xf0;
    const WITHIN_WORD: usize = size_of::<u32>() - 1;
    let mut id = [0; 16];
    for (index, byte) in id.iter_mut().enumerate() {
        *byte = reply[START + (index ^ WITHIN_WORD)];
    }
    id
}
