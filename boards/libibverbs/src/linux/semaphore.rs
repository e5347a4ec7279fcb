//! A count of events, as a file descriptor.

use core::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use super::{Uncancellable, last_error};
use crate::error::Result;

unsafe extern "C-unwind" {
    /// A thread that is cancelled in it is unwound.
    fn read(fd: c_int, buffer: *mut c_void, len: usize) -> isize;
}

pub(crate) struct Semaphore(OwnedFd);

impl Semaphore {
    pub(crate) fn new() -> Result<Self> {
        // SAFETY: it takes no pointer.
        match unsafe { libc::eventfd(0, libc::EFD_SEMAPHORE | libc::EFD_CLOEXEC) } {
            -1 => Err(last_error("cannot make an eventfd")),
            // SAFETY: the descriptor is new.
            fd => Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) })),
        }
    }

    pub(crate) fn fd(&self) -> c_int {
        self.0.as_raw_fd()
    }

    pub(crate) fn give(&self) {
        let _whole = Uncancellable::begin();
        // SAFETY: it takes no pointer.
        unsafe { libc::eventfd_write(self.fd(), 1) };
    }

    /// A plain `read`, so that signals and `O_NONBLOCK` do what they do to the original's.
    pub(crate) fn take(&self) -> Result<()> {
        let mut count = 0u64;
        // SAFETY: `count` is writable.
        match unsafe { read(self.fd(), (&raw mut count).cast(), size_of::<u64>()) } {
            -1 => Err(last_error("no event could be read")),
            _ => Ok(()),
        }
    }

    /// Takes one if it can without waiting. One that stays only makes a reader look in vain.
    pub(crate) fn try_take(&self) {
        let mut count = 0u64;
        let part = libc::iovec {
            iov_base: (&raw mut count).cast(),
            iov_len: size_of::<u64>(),
        };
        // SAFETY: `part` names writable memory.
        unsafe { libc::preadv2(self.fd(), &part, 1, -1, libc::RWF_NOWAIT) };
    }
}
