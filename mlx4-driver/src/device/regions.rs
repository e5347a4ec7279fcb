//! Protection domains, and keys over memory: by CPU address, by bus address, or by a list of pages.

use core::ptr::NonNull;
use core::sync::atomic::AtomicBool;

use bareverbs_hal::{Bus, BusAddress, DmaAccess, Platform, Shared};

use crate::error::refuse;
use crate::hca::{Operation, Then};
use crate::memory::entry::Shape;
use crate::memory::paging::{Paging, last_byte};
use crate::memory::registration::Registration;
use crate::owned::Number;
use crate::{
    Access, Buffer, Device, Error, Exposed, MemoryError, PageList, Pd, Pending, ReadOnly, Refused,
    Region, ResourceKind,
};

/// Whether memory that could not be pinned for writing may still be pinned for reading.
fn forbids_writing(error: Error) -> bool {
    match error {
        Error::Platform(error) => error.forbids_writing(),
        error => matches!(error, Error::Memory(MemoryError::SharesCacheLine { .. })),
    }
}

impl<P: Platform> Device<P> {
    /// Makes a protection domain, which takes no firmware command.
    #[doc(alias = "ibv_alloc_pd")]
    pub fn create_pd(&mut self) -> Result<Pd, Error> {
        self.hca.own_number(ResourceKind::ProtectionDomain).map(Pd)
    }

    /// Opens the bytes of `buffer`, up to its length, to the peers of `pd`.
    ///
    /// To keep the buffer should the card refuse, take it with [`Pending::into_parts`].
    #[doc(alias = "ibv_reg_mr")]
    pub fn expose(
        &mut self,
        pd: &Pd,
        buffer: Buffer,
        access: Access,
    ) -> Result<Pending<Exposed<P>>, Refused<Buffer>> {
        let (pending, region) = match self.hca.cover(&buffer, pd, access, None) {
            Ok(parts) => parts,
            Err(error) => return refuse(error, buffer),
        };
        let bus = self.hca.platform.bus();
        // SAFETY: the buffer keeps it mapped.
        unsafe { bus.sync_for_device(buffer.whole()) };
        Ok(pending.with(Exposed {
            region,
            buffer,
            access,
            revoked: None,
            bus,
        }))
    }

    /// Gives exposed memory other rights or another domain, or opens it again after a revocation
    /// or a reset of the card. Its key stays the same, and opens nothing if the card refuses.
    /// Its windows and fast regions are withdrawn.
    #[doc(alias = "ibv_rereg_mr")]
    pub fn reregister(
        &mut self,
        exposed: &mut Exposed<P>,
        pd: &Pd,
        access: Access,
    ) -> Result<Pending<()>, Error> {
        let (pending, region) =
            self.hca
                .cover(&exposed.buffer, pd, access, Some(&mut exposed.region))?;
        exposed.region.let_go_of_memory();
        exposed.region = region;
        exposed.access = access;
        exposed.revoked = None;
        Ok(pending)
    }

    /// Takes the key from the card, and those of its windows and fast regions, so that no peer
    /// reaches the memory any more.
    ///
    /// Once the card has stopped, or been reset after a fault, this succeeds at once.
    pub fn revoke(&mut self, exposed: &mut Exposed<P>) -> Result<Pending<()>, Error> {
        if !exposed.buffer.belongs_to(&self.hca.home) {
            return Err(Error::WrongDevice);
        }
        let stopped = !self.hca.card_is_live;
        let revoked = Shared::new(&mut *self.hca.platform, || AtomicBool::new(stopped))?;
        let pending = match &exposed.region.backing.entry {
            Some(entry) if !stopped => {
                let take_back = Operation::TakeBack(Number(ResourceKind::MemoryKey, entry.number));
                let pending = self.hca.queue(take_back, Then::Flag(revoked.clone()))?;
                self.hca.withdraw_key(entry.number);
                pending
            }
            _ => Pending::ready(()),
        };
        exposed.revoked = Some(revoked);
        Ok(pending)
    }

    /// Lets the peers of `pd` read `bytes`, which the region keeps alive.
    pub fn publish(&mut self, pd: &Pd, bytes: &ReadOnly) -> Result<Pending<Region>, Error> {
        let (pending, region) = self.hca.cover(&bytes.0, pd, Access::REMOTE_READ, None)?;
        // SAFETY: `bytes` keeps the memory mapped.
        unsafe { self.hca.platform.bus().sync_for_device(bytes.0.memory()) };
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
    #[doc(alias = "ibv_reg_mr")]
    pub unsafe fn register_memory(
        &mut self,
        pd: &Pd,
        memory: NonNull<[u8]>,
        access: Access,
    ) -> Result<Pending<Region>, Error> {
        // SAFETY: the caller's promise.
        unsafe { self.pin_and_enter(pd, (memory, None), access, None) }
    }

    /// # Safety
    ///
    /// As for [`register_memory`](Self::register_memory).
    pub(super) unsafe fn pin_and_enter(
        &mut self,
        pd: &Pd,
        place @ (memory, _): (NonNull<[u8]>, Option<u64>),
        access: Access,
        predecessor: Option<&mut Region>,
    ) -> Result<Pending<Region>, Error> {
        // Writable if it can be: older Linux kernels pin a private page that has not been written
        // as it is, and the CPU's first store then goes to a copy that the card never sees.
        // SAFETY: the caller keeps it mapped, and the region's entry grants only `access`.
        let mut backing = unsafe {
            match self.hca.pin(memory, DmaAccess::ReadWrite) {
                Err(error) if forbids_writing(error) && !access.writes() => {
                    self.hca.pin(memory, DmaAccess::Read)
                }
                pinned => pinned,
            }
        }?;
        match self
            .hca
            .enter_storage(&mut backing, place, pd, access, predecessor)
        {
            Ok((pending, extent)) => Ok(pending.with(Region { backing, extent })),
            Err(error) => {
                self.hca.release_now(backing);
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
        let mut backing = self.hca.own(Registration::default())?;
        let extent = Paging {
            io_address: start.0,
            len,
            shift: 0,
        };
        let pending = self.hca.enter_mpt(
            &mut backing,
            pd,
            (Shape::Region(extent, access), None),
            None,
        )?;
        Ok(pending.with(Region { backing, extent }))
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
        let (pending, region) = self.hca.enter_pages(pd, pages, access, None)?;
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
        let (pending, successor) = self.hca.enter_pages(pd, pages, access, Some(region))?;
        *region = successor;
        Ok(pending)
    }

    /// Takes a region's key from the card and unpins its memory. Once the card has stopped, that
    /// happens at once.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn deregister(&mut self, region: Region) -> Result<Pending<()>, Refused<Region>> {
        let Region { backing, extent } = region;
        let destroyed = self.hca.destroy(backing);
        destroyed.or_else(|(error, backing)| refuse(error, Region { backing, extent }))
    }
}
