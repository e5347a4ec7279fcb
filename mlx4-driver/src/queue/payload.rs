//! What a request can carry: buffers, lists of them, inline bytes and raw segments.

use core::fmt;

use bareverbs_hal::Bus;

use super::PostError;
use super::hint::QUICK_PATHS;
use super::piece::Pieces;
use super::ring::Pocket;
use super::ring::wqe::{self, Entry, LONGEST_SEGMENT};
use crate::LocalKey;
use crate::memory::{Buffer, ReadOnly};
use crate::owned::Home;

/// Memory named as the card names it, for the raw posts.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C, align(8))]
pub struct Segment {
    pub(crate) address: u64,
    /// Side by side, so that a post moves them as one.
    len_and_key: [u32; 2],
}

impl Segment {
    /// `len` bytes from `address`, in the region of `key`.
    #[inline]
    #[must_use]
    pub const fn new(address: u64, len: u32, key: LocalKey) -> Self {
        Self {
            address,
            len_and_key: [len, key.get()],
        }
    }

    /// The key in the upper half, and the length in the lower.
    #[inline(always)]
    pub(super) const fn key_and_len(self) -> u64 {
        let both: u64 = zerocopy::transmute!(self.len_and_key);
        if cfg!(target_endian = "big") {
            both.rotate_left(u32::BITS)
        } else {
            both
        }
    }

    #[inline(always)]
    pub(crate) const fn len(self) -> u32 {
        self.key_and_len() as u32
    }

    #[inline(always)]
    pub(crate) const fn key(self) -> u32 {
        (self.key_and_len() >> u32::BITS) as u32
    }
}

impl fmt::Debug for Segment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (address, [len, key]) = (self.address, self.len_and_key);
        write!(f, "Segment({len} bytes at {address:#x}, key {key:#010x})")
    }
}

impl From<&Buffer> for Segment {
    /// Names the bytes that the buffer holds, up to 2 GiB.
    #[inline]
    fn from(buffer: &Buffer) -> Self {
        Self::new(
            buffer.address(),
            buffer.len().min(LONGEST_SEGMENT) as u32,
            buffer.local_key(),
        )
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
    pub(crate) offset: usize,
    pub(crate) stride: usize,
    pub(crate) segments: usize,
    pub(crate) home: &'a Home,
}

pub trait Data: Sized {
    /// Whether lengths are to be checked; raw segments are taken on trust.
    const CHECKED: bool = true;
    const INLINE: bool = false;
    /// Whether its completions must take the careful path: it is a list, or only kept alive.
    const NEEDS_CARE: bool = false;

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

    /// Whether it is of the commonest shape, for which `gather` at `offset` has no choices to make.
    #[inline(always)]
    fn is_simple(&self, _offset: usize) -> bool {
        true
    }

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
    fn is_simple(&self, offset: usize) -> bool {
        (1..=wqe::chunk_room(offset)).contains(&self.len())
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
            if QUICK_PATHS && self.len() <= wqe::chunk_room(offset) {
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

/// Memory that a request does not send, but must keep alive.
pub(crate) struct Held(pub(crate) Buffer);

impl Data for Held {
    const NEEDS_CARE: bool = true;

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
        pocket.hold_any(0, self.0);
    }
}
