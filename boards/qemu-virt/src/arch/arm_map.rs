//! The memory map of `virt,highmem=off`, the same for both kinds of Arm.

use bareverbs::hal::bare_metal::{Ecam, Window};

pub(crate) const RAM_START: usize = 0x4000_0000;

// SAFETY: QEMU's addresses, which the start-up code maps as device memory.
pub(crate) const PCI: Ecam = unsafe { Ecam::new(0x3f00_0000, 16 << 20, Window::new(0x1000_0000, 0x2eff_0000)) };
