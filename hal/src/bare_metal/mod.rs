//! A [`Platform`] for firmware: a [`HostBridge`], static arenas, and a [`Board`] for the rest.
//!
//! The porting guide, `docs/porting.md`, puts these together.

mod bridge;
mod ecam;
mod enumerate;
mod msix;
#[cfg(test)]
mod tests;
mod window;

use core::alloc::Layout;
use core::ptr::NonNull;

use self::bridge::Function;
pub use self::bridge::HostBridge;
pub use self::ecam::{Ecam, EcamSpace};
pub use self::msix::{Interrupt, Msi};
pub use self::window::Window;
pub use crate::pci_config::ConfigAccess;
use crate::{
    BarIndex, BarUse, Bus, DmaAccess, DmaArena, DmaBlock, DmaKind, Error, Instant, Mmio, Notifier,
    PciAddress, Pinned, Platform, TableArena, TableBlock, TableMemory,
};

/// What only a board knows.
pub trait Board: Send + 'static {
    /// [`CoherentBus`](crate::CoherentBus), or a type with the board's cache maintenance.
    type Bus: Bus + Default;

    /// Whether it implements [`interrupt`](Self::interrupt). If not, the card is polled.
    const INTERRUPTS: bool = false;

    /// A clock that never goes back.
    fn now(&self) -> Instant;

    /// Fills `bytes` with values that a peer cannot predict and that differ between boots.
    fn fill_entropy(&mut self, bytes: &mut [u8]) -> Result<(), Error>;

    /// See [`Platform::pause`].
    fn pause(&mut self, until: Instant) {
        let _ = until;
        core::hint::spin_loop();
    }

    /// Readies the interrupt controller for the card's MSI-X `vector`, unless the board has none for
    /// it. Each call for a vector gives the same. A node needs only vector 0.
    fn interrupt(&mut self, vector: u16) -> Option<Msi> {
        let _ = vector;
        None
    }
}

/// The memory of one [`BareMetal`] platform.
pub struct Memory {
    coherent: DmaArena,
    payload: Option<DmaArena>,
    tables: TableArena,
    reach: &'static [Window],
}

impl Memory {
    /// `coherent` needs no cache maintenance; the card's own tables take about 15 MiB of it.
    pub fn new(coherent: DmaArena, tables: TableArena) -> Self {
        Self {
            coherent,
            payload: None,
            tables,
            reach: &[],
        }
    }

    /// Takes message buffers from cached memory, on a board where the coherent arena is uncached.
    pub fn with_payload(self, payload: DmaArena) -> Self {
        Self {
            payload: Some(payload),
            ..self
        }
    }

    /// Lets the program register its own memory, wherever it lies within one of `windows`.
    pub fn with_reach(self, windows: &'static [Window]) -> Self {
        Self {
            reach: windows,
            ..self
        }
    }

    /// The most DMA memory that was allocated at once, in bytes.
    pub fn peak_dma(&self) -> usize {
        self.coherent.peak() + self.payload.as_ref().map_or(0, DmaArena::peak)
    }

    /// The most table memory that was allocated at once, in bytes.
    pub fn peak_tables(&self) -> usize {
        self.tables.peak()
    }
}

/// One PCI function on a machine with no operating system.
pub struct BareMetal<B, C = EcamSpace> {
    function: Function<C>,
    memory: Memory,
    board: B,
}

impl<B: Board, C: ConfigAccess> BareMetal<B, C> {
    /// Takes the function at `address`.
    ///
    /// # Safety
    ///
    /// Nothing else uses that function. It reaches the arenas and windows of `memory` at the bus
    /// addresses they state. The coherent arena needs no cache maintenance, and the board's
    /// [`Bus`] does all that the payload arena and the windows need.
    pub unsafe fn new(
        bridge: HostBridge<C>,
        address: PciAddress,
        memory: Memory,
        board: B,
    ) -> Self {
        Self {
            // SAFETY: the caller's promise.
            function: unsafe { Function::claim(bridge, address) },
            memory,
            board,
        }
    }

    /// The platform's memory, to see how much of it was needed.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }
}

// SAFETY: the arena's own promise.
unsafe impl<B, C> TableMemory for BareMetal<B, C> {
    fn allocate_table(&mut self, layout: Layout) -> Result<TableBlock, Error> {
        self.memory.tables.allocate_table(layout)
    }
}

// SAFETY: the arenas hand out exclusive, zeroed blocks of memory that outlives the platform, at
// the bus addresses that `new` vouches for, and the bridge's windows stay mapped.
unsafe impl<B: Board, C: ConfigAccess + Send + 'static> Platform for BareMetal<B, C> {
    type Bar = Mmio;
    type Bus = B::Bus;

    const INTERRUPTS: bool = B::INTERRUPTS;

    fn read_config(&mut self, offset: u16) -> Result<u32, Error> {
        self.function.read(offset)
    }

    unsafe fn write_config(&mut self, offset: u16, value: u32) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.function.write(offset, value) }
    }

    fn bar_size(&mut self, bar: BarIndex) -> Result<u64, Error> {
        self.function.bar(bar).map(|(_, size)| size)
    }

    fn map_bar(
        &mut self,
        bar: BarIndex,
        offset: u64,
        len: usize,
        _: BarUse,
    ) -> Result<Mmio, Error> {
        self.function.map(bar, offset, len)
    }

    fn bus(&self) -> B::Bus {
        B::Bus::default()
    }

    fn allocate(&mut self, layout: Layout, kind: DmaKind) -> Result<DmaBlock, Error> {
        let bus = self.bus();
        match &mut self.memory.payload {
            Some(payload) if kind == DmaKind::Payload => {
                let unit = bus.sync_unit();
                let lines = Layout::from_size_align(
                    layout.size().next_multiple_of(unit),
                    layout.align().max(unit),
                )
                .map_err(|_| Error::OutOfDmaMemory {
                    needed: layout.size(),
                    available: 0,
                })?;
                let block = payload.allocate(lines)?;
                // SAFETY: the block is mapped. Its zeroes must not be written back over what the
                // card puts there later.
                unsafe { bus.sync_for_device(block.memory()) };
                Ok(block)
            }
            _ => self.memory.coherent.allocate(layout),
        }
    }

    unsafe fn free(&mut self, block: DmaBlock) {
        let payload = self
            .memory
            .payload
            .as_mut()
            .filter(|payload| payload.holds(&block));
        // SAFETY: the caller's promise, to the arena that holds the block.
        unsafe { payload.unwrap_or(&mut self.memory.coherent).free(block) }
    }

    unsafe fn pin(&mut self, memory: NonNull<[u8]>, access: DmaAccess) -> Result<Pinned, Error> {
        let address = memory.addr().get();
        let mut windows = self.memory.reach.iter();
        let ((bus, room), writable) = windows
            .find_map(|window| Some((window.bus_address(address)?, window.writable)))
            .ok_or(Error::OutOfReach { address })?;
        if memory.len() > room {
            Err(Error::OutOfReach {
                address: address.wrapping_add(room),
            })
        } else if access == DmaAccess::ReadWrite && !writable {
            Err(Error::ReadOnly { address })
        } else {
            Ok(Pinned::new(memory, bus))
        }
    }

    unsafe fn unpin(&mut self, _: &Pinned) -> Result<(), Error> {
        Ok(())
    }

    fn now(&self) -> Instant {
        self.board.now()
    }

    fn pause(&mut self, until: Instant) {
        self.board.pause(until);
    }

    fn fill_entropy(&mut self, bytes: &mut [u8]) -> Result<(), Error> {
        self.board.fill_entropy(bytes)
    }

    fn notifier(&mut self, vector: u16) -> Result<Notifier, Error> {
        let msi = self.board.interrupt(vector).ok_or(Error::NoInterrupts)?;
        Ok(msi.notifier)
    }

    fn enable_msix(&mut self, vectors: u16) -> Result<u16, Error> {
        let messages = (0..vectors).map_while(|vector| self.board.interrupt(vector));
        self.function.enable_msix(messages)
    }

    fn disable_msix(&mut self) {
        // A function without MSI-X has none to turn off.
        _ = self.function.disable_msix();
    }
}
