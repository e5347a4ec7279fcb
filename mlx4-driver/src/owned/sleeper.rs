//! Whether a device may sleep. `host-tests/tests/loom.rs` builds this file over loom's atomics.

use super::atomic::AtomicU8;
use super::atomic::Ordering::{AcqRel, Relaxed};

const ASLEEP: u8 = 1 << 0;
/// A handle has left work for a poll.
const WORK: u8 = 1 << 1;
/// The program has more to take than the card shows.
const TURN: u8 = 1 << 2;

/// Spares handles on other cores a system call unless their device sleeps.
#[derive(Default)]
pub(crate) struct Sleeper(AtomicU8);

impl Sleeper {
    /// Follows the leaving of work. Says whether the caller must wake the device.
    pub(crate) fn stir(&self) -> bool {
        self.0.fetch_or(WORK, AcqRel) == ASLEEP
    }

    /// Likewise, but no poll makes up for it: the next sleep is skipped in any case.
    pub(crate) fn ask_for_turn(&self) -> bool {
        self.0.fetch_or(TURN, AcqRel) == ASLEEP
    }

    /// Comes before a poll looks for the work that has been left.
    pub(crate) fn take_work(&self) {
        // Whoever set it has raised the notifier, if the device was asleep.
        _ = (self.0).fetch_update(AcqRel, Relaxed, |state| {
            (state & WORK != 0).then_some(state & TURN)
        });
    }

    /// Says whether the device may sleep.
    pub(crate) fn fall_asleep(&self) -> bool {
        self.0.swap(ASLEEP, AcqRel) & !ASLEEP == 0
    }

    pub(crate) fn wake_up(&self) {
        self.0.fetch_and(!ASLEEP, Relaxed);
    }
}
