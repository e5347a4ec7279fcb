//! The receipt for queued commands.

use core::sync::atomic::Ordering;
use core::task::{Poll, ready};
use core::{fmt, mem};

use bareverbs_hal::Platform;

use super::OperationQueue;
use crate::cmd::Reply;
use crate::owned::Home;
use crate::verbs::handle::{Qp, Srq};
use crate::verbs::{CompletionQueue, SharedReceiveQueue};
use crate::{Buffer, Error, Exposed, FastRegion, Region, Window};

/// A claim on the outcome that one slot of the operation queue will hold.
pub(crate) struct Ticket {
    pub(super) home: Home,
    pub(super) slot: u16,
    /// Never zero, which marks a slot that nobody waits on.
    pub(super) serial: u32,
    /// How often the queue had discarded its outcomes.
    pub(super) epoch: u32,
    /// That of its batch's last operation.
    pub(super) count: u64,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        // If the slot has moved on to another ticket there is nothing to give up.
        let claim = &self.home.claims()[usize::from(self.slot)];
        let _ = claim.compare_exchange(self.serial, 0, Ordering::Relaxed, Ordering::Relaxed);
    }
}

/// A value that is safe to use before its commands have run; see [`Pending::into_parts`].
pub trait Provisional {}

impl<P: Platform> Provisional for CompletionQueue<P> {}
impl<P: Platform> Provisional for SharedReceiveQueue<P> {}
impl Provisional for Qp {}
impl Provisional for Srq {}
/// Before its registration has run, its key opens nothing.
impl Provisional for Region {}
/// It is reached only by copy, whether or not the card has its key yet.
impl<P: Platform> Provisional for Exposed<P> {}
/// Before it has been created, a registration only fails.
impl<P: Platform> Provisional for FastRegion<P> {}
/// Before it has been created, a bind only fails.
impl Provisional for Window {}
/// Before its registration has run, a request with it only fails.
impl Provisional for Buffer {}

enum Value<T> {
    Known(T),
    InReply(fn(&Reply) -> Result<T, Error>),
    Failed(Error),
    Taken,
}

/// An operation whose firmware commands are queued, and the value it yields if they succeed.
///
/// [`Device::check`](crate::Device::check) looks at it and [`Device::wait`](crate::Device::wait)
/// waits for it. Dropping it loses nothing: the commands still run, and whatever they created is
/// destroyed again.
#[must_use = "the operation may fail, and only `Device::check` or `Device::wait` tells"]
pub struct Pending<T> {
    pub(crate) ticket: Option<Ticket>,
    value: Value<T>,
}

impl<T> Pending<T> {
    /// An operation that needed no command.
    pub fn ready(value: T) -> Self {
        Self {
            ticket: None,
            value: Value::Known(value),
        }
    }

    /// Separates the value from the news of success, so that dependent operations can be queued
    /// at once: commands run in order. Fails only if the value has been taken.
    pub fn into_parts(self) -> Result<(Pending<()>, T), Error>
    where
        T: Provisional,
    {
        match self.value {
            Value::Known(value) => Ok((Pending::new(self.ticket), value)),
            Value::Failed(error) => Err(error),
            Value::InReply(_) | Value::Taken => Err(Error::AlreadyTaken),
        }
    }

    /// The outcome, if the commands in `queue` have come to one.
    #[inline]
    pub(crate) fn check(&mut self, queue: &mut OperationQueue) -> Poll<Result<T, Error>> {
        match &self.ticket {
            Some(ticket) if queue.is_running(ticket) => Poll::Pending,
            _ => self.collect(queue),
        }
    }

    fn collect(&mut self, queue: &mut OperationQueue) -> Poll<Result<T, Error>> {
        let outcome = ready!(queue.outcome(&mut self.ticket));
        let reply = outcome.inspect_err(|_| {
            // After a visit to the wrong device, the operation is still under way.
            if self.ticket.is_none() {
                self.value = Value::Taken;
            }
        })?;
        Poll::Ready(match mem::replace(&mut self.value, Value::Taken) {
            Value::Known(value) => Ok(value),
            Value::InReply(decode) => decode(reply),
            Value::Failed(error) => Err(error),
            Value::Taken => Err(Error::AlreadyTaken),
        })
    }
}

impl Pending<()> {
    pub(super) fn new(ticket: Option<Ticket>) -> Self {
        Self {
            ticket,
            value: Value::Known(()),
        }
    }

    /// An operation that needed no command, and may have failed.
    pub(crate) fn ended(outcome: Result<(), Error>) -> Self {
        Self {
            ticket: None,
            value: outcome.map_or_else(Value::Failed, Value::Known),
        }
    }

    /// Yields `value` on success, and drops it on failure.
    pub fn with<T>(self, value: T) -> Pending<T> {
        Pending {
            ticket: self.ticket,
            value: Value::Known(value),
        }
    }

    /// Yields what `decode` makes of the last command's output mailbox.
    pub(crate) fn decode<T>(self, decode: fn(&Reply) -> Result<T, Error>) -> Pending<T> {
        Pending {
            ticket: self.ticket,
            value: Value::InReply(decode),
        }
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}
