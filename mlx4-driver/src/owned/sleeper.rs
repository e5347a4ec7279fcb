//! Whether a device may sleep. `host-tests/tests/loom.rs` builds this file over loom's atomics.

use super::atomic::AtomicU8;
use super::atomic::Ordering::{AcqRel, Relaxed};

const AWAKE: u8 = 0;
const ASLEEP: u8 = 1;
/// A handle has left work for a poll.
const STIRRED: u8 = 2;

/// Spares handles on other cores a system call unless their device sleeps.
#[derive(Default)]
pub(crate) struct Sleeper(AtomicU8);

impl Sleeper {
    /// Follows the leaving of work. Says whether the caller must wake the device.
    pub(crate) fn stir(&self) -> bool {
        self.0.swap(STIRRED, AcqRel) == ASLEEP
    }

    /// Says whether the device may sleep: no work has been left since the last call.
    pub(crate) fn fall_asleep(&self) -> bool {
        self.0.swap(ASLEEP, AcqRel) != STIRRED
    }

    pub(crate) fn wake_up(&self) {
        _ = self.0.compare_exchange(ASLEEP, AWAKE, Relaxed, Relaxed);
    }
}
