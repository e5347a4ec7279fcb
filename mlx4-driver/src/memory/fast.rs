//! Fast registration: a region that work requests point at new pages, with no firmware command.

use core::fmt;

use bareverbs_hal::{BusAddress, Coherent, Platform, Table};

use super::grant::Grants;
use super::paging::Paging;
use super::registration::{Registration, Storage};
use crate::icm::MttRange;
use crate::owned::Owned;
use crate::{Buffer, Error, MemoryError, RemoteKey};

/// The card reads a list from within one 4 KiB page, and Linux stops an entry short of that.
pub(crate) const MAX_PAGES: u32 = 511;
pub(crate) const LIST_ALIGNMENT: usize = 64;

/// A key that is valid for one transfer at a time.
///
/// Register it on a send queue, hand the key to the peer, and invalidate it when the transfer is
/// over, or have the peer do so with its reply. It can be registered 255 times, each under a new
/// key. Revoking or dropping the memory that it was made for withdraws it.
pub struct FastRegion<P: Platform> {
    /// Requests hold this, so it is unique once they have completed.
    pub(crate) list_in_use: Owned<Registration>,
    pub(crate) grants: Grants,
    pub(crate) list: Coherent<P::Bus>,
    pub(crate) list_address: BusAddress,
    pub(crate) max_pages: u32,
    /// The exposed memory that it was made for, and the pages of that.
    pub(crate) memory: Option<(Paging, Table<BusAddress>)>,
}

impl<P: Platform> FastRegion<P> {
    /// The key of the latest registration. It is a local key too.
    pub fn key(&self) -> RemoteKey {
        self.grants.latest_key()
    }

    /// How many more times it can be registered.
    pub fn grants_left(&self) -> u32 {
        self.grants.left()
    }

    /// Has the first key follow the 255th, as Linux does, so that the region is never used up.
    ///
    /// A key that a peer has kept then opens a later registration, so this is for a region whose
    /// keys all go to the same peer.
    pub fn cycle_keys(&mut self) {
        self.grants.cycles = true;
    }

    /// Keeps the memory of `buffer`, in place of any other, until the card has given the region up.
    /// Both can then be dropped while the region is [valid over it](crate::queue::Batch::fast_register).
    pub fn keep_alive(&mut self, buffer: &Buffer) {
        if let Storage::Kept(kept) = &self.grants.backing.storage {
            // SAFETY: the entry has one fast region, and its other handles only keep it alive.
            unsafe { kept.set(buffer.backing.clone()) }
        }
    }

    /// The most pages that one registration can list: what was really allocated.
    pub fn max_pages(&self) -> u32 {
        self.max_pages
    }

    pub(crate) fn fill(
        &self,
        paging: Paging,
        page: &dyn Fn(u64) -> BusAddress,
    ) -> Result<(), Error> {
        if paging.len == 0 {
            return Err(MemoryError::Empty.into());
        }
        let count = u32::try_from(paging.entries()).unwrap_or(u32::MAX);
        Error::check_limit("pages in this fast region", count, self.max_pages)?;
        if !self.list_in_use.is_unique() {
            return Err(MemoryError::StillRegistering.into());
        }
        for entry in 0..count {
            let offset = entry as usize * MttRange::ENTRY_BYTES;
            self.list
                .store64(offset, page(entry.into()).0 | MttRange::PRESENT);
        }
        Ok(())
    }
}

impl<P: Platform> fmt::Debug for FastRegion<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FastRegion")
            .field("key", &self.key())
            .field("max_pages", &self.max_pages)
            .finish_non_exhaustive()
    }
}
