//! Memory that a peer can reach at any moment.

use core::fmt;
use core::ptr::NonNull;
use core::sync::atomic::{AtomicBool, Ordering};

use bareverbs_hal::{Bus, Platform, Shared};

use super::{Buffer, Region, RemoteSlice};
use crate::error::refuse;
use crate::{Access, MemoryError, Refused};

/// A buffer that peers can read or write, from [`Device::expose`](crate::Device::expose).
///
/// Its bytes may change at any moment, so they are copied in and out and never borrowed. To have
/// the slice back, [revoke](crate::Device::revoke) the key and call [`into_buffer`](Self::into_buffer).
/// Dropping it takes the key from the card at the device's next poll, and only then frees it.
/// Its windows and fast regions are withdrawn with its own key.
///
/// Where caches are not coherent, a [`write`](Self::write) can undo what a peer writes to the same
/// cache line at the same time.
pub struct Exposed<P: Platform> {
    pub(crate) region: Region,
    /// Never dereferenced while the region is on the card.
    pub(crate) buffer: Buffer,
    pub(crate) access: Access,
    /// Set once the card has given up the key.
    pub(crate) revoked: Option<Shared<AtomicBool>>,
    pub(crate) bus: P::Bus,
}

impl<P: Platform> Exposed<P> {
    /// The address, size and key: what a peer needs.
    pub fn remote(&self) -> RemoteSlice {
        self.region.remote()
    }

    /// Its registration.
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// The size in bytes.
    #[expect(
        clippy::len_without_is_empty,
        reason = "empty memory cannot be exposed"
    )]
    pub fn len(&self) -> usize {
        self.buffer.memory().len()
    }

    /// Copies out the bytes from `offset`.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), MemoryError> {
        let from = self.fresh(offset, into.len())?;
        // SAFETY: in bounds, and no reference covers exposed bytes. The barrier that follows keeps
        // the compiler from reading them again in place of the copy.
        unsafe {
            into.as_mut_ptr()
                .copy_from_nonoverlapping(from.cast().as_ptr(), into.len())
        };
        self.bus.order_loads();
        Ok(())
    }

    /// Copies `bytes` in at `offset`.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<(), MemoryError> {
        let to = self.fresh(offset, bytes.len())?;
        // SAFETY: in bounds, and no reference covers exposed bytes.
        unsafe {
            to.cast::<u8>()
                .as_ptr()
                .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            self.bus.sync_for_device(to);
        }
        self.bus.order_stores();
        Ok(())
    }

    /// Reads an aligned word in the CPU's byte order, such as a flag that a peer sets or the target
    /// of its atomics. A 64-bit CPU does so in one access.
    pub fn read_u64(&self, offset: usize) -> Result<u64, MemoryError> {
        let word = self.fresh(offset, size_of::<u64>())?.cast::<u64>();
        if !word.addr().get().is_multiple_of(size_of::<u64>()) {
            return Err(MemoryError::WordMisaligned { offset });
        }
        // SAFETY: in bounds and aligned.
        let value = unsafe { word.read_volatile() };
        self.bus.order_loads();
        Ok(value)
    }

    /// The buffer again, once [`Device::revoke`](crate::Device::revoke) has succeeded.
    pub fn into_buffer(self) -> Result<Buffer, Refused<Self>> {
        if !self
            .revoked
            .as_ref()
            .is_some_and(|done| done.load(Ordering::Acquire))
        {
            return refuse(MemoryError::StillExposed, self);
        }
        // SAFETY: the buffer keeps it mapped, and each `write` was synced.
        unsafe { self.bus.sync_for_cpu(self.buffer.memory()) };
        self.bus.order_loads();
        let Self {
            mut region, buffer, ..
        } = self;
        region.let_go_of_memory();
        Ok(buffer)
    }

    /// `len` bytes from `offset`, as the card last left them.
    fn fresh(&self, offset: usize, len: usize) -> Result<NonNull<[u8]>, MemoryError> {
        MemoryError::check_bounds(offset, len, self.len())?;
        // SAFETY: checked above. The lines belong to this buffer, and each `write` was synced.
        let memory = unsafe {
            let memory =
                NonNull::slice_from_raw_parts(self.buffer.memory().cast::<u8>().add(offset), len);
            if len > 0 {
                self.bus.sync_for_cpu(memory);
            }
            memory
        };
        self.bus.order_loads();
        Ok(memory)
    }
}

impl<P: Platform> fmt::Debug for Exposed<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exposed")
            .field("remote", &self.remote())
            .field("access", &self.access)
            .finish_non_exhaustive()
    }
}
