//! Making buffers: from the platform's memory, or from memory that the program already has.

use core::ptr::NonNull;

use bareverbs_hal::{DmaAccess, Platform};

use crate::error::refuse;
use crate::hca::Hca;
use crate::memory::registration::Registration;
use crate::owned::Owned;
use crate::{Access, Buffer, Device, Error, LocalKey, MemoryError, Pd, Pending, ReadOnly, Refused};

impl<P: Platform> Device<P> {
    /// The key under which a raw request names any memory by its bus address, in any domain.
    ///
    /// It checks no bounds and no rights. A peer cannot use it.
    pub fn reserved_local_key(&self) -> Result<LocalKey, Error> {
        self.hca.reserved_lkey()
    }

    /// Allocates a zeroed buffer that works on every queue pair of this card, at once and with no
    /// firmware command.
    pub fn allocate(&mut self, len: usize) -> Result<Buffer, Error> {
        self.hca.allocate_buffer(len)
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
        self.hca
            .adopt_with(
                memory,
                writable,
                DmaAccess::ReadWrite,
                Hca::ensure_contiguous,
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
        self.hca
            .adopt_with(memory, bytes, DmaAccess::Read, Hca::ensure_contiguous)
            .map(|(buffer, ())| buffer.freeze())
    }

    /// Like [`adopt`](Self::adopt), under a key of its own: the memory may be scattered on the
    /// bus, and the buffer works only in `pd`.
    #[doc(alias = "ibv_reg_mr")]
    pub fn register<M>(&mut self, pd: &Pd, memory: M) -> Result<Pending<Buffer>, Refused<M>>
    where
        M: AsMut<[u8]> + Send + 'static,
    {
        let enter = |hca: &mut Hca<P>, backing: &mut Owned<Registration>, memory| {
            hca.enter_storage(backing, (memory, None), pd, Access::LOCAL_WRITE, None)
        };
        self.hca
            .adopt_with(memory, writable, DmaAccess::ReadWrite, enter)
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
        self.hca
            .disown(backing)
            .or_else(|error| refuse(error, buffer))
    }
}

fn writable<M: AsMut<[u8]>>(memory: &mut M) -> NonNull<[u8]> {
    NonNull::from(memory.as_mut())
}
