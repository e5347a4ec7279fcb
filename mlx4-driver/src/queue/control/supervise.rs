//! Watching a send queue without its set: whether all that was posted has arrived, and whether the
//! peer is still there.

use core::mem;
use core::sync::atomic::Ordering::{Acquire, Release};

use bareverbs_hal::{Bus, Platform};

use super::QpState;
use super::context::QpContext;
use super::record::QpRecord;
use crate::command::{Reply, parse};
use crate::queue::doorbell::Doorbells;
use crate::queue::ring::BorrowedRing;
use crate::queue::ring::wqe::SizeWord;
use crate::queue::signal::Phase;
use crate::queue::{Probe, Qp};
use crate::{Device, Error, Pending, Psn, Qpn};

/// How far a send queue has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::queue) struct Position {
    wqe_counter: u16,
    next_psn: Psn,
}

/// What the card has said of a send queue, for [`Device::review_sends`].
#[derive(Debug)]
pub struct SendReport {
    qpn: Qpn,
    state: QpState,
    /// None while a packet is unacknowledged. A card that waits to try again may have moved its
    /// PSN back, so this alone proves nothing.
    idle_at: Option<Position>,
}

/// Where the sends of a [supervised](crate::queue::QpOptions::supervised) queue pair stand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Sends {
    /// The card has finished them all.
    Done,
    /// It seems to have. A second report settles that.
    Settling,
    /// Some are under way.
    Outstanding,
    /// The queue pair has failed. Polling its set gives the cause.
    Failed,
    /// It has failed, and the last thing posted was a probe.
    PeerDead,
}

fn decode(reply: &Reply) -> Result<SendReport, Error> {
    let context: QpContext = parse(reply);
    let position = Position {
        wqe_counter: context.sq_wqe_counter.get(),
        next_psn: Psn::new(context.send_psn.get()),
    };
    let unacknowledged = Psn::new(context.last_acked_psn.get().wrapping_add(1));
    Ok(SendReport {
        qpn: Qpn::new(context.number.get()),
        state: QpState::from_code(context.identity.state()),
        idle_at: (unacknowledged == position.next_psn).then_some(position),
    })
}

impl QpRecord {
    fn ring(&self) -> Result<BorrowedRing, Error> {
        let unsupervised = Error::Invalid("the queue pair is not supervised");
        let ring = &self.hold.as_ref().ok_or(unsupervised)?.footing.ring;
        let start = ring.spot(self.plan.offsets().0);
        // SAFETY: the plan sized the ring, and the record holds it.
        Ok(unsafe { BorrowedRing::new(start, self.plan.send, self.plan.send_depth) })
    }

    /// Whether the set has posted nothing from WQE `counter` on, and is not about to.
    fn ends_at(&self, ring: &BorrowedRing, counter: u16, bus: &impl Bus) -> bool {
        let (loan, posting) = (&self.signal().loan, &self.signals.posting);
        // After a probe the set's next post takes the ring back first, so a WQE's mark is an old one.
        let wqe = (!loan.has_probed() && !loan.is_quiet()).then(|| ring.address(counter));
        !posting.covers(self.qp.0, wqe) && ring.ends_at(counter, bus) && loan.is_borrowed()
    }
}

impl<P: Platform> Device<P> {
    /// Has a supervised queue pair refuse further sends, while it finishes those that it has and
    /// goes on receiving. Says whether it is known to have finished; if not, ask the card with
    /// [`query_sends`](Self::query_sends).
    pub fn close_sends(&mut self, qp: Qp) -> Result<bool, Error> {
        let record = self.record(qp)?;
        record.signals.announce(qp.place(), Phase::Draining);
        let signal = record.signal();
        Ok(signal.loan.is_quiet() || signal.delivered.load(Acquire))
    }

    /// Asks the card how far the sends of a supervised queue pair have come.
    pub fn query_sends(&mut self, qp: Qp) -> Result<Pending<SendReport>, Error> {
        let (record, _) = self.batch_for(qp, 1)?;
        record.ring()?;
        if record.signal().loan.borrow() {
            record.idle_at = None;
            record.signals.changed.add(qp.place());
        }
        self.query(qp, decode)
    }

    /// Says what a report means. If the sends are [done](Sends::Done) it posts `probe`, which fails
    /// the queue pair unless the peer's card acknowledges it. Neither side gets a completion.
    ///
    /// After [`close_sends`](Self::close_sends) it posts none, and pauses the queue pair to be sure.
    pub fn review_sends(
        &mut self,
        qp: Qp,
        report: SendReport,
        probe: Option<Probe>,
    ) -> Result<Sends, Error> {
        let bus = self.platform.bus();
        let (record, _) = self.batch_for(qp, 0)?;
        let (ring, loan) = (record.ring()?, &record.signal().loan);
        let is_closing = record.signal().phase() >= Phase::Draining;
        match report.state {
            _ if report.qpn != qp.number() => return Err(Error::Stale),
            _ if is_closing && loan.is_quiet() => return Ok(Sends::Done),
            QpState::Error if loan.has_probed() => return Ok(Sends::PeerDead),
            QpState::Error | QpState::SendError => return Ok(Sends::Failed),
            QpState::ReadyToSend => {}
            QpState::Paused if is_closing => {}
            _ => return Ok(Sends::Outstanding),
        }
        let idle_at = report.idle_at.filter(|idle| {
            record.probed_at != Some(idle.next_psn) && record.ends_at(&ring, idle.wqe_counter, &bus)
        });
        record.probed_at.take_if(|_| idle_at.is_some());
        let is_still = mem::replace(&mut record.idle_at, idle_at) == idle_at;
        match idle_at {
            // Only a queue that has drained, and has not moved in doing so, has surely finished.
            Some(_) if report.state == QpState::Paused && is_still => {
                record.signal().delivered.store(true, Release);
                record.signals.changed.add(qp.place());
                Ok(Sends::Done)
            }
            _ if report.state == QpState::Paused => self.resume_qp(qp).map(|_| Sends::Outstanding),
            None => Ok(Sends::Outstanding),
            Some(_) if is_closing => self.pause_qp(qp).map(|_| Sends::Settling),
            Some(_) if !is_still => Ok(Sends::Settling),
            Some(idle) => match probe.filter(|_| record.service.can_probe()) {
                Some(probe) => self.post_probe(qp, idle, probe).map(|()| Sends::Done),
                None => Ok(Sends::Done),
            },
        }
    }

    fn post_probe(&mut self, qp: Qp, idle: Position, probe: Probe) -> Result<(), Error> {
        let (bus, page) = (self.platform.bus(), self.record(qp)?.doorbell_page);
        let (page, _) = self.map_doorbells(page)?;
        let (record, _) = self.batch_for(qp, 0)?;
        let (ring, loan) = (record.ring()?, &record.signal().loan);
        if !loan.claim() {
            return Ok(());
        }
        // SAFETY: the card has finished the ring up to there, and the set skips that entry. A
        // probe names no memory, and a send doorbell is one store.
        unsafe {
            ring.post(idle.wqe_counter, probe, &bus);
            loan.written();
            bus.before_doorbell();
            Doorbells::new(page, None).send(SizeWord::doorbell(qp.number()));
        }
        record.probed_at = Some(idle.next_psn);
        record.idle_at = Some(Position {
            wqe_counter: idle.wqe_counter.wrapping_add(1),
            next_psn: Psn::new(idle.next_psn.get() + 1),
        });
        Ok(())
    }
}
