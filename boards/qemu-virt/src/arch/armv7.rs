//! Armv7-A, in system mode with the MMU and caches on.

use core::arch::asm;

use super::RAM_START;

const SECTION_SHIFT: usize = 20;
const SECTION: usize = 0b10;
const READ_WRITE: usize = 0b11 << 10;
const DEVICE_NEVER_EXECUTE: usize = 1 << 2 | 1 << 4;
const SHARED_WRITE_BACK: usize = 1 << 16 | 1 << 12 | 0b11 << 2;
const DOMAIN_0_CHECKED: usize = 1;
const MMU_AND_CACHES: usize = 1 << 0 | 1 << 2 | 1 << 12;

#[repr(align(16384))]
struct Sections([usize; 4096]);

/// Devices below RAM, and RAM from there on, each at its own address.
static SECTIONS: Sections = {
    let (mut table, mut index) = ([0; 4096], 0);
    while index < table.len() {
        let address = index << SECTION_SHIFT;
        let kind = if address < RAM_START { DEVICE_NEVER_EXECUTE } else { SHARED_WRITE_BACK };
        table[index] = address | SECTION | READ_WRITE | kind;
        index += 1;
    }
    Sections(table)
};

#[aarch32_rt::entry]
fn start() -> ! {
    // SAFETY: the table moves no address, and the caches and TLB are empty after reset.
    unsafe {
        asm!(
            "mcr p15, 0, {table}, c2, c0, 0",
            "mcr p15, 0, {domains}, c3, c0, 0",
            "isb",
            "mrc p15, 0, {control}, c1, c0, 0",
            "orr {control}, {control}, {enable}",
            "mcr p15, 0, {control}, c1, c0, 0",
            "isb",
            table = in(reg) SECTIONS.0.as_ptr(),
            domains = in(reg) DOMAIN_0_CHECKED,
            enable = in(reg) MMU_AND_CACHES,
            control = out(reg) _,
        );
    }
    crate::start()
}

#[unsafe(export_name = "_data_abort_handler")]
extern "C" fn data_abort(address: usize) -> ! {
    defmt::panic!("data abort in the instruction at {=usize:#x}", address)
}

/// The counter, and its ticks per second.
pub(crate) fn counter() -> (u64, u64) {
    let (low, high, frequency): (u32, u32, u32);
    // SAFETY: CNTVCT and CNTFRQ can always be read in a privileged mode.
    unsafe {
        asm!("mrrc p15, 1, {}, {}, c14", "mrc p15, 0, {}, c14, c0, 0", out(reg) low, out(reg) high, out(reg) frequency, options(nomem, nostack));
    }
    (u64::from(high) << 32 | u64::from(low), frequency.into())
}
