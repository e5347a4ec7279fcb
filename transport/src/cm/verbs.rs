//! Connections whose queue pairs are the program's. Their changes are kept from the node.

use super::lists::List;
use super::slot::Slot;
use super::{Cm, ConnectionId, Error, Offer, State};
use crate::wire::cm::{Rep, Req};

/// What the peer's REQ or REP said, whatever this side has offered.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PeerOffer {
    pub(crate) responder_resources: u8,
    pub(crate) initiator_depth: u8,
    pub(crate) shared_receive_queue: bool,
    pub(crate) flow_control: bool,
}

impl Slot {
    pub(super) fn note_request(&mut self, req: &Req) {
        self.peer_offer = PeerOffer {
            responder_resources: req.qpn.extra(),
            initiator_depth: req.eecn.extra(),
            shared_receive_queue: req.limits.srq(),
            flow_control: req.service.flow_control(),
        };
    }

    pub(super) fn note_reply(&mut self, rep: &Rep) {
        self.peer_offer = PeerOffer {
            responder_resources: rep.terms.responder_resources(),
            initiator_depth: rep.terms.initiator_depth(),
            shared_receive_queue: rep.terms.srq(),
            flow_control: rep.terms.flow_control(),
        };
    }
}

impl Cm {
    /// Has the changes of a new connection come from [`Cm::next_program_change`].
    pub(crate) fn hand_over(&mut self, id: ConnectionId) {
        self.slots[id.index()].is_programs = true;
    }

    pub(crate) fn next_program_change(&mut self) -> Option<ConnectionId> {
        let index = self.lists.pop(List::ChangedForProgram)?;
        Some(self.id(index))
    }

    pub(crate) fn peer_offer(&self, id: ConnectionId) -> Result<PeerOffer, Error> {
        Ok(self.slots[self.index(id)?].peer_offer)
    }

    /// Has the reply name `offer`'s read depths even if the request asked for less, as Linux's does.
    pub(crate) fn insist(&mut self, id: ConnectionId, offer: &Offer) -> Result<(), Error> {
        let index = self.index_in(id, State::Requested)?;
        let agreement = &mut self.slots[index].agreement;
        agreement.responder_resources = offer.responder_resources;
        agreement.initiator_depth = offer.initiator_depth;
        Ok(())
    }
}
