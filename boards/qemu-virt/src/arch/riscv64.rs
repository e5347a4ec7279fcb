//! riscv64, in machine mode.

use core::arch::{asm, global_asm};

use bareverbs::hal::bare_metal::{Ecam, Window};

const TICKS_PER_SECOND: u64 = 10_000_000;

pub(crate) const RAM_START: usize = 0x8000_0000;

// SAFETY: QEMU's addresses for a machine with under 14 GiB of RAM. Machine mode maps nothing.
pub(crate) const PCI: Ecam = unsafe {
    Ecam::new(0x3000_0000, 256 << 20, Window::new(0x4000_0000, 1 << 30)).with_high_window(Window::new(16 << 30, 16 << 30))
};

// QEMU always starts at the first byte of RAM.
global_asm!(".pushsection .reset, \"ax\"", "tail _start", ".popsection");

#[riscv_rt::entry]
fn start() -> ! {
    crate::start()
}

#[unsafe(export_name = "ExceptionHandler")]
fn exception(frame: &riscv_rt::TrapFrame) -> ! {
    defmt::panic!("exception, with return address {=usize:#x}", frame.ra)
}

/// The counter, and its ticks per second.
pub(crate) fn counter() -> (u64, u64) {
    let ticks;
    // SAFETY: the time can always be read in machine mode.
    unsafe { asm!("rdtime {}", out(reg) ticks, options(nomem, nostack)) };
    (ticks, TICKS_PER_SECOND)
}
