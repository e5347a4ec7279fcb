//! A box in table memory, for values whose type is to be forgotten.

use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use bareverbs_hal::{OutOfTableMemory, Shared, TableMemory};

/// Like `Box`. Its value never moves.
pub(crate) struct TableBox<T: ?Sized> {
    value: NonNull<T>,
    allocation: Allocation,
}

/// A `Shared` that has no clone.
struct Allocation {
    raw: NonNull<()>,
    free: fn(NonNull<()>),
}

impl Drop for Allocation {
    fn drop(&mut self) {
        (self.free)(self.raw);
    }
}

// SAFETY: it owns the value that `new` was given, which is `Send`.
unsafe impl<T: ?Sized + Send> Send for TableBox<T> {}

impl<T: Send + 'static> TableBox<T> {
    /// Allocates room, and only then makes the value.
    pub(crate) fn new(
        memory: &mut dyn TableMemory,
        value: impl FnOnce() -> T,
    ) -> Result<Self, OutOfTableMemory> {
        let value = Shared::into_raw(Shared::new(memory, value)?);
        let allocation = Allocation {
            raw: value.cast(),
            // SAFETY: only `Allocation::drop` calls this, with the pointer from `into_raw`.
            free: |raw| drop(unsafe { Shared::<T>::from_raw(raw.cast()) }),
        };
        Ok(Self { value, allocation })
    }
}

impl<T: ?Sized> TableBox<T> {
    /// Narrows the box to a part or a trait of its value. All of the value is dropped with it.
    pub(crate) fn map<U: ?Sized>(mut self, narrow: impl FnOnce(&mut T) -> &mut U) -> TableBox<U> {
        TableBox {
            value: narrow(&mut self).into(),
            allocation: self.allocation,
        }
    }
}

impl<T: ?Sized> Deref for TableBox<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the allocation lives as long as the box, which is the only way to it.
        unsafe { self.value.as_ref() }
    }
}

impl<T: ?Sized> DerefMut for TableBox<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as for `deref`, and the box is borrowed exclusively.
        unsafe { self.value.as_mut() }
    }
}

/// A place of a fixed size for any value of up to `WORDS` words, so that a profile can state its
/// memory exactly without knowing the value's type.
pub(crate) enum Room<T, const WORDS: usize> {
    Empty([u64; WORDS]),
    Full(T),
}

impl<T: Send + 'static, const WORDS: usize> Room<T, WORDS> {
    pub(crate) const BYTES: usize = Shared::<Self>::BYTES;

    pub(crate) fn reserve(
        memory: &mut dyn TableMemory,
    ) -> Result<TableBox<Self>, OutOfTableMemory> {
        TableBox::new(memory, || Self::Empty([0; WORDS]))
    }

    pub(crate) fn fill(&mut self, value: T) -> &mut T {
        *self = Self::Full(value);
        match self {
            Self::Full(value) => value,
            Self::Empty(_) => unreachable!(),
        }
    }
}
