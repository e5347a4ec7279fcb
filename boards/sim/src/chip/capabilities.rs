//! What firmware says about itself and the card.

use std::ops::Range;

use bitfield_struct::bitfield;
use zerocopy::FromZeros;
use zerocopy::big_endian::{U16, U32, U64};

use super::firmware::AREA_PAGES;
use super::icm::{MAX_ICM_BYTES, Table};
use super::{Chip, Command, Outcome};
use crate::Status;
use crate::layout::{Nibbles, layout};

pub(crate) const ERROR_BUFFER: Range<u64> = 0x1f020..0x1f060;
pub(crate) const CLEAR_INTERRUPT: Range<u64> = 0xf0058..0xf0060;
/// The first half of BAR 2 holds doorbell pages, and the second their BlueFlame pages.
pub(crate) const UAR_AREA_BYTES: u64 = 4 << 20;
pub(crate) const LOG_MAX_COMMANDS: u8 = 4;
/// QPs, CQs and SRQs.
pub(super) const LOG_MAX_QUEUES: u8 = 24;
pub(super) const LOG_MAX_EQS: u8 = 9;
pub(super) const LOG_MAX_EQ_ENTRIES: u8 = 22;
pub(super) const LOG_MAX_MPTS: u8 = 31;
pub(super) const LOG_MAX_GROUPS: u8 = 17;
/// Reserved EQs as `QUERY_DEV_CAP` gives them, and as `QUERY_FUNC` does.
pub(super) const RESERVED_EQS: u32 = 8;
pub(super) const FUNCTION_RESERVED_EQS: u32 = 28;
pub(super) const FUNCTION_EQS: u32 = 156;
pub(super) const EQS_PER_UAR: u32 = 4;

layout! {
    struct FirmwareInfo[0x100] {
        0x00 => area_pages: U16,
        0x02 => major: U16,
        0x04 => subminor: U16,
        0x06 => minor: U16,
        0x0a => interface_revision: U16,
        0x0f => log_max_commands: u8,
        0x20 => clear_interrupt_offset: U64,
        0x30 => error_buffer_offset: U64,
        0x38 => error_buffer_words: U32,
    }

    struct AdapterInfo[0x100] {
        0x10 => interrupt_pin: u8,
        0xf0 => board_id: [[u8; 4]; 4],
    }

    struct FunctionInfo[0x100] {
        0x04 => reserved_eqs: U16,
        0x06 => max_eqs: U16,
        0x0b => reserved_uars: u8,
    }

    struct PortGuid[0x100] {
        0x14 => high: U32,
        0x1c => low: U32,
    }

    /// A `Nibbles` count is in the high half.
    struct Capabilities[0x100] {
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
        /// The hash functions, and the log of the largest table.
        0x2e => rss: Nibbles,
        0x2f => log_max_reads: u8,
        0x35 => ack_delay: u8,
        0x37 => ports: u8,
        0x38 => log_max_message: u8,
        0x3c => static_rates: U16,
        0x40 => features: U64,
        0x48 => reserved_uars: Nibbles,
        0x49 => log_uar_area_mib: u8,
        0x4b => log_min_page: u8,
        0x4c => blueflame: U32,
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
        0x80 => entry_bytes: [U16; 10],
        0x94 => extensions: U32,
        0x98 => reserved_lkey: U32,
        0xa0 => max_icm_bytes: U64,
    }
}

/// The order of `Capabilities::entry_bytes`.
const SIZED_TABLES: [Table; 10] = [
    Table::ReadResponder,
    Table::Qp,
    Table::Auxiliary,
    Table::AlternatePath,
    Table::Eq,
    Table::Cq,
    Table::Srq,
    Table::QpControlMpt,
    Table::Mtt,
    Table::Mpt,
];

/// Only what the simulator models is offered: real cards set more.
#[bitfield(u64)]
struct Features {
    #[bits(default = true)]
    rc: bool,
    #[bits(default = true)]
    uc: bool,
    #[bits(default = true)]
    ud: bool,
    #[bits(default = true)]
    xrc: bool,
    #[bits(2)]
    __: u8,
    #[bits(default = true)]
    srq: bool,
    __: bool,
    #[bits(default = true)]
    pkey_violation_counter: bool,
    #[bits(default = true)]
    qkey_violation_counter: bool,
    #[bits(2)]
    __: u8,
    #[bits(default = true)]
    ports_may_differ: bool,
    #[bits(2)]
    __: u8,
    /// With no largest size reported, only Linux's Ethernet driver uses it.
    #[bits(default = true)]
    segmentation: bool,
    #[bits(default = true)]
    memory_windows: bool,
    __: bool,
    #[bits(default = true)]
    atomics: bool,
    __: bool,
    #[bits(default = true)]
    ud_port_check: bool,
    #[bits(default = true)]
    ud_multicast: bool,
    __: u8,
    #[bits(default = true)]
    roce: bool,
    #[bits(9)]
    __: u16,
    #[bits(default = true)]
    udp_rss: bool,
    unicast_steering: bool,
    multicast_steering: bool,
    __: u16,
    port_management_events: bool,
    __: bool,
    large_eqes: bool,
    large_cqes: bool,
    __: bool,
}

#[bitfield(u32)]
struct Extensions {
    __: bool,
    type_2b_windows: bool,
    #[bits(4)]
    __: u8,
    #[bits(default = true)]
    local_invalidate: bool,
    #[bits(default = true)]
    remote_invalidate: bool,
    __: bool,
    type_2_windows: bool,
    #[bits(default = true)]
    reserved_lkey: bool,
    #[bits(default = true)]
    fast_registration: bool,
    #[bits(7)]
    __: u8,
    roce_v2: bool,
    #[bits(9)]
    __: u16,
    config_dev: bool,
    #[bits(2)]
    __: u8,
}

#[bitfield(u32)]
struct BlueFlame {
    #[bits(default = 10)]
    log_pages: u8,
    #[bits(default = 3)]
    log_registers_per_page: u8,
    #[bits(default = 9)]
    log_register_bytes: u8,
    #[bits(7)]
    __: u8,
    #[bits(default = true)]
    present: bool,
}

fn log(count: u32) -> u8 {
    count.ilog2() as u8
}

impl Chip {
    pub(super) fn query_fw(&mut self, command: &Command) -> Outcome {
        let [major, minor, subminor] = self.limits.firmware_version.map(U16::new);
        let info = FirmwareInfo {
            area_pages: AREA_PAGES.into(),
            major,
            subminor,
            minor,
            interface_revision: 3.into(),
            log_max_commands: LOG_MAX_COMMANDS,
            clear_interrupt_offset: CLEAR_INTERRUPT.start.into(),
            error_buffer_offset: ERROR_BUFFER.start.into(),
            error_buffer_words: ((ERROR_BUFFER.end - ERROR_BUFFER.start) as u32 / 4).into(),
            ..FromZeros::new_zeroed()
        };
        self.output(command, &info)
    }

    pub(super) fn query_adapter(&mut self, command: &Command) -> Outcome {
        let mut info = AdapterInfo {
            interrupt_pin: 63,
            ..FromZeros::new_zeroed()
        };
        for (word, text) in info
            .board_id
            .iter_mut()
            .zip(self.limits.board_id.as_bytes().chunks(4))
        {
            word[..text.len()].copy_from_slice(text);
            word.reverse();
        }
        self.output(command, &info)
    }

    pub(super) fn query_function(&mut self, command: &Command) -> Outcome {
        if self.limits.system_eqs == 0 {
            return Err(Status::BAD_OPCODE);
        }
        let info = FunctionInfo {
            reserved_eqs: (FUNCTION_RESERVED_EQS as u16).into(),
            max_eqs: (FUNCTION_EQS as u16).into(),
            reserved_uars: (FUNCTION_RESERVED_EQS / EQS_PER_UAR) as u8,
            ..FromZeros::new_zeroed()
        };
        self.output(command, &info)
    }

    pub(super) fn static_configuration(&mut self, command: &Command) -> Outcome {
        const SET: u8 = 0;
        const QUERY_PORT_GUID: u8 = 2;
        match command.op_modifier {
            SET => {
                self.input::<[u8; 0x100]>(command)?;
                self.firmware.configured = true;
                Ok(0)
            }
            QUERY_PORT_GUID => {
                let guid = self
                    .commanded_port(command, command.in_modifier >> 8)?
                    .guid();
                let (high, low) = (U32::new((guid >> 32) as u32), U32::new(guid as u32));
                self.output(
                    command,
                    &PortGuid {
                        high,
                        low,
                        ..FromZeros::new_zeroed()
                    },
                )
            }
            _ => Err(Status::BAD_OPCODE),
        }
    }

    /// The EQs that firmware keeps when `INIT_HCA` sizes the EQ table itself.
    pub(super) fn reserved_eqs_in_sized_table(&self) -> u32 {
        let more = self.limits.system_eqs != 0 && !self.model.unknowns.low_eqs_usable;
        if more {
            FUNCTION_RESERVED_EQS
        } else {
            RESERVED_EQS
        }
    }

    pub(super) fn query_capabilities(&mut self, command: &Command) -> Outcome {
        const TOEPLITZ_AND_XOR: u8 = 0x3;
        let limits = self.limits;
        self.firmware.capability_queries += 1;
        let flaky = !self.firmware.configured
            && self.firmware.capability_queries <= self.model.unknowns.empty_capability_queries;
        let features = Features::new()
            .with_unicast_steering(limits.group_steering)
            .with_multicast_steering(limits.group_steering)
            .with_port_management_events(limits.port_management_events)
            .with_large_eqes(limits.large_entries)
            .with_large_cqes(limits.large_entries);
        let extensions = Extensions::new()
            .with_type_2_windows(limits.type_2_windows)
            .with_type_2b_windows(limits.type_2_windows)
            .with_roce_v2(limits.roce_v2)
            .with_config_dev(limits.roce_v2);
        let capabilities = Capabilities {
            log_max_srq_wqes: limits.log_max_wqes,
            log_max_wqes: limits.log_max_wqes,
            log_reserved_qps: log(limits.reserved_qps),
            log_max_qps: LOG_MAX_QUEUES,
            log_reserved_srqs: Nibbles::new(log(limits.reserved_srqs), 0),
            log_max_srqs: LOG_MAX_QUEUES,
            reserved_eqs: self.reserved_eqs_in_sized_table() as u8,
            log_max_cqes: limits.log_max_cqes,
            log_reserved_cqs: log(limits.reserved_cqs),
            log_max_cqs: LOG_MAX_QUEUES,
            log_max_eq_entries: LOG_MAX_EQ_ENTRIES,
            log_max_mpts: LOG_MAX_MPTS,
            log_reserved_eqs: log(RESERVED_EQS),
            log_max_eqs: LOG_MAX_EQS,
            log_reserved_mtts: Nibbles::new(log(limits.reserved_mtts), 0),
            log_max_region_bytes: 64,
            log_reserved_mpts: log(limits.reserved_mpts),
            log_max_mtts: 32,
            system_eqs: limits.system_eqs.into(),
            log_max_initiator_reads: limits.log_max_initiator_reads,
            log_max_responder_reads: limits.log_max_initiator_reads,
            rss: Nibbles::new(TOEPLITZ_AND_XOR, 7),
            log_max_reads: 30,
            ack_delay: 15,
            ports: self.model.port_count(),
            log_max_message: limits.log_max_message,
            static_rates: 0x03ff.into(),
            features: features.into_bits().into(),
            reserved_uars: Nibbles::new((RESERVED_EQS / EQS_PER_UAR) as u8, 0),
            log_uar_area_mib: log((UAR_AREA_BYTES >> 20) as u32),
            log_min_page: 9,
            blueflame: BlueFlame::new().into_bits().into(),
            max_send_segments: (limits.max_send_wqe_bytes / 16 - 1) as u8,
            max_send_wqe_bytes: limits.max_send_wqe_bytes.into(),
            max_receive_segments: (limits.max_receive_wqe_bytes / 16) as u8,
            max_receive_wqe_bytes: limits.max_receive_wqe_bytes.into(),
            log_max_group_members: 8,
            log_max_groups: LOG_MAX_GROUPS,
            reserved_pds: Nibbles::new(limits.reserved_pds as u8, 0),
            log_max_pds: limits.log_max_pds,
            reserved_xrcds: Nibbles::new(limits.reserved_xrcds as u8, 0),
            log_max_xrcds: 16,
            entry_bytes: SIZED_TABLES.map(|table| U16::new(table.base_entry_bytes())),
            extensions: extensions.into_bits().into(),
            reserved_lkey: limits.reserved_lkey.into(),
            max_icm_bytes: if flaky {
                U64::ZERO
            } else {
                MAX_ICM_BYTES.into()
            },
            ..FromZeros::new_zeroed()
        };
        self.output(command, &capabilities)
    }

    /// The transport's error counters, which Linux must be able to read. None is modelled.
    pub(super) fn report_diagnostics(&mut self, command: &Command) -> Outcome {
        self.output(command, &[0u8; 0x200])
    }
}
