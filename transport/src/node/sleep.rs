//! Sleeping between polls.

use bareverbs_hal::{Instant, Notifier, Platform};

use super::Node;
use crate::Error;

impl<P: Platform> Node<P> {
    /// Gives the CPU away between polls, until `until` at the latest.
    ///
    /// It ends when the node has work, when any of its connections or queue sets has a completion,
    /// and when its [notifier](Self::notifier) is raised. Without interrupts it ends within about a
    /// millisecond.
    #[doc(alias = "ibv_get_cq_event")]
    pub fn sleep(&mut self, until: Instant) -> Result<(), Error> {
        let until = self.next_turn(until);
        Ok(self.device.sleep(until)?)
    }

    /// What the card's interrupt raises. Any thread can end a [`sleep`](Self::sleep) with it, and
    /// on Linux it has a [descriptor](Notifier::fd). A platform without interrupts has none.
    #[doc(alias("ibv_create_comp_channel", "async_fd"))]
    pub fn notifier(&self) -> Option<&Notifier> {
        self.device.notifier()
    }

    /// Does all that [`sleep`](Self::sleep) does before it blocks, for an event loop.
    ///
    /// `until` is what [`poll`](Self::poll) gave. Wait for the [notifier](Self::notifier) until the
    /// time that this gives, which is sooner if there is work, or if the card cannot interrupt.
    #[must_use = "a longer wait may miss work"]
    pub fn arm(&mut self, until: Instant) -> Instant {
        let until = self.next_turn(until);
        self.device.arm(until)
    }

    /// `until`, unless a call since the last poll has left work for the next.
    fn next_turn(&mut self, until: Instant) -> Instant {
        self.mads.arm();
        match self.is_marked() || self.owes_turn {
            true => self.now,
            false => until,
        }
    }
}
