//! For the machines whose interrupt controller this board does not drive.

use bareverbs::hal::BusAddress;

pub(crate) const HAS_INTERRUPTS: bool = false;

pub(crate) fn enable_interrupts() -> Option<(BusAddress, u32)> {
    None
}

pub(crate) fn wait_for_interrupt(_: u64) {
    core::hint::spin_loop();
}

pub(crate) fn take_interrupt() -> Option<bool> {
    None
}
