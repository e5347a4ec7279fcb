//! Ranges of the memory translation table (MTT), of exactly the size asked for.
//!
//! The card needs no alignment of them: iPXE too takes the first run that is free.

use core::ops::Range;

use bareverbs_hal::{OutOfTableMemory, Table, TableMemory};

use crate::{Error, ResourceKind};

/// A run of entries. It leaks unless it is freed.
#[derive(Debug, PartialEq, Eq)]
#[must_use]
pub(crate) struct MttRange {
    first: u32,
    len: u32,
}

impl MttRange {
    /// Marks an entry as valid.
    pub(crate) const PRESENT: u64 = 1;
    pub(crate) const ENTRY_BYTES: usize = size_of::<u64>();

    pub(crate) const fn len(&self) -> u32 {
        self.len
    }

    /// The byte offset into the table, which is how contexts name a range.
    pub(crate) const fn address(&self) -> u64 {
        self.first as u64 * Self::ENTRY_BYTES as u64
    }
}

pub(crate) struct MttAllocator {
    /// A bit for each entry, set while it is in use.
    used: Table<u32>,
    /// Every entry below this is in use.
    lowest_free: u32,
    free: u32,
}

impl MttAllocator {
    pub(crate) const fn table_bytes(entries: u32) -> usize {
        Table::<u32>::bytes_for((entries / u32::BITS) as usize)
    }

    /// `entries` is a multiple of 32.
    pub(crate) fn new(
        memory: &mut dyn TableMemory,
        entries: u32,
    ) -> Result<Self, OutOfTableMemory> {
        Ok(Self {
            used: Table::from_fn(memory, (entries / u32::BITS) as usize, |_| 0)?,
            lowest_free: 0,
            free: entries,
        })
    }

    fn capacity(&self) -> u32 {
        self.used.len() as u32 * u32::BITS
    }

    /// The lowest free range of `entries`, or of one if that is zero.
    pub(crate) fn allocate(&mut self, entries: u32) -> Result<MttRange, Error> {
        self.allocate_aligned(entries.max(1), 1)
    }

    pub(crate) fn allocate_aligned(&mut self, len: u32, align: u32) -> Result<MttRange, Error> {
        let capacity = self.capacity();
        self.lowest_free = self.find(self.lowest_free..capacity, false);
        let mut first = self.lowest_free.next_multiple_of(align);
        while first.saturating_add(len) <= capacity {
            let obstacle = self.find(first..first + len, true);
            if obstacle == first + len {
                let range = MttRange { first, len };
                self.flip(&range);
                self.free -= len;
                return Ok(range);
            }
            first = self.find(obstacle..capacity, false).next_multiple_of(align);
        }
        Err(Error::Exhausted {
            resource: ResourceKind::TranslationEntry,
            needed: len,
            free: self.free,
            capacity,
        })
    }

    pub(crate) fn free(&mut self, range: MttRange) {
        self.flip(&range);
        self.free += range.len;
        self.lowest_free = self.lowest_free.min(range.first);
    }

    /// The first of `entries` that is `used`, or that is not; their end if there is none.
    fn find(&self, entries: Range<u32>, used: bool) -> u32 {
        let mut entry = entries.start;
        while entry < entries.end {
            let word = self.used[(entry / u32::BITS) as usize];
            let matches = (if used { word } else { !word }) >> (entry % u32::BITS);
            if matches != 0 {
                return entries.end.min(entry + matches.trailing_zeros());
            }
            entry = (entry + 1).next_multiple_of(u32::BITS);
        }
        entries.end
    }

    fn flip(&mut self, range: &MttRange) {
        for entry in range.first..range.first + range.len {
            self.used[(entry / u32::BITS) as usize] ^= 1 << (entry % u32::BITS);
        }
    }

    /// Entries in use, and entries in all.
    pub(crate) fn usage(&self) -> (u32, u32) {
        (self.capacity() - self.free, self.capacity())
    }
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use bareverbs_hal::Heap;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_refusal_gives_the_amounts() {
        let mut table = MttAllocator::new(&mut Heap, 256).unwrap();
        let _held = table.allocate(3).unwrap();
        let refusal = Error::Exhausted {
            resource: ResourceKind::TranslationEntry,
            needed: 254,
            free: 253,
            capacity: 256,
        };
        assert_eq!(table.allocate(254), Err(refusal));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn ranges_are_the_lowest_that_fit_never_overlap_and_merge_again(
            steps in prop::collection::vec((any::<bool>(), 1..70u32, prop_oneof![Just(1u32), Just(16)]), 0..60),
        ) {
            let mut table = MttAllocator::new(&mut Heap, 256).unwrap();
            let mut held: Vec<MttRange> = Vec::new();
            for (allocate, len, align) in steps {
                let is_free = |first: u32, len: u32| {
                    held.iter().all(|range| first + len <= range.first || range.first + range.len() <= first)
                };
                if allocate {
                    let lowest = (0..=256 - len).step_by(align as usize).find(|&first| is_free(first, len));
                    let range = table.allocate_aligned(len, align).ok();
                    prop_assert_eq!(range.as_ref().map(|range| (range.first, range.len())), lowest.map(|first| (first, len)));
                    held.extend(range);
                } else if !held.is_empty() {
                    table.free(held.swap_remove(len as usize % held.len()));
                }
                prop_assert_eq!(table.usage().0, held.iter().map(MttRange::len).sum::<u32>());
            }
            held.into_iter().for_each(|range| table.free(range));
            prop_assert!(table.allocate(u32::MAX).is_err() && table.allocate(256).is_ok());
        }
    }
}
