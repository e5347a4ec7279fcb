//! The list of dropped resources. `host-tests/tests/loom.rs` builds this file over loom's atomics.

use core::ptr::{self, NonNull};

use super::atomic::AtomicPtr;
use super::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use super::{Dropped, Header};

/// A stack of dropped resources, linked through their headers.
#[derive(Default)]
pub(crate) struct DroppedList(AtomicPtr<Header>);

impl DroppedList {
    /// Any core may push.
    pub(crate) fn push(&self, dropped: Dropped) {
        _ = self.0.fetch_update(AcqRel, Acquire, |first| {
            dropped.header().next.store(first, Relaxed);
            Some(dropped.0.as_ptr())
        });
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.load(Relaxed).is_null()
    }

    /// Takes all that has been pushed so far.
    pub(crate) fn take(&self) -> Self {
        // A poll that finds nothing writes no shared cache line.
        match self.is_empty() {
            true => Self::default(),
            false => Self(AtomicPtr::new(self.0.swap(ptr::null_mut(), Acquire))),
        }
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Dropped> {
        let dropped = Dropped(NonNull::new(self.0.load(Relaxed))?);
        self.0.store(dropped.header().next.load(Relaxed), Relaxed);
        Some(dropped)
    }
}
