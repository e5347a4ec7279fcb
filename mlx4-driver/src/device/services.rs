//! What queues and memory need from the device: commands, numbers and translation entries.

use core::alloc::Layout;

use bareverbs_hal::{BarUse, BusAddress, Coherent, DmaBlock, DmaKind, Platform};
use zerocopy::IntoBytes;

use super::{Home, Phase};
use crate::command::{Command, CommandQueue, Purpose};
use crate::icm::{MttRange, PAGE, TableId};
use crate::registers::DOORBELL_BAR;
use crate::{Device, Error, Feature, Pending, PortNumber, Qpn, ResourceKind};

/// Large areas are aligned to this, so that the card can map them in few pieces.
const LARGE_ALIGNMENT: usize = 64 << 10;
const LARGE_AREA: usize = 1 << 20;

/// With the bit between these and that one clear, no number is the multicast one.
const QPN_TAG_BITS: u32 = (1 << 22) - 1;

/// Allocates whole, coherent pages.
pub(super) fn allocate_pages<P: Platform>(platform: &mut P, len: usize) -> Result<DmaBlock, Error> {
    let align = if len < LARGE_AREA {
        PAGE
    } else {
        LARGE_ALIGNMENT
    };
    let layout = Layout::from_size_align(len, align).map_err(|_| Error::Invalid("size"))?;
    Ok(platform.allocate(layout, DmaKind::Coherent)?)
}

impl<P: Platform> Device<P> {
    /// The card's fault, or [`Error::NotRunning`], unless it is running.
    #[doc(hidden)]
    pub fn ensure_running(&self) -> Result<(), Error> {
        match self.phase {
            Phase::Running => Ok(()),
            _ => Err(self.fault.unwrap_or(Error::NotRunning)),
        }
    }

    /// Whether the card has been shut down or reset, and told of no memory since.
    pub(crate) fn card_holds_nothing(&self) -> bool {
        !self.card_is_live
    }

    /// Succeeds if `count` firmware commands can be queued now, which lets a caller start a
    /// series of operations only if none of them will meet [`Error::Busy`].
    #[doc(hidden)]
    pub fn reserve_commands(&mut self, count: usize) -> Result<(), Error> {
        self.ensure_running()?;
        self.tables.commands.reserve(count)
    }

    /// Whether a command is queued, so that polling will make room.
    #[doc(hidden)]
    pub fn has_commands(&mut self) -> bool {
        self.tables.commands.head().is_some()
    }

    /// Queues one command.
    ///
    /// The device tracks which objects the card holds. 2RST and HW2SW of one that it does not hold
    /// succeed without reaching it; if they do reach it and fail, the card is reset.
    pub(crate) fn submit(
        &mut self,
        command: &Command<'_>,
        purpose: Purpose,
    ) -> Result<Pending<()>, Error> {
        self.reserve_commands(1)?;
        self.tables.commands.append(command, purpose);
        Ok(self.tables.commands.end_batch())
    }

    /// The queue, with room for a batch of `count` commands.
    pub(crate) fn batch(&mut self, count: usize) -> Result<&mut CommandQueue, Error> {
        self.reserve_commands(count)?;
        Ok(&mut self.tables.commands)
    }

    /// Stands for this device in handles, and compares equal only to itself.
    pub(crate) fn home(&self) -> &Home {
        &self.home
    }

    /// Takes a number of a kind from [`ResourceKind::QueuePair`] to
    /// [`ResourceKind::DoorbellPage`], whose context memory is mapped.
    ///
    /// A queue pair's number has random upper bits, so that a peer does not take it for one from
    /// before a restart. A memory key's has too: it is the MPT's key field, and the key on the wire
    /// is that rotated left by 8.
    pub(crate) fn allocate_number(&mut self, kind: ResourceKind) -> Result<u32, Error> {
        self.ensure_running()?;
        let mut random = [0u32; 2];
        if matches!(kind, ResourceKind::QueuePair | ResourceKind::MemoryKey) {
            self.platform.fill_entropy(random.as_mut_bytes())?;
        }
        let numbers = self.tables.numbers_mut(kind);
        match kind {
            ResourceKind::QueuePair => numbers.allocate(QPN_TAG_BITS, random[0]),
            ResourceKind::MemoryKey => numbers.allocate_key(random),
            _ => numbers.allocate(0, 0),
        }
    }

    pub(crate) fn allocate_qpn(&mut self, xrc_target: bool) -> Result<Qpn, Error> {
        let number = self.allocate_number(ResourceKind::QueuePair)?;
        let numbers = self.tables.numbers_mut(ResourceKind::QueuePair);
        let mark = if xrc_target { Qpn::XRC_TARGET } else { 0 };
        Ok(Qpn::new(numbers.mark(number, mark)))
    }

    /// Takes the card's own number for a port's QP0, or for its QP1.
    pub(crate) fn claim_special_qpn(&mut self, port: PortNumber, qp1: bool) -> Result<Qpn, Error> {
        self.port(port)?;
        let index = port.index() + PortNumber::ALL.len() * usize::from(qp1);
        let numbers = self.tables.numbers_mut(ResourceKind::QueuePair);
        let number = numbers.claim(index as u32).map(Qpn::new);
        number.ok_or(Error::Invalid("the port's management queues already exist"))
    }

    /// Gives back a number whose object the card does not hold.
    pub(crate) fn free_number(&mut self, kind: ResourceKind, number: u32) {
        if kind == ResourceKind::QueuePair {
            self.tables.groups.orphan(Some(Qpn::new(number)));
        }
        self.tables.numbers_mut(kind).free(number);
    }

    pub(crate) fn ensure_qpn_in_use(&self, qpn: Qpn) -> Result<(), Error> {
        match self
            .tables
            .numbers(ResourceKind::QueuePair)
            .holds(qpn.get())
        {
            true => Ok(()),
            false => Err(Error::Stale),
        }
    }

    /// A memory key's number without its tag, which is the subject of the MPT commands.
    pub(crate) fn mpt_index(&self, number: u32) -> u32 {
        self.tables
            .numbers(ResourceKind::MemoryKey)
            .untagged(number)
    }

    pub(crate) fn allocate_mtt(&mut self, entries: u32) -> Result<MttRange, Error> {
        self.ensure_running()?;
        self.tables.mtt.allocate(entries)
    }

    /// A power of two of at least `entries`, aligned to its size, as Linux gives a fast region.
    pub(crate) fn allocate_aligned_mtt(&mut self, entries: u32) -> Result<MttRange, Error> {
        self.ensure_running()?;
        let size = entries.next_power_of_two();
        self.tables.mtt.allocate_aligned(size, size)
    }

    pub(crate) fn free_mtt(&mut self, range: MttRange) {
        self.tables.mtt.free(range);
    }

    /// Points entries of `range`, from its entry `first`, at `pages`. As in Linux, this takes no
    /// command: the card reads them only after the command that names the range.
    pub(crate) fn write_mtt(
        &self,
        range: &MttRange,
        first: u32,
        pages: impl IntoIterator<Item = BusAddress>,
    ) -> Result<(), Error> {
        let len = range.len() as usize * MttRange::ENTRY_BYTES;
        let block = self.bring_up.contexts.as_ref().ok_or(Error::NotRunning)?;
        // SAFETY: the block is coherent, and outlives this call.
        let contexts = unsafe { Coherent::new(block, self.platform.bus()) };
        let table = self.bring_up.layout.offset(TableId::Mtt);
        let entries = contexts.slice(table + range.address() as usize, len);
        for (index, page) in (first..range.len()).zip(pages) {
            entries.store64(
                index as usize * MttRange::ENTRY_BYTES,
                page.0 | MttRange::PRESENT,
            );
        }
        Ok(())
    }

    /// Maps the doorbell page (UAR) `number`, and its BlueFlame page if the card has them.
    pub(crate) fn map_doorbells(&mut self, number: u32) -> Result<(P::Bar, Option<P::Bar>), Error> {
        let offset = u64::from(number) * PAGE as u64;
        let mut map = |offset, purpose| self.platform.map_bar(DOORBELL_BAR, offset, PAGE, purpose);
        let doorbells = map(offset, BarUse::Registers)?;
        let blue_flame = offset + u64::from(self.capabilities.doorbell_area_bytes);
        let has_blue_flame = self.capabilities.has(Feature::BlueFlame);
        let blue_flame = has_blue_flame.then(|| map(blue_flame, BarUse::Bursts));
        Ok((doorbells, blue_flame.transpose()?))
    }

    /// The event queue that every completion queue reports to.
    pub(crate) fn event_queue_number(&self) -> u32 {
        self.ring.number
    }
}
