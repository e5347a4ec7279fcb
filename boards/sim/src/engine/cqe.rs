//! Completion queue entries.

use zerocopy::FromZeros;
use zerocopy::big_endian::{U16, U32};

use super::keys::Denied;
use super::layout::words;
use crate::layout::layout;
use crate::wire::LocalRoute;

const OPCODE_ERROR: u8 = 0x1e;
const OPCODE_RESIZE: u8 = 0x16;
/// What stands where an error CQE has no length, so that a driver that trusts it is caught.
const JUNK_LENGTH: u32 = 0xdead_0000;

/// Why a work request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Syndrome {
    LocalLength = 0x01,
    LocalQpOperation = 0x02,
    LocalProtection = 0x04,
    Flushed = 0x05,
    KeyOperation = 0x06,
    BadResponse = 0x10,
    RemoteInvalidRequest = 0x12,
    RemoteAccess = 0x13,
    RemoteOperation = 0x14,
    RetriesExceeded = 0x15,
    RnrRetriesExceeded = 0x16,
}

impl From<Denied> for Syndrome {
    fn from(_: Denied) -> Self {
        Self::LocalProtection
    }
}

/// What consumed a receive.
#[derive(Clone, Copy, Debug)]
pub(super) enum Arrival {
    WriteWithImmediate = 0,
    Send = 1,
    SendWithImmediate = 2,
    SendWithInvalidate = 3,
}

words! {
    Queue { __: u8 = 2, has_vlan: bool = 1, __: u8 = 5, qp: u32 = 24 }

    Source { has_grh: bool = 1, path_bits: u8 = 7, qp_or_srq: u32 = 24 }

    /// The last word, which hands the entry over.
    Verdict { __: u32 = 24, owner: bool = 1, is_send: bool = 1, __: u8 = 1, opcode: u8 = 5 }
}

layout! {
    pub(in crate::engine) struct Cqe[32] {
        0x00 => queue: Queue,
        /// Immediate data, an invalidated key, a P_Key index or an RSS hash.
        0x04 => immediate: U32,
        0x08 => source: Source,
        /// The service level in the top four bits, or a VLAN tag.
        0x0c => level_or_tag: U16,
        /// The source MAC, or the source LID and zeros.
        0x0e => source_address: [u8; 6],
        0x14 => byte_count: U32,
        0x18 => wqe_counter: U16,
        0x1a => vendor_syndrome: u8,
        0x1b => syndrome: u8,
        0x1c => verdict: Verdict,
    }
}

impl Cqe {
    fn new(qp: u32, wqe_counter: u16, verdict: Verdict, byte_count: u32) -> Self {
        let (wqe_counter, byte_count) = (wqe_counter.into(), byte_count.into());
        Self {
            queue: Queue::new().with_qp(qp),
            wqe_counter,
            byte_count,
            verdict,
            ..Self::new_zeroed()
        }
    }

    pub(super) fn sent(qp: u32, wqe_counter: u32, opcode: u8, byte_count: u32) -> Self {
        Self::new(
            qp,
            wqe_counter as u16,
            Verdict::new().with_is_send(true).with_opcode(opcode),
            byte_count,
        )
    }

    pub(super) fn received(qp: u32, wqe_counter: u16, arrival: Arrival, byte_count: u32) -> Self {
        Self::new(
            qp,
            wqe_counter,
            Verdict::new().with_opcode(arrival as u8),
            byte_count,
        )
    }

    /// The last entry of a ring that has been resized.
    pub(super) fn resize_marker() -> Self {
        Self::new(0, 0, Verdict::new().with_opcode(OPCODE_RESIZE), 0)
    }

    /// The same completion, in error.
    pub(super) fn failed(self, syndrome: Syndrome) -> Self {
        let verdict = self.verdict.with_opcode(OPCODE_ERROR);
        Self {
            syndrome: syndrome as u8,
            byte_count: JUNK_LENGTH.into(),
            verdict,
            ..self
        }
    }

    /// Says which LID a packet came from, and on which service level.
    pub(super) fn set_source(&mut self, local: LocalRoute) {
        self.level_or_tag.set(u16::from(local.service_level) << 12);
        self.source_address[..2].copy_from_slice(&local.source.to_be_bytes());
    }

    pub(super) fn is_error(&self) -> bool {
        self.verdict.opcode() == OPCODE_ERROR
    }
}
