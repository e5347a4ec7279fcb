//! What queues cost in memory, known before the card is touched.

use bareverbs_hal::{Shared, Table};

use super::cq::CompletionQueue;
use super::hardware::{CqHardware, QpHardware, RingMemory};
use super::options::DEEPEST;
use super::record::QpRecord;
use super::ring::wq_table_bytes;
use super::set::{Qps, Srqs};
use super::signal::{SetSignals, Worklist};
use super::{QpOptions, SetOptions};
use crate::owned::{Number, Owned};

/// Beyond what any card or profile allows, and small enough for the sums not to overflow.
const MOST_QUEUES: u32 = 1 << 19;
pub(super) const MOST_SEGMENTS: u32 = 64;
const MOST_INLINE: u32 = 1024;

/// Memory that is taken from the platform.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Footprint {
    /// DMA memory, in whole pages because each ring starts on one.
    pub dma_bytes: usize,
    /// Table memory.
    pub table_bytes: usize,
}

impl Footprint {
    /// That of options which no card takes.
    pub(super) const IMPOSSIBLE: Self = Self {
        dma_bytes: usize::MAX,
        table_bytes: usize::MAX,
    };

    pub(super) const fn with_ring(ring_bytes: usize, table_bytes: usize) -> Self {
        Self {
            dma_bytes: RingMemory::dma_bytes(ring_bytes),
            table_bytes: table_bytes + Owned::<RingMemory>::BYTES,
        }
    }
}

impl SetOptions {
    /// What the empty set takes; its queues come on top.
    #[must_use]
    pub fn footprint(&self) -> Footprint {
        if self.qps.max(self.srqs) > MOST_QUEUES || self.requests > CompletionQueue::MOST_ENTRIES {
            return Footprint::IMPOSSIBLE;
        }
        let (qps, srqs) = (self.qps as usize, self.srqs as usize);
        let tables = Qps::bytes_for(qps)
            + Srqs::bytes_for(srqs)
            + Worklist::bytes_for(qps + srqs)
            + SetSignals::bytes_for(qps + srqs)
            + Owned::<Number>::BYTES
            + Owned::<CqHardware>::BYTES;
        Footprint::with_ring(
            CompletionQueue::shape(CompletionQueue::entries_for(self.requests)).bytes(),
            tables,
        )
    }
}

impl QpOptions {
    /// What the queue pair takes.
    #[must_use]
    pub fn footprint(&self) -> Footprint {
        if self.requests() > 2 * DEEPEST
            || self.segments > MOST_SEGMENTS
            || self.inline > MOST_INLINE
        {
            return Footprint::IMPOSSIBLE;
        }
        let plan = self.layout();
        let tables = wq_table_bytes(plan.send, plan.segments)
            + wq_table_bytes(plan.receive, plan.segments)
            + Table::<u16>::bytes_for(plan.send.entries as usize * usize::from(self.has_probes()))
            + Owned::<QpHardware>::BYTES
            + Shared::<QpRecord>::BYTES;
        Footprint::with_ring(plan.send.bytes() + plan.receive.bytes(), tables)
    }
}
