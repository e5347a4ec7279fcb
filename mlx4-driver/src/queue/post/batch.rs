//! Several sends for the price of one doorbell.

use core::ptr::NonNull;
use core::sync::atomic::Ordering::Relaxed;

use bareverbs_hal::{Bus, Platform};

use super::{Posted, Telling};
use crate::queue::hint::QUICK_PATHS;
use crate::queue::operation::Operation;
use crate::queue::ring::Place;
use crate::queue::set::Pair;
use crate::queue::{Payload, PostError, Qp, QueueSet, Request, Safe};

impl<P: Platform> QueueSet<P> {
    /// Starts posting several requests to `qp` for the price of one doorbell.
    #[inline(always)]
    pub fn batch(&mut self, qp: Qp) -> Result<Batch<'_, P>, PostError> {
        self.signals.posting.begin_in(qp.0);
        self.listen();
        let pair = self.queues.pairs.get_mut(qp.0);
        let Some(pair) = pair else {
            self.signals.posting.end();
            return Err(PostError::StaleHandle);
        };
        Ok(Batch {
            start: pair.send.head,
            next: pair.send.next_place(),
            pair: pair.into(),
            set: self,
        })
    }
}

/// Requests for one queue pair that share a doorbell, which rings when this is dropped.
#[must_use = "an empty batch does nothing"]
pub struct Batch<'a, P: Platform> {
    set: &'a mut QueueSet<P>,
    /// In the set's table, and found again whenever the set has used that.
    pair: NonNull<Pair>,
    start: u32,
    /// What the ring would work out, kept in registers instead.
    next: Place,
}

// SAFETY: `pair` is a part of the set.
unsafe impl<P: Platform> Send for Batch<'_, P> {}

impl<P: Platform> Batch<'_, P> {
    /// Adds a request, as [`QueueSet::post`] does. The card may start on it at once.
    #[inline(always)]
    pub fn post<O: Operation + Safe, D: Payload + Safe>(
        &mut self,
        request: Request<O, D>,
    ) -> Posted<D> {
        // SAFETY: a safe payload is copied, or owned by the set until the card is done with it.
        unsafe { self.post_raw(request) }
    }

    /// Adds a request, as [`QueueSet::post_raw`] does.
    ///
    /// # Safety
    ///
    /// As for that method.
    #[inline(always)]
    pub unsafe fn post_raw<O: Operation, D: Payload>(
        &mut self,
        request: Request<O, D>,
    ) -> Posted<D> {
        let set = &mut *self.set;
        // SAFETY: the caller vouches for the memory. Only a poll removes a queue pair, and `next`
        // follows the ring.
        unsafe {
            let pair = self.pair.as_mut();
            if QUICK_PATHS
                && pair.suits(&request, &mut set.recent)
                && pair.send.has_run(self.next.count)
            {
                let written = pair.send.write(self.next, request, &set.bus);
                pair.send.publish(&written, None, &set.bus);
                pair.send.advance(&mut self.next);
                return Ok(());
            }
            let handle = pair.handle.bare();
            let posted = set.post_carefully(handle, request, Telling::Later);
            let pair = set.queues.pairs.at_offset(handle.offset);
            (self.next, self.pair) = (pair.send.next_place(), pair.into());
            posted
        }
    }
}

impl<P: Platform> Drop for Batch<'_, P> {
    #[inline(always)]
    fn drop(&mut self) {
        // The card may have failed meanwhile, and be in its reset.
        if self.next.count != self.start && self.set.signals.opened.load(Relaxed) {
            self.set.bus.before_doorbell();
            // SAFETY: the queue pair is still there, and each entry was vouched for as it was posted.
            unsafe { self.set.doorbells.send(self.pair.as_ref().doorbell) }
        }
        self.set.signals.posting.end();
    }
}
