//! Watching send queues from the node: keep-alive, and the wait for sends while closing.
//!
//! Both only ask the card, so they work whether or not a connection's set is polled, and wherever it is.

use core::task::Poll;
use core::time::Duration;

use bareverbs_hal::{Fifo, Instant, OutOfTableMemory, Platform, Table, TableMemory};
use bareverbs_mlx4::queue::{SendReport, Sends};
use bareverbs_mlx4::{Device, Pending};

use super::BUDGET;
use super::commands::QpCommands;
use super::slots::Slots;
use super::worklist::Worklist;
use crate::cm::{self, Cm};
use crate::{Closed, ConnectionId, DeviceError};

/// Few, so that watching thousands of connections holds no other command up.
const QUERIES: usize = 2;
/// The pause between two looks at the connections that linger doubles from the one to the other.
const LINGER_PAUSES: (Duration, Duration) = (Duration::from_micros(50), Duration::from_millis(50));

#[derive(Clone, Copy)]
struct Query {
    id: ConnectionId,
    /// The linger time was over when it was made, so that its answer is the last word.
    is_final: bool,
    /// It is the second of a pair, to settle the first.
    is_second: bool,
}

pub(super) struct SendWatch {
    /// At most one for a connection, since each may pause or resume its queue pair.
    queries: Fifo<(Query, Pending<SendReport>)>,
    /// Those with keep-alive, in the order of their turns, and the latest time for each one's.
    alive: Worklist,
    turn_by: Table<Instant>,
    /// The time in which all of them get a turn: the shortest interval that any asks for.
    round: Duration,
    /// The turns that are left of this round, and the shortest interval that it has met.
    turns_left: usize,
    next_round: Duration,
    last_turn: Instant,
    next_turn: Instant,
    /// Those that are closing, and how many of them are due a look.
    lingering: Worklist,
    unseen: usize,
    pause: Duration,
    next_look: Instant,
    /// It waits for room for a query, which the end of a command will make.
    is_held_up: bool,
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
            turns_left: 0,
            next_round: Duration::MAX,
            last_turn: Instant::ZERO,
            next_turn: Instant::NEVER,
            lingering: Worklist::new(memory, connections)?,
            unseen: 0,
            pause: LINGER_PAUSES.0,
            next_look: Instant::NEVER,
            is_held_up: false,
        })
    }

    pub(super) fn table_bytes(connections: usize) -> usize {
        Fifo::<(Query, Pending<SendReport>)>::table_bytes(QUERIES)
            + 2 * Worklist::table_bytes(connections)
            + Table::<Instant>::bytes_for(connections)
    }

    /// Has a connection checked at least once in every `interval`.
    pub(super) fn keep_alive(&mut self, index: usize, interval: Duration, now: Instant) {
        if self.alive.len() == 0 {
            (self.round, self.last_turn) = (interval, now);
        }
        self.round = self.round.min(interval);
        self.next_round = self.next_round.min(interval);
        if self.alive.add(index) {
            self.turn_by[index] = now + self.round;
        }
        self.plan_turn();
    }

    pub(super) fn linger(&mut self, index: usize) {
        self.lingering.add(index);
        (self.pause, self.next_look) = (LINGER_PAUSES.0, Instant::ZERO);
    }

    /// Turns come early rather than together, so connections made at once are checked one by one.
    fn plan_turn(&mut self) {
        self.next_turn = (self.alive.first()).map_or(Instant::NEVER, |index| {
            self.turn_by[index].min(self.paced_turn())
        });
    }

    fn paced_turn(&self) -> Instant {
        self.last_turn + self.round / self.alive.len().max(1) as u32
    }

    /// When to [poll](Self::poll) at the latest.
    #[inline]
    pub(super) fn deadline(&self) -> Instant {
        match self.unseen {
            _ if self.is_held_up => Instant::NEVER,
            0 => self.next_turn.min(self.next_look),
            _ => Instant::ZERO,
        }
    }

    #[inline]
    pub(super) fn poll<P: Platform>(
        &mut self,
        now: Instant,
        device: &mut Device<P>,
        slots: &mut Slots,
        cm: &Cm,
        commands: &QpCommands,
    ) {
        while let Some((query, pending)) = self.queries.front_mut()
            && let Poll::Ready(report) = device.check(pending)
        {
            let query = *query;
            self.queries.discard();
            self.review(device, slots, cm, query, report);
        }
        for _ in 0..BUDGET {
            self.is_held_up = self.queries.room() == 0;
            if self.deadline() > now {
                return;
            }
            // With no command to end, waiting makes no room.
            self.is_held_up = matches!(commands.reserve(device, 1), Err(DeviceError::Busy))
                && device.has_commands();
            if self.is_held_up {
                return;
            }
            if self.unseen == 0 && self.next_look <= now {
                (self.unseen, self.next_look) = (self.lingering.len(), Instant::NEVER);
            }
            if self.next_turn <= now {
                self.take_turn(now, device, slots);
                self.plan_turn();
            }
            if self.unseen != 0 && self.queries.room() != 0 {
                self.look_at_lingering(now, device, slots);
            }
        }
    }

    fn take_turn<P: Platform>(
        &mut self,
        now: Instant,
        device: &mut Device<P>,
        slots: &mut Slots,
    ) -> Option<()> {
        if self.turns_left == 0 {
            let shortest = core::mem::replace(&mut self.next_round, Duration::MAX);
            if shortest != Duration::MAX {
                self.round = shortest;
            }
            self.turns_left = self.alive.len();
        }
        self.turns_left -= 1;
        // After a gap in polling, only one round is made up for.
        let round_nanos = u64::try_from(self.round.as_nanos()).unwrap_or(u64::MAX);
        let round_ago = Instant::from_nanos(now.as_nanos().saturating_sub(round_nanos));
        let paced = self
            .paced_turn()
            .max(round_ago + self.round / self.alive.len() as u32);

        let index = self.alive.take()?;
        let slot = slots.at(index)?;
        let interval = slot.keep_alive_interval()?;
        self.alive.add(index);
        self.next_round = self.next_round.min(interval);
        (self.turn_by[index], self.last_turn) = (now + self.round, paced.min(now));
        // One with a longer interval lets turns pass.
        if slot.check_by <= now + self.round || interval <= self.round {
            slot.check_by = now + interval;
            let query = Query {
                id: slot.id,
                is_final: false,
                is_second: false,
            };
            // If the card has no room for it, or has lost the queue pair, the next turn tells.
            _ = self.start(device, query);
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
        let slot = slots.at(index).filter(|slot| slot.lingers())?;
        let query = Query {
            id: slot.id,
            is_final: slot.linger_until <= now,
            is_second: false,
        };
        match device.close_sends(query.id.qp()) {
            Ok(false) => {
                self.lingering.add(index);
                if matches!(self.start(device, query), Err(DeviceError::Busy)) && query.is_final {
                    slots.fail(index, Closed::Undelivered);
                }
            }
            // If it is gone, its set was dropped with nothing outstanding.
            Ok(true) | Err(_) => slots.fail(index, Closed::Here),
        }
        Some(())
    }

    /// Does nothing while the connection has another query with the card.
    fn start<P: Platform>(
        &mut self,
        device: &mut Device<P>,
        query: Query,
    ) -> Result<(), DeviceError> {
        if self
            .queries
            .iter_mut()
            .all(|(other, _)| other.id != query.id)
        {
            self.queries
                .push((query, device.query_sends(query.id.qp())?));
        }
        Ok(())
    }

    /// Ends the connection, if that is what the card's report calls for.
    fn review<P: Platform>(
        &mut self,
        device: &mut Device<P>,
        slots: &mut Slots,
        cm: &Cm,
        query: Query,
        report: Result<SendReport, DeviceError>,
    ) {
        let id = query.id;
        let Ok(slot) = slots.get(id) else {
            return;
        };
        let peer = slot.cm_id.and_then(|cm_id| cm.agreement(cm_id).ok());
        let probe = peer.filter(|_| slot.keep_alive_interval().is_some());
        let probe = probe.and_then(cm::Agreement::probe);
        let cm_state = slot.cm_id.map(|cm_id| cm.state(cm_id));
        // One that was given up has only the cause of its end to tell of a loss.
        let has_left = cm_state == Some(cm::State::DisconnectRequested) && !slot.is_released;
        let lingers = slot.lingers();
        let reason = match report.and_then(|report| device.review_sends(id.qp(), report, probe)) {
            Ok(Sends::Settling) if !query.is_second => {
                _ = self.start(
                    device,
                    Query {
                        is_second: true,
                        ..query
                    },
                );
                return;
            }
            Ok(Sends::Done) if lingers => Closed::Here,
            Ok(Sends::Failed | Sends::PeerDead) if has_left => Closed::ByPeer,
            Ok(Sends::Failed | Sends::PeerDead) if lingers => Closed::Undelivered,
            Ok(Sends::PeerDead) => Closed::PeerDead,
            Ok(Sends::Failed) => Closed::Broken,
            _ if !query.is_final => return,
            _ if has_left => Closed::ByPeer,
            _ => Closed::Undelivered,
        };
        slots.fail(id.index(), reason);
    }
}
