//! How tasks share a node and its queues.

use core::cell::RefCell;

use bareverbs_hal::{OutOfTableMemory, Shared, TableMemory, Vacant};

/// What keeps tasks apart: [`Local`] on one core, and with the feature `tokio` a mutex.
///
/// The node has one lock and each queue set another, so connections do not wait for each other.
pub trait Lock: 'static {
    /// A `T` under this lock.
    type Cell<T>;

    /// Puts `value` under a lock of its own.
    fn new<T>(value: T) -> Self::Cell<T>;

    /// Runs `action` with the lock held.
    fn with<T, R>(cell: &Self::Cell<T>, action: impl FnOnce(&mut T) -> R) -> R;
}

/// For tasks of one executor on one core. It costs nothing, and handles are not `Send`.
#[derive(Debug)]
pub enum Local {}

impl Lock for Local {
    type Cell<T> = RefCell<T>;

    fn new<T>(value: T) -> RefCell<T> {
        RefCell::new(value)
    }

    #[inline]
    fn with<T, R>(cell: &RefCell<T>, action: impl FnOnce(&mut T) -> R) -> R {
        action(&mut cell.borrow_mut())
    }
}

/// A counted `T` under a lock. Whoever holds two took the node's first.
pub(super) struct Locked<T, L: Lock>(Shared<L::Cell<T>>);

impl<T, L: Lock> Locked<T, L> {
    pub(super) const BYTES: usize = Shared::<L::Cell<T>>::BYTES;

    pub(super) fn new(memory: &mut dyn TableMemory, value: T) -> Result<Self, OutOfTableMemory> {
        Shared::new(memory, || L::new(value)).map(Self)
    }

    pub(super) fn fill(room: Vacant<L::Cell<T>>, value: T) -> Self {
        Self(room.fill(L::new(value)))
    }

    #[inline]
    pub(super) fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> R {
        L::with(&self.0, action)
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Shared::ptr_eq(&self.0, &other.0)
    }

    #[cfg(feature = "tokio")]
    pub(super) fn is_unique(&self) -> bool {
        Shared::is_unique(&self.0)
    }
}

impl<T, L: Lock> Clone for Locked<T, L> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
