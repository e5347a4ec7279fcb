//! Keys over memory: by CPU address, by bus address, or by a list of pages.

use core::fmt;
use core::ptr::NonNull;

use bareverbs_hal::{Bus, BusAddress, DmaAccess, Platform};

use super::entry::Shape;
use super::error::refuse;
use super::paging::{Paging, last_byte};
use super::registration::{Registration, Storage, unshared};
use super::{Access, Buffer, MemoryError, PageList, Pd, ReadOnly, Refused, RemoteSlice};
use crate::command::Provisional;
use crate::device::Owned;
use crate::icm::MttRange;
use crate::{Device, Error, LocalKey, Pending, RemoteKey};

/// A key and the range of I/O addresses that it opens.
///
/// Dropping it takes the key from the card at the device's next poll;
/// [`Device::deregister`] also tells when that is done.
pub struct Region {
    pub(super) backing: Owned<Registration>,
    io_address: u64,
    len: u64,
    page_shift: Option<u8>,
}

/// Before its registration has run, its key opens nothing.
impl Provisional for Region {}

impl Region {
    fn paged(backing: Owned<Registration>, paging: Paging) -> Self {
        let Paging {
            io_address,
            len,
            shift,
        } = paging;
        Self {
            backing,
            io_address,
            len,
            page_shift: Some(shift),
        }
    }

    /// Ends its hold on a buffer at once rather than at the next poll, so that the buffer counts
    /// as unshared. Either the card has given up the key, or a successor holds the buffer.
    pub(super) fn let_go_of_memory(&mut self) {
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
            address: self.io_address,
            len: self.len,
            key,
        }
    }

    /// The page size that the driver chose; none for a physical range.
    pub fn page_size(&self) -> Option<u64> {
        self.page_shift.map(|shift| 1 << shift)
    }

    /// The pages of that size that the range touches.
    pub fn page_count(&self) -> u64 {
        self.paging().map_or(0, Paging::entries)
    }

    pub(super) fn paging(&self) -> Option<Paging> {
        let Self {
            io_address, len, ..
        } = *self;
        self.page_shift.map(|shift| Paging {
            io_address,
            len,
            shift,
        })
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

/// Whether memory that could not be pinned for writing may still be pinned for reading.
fn forbids_writing(error: Error) -> bool {
    match error {
        Error::Platform(error) => error.forbids_writing(),
        error => matches!(error, Error::Memory(MemoryError::SharesCacheLine { .. })),
    }
}

impl<P: Platform> Device<P> {
    /// Lets the peers of `pd` read `bytes`, which the region keeps alive.
    pub fn publish(&mut self, pd: &Pd, bytes: &ReadOnly) -> Result<Pending<Region>, Error> {
        let (pending, region) = self.cover(&bytes.0, pd, Access::REMOTE_READ, None)?;
        // SAFETY: `bytes` keeps the memory mapped.
        unsafe { self.platform.bus().sync_for_device(bytes.memory()) };
        Ok(pending.with(region))
    }

    /// Registers any mapped memory that the platform can pin, such as another device's BAR or
    /// memory shared with another process. It may be read-only if `access` grants no write.
    ///
    /// # Safety
    ///
    /// The memory stays mapped until [`deregister`](Self::deregister) has succeeded or the card has
    /// stopped. While the card may write it, no Rust reference covers it; where caches are not
    /// coherent, the caller syncs it.
    pub unsafe fn register_memory(
        &mut self,
        pd: &Pd,
        memory: NonNull<[u8]>,
        access: Access,
    ) -> Result<Pending<Region>, Error> {
        // Writable if it can be: older Linux kernels pin a private page that has not been written
        // as it is, and the CPU's first store then goes to a copy that the card never sees.
        // SAFETY: the caller keeps it mapped, and the region's entry grants only `access`.
        let mut backing = unsafe {
            match self.pin(memory, DmaAccess::ReadWrite) {
                Err(error) if forbids_writing(error) && !access.writes() => {
                    self.pin(memory, DmaAccess::Read)
                }
                pinned => pinned,
            }
        }?;
        match self.enter_storage(&mut backing, memory, pd, access, None) {
            Ok((pending, paging)) => Ok(pending.with(Region::paged(backing, paging))),
            Err(error) => {
                self.release_now(backing);
                Err(error)
            }
        }
    }

    /// Registers `len` bytes of bus addresses, with no translation entries.
    ///
    /// # Safety
    ///
    /// The card may reach the whole range, as `access` allows, until the region is deregistered.
    /// The range holds none of the driver's own memory, and no Rust reference covers what the card
    /// may write.
    pub unsafe fn register_physical(
        &mut self,
        pd: &Pd,
        start: BusAddress,
        len: u64,
        access: Access,
    ) -> Result<Pending<Region>, Error> {
        last_byte(start.0, len)?;
        let mut backing = self.own(Registration::default())?;
        let shape = Shape::Physical {
            start: start.0,
            len,
            access,
        };
        let pending = self.enter(&mut backing, pd, shape, None)?;
        Ok(pending.with(Region {
            backing,
            io_address: start.0,
            len,
            page_shift: None,
        }))
    }

    /// Registers a list of physical pages, merged into the largest pages that fit.
    ///
    /// # Safety
    ///
    /// As [`register_physical`](Self::register_physical), for the bytes that the list describes.
    pub unsafe fn register_pages(
        &mut self,
        pd: &Pd,
        pages: &PageList<'_>,
        access: Access,
    ) -> Result<Pending<Region>, Error> {
        let (pending, region) = self.enter_pages(pd, pages, access, None)?;
        Ok(pending.with(region))
    }

    /// Gives `region` other pages, rights or domain. Its key stays the same, and opens nothing if
    /// the card then refuses.
    ///
    /// # Safety
    ///
    /// As [`register_pages`](Self::register_pages). The old memory is the card's until this has
    /// succeeded.
    pub unsafe fn reregister_pages(
        &mut self,
        region: &mut Region,
        pd: &Pd,
        pages: &PageList<'_>,
        access: Access,
    ) -> Result<Pending<()>, Error> {
        let (pending, successor) = self.enter_pages(pd, pages, access, Some(region))?;
        *region = successor;
        Ok(pending)
    }

    /// Takes a region's key from the card and unpins its memory. Once the card has stopped, that
    /// happens at once.
    pub fn deregister(&mut self, region: Region) -> Result<Pending<()>, Refused<Region>> {
        let Region {
            backing,
            io_address,
            len,
            page_shift,
        } = region;
        self.retire(backing).or_else(|(error, backing)| {
            refuse(
                error,
                Region {
                    backing,
                    io_address,
                    len,
                    page_shift,
                },
            )
        })
    }

    /// A region over the bytes of `buffer`, which keeps them alive.
    pub(super) fn cover(
        &mut self,
        buffer: &Buffer,
        pd: &Pd,
        access: Access,
        predecessor: Option<&mut Region>,
    ) -> Result<(Pending<()>, Region), Error> {
        if !buffer.belongs_to(self.home()) {
            return Err(Error::WrongDevice);
        }
        let storage = Storage::Within(buffer.backing.clone());
        let mut backing = self.own(Registration {
            storage,
            ..Registration::default()
        })?;
        match self.enter_storage(&mut backing, buffer.memory(), pd, access, predecessor) {
            Ok((pending, paging)) => Ok((pending, Region::paged(backing, paging))),
            Err(error) => {
                self.release_now(backing);
                Err(error)
            }
        }
    }

    /// Gives `backing` an entry for `memory`, which lies in its storage. The I/O address is the
    /// bus address of the first byte, which allows the largest pages and gives away no pointer.
    pub(super) fn enter_storage(
        &mut self,
        backing: &mut Owned<Registration>,
        memory: NonNull<[u8]>,
        pd: &Pd,
        access: Access,
        predecessor: Option<&mut Region>,
    ) -> Result<(Pending<()>, Paging), Error> {
        if memory.is_empty() {
            return Err(MemoryError::Empty.into());
        }
        let runs = |platform: &P, offset: u64| {
            backing
                .storage
                .run(platform, memory.addr().get() + offset as usize)
        };
        let (start, len) = (runs(&self.platform, 0).bus, memory.len() as u64);
        last_byte(start, len)?;
        let paging = Paging::largest(start, len, &|offset| runs(&self.platform, offset));
        let translation = self.translate(paging, runs)?;
        let pending = self.enter_paged(backing, translation, paging, pd, access, predecessor)?;
        Ok((pending, paging))
    }

    fn enter_pages(
        &mut self,
        pd: &Pd,
        pages: &PageList<'_>,
        access: Access,
        predecessor: Option<&mut Region>,
    ) -> Result<(Pending<()>, Region), Error> {
        let paging = pages.paging()?;
        let mut backing = self.own(Registration::default())?;
        let translation = self.translate(paging, |_, offset| pages.run(offset))?;
        let pending =
            self.enter_paged(&mut backing, translation, paging, pd, access, predecessor)?;
        Ok((pending, Region::paged(backing, paging)))
    }

    fn enter_paged(
        &mut self,
        backing: &mut Owned<Registration>,
        translation: MttRange,
        paging: Paging,
        pd: &Pd,
        access: Access,
        predecessor: Option<&mut Region>,
    ) -> Result<Pending<()>, Error> {
        unshared(backing)?.translation = Some(translation);
        let Paging {
            io_address: start,
            len,
            shift: page_shift,
        } = paging;
        let shape = Shape::Paged {
            start,
            len,
            access,
            page_shift,
        };
        self.enter(
            backing,
            pd,
            shape,
            predecessor.map(|region| &mut region.backing),
        )
    }
}
