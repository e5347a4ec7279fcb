//! A counted value in table memory.

use core::marker::PhantomData;
use core::mem::ManuallyDrop;
use core::ops::Deref;
use core::ptr::NonNull;
use core::sync::atomic::{AtomicUsize, Ordering, fence};

use crate::table::{self, OutOfTableMemory, Table, TableMemory};

/// A count this high can only come from leaked clones, so the value leaks too.
const LEAKED: usize = usize::MAX / 2;

#[repr(C)]
struct Counted<T> {
    /// First, so that a pointer to it is a pointer to the whole.
    value: T,
    count: AtomicUsize,
}

/// Like `Arc`, in [`TableMemory`]: state that a device shares with handles on other cores.
#[doc(hidden)]
pub struct Shared<T> {
    counted: NonNull<Counted<T>>,
    owns: PhantomData<T>,
}

// SAFETY: as for `Arc`: any clone can read the value or be the one to drop it.
unsafe impl<T: Send + Sync> Send for Shared<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for Shared<T> {}

/// Room for a [`Shared`].
#[doc(hidden)]
pub struct Vacant<T>(NonNull<Counted<T>>);

impl<T> Vacant<T> {
    /// Moves `value` in.
    #[inline]
    pub fn fill(self, value: T) -> Shared<T> {
        let (counted, count) = (ManuallyDrop::new(self).0, AtomicUsize::new(1));
        // SAFETY: the block has room for one `Counted<T>`.
        unsafe { counted.write(Counted { value, count }) };
        Shared {
            counted,
            owns: PhantomData,
        }
    }
}

impl<T> Drop for Vacant<T> {
    fn drop(&mut self) {
        // SAFETY: `reserve` allocated it, and nothing was put in.
        unsafe { table::release(self.0.cast(), size_of::<Counted<T>>(), 1) }
    }
}

impl<T> Shared<T> {
    /// The table memory that one value takes, for profiles.
    pub const BYTES: usize = Table::<Counted<T>>::bytes_for(1);

    /// Allocates room, then makes the value: nothing is made, or lost, if there is no room.
    pub fn new(
        memory: &mut dyn TableMemory,
        value: impl FnOnce() -> T,
    ) -> Result<Self, OutOfTableMemory> {
        Ok(Self::reserve(memory)?.fill(value()))
    }

    /// Allocates room for a value that cannot be made while `memory` is borrowed.
    pub fn reserve(memory: &mut dyn TableMemory) -> Result<Vacant<T>, OutOfTableMemory> {
        table::allocate(memory, 1).map(Vacant)
    }

    /// Whether no other clone exists. If so, all that the others did is visible.
    pub fn is_unique(this: &Self) -> bool {
        this.counted().count.load(Ordering::Acquire) == 1
    }

    /// The value, if no other clone exists.
    pub fn get_mut(this: &mut Self) -> Option<&mut T> {
        // SAFETY: the only clone is borrowed exclusively.
        Self::is_unique(this).then(|| unsafe { &mut (*this.counted.as_ptr()).value })
    }

    /// Whether both are clones of one value.
    pub fn ptr_eq(this: &Self, other: &Self) -> bool {
        this.counted == other.counted
    }

    /// Turns this clone into a pointer to the value, for intrusive lists.
    pub fn into_raw(this: Self) -> NonNull<T> {
        ManuallyDrop::new(this).counted.cast()
    }

    /// Undoes [`into_raw`](Self::into_raw).
    ///
    /// # Safety
    ///
    /// `value` came from `into_raw`, and is turned back only once.
    pub unsafe fn from_raw(value: NonNull<T>) -> Self {
        Self {
            counted: value.cast(),
            owns: PhantomData,
        }
    }

    #[inline(always)]
    fn counted(&self) -> &Counted<T> {
        // SAFETY: this clone keeps the allocation alive.
        unsafe { self.counted.as_ref() }
    }
}

#[inline(never)]
fn retain(count: &AtomicUsize) {
    if count.fetch_add(1, Ordering::Relaxed) >= LEAKED {
        count.store(LEAKED + LEAKED / 2, Ordering::Relaxed);
    }
}

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        retain(&self.counted().count);
        Self {
            counted: self.counted,
            owns: PhantomData,
        }
    }
}

impl<T> Deref for Shared<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.counted().value
    }
}

impl<T> Drop for Shared<T> {
    fn drop(&mut self) {
        if self.counted().count.fetch_sub(1, Ordering::Release) == 1 {
            fence(Ordering::Acquire);
            // SAFETY: this was the last clone of what `new` allocated.
            unsafe {
                self.counted.drop_in_place();
                table::release(self.counted.cast(), size_of::<Counted<T>>(), 1);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::Heap;

    #[test]
    fn the_last_clone_drops_the_value_on_whichever_thread() {
        let witness = Arc::new(());
        let mut first = Shared::new(&mut Heap, || witness.clone()).unwrap();
        let second = first.clone();
        assert!(Shared::get_mut(&mut first).is_none());
        drop(first);
        assert_eq!(Arc::strong_count(&witness), 2);
        std::thread::spawn(move || assert!(Shared::is_unique(&second)))
            .join()
            .unwrap();
        assert_eq!(Arc::strong_count(&witness), 1);
    }
}
