//! Memory that a peer can reach at any moment.

use core::fmt;
use core::ptr::NonNull;
use core::sync::atomic::{AtomicBool, Ordering};

use bareverbs_hal::{Bus, Platform, Shared};

use super::error::refuse;
use super::{Access, Buffer, MemoryError, Pd, Refused, Region, RemoteSlice};
use crate::command::{Command, Opcode, Provisional, Purpose};
use crate::{Device, Error, Pending};

/// A buffer that peers can read or write, from [`Device::expose`].
///
/// Its bytes may change at any moment, so they are copied in and out and never borrowed. To have
/// the slice back, [revoke](Device::revoke) the key and call [`into_buffer`](Self::into_buffer).
/// Dropping it takes the key from the card at the device's next poll, and only then frees it.
/// Its windows and fast regions are withdrawn with its own key.
///
/// Where caches are not coherent, a [`write`](Self::write) can undo what a peer writes to the same
/// cache line at the same time.
pub struct Exposed<P: Platform> {
    pub(super) region: Region,
    /// Never dereferenced while the region is on the card.
    pub(super) buffer: Buffer,
    pub(super) access: Access,
    /// Set once the card has given up the key.
    revoked: Option<Shared<AtomicBool>>,
    bus: P::Bus,
}

/// It is reached only by copy, whether or not the card has its key yet.
impl<P: Platform> Provisional for Exposed<P> {}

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

    /// The buffer again, once [`Device::revoke`] has succeeded.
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

impl<P: Platform> Device<P> {
    /// Opens the bytes of `buffer`, up to its length, to the peers of `pd`.
    ///
    /// To keep the buffer should the card refuse, take it with [`Pending::into_parts`].
    pub fn expose(
        &mut self,
        pd: &Pd,
        buffer: Buffer,
        access: Access,
    ) -> Result<Pending<Exposed<P>>, Refused<Buffer>> {
        let (pending, region) = match self.cover(&buffer, pd, access, None) {
            Ok(parts) => parts,
            Err(error) => return refuse(error, buffer),
        };
        let bus = self.platform.bus();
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
    pub fn reregister(
        &mut self,
        exposed: &mut Exposed<P>,
        pd: &Pd,
        access: Access,
    ) -> Result<Pending<()>, Error> {
        let (pending, region) =
            self.cover(&exposed.buffer, pd, access, Some(&mut exposed.region))?;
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
        if !exposed.buffer.belongs_to(self.home()) {
            return Err(Error::WrongDevice);
        }
        let stopped = self.card_holds_nothing();
        let revoked = Shared::new(&mut *self.platform, || AtomicBool::new(stopped))?;
        let pending = match &exposed.region.backing.entry {
            Some(entry) if !stopped => {
                let command = Command::take_back(Opcode::Hw2SwMpt, entry.slot);
                let pending = self.submit(&command, Purpose::Signal(revoked.clone()))?;
                self.withdraw_key(entry.slot);
                pending
            }
            _ => Pending::ready(()),
        };
        exposed.revoked = Some(revoked);
        Ok(pending)
    }
}
