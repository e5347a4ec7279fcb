//! Events, and how each is laid out in an EQ entry.

use bitfield_struct::bitfield;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromZeros, transmute};

use super::agent::attribute::{GUID_INFO, PKEY_TABLE, PORT_INFO};
use crate::Status;
use crate::layout::{Nibbles, layout};

/// An asynchronous event about one QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum QpEvent {
    PathMigrated = 0x01,
    CommunicationEstablished = 0x02,
    SendQueueDrained = 0x03,
    Catastrophic = 0x05,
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
    CommandDone {
        token: u16,
        status: Status,
        result: u64,
    },
    Link {
        port: u8,
        up: bool,
    },
    PortManagement {
        port: u8,
        change: PortChange,
    },
    OperationRequired,
}

/// What a subnet manager changed at a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PortChange {
    Info {
        changed: InfoChanges,
        lid: u16,
        manager_lid: u16,
        manager_sl: u8,
        prefix: u64,
    },
    Guids {
        block: u32,
        entries: u32,
    },
    PartitionKeys {
        block: u32,
        entries: u32,
    },
}

#[bitfield(u32)]
#[derive(PartialEq, Eq)]
pub(crate) struct InfoChanges {
    pub(crate) manager_lid: bool,
    pub(crate) prefix: bool,
    pub(crate) lid: bool,
    pub(crate) reregister: bool,
    pub(crate) manager_sl: bool,
    #[bits(27)]
    __: u32,
}

type Detail = [u8; 24];

layout! {
    /// An entry but for its last word, which holds the owner bit.
    pub(super) struct EventBody[28] {
        0x1 => kind: u8,
        0x3 => subtype: u8,
        0x4 => detail: Detail,
    }

    struct QueueDetail[24] {
        0x0 => number: U32,
        0xb => syndrome: u8,
    }

    struct CommandDetail[24] {
        0x2 => token: U16,
        0xb => status: u8,
        0xc => result: U64,
    }

    struct LinkDetail[24] {
        0x8 => port: Nibbles,
    }

    struct PortInfoDetail[24] {
        0x3 => port: u8,
        0x4 => manager_lid: U16,
        0x6 => lid: U16,
        0x8 => changed: U32,
        0xf => manager_sl: u8,
        0x10 => prefix: U64,
    }

    struct PortTableDetail[24] {
        0x3 => port: u8,
        0x4 => block: U32,
        0x8 => entries: U32,
    }
}

impl Event {
    /// The event's type, which is also its bit in `MAP_EQ`'s mask.
    pub(super) fn kind(self) -> u8 {
        match self {
            Self::Completion { .. } => 0x00,
            Self::Qp { event, .. } => event as u8,
            Self::CqOverrun { .. } | Self::CqAccessError { .. } => 0x04,
            Self::Link { .. } => 0x09,
            Self::CommandDone { .. } => 0x0a,
            Self::SrqCatastrophic { .. } => 0x12,
            Self::SrqLimit { .. } => 0x14,
            Self::OperationRequired => 0x1a,
            Self::PortManagement { .. } => 0x1d,
        }
    }

    pub(super) fn body(self) -> EventBody {
        const OVERRUN: u8 = 1;
        const ACCESS_VIOLATION: u8 = 2;
        const LINK_DOWN: u8 = 1;
        const LINK_UP: u8 = 4;
        let queue = |number: u32, syndrome| -> (u8, Detail) {
            (
                0,
                transmute!(QueueDetail {
                    number: number.into(),
                    syndrome,
                    ..FromZeros::new_zeroed()
                }),
            )
        };
        let (subtype, detail) = match self {
            Self::Completion { cq: number, .. }
            | Self::Qp { qp: number, .. }
            | Self::SrqLimit { srq: number }
            | Self::SrqCatastrophic { srq: number } => queue(number, 0),
            Self::CqOverrun { cq } => queue(cq, OVERRUN),
            Self::CqAccessError { cq } => queue(cq, ACCESS_VIOLATION),
            Self::CommandDone {
                token,
                status,
                result,
            } => {
                let (token, result) = (token.into(), result.into());
                (
                    0,
                    transmute!(CommandDetail {
                        token,
                        status: status.0,
                        result,
                        ..FromZeros::new_zeroed()
                    }),
                )
            }
            Self::Link { port, up } => {
                let detail = LinkDetail {
                    port: Nibbles::new(port, 0),
                    ..FromZeros::new_zeroed()
                };
                (if up { LINK_UP } else { LINK_DOWN }, transmute!(detail))
            }
            Self::OperationRequired => (0, Detail::default()),
            Self::PortManagement { port, change } => change.encode(port),
        };
        EventBody {
            kind: self.kind(),
            subtype,
            detail,
            ..FromZeros::new_zeroed()
        }
    }
}

impl PortChange {
    /// The subtype, which is the ID of the attribute that was set, and the detail.
    fn encode(self, port: u8) -> (u8, Detail) {
        let table = |block: u32, entries: u32| -> Detail {
            transmute!(PortTableDetail {
                port,
                block: block.into(),
                entries: entries.into(),
                ..FromZeros::new_zeroed()
            })
        };
        match self {
            Self::Guids { block, entries } => (GUID_INFO as u8, table(block, entries)),
            Self::PartitionKeys { block, entries } => (PKEY_TABLE as u8, table(block, entries)),
            Self::Info {
                changed,
                lid,
                manager_lid,
                manager_sl,
                prefix,
            } => {
                let detail = PortInfoDetail {
                    port,
                    manager_lid: manager_lid.into(),
                    lid: lid.into(),
                    changed: changed.into_bits().into(),
                    manager_sl,
                    prefix: prefix.into(),
                    ..FromZeros::new_zeroed()
                };
                (PORT_INFO as u8, transmute!(detail))
            }
        }
    }
}
