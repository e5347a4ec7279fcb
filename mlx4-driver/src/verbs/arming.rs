//! Who waits for a CQ's next event. `host-tests/tests/loom.rs` builds this file over loom's atomics.
//!
//! The poller arms a CQ, and so does a device that goes to sleep, perhaps on another core. Whoever
//! first sets a bit here rings the doorbell, and the event clears them all. Every change is one
//! exchange on one byte, so either the event finds a request or the request finds the new sequence.

use super::atomic::AtomicU8;
use super::atomic::Ordering::{AcqRel, Acquire, Relaxed};

/// The card has the CQ, and takes doorbells.
const OPEN: u8 = 1 << 0;
/// Armed for any entry.
const ANY: u8 = 1 << 1;
/// The program wants an event for a solicited entry.
const SOLICITED: u8 = 1 << 2;
/// The program wants an event for any entry.
const EVENT: u8 = 1 << 3;
/// The poller sleeps on its notifier.
const NOTIFY: u8 = 1 << 4;
const REQUESTS: u8 = ANY | SOLICITED | EVENT | NOTIFY;
/// The top two bits count events, which the card wants to hear in the next doorbell.
const SEQUENCE_SHIFT: u32 = 6;

/// Why a CQ is armed.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Purpose {
    /// Only to end the device's sleep.
    Interrupt = ANY,
    Event = ANY | EVENT,
    SolicitedEvent = SOLICITED,
    Notifier = ANY | NOTIFY,
}

/// The requests that an event has answered.
#[derive(Clone, Copy)]
pub(crate) struct Answered(u8);

impl Answered {
    /// An event that nobody asked for is reported too.
    pub(crate) fn is_reported(self) -> bool {
        self.0 & EVENT != 0 || self.0 & ANY == 0 && !self.notifies()
    }

    pub(crate) fn notifies(self) -> bool {
        self.0 & NOTIFY != 0
    }

    /// The entry may not have been solicited. Only the card can tell, if it is asked again.
    pub(crate) fn owes_solicited(self) -> bool {
        self.0 & (ANY | EVENT | SOLICITED) == ANY | SOLICITED
    }
}

#[derive(Default)]
pub(crate) struct Arming(AtomicU8);

impl Arming {
    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.0.load(Acquire) & OPEN != 0
    }

    /// Like [`is_open`](Self::is_open), but orders nothing.
    #[inline]
    pub(crate) fn takes_doorbells(&self) -> bool {
        self.0.load(Relaxed) & OPEN != 0
    }

    #[inline]
    pub(crate) fn is_armed(&self) -> bool {
        self.0.load(Acquire) & (ANY | SOLICITED) != 0
    }

    /// Gives the count of events for a doorbell, if the caller is to ring one.
    pub(crate) fn request(&self, purpose: Purpose) -> Option<u8> {
        let before = self.0.fetch_or(purpose as u8, AcqRel);
        let is_covered = before & (ANY | purpose as u8 & SOLICITED) != 0;
        (before & OPEN != 0 && !is_covered).then_some(before >> SEQUENCE_SHIFT)
    }

    /// Takes in a completion event.
    pub(crate) fn fire(&self) -> Answered {
        let next = |state: u8| Some((state & !REQUESTS).wrapping_add(1 << SEQUENCE_SHIFT));
        let (Ok(before) | Err(before)) = self.0.fetch_update(AcqRel, Acquire, next);
        Answered(before)
    }

    /// Ends the CQ's creation. Requests from before rang no doorbell, so they are answered now.
    pub(crate) fn open(&self, succeeded: bool) -> Option<Answered> {
        let before = self.0.swap(OPEN * u8::from(succeeded), AcqRel);
        let event = EVENT * u8::from(before & SOLICITED != 0);
        (before & REQUESTS != 0).then_some(Answered(before | event))
    }

    pub(crate) fn close(&self) {
        self.0.fetch_and(!OPEN, AcqRel);
    }

    /// Has the notifier raised at the next news from the device, without arming the card.
    pub(crate) fn add_sleeper(&self) {
        self.0.fetch_or(NOTIFY, AcqRel);
    }

    /// Says whether the poller sleeps on its notifier, which the caller then raises.
    pub(crate) fn take_sleeper(&self) -> bool {
        self.0.fetch_and(!NOTIFY, AcqRel) & NOTIFY != 0
    }
}
