//! What tells one intrusive list from another, also on a CPU without 64-bit atomics.

use portable_atomic::{AtomicU64, Ordering};

/// The identity of a [`pin_list::PinList`], whose own kind needs 64-bit atomics.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ListId(u64);

// SAFETY: only `unique` makes one, and its counter would take centuries to wrap.
unsafe impl pin_list::Id for ListId {}

impl ListId {
    /// One that no other list has had.
    #[must_use]
    pub fn unique() -> pin_list::id::Unique<Self> {
        static ISSUED: AtomicU64 = AtomicU64::new(0);
        // SAFETY: as above.
        unsafe { pin_list::id::Unique::new(Self(ISSUED.fetch_add(1, Ordering::Relaxed))) }
    }
}
