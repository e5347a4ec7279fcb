//! Translation between the CPU's addresses and the bus's.

use core::ops::Range;

use crate::BusAddress;

/// A range that the CPU and the PCI bus both see, perhaps at different addresses.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    cpu: usize,
    bus: u64,
    len: usize,
    pub(super) writable: bool,
}

impl Window {
    pub(super) const CLOSED: Self = Self::new(0, 0);

    /// `len` bytes that are at `start` for both.
    pub const fn new(start: usize, len: usize) -> Self {
        Self {
            cpu: start,
            bus: start as u64,
            len,
            writable: true,
        }
    }

    /// Moves the bus's view to `start`, by a whole number of 4 KiB pages.
    pub const fn on_bus_at(self, start: BusAddress) -> Self {
        Self {
            bus: start.0,
            ..self
        }
    }

    /// Marks memory that the card may only read, such as flash.
    pub const fn read_only(self) -> Self {
        Self {
            writable: false,
            ..self
        }
    }

    pub(super) fn bus_range(&self) -> Range<u64> {
        self.bus..self.bus.saturating_add(self.len as u64)
    }

    /// The bus address of `address`, and how much of the window is left from there.
    pub(super) fn bus_address(&self, address: usize) -> Option<(BusAddress, usize)> {
        let offset = address
            .checked_sub(self.cpu)
            .filter(|&offset| offset < self.len)?;
        Some((BusAddress(self.bus).offset(offset), self.len - offset))
    }

    /// The CPU address of `len` bytes at `bus`, if the window has them all.
    pub(super) fn cpu_address(&self, bus: u64, len: u64) -> Option<usize> {
        let offset = bus.checked_sub(self.bus)?;
        (offset.checked_add(len)? <= self.len as u64).then(|| self.cpu + offset as usize)
    }
}
