//! Watching send queues from the node: keep-alive, and the wait for sends while closing.
//!
//! Both only ask the card, so they work whether or not a connection's set is polled, and wherever it is.

use core::task::Poll;
use core::time::Duration;

use bareverbs_hal::{Instant, OutOfTableMemory, Platform, Table, TableMemory};
use bareverbs_mlx4::queue::{SendReport, Sends};
use bareverbs_mlx4::{Device, Pending};

use super::BUDGET;
use super::commands::QpCommands;
use super::slots::Slots;
use super::worklist::Worklist;
use crate::cm::{self, Cm};
use crate::fifo::Fifo;
use crate::{Closed, ConnectionId, DeviceError};

/// Few, so that watching thousands of connections holds no other command up.
const QUERIES: usize = 2;
/// The pause between two looks at the connections that linger doubles from the one to the other.
const LINGER_PAUSES: (Duration, Duration) = (Duration::from_micros(50), Duration::from_millis(50));

struct Query {
    id: ConnectionId,
    report: Pending<SendReport>,
    /// It is the second of a pair, to settle the first.
    is_second: bool,
}

pub(super) struct SendWatch {
    queries: Fifo<Query>,
    /// Those with keep-alive, in the order of their turns, and the latest time for each one's.
    alive: Worklist,
    turn_by: Table<Instant>,
    /// The time in which all of them get a turn: the shortest interval that any has asked for.
    round: Duration,
    last_turn: Instant,
    /// Those that are closing, and how many of them are due a look.
    lingering: Worklist,
    unseen: usize,
    pause: Duration,
    next_look: Instant,
}

impl SendWatch {
    pub(super) fn new(
        memory: &mut dyn TableMemory,
        connections: usize,
    ) -> Result<Self, OutOfTableMemory> {
        Ok(Self {
            queries: Fifo::new(memory, QUERIES)?,
            alive: Worklist::new(memory, connections)?,
            turn_by: Table::from_fn(memory, connections, |_| Instant::NEVER)?,
            round: Duration::MAX,
            last_turn: Instant::ZERO,
            lingering: Worklist::new(memory, connections)?,
            unseen: 0,
            pause: LINGER_PAUSES.0,
            next_look: Instant::NEVER,
        })
    }

    pub(super) fn table_bytes(connections: usize) -> usize {
        Fifo::<Query>::table_bytes(QUERIES)
            + 2 * Worklist::table_bytes(connections)
            + Table::<Instant>::bytes_for(connections)
    }

    /// Has a connection checked at least once in every `interval`.
    pub(super) fn keep_alive(&mut self, index: usize, interval: Duration, now: Instant) {
        if self.alive.len() == 0 {
            (self.round, self.last_turn) = (interval, now);
        }
        self.round = self.round.min(interval);
        if self.alive.add(index) {
            self.turn_by[index] = now + self.round;
        }
    }

    pub(super) fn linger(&mut self, index: usize) {
        self.lingering.add(index);
        (self.pause, self.next_look) = (LINGER_PAUSES.0, Instant::ZERO);
    }

    /// Turns come early rather than together, so connections made at once are checked one by one.
    fn next_turn(&self) -> Instant {
        self.alive.first().map_or(Instant::NEVER, |index| {
            self.turn_by[index].min(self.last_turn + self.round / self.alive.len() as u32)
        })
    }

    /// Returns when to come back.
    pub(super) fn poll<P: Platform>(
        &mut self,
        now: Instant,
        device: &mut Device<P>,
        slots: &mut Slots,
        cm: &Cm,
        commands: &QpCommands,
    ) -> Instant {
        let mut next = Instant::NEVER;
        while let Some(query) = self.queries.front_mut()
            && let Poll::Ready(report) = device.check(&mut query.report)
        {
            let (id, is_second) = (query.id, query.is_second);
            self.queries.discard();
            next = now;
            self.review(now, device, slots, cm, (id, is_second), report);
        }
        for _ in 0..BUDGET {
            if self.unseen == 0 && self.next_look <= now {
                (self.unseen, self.next_look) = (self.lingering.len(), Instant::NEVER);
            }
            let next_turn = self.next_turn();
            if self.unseen == 0 && next_turn > now {
                return next.min(next_turn).min(self.next_look);
            }
            // The end of a command brings the next poll.
            if self.queries.room() == 0 || commands.reserve(device, 1) == Err(DeviceError::Busy) {
                return next;
            }
            next = now;
            if next_turn <= now {
                self.take_turn(now, device, slots, next_turn);
            }
            if self.unseen != 0 && self.queries.room() != 0 {
                self.look_at_lingering(now, device, slots);
            }
        }
        now
    }

    fn take_turn<P: Platform>(
        &mut self,
        now: Instant,
        device: &mut Device<P>,
        slots: &mut Slots,
        due: Instant,
    ) -> Option<()> {
        let index = self.alive.take()?;
        let slot = slots.at(index)?;
        let interval = slot.keep_alive_interval()?;
        self.alive.add(index);
        (self.turn_by[index], self.last_turn) = (now + self.round, due);
        // One with a longer interval lets turns pass.
        if slot.check_by <= now + self.round || interval <= self.round {
            slot.check_by = now + interval;
            let id = slot.id;
            self.query_sends(device, id, false);
        }
        Some(())
    }

    fn look_at_lingering<P: Platform>(
        &mut self,
        now: Instant,
        device: &mut Device<P>,
        slots: &mut Slots,
    ) -> Option<()> {
        self.unseen -= 1;
        if self.unseen == 0 {
            self.next_look = self.next_look.min(now + self.pause);
            self.pause = LINGER_PAUSES.1.min(2 * self.pause);
        }
        let index = self.lingering.take()?;
        let id = slots.at(index).filter(|slot| slot.lingers())?.id;
        match device.close_sends(id.qp()) {
            Ok(false) => {
                self.lingering.add(index);
                self.query_sends(device, id, false);
            }
            // If it is gone, its set was dropped with nothing outstanding.
            Ok(true) | Err(_) => slots.fail(index, Closed::Here),
        }
        Some(())
    }

    /// If the card has no room for it, or has lost the queue pair, the next turn tells.
    fn query_sends<P: Platform>(
        &mut self,
        device: &mut Device<P>,
        id: ConnectionId,
        is_second: bool,
    ) {
        if let Ok(report) = device.query_sends(id.qp()) {
            self.queries.push(Query {
                id,
                report,
                is_second,
            });
        }
    }

    /// Ends the connection, if that is what the card's report calls for.
    fn review<P: Platform>(
        &mut self,
        now: Instant,
        device: &mut Device<P>,
        slots: &mut Slots,
        cm: &Cm,
        (id, is_second): (ConnectionId, bool),
        report: Result<SendReport, DeviceError>,
    ) {
        let Ok(slot) = slots.get(id) else {
            return;
        };
        let peer = slot.cm_id.and_then(|cm_id| cm.agreement(cm_id).ok());
        let probe = peer.filter(|_| slot.keep_alive_interval().is_some());
        let probe = probe.and_then(cm::Agreement::probe);
        let cm_state = slot.cm_id.map(|cm_id| cm.state(cm_id));
        // One that was given up has only the cause of its end to tell of a loss.
        let has_left = cm_state == Some(cm::State::DisconnectRequested) && !slot.is_released;
        let (lingers, is_late) = (slot.lingers(), slot.linger_until <= now);
        let reason = match report.and_then(|report| device.review_sends(id.qp(), report, probe)) {
            Ok(Sends::Settling) if !is_second => return self.query_sends(device, id, true),
            Ok(Sends::Done) if lingers => Closed::Here,
            _ if has_left => Closed::ByPeer,
            Ok(Sends::Failed | Sends::PeerDead) if lingers => Closed::Undelivered,
            Ok(Sends::PeerDead) => Closed::PeerDead,
            Ok(Sends::Failed) => Closed::Broken,
            _ if is_late => Closed::Undelivered,
            _ => return,
        };
        slots.fail(id.index(), reason);
    }
}
