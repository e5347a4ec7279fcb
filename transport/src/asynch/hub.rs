//! The node that tasks share, with the tables that lead from each of its events to those who wait for it.

use core::ops::ControlFlow;
use core::task::Waker;

use bareverbs_hal::{Backlog, Instant, OutOfTableMemory, Platform, Table};
use bareverbs_mlx4::{CqNumber, Event as DeviceEvent};

use super::line::{Line, Sleeper};
use super::lock::{Lock, Locked};
use super::pipe::Pipe;
use super::set::Set;
use crate::list::List;
use crate::{Closed, CmError, ConnectionId, DeviceError, Error, Event, Node, NodeState};

/// Events that are kept for a program which is slow to ask for them.
const EVENTS: usize = 32;

/// What is behind one completion queue.
pub(super) enum Queues<P: Platform, L: Lock> {
    Set(Locked<Set<P>, L>),
    Pipe(Locked<Pipe<P>, L>),
}

impl<P: Platform, L: Lock> Queues<P, L> {
    fn serve(&self) {
        match self {
            Self::Set(set) => set.with(Set::serve),
            Self::Pipe(pipe) => pipe.with(Pipe::serve),
        }
    }

    /// Ends one connection's waits, or with none all of them.
    fn end(&self, id: Option<ConnectionId>, cause: Error) {
        match (self, id) {
            (Self::Set(set), Some(id)) => set.with(|set| set.end_connection(id.qp(), cause)),
            (Self::Set(set), None) => set.with(|set| set.end(cause)),
            (Self::Pipe(pipe), _) => pipe.with(|pipe| pipe.end(cause)),
        }
    }

    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Set(one), Self::Set(other)) => one.is(other),
            (Self::Pipe(one), Self::Pipe(other)) => one.is(other),
            _ => false,
        }
    }
}

/// What goes with one of the node's places for a connection.
pub(super) struct Member {
    /// The connection that has a handle, and the index of its completion queue.
    known: Option<(ConnectionId, usize)>,
    /// The last one whose handle was dropped, which may still be closing.
    left: Option<ConnectionId>,
    /// Those who wait for its state to change.
    pub(super) watchers: Line,
}

/// Queues that need a look at every turn.
enum Chore<P: Platform, L: Lock> {
    /// A released connection's place is free only once its set has been polled.
    #[cfg(feature = "srq")]
    SharedSet(Locked<Set<P>, L>),
    /// A dropped channel that has until then to send its end.
    Linger(Locked<Pipe<P>, L>, Instant),
}

pub(super) struct Hub<P: Platform, L: Lock> {
    /// By the index of their completion queue.
    queues: Table<Option<Queues<P, L>>>,
    chores: List<Chore<P, L>>,
    pub(super) members: Table<Member>,
    pub(super) listeners: Table<Line>,
    /// All of these look again after each turn.
    pub(super) watchers: Line,
    /// Of these only the first does: those who wait for an active port, for the card to take
    /// commands, and for a command's outcome.
    pub(super) for_port: Line,
    pub(super) for_room: Line,
    pub(super) for_firmware: Line,
    pub(super) for_events: Line,
    events: Backlog<Event>,
    /// Why a dropped connection lost sends. The node would tell only if nobody had collected its event.
    pub(super) loss: Option<Closed>,
    has_ended: bool,
    pub(super) turns: u64,
    /// The task that runs the node, until something gives it work.
    pub(super) runner: Sleeper,
    /// Last, so that the queues above are handed to it before it shuts down.
    pub(super) node: Node<P>,
}

impl<P: Platform, L: Lock> Hub<P, L> {
    pub(super) fn new(mut node: Node<P>) -> Result<Self, OutOfTableMemory> {
        let (connections, listeners) = (node.connection_limit(), node.listener_limit());
        let sets = node.device().profile().completion_queue_count();
        let memory = node.device_mut().table_memory();
        let member = |_| Member {
            known: None,
            left: None,
            watchers: Line::new(),
        };
        Ok(Self {
            queues: Table::from_fn(memory, sets, |_| None)?,
            chores: List::new(memory, sets)?,
            members: Table::from_fn(memory, connections, member)?,
            listeners: Table::from_fn(memory, listeners, |_| Line::new())?,
            watchers: Line::new(),
            for_port: Line::new(),
            for_room: Line::new(),
            for_firmware: Line::new(),
            for_events: Line::new(),
            events: Backlog::new(memory, EVENTS)?,
            loss: None,
            has_ended: false,
            turns: 0,
            runner: Sleeper::default(),
            node,
        })
    }

    pub(super) const fn table_bytes(config: &crate::Config) -> usize {
        let sets = config.profile.completion_queue_count();
        Table::<Option<Queues<P, L>>>::bytes_for(sets)
            + List::<Chore<P, L>>::table_bytes(sets)
            + Table::<Member>::bytes_for(config.connections)
            + Table::<Line>::bytes_for(config.listeners)
            + Backlog::<Event>::table_bytes(EVENTS)
    }

    /// Has the events of `cq` go to `queues`, and gives its index.
    pub(super) fn add(&mut self, cq: CqNumber, queues: Queues<P, L>) -> usize {
        let index = self.node.device().cq_index(cq);
        self.queues[index] = Some(queues);
        index
    }

    /// Undoes [`add`](Self::add), unless a restarted card has given the index to others.
    pub(super) fn remove(&mut self, index: usize, queues: &Queues<P, L>) {
        self.queues[index].take_if(|known| known.is(queues));
        self.runner.wake();
    }

    /// Has the end of `id` go to the queues at `index`.
    pub(super) fn join(&mut self, id: ConnectionId, index: usize) {
        self.members[id.index()].known = Some((id, index));
    }

    pub(super) fn leave(&mut self, id: ConnectionId) {
        let member = &mut self.members[id.index()];
        if member.known.take_if(|(known, _)| *known == id).is_some() {
            member.left = Some(id);
        }
        self.runner.wake();
    }

    /// Whether `error` is for want of room that a dropped connection is about to give up.
    pub(super) fn will_have_room(&self, error: &Error) -> bool {
        let mut left = self.members.iter().filter_map(|member| member.left);
        matches!(
            error,
            Error::Cm(CmError::TooManyConnections(_))
                | Error::Device(DeviceError::Exhausted { .. })
        ) && left.any(|id| self.node.holds_place(id))
    }

    #[cfg(feature = "srq")]
    pub(super) fn tend(&mut self, set: &Locked<Set<P>, L>) {
        self.chores.push(Chore::SharedSet(set.clone()));
    }

    #[cfg(feature = "srq")]
    pub(super) fn stop_tending(&mut self, set: &Locked<Set<P>, L>) {
        (self.chores).retain(|chore| !matches!(chore, Chore::SharedSet(known) if known.is(set)));
    }

    pub(super) fn linger(&mut self, pipe: &Locked<Pipe<P>, L>, until: Instant) {
        self.chores.push(Chore::Linger(pipe.clone(), until));
    }

    pub(super) fn is_lingering(&self) -> bool {
        (self.chores.iter()).any(|chore| matches!(chore, Chore::Linger(..)))
    }

    /// Polls the node, wakes those whose news has come, and arms the card. It gives the latest time
    /// for the next turn, and whether the node has ended.
    pub(super) fn turn(&mut self, runner: &Waker) -> (Instant, ControlFlow<Result<(), Error>>) {
        let now = self.node.now();
        let next = self.node.poll(now);
        self.turns += 1;
        self.loss = self.loss.or(self.node.take_loss());
        while let Some(event) = self.node.next_event() {
            self.route(event);
        }
        self.do_chores(now);
        self.watchers.wake_all();
        self.for_port.open();
        self.for_room.open();
        self.for_firmware.open();

        let ending = self.node.ensure_alive().err().filter(|_| next > now);
        if let Some(cause) = ending.filter(|_| !self.has_ended) {
            self.end(cause);
        }
        self.has_ended = ending.is_some();
        self.runner.sleep(runner);
        let flow = match ending {
            None => ControlFlow::Continue(()),
            Some(_) if self.node.state() == NodeState::Stopped => ControlFlow::Break(Ok(())),
            Some(fault) => ControlFlow::Break(Err(fault)),
        };
        (self.node.arm(next), flow)
    }

    pub(super) fn next_event(&mut self) -> Option<Event> {
        let lost = |count| Event::Device(DeviceEvent::Lost(count));
        Some(self.events.pop()?.unwrap_or_else(lost))
    }

    fn route(&mut self, event: Event) {
        match event {
            Event::Device(DeviceEvent::Completion(cq)) => {
                if let Some(queues) = &self.queues[self.node.device().cq_index(cq)] {
                    return queues.serve();
                }
            }
            Event::Request(listener) => return self.listeners[listener.id.index()].open(),
            Event::Connected(id)
            | Event::Replied(id)
            | Event::LookupFailed(id, _)
            | Event::Closed(id, _) => {
                let member = &mut self.members[id.index()];
                member.watchers.wake_all();
                if let Some((_, index)) = member.known.filter(|&(known, _)| known == id) {
                    if let (Event::Closed(_, reason), Some(queues)) = (event, &self.queues[index]) {
                        queues.end(Some(id), reason.into());
                    }
                    return;
                }
            }
            // Any of them may have been a set's.
            Event::Device(DeviceEvent::Lost(_)) => {
                self.queues.iter().flatten().for_each(Queues::serve)
            }
            _ => {}
        }
        self.events.push(event);
        self.for_events.open();
    }

    fn do_chores(&mut self, now: Instant) {
        let Self { chores, node, .. } = self;
        chores.retain(|chore| match chore {
            #[cfg(feature = "srq")]
            Chore::SharedSet(set) => {
                let fault = node.device().fault();
                set.with(|set| match fault {
                    Some(fault) => set.end(fault.into()),
                    None => set.dispatch(),
                });
                fault.is_none()
            }
            Chore::Linger(pipe, until) => pipe.with(|pipe| {
                pipe.serve();
                pipe.owes_end() && now < *until && node.state() == NodeState::Running
            }),
        });
    }

    /// Ends every wait.
    pub(super) fn end(&mut self, cause: Error) {
        (self.queues.iter().flatten()).for_each(|queues| queues.end(None, cause));
        (self.members.iter_mut()).for_each(|member| member.watchers.wake_all());
        self.listeners.iter_mut().for_each(Line::open);
        self.for_events.open();
    }
}
