//! What the library needs of Linux.

mod logging;
mod network;
mod open;
mod process;
mod semaphore;
mod sysfs;

use core::ffi::c_int;
use core::mem::MaybeUninit;
use core::time::Duration;
use std::panic::{AssertUnwindSafe, catch_unwind};
pub(crate) use std::sync::MutexGuard;
use std::sync::{PoisonError, TryLockError};
use std::time::Instant;
use std::{io, thread};

pub(crate) use network::{PortClaim, look_up};
pub(crate) use process::{Host, device, idle};
pub(crate) use semaphore::Semaphore;

use crate::abi::EIO;
use crate::error::{Error, Result};

pub(crate) type PthreadMutex = libc::pthread_mutex_t;
pub(crate) type PthreadCond = libc::pthread_cond_t;

/// A lock that outlives a panic, as the driver does.
#[derive(Default)]
pub(crate) struct Mutex<T>(std::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn lock_within(&self, patience: Duration) -> Option<MutexGuard<'_, T>> {
        let start = Instant::now();
        loop {
            match self.0.try_lock() {
                Err(TryLockError::WouldBlock) if start.elapsed() < patience => thread::yield_now(),
                outcome => return outcome.ok(),
            }
        }
    }
}

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

/// While this lives, a request to cancel the thread waits.
pub(crate) struct Uncancellable(c_int);

impl Uncancellable {
    pub(crate) fn begin() -> Self {
        const PTHREAD_CANCEL_DISABLE: c_int = 1;
        let mut old = 0;
        // SAFETY: `old` is writable.
        unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut old) };
        Self(old)
    }
}

impl Drop for Uncancellable {
    fn drop(&mut self) {
        // SAFETY: as above. A deferred request is not acted on here.
        unsafe { pthread_setcancelstate(self.0, &mut self.0) };
    }
}

/// Turns a panic into an error.
#[inline(always)]
pub(crate) fn contain<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Error::PANIC))
}

pub(crate) fn set_errno(errno: c_int) {
    // SAFETY: the location is this thread's own.
    unsafe { *libc::__errno_location() = errno };
}

/// The failure of the system call that was just made.
pub(crate) fn last_error(why: &'static str) -> Error {
    Error::new(
        io::Error::last_os_error().raw_os_error().unwrap_or(EIO),
        why,
    )
}

pub(crate) fn pause(time: Duration) {
    /// A sleep lasts at least about this long.
    const TIMER_SLACK: Duration = Duration::from_micros(50);
    match time {
        Duration::ZERO => {}
        _ if time < TIMER_SLACK => thread::yield_now(),
        _ => thread::sleep(time),
    }
}

/// Waits for a spin lock, whose holder may need this core.
pub(crate) fn relax(tries: u32) {
    match tries {
        ..100 => core::hint::spin_loop(),
        _ => thread::yield_now(),
    }
}

/// The device and the inode of an open file.
pub(crate) fn file_identity(fd: c_int) -> Result<(u64, u64)> {
    let mut status = MaybeUninit::<libc::stat64>::uninit();
    // SAFETY: `status` is writable, and read only once it has been filled.
    match unsafe { (libc::fstat64(fd, status.as_mut_ptr()) == 0).then(|| status.assume_init()) } {
        Some(status) => Ok((status.st_dev, status.st_ino)),
        None => Err(last_error("the file descriptor is not open")),
    }
}
