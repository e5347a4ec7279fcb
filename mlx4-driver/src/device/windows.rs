//! Making memory windows and fast regions.

use core::alloc::Layout;

use bareverbs_hal::{BusAddress, Coherent, DmaKind, Platform, Table};

use crate::icm::MttRange;
use crate::memory::entry::Shape;
use crate::memory::fast::{LIST_ALIGNMENT, MAX_PAGES};
use crate::memory::grant::Grants;
use crate::memory::paging::Paging;
use crate::memory::registration::{Entry, Kept, Registration, Storage, standing_entry, unshared};
use crate::{
    Access, Device, Error, Exposed, FastRegion, Feature, MemoryError, Pd, Pending, Window,
    WindowKind,
};

impl<P: Platform> Device<P> {
    /// Makes an unbound window on `memory`, which was exposed with [`Access::BIND`].
    #[doc(alias = "ibv_alloc_mw")]
    pub fn create_window(
        &mut self,
        memory: &Exposed<P>,
        kind: WindowKind,
    ) -> Result<Pending<Window>, Error> {
        let type_2 = kind == WindowKind::Type2;
        let feature = if type_2 {
            Feature::MemoryWindowType2
        } else {
            Feature::MemoryWindow
        };
        self.capabilities().require(feature)?;
        MemoryError::check_rights(Access::BIND, memory.access)?;
        let parent = standing_entry(&memory.region.backing)?;
        let mut backing = self.hca.own(Registration::default())?;
        let pending = self.hca.enter_mpt(
            &mut backing,
            &parent.pd,
            (Shape::Window { type_2 }, Some(parent)),
            None,
        )?;
        let (region, region_access) = (memory.remote(), memory.access);
        Ok(pending.with(Window {
            grants: Grants::new(backing),
            kind,
            region,
            region_access,
        }))
    }

    /// Makes a fast region for parts of `memory`, in the same domain. Expose that memory with no
    /// rights, and peers reach only what is registered at the moment.
    pub fn create_fast_region(
        &mut self,
        memory: &Exposed<P>,
    ) -> Result<Pending<FastRegion<P>>, Error> {
        let parent = standing_entry(&memory.region.backing)?;
        let paging = memory.region.paging().ok_or(Error::Stale)?;
        parent.pd.check_home(&self.hca.home)?;
        let count = u32::try_from(paging.entries()).unwrap_or(u32::MAX);
        Error::check_limit("pages in a fast region", count, MAX_PAGES)?;
        let mut pages = Table::from_fn(&mut *self.hca.platform, count as usize, |_| BusAddress(0))?;
        let start = memory.buffer.memory().addr().get();
        let storage = &memory.region.backing.storage;
        for (entry, page) in (0..).zip(pages.iter_mut()) {
            *page = paging.page(entry, &|at| {
                storage.run(&*self.hca.platform, start + at as usize)
            });
        }
        self.create_fast(&parent.pd, count, Some(parent), Some((paging, pages)))
    }

    /// Makes a fast region for [lists](crate::queue::QueueSet::fast_register_pages) of up to `max_pages` pages.
    /// Two are enough for [part of a buffer](crate::queue::Batch::fast_register).
    #[doc(alias = "ib_alloc_mr")]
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
        let mut backing = self.hca.own(Registration {
            storage: Storage::Kept(Kept::default()),
            ..Registration::default()
        })?;
        // As in Linux, a power of two that is aligned to its size.
        let entries = pages.next_power_of_two();
        self.ensure_running()?;
        unshared(&mut backing)?.translation =
            Some(self.hca.tables.mtt.allocate_aligned(entries, entries)?);
        // A power of two aligned to its size cannot cross a page.
        let size = (entries as usize * MttRange::ENTRY_BYTES).max(LIST_ALIGNMENT);
        let layout = Layout::from_size_align(size, size).map_err(|_| Error::Invalid("size"))?;
        let block = self.hca.platform.allocate(layout, DmaKind::Coherent)?;
        // SAFETY: the block is coherent and lives in `list_in_use`, which outlives the view. What
        // is stored is vouched for where it is posted.
        let list = unsafe { Coherent::new(&block, self.hca.platform.bus()) };
        let list_address = block.bus();
        let mut list_in_use = self.hca.own(Registration {
            page_list: Some(block),
            ..Registration::default()
        })?;
        let pending =
            self.hca
                .enter_mpt(&mut backing, pd, (Shape::Fast { entries }, parent), None)?;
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
