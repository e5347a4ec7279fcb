//! What a request can carry: buffers, lists of them, inline bytes and raw SGEs.

use core::mem::offset_of;
use core::{fmt, slice};

use bareverbs_hal::Bus;

use super::PostError;
use super::ring::{Entry, Wq};
use super::wqe::{CHUNK, DataSeg, LONGEST_SEGMENT};
use crate::LocalKey;
use crate::memory::{Buffer, ReadOnly};
use crate::owned::Home;

/// Memory named as the card names it, for the raw posts: an SGE.
#[doc(alias("ibv_sge", "sge"))]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Segment {
    pub(super) addr: u64,
    /// The length in the lower half, so that a post moves both as one.
    lkey_and_len: u64,
}

impl Segment {
    /// `len` bytes from `address`, in the region of `key`.
    #[inline]
    #[must_use]
    pub const fn new(address: u64, len: u32, key: LocalKey) -> Self {
        Self {
            addr: address,
            lkey_and_len: (key.get() as u64) << u32::BITS | len as u64,
        }
    }

    #[inline]
    pub(super) const fn len(self) -> u32 {
        self.lkey_and_len as u32
    }

    #[inline]
    pub(super) const fn lkey(self) -> u32 {
        (self.lkey_and_len >> u32::BITS) as u32
    }

    /// Stores it as a [`DataSeg`]. In a send WQE, the first word of a chunk comes last.
    #[inline]
    pub(super) fn store<const MIN: usize>(self, wqe: Entry<'_, impl Bus, MIN>, offset: usize) {
        wqe.store32(offset + offset_of!(DataSeg, lkey), self.lkey());
        wqe.store64(offset + offset_of!(DataSeg, addr), self.addr);
        // Only a send queue has entries of at least a chunk.
        if MIN == CHUNK && offset.is_multiple_of(CHUNK) {
            wqe.bus.order_stores();
        }
        wqe.store32(offset + offset_of!(DataSeg, byte_count), self.len());
    }

    /// Stores it in two moves, in no particular order. That is quicker for one that was loaded whole.
    #[inline]
    pub(super) fn store_packed<const MIN: usize>(
        self,
        wqe: Entry<'_, impl Bus, MIN>,
        offset: usize,
    ) {
        wqe.store64(offset, self.lkey_and_len.rotate_left(u32::BITS));
        wqe.store64(offset + offset_of!(DataSeg, addr), self.addr);
    }
}

impl fmt::Debug for Segment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (addr, len, lkey) = (self.addr, self.len(), self.lkey());
        write!(f, "Segment({len} bytes at {addr:#x}, key {lkey:#010x})")
    }
}

impl From<&Buffer> for Segment {
    /// Names the bytes that the buffer holds, up to 2 GiB.
    #[inline]
    fn from(buffer: &Buffer) -> Self {
        let len = buffer.len().min(LONGEST_SEGMENT) as u32;
        Self::new(buffer.address(), len, buffer.local_key())
    }
}

/// What a send or a write can carry.
///
/// | Type | The card sends |
/// |---|---|
/// | [`Buffer`] | its `len()` bytes; it comes back with the completion |
/// | [`ReadOnly`] | all of it; it is kept alive until the completion |
/// | `&[u8]`, `&[u8; N]` | a copy made in the send queue: inline data |
/// | `()` | nothing |
/// | [`Segment`], `&[Segment]` | that memory; raw posts only |
/// | an array of buffers, read-only ranges or segments | each in turn |
#[doc(alias = "sg_list")]
pub trait Payload: Data {}

impl<T: Data> Payload for T {}

/// What a receive or a read can fill: a [`Buffer`], an array of them, `()`, or raw [`Segment`]s.
pub trait Sink: Payload {}

impl Sink for () {}
impl Sink for Buffer {}
impl<const N: usize> Sink for [Buffer; N] {}
impl Sink for Segment {}
impl<const N: usize> Sink for [Segment; N] {}
impl Sink for &[Segment] {}

/// An operation or payload that safe code may post.
// No other crate can make either, and so none can widen this.
#[diagnostic::on_unimplemented(
    note = "raw segments and key operations go through the `unsafe` posts"
)]
pub trait Safe {}

impl Safe for () {}
impl Safe for Buffer {}
impl Safe for ReadOnly {}
impl Safe for &[u8] {}
impl<const N: usize> Safe for &[u8; N] {}
impl<T: Safe, const N: usize> Safe for [T; N] {}

/// Memory that takes one SGE.
pub trait Element: Sized {
    /// Whether its lengths are taken on trust.
    const RAW: bool = false;

    /// The bytes to send.
    fn len(&self) -> usize;

    /// The bytes that the card may fill.
    #[inline]
    fn capacity(&self) -> usize {
        self.len()
    }

    #[inline]
    fn set_len(&mut self, _len: usize) {}

    /// The buffer that it is, or is a view of.
    fn buffer(&self) -> Option<&Buffer>;

    /// Hands its bytes to the card. Their length has been checked.
    fn to_send(&self, bus: &impl Bus) -> Segment;

    /// Hands its capacity to the card.
    #[inline]
    fn to_fill(&self, bus: &impl Bus) -> Segment {
        self.to_send(bus)
    }

    /// Leaves what must live until the completion, at `position` in the request at `counter`.
    #[inline]
    fn hold<const MIN: usize>(self, _wq: &mut Wq<MIN>, _counter: u32, _position: usize) {}
}

impl Element for Buffer {
    #[inline]
    fn len(&self) -> usize {
        self[..].len()
    }

    #[inline]
    fn capacity(&self) -> usize {
        self.capacity()
    }

    #[inline]
    fn set_len(&mut self, len: usize) {
        self.set_len_clamped(len);
    }

    #[inline]
    fn buffer(&self) -> Option<&Buffer> {
        Some(self)
    }

    #[inline]
    fn to_send(&self, bus: &impl Bus) -> Segment {
        self.sync_for_device(false, bus);
        Segment::new(self.address(), self.len() as u32, self.local_key())
    }

    #[inline]
    fn to_fill(&self, bus: &impl Bus) -> Segment {
        self.sync_for_device(true, bus);
        let len = self.capacity().min(LONGEST_SEGMENT) as u32;
        Segment::new(self.address(), len, self.local_key())
    }

    #[inline]
    fn hold<const MIN: usize>(self, wq: &mut Wq<MIN>, counter: u32, position: usize) {
        wq.hold(counter, position, self, true);
    }
}

impl Element for ReadOnly {
    #[inline]
    fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    fn buffer(&self) -> Option<&Buffer> {
        Some(&self.0)
    }

    #[inline]
    fn to_send(&self, bus: &impl Bus) -> Segment {
        self.0.to_send(bus)
    }

    #[inline]
    fn hold<const MIN: usize>(self, wq: &mut Wq<MIN>, counter: u32, position: usize) {
        wq.hold(counter, position, Buffer::keep_alive(self.0.backing), false);
    }
}

impl Element for Segment {
    const RAW: bool = true;

    #[inline]
    fn len(&self) -> usize {
        Segment::len(*self) as usize
    }

    #[inline]
    fn buffer(&self) -> Option<&Buffer> {
        None
    }

    #[inline]
    fn to_send(&self, _: &impl Bus) -> Segment {
        *self
    }
}

/// A [`Payload`] as the queues see it: inline bytes, or a list of elements.
pub trait Data: Sized {
    type Element: Element;
    const INLINE: bool = false;

    #[inline]
    fn inline(&self) -> &[u8] {
        &[]
    }

    #[inline]
    fn elements(&self) -> &[Self::Element] {
        &[]
    }

    /// Those that it owns.
    #[inline]
    fn elements_mut(&mut self) -> &mut [Self::Element] {
        &mut []
    }

    /// Leaves its buffers with the request at `counter`.
    #[inline]
    fn keep<const MIN: usize>(self, _wq: &mut Wq<MIN>, _counter: u32) {}
}

impl<T: Element> Data for T {
    type Element = T;

    #[inline]
    fn elements(&self) -> &[T] {
        slice::from_ref(self)
    }

    #[inline]
    fn elements_mut(&mut self) -> &mut [T] {
        slice::from_mut(self)
    }

    #[inline]
    fn keep<const MIN: usize>(self, wq: &mut Wq<MIN>, counter: u32) {
        self.hold(wq, counter, 0);
    }
}

impl<T: Element, const N: usize> Data for [T; N] {
    type Element = T;

    #[inline]
    fn elements(&self) -> &[T] {
        self
    }

    #[inline]
    fn elements_mut(&mut self) -> &mut [T] {
        self
    }

    #[inline]
    fn keep<const MIN: usize>(self, wq: &mut Wq<MIN>, counter: u32) {
        for (position, element) in self.into_iter().enumerate() {
            element.hold(wq, counter, position);
        }
    }
}

impl Data for &[Segment] {
    type Element = Segment;

    #[inline]
    fn elements(&self) -> &[Segment] {
        self
    }
}

impl Data for () {
    type Element = Buffer;
}

impl Data for &[u8] {
    type Element = Buffer;
    const INLINE: bool = true;

    #[inline]
    fn inline(&self) -> &[u8] {
        self
    }
}

impl<const N: usize> Data for &[u8; N] {
    type Element = Buffer;
    const INLINE: bool = true;

    #[inline]
    fn inline(&self) -> &[u8] {
        *self
    }
}

#[inline]
fn sum<T>(elements: &[T], len: impl Fn(&T) -> usize) -> u64 {
    let add = |sum: u64, element| sum.saturating_add(len(element) as u64);
    elements.iter().fold(0, add)
}

/// The bytes to send.
#[inline]
pub(super) fn total_len(data: &impl Data) -> u64 {
    data.inline().len() as u64 + sum(data.elements(), Element::len)
}

/// The bytes that the card may fill.
#[inline]
pub(super) fn total_capacity(data: &impl Data) -> u64 {
    sum(data.elements(), Element::capacity)
}

/// Makes the first `len` bytes of the capacity the ones that the card fills.
#[inline]
pub(super) fn set_total_len(data: &mut impl Data, mut len: usize) {
    for element in data.elements_mut() {
        element.set_len(len);
        len = len.saturating_sub(element.len());
    }
}

#[inline]
pub(super) fn is_ours(element: &impl Element, home: &Home) -> bool {
    element
        .buffer()
        .is_none_or(|buffer| buffer.belongs_to(home))
}

/// Refuses a list of more than `max_sge`, which is at least 1, and the buffers of another card.
#[inline]
pub(super) fn check_list(data: &impl Data, max_sge: usize, home: &Home) -> Result<(), PostError> {
    match data.elements() {
        list if list.len() > max_sge.max(1) => Err(PostError::TooManySegments {
            given: list.len().try_into().unwrap_or(u32::MAX),
            limit: max_sge as u32,
        }),
        list if list.iter().all(|element| is_ours(element, home)) => Ok(()),
        _ => Err(PostError::ForeignBuffer),
    }
}
