//! A PCI host bridge whose configuration space is mapped in memory.

use core::ptr::{self, NonNull};

use volatile_register::RW;

use super::Window;
use super::enumerate::Enumeration;
use crate::pci_config::{self as config, BARS, ConfigAccess, Header};
use crate::{BarIndex, Error, Mmio, PAGE, PciAddress, barrier};

const BUS_SHIFT: u32 = 20;
const DEVICE_SHIFT: u32 = 15;
const FUNCTION_SHIFT: u32 = 12;
const MOST_BUSES: usize = 256;

/// A host bridge with the enhanced configuration access mechanism (ECAM).
#[derive(Clone, Copy, Debug)]
pub struct Ecam {
    base: usize,
    buses: u16,
    low: Window,
    high: Window,
}

impl Ecam {
    /// A bridge with `len` bytes of configuration space at `base`, bus 0 first, which forwards
    /// `window` to bus addresses below 4 GiB.
    ///
    /// # Safety
    ///
    /// Both ranges are what this says, and stay mapped as device memory.
    pub const unsafe fn new(base: usize, len: usize, window: Window) -> Self {
        let buses = if len >> BUS_SHIFT < MOST_BUSES {
            len >> BUS_SHIFT
        } else {
            MOST_BUSES
        };
        Self {
            base,
            buses: buses as u16,
            low: window,
            high: Window::CLOSED,
        }
    }

    /// Adds a window for 64-bit prefetchable BARs.
    ///
    /// # Safety
    ///
    /// As [`new`](Self::new).
    pub const unsafe fn with_high_window(self, window: Window) -> Self {
        Self {
            high: window,
            ..self
        }
    }

    /// Numbers the buses behind bridges and gives each memory BAR an address. Leave this out
    /// where an earlier boot stage has done it.
    ///
    /// # Safety
    ///
    /// No device under this bridge is in use.
    pub unsafe fn enumerate(&self) {
        Enumeration {
            buses: 0..self.buses,
            low: self.low.bus_range(),
            high: self.high.bus_range(),
        }
        .run(self);
    }

    /// The functions whose vendor and device IDs are `wanted`, in address order.
    pub fn find(&self, wanted: fn(u16, u16) -> bool) -> impl Iterator<Item = PciAddress> {
        let functions = (0..self.buses).flat_map(|bus| config::functions(self, bus as u8));
        functions.filter_map(move |function| {
            let (vendor, device) = function.ids();
            wanted(vendor, device).then_some(function.address)
        })
    }

    fn register(&self, address: PciAddress, offset: u16) -> Option<&RW<u32>> {
        let inside = u16::from(address.bus()) < self.buses && is_register(offset);
        let at = self.base
            + (usize::from(address.bus()) << BUS_SHIFT
                | usize::from(address.device()) << DEVICE_SHIFT
                | usize::from(address.function()) << FUNCTION_SHIFT
                | usize::from(offset));
        // SAFETY: one register of the space that `new` vouches for.
        inside.then(|| unsafe { &*ptr::with_exposed_provenance(at) })
    }
}

fn is_register(offset: u16) -> bool {
    offset >> FUNCTION_SHIFT == 0 && offset.is_multiple_of(4)
}

// Configuration space and the BARs are different devices to the CPU, which may reorder accesses
// between them: hence the barriers.
impl ConfigAccess for Ecam {
    fn read(&self, address: PciAddress, offset: u16) -> u32 {
        barrier::full();
        self.register(address, offset)
            .map_or(u32::MAX, |register| u32::from_le(register.read()))
    }

    fn write(&self, address: PciAddress, offset: u16, value: u32) {
        if let Some(register) = self.register(address, offset) {
            // SAFETY: only `unsafe` entry points lead to a write.
            unsafe { register.write(value.to_le()) };
        }
        barrier::full();
    }
}

/// One function under an [`Ecam`] bridge, with its BARs sized.
pub(super) struct Function {
    ecam: Ecam,
    address: PciAddress,
    /// The bus address and size of each BAR.
    bars: [(u64, u64); BARS],
}

impl Function {
    /// # Safety
    ///
    /// Nothing else uses the function.
    pub(super) unsafe fn claim(ecam: Ecam, address: PciAddress) -> Self {
        let header = Header {
            access: &ecam,
            address,
        };
        // A card that an earlier boot stage left running must not reach our memory.
        let command = header.command() & !config::BUS_MASTER;
        header.write(config::COMMAND, command & !config::DECODE_MEMORY);
        let mut bars = [(0, 0); BARS];
        for bar in header.memory_bars() {
            bars[usize::from(bar.index)] = (bar.base, bar.size);
        }
        header.write(config::COMMAND, command);
        Self {
            ecam,
            address,
            bars,
        }
    }

    pub(super) fn read(&self, offset: u16) -> Result<u32, Error> {
        is_register(offset)
            .then(|| self.ecam.read(self.address, offset))
            .ok_or(Error::ConfigSpace { offset })
    }

    /// # Safety
    ///
    /// As [`Platform::write_config`](crate::Platform::write_config).
    pub(super) unsafe fn write(&self, offset: u16, value: u32) -> Result<(), Error> {
        is_register(offset)
            .then(|| self.ecam.write(self.address, offset, value))
            .ok_or(Error::ConfigSpace { offset })
    }

    /// A BAR's bus address and size.
    pub(super) fn bar(&self, bar: BarIndex) -> Result<(u64, u64), Error> {
        match self.bars.get(usize::from(bar.0)) {
            None | Some((_, 0)) => Err(Error::Bar(bar)),
            Some((0, _)) => Err(Error::BarOutsideWindows(bar)),
            Some(&found) => Ok(found),
        }
    }

    pub(super) fn map(&self, bar: BarIndex, offset: u64, len: usize) -> Result<Mmio, Error> {
        let (base, size) = self.bar(bar)?;
        if !offset.is_multiple_of(PAGE as u64) || offset.saturating_add(len as u64) > size {
            return Err(Error::Bar(bar));
        }
        let start = [self.ecam.low, self.ecam.high]
            .iter()
            .find_map(|window| window.cpu_address(base + offset, len as u64))
            .and_then(|address| NonNull::new(ptr::with_exposed_provenance_mut(address)))
            .ok_or(Error::BarOutsideWindows(bar))?;
        // SAFETY: whole pages of a window that `Ecam::new` vouches for.
        Ok(unsafe { Mmio::uncached(start) })
    }
}
