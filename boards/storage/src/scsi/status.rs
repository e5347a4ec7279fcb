//! SCSI's statuses and sense data, by name.

use core::fmt;

use crate::error::Remedy;

const CHECK_CONDITION: u8 = 0x02;
const BUSY: u8 = 0x08;
const TASK_SET_FULL: u8 = 0x28;
const TASK_ABORTED: u8 = 0x40;

const RECOVERED_ERROR: u8 = 0x1;
const NOT_READY: u8 = 0x2;
pub(super) const ILLEGAL_REQUEST: u8 = 0x5;
const UNIT_ATTENTION: u8 = 0x6;
const ABORTED_COMMAND: u8 = 0xb;

/// The status of a SCSI command that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ScsiStatus {
    /// The status byte.
    pub status: u8,
    /// What the sense data says, if there is any.
    pub sense: Option<Sense>,
}

/// Why a SCSI command ended in CHECK CONDITION.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sense {
    /// The sense key.
    pub key: u8,
    /// The additional sense code.
    pub asc: u8,
    /// Its qualifier.
    pub ascq: u8,
    /// Whether it is about an earlier command, so that this one did not run.
    pub deferred: bool,
}

impl Sense {
    /// Reads either format.
    fn parse(data: &[u8]) -> Option<Self> {
        let byte = |at: usize| data.get(at).copied();
        let code = byte(0)? & 0x7f;
        let (key, asc) = match code {
            0x70 | 0x71 => (2, 12),
            0x72 | 0x73 => (1, 2),
            _ => return None,
        };
        Some(Self {
            key: byte(key)? & 0x0f,
            asc: byte(asc).unwrap_or(0),
            ascq: byte(asc + 1).unwrap_or(0),
            deferred: code & 1 != 0,
        })
    }

    /// The standard's name for the sense key.
    pub fn key_name(self) -> &'static str {
        KEYS[usize::from(self.key & 0x0f)]
    }

    /// The standard's name for the additional sense code, if a disk is likely to give it.
    pub fn name(self) -> Option<&'static str> {
        let code = u16::from_be_bytes([self.asc, self.ascq]);
        let named = |code| CODES.iter().find(|(known, _)| *known == code);
        // Qualifier 0 is the general case of most codes.
        let general = || named(code & 0xff00).filter(|_| self.asc != 0);
        named(code).or_else(general).map(|&(_, name)| name)
    }
}

impl ScsiStatus {
    /// `None` if the command succeeded.
    pub(crate) fn new(status: u8, sense_data: &[u8]) -> Option<Self> {
        let sense = Sense::parse(sense_data).filter(|_| status == CHECK_CONDITION);
        let has_recovered = sense.is_some_and(|it| it.key == RECOVERED_ERROR && !it.deferred);
        (status != 0 && !has_recovered).then_some(Self { status, sense })
    }

    /// The standard's name for the status byte.
    pub fn name(self) -> Option<&'static str> {
        Some(match self.status {
            CHECK_CONDITION => "CHECK CONDITION",
            0x04 => "CONDITION MET",
            BUSY => "BUSY",
            0x18 => "RESERVATION CONFLICT",
            TASK_SET_FULL => "TASK SET FULL",
            0x30 => "ACA ACTIVE",
            TASK_ABORTED => "TASK ABORTED",
            _ => return None,
        })
    }

    pub(crate) fn remedy(self) -> Remedy {
        // Repeating a command would hide that an earlier one has failed.
        let sense = self.sense.filter(|sense| !sense.deferred);
        match (self.status, sense.map(|it| (it.key, it.asc, it.ascq))) {
            (BUSY | TASK_SET_FULL | TASK_ABORTED, _)
            | (_, Some((ABORTED_COMMAND, ..) | (NOT_READY, 0x04, 0x01 | 0x07 | 0x0a))) => {
                Remedy::Retry
            }
            (_, Some((UNIT_ATTENTION, ..))) => Remedy::Reconnect,
            _ => Remedy::None,
        }
    }
}

const KEYS: [&str; 16] = [
    "NO SENSE",
    "RECOVERED ERROR",
    "NOT READY",
    "MEDIUM ERROR",
    "HARDWARE ERROR",
    "ILLEGAL REQUEST",
    "UNIT ATTENTION",
    "DATA PROTECT",
    "BLANK CHECK",
    "VENDOR SPECIFIC",
    "COPY ABORTED",
    "ABORTED COMMAND",
    "RESERVED",
    "VOLUME OVERFLOW",
    "MISCOMPARE",
    "COMPLETED",
];

const CODES: &[(u16, &str)] = &[
    (0x0000, "no additional sense information"),
    (0x0300, "peripheral device write fault"),
    (0x0400, "logical unit not ready"),
    (0x0401, "logical unit is in process of becoming ready"),
    (
        0x0402,
        "logical unit not ready, initializing command required",
    ),
    (
        0x0403,
        "logical unit not ready, manual intervention required",
    ),
    (0x0404, "logical unit not ready, format in progress"),
    (
        0x040a,
        "logical unit not accessible, asymmetric access state transition",
    ),
    (
        0x040b,
        "logical unit not accessible, target port in standby state",
    ),
    (
        0x040c,
        "logical unit not accessible, target port in unavailable state",
    ),
    (0x0800, "logical unit communication failure"),
    (0x0c00, "write error"),
    (0x1000, "ID CRC or ECC error"),
    (0x1100, "unrecovered read error"),
    (0x1a00, "parameter list length error"),
    (0x2000, "invalid command operation code"),
    (0x2002, "access denied, no access rights"),
    (0x2100, "logical block address out of range"),
    (0x2400, "invalid field in CDB"),
    (0x2500, "logical unit not supported"),
    (0x2700, "write protected"),
    (0x2707, "space allocation failed write protect"),
    (0x2800, "not ready to ready change, medium may have changed"),
    (0x2900, "power on, reset, or bus device reset occurred"),
    (0x2907, "I_T nexus loss occurred"),
    (0x2a00, "parameters changed"),
    (0x2a09, "capacity data has changed"),
    (0x2f00, "commands cleared by another initiator"),
    (0x3100, "medium format corrupted"),
    (0x3a00, "medium not present"),
    (0x3e01, "logical unit failure"),
    (0x3f00, "target operating conditions have changed"),
    (0x3f0e, "reported LUNs data has changed"),
    (0x4400, "internal target failure"),
    (0x4700, "SCSI parity error"),
    (0x4b00, "data phase error"),
    (0x5500, "system resource failure"),
    (0x5d00, "failure prediction threshold exceeded"),
];

impl fmt::Display for Sense {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let when = if self.deferred { "deferred " } else { "" };
        write!(f, "{when}{}", self.key_name())?;
        self.name().iter().try_for_each(|it| write!(f, ", {it}"))?;
        write!(
            f,
            " (sense {:x}/{:02x}/{:02x})",
            self.key, self.asc, self.ascq
        )
    }
}

impl fmt::Display for ScsiStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name().unwrap_or("an unknown status");
        match self.sense {
            Some(sense) => sense.fmt(f),
            None => write!(f, "{name} (SCSI status {:#04x})", self.status),
        }
    }
}
