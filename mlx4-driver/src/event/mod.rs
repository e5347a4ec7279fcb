//! What the card reports unasked.

mod ring;

use bareverbs_hal::{OutOfTableMemory, Table, TableMemory};
pub(crate) use ring::{ENTRY_BYTES, EventRing, Report, event_mask};

use crate::queue::{Failure, Qp};
use crate::{CqNumber, PortNumber, PortState, SrqNumber};

/// Something that happened, from [`Device::next_event`](crate::Device::next_event).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Event {
    /// An armed completion queue has a completion.
    Completion(CqNumber),
    /// A completion queue is broken, and its queue pairs with it.
    CqError {
        /// Which queue.
        cq: CqNumber,
        /// True if it overflowed, false if the card could not write to it.
        overrun: bool,
    },
    /// News of a queue pair.
    Qp {
        /// Which queue pair.
        qp: Qp,
        /// What happened.
        event: QpEvent,
    },
    /// A shared receive queue holds fewer requests than its armed limit.
    SrqLimit(SrqNumber),
    /// A shared receive queue is broken.
    SrqError(SrqNumber),
    /// News of a port. [`Device::port`](crate::Device::port) already shows the change.
    Port {
        /// Which port.
        port: PortNumber,
        /// What happened.
        event: PortEvent,
    },
    /// The card is too hot and will soon shut itself down.
    Overheating {
        /// Its temperature.
        celsius: u16,
        /// The temperature that it warns at.
        threshold: u16,
    },
    /// The card found an error in its own memory.
    MemoryError,
    /// The platform could not unpin memory that the program had dropped. Since the card can still
    /// reach it, the value that it was adopted from is never dropped.
    StillPinned,
    /// The card has failed and is being reset; [`Device::fault`](crate::Device::fault) says why.
    Fatal,
    /// This many older events were dropped because nobody collected them, or the card dropped some.
    Lost(u32),
    /// An event that this driver does not know.
    Unknown {
        /// The card's event type.
        kind: u8,
        /// The card's subtype.
        subtype: u8,
    },
}

/// What happened to a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum QpEvent {
    /// The first packet arrived while it was only ready to receive.
    CommunicationEstablished,
    /// Its send queue has drained.
    SendQueueDrained,
    /// It has failed and will take no more requests from its shared receive queue.
    LastReceiveTaken,
    /// It moved to its alternate path.
    #[doc(hidden)]
    PathMigrated,
    /// It could not move to its alternate path.
    #[doc(hidden)]
    PathMigrationFailed,
    /// It failed in a way that no completion can report.
    Fatal,
    /// It failed because the peer sent an invalid request.
    InvalidRequest,
    /// It failed because the peer asked for memory that it has no right to.
    AccessViolation,
    /// Its set has been polled for the first request that failed, other than by being flushed.
    Failed(Failure),
    /// Its peer has not acknowledged a keep-alive [probe](crate::queue::Probe).
    PeerDead,
    /// It is [supervised](crate::queue::QpOptions::supervised), and its set has been dropped.
    SetDropped {
        /// It has sends outstanding, so it stays until it is destroyed.
        lingers: bool,
    },
    /// It is gone: its set has been dropped, or polled empty since it was destroyed.
    Destroyed,
}

/// What happened to a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum PortEvent {
    /// It is now in this state.
    State(PortState),
    /// Its LID changed.
    Lid,
    /// Its subnet manager's address changed.
    SubnetManager,
    /// One of its GIDs changed.
    Gid,
    /// Its table of partition keys changed.
    Partitions,
    /// Its table of service levels and virtual lanes changed.
    ServiceLevels,
    /// The subnet manager has forgotten its groups and services, which must be registered again.
    Reregister,
    /// Its cable is faulty or of an unsupported kind.
    BadCable,
}

/// Events that wait to be collected. When it is full the oldest give way, and are counted.
pub(crate) struct Backlog {
    events: Table<Event>,
    oldest: usize,
    len: usize,
    lost: u32,
}

impl Backlog {
    pub(crate) const fn table_bytes(capacity: usize) -> usize {
        Table::<Event>::bytes_for(capacity)
    }

    pub(crate) fn new(
        memory: &mut dyn TableMemory,
        capacity: usize,
    ) -> Result<Self, OutOfTableMemory> {
        Ok(Self {
            events: Table::from_fn(memory, capacity, |_| Event::Lost(0))?,
            oldest: 0,
            len: 0,
            lost: 0,
        })
    }

    pub(crate) fn push(&mut self, event: Event) {
        let capacity = self.events.len();
        self.events[(self.oldest + self.len) % capacity] = event;
        if self.len == capacity {
            self.oldest = (self.oldest + 1) % capacity;
            self.lost = self.lost.saturating_add(1);
        } else {
            self.len += 1;
        }
    }

    pub(crate) fn pop(&mut self) -> Option<Event> {
        if self.lost > 0 {
            return Some(Event::Lost(core::mem::take(&mut self.lost)));
        }
        self.len = self.len.checked_sub(1)?;
        let event = self.events[self.oldest];
        self.oldest = (self.oldest + 1) % self.events.len();
        Some(event)
    }
}
