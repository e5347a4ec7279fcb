//! The part of a notifier that needs no operating system.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{AcqRel, Acquire};
use core::task::{Context, Poll};

use atomic_waker::AtomicWaker;

/// A flag that wakes one task, to build a [`Notify`](crate::Notify) from. It takes no lock.
#[derive(Debug, Default)]
pub struct Flag {
    raised: AtomicBool,
    waker: AtomicWaker,
}

impl Flag {
    /// A flag that is not raised.
    pub const fn new() -> Self {
        Self {
            raised: AtomicBool::new(false),
            waker: AtomicWaker::new(),
        }
    }

    /// Raises it, and wakes the task that waits.
    pub fn raise(&self) {
        self.raised.swap(true, AcqRel);
        self.waker.wake();
    }

    /// Whether it is raised.
    pub fn is_raised(&self) -> bool {
        self.raised.load(Acquire)
    }

    /// Lowers it, and says whether it was raised.
    pub fn clear(&self) -> bool {
        self.raised.swap(false, AcqRel)
    }

    /// Clears it if it is raised, and otherwise has the task woken when it is.
    pub fn poll_wait(&self, context: &mut Context<'_>) -> Poll<()> {
        self.waker.register(context.waker());
        match self.clear() {
            true => Poll::Ready(()),
            false => Poll::Pending,
        }
    }
}
