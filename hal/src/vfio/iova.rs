//! The bus addresses that the IOMMU accepts, and which of them are taken.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

/// Addresses below this stay unmapped, so that a stray small pointer faults.
const LOWEST: u64 = 1 << 24;

/// Free addresses, as the end of each run by its start.
pub(super) struct IovaSpace(BTreeMap<u64, u64>);

impl IovaSpace {
    pub(super) fn new(valid: impl IntoIterator<Item = RangeInclusive<u64>>) -> Self {
        let runs = valid
            .into_iter()
            .map(|range| (LOWEST.max(*range.start()), range.end().saturating_add(1)));
        Self(runs.filter(|(start, end)| start < end).collect())
    }

    /// Takes the lowest `length` addresses that start `phase` past a multiple of `align`, a power of two.
    pub(super) fn take(&mut self, length: u64, align: u64, phase: u64) -> Option<u64> {
        let (start, end, first) = self.0.iter().find_map(|(&start, &end)| {
            let first = start.checked_add(phase.wrapping_sub(start) & (align - 1))?;
            (first.checked_add(length)? <= end).then_some((start, end, first))
        })?;
        self.0.remove(&start);
        self.0.extend(
            [(start, first), (first + length, end)]
                .into_iter()
                .filter(|(start, end)| start < end),
        );
        Some(first)
    }

    pub(super) fn give_back(&mut self, first: u64, length: u64) {
        let end = self.0.remove(&(first + length)).unwrap_or(first + length);
        let before = self
            .0
            .range(..first)
            .next_back()
            .filter(|&(_, &end)| end == first);
        let start = before.map_or(first, |(&start, _)| start);
        self.0.insert(start, end);
    }
}

#[cfg(test)]
mod tests {
    use std::iter::from_fn;
    use std::vec::Vec;

    use super::*;

    #[test]
    fn no_mapping_touches_an_address_that_the_kernel_did_not_offer() {
        let intel_39_bits = [0..=0xfedf_ffff, 0xfef0_0000..=(1 << 39) - 1];
        let amd = [
            0..=0xfedf_ffff,
            0xfef0_0000..=0xfc_ffff_ffff,
            0x100_0000_0000..=0x1ff_ffff_ffff,
        ];
        for valid in [&intel_39_bits[..], &amd[..]] {
            let mut space = IovaSpace::new(valid.iter().cloned());
            for length in [3 << 30, 1 << 21, 4096] {
                let taken: Vec<_> = from_fn(|| space.take(length, 4096, 0)).collect();
                assert!(!taken.is_empty());
                for first in taken {
                    assert!(
                        valid
                            .iter()
                            .any(|run| run.contains(&first) && run.contains(&(first + length - 1)))
                    );
                }
            }
            assert!(space.0.is_empty());
        }
    }

    #[test]
    fn addresses_given_back_in_any_order_join_up_again() {
        let mut space = IovaSpace::new([0..=u64::MAX]);
        let whole = space.0.clone();
        let taken = [(); 3].map(|()| space.take(8192, 1 << 21, 4096).unwrap());
        assert!(taken.iter().all(|first| first % (1 << 21) == 4096));
        for index in [1, 2, 0] {
            space.give_back(taken[index], 8192);
        }
        assert_eq!(space.0, whole);
    }
}
