//! Descriptors that a forked child does not keep open.
//!
//! A member lives for as long as its locks and sockets are open anywhere. A child that never calls
//! `exec` would keep a killed parent's ports taken, and its peers waiting.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use rustix::event::{EventfdFlags, eventfd};

type List = MutexGuard<'static, Vec<RawFd>>;

fn list() -> List {
    static OPEN: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

thread_local! {
    /// Held across a fork, so that the list is what the child has.
    static FORKING: Cell<Option<List>> = const { Cell::new(None) };
}

extern "C" fn before_fork() {
    _ = FORKING.try_with(|held| held.set(Some(list())));
}

extern "C" fn in_parent() {
    _ = FORKING.try_with(Cell::take);
}

/// The numbers stay taken, since their owners may yet close them.
extern "C" fn in_child() {
    if let Ok(Some(mut open)) = FORKING.try_with(Cell::take)
        && let Ok(blank) = eventfd(0, EventfdFlags::CLOEXEC)
    {
        for fd in open.drain(..) {
            // SAFETY: both are open, and the second is an `Uninherited`'s.
            unsafe { libc::dup3(blank.as_raw_fd(), fd, libc::O_CLOEXEC) };
        }
    }
}

/// A file or a socket. In a forked child it leads nowhere.
#[derive(Debug)]
pub(super) struct Uninherited<T: AsRawFd>(ManuallyDrop<T>);

impl<T: AsRawFd> Uninherited<T> {
    pub(super) fn open<E>(open: impl FnOnce() -> Result<T, E>) -> Result<Self, E> {
        static HOOKS: Once = Once::new();
        // SAFETY: in the child the handlers make only system calls, and free nothing.
        HOOKS.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        });
        let mut list = list();
        let opened = open()?;
        list.push(opened.as_raw_fd());
        Ok(Self(ManuallyDrop::new(opened)))
    }
}

impl<T: AsRawFd> Deref for Uninherited<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsRawFd> Drop for Uninherited<T> {
    fn drop(&mut self) {
        let mut list = list();
        list.retain(|&fd| fd != self.0.as_raw_fd());
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}
