//! What the card reports unasked.

mod ring;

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
