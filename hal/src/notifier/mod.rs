//! What a sleeper waits on, and an interrupt or another thread raises.

#[cfg(all(feature = "std", target_os = "linux"))]
mod event_fd;
mod flag;

use core::fmt;
use core::task::{Context, Poll};
#[cfg(all(feature = "std", target_os = "linux"))]
use std::os::fd::BorrowedFd;
#[cfg(feature = "std")]
use std::sync::Arc;

#[cfg(all(feature = "std", target_os = "linux"))]
pub use self::event_fd::EventFd;
pub use self::flag::Flag;
use crate::{Error, Instant};

/// A platform's side of a [`Notifier`], which documents each method.
pub trait Notify: Send + Sync + 'static {
    /// See [`Notifier::notify`].
    fn notify(&self);

    /// See [`Notifier::clear`].
    fn clear(&self) -> bool;

    /// See [`Notifier::wait`].
    fn wait(&self, until: Instant) -> bool;

    /// See [`Notifier::poll_wait`].
    fn poll_wait(&self, context: &mut Context<'_>) -> Poll<()>;

    /// See [`Notifier::now`].
    fn now(&self) -> Instant;

    /// See [`Notifier::another`].
    fn another(&self) -> Result<Notifier, Error> {
        Err(Error::NoNotifier)
    }

    /// See [`Notifier::fd`].
    #[cfg(all(feature = "std", target_os = "linux"))]
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

/// Wakes one sleeper. It stays raised until that clears it, so a notification is never too early.
///
/// Clones are the same notifier. Any number may notify, but only one thread or task should wait.
#[derive(Clone)]
pub struct Notifier(Handle);

#[derive(Clone)]
enum Handle {
    Static(&'static dyn Notify),
    #[cfg(feature = "std")]
    Counted(Arc<dyn Notify>),
}

impl Notifier {
    /// A notifier that lives in a `static`.
    pub const fn from_static(notify: &'static dyn Notify) -> Self {
        Self(Handle::Static(notify))
    }

    /// A notifier that lives until its last clone is dropped.
    #[cfg(feature = "std")]
    pub fn from_arc(notify: Arc<dyn Notify>) -> Self {
        Self(Handle::Counted(notify))
    }

    fn get(&self) -> &dyn Notify {
        match &self.0 {
            Handle::Static(notify) => *notify,
            #[cfg(feature = "std")]
            Handle::Counted(notify) => &**notify,
        }
    }

    /// Raises it, from any thread or interrupt handler. Whoever clears it sees all that came before.
    pub fn notify(&self) {
        self.get().notify();
    }

    /// Lowers it, and says whether it was raised.
    pub fn clear(&self) -> bool {
        self.get().clear()
    }

    /// Sleeps until it is raised or `until`, and then [clears](Self::clear) it. It may return sooner,
    /// as on a signal.
    pub fn wait(&self, until: Instant) -> bool {
        self.get().wait(until)
    }

    /// Clears it if it is raised, and otherwise has the task woken when it is.
    pub fn poll_wait(&self, context: &mut Context<'_>) -> Poll<()> {
        self.get().poll_wait(context)
    }

    /// The platform's clock, for a thread that has nothing else of it.
    pub fn now(&self) -> Instant {
        self.get().now()
    }

    /// A new notifier of the same kind, which no interrupt raises.
    pub fn another(&self) -> Result<Self, Error> {
        self.get().another()
    }

    /// A descriptor that is readable while it is raised, for `epoll` and its kin. Do not read it:
    /// [`clear`](Self::clear) does.
    #[cfg(all(feature = "std", target_os = "linux"))]
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.get().fd()
    }
}

impl fmt::Debug for Notifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Notifier").finish_non_exhaustive()
    }
}
