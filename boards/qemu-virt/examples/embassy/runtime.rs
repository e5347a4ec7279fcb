//! Embassy on this board: a time driver on its counter, and an executor that waits in `wfi`.

use core::cell::RefCell;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU32};
use core::task::Waker;

use bareverbs::Instant;
use bareverbs_qemu_virt::{interrupts, now};
use critical_section::Mutex;
use embassy_executor::{Spawner, raw};
use embassy_time_driver::{Driver, TICK_HZ, time_driver_impl};
use embassy_time_queue_utils::Queue;
use static_cell::StaticCell;

const NANOS_PER_TICK: u64 = 1_000_000_000 / TICK_HZ;

static EXECUTOR: StaticCell<raw::Executor> = StaticCell::new();
static HAS_WORK: AtomicBool = AtomicBool::new(false);
/// How often the executor has gone round: it would be millions a second if it spun.
pub(crate) static ROUNDS: AtomicU32 = AtomicU32::new(0);

struct Clock(Mutex<RefCell<Queue>>);

time_driver_impl!(static CLOCK: Clock = Clock(Mutex::new(RefCell::new(Queue::new()))));

impl Driver for Clock {
    fn now(&self) -> u64 {
        now().as_nanos() / NANOS_PER_TICK
    }

    /// The executor sets the alarm as it goes to sleep.
    fn schedule_wake(&self, at: u64, waker: &Waker) {
        critical_section::with(|section| self.0.borrow_ref_mut(section).schedule_wake(at, waker));
    }
}

#[unsafe(export_name = "__pender")]
fn pend(_: *mut ()) {
    HAS_WORK.store(true, Relaxed);
}

/// Embassy's time for a time of the card's platform.
pub(crate) fn embassy_time(time: Instant) -> embassy_time::Instant {
    embassy_time::Instant::from_ticks(time.as_nanos().div_ceil(NANOS_PER_TICK))
}

/// Runs the tasks that `spawn` starts, for ever.
pub(crate) fn run(spawn: impl FnOnce(Spawner)) -> ! {
    let executor = &*EXECUTOR.init(raw::Executor::new(core::ptr::null_mut()));
    spawn(executor.spawner());
    loop {
        ROUNDS.fetch_add(1, Relaxed);
        HAS_WORK.store(false, Relaxed);
        // SAFETY: nothing else polls it.
        unsafe { executor.poll() };
        let alarm = critical_section::with(|section| {
            CLOCK.0.borrow_ref_mut(section).next_expiration(CLOCK.now())
        });
        interrupts::wait(match HAS_WORK.load(Relaxed) {
            true => Instant::ZERO,
            false => Instant::from_nanos(alarm.saturating_mul(NANOS_PER_TICK)),
        });
    }
}
