//! Requests for a send queue.

#[cfg(feature = "roce")]
use super::operation::Frame;
use super::operation::{Atomic, Datagram, KeyChange, Message, Read, Remote, Write};
use super::payload::Element;
use super::{Destination, Payload, Sink, Verb};
use crate::error::Verbs;
use crate::memory::registration::Registration;
use crate::memory::{Buffer, ReadOnly, RemoteSlice};
use crate::owned::Owned;
use crate::verbs::wqe::{CtrlSeg, Opcode};
use crate::verbs::{Gather, SendWr, WrOpcode};
use crate::{RemoteKey, SrqNumber};

/// One piece of work for a send queue: an [operation](super::operation) `O` on a [`Payload`] `D`.
///
/// A request is built where it is posted, and the compiler keeps only the code for that request.
#[doc(alias("ibv_send_wr", "wr"))]
#[derive(Debug)]
#[must_use = "a request does nothing until it is posted"]
pub struct Request<O, D> {
    pub(crate) operation: O,
    pub(crate) data: D,
    pub(crate) wr_id: u64,
    /// As far as the request decides it.
    pub(crate) ctrl: CtrlSeg,
    pub(crate) verbs: Verbs,
}

impl<O, D> Request<O, D> {
    #[inline]
    pub(crate) fn new(opcode: Opcode, verb: Verb, operation: O, data: D) -> Self {
        Self {
            operation,
            data,
            wr_id: 0,
            ctrl: CtrlSeg {
                srcrb_flags: CtrlSeg::CQ_UPDATE,
                ..CtrlSeg::new(opcode)
            },
            verbs: Verbs::NONE.with(verb).with(Verb::Untargeted),
        }
    }

    /// One that is too rare to be worth code of its own.
    fn chosen(opcode: WrOpcode, operation: impl FnOnce(WrOpcode) -> O, data: D) -> Self {
        let (ctrl, verbs) = SendWr::new(0, opcode, Gather::List(&[])).ctrl();
        Self {
            operation: operation(opcode),
            data,
            wr_id: 0,
            ctrl,
            verbs,
        }
    }

    /// A copy for a call that takes it in memory, so that this one can stay in registers.
    #[inline]
    pub(super) fn rebuilt(self) -> Self {
        Self {
            wr_id: self.wr_id,
            ..self
        }
    }

    #[inline]
    fn with_imm(mut self, opcode: Opcode, word: u32) -> Self {
        (self.ctrl.owner_opcode, self.ctrl.imm) = (opcode as u32, word);
        self
    }

    #[inline]
    fn with_solicited(mut self) -> Self {
        self.ctrl.srcrb_flags |= CtrlSeg::SOLICITED;
        self
    }

    /// Sets the number that comes back in the completion. It is 0 otherwise.
    #[doc(alias = "wr_id")]
    #[inline]
    pub fn id(self, id: u64) -> Self {
        Self { wr_id: id, ..self }
    }

    /// Spares the card a completion entry: the request completes, still by a
    /// [`Completion`](super::Completion) of its own, when a later signalled one does.
    ///
    /// The queue signals a request anyway at least every half of its depth, so it cannot fill with
    /// nothing to wait for. Signal the last request of a burst to hear of them all.
    #[inline]
    pub fn unsignalled(mut self) -> Self {
        self.ctrl.srcrb_flags &= !CtrlSeg::CQ_UPDATE;
        self
    }

    /// Undoes [`unsignalled`](Self::unsignalled).
    #[doc(alias = "IBV_SEND_SIGNALED")]
    #[inline]
    pub fn signalled(mut self) -> Self {
        self.ctrl.srcrb_flags |= CtrlSeg::CQ_UPDATE;
        self
    }

    /// Holds the request back until earlier reads and atomics have completed.
    #[doc(alias = "IBV_SEND_FENCE")]
    #[inline]
    pub fn fence(mut self) -> Self {
        self.ctrl.qpn_vlan |= CtrlSeg::FENCE;
        self
    }

    /// Names the peer's shared receive queue, as every request to an XRC target must. Its
    /// protection domain is also the one that a remote key is checked against.
    #[doc(alias = "remote_srqn")]
    #[inline]
    pub fn srq(mut self, number: SrqNumber) -> Self {
        // A frame keeps part of its address in this field.
        if self
            .verbs
            .meets(Verbs::NONE.with(Verb::Untargeted).with(Verb::Targeted))
        {
            self.ctrl.set_srcrb(number.get());
        }
        self.verbs = self.verbs.without(Verb::Untargeted).with(Verb::Targeted);
        self
    }
}

impl<D: Payload> Request<Message, D> {
    /// Sends a message into the peer's next receive.
    #[doc(alias = "IBV_WR_SEND")]
    #[inline]
    pub fn send(data: D) -> Self {
        Self::new(Opcode::Send, Verb::Send, Message(()), data)
    }

    /// Adds 32 bits that arrive in the peer's completion, in place of a key to invalidate.
    #[doc(alias = "imm_data")]
    #[inline]
    pub fn immediate(mut self, value: u32) -> Self {
        self.verbs = self.verbs.without(Verb::RemoteInvalidate);
        self.with_imm(Opcode::SendImm, value)
    }

    /// Invalidates one of the peer's keys on arrival, in place of immediate data.
    #[doc(alias = "IBV_WR_SEND_WITH_INV")]
    #[inline]
    pub fn invalidating(mut self, key: RemoteKey) -> Self {
        self.verbs = self.verbs.with(Verb::RemoteInvalidate);
        self.with_imm(Opcode::SendInval, key.get())
    }

    /// Wakes a peer that is [armed](super::QueueSet::arm) for solicited messages only.
    #[doc(alias = "IBV_SEND_SOLICITED")]
    #[inline]
    pub fn solicited(self) -> Self {
        self.with_solicited()
    }

    /// Makes the message a datagram.
    #[inline]
    pub fn to(self, destination: &Destination) -> Request<Datagram, D> {
        Request {
            operation: Datagram(*destination),
            data: self.data,
            wr_id: self.wr_id,
            ctrl: self.ctrl,
            verbs: self.verbs.without(Verb::Send).with(Verb::Datagram),
        }
    }
}

#[cfg(feature = "roce")]
impl Request<Frame, Buffer> {
    /// Sends a whole Ethernet frame, less its check sequence, on a raw queue pair.
    #[inline]
    pub fn frame(frame: Buffer) -> Self {
        let destination = crate::MacAddress::new(frame.first_chunk().copied().unwrap_or_default());
        let mut request = Self::new(Opcode::Send, Verb::Frame, Frame(()), frame).with_solicited();
        request.ctrl.set_dmac(destination);
        request
    }
}

impl<D: Payload> Request<Write, D> {
    /// Writes `data` to the start of `remote`.
    #[doc(alias = "IBV_WR_RDMA_WRITE")]
    #[inline]
    pub fn write(data: D, remote: RemoteSlice) -> Self {
        Self::new(
            Opcode::RdmaWrite,
            Verb::Write,
            Write(Remote::for_payload::<D>(remote)),
            data,
        )
    }

    /// Adds 32 bits that complete the peer's next receive once the data is in place.
    #[doc(alias = "imm_data")]
    #[inline]
    pub fn immediate(self, value: u32) -> Self {
        self.with_imm(Opcode::RdmaWriteImm, value)
    }

    /// With immediate data, wakes a peer that is armed for solicited messages only.
    #[doc(alias = "IBV_SEND_SOLICITED")]
    #[inline]
    pub fn solicited(self) -> Self {
        self.with_solicited()
    }
}

impl<D: Sink> Request<Read, D> {
    /// Reads all of `remote` into `sink`, whose buffers come back holding just those bytes. Raw
    /// segments give the length themselves.
    #[doc(alias = "IBV_WR_RDMA_READ")]
    #[inline]
    pub fn read(sink: D, remote: RemoteSlice) -> Self {
        Self::new(
            Opcode::RdmaRead,
            Verb::Read,
            Read(Remote::for_payload::<D>(remote)),
            sink,
        )
    }
}

impl<D: Sink + Element> Request<Atomic, D> {
    /// Adds to the 8-aligned `u64` at the start of `remote`. `original` comes back holding the
    /// eight bytes of the value before.
    #[doc(alias = "IBV_WR_ATOMIC_FETCH_AND_ADD")]
    #[inline]
    pub fn fetch_add(original: D, remote: RemoteSlice, add: u64) -> Self {
        Self::chosen(
            WrOpcode::FetchAdd(remote, add),
            |opcode| Atomic(opcode, remote),
            original,
        )
    }

    /// Like [`fetch_add`](Self::fetch_add), but stores `new` if the value equals `expected`.
    #[doc(alias = "IBV_WR_ATOMIC_CMP_AND_SWP")]
    #[inline]
    pub fn compare_swap(original: D, remote: RemoteSlice, expected: u64, new: u64) -> Self {
        let opcode = WrOpcode::CompareSwap(remote, expected, new);
        Self::chosen(opcode, |opcode| Atomic(opcode, remote), original)
    }
}

impl Request<KeyChange, ReadOnly> {
    /// A request that stays on this card. It keeps `registration` alive, as a payload of no bytes.
    pub(crate) fn local(id: u64, opcode: WrOpcode, registration: Owned<Registration>) -> Self {
        Self::chosen(opcode, KeyChange, Buffer::keep_alive(registration).freeze()).id(id)
    }
}
