//! Posting receives, to a queue pair's own queue or to a shared one.
//!
//! This is the only way to either. A [`Safe`] sink is owned by the set until the card is done with
//! it; any other comes through an `unsafe` method.

use bareverbs_hal::Platform;

use super::payload::{check_home, is_ours, total_capacity};
use super::post_send::refuse;
use super::set::SetQp;
use super::{GRH_LEN, PostError, Posted, Qp, QueueSet, Safe, Sink, Srq};
use crate::owned::Home;
use crate::verbs::options::Service;
use crate::verbs::ring::check_sges;
use crate::verbs::sge::Sge;
use crate::verbs::wqe::LONGEST_SEGMENT;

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
            && queue.qp.rq.has_single_room()
            && let [element] = sink.elements()
            && element.capacity() != 0
            && (D::Element::RAW || element.capacity() <= LONGEST_SEGMENT)
            && is_ours(element, &self.home)
        {
            let sge = element.to_fill(&self.cq.bus);
            let keep = |wq: &mut _, counter| sink.keep(wq, counter);
            (queue.qp.rq).post_single::<D::Element>(wr_id, sge, keep, &self.cq.bus);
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
            return refuse(self.name_stop(error), sink);
        }
        let counter = queue.qp.rq.post(wr_id, sink.elements(), &self.cq.bus);
        sink.keep(&mut queue.qp.rq.wq, counter);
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
        let checked = check_home(&sink, &self.home).and(queue.srq.check(sink.elements().len()));
        if let Err(error) = checked {
            return refuse(self.name_stop(error), sink);
        }
        let index = queue.srq.rq.post(wr_id, sink.elements(), &self.cq.bus);
        sink.keep(&mut queue.srq.rq.wq, index);
        Ok(())
    }

    fn name_stop(&self, error: PostError) -> PostError {
        match error {
            PostError::Closed if self.stopped => PostError::CardStopped,
            error => error,
        }
    }
}

impl SetQp {
    fn admit_receive(&self, sink: &impl Sink, home: &Home) -> Result<(), PostError> {
        check_sges(sink.elements().len(), self.qp.rq.wq.max_sge())?;
        check_home(sink, home)?;
        let takes_datagrams = self.qp.service == Service::Datagram && self.srq.is_none();
        if takes_datagrams && total_capacity(sink) < GRH_LEN as u64 {
            // No datagram would ever fit.
            let needed = GRH_LEN as u32;
            return Err(PostError::BufferTooShort { needed });
        }
        self.qp.rq.check_room()
    }
}
