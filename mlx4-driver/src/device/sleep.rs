//! Sleeping between polls.

use core::time::Duration;

use bareverbs_hal::{Instant, Notifier, Platform};

use crate::hca::Phase;
use crate::owned::Number;
use crate::{CqNumber, Device, Error, Event};

/// How long an event loop may leave a card that cannot interrupt.
const POLLED_INTERVAL: Duration = Duration::from_millis(1);

impl<P: Platform> Device<P> {
    /// What the card's interrupt raises. Any thread can end a [`sleep`](Self::sleep) with it, and
    /// on Linux it has a [descriptor](Notifier::fd). A platform without interrupts has none.
    #[doc(alias = "ibv_create_comp_channel")]
    pub fn notifier(&self) -> Option<&Notifier> {
        self.hca.home.notifier().filter(|_| P::INTERRUPTS)
    }

    /// Does all that [`sleep`](Self::sleep) does before it blocks, for an event loop.
    ///
    /// `until` is what [`poll`](Self::poll) gave. Wait for the [notifier](Self::notifier) until the
    /// time that this gives, which is sooner if there is work, or if the card cannot interrupt.
    #[must_use = "a longer wait may miss work"]
    pub fn arm(&mut self, until: Instant) -> Instant {
        let now = self.now();
        if self.notifier().is_some_and(Notifier::clear) {
            now
        } else if !self.hca.has_interrupts() {
            until.min(now + POLLED_INTERVAL)
        } else if until > now && self.may_sleep(now) {
            until
        } else {
            now
        }
    }

    fn may_sleep(&mut self, now: Instant) -> bool {
        let hca = &mut self.hca;
        (hca.phase() != Phase::Running || hca.arm(now)) && hca.home.sleeper().fall_asleep()
    }

    /// Gives the CPU away until `until` at the latest.
    ///
    /// It ends at an event, at a completion in any queue set, and when the
    /// [notifier](Self::notifier) is raised. Without interrupts it ends within about a millisecond.
    pub fn sleep(&mut self, until: Instant) -> Result<(), Error> {
        let now = self.hca.has_interrupts().then(|| self.now());
        let Some(now) = now.filter(|&now| now < until) else {
            self.hca.platform.pause(until);
            return Ok(());
        };
        match (self.may_sleep(now), self.notifier()) {
            (true, Some(notifier)) => _ = notifier.wait(until),
            // A simulation's time passes only here.
            _ => self.hca.platform.pause(now),
        }
        self.hca.wake_up();
        Ok(())
    }

    /// Polls until there is an event, or `timeout` has passed. A card that has stopped has no
    /// more to come, which is an error.
    pub fn wait_for_event(&mut self, timeout: Duration) -> Result<Option<Event>, Error> {
        let deadline = self.now() + timeout;
        loop {
            let now = self.now();
            let next = self.poll(now);
            match self.next_event() {
                None if self.hca.phase() == Phase::Stopped => {
                    return self.ensure_running().map(|()| None);
                }
                None if now < deadline => self.sleep(next.min(deadline))?,
                event => return Ok(event),
            }
        }
    }

    /// A completion queue's place in a table of [`Profile::completion_queues`](crate::Profile)
    /// entries, to find whose an [`Event::Completion`] is.
    pub fn cq_index(&self, number: CqNumber) -> usize {
        self.hca.position(Number::cq(number))
    }
}
