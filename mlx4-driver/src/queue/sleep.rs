//! Sleeping on one queue set, on whichever thread has it.

use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use bareverbs_hal::{Notifier, Platform, Shared};

use super::{QueueSet, Wake};
use crate::Error;
use crate::event::EventRing;
use crate::verbs::arming::Purpose;
use crate::verbs::signal::CqSignals;

/// An EQ that serves one set, whose poller reads it in the device's stead.
pub(crate) struct OwnEq<P: Platform> {
    pub(crate) ring: EventRing<P>,
    /// SW2HW_EQ has ended, and what it scribbled on the ring has been cleared.
    pub(crate) is_ready: bool,
}

/// Raises a set's notifier if that is armed, for news from a layer above.
#[doc(hidden)]
pub struct SetWaker(Shared<CqSignals>);

impl SetWaker {
    pub fn wake(&self) {
        self.0.wake();
    }
}

impl<P: Platform> QueueSet<P> {
    /// Asks for one [`Event::Completion`](crate::Event::Completion), at once if an entry is waiting.
    ///
    /// A set that is still being created gets its event when that ends, with or without an entry.
    /// Completions that the set makes itself, for a destroyed queue or a stopped card, raise none.
    /// A set with [an interrupt of its own](super::SetOptions::own_interrupt) raises its notifier instead.
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&mut self, wake: Wake) {
        self.request(wake.into());
    }

    fn request(&mut self, purpose: Purpose) {
        let Some(eq) = self.own_eq.as_deref_mut().filter(|_| P::INTERRUPTS) else {
            return self.cq.request(purpose);
        };
        let signals = &self.cq.signals;
        if !signals.arming.is_open() {
            // The ring is not yet ours to read, so the poller comes back once it is.
            signals.arming.add_sleeper();
            if !signals.arming.is_open() {
                return;
            }
        }
        if !core::mem::replace(&mut eq.is_ready, true) {
            eq.ring.clear();
        }
        // The CQ is armed once at a time.
        if eq.ring.next().is_some() {
            signals.arming.fire();
        }
        self.cq.request(purpose);
        eq.ring.arm();
    }

    /// Whether a completion ends the [sleep](crate::Device::sleep) of the set's device, as it does
    /// unless this says otherwise. Turn it off for a set that only another thread polls.
    pub fn wake_node(&mut self, wakes: bool) {
        let wakes = wakes && self.own_eq.is_none();
        if !self.cq.signals.wakes_device.swap(wakes, Relaxed) && wakes {
            // The device takes the set up again at its event.
            self.request(Purpose::Interrupt);
        }
    }

    /// What a completion raises after [`arm_notifier`](Self::arm_notifier). The first call makes it.
    ///
    /// The device's poll passes the card's event on, unless the set has
    /// [an interrupt of its own](super::SetOptions::own_interrupt).
    #[doc(alias = "ibv_create_comp_channel")]
    pub fn notifier(&mut self) -> Result<&Notifier, Error> {
        let none = bareverbs_hal::Error::NoNotifier;
        if self.cq.signals.notifier().is_none() {
            self.set_notifier(self.home.notifier().ok_or(none)?.another()?)?;
        }
        Ok(self.cq.signals.notifier().ok_or(none)?)
    }

    /// Gives the set its notifier, unless it has one: that of another set, so that one thread can
    /// wait for both, or one of the firmware's own.
    pub fn set_notifier(&mut self, notifier: Notifier) -> Result<(), Error> {
        // SAFETY: only a set gives its CQ a notifier, and it is borrowed exclusively.
        match unsafe { self.cq.signals.set_notifier(notifier) } {
            true => Ok(()),
            false => Err(Error::Invalid("the queue set has a notifier already")),
        }
    }

    /// Clears the [notifier](Self::notifier) and has the next completion raise it. Says whether to
    /// wait for that: if not, it had been raised or there is something to poll.
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm_notifier(&mut self) -> Result<bool, Error> {
        Ok(!self.notifier()?.clear() && self.may_sleep())
    }

    fn may_sleep(&mut self) -> bool {
        if self.cq.ring.peek(&self.cq.bus).is_some() {
            return false;
        }
        self.request(Purpose::Notifier);
        // The device does not repeat what it announced before that.
        self.tidy();
        self.cq.ring.peek(&self.cq.bus).is_none() && self.draining.is_none()
    }

    /// Sleeps until there is something to poll, its [notifier](Self::notifier) is raised, or
    /// `timeout` has passed. It may end sooner, and needs no device at hand.
    #[doc(alias = "ibv_get_cq_event")]
    pub fn sleep(&mut self, timeout: Duration) -> Result<(), Error> {
        self.notifier()?;
        if self.may_sleep() {
            let notifier = self.notifier()?;
            notifier.wait(notifier.now() + timeout);
        }
        Ok(())
    }

    #[doc(hidden)]
    pub fn waker(&self) -> SetWaker {
        SetWaker(self.cq.signals.clone())
    }

    /// Keeps the device from its next sleep, because the poller has more to hand out than the
    /// completion queue shows.
    #[doc(hidden)]
    pub fn keep_node_awake(&self) {
        let signals = &self.cq.signals;
        if P::INTERRUPTS && signals.wakes_device() {
            signals.note_busy();
            // Otherwise the device looks at the set anyway.
            if (signals.arming.is_armed() || !signals.arming.is_open())
                && self.home.sleeper().ask_for_turn()
                && let Some(notifier) = self.home.notifier()
            {
                notifier.notify();
            }
        }
    }
}
