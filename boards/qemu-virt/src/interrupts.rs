//! Sleeping until the card interrupts. Only the aarch64 machine does; the others spin.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use bareverbs::hal::bare_metal::{Interrupt, Msi};
use bareverbs::hal::{Instant, Notify};

use crate::{NANOS_PER_SECOND, arch, now};

static CARD: Interrupt = Interrupt::new(now, |flag, until| {
    wait(if flag.is_raised() {
        Instant::ZERO
    } else {
        until
    });
});
static TAKEN: AtomicU32 = AtomicU32::new(0);

pub(crate) fn route_card() -> Option<Msi> {
    let (doorbell, number) = arch::enable_interrupts()?;
    // SAFETY: the doorbell is the interrupt controller's.
    Some(unsafe { Msi::new(doorbell, number, &CARD) })
}

/// Stops the core until an interrupt or `until`, and then handles those that are pending. A node
/// must have been started on a [`SleepingCard`](crate::SleepingCard).
pub fn wait(until: Instant) {
    if until > now() {
        let ticks = u128::from(until.as_nanos()) * u128::from(arch::counter().1);
        let ticks = ticks.div_ceil(NANOS_PER_SECOND.into());
        arch::wait_for_interrupt(ticks.try_into().unwrap_or(u64::MAX));
    }
    while let Some(is_card) = arch::take_interrupt() {
        if is_card {
            TAKEN.fetch_add(1, Relaxed);
            CARD.notify();
        }
    }
}

/// How many of the card's interrupts have been handled.
pub fn taken() -> u32 {
    TAKEN.load(Relaxed)
}
