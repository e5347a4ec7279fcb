//! The end of a request.

use bareverbs_hal::Bus;

use super::{CompletionOpcode, Failure, Qp, Sender, Srq};
use crate::RemoteKey;
use crate::memory::Buffer;
use crate::verbs::cqe::{Cqe, MessageFields, VlanMyQpn, opcode};
use crate::verbs::handle::Handle;

bitflags::bitflags! {
    /// What the driver knows about a completion beyond the CQE.
    #[derive(Clone, Copy, Debug)]
    pub(super) struct Flags: u8 {
        /// The origin is a shared receive queue.
        const SRQ = 1;
        const MORE = 2;
        /// The request was unsignalled, and a later one has completed.
        const UNSIGNALLED = 4;
        /// The CQE completes nothing: its datagram was too long.
        const DROPPED = 8;
    }
}

/// A request that has succeeded or failed, with the buffer that it held.
///
/// Every request has one, in the order posted to its queue; a list has one for each buffer.
#[doc(alias("ibv_wc", "wc", "cqe"))]
#[derive(Debug)]
pub struct Completion {
    pub(super) wr_id: u64,
    pub(super) buffer: Option<Buffer>,
    pub(super) origin: Handle,
    pub(super) status: Result<(), Failure>,
    pub(super) flags: Flags,
    // The rest is from the CQE.
    pub(super) sr_opcode: u8,
    pub(super) vendor_err_syndrome: u8,
    pub(super) byte_cnt: u32,
    pub(super) vlan_my_qpn: VlanMyQpn,
    pub(super) message: MessageFields,
}

impl Completion {
    /// The `sr_opcode` of completions that no successful CQE describes.
    pub(super) const SEND_WITHOUT_CQE: u8 = opcode::IS_SEND | opcode::ERROR;
    pub(super) const RECEIVE_WITHOUT_CQE: u8 = opcode::ERROR;

    /// A success with nothing to say about a message.
    #[inline]
    pub(super) fn new(
        origin: Handle,
        sr_opcode: u8,
        (wr_id, buffer): (u64, Option<Buffer>),
    ) -> Self {
        Self {
            wr_id,
            buffer,
            origin,
            status: Ok(()),
            flags: Flags::empty(),
            sr_opcode,
            vendor_err_syndrome: 0,
            byte_cnt: 0,
            vlan_my_qpn: VlanMyQpn::default(),
            message: MessageFields::default(),
        }
    }

    /// Adds what a receive's CQE says.
    #[inline]
    pub(super) fn set_message(&mut self, cqe: &Cqe<'_, impl Bus>, byte_cnt: u32) {
        (self.byte_cnt, self.vlan_my_qpn, self.message) =
            (byte_cnt, cqe.vlan_my_qpn(), cqe.message());
    }

    /// The number given when the request was posted.
    #[doc(alias = "wr_id")]
    #[inline]
    #[must_use]
    pub fn id(&self) -> u64 {
        self.wr_id
    }

    /// What the request did. `None` if it failed, or had no entry to say, as an unsignalled one may not.
    #[must_use]
    pub fn opcode(&self) -> Option<CompletionOpcode> {
        CompletionOpcode::new(self.sr_opcode)
    }

    /// The card's own code for a failure, which only its vendor can explain; otherwise 0.
    #[doc(alias = "vendor_err")]
    #[inline]
    #[must_use]
    pub fn vendor_syndrome(&self) -> u8 {
        self.vendor_err_syndrome
    }

    /// Whether the request succeeded, and why not.
    #[inline]
    pub fn status(&self) -> Result<(), Failure> {
        self.status
    }

    /// The queue pair of the request. `None` for a receive of an XRC queue, and for one that was
    /// left over in a shared receive queue.
    #[inline]
    #[must_use]
    pub fn qp(&self) -> Option<Qp> {
        (!self.flags.contains(Flags::SRQ)).then_some(Qp(self.origin))
    }

    /// The shared receive queue, where there is no [`qp`](Self::qp).
    #[inline]
    #[must_use]
    pub fn srq(&self) -> Option<Srq> {
        self.flags.contains(Flags::SRQ).then_some(Srq(self.origin))
    }

    /// The tag of the [`qp`](Self::qp) or [`srq`](Self::srq).
    #[inline]
    #[must_use]
    pub fn tag(&self) -> u32 {
        self.origin.tag
    }

    /// Whether the request was a receive.
    #[inline]
    #[must_use]
    pub fn is_receive(&self) -> bool {
        self.sr_opcode & opcode::IS_SEND == 0
    }

    /// Whether the receive was used up by an RDMA write with immediate data. Its buffer is then
    /// empty, and [`len`](Self::len) is the length of the write.
    #[inline]
    #[must_use]
    pub fn is_write(&self) -> bool {
        self.sr_opcode == opcode::RECV_RDMA_WRITE_IMM
    }

    /// The bytes that arrived for a receive, with [`GRH_LEN`](super::GRH_LEN) for a datagram; otherwise 0.
    #[doc(alias = "byte_len")]
    #[inline]
    #[must_use]
    #[expect(
        clippy::len_without_is_empty,
        reason = "the length of a message, not of a collection"
    )]
    pub fn len(&self) -> usize {
        self.byte_cnt as usize
    }

    /// The immediate data that arrived.
    #[doc(alias = "imm_data")]
    #[inline]
    #[must_use]
    pub fn immediate(&self) -> Option<u32> {
        self.message.immediate(self.sr_opcode)
    }

    /// The key of ours that the message invalidated.
    #[doc(alias = "invalidated_rkey")]
    #[inline]
    #[must_use]
    pub fn invalidated(&self) -> Option<RemoteKey> {
        self.message.invalidated(self.sr_opcode)
    }

    /// Where a datagram came from.
    #[inline]
    #[must_use]
    pub fn sender(&self) -> Sender {
        Sender::new(self.vlan_my_qpn, self.message)
    }

    /// Whether the request had a list, whose next buffer comes in the next completion.
    #[inline]
    #[must_use]
    pub fn has_more(&self) -> bool {
        self.flags.contains(Flags::MORE)
    }

    /// The request's buffer. After a receive it holds what arrived, and after a failed one nothing.
    #[inline]
    #[must_use]
    pub fn buffer(&self) -> Option<&Buffer> {
        self.buffer.as_ref()
    }

    /// Takes the [`buffer`](Self::buffer).
    #[inline]
    #[must_use]
    pub fn into_buffer(self) -> Option<Buffer> {
        self.buffer
    }
}
