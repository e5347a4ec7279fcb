//! aarch64, at EL1 with the MMU and caches on.

use core::arch::asm;

use aarch64_rt::{ExceptionHandlers, InitialPagetable, entry, exception_handlers, initial_pagetable};

use super::RAM_START;

const STACK_PAGES: usize = 32;

const BLOCK: usize = 1;
const ACCESSED: usize = 1 << 10;
const NEVER_EXECUTE: usize = 0b11 << 53;
/// Entry 1 of the default MAIR; entry 0 is device memory.
const WRITE_BACK: usize = 1 << 2;
const INNER_SHAREABLE: usize = 0b11 << 8;

// One gigabyte of devices, then one of RAM.
initial_pagetable!({
    let mut table = [0; 512];
    table[0] = BLOCK | ACCESSED | NEVER_EXECUTE;
    table[1] = BLOCK | ACCESSED | WRITE_BACK | INNER_SHAREABLE | RAM_START;
    InitialPagetable(table)
});

struct Panic;
impl ExceptionHandlers for Panic {}
exception_handlers!(Panic);

entry!(start, STACK_PAGES);
fn start(_: u64, _: u64, _: u64, _: u64) -> ! {
    crate::start()
}

/// The counter, and its ticks per second.
pub(crate) fn counter() -> (u64, u64) {
    let (ticks, frequency);
    // SAFETY: both registers can always be read at EL1.
    unsafe { asm!("mrs {}, cntvct_el0", "mrs {}, cntfrq_el0", out(reg) ticks, out(reg) frequency, options(nomem, nostack)) };
    (ticks, frequency)
}
