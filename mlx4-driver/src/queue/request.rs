//! Requests for a send queue.

use bareverbs_hal::BusAddress;

#[cfg(feature = "roce")]
use self::operation::Frame;
use self::operation::{
    Atomic, Bind, Datagram, FastRegister, Invalidate, Message, Read, Remote, Write,
};
use super::payload::Element;
use super::wqe::{
    AtomicSeg, BindFlags2, BindSeg, CtrlSeg, FmrSeg, LocalInvalSeg, Opcode, Permissions,
};
use super::{Destination, Payload, Sink, Verb};
use crate::error::Verbs;
use crate::memory::registration::Registration;
use crate::memory::{Buffer, ReadOnly, RemoteSlice};
use crate::owned::Owned;
use crate::{Access, RemoteKey, SrqNumber};

/// One piece of work for a send queue: an [operation] `O` on a [`Payload`] `D`.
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

    /// A copy for a call that takes it in memory, so that this one can stay in registers.
    #[inline]
    pub(super) fn rebuilt(self) -> Self {
        Self {
            wr_id: self.wr_id,
            ..self
        }
    }

    /// A request that stays on this card, and that later ones must not overtake.
    #[inline]
    fn local(opcode: Opcode, verb: Verb, operation: O, data: D) -> Self {
        let mut request = Self::new(opcode, verb, operation, data);
        request.ctrl.srcrb_flags |= CtrlSeg::STRONG_ORDER;
        request.verbs = Verbs::NONE.with(verb);
        request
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
        // Local operations have no target, and a frame keeps part of its address in this field.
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
        let operands = AtomicSeg {
            swap_add: add.into(),
            compare: 0.into(),
        };
        Self::new(
            Opcode::AtomicFa,
            Verb::Atomic,
            Atomic(Remote::for_payload::<D>(remote), operands),
            original,
        )
    }

    /// Like [`fetch_add`](Self::fetch_add), but stores `new` if the value equals `expected`.
    #[doc(alias = "IBV_WR_ATOMIC_CMP_AND_SWP")]
    #[inline]
    pub fn compare_swap(original: D, remote: RemoteSlice, expected: u64, new: u64) -> Self {
        let operands = AtomicSeg {
            swap_add: new.into(),
            compare: expected.into(),
        };
        Self::new(
            Opcode::AtomicCs,
            Verb::Atomic,
            Atomic(Remote::for_payload::<D>(remote), operands),
            original,
        )
    }
}

fn remote_rights(access: Access) -> Permissions {
    Permissions::new()
        .with_remote_read(access.contains(Access::REMOTE_READ))
        .with_remote_write(access.contains(Access::REMOTE_WRITE))
        .with_atomic(access.contains(Access::REMOTE_ATOMIC))
}

impl Request<Bind, ()> {
    /// Opens a memory window, as `window.key`, on the bytes that `window` names in the region of
    /// `region_key`.
    pub(crate) fn bind(
        window: RemoteSlice,
        region_key: crate::LocalKey,
        access: Access,
        type_2: bool,
    ) -> Self {
        let segment = BindSeg {
            flags1: remote_rights(access),
            flags2: BindFlags2::new().with_type_2(type_2),
            new_rkey: window.key.get().into(),
            lkey: region_key.get().into(),
            addr: window.address.into(),
            length: window.len.into(),
        };
        Self::local(Opcode::BindMw, Verb::Bind, Bind(segment), ())
    }
}

impl Request<FastRegister, ()> {
    /// Makes a fast region valid as `region`, over the pages listed at `page_list`.
    pub(crate) fn fast_register(
        region: RemoteSlice,
        page_list: BusAddress,
        log_page_size: u8,
        access: Access,
    ) -> Self {
        let segment = FmrSeg {
            flags: remote_rights(access)
                .with_local_read(true)
                .with_local_write(access.contains(Access::LOCAL_WRITE)),
            mem_key: region.key.get().into(),
            buf_list: page_list.0.into(),
            start_addr: region.address.into(),
            reg_len: region.len.into(),
            offset: 0.into(),
            page_size: u32::from(log_page_size).into(),
            reserved: 0.into(),
        };
        Self::local(Opcode::Fmr, Verb::FastRegister, FastRegister(segment), ())
    }
}

impl Request<Invalidate, ()> {
    /// Invalidates the key of a fast region or of a type 2 window.
    pub(crate) fn invalidate(key: RemoteKey) -> Self {
        let segment = LocalInvalSeg {
            mem_key: key.get().into(),
            ..Default::default()
        };
        Self::local(
            Opcode::LocalInval,
            Verb::Invalidate,
            Invalidate(segment),
            (),
        )
    }
}

impl<O> Request<O, ()> {
    /// Keeps `registration` alive until the request completes, as a payload of no bytes.
    pub(crate) fn holding(self, registration: Owned<Registration>) -> Request<O, ReadOnly> {
        Request {
            operation: self.operation,
            data: Buffer::keep_alive(registration).freeze(),
            wr_id: self.wr_id,
            ctrl: self.ctrl,
            verbs: self.verbs,
        }
    }
}

pub mod operation {
    //! The kinds of [`Request`](super::Request). They appear only in its type.

    use bareverbs_hal::Bus;

    pub(crate) use self::sealed::Kind;
    use crate::memory::RemoteSlice;
    use crate::queue::payload::{Data, Element, set_total_len, total_capacity, total_len};
    use crate::queue::sq::SendWqe;
    use crate::queue::wqe::{
        self, AtomicSeg, BindSeg, CtrlSeg, DatagramSeg, FmrSeg, LocalInvalSeg, RaddrSeg,
    };
    use crate::queue::{Destination, PostError, Safe};

    const AFTER_CTRL: usize = size_of::<CtrlSeg>();
    const AFTER_RADDR: usize = AFTER_CTRL + size_of::<RaddrSeg>();
    const ATOMIC_BYTES: u32 = 8;

    /// Any of the types in this module.
    pub trait Operation: Kind {}

    impl<T: Kind> Operation for T {}

    mod sealed {
        use super::*;

        pub trait Kind {
            /// Whether BlueFlame is worth it even without inline data.
            const READS: bool = false;
            const LONGEST: usize = wqe::LONGEST;

            /// The queue pairs that allow the operation have room for one SGE here.
            #[inline]
            fn payload_offset(&self) -> usize {
                AFTER_CTRL
            }

            /// Checks lengths against `longest`, the queue pair's largest message.
            #[inline]
            fn check(&self, data: &impl Data, longest: u32) -> Result<(), PostError> {
                fits(total_len(data), longest)
            }

            /// For a datagram, where its destination says that it starts from.
            #[inline]
            fn port_and_domain(&self) -> Option<(u8, u32)> {
                None
            }

            /// Stores the segments between the control segment and the payload, and gives `data`
            /// the length that the card is to fill.
            #[inline]
            fn write(&self, _wqe: SendWqe<'_, impl Bus>, _data: &mut impl Data) {}

            /// Stores what has to come after the payload, and returns the WQE's `size` with that.
            #[inline]
            fn finish(&self, _wqe: SendWqe<'_, impl Bus>, size: usize) -> usize {
                size
            }
        }
    }

    #[inline]
    fn fits(len: u64, limit: u32) -> Result<(), PostError> {
        let fits = len <= limit.into();
        fits.then_some(())
            .ok_or(PostError::MessageTooLong { limit })
    }

    #[inline]
    fn holds(len: u64, needed: u32) -> Result<(), PostError> {
        let holds = len >= needed.into();
        holds
            .then_some(())
            .ok_or(PostError::BufferTooShort { needed })
    }

    /// A [`RemoteSlice`] taken apart, which the compiler then keeps in registers, or not at all.
    #[derive(Debug)]
    pub(super) struct Remote {
        raddr: u64,
        len: u64,
        rkey: u32,
    }

    impl Remote {
        /// Raw segments are not checked against the length, so it is not carried along for them.
        #[inline]
        pub(super) fn for_payload<D: Data>(remote: RemoteSlice) -> Self {
            let is_raw = <D::Element as Element>::RAW;
            Self {
                raddr: remote.address,
                len: if is_raw { 0 } else { remote.len },
                rkey: remote.key.get(),
            }
        }

        #[inline]
        fn covers(&self, needed: u32) -> Result<(), PostError> {
            let covers = self.len >= needed.into();
            covers
                .then_some(())
                .ok_or(PostError::RemoteTooShort { needed })
        }

        #[inline]
        fn write(&self, wqe: SendWqe<'_, impl Bus>) {
            let segment = RaddrSeg {
                raddr: self.raddr.into(),
                rkey: self.rkey.into(),
                reserved: 0.into(),
            };
            wqe.store_segment(AFTER_CTRL, &segment);
        }
    }

    /// A send on a connection.
    #[derive(Debug)]
    pub struct Message(pub(super) ());

    impl Safe for Message {}

    impl Kind for Message {}

    /// A send to a [`Destination`].
    #[derive(Debug)]
    pub struct Datagram(pub(super) Destination);

    impl Safe for Datagram {}

    impl Kind for Datagram {
        #[inline]
        fn payload_offset(&self) -> usize {
            AFTER_CTRL + size_of::<DatagramSeg>()
        }

        #[inline]
        fn check(&self, data: &impl Data, longest: u32) -> Result<(), PostError> {
            fits(total_len(data), longest.min(self.0.longest))
        }

        #[inline]
        fn port_and_domain(&self) -> Option<(u8, u32)> {
            Some(self.0.port_and_domain)
        }

        #[inline]
        fn write(&self, wqe: SendWqe<'_, impl Bus>, _: &mut impl Data) {
            wqe.store_segment(AFTER_CTRL, &self.0.segment);
        }
    }

    /// A raw Ethernet frame.
    #[cfg(feature = "roce")]
    #[derive(Debug)]
    pub struct Frame(pub(super) ());

    #[cfg(feature = "roce")]
    impl Safe for Frame {}

    #[cfg(feature = "roce")]
    impl Kind for Frame {
        #[inline]
        fn check(&self, data: &impl Data, longest: u32) -> Result<(), PostError> {
            /// The card takes no shorter frame.
            const SHORTEST: u32 = 17;
            holds(total_len(data), SHORTEST)?;
            fits(total_len(data), longest)
        }
    }

    /// An RDMA write.
    #[derive(Debug)]
    pub struct Write(pub(super) Remote);

    impl Safe for Write {}

    impl Kind for Write {
        #[inline]
        fn payload_offset(&self) -> usize {
            AFTER_RADDR
        }

        #[inline]
        fn check(&self, data: &impl Data, longest: u32) -> Result<(), PostError> {
            fits(total_len(data), longest)?;
            self.0.covers(total_len(data) as u32)
        }

        #[inline]
        fn write(&self, wqe: SendWqe<'_, impl Bus>, _: &mut impl Data) {
            self.0.write(wqe);
        }
    }

    /// An RDMA read.
    #[derive(Debug)]
    pub struct Read(pub(super) Remote);

    impl Safe for Read {}

    impl Kind for Read {
        const READS: bool = true;
        const LONGEST: usize = wqe::LONGEST_READ;

        #[inline]
        fn payload_offset(&self) -> usize {
            AFTER_RADDR
        }

        #[inline]
        fn check(&self, data: &impl Data, longest: u32) -> Result<(), PostError> {
            fits(self.0.len, longest)?;
            holds(total_capacity(data), self.0.len as u32)
        }

        #[inline]
        fn write(&self, wqe: SendWqe<'_, impl Bus>, data: &mut impl Data) {
            set_total_len(data, self.0.len as usize);
            self.0.write(wqe);
        }
    }

    /// A compare-and-swap or a fetch-and-add.
    #[derive(Debug)]
    pub struct Atomic(pub(super) Remote, pub(super) AtomicSeg);

    impl Safe for Atomic {}

    impl Kind for Atomic {
        #[inline]
        fn payload_offset(&self) -> usize {
            AFTER_RADDR + size_of::<AtomicSeg>()
        }

        #[inline]
        fn check(&self, data: &impl Data, _: u32) -> Result<(), PostError> {
            if !self.0.raddr.is_multiple_of(ATOMIC_BYTES.into()) {
                return Err(PostError::Misaligned);
            }
            self.0.covers(ATOMIC_BYTES)?;
            holds(total_capacity(data), ATOMIC_BYTES)
        }

        #[inline]
        fn write(&self, wqe: SendWqe<'_, impl Bus>, data: &mut impl Data) {
            set_total_len(data, ATOMIC_BYTES as usize);
            self.0.write(wqe);
            wqe.store_segment(AFTER_RADDR, &self.1);
        }
    }

    /// Defines operations that are one ready-made segment after the control segment.
    macro_rules! one_segment {
    ($($(#[$doc:meta])* $name:ident($segment:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $name(pub(super) $segment);

        impl Kind for $name {
                fn payload_offset(&self) -> usize {
                    AFTER_CTRL + size_of::<$segment>()
                }

            fn write(&self, wqe: SendWqe<'_, impl Bus>, _: &mut impl Data) {
                wqe.store_segment(AFTER_CTRL, &self.0);
            }
        }
    )*};
}

    one_segment! {
        /// Binding a memory window.
        Bind(BindSeg);
        /// A fast registration.
        FastRegister(FmrSeg);
        /// Invalidating a key of this card.
        Invalidate(LocalInvalSeg);
    }
}
