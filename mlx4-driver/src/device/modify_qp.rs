//! Moving a queue pair from state to state. None of it needs the set, which may be on another core.

use core::sync::atomic::Ordering::Release;

use bareverbs_hal::Platform;

use crate::cmd::Command;
use crate::hca::{Notice, OperationQueue};
use crate::hw::Opcode;
use crate::hw::QpState::{self, Init, Paused, ReadyToReceive, ReadyToSend, Reset, SendError};
use crate::queue::context::QpContext;
use crate::queue::options::Service;
use crate::queue::record::QpRecord;
use crate::queue::signal::Phase;
use crate::queue::{Qp, Route};
use crate::{Access, Device, Error, Feature, Pending, QKey};

/// In RTS2SQD's modifier: report when the send queue has drained.
const REPORT_DRAINED: u32 = 1 << 31;

impl QpRecord {
    /// Adds a transition to the batch under way. If the queue pair `is_new`, nobody learns of it
    /// when that fails.
    pub(super) fn enter(
        &self,
        batch: &mut OperationQueue,
        opcode: Opcode,
        context: &QpContext,
        is_new: bool,
    ) {
        let (place, state) = (self.qp.place(), QpState::from_code(context.flags.state()));
        let before = self.signal().planned();
        self.signal().plan(state);
        let mut notice = Notice::enter(&self.signals, place, state, is_new);
        notice.needs = match (before, state) {
            (Reset, _) => self.srq.map(|(index, _)| (index, None)),
            (_, QpState::Error) => Some((place, None)),
            _ => Some((place, Some(before))),
        };
        let report = if opcode == Opcode::Rts2SqdQp {
            REPORT_DRAINED
        } else {
            0
        };
        let command = Command::new(opcode, self.qp.number().get() | report);
        batch.append(&command.inbox(context), notice.into());
    }

    fn expect(&self, allowed: &[QpState]) -> Result<(), Error> {
        match self.state() {
            state if allowed.contains(&state) => Ok(()),
            state => Err(Error::QpState(state)),
        }
    }

    fn expect_peer(&self) -> Result<(), Error> {
        match self.service.is_connected() {
            true => Ok(()),
            false => Err(Error::Invalid("this kind of queue pair has no peer")),
        }
    }

    /// Makes a transition that says no more than `edit` adds.
    fn change(
        &self,
        batch: &mut OperationQueue,
        opcode: Opcode,
        state: QpState,
        edit: fn(&Self, &mut QpContext),
    ) -> Pending<()> {
        let mut context = self.context(state);
        edit(self, &mut context);
        self.enter(batch, opcode, &context, false);
        batch.end_batch()
    }

    /// Changes a setting without leaving the state.
    fn amend(
        &mut self,
        batch: &mut OperationQueue,
        change: impl FnOnce(&mut Self),
        edit: fn(&Self, &mut QpContext),
    ) -> Result<Pending<()>, Error> {
        let state = self.state();
        let opcode = match state {
            Init => Opcode::Init2InitQp,
            Paused => Opcode::Sqd2SqdQp,
            ReadyToSend => Opcode::Rts2RtsQp,
            _ => return Err(Error::QpState(state)),
        };
        change(self);
        Ok(self.change(batch, opcode, state, edit))
    }
}

impl<P: Platform> Device<P> {
    fn check_route(&self, route: &Route) -> Result<(), Error> {
        let (card, path) = (self.capabilities(), &route.path);
        route.check(card.max_initiator_depth, card.max_responder_depth)?;
        let port = self.port(path.port)?;
        if port.link_layer != path.link_layer() {
            return Err(Error::WrongLinkLayer {
                port: path.port,
                needed: path.link_layer(),
            });
        }
        Error::check_limit(
            "bytes of MTU",
            route.mtu.bytes() as u32,
            port.max_mtu.bytes() as u32,
        )?;
        port.check_pkey_index(path.pkey_index)?;
        if let Some(global) = &path.global {
            Error::check_limit(
                "GIDs",
                u32::from(global.source_index) + 1,
                port.gid_table_len.into(),
            )?;
        }
        #[cfg(feature = "roce")]
        if let Some(ethernet) = &path.ethernet {
            card.require(if ethernet.version == crate::RoceVersion::V2 {
                Feature::RoceV2
            } else {
                Feature::RoceV1
            })?;
        }
        Ok(())
    }

    /// Takes a connected queue pair one or two states along, `from` one `to` the other.
    fn follow_route(
        &mut self,
        qp: Qp,
        route: &Route,
        from: QpState,
        to: QpState,
    ) -> Result<Pending<()>, Error> {
        let checked = self.check_route(route);
        let card = self.capabilities();
        let (longest_message, roce_v2) = (card.max_message_bytes, card.has(Feature::RoceV2));
        let rates = self.hca.home.static_rates();
        let (record, batch) = self.hca.batch_for(qp, to as usize - from as usize)?;
        record.expect_peer()?;
        record.expect(&[from])?;
        checked?;
        if from == Init {
            (record.port, record.peer) = (route.path.port, Some((route.path, route.peer)));
            record.responder_depth = if record.service.is_reliable() {
                route.responder_depth
            } else {
                0
            };
            record.start_receiving();
            let context = record.to_receiving(route, longest_message, rates);
            record.enter(batch, Opcode::Init2RtrQp, &context, false);
        }
        if to == ReadyToSend {
            let lacks_read_depth = &record.signal().lacks_read_depth;
            lacks_read_depth.store(route.initiator_depth == 0, Release);
            let context = record.to_sending(Some(route), roce_v2);
            record.enter(batch, Opcode::Rtr2RtsQp, &context, false);
        }
        Ok(batch.end_batch())
    }

    /// Gives a new queue pair its peer: [`ready_to_receive`](Self::ready_to_receive), then
    /// [`ready_to_send`](Self::ready_to_send).
    #[doc(alias = "ibv_modify_qp")]
    pub fn connect_qp(&mut self, qp: Qp, route: &Route) -> Result<Pending<()>, Error> {
        self.follow_route(qp, route, Init, ReadyToSend)
    }

    /// Has a new queue pair take its peer's messages. The first of them raises
    /// [`QpEvent::CommunicationEstablished`](crate::QpEvent::CommunicationEstablished).
    pub fn ready_to_receive(&mut self, qp: Qp, route: &Route) -> Result<Pending<()>, Error> {
        self.follow_route(qp, route, Init, ReadyToReceive)
    }

    /// Lets a queue pair that is ready to receive send too, from when this operation has ended.
    pub fn ready_to_send(&mut self, qp: Qp, route: &Route) -> Result<Pending<()>, Error> {
        self.follow_route(qp, route, ReadyToReceive, ReadyToSend)
    }

    /// Changes what the peer of a new, connected or paused queue pair may do.
    pub fn set_qp_access(&mut self, qp: Qp, access: Access) -> Result<Pending<()>, Error> {
        let (record, batch) = self.hca.batch_for(qp, 1)?;
        record.expect_peer()?;
        record.amend(batch, |record| record.access = access, QpRecord::grant)
    }

    /// Changes the key that a datagram queue pair's senders must know.
    pub fn set_qp_qkey(&mut self, qp: Qp, qkey: QKey) -> Result<Pending<()>, Error> {
        let (record, batch) = self.hca.batch_for(qp, 1)?;
        if record.service != Service::Datagram {
            return Err(Error::Invalid("only a datagram queue pair has a Q_Key"));
        }
        record.amend(batch, |record| record.qkey = qkey, QpRecord::set_qkey)
    }

    /// Moves a datagram queue pair to another entry of its port's P_Key table. It keeps its
    /// receives, and is paused meanwhile, since only then may the entry change.
    pub fn set_qp_pkey_index(&mut self, qp: Qp, index: u8) -> Result<Pending<()>, Error> {
        let port = self.hca.record(qp)?.port;
        self.port(port)?.check_pkey_index(index)?;
        let (record, batch) = self.hca.batch_for(qp, 3)?;
        if record.service != Service::Datagram {
            return Err(Error::Invalid(
                "a connected queue pair takes its P_Key from its route",
            ));
        }
        record.expect(&[ReadyToSend])?;
        record.pkey_index = index;
        let mut context = record.context(Paused);
        record.enter(batch, Opcode::Rts2SqdQp, &context, false);
        context.pri_path.fl_pkey_index.set_pkey_index(index);
        context.optpar.set_pkey_index(true);
        record.enter(batch, Opcode::Sqd2SqdQp, &context, false);
        Ok(record.change(batch, Opcode::Sqd2RtsQp, ReadyToSend, |_, _| {}))
    }

    /// Has the card start no more sends, and raise
    /// [`QpEvent::SendQueueDrained`](crate::QpEvent::SendQueueDrained) when those under way are
    /// done. Requests can still be posted, and wait for [`resume_qp`](Self::resume_qp).
    pub fn pause_qp(&mut self, qp: Qp) -> Result<Pending<()>, Error> {
        let (record, batch) = self.hca.batch_for(qp, 1)?;
        record.expect(&[ReadyToSend])?;
        Ok(record.change(batch, Opcode::Rts2SqdQp, Paused, |_, _| {}))
    }

    /// Lets a queue pair send again: one that was paused and has drained, or an unreliable one
    /// after a send has failed.
    pub fn resume_qp(&mut self, qp: Qp) -> Result<Pending<()>, Error> {
        let (record, batch) = self.hca.batch_for(qp, 1)?;
        let opcode = match record.state() {
            Paused => Opcode::Sqd2RtsQp,
            SendError => Opcode::SqErr2RtsQp,
            state => return Err(Error::QpState(state)),
        };
        record.signal().syndrome.store(0, Release);
        Ok(record.change(batch, opcode, ReadyToSend, |_, _| {}))
    }

    /// Fails a queue pair on purpose: posts are refused, and the card completes what is outstanding
    /// as [flushed](crate::queue::Failure::Flushed).
    pub fn flush_qp(&mut self, qp: Qp) -> Result<Pending<()>, Error> {
        let (record, batch) = self.hca.batch_for(qp, 1)?;
        if record.state() == Reset || record.is_broken() {
            return self.reset_qp(qp);
        }
        record.signals.announce(qp.place(), Phase::Closed);
        Ok(record.change(batch, Opcode::ToErrQp, QpState::Error, |_, _| {}))
    }

    /// Takes a queue pair from the card, and has its set flush what is outstanding. It keeps its
    /// number and rings for [`restart_qp`](Self::restart_qp).
    pub fn reset_qp(&mut self, qp: Qp) -> Result<Pending<()>, Error> {
        self.hca.take_back_qp(qp, false)
    }

    /// Destroys a queue pair. Once this operation has ended, polling its set flushes what was
    /// outstanding, with a shared receive that a message was half-way into, and then frees the rest.
    #[doc(alias = "ibv_destroy_qp")]
    pub fn destroy_qp(&mut self, qp: Qp) -> Result<Pending<()>, Error> {
        self.hca.take_back_qp(qp, true)
    }
}
