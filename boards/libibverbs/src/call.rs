//! What surrounds each call from C: no panic gets out, the thread cannot be cancelled half-way, and
//! a failure is logged and put in `errno`.
//!
//! A call that may block is `extern "C-unwind"`, so that its thread can be cancelled. It waits in
//! [`EventQueue::wait`](crate::events::EventQueue::wait), outside these functions, and holds
//! nothing meanwhile that needs dropping.

use core::ffi::c_int;
use core::ptr;

use crate::abi::{EAGAIN, EINTR};
use crate::error::{Error, Result};
use crate::sys;

/// Runs `body`, and leaves its failure to the caller.
pub(crate) fn guarded<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    let _whole = sys::Uncancellable::begin();
    sys::contain(body)
}

/// Logs why the call `name` failed, and sets and gives `errno`.
#[cold]
pub(crate) fn fail(name: &str, error: Error) -> c_int {
    if !matches!(error.errno, EAGAIN | EINTR) {
        let _whole = sys::Uncancellable::begin();
        log::info!("{name} failed: {error}");
    }
    sys::set_errno(error.errno);
    error.errno
}

/// A call that returns `failed` if it fails.
pub(crate) fn or<T>(failed: T, name: &str, body: impl FnOnce() -> Result<T>) -> T {
    let outcome = guarded(body).map_err(|error| fail(name, error));
    outcome.unwrap_or(failed)
}

/// A call that returns 0 or the value of `errno`.
pub(crate) fn errno(name: &str, body: impl FnOnce() -> Result<()>) -> c_int {
    guarded(body).map_or_else(|error| fail(name, error), |()| 0)
}

/// A call that returns 0 or -1.
pub(crate) fn minus_one(name: &str, body: impl FnOnce() -> Result<()>) -> c_int {
    or(-1, name, || body().map(|()| 0))
}

/// A call that returns an object or null.
pub(crate) fn pointer<T>(name: &str, body: impl FnOnce() -> Result<*mut T>) -> *mut T {
    or(ptr::null_mut(), name, body)
}

const NULL: Error = Error::invalid("an argument is null");

/// An argument that C passes by address.
///
/// # Safety
///
/// It is null, or good for the call.
pub(crate) unsafe fn input<'a, T>(argument: *const T) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { argument.as_ref() }.ok_or(NULL)
}

/// Stores a result where C has asked for it.
///
/// # Safety
///
/// `place` is null, or writable.
pub(crate) unsafe fn output<T>(place: *mut T, value: T) -> Result<()> {
    let place = ptr::NonNull::new(place).ok_or(NULL)?;
    // SAFETY: the caller's promise.
    unsafe { place.write(value) };
    Ok(())
}
