//! An event queue. The device's takes every kind of event; a queue set's own, only its completions.

use bareverbs_hal::{Bus, BusAddress, Coherent, Platform};
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::Event;
use crate::firmware::EVENT_QUEUES_PER_PAGE;
use crate::hw::{DOORBELL_BAR, EQE_BYTES, PAGE, Page};
use crate::icm::MttRange;
use crate::{
    Capabilities, CqNumber, Error, Feature, PortEvent, PortNumber, QpEvent, Qpn, SrqNumber,
};

const OWNER_WORD: usize = EQE_BYTES - size_of::<u32>();
/// Equals the parity of the pass over the ring when the entry is the driver's.
const OWNER_BIT: u32 = 0x80;

const FIRST_DOORBELL: usize = 0x800;
const DOORBELL_STRIDE: usize = 8;
const DOORBELL_INDEX: u32 = 0xff_ffff;
const DOORBELL_ARM: u32 = 1 << 31;

mod kind {
    pub(super) const COMPLETION: u8 = 0x00;
    pub(super) const PATH_MIGRATED: u8 = 0x01;
    pub(super) const ESTABLISHED: u8 = 0x02;
    pub(super) const DRAINED: u8 = 0x03;
    pub(super) const CQ_ERROR: u8 = 0x04;
    pub(super) const QP_FATAL: u8 = 0x05;
    pub(super) const MIGRATION_FAILED: u8 = 0x07;
    pub(super) const PORT_STATE: u8 = 0x09;
    pub(super) const MEMORY_ERROR: u8 = 0x0e;
    pub(super) const OVERFLOW: u8 = 0x0f;
    pub(super) const INVALID_REQUEST: u8 = 0x10;
    pub(super) const ACCESS_VIOLATION: u8 = 0x11;
    pub(super) const SRQ_ERROR: u8 = 0x12;
    pub(super) const LAST_RECEIVE: u8 = 0x13;
    pub(super) const SRQ_LIMIT: u8 = 0x14;
    pub(super) const OPERATION_REQUIRED: u8 = 0x1a;
    pub(super) const WARNING: u8 = 0x1b;
    pub(super) const PORT_MANAGEMENT: u8 = 0x1d;
    pub(super) const CABLE: u8 = 0x3e;
}

mod subtype {
    pub(super) const OVERHEATING: u8 = 0x00;
    pub(super) const GUIDS: u8 = 0x14;
    pub(super) const PORT_INFO: u8 = 0x15;
    pub(super) const PARTITIONS: u8 = 0x16;
    pub(super) const SERVICE_LEVELS: u8 = 0x17;
}

/// The kinds of event to ask `card` for. Completion events need no asking.
pub(crate) fn event_mask(card: &Capabilities) -> u64 {
    const ALWAYS: u64 = 1 << kind::PATH_MIGRATED
        | 1 << kind::ESTABLISHED
        | 1 << kind::DRAINED
        | 1 << kind::CQ_ERROR
        | 1 << kind::QP_FATAL
        | 1 << kind::MIGRATION_FAILED
        | 1 << kind::PORT_STATE
        | 1 << kind::MEMORY_ERROR
        | 1 << kind::INVALID_REQUEST
        | 1 << kind::ACCESS_VIOLATION
        | 1 << kind::SRQ_ERROR
        | 1 << kind::LAST_RECEIVE
        | 1 << kind::SRQ_LIMIT
        | 1 << kind::OPERATION_REQUIRED
        | 1 << kind::WARNING;
    ALWAYS
        | u64::from(card.has(Feature::PortManagementEvents)) << kind::PORT_MANAGEMENT
        | u64::from(card.has(Feature::CableEvents)) << kind::CABLE
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Entry {
    _reserved0: u8,
    kind: u8,
    _reserved1: u8,
    subtype: u8,
    /// The queue's number, the port's, or two temperatures.
    subject: U32,
    _reserved2: U32,
    /// A syndrome, a port in the top four bits, or a mask of changed attributes.
    detail: U32,
}

/// What an entry says.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Report {
    /// Complete as it stands.
    Event(Event),
    /// News of the queue pair with this number.
    Qp(Qpn, QpEvent),
    /// The port must be queried again, and perhaps this be reported afterwards.
    Port(PortNumber, Option<PortEvent>),
    /// The firmware has a request for GET_OP_REQ to fetch.
    OperationRequired,
}

impl Entry {
    const CQ_OVERRUN: u8 = 1;
    const PORT_SHIFT: u32 = 28;
    const REREGISTER: u32 = 1 << 3;

    fn report(&self) -> Report {
        let (subject, detail) = (self.subject.get(), self.detail.get());
        let unknown = Event::Unknown {
            kind: self.kind,
            subtype: self.subtype,
        };
        let qp = |event| Report::Qp(Qpn::new(subject), event);
        let port = |number: u32, event| match PortNumber::new(number as u8) {
            Some(port) => Report::Port(port, event),
            None => Report::Event(unknown),
        };
        Report::Event(match (self.kind, self.subtype) {
            (kind::PATH_MIGRATED, _) => return qp(QpEvent::PathMigrated),
            (kind::ESTABLISHED, _) => return qp(QpEvent::CommunicationEstablished),
            (kind::DRAINED, _) => return qp(QpEvent::SendQueueDrained),
            (kind::QP_FATAL, _) => return qp(QpEvent::Fatal),
            (kind::MIGRATION_FAILED, _) => return qp(QpEvent::PathMigrationFailed),
            (kind::INVALID_REQUEST, _) => return qp(QpEvent::InvalidRequest),
            (kind::ACCESS_VIOLATION, _) => return qp(QpEvent::AccessViolation),
            (kind::LAST_RECEIVE, _) => return qp(QpEvent::LastReceiveTaken),
            (kind::PORT_STATE, _) => return port(detail >> Self::PORT_SHIFT, None),
            (kind::OPERATION_REQUIRED, _) => return Report::OperationRequired,
            (kind::CABLE, _) => return port(subject, Some(PortEvent::BadCable)),
            (kind::PORT_MANAGEMENT, subtype) => {
                let event = match subtype {
                    subtype::GUIDS => Some(PortEvent::Gid),
                    subtype::PARTITIONS => Some(PortEvent::Partitions),
                    subtype::SERVICE_LEVELS => Some(PortEvent::ServiceLevels),
                    subtype::PORT_INFO if detail & Self::REREGISTER != 0 => {
                        Some(PortEvent::Reregister)
                    }
                    _ => None,
                };
                return port(subject, event);
            }
            (kind::COMPLETION, _) => Event::Completion(CqNumber::new(subject)),
            (kind::CQ_ERROR, _) => Event::CqError {
                cq: CqNumber::new(subject),
                overrun: detail as u8 == Self::CQ_OVERRUN,
            },
            (kind::SRQ_ERROR, _) => Event::SrqError(SrqNumber::new(subject)),
            (kind::SRQ_LIMIT, _) => Event::SrqLimit(SrqNumber::new(subject)),
            (kind::MEMORY_ERROR, _) => Event::MemoryError,
            (kind::OVERFLOW, _) => Event::Lost(1),
            (kind::WARNING, subtype::OVERHEATING) => Event::Overheating {
                celsius: (subject >> 16) as u16,
                threshold: subject as u16,
            },
            _ => unknown,
        })
    }
}

#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C, align(8))]
pub(crate) struct EqContext {
    state: U32,
    _reserved0: [u8; 8],
    log_entries: u8,
    _reserved1: [u8; 9],
    vector: U16,
    /// The top byte is the log of the page size in 4 KiB units, which is zero.
    mtt_address: U64,
}
const _: () = assert!(size_of::<EqContext>() == 0x20);

impl EqContext {
    const ARMED: u32 = 9 << 8;
    /// Raises no interrupt until it is armed.
    const FIRED: u32 = 10 << 8;
}

pub(crate) struct EventRing<P: Platform> {
    ring: Coherent<P::Bus>,
    ring_on_bus: BusAddress,
    pub(crate) number: u32,
    doorbell: Option<Page<P::Bar>>,
    /// How many of the firmware's requests have yet to be fetched.
    pub(crate) required: u16,
    consumed: u32,
    /// The entry that comes next, and its owner bit once the card has written it.
    next: (Coherent<P::Bus>, u32),
}

impl<P: Platform> EventRing<P> {
    pub(crate) fn new(ring: Coherent<P::Bus>, ring_on_bus: BusAddress) -> Self {
        Self {
            next: (ring.slice(0, EQE_BYTES), 0),
            ring,
            ring_on_bus,
            number: 0,
            doorbell: None,
            required: 0,
            consumed: 0,
        }
    }

    fn entries(&self) -> u32 {
        (self.ring.len() / EQE_BYTES) as u32
    }

    pub(crate) fn pages(&self) -> impl ExactSizeIterator<Item = BusAddress> + use<P> {
        let start = self.ring_on_bus;
        (0..self.ring.len() / PAGE).map(move |page| start.offset(page * PAGE))
    }

    /// Maps the doorbell, and describes the ring for SW2HW_EQ. Without a `vector` it is polled.
    pub(crate) fn prepare(
        &mut self,
        platform: &mut P,
        mtt: &MttRange,
        vector: Option<u16>,
    ) -> Result<EqContext, Error> {
        let page = u64::from(self.number / EVENT_QUEUES_PER_PAGE) * PAGE as u64;
        self.doorbell = Some(Page::map(platform, DOORBELL_BAR, page)?);
        self.clear();
        let state = vector.map_or(EqContext::FIRED, |_| EqContext::ARMED);
        Ok(EqContext {
            state: state.into(),
            log_entries: self.entries().ilog2() as u8,
            vector: vector.unwrap_or(0).into(),
            mtt_address: mtt.address().into(),
            ..EqContext::new_zeroed()
        })
    }

    /// Gives every entry to the card. SW2HW_EQ scribbles on the ring, so this follows it too.
    pub(crate) fn clear(&mut self) {
        self.required = 0;
        self.move_to(0);
        for entry in (0..self.ring.len()).step_by(EQE_BYTES) {
            self.ring.store32(entry + OWNER_WORD, OWNER_BIT);
        }
    }

    fn entry(&self, counter: u32) -> Coherent<P::Bus> {
        let index = counter & (self.entries() - 1);
        self.ring.slice(index as usize * EQE_BYTES, EQE_BYTES)
    }

    fn move_to(&mut self, counter: u32) {
        let owner = OWNER_BIT * u32::from(counter & self.entries() != 0);
        (self.consumed, self.next) = (counter, (self.entry(counter), owner));
    }

    #[inline]
    pub(crate) fn has_entry(&self) -> bool {
        let (entry, owner) = &self.next;
        (entry.load32(OWNER_WORD) ^ owner) & OWNER_BIT == 0
    }

    pub(crate) fn next(&mut self) -> Option<Report> {
        if !self.has_entry() {
            return None;
        }
        self.ring.bus().order_loads();
        let entry: Entry = self.next.0.read(0);
        self.move_to(self.consumed.wrapping_add(1));
        Some(entry.report())
    }

    /// The entry that `next` has just read.
    pub(crate) fn last(&self) -> Coherent<P::Bus> {
        self.entry(self.consumed.wrapping_sub(1))
    }

    /// How many entries have been read.
    pub(crate) fn consumed(&self) -> u32 {
        self.consumed
    }

    /// Returns the entries read so far to the card.
    pub(crate) fn acknowledge(&self) {
        self.ring_doorbell(0);
    }

    /// Likewise, and asks for one interrupt, which comes at once if there is a further entry.
    pub(crate) fn arm(&self) {
        self.ring_doorbell(DOORBELL_ARM);
    }

    fn ring_doorbell(&self, arm: u32) {
        let Some(doorbell) = &self.doorbell else {
            return;
        };
        let slot = (self.number % EVENT_QUEUES_PER_PAGE) as usize;
        self.ring.bus().order_all();
        doorbell.write(
            FIRST_DOORBELL + slot * DOORBELL_STRIDE,
            self.consumed & DOORBELL_INDEX | arm,
        );
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn report(kind: u8, subtype: u8, subject: u32, detail: u32) -> Report {
        let words = [
            u32::from_be_bytes([0, kind, 0, subtype]),
            subject,
            0,
            detail,
        ];
        let entry: Entry = zerocopy::transmute!(words.map(u32::to_be_bytes));
        entry.report()
    }

    #[test]
    fn each_kind_of_entry_becomes_its_event() {
        let (cq, srq) = (CqNumber::new(0x80), SrqNumber::new(0x80));
        for (kind, detail, event) in [
            (0x00, 0, Event::Completion(cq)),
            (0x04, 1, Event::CqError { cq, overrun: true }),
            (0x04, 2, Event::CqError { cq, overrun: false }),
            (0x0e, 0, Event::MemoryError),
            (0x0f, 0, Event::Lost(1)),
            (0x12, 0, Event::SrqError(srq)),
            (0x14, 0, Event::SrqLimit(srq)),
        ] {
            assert_eq!(report(kind, 0, 0xff00_0080, detail), Report::Event(event));
        }
        for (kind, event) in [
            (0x01, QpEvent::PathMigrated),
            (0x02, QpEvent::CommunicationEstablished),
            (0x03, QpEvent::SendQueueDrained),
            (0x05, QpEvent::Fatal),
            (0x07, QpEvent::PathMigrationFailed),
            (0x10, QpEvent::InvalidRequest),
            (0x11, QpEvent::AccessViolation),
            (0x13, QpEvent::LastReceiveTaken),
        ] {
            assert_eq!(
                report(kind, 0, 0xff12_3456, 0),
                Report::Qp(Qpn::new(0x12_3456), event)
            );
        }
        let (celsius, threshold) = (110, 105);
        let hot = Report::Event(Event::Overheating { celsius, threshold });
        assert_eq!(report(0x1b, 0, 110 << 16 | 105, 0), hot);
        assert_eq!(
            report(0x09, 4, 0, 2 << 28),
            Report::Port(PortNumber::Two, None)
        );
        let cable = Report::Port(PortNumber::One, Some(PortEvent::BadCable));
        assert_eq!(report(0x3e, 1, 1, 0), cable);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_entry_names_a_port_only_if_it_is_about_one(kind in 0..0x40u8, subtype: u8, subject: u32, detail: u32) {
            match report(kind, subtype, subject & !0xfc, detail) {
                Report::Port(..) => prop_assert!([0x09, 0x1d, 0x3e].contains(&kind)),
                Report::Event(Event::Unknown { kind: shown, .. }) => prop_assert_eq!(shown, kind),
                _ => prop_assert!(kind <= 0x1b),
            }
        }
    }
}
