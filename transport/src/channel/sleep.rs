//! Sleeping on a channel, on whichever thread has it.

use core::mem;
use core::time::Duration;

use bareverbs_hal::{Notifier, Platform};

use super::Channel;
use crate::Error;

impl<P: Platform> Channel<P> {
    /// As [`QueueSet::notifier`](crate::QueueSet::notifier).
    pub fn notifier(&mut self) -> Result<&Notifier, Error> {
        self.connection.notifier()
    }

    /// As [`QueueSet::set_notifier`](crate::QueueSet::set_notifier).
    pub fn set_notifier(&mut self, notifier: Notifier) -> Result<(), Error> {
        Ok(self.connection.queues().set_notifier(notifier)?)
    }

    /// Clears the [notifier](Self::notifier), and has it raised when a message, room to send or the
    /// connection's start or end comes. Says whether to wait for that, rather than try again.
    pub fn arm_notifier(&mut self) -> Result<bool, Error> {
        if mem::take(&mut self.has_moved) || !self.connection.arm_notifier()? {
            return Ok(false);
        }
        // The node does not repeat what it said before the channel was armed.
        let has_started = self.message_size == 0 && self.handshake.greeting().is_some();
        let has_ended = self.was_flushed && self.broken.is_none() && self.handshake.has_ended();
        Ok(!has_started && !has_ended)
    }

    /// Sleeps until a call that found nothing, or was busy, is worth repeating, or `timeout` has
    /// passed. It may end sooner, and needs no node at hand.
    pub fn sleep(&mut self, timeout: Duration) -> Result<(), Error> {
        if self.arm_notifier()? {
            let notifier = self.notifier()?;
            notifier.wait(notifier.now() + timeout);
        }
        Ok(())
    }

    /// Gives the program another turn before any sleep, since frames wait here and not in the queue.
    pub(super) fn note_reading(&mut self) {
        self.has_moved = true;
        self.connection.queues().keep_node_awake();
    }
}
