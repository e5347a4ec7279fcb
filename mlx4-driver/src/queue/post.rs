//! Posting: every check that a request must pass, then the ring, then the card.

use bareverbs_hal::{Bus, Platform};

use super::doorbell::Doorbells;
use super::error::Verbs;
use super::operation::Operation;
use super::payload::{Bounds, Data};
use super::ring::wqe::{Control, UNIT};
use super::set::{Pair, Recent};
use super::signal::Phase;
use super::{Payload, PostError, Qp, QueueSet, Request, Safe, Sink, Srq, Verb};
use crate::device::Home;
use crate::memory::Refused;

/// Nothing, or the reason with the payload that was not posted. A refusal changes nothing.
pub type Posted<D> = Result<(), Refused<D, PostError>>;

#[inline(always)]
fn refuse<D>(error: PostError, value: D) -> Posted<D> {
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
        if self.signals.changed.is_empty()
            && let Some(mut queue) = self.send_queue(qp)
            && queue.takes_at_once(&request)
        {
            // SAFETY: just checked; the caller vouches for the memory.
            unsafe { queue.post(request) };
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.post_carefully((qp, request)) }
    }

    /// Every unusual case ends up in one call like this, so that the usual one saves no registers.
    /// The tuple is a copy, which keeps the caller's request out of memory.
    #[cold]
    #[inline(never)]
    unsafe fn post_carefully<O: Operation, D: Data>(
        &mut self,
        (qp, request): (Qp, Request<O, D>),
    ) -> Posted<D> {
        self.listen();
        let Some(mut queue) = self.send_queue(qp) else {
            return refuse(PostError::StaleHandle, request.data);
        };
        if let Err(error) = queue.admit(&request) {
            return refuse(error, request.data);
        }
        // SAFETY: just checked; the caller vouches for the memory.
        unsafe { queue.post(request) };
        Ok(())
    }

    /// Starts posting several requests to `qp` for the price of one doorbell.
    #[inline(always)]
    pub fn batch(&mut self, qp: Qp) -> Result<Batch<'_, P>, PostError> {
        self.listen();
        let queue = self.send_queue(qp).ok_or(PostError::StaleHandle)?;
        Ok(Batch {
            start: queue.pair.send.head,
            queue,
        })
    }

    #[inline(always)]
    fn send_queue(&mut self, qp: Qp) -> Option<SendQueue<'_, P>> {
        let Self {
            queues,
            doorbells,
            bus,
            home,
            recent,
            stopped,
            ..
        } = self;
        let pair = queues.pairs.get_mut(qp.0)?;
        Some(SendQueue {
            forbidden: pair.forbidden,
            pair,
            doorbells,
            bus,
            home,
            recent,
            stopped,
        })
    }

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
    /// Each [`Segment`](super::Segment) is shorter than 2 GiB, and the card may write it until the
    /// receive completes; the caller syncs it where caches are not coherent.
    #[inline(always)]
    pub unsafe fn receive_raw<D: Sink>(&mut self, qp: Qp, id: u64, sink: D) -> Posted<D> {
        if let Some(pair) = self.queues.pairs.get_mut(qp.0)
            && pair.receive.has_quick_room()
            && sink.is_simple_sink()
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
        let Some(pair) = self.queues.pairs.get_mut(qp.0) else {
            return refuse(PostError::StaleHandle, sink);
        };
        if let Err(error) = admit_receive(
            &sink,
            pair.receive.ledger.segments(),
            &self.home,
            &mut self.recent,
        ) {
            return refuse(error, sink);
        }
        if !pair.receive.has_room() {
            return refuse(pair.receive_refusal(self.stopped), sink);
        }
        // SAFETY: checked above; the caller vouches for the memory.
        unsafe { pair.receive.post::<false>(id, sink, &self.bus) };
        Ok(())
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
    #[cold]
    fn receive_refusal(&self, stopped: bool) -> PostError {
        match self.receive.depth {
            0 => PostError::Unsupported(Verb::Receive),
            _ if self.receive.is_open() => PostError::Full,
            _ if stopped => PostError::CardStopped,
            _ => PostError::Closed,
        }
    }

    #[cold]
    #[inline(never)]
    fn start_run(&mut self, stopped: bool, bus: &impl Bus) -> Result<(), PostError> {
        match self.refusal(stopped) {
            Some(error) => Err(error),
            None if self.send.extend(bus) => Ok(()),
            None => Err(PostError::Full),
        }
    }
}

/// One queue pair's send queue, with the parts of the set that posting needs.
struct SendQueue<'a, P: Platform> {
    pair: &'a mut Pair,
    /// A copy, so that a batch tests it once.
    forbidden: Verbs,
    doorbells: &'a mut Doorbells<P::Bar>,
    bus: &'a P::Bus,
    home: &'a Home,
    recent: &'a mut Recent,
    stopped: &'a bool,
}

impl<P: Platform> SendQueue<'_, P> {
    #[inline(always)]
    fn check<O: Operation, D: Data>(&mut self, request: &Request<O, D>) -> Result<(), PostError> {
        let Request {
            operation,
            data,
            verbs,
            ..
        } = request;
        if self.forbidden.meets(*verbs) {
            return Err(PostError::Unsupported(self.forbidden.first_shared(*verbs)));
        }
        let (pair, offset) = (&*self.pair, operation.end());
        let segments = pair
            .send
            .ledger
            .segments()
            .min((O::LONGEST - offset) / UNIT);
        data.check(&Bounds {
            offset,
            stride: pair.send.stride(),
            segments,
            home: self.home,
        })?;
        if D::NEEDS_CARE {
            *self.recent = Recent::NONE;
        }
        // Inline data is shorter than any limit on a message.
        let longest = if D::INLINE {
            u32::MAX
        } else {
            pair.longest_message
        };
        if D::CHECKED {
            operation.check(data, longest)
        } else {
            Ok(())
        }
    }

    #[inline(always)]
    fn takes_at_once<O: Operation, D: Data>(&mut self, request: &Request<O, D>) -> bool {
        self.pair.send.has_run()
            && request.data.is_simple(request.operation.end())
            && self.check(request).is_ok()
    }

    /// Faults of the request come before a full queue, so that only `Full` invites a retry.
    #[inline(always)]
    fn admit<O: Operation, D: Data>(&mut self, request: &Request<O, D>) -> Result<(), PostError> {
        self.check(request)?;
        if self.pair.send.has_run() {
            Ok(())
        } else {
            self.pair.start_run(*self.stopped, self.bus)
        }
    }

    /// # Safety
    ///
    /// The request has been admitted, and its memory is the card's to use.
    #[inline(always)]
    unsafe fn append<O: Operation, D: Data>(&mut self, request: Request<O, D>) {
        // SAFETY: the caller's promise.
        let written = unsafe { self.pair.send.write(request, self.bus) };
        self.pair.send.publish(&written, None, self.bus);
    }

    /// # Safety
    ///
    /// The request's memory is the card's to use.
    #[cold]
    #[inline(never)]
    unsafe fn append_carefully<O: Operation, D: Data>(
        (mut this, request): (Self, Request<O, D>),
    ) -> Posted<D> {
        if let Err(error) = this.admit(&request) {
            return refuse(error, request.data);
        }
        // SAFETY: just checked, and the caller's promise.
        unsafe { this.append(request) };
        Ok(())
    }

    /// Appends a request and tells the card.
    ///
    /// # Safety
    ///
    /// As for [`append`](Self::append).
    #[inline(always)]
    unsafe fn post<O: Operation, D: Data>(&mut self, request: Request<O, D>) {
        let Self {
            pair,
            doorbells,
            bus,
            ..
        } = self;
        let bus = *bus;
        // SAFETY: the caller's promise. The barrier puts the entry before the doorbell or the
        // copy, which is within the limit.
        unsafe {
            let written = pair.send.write(request, bus);
            let has_segments = written.bytes > size_of::<Control>();
            if (D::INLINE || O::READS) && has_segments && written.bytes <= pair.burst_limit as usize
            {
                pair.send.publish(&written, Some(pair.doorbell), bus);
                bus.before_doorbell();
                doorbells.burst(written.spot, written.bytes);
            } else {
                pair.send.publish(&written, None, bus);
                bus.before_doorbell();
                doorbells.send(pair.doorbell);
            }
        }
    }
}

/// Requests for one queue pair that share a doorbell, which rings when this is dropped.
#[must_use = "an empty batch does nothing"]
pub struct Batch<'a, P: Platform> {
    queue: SendQueue<'a, P>,
    start: u32,
}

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
        let queue = &mut self.queue;
        // SAFETY: the caller's promise, and the check.
        unsafe {
            if queue.takes_at_once(&request) {
                queue.append(request);
                return Ok(());
            }
            let copy = SendQueue::<P> {
                pair: queue.pair,
                doorbells: queue.doorbells,
                recent: queue.recent,
                ..*queue
            };
            SendQueue::append_carefully((copy, request))
        }
    }
}

impl<P: Platform> Drop for Batch<'_, P> {
    #[inline(always)]
    fn drop(&mut self) {
        let SendQueue {
            pair,
            doorbells,
            bus,
            ..
        } = &self.queue;
        if pair.send.head != self.start {
            bus.before_doorbell();
            // SAFETY: each entry was vouched for as it was posted.
            unsafe { doorbells.send(pair.doorbell) }
        }
    }
}
