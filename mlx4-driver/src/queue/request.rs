//! Requests for a send queue.

use bareverbs_hal::BusAddress;

use super::operation::{
    Atomic, Bind, Datagram, FastRegister, Invalidate, Message, Read, Remote, Write,
};
use super::payload::Held;
use super::piece::Piece;
use super::ring::wqe::{
    AtomicSegment, BindMode, BindSegment, FastSegment, Flags, InvalidateSegment, Opcode, Rights,
    SizeWord,
};
use super::{Destination, Payload, Sink, Verb};
use crate::error::Verbs;
use crate::memory::{Buffer, RemoteSlice};
use crate::{Access, RemoteKey, SrqNumber};

#[cfg(feature = "roce")]
use super::operation::Frame;

/// The control segment as far as the request decides it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    pub(crate) opcode: Opcode,
    /// A [`SizeWord`] without the size.
    pub(crate) size: u32,
    /// [`Flags`].
    pub(crate) flags: u32,
    pub(super) immediate: u32,
}

/// One piece of work for a send queue: an [operation](super::operation) `O` on a [`Payload`] `D`.
///
/// A request is built where it is posted, and the compiler keeps only the code for that request.
#[derive(Debug)]
#[must_use = "a request does nothing until it is posted"]
pub struct Request<O, D> {
    pub(crate) operation: O,
    pub(crate) data: D,
    pub(crate) id: u64,
    pub(crate) header: Header,
    pub(crate) verbs: Verbs,
}

impl<O, D> Request<O, D> {
    #[inline(always)]
    pub(crate) fn new(opcode: Opcode, verb: Verb, operation: O, data: D) -> Self {
        let header = Header {
            opcode,
            size: 0,
            flags: Flags::SIGNALLED,
            immediate: 0,
        };
        Self {
            operation,
            data,
            id: 0,
            header,
            verbs: Verbs::NONE.with(verb).with(Verb::Untargeted),
        }
    }

    /// A request that stays on this card, and that later ones must not overtake.
    #[inline(always)]
    fn local(opcode: Opcode, verb: Verb, operation: O, data: D) -> Self {
        let mut request = Self::new(opcode, verb, operation, data);
        request.header.flags |= Flags::STRONG_ORDER;
        request.verbs = Verbs::NONE.with(verb);
        request
    }

    #[inline(always)]
    fn with_word(mut self, opcode: Opcode, word: u32) -> Self {
        (self.header.opcode, self.header.immediate) = (opcode, word);
        self
    }

    #[inline(always)]
    fn with_solicited(mut self) -> Self {
        self.header.flags |= Flags::SOLICITED;
        self
    }

    /// Sets the number that comes back in the completion. It is 0 otherwise.
    #[inline(always)]
    pub fn id(self, id: u64) -> Self {
        Self { id, ..self }
    }

    /// Spares the card a completion entry: the request completes, still by a
    /// [`Completion`](super::Completion) of its own, when a later signalled one does.
    ///
    /// The queue signals a request anyway at least every half of its depth, so it cannot fill with
    /// nothing to wait for. Signal the last request of a burst to hear of them all.
    #[inline(always)]
    pub fn unsignalled(mut self) -> Self {
        self.header.flags &= !Flags::SIGNALLED;
        self
    }

    /// Undoes [`unsignalled`](Self::unsignalled).
    #[inline(always)]
    pub fn signalled(mut self) -> Self {
        self.header.flags |= Flags::SIGNALLED;
        self
    }

    /// Holds the request back until earlier reads and atomics have completed.
    #[inline(always)]
    pub fn fence(mut self) -> Self {
        self.header.size |= SizeWord::FENCE;
        self
    }

    /// Names the peer's shared receive queue, as every request to an XRC target must. Its
    /// protection domain is also the one that a remote key is checked against.
    #[inline(always)]
    pub fn srq(mut self, number: SrqNumber) -> Self {
        // Local operations have no target, and a frame keeps part of its address in this field.
        if self
            .verbs
            .meets(Verbs::NONE.with(Verb::Untargeted).with(Verb::Targeted))
        {
            self.header.flags = Flags::aimed(self.header.flags, number.get());
        }
        self.verbs = self.verbs.without(Verb::Untargeted).with(Verb::Targeted);
        self
    }
}

impl<D: Payload> Request<Message, D> {
    /// Sends a message into the peer's next receive.
    #[inline(always)]
    pub fn send(data: D) -> Self {
        Self::new(Opcode::Send, Verb::Send, Message(()), data)
    }

    /// Adds 32 bits that arrive in the peer's completion, in place of a key to invalidate.
    #[inline(always)]
    pub fn immediate(mut self, value: u32) -> Self {
        self.verbs = self.verbs.without(Verb::RemoteInvalidate);
        self.with_word(Opcode::SendImmediate, value)
    }

    /// Invalidates one of the peer's keys on arrival, in place of immediate data.
    #[inline(always)]
    pub fn invalidating(mut self, key: RemoteKey) -> Self {
        self.verbs = self.verbs.with(Verb::RemoteInvalidate);
        self.with_word(Opcode::SendInvalidate, key.get())
    }

    /// Wakes a peer that is [armed](super::QueueSet::arm) for solicited messages only.
    #[inline(always)]
    pub fn solicited(self) -> Self {
        self.with_solicited()
    }

    /// Makes the message a datagram.
    #[inline(always)]
    pub fn to(self, destination: &Destination) -> Request<Datagram, D> {
        let Self {
            data,
            id,
            header,
            verbs,
            ..
        } = self;
        let verbs = verbs.without(Verb::Send).with(Verb::Datagram);
        Request {
            operation: Datagram(*destination),
            data,
            id,
            header,
            verbs,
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
        request.header.address_frame(destination);
        request
    }
}

#[cfg(feature = "roce")]
impl Header {
    /// Repeats a frame's destination, by which the card decides whether to loop it back.
    pub(super) fn address_frame(&mut self, destination: crate::MacAddress) {
        let [a, b, low @ ..] = destination.octets();
        self.flags = Flags::aimed(self.flags, u32::from_be_bytes([0, a, b, 0]));
        self.immediate = u32::from_be_bytes(low);
    }
}

impl<D: Payload> Request<Write, D> {
    /// Writes `data` to the start of `remote`.
    #[inline(always)]
    pub fn write(data: D, remote: RemoteSlice) -> Self {
        Self::new(
            Opcode::Write,
            Verb::Write,
            Write(Remote::for_payload::<D>(remote)),
            data,
        )
    }

    /// Adds 32 bits that complete the peer's next receive once the data is in place.
    #[inline(always)]
    pub fn immediate(self, value: u32) -> Self {
        self.with_word(Opcode::WriteImmediate, value)
    }

    /// With immediate data, wakes a peer that is armed for solicited messages only.
    #[inline(always)]
    pub fn solicited(self) -> Self {
        self.with_solicited()
    }
}

impl<D: Sink> Request<Read, D> {
    /// Reads all of `remote` into `sink`, whose buffers come back holding just those bytes. Raw
    /// segments give the length themselves.
    #[inline(always)]
    pub fn read(sink: D, remote: RemoteSlice) -> Self {
        Self::new(
            Opcode::Read,
            Verb::Read,
            Read(Remote::for_payload::<D>(remote)),
            sink,
        )
    }
}

impl<D: Sink + Piece> Request<Atomic, D> {
    /// Adds to the 8-aligned `u64` at the start of `remote`. `original` comes back holding the
    /// eight bytes of the value before.
    #[inline(always)]
    pub fn fetch_add(original: D, remote: RemoteSlice, add: u64) -> Self {
        let operands = AtomicSegment {
            swap_or_add: add.into(),
            compare: 0.into(),
        };
        Self::new(
            Opcode::FetchAdd,
            Verb::Atomic,
            Atomic(Remote::for_payload::<D>(remote), operands),
            original,
        )
    }

    /// Like [`fetch_add`](Self::fetch_add), but stores `new` if the value equals `expected`.
    #[inline(always)]
    pub fn compare_swap(original: D, remote: RemoteSlice, expected: u64, new: u64) -> Self {
        let operands = AtomicSegment {
            swap_or_add: new.into(),
            compare: expected.into(),
        };
        Self::new(
            Opcode::CompareSwap,
            Verb::Atomic,
            Atomic(Remote::for_payload::<D>(remote), operands),
            original,
        )
    }
}

fn remote_rights(access: Access) -> Rights {
    Rights::new()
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
        let segment = BindSegment {
            rights: remote_rights(access),
            mode: BindMode::new().with_type_2(type_2),
            new_key: window.key.get().into(),
            region_key: region_key.get().into(),
            address: window.address.into(),
            len: window.len.into(),
        };
        Self::local(Opcode::Bind, Verb::Bind, Bind(segment), ())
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
        let segment = FastSegment {
            rights: remote_rights(access)
                .with_local_read(true)
                .with_local_write(access.contains(Access::LOCAL_WRITE)),
            key: region.key.get().into(),
            page_list: page_list.0.into(),
            address: region.address.into(),
            len: region.len.into(),
            offset: 0.into(),
            log_page_size: u32::from(log_page_size).into(),
            reserved: 0.into(),
        };
        Self::local(
            Opcode::FastRegister,
            Verb::FastRegister,
            FastRegister(segment),
            (),
        )
    }
}

impl Request<Invalidate, ()> {
    /// Invalidates the key of a fast region or of a type 2 window.
    pub(crate) fn invalidate(key: RemoteKey) -> Self {
        let segment = InvalidateSegment {
            key: key.get().into(),
            ..Default::default()
        };
        Self::local(
            Opcode::Invalidate,
            Verb::Invalidate,
            Invalidate(segment),
            (),
        )
    }
}

impl<O> Request<O, ()> {
    /// Keeps `buffer` until the request completes.
    pub(crate) fn holding(self, buffer: Buffer) -> Request<O, Held> {
        let Self {
            operation,
            id,
            header,
            verbs,
            ..
        } = self;
        Request {
            operation,
            data: Held(buffer),
            id,
            header,
            verbs,
        }
    }
}
