//! What a CQE says.

use bareverbs_hal::Bus;

use super::cqe::{Cqe, MessageFields, VlanMyQpn, opcode};
use super::wqe::Opcode;
use crate::error::Failure;
use crate::{Lid, MacAddress, Qpn, RemoteKey, SrqNumber};

/// The bytes at the start of every datagram received, whether or not it had a global route header.
/// An IPv4 header takes the last 20 of them. Those of a [`Buffer`](crate::Buffer) that hold no header are zero.
pub const GRH_LEN: usize = 40;

/// Above them is the service level, whose upper three bits are the priority on Ethernet.
const VID_BITS: u32 = 12;

described! {
    /// What a request did, as its completion entry says.
    #[doc(alias = "ibv_wc_opcode")]
    CompletionOpcode {
        Send = "a send",
        Write = "an RDMA write",
        Read = "an RDMA read",
        CompareSwap = "a compare-and-swap",
        FetchAdd = "a fetch-and-add",
        Bind = "a window bind",
        FastRegister = "a fast registration",
        Invalidate = "a local invalidation",
        Receive = "a receive that a send filled",
        ReceiveWrite = "a receive that an RDMA write with immediate data used up",
    }
}

impl CompletionOpcode {
    #[inline]
    pub(crate) fn new(sr_opcode: u8) -> Option<Self> {
        use CompletionOpcode::*;
        const ALL: [Option<CompletionOpcode>; 0x60] = {
            const fn sent(wqe: Opcode) -> usize {
                (opcode::IS_SEND | wqe as u8) as usize
            }
            let mut all = [None; _];
            all[opcode::RECV_RDMA_WRITE_IMM as usize] = Some(ReceiveWrite);
            all[opcode::RECV_SEND as usize] = Some(Receive);
            all[opcode::RECV_SEND_IMM as usize] = Some(Receive);
            all[opcode::RECV_SEND_INVAL as usize] = Some(Receive);
            all[sent(Opcode::Send)] = Some(Send);
            all[sent(Opcode::SendImm)] = Some(Send);
            all[sent(Opcode::SendInval)] = Some(Send);
            all[sent(Opcode::RdmaWrite)] = Some(Write);
            all[sent(Opcode::RdmaWriteImm)] = Some(Write);
            all[sent(Opcode::RdmaRead)] = Some(Read);
            all[sent(Opcode::AtomicCs)] = Some(CompareSwap);
            all[sent(Opcode::AtomicFa)] = Some(FetchAdd);
            all[sent(Opcode::BindMw)] = Some(Bind);
            all[sent(Opcode::Fmr)] = Some(FastRegister);
            all[sent(Opcode::LocalInval)] = Some(Invalidate);
            all
        };
        *ALL.get(usize::from(sr_opcode))?
    }
}

/// An entry of a [`CompletionQueue`](super::CompletionQueue), as the card wrote it.
#[doc(alias = "ibv_wc")]
#[derive(Clone, Copy, Debug)]
pub struct Wc {
    /// The queue pair of the request.
    pub qpn: Qpn,
    /// The shared receive queue that an XRC target has delivered to.
    pub xrc_srq: Option<SrqNumber>,
    /// Whether the request was a receive.
    pub is_receive: bool,
    /// Whether it succeeded, and why not.
    pub status: Result<(), Failure>,
    /// The card's own code for a failure; otherwise 0.
    pub vendor_syndrome: u8,
    /// What it did, if it succeeded.
    pub opcode: Option<CompletionOpcode>,
    /// The bytes that a receive, a read or an atomic brought.
    pub len: u32,
    /// The immediate data that arrived.
    pub immediate: Option<u32>,
    /// The key of ours that the message invalidated.
    pub invalidated: Option<RemoteKey>,
    /// Where a datagram came from.
    pub sender: Sender,
    pub(super) wqe_index: u16,
    pub(super) syndrome: u8,
}

impl Wc {
    /// `sr_opcode` is the entry's own, as a constant where that is known.
    #[inline(always)]
    pub(super) fn new(cqe: &Cqe<'_, impl Bus>, sr_opcode: u8) -> Self {
        use CompletionOpcode::*;
        let (qpn, message) = (cqe.vlan_my_qpn().qpn(), cqe.message());
        let opcode = CompletionOpcode::new(sr_opcode);
        let syndromes = opcode.is_none().then(|| cqe.syndromes());
        let (syndrome, vendor_syndrome) = syndromes.unwrap_or_default();
        let is_receive = sr_opcode & opcode::IS_SEND == 0;
        let is_xrc = qpn & Qpn::XRC_TARGET != 0 && is_receive;
        Self {
            qpn: Qpn::new(qpn),
            xrc_srq: is_xrc.then(|| SrqNumber::new(message.source().rqpn())),
            is_receive,
            status: opcode
                .map(drop)
                .ok_or_else(|| Failure::from_syndrome(syndrome)),
            vendor_syndrome,
            opcode,
            len: match opcode {
                Some(Receive | ReceiveWrite | Read) => cqe.byte_cnt(),
                Some(CompareSwap | FetchAdd) => size_of::<u64>() as u32,
                _ => 0,
            },
            immediate: message.immediate(sr_opcode),
            invalidated: message.invalidated(sr_opcode),
            sender: Sender::new(cqe.vlan_my_qpn(), message),
            wqe_index: cqe.wqe_index(),
            syndrome,
        }
    }
}

/// The source of a datagram, as the card reports it. Each method says which link it is for.
#[derive(Clone, Copy, Debug)]
pub struct Sender {
    tagged: bool,
    message: MessageFields,
}

impl Sender {
    #[inline]
    pub(crate) fn new(vlan_my_qpn: VlanMyQpn, message: MessageFields) -> Self {
        let tagged = vlan_my_qpn.has_vlan();
        Self { tagged, message }
    }

    /// The sending queue pair.
    #[inline]
    #[must_use]
    pub fn qpn(&self) -> Qpn {
        Qpn::new(self.message.source().rqpn())
    }

    /// Whether the first [`GRH_LEN`] bytes received hold a header.
    #[inline]
    #[must_use]
    pub fn is_global(&self) -> bool {
        self.message.source().has_grh()
    }

    /// InfiniBand: the sender's LID.
    #[inline]
    #[must_use]
    pub fn lid(&self) -> Lid {
        let [high, low, ..] = self.message.smac;
        Lid::new(u16::from_be_bytes([high, low]))
    }

    /// InfiniBand: the service level.
    #[inline]
    #[must_use]
    pub fn service_level(&self) -> u8 {
        (self.message.sl_vid.get() >> VID_BITS) as u8
    }

    /// InfiniBand: the low bits of our own LID that the datagram was sent to.
    #[inline]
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
        self.tagged
            .then(|| self.message.sl_vid.get() % (1 << VID_BITS))
    }

    /// Ethernet: the priority.
    #[inline]
    #[must_use]
    pub fn priority(&self) -> u8 {
        self.service_level() >> 1
    }
}
