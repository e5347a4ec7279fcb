//! What a request can carry: buffers, lists of them, inline bytes and raw segments.

use core::slice;

use bareverbs_hal::Bus;

use super::PostError;
use super::ring::Pocket;
use super::ring::wqe::{self, Entry, LONGEST_SEGMENT, UNIT};
use crate::LocalKey;
use crate::device::Home;
use crate::memory::{Buffer, ReadOnly};

/// Memory named as the card names it, for the raw posts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Segment {
    pub(super) address: u64,
    pub(super) len: u32,
    pub(super) key: LocalKey,
}

impl Segment {
    /// `len` bytes from `address`, in the region of `key`.
    #[inline]
    #[must_use]
    pub const fn new(address: u64, len: u32, key: LocalKey) -> Self {
        Self { address, len, key }
    }
}

impl From<&Buffer> for Segment {
    /// Names the bytes that the buffer holds, up to 2 GiB.
    #[inline]
    fn from(buffer: &Buffer) -> Self {
        Self {
            len: buffer.len().min(LONGEST_SEGMENT) as u32,
            ..buffer.segment()
        }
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
pub trait Payload: Data {}

impl<T: Data> Payload for T {}

/// What a receive or a read can fill: a [`Buffer`], an array of them, `()`, or raw [`Segment`]s.
pub trait Sink: Pieces {}

impl Sink for () {}
impl Sink for Buffer {}
impl<const N: usize> Sink for [Buffer; N] {}
impl Sink for Segment {}
impl<const N: usize> Sink for [Segment; N] {}
impl Sink for &[Segment] {}

/// An operation or payload that safe code may post.
#[diagnostic::on_unimplemented(
    note = "raw segments and key operations go through the `unsafe` posts"
)]
pub trait Safe: Sealed {}

pub trait Sealed {}

impl<T: Sealed> Safe for T {}

impl Sealed for () {}
impl Sealed for Buffer {}
impl Sealed for ReadOnly {}
impl Sealed for &[u8] {}
impl<const N: usize> Sealed for &[u8; N] {}
impl<T: Sealed, const N: usize> Sealed for [T; N] {}

/// What a queue can take.
pub struct Bounds<'a> {
    /// Where in an entry the payload starts.
    pub(super) offset: usize,
    pub(super) stride: usize,
    pub(super) segments: usize,
    pub(super) home: &'a Home,
}

pub trait Data: Sized {
    /// Whether lengths are to be checked; raw segments are taken on trust.
    const CHECKED: bool = true;
    const INLINE: bool = false;
    const LIST: bool = false;

    /// The bytes to send.
    fn total(&self) -> u64;

    /// The bytes that would fit.
    #[inline(always)]
    fn room(&self) -> u64 {
        0
    }

    /// Makes `len` bytes, no more than the room, the ones that the card fills.
    #[inline(always)]
    fn expect(&mut self, _len: usize) {}

    fn check(&self, bounds: &Bounds<'_>) -> Result<(), PostError>;

    /// Writes the payload's part of a send entry, and returns the offset after it.
    ///
    /// # Safety
    ///
    /// It passed `check` for this entry and offset, and is shorter than 2 GiB.
    unsafe fn gather<B: Bus>(&self, entry: Entry<'_, B>, offset: usize, bus: &B) -> usize;

    #[inline(always)]
    fn keep(self, _pocket: Pocket<'_>) {}
}

impl Data for &[u8] {
    const INLINE: bool = true;

    #[inline(always)]
    fn total(&self) -> u64 {
        self.len() as u64
    }

    #[inline(always)]
    fn check(&self, bounds: &Bounds<'_>) -> Result<(), PostError> {
        // Every entry has the whole of the chunk in which its payload starts.
        if self.len() <= wqe::chunk_room(bounds.offset) {
            return Ok(());
        }
        match wqe::inline_room(bounds.offset, bounds.stride) {
            limit if self.len() <= limit => Ok(()),
            limit => Err(PostError::InlineTooLong {
                len: self.len().try_into().unwrap_or(u32::MAX),
                limit: limit as u32,
            }),
        }
    }

    #[inline(always)]
    unsafe fn gather<B: Bus>(&self, entry: Entry<'_, B>, offset: usize, _: &B) -> usize {
        // SAFETY: the caller's check.
        unsafe {
            if self.len() <= wqe::chunk_room(offset) {
                entry.inline_short(offset, self)
            } else {
                entry.inline(offset, self)
            }
        }
    }
}

impl<const N: usize> Data for &[u8; N] {
    const INLINE: bool = true;

    #[inline(always)]
    fn total(&self) -> u64 {
        N as u64
    }

    #[inline(always)]
    fn check(&self, bounds: &Bounds<'_>) -> Result<(), PostError> {
        self.as_slice().check(bounds)
    }

    #[inline(always)]
    unsafe fn gather<B: Bus>(&self, entry: Entry<'_, B>, offset: usize, bus: &B) -> usize {
        // SAFETY: the caller's promise.
        unsafe { self.as_slice().gather(entry, offset, bus) }
    }
}

/// Memory that takes one segment of an entry.
pub trait Piece: Sized {
    const CHECKED: bool = true;

    fn size(&self) -> usize;

    #[inline(always)]
    fn space(&self) -> usize {
        self.size()
    }

    #[inline(always)]
    fn resize(&mut self, _len: usize) {}

    fn is_of(&self, bounds: &Bounds<'_>) -> bool;

    /// Its bytes, with a length that is right below 2 GiB.
    fn segment(&self) -> Segment;

    /// Writes back the cache lines of its bytes, or of all its space.
    #[inline(always)]
    fn sync(&self, _whole: bool, _bus: &impl Bus) {}

    /// What must live until the completion.
    fn into_held(self) -> Option<Buffer>;
}

impl Piece for Buffer {
    #[inline(always)]
    fn size(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn space(&self) -> usize {
        self.capacity()
    }

    #[inline(always)]
    fn resize(&mut self, len: usize) {
        self.set_len_clamped(len);
    }

    #[inline(always)]
    fn is_of(&self, bounds: &Bounds<'_>) -> bool {
        self.belongs_to(bounds.home)
    }

    #[inline(always)]
    fn segment(&self) -> Segment {
        Segment::new(
            self.address(),
            self.len() as u32,
            LocalKey::new(u32::from_be(self.key_be())),
        )
    }

    #[inline(always)]
    fn sync(&self, whole: bool, bus: &impl Bus) {
        // SAFETY: a buffer's memory is mapped.
        unsafe { bus.sync_for_device(if whole { self.whole() } else { self.memory() }) }
    }

    #[inline(always)]
    fn into_held(self) -> Option<Buffer> {
        Some(self)
    }
}

impl Piece for ReadOnly {
    #[inline(always)]
    fn size(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn is_of(&self, bounds: &Bounds<'_>) -> bool {
        self.belongs_to(bounds.home)
    }

    #[inline(always)]
    fn segment(&self) -> Segment {
        Segment::new(
            self.address(),
            self.len() as u32,
            LocalKey::new(u32::from_be(self.key_be())),
        )
    }

    #[inline(always)]
    fn sync(&self, _: bool, bus: &impl Bus) {
        // SAFETY: the memory is mapped for as long as this lives.
        unsafe { bus.sync_for_device(self.memory()) }
    }

    #[inline(always)]
    fn into_held(self) -> Option<Buffer> {
        Some(self.into_keep_alive())
    }
}

impl Piece for Segment {
    const CHECKED: bool = false;

    #[inline(always)]
    fn size(&self) -> usize {
        self.len as usize
    }

    #[inline(always)]
    fn is_of(&self, _: &Bounds<'_>) -> bool {
        true
    }

    #[inline(always)]
    fn segment(&self) -> Segment {
        *self
    }

    #[inline(always)]
    fn into_held(self) -> Option<Buffer> {
        None
    }
}

/// Any number of [`Piece`]s.
pub trait Pieces: Sized {
    type Piece: Piece;
    const SEVERAL: bool;

    fn pieces(&self) -> &[Self::Piece];

    /// Those that can be resized.
    #[inline(always)]
    fn pieces_mut(&mut self) -> &mut [Self::Piece] {
        &mut []
    }

    #[inline(always)]
    fn hold(self, _pocket: Pocket<'_>) {}

    /// Writes a receive entry that offers all the space of each piece.
    ///
    /// # Safety
    ///
    /// The pieces fit between `offset` and `stride`.
    #[inline(always)]
    unsafe fn scatter<B: Bus>(
        &self,
        entry: Entry<'_, B>,
        mut offset: usize,
        stride: usize,
        bus: &B,
    ) {
        // What the card makes of an empty segment here is unknown, so none is written.
        for piece in self.pieces().iter().filter(|piece| piece.space() != 0) {
            let len = if <Self::Piece as Piece>::CHECKED {
                piece.space().min(LONGEST_SEGMENT)
            } else {
                piece.space()
            };
            if !B::COHERENT {
                piece.sync(true, bus);
            }
            // SAFETY: the caller's promise.
            unsafe {
                entry.scatter(
                    offset,
                    Segment {
                        len: len as u32,
                        ..piece.segment()
                    },
                )
            };
            offset += UNIT;
        }
        if offset < stride {
            // SAFETY: just checked. A full entry has no end marker, which would land in the next.
            unsafe { entry.end_list(offset) }
        }
    }
}

impl<T: Piece> Pieces for T {
    type Piece = T;
    const SEVERAL: bool = false;

    #[inline(always)]
    fn pieces(&self) -> &[T] {
        slice::from_ref(self)
    }

    #[inline(always)]
    fn pieces_mut(&mut self) -> &mut [T] {
        slice::from_mut(self)
    }

    #[inline(always)]
    fn hold(self, pocket: Pocket<'_>) {
        [self].hold(pocket);
    }
}

impl<T: Piece, const N: usize> Pieces for [T; N] {
    type Piece = T;
    const SEVERAL: bool = N > 1;

    #[inline(always)]
    fn pieces(&self) -> &[T] {
        self
    }

    #[inline(always)]
    fn pieces_mut(&mut self) -> &mut [T] {
        self
    }

    #[inline(always)]
    fn hold(self, mut pocket: Pocket<'_>) {
        for (position, piece) in self.into_iter().enumerate() {
            if let Some(buffer) = piece.into_held() {
                pocket.hold(position, buffer);
            }
        }
    }
}

impl Pieces for &[Segment] {
    type Piece = Segment;
    const SEVERAL: bool = true;

    #[inline(always)]
    fn pieces(&self) -> &[Segment] {
        self
    }
}

impl Pieces for () {
    type Piece = Buffer;
    const SEVERAL: bool = false;

    #[inline(always)]
    fn pieces(&self) -> &[Buffer] {
        &[]
    }
}

impl<T: Pieces> Data for T {
    const CHECKED: bool = <T::Piece as Piece>::CHECKED;
    const LIST: bool = T::SEVERAL;

    #[inline(always)]
    fn total(&self) -> u64 {
        self.pieces()
            .iter()
            .fold(0, |sum: u64, piece| sum.saturating_add(piece.size() as u64))
    }

    #[inline(always)]
    fn room(&self) -> u64 {
        self.pieces().iter().fold(0, |sum: u64, piece| {
            sum.saturating_add(piece.space() as u64)
        })
    }

    #[inline(always)]
    fn expect(&mut self, mut len: usize) {
        for piece in self.pieces_mut() {
            piece.resize(len);
            len = len.saturating_sub(piece.size());
        }
    }

    #[inline(always)]
    fn check(&self, bounds: &Bounds<'_>) -> Result<(), PostError> {
        let given = self.pieces().len();
        if T::SEVERAL && given > bounds.segments {
            let given = given.try_into().unwrap_or(u32::MAX);
            return Err(PostError::TooManySegments {
                given,
                limit: bounds.segments as u32,
            });
        }
        if self.pieces().iter().all(|piece| piece.is_of(bounds)) {
            Ok(())
        } else {
            Err(PostError::ForeignBuffer)
        }
    }

    #[inline(always)]
    unsafe fn gather<B: Bus>(&self, entry: Entry<'_, B>, offset: usize, bus: &B) -> usize {
        let filled = || self.pieces().iter().filter(|piece| piece.size() != 0);
        let end = offset + filled().count() * UNIT;
        let mut next = end;
        for piece in filled().rev() {
            next -= UNIT;
            if !B::COHERENT {
                piece.sync(false, bus);
            }
            // SAFETY: the caller's check.
            unsafe { entry.gather(next, piece.segment()) }
        }
        end
    }

    #[inline(always)]
    fn keep(self, pocket: Pocket<'_>) {
        self.hold(pocket);
    }
}

/// Memory that a request does not send, but must keep alive.
pub(crate) struct Held(pub(crate) Buffer);

impl Data for Held {
    #[inline(always)]
    fn total(&self) -> u64 {
        0
    }

    #[inline(always)]
    fn check(&self, bounds: &Bounds<'_>) -> Result<(), PostError> {
        self.0.check(bounds)
    }

    #[inline(always)]
    unsafe fn gather<B: Bus>(&self, _: Entry<'_, B>, offset: usize, _: &B) -> usize {
        offset
    }

    #[inline(always)]
    fn keep(self, mut pocket: Pocket<'_>) {
        pocket.hold(0, self.0);
    }
}
