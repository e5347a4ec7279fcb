//! What each queue takes from its device.
//!
//! Each of these holds whatever the card needs to outlive it, so that dropping handles in any
//! order destroys queue pairs before their completion queue, and that before its memory.

use core::fmt;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::Release;

use bareverbs_hal::{DmaBlock, Shared};
use zerocopy::big_endian::U64;

use super::context::{MttBase, MttHigh};
use super::ring::{DoorbellRecord, Ring, Shape};
use super::signal::{CqSignals, QueueSignal};
use crate::hw::PAGE;
use crate::icm::MttRange;
use crate::memory::Pd;
use crate::owned::{DmaMemory, Number, Owned, Resource};
use crate::{CqNumber, ResourceKind};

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

impl XrcDomain {
    /// The number of a queue's domain, and a hold on it.
    pub(crate) fn hold(domain: &Option<Self>) -> (u16, Option<Owned<()>>) {
        (domain.as_ref()).map_or((0, None), |Self(it)| (it.1 as u16, Some(it.keep_alive())))
    }
}

impl fmt::Debug for XrcDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("XrcDomain").field(&self.0.1).finish()
    }
}

pub(crate) struct CqHardware<T> {
    pub(crate) number: CqNumber,
    /// The first ring, whose doorbell record serves its successors too.
    pub(crate) ring: Owned<RingMemory>,
    pub(crate) signals: Shared<CqSignals>,
    /// An EQ of its own, which must outlive it.
    pub(crate) _eq: Option<Owned<()>>,
    /// The poller's own, which lives until the card has let go of every queue that completes here.
    pub(crate) kept: T,
}

impl<T: Send + 'static> Resource for CqHardware<T> {
    fn number(&self) -> Option<Number> {
        Some(Number(ResourceKind::CompletionQueue, self.number.get()))
    }
}

/// An EQ other than the device's own.
pub(crate) struct EqHardware {
    pub(crate) number: u32,
    pub(crate) ring: Owned<RingMemory>,
}

impl Resource for EqHardware {
    fn number(&self) -> Option<Number> {
        Some(Number(ResourceKind::InterruptVector, self.number))
    }
}

/// A QP or an SRQ.
pub(crate) struct WqHardware {
    pub(crate) number: Number,
    pub(crate) ring: RingMemory,
    pub(crate) pd: Pd,
    /// Its CQs, and its SRQ or XRC domain, which must outlive it.
    pub(crate) _uses: [Option<Owned<()>>; 3],
}

impl Resource for WqHardware {
    fn number(&self) -> Option<Number> {
        Some(self.number)
    }

    fn into_memory(self) -> (Option<MttRange>, DmaMemory) {
        self.ring.into_memory()
    }
}

/// An owner's hold on a QP or an SRQ. Letting go has the device destroy it.
pub(crate) struct Hold {
    pub(crate) signal: Shared<QueueSignal>,
    pub(crate) hardware: Option<Owned<WqHardware>>,
}

impl Hold {
    pub(crate) fn release(&mut self) {
        // First, so that no command for the queue is queued behind its destruction.
        self.signal.released.store(true, Release);
        self.hardware = None;
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.release();
    }
}
