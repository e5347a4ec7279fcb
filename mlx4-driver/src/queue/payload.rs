//! What a request can carry: buffers, lists of them, inline bytes and raw SGEs.

use core::{mem, slice};

use bareverbs_hal::Bus;

use super::{PostError, Segment};
use crate::memory::{Buffer, ReadOnly};
use crate::owned::Home;
use crate::verbs::ring::Wq;
use crate::verbs::sge::Sge;
use crate::verbs::wqe::LONGEST_SEGMENT;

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

/// One part of a payload.
pub trait Element: Sge {
    #[inline]
    fn set_len(&mut self, _len: usize) {}

    /// The buffer that it is, or is a view of.
    fn buffer(&self) -> Option<&Buffer>;

    /// Leaves what must live until the completion, at `position` in the request at `counter`.
    #[inline]
    fn hold<const MIN: usize>(self, _wq: &mut Wq<MIN, Buffer>, _counter: u32, _position: usize) {}
}

impl<const MIN: usize> Wq<MIN, Buffer> {
    /// Keeps the buffer at `position` in a request's list. Unless it `returns`, it is only kept alive.
    #[inline]
    fn hold(&mut self, counter: u32, position: usize, buffer: Buffer, returns: bool) {
        self.irregular += u32::from(position != 0 || !returns);
        let place = match position {
            0 => &mut self.request(counter).first,
            _ => &mut self.extras_mut(counter)[position - 1],
        };
        // The place was emptied when its last request completed, so this saves only a test.
        mem::forget(place.replace(buffer));
    }
}

impl Sge for Buffer {
    #[inline]
    fn len(&self) -> usize {
        self[..].len()
    }

    #[inline]
    fn capacity(&self) -> usize {
        self.capacity()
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
}

impl Element for Buffer {
    #[inline]
    fn set_len(&mut self, len: usize) {
        self.set_len_clamped(len);
    }

    #[inline]
    fn buffer(&self) -> Option<&Buffer> {
        Some(self)
    }

    #[inline]
    fn hold<const MIN: usize>(self, wq: &mut Wq<MIN, Buffer>, counter: u32, position: usize) {
        wq.hold(counter, position, self, true);
    }
}

impl Sge for ReadOnly {
    #[inline]
    fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    fn to_send(&self, bus: &impl Bus) -> Segment {
        self.0.to_send(bus)
    }
}

impl Element for ReadOnly {
    #[inline]
    fn buffer(&self) -> Option<&Buffer> {
        Some(&self.0)
    }

    #[inline]
    fn hold<const MIN: usize>(self, wq: &mut Wq<MIN, Buffer>, counter: u32, position: usize) {
        wq.hold(counter, position, Buffer::keep_alive(self.0.backing), false);
    }
}

impl Element for Segment {
    #[inline]
    fn buffer(&self) -> Option<&Buffer> {
        None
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
    fn keep<const MIN: usize>(self, _wq: &mut Wq<MIN, Buffer>, _counter: u32) {}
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
    fn keep<const MIN: usize>(self, wq: &mut Wq<MIN, Buffer>, counter: u32) {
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
    fn keep<const MIN: usize>(self, wq: &mut Wq<MIN, Buffer>, counter: u32) {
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
    data.inline().len() as u64 + sum(data.elements(), Sge::len)
}

/// The bytes that the card may fill.
#[inline]
pub(super) fn total_capacity(data: &impl Data) -> u64 {
    sum(data.elements(), Sge::capacity)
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

/// Refuses the buffers of another card.
#[inline]
pub(super) fn check_home(data: &impl Data, home: &Home) -> Result<(), PostError> {
    let are_ours = data.elements().iter().all(|each| is_ours(each, home));
    are_ours.then_some(()).ok_or(PostError::ForeignBuffer)
}
