//! Keys over memory: by CPU address, by bus address, or by a list of pages.

use core::fmt;

use super::RemoteSlice;
use super::paging::Paging;
use super::registration::{Registration, Storage};
use crate::icm::MttRange;
use crate::owned::Owned;
use crate::{LocalKey, RemoteKey};

/// A key and the range of I/O addresses that it opens.
///
/// Dropping it takes the key from the card at the device's next poll;
/// [`Device::deregister`](crate::Device::deregister) also tells when that is done.
pub struct Region {
    pub(crate) backing: Owned<Registration>,
    pub(crate) extent: Paging,
}

impl Region {
    /// Ends its hold on a buffer at once rather than at the next poll, so that the buffer counts
    /// as unshared. Either the card has given up the key, or a successor holds the buffer.
    pub(crate) fn let_go_of_memory(&mut self) {
        if let Some(registration) = self.backing.get_mut() {
            registration.storage = Storage::Unowned;
        }
    }

    /// The key for this node's raw requests.
    pub fn local_key(&self) -> LocalKey {
        LocalKey::new(self.backing.key())
    }

    /// The I/O address, size and key: what a peer needs.
    pub fn remote(&self) -> RemoteSlice {
        let key = RemoteKey::new(self.backing.key());
        RemoteSlice {
            address: self.extent.io_address,
            len: self.extent.len,
            key,
        }
    }

    /// The page size that the driver chose; none for a physical range.
    pub fn page_size(&self) -> Option<u64> {
        self.paging().map(|paging| 1 << paging.shift)
    }

    /// The pages of that size that the range touches.
    pub fn page_count(&self) -> u64 {
        self.paging().map_or(0, Paging::entries)
    }

    pub(crate) fn paging(&self) -> Option<Paging> {
        Some(self.extent).filter(|extent| extent.shift != 0)
    }

    /// The translation entries that it takes: one for each page.
    pub fn translation_entries(&self) -> u32 {
        self.backing.translation.as_ref().map_or(0, MttRange::len)
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region")
            .field("remote", &self.remote())
            .field("page_size", &self.page_size())
            .finish_non_exhaustive()
    }
}
