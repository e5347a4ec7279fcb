//! What each queue takes from its device.
//!
//! Each of these holds whatever the card needs to outlive it, so that dropping handles in any
//! order destroys queue pairs before their completion queue, and that before its memory.

use core::alloc::Layout;
use core::fmt;

use bareverbs_hal::{BusAddress, DmaBlock, DmaKind, Platform, Shared};
use zerocopy::big_endian::U64;

use super::context::{Pages, Translation};
use crate::command::Opcode;
use crate::device::{Owned, Resource};
use crate::icm::{MttRange, PAGE};
use crate::memory::Pd;
use crate::queue::WITH_SRQ;
use crate::queue::ring::Spot;
use crate::queue::signal::SetSignals;
use crate::{CqNumber, Device, Error, Qpn, ResourceKind, SrqNumber};

/// A doorbell record has a cache line to itself.
const RECORD: usize = 64;

/// A ring that the card can translate, followed by its doorbell record.
pub(crate) struct RingMemory {
    block: DmaBlock,
    pages: MttRange,
}

impl RingMemory {
    const fn block_len(ring_bytes: usize) -> usize {
        ring_bytes.next_multiple_of(RECORD) + RECORD
    }

    pub(crate) const fn dma_bytes(ring_bytes: usize) -> usize {
        Self::block_len(ring_bytes).next_multiple_of(PAGE)
    }

    fn record_offset(&self) -> usize {
        self.block.len() - RECORD
    }

    /// A position in the ring, which starts on a page.
    pub(crate) fn spot(&self, offset: usize) -> Spot {
        let start = Spot(self.block.cpu());
        // SAFETY: clamped to the block.
        unsafe { start.add(offset.min(self.record_offset())) }
    }

    pub(super) fn record(&self) -> Spot {
        self.spot(self.record_offset())
    }

    pub(super) fn record_address(&self) -> U64 {
        self.block.bus().offset(self.record_offset()).0.into()
    }

    pub(super) fn translation(&self) -> Translation {
        let address = self.pages.address();
        Translation {
            pages: Pages::new().with_table_high((address >> u32::BITS) as u8),
            table_low: (address as u32).into(),
        }
    }
}

impl<P: Platform> Resource<P> for RingMemory {
    fn free_memory(&mut self, platform: &mut P) -> Result<(), Error> {
        // SAFETY: the queue that the card knew it by held it until the card let go, and the set
        // held that queue for as long as it used the ring. Nothing uses the block after this.
        unsafe { platform.free(DmaBlock::new(self.block.memory(), self.block.bus())) };
        Ok(())
    }

    fn release(self, device: &mut Device<P>) {
        device.free_mtt(self.pages);
    }
}

impl<P: Platform> Device<P> {
    pub(super) fn allocate_ring(&mut self, bytes: usize) -> Result<Owned<RingMemory>, Error> {
        let layout = Layout::from_size_align(RingMemory::block_len(bytes), PAGE);
        let layout = layout.map_err(|_| Error::Invalid("the ring is too large"))?;
        let count = bytes.div_ceil(PAGE);
        let pages = self.allocate_mtt(count as u32)?;
        let block = match self.platform.allocate(layout, DmaKind::Coherent) {
            Ok(block) => block,
            Err(error) => {
                self.free_mtt(pages);
                return Err(error.into());
            }
        };
        let first: BusAddress = block.bus();
        let ring = self.own(RingMemory { block, pages })?;
        self.write_mtt(
            &ring.pages,
            0,
            (0..count).map(|page| first.offset(page * PAGE)),
        )?;
        Ok(ring)
    }

    /// Creates an XRC domain. Domains are local to a card: a peer needs only the numbers of the
    /// shared receive queues in it.
    #[cfg(feature = "srq")]
    pub fn create_xrc_domain(&mut self) -> Result<XrcDomain, Error> {
        self.ensure_running()?;
        self.capabilities().require(crate::Feature::Xrc)?;
        self.own_number(ResourceKind::XrcDomain).map(XrcDomain)
    }

    pub(super) fn own_number(&mut self, kind: ResourceKind) -> Result<Owned<Number>, Error> {
        let number = self.allocate_number(kind)?;
        Ok(self.own(Number { kind, number })?)
    }
}

/// A number that has no context on the card.
pub(crate) struct Number {
    kind: ResourceKind,
    pub(in crate::queue) number: u32,
}

impl<P: Platform> Resource<P> for Number {
    fn release(self, device: &mut Device<P>) {
        device.free_number(self.kind, self.number);
    }
}

/// The shared receive queues that an XRC target may deliver to. It lives as long as they do.
#[derive(Clone)]
pub struct XrcDomain(pub(super) Owned<Number>);

impl fmt::Debug for XrcDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("XrcDomain").field(&self.0.number).finish()
    }
}

pub(crate) struct CqHardware {
    pub(super) number: CqNumber,
    /// The first ring, whose doorbell record serves its successors too.
    pub(super) ring: Owned<RingMemory>,
    /// Holds the buffers of a dropped set.
    pub(super) signals: Shared<SetSignals>,
}

impl<P: Platform> Resource<P> for CqHardware {
    fn closing(&self) -> Option<(Opcode, u32)> {
        Some((Opcode::Hw2SwCq, self.number.get()))
    }

    fn release(self, device: &mut Device<P>) {
        device.forget_set(self.number);
        device.free_number(ResourceKind::CompletionQueue, self.number.get());
    }
}

/// What a queue of requests depends on.
pub(super) struct Footing {
    pub(super) ring: Owned<RingMemory>,
    pub(super) pd: Pd,
    pub(super) _cq: Owned<CqHardware>,
    pub(super) domain: Option<XrcDomain>,
}

impl Footing {
    pub(super) fn domain_number(&self) -> u32 {
        let domain = self.domain.as_ref().filter(|_| WITH_SRQ);
        domain.map_or(0, |domain| domain.0.number)
    }
}

pub(crate) struct SrqHardware {
    pub(super) number: SrqNumber,
    pub(super) footing: Footing,
}

impl<P: Platform> Resource<P> for SrqHardware {
    fn closing(&self) -> Option<(Opcode, u32)> {
        Some((Opcode::Hw2SwSrq, self.number.get()))
    }

    fn release(self, device: &mut Device<P>) {
        device.srq_entry(self.number).map(Option::take);
        device.free_number(ResourceKind::SharedReceiveQueue, self.number.get());
    }
}

pub(crate) struct QpHardware {
    pub(super) number: Qpn,
    pub(super) footing: Footing,
    pub(super) _srq: Option<Owned<SrqHardware>>,
}

impl QpHardware {
    pub(in crate::queue) fn pd(&self) -> &Pd {
        &self.footing.pd
    }
}

impl<P: Platform> Resource<P> for QpHardware {
    fn closing(&self) -> Option<(Opcode, u32)> {
        Some((Opcode::ToRstQp, self.number.get()))
    }

    fn release(self, device: &mut Device<P>) {
        device.forget_qp(self.number);
        device.free_number(ResourceKind::QueuePair, self.number.get());
    }
}
