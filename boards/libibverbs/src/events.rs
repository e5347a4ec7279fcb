//! A queue of events behind a file descriptor, which a program may poll or make non-blocking.

use alloc::collections::VecDeque;
use core::ffi::c_int;

use crate::error::Result;
use crate::lock::SpinLock;
use crate::sys::Semaphore;

pub(crate) struct EventQueue<T> {
    events: SpinLock<VecDeque<T>>,
    /// Counts them.
    ready: Semaphore,
}

impl<T> EventQueue<T> {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            events: SpinLock::default(),
            ready: Semaphore::new()?,
        })
    }

    pub(crate) fn fd(&self) -> c_int {
        self.ready.fd()
    }

    pub(crate) fn push(&self, event: T) {
        self.events.lock().push_back(event);
        self.ready.give();
    }

    /// The oldest event. This blocks, unless the program has made the descriptor non-blocking, and
    /// its thread may be cancelled here: see [`call`](crate::call).
    pub(crate) fn wait(&self) -> Result<T> {
        loop {
            self.ready.take()?;
            // It may have been withdrawn meanwhile.
            if let Some(event) = self.events.lock().pop_front() {
                return Ok(event);
            }
        }
    }

    /// Takes out the events that are `unwanted`, and gives them oldest first.
    pub(crate) fn withdraw(&self, unwanted: impl FnMut(&T) -> bool) -> VecDeque<T> {
        let (withdrawn, mut events): (VecDeque<T>, _);
        events = self.events.lock();
        (withdrawn, *events) = events.drain(..).partition(unwanted);
        drop(events);
        withdrawn.iter().for_each(|_| self.ready.try_take());
        withdrawn
    }
}
