//! The end of a request.

use bareverbs_hal::Bus;
use bitfield_struct::bitfield;

use super::cq::{Cqe, MessageFields, VlanMyQpn, opcode};
use super::handle::Handle;
use super::wqe::Opcode;
use super::{Failure, Qp, Srq};
use crate::memory::Buffer;
use crate::{Lid, MacAddress, Qpn, RemoteKey};

/// The bytes at the start of every datagram received, whether or not it had a global route header.
/// An IPv4 header takes the last 20 of them. Those of a [`Buffer`] that hold no header are zero.
pub const GRH_LEN: usize = 40;

/// What a request did, as its completion entry says.
#[doc(alias = "ibv_wc_opcode")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum CompletionOpcode {
    /// A send.
    Send,
    /// An RDMA write.
    Write,
    /// An RDMA read.
    Read,
    /// A compare-and-swap.
    CompareSwap,
    /// A fetch-and-add.
    FetchAdd,
    /// Binding a memory window.
    Bind,
    /// A fast registration.
    FastRegister,
    /// Invalidating a key of this card.
    Invalidate,
    /// A receive that a send filled.
    Receive,
    /// A receive that an RDMA write with immediate data used up.
    ReceiveWrite,
}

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
        use CompletionOpcode::*;
        const SENDS: &[(Opcode, CompletionOpcode)] = &[
            (Opcode::Send, Send),
            (Opcode::SendImm, Send),
            (Opcode::SendInval, Send),
            (Opcode::RdmaWrite, Write),
            (Opcode::RdmaWriteImm, Write),
            (Opcode::RdmaRead, Read),
            (Opcode::AtomicCs, CompareSwap),
            (Opcode::AtomicFa, FetchAdd),
            (Opcode::BindMw, Bind),
            (Opcode::Fmr, FastRegister),
            (Opcode::LocalInval, Invalidate),
        ];
        match self.sr_opcode {
            opcode::RECV_RDMA_WRITE_IMM => Some(ReceiveWrite),
            code if opcode::RECEIVED.contains(&code) => Some(Receive),
            code => SENDS
                .iter()
                .find_map(|&(wqe, done)| (opcode::IS_SEND | wqe as u8 == code).then_some(done)),
        }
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

    /// The bytes that arrived for a receive, with [`GRH_LEN`] for a datagram; otherwise 0.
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
        matches!(
            self.sr_opcode,
            opcode::RECV_RDMA_WRITE_IMM | opcode::RECV_SEND_IMM
        )
        .then(|| self.message.immed_rss_invalid.get())
    }

    /// The key of ours that the message invalidated.
    #[doc(alias = "invalidated_rkey")]
    #[inline]
    #[must_use]
    pub fn invalidated(&self) -> Option<RemoteKey> {
        (self.sr_opcode == opcode::RECV_SEND_INVAL)
            .then(|| RemoteKey::new(self.message.immed_rss_invalid.get()))
    }

    /// Where a datagram came from.
    #[inline]
    #[must_use]
    pub fn sender(&self) -> Sender {
        Sender {
            tagged: self.vlan_my_qpn.has_vlan(),
            message: self.message,
        }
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

/// The source of a datagram, as the card reports it. Each method says which link it is for.
#[derive(Clone, Copy, Debug)]
pub struct Sender {
    tagged: bool,
    message: MessageFields,
}

impl Sender {
    /// The sending queue pair.
    #[must_use]
    pub fn qpn(&self) -> Qpn {
        Qpn::new(self.message.source().rqpn())
    }

    /// Whether the first [`GRH_LEN`] bytes received hold a header.
    #[must_use]
    pub fn is_global(&self) -> bool {
        self.message.source().has_grh()
    }

    /// InfiniBand: the sender's LID.
    #[must_use]
    pub fn lid(&self) -> Lid {
        let [high, low, ..] = self.message.smac;
        Lid::new(u16::from_be_bytes([high, low]))
    }

    /// InfiniBand: the service level.
    #[must_use]
    pub fn service_level(&self) -> u8 {
        SlVid(self.message.sl_vid.get()).sl()
    }

    /// InfiniBand: the low bits of our own LID that the datagram was sent to.
    #[must_use]
    pub fn path_bits(&self) -> u8 {
        self.message.source().path_bits()
    }

    /// Management datagrams: the entry of the port's P_Key table that matched.
    #[must_use]
    pub fn pkey_index(&self) -> u8 {
        const PKEY_INDEX: u32 = 0x7f;
        (self.message.immed_rss_invalid.get() & PKEY_INDEX) as u8
    }

    /// Ethernet: the sender's address.
    #[must_use]
    pub fn mac(&self) -> MacAddress {
        MacAddress::new(self.message.smac)
    }

    /// Ethernet: the VLAN, if the frame was tagged.
    #[must_use]
    pub fn vlan(&self) -> Option<u16> {
        self.tagged.then(|| SlVid(self.message.sl_vid.get()).vid())
    }

    /// Ethernet: the priority.
    #[must_use]
    pub fn priority(&self) -> u8 {
        self.service_level() >> 1
    }
}

#[bitfield(u16, order = Msb)]
struct SlVid {
    /// On Ethernet the priority is its upper three bits.
    #[bits(4)]
    sl: u8,
    #[bits(12)]
    vid: u16,
}
