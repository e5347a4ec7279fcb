//! The HAL's platform contract, met by a simulated card.

use std::alloc::{self, Layout};
use std::fmt;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};

use bareverbs_hal::{
    BarIndex, BarUse, BusAddress, DmaAccess, DmaBlock, DmaKind, Error, Instant, Notifier, Pinned,
    Platform, TableBlock, TableMemory, TableOwner,
};

use super::access::{SimBar, SimBus};
use super::interrupts::{self, Line};
use super::machine::{Boot, memory};
use super::turns::Cause;
use crate::Rule;
use crate::card::config::{CONFIG_BYTES, MSIX_CONTROL, MSIX_ENABLE};

const WINDOW_ALIGNMENT: u64 = 4096;
const MOST_VECTORS: u16 = 64;

/// Counts the table memory of one boot. The HAL needs it to live for ever.
#[derive(Default)]
pub(super) struct TableLedger(AtomicUsize);

impl TableLedger {
    pub(super) fn bytes(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

impl TableOwner for TableLedger {
    unsafe fn release(&self, memory: NonNull<u8>, layout: Layout) {
        self.0.fetch_sub(layout.size(), Ordering::Relaxed);
        // SAFETY: `allocate_table` took it from the global allocator with this layout.
        unsafe { alloc::dealloc(memory.as_ptr(), layout) }
    }
}

/// A simulated card as the driver sees it, from [`SimCard::platform`](crate::SimCard::platform).
///
/// `COHERENT` says whether the host's caches are coherent with the card.
pub struct SimPlatform<const COHERENT: bool = true> {
    pub(super) boot: Boot,
}

impl<const COHERENT: bool> SimPlatform<COHERENT> {
    fn take_back(&self, block: NonNull<[u8]>, bus: BusAddress, allocated: bool) {
        self.boot.with(|card, _| {
            // SAFETY: only `free` passes `allocated`, and its caller is done with the block.
            match unsafe { memory(card).take_back(block, bus, allocated) } {
                Some(runs) => runs
                    .into_iter()
                    .for_each(|run| card.host_unmapped(run.start, run.end - run.start)),
                None => card.chip.violate(
                    Rule::PlatformMisuse,
                    format_args!(
                        "the {} bytes given back at bus address {bus} were not handed out so",
                        block.len()
                    ),
                ),
            }
        });
    }

    fn route(&self, vectors: u16) {
        let control = if vectors == 0 { 0 } else { MSIX_ENABLE };
        self.boot.with(|card, machine| {
            // A host's own bookkeeping tells it that there is nothing to turn off.
            if std::mem::replace(&mut machine.vectors.routed, vectors) != 0 || vectors != 0 {
                card.config_write(MSIX_CONTROL, &control.to_le_bytes());
            }
        });
    }
}

impl<const COHERENT: bool> fmt::Debug for SimPlatform<COHERENT> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SimPlatform").finish_non_exhaustive()
    }
}

fn check_config(offset: u16) -> Result<(), Error> {
    let valid = usize::from(offset) < CONFIG_BYTES && offset.is_multiple_of(4);
    valid.then_some(()).ok_or(Error::ConfigSpace { offset })
}

// SAFETY: blocks come from the global allocator with the layout asked for.
unsafe impl<const COHERENT: bool> TableMemory for SimPlatform<COHERENT> {
    fn allocate_table(&mut self, layout: Layout) -> Result<TableBlock, Error> {
        let refusal = Error::OutOfTableMemory {
            needed: layout.size(),
        };
        let ledger = self
            .boot
            .with(|_, machine| machine.grants_allocation().then_some(machine.tables));
        let ledger = ledger
            .flatten()
            .filter(|_| layout.size() > 0)
            .ok_or(refusal)?;
        // SAFETY: the size is not zero.
        let memory = NonNull::new(unsafe { alloc::alloc(layout) }).ok_or(refusal)?;
        ledger.0.fetch_add(layout.size(), Ordering::Relaxed);
        // SAFETY: the block is new, and the ledger frees it with the same layout.
        Ok(unsafe { TableBlock::new(memory, ledger) })
    }
}

// SAFETY: each block is a fresh zeroed mapping that only `free` unmaps; `Memory` translates bus
// addresses to the same bytes; a `SimBar` keeps the simulation alive. A `Breach` spoils what the
// card sees, but the card never reaches memory that was not lent to it.
unsafe impl<const COHERENT: bool> Platform for SimPlatform<COHERENT> {
    type Bar = SimBar;
    type Bus = SimBus<COHERENT>;

    const INTERRUPTS: bool = true;

    fn read_config(&mut self, offset: u16) -> Result<u32, Error> {
        check_config(offset)?;
        let mut word = [u8::MAX; 4];
        self.boot
            .with(|card, _| card.config_read(offset, &mut word));
        Ok(u32::from_le_bytes(word))
    }

    unsafe fn write_config(&mut self, offset: u16, value: u32) -> Result<(), Error> {
        check_config(offset)?;
        self.boot
            .with(|card, _| card.config_write(offset, &value.to_le_bytes()));
        Ok(())
    }

    fn bar_size(&mut self, bar: BarIndex) -> Result<u64, Error> {
        self.boot.bar_bytes(bar.0).ok_or(Error::Bar(bar))
    }

    fn map_bar(
        &mut self,
        bar: BarIndex,
        offset: u64,
        len: usize,
        purpose: BarUse,
    ) -> Result<SimBar, Error> {
        let (size, end) = (self.bar_size(bar)?, offset.saturating_add(len as u64));
        let aligned = (offset | end).is_multiple_of(WINDOW_ALIGNMENT);
        let granted = self.boot.with(|_, machine| machine.grants_allocation()) == Some(true);
        if !aligned || end > size || !granted {
            return Err(Error::Bar(bar));
        }
        Ok(SimBar::new(self.boot.clone(), bar.0, offset..end, purpose))
    }

    fn bus(&self) -> SimBus<COHERENT> {
        SimBus {
            boot: self.boot.clone(),
        }
    }

    fn allocate(&mut self, layout: Layout, kind: DmaKind) -> Result<DmaBlock, Error> {
        let block = self.boot.with(|card, machine| {
            machine
                .grants_allocation()
                .then(|| memory(card).allocate(layout, kind))
        });
        block.flatten().unwrap_or(Err(Error::OutOfDmaMemory {
            needed: layout.size(),
            available: 0,
        }))
    }

    unsafe fn free(&mut self, block: DmaBlock) {
        self.take_back(block.memory(), block.bus(), true);
    }

    unsafe fn pin(&mut self, range: NonNull<[u8]>, access: DmaAccess) -> Result<Pinned, Error> {
        let pinned = self.boot.with(|card, machine| {
            // SAFETY: the caller keeps the range mapped until `unpin`.
            machine
                .grants_allocation()
                .then(|| unsafe { memory(card).pin(range, access) })
        });
        pinned.flatten().unwrap_or(Err(Error::OutOfReach {
            address: range.addr().get(),
        }))
    }

    unsafe fn unpin(&mut self, pinned: &Pinned) -> Result<(), Error> {
        self.take_back(pinned.memory(), pinned.bus(), false);
        Ok(())
    }

    fn bus_run(&self, pinned: &Pinned, offset: usize) -> (BusAddress, usize) {
        let run = self
            .boot
            .with(|card, _| memory(card).bus_run(pinned, offset));
        run.flatten()
            .unwrap_or((pinned.bus().offset(offset), pinned.len() - offset))
    }

    fn now(&self) -> Instant {
        self.boot.shared().now()
    }

    fn pause(&mut self, until: Instant) {
        self.boot
            .shared()
            .pause(until, Cause::Card(self.boot.machine()));
    }

    fn fill_entropy(&mut self, bytes: &mut [u8]) -> Result<(), Error> {
        let filled = self
            .boot
            .with(|_, machine| bytes.fill_with(|| machine.entropy.next_u64() as u8));
        filled.ok_or(Error::NoEntropy)
    }

    fn notifier(&mut self, vector: u16) -> Result<Notifier, Error> {
        let shared = self.boot.shared();
        let new = || Line::new(shared, self.boot.machine());
        let line = self.boot.with(|_, machine| {
            machine
                .vectors
                .lines
                .entry(vector)
                .or_insert_with(new)
                .clone()
        });
        Ok(interrupts::notifier(shared, line.unwrap_or_else(new)))
    }

    fn enable_msix(&mut self, vectors: u16) -> Result<u16, Error> {
        let offered = self.boot.with(|card, _| card.chip.profile.pci.msix_vectors);
        let offered = offered.filter(|_| self.boot.host().interrupts);
        let routed = vectors
            .min(offered.ok_or(Error::NoInterrupts)?)
            .clamp(1, MOST_VECTORS);
        for vector in 0..routed {
            self.notifier(vector)?;
        }
        self.route(routed);
        Ok(routed)
    }

    fn disable_msix(&mut self) {
        self.route(0);
    }
}
