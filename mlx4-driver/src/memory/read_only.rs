//! Registered memory that nobody writes.

use core::fmt;
use core::ops::Deref;

use super::Buffer;
use crate::{LocalKey, MemoryError};

/// Registered bytes that never change, so any number of requests can send them at once.
///
/// A request takes a clone and drops it on completion.
pub struct ReadOnly(pub(crate) Buffer);

impl ReadOnly {
    /// `len` of its bytes, from `offset`.
    pub fn slice(&self, offset: usize, len: usize) -> Result<Self, MemoryError> {
        MemoryError::check_bounds(offset, len, self.len())?;
        // SAFETY: checked above, and frozen bytes are never written.
        Ok(Self(unsafe { self.0.alias(offset, len) }))
    }

    /// The address by which a raw request names the first byte.
    #[inline]
    pub fn address(&self) -> u64 {
        self.0.address()
    }

    /// The key that goes with [`address`](Self::address).
    #[doc(alias = "lkey")]
    #[inline]
    pub fn local_key(&self) -> LocalKey {
        self.0.local_key()
    }
}

impl Clone for ReadOnly {
    fn clone(&self) -> Self {
        // SAFETY: exactly its own bytes, which are never written.
        Self(unsafe { self.0.alias(0, self.len()) })
    }
}

impl Deref for ReadOnly {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl AsRef<[u8]> for ReadOnly {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for ReadOnly {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReadOnly")
            .field("len", &self.len())
            .finish_non_exhaustive()
    }
}
