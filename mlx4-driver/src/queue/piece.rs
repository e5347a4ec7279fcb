//! Payloads that the card fetches or fills itself, a segment for each piece.

use core::slice;

use bareverbs_hal::Bus;

use super::payload::{Bounds, Data};
use super::ring::Pocket;
use super::ring::wqe::{CHUNK, Entry, LONGEST_SEGMENT, UNIT};
use super::{PostError, Segment};
use crate::LocalKey;
use crate::memory::{Buffer, ReadOnly};

/// Memory that takes one segment of an entry.
pub trait Piece: Sized {
    /// Whether it is only kept alive, and does not come back.
    const KEPT_ALIVE: bool = false;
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

    /// Leaves what must live until the completion, as the piece at `position` of its request.
    #[inline(always)]
    fn leave(self, _position: usize, _pocket: &mut Pocket<'_>) {}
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
        Segment::new(self.address(), self.len() as u32, self.local_key())
    }

    #[inline(always)]
    fn sync(&self, whole: bool, bus: &impl Bus) {
        // SAFETY: a buffer's memory is mapped.
        unsafe { bus.sync_for_device(if whole { self.whole() } else { self.memory() }) }
    }

    #[inline(always)]
    fn leave(self, position: usize, pocket: &mut Pocket<'_>) {
        if position == 0 {
            pocket.hold_first(self)
        } else {
            pocket.hold_any(position, self)
        }
    }
}

impl Piece for ReadOnly {
    const KEPT_ALIVE: bool = true;

    #[inline(always)]
    fn size(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn is_of(&self, bounds: &Bounds<'_>) -> bool {
        self.as_buffer().is_of(bounds)
    }

    #[inline(always)]
    fn segment(&self) -> Segment {
        self.as_buffer().segment()
    }

    #[inline(always)]
    fn sync(&self, _: bool, bus: &impl Bus) {
        // SAFETY: the memory is mapped for as long as this lives.
        unsafe { bus.sync_for_device(self.memory()) }
    }

    #[inline(always)]
    fn leave(self, position: usize, pocket: &mut Pocket<'_>) {
        pocket.hold_any(position, self.into_keep_alive());
    }
}

impl Piece for Segment {
    const CHECKED: bool = false;

    #[inline(always)]
    fn size(&self) -> usize {
        self.len() as usize
    }

    #[inline(always)]
    fn is_of(&self, _: &Bounds<'_>) -> bool {
        true
    }

    #[inline(always)]
    fn segment(&self) -> Segment {
        *self
    }
}

/// Writes the segment of a send entry for a piece that is not empty.
///
/// # Safety
///
/// The entry has room at `offset`.
#[cfg_attr(not(optimize_for_size), inline(always))]
unsafe fn hand_over<T: Piece, B: Bus>(piece: &T, entry: Entry<'_, B>, offset: usize, bus: &B) {
    if !B::COHERENT {
        piece.sync(false, bus);
    }
    // SAFETY: the caller's promise.
    unsafe {
        if T::CHECKED || offset.is_multiple_of(CHUNK) {
            entry.gather(offset, piece.segment())
        } else {
            entry.copy(offset, piece.segment())
        }
    }
}

/// Writes the segment of a receive entry for a piece, and returns the offset after it. What the
/// card makes of an empty segment there is unknown, so none is written.
///
/// # Safety
///
/// The entry has room at `offset`.
#[inline(always)]
unsafe fn offer<T: Piece, B: Bus>(piece: &T, entry: Entry<'_, B>, offset: usize, bus: &B) -> usize {
    let len = if T::CHECKED {
        piece.space().min(LONGEST_SEGMENT)
    } else {
        piece.space()
    };
    if len == 0 {
        return offset;
    }
    if !B::COHERENT {
        piece.sync(true, bus);
    }
    let segment = piece.segment();
    // SAFETY: the caller's promise.
    unsafe {
        if T::CHECKED {
            let key = LocalKey::new(segment.key());
            entry.scatter(offset, Segment::new(segment.address, len as u32, key))
        } else {
            entry.copy(offset, segment)
        }
    }
    offset + UNIT
}

/// Any number of [`Piece`]s.
pub trait Pieces: Sized {
    type Piece: Piece;
    const SEVERAL: bool;

    fn pieces(&self) -> &[Self::Piece];

    /// Whether `scatter` has no choices to make.
    #[inline(always)]
    fn is_simple_sink(&self) -> bool {
        let is_whole = |piece: &Self::Piece| match <Self::Piece as Piece>::CHECKED {
            true => (1..=LONGEST_SEGMENT).contains(&piece.space()),
            false => piece.space() != 0,
        };
        Self::SEVERAL || self.pieces().first().is_none_or(is_whole)
    }

    /// Those that can be resized.
    #[inline(always)]
    fn pieces_mut(&mut self) -> &mut [Self::Piece] {
        &mut []
    }

    #[inline(always)]
    fn hold(self, _pocket: Pocket<'_>) {}

    /// Writes a receive entry that offers all the space of each piece, and then `overflow`.
    ///
    /// # Safety
    ///
    /// They fit between `offset` and `stride`.
    #[inline(always)]
    unsafe fn scatter<B: Bus>(
        &self,
        entry: Entry<'_, B>,
        mut offset: usize,
        stride: usize,
        overflow: Option<Segment>,
        bus: &B,
    ) {
        // A lone piece is told apart throughout, because the compiler does not unroll these loops.
        // SAFETY: the caller's promise.
        unsafe {
            if let [piece] = self.pieces() {
                offset = offer(piece, entry, offset, bus);
            } else {
                self.pieces()
                    .iter()
                    .for_each(|piece| offset = offer(piece, entry, offset, bus));
            }
            if let Some(overflow) = &overflow {
                offset = offer(overflow, entry, offset, bus);
            }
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
    fn hold(self, mut pocket: Pocket<'_>) {
        self.leave(0, &mut pocket);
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
            piece.leave(position, &mut pocket);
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

#[inline(always)]
fn sum<T>(pieces: &[T], len: impl Fn(&T) -> usize) -> u64 {
    match pieces {
        [piece] => len(piece) as u64,
        _ => pieces
            .iter()
            .fold(0, |sum: u64, piece| sum.saturating_add(len(piece) as u64)),
    }
}

impl<T: Pieces> Data for T {
    const CHECKED: bool = <T::Piece as Piece>::CHECKED;
    const NEEDS_CARE: bool =
        <T::Piece as Piece>::KEPT_ALIVE || (T::SEVERAL && <Self as Data>::CHECKED);

    #[inline(always)]
    fn total(&self) -> u64 {
        sum(self.pieces(), Piece::size)
    }

    #[inline(always)]
    fn room(&self) -> u64 {
        sum(self.pieces(), Piece::space)
    }

    #[inline(always)]
    fn is_simple(&self, _: usize) -> bool {
        T::SEVERAL || self.pieces().first().is_none_or(|piece| piece.size() != 0)
    }

    #[inline(always)]
    fn expect(&mut self, mut len: usize) {
        if let [piece] = self.pieces_mut() {
            return piece.resize(len);
        }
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
        let is_ours = match self.pieces() {
            [piece] => piece.is_of(bounds),
            pieces => pieces.iter().all(|piece| piece.is_of(bounds)),
        };
        if is_ours {
            Ok(())
        } else {
            Err(PostError::ForeignBuffer)
        }
    }

    #[inline(always)]
    unsafe fn gather<B: Bus>(&self, entry: Entry<'_, B>, offset: usize, bus: &B) -> usize {
        if let [piece] = self.pieces() {
            if piece.size() == 0 {
                return offset;
            }
            // SAFETY: the caller's check.
            unsafe { hand_over(piece, entry, offset, bus) };
            return offset + UNIT;
        }
        let filled = || self.pieces().iter().filter(|piece| piece.size() != 0);
        let end = offset + filled().count() * UNIT;
        for (back, piece) in (1..).zip(filled().rev()) {
            // SAFETY: the caller's check.
            unsafe { hand_over(piece, entry, end - back * UNIT, bus) };
        }
        end
    }

    #[inline(always)]
    fn keep(self, pocket: Pocket<'_>) {
        self.hold(pocket);
    }
}
