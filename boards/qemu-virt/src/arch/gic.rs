//! The aarch64 machine's interrupts: a GICv2 whose v2m frame takes MSIs, and the virtual timer.
//!
//! They stay masked in the core. `wfi` ends all the same when one is pending, and it is then taken
//! from the controller, so none can come between a look at a flag and the sleep.

use core::arch::asm;
use core::ptr;

use bareverbs::hal::BusAddress;

pub(crate) const HAS_INTERRUPTS: bool = true;

const DISTRIBUTOR: usize = 0x0800_0000;
const SET_ENABLE: usize = DISTRIBUTOR + 0x100;
const CONFIGURATION: usize = DISTRIBUTOR + 0xc00;
const CPU_INTERFACE: usize = 0x0801_0000;
const PRIORITY_MASK: usize = CPU_INTERFACE + 0x04;
const ACKNOWLEDGE: usize = CPU_INTERFACE + 0x0c;
const END_OF_INTERRUPT: usize = CPU_INTERFACE + 0x10;
/// Writing an interrupt's number here raises it.
const MSI_DOORBELL: BusAddress = BusAddress(0x0802_0040);

const TIMER: u32 = 27;
/// The first that the v2m frame has.
const CARD: u32 = 80;
const NONE_PENDING: u32 = 1023;

fn write(register: usize, value: u32) {
    // SAFETY: a register of the GIC, which the start-up code maps and nothing else uses.
    unsafe { ptr::with_exposed_provenance_mut::<u32>(register).write_volatile(value) };
}

fn enable(interrupt: u32) {
    write(SET_ENABLE + 4 * (interrupt / 32) as usize, 1 << (interrupt % 32));
}

/// Turns the controller on, and gives the write that raises the card's interrupt.
pub(crate) fn enable_interrupts() -> Option<(BusAddress, u32)> {
    const EDGE: u32 = 0b10;
    write(CONFIGURATION + 4 * (CARD / 16) as usize, EDGE << (2 * (CARD % 16)));
    [TIMER, CARD].into_iter().for_each(enable);
    write(PRIORITY_MASK, 0xff);
    write(DISTRIBUTOR, 1);
    write(CPU_INTERFACE, 1);
    Some((MSI_DOORBELL, CARD))
}

/// Stops the core until an interrupt is pending, or the counter has reached `ticks`.
pub(crate) fn wait_for_interrupt(ticks: u64) {
    // SAFETY: nothing else uses the virtual timer.
    unsafe {
        asm!(
            "msr cntv_cval_el0, {ticks}",
            "msr cntv_ctl_el0, {on}",
            "isb",
            "dsb sy",
            "wfi",
            "msr cntv_ctl_el0, xzr",
            "isb",
            ticks = in(reg) ticks,
            on = in(reg) 1u64,
            options(nostack),
        );
    }
}

/// Takes a pending interrupt, and says whether it is the card's.
pub(crate) fn take_interrupt() -> Option<bool> {
    // SAFETY: as for `write`.
    let taken = unsafe { ptr::with_exposed_provenance::<u32>(ACKNOWLEDGE).read_volatile() };
    (taken != NONE_PENDING).then(|| {
        write(END_OF_INTERRUPT, taken);
        taken == CARD
    })
}
