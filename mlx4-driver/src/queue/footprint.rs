//! What queues cost in memory, known before the card is touched.

use bareverbs_hal::{Shared, Table};

use super::set::{Qps, Remains, Srqs};
use super::{QpOptions, SetOptions};
use crate::Buffer;
use crate::hw::PAGE;
use crate::owned::{Number, Owned};
use crate::verbs::cqe::CqRing;
use crate::verbs::hardware::{CqHardware, EqHardware, RingMemory, WqHardware};
use crate::verbs::options::DEEPEST;
use crate::verbs::record::QpRecord;
use crate::verbs::ring::Wq;
use crate::verbs::signal::{CqSignals, QueueSignal};
use crate::verbs::worklist::Worklist;
use crate::verbs::wqe::{CHUNK, UNIT};

/// Beyond what any card or profile allows, and small enough for the sums not to overflow.
const MOST_QUEUES: u32 = 1 << 19;
const MOST_SEGMENTS: u32 = 64;
const MOST_INLINE: u32 = 1024;

/// A set's view of its own EQ, with room for a platform's window and bus.
const OWN_EQ_BYTES: usize = Shared::<[u64; 20]>::BYTES;

/// The table memory of a QP or an SRQ, apart from its requests.
const WORK_QUEUE_BYTES: usize = Owned::<WqHardware>::BYTES + Shared::<QueueSignal>::BYTES;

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
    const IMPOSSIBLE: Self = Self {
        dma_bytes: usize::MAX,
        table_bytes: usize::MAX,
    };

    const fn with_ring(ring_bytes: usize, table_bytes: usize) -> Self {
        Self {
            dma_bytes: RingMemory::dma_bytes(ring_bytes),
            table_bytes,
        }
    }
}

impl SetOptions {
    /// What the empty set takes; its queues come on top.
    #[must_use]
    pub fn footprint(&self) -> Footprint {
        if self.qps.max(self.srqs) > MOST_QUEUES || self.requests > CqRing::MOST_ENTRIES {
            return Footprint::IMPOSSIBLE;
        }
        let (qps, srqs) = (self.qps as usize, self.srqs as usize);
        let tables = Qps::bytes_for(qps)
            + Srqs::bytes_for(srqs)
            + Worklist::bytes_for(qps + srqs)
            + CqSignals::bytes_for(qps + srqs)
            + Owned::<Number>::BYTES
            + Owned::<RingMemory>::BYTES
            + Owned::<CqHardware<Remains>>::BYTES;
        let cq = CqRing::shape(CqRing::entries_for(self.requests)).bytes();
        let mut footprint = Footprint::with_ring(cq, tables);
        if self.own_interrupt {
            let tables = Owned::<EqHardware>::BYTES + Owned::<RingMemory>::BYTES + OWN_EQ_BYTES;
            let eq = Footprint::with_ring(PAGE, tables);
            footprint.dma_bytes += eq.dma_bytes;
            footprint.table_bytes += eq.table_bytes;
        }
        footprint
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
        let tables = Wq::<CHUNK, Buffer>::table_bytes(plan.send, plan.send_depth, self.max_sge())
            + Wq::<UNIT, Buffer>::table_bytes(plan.receive, plan.receive_depth, self.max_sge())
            + Table::<u16>::bytes_for(plan.send_places() * usize::from(self.has_probes()))
            + WORK_QUEUE_BYTES
            + Shared::<QpRecord>::BYTES;
        Footprint::with_ring(plan.send.bytes() + plan.receive.bytes(), tables)
    }
}

#[cfg(feature = "srq")]
impl super::SrqOptions {
    /// What the queue takes.
    #[must_use]
    pub fn footprint(&self) -> Footprint {
        if self.depth > DEEPEST || self.segments > MOST_SEGMENTS {
            return Footprint::IMPOSSIBLE;
        }
        let shape = crate::verbs::srq::SharedRing::shape(self.depth, self.segments);
        let tables = Wq::<UNIT, Buffer>::table_bytes(shape, self.depth, self.segments)
            + Table::<Option<u16>>::bytes_for(shape.entries as usize)
            + WORK_QUEUE_BYTES;
        Footprint::with_ring(shape.bytes(), tables)
    }
}
