//! Watching send queues from the node: keep-alive, and the wait for sends while closing.
//!
//! Both only ask the card, so they work whether or not a connection's set is polled, and wherever it is.

use core::task::Poll;
use core::time::Duration;

use bareverbs_hal::{Instant, OutOfTableMemory, Platform, Table, TableMemory};
use bareverbs_mlx4::Pending;
use bareverbs_mlx4::queue::{SendReport, Sends};

use super::slots::Worklist;
use super::{BUDGET, Node};
use crate::fifo::Fifo;
use crate::{Closed, ConnectionId, DeviceError, cm};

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

pub(super) struct Watch {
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

impl Watch {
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
}

impl<P: Platform> Node<P> {
    pub(super) fn watch_sends(&mut self) -> Instant {
        self.collect_reports();
        for _ in 0..BUDGET {
            let watch = &mut self.watch;
            if watch.unseen == 0 && watch.next_look <= self.now {
                (watch.unseen, watch.next_look) = (watch.lingering.len(), Instant::NEVER);
            }
            let next_turn = watch.next_turn();
            if watch.unseen == 0 && next_turn > self.now {
                return next_turn.min(watch.next_look);
            }
            // The end of a command brings the next poll.
            if watch.queries.room() == 0 || self.reserve_commands(1) == Err(DeviceError::Busy) {
                return Instant::NEVER;
            }
            self.stirred = true;
            if next_turn <= self.now {
                self.take_turn(next_turn);
            }
            if self.watch.unseen != 0 && self.watch.queries.room() != 0 {
                self.look_at_lingering();
            }
        }
        self.now
    }

    fn take_turn(&mut self, due: Instant) -> Option<()> {
        let (watch, now) = (&mut self.watch, self.now);
        let index = watch.alive.take()?;
        let slot = self.slots.at(index)?;
        let interval = slot.keep_alive_interval()?;
        watch.alive.add(index);
        (watch.turn_by[index], watch.last_turn) = (now + watch.round, due);
        // One with a longer interval lets turns pass.
        if slot.check_by <= now + watch.round || interval <= watch.round {
            slot.check_by = now + interval;
            let id = slot.id;
            self.query_sends(id, false);
        }
        Some(())
    }

    fn look_at_lingering(&mut self) -> Option<()> {
        let watch = &mut self.watch;
        watch.unseen -= 1;
        if watch.unseen == 0 {
            watch.next_look = watch.next_look.min(self.now + watch.pause);
            watch.pause = LINGER_PAUSES.1.min(2 * watch.pause);
        }
        let index = watch.lingering.take()?;
        let id = self.slots.at(index).filter(|slot| slot.lingers())?.id;
        match self.device.close_sends(id.qp()) {
            Ok(false) => {
                watch.lingering.add(index);
                self.query_sends(id, false);
            }
            // If it is gone, its set was dropped with nothing outstanding.
            Ok(true) | Err(_) => self.slots.fail(index, Closed::Here),
        }
        Some(())
    }

    /// If the card has no room for it, or has lost the queue pair, the next turn tells.
    fn query_sends(&mut self, id: ConnectionId, is_second: bool) {
        if let Ok(report) = self.device.query_sends(id.qp()) {
            self.watch.queries.push(Query {
                id,
                report,
                is_second,
            });
        }
    }

    fn collect_reports(&mut self) {
        while let Some(query) = self.watch.queries.front_mut()
            && let Poll::Ready(report) = self.device.check(&mut query.report)
        {
            let (id, is_second) = (query.id, query.is_second);
            self.watch.queries.discard();
            self.stirred = true;
            let Ok(slot) = self.slots.get(id) else {
                continue;
            };
            let peer = slot.cm_id.and_then(|cm_id| self.cm.agreement(cm_id).ok());
            let probe = peer.filter(|_| slot.keep_alive_interval().is_some());
            let probe = probe.and_then(cm::Agreement::probe);
            let has_left = slot.cm_id.map(|cm_id| self.cm.state(cm_id));
            // One that was given up has only the cause of its end to tell of a loss.
            let has_left = has_left == Some(cm::State::DisconnectRequested) && !slot.is_released;
            let (lingers, is_late) = (slot.lingers(), slot.linger_until <= self.now);
            let sends = report.and_then(|report| self.device.review_sends(id.qp(), report, probe));
            let reason = match sends {
                Ok(Sends::Settling) if !is_second => {
                    self.query_sends(id, true);
                    continue;
                }
                Ok(Sends::Done) if lingers => Closed::Here,
                _ if has_left => Closed::ByPeer,
                Ok(Sends::Failed | Sends::PeerDead) if lingers => Closed::Undelivered,
                Ok(Sends::PeerDead) => Closed::PeerDead,
                Ok(Sends::Failed) => Closed::Broken,
                _ if is_late => Closed::Undelivered,
                _ => continue,
            };
            self.slots.fail(id.index(), reason);
        }
    }
}
