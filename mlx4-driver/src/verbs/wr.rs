//! A work request for a send queue, chosen at run time.

use bareverbs_hal::{Bus, BusAddress};

use super::path::Destination;
use super::sge::Segment;
use super::sq::SendWqe;
use super::wqe::{
    self, AFTER_CTRL, AFTER_RADDR, AtomicSeg, BindFlags2, BindSeg, CtrlSeg, FmrSeg, LocalInvalSeg,
    Opcode, Permissions, RaddrSeg, UNIT,
};
use crate::error::{Verb, Verbs};
use crate::{Access, LocalKey, RemoteKey, RemoteSlice, SrqNumber, WindowKind};

/// What a [`SendWr`] does. The length of a slice counts only where it is opened to peers.
#[doc(alias = "ibv_wr_opcode")]
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum WrOpcode {
    /// A send, perhaps with immediate data.
    Send(Option<u32>),
    /// A send that invalidates a key of the peer's.
    SendInvalidate(RemoteKey),
    /// An RDMA write, perhaps with immediate data.
    Write(RemoteSlice, Option<u32>),
    /// An RDMA read.
    Read(RemoteSlice),
    /// Stores the second value if the word equals the first.
    CompareSwap(RemoteSlice, u64, u64),
    /// Adds to the word.
    FetchAdd(RemoteSlice, u64),
    /// Opens a window as the slice, in the region of the local key.
    Bind(RemoteSlice, LocalKey, Access, WindowKind),
    /// Makes a fast region valid as the slice, over the list of pages at the address. The number is
    /// the logarithm of their size.
    FastRegister(RemoteSlice, BusAddress, u8, Access),
    /// Invalidates the key of a fast region or of a type 2 window.
    Invalidate(RemoteKey),
}

/// The memory of a [`SendWr`].
#[derive(Clone, Copy, Debug)]
pub enum Gather<'a> {
    /// What the card is to read, or for a read or an atomic to fill.
    List(&'a [Segment]),
    /// Bytes of a send or a write, which are copied into the request.
    Inline(&'a [u8]),
}

/// A work request for [`QueuePair::post_send`](super::QueuePair::post_send).
#[doc(alias = "ibv_send_wr")]
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SendWr<'a> {
    /// What [`complete`](super::QueuePair::complete) gives back.
    #[doc(alias = "wr_id")]
    pub id: u64,
    /// What it does.
    pub opcode: WrOpcode,
    /// Its memory. A request that stays on this card has none.
    pub payload: Gather<'a>,
    /// Whether its success has a completion entry. A queue frees places only by those.
    pub signalled: bool,
    /// Whether it waits for earlier reads and atomics.
    pub fence: bool,
    /// Whether it wakes a peer that is armed for solicited messages only.
    pub solicited: bool,
    /// Where a datagram goes.
    pub to: Option<&'a Destination>,
    /// The peer's shared receive queue, with XRC.
    pub srq: Option<SrqNumber>,
}

impl<'a> SendWr<'a> {
    /// A signalled request.
    #[inline]
    #[must_use]
    pub fn new(id: u64, opcode: WrOpcode, payload: Gather<'a>) -> Self {
        Self {
            id,
            opcode,
            payload,
            signalled: true,
            fence: false,
            solicited: false,
            to: None,
            srq: None,
        }
    }

    /// Its control segment, and what it asks of a queue pair.
    #[inline(always)]
    pub(crate) fn ctrl(&self) -> (CtrlSeg, Verbs) {
        use WrOpcode::*;
        let (opcode, imm, verb) = match self.opcode {
            Send(None) => (Opcode::Send, 0, Verb::Send),
            Send(Some(imm)) => (Opcode::SendImm, imm, Verb::Send),
            SendInvalidate(key) => (Opcode::SendInval, key.get(), Verb::RemoteInvalidate),
            Write(_, None) => (Opcode::RdmaWrite, 0, Verb::Write),
            Write(_, Some(imm)) => (Opcode::RdmaWriteImm, imm, Verb::Write),
            Read(_) => (Opcode::RdmaRead, 0, Verb::Read),
            CompareSwap(..) => (Opcode::AtomicCs, 0, Verb::Atomic),
            FetchAdd(..) => (Opcode::AtomicFa, 0, Verb::Atomic),
            Bind(..) => (Opcode::BindMw, 0, Verb::Bind),
            FastRegister(..) => (Opcode::Fmr, 0, Verb::FastRegister),
            Invalidate(_) => (Opcode::LocalInval, 0, Verb::Invalidate),
        };
        let (mut ctrl, is_local) = (CtrlSeg::new(opcode), self.opcode.is_local());
        ctrl.imm = imm;
        ctrl.qpn_vlan = CtrlSeg::FENCE * u32::from(self.fence);
        // Later requests must not overtake one that changes a key.
        ctrl.srcrb_flags = (CtrlSeg::STRONG_ORDER * u32::from(is_local))
            | (CtrlSeg::CQ_UPDATE * u32::from(self.signalled))
            | (CtrlSeg::SOLICITED * u32::from(self.solicited));
        let srq = self.srq.filter(|_| !is_local);
        ctrl.set_srcrb(srq.map_or(0, SrqNumber::get));
        let verbs = Verbs::NONE
            .with_if(verb, verb != Verb::Send || self.to.is_none())
            .with_if(Verb::Datagram, self.to.is_some())
            .with_if(Verb::Targeted, srq.is_some())
            .with_if(Verb::Untargeted, srq.is_none() && !is_local);
        (ctrl, verbs)
    }
}

impl WrOpcode {
    #[inline]
    pub(super) fn is_local(&self) -> bool {
        matches!(
            self,
            Self::Bind(..) | Self::FastRegister(..) | Self::Invalidate(_)
        )
    }

    /// Where its payload starts on a connection, and the longest that its WQE may be.
    #[inline(always)]
    pub(crate) fn span(&self) -> (usize, usize) {
        const ATOMIC: usize = AFTER_RADDR + size_of::<AtomicSeg>();
        let alone = |bytes| (AFTER_CTRL + bytes, AFTER_CTRL + bytes);
        match self {
            Self::Send(_) | Self::SendInvalidate(_) => (AFTER_CTRL, wqe::LONGEST),
            Self::Write(..) => (AFTER_RADDR, wqe::LONGEST),
            Self::Read(_) => (AFTER_RADDR, wqe::LONGEST_READ),
            Self::CompareSwap(..) | Self::FetchAdd(..) => (ATOMIC, ATOMIC + UNIT),
            Self::Bind(..) => alone(size_of::<BindSeg>()),
            Self::FastRegister(..) => alone(size_of::<FmrSeg>()),
            Self::Invalidate(_) => alone(size_of::<LocalInvalSeg>()),
        }
    }

    /// Stores the segments between the control segment and the payload.
    #[inline(always)]
    pub(crate) fn write(&self, wqe: SendWqe<'_, impl Bus>) {
        let raddr = |remote: RemoteSlice| {
            wqe.store_segment(AFTER_CTRL, &RaddrSeg::new(remote.address, remote.key.get()));
        };
        let atomic = |remote, swap_add: u64, compare: u64| {
            raddr(remote);
            let (swap_add, compare) = (swap_add.into(), compare.into());
            wqe.store_segment(AFTER_RADDR, &AtomicSeg { swap_add, compare });
        };
        match *self {
            Self::Send(_) | Self::SendInvalidate(_) => {}
            Self::Write(remote, _) | Self::Read(remote) => raddr(remote),
            Self::CompareSwap(remote, expected, new) => atomic(remote, new, expected),
            Self::FetchAdd(remote, add) => atomic(remote, add, 0),
            Self::Bind(window, region, access, kind) => {
                let segment = BindSeg {
                    flags1: remote_rights(access),
                    flags2: BindFlags2::new().with_type_2(kind == WindowKind::Type2),
                    new_rkey: window.key.get().into(),
                    lkey: region.get().into(),
                    addr: window.address.into(),
                    length: window.len.into(),
                };
                wqe.store_segment(AFTER_CTRL, &segment);
            }
            Self::FastRegister(region, page_list, log_page_size, access) => {
                let segment = FmrSeg {
                    flags: remote_rights(access)
                        .with_local_read(true)
                        .with_local_write(access.writes()),
                    mem_key: region.key.get().into(),
                    buf_list: page_list.0.into(),
                    start_addr: region.address.into(),
                    reg_len: region.len.into(),
                    offset: 0.into(),
                    page_size: u32::from(log_page_size).into(),
                    reserved: 0.into(),
                };
                wqe.store_segment(AFTER_CTRL, &segment);
            }
            Self::Invalidate(key) => {
                let segment = LocalInvalSeg {
                    mem_key: key.get().into(),
                    ..Default::default()
                };
                wqe.store_segment(AFTER_CTRL, &segment);
            }
        }
    }
}

fn remote_rights(access: Access) -> Permissions {
    Permissions::new()
        .with_remote_read(access.contains(Access::REMOTE_READ))
        .with_remote_write(access.contains(Access::REMOTE_WRITE))
        .with_atomic(access.contains(Access::REMOTE_ATOMIC))
}
