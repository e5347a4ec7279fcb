//! Posting receives, to a queue pair's own queue or to a shared one.
//!
//! This is the only way to either. A [`Safe`] sink is owned by the set until the card is done with
//! it; any other comes through an `unsafe` method.

use bareverbs_hal::Platform;

use super::options::Service;
use super::payload::{Element, check_list, is_ours, total_capacity};
use super::post_send::refuse;
use super::set::QueuePair;
use super::signal::Phase;
use super::wqe::LONGEST_SEGMENT;
use super::{GRH_LEN, PostError, Posted, Qp, QueueSet, Safe, Sink, Srq, Verb};
use crate::owned::Home;

impl<P: Platform> QueueSet<P> {
    /// Offers the whole capacity of `sink` for the next message, which completes with `id`.
    ///
    /// Receives can be posted from the moment a queue pair is created. One that is posted after
    /// the device has closed the queue pair, but before the set has been polled, may be taken and
    /// then flushed.
    #[doc(alias = "ibv_post_recv")]
    #[inline]
    pub fn receive<D: Sink + Safe>(&mut self, qp: Qp, id: u64, sink: D) -> Posted<D> {
        self.post_recv(qp, id, sink)
    }

    /// Like [`receive`](Self::receive), for raw segments too.
    ///
    /// # Safety
    ///
    /// Each [`Segment`](crate::queue::Segment) is shorter than 2 GiB, and the card may write it until the
    /// receive completes; the caller syncs it where caches are not coherent.
    #[inline]
    pub unsafe fn receive_raw<D: Sink>(&mut self, qp: Qp, id: u64, sink: D) -> Posted<D> {
        self.post_recv(qp, id, sink)
    }

    #[inline(always)] // For "post one receive".
    fn post_recv<D: Sink>(&mut self, qp: Qp, wr_id: u64, sink: D) -> Posted<D> {
        if let Some(queue) = self.queues.qps.get_mut(qp.0)
            && queue.rq.has_single_room()
            && let [element] = sink.elements()
            && element.capacity() != 0
            && (D::Element::RAW || element.capacity() <= LONGEST_SEGMENT)
            && is_ours(element, &self.home)
        {
            let sge = element.to_fill(&self.bus);
            queue.rq.post_single(wr_id, sink, sge, &self.bus);
            return Ok(());
        }
        self.receive_unusual((qp, wr_id, sink))
    }

    /// Takes its arguments as a copy, so that `post_recv` keeps its own in registers.
    #[cold]
    fn receive_unusual<D: Sink>(&mut self, (qp, wr_id, sink): (Qp, u64, D)) -> Posted<D> {
        self.listen();
        let Some(queue) = self.queues.qps.get_mut(qp.0) else {
            return refuse(PostError::StaleHandle, sink);
        };
        if let Err(error) = queue.admit_receive(&sink, &self.home) {
            return refuse(error, sink);
        }
        queue.rq.post(wr_id, sink, &self.bus);
        Ok(())
    }

    /// Like [`receive`](Self::receive), on a shared receive queue.
    #[doc(alias = "ibv_post_srq_recv")]
    pub fn receive_shared<D: Sink + Safe>(&mut self, srq: Srq, id: u64, sink: D) -> Posted<D> {
        self.post_srq_recv(srq, id, sink)
    }

    /// Like [`receive_raw`](Self::receive_raw), on a shared receive queue.
    ///
    /// # Safety
    ///
    /// As for `receive_raw`.
    pub unsafe fn receive_shared_raw<D: Sink>(&mut self, srq: Srq, id: u64, sink: D) -> Posted<D> {
        self.post_srq_recv(srq, id, sink)
    }

    fn post_srq_recv<D: Sink>(&mut self, srq: Srq, wr_id: u64, sink: D) -> Posted<D> {
        self.listen();
        let Some(queue) = self.queues.srqs.get_mut(srq.0) else {
            return refuse(PostError::StaleHandle, sink);
        };
        let checked = match queue.phase {
            Phase::Receiving => check_list(&sink, queue.rq.wq.max_sge(), &self.home),
            _ if self.stopped => Err(PostError::CardStopped),
            _ => Err(PostError::Closed),
        };
        if let Err(error) = checked {
            return refuse(error, sink);
        }
        if !queue.rq.has_room() {
            return refuse(PostError::Full, sink);
        }
        queue.rq.post(wr_id, sink, &self.bus);
        Ok(())
    }
}

impl QueuePair {
    fn admit_receive(&self, sink: &impl Sink, home: &Home) -> Result<(), PostError> {
        check_list(sink, self.rq.wq.max_sge(), home)?;
        let takes_datagrams = self.service == Service::Datagram && self.srq.is_none();
        if takes_datagrams && total_capacity(sink) < GRH_LEN as u64 {
            // No datagram would ever fit.
            let needed = GRH_LEN as u32;
            return Err(PostError::BufferTooShort { needed });
        }
        match self.rq.wq.depth {
            _ if self.rq.has_room() => Ok(()),
            0 => Err(PostError::Unsupported(Verb::Receive)),
            _ if self.rq.is_open() => Err(PostError::Full),
            _ if self.stopped => Err(PostError::CardStopped),
            _ => Err(PostError::Closed),
        }
    }
}
