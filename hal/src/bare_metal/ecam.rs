//! Configuration space that is mapped in memory.

use core::ptr;

use volatile_register::RW;

use super::{HostBridge, Window};
use crate::PciAddress;
use crate::pci_config::ConfigAccess;

const BUS_SHIFT: u32 = 20;
const DEVICE_SHIFT: u32 = 15;
const FUNCTION_SHIFT: u32 = 12;

/// A host bridge with the enhanced configuration access mechanism (ECAM).
pub type Ecam = HostBridge<EcamSpace>;

/// The configuration space of an [`Ecam`] bridge.
#[derive(Clone, Copy, Debug)]
pub struct EcamSpace {
    base: usize,
}

impl Ecam {
    /// A bridge with `len` bytes of configuration space at `base`, bus 0 first, which forwards
    /// `window` to bus addresses below 4 GiB.
    ///
    /// # Safety
    ///
    /// Both ranges are what this says, and stay mapped as device memory.
    pub const unsafe fn new(base: usize, len: usize, window: Window) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::with_access(EcamSpace { base }, len >> BUS_SHIFT, window) }
    }
}

impl EcamSpace {
    fn register(&self, address: PciAddress, offset: u16) -> &RW<u32> {
        let at = self.base
            + (usize::from(address.bus()) << BUS_SHIFT
                | usize::from(address.device()) << DEVICE_SHIFT
                | usize::from(address.function()) << FUNCTION_SHIFT
                | usize::from(offset));
        // SAFETY: only its bridge has the space, and that stays within what `new` vouches for.
        unsafe { &*ptr::with_exposed_provenance(at) }
    }
}

impl ConfigAccess for EcamSpace {
    fn read(&self, address: PciAddress, offset: u16) -> u32 {
        u32::from_le(self.register(address, offset).read())
    }

    unsafe fn write(&self, address: PciAddress, offset: u16, value: u32) {
        // SAFETY: the caller's promise.
        unsafe { self.register(address, offset).write(value.to_le()) };
    }
}
