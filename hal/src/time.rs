//! Points in time, on the platform's clock.

use core::ops::{Add, AddAssign};
use core::time::Duration;

const NANOS_PER_SECOND: u64 = 1_000_000_000;

/// Nanoseconds since a moment of the platform's choosing. Arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Instant(u64);

impl Instant {
    /// The clock's start; as a deadline, "at once".
    pub const ZERO: Self = Self(0);
    /// Later than any reading; as a deadline, "nothing is due".
    pub const NEVER: Self = Self(u64::MAX);

    /// The moment `nanos` after the clock's start.
    pub const fn from_nanos(nanos: u64) -> Self {
        Self(nanos)
    }

    /// Nanoseconds since the clock's start.
    pub const fn as_nanos(self) -> u64 {
        self.0
    }

    /// The time from `earlier` to this moment, or zero if that is later.
    pub const fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        let whole = duration.as_secs().saturating_mul(NANOS_PER_SECOND);
        Self(
            self.0
                .saturating_add(whole)
                .saturating_add(duration.subsec_nanos().into()),
        )
    }
}

impl AddAssign<Duration> for Instant {
    #[inline]
    fn add_assign(&mut self, duration: Duration) {
        *self = *self + duration;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arithmetic_saturates() {
        let moment = Instant::ZERO + Duration::new(2, 5);
        assert_eq!(moment.as_nanos(), 2_000_000_005);
        assert_eq!(moment + Duration::MAX, Instant::NEVER);
        assert_eq!(moment.since(Instant::ZERO), Duration::new(2, 5));
        assert_eq!(Instant::ZERO.since(moment), Duration::ZERO);
    }
}
