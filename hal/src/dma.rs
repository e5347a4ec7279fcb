//! Memory that the card can reach.

use core::fmt;
use core::ptr::NonNull;

/// An address as the card sees it, which need not be the CPU's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct BusAddress(pub u64);

impl BusAddress {
    /// The address `bytes` further on.
    #[inline]
    #[must_use]
    pub const fn offset(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes as u64))
    }
}

impl fmt::Display for BusAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// The two kinds of DMA memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum DmaKind {
    /// Rings, doorbell records, mailboxes and the card's own tables: both sides see each store
    /// with no cache maintenance.
    Coherent,
    /// Message data: may be cached, and is synced through [`Bus`](crate::Bus).
    Payload,
}

/// What the card may do to pinned memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum DmaAccess {
    /// Read it; the memory itself may be read-only.
    Read,
    /// Read and write it.
    ReadWrite,
}

/// Memory from [`Platform::allocate`](crate::Platform::allocate).
///
/// Dropping a block leaks it: only the driver knows when the card has let go.
#[derive(Debug)]
#[must_use = "a block that is not freed leaks"]
pub struct DmaBlock {
    memory: NonNull<[u8]>,
    bus: BusAddress,
}

// SAFETY: a block only describes memory; reaching it takes `unsafe`.
unsafe impl Send for DmaBlock {}
// SAFETY: as above.
unsafe impl Sync for DmaBlock {}

impl DmaBlock {
    /// Describes `memory`, which the card reaches at `bus`.
    pub const fn new(memory: NonNull<[u8]>, bus: BusAddress) -> Self {
        Self { memory, bus }
    }

    /// The bytes, for the CPU.
    pub const fn memory(&self) -> NonNull<[u8]> {
        self.memory
    }

    /// The first byte, for the CPU.
    pub const fn cpu(&self) -> NonNull<u8> {
        self.memory.cast()
    }

    /// The first byte, for the card.
    pub const fn bus(&self) -> BusAddress {
        self.bus
    }

    /// The size in bytes.
    #[expect(clippy::len_without_is_empty, reason = "a block is never empty")]
    pub const fn len(&self) -> usize {
        self.memory.len()
    }
}

/// The program's own memory, from [`Platform::pin`](crate::Platform::pin).
///
/// Dropping it leaves the memory pinned.
#[derive(Debug)]
#[must_use = "a range that is not unpinned stays pinned"]
pub struct Pinned(DmaBlock);

impl Pinned {
    /// Describes `memory`, whose first byte the card reaches at `bus`.
    pub const fn new(memory: NonNull<[u8]>, bus: BusAddress) -> Self {
        Self(DmaBlock::new(memory, bus))
    }

    /// The bytes, for the CPU.
    pub const fn memory(&self) -> NonNull<[u8]> {
        self.0.memory()
    }

    /// The first byte, for the card. [`Platform::bus_run`](crate::Platform::bus_run) has the rest.
    pub const fn bus(&self) -> BusAddress {
        self.0.bus()
    }

    /// The size in bytes.
    #[expect(clippy::len_without_is_empty, reason = "a pinned range is never empty")]
    pub const fn len(&self) -> usize {
        self.0.len()
    }
}
