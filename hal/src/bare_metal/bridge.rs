//! A PCI host bridge, and one function under it.

use core::ptr::{self, NonNull};

use super::Window;
use super::enumerate::Enumeration;
use crate::pci_config::{self as config, BARS, ConfigAccess, Header};
use crate::{BarIndex, Error, Mmio, PAGE, PciAddress, barrier};

const MOST_BUSES: usize = 256;

/// A host bridge: its way to configuration space, and the ranges that it forwards to BARs.
#[derive(Clone, Copy, Debug)]
pub struct HostBridge<C> {
    access: C,
    buses: u16,
    low: Window,
    high: Window,
}

impl<C: ConfigAccess> HostBridge<C> {
    /// A bridge that reaches the first `buses` through `access`, and forwards `window` to bus
    /// addresses below 4 GiB.
    ///
    /// # Safety
    ///
    /// Both are what this says, and the window stays mapped as device memory.
    pub const unsafe fn with_access(access: C, buses: usize, window: Window) -> Self {
        let buses = if buses < MOST_BUSES {
            buses
        } else {
            MOST_BUSES
        };
        Self {
            access,
            buses: buses as u16,
            low: window,
            high: Window::CLOSED,
        }
    }

    /// Adds a window for 64-bit prefetchable BARs.
    ///
    /// # Safety
    ///
    /// As [`with_access`](Self::with_access).
    pub const unsafe fn with_high_window(mut self, window: Window) -> Self {
        self.high = window;
        self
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

    fn has(&self, address: PciAddress, offset: u16) -> bool {
        u16::from(address.bus()) < self.buses && is_register(offset)
    }
}

fn is_register(offset: u16) -> bool {
    usize::from(offset) < PAGE && offset.is_multiple_of(4)
}

// Configuration space and the BARs are different devices to the CPU, which may reorder accesses
// between them: hence the barriers.
impl<C: ConfigAccess> ConfigAccess for HostBridge<C> {
    fn read(&self, address: PciAddress, offset: u16) -> u32 {
        barrier::full();
        match self.has(address, offset) {
            true => self.access.read(address, offset),
            false => u32::MAX,
        }
    }

    unsafe fn write(&self, address: PciAddress, offset: u16, value: u32) {
        barrier::full();
        if self.has(address, offset) {
            // SAFETY: the caller's promise.
            unsafe { self.access.write(address, offset, value) };
        }
        barrier::full();
    }
}

/// One function under a bridge, with its BARs sized.
pub(super) struct Function<C> {
    bridge: HostBridge<C>,
    address: PciAddress,
    /// The bus address and size of each BAR.
    bars: [(u64, u64); BARS],
}

impl<C: ConfigAccess> Function<C> {
    /// # Safety
    ///
    /// Nothing else uses the function.
    pub(super) unsafe fn claim(bridge: HostBridge<C>, address: PciAddress) -> Self {
        let header = Header {
            access: &bridge,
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
            bridge,
            address,
            bars,
        }
    }

    pub(super) fn read(&self, offset: u16) -> Result<u32, Error> {
        is_register(offset)
            .then(|| self.bridge.read(self.address, offset))
            .ok_or(Error::ConfigSpace { offset })
    }

    /// # Safety
    ///
    /// As [`Platform::write_config`](crate::Platform::write_config).
    pub(super) unsafe fn write(&self, offset: u16, value: u32) -> Result<(), Error> {
        is_register(offset)
            // SAFETY: the caller's promise.
            .then(|| unsafe { self.bridge.write(self.address, offset, value) })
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
        let start = [self.bridge.low, self.bridge.high]
            .iter()
            .find_map(|window| window.cpu_address(base + offset, len as u64))
            .and_then(|address| NonNull::new(ptr::with_exposed_provenance_mut(address)))
            .ok_or(Error::BarOutsideWindows(bar))?;
        // SAFETY: whole pages of a window that `with_access` vouches for.
        Ok(unsafe { Mmio::uncached(start) })
    }
}
