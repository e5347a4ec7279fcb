//! Taking, finding and freeing slots.
//!
//! Every look-up by what a message says also checks who sent it, so that one peer cannot touch
//! another's connections even if it learns their IDs.

use bareverbs_mlx4::{Guid, Psn, Qpn};

use super::lists::{Lane, List};
use super::slot::Slot;
use super::{Cm, ConnectionId, Error, State};
use crate::path::AddressVector;
use crate::wire::cm::Ids;

impl Cm {
    #[inline]
    pub(super) fn id(&self, index: usize) -> ConnectionId {
        ConnectionId {
            index: index as u32,
            generation: self.slots[index].generation,
        }
    }

    #[inline]
    pub(super) fn index(&self, id: ConnectionId) -> Result<usize, Error> {
        match self.slots.get(id.index()) {
            Some(slot) if slot.held && slot.generation == id.generation => Ok(id.index()),
            _ => Err(Error::WrongState),
        }
    }

    pub(super) fn index_in(&self, id: ConnectionId, state: State) -> Result<usize, Error> {
        self.index(id)
            .ok()
            .filter(|&index| self.slots[index].state == state)
            .ok_or(Error::WrongState)
    }

    fn next_free(&self) -> Option<usize> {
        self.lists
            .first(List::Vacant)
            .or_else(|| self.lists.first(List::Reclaimable))
    }

    /// Whether the next slot is free only once its last message has been transmitted.
    pub(crate) fn is_held_up(&self) -> bool {
        self.next_free()
            .is_some_and(|index| self.lists.is_linked(Lane::Transmit, index))
    }

    /// A blank slot with a fresh ID. Timewait is cut short if there is no other.
    pub(super) fn allocate(&mut self) -> Option<usize> {
        let index = self.next_free().filter(|_| !self.is_held_up())?;
        if self.slots[index].state != State::Vacant {
            self.vacate(index);
        }
        self.lists.unlink(Lane::Queue, index);
        let slot = &mut self.slots[index];
        let generation = slot.generation.wrapping_add(1);
        *slot = Slot::default();
        slot.generation = generation;
        self.draw_id_and_psn(index);
        Some(index)
    }

    pub(super) fn vacate(&mut self, index: usize) {
        for lane in [
            Lane::Timer,
            Lane::Transmit,
            Lane::Changed,
            Lane::LocalId,
            Lane::RemoteId,
            Lane::RemoteQpn,
        ] {
            self.lists.unlink(lane, index);
        }
        self.slots[index].set_state(State::Vacant);
        self.lists.push(List::Vacant, index);
    }

    pub(super) fn draw_id_and_psn(&mut self, index: usize) {
        let (id, psn) = loop {
            let [id, psn]: [u32; 2] = zerocopy::transmute!(self.random.next());
            // Zero stands for an ID that the sender does not know.
            if id != 0 && self.with_local_id(id).is_none() {
                break (id, Psn::new(psn));
            }
        };
        let slot = &mut self.slots[index];
        (slot.local_id, slot.agreement.receive_psn) = (id, psn);
        self.lists.push(List::ByLocalId(id), index);
    }

    fn with_local_id(&self, id: u32) -> Option<usize> {
        self.lists.find(List::ByLocalId(id), &|index| {
            self.slots[index].local_id == id
        })
    }

    fn is_with(&self, index: usize, peer: &AddressVector) -> bool {
        self.slots[index].agreement.path.av.same_peer(peer)
    }

    /// The connection with `from` that this side calls `id`.
    pub(super) fn by_local_id(&self, from: &AddressVector, id: u32) -> Option<usize> {
        self.with_local_id(id)
            .filter(|&index| self.is_with(index, from))
    }

    /// The connection that a message from `from` names by both IDs.
    pub(super) fn by_ids(&self, from: &AddressVector, ids: &Ids) -> Option<usize> {
        self.by_local_id(from, ids.remote.get()).filter(|&index| {
            let slot = &self.slots[index];
            ids.local == slot.remote_id
                && !slot.is_lookup()
                && !matches!(slot.state, State::Prepared | State::RequestSent)
        })
    }

    /// Like `by_ids`, but a request that is still unanswered has only its own ID to go by.
    pub(super) fn by_known_ids(&self, from: &AddressVector, ids: &Ids) -> Option<usize> {
        let unanswered = |&index: &usize| {
            self.slots[index].state == State::RequestSent && !self.slots[index].is_lookup()
        };
        self.by_local_id(from, ids.remote.get())
            .filter(unanswered)
            .or_else(|| self.by_ids(from, ids))
    }

    pub(super) fn peer_hash(&self, peer: &AddressVector, number: u32) -> u32 {
        let address = peer.peer_address();
        let key = [address.prefix(), address.guid().get(), number.into()];
        self.random.hash(zerocopy::IntoBytes::as_bytes(&key)) as u32
    }

    /// The list in which a peer's connection with that ID would be.
    pub(super) fn id_bucket(&self, peer: &AddressVector, id: u32) -> List {
        List::ByRemoteId(self.peer_hash(peer, id))
    }

    /// Likewise for its queue pair.
    pub(super) fn qpn_bucket(&self, peer: &AddressVector, qpn: Qpn) -> List {
        List::ByRemoteQpn(self.peer_hash(peer, qpn.get()))
    }

    pub(super) fn by_remote_id(
        &self,
        bucket: List,
        from: &AddressVector,
        guid: Guid,
        id: u32,
    ) -> Option<usize> {
        self.lists.find(bucket, &|index| {
            let slot = &self.slots[index];
            slot.remote_id == id && slot.remote_guid == guid && self.is_with(index, from)
        })
    }

    pub(super) fn by_remote_qpn(
        &self,
        bucket: List,
        from: &AddressVector,
        guid: Guid,
        qpn: Qpn,
    ) -> Option<usize> {
        self.lists.find(bucket, &|index| {
            let slot = &self.slots[index];
            slot.agreement.remote_qpn == qpn
                && slot.remote_guid == guid
                && self.is_with(index, from)
        })
    }
}
