//! A [`Platform`] for a Linux process: a device bound to vfio-pci, behind an IOMMU.

mod bar;
mod express;
mod host;
mod iommu;
mod iova;
mod mapping;
mod msix;
mod open_error;
mod pool;
mod preflight;
mod refusal;

use std::alloc::Layout;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;
use std::{thread, time};

use vfio_bindings::bindings::vfio::{VFIO_BASE, VFIO_PCI_CONFIG_REGION_INDEX, VFIO_TYPE};
use vfio_ioctls::{VfioContainer, VfioDevice};
use vmm_sys_util::ioctl::ioctl;

use self::bar::MappedBar;
pub use self::bar::VfioBar;
use self::express::Sizes;
pub use self::host::{Function, Host};
use self::iommu::Iommu;
use self::mapping::Mapping;
use self::msix::Vectors;
pub use self::open_error::OpenError;
use self::pool::Pool;
pub use self::preflight::Obstacle;
use crate::pci_config::{BARS, BUS_MASTER, COMMAND, COMMAND_BITS, DECODE_MEMORY};
use crate::{
    BarIndex, BarUse, CoherentBus, DmaAccess, DmaBlock, DmaKind, Error, Heap, Instant, Notifier,
    PciAddress, Pinned, Platform, TableBlock, TableMemory,
};

/// vfio-ioctls has a `reset`, but it hides failure.
const RESET_DEVICE: libc::c_ulong =
    (VFIO_TYPE as libc::c_ulong) << 8 | (VFIO_BASE + 11) as libc::c_ulong;
/// Up to this size, `getrandom` is never cut short.
const ENTROPY_AT_ONCE: usize = 256;
/// How long a blocking call sleeps between polls.
const NAP: Duration = Duration::from_micros(50);

/// One PCI function, opened through VFIO.
///
/// If the process dies, the kernel stops the card's DMA before it frees the memory.
pub struct Vfio {
    pool: Pool,
    iommu: Iommu,
    bars: [Option<Arc<MappedBar>>; BARS],
    vectors: Vectors,
    /// The host's choice, which configuration space shows whatever the card has.
    sizes: Sizes,
    /// Whether the card has been seen to have reset itself, and so to have lost them.
    has_lost_sizes: bool,
    /// The device's descriptor, since the library's own reads and writes hide failure. It must
    /// close before `device` does.
    file: File,
    device: Arc<VfioDevice>,
    epoch: time::Instant,
}

impl Vfio {
    /// Opens the device at `address`, and locks `dma_bytes` for it in one
    /// mapping, in huge pages where there are some. More is mapped later if it is needed.
    pub fn open(address: PciAddress, dma_bytes: usize) -> Result<Self, OpenError> {
        let host = Host::default();
        let obstacles = host.obstacles(address, dma_bytes);
        if !obstacles.is_empty() {
            return Err(OpenError::Obstacles(obstacles));
        }
        let container = Arc::new(VfioContainer::new(None).map_err(OpenError::from_vfio)?);
        let device = VfioDevice::new(&host.function_path(address), container.clone(), true)
            .map_err(OpenError::from_vfio)?;
        let kernel = |step| {
            move |cause: io::Error| OpenError::Kernel {
                step,
                cause: cause.into(),
            }
        };
        // SAFETY: `device` keeps the descriptor open.
        let descriptor = unsafe { BorrowedFd::borrow_raw(device.as_raw_fd()) };
        let epoch = time::Instant::now();
        let mut vfio = Self {
            pool: Pool::default(),
            iommu: Iommu::new(container).map_err(kernel("learn the IOMMU's address ranges"))?,
            bars: Default::default(),
            vectors: Vectors::new(epoch),
            sizes: Sizes::AFTER_RESET,
            has_lost_sizes: false,
            file: descriptor
                .try_clone_to_owned()
                .map_err(kernel("duplicate the device's descriptor"))?
                .into(),
            device: Arc::new(device),
            epoch,
        };
        let command = vfio.read_config(COMMAND)? & COMMAND_BITS;
        // A card that a killed program left running still has addresses that we are about to map.
        // The driver makes it a bus master again once it has reset it.
        // SAFETY: this starts no DMA.
        unsafe { vfio.write_config(COMMAND, command & !BUS_MASTER | DECODE_MEMORY)? };
        vfio.has_lost_sizes = false;
        vfio.sizes = Sizes::read(|offset| vfio.read_config(offset))?;
        vfio.pool.grow(&mut vfio.iommu, dma_bytes)?;
        Ok(vfio)
    }

    /// Has the kernel reset the function or its bus, for a card that ignores its own reset
    /// register. Fails where the slot offers no such reset.
    pub fn reset(&mut self) -> io::Result<()> {
        // SAFETY: the request takes no argument.
        match unsafe { ioctl(&self.file, RESET_DEVICE as _) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// The command register is the card's own, and only a reset turns decoding off.
    fn read_command(&mut self) -> Result<u32, Error> {
        let command = self.read_config(COMMAND)?;
        self.has_lost_sizes |= command & DECODE_MEMORY == 0;
        Ok(command)
    }

    fn config_offset(&self, offset: u16) -> u64 {
        self.device.get_region_offset(VFIO_PCI_CONFIG_REGION_INDEX) + u64::from(offset)
    }
}

impl Drop for Vfio {
    fn drop(&mut self) {
        self.pool.release(&mut self.iommu);
    }
}

// SAFETY: the heap's own promise.
unsafe impl TableMemory for Vfio {
    fn allocate_table(&mut self, layout: Layout) -> Result<TableBlock, Error> {
        Heap.allocate_table(layout)
    }
}

// SAFETY: blocks come zeroed from arenas over one IOMMU mapping each, which leak while a block is
// out. Windows keep their mapping. The kernel offers VFIO only where DMA is coherent with caches.
unsafe impl Platform for Vfio {
    type Bar = VfioBar;
    type Bus = CoherentBus;

    const INTERRUPTS: bool = true;

    fn read_config(&mut self, offset: u16) -> Result<u32, Error> {
        let mut word = [0; 4];
        self.file
            .read_exact_at(&mut word, self.config_offset(offset))
            .map_err(|_| Error::ConfigSpace { offset })?;
        Ok(u32::from_le_bytes(word))
    }

    unsafe fn write_config(&mut self, offset: u16, value: u32) -> Result<(), Error> {
        if offset == COMMAND {
            self.read_command()?;
        }
        self.file
            .write_all_at(&value.to_le_bytes(), self.config_offset(offset))
            .map_err(|_| Error::ConfigSpace { offset })
    }

    fn reset_function(&mut self) -> Result<bool, Error> {
        // Where it loses nothing, the card's own reset is the one that Linux's driver has proven.
        if self.sizes == Sizes::AFTER_RESET || self.read_command()? == u32::MAX {
            return Ok(false);
        }
        let bytes = self.sizes.payload;
        // A read request of the wrong size only costs speed.
        let matters = bytes != Sizes::AFTER_RESET.payload;
        match self.reset() {
            // The kernel has saved and restored the wrong size.
            Ok(()) if matters && self.has_lost_sizes => Err(Error::PayloadSizeLost { bytes }),
            Ok(()) => Ok(true),
            Err(cause) if matters => Err(Error::NoKernelReset {
                bytes,
                errno: cause.raw_os_error().unwrap_or_default(),
            }),
            Err(_) => Ok(false),
        }
    }

    fn bar_size(&mut self, bar: BarIndex) -> Result<u64, Error> {
        let size = self.device.get_region_size(bar.0.into());
        if usize::from(bar.0) < BARS && size > 0 {
            Ok(size)
        } else {
            Err(Error::Bar(bar))
        }
    }

    fn map_bar(
        &mut self,
        bar: BarIndex,
        offset: u64,
        len: usize,
        _: BarUse,
    ) -> Result<VfioBar, Error> {
        let size = self
            .bar_size(bar)?
            .try_into()
            .map_err(|_| Error::Bar(bar))?;
        let mapped = match &mut self.bars[usize::from(bar.0)] {
            Some(mapped) => mapped,
            unmapped => {
                let start = self.device.get_region_offset(bar.0.into());
                let mapping =
                    Mapping::shared(&self.file, start, size).map_err(|_| Error::Bar(bar))?;
                unmapped.insert(Arc::new(MappedBar {
                    mapping,
                    _device: Arc::clone(&self.device),
                }))
            }
        };
        VfioBar::new(mapped, offset, len).ok_or(Error::Bar(bar))
    }

    fn bus(&self) -> CoherentBus {
        CoherentBus
    }

    fn allocate(&mut self, layout: Layout, _: DmaKind) -> Result<DmaBlock, Error> {
        self.pool.allocate(&mut self.iommu, layout)
    }

    unsafe fn free(&mut self, block: DmaBlock) {
        // SAFETY: the caller's promise.
        unsafe { self.pool.free(&mut self.iommu, block) }
    }

    unsafe fn pin(&mut self, memory: NonNull<[u8]>, access: DmaAccess) -> Result<Pinned, Error> {
        // SAFETY: the caller offers this memory to the card, whose own tables confine it to the
        // exact bytes.
        Ok(Pinned::new(memory, unsafe {
            self.iommu.map(memory, access)?
        }))
    }

    unsafe fn unpin(&mut self, pinned: &Pinned) -> Result<(), Error> {
        self.iommu.unmap(pinned.memory(), pinned.bus())
    }

    fn now(&self) -> Instant {
        Instant::ZERO + self.epoch.elapsed()
    }

    fn pause(&mut self, until: Instant) {
        thread::sleep(until.since(self.now()).min(NAP));
    }

    fn fill_entropy(&mut self, bytes: &mut [u8]) -> Result<(), Error> {
        for chunk in bytes.chunks_mut(ENTROPY_AT_ONCE) {
            // SAFETY: the kernel writes at most the chunk.
            if unsafe { libc::getrandom(chunk.as_mut_ptr().cast(), chunk.len(), 0) }
                != chunk.len() as isize
            {
                return Err(Error::NoEntropy);
            }
        }
        Ok(())
    }

    fn notifier(&mut self, vector: u16) -> Result<Notifier, Error> {
        self.vectors.notifier(vector)
    }

    fn enable_msix(&mut self, vectors: u16) -> Result<u16, Error> {
        self.vectors.enable(&self.file, vectors)
    }

    fn disable_msix(&mut self) {
        Vectors::disable(&self.file);
    }
}
