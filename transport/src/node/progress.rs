//! Keeps each queue pair in step with its connection manager's state.

use core::task::Poll;
use core::time::Duration;

use bareverbs_hal::{Instant, OutOfTableMemory, Platform, TableMemory};
use bareverbs_mlx4::{Pending, Psn};

use super::slots::{QpPhase, Worklist};
use super::{BUDGET, Node};
use crate::cm::{self, Ending};
use crate::fifo::Fifo;
use crate::{Closed, ConnectionId, ConnectionState, DeviceError, Error, Silence};

/// Places in the device's queue that connections leave to management and to the program.
const SPARE_COMMANDS: usize = 4;
/// Bringing a queue pair up takes two commands.
const STEP_COMMANDS: usize = 2;
/// How often connections that lack a path or the peer's confirmation are looked at.
const PROBE_INTERVAL: Duration = Duration::from_millis(250);

/// Operations of connections that may be with the firmware at once.
fn most_commands(connections: usize) -> usize {
    (4 * connections).clamp(4, 32)
}

/// What connections are waiting for.
pub(super) struct Progress {
    /// In the order that firmware finishes them.
    commands: Fifo<(ConnectionId, Pending<()>)>,
    /// Those that need a path, and how many of them have not asked since the last news.
    pub(super) resolving: Worklist,
    pub(super) unasked: usize,
    /// A question that found its table full gets no news when there is room.
    next_ask: Instant,
    /// Those that have replied and await the confirmation, and how many are due a look.
    unconfirmed: Worklist,
    unprobed: usize,
    next_probe: Instant,
    probe: Option<(ConnectionId, Pending<Psn>)>,
}

impl Progress {
    pub(super) fn new(
        memory: &mut dyn TableMemory,
        connections: usize,
    ) -> Result<Self, OutOfTableMemory> {
        Ok(Self {
            commands: Fifo::new(memory, most_commands(connections))?,
            resolving: Worklist::new(memory, connections)?,
            unasked: 0,
            next_ask: Instant::ZERO,
            unconfirmed: Worklist::new(memory, connections)?,
            unprobed: 0,
            next_probe: Instant::NEVER,
            probe: None,
        })
    }

    pub(super) fn table_bytes(connections: usize) -> usize {
        Fifo::<(ConnectionId, Pending<()>)>::table_bytes(most_commands(connections))
            + 2 * Worklist::table_bytes(connections)
    }

    pub(super) fn resolve(&mut self, index: usize) {
        self.resolving.add(index);
        self.ask_again();
    }

    /// Something has happened that may have found a path, or shown that there is none.
    pub(super) fn ask_again(&mut self) {
        self.unasked = self.resolving.len();
    }
}

impl<P: Platform> Node<P> {
    pub(super) fn reserve_commands(&mut self, count: usize) -> Result<(), DeviceError> {
        if self.progress.commands.room() < count {
            return Err(DeviceError::Busy);
        }
        self.device.reserve_commands(count + SPARE_COMMANDS)
    }

    /// Holds a connection's next step back until `pending` is done.
    pub(super) fn await_command(&mut self, index: usize, pending: Pending<()>) {
        if let Some(slot) = self.slots.at(index) {
            slot.commands += 1;
            self.progress.commands.push((slot.id, pending));
            self.stirred = true;
        }
    }

    /// The queue pair is gone.
    pub(super) fn forget(&mut self, index: usize) {
        self.collect_commands();
        // The program has yet to hear why the card refused to make it, or that sends were lost.
        let cm_id = match self.slots.at(index) {
            Some(slot) if slot.was_refused || slot.owes_event() => self.slots.orphan(index),
            _ => self.slots.remove(index).and_then(|slot| slot.cm_id),
        };
        self.let_go(index, cm_id);
    }

    /// Gives up what the protocols hold for a queue pair that is gone.
    pub(super) fn let_go(&mut self, _index: usize, cm_id: Option<cm::ConnectionId>) {
        #[cfg(feature = "ip")]
        if let Some(leave_groups) = self.network.leave_groups {
            leave_groups(self, _index);
        }
        if let Some(cm_id) = cm_id {
            self.cm.release(self.now, cm_id);
        }
    }

    pub(super) fn advance_connections(&mut self) -> Instant {
        self.collect_commands();
        self.collect_changes();
        if self.progress.next_ask <= self.now {
            self.progress.ask_again();
            self.progress.next_ask = self.now + PROBE_INTERVAL;
        }
        if let Some(resolve_paths) = self.resolver {
            resolve_paths(self);
        }
        for _ in 0..BUDGET {
            let Some(index) = self.slots.due.first() else {
                break;
            };
            if matches!(self.reserve_commands(STEP_COMMANDS), Err(DeviceError::Busy)) {
                break;
            }
            self.slots.due.take();
            self.stirred = true;
            match self.step(index) {
                Ok(()) => {}
                Err(Error::Closed(reason)) => self.slots.fail(index, reason),
                Err(Error::Device(error)) => self.slots.fail(index, Closed::Device(error)),
                // The manager's state has moved on, which brings the slot here again.
                Err(_) => {}
            }
        }
        match self.progress.resolving.len() {
            0 => self.probe(),
            _ => self.probe().min(self.progress.next_ask),
        }
    }

    fn collect_commands(&mut self) {
        while let Some((id, pending)) = self.progress.commands.front_mut()
            && let (id, Poll::Ready(outcome)) = (*id, self.device.check(pending))
        {
            self.progress.commands.discard();
            self.stirred = true;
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
    }

    fn collect_changes(&mut self) {
        for _ in 0..BUDGET {
            let Some(cm_id) = self.cm.next_change() else {
                return;
            };
            self.stirred = true;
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
                self.wind_down(index, reason);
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
                let route = self.card_route(self.cm.agreement(cm_id)?, &terms)?;
                let responder_depth = self.cm.agreement(cm_id)?.responder_resources;
                self.note_handshake(ConnectionId(qp), responder_depth);
                let connected = self.device.connect_qp(qp, &route)?;
                self.await_command(index, connected);
            }
            (cm::State::Accepted, _) if is_datagram => {
                (slot.cm_id, slot.state) = (None, ConnectionState::Idle);
                self.cm.reply(self.now, cm_id)?;
                self.cm.release(self.now, cm_id);
            }
            (cm::State::Accepted, _) => {
                self.cm.reply(self.now, cm_id)?;
                self.progress.unconfirmed.add(index);
                self.progress.next_probe = self.progress.next_probe.min(self.now + PROBE_INTERVAL);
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
                self.distrust_path(cm_id, reason);
                self.slots
                    .announce(index, ConnectionState::LookupFailed(reason));
            }
            _ => {}
        }
        Ok(())
    }

    fn explain(&self, cm_id: cm::ConnectionId, ending: Ending) -> Result<Closed, Error> {
        let route = &self.cm.agreement(cm_id)?.path.route;
        Ok(match ending {
            Ending::Local => Closed::Here,
            Ending::Peer => Closed::ByPeer,
            Ending::Rejected(reason) => Closed::Rejected(reason),
            Ending::Stale => Closed::PeerRestarted,
            Ending::TimedOut => Closed::NoAnswer(Silence {
                gid: route.remote_gid,
                roce: route.ethernet.map(|ethernet| ethernet.version),
            }),
        })
    }

    /// Finds connections whose data has overtaken a lost confirmation.
    ///
    /// Their queue pairs can send before the reply goes out, so that a program can answer any
    /// message it receives; the card reports a first packet only to one that cannot.
    fn probe(&mut self) -> Instant {
        if let Some((id, pending)) = &mut self.progress.probe {
            let (id, Poll::Ready(outcome)) = (*id, self.device.check(pending)) else {
                return Instant::NEVER;
            };
            self.progress.probe = None;
            if let (Some((cm_id, first)), Ok(expected)) = (self.unconfirmed(id.index()), outcome)
                && expected != first
                && self.slots.get(id).is_ok()
            {
                self.cm.data_arrived(cm_id);
                self.stirred = true;
            }
        }
        if self.progress.next_probe <= self.now {
            self.progress.unprobed = self.progress.unconfirmed.len();
            self.progress.next_probe = Instant::NEVER;
        }
        for _ in 0..self.progress.unprobed.min(BUDGET) {
            self.progress.unprobed -= 1;
            self.stirred = true;
            if let Some(index) = self.progress.unconfirmed.take()
                && self.unconfirmed(index).is_some()
            {
                self.start_probe(index);
                break;
            }
        }
        self.progress.next_probe
    }

    fn start_probe(&mut self, index: usize) {
        self.progress.unconfirmed.add(index);
        self.progress.next_probe = self.now + PROBE_INTERVAL;
        // One that has only just replied is spared the command.
        if let Some(slot) = self.slots.at(index)
            && core::mem::replace(&mut slot.overdue, true)
        {
            self.progress.probe = self
                .device
                .query_receive_psn(slot.id.qp())
                .ok()
                .map(|query| (slot.id, query));
        }
    }

    /// The sequence number of the first packet, if the connection still awaits its confirmation.
    fn unconfirmed(&mut self, index: usize) -> Option<(cm::ConnectionId, Psn)> {
        let cm_id = self
            .slots
            .at(index)?
            .cm_id
            .filter(|&id| self.cm.state(id) == cm::State::ReplySent)?;
        Some((cm_id, self.cm.agreement(cm_id).ok()?.receive_psn))
    }
}
