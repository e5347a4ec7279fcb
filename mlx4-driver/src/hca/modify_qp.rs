//! A queue pair's transitions: queueing them, and what each does when its turn has come.

use core::time::Duration;

use bareverbs_hal::Platform;

use super::{Hca, Operation, OperationQueue, Pending, Then};
use crate::cmd::Command;
use crate::hw::QpState::{self, Init, ReadyToReceive, ReadyToSend, Reset};
use crate::hw::{Opcode, QpMask};
use crate::owned::Number;
use crate::verbs::WITH_SRQ;
use crate::verbs::context::QpContext;
use crate::verbs::handle::Qp;
use crate::verbs::modify::{Modify, TO_INIT, TO_RTS, Transition};
use crate::verbs::options::Service;
use crate::verbs::record::{Drain, QpRecord};
use crate::verbs::signal::Phase;
use crate::{Error, Qpn};

/// In RTS2SQD's modifier: report when the send queue has drained.
const REPORT_DRAINED: u32 = 1 << 31;

/// How many transitions a set's queue pair starts with.
pub(crate) fn commands_to_start(service: Service) -> usize {
    if service.is_connected() { 1 } else { 3 }
}

impl QpRecord {
    fn queue(&mut self, batch: &mut OperationQueue, modify: Modify, then: Then) {
        self.settles_at = batch.push(Operation::ModifyQp(self.qp.number(), modify), then);
    }
}

impl<P: Platform> Hca<P> {
    /// Whether no transition of a queue pair is queued.
    pub(crate) fn is_settled(&self, record: &QpRecord) -> bool {
        self.tables.operations.has_ended(record.settles_at)
    }

    /// Queues one transition or several. The first is checked against the state at once if that is
    /// settled, and each when its turn comes.
    pub(crate) fn modify_qp(&mut self, qp: Qp, steps: &[Modify]) -> Result<Pending<()>, Error> {
        let record = self.record(qp)?;
        if self.is_settled(record) {
            record.transition(&steps[0])?;
        }
        steps
            .iter()
            .try_for_each(|step| self.check_attributes(record, step))?;
        let (record, batch) = self.batch_for(qp, steps.len())?;
        for &step in steps {
            if step.mask == QpMask::STATE && step.attributes.state == QpState::Error {
                record.signal.announce(Phase::Closed);
            }
            record.queue(batch, step, Then::Nothing);
        }
        Ok(batch.end_batch())
    }

    fn check_attributes(&self, record: &QpRecord, modify: &Modify) -> Result<(), Error> {
        let (card, mask) = (&self.capabilities, modify.mask);
        let (new, route) = (&modify.attributes, &modify.attributes.route);
        if mask == QpMask::STATE {
            return Ok(());
        }
        route.check(card.max_initiator_depth, card.max_responder_depth)?;
        let port = match () {
            () if mask.contains(QpMask::AV) => route.path.port,
            () if mask.contains(QpMask::PORT) => new.port,
            () => record.port,
        };
        let (path, status) = (&route.path, self.port(port)?);
        if mask.contains(QpMask::PKEY_INDEX) {
            status.check_pkey_index(new.pkey_index)?;
        }
        if !mask.contains(QpMask::AV) {
            return Ok(());
        }
        if status.link_layer != path.link_layer() {
            let needed = path.link_layer();
            return Err(Error::WrongLinkLayer { port, needed });
        }
        let (mtu, most) = (route.mtu.bytes() as u32, status.max_mtu.bytes() as u32);
        Error::check_limit("bytes of MTU", mtu, most)?;
        if let Some(global) = &path.global {
            let gids = u32::from(global.source_index) + 1;
            Error::check_limit("GIDs", gids, status.gid_table_len.into())?;
        }
        #[cfg(feature = "roce")]
        if let Some(ethernet) = &path.ethernet {
            card.require(match ethernet.version {
                crate::RoceVersion::V2 => crate::Feature::RoceV2,
                _ => crate::Feature::RoceV1,
            })?;
        }
        Ok(())
    }

    /// Takes a set's queue pair from RESET to INIT with the attributes that it has, and on to RTS if
    /// it needs no peer. If it `is_new`, nobody will learn of it should that fail.
    pub(crate) fn start_qp(&mut self, qp: Qp, is_new: bool) -> Result<Pending<()>, Error> {
        let service = self.record(qp)?.service;
        let (record, batch) = self.batch_for(qp, commands_to_start(service))?;
        let mut init = Modify::new(&[Reset], Init, TO_INIT & service.attributes());
        let new = &mut init.attributes;
        (new.pkey_index, new.qkey, new.access) = (record.pkey_index, record.qkey, record.access);
        let failed = if is_new { Phase::Gone } else { Phase::Reset };
        record.queue(batch, init, Then::OrAnnounce(record.signal.clone(), failed));
        if !service.is_connected() {
            let rtr = Modify::new(&[Init], ReadyToReceive, QpMask::empty());
            let rts = Modify::new(
                &[ReadyToReceive],
                ReadyToSend,
                TO_RTS & service.attributes(),
            );
            let botched = is_new.then(|| Then::OrAnnounce(record.signal.clone(), Phase::Botched));
            record.queue(batch, rtr, Then::Nothing);
            record.queue(batch, rts, botched.unwrap_or_default());
        }
        Ok(batch.end_batch())
    }

    /// Queues the 2RST of a queue pair. If it is `for_good`, its set then gives its place up.
    pub(crate) fn take_back_qp(&mut self, qp: Qp, for_good: bool) -> Result<Pending<()>, Error> {
        let (record, batch) = self.batch_for(qp, 1)?;
        record.is_taken_back = true;
        if record.state == Reset && batch.has_ended(record.settles_at) && !for_good {
            // It may have been given receives.
            record.signal.announce(Phase::Reset);
            return Ok(Pending::ready(()));
        }
        record.destroyed = for_good;
        record.hold.take_if(|_| for_good);
        if record.signal.is_before(Phase::Closed) {
            record.signal.announce(Phase::Closed);
        }
        let phase = if for_good { Phase::Gone } else { Phase::Reset };
        let then = Then::Announce(record.signal.clone(), phase);
        record.settles_at = batch.push(Operation::TakeBack(Number::qp(qp.number())), then);
        let pending = batch.end_batch();
        if for_good {
            // The card should not deliver a group's datagrams to a queue pair that it does not hold.
            self.tables.groups.orphan(Some(qp.number()));
        }
        Ok(pending)
    }

    /// The record of a queue pair whose operation's turn has come, unless its creation has failed.
    pub(crate) fn record_in_turn(&mut self, qpn: Qpn) -> Result<&mut QpRecord, Error> {
        let record = self.numbered_record(qpn);
        (record.filter(|record| record.signal.phase() != Phase::Gone)).ok_or(Error::Stale)
    }

    /// Starts the command of a transition. A QP in RESET has nothing to flush, and needs none.
    #[inline(never)] // Smaller than inside the control task.
    pub(crate) fn begin_transition(
        &mut self,
        qpn: Qpn,
        modify: &Modify,
    ) -> Result<Option<Transition>, Error> {
        let record = self.record_in_turn(qpn)?;
        let (opcode, to) = record.transition(modify)?;
        if record.state == Reset {
            if to != Init {
                return Ok(None);
            }
            (record.peer, record.responder_depth, record.fatal_event) = (None, 0, None);
            (record.drain, record.is_taken_back) = (Drain::Done, false);
            let cqs = [record.send_cq, record.recv_cq].map(Number::cq);
            let mut used = cqs.into_iter().chain(record.srq.map(Number::srq));
            if record.is_broken() || !used.all(|object| self.tables.is_on_card(object)) {
                return Err(Error::Stale);
            }
        }
        let record = self.record_at(qpn).ok_or(Error::Stale)?;
        let link_layer = self.ports[record.port.index()].status.link_layer;
        let card = (&self.capabilities, self.home.static_rates());
        let context = record.context(to, modify, card, link_layer);
        let report = REPORT_DRAINED * u32::from(opcode == Opcode::Rts2SqdQp);
        let command = Command::new(opcode, qpn.get() | report).inbox(&context);
        self.hcr.start(&command, self.stage, self.now);
        Ok(Some((opcode, to)))
    }

    /// The card has made a transition.
    pub(crate) fn end_transition(&mut self, qpn: Qpn, transition: Transition, modify: &Modify) {
        self.tables.set_on_card(Number::qp(qpn), true);
        let mtus = self.tables.queues.mtus;
        if let Some(record) = self.numbered_record(qpn) {
            record.enter(transition, modify);
            record.follow_port(mtus);
        }
    }

    /// The record of a queue pair that may hold a shared receive which somebody wants back.
    fn draining(&mut self, qpn: Qpn, drain: Drain) -> Option<&mut QpRecord> {
        let record = self
            .record_at(qpn)
            .filter(|record| WITH_SRQ && record.drain == drain)?;
        if let Some(srq) = record.srq {
            self.srq_entry(srq)?
                .as_ref()
                .filter(|srq| srq.signal.is_held())?;
        }
        self.numbered_record(qpn)
    }

    /// If a queue pair must be flushed before its reset: 2ERR's context, and how long to wait.
    pub(crate) fn begin_drain(&mut self, qpn: Qpn) -> Option<(QpContext, Duration)> {
        /// A broken queue pair may never report its last WQE.
        const PATIENCE: Duration = Duration::from_millis(100);
        /// An XRC target is not known to report it at all.
        const XRC_PATIENCE: Duration = Duration::from_micros(200);
        let record = self
            .draining(qpn, Drain::Needed)
            .filter(|record| record.state != Reset)?;
        record.drain = Drain::Flushing;
        let patience = if record.service.is_xrc_target() {
            XRC_PATIENCE
        } else {
            PATIENCE
        };
        Some((record.bare_context(QpState::Error), patience))
    }

    pub(crate) fn awaits_last_wqe(&mut self, qpn: Qpn) -> bool {
        self.draining(qpn, Drain::Flushing).is_some()
    }
}
