//! The clock of a real-time simulation.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

/// Wall-clock time since the simulation began, and what has been skipped.
pub(super) struct WallClock {
    started: Instant,
    skipped_nanos: AtomicU64,
}

impl WallClock {
    pub(super) fn start() -> Self {
        Self {
            started: Instant::now(),
            skipped_nanos: AtomicU64::new(0),
        }
    }

    pub(super) fn now(&self) -> Duration {
        self.started.elapsed() + Duration::from_nanos(self.skipped_nanos.load(Ordering::Relaxed))
    }

    pub(super) fn skip(&self, time: Duration) {
        self.skipped_nanos
            .fetch_add(time.as_nanos() as u64, Ordering::Relaxed);
    }
}
