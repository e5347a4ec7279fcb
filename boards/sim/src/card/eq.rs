//! Event queues.

use super::Chip;

/// An asynchronous event about one QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum QpEvent {
    PathMigrated = 0x01,
    CommunicationEstablished = 0x02,
    SendQueueDrained = 0x03,
    Catastrophic = 0x05,
    PathMigrationFailed = 0x07,
    InvalidRequest = 0x10,
    AccessViolation = 0x11,
    LastWqeReached = 0x13,
}

/// Something that the card reports in an EQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    /// An armed CQ has a completion. It goes to the CQ's own EQ; the rest go where `MAP_EQ` says.
    Completion {
        eq: u32,
        cq: u32,
    },
    Qp {
        qp: u32,
        event: QpEvent,
    },
    CqOverrun {
        cq: u32,
    },
    CqAccessError {
        cq: u32,
    },
    SrqLimit {
        srq: u32,
    },
    SrqCatastrophic {
        srq: u32,
    },
}

#[derive(Debug, Default)]
pub(super) struct EventQueues {}

impl Chip {
    pub(crate) fn raise(&mut self, event: Event) {
        let _ = (event, &self.eqs);
    }

    /// Whether the card owns EQ `eq`.
    pub(crate) fn eq_exists(&self, eq: u32) -> bool {
        let _ = eq;
        false
    }
}
