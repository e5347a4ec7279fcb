//! Making buffers: from the platform's memory, or from memory that the program already has.

use core::alloc::Layout;
use core::mem;
use core::ptr::NonNull;

use bareverbs_hal::{Bus, DmaAccess, DmaKind, Platform};

use crate::error::refuse;
use crate::memory::registration::{Registration, Storage};
use crate::memory::{Buffer, Pd, ReadOnly};
use crate::owned::{Owned, Owner};
use crate::{Access, Device, Error, Feature, LocalKey, MemoryError, Pending, Refused};

/// Whole cache lines move over the bus fastest, and atomics need 8.
const BUFFER_ALIGNMENT: usize = 64;

impl<P: Platform> Device<P> {
    /// The key under which a raw request names any memory by its bus address, in any domain.
    ///
    /// It checks no bounds and no rights. A peer cannot use it.
    pub fn reserved_local_key(&self) -> Result<LocalKey, Error> {
        self.ensure_running()?;
        self.capabilities().require(Feature::ReservedLocalKey)?;
        Ok(LocalKey::new(self.capabilities().reserved_local_key))
    }

    /// Allocates a zeroed buffer that works on every queue pair of this card, at once and with no
    /// firmware command.
    pub fn allocate(&mut self, len: usize) -> Result<Buffer, Error> {
        let key = self.reserved_local_key()?;
        if len == 0 {
            return Err(MemoryError::Empty.into());
        }
        let layout =
            Layout::from_size_align(len, BUFFER_ALIGNMENT).map_err(|_| MemoryError::Overflow {
                start: 0,
                len: len as u64,
            })?;
        let block = self.hca.platform.allocate(layout, DmaKind::Payload)?;
        let memory = NonNull::slice_from_raw_parts(block.cpu(), len);
        let backing = self
            .hca
            .own(self.describe(Storage::Allocated(block), memory, key))?;
        // SAFETY: a new, zeroed block of `len` bytes, which only `backing` frees.
        Ok(unsafe { Buffer::new(memory, backing) })
    }

    /// Turns memory that the program owns into a buffer, in place and with no firmware command: a
    /// `&'static mut [u8]`, a `Box`, a `Vec`, a file mapping.
    ///
    /// Any alignment will do where caches are coherent; elsewhere it must fill whole cache lines.
    /// `memory` is dropped after the last piece of the buffer, unless it is
    /// [taken back](Self::take_back).
    pub fn adopt<M>(&mut self, memory: M) -> Result<Buffer, Refused<M>>
    where
        M: AsMut<[u8]> + Send + 'static,
    {
        self.adopt_with(
            memory,
            writable,
            DmaAccess::ReadWrite,
            Self::ensure_contiguous,
        )
        .map(|(buffer, ())| buffer)
    }

    /// [`adopt`](Self::adopt) for memory that cannot be written, such as constants or a read-only
    /// mapping. The card gets no right to write it.
    pub fn adopt_read_only<M>(&mut self, memory: M) -> Result<ReadOnly, Refused<M>>
    where
        M: AsRef<[u8]> + Send + 'static,
    {
        let bytes = |memory: &mut M| NonNull::from((*memory).as_ref());
        self.adopt_with(memory, bytes, DmaAccess::Read, Self::ensure_contiguous)
            .map(|(buffer, ())| buffer.freeze())
    }

    /// Like [`adopt`](Self::adopt), under a key of its own: the memory may be scattered on the
    /// bus, and the buffer works only in `pd`.
    #[doc(alias = "ibv_reg_mr")]
    pub fn register<M>(&mut self, pd: &Pd, memory: M) -> Result<Pending<Buffer>, Refused<M>>
    where
        M: AsMut<[u8]> + Send + 'static,
    {
        let enter = |device: &mut Self, backing: &mut Owned<Registration>, memory| {
            device.enter_storage(backing, memory, pd, Access::LOCAL_WRITE, None)
        };
        self.adopt_with(memory, writable, DmaAccess::ReadWrite, enter)
            .map(|(buffer, (pending, _))| pending.with(buffer))
    }

    /// Undoes [`adopt`](Self::adopt), given the only remaining piece of the buffer.
    ///
    /// It is refused if the platform cannot take the memory out of the card's reach.
    pub fn take_back<M: 'static>(&mut self, mut buffer: Buffer) -> Result<M, Refused<Buffer>> {
        if !buffer.belongs_to(&self.hca.home) {
            return refuse(Error::WrongDevice, buffer);
        }
        let Some(backing) = buffer.backing.get_mut() else {
            return refuse(MemoryError::StillShared, buffer);
        };
        self.disown(backing).or_else(|error| refuse(error, buffer))
    }

    /// Pins the bytes of `value`, and has `finish` make them usable. Any failure returns `value`.
    fn adopt_with<M: Send + 'static, T>(
        &mut self,
        value: M,
        bytes: fn(&mut M) -> NonNull<[u8]>,
        access: DmaAccess,
        finish: impl FnOnce(&mut Self, &mut Owned<Registration>, NonNull<[u8]>) -> Result<T, Error>,
    ) -> Result<(Buffer, T), Refused<M>> {
        let (owner, memory) = Owner::new(&mut *self.hca.platform, value, bytes)?;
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
    pub(super) unsafe fn pin(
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
        let unit = self.hca.platform.bus().sync_unit();
        if access == DmaAccess::ReadWrite && !(start | len).is_multiple_of(unit) {
            return Err(MemoryError::SharesCacheLine { unit }.into());
        }
        // SAFETY: not empty, and mapped by the caller's promise.
        let pinned = unsafe { self.hca.platform.pin(memory, access) }?;
        let key = LocalKey::new(self.capabilities().reserved_local_key);
        Ok(self
            .hca
            .own(self.describe(Storage::Pinned(pinned, None), memory, key))?)
    }

    fn describe(&self, storage: Storage, memory: NonNull<[u8]>, key: LocalKey) -> Registration {
        let cpu = memory.addr().get();
        Registration {
            address_offset: storage
                .run(&*self.hca.platform, cpu)
                .bus
                .wrapping_sub(cpu as u64),
            key_be: key.get().to_be(),
            sync_unit: self.hca.platform.bus().sync_unit(),
            storage,
            ..Registration::default()
        }
    }

    fn ensure_contiguous(
        &mut self,
        backing: &mut Owned<Registration>,
        memory: NonNull<[u8]>,
    ) -> Result<(), Error> {
        self.reserved_local_key()?;
        let run = backing
            .storage
            .run(&*self.hca.platform, memory.addr().get());
        match run.len < memory.len() as u64 {
            true => Err(MemoryError::Scattered.into()),
            false => Ok(()),
        }
    }

    /// Unpins adopted memory and returns its owner, if that is an `M` and no key covers it.
    fn disown<M: 'static>(&mut self, backing: &mut Registration) -> Result<M, Error> {
        if let Storage::Pinned(pinned, Some(owner)) = &backing.storage
            && owner.holds::<M>()
            && backing.entry.is_none()
        {
            // SAFETY: no key covers it, and its only buffer is in `take_back`, so in no request.
            unsafe { self.hca.platform.unpin(pinned) }?;
            if let Storage::Pinned(_, Some(owner)) = mem::take(&mut backing.storage) {
                return Ok(owner.into_inner());
            }
        }
        Err(MemoryError::NotAdopted.into())
    }
}

fn writable<M: AsMut<[u8]>>(memory: &mut M) -> NonNull<[u8]> {
    NonNull::from(memory.as_mut())
}
