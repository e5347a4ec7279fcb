//! NVMe's statuses, by name.

use core::fmt;

use crate::Error;
use crate::error::Remedy;

const DO_NOT_RETRY: u16 = 1 << 14;

/// The status of an NVMe command that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NvmeStatus {
    /// The status field, less the phase bit.
    pub(super) field: u16,
    /// Connect has codes of its own.
    pub(super) is_connect: bool,
}

impl NvmeStatus {
    pub(super) const CONNECT_INVALID_PARAMETERS: u16 = 0x182;

    /// The status code type, times 256, plus the status code.
    pub fn code(self) -> u16 {
        self.field & 0x7ff
    }

    /// The specification's name for it.
    pub fn name(self) -> Option<&'static str> {
        Some(match (self.code(), self.is_connect) {
            (0x180, true) => "Incompatible Format",
            (0x181, true) => "Controller Busy",
            (0x182, true) => "Connect Invalid Parameters",
            (0x183, true) => "Connect Restart Discovery",
            (0x184, true) => "Connect Invalid Host",
            (code, _) => NAMES.iter().find(|(known, _)| *known == code)?.1,
        })
    }

    pub(crate) fn remedy(self) -> Remedy {
        match self.code() {
            _ if self.field & DO_NOT_RETRY != 0 => Remedy::None,
            0x005 | 0x007 | 0x021 | 0x022 => Remedy::Retry,
            0x008 | 0x082 | 0x300..=0x3ff => Remedy::Reconnect,
            _ => Remedy::None,
        }
    }
}

const NAMES: &[(u16, &str)] = &[
    (0x001, "Invalid Command Opcode"),
    (0x002, "Invalid Field in Command"),
    (0x003, "Command ID Conflict"),
    (0x004, "Data Transfer Error"),
    (0x005, "Commands Aborted due to Power Loss Notification"),
    (0x006, "Internal Error"),
    (0x007, "Command Abort Requested"),
    (0x008, "Command Aborted due to SQ Deletion"),
    (0x00b, "Invalid Namespace or Format"),
    (0x00c, "Command Sequence Error"),
    (0x00f, "Data SGL Length Invalid"),
    (0x011, "SGL Descriptor Type Invalid"),
    (0x015, "Operation Denied"),
    (0x019, "Keep Alive Timer Expired"),
    (0x01a, "Keep Alive Timeout Invalid"),
    (0x01d, "Sanitize In Progress"),
    (0x020, "Namespace is Write Protected"),
    (0x021, "Command Interrupted"),
    (0x022, "Transient Transport Error"),
    (0x080, "LBA Out of Range"),
    (0x081, "Capacity Exceeded"),
    (0x082, "Namespace Not Ready"),
    (0x083, "Reservation Conflict"),
    (0x084, "Format In Progress"),
    (0x109, "Invalid Log Page"),
    (0x180, "Conflicting Attributes"),
    (0x181, "Invalid Protection Information"),
    (0x182, "Attempted Write to Read Only Range"),
    (0x190, "Discover Restart"),
    (0x191, "Authentication Required"),
    (0x280, "Write Fault"),
    (0x281, "Unrecovered Read Error"),
    (0x282, "End-to-end Guard Check Error"),
    (0x283, "End-to-end Application Tag Check Error"),
    (0x284, "End-to-end Reference Tag Check Error"),
    (0x286, "Access Denied"),
    (0x287, "Deallocated or Unwritten Logical Block"),
    (0x300, "Internal Path Error"),
    (0x301, "Asymmetric Access Persistent Loss"),
    (0x302, "Asymmetric Access Inaccessible"),
    (0x303, "Asymmetric Access Transition"),
    (0x360, "Controller Pathing Error"),
];

impl fmt::Display for NvmeStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name().unwrap_or("an unknown status");
        write!(f, "{name} (NVMe status {:#05x})", self.code())
    }
}

/// Reads the private data with which a target rejects a connection.
pub(crate) fn explain_rejection(private_data: &[u8]) -> Option<Error> {
    let [0, 0, status, 0, ..] = private_data else {
        return None;
    };
    Some(Error::Refused(match status {
        1 => "Invalid Private Data Length",
        2 => "Invalid Record Format",
        3 => "Invalid Queue ID",
        4 => "Invalid Host Send Queue Size",
        5 => "Invalid Host Receive Queue Size",
        6 => "No Resources",
        7 => "Invalid IRD",
        8 => "Invalid ORD",
        9 => "Invalid Controller ID",
        _ => return None,
    }))
}
