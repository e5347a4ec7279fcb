//! The memory protection table: regions, windows and the commands that make them.

mod access;
mod requests;

use std::collections::{BTreeMap, BTreeSet};

pub(super) use access::{Accessor, Denied, Right, Segment};
pub(super) use requests::{Bind, FastRegister};
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromZeros, IntoBytes, transmute};

use super::layout::{Number, words};
use super::mtt::PageList;
use super::watch::{Watch, Watched};
use super::{check_pd, require};
use crate::chip::icm::{Object, Table};
use crate::chip::{Chip, Command, Outcome};
use crate::layout::layout;
use crate::profile::Feature;
use crate::{Rule, Status};

const STATUS_VALID: u8 = 0x0;
const STATUS_FREE: u8 = 0x3;
const STATUS_SOFTWARE: u8 = 0xf;
/// Cards report 512 bytes as their smallest page.
const SMALLEST_LOG_PAGE: u32 = 9;
/// The modifier of `HW2SW_*` commands that asks for no output.
pub(super) const WITHOUT_MAILBOX: u8 = 1;

words! {
    Flags {
        status: u8 = 4,
        __: u16 = 12,
        bindable: bool = 1,
        atomic: bool = 1,
        remote_write: bool = 1,
        remote_read: bool = 1,
        local_write: bool = 1,
        local_read: bool = 1,
        physical: bool = 1,
        region: bool = 1,
        __: u8 = 8,
    }

    BoundQp { qp: u32 = 24, type_2: bool = 1, __: u8 = 7 }

    Domain {
        __: u8 = 3,
        remote_allowed: bool = 1,
        fast_registration: bool = 1,
        __: u8 = 1,
        invalidation: bool = 1,
        remote_invalidation: bool = 1,
        pd: u32 = 24,
    }

    Extent {
        __: u8 = 8,
        has_first_byte_offset: bool = 1,
        whole_address_space: bool = 1,
        __: u32 = 22,
    }
}

layout! {
    pub(in crate::engine) struct Mpt[64] {
        0x00 => flags: Flags,
        0x04 => bound: BoundQp,
        /// The key, rotated so that its low bits select the entry.
        0x08 => index: U32,
        0x0c => domain: Domain,
        0x10 => start: U64,
        0x18 => length: U64,
        0x20 => region_index: U32,
        0x24 => windows: Number,
        0x28 => extent: Extent,
        0x2c => mtt_offset: U64,
        0x34 => mtt_entries: U32,
        0x38 => log_page: U32,
        0x3c => first_byte_offset: U32,
    }
}

struct Key {
    mpt: Mpt,
    /// None for a window or a physical region.
    pages: Option<PageList>,
    /// For a bound window: its region's slot, and the address there of its first byte.
    binding: Option<(u32, u64)>,
}

#[derive(Default)]
pub(super) struct Keys {
    by_slot: BTreeMap<u32, Key>,
    /// Entries given back to software, which it may revive in ICM.
    returned: BTreeSet<u32>,
}

fn index_of(key: u32) -> u32 {
    key.rotate_right(u8::BITS)
}

fn slot_of(chip: &Chip, key: u32) -> u32 {
    chip.slot(Object::Mpt, index_of(key))
}

pub(super) const MPT_BYTES: usize = size_of::<Mpt>();

/// Whether software has marked an entry that it was given back as a valid region again.
pub(super) fn is_revived(entry: [u8; MPT_BYTES]) -> bool {
    let Mpt { flags, .. } = transmute!(entry);
    flags.region() && flags.status() != STATUS_SOFTWARE
}

impl Keys {
    pub(super) fn owns(&self, slot: u32) -> bool {
        self.by_slot.contains_key(&slot)
    }

    pub(super) fn was_returned(&self, slot: u32) -> bool {
        self.returned.contains(&slot)
    }

    pub(super) fn create(
        &mut self,
        chip: &mut Chip,
        watch: &mut Watch,
        command: &Command,
    ) -> Outcome {
        let mpt: Mpt = chip.input(command)?;
        let slot = command.in_modifier;
        if chip.slot(Object::Mpt, mpt.index.get()) != slot {
            let message = format_args!(
                "SW2HW_MPT names entry {slot:#x}, but the key field {:#x} selects another: it is the key rotated right by 8",
                mpt.index.get()
            );
            return Err(chip.refuse(Status::BAD_INDEX, Rule::KeyIndex, message));
        }
        if self.by_slot.contains_key(&slot) {
            let message = format_args!("SW2HW_MPT of entry {slot:#x}, which the card already owns");
            return Err(chip.refuse(Status::BAD_RESOURCE_STATE, Rule::ContextState, message));
        }
        self.adopt(chip, watch, slot, mpt)
    }

    fn adopt(&mut self, chip: &mut Chip, watch: &mut Watch, slot: u32, mut mpt: Mpt) -> Outcome {
        let (flags, free) = (mpt.flags, mpt.flags.status() == STATUS_FREE);
        check_pd(chip, mpt.domain.pd())?;
        let mut pages = None;
        if !flags.region() {
            require(
                chip,
                chip.setup.memory_windows,
                "a memory window needs INIT_HCA to have enabled them",
            )?;
            require(
                chip,
                chip.profile.has(Feature::Type2Windows) || !mpt.bound.type_2(),
                "this card has no type 2 windows",
            )?;
            mpt.length = U64::ZERO;
        } else if !flags.physical() {
            let log_page = mpt.log_page.get();
            let sized = free || (SMALLEST_LOG_PAGE..u64::BITS).contains(&log_page);
            require(
                chip,
                sized,
                format_args!("MPT {slot:#x} has pages of 2^{log_page} bytes"),
            )?;
            pages = Some(PageList::new(chip, mpt.mtt_offset.get(), log_page as u8)?);
        }
        mpt.flags
            .set_status(if free { STATUS_FREE } else { STATUS_VALID });
        mpt.windows = Number::new();
        chip.claim(Object::Mpt, slot)?;
        chip.icm_write(Table::Mpt, slot.into(), mpt.as_bytes())?;
        self.returned.remove(&slot);
        let key = Key {
            mpt,
            pages,
            binding: None,
        };
        if let Some(pages) = pages {
            let first_byte = key.first_byte(pages);
            let entries = if free {
                pages.first..pages.first + u64::from(mpt.mtt_entries.get())
            } else {
                pages.entries(first_byte..first_byte.saturating_add(mpt.length.get()))
            };
            watch.add_region(chip, slot, entries);
        }
        self.by_slot.insert(slot, key);
        Ok(0)
    }

    fn named(&self, chip: &mut Chip, command: &Command) -> Result<Mpt, Status> {
        let (opcode, slot) = (command.opcode, command.in_modifier);
        self.by_slot.get(&slot).map(|key| key.mpt).ok_or_else(|| {
            let message = format_args!("{opcode} of entry {slot:#x}, which the card does not own");
            chip.refuse(Status::BAD_RESOURCE_STATE, Rule::ContextState, message)
        })
    }

    pub(super) fn query(&self, chip: &mut Chip, command: &Command) -> Outcome {
        let mpt = self.named(chip, command)?;
        chip.output(command, &mpt)
    }

    pub(super) fn destroy(
        &mut self,
        chip: &mut Chip,
        watch: &mut Watch,
        command: &Command,
    ) -> Outcome {
        let (mut mpt, slot) = (self.named(chip, command)?, command.in_modifier);
        if mpt.windows.value() != 0 {
            return Err(Status::REGION_BOUND);
        }
        self.unbind(slot);
        self.by_slot.remove(&slot);
        self.returned.insert(slot);
        watch.remove(Watched::Mpt(slot));
        chip.release(Object::Mpt, slot);
        mpt.flags.set_status(STATUS_SOFTWARE);
        chip.icm_write(Table::Mpt, slot.into(), mpt.as_bytes())?;
        if command.op_modifier == WITHOUT_MAILBOX {
            Ok(0)
        } else {
            chip.output(command, &mpt)
        }
    }

    /// `SYNC_TPT`: takes up the regions that software has edited in ICM and marked valid.
    pub(super) fn synchronise(&mut self, chip: &mut Chip, watch: &mut Watch) -> Outcome {
        self.returned
            .retain(|&slot| chip.icm_is_mapped(Table::Mpt, slot.into()));
        for slot in self.returned.clone() {
            let mut mpt = Mpt::new_zeroed();
            chip.icm_read(Table::Mpt, slot.into(), mpt.as_mut_bytes())?;
            if is_revived(transmute!(mpt)) && chip.slot(Object::Mpt, mpt.index.get()) == slot {
                self.adopt(chip, watch, slot, mpt)?;
            }
        }
        Ok(0)
    }

    fn unbind(&mut self, window: u32) {
        let binding = self
            .by_slot
            .get_mut(&window)
            .and_then(|window| window.binding.take());
        if let Some(region) = binding.and_then(|(slot, _)| self.by_slot.get_mut(&slot)) {
            region.mpt.windows = Number::of(region.mpt.windows.value() - 1);
        }
    }
}
