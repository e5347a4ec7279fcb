//! Gathering what can be seen of a queue pair.

use bareverbs_hal::Platform;

use crate::hw::QpState;
use crate::queue::{Diagnosis, Finding, Outstanding, Qp, QueueSet};
use crate::{Device, Error, PortState};

impl<P: Platform> Device<P> {
    /// Says what can be seen of a queue pair that seems stuck. It asks the card nothing, so
    /// [`poll`](Self::poll) first for the latest events; if the card has failed, the error says how.
    pub fn diagnose(&self, set: &QueueSet<P>, qp: Qp) -> Result<Diagnosis, Error> {
        self.hca.check_cq(&set.cq)?;
        let (record, pair) = (
            self.hca.record(qp)?,
            set.queues.qps.get(qp.0).ok_or(Error::Stale)?,
        );
        let (state, outstanding) = (record.state(), set.outstanding(qp));
        let Outstanding { sends, receives } = outstanding;
        let port_state = self.port(record.port)?.state;
        let has_port = record.peer.is_some() || !record.service.is_connected();
        let is_target = record.service.is_xrc_target();
        let can_receive = !record.service.is_xrc();
        let is_ready =
            state == QpState::ReadyToSend || (is_target && state == QpState::ReadyToReceive);
        let is_waiting = set.cq.ring.peek(&set.cq.bus).is_some();
        let unsignalled = set.unsignalled(qp);
        let findings = [
            (has_port && port_state != PortState::Active)
                .then_some(Finding::PortDown(record.port, port_state)),
            record.signal.fault.get().map(Finding::Broken),
            record.fatal_event.map(Finding::ErrorEvent),
            pair.failure.map(Finding::Failed),
            (!is_ready).then_some(Finding::NotSending(state)),
            is_waiting.then_some(Finding::NotPolled),
            (sends + receives == 0 && !is_target).then_some(Finding::NothingPosted),
            (sends > unsignalled && !is_waiting).then_some(Finding::AwaitingPeer(sends)),
            (unsignalled != 0).then_some(Finding::Unsignalled(unsignalled)),
            (receives == 0 && sends != 0 && can_receive).then_some(Finding::NoReceives),
            (pair.too_long != 0).then_some(Finding::TooLong(pair.too_long)),
            (set.strays != 0).then_some(Finding::Strays(set.strays)),
        ];
        let findings = findings.into_iter().flatten().collect();
        Ok(Diagnosis {
            number: qp.number(),
            state,
            peer: record.peer,
            outstanding,
            findings,
        })
    }
}
