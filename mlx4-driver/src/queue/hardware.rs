//! What each queue takes from its device.
//!
//! Each of these holds whatever the card needs to outlive it, so that dropping handles in any
//! order destroys queue pairs before their completion queue, and that before its memory.

use core::fmt;
use core::ptr::NonNull;

use bareverbs_hal::{DmaBlock, Shared};
use zerocopy::big_endian::U64;

use super::WITH_SRQ;
use super::context::{MttBase, MttHigh};
use super::ring::{DoorbellRecord, Ring, Shape};
use super::signal::SetSignals;
use crate::hw::PAGE;
use crate::icm::MttRange;
use crate::memory::Pd;
use crate::owned::{DmaMemory, Number, Owned, Resource};
use crate::{CqNumber, Qpn, ResourceKind, SrqNumber};

/// A doorbell record has a cache line to itself.
const RECORD: usize = 64;

/// A ring that the card can translate, followed by its doorbell record.
pub(crate) struct RingMemory {
    pub(crate) block: DmaBlock,
    pub(crate) pages: MttRange,
}

impl RingMemory {
    pub(crate) const fn block_len(ring_bytes: usize) -> usize {
        ring_bytes.next_multiple_of(RECORD) + RECORD
    }

    pub(crate) const fn dma_bytes(ring_bytes: usize) -> usize {
        Self::block_len(ring_bytes).next_multiple_of(PAGE)
    }

    fn record_offset(&self) -> usize {
        self.block.len() - RECORD
    }

    /// # Safety
    ///
    /// The result is used only while this is alive.
    pub(crate) unsafe fn ring<const MIN: usize>(&self, offset: usize, shape: Shape) -> Ring<MIN> {
        let memory = NonNull::slice_from_raw_parts(self.block.cpu(), self.block.len());
        // SAFETY: the block is mapped while this is alive, and only rings point into it.
        unsafe { Ring::new(memory, offset, shape) }
    }

    /// # Safety
    ///
    /// As for [`ring`](Self::ring).
    pub(crate) unsafe fn record(&self) -> DoorbellRecord {
        // SAFETY: the result is used only while this is alive.
        unsafe { self.ring(self.record_offset(), DoorbellRecord::SHAPE) }
    }

    pub(crate) fn record_address(&self) -> U64 {
        self.block.bus().offset(self.record_offset()).0.into()
    }

    pub(crate) fn translation(&self) -> MttBase {
        let address = self.pages.address();
        MttBase {
            high: MttHigh::new().with_mtt_base_addr_h((address >> u32::BITS) as u8),
            mtt_base_addr_l: (address as u32).into(),
        }
    }
}

impl Resource for RingMemory {
    fn into_memory(self) -> (Option<MttRange>, DmaMemory) {
        (Some(self.pages), DmaMemory::Allocated(self.block))
    }
}

/// The shared receive queues that an XRC target may deliver to. It lives as long as they do.
#[derive(Clone)]
pub struct XrcDomain(pub(crate) Owned<Number>);

impl fmt::Debug for XrcDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("XrcDomain").field(&self.0.1).finish()
    }
}

pub(crate) struct CqHardware {
    pub(crate) number: CqNumber,
    /// The first ring, whose doorbell record serves its successors too.
    pub(crate) ring: Owned<RingMemory>,
    /// Holds the buffers of a dropped set.
    pub(crate) signals: Shared<SetSignals>,
}

impl Resource for CqHardware {
    fn number(&self) -> Option<Number> {
        Some(Number(ResourceKind::CompletionQueue, self.number.get()))
    }
}

/// What a QP and an SRQ have alike: a ring, and the objects that must outlive it.
pub(crate) struct WorkQueue {
    pub(crate) ring: Owned<RingMemory>,
    pub(crate) pd: Pd,
    pub(crate) _cq: Owned<CqHardware>,
    pub(crate) domain: Option<XrcDomain>,
}

impl WorkQueue {
    pub(crate) fn domain_number(&self) -> u32 {
        let domain = self.domain.as_ref().filter(|_| WITH_SRQ);
        domain.map_or(0, |domain| domain.0.1)
    }
}

pub(crate) struct SrqHardware {
    pub(crate) number: SrqNumber,
    pub(crate) work_queue: WorkQueue,
}

impl Resource for SrqHardware {
    fn number(&self) -> Option<Number> {
        Some(Number(ResourceKind::SharedReceiveQueue, self.number.get()))
    }
}

pub(crate) struct QpHardware {
    pub(crate) number: Qpn,
    pub(crate) work_queue: WorkQueue,
    pub(crate) _srq: Option<Owned<SrqHardware>>,
}

impl QpHardware {
    pub(crate) fn pd(&self) -> &Pd {
        &self.work_queue.pd
    }
}

impl Resource for QpHardware {
    fn number(&self) -> Option<Number> {
        Some(Number(ResourceKind::QueuePair, self.number.get()))
    }
}
