//! The connection manager: sets up and ends connections, and finds datagram services.
//!
//! It does no I/O and reads no clock. Feed it with [`Cm::receive`], then drain [`Cm::transmit`]
//! and [`Cm::next_change`]; drain them again at [`Cm::next_transmission`] and after any other call.
//!
//! ```text
//!  active                                      passive
//!  open     Prepared                           listen
//!  start    RequestSent  ------- REQ ------->  Waiting
//!                                              Requested   take_request
//!                                              Accepted    accept
//!           Replied      <------ REP --------  ReplySent   reply
//!  confirm  Established  ------- RTU ------->  Established
//! ```
//!
//! Every step costs the same however many connections there are.

#![forbid(unsafe_code)]

mod active;
mod closing;
#[cfg(any(test, fuzzing))]
#[cfg_attr(not(fuzzing), allow(unreachable_pub))]
#[path = "../../fuzz/cm/mod.rs"]
pub mod fuzz;
mod listener;
mod lists;
mod passive;
mod private_data;
mod reject;
mod service;
mod slot;
mod table;
#[cfg(test)]
mod tests;
mod timers;
mod types;
#[cfg(feature = "verbs-cm")]
mod verbs;

use bareverbs_hal::{Instant, OutOfTableMemory, Table, TableMemory};
use bareverbs_mlx4::{Guid, Mtu};

use crate::path::AddressVector;
use crate::random::Random;
use crate::wire::cm::{Ids, attribute};
use crate::wire::{Mad, class, method};
use listener::Listener;
use lists::{Lane, List, Lists};
use private_data::PrivateData;
use slot::Slot;

pub use reject::RejectReason;
pub use service::{PortSpace, ServiceId};
pub(crate) use service::{Service, source_of};
#[cfg(feature = "verbs-cm")]
pub(crate) use service::{make_header, read_address};
pub(crate) use types::{Agreement, ConnectionId, Ending, ListenerId, Offer, Request, State};
pub use types::{CmMessage, Error, Stage, Transport};

/// The connection manager of one card.
pub(crate) struct Cm {
    slots: Table<Slot>,
    listeners: Table<Listener>,
    lists: Lists,
    /// How many requests wait in the listeners' backlogs.
    waiting: usize,
    /// Bit n is set if the timers of exponent n may not be empty.
    running_timers: u32,
    /// No timer runs out before this.
    first_expiry: Instant,
    /// An answer that belongs to no connection. If it is overwritten, the peer asks again.
    answer: Mad,
    answer_av: Option<AddressVector>,
    ca_guid: Guid,
    ack_delay: u8,
    /// The node is shutting down.
    is_shutting_down: bool,
    random: Random,
    /// [`Cm::on_answer`], from the first [`Cm::open`] on, so that an image that only listens does
    /// not link the active side's 2 KiB.
    on_answer: Option<AnswerHandler>,
}

/// The port that a message has come to.
pub(crate) struct Arrival<'a> {
    pub(crate) mtu: Mtu,
    /// Whether it has an IP address, in the message's partition or VLAN.
    pub(crate) has_address: &'a dyn Fn(core::net::IpAddr) -> bool,
}

type AnswerHandler = fn(&mut Cm, Instant, &AddressVector, &Mad, &mut dyn TableMemory) -> bool;

impl Cm {
    /// Listeners can be made at once; messages need [`Cm::set_card`] first.
    pub(crate) fn new(
        memory: &mut dyn TableMemory,
        connections: usize,
        listeners: usize,
        random: Random,
    ) -> Result<Self, OutOfTableMemory> {
        let mut cm = Self {
            slots: Table::from_fn(memory, connections, |_| Slot::default())?,
            listeners: Table::from_fn(memory, listeners, |_| Listener::default())?,
            lists: Lists::new(memory, connections, listeners)?,
            waiting: 0,
            running_timers: 0,
            first_expiry: Instant::NEVER,
            answer: Mad::default(),
            answer_av: None,
            ca_guid: Guid::default(),
            ack_delay: 0,
            is_shutting_down: false,
            random,
            on_answer: None,
        };
        (0..connections).for_each(|index| cm.lists.push(List::Vacant, index));
        Ok(cm)
    }

    /// Gives the card's node GUID, and its ACK delay as an exponent.
    pub(crate) fn set_card(&mut self, ca_guid: Guid, ack_delay: u8) {
        (self.ca_guid, self.ack_delay) = (ca_guid, ack_delay.min(timers::MAX_EXPONENT));
        self.is_shutting_down = false;
    }

    /// The most table memory that it takes, with private data in every message.
    pub(crate) const fn table_bytes(connections: usize, listeners: usize) -> usize {
        let private_data = connections.saturating_mul(2).saturating_add(1);
        Table::<Slot>::bytes_for(connections)
            .saturating_add(private_data.saturating_mul(PrivateData::TABLE_BYTES))
            .saturating_add(Table::<Listener>::bytes_for(listeners))
            .saturating_add(Lists::table_bytes(connections, listeners))
    }

    /// Like [`Cm::receive_at`], on a port that has every IP address.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn receive(&mut self, now: Instant, from: &AddressVector, mad: &Mad, mtu: Mtu) {
        let has_address = &|_| true;
        self.receive_at(
            &mut bareverbs_hal::Heap,
            now,
            from,
            mad,
            &Arrival { mtu, has_address },
        );
    }

    /// Takes a message that arrived by `from`.
    pub(crate) fn receive_at(
        &mut self,
        memory: &mut dyn TableMemory,
        now: Instant,
        from: &AddressVector,
        mad: &Mad,
        at: &Arrival<'_>,
    ) {
        let header = &mad.header;
        if !mad.has_known_header()
            || header.class != class::CONNECTION
            || header.method != method::SEND
        {
            return log!(debug, "dropped {}: it is no CM message", mad.summary());
        }
        log_message("received", "from", from, mad);
        match header.attribute.get() {
            attribute::REQ | attribute::SIDR_REQ => self.on_request(now, from, mad, at),
            _ if !mad.has_known_version() => log!(debug, "dropped it: unknown class version"),
            _ if self
                .on_answer
                .is_some_and(|on_answer| on_answer(self, now, from, mad, memory)) => {}
            attribute::MRA => self.on_mra(now, from, mad.body(), memory),
            attribute::REJ => self.on_rej(now, from, mad.body(), memory),
            attribute::REP => self.refuse_reply(from, mad, RejectReason::INVALID_COMMUNICATION_ID),
            attribute::RTU => self.on_rtu(from, mad.body(), memory),
            attribute::DREQ => self.on_dreq(now, from, mad, memory),
            attribute::DREP => self.on_drep(now, from, mad.body(), memory),
            attribute::LAP => self.on_lap(from, mad),
            _ => log!(debug, "dropped it: this side has asked for no such message"),
        }
    }

    /// Runs timers, then writes the next message to `mad` and says where it goes.
    pub(crate) fn transmit(&mut self, now: Instant, mad: &mut Mad) -> Option<AddressVector> {
        self.run_timers(now);
        let (message, to) = match self.answer_av.take() {
            Some(to) => (&self.answer, to),
            None => {
                let slot = &self.slots[self.lists.pop(List::Transmit)?];
                (&slot.outgoing, slot.agreement.path.av)
            }
        };
        *mad = *message;
        log_message("sending", "to", &to, mad);
        Some(to)
    }

    /// Whether [`Cm::transmit`] has a message ready.
    #[inline]
    pub(crate) fn has_unsent(&self) -> bool {
        self.answer_av.is_some() || !self.lists.is_empty(List::Transmit)
    }

    /// Whether [`Cm::next_change`] has one.
    #[inline]
    pub(crate) fn has_changes(&self) -> bool {
        !self.lists.is_empty(List::Changed)
    }

    /// A connection whose state has changed since it was last returned.
    #[inline]
    pub(crate) fn next_change(&mut self) -> Option<ConnectionId> {
        let index = self.lists.pop(List::Changed)?;
        Some(self.id(index))
    }

    /// Where the connection stands; `Vacant` once it has been released.
    #[inline]
    pub(crate) fn state(&self, id: ConnectionId) -> State {
        self.index(id)
            .map_or(State::Vacant, |index| self.slots[index].state)
    }

    /// What the two sides have settled on. Complete from `Accepted` or `Replied` on.
    #[inline]
    pub(crate) fn agreement(&self, id: ConnectionId) -> Result<&Agreement, Error> {
        Ok(&self.slots[self.index(id)?].agreement)
    }

    /// The way to the peer, for changes before the first message to it.
    pub(crate) fn av_mut(&mut self, id: ConnectionId) -> Result<&mut AddressVector, Error> {
        let index = self.index(id)?;
        Ok(&mut self.slots[index].agreement.path.av)
    }

    /// What an active side connects to.
    pub(crate) fn service_id(&self, id: ConnectionId) -> Result<ServiceId, Error> {
        Ok(self.slots[self.index(id)?].service.id())
    }

    /// The whole private-data field of the peer's message for `stage`; empty if none has come.
    pub(crate) fn private_data(&self, id: ConnectionId, stage: Stage) -> &[u8] {
        let Ok(slot) = self.index(id).map(|index| &self.slots[index]) else {
            return &[];
        };
        match stage {
            Stage::Opening => self.opening_data(id),
            Stage::Progress => slot.progress.get(),
            Stage::Closing if slot.holds_own_closing => &[],
            Stage::Closing => slot.closing.get(),
        }
    }

    /// That of [`Stage::Opening`], which is all that a small image reads.
    pub(crate) fn opening_data(&self, id: ConnectionId) -> &[u8] {
        let slot = self.index(id).ok().map(|index| &self.slots[index]);
        (slot.and_then(|slot| slot.opening.get(slot.header_bytes.into()..))).unwrap_or_default()
    }

    /// Queues the slot's message.
    fn send(&mut self, index: usize) {
        if !self.lists.is_linked(Lane::Transmit, index) {
            self.lists.push(List::Transmit, index);
        }
    }

    fn enter(&mut self, index: usize, state: State) {
        let slot = &mut self.slots[index];
        slot.set_state(state);
        if slot.held && !self.lists.is_linked(Lane::Changed, index) {
            self.lists.push(slot.changes(), index);
        }
    }

    /// Begins an answer that is sent once and belongs to no connection.
    fn answer(&mut self, to: &AddressVector, attribute: u16, transaction: u64) -> &mut Mad {
        self.answer_av = Some(*to);
        self.answer
            .begin(class::CONNECTION, method::SEND, attribute, transaction);
        &mut self.answer
    }

    /// Begins such an answer to `mad`, with its two IDs exchanged.
    fn answer_to(&mut self, from: &AddressVector, mad: &Mad, attribute: u16) -> &mut Mad {
        let ids = mad.body::<Ids>();
        let answer = self.answer(from, attribute, mad.header.transaction.get());
        *answer.body_mut() = Ids {
            local: ids.remote,
            remote: ids.local,
        };
        answer
    }
}

/// Private data is never logged.
fn log_message(verb: &str, preposition: &str, av: &AddressVector, mad: &Mad) {
    let (attribute, ids) = (mad.header.attribute.get(), mad.body::<Ids>());
    let (name, peer, first) = (attribute::name(attribute), av.peer(), ids.local.get());
    match attribute {
        attribute::REQ | attribute::SIDR_REQ | attribute::SIDR_REP => {
            log!(
                debug,
                "{} {} {} {}, ID {:#010x}",
                verb,
                name,
                preposition,
                peer,
                first
            )
        }
        _ => {
            let second = ids.remote.get();
            log!(
                debug,
                "{} {} {} {}, ID {:#010x} -> {:#010x}",
                verb,
                name,
                preposition,
                peer,
                first,
                second
            )
        }
    }
}
