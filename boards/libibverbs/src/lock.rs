//! The lock of the data path.

use core::cell::UnsafeCell;
use core::ops::{Deref, DerefMut};
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// A lock for short work, which costs one atomic operation when it is free.
#[derive(Default)]
pub(crate) struct SpinLock<T> {
    is_held: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: one thread at a time reaches the value.
unsafe impl<T: Send> Sync for SpinLock<T> {}

impl<T> SpinLock<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self {
            is_held: AtomicBool::new(false),
            value: UnsafeCell::new(value),
        }
    }

    #[inline]
    pub(crate) fn lock(&self) -> Held<'_, T> {
        if self.is_held.swap(true, Acquire) {
            contend(&self.is_held);
        }
        Held(self)
    }

    #[inline]
    pub(crate) fn try_lock(&self) -> Option<Held<'_, T>> {
        (!self.is_held.swap(true, Acquire)).then(|| Held(self))
    }

    /// Takes up a hold whose guard was forgotten, as C's calls that begin and end one need.
    ///
    /// # Safety
    ///
    /// This thread has such a hold.
    pub(crate) unsafe fn resume(&self) -> Held<'_, T> {
        Held(self)
    }
}

#[cold]
fn contend(is_held: &AtomicBool) {
    let mut tries = 0u32;
    while is_held.load(Relaxed) || is_held.swap(true, Acquire) {
        tries = tries.saturating_add(1);
        crate::sys::relax(tries);
    }
}

pub(crate) struct Held<'a, T>(&'a SpinLock<T>);

impl<T> Deref for Held<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the lock is held.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Held<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the lock is held.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Held<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.is_held.store(false, Release);
    }
}
