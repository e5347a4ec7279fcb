//! The iSER header, as Linux and tgt have it, and the iSCSI header behind it.

use bareverbs::RemoteSlice;
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::Error;
use crate::session::{CAPSULE_LEN, Capsule, Direction, capsule};

pub(super) mod opcode {
    pub(crate) const IMMEDIATE: u8 = 0x40;

    pub(crate) const NOP_OUT: u8 = 0x00;
    pub(crate) const SCSI_COMMAND: u8 = 0x01;
    pub(crate) const LOGIN: u8 = 0x03;
    pub(crate) const TEXT: u8 = 0x04;
    pub(crate) const LOGOUT: u8 = 0x06;

    pub(crate) const NOP_IN: u8 = 0x20;
    pub(crate) const SCSI_RESPONSE: u8 = 0x21;
    pub(crate) const LOGIN_RESPONSE: u8 = 0x23;
    pub(crate) const TEXT_RESPONSE: u8 = 0x24;
    pub(crate) const LOGOUT_RESPONSE: u8 = 0x26;
    pub(crate) const ASYNC_MESSAGE: u8 = 0x32;
    pub(crate) const REJECT: u8 = 0x3f;
}

pub(super) mod flag {
    /// In a login, "transit".
    pub(crate) const FINAL: u8 = 0x80;
    pub(crate) const CONTINUE: u8 = 0x40;
    pub(crate) const READ: u8 = 0x40;
    pub(crate) const WRITE: u8 = 0x20;
    pub(crate) const SIMPLE: u8 = 0x01;
    /// Overflow or underflow.
    pub(crate) const RESIDUAL: u8 = 0x06;
}

/// As a task tag or a transfer tag.
pub(super) const NO_TAG: u32 = u32::MAX;

/// Addresses are not zero-based. The target may invalidate a key with its answer.
pub(super) const PRIVATE_DATA: [u8; 4] = [0x80, 0, 0, 0];

const CONTROL_PDU: u8 = 0x10;
const WRITE_STAG_VALID: u8 = 0x08;
const READ_STAG_VALID: u8 = 0x04;

/// Both headers. The iSCSI fields that differ between PDUs are named by their offset.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Header {
    iser_flags: u8,
    _reserved: [u8; 3],
    write_stag: U32,
    write_va: U64,
    read_stag: U32,
    read_va: U64,

    pub(super) opcode: u8,
    pub(super) flags: u8,
    /// A response code, or why a PDU is rejected.
    pub(super) byte_2: u8,
    pub(super) status: u8,
    ahs_words: u8,
    data_len: [u8; 3],
    /// In a login, the ISID and the TSIH.
    pub(super) lun: [u8; 8],
    pub(super) itt: U32,
    /// The target's transfer tag, or the bytes that a command moves.
    pub(super) word_20: U32,
    /// CmdSN from us, and StatSN from the target.
    pub(super) sn: U32,
    /// ExpStatSN from us, and ExpCmdSN from the target.
    pub(super) expected_sn: U32,
    /// A command's CDB, or a [`Tail`].
    pub(super) tail: [u8; 16],
}

/// How the target's headers end.
#[derive(FromBytes)]
#[repr(C)]
pub(super) struct Tail {
    pub(super) max_cmd_sn: U32,
    /// A login's status class and detail, or an asynchronous event.
    pub(super) code: [u8; 2],
    _between: [u8; 6],
    pub(super) residual: U32,
}

impl Header {
    pub(super) fn new(opcode: u8, flags: u8, itt: u32) -> Self {
        Self {
            iser_flags: CONTROL_PDU,
            opcode,
            flags,
            itt: itt.into(),
            ..Self::new_zeroed()
        }
    }

    pub(super) fn with_data(self, len: usize) -> Self {
        let [_, data_len @ ..] = (len as u32).to_be_bytes();
        Self { data_len, ..self }
    }

    pub(super) fn into_capsule(self) -> Capsule {
        capsule::<CAPSULE_LEN>(zerocopy::transmute!(self))
    }

    /// The header of a message, and its data segment.
    pub(super) fn parse(message: &[u8]) -> Result<(&Self, &[u8]), Error> {
        let short = Error::Protocol("a PDU that is cut short");
        let (header, rest) = Self::ref_from_prefix(message).map_err(|_| short)?;
        if header.iser_flags & 0xf0 != CONTROL_PDU {
            return Err(Error::Protocol("an iSER message that holds no iSCSI PDU"));
        }
        let [high, middle, low] = header.data_len;
        let len = u32::from_be_bytes([0, high, middle, low]) as usize;
        let start = usize::from(header.ahs_words) * 4;
        Ok((header, rest.get(start..start + len).ok_or(short)?))
    }

    pub(super) fn tail(&self) -> Tail {
        zerocopy::transmute!(self.tail)
    }
}

/// Gives a SCSI command its data.
pub(crate) fn attach(capsule: &mut Capsule, direction: Direction, data: RemoteSlice) {
    let Ok(header) = Header::mut_from_bytes(capsule) else {
        return;
    };
    let place = (data.key.get().into(), data.address.into());
    header.word_20.set(data.len as u32);
    match direction {
        Direction::FromTarget => {
            (header.read_stag, header.read_va) = place;
            header.iser_flags |= READ_STAG_VALID;
            header.flags |= flag::READ;
        }
        Direction::ToTarget => {
            (header.write_stag, header.write_va) = place;
            header.iser_flags |= WRITE_STAG_VALID;
            header.flags |= flag::WRITE;
        }
    }
}
