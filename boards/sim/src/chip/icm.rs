//! ICM: the card's virtual address space for contexts, backed by host pages.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::firmware::{PAGE_BYTES, Stage};
use super::loans::Purpose;
use super::{Chip, Command, Outcome};
use crate::profile::{Profile, auxiliary_pages_for_span};
use crate::{Rule, Status};

/// Linux maps all its EQ contexts after budgeting for a few, and so runs up to a chunk past the
/// size that it gave.
const OVERRUN_ALLOWED: u64 = 256 << 10;
pub(crate) const MTT_PRESENT: u64 = 1;
const TABLE_COUNT: usize = Table::EqControlMpt as usize + 1;

/// A context table whose place `INIT_HCA` gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Table {
    Qp,
    Auxiliary,
    AlternatePath,
    ReadResponder,
    Cq,
    Srq,
    Eq,
    Mpt,
    Mtt,
    Multicast,
    QpControlMpt,
    SrqControlMpt,
    CqControlMpt,
    EqControlMpt,
}

/// Something that the driver numbers, and that needs entries in one or more tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Object {
    Qp,
    Cq,
    Srq,
    Eq,
    Mpt,
}

/// The choices made by `INIT_HCA`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Setup {
    pub(crate) log_qps: u8,
    pub(crate) log_mpts: u8,
    /// How many reads and atomics each QP has room to answer.
    pub(crate) log_reads_per_qp: u8,
    /// 32 or 64. The data is the last 32 bytes.
    pub(crate) cqe_bytes: u32,
    pub(crate) eqe_bytes: u32,
    pub(crate) uar_page_bytes: u32,
    /// How many UAR pages there are, the 128 that hold EQ doorbells included.
    pub(crate) uar_pages: u32,
    /// The first UAR page that QPs and CQs may use.
    pub(crate) first_queue_uar: u32,
    pub(crate) memory_windows: bool,
    pub(crate) check_ud_port: bool,
    /// Whether atomics treat memory as big-endian.
    pub(crate) big_endian_host: bool,
}

impl Table {
    /// The entry size that firmware reports. `INIT_HCA` scales the read table's, and chooses the
    /// multicast table's.
    pub(super) fn base_entry_bytes(self, profile: &Profile) -> u16 {
        let index = match self {
            Self::ReadResponder => 0,
            Self::Qp => 1,
            Self::Auxiliary => 2,
            Self::AlternatePath => 3,
            Self::Eq => 4,
            Self::Cq => 5,
            Self::Srq => 6,
            // The engine knows these entries' layouts.
            Self::Mtt => return 8,
            Self::Mpt => return 64,
            _ => 7,
        };
        profile.capabilities.entry_bytes[index].get().max(1)
    }
}

impl Object {
    /// The tables that hold the object, its context's first.
    fn tables(self) -> &'static [Table] {
        match self {
            Self::Qp => &[
                Table::Qp,
                Table::Auxiliary,
                Table::AlternatePath,
                Table::ReadResponder,
                Table::QpControlMpt,
            ],
            Self::Cq => &[Table::Cq, Table::CqControlMpt],
            Self::Srq => &[Table::Srq, Table::SrqControlMpt],
            Self::Eq => &[Table::Eq, Table::EqControlMpt],
            Self::Mpt => &[Table::Mpt],
        }
    }
}

/// Where a table lies.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    pub(super) table: Table,
    pub(super) base: u64,
    pub(super) entry_bytes: u64,
    pub(super) entries: u64,
    /// How many entries at the start are firmware's own.
    pub(super) reserved: u32,
}

impl Extent {
    /// The numbers of the ICM pages under `count` entries from `first`.
    fn pages(&self, first: u64, count: u64) -> Range<u64> {
        let start = self.base + first * self.entry_bytes;
        start / PAGE_BYTES..(start + count * self.entry_bytes).div_ceil(PAGE_BYTES)
    }
}

#[derive(Debug)]
struct Page {
    bus_address: u64,
    /// How many contexts that the card owns lie in the page.
    users: u32,
}

#[derive(Debug, Default)]
pub(super) struct Icm {
    pub(super) size: u64,
    /// By page number.
    pages: BTreeMap<u64, Page>,
    /// The ICM address of each page, by bus address.
    by_bus_address: BTreeMap<u64, u64>,
    extents: [Option<Extent>; TABLE_COUNT],
    claimed: BTreeSet<(Object, u32)>,
}

impl Icm {
    pub(super) fn extent(&self, table: Table) -> Option<Extent> {
        self.extents[table as usize]
    }

    /// The pages that hold `slot` of `object`, each with its table.
    fn pages_of(&self, object: Object, slot: u32) -> Vec<(Table, u64)> {
        let extents = object
            .tables()
            .iter()
            .filter_map(|&table| self.extent(table));
        extents
            .flat_map(|extent| {
                extent
                    .pages(slot.into(), 1)
                    .map(move |page| (extent.table, page))
            })
            .collect()
    }

    /// Pins the pages, or finds one that is not mapped and pins none.
    fn pin(&mut self, pages: &[(Table, u64)]) -> Result<(), (Table, u64)> {
        if let Some(&(table, page)) = pages
            .iter()
            .find(|(_, page)| !self.pages.contains_key(page))
        {
            return Err((table, page * PAGE_BYTES));
        }
        for (_, page) in pages {
            self.pages.entry(*page).and_modify(|page| page.users += 1);
        }
        Ok(())
    }

    pub(super) fn close(&mut self) {
        self.extents = Default::default();
        self.claimed.clear();
        self.pages.values_mut().for_each(|page| page.users = 0);
    }

    /// The bus address of byte `offset` from entry `index`, and how far its page and table go on.
    fn translate(&self, table: Table, index: u64, offset: usize) -> Option<(u64, usize)> {
        let extent = self.extent(table).filter(|extent| index < extent.entries)?;
        let within = index * extent.entry_bytes + offset as u64;
        let left = (extent.entries * extent.entry_bytes)
            .checked_sub(within)
            .filter(|&left| left > 0)?;
        let address = extent.base + within;
        let page = self.pages.get(&(address / PAGE_BYTES))?;
        let in_page = address % PAGE_BYTES;
        Some((
            page.bus_address + in_page,
            left.min(PAGE_BYTES - in_page) as usize,
        ))
    }
}

impl Chip {
    pub(super) fn set_icm_size(&mut self, command: &Command) -> Outcome {
        if command.in_param > self.profile.capabilities.max_icm_bytes.get() {
            return Err(Status::EXCEEDS_LIMIT);
        }
        self.icm.size = command.in_param;
        self.firmware.stage = Stage::IcmSized;
        Ok(self.auxiliary_pages())
    }

    pub(super) fn auxiliary_pages(&self) -> u64 {
        auxiliary_pages_for_span(self.icm.size)
            .saturating_add_signed(self.profile.fixed_auxiliary_pages)
    }

    pub(super) fn unmap_auxiliary(&mut self) -> Outcome {
        if let Some(page) = self.icm.pages.keys().next() {
            let address = page * PAGE_BYTES;
            return Err(self.out_of_order(format_args!(
                "UNMAP_ICM_AUX is not allowed before UNMAP_ICM of {address:#x}"
            )));
        }
        let blocks: Vec<_> = self.loans.blocks(Purpose::Auxiliary).collect();
        blocks
            .into_iter()
            .for_each(|(address, _)| self.give_back(address));
        self.firmware.stage = Stage::Running;
        Ok(0)
    }

    pub(super) fn map_icm(&mut self, command: &Command) -> Outcome {
        self.require_area(command.opcode, Purpose::Auxiliary, self.auxiliary_pages())?;
        for block in self.blocks_to_map(command)? {
            let (start, size) = (block.icm_address, self.icm.size);
            if start.saturating_add(block.len) > size + OVERRUN_ALLOWED {
                let message = format_args!(
                    "MAP_ICM maps ICM address {start:#x}, past the {size:#x} given to SET_ICM_SIZE"
                );
                return Err(self.refuse(Status::BAD_PARAMETER, Rule::MapEntry, message));
            }
            for offset in (0..block.len).step_by(PAGE_BYTES as usize) {
                let (address, bus_address) = (start + offset, block.address + offset);
                if self.icm.pages.contains_key(&(address / PAGE_BYTES)) {
                    let message = format_args!(
                        "MAP_ICM maps ICM address {address:#x}, which is mapped already"
                    );
                    return Err(self.refuse(Status::BAD_PARAMETER, Rule::MappedTwice, message));
                }
                self.borrow(bus_address, PAGE_BYTES, Purpose::Icm)?;
                self.icm.by_bus_address.insert(bus_address, address);
                self.icm.pages.insert(
                    address / PAGE_BYTES,
                    Page {
                        bus_address,
                        users: 0,
                    },
                );
            }
        }
        Ok(0)
    }

    pub(super) fn unmap_icm(&mut self, command: &Command) -> Outcome {
        // What a real card answers for a range that was mapped before a reset.
        if self.firmware.stage < Stage::IcmSized {
            return Err(Status::INTERNAL_ERROR);
        }
        let first = command.in_param / PAGE_BYTES;
        let range = first..first + u64::from(command.in_modifier);
        let unmapped: Vec<_> = self.icm.pages.extract_if(range, |_, _| true).collect();
        if let Some((page, _)) = unmapped.iter().find(|(_, page)| page.users > 0) {
            let address = page * PAGE_BYTES;
            let message = format_args!(
                "UNMAP_ICM took ICM address {address:#x}, which holds a context that the card owns"
            );
            self.violate(Rule::IcmInUse, message);
        }
        for (_, page) in unmapped {
            self.icm.by_bus_address.remove(&page.bus_address);
            self.give_back(page.bus_address);
        }
        Ok(0)
    }

    /// Adopts the tables of `INIT_HCA`, and takes firmware's own entries in them.
    pub(super) fn open_icm(&mut self, extents: &[Extent]) -> Result<(), Status> {
        let reserved = extents.iter().filter(|extent| extent.reserved > 0);
        let pages: Vec<_> = reserved
            .flat_map(|extent| {
                extent
                    .pages(0, extent.reserved.into())
                    .map(|page| (extent.table, page))
            })
            .collect();
        if let Err((table, address)) = self.icm.pin(&pages) {
            let message = format_args!(
                "INIT_HCA needs firmware's own entries of the {table:?} table, but ICM address {address:#x} is not mapped"
            );
            return Err(self.refuse(Status::ICM_ERROR, Rule::IcmUnmapped, message));
        }
        for extent in extents {
            self.icm.extents[extent.table as usize] = Some(*extent);
        }
        // Firmware writes its own MTT entries, so a driver's entries there do not last.
        let own_mtts = vec![0; self.profile.reserved_mtts() as usize * size_of::<u64>()];
        self.icm_write(Table::Mtt, 0, &own_mtts)
    }

    /// Hands `number` to the card for a command that creates it: checks that its slot (the low
    /// bits) is not firmware's and that its pages are mapped in every table. They must then stay
    /// mapped until [`Self::release`].
    pub(crate) fn claim(&mut self, object: Object, number: u32) -> Result<(), Status> {
        let slot = self.slot(object, number);
        let Extent {
            entries, reserved, ..
        } = self
            .icm
            .extent(object.tables()[0])
            .ok_or(Status::BAD_SYSTEM_STATE)?;
        if u64::from(slot) >= entries {
            let message =
                format_args!("{object:?} {number:#x} is outside its table of {entries} entries");
            return Err(self.refuse(Status::BAD_INDEX, Rule::NumberOutOfRange, message));
        }
        if slot < reserved {
            let message = format_args!(
                "{object:?} {number:#x} takes slot {slot}, but the first {reserved} are firmware's"
            );
            self.violate(Rule::ReservedNumber, message);
            // A real card lets a driver overwrite firmware's MPT entries.
            if object != Object::Mpt {
                return Err(Status::BAD_RESOURCE);
            }
        }
        if !self.icm.claimed.contains(&(object, slot)) {
            let pages = self.icm.pages_of(object, slot);
            if let Err((table, address)) = self.icm.pin(&pages) {
                let message = format_args!(
                    "{object:?} {number:#x} needs its entry in the {table:?} table, but ICM address {address:#x} is not mapped"
                );
                return Err(self.refuse(Status::ICM_ERROR, Rule::IcmUnmapped, message));
            }
            self.icm.claimed.insert((object, slot));
        }
        Ok(())
    }

    /// Hands an object back to the driver.
    pub(crate) fn release(&mut self, object: Object, number: u32) {
        let slot = self.slot(object, number);
        if self.icm.claimed.remove(&(object, slot)) {
            for (_, page) in self.icm.pages_of(object, slot) {
                self.icm
                    .pages
                    .entry(page)
                    .and_modify(|page| page.users = page.users.saturating_sub(1));
            }
        }
    }

    /// The slot that `number` selects. The high bits of a QP or MPT number are only a tag.
    pub(crate) fn slot(&self, object: Object, number: u32) -> u32 {
        match object {
            Object::Qp => number & ((1 << self.setup.log_qps) - 1),
            Object::Mpt => number & ((1 << self.setup.log_mpts) - 1),
            Object::Cq | Object::Srq | Object::Eq => number,
        }
    }

    /// Whether entry `index` of `table` lies in mapped ICM.
    pub(crate) fn icm_is_mapped(&self, table: Table, index: u64) -> bool {
        self.icm.translate(table, index, 0).is_some()
    }

    /// The bus addresses of the page that `address` lies in, unless it serves as ICM.
    pub(crate) fn page_outside_icm(&self, address: u64) -> Option<Range<u64>> {
        let start = address - address % PAGE_BYTES;
        (!self.icm.by_bus_address.contains_key(&start))
            .then(|| start..start.saturating_add(PAGE_BYTES))
    }

    /// The entries of `table` that `addresses` touch, each with its bus address.
    pub(crate) fn icm_entries_at(&self, table: Table, addresses: &Range<u64>) -> Vec<(u64, u64)> {
        let Some(Extent {
            base,
            entry_bytes,
            entries,
            ..
        }) = self.icm.extent(table)
        else {
            return Vec::new();
        };
        let pages = addresses.start / PAGE_BYTES * PAGE_BYTES..addresses.end;
        let in_page = |(&bus, &icm): (&u64, &u64)| {
            let start = icm + addresses.start.saturating_sub(bus);
            let end = icm + (addresses.end - bus).min(PAGE_BYTES);
            let first = start.saturating_sub(base) / entry_bytes;
            let after = end.saturating_sub(base).div_ceil(entry_bytes).min(entries);
            (first..after).map(move |index| (index, bus + (base + index * entry_bytes - icm)))
        };
        self.icm
            .by_bus_address
            .range(pages)
            .flat_map(in_page)
            .collect()
    }

    /// Reads from entry `index` of `table` on. An unmapped page is recorded as a violation.
    pub(crate) fn icm_read(
        &mut self,
        table: Table,
        index: u64,
        into: &mut [u8],
    ) -> Result<(), Status> {
        self.for_each_piece(table, index, into.len(), |chip, address, piece| {
            chip.dma_read(address, &mut into[piece], Purpose::Icm)
                .is_ok()
        })
    }

    /// Writes from entry `index` of `table` on. An unmapped page is recorded as a violation.
    pub(crate) fn icm_write(
        &mut self,
        table: Table,
        index: u64,
        data: &[u8],
    ) -> Result<(), Status> {
        self.for_each_piece(table, index, data.len(), |chip, address, piece| {
            chip.dma_write(address, &data[piece], Purpose::Icm).is_ok()
        })
    }

    fn for_each_piece(
        &mut self,
        table: Table,
        index: u64,
        len: usize,
        mut access: impl FnMut(&mut Self, u64, Range<usize>) -> bool,
    ) -> Result<(), Status> {
        let mut done = 0;
        while done < len {
            let Some((address, room)) = self.icm.translate(table, index, done) else {
                let message = format_args!(
                    "entry {index:#x} of the {table:?} table, or one after it, is outside the table or not mapped"
                );
                return Err(self.refuse(Status::ICM_ERROR, Rule::IcmUnmapped, message));
            };
            let end = len.min(done + room);
            if !access(self, address, done..end) {
                return Err(Status::ICM_ERROR);
            }
            done = end;
        }
        Ok(())
    }
}
