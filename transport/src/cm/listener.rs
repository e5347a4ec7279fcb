//! Listeners and their backlogs.
//!
//! A backlog is divided among the peers that wait in it. They are served in turn, and when it is
//! full the peer that holds most gives way, so a flood from one peer keeps no other out.

use bareverbs_hal::Instant;

use super::lists::{Lane, List};
use super::{Cm, ConnectionId, Ending, Error, ListenerId, RejectReason, Service, State, Transport};
use crate::path::AddressVector;

/// So many peers are told apart in one backlog; more share.
pub(super) const SHARES: usize = 8;

#[derive(Clone, Copy, Default)]
struct Share {
    peer_hash: u32,
    waiting: u32,
}

#[derive(Default)]
pub(super) struct Listener {
    generation: u32,
    /// None for a vacant entry.
    pub(super) service: Option<Service>,
    pub(super) transport: Transport,
    backlog: usize,
    shares: [Share; SHARES],
    last_served: usize,
    /// The program has been told that a request waits, and has yet to ask for it.
    is_announced: bool,
}

impl Listener {
    pub(super) fn waiting(&self) -> usize {
        self.shares.iter().map(|share| share.waiting as usize).sum()
    }

    fn share_for(&self, peer_hash: u32) -> usize {
        let shares = || self.shares.iter();
        shares()
            .position(|share| share.peer_hash == peer_hash)
            .or_else(|| shares().position(|share| share.waiting == 0))
            .unwrap_or(peer_hash as usize % SHARES)
    }
}

impl Cm {
    /// Lets up to `backlog` requests, and at least one, wait for [`Cm::take_request`].
    pub(crate) fn listen(
        &mut self,
        service: &Service,
        transport: Transport,
        backlog: usize,
    ) -> Result<ListenerId, Error> {
        let clashes = |other: &Listener| {
            other.transport == transport
                && other.service.is_some_and(|other| other.overlaps(service))
        };
        if self.listeners.iter().any(clashes) {
            return Err(Error::AddressInUse);
        }
        let vacant = self
            .listeners
            .iter()
            .position(|listener| listener.service.is_none());
        let index = vacant.ok_or(Error::TooManyListeners(self.listeners.len()))?;
        let generation = self.listeners[index].generation.wrapping_add(1);
        self.listeners[index] = Listener {
            generation,
            service: Some(*service),
            transport,
            backlog: backlog.max(1),
            ..Listener::default()
        };
        Ok(ListenerId {
            index: index as u32,
            generation,
        })
    }

    /// Stops listening, and rejects the requests that wait.
    pub(crate) fn stop_listening(&mut self, now: Instant, id: ListenerId) {
        while let Some(index) = self.next_waiting(id) {
            self.abandon(now, index, RejectReason::NO_LISTENER, Ending::Local);
        }
        if self.listener(id).is_some() {
            self.listeners[id.index()].service = None;
        }
    }

    /// Whether `id` has not been stopped.
    #[inline]
    pub(crate) fn is_listening(&self, id: ListenerId) -> bool {
        self.listener(id)
            .is_some_and(|listener| listener.service.is_some())
    }

    /// Rejects every request that has no answer yet, and says whether there was one.
    pub(crate) fn reject_unanswered(&mut self, now: Instant) -> bool {
        let mut any = false;
        for index in 0..self.slots.len() {
            if matches!(self.slots[index].state, State::Waiting | State::Requested) {
                self.abandon(now, index, RejectReason::NO_LISTENER, Ending::Local);
                any = true;
            }
        }
        any
    }

    /// Whether any listener has a request that waits.
    #[inline]
    pub(crate) fn has_requests(&self) -> bool {
        self.waiting != 0
    }

    /// The transport of the request that [`Cm::take_request`] has to give, if it has one.
    pub(crate) fn waiting_transport(&self, id: ListenerId) -> Option<Transport> {
        Some(self.slots[self.next_waiting(id)?].offer.transport)
    }

    pub(crate) fn listener_limit(&self) -> usize {
        self.listeners.len()
    }

    /// The listener at `index`, if there is one and it has not been announced.
    pub(crate) fn unannounced(&self, index: usize) -> Option<ListenerId> {
        let listener = &self.listeners[index];
        (listener.service.is_some() && !listener.is_announced).then_some(ListenerId {
            index: index as u32,
            generation: listener.generation,
        })
    }

    #[inline]
    pub(crate) fn set_announced(&mut self, id: ListenerId, is_announced: bool) {
        self.listeners[id.index()].is_announced = is_announced;
    }

    /// Whether a request that found no room may find some when it is repeated.
    pub(super) fn is_congested(&self) -> bool {
        self.is_held_up() || self.has_requests()
    }

    /// Hands over the next request, which is then `Requested`.
    pub(crate) fn take_request(&mut self, id: ListenerId) -> Option<ConnectionId> {
        let index = self.next_waiting(id)?;
        self.listeners[id.index()].last_served = self.slots[index].backlog.1.into();
        self.leave_backlog(index);
        self.slots[index].held = true;
        Some(self.id(index))
    }

    #[inline]
    fn listener(&self, id: ListenerId) -> Option<&Listener> {
        self.listeners
            .get(id.index())
            .filter(|listener| listener.generation == id.generation)
    }

    fn next_waiting(&self, id: ListenerId) -> Option<usize> {
        let listener = self.listener(id)?;
        let mut turns = (1..SHARES + 1).map(|turn| (listener.last_served + turn) % SHARES);
        let share = turns.find(|&share| listener.shares[share].waiting > 0)?;
        self.lists.first(List::Backlog {
            listener: id.index(),
            share,
        })
    }

    /// A blank slot, `Waiting` in the listener's backlog, if `peer` is due one.
    pub(super) fn join_backlog(&mut self, listener: usize, peer: &AddressVector) -> Option<usize> {
        let peer_hash = self.peer_hash(peer, 0);
        let entry = &self.listeners[listener];
        let share = entry.share_for(peer_hash);
        let fair = entry.shares[share].waiting + 1;
        if entry.waiting() >= entry.backlog {
            self.evict(Some(listener), fair)?;
        }
        let index = self.allocate_over(fair)?;
        let entry = &mut self.listeners[listener].shares[share];
        if entry.waiting == 0 {
            entry.peer_hash = peer_hash;
        }
        entry.waiting += 1;
        self.waiting += 1;
        self.lists.push(List::Backlog { listener, share }, index);
        self.slots[index].backlog = (listener as u16, share as u8);
        self.slots[index].set_state(State::Waiting);
        Some(index)
    }

    /// Turns a `Waiting` request into a `Requested` one; does nothing to any other.
    pub(super) fn leave_backlog(&mut self, index: usize) {
        let slot = &mut self.slots[index];
        if slot.state == State::Waiting {
            slot.set_state(State::Requested);
            let (listener, share) = slot.backlog;
            self.listeners[usize::from(listener)].shares[usize::from(share)].waiting -= 1;
            self.waiting -= 1;
            self.lists.unlink(Lane::Queue, index);
        }
    }

    /// A blank slot, if need be that of a peer with more than `fair` requests waiting.
    pub(super) fn allocate_over(&mut self, fair: u32) -> Option<usize> {
        self.allocate().or_else(|| {
            self.evict(None, fair)?;
            self.allocate()
        })
    }

    /// Forgets the newest request of the peer with the most waiting, if those are more than `fair`.
    /// It comes again.
    fn evict(&mut self, only: Option<usize>, fair: u32) -> Option<()> {
        let (mut most, mut victim) = (fair, None);
        for listener in only.map_or(0..self.listeners.len(), |only| only..only + 1) {
            for (share, entry) in self.listeners[listener].shares.iter().enumerate() {
                if entry.waiting > most {
                    (most, victim) = (entry.waiting, Some(List::Backlog { listener, share }));
                }
            }
        }
        let index = self.lists.last(victim?)?;
        log!(
            debug,
            "dropped request {:#010x}: its sender holds most of the backlog",
            self.slots[index].local_id
        );
        self.leave_backlog(index);
        self.vacate(index);
        Some(())
    }
}
