//! A queue pair.

use core::{fmt, mem};

use bareverbs_hal::{Bus, Platform, Shared};

use super::handle::{Qp, Srq};
use super::hardware::Hold;
use super::options::{QpSizes, Service};
use super::ring::check_sges;
use super::rq::ReceiveQueue;
use super::sge::Segment;
use super::signal::{CqSignals, Phase};
use super::sq::SendQueue;
use super::uar::Uar;
use super::wc::Wc;
use super::wqe::{self, DatagramSeg};
use super::wr::{Gather, SendWr, WrOpcode};
use crate::error::{Failure, PostError, Refused};

/// An owner's half of a QP. `T` is what it keeps for each SGE.
pub(crate) struct QpParts<T> {
    pub(crate) sq: SendQueue<T>,
    pub(crate) rq: ReceiveQueue<T>,
    pub(crate) handle: Qp,
    pub(crate) service: Service,
    pub(crate) hold: Hold,
}

impl<T> QpParts<T> {
    /// Readies the rings for a card that does not hold them.
    pub(crate) fn restart(&mut self, bus: &impl Bus) {
        self.sq.restart(bus);
        self.rq.restart(bus);
        self.hold.signal.renew();
    }
}

/// A QP. Its [`handle`](Self::handle) is what [`Device::modify_qp`](crate::Device::modify_qp) and
/// the device's other calls take.
#[doc(alias = "ibv_qp")]
pub struct QueuePair<P: Platform> {
    pub(crate) qp: QpParts<()>,
    pub(crate) srq: Option<Srq>,
    /// That of its send CQ. A doorbell is one store, so any core may ring.
    pub(crate) uar: Uar<P::Bar>,
    pub(crate) owes_doorbell: bool,
    pub(crate) send_cq: Shared<CqSignals>,
    pub(crate) bus: P::Bus,
}

impl<P: Platform> QueuePair<P> {
    /// The name by which its device and events know it.
    #[must_use]
    pub fn handle(&self) -> Qp {
        self.qp.handle
    }

    /// What it has room for.
    #[must_use]
    pub fn sizes(&self) -> QpSizes {
        let (sq, header) = (&self.qp.sq.wq, self.qp.service.header());
        QpSizes {
            send_depth: sq.depth,
            receive_depth: self.qp.rq.wq.depth,
            segments: sq.max_sge() as u32,
            inline: wqe::inline_room(header, sq.ring().stride()) as u32,
        }
    }

    /// Posts `requests` with one doorbell. A refusal has the index of the first that was not posted.
    /// In the error state they are taken, and flushed.
    ///
    /// # Safety
    ///
    /// As for [`QueueSet::post_raw`](crate::queue::QueueSet::post_raw), until each request has
    /// completed or the queue pair's reset or destruction has ended. [`complete`](Self::complete)
    /// is given each of its entries once, and none from before a reset.
    #[doc(alias = "ibv_post_send")]
    pub unsafe fn post_send(
        &mut self,
        requests: &[SendWr<'_>],
    ) -> Result<(), Refused<usize, PostError>> {
        let is_alone = requests.len() == 1;
        let outcome = requests.iter().enumerate().try_for_each(|(value, wr)| {
            // SAFETY: the caller's promise.
            unsafe { self.post_one(wr, is_alone) }.map_err(|error| Refused { error, value })
        });
        if !is_alone {
            self.ring_doorbell();
        }
        outcome
    }

    /// Tells the card of every request so far.
    #[inline]
    pub fn ring_doorbell(&mut self) {
        if mem::take(&mut self.owes_doorbell) {
            // SAFETY: whoever posted each WQE has vouched for it.
            unsafe { self.uar.ring_send(self.qp.sq.doorbell_qpn, &self.bus) }
        }
    }

    /// Its phase, if it takes posts.
    fn phase(&self) -> Result<Phase, PostError> {
        match self.qp.hold.signal.phase() {
            Phase::Closed if !self.send_cq.arming.is_open() => Err(PostError::CardStopped),
            phase @ (Phase::Receiving | Phase::Sending | Phase::Closed) => Ok(phase),
            _ => Err(PostError::Closed),
        }
    }

    /// Posts one request of a list. Unless it `is_last`, the card need not start on it until one is, or
    /// until [`ring_doorbell`](Self::ring_doorbell). A short one on its own goes by BlueFlame.
    ///
    /// # Safety
    ///
    /// As for [`post_send`](Self::post_send).
    #[inline(always)] // A caller that knows the opcode then pays for no other.
    pub unsafe fn post_one(&mut self, wr: &SendWr<'_>, is_last: bool) -> Result<(), PostError> {
        let is_ready = self.qp.hold.signal.is(Phase::Sending) || self.phase()? != Phase::Receiving;
        let (sq, bus) = (&mut self.qp.sq, &self.bus);
        let ((ctrl, verbs), (header, longest)) = (wr.ctrl(), wr.opcode.span());
        let offset = header + wr.to.map_or(0, |_| size_of::<DatagramSeg>());
        let (inline, list): (&[u8], &[Segment]) = match (wr.payload, wr.opcode) {
            _ if wr.opcode.is_local() => (&[], &[]),
            (Gather::List(list), _) => (&[], list),
            (
                Gather::Inline(bytes),
                WrOpcode::Send(_) | WrOpcode::SendInvalidate(_) | WrOpcode::Write(..),
            ) => (bytes, &[]),
            (Gather::Inline(bytes), _) => {
                let len = bytes.len().try_into().unwrap_or(u32::MAX);
                return Err(PostError::InlineTooLong { len, limit: 0 });
            }
        };
        sq.check(verbs, (offset, longest), (inline.len(), list.len()))?;
        if !is_ready {
            return Err(PostError::NotReady);
        } else if !sq.has_room() && !sq.start_run(false, bus) {
            return Err(PostError::Full);
        }
        let (wqe, counter) = sq.begin(&ctrl, bus);
        match wr.to {
            Some(destination) => wqe.store_segment(header, &destination.segment),
            None => wr.opcode.write(wqe),
        }
        let size = match list {
            [only] if only.len() != 0 => {
                wqe.set_data_seg(offset, only);
                offset / wqe::UNIT + 1
            }
            _ => wqe.set_payload(offset, inline, list),
        };
        sq.wq.request(counter).wr_id = wr.id;
        let is_whole = !inline.is_empty() || matches!(wr.opcode, WrOpcode::Read(_));
        if is_whole && is_last && !self.owes_doorbell && size <= sq.max_blue_flame as usize {
            self.uar.in_turn(&self.send_cq.blue_flame, |uar| {
                self.owes_doorbell = uar.is_none();
                sq.submit((wqe, counter), ctrl, size, uar, true);
            });
        } else {
            sq.submit((wqe, counter), ctrl, size, None::<&mut Uar<P::Bar>>, false);
            self.owes_doorbell = true;
        }
        if is_last {
            self.ring_doorbell();
        }
        Ok(())
    }

    /// Offers `list` for the next message.
    ///
    /// # Safety
    ///
    /// As for [`post_send`](Self::post_send); the card may write each segment.
    #[doc(alias = "ibv_post_recv")]
    pub unsafe fn post_receive(&mut self, id: u64, list: &[Segment]) -> Result<(), PostError> {
        check_sges(list.len(), self.qp.rq.wq.max_sge())?;
        self.phase()?;
        self.qp.rq.check_room()?;
        self.qp.rq.post(id, list, &self.bus);
        Ok(())
    }

    /// A quicker [`post_receive`](Self::post_receive) for a connection whose lists have one segment. If it
    /// gives false it has done nothing, and that call will.
    ///
    /// # Safety
    ///
    /// As for that call.
    #[inline]
    #[must_use]
    pub unsafe fn post_plain_receive(&mut self, id: u64, segment: Segment) -> bool {
        let QpParts { rq, hold, .. } = &mut self.qp;
        let fits =
            segment.len() != 0 && rq.has_single_room() && hold.signal.is_before(Phase::Draining);
        if fits {
            rq.post_single::<Segment>(id, segment, |_, _| (), &self.bus);
        }
        fits
    }

    /// Frees the place of the request that `wc` ends, and of the unsignalled sends before it, and
    /// gives its id. `None` if it ends none of this queue pair's own.
    #[inline(always)]
    pub fn complete(&mut self, wc: &Wc) -> Option<u64> {
        self.recognise(wc)?;
        let QpParts { sq, rq, .. } = &mut self.qp;
        if wc.is_receive {
            let oldest = (rq.wq.outstanding() != 0).then_some(rq.wq.tail)?;
            rq.complete(1);
            return Some(rq.wq.request(oldest).wr_id);
        }
        // It has no probes, so each entry has the counter of its request.
        let older = u32::from(wc.wqe_index.wrapping_sub(sq.wq.tail as u16));
        let counter = (older < sq.wq.outstanding()).then_some(sq.wq.tail.wrapping_add(older))?;
        sq.wq.tail = counter.wrapping_add(1);
        Some(sq.wq.request(counter).wr_id)
    }

    /// Takes note of a failure, if `wc` names this queue pair.
    #[inline(always)]
    pub(super) fn recognise(&self, wc: &Wc) -> Option<()> {
        (wc.qpn == self.handle().number()).then_some(())?;
        if wc.status.is_err_and(|failure| failure != Failure::Flushed) {
            let send_only = !wc.is_receive && !self.qp.service.is_reliable();
            self.qp.hold.signal.fail(wc.syndrome, send_only);
        }
        Some(())
    }

    /// If it has been reset, forgets what was outstanding, so that it can enter INIT again. Says
    /// whether it had. Poll its CQs empty first.
    pub fn restart(&mut self) -> bool {
        let is_reset = self.qp.hold.signal.phase() == Phase::Reset && self.send_cq.arming.is_open();
        if is_reset {
            self.qp.restart(&self.bus);
        }
        is_reset
    }
}

impl<P: Platform> fmt::Debug for QueuePair<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.handle().fmt(f)
    }
}
