//! Scatter/gather elements.

use core::fmt;
use core::mem::offset_of;

use bareverbs_hal::Bus;

use super::ring::Entry;
use super::wqe::{CHUNK, DataSeg};
use crate::LocalKey;

/// Memory named as the card names it, for the raw posts: an SGE.
///
/// On a little-endian CPU it has the layout of an `ibv_sge`.
#[doc(alias("ibv_sge", "sge"))]
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Segment {
    pub(crate) addr: u64,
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
    pub(crate) const fn len(self) -> u32 {
        self.lkey_and_len as u32
    }

    #[inline]
    pub(crate) const fn lkey(self) -> u32 {
        (self.lkey_and_len >> u32::BITS) as u32
    }

    /// Stores it as a [`DataSeg`]. In a send WQE, the first word of a chunk comes last.
    #[inline]
    pub(crate) fn store<const MIN: usize>(self, wqe: Entry<'_, impl Bus, MIN>, offset: usize) {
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
    pub(crate) fn store_packed<const MIN: usize>(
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

/// Memory that takes one SGE.
pub trait Sge: Sized {
    /// Whether it is a [`Segment`] already, whose length is taken on trust.
    const RAW: bool = false;

    /// The bytes to send.
    fn len(&self) -> usize;

    /// The bytes that the card may fill.
    #[inline]
    fn capacity(&self) -> usize {
        self.len()
    }

    /// Hands its bytes to the card. Their length has been checked.
    fn to_send(&self, bus: &impl Bus) -> Segment;

    /// Hands its capacity to the card.
    #[inline]
    fn to_fill(&self, bus: &impl Bus) -> Segment {
        self.to_send(bus)
    }
}

impl Sge for Segment {
    const RAW: bool = true;

    #[inline]
    fn len(&self) -> usize {
        Segment::len(*self) as usize
    }

    #[inline]
    fn to_send(&self, _: &impl Bus) -> Segment {
        *self
    }
}
