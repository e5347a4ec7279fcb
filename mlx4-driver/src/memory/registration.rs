//! The record behind every memory handle, and the order in which its parts are let go.

use core::mem;

use bareverbs_hal::{DmaBlock, Pinned, Platform};

use super::entry::{ProtectionEntry, Shape, key_of};
use super::owner::Owner;
use super::paging::{Paging, Run, Runs};
use super::{MemoryError, Pd};
use crate::command::{Command, Opcode, Purpose};
use crate::device::{Owned, Resource};
use crate::icm::MttRange;
use crate::{Device, Error, Pending, ResourceKind};

/// The bytes that a registration keeps alive.
#[derive(Default)]
pub(super) enum Storage {
    /// None, or bytes that the caller of an `unsafe` function vouches for.
    #[default]
    Unowned,
    Allocated(DmaBlock),
    Pinned(Pinned, Option<Owner>),
    /// Bytes of another registration.
    Within(Owned<Registration>),
}

impl Storage {
    /// The contiguous run at CPU address `cpu`, which lies in this storage.
    pub(super) fn run<P: Platform>(&self, platform: &P, cpu: usize) -> Run {
        let (bus, len) = match self {
            Self::Allocated(block) => {
                let offset = cpu - block.cpu().addr().get();
                (block.bus().offset(offset), block.len() - offset)
            }
            Self::Pinned(pinned, _) => platform.bus_run(pinned, cpu - pinned.memory().addr().get()),
            Self::Within(parent) => return parent.storage.run(platform, cpu),
            Self::Unowned => unreachable!("only handles with CPU memory ask for runs"),
        };
        Run {
            bus: bus.0,
            len: len as u64,
        }
    }
}

/// A place in the protection table, and what goes with it.
pub(super) struct Entry {
    /// The slot with its random tag.
    pub(super) number: u32,
    pub(super) slot: u32,
    /// Its place among the [`KeyStates`](super::KeyStates).
    position: usize,
    pub(super) pd: Pd,
}

#[derive(Default)]
pub(super) struct Registration {
    /// What a buffer adds to a CPU address to get the card's.
    pub(super) address_offset: u64,
    /// The local key, in the byte order of a work request.
    pub(super) key_be: u32,
    /// Where buffers may be split.
    pub(super) sync_unit: usize,
    pub(super) entry: Option<Entry>,
    pub(super) translation: Option<MttRange>,
    pub(super) storage: Storage,
    /// The page list of a fast region.
    pub(super) page_list: Option<DmaBlock>,
}

impl<P: Platform> Resource<P> for Registration {
    fn closing(&self) -> Option<(Opcode, u32)> {
        self.entry
            .as_ref()
            .map(|entry| (Opcode::Hw2SwMpt, entry.slot))
    }

    fn release(self, device: &mut Device<P>) {
        if let Some(entry) = self.entry {
            device.free_number(ResourceKind::MemoryKey, entry.number);
        }
        if let Some(range) = self.translation {
            device.free_mtt(range);
        }
    }

    fn free_memory(&mut self, platform: &mut P) -> Result<(), Error> {
        // SAFETY: the last handle is gone, so no request names this memory, and the card has given
        // up the entry through which a peer could.
        unsafe {
            if let Some(block) = self.page_list.take() {
                platform.free(block);
            }
            match mem::take(&mut self.storage) {
                Storage::Allocated(block) => platform.free(block),
                Storage::Pinned(pinned, owner) => {
                    platform.unpin(&pinned)?;
                    if let Some(owner) = owner {
                        owner.destroy();
                    }
                }
                Storage::Unowned | Storage::Within(_) => {}
            }
        }
        Ok(())
    }
}

impl Registration {
    #[inline]
    pub(super) fn key(&self) -> u32 {
        u32::from_be(self.key_be)
    }
}

impl<P: Platform> Device<P> {
    /// Allocates and fills the translation entries for `paging`.
    pub(super) fn translate(
        &mut self,
        paging: Paging,
        runs: impl Fn(&P, u64) -> Run,
    ) -> Result<MttRange, Error> {
        let range = self.allocate_mtt(paging.entries().try_into().unwrap_or(u32::MAX))?;
        let runs: Runs<'_> = &|offset| runs(&self.platform, offset);
        let pages = (0..paging.entries()).map(|entry| paging.page(entry, runs));
        match self.write_mtt(&range, 0, pages) {
            Ok(()) => Ok(range),
            Err(error) => {
                self.free_mtt(range);
                Err(error)
            }
        }
    }

    /// Unwinds a new registration that the card has not heard of. The caller's memory goes back
    /// with the error, so it cannot wait for a poll to be unpinned.
    pub(super) fn release_now(&mut self, mut handle: Owned<Registration>) {
        if let Some(registration) = handle.get_mut() {
            // Should it stay pinned, the card was never told where it is.
            let _ = self.destroy(mem::take(registration));
        }
    }

    /// [`enter`](Self::enter) for a key that opens memory of `parent`, and goes when that does.
    pub(super) fn enter_child(
        &mut self,
        handle: &mut Owned<Registration>,
        parent: &Entry,
        shape: Shape,
    ) -> Result<Pending<()>, Error> {
        let pending = self.enter(handle, &parent.pd, shape, None)?;
        self.link_key(standing_entry(handle)?.slot, parent.slot);
        Ok(pending)
    }

    /// Gives `handle`, which is new, an entry of `shape` and queues it for the card.
    ///
    /// With `predecessor` it takes over that one's key, which the card gives up first. On failure
    /// the card has heard of nothing, and the predecessor is unchanged.
    pub(super) fn enter(
        &mut self,
        handle: &mut Owned<Registration>,
        pd: &Pd,
        shape: Shape,
        predecessor: Option<&mut Owned<Registration>>,
    ) -> Result<Pending<()>, Error> {
        pd.check_home(self.home())?;
        self.reserve_commands(1 + usize::from(predecessor.is_some()))?;
        let registration = unshared(handle)?;
        let (number, take_back) = match predecessor {
            Some(predecessor) if predecessor.home() != self.home() => {
                return Err(Error::WrongDevice);
            }
            Some(predecessor) => {
                let entry = unshared(predecessor)?.entry.take().ok_or(Error::Stale)?;
                (
                    entry.number,
                    Some(Command::take_back(Opcode::Hw2SwMpt, entry.slot)),
                )
            }
            None => (self.allocate_number(ResourceKind::MemoryKey)?, None),
        };
        let slot = self.mpt_index(number);
        if take_back.is_some() {
            self.withdraw_key(slot);
        }
        registration.key_be = key_of(number).to_be();
        registration.entry = Some(Entry {
            number,
            slot,
            position: self.open_key(slot),
            pd: pd.clone(),
        });
        let translation = registration
            .translation
            .as_ref()
            .map_or(0, MttRange::address);
        let layout = ProtectionEntry::new(number, pd.number(), shape, translation);
        let give = Command::new(Opcode::Sw2HwMpt, slot).input(&layout);
        let batch = self.batch(1 + usize::from(take_back.is_some()))?;
        for command in take_back.iter().chain([&give]) {
            batch.append(command, Purpose::Plain);
        }
        Ok(batch.end_batch())
    }
}

/// The entry of `handle`, unless its key has been withdrawn.
pub(super) fn standing_entry(handle: &Owned<Registration>) -> Result<&Entry, MemoryError> {
    let stands = |entry: &&Entry| !handle.home().keys().is_withdrawn(entry.position);
    handle
        .entry
        .as_ref()
        .filter(stands)
        .ok_or(MemoryError::Withdrawn)
}

pub(super) fn unshared(handle: &mut Owned<Registration>) -> Result<&mut Registration, Error> {
    Ok(handle.get_mut().ok_or(MemoryError::StillShared)?)
}
