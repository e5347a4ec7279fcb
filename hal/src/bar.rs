//! Windows on the card's registers.

use core::fmt;

/// A base address register, numbered as in configuration space: a 64-bit BAR takes two numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct BarIndex(pub u8);

impl fmt::Display for BarIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BAR{}", self.0)
    }
}

/// What a window is for, so that a platform can choose its memory type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BarUse {
    /// Uncached and in order.
    Registers,
    /// Only [`Bar::write_burst`]: write-combining where the platform can, else as registers.
    Bursts,
}

/// A mapped part of a BAR. Clones share the mapping and keep it alive.
///
/// Values are bytes in address order, so the host's endianness plays no part. Each access reaches
/// the card exactly once, at least 32 bits wide, and in program order with this CPU's other
/// register accesses. None is ordered against memory: that is the job of [`Bus`](crate::Bus).
pub trait Bar: Clone + Send {
    /// Reads one register. Some reads take a semaphore.
    ///
    /// # Safety
    ///
    /// `offset` is a multiple of 4 inside the window.
    unsafe fn read(&self, offset: usize) -> [u8; 4];

    /// Writes one register.
    ///
    /// # Safety
    ///
    /// `offset` is a multiple of 4 inside the window, and any DMA that follows is sound.
    unsafe fn write(&self, offset: usize, value: [u8; 4]);

    /// Writes a 64-bit doorbell: in one store where the CPU can, else the low address first.
    ///
    /// # Safety
    ///
    /// As [`write`](Self::write), with `offset` a multiple of 8. Unless pointers are 64 bits
    /// wide, no other core makes such a write to the same 4 KiB page meanwhile, since that could
    /// come between the two halves.
    unsafe fn write_wide(&self, offset: usize, value: [u8; 8]);

    /// Copies `len` bytes to the window in ascending order, and pushes them out to the card.
    ///
    /// # Safety
    ///
    /// As [`write`](Self::write), with `offset` and `len` multiples of 64 and the whole range
    /// inside the window. `source` is 8-aligned and readable for `len` bytes.
    unsafe fn write_burst(&self, offset: usize, source: *const u8, len: usize);

    /// Whether a burst crosses the bus as whole cache lines rather than word by word.
    fn combines_writes(&self) -> bool;
}
