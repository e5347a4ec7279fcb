//! Work requests that change keys: binding, fast registration and invalidation.

use zerocopy::big_endian::{U32, U64};

use super::{
    Accessor, Denied, Flags, Keys, SMALLEST_LOG_PAGE, STATUS_FREE, STATUS_VALID, index_of, slot_of,
};
use crate::Rule;
use crate::chip::Chip;
use crate::chip::icm::Table;
use crate::engine::layout::{Number, words};
use crate::layout::layout;

const LIST_ALIGNMENT: u64 = 64;
const LIST_PAGE: u64 = 4096;

words! {
    Rights {
        atomic: bool = 1,
        remote_write: bool = 1,
        remote_read: bool = 1,
        local_write: bool = 1,
        local_read: bool = 1,
        __: u32 = 27,
    }

    WindowKind { type_2: bool = 1, zero_based: bool = 1, __: u32 = 30 }
}

layout! {
    pub(in crate::engine) struct Bind[32] {
        0x00 => rights: Rights,
        0x04 => kind: WindowKind,
        0x08 => new_key: U32,
        0x0c => region_key: U32,
        0x10 => address: U64,
        0x18 => length: U64,
    }

    pub(in crate::engine) struct FastRegister[48] {
        0x00 => rights: Rights,
        0x04 => new_key: U32,
        0x08 => list: U64,
        0x10 => start: U64,
        0x18 => length: U64,
        0x20 => offset: U32,
        0x24 => log_page: U32,
    }
}

impl Rights {
    /// The flags of an entry that has become valid with these rights.
    fn grant(self, flags: Flags) -> Flags {
        flags
            .with_status(STATUS_VALID)
            .with_atomic(self.atomic())
            .with_remote_write(self.remote_write())
            .with_remote_read(self.remote_read())
            .with_local_write(self.local_write())
            .with_local_read(self.local_read())
    }
}

impl FastRegister {
    /// How many entries its list has, unless its page size or length is impossible.
    pub(in crate::engine) fn pages(&self) -> Option<u64> {
        let log_page = self.log_page.get();
        let page = (SMALLEST_LOG_PAGE..u32::BITS)
            .contains(&log_page)
            .then(|| 1 << log_page)?;
        let span = self.length.get().checked_add(self.start.get() % page)?;
        Some(span.div_ceil(page))
    }
}

fn need(condition: bool) -> Result<(), Denied> {
    condition.then_some(()).ok_or(Denied)
}

impl Keys {
    pub(in crate::engine) fn bind(
        &mut self,
        chip: &Chip,
        who: Accessor,
        bind: &Bind,
    ) -> Result<(), Denied> {
        let (slot, type_2) = (slot_of(chip, bind.new_key.get()), bind.kind.type_2());
        let mut mpt = self.by_slot.get(&slot).ok_or(Denied)?.mpt;
        need(!mpt.flags.region() && mpt.domain.pd() == who.pd && mpt.bound.type_2() == type_2)?;
        need(if type_2 {
            mpt.flags.status() == STATUS_FREE
        } else {
            !bind.kind.zero_based()
        })?;

        // Binding a type 1 window to nothing is how it is unbound.
        let mut binding = None;
        if type_2 || bind.length != 0 {
            let region = self.valid(chip, bind.region_key.get(), who.pd)?;
            let (flags, writes) = (
                region.mpt.flags,
                bind.rights.remote_write() || bind.rights.atomic(),
            );
            need(flags.region() && flags.bindable() && (flags.local_write() || !writes))?;
            need(region.covers(bind.address.get(), bind.length.get()))?;
            binding = Some((slot_of(chip, bind.region_key.get()), bind.address.get()));
        }
        mpt.flags = bind.rights.grant(mpt.flags);
        mpt.index.set(index_of(bind.new_key.get()));
        mpt.region_index.set(index_of(bind.region_key.get()));
        mpt.bound.set_qp(who.qp);
        mpt.start = if bind.kind.zero_based() {
            U64::ZERO
        } else {
            bind.address
        };
        mpt.length = bind.length;
        mpt.extent.set_whole_address_space(false);

        self.unbind(slot);
        if let Some(region) = binding.and_then(|(slot, _)| self.by_slot.get_mut(&slot)) {
            region.mpt.windows = Number::of(region.mpt.windows.value() + 1);
        }
        self.by_slot.insert(
            slot,
            super::Key {
                mpt,
                pages: None,
                binding,
            },
        );
        Ok(())
    }

    pub(in crate::engine) fn fast_register(
        &mut self,
        chip: &mut Chip,
        who: Accessor,
        request: &FastRegister,
    ) -> Result<(), Denied> {
        let entry = self
            .by_slot
            .get_mut(&slot_of(chip, request.new_key.get()))
            .ok_or(Denied)?;
        let (mpt, rights, log_page) = (&mut entry.mpt, request.rights, request.log_page.get());
        let pages = entry.pages.as_mut().ok_or(Denied)?;
        need(
            mpt.flags.status() == STATUS_FREE
                && mpt.domain.fast_registration()
                && mpt.domain.pd() == who.pd,
        )?;
        need(
            mpt.domain.remote_allowed()
                || !(rights.remote_read() || rights.remote_write() || rights.atomic()),
        )?;
        let count = request.pages().ok_or(Denied)?;
        need(count <= mpt.mtt_entries.get().into())?;

        let (address, bytes) = (request.list.get(), count * size_of::<U64>() as u64);
        if !address.is_multiple_of(LIST_ALIGNMENT) || address % LIST_PAGE + bytes > LIST_PAGE {
            let message = format_args!(
                "the list of {count} pages at {address:#x} is not 64-byte aligned within one page"
            );
            chip.violate(Rule::FastRegisterList, message);
            return Err(Denied);
        }
        let mut list = vec![0; bytes as usize];
        chip.dma_read(address, &mut list, "a fast-registration page list")
            .map_err(|_| Denied)?;
        chip.icm_write(Table::Mtt, pages.first, &list)
            .map_err(|_| Denied)?;

        pages.log_page = log_page as u8;
        mpt.flags = rights.grant(mpt.flags);
        mpt.index.set(index_of(request.new_key.get()));
        (mpt.start, mpt.length, mpt.log_page) = (request.start, request.length, request.log_page);
        chip.counters.fast_registrations += 1;
        Ok(())
    }

    pub(in crate::engine) fn invalidate(
        &mut self,
        chip: &mut Chip,
        who: Accessor,
        key: u32,
        remote: bool,
    ) -> Result<(), Denied> {
        let slot = slot_of(chip, key);
        let mpt = &mut self.by_slot.get_mut(&slot).ok_or(Denied)?.mpt;
        need(mpt.domain.pd() == who.pd && mpt.domain.invalidation() && mpt.windows.value() == 0)?;
        need(!remote || mpt.domain.remote_invalidation())?;
        if mpt.flags.status() != STATUS_FREE {
            need(
                mpt.index == index_of(key)
                    && (!remote || !mpt.bound.type_2() || mpt.bound.qp() == who.qp),
            )?;
        }
        mpt.flags.set_status(STATUS_FREE);
        self.unbind(slot);
        *if remote {
            &mut chip.counters.remote_invalidations
        } else {
            &mut chip.counters.local_invalidations
        } += 1;
        Ok(())
    }
}
