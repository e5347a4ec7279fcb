//! DMA memory in a few large mappings, since the kernel allows only so many.

use std::alloc::Layout;
use std::mem;
use std::ptr::NonNull;
use std::vec::Vec;

use super::iommu::Iommu;
use super::mapping::{HUGE_PAGE, Mapping};
use crate::{BusAddress, DmaAccess, DmaArena, DmaBlock, Error};

struct Chunk {
    arena: DmaArena,
    mapping: Mapping,
    bus: BusAddress,
}

/// The first chunk is what the program asked for at the start, and stays. The others come and go.
#[derive(Default)]
pub(super) struct Pool(Vec<Chunk>);

impl Pool {
    /// The bytes that are locked to offer `bytes` in one chunk.
    pub(super) fn chunk_size(bytes: usize) -> Option<usize> {
        bytes.max(1).checked_next_multiple_of(HUGE_PAGE)
    }

    pub(super) fn grow(&mut self, iommu: &mut Iommu, bytes: usize) -> Result<&mut DmaArena, Error> {
        let refusal = Error::OutOfDmaMemory {
            needed: bytes,
            available: 0,
        };
        let mapping = Self::chunk_size(bytes)
            .and_then(|len| Mapping::anonymous(len).ok())
            .ok_or(refusal)?;
        let memory = mapping.memory();
        // SAFETY: the mapping is new, and stays until the arena is empty and the IOMMU has let go.
        let (bus, arena) = unsafe {
            let bus = iommu.map(memory, DmaAccess::ReadWrite)?;
            (
                bus,
                DmaArena::from_raw(
                    NonNull::slice_from_raw_parts(memory.cast(), memory.len()),
                    bus,
                ),
            )
        };
        Ok(&mut self
            .0
            .push_mut(Chunk {
                arena,
                mapping,
                bus,
            })
            .arena)
    }

    pub(super) fn allocate(
        &mut self,
        iommu: &mut Iommu,
        layout: Layout,
    ) -> Result<DmaBlock, Error> {
        // The newest chunk is the likeliest to have room.
        if let Some(block) = self
            .0
            .iter_mut()
            .rev()
            .find_map(|chunk| chunk.arena.allocate(layout).ok())
        {
            return Ok(block);
        }
        let padding = layout.align().saturating_sub(HUGE_PAGE);
        self.grow(iommu, layout.size() + padding)?.allocate(layout)
    }

    /// # Safety
    ///
    /// `block` came from this pool, and nothing will touch it again.
    pub(super) unsafe fn free(&mut self, iommu: &mut Iommu, block: DmaBlock) {
        let Some(index) = self.0.iter().rposition(|chunk| chunk.arena.holds(&block)) else {
            return;
        };
        let newest = index + 1 == self.0.len();
        let chunk = &mut self.0[index];
        // SAFETY: the caller's promise, to the arena that holds the block.
        unsafe { chunk.arena.free(block) };
        // Keeping a small newest chunk spares a program at its edge two system calls per block.
        let spare = newest && chunk.mapping.memory().len() == HUGE_PAGE;
        if index > 0 && chunk.arena.used() == 0 && !spare {
            self.0.remove(index).release(iommu);
        }
    }

    pub(super) fn release(&mut self, iommu: &mut Iommu) {
        self.0.drain(..).for_each(|chunk| chunk.release(iommu));
    }
}

impl Chunk {
    /// A chunk leaks if a block of it was never freed, or if the card can still reach it.
    fn release(self, iommu: &mut Iommu) {
        if self.arena.used() > 0 || iommu.unmap(self.mapping.memory(), self.bus).is_err() {
            mem::forget(self.mapping);
        }
    }
}
