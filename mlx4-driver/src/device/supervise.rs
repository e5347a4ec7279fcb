//! Watching a send queue without its set: whether all that was posted has arrived, and whether the
//! peer is still there.

use core::mem;
use core::sync::atomic::Ordering::{Acquire, Release};

use bareverbs_hal::Platform;

use crate::hw::QpState;
use crate::queue::{Probe, Qp, SendReport, Sends};
use crate::verbs::signal::Phase;
use crate::verbs::supervise::{Position, decode};
use crate::verbs::uar::doorbell_qpn;
use crate::{Device, Error, Pending, Psn};

impl<P: Platform> Device<P> {
    /// Has a supervised queue pair refuse further sends, while it finishes those that it has and
    /// goes on receiving. Says whether it is known to have finished; if not, ask the card with
    /// [`query_sends`](Self::query_sends).
    pub fn close_sends(&mut self, qp: Qp) -> Result<bool, Error> {
        let signal = &self.hca.record(qp)?.signal;
        // The set has nothing to add once it has heard, and has said that it is quiet.
        if signal.is_before(Phase::Draining) || !signal.loan.is_quiet() {
            signal.announce(Phase::Draining);
        }
        Ok(signal.loan.close() || signal.delivered.load(Acquire))
    }

    /// Asks the card how far the sends of a supervised queue pair have come.
    pub fn query_sends(&mut self, qp: Qp) -> Result<Pending<SendReport>, Error> {
        let (record, _) = self.hca.batch_for(qp, 1)?;
        record.ring()?;
        if record.signal.loan.borrow() {
            record.idle_at = None;
            record.signal.notify();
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
        let bus = self.hca.platform.bus();
        let (record, _) = self.hca.batch_for(qp, 0)?;
        let (ring, loan) = (record.ring()?, &record.signal.loan);
        let is_closing = record.signal.phase() >= Phase::Draining;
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
                record.signal.delivered.store(true, Release);
                record.signal.notify();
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
        let bus = self.hca.platform.bus();
        let uar = self.hca.map_uar(self.hca.record(qp)?.uar, false)?;
        let (record, _) = self.hca.batch_for(qp, 0)?;
        let (ring, loan) = (record.ring()?, &record.signal.loan);
        if !loan.claim() {
            return Ok(());
        }
        // SAFETY: the card has finished the ring up to there, and the set skips that entry. A
        // probe names no memory, and a send doorbell is one store.
        unsafe {
            ring.post(idle.wqe_counter, probe, &bus);
            loan.written();
            uar.ring_send(doorbell_qpn(qp.number()), &bus);
        }
        record.probed_at = Some(idle.next_psn);
        record.idle_at = Some(Position {
            wqe_counter: idle.wqe_counter.wrapping_add(1),
            next_psn: Psn::new(idle.next_psn.get() + 1),
        });
        Ok(())
    }
}
