//! Posting to a send queue: every check that a request must pass before it becomes a WQE.
//!
//! This is the only way to a set's send queues. A [`Safe`] payload is copied, or owned by the set until the
//! card is done with it; any other comes through an `unsafe` method.

use bareverbs_hal::{Bar, Bus, Platform};

use super::operation::Operation;
use super::payload::{Data, check_home};
use super::set::SetQp;
use super::{Payload, PostError, Qp, QueueSet, Request, Safe};
use crate::Refused;
use crate::owned::Home;
use crate::verbs::sge::Sge;
use crate::verbs::signal::{CqSignals, Phase};
use crate::verbs::uar::Uar;
use crate::verbs::wqe::{self, CtrlSeg};

/// Nothing, or the reason with the payload that was not posted. A refusal changes nothing.
pub type Posted<D> = Result<(), Refused<D, PostError>>;

#[inline]
pub(super) fn refuse<D>(error: PostError, value: D) -> Posted<D> {
    Err(Refused { error, value })
}

impl<P: Platform> QueueSet<P> {
    /// Posts one request and tells the card. Its buffers come back from [`poll`](Self::poll).
    ///
    /// A short inline request or read is copied straight to the card by BlueFlame.
    #[doc(alias = "ibv_post_send")]
    #[inline]
    pub fn post<O: Operation + Safe, D: Payload + Safe>(
        &mut self,
        qp: Qp,
        request: Request<O, D>,
    ) -> Posted<D> {
        self.post_send(qp, request)
    }

    /// Like [`post`](Self::post), but a refusal hands the whole request back, for another try.
    #[inline]
    pub fn try_post<O: Operation + Safe + Copy, D: Payload + Safe>(
        &mut self,
        qp: Qp,
        request: Request<O, D>,
    ) -> Posted<Request<O, D>> {
        let (operation, wr_id, ctrl, verbs) = (
            request.operation,
            request.wr_id,
            request.ctrl,
            request.verbs,
        );
        self.post_send(qp, request)
            .or_else(|Refused { error, value }| {
                let request = Request {
                    operation,
                    data: value,
                    wr_id,
                    ctrl,
                    verbs,
                };
                refuse(error, request)
            })
    }

    /// Like [`post`](Self::post), for any request.
    ///
    /// # Safety
    ///
    /// Each [`Segment`](super::Segment) is shorter than 2 GiB. Until the request completes, the
    /// card may read it, and write it for a read or an atomic; the caller also syncs it where
    /// caches are not coherent. Nothing relies on a key that the request invalidates.
    #[inline]
    pub unsafe fn post_raw<O: Operation, D: Payload>(
        &mut self,
        qp: Qp,
        request: Request<O, D>,
    ) -> Posted<D> {
        self.post_send(qp, request)
    }

    #[inline]
    fn post_send<O: Operation, D: Payload>(&mut self, qp: Qp, request: Request<O, D>) -> Posted<D> {
        let Some(queue) = self.queues.qps.get_mut(qp.0) else {
            return refuse(PostError::StaleHandle, request.data);
        };
        self.cq.signals.begin_post(qp);
        if !self.cq.signals.changed.is_empty() || !queue.is_ready_for(&request, &self.home) {
            // The same as `qp`, which then need not be kept in registers.
            let qp = queue.qp.handle;
            return self.post_general(qp, request.rebuilt());
        }
        queue.write(request, Some(&mut self.cq.uar), &self.cq.bus);
        self.cq.signals.end_post();
        Ok(())
    }

    /// Posts any request, after taking in the device's announcements.
    #[cold]
    pub(super) fn post_general<O: Operation, D: Payload>(
        &mut self,
        qp: Qp,
        request: Request<O, D>,
    ) -> Posted<D> {
        self.cq.signals.begin_post(qp);
        self.listen();
        let (home, signals, uar) = (&self.home, &*self.cq.signals, Some(&mut self.cq.uar));
        let posted = match self.queues.qps.get_mut(qp.0) {
            Some(queue) => queue.check_and_write(request, home, uar, &self.cq.bus),
            None => refuse(PostError::StaleHandle, request.data),
        };
        signals.end_post();
        posted
    }

    /// Starts posting several requests to `qp` for the price of one doorbell.
    #[inline]
    pub fn batch(&mut self, qp: Qp) -> Result<Batch<'_, P>, PostError> {
        self.cq.signals.begin_post(qp);
        self.listen();
        let Some(queue) = self.queues.qps.get_mut(qp.0) else {
            self.cq.signals.end_post();
            return Err(PostError::StaleHandle);
        };
        Ok(Batch {
            start: queue.qp.sq.wq.head,
            queue,
            home: &self.home,
            signals: &self.cq.signals,
            uar: &mut self.cq.uar,
            bus: &mut self.cq.bus,
        })
    }
}

/// Requests for one queue pair that share a doorbell, which rings when this is dropped.
#[must_use = "an empty batch does nothing"]
pub struct Batch<'a, P: Platform> {
    pub(super) queue: &'a mut SetQp,
    start: u32,
    home: &'a Home,
    signals: &'a CqSignals,
    // These two are borrowed exclusively because they are `Send`, but not `Sync`.
    uar: &'a mut Uar<P::Bar>,
    pub(super) bus: &'a mut P::Bus,
}

impl<P: Platform> Batch<'_, P> {
    /// Adds a request, as [`QueueSet::post`] does. The card may start on it at once.
    #[inline]
    pub fn post<O: Operation + Safe, D: Payload + Safe>(
        &mut self,
        request: Request<O, D>,
    ) -> Posted<D> {
        self.post_send(request)
    }

    /// Adds a request, as [`QueueSet::post_raw`] does.
    ///
    /// # Safety
    ///
    /// As for that method.
    #[inline]
    pub unsafe fn post_raw<O: Operation, D: Payload>(
        &mut self,
        request: Request<O, D>,
    ) -> Posted<D> {
        self.post_send(request)
    }

    #[inline]
    fn post_send<O: Operation, D: Payload>(&mut self, request: Request<O, D>) -> Posted<D> {
        let (queue, bus) = (&mut *self.queue, &*self.bus);
        let (home, uar) = (self.home, None::<&mut Uar<P::Bar>>);
        if !queue.is_ready_for(&request, home) {
            return queue.check_and_write(request.rebuilt(), home, uar, bus);
        }
        queue.write(request, uar, bus);
        Ok(())
    }
}

impl<P: Platform> Drop for Batch<'_, P> {
    #[inline]
    fn drop(&mut self) {
        let sq = &self.queue.qp.sq;
        // The card may have failed meanwhile, and be in its reset.
        if sq.wq.head != self.start && self.signals.arming.takes_doorbells() {
            // SAFETY: each WQE is of a safe request, or of one that `post_raw`'s caller vouched for.
            unsafe { self.uar.ring_send(sq.doorbell_qpn, self.bus) }
        }
        self.signals.end_post();
    }
}

impl SetQp {
    /// Whether the request is in order, and can be written with no call: the run, which this may
    /// lengthen, has room, and the payload is neither an empty buffer nor inline data that is empty or has to be split.
    #[inline]
    fn is_ready_for<O: Operation, D: Data>(
        &mut self,
        request: &Request<O, D>,
        home: &Home,
    ) -> bool {
        let room = wqe::chunk_room(request.operation.payload_offset());
        let is_usual = match request.data.elements() {
            [element] => element.len() != 0,
            _ => !D::INLINE || (1..=room).contains(&request.data.inline().len()),
        };
        is_usual && self.check_send(request, home).is_ok() && self.qp.sq.has_room()
    }

    /// Posts any request, or says why not. Its faults come before a full queue, so that only `Full`
    /// invites a retry.
    #[cold]
    fn check_and_write<O: Operation, D: Data>(
        &mut self,
        request: Request<O, D>,
        home: &Home,
        uar: Option<&mut Uar<impl Bar>>,
        bus: &impl Bus,
    ) -> Posted<D> {
        let checked = self.check_send(&request, home);
        if let Err(error) = checked.and_then(|()| self.make_room(bus)) {
            return refuse(error, request.data);
        }
        self.write(request, uar, bus);
        Ok(())
    }

    /// Makes a WQE of a request that is in order and has room, and keeps its buffers.
    #[inline]
    fn write<O: Operation, D: Data>(
        &mut self,
        request: Request<O, D>,
        uar: Option<&mut Uar<impl Bar>>,
        bus: &impl Bus,
    ) {
        let (operation, mut ctrl, mut data) = (request.operation, request.ctrl, request.data);
        let sq = &mut self.qp.sq;
        if ctrl.srcrb_flags & CtrlSeg::CQ_UPDATE == 0 && sq.is_due_a_signal() {
            ctrl.srcrb_flags |= CtrlSeg::CQ_UPDATE;
        }
        let (wqe, counter) = sq.begin(&ctrl, bus);
        operation.write(wqe, &mut data);
        let size = wqe.set_payload(operation.payload_offset(), data.inline(), data.elements());
        let size = operation.finish(wqe, size);
        sq.wq.request(counter).wr_id = request.wr_id;
        data.keep(&mut sq.wq, counter);
        let is_whole = D::INLINE || O::READS;
        sq.submit((wqe, counter), ctrl, size, uar, is_whole);
    }

    #[inline]
    fn check_send<O: Operation, D: Data>(
        &self,
        request: &Request<O, D>,
        home: &Home,
    ) -> Result<(), PostError> {
        let (operation, data) = (&request.operation, &request.data);
        let payload = (data.inline().len(), data.elements().len());
        (self.qp.sq).check(
            request.verbs,
            (operation.payload_offset(), O::LONGEST),
            payload,
        )?;
        check_home(data, home)?;
        let source = operation.port_and_domain();
        if source.is_some_and(|source| source != self.port_and_domain) {
            return Err(PostError::ForeignDestination);
        }
        match source {
            _ if D::Element::RAW => Ok(()),
            // Only a datagram has a source, and inline data is shorter than any limit but its MTU.
            None if D::INLINE => operation.check(data, u32::MAX),
            _ => operation.check(data, self.longest_message),
        }
    }

    /// If the run is over, takes the ring back from [probes](crate::verbs::probe) and starts another.
    fn make_room(&mut self, bus: &impl Bus) -> Result<(), PostError> {
        if self.qp.sq.has_room() {
            return Ok(());
        }
        let signal = self.signal();
        // A batch has not listened since it began.
        let is_open = self.failure.is_none() && signal.phase() < Phase::Draining;
        match self.phase {
            _ if self.stopped => return Err(PostError::CardStopped),
            Phase::Sending if is_open => {}
            Phase::Receiving if is_open => return Err(PostError::NotReady),
            _ => return Err(PostError::Closed),
        }
        let returned = signal.loan.take_back().ok_or(PostError::Closed)?;
        if returned.probes != 0 {
            self.qp.sq.skip(returned.probes);
        }
        let after_probes = returned.probes != 0 || returned.is_writing;
        let is_blocked = returned.is_writing && !self.qp.sq.has_room_beside_probe();
        if is_blocked || !self.qp.sq.start_run(after_probes, bus) {
            return Err(PostError::Full);
        }
        Ok(())
    }
}
