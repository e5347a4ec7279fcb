//! Posting: every check that a request must pass, then the ring, then the card.

mod batch;
mod careful;
mod receive;

use core::hint::cold_path;

use bareverbs_hal::{Bar, Bus, Platform};

use super::doorbell::Doorbells;
use super::handle::Handle;
use super::hint::{QUICK_PATHS, usually};
use super::operation::Operation;
use super::payload::{Bounds, Data};
use super::ring::Written;
use super::ring::wqe::{Control, UNIT};
use super::set::{Pair, Recent};
use super::{Payload, PostError, Qp, QueueSet, Request, Safe};
use crate::Refused;

pub use self::batch::Batch;

/// Nothing, or the reason with the payload that was not posted. A refusal changes nothing.
pub type Posted<D> = Result<(), Refused<D, PostError>>;

#[inline(always)]
fn refuse<D>(error: PostError, value: D) -> Posted<D> {
    cold_path();
    Err(Refused { error, value })
}

impl<P: Platform> QueueSet<P> {
    /// Posts one request and tells the card. Its buffers come back from [`poll`](Self::poll).
    ///
    /// A short inline request or read is copied straight to the card by BlueFlame.
    #[inline(always)]
    pub fn post<O: Operation + Safe, D: Payload + Safe>(
        &mut self,
        qp: Qp,
        request: Request<O, D>,
    ) -> Posted<D> {
        // SAFETY: a safe payload is copied, or owned by the set until the card is done with it.
        unsafe { self.post_raw(qp, request) }
    }

    /// Like [`post`](Self::post), for any request.
    ///
    /// # Safety
    ///
    /// Each [`Segment`](super::Segment) is shorter than 2 GiB. Until the request completes, the
    /// card may read it, and write it for a read or an atomic; the caller also syncs it where
    /// caches are not coherent. Nothing relies on a key that the request invalidates.
    #[inline(always)]
    pub unsafe fn post_raw<O: Operation, D: Payload>(
        &mut self,
        qp: Qp,
        request: Request<O, D>,
    ) -> Posted<D> {
        let mut handle = if QUICK_PATHS { Handle::NONE } else { qp.0 }.bare();
        if QUICK_PATHS && let Some(pair) = self.queues.pairs.get_mut(qp.0) {
            let (signals, place) = (&*self.signals, pair.send.next_place());
            signals.posting.begin_at(place.address());
            if usually(signals.changed.is_empty())
                && pair.suits(&request, &mut self.recent)
                && pair.send.has_run(place.count)
            {
                let telling = Telling::at_once::<O, D>();
                pair.send.claim(place);
                // SAFETY: just checked; the caller vouches for the memory.
                unsafe {
                    let written = pair.send.write(place, request, &self.bus);
                    pair.announce(&written, telling, &mut self.doorbells, &self.bus);
                }
                return Ok(());
            }
            // The same as `qp`, which then need not be kept in registers.
            handle = pair.handle.bare();
        }
        // SAFETY: the caller's promise.
        unsafe { self.post_carefully(handle, request, Telling::at_once::<O, D>()) }
    }
}

/// How the card hears of a request.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Telling {
    /// By the doorbell of its batch.
    Later,
    Doorbell,
    /// By BlueFlame if it is short enough.
    Burst,
}

impl Telling {
    #[inline(always)]
    const fn at_once<O: Operation, D: Data>() -> Self {
        if D::INLINE || O::READS {
            Self::Burst
        } else {
            Self::Doorbell
        }
    }
}

impl Pair {
    /// Whether the request is in order, and of the commonest shape.
    #[inline(always)]
    fn suits<O: Operation, D: Data>(&self, request: &Request<O, D>, recent: &mut Recent) -> bool {
        let (operation, data) = (&request.operation, &request.data);
        usually(data.is_simple(operation.end()))
            && !self.forbidden.meets(request.verbs)
            && self.check(operation, data, recent).is_ok()
    }

    #[inline(always)]
    fn check<O: Operation, D: Data>(
        &self,
        operation: &O,
        data: &D,
        recent: &mut Recent,
    ) -> Result<(), PostError> {
        let offset = operation.end();
        data.check(&Bounds {
            offset,
            stride: self.send.stride(),
            segments: self
                .send
                .ledger
                .segments()
                .min((O::LONGEST - offset) / UNIT),
            home: &self.home,
        })?;
        if D::NEEDS_CARE {
            *recent = Recent::NONE;
        }
        let source = operation.port_and_domain();
        if source.is_some_and(|source| source != self.port_and_domain) {
            return Err(PostError::ForeignDestination);
        }
        // Inline data is shorter than any limit but an MTU.
        let longest = if D::INLINE && source.is_none() {
            u32::MAX
        } else {
            self.longest_message
        };
        if D::CHECKED {
            operation.check(data, longest)
        } else {
            Ok(())
        }
    }

    /// Publishes an entry, and rings the doorbell or copies it to the card.
    ///
    /// # Safety
    ///
    /// The entry is sound.
    #[inline(always)]
    unsafe fn announce(
        &mut self,
        written: &Written,
        telling: Telling,
        doorbells: &mut Doorbells<impl Bar>,
        bus: &impl Bus,
    ) {
        let has_segments = written.bytes > size_of::<Control>();
        // SAFETY: the caller's promise. The barrier puts the entry before the doorbell or the
        // copy, which is within the limit.
        unsafe {
            if telling == Telling::Burst
                && has_segments
                && written.bytes <= self.burst_limit as usize
            {
                self.send.publish(written, Some(self.doorbell), bus);
                bus.before_doorbell();
                return doorbells.burst(written.spot, written.bytes);
            }
            self.send.publish(written, None, bus);
            if telling != Telling::Later {
                bus.before_doorbell();
                doorbells.send(self.doorbell);
            }
        }
    }
}
