//! Reaching memory through a key.

use std::ops::Range;

use super::{Key, Keys, STATUS_VALID, index_of, slot_of};
use crate::DmaFault;
use crate::chip::Chip;
use crate::engine::mtt::{PageList, Unreachable};

/// What an access needs to be allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::engine) enum Right {
    LocalRead,
    LocalWrite,
    RemoteRead,
    RemoteWrite,
    Atomic,
}

/// On whose behalf memory is reached.
#[derive(Clone, Copy, Debug)]
pub(in crate::engine) struct Accessor {
    pub(in crate::engine) qp: u32,
    pub(in crate::engine) pd: u32,
    pub(in crate::engine) may_use_reserved_key: bool,
}

/// Memory named by a key.
#[derive(Clone, Copy, Debug)]
pub(in crate::engine) struct Segment {
    pub(in crate::engine) key: u32,
    pub(in crate::engine) address: u64,
    pub(in crate::engine) length: u32,
}

impl Segment {
    /// `length` bytes of this segment from `offset` on.
    pub(in crate::engine) fn part(self, offset: u32, length: u32) -> Self {
        Self {
            address: self.address.wrapping_add(offset.into()),
            length,
            ..self
        }
    }
}

/// The key does not allow the access, or the memory behind it cannot be reached.
#[derive(Clone, Copy, Debug)]
pub(in crate::engine) struct Denied;

impl From<Unreachable> for Denied {
    fn from(_: Unreachable) -> Self {
        Self
    }
}

enum Place {
    Bus(u64),
    Paged(PageList, u64),
}

impl Key {
    pub(super) fn covers(&self, address: u64, length: u64) -> bool {
        let end = address
            .checked_sub(self.mpt.start.get())
            .and_then(|offset| offset.checked_add(length));
        end.is_some_and(|end| end <= self.mpt.length.get() || self.mpt.extent.whole_address_space())
    }

    fn place(&self, address: u64) -> Place {
        let Some(pages) = self.pages else {
            return Place::Bus(address);
        };
        let offset = address - self.mpt.start.get();
        Place::Paged(pages, offset.saturating_add(self.first_byte(pages)))
    }

    /// Where the region starts, from the start of its first page.
    pub(super) fn first_byte(&self, pages: PageList) -> u64 {
        if self.mpt.extent.has_first_byte_offset() {
            self.mpt.first_byte_offset.get().into()
        } else {
            self.mpt.start.get() % (1 << pages.log_page)
        }
    }
}

impl Keys {
    /// The entry that `key` names exactly, if it is valid and in the domain `pd`.
    pub(super) fn valid(&self, chip: &Chip, key: u32, pd: u32) -> Result<&Key, Denied> {
        let entry = self.by_slot.get(&slot_of(chip, key)).ok_or(Denied)?;
        let mpt = &entry.mpt;
        let matches = mpt.index == index_of(key)
            && mpt.flags.status() == STATUS_VALID
            && mpt.domain.pd() == pd;
        matches.then_some(entry).ok_or(Denied)
    }

    fn resolve(
        &self,
        chip: &Chip,
        who: Accessor,
        segment: Segment,
        right: Right,
    ) -> Result<Place, Denied> {
        let local = matches!(right, Right::LocalRead | Right::LocalWrite);
        if local && segment.key == chip.profile.capabilities.reserved_lkey.get() {
            return who
                .may_use_reserved_key
                .then_some(Place::Bus(segment.address))
                .ok_or(Denied);
        }
        let entry = self.valid(chip, segment.key, who.pd)?;
        let (flags, bound) = (entry.mpt.flags, entry.mpt.bound);
        let allowed = match right {
            Right::LocalRead => flags.region() && flags.local_read(),
            Right::LocalWrite => flags.region() && flags.local_write(),
            Right::RemoteRead => flags.remote_read(),
            Right::RemoteWrite => flags.remote_write(),
            Right::Atomic => flags.atomic(),
        };
        if !allowed || !entry.covers(segment.address, segment.length.into()) {
            return Err(Denied);
        }
        if flags.region() {
            return Ok(entry.place(segment.address));
        }
        let (region, base) = entry
            .binding
            .filter(|_| !bound.type_2() || bound.qp() == who.qp)
            .ok_or(Denied)?;
        let address = base.checked_add(segment.address - entry.mpt.start.get());
        Ok(self.by_slot[&region].place(address.ok_or(Denied)?))
    }

    /// Checks an access without making it.
    pub(in crate::engine) fn check(
        &self,
        chip: &Chip,
        who: Accessor,
        segment: Segment,
        right: Right,
    ) -> Result<(), Denied> {
        self.resolve(chip, who, segment, right).map(drop)
    }

    fn walk(
        &self,
        chip: &mut Chip,
        who: Accessor,
        segment: Segment,
        right: Right,
        mut visit: impl FnMut(&mut Chip, u64, Range<usize>) -> Result<(), DmaFault>,
    ) -> Result<(), Denied> {
        let len = segment.length as usize;
        if len == 0 {
            return Ok(());
        }
        match self.resolve(chip, who, segment, right)? {
            Place::Bus(address) => visit(chip, address, 0..len).map_err(|_| Denied),
            Place::Paged(pages, offset) => Ok(pages.walk(chip, offset, len, visit)?),
        }
    }

    /// Fills `into`, which is as long as `segment`.
    pub(in crate::engine) fn read(
        &self,
        chip: &mut Chip,
        who: Accessor,
        segment: Segment,
        right: Right,
        into: &mut [u8],
    ) -> Result<(), Denied> {
        self.walk(chip, who, segment, right, |chip, address, part| {
            chip.dma_read(
                address,
                &mut into[part],
                format_args!("payload under key {:#x}", segment.key),
            )
        })
    }

    /// Stores `data`, which is as long as `segment`, in address order.
    pub(in crate::engine) fn write(
        &self,
        chip: &mut Chip,
        who: Accessor,
        segment: Segment,
        right: Right,
        data: &[u8],
    ) -> Result<(), Denied> {
        self.walk(chip, who, segment, right, |chip, address, part| {
            chip.dma_write(
                address,
                &data[part],
                format_args!("payload under key {:#x}", segment.key),
            )
        })
    }
}
