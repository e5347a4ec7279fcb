//! Work requests that grant and withdraw keys: binding a window, and fast registration.

use bareverbs_hal::Platform;

use super::{Qp, QueueSet, Request};
use crate::memory::grant::Grants;
use crate::memory::paging::Paging;
use crate::memory::registration::standing_entry;
use crate::verbs::WrOpcode;
use crate::{
    Access, Error, FastRegion, LocalKey, MemoryError, PageList, RemoteSlice, Window, WindowKind,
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
        self.post_bind(qp, id, window, slice, access)?;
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
            WindowKind::Type1 => self.post_bind(qp, id, window, nothing, Access::empty()),
            WindowKind::Type2 => self.invalidate_latest(qp, id, &window.grants),
        }
    }

    fn post_bind(
        &mut self,
        qp: Qp,
        id: u64,
        window: &Window,
        slice: RemoteSlice,
        access: Access,
    ) -> Result<(), Error> {
        self.check_grants(qp, &window.grants)?;
        let region_key = LocalKey::new(window.region.key.get());
        let bind = WrOpcode::Bind(slice, region_key, access, window.kind);
        let request = Request::local(id, bind, window.grants.backing.clone());
        // SAFETY: the window is alive until the request completes. The card keeps the bind inside
        // the exposed region, and gives the window up before that.
        Ok(unsafe { self.post_raw(qp, request) }?)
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
        unsafe { self.post_list(qp, id, region, paging, access) }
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
        let register = WrOpcode::FastRegister(slice, region.list_address, paging.shift, access);
        let request = Request::local(id, register, region.list_in_use.clone());
        // SAFETY: peers may reach the listed pages. The request keeps the list and the region
        // alive, and the list unchanged.
        unsafe { self.post_raw(qp, request) }?;
        region.grants.posted();
        Ok(slice)
    }

    /// Refuses a request that the card would fail, and the queue pair with it.
    fn check_grants(&self, qp: Qp, grants: &Grants) -> Result<(), Error> {
        let entry = standing_entry(&grants.backing)?;
        // Posting names a stale handle.
        let Some(pd) = self.pd_of(qp) else {
            return Ok(());
        };
        pd.check_home(grants.backing.home())?;
        match *pd == entry.pd {
            true => Ok(()),
            false => Err(MemoryError::WrongDomain.into()),
        }
    }

    fn invalidate_latest(&mut self, qp: Qp, id: u64, grants: &Grants) -> Result<(), Error> {
        self.check_grants(qp, grants)?;
        let invalidate = WrOpcode::Invalidate(grants.latest_key());
        let request = Request::local(id, invalidate, grants.backing.clone());
        // SAFETY: only peers use the key, and its entry is alive until the request completes.
        Ok(unsafe { self.post_raw(qp, request) }?)
    }
}
