//! What a platform can refuse.

use crate::BarIndex;

/// A platform's reason for refusing a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Error {
    /// Configuration space could not be accessed.
    #[error("cannot access PCI configuration space at offset {offset:#x}")]
    ConfigSpace {
        /// The dword's offset.
        offset: u16,
    },
    /// The BAR is missing, too small or cannot be mapped.
    #[error("cannot map {0} of the card")]
    Bar(BarIndex),
    /// There is not enough DMA memory.
    #[error("out of DMA memory: {needed} more bytes are needed, {available} are free")]
    OutOfDmaMemory {
        /// The size of the refused request.
        needed: usize,
        /// What is left, perhaps in pieces.
        available: usize,
    },
    /// There is not enough memory for a [`Table`](crate::Table) or [`Shared`](crate::Shared).
    #[error("out of table memory: {needed} more bytes are needed")]
    OutOfTableMemory {
        /// The size of the refused request.
        needed: usize,
    },
    /// Part of a range to pin is not mapped.
    #[error("the memory at {address:#x} is not mapped")]
    NotMapped {
        /// The first such CPU address.
        address: usize,
    },
    /// Part of a range to pin for writing is read-only.
    #[error("the memory at {address:#x} is read-only: register it without write rights")]
    ReadOnly {
        /// The first such CPU address.
        address: usize,
    },
    /// Part of a range to pin has no bus address that the card can use.
    #[error("the memory at {address:#x} is out of the card's reach")]
    OutOfReach {
        /// The first such CPU address.
        address: usize,
    },
    /// The source of entropy is missing or failed.
    #[error("the platform has no source of entropy")]
    NoEntropy,
    /// MSI-X is not available.
    #[error("the platform offers no MSI-X interrupts: poll instead")]
    NoInterrupts,
}
