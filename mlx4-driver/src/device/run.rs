//! A running card: events, health, queued commands and dropped resources.

use core::sync::atomic::Ordering;
use core::{mem, time::Duration};

use bareverbs_hal::{Instant, Platform};

use super::{Next, Phase, StopStep};
use crate::command::{Command, CommandQueue, Opcode, Outcome, Purpose, Request};
use crate::event::Report;
use crate::port::Query;
use crate::registers::ALL_ONES;
use crate::{Device, Error, LinkLayer, PortNumber, ResourceKind, Stage};

/// A crashed firmware keeps its link up and says nothing, so its error buffer is polled. So is
/// the command register, since a reset leaves that buffer empty.
const HEALTH_INTERVAL: Duration = Duration::from_secs(1);
/// Within the ring's slack for entries that are read but not acknowledged.
const EVENTS_PER_STEP: usize = 64;

/// Whose command the card is running.
#[derive(Clone, Copy)]
pub(super) enum InFlight {
    /// The head of the queue.
    Queued,
    PortQuery(PortNumber),
    LaneQuery(PortNumber),
    /// The write that takes a destroyed queue pair out of a group.
    OrphanLeaves,
    /// HW2SW_MPT of a window or fast region, before the head takes their region.
    ChildKey(u32),
    /// One whose outcome changes nothing.
    Aside,
}

/// The kind of object that `opcode` gives to the card (true) or takes from it (false).
fn hand_over(opcode: Opcode) -> Option<(ResourceKind, bool)> {
    Some(match opcode {
        Opcode::Rst2InitQp | Opcode::ToErrQp => (ResourceKind::QueuePair, true),
        Opcode::ToRstQp => (ResourceKind::QueuePair, false),
        Opcode::Sw2HwCq => (ResourceKind::CompletionQueue, true),
        Opcode::Hw2SwCq => (ResourceKind::CompletionQueue, false),
        Opcode::Sw2HwSrq => (ResourceKind::SharedReceiveQueue, true),
        Opcode::Hw2SwSrq => (ResourceKind::SharedReceiveQueue, false),
        Opcode::Sw2HwMpt => (ResourceKind::MemoryKey, true),
        Opcode::Hw2SwMpt => (ResourceKind::MemoryKey, false),
        _ => return None,
    })
}

/// Whether the card may now be using memory that it was told to let go of.
fn is_fatal(error: Error) -> bool {
    match error {
        Error::Command { command, .. } => matches!(hand_over(command), Some((_, false))),
        _ => false,
    }
}

impl<P: Platform> Device<P> {
    pub(super) fn run(&mut self, now: Instant) -> Result<Next, Error> {
        if self.collect_events() {
            return Ok(Next::Now);
        }
        if now >= self.next_health_check {
            self.next_health_check = now + HEALTH_INTERVAL;
            self.check_health()?;
        }
        self.queue_dropped();
        self.follow_queues();
        if self.hcr.is_running() {
            match self.hcr.poll(now)? {
                Outcome::Running(later) => return Ok(Next::At(later)),
                Outcome::Ended(outcome) => self.end_command(outcome, now)?,
            }
            return Ok(Next::Now);
        }
        if let Some(later) = self.drain_qp(now) {
            return Ok(if later > now {
                Next::At(later)
            } else {
                Next::Now
            });
        }
        if self.begin_command(now)? {
            return Ok(Next::Now);
        }
        if self.phase == Phase::Draining {
            self.tables.queues.card_failed();
            self.phase = Phase::Stopping(StopStep::FIRST);
            return Ok(Next::Now);
        }
        let queries = self.ports.iter().map(|port| port.next_query);
        Ok(Next::At(queries.fold(self.next_health_check, Instant::min)))
    }

    /// Says whether the ring may hold more.
    fn collect_events(&mut self) -> bool {
        let mut count = 0;
        while count < EVENTS_PER_STEP
            && let Some(report) = self.ring.next()
        {
            count += 1;
            match report {
                Report::Event(event) => {
                    self.note_queue_event(event);
                    self.tables.backlog.push(event);
                }
                Report::Qp(number, event) => self.note_qp_event(number, event),
                Report::Port(port, event) => self.ports[port.index()].suspect_change(event),
            }
        }
        if count > 0 {
            self.ring.acknowledge();
        }
        count == EVENTS_PER_STEP
    }

    fn check_health(&self) -> Result<(), Error> {
        let buffer = self.bring_up.error_buffer.as_ref();
        match buffer.map_or(0, |(page, offset)| page.read(*offset)) {
            0 => self.hcr.check(),
            ALL_ONES => Err(Error::Vanished),
            code => Err(Error::FirmwareCrashed { code }),
        }
    }

    /// Queues the destruction of dropped resources, behind every command that may use them.
    ///
    /// It leaves a slot free, so that a subnet manager is answered while thousands are destroyed.
    fn queue_dropped(&mut self) {
        let has_room = |commands: &mut CommandQueue| {
            let spare = usize::from(commands.head().is_some());
            commands.reserve(1 + spare).is_ok()
        };
        while has_room(&mut self.tables.commands)
            && let Some(retiree) = self.next_dropped()
        {
            // Nobody waits for the outcome.
            drop(self.queue_retiree(retiree));
        }
    }

    /// Starts or skips the next command, and says whether there was one.
    fn begin_command(&mut self, now: Instant) -> Result<bool, Error> {
        let due = |port: &PortNumber| self.ports[port.index()].next_query <= now;
        if let Some(port) = self.capabilities.ports().find(due) {
            self.begin_port_query(port, now);
            return Ok(true);
        }
        if let Some(entry) = self.tables.groups.remove_orphan() {
            self.write_group(entry, now);
            self.in_flight = InFlight::OrphanLeaves;
            return Ok(true);
        }
        self.in_flight = InFlight::Queued;
        let skipped = self.tables.commands.batch_error();
        let Some(slot) = self.tables.commands.head() else {
            return Ok(false);
        };
        let request = slot.request;
        let outcome = match (skipped, &slot.purpose) {
            (Some(error), _) => Some(Err(error)),
            (_, Purpose::Retire(retiree)) if retiree.closing().is_none() => Some(Ok(())),
            (_, Purpose::Queue(notice)) if notice.is_moot() => Some(Err(Error::Stale)),
            (_, Purpose::PlannedWrite) => match self.tables.groups.next_planned() {
                Some(entry) => self.write_group(entry, now),
                None => Some(Ok(())),
            },
            (_, &Purpose::Leave(member)) => match self.tables.groups.leave(&member) {
                Some(entry) => self.write_group(entry, now),
                None => Some(Err(Error::NotAttached(member.qpn))),
            },
            _ => self.begin_head(&request, now),
        };
        if let Some(outcome) = outcome {
            self.end_head(outcome);
        }
        Ok(true)
    }

    /// Starts a command ahead of the queue. Nobody learns how it ends.
    pub(crate) fn begin_aside(&mut self, command: &Command<'_>, now: Instant) {
        self.in_flight = InFlight::Aside;
        self.hcr.start(command, Stage::Running, now);
    }

    fn begin_port_query(&mut self, number: PortNumber, now: Instant) {
        let port = &mut self.ports[number.index()];
        let infiniband = port.status.link_layer == LinkLayer::InfiniBand;
        let query;
        if infiniband && mem::take(&mut port.lanes_are_stale) {
            // The port stays due, so its state is asked for next.
            (query, self.in_flight) = (Query::lanes(), InFlight::LaneQuery(number));
        } else {
            port.next_query = Instant::NEVER;
            (query, self.in_flight) = (Query::port_info(number), InFlight::PortQuery(number));
        }
        let command = match infiniband {
            true => query.command(number),
            false => Command::new(Opcode::QueryPort, number.get().into()).with_reply(),
        };
        self.hcr.start(&command, Stage::Running, now);
    }

    /// Starts the head of the queue, or gives its outcome if the card need not hear of it.
    fn begin_head(&mut self, request: &Request, now: Instant) -> Option<Result<(), Error>> {
        if request.opcode == Opcode::Hw2SwMpt
            && let Some(child) = self.child_on_card(request.subject)
        {
            self.in_flight = InFlight::ChildKey(child);
            self.hcr.start(
                &Command::take_back(Opcode::Hw2SwMpt, child),
                Stage::Running,
                now,
            );
            return None;
        }
        if let Some((kind, false)) = hand_over(request.opcode) {
            let entry = self.tables.numbers_mut(kind).entry_mut(request.subject);
            if entry.is_none_or(|entry| !entry.on_card) {
                return Some(Ok(()));
            }
        }
        let input = self.tables.commands.head()?.input();
        self.hcr.start_request(request, input, Stage::Running, now);
        None
    }

    /// Starts a write of the multicast table, which so far has no outcome.
    fn write_group(&mut self, entry: u16, now: Instant) -> Option<Result<(), Error>> {
        let layout = self.tables.groups.entry(entry);
        let command = Command::new(Opcode::WriteMcg, entry.into()).input(&layout);
        self.hcr.start(&command, Stage::Running, now);
        None
    }

    fn end_command(&mut self, mut outcome: Result<(), Error>, now: Instant) -> Result<(), Error> {
        let slot = match (self.in_flight, self.tables.commands.head()) {
            (InFlight::Queued, Some(slot)) => slot,
            (InFlight::PortQuery(port), _) => {
                let reply = self.hcr.reply();
                let reply = outcome.is_ok().then_some(&reply);
                self.ports[port.index()].update(port, reply, now, &mut self.tables.backlog);
                return Ok(());
            }
            (InFlight::LaneQuery(port), _) => {
                if outcome.is_ok() {
                    self.ports[port.index()].read_lanes(&self.hcr.reply());
                }
                return Ok(());
            }
            (InFlight::ChildKey(index), _) => {
                return outcome.map(|()| self.note_hand_over(Opcode::Hw2SwMpt, index));
            }
            (InFlight::Aside, _) => return Ok(()),
            _ => return outcome,
        };
        let request = slot.request;
        match (outcome, &slot.purpose) {
            // `fail` ends the command. A group that cannot be left no longer matches our list.
            (Err(error), Purpose::Leave(_)) => return Err(error),
            (Err(error), _) if is_fatal(error) => return Err(error),
            (Err(_), Purpose::PlannedWrite) => self.tables.groups.undo_join(),
            (Err(_), _) => {}
            (Ok(()), &Purpose::Join(member)) => {
                let bucket = self.hcr.immediate_result() as u16;
                outcome = self.tables.groups.join(member, bucket);
            }
            (Ok(()), _) => {
                if request.opcode == Opcode::MadIfc {
                    crate::port::snoop(&mut self.ports, &self.capabilities, &request, slot.input());
                }
                if request.has_reply {
                    self.hcr.read_reply(slot.reply_mut());
                }
                self.note_hand_over(request.opcode, request.subject);
            }
        }
        self.end_head(outcome);
        Ok(())
    }

    /// Records which object the card has gained or lost by a command that succeeded.
    fn note_hand_over(&mut self, opcode: Opcode, subject: u32) {
        if let Some((kind, given)) = hand_over(opcode)
            && let Some(entry) = self.tables.numbers_mut(kind).entry_mut(subject)
        {
            entry.on_card = given;
        }
    }

    /// Ends the head of the queue, whether it ran, was skipped or is being abandoned.
    pub(super) fn end_head(&mut self, mut outcome: Result<(), Error>) {
        let Some(slot) = self.tables.commands.head() else {
            return;
        };
        let purpose = mem::take(&mut slot.purpose);
        match purpose {
            Purpose::Retire(retiree) if outcome.is_ok() => outcome = retiree.release(self),
            Purpose::Retire(retiree) => self.stuck.push(retiree),
            Purpose::Signal(flag) => flag.store(outcome.is_ok(), Ordering::Release),
            Purpose::Queue(notice) => {
                if let Some(event) = notice.deliver(outcome.is_ok()) {
                    self.tables.backlog.push(event);
                }
            }
            Purpose::Open(port, open) if outcome.is_ok() => {
                self.ports[port.index()].set_open(port, open, &mut self.tables.backlog);
            }
            Purpose::ChangePort(port) => self.ports[port.index()].suspect_change(None),
            _ => {}
        }
        self.tables.commands.pop(outcome);
    }
}
