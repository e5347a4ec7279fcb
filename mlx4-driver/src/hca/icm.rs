//! The host memory that a running card has for itself, and the MTT entries in it.

use core::alloc::Layout;

use bareverbs_hal::{BusAddress, Coherent, DmaBlock, DmaKind, Platform};

use super::Hca;
use crate::Error;
use crate::firmware::Limits;
use crate::hw::PAGE;
use crate::icm::{IcmLayout, MttRange, TableId};

/// Large areas are aligned to this, so that the card can map them in few pieces.
const LARGE_ALIGNMENT: usize = 64 << 10;
const LARGE_AREA: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct IcmMemory {
    pub(crate) limits: Limits,
    pub(crate) layout: IcmLayout,
    pub(crate) firmware_area: Option<DmaBlock>,
    pub(crate) auxiliary: Option<DmaBlock>,
    pub(crate) contexts: Option<DmaBlock>,
    /// Set once the card's reservations are known, and kept over a restart, as all numbers are.
    pub(crate) eq_mtt: Option<MttRange>,
}

/// Allocates whole, coherent pages.
pub(crate) fn allocate_pages<P: Platform>(platform: &mut P, len: usize) -> Result<DmaBlock, Error> {
    let align = if len < LARGE_AREA {
        PAGE
    } else {
        LARGE_ALIGNMENT
    };
    let layout = Layout::from_size_align(len, align).map_err(|_| Error::Invalid("size"))?;
    Ok(platform.allocate(layout, DmaKind::Coherent)?)
}

impl<P: Platform> Hca<P> {
    /// Points the entries of `range` at `pages`. As in Linux, this takes no command: the card
    /// reads them only after the command that names the range.
    pub(crate) fn write_mtt(
        &self,
        range: &MttRange,
        pages: impl IntoIterator<Item = BusAddress>,
    ) -> Result<(), Error> {
        let len = range.len() as usize * MttRange::ENTRY_BYTES;
        let block = self.icm.contexts.as_ref().ok_or(Error::NotRunning)?;
        // SAFETY: the block is coherent, and outlives this call.
        let contexts = unsafe { Coherent::new(block, self.platform.bus()) };
        let table = self.icm.layout.offset(TableId::Mtt);
        let entries = contexts.slice(table + range.address() as usize, len);
        for (offset, page) in (0..len).step_by(MttRange::ENTRY_BYTES).zip(pages) {
            entries.store64(offset, page.0 | MttRange::PRESENT);
        }
        Ok(())
    }
}
