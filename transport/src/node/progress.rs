//! Keeps each queue pair in step with its connection manager's state.

use bareverbs_hal::{Instant, Platform};
use bareverbs_mlx4::Pending;

use super::slots::QpPhase;
use super::{BUDGET, Node};
use crate::cm::{self, Ending};
use crate::{Closed, ConnectionId, ConnectionState, DeviceError, Error, Silence};

impl<P: Platform> Node<P> {
    pub(super) fn reserve_commands(&mut self, count: usize) -> Result<(), DeviceError> {
        self.commands.reserve(&mut self.device, count)
    }

    /// Holds a connection's next step back until `pending` is done.
    pub(super) fn await_command(&mut self, index: usize, pending: Pending<()>) {
        if let Some(slot) = self.slots.at(index) {
            slot.commands += 1;
            self.commands.push(slot.id, pending);
        }
    }

    /// The queue pair is gone.
    pub(super) fn forget(&mut self, index: usize) {
        self.collect_commands();
        // The program has yet to hear why the card refused to make it, or that sends were lost.
        let cm_id = match self.slots.at(index) {
            Some(slot) if slot.was_refused || slot.owes_event() => self.slots.orphan(index),
            _ => self.slots.remove(index),
        };
        self.release_protocols(index, cm_id);
    }

    /// Gives up what the protocols hold for a queue pair that is gone.
    pub(super) fn release_protocols(&mut self, _index: usize, cm_id: Option<cm::ConnectionId>) {
        #[cfg(feature = "ip")]
        self.leave_groups(_index);
        if let Some(cm_id) = cm_id {
            self.cm.release(self.now, cm_id);
        }
    }

    /// Returns when to come back.
    pub(super) fn advance_connections(&mut self) -> Instant {
        let (device, slots) = (&mut self.device, &mut self.slots);
        (self.watch).poll(self.now, device, slots, &self.cm, &self.commands);
        self.collect_commands();
        self.advance_resolver();
        self.take_steps();
        let mut rtu = self.rtu.deadline();
        if rtu <= self.now {
            rtu = (self.rtu).poll(self.now, &mut self.device, &mut self.slots, &mut self.cm);
        }
        rtu.min(self.watch.deadline()).min(self.resolver.deadline())
    }

    fn take_steps(&mut self) {
        for _ in 0..BUDGET {
            if self.cm.has_changes() {
                self.collect_changes();
            }
            let Some(index) = self.slots.due.first() else {
                return;
            };
            if matches!(
                self.commands.reserve_step(&mut self.device),
                Err(DeviceError::Busy)
            ) {
                return;
            }
            self.slots.due.take();
            self.owes_turn = true;
            match self.step(index) {
                Ok(()) => {}
                Err(Error::Closed(reason)) => self.slots.fail(index, reason),
                Err(Error::Device(error)) => self.slots.fail(index, Closed::Device(error)),
                // The manager's state has moved on, which brings the slot here again.
                Err(_) => {}
            }
        }
        self.has_connection_work = true;
    }

    #[inline]
    fn collect_commands(&mut self) {
        while let Some((id, outcome)) = self.commands.next_finished(&mut self.device) {
            self.end_command(id, outcome);
        }
    }

    #[inline(never)] // So that a look that finds none saves no registers.
    fn end_command(&mut self, id: ConnectionId, outcome: Result<(), DeviceError>) {
        if let Ok(slot) = self.slots.get_mut(id) {
            slot.commands -= 1;
            slot.was_refused |= outcome.is_err();
            if outcome.is_err() && slot.qp_phase == QpPhase::Flushing {
                slot.qp_phase = QpPhase::Unflushed;
            }
            // Ahead of those that have yet to start, so that a burst is served as it goes.
            self.slots.due.add_first(id.index());
            if let Err(error) = outcome {
                self.slots.fail(id.index(), Closed::Device(error));
            }
        }
    }

    fn collect_changes(&mut self) {
        for _ in 0..BUDGET {
            let Some(cm_id) = self.cm.next_change() else {
                return;
            };
            match (self.slots.find(cm_id), self.cm.state(cm_id)) {
                (Some(index), _) => _ = self.slots.due.add(index),
                // A request that the program took and left, or that the peer withdrew.
                (None, cm::State::Closed(_)) => self.cm.release(self.now, cm_id),
                (None, _) => {}
            }
        }
    }

    fn step(&mut self, index: usize) -> Result<(), Error> {
        let Some(slot) = self.slots.at(index).filter(|slot| slot.commands == 0) else {
            return Ok(());
        };
        let (is_datagram, manual) = (slot.is_datagram(), slot.terms.manual_replies);
        let (cm_id, state) = match (slot.ending, slot.cm_id) {
            (Some(reason), _) => {
                self.tear_down(index, reason);
                return Ok(());
            }
            (None, Some(cm_id)) => (cm_id, self.cm.state(cm_id)),
            (None, None) => return Ok(()),
        };
        if slot.lingers() {
            // One more look tells whether the sends arrived before the peer left.
            if matches!(state, cm::State::DisconnectRequested | cm::State::Closed(_))
                && !is_datagram
            {
                slot.linger_until = self.now;
                self.watch.linger(index);
            }
            return Ok(());
        }
        match (state, slot.qp_phase) {
            (cm::State::Accepted | cm::State::Replied, QpPhase::Created) => {
                slot.qp_phase = QpPhase::Ready;
                let (qp, terms) = (slot.id.qp(), slot.terms);
                let qp_route = self.card_route(self.cm.agreement(cm_id)?, &terms)?;
                let responder_depth = self.cm.agreement(cm_id)?.responder_resources;
                self.note_handshake(ConnectionId(qp), responder_depth);
                let connected = self.device.connect_qp(qp, &qp_route)?;
                self.await_command(index, connected);
            }
            (cm::State::Accepted, _) if is_datagram => {
                slot.cm_id = None;
                slot.set_state(ConnectionState::Idle);
                self.cm.reply(self.now, cm_id)?;
                self.cm.release(self.now, cm_id);
            }
            (cm::State::Accepted, _) => {
                self.cm.reply(self.now, cm_id)?;
                self.rtu.add(self.now, index);
            }
            (cm::State::Replied, _) if manual => {
                self.slots.announce(index, ConnectionState::Replied)
            }
            (cm::State::Replied, _) => self.cm.confirm(cm_id, &[])?,
            (cm::State::Established, _) => {
                if let Some(interval) = slot.terms.keep_alive_interval() {
                    self.watch.keep_alive(index, interval, self.now);
                }
                self.slots.announce(index, ConnectionState::Connected);
            }
            (cm::State::DisconnectRequested, phase) => {
                // Only a peer that was connected disconnects, and its data may be waiting.
                if phase == QpPhase::Ready && matches!(slot.state, ConnectionState::Connecting) {
                    self.slots.announce(index, ConnectionState::Connected);
                }
                return Err(Closed::ByPeer.into());
            }
            (cm::State::Closed(ending), _) => {
                let reason = self.explain(cm_id, ending)?;
                if !is_datagram {
                    return Err(reason.into());
                }
                self.invalidate_path(cm_id, reason);
                self.slots
                    .announce(index, ConnectionState::LookupFailed(reason));
            }
            _ => {}
        }
        Ok(())
    }

    fn explain(&self, cm_id: cm::ConnectionId, ending: Ending) -> Result<Closed, Error> {
        let av = &self.cm.agreement(cm_id)?.path.av;
        Ok(match ending {
            Ending::Local => Closed::Here,
            Ending::Peer => Closed::ByPeer,
            Ending::Rejected(reason) => Closed::Rejected(reason),
            Ending::Stale => Closed::PeerRestarted,
            Ending::TimedOut => Closed::NoAnswer(Silence {
                gid: av.remote_gid,
                roce: av.ethernet.map(|ethernet| ethernet.version),
            }),
        })
    }
}
