//! `INIT_HCA`: where the driver puts each table, and the options it picks.

use bitfield_struct::bitfield;
use zerocopy::big_endian::{U16, U32, U64};

use super::capabilities::{
    EQS_PER_UAR, FUNCTION_EQS, FUNCTION_RESERVED_EQS, LOG_MAX_EQS, LOG_MAX_GROUPS, LOG_MAX_MPTS,
    LOG_MAX_QUEUES, UAR_AREA_BYTES,
};
use super::eq::EQ_DOORBELL_PAGES;
use super::firmware::Stage;
use super::icm::{Extent, Object, Setup, Table};
use super::loans::Purpose;
use super::multicast::Groups;
use super::{Chip, Command, Outcome};
use crate::layout::layout;
use crate::{CardType, Rule, Status};

const VERSION: u8 = 2;
/// In place of the log EQ count: the table is sized by `system_eqs`.
const SYSTEM_EQS: u8 = 0x1f;
/// Each of the four control MPT tables has room for every queue number.
const CONTROL_MPT_SPAN: u64 = 1 << 30;
const WINDOWS_ENABLED: u8 = 0x80;
const GROUP_STEERING: u8 = 0x08;

layout! {
    pub(super) struct HcaParameters[0x200] {
        0x000 => version: u8,
        0x00c => core_clock_mhz: U16,
        0x014 => flags: U32,
        0x030 => qps: U64,
        0x048 => srqs: U64,
        0x050 => cqs: U64,
        0x058 => entry_sizes: U32,
        0x060 => alternate_paths: U64,
        0x070 => auxiliary: U64,
        0x080 => eqs: U64,
        0x08a => system_eqs: U16,
        0x090 => read_responder: U64,
        0x0c0 => groups: U64,
        0x0d3 => log_group_entry_bytes: u8,
        0x0d7 => log_group_hash: u8,
        0x0d8 => steering: u8,
        0x0db => log_groups: u8,
        0x0f0 => mpts: U64,
        0x0f8 => windows: u8,
        0x0fb => log_mpts: u8,
        0x100 => mtts: U64,
        0x108 => control_mpts: U64,
        0x12a => log_uars: u8,
        0x12b => log_uar_page_4k: u8,
    }
}

#[bitfield(u32)]
struct Flags {
    check_ud_port: bool,
    big_endian_host: bool,
    #[bits(4)]
    __: u8,
    flow_steering: bool,
    #[bits(25)]
    __: u32,
}

#[bitfield(u32)]
struct EntrySizes {
    strides: u8,
    #[bits(21)]
    __: u32,
    large_eqes: bool,
    large_cqes: bool,
    __: bool,
}

/// Splits a table's address from the log of its size, which takes the low five bits.
fn base_and_log(field: U64) -> (u64, u8) {
    const LOG_MASK: u64 = 0x1f;
    (field.get() & !LOG_MASK, (field.get() & LOG_MASK) as u8)
}

impl Chip {
    pub(super) fn init_hca(&mut self, command: &Command) -> Outcome {
        let parameters: HcaParameters = self.input(command)?;
        self.require_area(command.opcode, Purpose::Auxiliary, self.auxiliary_pages())?;
        if let Err(why) = self.check_options(&parameters) {
            return Err(self.refuse(
                Status::BAD_PARAMETER,
                Rule::HcaOptions,
                format_args!("INIT_HCA {why}"),
            ));
        }
        let extents = self.place_tables(&parameters);
        if let Err(why) = self.check_layout(&extents) {
            return Err(self.refuse(
                Status::BAD_PARAMETER,
                Rule::IcmLayout,
                format_args!("INIT_HCA {why}"),
            ));
        }
        self.setup = setup_from(&parameters);
        self.open_icm(&extents)?;
        let buckets = if self.model.unknowns.groups_collide {
            1
        } else {
            1 << parameters.log_group_hash
        };
        self.groups = Groups::new(buckets, parameters.steering & GROUP_STEERING != 0);
        self.hca_parameters = parameters;
        self.firmware.stage = Stage::Open;
        Ok(0)
    }

    pub(super) fn query_hca(&mut self, command: &Command) -> Outcome {
        let parameters = HcaParameters {
            core_clock_mhz: 427.into(),
            ..self.hca_parameters
        };
        self.output(command, &parameters)
    }

    fn check_options(&self, parameters: &HcaParameters) -> Result<(), String> {
        let limits = self.limits;
        let within = |what: &str, value: u8, least: u8, most: u8| {
            let inside = (least..=most).contains(&value);
            inside
                .then_some(())
                .ok_or_else(|| format!("gives {value} as {what}; the card takes {least} to {most}"))
        };
        let offered = |what: &str, asked: bool, present: bool| {
            (!asked || present)
                .then_some(())
                .ok_or_else(|| format!("asks for {what}, which the card does not offer"))
        };
        within("its version", parameters.version, VERSION, VERSION)?;
        within(
            "the log QP count",
            base_and_log(parameters.qps).1,
            0,
            LOG_MAX_QUEUES,
        )?;
        within(
            "the log CQ count",
            base_and_log(parameters.cqs).1,
            0,
            LOG_MAX_QUEUES,
        )?;
        within(
            "the log SRQ count",
            base_and_log(parameters.srqs).1,
            0,
            LOG_MAX_QUEUES,
        )?;
        within("the log MPT count", parameters.log_mpts, 0, LOG_MAX_MPTS)?;
        within(
            "the log reads per QP",
            base_and_log(parameters.read_responder).1,
            0,
            limits.log_max_initiator_reads,
        )?;
        match base_and_log(parameters.eqs).1 {
            SYSTEM_EQS => offered("system EQs", true, limits.system_eqs != 0)?,
            log_eqs => within("the log EQ count", log_eqs, 0, LOG_MAX_EQS)?,
        }
        // iPXE had to raise its multicast table to 128 entries for ConnectX-2.
        let least_groups = if self.model.card_type == CardType::ConnectX2 {
            7
        } else {
            0
        };
        within(
            "the log multicast table size",
            parameters.log_groups,
            least_groups,
            LOG_MAX_GROUPS,
        )?;
        within(
            "the log multicast hash size",
            parameters.log_group_hash,
            0,
            parameters.log_groups.min(16),
        )?;
        within(
            "the log multicast entry size",
            parameters.log_group_entry_bytes,
            6,
            12,
        )?;

        let least_uars = EQ_DOORBELL_PAGES.ilog2() as u8 + 1;
        let most_uars = UAR_AREA_BYTES.ilog2() as u8 - 12;
        within(
            "the log UAR page size, less 12",
            parameters.log_uar_page_4k,
            0,
            most_uars - least_uars,
        )?;
        within(
            "the log UAR count",
            parameters.log_uars,
            least_uars,
            most_uars - parameters.log_uar_page_4k,
        )?;

        let sizes = EntrySizes::from_bits(parameters.entry_sizes.get());
        offered(
            "64-byte CQEs or EQEs",
            sizes.large_cqes() || sizes.large_eqes(),
            limits.large_entries,
        )?;
        offered("CQE or EQE strides", sizes.strides() != 0, false)?;
        offered(
            "flow steering",
            Flags::from_bits(parameters.flags.get()).flow_steering(),
            false,
        )?;
        offered(
            "steering by group",
            parameters.steering & GROUP_STEERING != 0,
            limits.group_steering,
        )
    }

    fn place_tables(&self, parameters: &HcaParameters) -> Vec<Extent> {
        let limits = self.limits;
        let [qps, srqs, cqs, eqs, reads] = [
            parameters.qps,
            parameters.srqs,
            parameters.cqs,
            parameters.eqs,
            parameters.read_responder,
        ]
        .map(base_and_log);
        let (eq_count, reserved_eqs) = match eqs.1 {
            SYSTEM_EQS => (
                FUNCTION_EQS.min(parameters.system_eqs.get().into()).into(),
                FUNCTION_RESERVED_EQS,
            ),
            log_eqs => (1 << log_eqs, self.reserved_eqs_in_sized_table()),
        };
        let counts = |object| match object {
            Object::Qp => (1 << qps.1, limits.reserved_qps),
            Object::Srq => (1 << srqs.1, limits.reserved_srqs),
            Object::Cq => (1 << cqs.1, limits.reserved_cqs),
            Object::Eq => (eq_count, reserved_eqs),
            Object::Mpt => (1 << parameters.log_mpts, limits.reserved_mpts),
        };
        let extent = |table: Table, base, (entries, reserved)| Extent {
            table,
            base,
            entry_bytes: table.base_entry_bytes().into(),
            entries,
            reserved,
        };
        let control = |index: u64| {
            parameters
                .control_mpts
                .get()
                .saturating_add(index * CONTROL_MPT_SPAN)
        };
        let mut extents = vec![
            extent(Table::QpControlMpt, control(0), counts(Object::Qp)),
            extent(Table::SrqControlMpt, control(1), counts(Object::Srq)),
            extent(Table::CqControlMpt, control(2), counts(Object::Cq)),
            extent(Table::EqControlMpt, control(3), counts(Object::Eq)),
            extent(Table::Qp, qps.0, counts(Object::Qp)),
            extent(
                Table::Auxiliary,
                parameters.auxiliary.get(),
                counts(Object::Qp),
            ),
            extent(
                Table::AlternatePath,
                parameters.alternate_paths.get(),
                counts(Object::Qp),
            ),
            extent(Table::Srq, srqs.0, counts(Object::Srq)),
            extent(Table::Cq, cqs.0, counts(Object::Cq)),
            extent(Table::Eq, eqs.0, counts(Object::Eq)),
            extent(Table::Mpt, parameters.mpts.get(), counts(Object::Mpt)),
            Extent {
                entry_bytes: 1 << parameters.log_group_entry_bytes,
                ..extent(
                    Table::Multicast,
                    parameters.groups.get(),
                    (1 << parameters.log_groups, 0),
                )
            },
        ];
        // iPXE answers no reads, and leaves this table's fields zero.
        if parameters.read_responder != U64::ZERO {
            let one_read = extent(Table::ReadResponder, reads.0, counts(Object::Qp));
            extents.push(Extent {
                entry_bytes: one_read.entry_bytes << reads.1,
                ..one_read
            });
        }
        // No field sizes the MTT table, so it runs up to whatever comes next.
        let mtts = extent(Table::Mtt, parameters.mtts.get(), (0, limits.reserved_mtts));
        let later = extents
            .iter()
            .map(|extent| extent.base)
            .filter(|&base| base >= mtts.base);
        let room = later
            .min()
            .unwrap_or(self.icm.size)
            .saturating_sub(mtts.base);
        extents.push(Extent {
            entries: room / mtts.entry_bytes,
            ..mtts
        });
        extents.sort_by_key(|extent| extent.base);
        extents
    }

    fn check_layout(&self, extents: &[Extent]) -> Result<(), String> {
        for (index, extent) in extents.iter().enumerate() {
            let Extent {
                table,
                base,
                entries,
                reserved,
                ..
            } = *extent;
            let bytes = entries * extent.entry_bytes;
            // With system EQs, Linux budgets 128 contexts for a table that has more.
            let (checked_bytes, alignment) = match table {
                Table::Mtt => (bytes, u64::from(reserved) * extent.entry_bytes),
                _ if entries.is_power_of_two() => (bytes, bytes),
                _ => (u64::from(reserved) * extent.entry_bytes, extent.entry_bytes),
            };
            let end = base.saturating_add(checked_bytes);
            let problem = if entries < u64::from(reserved) {
                format!("it has {entries} entries, and firmware alone keeps {reserved}")
            } else if !base.is_multiple_of(alignment.max(1)) {
                format!("it is not aligned to its size, {alignment:#x}")
            } else if end > self.icm.size {
                format!(
                    "it ends at {end:#x}, past the {:#x} given to SET_ICM_SIZE",
                    self.icm.size
                )
            } else if let Some(next) = extents.get(index + 1).filter(|next| next.base < end) {
                format!("it overlaps the {:?} table at {:#x}", next.table, next.base)
            } else {
                continue;
            };
            return Err(format!(
                "puts the {table:?} table at ICM address {base:#x}, but {problem}"
            ));
        }
        Ok(())
    }
}

fn setup_from(parameters: &HcaParameters) -> Setup {
    let flags = Flags::from_bits(parameters.flags.get());
    let sizes = EntrySizes::from_bits(parameters.entry_sizes.get());
    Setup {
        log_qps: base_and_log(parameters.qps).1,
        log_mpts: parameters.log_mpts,
        log_reads_per_qp: base_and_log(parameters.read_responder).1,
        cqe_bytes: 32 << u8::from(sizes.large_cqes()),
        eqe_bytes: 32 << u8::from(sizes.large_eqes()),
        uar_page_bytes: 4096 << parameters.log_uar_page_4k,
        uar_pages: 1 << parameters.log_uars,
        // With system EQs, Linux gives queues every page that QUERY_FUNC does not reserve.
        first_queue_uar: match base_and_log(parameters.eqs).1 {
            SYSTEM_EQS => FUNCTION_RESERVED_EQS / EQS_PER_UAR,
            _ => EQ_DOORBELL_PAGES,
        },
        memory_windows: parameters.windows & WINDOWS_ENABLED != 0,
        check_ud_port: flags.check_ud_port(),
        big_endian_host: flags.big_endian_host(),
    }
}
