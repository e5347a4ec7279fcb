//! `INIT_HCA`: where the driver puts each table, and the options it picks.

use bitfield_struct::bitfield;
use zerocopy::big_endian::{U16, U32, U64};

use super::eq::EQ_DOORBELL_PAGES;
use super::firmware::Stage;
use super::icm::{Extent, Object, Setup, Table};
use super::loans::Purpose;
use super::multicast::Groups;
use super::{Chip, Command, Outcome};
use crate::layout::layout;
use crate::profile::{EQS_PER_UAR, Feature, Profile};
use crate::{Rule, Status};

const VERSION: u8 = 2;
/// In place of the log EQ count: the table is sized by `system_eqs`.
const SYSTEM_EQS: u8 = 0x1f;
/// Each of the four control MPT tables has room for every queue number.
const CONTROL_MPT_SPAN: u64 = 1 << 30;
const WINDOWS_ENABLED: u8 = 0x80;
const GROUP_STEERING: u8 = 0x08;
const RECOVERABLE_ERROR_EVENTS: u8 = 0x80;
pub(crate) const CORE_CLOCK_MHZ: u16 = 427;

layout! {
    pub(super) struct HcaParameters[0x200] {
        0x000 => version: u8,
        0x00c => core_clock_mhz: U16,
        0x014 => flags: U32,
        0x018 => events: u8,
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
    traffic_classes: bool,
    ipoib_checksums: bool,
    counters: bool,
    __: bool,
    flow_steering: bool,
    #[bits(6)]
    __: u8,
    fragment_rss: bool,
    #[bits(18)]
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
        if let Err(why) = check_sizes(&parameters, &self.profile)
            .and_then(|()| check_features(&parameters, &self.profile))
        {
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
        self.setup = setup_from(&parameters, &self.profile);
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
            core_clock_mhz: CORE_CLOCK_MHZ.into(),
            ..self.hca_parameters
        };
        self.output(command, &parameters)
    }

    fn place_tables(&self, parameters: &HcaParameters) -> Vec<Extent> {
        let profile = &self.profile;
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
                profile
                    .function
                    .max_eqs
                    .min(parameters.system_eqs)
                    .get()
                    .into(),
                profile.function.reserved_eqs.get().into(),
            ),
            log_eqs => (1 << log_eqs, self.reserved_eqs_in_sized_table()),
        };
        let counts = |object| match object {
            Object::Qp => (1 << qps.1, profile.reserved_qps()),
            Object::Srq => (1 << srqs.1, profile.reserved_srqs()),
            Object::Cq => (1 << cqs.1, profile.reserved_cqs()),
            Object::Eq => (eq_count, reserved_eqs),
            Object::Mpt => (1 << parameters.log_mpts, profile.reserved_mpts()),
        };
        let extent = |table: Table, base, (entries, reserved)| Extent {
            table,
            base,
            entry_bytes: table.base_entry_bytes(profile).into(),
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
        let mtts = extent(
            Table::Mtt,
            parameters.mtts.get(),
            (0, profile.reserved_mtts()),
        );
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

fn check_sizes(parameters: &HcaParameters, profile: &Profile) -> Result<(), String> {
    let (most, log) = (&profile.capabilities, |table| base_and_log(table).1);
    let least_uars = EQ_DOORBELL_PAGES.ilog2() as u8 + 1;
    let most_uars = profile.uar_area_bytes().ilog2() as u8 - 12;
    let log_eqs = match log(parameters.eqs) {
        SYSTEM_EQS if profile.has_system_eqs() => 0,
        log_eqs => log_eqs,
    };
    #[rustfmt::skip]
    let sizes = [
        ("its version", parameters.version, VERSION, VERSION),
        ("the log QP count", log(parameters.qps), 0, most.log_max_qps.min(24)),
        ("the log CQ count", log(parameters.cqs), 0, most.log_max_cqs.min(24)),
        ("the log SRQ count", log(parameters.srqs), 0, most.log_max_srqs.min(24)),
        ("the log MPT count", parameters.log_mpts, 0, most.log_max_mpts.min(31)),
        ("the log reads per QP", log(parameters.read_responder), 0, most.log_max_responder_reads.min(7)),
        ("the log EQ count", log_eqs, 0, most.log_max_eqs & 0xf),
        ("the log multicast table size", parameters.log_groups, profile.log_least_groups, most.log_max_groups.min(24)),
        ("the log multicast hash size", parameters.log_group_hash, 0, parameters.log_groups.min(16)),
        ("the log multicast entry size", parameters.log_group_entry_bytes, 6, 12),
        ("the log UAR page size, less 12", parameters.log_uar_page_4k, 0, most_uars - least_uars),
        ("the log UAR count", parameters.log_uars, least_uars, most_uars.saturating_sub(parameters.log_uar_page_4k)),
    ];
    for (what, value, least, most) in sizes {
        if !(least..=most).contains(&value) {
            return Err(format!(
                "gives {value} as {what}; the card takes {least} to {most}"
            ));
        }
    }
    Ok(())
}

fn check_features(parameters: &HcaParameters, profile: &Profile) -> Result<(), String> {
    let flags = Flags::from_bits(parameters.flags.get());
    let sizes = EntrySizes::from_bits(parameters.entry_sizes.get());
    if sizes.strides() != 0 || flags.flow_steering() {
        return Err("asks for entry strides or flow steering, which the simulator lacks".into());
    }
    let has = |feature| profile.has(feature);
    let windows = has(Feature::MemoryWindows) || has(Feature::Type2Windows);
    #[rustfmt::skip]
    let features = [
        ("64-byte CQEs", sizes.large_cqes(), has(Feature::LargeCqes)),
        ("64-byte EQEs", sizes.large_eqes(), has(Feature::LargeEqes)),
        ("steering by group", parameters.steering & GROUP_STEERING != 0, profile.steers_by_group()),
        ("memory windows", parameters.windows & WINDOWS_ENABLED != 0, windows),
        ("IPoIB checksums", flags.ipoib_checksums(), has(Feature::IpoibChecksums)),
        ("counters", flags.counters(), has(Feature::Counters)),
        ("traffic classes", flags.traffic_classes(), has(Feature::TrafficClasses)),
        ("RSS of IP fragments", flags.fragment_rss(), has(Feature::FragmentRss)),
        ("recoverable-error events", parameters.events & RECOVERABLE_ERROR_EVENTS != 0, has(Feature::RecoverableErrorEvents)),
    ];
    match features
        .iter()
        .find(|&&(_, asked, offered)| asked && !offered)
    {
        Some((what, ..)) => Err(format!("asks for {what}, which the card does not offer")),
        None => Ok(()),
    }
}

fn setup_from(parameters: &HcaParameters, profile: &Profile) -> Setup {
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
            SYSTEM_EQS => u32::from(profile.function.reserved_eqs.get()).div_ceil(EQS_PER_UAR),
            _ => EQ_DOORBELL_PAGES,
        },
        memory_windows: parameters.windows & WINDOWS_ENABLED != 0,
        check_ud_port: flags.check_ud_port(),
        big_endian_host: flags.big_endian_host(),
    }
}
