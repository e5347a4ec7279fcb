//! What the card reports unasked.

mod ring;

use bareverbs_hal::{OutOfTableMemory, Table, TableMemory};
pub(crate) use ring::{EqContext, EventRing, Report, event_mask};

use crate::verbs::handle::Qp;
use crate::{CqNumber, PortEvent, PortNumber, QpEvent, SrqNumber};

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
        if !matches!(event, Event::Completion(_)) {
            log!(debug, "event: {:?}", event);
        }
        let capacity = self.events.len();
        self.events[(self.oldest + self.len) % capacity] = event;
        if self.len == capacity {
            self.oldest = (self.oldest + 1) % capacity;
            self.lost = self.lost.saturating_add(1);
        } else {
            self.len += 1;
        }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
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
