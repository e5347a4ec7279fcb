//! Keeps signal handlers and cancellation away from a thread that holds the cards.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

/// While this lives, signals for this thread wait, and so does a request to cancel it. A thread that
/// it starts meanwhile never takes signals.
pub struct Undisturbed {
    signals: libc::sigset_t,
    cancellation: libc::c_int,
    _on_this_thread: PhantomData<*const ()>,
}

const CANCEL_DISABLE: libc::c_int = if cfg!(target_vendor = "apple") { 0 } else { 1 };

unsafe extern "C" {
    fn pthread_setcancelstate(state: libc::c_int, old: *mut libc::c_int) -> libc::c_int;
}

impl Undisturbed {
    /// Begins it for the calling thread.
    pub fn begin() -> Self {
        let (mut all, mut signals) = (MaybeUninit::uninit(), MaybeUninit::zeroed());
        let mut cancellation = 0;
        // SAFETY: each set is filled before it is read.
        unsafe {
            pthread_setcancelstate(CANCEL_DISABLE, &mut cancellation);
            libc::sigfillset(all.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), signals.as_mut_ptr());
            Self {
                signals: signals.assume_init(),
                cancellation,
                _on_this_thread: PhantomData,
            }
        }
    }
}

impl Drop for Undisturbed {
    fn drop(&mut self) {
        // SAFETY: these are what the thread had. A deferred request is not acted on here.
        unsafe {
            libc::pthread_sigmask(libc::SIG_SETMASK, &self.signals, std::ptr::null_mut());
            pthread_setcancelstate(self.cancellation, &mut self.cancellation);
        }
    }
}
