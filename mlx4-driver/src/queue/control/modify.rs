//! Moving a queue pair from state to state. None of it needs the set, which may be on another core.

use core::sync::atomic::Ordering::Release;

use bareverbs_hal::Platform;

use super::QpState::{self, Init, Paused, ReadyToReceive, ReadyToSend, Reset, SendError};
use super::context::QpContext;
use super::notice::Notice;
use super::record::QpRecord;
use crate::command::{Command, Opcode};
use crate::memory::Access;
use crate::queue::options::Service;
use crate::queue::signal::Phase;
use crate::queue::{Qp, Route};
use crate::{Device, Error, Feature, Pending, PortNumber, QKey};

/// In RTS2SQD's modifier: report when the send queue has drained.
const REPORT_DRAINED: u32 = 1 << 31;
const MOST_TRANSITIONS: usize = 3;

pub(super) struct Transition {
    pub(super) opcode: Opcode,
    pub(super) state: QpState,
    pub(super) context: QpContext,
    /// Whether nobody will learn of the queue pair if this fails.
    pub(super) is_new: bool,
}

impl Transition {
    fn new(opcode: Opcode, state: QpState, context: QpContext) -> Self {
        Self {
            opcode,
            state,
            context,
            is_new: false,
        }
    }
}

impl<P: Platform> Device<P> {
    pub(super) fn expect_state(&self, qp: Qp, allowed: &[QpState]) -> Result<&QpRecord, Error> {
        let record = self.record(qp)?;
        let state = record.state();
        if allowed.contains(&state) {
            Ok(record)
        } else {
            Err(Error::QpState(state))
        }
    }

    pub(super) fn transition(
        &mut self,
        qp: Qp,
        transitions: &[Transition],
    ) -> Result<Pending<()>, Error> {
        // First, so that a refusal leaves the planned state alone.
        self.reserve_commands(transitions.len())?;
        let record = self.record(qp)?;
        let mut commands = heapless::Vec::<_, MOST_TRANSITIONS>::new();
        commands.extend(transitions.iter().map(|transition| {
            let before = record.signal().planned();
            record.signal().plan(transition.state);
            let report = if transition.opcode == Opcode::Rts2SqdQp {
                REPORT_DRAINED
            } else {
                0
            };
            let notice = Notice::enter(
                &record.signals,
                qp.place(),
                transition.state,
                transition.is_new,
            );
            let notice = match (before, transition.state, record.srq) {
                (Reset, _, None) => notice,
                (Reset, _, Some((index, _))) => notice.needing(index, None),
                (_, QpState::Error, _) => notice.needing(qp.place(), None),
                _ => notice.needing(qp.place(), Some(before)),
            };
            Command::new(transition.opcode, qp.number().get() | report)
                .input(&transition.context)
                .purpose(notice.into())
        }));
        self.submit(&mut commands)
    }

    /// Makes a transition that says no more than `edit` adds.
    fn plain_transition(
        &mut self,
        qp: Qp,
        opcode: Opcode,
        state: QpState,
        edit: fn(&QpRecord, &mut QpContext),
    ) -> Result<Pending<()>, Error> {
        let record = self.record(qp)?;
        let mut context = record.context(state);
        edit(record, &mut context);
        self.transition(qp, &[Transition::new(opcode, state, context)])
    }

    pub(super) fn check_pkey_index(&self, port: PortNumber, index: u8) -> Result<(), Error> {
        let entries = self.port(port)?.pkey_table_len.max(1);
        Error::check_limit("P_Keys", u32::from(index) + 1, entries.into())
    }

    fn check_route(
        &mut self,
        qp: Qp,
        route: &Route,
        from: QpState,
        commands: usize,
    ) -> Result<(), Error> {
        if !self.record(qp)?.service.is_connected() {
            return Err(Error::Invalid("this kind of queue pair has no peer"));
        }
        self.expect_state(qp, &[from])?;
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
        self.check_pkey_index(path.port, path.pkey_index)?;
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
        self.reserve_commands(commands)
    }

    fn receiving(&mut self, qp: Qp, route: &Route) -> Result<Transition, Error> {
        let longest_message = self.capabilities().max_message_bytes;
        let record = self.record_mut(qp)?;
        (record.port, record.peer) = (route.path.port, Some((route.path, route.peer)));
        record.responder_depth = if record.service.is_reliable() {
            route.responder_depth
        } else {
            0
        };
        Ok(Transition::new(
            Opcode::Init2RtrQp,
            ReadyToReceive,
            record.to_receiving(route, longest_message),
        ))
    }

    fn sending(&self, qp: Qp, route: &Route) -> Result<Transition, Error> {
        let context = self
            .record(qp)?
            .to_sending(Some(route), self.capabilities().has(Feature::RoceV2));
        Ok(Transition::new(Opcode::Rtr2RtsQp, ReadyToSend, context))
    }

    /// Gives a new queue pair its peer: [`ready_to_receive`](Self::ready_to_receive), then
    /// [`ready_to_send`](Self::ready_to_send).
    pub fn connect_qp(&mut self, qp: Qp, route: &Route) -> Result<Pending<()>, Error> {
        self.check_route(qp, route, Init, 2)?;
        let transitions = [self.receiving(qp, route)?, self.sending(qp, route)?];
        self.transition(qp, &transitions)
    }

    /// Has a new queue pair take its peer's messages. The first of them raises
    /// [`QpEvent::CommunicationEstablished`](crate::QpEvent::CommunicationEstablished).
    pub fn ready_to_receive(&mut self, qp: Qp, route: &Route) -> Result<Pending<()>, Error> {
        self.check_route(qp, route, Init, 1)?;
        let transition = self.receiving(qp, route)?;
        self.transition(qp, &[transition])
    }

    /// Lets a queue pair that is ready to receive send too, from when this operation has ended.
    pub fn ready_to_send(&mut self, qp: Qp, route: &Route) -> Result<Pending<()>, Error> {
        self.check_route(qp, route, ReadyToReceive, 1)?;
        self.transition(qp, &[self.sending(qp, route)?])
    }

    /// Changes a setting without leaving the state.
    fn amend(
        &mut self,
        qp: Qp,
        change: impl FnOnce(&mut QpRecord),
        edit: fn(&QpRecord, &mut QpContext),
    ) -> Result<Pending<()>, Error> {
        self.reserve_commands(1)?;
        let state = self.expect_state(qp, &[Init, ReadyToSend, Paused])?.state();
        let opcode = match state {
            Init => Opcode::Init2InitQp,
            Paused => Opcode::Sqd2SqdQp,
            _ => Opcode::Rts2RtsQp,
        };
        change(self.record_mut(qp)?);
        self.plain_transition(qp, opcode, state, edit)
    }

    /// Changes what the peer of a new, connected or paused queue pair may do.
    pub fn set_qp_access(&mut self, qp: Qp, access: Access) -> Result<Pending<()>, Error> {
        if !self.record(qp)?.service.is_connected() {
            return Err(Error::Invalid("this kind of queue pair has no peer"));
        }
        self.amend(qp, |record| record.access = access, QpRecord::grant)
    }

    /// Changes the key that a datagram queue pair's senders must know.
    pub fn set_qp_qkey(&mut self, qp: Qp, qkey: QKey) -> Result<Pending<()>, Error> {
        if self.record(qp)?.service != Service::Datagram {
            return Err(Error::Invalid("only a datagram queue pair has a Q_Key"));
        }
        self.amend(qp, |record| record.qkey = qkey, QpRecord::set_qkey)
    }

    /// Has the card start no more sends, and raise
    /// [`QpEvent::SendQueueDrained`](crate::QpEvent::SendQueueDrained) when those under way are
    /// done. Requests can still be posted, and wait for [`resume_qp`](Self::resume_qp).
    pub fn pause_qp(&mut self, qp: Qp) -> Result<Pending<()>, Error> {
        self.expect_state(qp, &[ReadyToSend])?;
        self.plain_transition(qp, Opcode::Rts2SqdQp, Paused, |_, _| {})
    }

    /// Lets a queue pair send again: one that was paused and has drained, or an unreliable one
    /// after a send has failed.
    pub fn resume_qp(&mut self, qp: Qp) -> Result<Pending<()>, Error> {
        self.reserve_commands(1)?;
        let record = self.expect_state(qp, &[Paused, SendError])?;
        let opcode = if record.state() == Paused {
            Opcode::Sqd2RtsQp
        } else {
            Opcode::SqErr2RtsQp
        };
        record.signal().syndrome.store(0, Release);
        self.plain_transition(qp, opcode, ReadyToSend, |_, _| {})
    }

    /// Fails a queue pair on purpose: posts are refused, and the card completes what is outstanding
    /// as [flushed](crate::queue::Failure::Flushed).
    pub fn flush_qp(&mut self, qp: Qp) -> Result<Pending<()>, Error> {
        self.reserve_commands(1)?;
        let record = self.record(qp)?;
        if record.state() == Reset {
            return Ok(Pending::ready(()));
        }
        record.signals.announce(qp.place(), Phase::Closed);
        self.plain_transition(qp, Opcode::ToErrQp, QpState::Error, |_, _| {})
    }

    /// Takes a queue pair from the card, and has its set flush what is outstanding. It keeps its
    /// number and rings for [`restart_qp`](Self::restart_qp).
    pub fn reset_qp(&mut self, qp: Qp) -> Result<Pending<()>, Error> {
        self.take_back_qp(qp, false)
    }

    /// Destroys a queue pair. Once this operation has ended, polling its set flushes what was
    /// outstanding and then frees the rest.
    ///
    /// A receive of a shared queue that a message is half-way into stays out until that queue is
    /// destroyed. To avoid this, [flush](Self::flush_qp) first and wait for
    /// [`QpEvent::LastReceiveTaken`](crate::QpEvent::LastReceiveTaken).
    pub fn destroy_qp(&mut self, qp: Qp) -> Result<Pending<()>, Error> {
        self.take_back_qp(qp, true)
    }

    fn take_back_qp(&mut self, qp: Qp, for_good: bool) -> Result<Pending<()>, Error> {
        self.reserve_commands(1)?;
        let record = self.record_mut(qp)?;
        if record.state() == Reset && !for_good {
            return Ok(Pending::ready(()));
        }
        record.destroyed = for_good;
        record.signal().plan(Reset);
        record.signals.announce(qp.place(), Phase::Closed);
        let notice = Notice::enter(&record.signals, qp.place(), Reset, for_good);
        if for_good {
            // The card should not deliver a group's datagrams to a queue pair that it does not hold.
            self.tables.groups.orphan(Some(qp.number()));
        }
        self.submit(&mut [
            Command::take_back(Opcode::ToRstQp, qp.number().get()).purpose(notice.into())
        ])
    }
}
