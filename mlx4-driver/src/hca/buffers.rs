//! Memory for buffers: allocating it, and pinning and unpinning the program's own.

use core::alloc::Layout;
use core::mem;
use core::ptr::NonNull;

use bareverbs_hal::{Bus, DmaAccess, DmaKind, Platform};

use super::Hca;
use crate::error::refuse;
use crate::memory::registration::{Registration, Storage};
use crate::owned::{Owned, Owner};
use crate::{Buffer, Error, Feature, LocalKey, MemoryError, Refused};

/// Whole cache lines move over the bus fastest, and atomics need 8.
const BUFFER_ALIGNMENT: usize = 64;

impl<P: Platform> Hca<P> {
    pub(crate) fn reserved_lkey(&self) -> Result<LocalKey, Error> {
        self.ensure_running()?;
        self.capabilities.require(Feature::ReservedLocalKey)?;
        Ok(LocalKey::new(self.capabilities.reserved_local_key))
    }

    pub(crate) fn allocate_buffer(&mut self, len: usize) -> Result<Buffer, Error> {
        let key = self.reserved_lkey()?;
        if len == 0 {
            return Err(MemoryError::Empty.into());
        }
        let layout =
            Layout::from_size_align(len, BUFFER_ALIGNMENT).map_err(|_| MemoryError::Overflow {
                start: 0,
                len: len as u64,
            })?;
        let block = self.platform.allocate(layout, DmaKind::Payload)?;
        let memory = NonNull::slice_from_raw_parts(block.cpu(), len);
        let backing = self.own(self.describe(Storage::Allocated(block), memory, key))?;
        // SAFETY: a new, zeroed block of `len` bytes, which only `backing` frees.
        Ok(unsafe { Buffer::new(memory, backing) })
    }

    /// Pins the bytes of `value`, and has `finish` make them usable. Any failure returns `value`.
    pub(crate) fn adopt_with<M: Send + 'static, T>(
        &mut self,
        value: M,
        bytes: fn(&mut M) -> NonNull<[u8]>,
        access: DmaAccess,
        finish: impl FnOnce(&mut Self, &mut Owned<Registration>, NonNull<[u8]>) -> Result<T, Error>,
    ) -> Result<(Buffer, T), Refused<M>> {
        let (owner, memory) = Owner::new(&mut *self.platform, value, bytes)?;
        // SAFETY: the owner keeps the bytes mapped, and is destroyed only after they are unpinned.
        let pinned = unsafe { self.pin(memory, access) };
        let finished = pinned.and_then(|mut backing| match finish(self, &mut backing, memory) {
            Ok(done) => Ok((backing, done)),
            Err(error) => {
                self.release_now(backing);
                Err(error)
            }
        });
        match finished {
            Ok((mut backing, done)) => {
                if let Some(Storage::Pinned(_, place)) = backing.get_mut().map(|it| &mut it.storage)
                {
                    *place = Some(owner);
                }
                // SAFETY: `pin` refused empty memory, and the owner lends its bytes to nobody else.
                Ok((unsafe { Buffer::new(memory, backing) }, done))
            }
            Err(error) => refuse(error, owner.into_inner()),
        }
    }

    /// # Safety
    ///
    /// `memory` stays mapped until the registration is released.
    pub(crate) unsafe fn pin(
        &mut self,
        memory: NonNull<[u8]>,
        access: DmaAccess,
    ) -> Result<Owned<Registration>, Error> {
        self.ensure_running()?;
        let (start, len) = (memory.addr().get(), memory.len());
        if len == 0 {
            return Err(MemoryError::Empty.into());
        }
        if start.checked_add(len).is_none() {
            return Err(MemoryError::Overflow {
                start: start as u64,
                len: len as u64,
            }
            .into());
        }
        let unit = self.platform.bus().sync_unit();
        if access == DmaAccess::ReadWrite && !(start | len).is_multiple_of(unit) {
            return Err(MemoryError::SharesCacheLine { unit }.into());
        }
        // SAFETY: not empty, and mapped by the caller's promise.
        let pinned = unsafe { self.platform.pin(memory, access) }?;
        let key = LocalKey::new(self.capabilities.reserved_local_key);
        Ok(self.own(self.describe(Storage::Pinned(pinned, None), memory, key))?)
    }

    fn describe(&self, storage: Storage, memory: NonNull<[u8]>, key: LocalKey) -> Registration {
        let cpu = memory.addr().get();
        Registration {
            address_offset: storage
                .run(&*self.platform, cpu)
                .bus
                .wrapping_sub(cpu as u64),
            key_be: key.get().to_be(),
            sync_unit: self.platform.bus().sync_unit(),
            storage,
            ..Registration::default()
        }
    }

    pub(crate) fn ensure_contiguous(
        &mut self,
        backing: &mut Owned<Registration>,
        memory: NonNull<[u8]>,
    ) -> Result<(), Error> {
        self.reserved_lkey()?;
        let run = backing.storage.run(&*self.platform, memory.addr().get());
        match run.len < memory.len() as u64 {
            true => Err(MemoryError::Scattered.into()),
            false => Ok(()),
        }
    }

    /// Unpins adopted memory and returns its owner, if that is an `M` and no key covers it.
    pub(crate) fn disown<M: 'static>(&mut self, backing: &mut Registration) -> Result<M, Error> {
        if let Storage::Pinned(pinned, Some(owner)) = &backing.storage
            && owner.holds::<M>()
            && backing.entry.is_none()
        {
            // SAFETY: no key covers it, and its only buffer is in `take_back`, so in no request.
            unsafe { self.platform.unpin(pinned) }?;
            if let Storage::Pinned(_, Some(owner)) = mem::take(&mut backing.storage) {
                return Ok(owner.into_inner());
            }
        }
        Err(MemoryError::NotAdopted.into())
    }
}
