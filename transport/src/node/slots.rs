//! What the node knows of each connection.

use core::mem;
use core::time::Duration;

use bareverbs_hal::{Backlog, Instant, OutOfTableMemory, Shared, Table, TableMemory};
use bareverbs_mlx4::{Event as DeviceEvent, Pd};

use super::Handshake;
use super::worklist::Worklist;
use crate::address::Host;
use crate::options::Terms;
use crate::{Closed, CmError, ConnectionId, ConnectionState, Error, Event, Transport, cm};

/// More only pile up if the program collects no events.
const MOST_OWED: usize = 256;

/// The state that a queue pair is in once its queued commands have run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum QpPhase {
    Created,
    /// The card has been asked to take it to RTS.
    Ready,
    /// The card has been asked to flush it.
    Flushing,
    /// The card has refused that, so it may still move data.
    Unflushed,
    Stopped,
    Destroyed,
}

pub(super) struct Slot {
    pub(super) id: ConnectionId,
    /// None once the card has lost the queue pair.
    pd: Option<Pd>,
    pub(super) terms: Terms,
    pub(super) qp_phase: QpPhase,
    /// Operations on the queue pair that firmware has not finished.
    pub(super) commands: u8,
    /// One of them has failed.
    pub(super) was_refused: bool,
    pub(super) cm_id: Option<cm::ConnectionId>,
    /// Whom to connect to, until the path is known.
    pub(super) host: Option<Host>,
    /// Set as soon as it is known that the connection must end.
    pub(super) ending: Option<Closed>,
    pub(super) state: ConnectionState,
    pub(super) was_connected: bool,
    /// The peer's confirmation has been missing for a while.
    pub(super) overdue: bool,
    /// The program has given it up, so its queue pair is destroyed when it ends.
    pub(super) is_released: bool,
    /// Once it is closing with sends outstanding: when to give them up.
    pub(super) linger_until: Instant,
    pub(super) has_lingered: bool,
    /// It was dropped between being cut off and the event for that.
    is_unheard: bool,
    /// The latest time for its next keep-alive check.
    pub(super) check_by: Instant,
    /// Shared with a channel.
    pub(super) handshake: Option<Shared<Handshake>>,
    unreported: Unreported,
}

impl Slot {
    #[inline]
    pub(super) fn new(id: ConnectionId, pd: Pd, terms: Terms) -> Self {
        let is_datagram = terms.offer.transport == Transport::Ud;
        Self {
            id,
            pd: Some(pd),
            terms,
            qp_phase: if is_datagram {
                QpPhase::Ready
            } else {
                QpPhase::Created
            },
            commands: 0,
            was_refused: false,
            cm_id: None,
            host: None,
            ending: None,
            state: ConnectionState::Idle,
            was_connected: false,
            overdue: false,
            is_released: false,
            linger_until: Instant::NEVER,
            check_by: Instant::ZERO,
            has_lingered: false,
            is_unheard: false,
            handshake: None,
            unreported: Unreported::default(),
        }
    }

    pub(super) fn set_state(&mut self, state: ConnectionState) {
        let qpn = self.id.qp().number();
        match state {
            _ if mem::discriminant(&state) == mem::discriminant(&self.state) => {}
            ConnectionState::Closed(reason) => log!(info, "QP {} is closed: {}", qpn, reason),
            ConnectionState::LookupFailed(reason) => {
                log!(info, "QP {} has not found its service: {}", qpn, reason)
            }
            _ => log!(info, "QP {}: {:?} -> {:?}", qpn, self.state, state),
        }
        self.state = state;
    }

    pub(super) fn pd(&self) -> Result<&Pd, Error> {
        self.pd.as_ref().ok_or(Error::StaleHandle)
    }

    /// Whether it waits for its sends, to close.
    pub(super) fn lingers(&self) -> bool {
        self.has_lingered && self.ending.is_none()
    }

    /// Whether it lost accepted sends in a way that the program has yet to hear of. The two other
    /// ways, a peer that leaves and a failure, end so only if the program can poll it.
    pub(super) fn has_lost_sends(&self) -> bool {
        use Closed::{ByPeer, Failed, Here};
        self.has_lingered && !matches!(self.ending, None | Some(Here | ByPeer | Failed(_)))
    }

    /// The program has dropped it, and with it the completions of any sends that it has lost.
    pub(super) fn note_drop(&mut self) {
        self.is_unheard = self.was_connected
            && matches!(self.state, ConnectionState::Closing)
            && !matches!(self.ending, None | Some(Closed::Here | Closed::Failed(_)));
    }

    /// Whether the event of its end must outlive it.
    pub(super) fn owes_event(&self) -> bool {
        self.has_lost_sends() || self.is_unheard
    }

    /// The time between keep-alive checks, if it is to have them now.
    pub(super) fn keep_alive_interval(&self) -> Option<Duration> {
        let is_up = matches!(self.state, ConnectionState::Connected);
        self.terms.keep_alive_interval().filter(|_| is_up)
    }

    pub(super) fn is_datagram(&self) -> bool {
        self.terms.offer.transport == Transport::Ud
    }
}

#[derive(Default)]
struct Unreported {
    replied: bool,
    connected: bool,
    /// Why the last look-up failed, until that gives way to why the endpoint closed.
    closed: Option<Closed>,
    /// It is counted among the [`Slots::losses`].
    is_loss: bool,
}

/// The end of a connection whose slot another has taken.
#[derive(Clone, Copy)]
struct OwedEvent {
    id: ConnectionId,
    reason: Closed,
    /// It is counted among the [`Slots::losses`].
    is_loss: bool,
}

/// A slot lives as long as its queue pair, whose tag is its index.
pub(super) struct Slots {
    slots: Table<Option<Slot>>,
    vacant: Worklist,
    /// Those that may have a step to take.
    pub(super) due: Worklist,
    /// Those that may have events.
    changed: Worklist,
    /// The events that slots still owed when their places were taken.
    owed: Backlog<OwedEvent>,
    /// The slot of each of the connection manager's connections.
    by_cm_index: Table<u32>,
    /// How many losses of sends a shutdown is to report, their events not having been collected,
    /// and why the first of those connections ended.
    losses: Option<(usize, Closed)>,
}

impl Slots {
    pub(super) fn new(
        memory: &mut dyn TableMemory,
        count: usize,
    ) -> Result<Self, OutOfTableMemory> {
        let mut slots = Self {
            slots: Table::from_fn(memory, count, |_| None)?,
            vacant: Worklist::new(memory, count)?,
            due: Worklist::new(memory, count)?,
            changed: Worklist::new(memory, count)?,
            owed: Backlog::new(memory, count.min(MOST_OWED))?,
            by_cm_index: Table::from_fn(memory, count, |_| 0)?,
            losses: None,
        };
        (0..count).for_each(|index| _ = slots.vacant.add(index));
        Ok(slots)
    }

    pub(super) fn table_bytes(count: usize) -> usize {
        Table::<Option<Slot>>::bytes_for(count)
            + 3 * Worklist::table_bytes(count)
            + Backlog::<OwedEvent>::table_bytes(count.min(MOST_OWED))
            + Table::<u32>::bytes_for(count)
    }

    pub(super) fn capacity(&self) -> usize {
        self.slots.len()
    }

    /// The index that the next [`Self::insert`] fills.
    pub(super) fn next_index(&self) -> Result<usize, Error> {
        Ok(self
            .vacant
            .first()
            .ok_or(CmError::TooManyConnections(self.capacity()))?)
    }

    /// Whether a request could get a slot: a vacant one, or one that is open and unused.
    pub(super) fn has_place(&self) -> bool {
        let is_unused =
            |slot: &Slot| matches!(slot.state, ConnectionState::Idle) && !slot.is_datagram();
        self.vacant.len() != 0 || self.slots.iter().flatten().any(is_unused)
    }

    #[inline]
    pub(super) fn insert(&mut self, slot: Slot) {
        let Some(index) = self.vacant.take() else {
            return;
        };
        log!(debug, "QP {} is open", slot.id.qp().number());
        if let Some(old) = self.slots[index].as_ref().filter(|old| old.owes_event())
            && let Some(reason) = old.unreported.closed
        {
            self.owed.push(OwedEvent {
                id: old.id,
                reason,
                is_loss: old.unreported.is_loss,
            });
        }
        self.slots[index] = Some(slot);
    }

    /// Frees a slot, and gives what the connection manager knew it as.
    pub(super) fn remove(&mut self, index: usize) -> Option<cm::ConnectionId> {
        let cm_id = self.at(index)?.cm_id;
        self.slots[index] = None;
        self.vacant.add(index);
        cm_id
    }

    #[inline]
    pub(super) fn at(&mut self, index: usize) -> Option<&mut Slot> {
        self.slots[index].as_mut()
    }

    #[inline]
    pub(super) fn get(&self, id: ConnectionId) -> Result<&Slot, Error> {
        let slot = self.slots.get(id.index()).and_then(Option::as_ref);
        slot.filter(|slot| slot.id == id).ok_or(Error::StaleHandle)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, id: ConnectionId) -> Result<&mut Slot, Error> {
        let slot = self.slots.get_mut(id.index()).and_then(Option::as_mut);
        slot.filter(|slot| slot.id == id).ok_or(Error::StaleHandle)
    }

    /// Closes a slot whose queue pair the card has lost. It can be read until it is reused.
    pub(super) fn orphan(&mut self, index: usize) -> Option<cm::ConnectionId> {
        let slot = self.at(index)?;
        let (reason, cm_id) = (slot.ending?, slot.cm_id.take());
        (slot.qp_phase, slot.pd, slot.handshake) = (QpPhase::Destroyed, None, None);
        self.announce(index, ConnectionState::Closed(reason));
        self.vacant.add(index);
        cm_id
    }

    /// Starts to set the connection up, as the connection manager's `cm_id`.
    pub(super) fn bind(&mut self, index: usize, cm_id: cm::ConnectionId) {
        self.by_cm_index[cm_id.index()] = index as u32;
        if let Some(slot) = self.at(index) {
            slot.cm_id = Some(cm_id);
            slot.set_state(ConnectionState::Connecting);
            // The event of an endpoint's last look-up would be taken for this one's.
            slot.unreported = Unreported::default();
        }
        self.due.add(index);
    }

    #[inline]
    pub(super) fn find(&self, cm_id: cm::ConnectionId) -> Option<usize> {
        let index = self.by_cm_index[cm_id.index()] as usize;
        (self.slots[index].as_ref()?.cm_id == Some(cm_id)).then_some(index)
    }

    /// Has the connection end, unless it already is.
    pub(super) fn fail(&mut self, index: usize, reason: Closed) {
        if let Some(slot) = self.at(index)
            && slot.ending.is_none()
        {
            log!(debug, "QP {} must end: {}", slot.id.qp().number(), reason);
            slot.ending = Some(reason);
            slot.set_state(ConnectionState::Closing);
            if let Some(handshake) = &slot.handshake {
                handshake.end(reason);
            }
            self.due.add(index);
        }
    }

    /// Moves to a state that has an event.
    pub(super) fn announce(&mut self, index: usize, state: ConnectionState) {
        let is_change =
            |slot: &&mut Slot| mem::discriminant(&slot.state) != mem::discriminant(&state);
        let Some(slot) = self.at(index).filter(is_change) else {
            return;
        };
        slot.set_state(state);
        match state {
            ConnectionState::Replied => slot.unreported.replied = true,
            ConnectionState::Connected => {
                slot.handshake.as_deref().map(Handshake::complete);
                (slot.unreported.connected, slot.was_connected) = (true, true)
            }
            ConnectionState::LookupFailed(reason) | ConnectionState::Closed(reason) => {
                slot.unreported.closed = Some(reason)
            }
            _ => {}
        }
        self.changed.add(index);
    }

    /// Has the next shutdown report that a connection lost sends, unless its event is collected.
    pub(super) fn note_loss(&mut self, index: usize, reason: Closed) {
        if let Some(slot) = self.at(index)
            && !mem::replace(&mut slot.unreported.is_loss, true)
        {
            self.losses.get_or_insert((0, reason)).0 += 1;
        }
    }

    /// What a shutdown is to report, once.
    pub(super) fn take_loss(&mut self) -> Option<Closed> {
        let (_, reason) = self.losses.take()?;
        for slot in self.slots.iter_mut().flatten() {
            slot.unreported.is_loss = false;
        }
        self.owed.iter_mut().for_each(|event| event.is_loss = false);
        Some(reason)
    }

    #[inline]
    pub(super) fn next_event(&mut self) -> Option<Event> {
        let may_have_one = self.changed.len() != 0 || !self.owed.is_empty();
        may_have_one.then(|| self.find_event())?
    }

    fn find_event(&mut self) -> Option<Event> {
        match self.owed.pop() {
            Some(Err(count)) => return Some(Event::Device(DeviceEvent::Lost(count))),
            Some(Ok(owed)) => {
                self.losses = without_one(self.losses, owed.is_loss);
                return Some(Event::Closed(owed.id, owed.reason));
            }
            None => {}
        }
        loop {
            if let Some(Slot {
                id,
                unreported,
                state,
                ..
            }) = &mut self.slots[self.changed.first()?]
            {
                if mem::take(&mut unreported.replied) {
                    return Some(Event::Replied(*id));
                } else if mem::take(&mut unreported.connected) {
                    return Some(Event::Connected(*id));
                } else if let Some(reason) = unreported.closed.take() {
                    self.losses = without_one(self.losses, mem::take(&mut unreported.is_loss));
                    return Some(match state {
                        ConnectionState::Closed(_) => Event::Closed(*id, reason),
                        _ => Event::LookupFailed(*id, reason),
                    });
                }
            }
            self.changed.take();
        }
    }
}

/// What is left of `losses` once an event has been collected.
fn without_one(losses: Option<(usize, Closed)>, is_loss: bool) -> Option<(usize, Closed)> {
    let (count, first) = losses?;
    Some((count - usize::from(is_loss), first)).filter(|&(count, _)| count > 0)
}
