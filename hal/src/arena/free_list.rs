//! First-fit allocation that keeps its bookkeeping in the free memory itself.

use core::mem::MaybeUninit;
use core::ptr::NonNull;

/// Every block is a multiple of this, and aligned to it: a cache line on most CPUs.
pub(super) const GRANULE: usize = 64;

/// The head of a run of free memory. Holes are listed in address order and never touch.
struct Hole {
    next: Option<NonNull<Hole>>,
    len: usize,
}

pub(super) struct FreeList {
    first: Option<NonNull<Hole>>,
    capacity: usize,
    used: usize,
    peak: usize,
}

// SAFETY: the list is the only way to its holes.
unsafe impl Send for FreeList {}

impl FreeList {
    /// # Safety
    ///
    /// `memory` is exclusive, and valid for as long as the list or a block of it is used.
    pub(super) unsafe fn new(memory: NonNull<[MaybeUninit<u8>]>) -> Self {
        let start = memory.cast::<u8>();
        let skipped = start.addr().get().wrapping_neg() % GRANULE;
        let capacity = memory.len().saturating_sub(skipped) / GRANULE * GRANULE;
        let mut list = Self {
            first: None,
            capacity,
            used: capacity,
            peak: 0,
        };
        if capacity > 0 {
            // SAFETY: whole granules inside `memory`.
            unsafe { list.give_back(start.add(skipped), capacity) };
        }
        list
    }

    pub(super) fn used(&self) -> usize {
        self.used
    }

    pub(super) fn peak(&self) -> usize {
        self.peak
    }

    pub(super) fn available(&self) -> usize {
        self.capacity - self.used
    }

    /// Takes `len` bytes whose address plus `bias` is a multiple of `align`, a power of two.
    /// `len` and `bias` are multiples of [`GRANULE`], and `len` is not zero.
    pub(super) fn take(&mut self, len: usize, align: usize, bias: usize) -> Option<NonNull<u8>> {
        let mut link = &raw mut self.first;
        // SAFETY: each link is the list's own or in a hole, and each offset is whole granules
        // inside that hole.
        unsafe {
            loop {
                let hole = (*link)?;
                let Hole {
                    mut next,
                    len: room,
                } = hole.read();
                let before = hole.addr().get().wrapping_add(bias).wrapping_neg() & (align - 1);
                let Some(after) = room
                    .checked_sub(before)
                    .and_then(|rest| rest.checked_sub(len))
                else {
                    link = &raw mut (*hole.as_ptr()).next;
                    continue;
                };
                let block = hole.byte_add(before);
                for (piece, len) in [(block.byte_add(len), after), (hole, before)] {
                    if len > 0 {
                        piece.write(Hole { next, len });
                        next = Some(piece);
                    }
                }
                *link = next;
                self.used += len;
                self.peak = self.peak.max(self.used);
                return Some(block.cast());
            }
        }
    }

    /// # Safety
    ///
    /// The block came from [`take`](Self::take) with this `len`, and is not used again.
    pub(super) unsafe fn give_back(&mut self, block: NonNull<u8>, len: usize) {
        self.used -= len;
        let block = block.cast::<Hole>();
        let (mut previous, mut next) = (None, self.first);
        // SAFETY: the list owns its holes, and now the block too.
        unsafe {
            while let Some(hole) = next.filter(|&hole| hole < block) {
                (previous, next) = (Some(hole), hole.as_ref().next);
            }
            let mut freed = Hole { next, len };
            if let Some(following) = next.filter(|&hole| hole == block.byte_add(len)) {
                freed = following.read();
                freed.len += len;
            }
            match previous {
                Some(hole) if hole.byte_add(hole.as_ref().len) == block => {
                    freed.len += hole.as_ref().len;
                    return hole.write(freed);
                }
                Some(mut hole) => hole.as_mut().next = Some(block),
                None => self.first = Some(block),
            }
            block.write(freed);
        }
    }
}
