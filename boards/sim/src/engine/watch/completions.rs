//! Stores to a CQ's consumer index, and to its entries.

use zerocopy::transmute;

use super::{Part, Store, WORD, Watched};
use crate::Rule;
use crate::chip::Chip;
use crate::engine::Engine;
use crate::engine::cqe::Cqe;

/// What a released entry is overwritten with, all but its last word. The card may reuse it at once,
/// so a driver that releases an entry before reading it reads this.
const RELEASED: [u8; size_of::<Cqe>() - WORD] = [0xdb; _];

impl Engine {
    /// Drivers move entries up when they clear out a QP's.
    pub(super) fn check_cqe_store(
        &mut self,
        chip: &mut Chip,
        number: u32,
        offset: u64,
        store: Store,
    ) -> Option<()> {
        self.watch
            .note_store(Watched::Cq(number), Part::Ring, offset, store);
        let cq = self.cqs.get(number)?;
        let (unread, stride) = (cq.unread_counters(), u64::from(cq.ring.stride));
        for (offset, store) in store.pieces(offset, stride) {
            let entry = (offset / stride) as u32;
            if entry.wrapping_sub(unread.start) % cq.ring.entries >= unread.end - unread.start
                && store.changes_memory(chip)
            {
                let message = format_args!(
                    "entry {entry} of CQ {number:#x} changed while the card may write it"
                );
                chip.violate(Rule::OwnedEntryChanged, message);
            }
        }
        Some(())
    }

    pub(super) fn check_consumer_store(
        &mut self,
        chip: &mut Chip,
        number: u32,
        offset: u64,
        store: Store,
    ) -> Option<()> {
        let cq = self.cqs.get(number)?;
        let (_, index) = store.effect::<WORD>(chip, store.address - offset)?;
        let (before, ring) = (cq.unread_counters(), cq.ring);
        cq.set_consumer(chip, transmute!(index));
        let after = cq.unread_counters();
        // A CQ that ignores overruns may have reused its oldest entries already.
        let first = before.start.max(before.end.saturating_sub(ring.entries));
        for counter in first..before.end - (after.end - after.start) {
            let (start, stride) = (ring.offset(counter), u64::from(ring.stride));
            if self
                .watch
                .is_unordered(Watched::Cq(number), Part::Ring, start..start + stride)
            {
                let message = format_args!(
                    "the consumer index of CQ {number:#x} may overtake a store to an entry that it releases"
                );
                chip.violate(Rule::MissingBarrier, message);
            }
            ring.write(chip, start + stride - size_of::<Cqe>() as u64, &RELEASED)
                .ok()?;
        }
        Some(())
    }
}
