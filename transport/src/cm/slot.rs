//! One connection's record, and the messages that are built from it.

use bareverbs_hal::{Instant, TableMemory};
use bareverbs_mlx4::Guid;

use super::lists::List;
use super::private_data::PrivateData;
use super::{Agreement, CmMessage, Offer, RejectReason, Service, State, Transport};
use crate::wire::cm::{Ids, Rej, RejCause, SidrRep, attribute};
use crate::wire::{Layout, Mad, class, method};

const LONGEST_OPENING: usize = CmMessage::Lookup.capacity();

#[derive(Default)]
pub(super) struct Slot {
    pub(super) generation: u32,
    pub(super) state: State,
    /// Whether the program has a `ConnectionId` for it.
    pub(super) held: bool,
    pub(super) passive: bool,
    /// Its queue pair is the program's, and not the node's.
    #[cfg(feature = "verbs-cm")]
    pub(super) is_programs: bool,
    #[cfg(feature = "verbs-cm")]
    pub(super) peer_offer: super::verbs::PeerOffer,
    pub(super) service: Service,
    /// How many bytes of the peer's first private data are an IP header.
    pub(super) header_bytes: u8,
    /// While `Waiting`: the listener, and which share of its backlog.
    pub(super) backlog: (u16, u8),
    pub(super) offer: Offer,
    pub(super) agreement: Agreement,
    pub(super) local_id: u32,
    pub(super) remote_id: u32,
    pub(super) remote_guid: Guid,
    pub(super) transaction: u64,
    pub(super) deadline: Instant,
    /// After an MRA, repeats are not counted until then.
    pub(super) mra_until: Option<Instant>,
    pub(super) retries_left: u8,
    pub(super) stale_attempts: u8,
    /// The latest message, kept to be repeated.
    pub(super) outgoing: Mad,
    // The private data of each stage.
    pub(super) opening: heapless::Vec<u8, LONGEST_OPENING, u8>,
    pub(super) progress: PrivateData,
    pub(super) closing: PrivateData,
    /// The last is this side's own, which waits to be sent.
    pub(super) holds_own_closing: bool,
}

impl Slot {
    pub(super) fn is_lookup(&self) -> bool {
        self.offer.transport == Transport::Ud
    }

    /// Where its holder hears of changes.
    pub(super) fn changes(&self) -> List {
        #[cfg(feature = "verbs-cm")]
        if self.is_programs {
            return List::ChangedForProgram;
        }
        List::Changed
    }

    pub(super) fn set_state(&mut self, state: State) {
        if state != self.state {
            log!(
                debug,
                "ID {:#010x}: {:?} -> {:?}",
                self.local_id,
                self.state,
                state
            );
        }
        self.state = state;
    }

    pub(super) fn last_sent(&self) -> u16 {
        self.outgoing.header.attribute.get()
    }

    pub(super) fn ids(&self) -> Ids {
        Ids {
            local: self.local_id.into(),
            remote: self.remote_id.into(),
        }
    }

    /// A connection asks once with each `attribute`, and its ID is random.
    pub(super) fn begin_transaction(&mut self, attribute: u16) {
        self.transaction = u64::from(attribute) << u32::BITS | u64::from(self.local_id);
    }

    /// Replaces the outgoing message with one that holds only the two IDs.
    pub(super) fn compose<T: Layout>(&mut self, attribute: u16) -> &mut T {
        self.begin(attribute);
        self.outgoing.body_mut()
    }

    fn begin(&mut self, attribute: u16) {
        self.outgoing
            .begin(class::CONNECTION, method::SEND, attribute, self.transaction);
        *self.outgoing.body_mut() = self.ids();
    }

    /// Replaces the outgoing message with a refusal, and returns its private data.
    pub(super) fn compose_refusal(&mut self, subject: u8, reason: RejectReason) -> &mut [u8] {
        let refusal = Refusal {
            ids: self.ids(),
            service_id: self.service.id().get(),
            subject,
            reason,
        };
        let lookup = self.is_lookup();
        self.begin(if lookup {
            attribute::SIDR_REP
        } else {
            attribute::REJ
        });
        refusal.write(&mut self.outgoing)
    }

    pub(super) fn keep_opening(&mut self, data: &[u8]) {
        self.opening.clear();
        _ = self.opening.extend_from_slice(data);
    }

    /// Keeps the private data of the peer's last message. False if the message is to be dropped.
    pub(super) fn keep_closing(&mut self, memory: &mut dyn TableMemory, field: &[u8]) -> bool {
        let data = PrivateData::received(memory, field);
        (data.map(|data| (self.closing, self.holds_own_closing) = (data, false))).is_some()
    }
}

pub(super) struct Refusal {
    pub(super) ids: Ids,
    pub(super) service_id: u64,
    pub(super) subject: u8,
    pub(super) reason: RejectReason,
}

impl Refusal {
    /// Fills in the REJ or SIDR_REP that `mad` has been begun as, and returns its private data.
    pub(super) fn write<'m>(&self, mad: &'m mut Mad) -> &'m mut [u8] {
        if mad.header.attribute == attribute::SIDR_REP {
            return &mut begin_sidr_rep(
                mad,
                self.ids.remote.get(),
                self.service_id,
                self.reason.to_sidr_status(),
            )
            .private_data;
        }
        let rej = mad.body_mut::<Rej>();
        rej.ids = self.ids;
        rej.cause = RejCause::new()
            .with_subject(self.subject)
            .with_reason(self.reason.code());
        &mut rej.private_data
    }
}

pub(super) fn begin_sidr_rep(
    mad: &mut Mad,
    request_id: u32,
    service_id: u64,
    status: u8,
) -> &mut SidrRep {
    mad.body.fill(0);
    let rep = mad.body_mut::<SidrRep>();
    rep.request_id.set(request_id);
    rep.service_id.set(service_id);
    rep.status = status;
    rep
}

/// Gives a REJ its additional information, of at most 72 bytes.
pub(super) fn explain(rej: &mut Rej, information: &[u8]) {
    rej.cause.set_information_length(information.len() as u8);
    fill(&mut rej.information, information);
}

/// Copies `data`, whose length has been checked, to the start of a zeroed field.
pub(super) fn fill(field: &mut [u8], data: &[u8]) {
    field
        .iter_mut()
        .zip(data)
        .for_each(|(to, from)| *to = *from);
}
