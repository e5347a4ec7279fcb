//! Fast registration: a region that work requests point at new pages, with no firmware command.

use core::alloc::Layout;
use core::fmt;

use bareverbs_hal::{BusAddress, Coherent, DmaKind, Platform, Table};

use super::entry::Shape;
use super::grant::Grants;
use super::paging::Paging;
use super::registration::{Entry, Registration, Storage, standing_entry, unshared};
use super::{Access, Buffer, Exposed, MemoryError, PageList, Pd, RemoteSlice};
use crate::command::Provisional;
use crate::device::Owned;
use crate::icm::MttRange;
use crate::queue::{Qp, QueueSet, Request};
use crate::{Device, Error, Feature, Pending, RemoteKey};

/// The card reads a list from within one 4 KiB page, and Linux stops an entry short of that.
const MAX_PAGES: u32 = 511;
const LIST_ALIGNMENT: usize = 64;

/// A key that is valid for one transfer at a time.
///
/// Register it on a send queue, hand the key to the peer, and invalidate it when the transfer is
/// over, or have the peer do so with its reply. It can be registered 255 times, each under a new
/// key. Revoking or dropping the memory that it was made for withdraws it.
pub struct FastRegion<P: Platform> {
    /// Requests hold this, so it is unique once they have completed.
    list_in_use: Owned<Registration>,
    grants: Grants,
    list: Coherent<P::Bus>,
    list_address: BusAddress,
    max_pages: u32,
    /// The exposed memory that it was made for, and the pages of that.
    memory: Option<(Paging, Table<BusAddress>)>,
}

/// Before it has been created, a registration only fails.
impl<P: Platform> Provisional for FastRegion<P> {}

impl<P: Platform> FastRegion<P> {
    /// The key of the latest registration. It is a local key too.
    pub fn key(&self) -> RemoteKey {
        self.grants.latest_key()
    }

    /// How many more times it can be registered.
    pub fn grants_left(&self) -> u32 {
        self.grants.left()
    }

    /// The most pages that one registration can list: what was really allocated.
    pub fn max_pages(&self) -> u32 {
        self.max_pages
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

impl<P: Platform> Device<P> {
    /// Makes a fast region for parts of `memory`, in the same domain. Expose that memory with no
    /// rights, and peers reach only what is registered at the moment.
    pub fn create_fast_region(
        &mut self,
        memory: &Exposed<P>,
    ) -> Result<Pending<FastRegion<P>>, Error> {
        let parent = standing_entry(&memory.region.backing)?;
        let paging = memory.region.paging().ok_or(Error::Stale)?;
        parent.pd.check_home(self.home())?;
        let count = u32::try_from(paging.entries()).unwrap_or(u32::MAX);
        Error::check_limit("pages in a fast region", count, MAX_PAGES)?;
        let mut pages = Table::from_fn(&mut *self.platform, count as usize, |_| BusAddress(0))?;
        let start = memory.buffer.memory().addr().get();
        let storage = &memory.region.backing.storage;
        for (entry, page) in (0..).zip(pages.iter_mut()) {
            *page = paging.page(entry, &|at| {
                storage.run(&*self.platform, start + at as usize)
            });
        }
        self.create_fast(&parent.pd, count, Some(parent), Some((paging, pages)))
    }

    /// Makes a fast region for [lists](QueueSet::fast_register_pages) of up to `max_pages` pages.
    pub fn create_fast_region_for_pages(
        &mut self,
        pd: &Pd,
        max_pages: u32,
    ) -> Result<Pending<FastRegion<P>>, Error> {
        if max_pages == 0 {
            return Err(MemoryError::Empty.into());
        }
        Error::check_limit("pages in a fast region", max_pages, MAX_PAGES)?;
        self.create_fast(pd, max_pages, None, None)
    }

    fn create_fast(
        &mut self,
        pd: &Pd,
        pages: u32,
        parent: Option<&Entry>,
        memory: Option<(Paging, Table<BusAddress>)>,
    ) -> Result<Pending<FastRegion<P>>, Error> {
        self.capabilities().require(Feature::FastRegistration)?;
        let mut backing = self.own(Registration::default())?;
        let entries = unshared(&mut backing)?
            .translation
            .insert(self.allocate_aligned_mtt(pages)?)
            .len();
        // A power of two aligned to its size cannot cross a page.
        let size = (entries as usize * MttRange::ENTRY_BYTES).max(LIST_ALIGNMENT);
        let layout = Layout::from_size_align(size, size).map_err(|_| Error::Invalid("size"))?;
        let block = self.platform.allocate(layout, DmaKind::Coherent)?;
        // SAFETY: the block is coherent and lives in `list_in_use`, which outlives the view. What
        // is stored is vouched for where it is posted.
        let list = unsafe { Coherent::new(&block, self.platform.bus()) };
        let list_address = block.bus();
        let mut list_in_use = self.own(Registration {
            page_list: Some(block),
            ..Registration::default()
        })?;
        let pending = match parent {
            Some(parent) => self.enter_child(&mut backing, parent, Shape::Fast { entries }),
            None => self.enter(&mut backing, pd, Shape::Fast { entries }, None),
        }?;
        unshared(&mut list_in_use)?.storage = Storage::Within(backing.clone());
        let region = FastRegion {
            list_in_use,
            grants: Grants::new(backing),
            list,
            list_address,
            max_pages: entries.min(MAX_PAGES),
            memory,
        };
        Ok(pending.with(region))
    }
}

impl<P: Platform> QueueSet<P> {
    /// Opens `len` bytes from `offset` of a fast region's memory to peers, under a new key.
    ///
    /// The last registration must have completed, and its key be invalid by the time this one
    /// runs. The request completes with `id`; a later send on the same queue pair may already
    /// carry the returned slice.
    pub fn fast_register(
        &mut self,
        qp: Qp,
        id: u64,
        region: &mut FastRegion<P>,
        offset: usize,
        len: usize,
        access: Access,
    ) -> Result<RemoteSlice, Error> {
        let unmade = Error::Invalid("the fast region was made for page lists, not exposed memory");
        let (whole, pages) = region.memory.as_ref().ok_or(unmade)?;
        let all = RemoteSlice {
            address: whole.io_address,
            len: whole.len,
            key: region.key(),
        };
        let part = all.part(offset, len)?;
        let paging = Paging {
            io_address: part.address,
            len: part.len,
            shift: whole.shift,
        };
        let skipped = (paging.io_address >> paging.shift) - (whole.io_address >> paging.shift);
        region.fill(paging, &|entry| pages[(skipped + entry) as usize])?;
        // SAFETY: the pages and the range are those of exposed memory, which is freed only
        // after the card has given the fast region up.
        unsafe { self.post_list(qp, id, region, paging, access) }
    }

    /// [`fast_register`](Self::fast_register) for any physical pages.
    ///
    /// # Safety
    ///
    /// As [`Device::register_pages`], until the key has been invalidated.
    pub unsafe fn fast_register_pages(
        &mut self,
        qp: Qp,
        id: u64,
        region: &mut FastRegion<P>,
        pages: &PageList<'_>,
        access: Access,
    ) -> Result<RemoteSlice, Error> {
        let paging = pages.paging()?;
        region.fill(paging, &|entry| {
            paging.page(entry, &|offset| pages.run(offset))
        })?;
        // SAFETY: the caller's promise.
        unsafe { self.post_list(qp, id, region, paging, access) }
    }

    /// Invalidates a fast region's key. The request completes with `id`.
    pub fn invalidate(&mut self, qp: Qp, id: u64, region: &FastRegion<P>) -> Result<(), Error> {
        self.invalidate_latest(qp, id, &region.grants)
    }

    /// # Safety
    ///
    /// The region's list has just been filled for `paging`, with pages that peers may reach.
    unsafe fn post_list(
        &mut self,
        qp: Qp,
        id: u64,
        region: &mut FastRegion<P>,
        paging: Paging,
        access: Access,
    ) -> Result<RemoteSlice, Error> {
        self.check_grants(qp, &region.grants)?;
        let key = region.grants.next_key(access)?;
        let slice = RemoteSlice {
            address: paging.io_address,
            len: paging.len,
            key,
        };
        let access = if access.writes() {
            access | Access::LOCAL_WRITE
        } else {
            access
        };
        let request = Request::fast_register(slice, region.list_address, paging.shift, access);
        let request = request
            .id(id)
            .holding(Buffer::keep_alive(region.list_in_use.clone()));
        // SAFETY: the caller's promise. The request keeps the list and the region alive, and the
        // list unchanged.
        unsafe { self.post_raw(qp, request) }?;
        region.grants.posted();
        Ok(slice)
    }
}

impl<P: Platform> FastRegion<P> {
    fn fill(&self, paging: Paging, page: &dyn Fn(u64) -> BusAddress) -> Result<(), Error> {
        if paging.len == 0 {
            return Err(MemoryError::Empty.into());
        }
        let count = u32::try_from(paging.entries()).unwrap_or(u32::MAX);
        Error::check_limit("pages in this fast region", count, self.max_pages)?;
        if !self.list_in_use.is_unique() {
            return Err(MemoryError::StillRegistering.into());
        }
        for entry in 0..count {
            self.list.store64(
                entry as usize * MttRange::ENTRY_BYTES,
                page(entry.into()).0 | crate::icm::MttRange::PRESENT,
            );
        }
        Ok(())
    }
}
