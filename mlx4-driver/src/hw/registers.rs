//! Single pages of the card's registers.
//!
//! The driver maps only the pages it needs, because some platforms refuse to map the page of BAR0
//! that holds the MSI-X table.

use bareverbs_hal::{Bar, BarIndex, BarUse, Error, Platform};

use super::PAGE;

/// Control registers.
pub(crate) const REGISTER_BAR: BarIndex = BarIndex(0);
/// Doorbell pages, then BlueFlame pages.
pub(crate) const DOORBELL_BAR: BarIndex = BarIndex(2);
/// What a card that is not there reads as.
pub(crate) const ALL_ONES: u32 = u32::MAX;

/// 4 KiB of big-endian registers.
pub(crate) struct Page<B>(B);

impl<B: Bar> Page<B> {
    /// Maps the page of `bar` that `offset` lies in.
    pub(crate) fn map<P>(platform: &mut P, bar: BarIndex, offset: u64) -> Result<Self, Error>
    where
        P: Platform<Bar = B>,
    {
        let start = offset & !(PAGE as u64 - 1);
        platform
            .map_bar(bar, start, PAGE, BarUse::Registers)
            .map(Self)
    }

    /// Reads the register at `offset`, of which only the place within a page counts.
    pub(crate) fn read(&self, offset: usize) -> u32 {
        // SAFETY: `within` gives an aligned offset inside the page that `map` mapped.
        u32::from_be_bytes(unsafe { self.0.read(within(offset)) })
    }

    /// Writes the register at `offset`, of which only the place within a page counts.
    pub(crate) fn write(&self, offset: usize, value: u32) {
        // SAFETY: as for `read`. The device frees no memory that a command has named until the
        // card has given it back or been reset.
        unsafe { self.0.write(within(offset), value.to_be_bytes()) }
    }
}

const fn within(offset: usize) -> usize {
    offset & (PAGE - size_of::<u32>())
}
