//! Regions and windows for the [`verbs`](crate::verbs) layer, whose owner keeps its own books.

use core::ptr::NonNull;

use bareverbs_hal::Platform;

use crate::hca::Then;
use crate::hw::PAGE;
use crate::memory::entry::Shape;
use crate::memory::paging::Paging;
use crate::memory::registration::Registration;
use crate::owned::Number;
use crate::{Access, Device, Error, Feature, Pd, Pending, Region, ResourceKind, WindowKind};

impl<P: Platform> Device<P> {
    /// As [`register_memory`](Self::register_memory), but requests name the first byte by
    /// `io_address`, which must lie as far into a 4 KiB page as that does.
    ///
    /// It takes over the key of a `predecessor`, which is then only good for deregistering.
    ///
    /// # Safety
    ///
    /// As for [`register_memory`](Self::register_memory).
    #[doc(alias("ibv_reg_mr_iova", "ibv_rereg_mr"))]
    pub unsafe fn register_memory_at(
        &mut self,
        pd: &Pd,
        (memory, io_address): (NonNull<[u8]>, u64),
        access: Access,
        predecessor: Option<&mut Region>,
    ) -> Result<Pending<Region>, Error> {
        if !(memory.addr().get() ^ io_address as usize).is_multiple_of(PAGE) {
            let offset = (memory.addr().get() % PAGE) as u64;
            return Err(crate::MemoryError::IoAddressOffset { io_address, offset }.into());
        }
        // SAFETY: the caller's promise.
        unsafe { self.pin_and_enter(pd, (memory, Some(io_address)), access, predecessor) }
    }

    /// Makes a window that a raw [bind](crate::verbs::WrOpcode::Bind) may open on any region of
    /// `pd`. Of the result only the key counts.
    ///
    /// The driver does not know where it is bound: [close](Self::close_region) such regions first.
    #[doc(alias = "ibv_alloc_mw")]
    pub fn create_raw_window(
        &mut self,
        pd: &Pd,
        kind: WindowKind,
    ) -> Result<Pending<Region>, Error> {
        let type_2 = kind == WindowKind::Type2;
        self.capabilities().require(match type_2 {
            true => Feature::MemoryWindowType2,
            false => Feature::MemoryWindow,
        })?;
        let mut backing = self.hca.own(Registration::default())?;
        let pending =
            (self.hca).enter_mpt(&mut backing, pd, (Shape::Window { type_2 }, None), None)?;
        let extent = Paging {
            io_address: 0,
            len: 0,
            shift: 0,
        };
        Ok(pending.with(Region { backing, extent }))
    }

    /// Takes a region's key from the card, which refuses while a [raw window](Self::create_raw_window)
    /// is bound to it. Here that is only an error; after a deregistration it resets the card.
    pub fn close_region(&mut self, region: &Region) -> Result<Pending<()>, Error> {
        let entry = region.backing.entry.as_ref().ok_or(Error::Stale)?;
        entry.pd.check_home(&self.hca.home)?;
        match (self.hca.tables).take_back_command(Number(ResourceKind::MemoryKey, entry.number)) {
            Some(command) => self.hca.submit(&command, Then::Nothing),
            None => Ok(Pending::ready(())),
        }
    }
}
