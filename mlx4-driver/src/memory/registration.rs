//! The record behind every memory handle, and the order in which its parts are let go.

use core::cell::UnsafeCell;

use bareverbs_hal::{DmaBlock, Pinned, Platform};

use super::Pd;
use super::paging::Run;
use crate::icm::MttRange;
use crate::owned::{DmaMemory, Number, Owned, Owner, Resource};
use crate::{Error, MemoryError, ResourceKind};

/// The bytes that a registration keeps alive.
#[derive(Default)]
pub(crate) enum Storage {
    /// None, or bytes that the caller of an `unsafe` function vouches for.
    #[default]
    Unowned,
    Allocated(DmaBlock),
    Pinned(Pinned, Option<Owner>),
    /// Bytes of another registration.
    Within(Owned<Registration>),
    /// Bytes that a fast region may be valid over.
    Kept(Kept),
}

/// A registration that can be replaced while its holder is shared.
#[derive(Default)]
pub(crate) struct Kept(UnsafeCell<Option<Owned<Registration>>>);

// SAFETY: it is never read, and `set` is its only writer.
unsafe impl Sync for Kept {}

impl Kept {
    /// # Safety
    ///
    /// No other thread calls this meanwhile.
    pub(crate) unsafe fn set(&self, registration: Owned<Registration>) {
        // SAFETY: the caller's promise.
        unsafe { *self.0.get() = Some(registration) }
    }
}

impl Storage {
    /// The contiguous run at CPU address `cpu`, which lies in this storage.
    pub(crate) fn run<P: Platform>(&self, platform: &P, cpu: usize) -> Run {
        let (bus, len) = match self {
            Self::Allocated(block) => {
                let offset = cpu - block.cpu().addr().get();
                (block.bus().offset(offset), block.len() - offset)
            }
            Self::Pinned(pinned, _) => platform.bus_run(pinned, cpu - pinned.memory().addr().get()),
            Self::Within(parent) => return parent.storage.run(platform, cpu),
            Self::Unowned | Self::Kept(_) => {
                unreachable!("only handles with CPU memory ask for runs")
            }
        };
        Run {
            bus: bus.0,
            len: len as u64,
        }
    }
}

/// A place in the protection table, and what goes with it.
pub(crate) struct Entry {
    /// Its MPT index, with a random tag.
    pub(crate) number: u32,
    /// Its place among the states of keys.
    pub(crate) position: usize,
    pub(crate) pd: Pd,
}

#[derive(Default)]
pub(crate) struct Registration {
    /// What a buffer adds to a CPU address to get the card's.
    pub(crate) address_offset: u64,
    /// The local key, in the byte order of a work request.
    pub(crate) key_be: u32,
    /// Where buffers may be split.
    pub(crate) sync_unit: usize,
    pub(crate) entry: Option<Entry>,
    pub(crate) translation: Option<MttRange>,
    pub(crate) storage: Storage,
    /// The page list of a fast region.
    pub(crate) page_list: Option<DmaBlock>,
}

impl Resource for Registration {
    fn number(&self) -> Option<Number> {
        let entry = self.entry.as_ref()?;
        Some(Number(ResourceKind::MemoryKey, entry.number))
    }

    fn into_memory(self) -> (Option<MttRange>, DmaMemory) {
        let memory = match (self.storage, self.page_list) {
            (Storage::Allocated(block), _) | (_, Some(block)) => DmaMemory::Allocated(block),
            (Storage::Pinned(pinned, owner), _) => DmaMemory::Pinned(pinned, owner),
            (Storage::Unowned | Storage::Within(_) | Storage::Kept(_), _) => DmaMemory::None,
        };
        (self.translation, memory)
    }
}

impl Registration {
    #[inline]
    pub(crate) fn key(&self) -> u32 {
        u32::from_be(self.key_be)
    }
}

/// The entry of `handle`, unless its key has been withdrawn.
pub(crate) fn standing_entry(handle: &Owned<Registration>) -> Result<&Entry, MemoryError> {
    let stands = |entry: &&Entry| !handle.home().keys().is_withdrawn(entry.position);
    handle
        .entry
        .as_ref()
        .filter(stands)
        .ok_or(MemoryError::Withdrawn)
}

pub(crate) fn unshared(handle: &mut Owned<Registration>) -> Result<&mut Registration, Error> {
    Ok(handle.get_mut().ok_or(MemoryError::StillShared)?)
}
