//! The card's view of the host: memory at bus addresses.

use std::any::Any;

/// A DMA access that the host did not allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("bus address {address:#x} is not mapped for this access")]
pub struct DmaFault {
    /// The first address that could not be reached.
    pub address: u64,
}

/// Memory that a card reaches by DMA.
///
/// The host's CPUs may be running meanwhile. Successive calls must take effect in the order they
/// were made, and an aligned 4-byte access must not tear.
pub trait HostMemory: Any + Send {
    /// Fills `into` from bus address `address`.
    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), DmaFault>;

    /// Stores `data` at bus address `address`.
    fn write(&mut self, address: u64, data: &[u8]) -> Result<(), DmaFault>;

    /// Whether all `len` bytes at `address` can be read and written, without touching them.
    fn is_mapped(&self, address: u64, len: u64) -> bool;

    /// How much of a message the card is to fetch or store at once, where each access is dear. It
    /// then also joins pages that are neighbours on the bus. With 0 it goes packet by packet.
    fn burst_bytes(&self) -> u32 {
        0
    }

    /// Whether the last fault at `address` came of memory that is still mapped for the card, but
    /// which its owner no longer has.
    fn was_taken_away(&self, address: u64) -> bool {
        let _ = address;
        false
    }
}
