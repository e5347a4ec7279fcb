//! Posting receives, to a queue pair's own queue or to a shared one.

use bareverbs_hal::Platform;

use super::{Posted, refuse};
use crate::owned::Home;
use crate::queue::hint::{QUICK_PATHS, usually};
use crate::queue::options::Service;
use crate::queue::payload::{Bounds, Data};
use crate::queue::set::{Pair, Recent};
use crate::queue::signal::Phase;
use crate::queue::{GRH_LEN, PostError, Qp, QueueSet, Safe, Sink, Srq, Verb};

impl<P: Platform> QueueSet<P> {
    /// Offers the whole capacity of `sink` for the next message, which completes with `id`.
    ///
    /// Receives can be posted from the moment a queue pair is created. One that is posted after
    /// the device has closed the queue pair, but before the set has been polled, may be taken and
    /// then flushed.
    #[inline(always)]
    pub fn receive<D: Sink + Safe>(&mut self, qp: Qp, id: u64, sink: D) -> Posted<D> {
        // SAFETY: the set owns the buffers until the card is done with them.
        unsafe { self.receive_raw(qp, id, sink) }
    }

    /// Like [`receive`](Self::receive), for raw segments too.
    ///
    /// # Safety
    ///
    /// Each [`Segment`](crate::queue::Segment) is shorter than 2 GiB, and the card may write it until the
    /// receive completes; the caller syncs it where caches are not coherent.
    #[inline(always)]
    pub unsafe fn receive_raw<D: Sink>(&mut self, qp: Qp, id: u64, sink: D) -> Posted<D> {
        if QUICK_PATHS
            && let Some(pair) = self.queues.pairs.get_mut(qp.0)
            && usually(pair.receive.has_quick_room())
            && usually(sink.is_simple_sink())
            && admit_receive(
                &sink,
                pair.receive.ledger.segments(),
                &self.home,
                &mut self.recent,
            )
            .is_ok()
        {
            // SAFETY: just checked; the caller vouches for the memory.
            unsafe { pair.receive.post::<true>(id, sink, &self.bus) };
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.receive_carefully((qp, id, sink)) }
    }

    #[cold]
    #[inline(never)]
    unsafe fn receive_carefully<D: Sink>(&mut self, (qp, id, sink): (Qp, u64, D)) -> Posted<D> {
        self.listen();
        let error = match self.queues.pairs.get_mut(qp.0) {
            None => PostError::StaleHandle,
            Some(pair) => {
                let segments = pair.receive.ledger.segments();
                match admit_receive(&sink, segments, &self.home, &mut self.recent) {
                    Err(error) => error,
                    // No datagram would ever fit.
                    Ok(()) if pair.takes_datagrams() && sink.room() < GRH_LEN as u64 => {
                        let needed = GRH_LEN as u32;
                        PostError::BufferTooShort { needed }
                    }
                    Ok(()) if !pair.receive.has_room() => pair.receive_refusal(self.stopped),
                    Ok(()) => {
                        // SAFETY: just checked; the caller vouches for the memory.
                        unsafe { pair.receive.post::<false>(id, sink, &self.bus) };
                        return Ok(());
                    }
                }
            }
        };
        refuse(error, sink)
    }

    /// Like [`receive`](Self::receive), on a shared receive queue.
    #[inline]
    pub fn receive_shared<D: Sink + Safe>(&mut self, srq: Srq, id: u64, sink: D) -> Posted<D> {
        // SAFETY: the set owns the buffers until the card is done with them.
        unsafe { self.receive_shared_raw(srq, id, sink) }
    }

    /// Like [`receive_raw`](Self::receive_raw), on a shared receive queue.
    ///
    /// # Safety
    ///
    /// As for `receive_raw`.
    #[inline]
    pub unsafe fn receive_shared_raw<D: Sink>(&mut self, srq: Srq, id: u64, sink: D) -> Posted<D> {
        self.listen();
        let Some(queue) = self.queues.shared.get_mut(srq.0) else {
            return refuse(PostError::StaleHandle, sink);
        };
        let admitted = match queue.phase {
            Phase::Receiving => admit_receive(
                &sink,
                queue.ring.ledger.segments(),
                &self.home,
                &mut self.recent,
            ),
            _ if self.stopped => Err(PostError::CardStopped),
            _ => Err(PostError::Closed),
        };
        if let Err(error) = admitted {
            return refuse(error, sink);
        }
        if queue.ring.outstanding == queue.ring.depth {
            return refuse(PostError::Full, sink);
        }
        // SAFETY: checked above; the caller vouches for the memory.
        unsafe { queue.ring.post(id, sink, &self.bus) };
        Ok(())
    }
}

#[inline(always)]
fn admit_receive<D: Sink>(
    sink: &D,
    segments: usize,
    home: &Home,
    recent: &mut Recent,
) -> Result<(), PostError> {
    if D::NEEDS_CARE {
        *recent = Recent::NONE;
    }
    sink.check(&Bounds {
        offset: 0,
        stride: 0,
        segments,
        home,
    })
}

impl Pair {
    fn takes_datagrams(&self) -> bool {
        self.service == Service::Datagram && self.shared.is_none()
    }

    #[cold]
    fn receive_refusal(&self, stopped: bool) -> PostError {
        match self.receive.depth {
            0 => PostError::Unsupported(Verb::Receive),
            _ if self.receive.is_open() => PostError::Full,
            _ if stopped => PostError::CardStopped,
            _ => PostError::Closed,
        }
    }
}
