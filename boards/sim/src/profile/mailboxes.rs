//! The mailboxes in which firmware describes itself and the card.

use zerocopy::big_endian::{U16, U32, U64};

use crate::layout::{Nibbles, layout};

layout! {
    /// `QUERY_FW`. A BAR is given as half its number, in the top two bits.
    #[derive(PartialEq)]
    pub(crate) struct FirmwareInfo[0x100] {
        0x00 => area_pages: U16,
        0x02 => major: U16,
        0x04 => subminor: U16,
        0x06 => minor: U16,
        0x0a => interface_revision: U16,
        0x0f => log_max_commands: u8,
        0x20 => clear_interrupt_offset: U64,
        0x28 => clear_interrupt_bar: u8,
        0x30 => error_buffer_offset: U64,
        0x38 => error_buffer_words: U32,
        0x40 => channel_offset: U64,
        0x48 => channel_bar: u8,
        0x50 => clock_offset: U64,
    }

    /// `QUERY_ADAPTER`.
    #[derive(PartialEq)]
    pub(crate) struct AdapterInfo[0x100] {
        0x10 => interrupt_pin: u8,
        0xf0 => board_id: [[u8; 4]; 4],
    }

    /// `QUERY_FUNC`.
    #[derive(PartialEq)]
    pub(crate) struct FunctionInfo[0x100] {
        0x04 => reserved_eqs: U16,
        0x06 => max_eqs: U16,
        0x0b => reserved_uars: u8,
    }

    /// `QUERY_PORT`.
    #[derive(PartialEq)]
    pub(crate) struct PortCapabilities[0x100] {
        0x00 => link: u8,
        0x01 => infiniband_mtu: u8,
        0x02 => max_ethernet_mtu: U16,
        0x05 => ethernet_speed: u8,
        0x06 => width: u8,
        0x07 => log_gids_and_pkeys: Nibbles,
        0x0a => log_vlans_and_macs: Nibbles,
        0x0b => traffic_classes_and_vls: Nibbles,
        0x12 => mac: [u8; 6],
    }

    /// `QUERY_DEV_CAP`. A `Nibbles` count is in the high half.
    #[derive(PartialEq)]
    pub(crate) struct Capabilities[0x100] {
        0x10 => log_max_srq_wqes: u8,
        0x11 => log_max_wqes: u8,
        0x12 => log_reserved_qps: u8,
        0x13 => log_max_qps: u8,
        0x14 => log_reserved_srqs: Nibbles,
        0x15 => log_max_srqs: u8,
        0x18 => reserved_eqs: u8,
        0x19 => log_max_cqes: u8,
        0x1a => log_reserved_cqs: u8,
        0x1b => log_max_cqs: u8,
        0x1c => log_max_eq_entries: u8,
        0x1d => log_max_mpts: u8,
        0x1e => log_reserved_eqs: u8,
        0x1f => log_max_eqs: u8,
        0x20 => log_reserved_mtts: Nibbles,
        0x21 => log_max_region_bytes: u8,
        0x22 => log_reserved_mpts: u8,
        0x23 => log_max_mtts: u8,
        0x26 => system_eqs: U16,
        0x29 => log_max_initiator_reads: u8,
        0x2b => log_max_responder_reads: u8,
        0x2d => log_max_segmented_bytes: u8,
        /// The hash functions, and the log of the largest table.
        0x2e => rss: Nibbles,
        0x2f => log_max_reads: u8,
        0x35 => ack_delay: u8,
        0x37 => ports: Nibbles,
        0x38 => log_max_message: u8,
        0x3c => static_rates: U16,
        0x3e => time_stamps: u8,
        0x40 => flags: U64,
        0x48 => reserved_uars: Nibbles,
        0x49 => log_uar_area_mib: u8,
        0x4b => log_min_page: u8,
        /// Presence, then the logs of a register's bytes, of a page's registers and of the pages.
        0x4c => blueflame: [u8; 4],
        0x51 => max_send_segments: u8,
        0x52 => max_send_wqe_bytes: U16,
        0x55 => max_receive_segments: u8,
        0x56 => max_receive_wqe_bytes: U16,
        0x61 => log_max_group_members: u8,
        0x63 => log_max_groups: u8,
        0x64 => reserved_pds: Nibbles,
        0x65 => log_max_pds: u8,
        0x66 => reserved_xrcds: Nibbles,
        0x67 => log_max_xrcds: u8,
        0x68 => counters: U32,
        0x70 => flags_70: U32,
        0x76 => flow_steering: u8,
        0x7a => flags_7a: u8,
        /// RDMARC, QPC, AUXC, ALTC, EQC, CQC, SRQC, cMPT, MTT and dMPT.
        0x80 => entry_bytes: [U16; 10],
        0x94 => memory_flags: U32,
        0x98 => reserved_lkey: U32,
        0x9c => flags_9c: U32,
        0xa0 => max_icm_bytes: U64,
        0xb0 => mad_demux: U32,
        0xcc => rate_limits: U16,
        0xd0 => fastest_rate_limit: U16,
        0xd2 => slowest_rate_limit: U16,
    }
}

/// What `QUERY_DEV_CAP` offers, of all that the simulator acts on.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Feature {
    IpoibChecksums,
    /// DPDP, which `SENSE_PORT` goes with.
    PortsMayDiffer,
    MemoryWindows,
    UnicastSteering,
    MulticastSteering,
    Counters,
    FragmentRss,
    PortManagementEvents,
    LargeEqes,
    LargeCqes,
    Type2Windows,
    RoceV2,
    ConfigDev,
    UpdateQp,
    SoftwareCqInit,
    ProtocolControl,
    RecoverableErrorEvents,
    TrafficClasses,
    MadDemux,
}

impl Capabilities {
    pub(super) fn has(&self, feature: Feature) -> bool {
        let (word, bit): (u64, u8) = match feature {
            Feature::IpoibChecksums => (self.flags.get(), 7),
            Feature::PortsMayDiffer => (self.flags.get(), 12),
            Feature::MemoryWindows => (self.flags.get(), 16),
            Feature::UnicastSteering => (self.flags.get(), 41),
            Feature::MulticastSteering => (self.flags.get(), 42),
            Feature::Counters => (self.flags.get(), 48),
            Feature::FragmentRss => (self.flags.get(), 52),
            Feature::PortManagementEvents => (self.flags.get(), 59),
            Feature::LargeEqes => (self.flags.get(), 61),
            Feature::LargeCqes => (self.flags.get(), 62),
            Feature::Type2Windows => (self.memory_flags.get().into(), 9),
            Feature::RoceV2 => (self.memory_flags.get().into(), 19),
            Feature::ConfigDev => (self.memory_flags.get().into(), 29),
            Feature::UpdateQp => (self.flags_70.get().into(), 16),
            Feature::SoftwareCqInit => (self.flags_70.get().into(), 23),
            Feature::ProtocolControl => (self.flags_7a.into(), 5),
            Feature::RecoverableErrorEvents => (self.flags_9c.get().into(), 7),
            Feature::TrafficClasses => (self.flags_9c.get().into(), 13),
            Feature::MadDemux => (self.mad_demux.get().into(), 0),
        };
        word >> bit & 1 != 0
    }
}

/// The first byte of `QUERY_PORT`.
#[bitfield_struct::bitfield(u8)]
pub(crate) struct Link {
    pub(crate) infiniband: bool,
    pub(crate) ethernet: bool,
    __: bool,
    pub(crate) suggests_ethernet: bool,
    pub(crate) senses: bool,
    #[bits(2)]
    __: u8,
    pub(crate) up: bool,
}
