//! The token for memory that is either the program's or the card's, never both.

use core::fmt;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use bareverbs_hal::Bus;

use super::ReadOnly;
use super::registration::Registration;
use crate::owned::{Home, Owned};
use crate::{LocalKey, MemoryError};

/// Registered memory for this node's own sends, receives, reads and writes.
///
/// It is a slice of [`len`](slice::len) bytes, at first its whole capacity. A request sends that
/// many; a receive may fill the whole capacity, and sets the length to what arrived. The buffer
/// moves into a request and comes back with the completion, so the program cannot touch or free
/// what the card holds. No peer can reach it unless it is [exposed](crate::Device::expose).
///
/// Dropping the last buffer of an allocation frees it at the device's next poll.
pub struct Buffer {
    cpu: NonNull<u8>,
    len: usize,
    /// Zero only inside the driver: in a [`ReadOnly`], or to keep a registration alive.
    capacity: usize,
    pub(crate) backing: Owned<Registration>,
}

// SAFETY: a buffer owns its bytes, as a `Box<[u8]>` does.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// # Safety
    ///
    /// `memory` is initialised, not empty, exclusive to this buffer, and kept alive and described
    /// by `backing`. Unless it is writable, the buffer is [frozen](Self::freeze) at once.
    pub(crate) unsafe fn new(memory: NonNull<[u8]>, backing: Owned<Registration>) -> Self {
        Self {
            cpu: memory.cast(),
            len: memory.len(),
            capacity: memory.len(),
            backing,
        }
    }

    /// The most bytes that it can hold.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Sets the length. Bytes beyond the old length are whatever they last were.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<(), MemoryError> {
        MemoryError::check_bounds(0, len, self.capacity)?;
        self.len = len;
        Ok(())
    }

    /// Sets the length to the whole capacity.
    #[inline]
    pub fn reset_len(&mut self) {
        self.len = self.capacity;
    }

    /// Makes it a copy of `bytes`.
    #[inline]
    pub fn set(&mut self, bytes: &[u8]) -> Result<(), MemoryError> {
        self.set_len(bytes.len())?;
        self.copy_from_slice(bytes);
        Ok(())
    }

    /// Keeps the first `at` bytes of the capacity and returns the rest. Neither may be empty.
    ///
    /// Where caches are not coherent, `at` is a multiple of the cache line.
    pub fn split_off(&mut self, at: usize) -> Result<Self, MemoryError> {
        MemoryError::check_bounds(at, 1, self.capacity)?;
        self.check_split(at)?;
        let rest = Self {
            // SAFETY: `at` lies inside the capacity.
            cpu: unsafe { self.cpu.add(at) },
            len: self.len.saturating_sub(at),
            capacity: self.capacity - at,
            backing: self.backing.clone(),
        };
        self.capacity = at;
        self.len = self.len.min(at);
        Ok(rest)
    }

    /// Splits the capacity into buffers of `size` bytes; the last may be smaller.
    pub fn into_chunks(mut self, size: usize) -> Result<Chunks, crate::Refused<Self, MemoryError>> {
        if let Err(error) = self.check_split(size) {
            return Err(crate::Refused { error, value: self });
        }
        self.reset_len();
        Ok(Chunks {
            rest: Some(self),
            size,
        })
    }

    fn check_split(&self, at: usize) -> Result<(), MemoryError> {
        let unit = self.backing.sync_unit;
        match at {
            0 => Err(MemoryError::Empty),
            _ if !at.is_multiple_of(unit) => Err(MemoryError::SharesCacheLine { unit }),
            _ => Ok(()),
        }
    }

    /// Gives up writing to it for good, so that many requests can send it at once.
    pub fn freeze(mut self) -> ReadOnly {
        self.capacity = 0;
        ReadOnly(self)
    }

    /// The address by which a raw request names the first byte.
    #[inline]
    pub fn address(&self) -> u64 {
        (self.cpu.addr().get() as u64).wrapping_add(self.backing.address_offset)
    }

    /// The key that goes with [`address`](Self::address).
    #[doc(alias = "lkey")]
    #[inline]
    pub fn local_key(&self) -> LocalKey {
        LocalKey::new(self.backing.key())
    }

    /// Its address is a bus address, which another card must never be given.
    #[inline]
    pub(crate) fn belongs_to(&self, home: &Home) -> bool {
        self.backing.home() == home
    }

    #[inline]
    pub(crate) fn memory(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.cpu, self.len)
    }

    pub(crate) fn whole(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.cpu, self.capacity)
    }

    /// Hands its bytes to the card, or its `whole` capacity.
    #[inline]
    pub(crate) fn sync_for_device<B: Bus>(&self, whole: bool, bus: &B) {
        if !B::COHERENT {
            // SAFETY: a buffer's memory is mapped.
            unsafe { bus.sync_for_device(if whole { self.whole() } else { self.memory() }) }
        }
    }

    /// Takes it back from a request, with what the card wrote: `filled` bytes, if that is given.
    #[inline]
    pub(crate) fn reclaim<B: Bus>(&mut self, filled: Option<u32>, bus: &B) {
        if let Some(len) = filled {
            self.set_len_clamped(len as usize);
        }
        if !B::COHERENT && !self.is_keep_alive() {
            // SAFETY: these lines were synced when the buffer was posted, and nobody has held it since.
            unsafe { bus.sync_for_cpu(self.memory()) }
        }
    }

    /// Takes a length from the card, which is not trusted.
    #[inline]
    pub(crate) fn set_len_clamped(&mut self, len: usize) {
        self.len = len.min(self.capacity);
    }

    /// Whether it has no bytes, and only holds a registration until a request completes.
    #[inline]
    pub(crate) fn is_keep_alive(&self) -> bool {
        self.capacity == 0
    }

    pub(crate) fn keep_alive(backing: Owned<Registration>) -> Self {
        Self {
            cpu: NonNull::dangling(),
            len: 0,
            capacity: 0,
            backing,
        }
    }

    /// Another handle on `len` bytes from `offset`, with no capacity.
    ///
    /// # Safety
    ///
    /// The bytes lie within the length, and nothing writes them any more.
    pub(super) unsafe fn alias(&self, offset: usize, len: usize) -> Self {
        // SAFETY: `offset` lies within the length.
        let cpu = unsafe { self.cpu.add(offset) };
        Self {
            cpu,
            len,
            capacity: 0,
            backing: self.backing.clone(),
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: whoever holds the buffer owns its bytes: the card's claim ends before it is back.
        unsafe { self.memory().as_ref() }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above; a `ReadOnly` never lends its buffer mutably.
        unsafe { self.memory().as_mut() }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.len)
            .field("capacity", &self.capacity)
            .finish_non_exhaustive()
    }
}

/// The pieces of a buffer, from [`Buffer::into_chunks`].
#[derive(Debug)]
pub struct Chunks {
    rest: Option<Buffer>,
    size: usize,
}

impl Iterator for Chunks {
    type Item = Buffer;

    fn next(&mut self) -> Option<Buffer> {
        let mut chunk = self.rest.take()?;
        self.rest = chunk.split_off(self.size).ok();
        Some(chunk)
    }
}
