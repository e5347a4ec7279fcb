//! The end of a request.

use bitfield_struct::bitfield;

use super::handle::Handle;
use super::ring::{Details, Marks};
use super::{Failure, Qp, Srq};
use crate::memory::Buffer;
use crate::{Lid, MacAddress, Qpn, RemoteKey};

/// The bytes at the start of every datagram received, whether or not it had a global route header.
/// An IPv4 header takes the last 20 of them. Those of a [`Buffer`] that hold no header are zero.
pub const GRH_LEN: usize = 40;

/// The first word of a completion entry.
#[bitfield(u32, order = Msb)]
pub(super) struct QueueWord {
    #[bits(2)]
    __: u8,
    tagged: bool,
    #[bits(5)]
    __: u8,
    #[bits(24)]
    pub(crate) number: u32,
}

impl QueueWord {
    /// The queue pair's number in a word that is still in the card's byte order.
    #[inline(always)]
    pub(super) fn number_in(word: u32) -> u32 {
        u32::from_be(word) % (1 << Self::NUMBER_BITS)
    }
}

#[bitfield(u32, order = Msb)]
pub(super) struct SourceWord {
    pub(crate) global: bool,
    #[bits(7)]
    path_bits: u8,
    /// The sender's queue pair, or with XRC our shared receive queue.
    #[bits(24)]
    pub(crate) number: u32,
}

bitflags::bitflags! {
    /// What the driver knows about a completion beyond the card's entry.
    #[derive(Clone, Copy, Debug)]
    pub(crate) struct Notes: u8 {
        /// The origin is a shared receive queue.
        const SHARED = 1;
        const MORE = 2;
        /// The request was unsignalled, and a later one has completed.
        const IMPLIED = 4;
        /// The entry completes nothing: its datagram was too long.
        const DROPPED = 8;
    }
}

/// A request that has succeeded or failed, with the buffer that it held.
///
/// Every request has one, in the order posted to its queue; a list has one for each buffer.
#[derive(Debug)]
pub struct Completion {
    pub(crate) id: u64,
    pub(crate) buffer: Option<Buffer>,
    pub(crate) origin: Handle,
    pub(crate) len: u32,
    pub(crate) status: Result<(), Failure>,
    pub(crate) marks: Marks,
    pub(super) notes: Notes,
    /// In the card's byte order.
    pub(super) queue_word: u32,
    pub(super) details: Details,
}

impl Completion {
    /// A completion with nothing to say about a message.
    #[inline(always)]
    pub(super) fn bare(origin: Handle, is_send: bool, id: u64, buffer: Option<Buffer>) -> Self {
        let marks = Marks::bare(is_send);
        Self {
            id,
            buffer,
            origin,
            len: 0,
            status: Ok(()),
            marks,
            notes: Notes::empty(),
            queue_word: 0,
            details: Details::default(),
        }
    }

    /// Adds what the card's entry says about a receive.
    #[inline(always)]
    pub(super) fn note_message(&mut self, marks: Marks, word: u32, len: u32, details: Details) {
        (self.marks, self.queue_word, self.len, self.details) = (marks, word, len, details);
    }

    /// The number given when the request was posted.
    #[inline]
    #[must_use]
    pub fn id(&self) -> u64 {
        self.id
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
        (!self.notes.contains(Notes::SHARED)).then_some(Qp(self.origin))
    }

    /// The shared receive queue, where there is no [`qp`](Self::qp).
    #[inline]
    #[must_use]
    pub fn srq(&self) -> Option<Srq> {
        self.notes
            .contains(Notes::SHARED)
            .then_some(Srq(self.origin))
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
        !self.marks.is_of_send()
    }

    /// Whether the receive was used up by an RDMA write with immediate data. Its buffer is then
    /// empty, and [`len`](Self::len) is the length of the write.
    #[inline]
    #[must_use]
    pub fn is_write(&self) -> bool {
        self.marks.kind() == Marks::WRITTEN
    }

    /// The bytes that arrived for a receive, with [`GRH_LEN`] for a datagram; otherwise 0.
    #[inline]
    #[must_use]
    #[expect(
        clippy::len_without_is_empty,
        reason = "the length of a message, not of a collection"
    )]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    /// The immediate data that arrived.
    #[inline]
    #[must_use]
    pub fn immediate(&self) -> Option<u32> {
        matches!(
            self.marks.kind(),
            Marks::WRITTEN | Marks::RECEIVED_IMMEDIATE
        )
        .then(|| self.details.immediate.get())
    }

    /// The key of ours that the message invalidated.
    #[inline]
    #[must_use]
    pub fn invalidated(&self) -> Option<RemoteKey> {
        (self.marks.kind() == Marks::RECEIVED_INVALIDATE)
            .then(|| RemoteKey::new(self.details.immediate.get()))
    }

    /// Where a datagram came from.
    #[inline]
    #[must_use]
    pub fn sender(&self) -> Sender {
        Sender {
            tagged: QueueWord(u32::from_be(self.queue_word)).tagged(),
            details: self.details,
        }
    }

    /// Whether the request had a list, whose next buffer comes in the next completion.
    #[inline]
    #[must_use]
    pub fn has_more(&self) -> bool {
        self.notes.contains(Notes::MORE)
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
    details: Details,
}

impl Sender {
    /// The sending queue pair.
    #[must_use]
    pub fn qpn(&self) -> Qpn {
        Qpn::new(SourceWord(self.details.source.get()).number())
    }

    /// Whether the first [`GRH_LEN`] bytes received hold a header.
    #[must_use]
    pub fn is_global(&self) -> bool {
        SourceWord(self.details.source.get()).global()
    }

    /// InfiniBand: the sender's LID.
    #[must_use]
    pub fn lid(&self) -> Lid {
        let [high, low, ..] = self.details.link_address;
        Lid::new(u16::from_be_bytes([high, low]))
    }

    /// InfiniBand: the service level.
    #[must_use]
    pub fn service_level(&self) -> u8 {
        LevelWord(self.details.level_and_vlan.get()).level()
    }

    /// InfiniBand: the low bits of our own LID that the datagram was sent to.
    #[must_use]
    pub fn path_bits(&self) -> u8 {
        SourceWord(self.details.source.get()).path_bits()
    }

    /// Management datagrams: the entry of the port's P_Key table that matched.
    #[must_use]
    pub fn pkey_index(&self) -> u8 {
        const PKEY_INDEX: u32 = 0x7f;
        (self.details.immediate.get() & PKEY_INDEX) as u8
    }

    /// Ethernet: the sender's address.
    #[must_use]
    pub fn mac(&self) -> MacAddress {
        MacAddress::new(self.details.link_address)
    }

    /// Ethernet: the VLAN, if the frame was tagged.
    #[must_use]
    pub fn vlan(&self) -> Option<u16> {
        self.tagged
            .then(|| LevelWord(self.details.level_and_vlan.get()).vlan())
    }

    /// Ethernet: the priority.
    #[must_use]
    pub fn priority(&self) -> u8 {
        self.service_level() >> 1
    }
}

#[bitfield(u16, order = Msb)]
struct LevelWord {
    /// On Ethernet the priority is its upper three bits.
    #[bits(4)]
    level: u8,
    #[bits(12)]
    vlan: u16,
}
