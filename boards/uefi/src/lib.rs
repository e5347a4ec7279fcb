//! UEFI boot services as a platform: the card through the firmware's PCI I/O protocol.

#![no_std]

mod block_io;
mod events;
mod machine;
mod path;
mod pci_io;
mod stick;

use core::alloc::Layout;
use core::ffi::c_void;
use core::ptr::NonNull;
use core::time::Duration;

use bareverbs_hal::{
    BarIndex, BarUse, CoherentBus, DmaAccess, DmaArena, DmaBlock, DmaKind, Error, Instant,
    PciAddress, Pinned, Platform, TableBlock, TableMemory, TableOwner,
};
use r_efi::protocols::pci_io::{
    ATTRIBUTE_BUS_MASTER, ATTRIBUTE_MEMORY, ATTRIBUTE_OPERATION_DISABLE,
    ATTRIBUTE_OPERATION_ENABLE, ATTRIBUTE_OPERATION_GET, ATTRIBUTE_OPERATION_SET,
};
use uefi::boot::{
    self, AllocateType, EventType, MemoryType, PAGE_SIZE, ScopedProtocol, SearchType, Tpl,
};
use uefi::{Event, Handle};

pub use crate::block_io::{Blocks, Geometry, publish};
pub use crate::events::resident;
use crate::events::{Hook, is_exiting};
use crate::machine::Clock;
pub use crate::path::load;
pub use crate::pci_io::Registers;
use crate::pci_io::{CommonBuffer, PciIo, PciIoProtocol};
pub use crate::stick::{Stick, TextFile};

const NAP: Duration = Duration::from_micros(20);

/// Where the first function with `wanted` vendor and device IDs sits, and its handle.
pub fn find(wanted: fn(u16, u16) -> bool) -> Option<(PciAddress, Handle)> {
    let handles = boot::locate_handle_buffer(SearchType::from_proto::<PciIoProtocol>()).ok()?;
    handles.iter().find_map(|&handle| {
        let mut protocol = path::peek(handle).ok()?;
        let io = PciIo::new(&mut protocol);
        let ids = io.read_config(0)?;
        wanted(ids as u16, (ids >> u16::BITS) as u16).then_some((io.address()?, handle))
    })
}

/// One PCI function. Dropping it leaves the function as the firmware had it.
///
/// If boot services end first, the function loses the bus, since the operating system reuses its
/// memory. To hand a card over in good order, shut it down in the `exit` of [`resident`].
pub struct Uefi {
    io: PciIo,
    _at_exit: Hook,
    _claim: ScopedProtocol<PciIoProtocol>,
    attributes: u64,
    buffer: CommonBuffer,
    arena: DmaArena,
    clock: Clock,
}

// SAFETY: boot services run on one core only.
unsafe impl Send for Uefi {}

impl Uefi {
    /// Takes the function from any driver that has it, such as the card's boot ROM, and sets
    /// `dma_bytes` aside for it.
    pub fn open(handle: Handle, dma_bytes: usize) -> Result<Self, &'static str> {
        let mut claim = boot::open_protocol_exclusive(handle)
            .map_err(|_| "the firmware's driver will not give the card up")?;
        let io = PciIo::new(&mut claim);
        // SAFETY: the protocol is ours alone.
        let attributes = unsafe { io.attributes(ATTRIBUTE_OPERATION_GET, 0) }
            .ok_or("the firmware cannot tell the card's state")?;
        // Later than the `exit` of `resident`, which needs the bus.
        let (ending, level) = (EventType::SIGNAL_EXIT_BOOT_SERVICES, Tpl::CALLBACK);
        let function =
            NonNull::new(io.0.cast()).ok_or("the firmware has no protocol for the card")?;
        // SAFETY: the hook is dropped before the claim.
        let at_exit = unsafe { Hook::new(ending, level, take_bus_away, function) }
            .map_err(|_| "the firmware will not tell when boot services end")?;
        let buffer = io
            .common_buffer(dma_bytes.next_multiple_of(PAGE_SIZE))
            .ok_or("the firmware cannot provide the DMA memory")?;
        // SAFETY: the buffer is new, and is freed only once the arena is empty.
        let arena = unsafe { DmaArena::from_raw(buffer.memory, buffer.bus) };
        let platform = Self {
            io,
            _at_exit: at_exit,
            _claim: claim,
            attributes,
            buffer,
            arena,
            clock: Clock::calibrate(),
        };
        // SAFETY: the protocol is ours alone.
        unsafe {
            io.attributes(
                ATTRIBUTE_OPERATION_ENABLE,
                ATTRIBUTE_MEMORY | ATTRIBUTE_BUS_MASTER,
            )
        }
        .ok_or("the firmware cannot enable the card")?;
        // The bridges now forward DMA. A card that was left running must not use that until the
        // driver has reset it.
        io.stop_dma()
            .ok_or("the card's configuration space is out of reach")?;
        Ok(platform)
    }
}

/// # Safety
///
/// `function` is the protocol of a function that is ours.
unsafe extern "efiapi" fn take_bus_away(_: Event, function: Option<NonNull<c_void>>) {
    if let Some(function) = function {
        PciIo(function.as_ptr().cast()).stop_dma();
    }
}

impl Drop for Uefi {
    fn drop(&mut self) {
        // SAFETY: the protocol is ours alone, and an empty arena has no block that is in use.
        unsafe {
            if self.arena.used() == 0 {
                self.io.attributes(ATTRIBUTE_OPERATION_SET, self.attributes);
                self.io.free(&self.buffer);
            } else {
                // The next operating system reuses even leaked memory, so the card must lose it.
                self.io
                    .attributes(ATTRIBUTE_OPERATION_DISABLE, ATTRIBUTE_BUS_MASTER);
            }
        }
    }
}

struct Pages;

impl TableOwner for Pages {
    unsafe fn release(&self, memory: NonNull<u8>, layout: Layout) {
        if !is_exiting() {
            // SAFETY: the caller's promise.
            unsafe { boot::free_pages(memory, layout.size().div_ceil(PAGE_SIZE)) }.ok();
        }
    }
}

// SAFETY: whole pages fit any layout that is aligned to a page at most.
unsafe impl TableMemory for Uefi {
    fn allocate_table(&mut self, layout: Layout) -> Result<TableBlock, Error> {
        let refusal = Error::OutOfTableMemory {
            needed: layout.size(),
        };
        if layout.align() > PAGE_SIZE || is_exiting() {
            return Err(refusal);
        }
        let pages = layout.size().div_ceil(PAGE_SIZE);
        let memory = boot::allocate_pages(AllocateType::AnyPages, MemoryType::LOADER_DATA, pages)
            .map_err(|_| refusal)?;
        // SAFETY: fresh pages, which `Pages` frees.
        Ok(unsafe { TableBlock::new(memory, &Pages) })
    }
}

// SAFETY: blocks come from an arena over a common buffer, which is coherent by definition and
// leaks while a block is out. The protocol outlives the application.
unsafe impl Platform for Uefi {
    type Bar = Registers;
    type Bus = CoherentBus;

    fn read_config(&mut self, offset: u16) -> Result<u32, Error> {
        self.io
            .read_config(offset)
            .ok_or(Error::ConfigSpace { offset })
    }

    unsafe fn write_config(&mut self, offset: u16, value: u32) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.io.write_config(offset, value) }.ok_or(Error::ConfigSpace { offset })
    }

    fn bar_size(&mut self, bar: BarIndex) -> Result<u64, Error> {
        self.io
            .find_bar(bar)
            .map(|(_, size)| size)
            .ok_or(Error::Bar(bar))
    }

    fn map_bar(
        &mut self,
        bar: BarIndex,
        offset: u64,
        len: usize,
        _: BarUse,
    ) -> Result<Registers, Error> {
        let found = self
            .io
            .find_bar(bar)
            .filter(|&(_, size)| offset.saturating_add(len as u64) <= size);
        found
            .map(|(number, _)| Registers {
                io: self.io,
                number,
                start: offset,
            })
            .ok_or(Error::Bar(bar))
    }

    fn bus(&self) -> CoherentBus {
        CoherentBus
    }

    fn allocate(&mut self, layout: Layout, _: DmaKind) -> Result<DmaBlock, Error> {
        self.arena.allocate(layout)
    }

    unsafe fn free(&mut self, block: DmaBlock) {
        // SAFETY: the caller's promise.
        unsafe { self.arena.free(block) }
    }

    /// The firmware shares only memory that it allocated for the purpose: it may copy any other.
    unsafe fn pin(&mut self, memory: NonNull<[u8]>, _: DmaAccess) -> Result<Pinned, Error> {
        Err(Error::OutOfReach {
            address: memory.addr().get(),
        })
    }

    unsafe fn unpin(&mut self, _: &Pinned) -> Result<(), Error> {
        Ok(())
    }

    fn now(&self) -> Instant {
        self.clock.now()
    }

    fn pause(&mut self, until: Instant) {
        if !is_exiting() {
            boot::stall(until.since(self.now()).min(NAP));
        }
    }

    fn fill_entropy(&mut self, bytes: &mut [u8]) -> Result<(), Error> {
        if is_exiting() {
            return Err(Error::NoEntropy);
        }
        machine::fill_entropy(bytes);
        Ok(())
    }
}
