//! A completion queue.

use core::fmt;
use core::sync::atomic::Ordering::Acquire;

use bareverbs_hal::{Platform, Shared};

use super::arming::Purpose;
use super::cqe::{CqRing, opcode};
use super::hardware::RingMemory;
use super::signal::CqSignals;
use super::uar::Uar;
use super::wc::Wc;
use super::wqe::Opcode;
use crate::owned::Owned;
use crate::{Capabilities, CqNumber};

/// What an armed completion queue waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Wake {
    /// Any completion entry.
    Any,
    /// A [solicited](crate::queue::Request::solicited) message, or a failure.
    Solicited,
}

impl From<Wake> for Purpose {
    fn from(wake: Wake) -> Self {
        match wake {
            Wake::Any => Self::Event,
            Wake::Solicited => Self::SolicitedEvent,
        }
    }
}

/// A CQ, with a page of doorbells.
///
/// Nothing keeps it from overflowing. If it does, [`Event::CqError`](crate::Event::CqError) says so
/// and the device resets its queue pairs.
#[doc(alias = "ibv_cq")]
#[repr(C)]
pub struct CompletionQueue<P: Platform> {
    // Polls and posts write only these two.
    pub(crate) ring: CqRing,
    pub(crate) uar: Uar<P::Bar>,
    pub(crate) bus: P::Bus,
    pub(crate) signals: Shared<CqSignals>,
    /// The memory of the ring after a resize, and of the one that a resize under way will bring.
    pub(crate) memory: Option<Owned<RingMemory>>,
    pub(crate) next_memory: Option<Owned<RingMemory>>,
    pub(crate) number: CqNumber,
    pub(crate) hardware: Owned<()>,
}

impl<P: Platform> CompletionQueue<P> {
    /// The number by which events name it.
    #[must_use]
    pub fn number(&self) -> CqNumber {
        self.number
    }

    /// How many entries it has room for.
    #[must_use]
    pub fn capacity(&self) -> u32 {
        self.signals.room.load(Acquire)
    }

    /// The most entries that `card` allows.
    #[must_use]
    pub fn limit(card: &Capabilities) -> u32 {
        CqRing::requests_for(card.max_cq_entries.min(CqRing::MOST_ENTRIES))
    }

    /// The next entry, if the card has written one. Hand it to the `complete` of the queue that it
    /// names, which gives the request's id and frees its place.
    #[doc(alias = "ibv_poll_cq")]
    #[inline]
    pub fn poll(&mut self) -> Option<Wc> {
        loop {
            let cqe = self.ring.peek(&self.bus)?;
            if cqe.opcode() != opcode::RESIZE {
                let wc = Wc::new(&cqe, cqe.sr_opcode);
                self.ring.consume(1, &self.bus);
                return Some(wc);
            }
            self.switch_rings();
        }
    }

    /// A quicker [`poll`](Self::poll) for a plain receive, send or write that has succeeded: `take` is
    /// compiled for each. Gives `None` if there is no entry, and false if it is left, because it is of
    /// another kind or `take` has said so.
    #[inline(always)]
    pub fn poll_plain(&mut self, mut take: impl FnMut(&Wc) -> bool) -> Option<bool> {
        const SEND: u8 = opcode::IS_SEND | Opcode::Send as u8;
        const WRITE: u8 = opcode::IS_SEND | Opcode::RdmaWrite as u8;
        let cqe = self.ring.peek(&self.bus)?;
        let is_taken = match cqe.sr_opcode {
            opcode::RECV_SEND => take(&Wc::new(&cqe, opcode::RECV_SEND)),
            SEND => take(&Wc::new(&cqe, SEND)),
            WRITE => take(&Wc::new(&cqe, WRITE)),
            _ => false,
        };
        if is_taken {
            self.ring.consume(1, &self.bus);
        }
        Some(is_taken)
    }

    /// Asks for one [`Event::Completion`](crate::Event::Completion), at once if an entry is waiting.
    /// A queue that is still being created gets it when that ends, with or without an entry.
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&mut self, wake: Wake) {
        self.request(wake.into());
    }

    pub(crate) fn request(&mut self, purpose: Purpose) {
        if let Some(events) = self.signals.arming.request(purpose) {
            let doorbell = self.ring.arm(self.number, events, purpose, &self.bus);
            self.uar.arm_cq(doorbell, &self.bus);
        }
    }

    /// Lets a device that arms the CQ know how far it has been polled.
    #[inline]
    pub(crate) fn publish(&self) {
        if P::INTERRUPTS {
            self.signals.set_consumed(self.ring.cons_index());
        }
    }

    /// Passes a resize marker.
    pub(crate) fn switch_rings(&mut self) {
        let mut next = self.next_memory.take();
        if self.signals.resize_failed.load(Acquire) {
            (self.ring.resized, next) = (None, None);
        }
        self.ring.switch_rings(&self.bus);
        self.memory = next.or(self.memory.take());
    }
}

impl<P: Platform> fmt::Debug for CompletionQueue<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number.fmt(f)
    }
}
