//! Work requests that grant and withdraw keys: binding a window, and fast registration.

use core::ptr::NonNull;

use bareverbs_hal::{Bus, Platform};

use super::{Batch, Qp, QueueSet, Request};
use crate::memory::grant::Grants;
use crate::memory::paging::{Paging, Run, last_byte};
use crate::memory::registration::standing_entry;
use crate::verbs::WrOpcode;
use crate::{
    Access, Buffer, Error, FastRegion, LocalKey, MemoryError, PageList, RemoteSlice, Window,
    WindowKind,
};

impl<P: Platform> QueueSet<P> {
    /// Opens `len` bytes from `offset` of a window's memory to peers, under a new key.
    ///
    /// The request completes with `id`. A later send on the same queue pair may already carry the
    /// returned slice.
    #[doc(alias = "ibv_bind_mw")]
    pub fn bind(
        &mut self,
        qp: Qp,
        id: u64,
        window: &mut Window,
        offset: usize,
        len: usize,
        access: Access,
    ) -> Result<RemoteSlice, Error> {
        if access.writes() && !window.region_access.writes() {
            MemoryError::check_rights(Access::LOCAL_WRITE, window.region_access)?;
        }
        if len == 0 && window.kind == WindowKind::Type2 {
            return Err(MemoryError::Empty.into());
        }
        let slice = RemoteSlice {
            key: window.grants.next_key(access)?,
            ..window.region.part(offset, len)?
        };
        self.batch(qp)?.bind(id, window, slice, access)?;
        window.grants.posted();
        Ok(slice)
    }

    /// Closes a window. The request completes with `id`.
    pub fn unbind(&mut self, qp: Qp, id: u64, window: &mut Window) -> Result<(), Error> {
        let nothing = RemoteSlice {
            key: window.grants.idle_key(),
            len: 0,
            ..window.region
        };
        match window.kind {
            WindowKind::Type1 => self.batch(qp)?.bind(id, window, nothing, Access::empty()),
            WindowKind::Type2 => self.batch(qp)?.invalidate_latest(id, &window.grants),
        }
    }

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
        unsafe { self.batch(qp)?.post_list(id, region, paging, access) }
    }

    /// [`fast_register`](Self::fast_register) for any physical pages.
    ///
    /// # Safety
    ///
    /// As [`Device::register_pages`](crate::Device::register_pages), until the key has been invalidated.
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
        // SAFETY: the list has just been filled, with pages that this method may open to peers.
        unsafe { self.batch(qp)?.post_list(id, region, paging, access) }
    }

    /// Invalidates a fast region's key. The request completes with `id`.
    pub fn invalidate(&mut self, qp: Qp, id: u64, region: &FastRegion<P>) -> Result<(), Error> {
        self.batch(qp)?.invalidate(id, region)
    }

    /// Shows the CPU what peers have written to a buffer that was
    /// [fast-registered](Batch::fast_register). Where caches are coherent it does nothing.
    ///
    /// # Safety
    ///
    /// No key covers the buffer any more. What the CPU has stored in parts that were not registered
    /// may be lost.
    pub unsafe fn reclaim(&self, buffer: &mut Buffer) {
        buffer.reclaim(None, &self.cq.bus);
    }
}

impl<P: Platform> Batch<'_, P> {
    /// Opens `len` bytes from `offset` of `buffer` to peers, under a new key of a region that was
    /// [made for pages](crate::Device::create_fast_region_for_pages). Otherwise as
    /// [`QueueSet::fast_register`].
    ///
    /// # Safety
    ///
    /// Until the key is invalid or no queue pair of its domain works, the program neither touches
    /// those bytes nor frees them, unless the region [keeps them alive](FastRegion::keep_alive).
    /// If peers may write, it then calls [`QueueSet::reclaim`].
    pub unsafe fn fast_register(
        &mut self,
        id: u64,
        region: &mut FastRegion<P>,
        buffer: &Buffer,
        offset: usize,
        len: usize,
        access: Access,
    ) -> Result<RemoteSlice, Error> {
        if !buffer.belongs_to(region.grants.backing.home()) {
            return Err(Error::WrongDevice);
        }
        // Only under the reserved key is its address a bus address.
        if buffer.backing.entry.is_some() {
            return Err(MemoryError::WrongDomain.into());
        }
        let whole = buffer.memory();
        MemoryError::check_bounds(offset, len, whole.len())?;
        let start = buffer.address() + offset as u64;
        last_byte(start, len as u64)?;
        let run = |at| Run {
            bus: start + at,
            len: len as u64,
        };
        let paging = Paging::largest(start, len as u64, &run);
        region.fill(paging, &|entry| paging.page(entry, &run))?;
        // SAFETY: the part lies in the buffer, and the caller lets peers reach it.
        unsafe {
            let part = NonNull::slice_from_raw_parts(whole.cast::<u8>().add(offset), len);
            self.bus.sync_for_device(part);
            self.post_list(id, region, paging, access)
        }
    }

    /// Adds a request, as [`QueueSet::invalidate`] does.
    pub fn invalidate(&mut self, id: u64, region: &FastRegion<P>) -> Result<(), Error> {
        self.invalidate_latest(id, &region.grants)
    }

    fn bind(
        &mut self,
        id: u64,
        window: &Window,
        slice: RemoteSlice,
        access: Access,
    ) -> Result<(), Error> {
        self.check_grants(&window.grants)?;
        let region_key = LocalKey::new(window.region.key.get());
        let bind = WrOpcode::Bind(slice, region_key, access, window.kind);
        let request = Request::local(id, bind, window.grants.backing.clone());
        // SAFETY: the window is alive until the request completes. The card keeps the bind inside
        // the exposed region, and gives the window up before that.
        Ok(unsafe { self.post_raw(request) }?)
    }

    /// # Safety
    ///
    /// The region's list has just been filled for `paging`, with pages that peers may reach.
    unsafe fn post_list(
        &mut self,
        id: u64,
        region: &mut FastRegion<P>,
        paging: Paging,
        access: Access,
    ) -> Result<RemoteSlice, Error> {
        self.check_grants(&region.grants)?;
        let key = region.grants.next_key(access)?;
        let slice = RemoteSlice {
            address: paging.io_address,
            len: paging.len,
            key,
        };
        let register = WrOpcode::FastRegister(slice, region.list_address, paging.shift, access);
        let request = Request::local(id, register, region.list_in_use.clone());
        // SAFETY: peers may reach the listed pages. The request keeps the list and the region
        // alive, and the list unchanged.
        unsafe { self.post_raw(request) }?;
        region.grants.posted();
        Ok(slice)
    }

    /// Refuses a request that the card would fail, and the queue pair with it.
    fn check_grants(&self, grants: &Grants) -> Result<(), Error> {
        let entry = standing_entry(&grants.backing)?;
        // Posting names a queue pair that is gone.
        let Some(hardware) = &self.queue.qp.hold.hardware else {
            return Ok(());
        };
        hardware.pd.check_home(grants.backing.home())?;
        match hardware.pd == entry.pd {
            true => Ok(()),
            false => Err(MemoryError::WrongDomain.into()),
        }
    }

    fn invalidate_latest(&mut self, id: u64, grants: &Grants) -> Result<(), Error> {
        self.check_grants(grants)?;
        let invalidate = WrOpcode::Invalidate(grants.latest_key());
        let request = Request::local(id, invalidate, grants.backing.clone());
        // SAFETY: only peers use the key, and its entry is alive until the request completes.
        Ok(unsafe { self.post_raw(request) }?)
    }
}
