//! Repeats and time limits.
//!
//! Every wait of the protocol is 4.096 µs × 2^n. One list per exponent is therefore sorted by
//! construction, and starting, stopping and finding the next timer take constant time.

use core::time::Duration;

use bareverbs_hal::Instant;

use super::closing::{DISCONNECT_WAIT, SHUTDOWN_WAIT};
use super::lists::{Lane, List};
use super::{Cm, Ending, RejectReason, State};

pub(super) const MAX_EXPONENT: u8 = 31;

/// How long the program may take over a request or a reply: 69 s, as on Linux.
pub(super) const SERVICE_TIMEOUT: u8 = 24;

/// The longest that a peer can make this side wait between repeats: 8.6 s.
pub(super) const LONGEST_PEER_TIMEOUT: u8 = 21;

/// Bounds the work of one call.
const EXPIRIES_PER_CALL: usize = 16;

pub(super) fn duration(exponent: u8) -> Duration {
    const UNIT_NANOS: u64 = 4096;
    Duration::from_nanos(UNIT_NANOS << exponent.min(MAX_EXPONENT))
}

/// The exponent of a round trip plus the time that the far side takes, to the nearest.
pub(super) fn round_trip_and(packet_lifetime: u8, delay: u8) -> u8 {
    let round_trip = packet_lifetime.saturating_add(1);
    let alike = round_trip.abs_diff(delay) <= 1;
    round_trip
        .max(delay)
        .saturating_add(alike.into())
        .min(MAX_EXPONENT)
}

impl Cm {
    /// [`Cm::transmit`] has nothing to do before this. A timer that has been stopped may still count.
    #[inline]
    pub(crate) fn next_transmission(&self) -> Instant {
        match self.has_unsent() {
            true => Instant::ZERO,
            false => self.first_expiry,
        }
    }

    /// When the next timer runs out.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn deadline(&self) -> Instant {
        self.next_timer()
            .map_or(Instant::NEVER, |index| self.slots[index].deadline)
    }

    fn next_timer(&self) -> Option<usize> {
        let mut running = self.running_timers;
        let exponents = core::iter::from_fn(|| {
            let exponent = running.checked_ilog2()?;
            running ^= 1 << exponent;
            Some(exponent as u8)
        });
        exponents
            .filter_map(|exponent| self.lists.first(List::Timer(exponent)))
            .min_by_key(|&index| self.slots[index].deadline)
    }

    pub(super) fn arm(&mut self, now: Instant, index: usize, exponent: u8) {
        let exponent = exponent.min(MAX_EXPONENT);
        self.slots[index].deadline = now + duration(exponent);
        self.first_expiry = self.first_expiry.min(self.slots[index].deadline);
        self.lists.push(List::Timer(exponent), index);
        self.running_timers |= 1 << exponent;
    }

    /// The exponent of the wait between repeats.
    pub(super) fn response_wait(&self, index: usize) -> u8 {
        let slot = &self.slots[index];
        let lifetime = slot.agreement.path.packet_lifetime;
        round_trip_and(lifetime, slot.offer.response_timeout).min(match slot.state {
            State::DisconnectSent if self.is_shutting_down => SHUTDOWN_WAIT,
            State::DisconnectSent => DISCONNECT_WAIT,
            _ => MAX_EXPONENT,
        })
    }

    /// Sends the slot's message now, and `retries` more times until it is answered.
    pub(super) fn send_reliably(&mut self, now: Instant, index: usize, retries: u8) {
        let slot = &mut self.slots[index];
        slot.retries_left = retries;
        slot.mra_until = None;
        self.send(index);
        self.arm(now, index, self.response_wait(index));
    }

    pub(super) fn run_timers(&mut self, now: Instant) {
        if now < self.first_expiry {
            return;
        }
        for _ in 0..EXPIRIES_PER_CALL {
            match self.next_timer() {
                None => return (self.running_timers, self.first_expiry) = (0, Instant::NEVER),
                Some(index) if self.slots[index].deadline <= now => self.expire(now, index),
                Some(index) => return self.first_expiry = self.slots[index].deadline,
            }
        }
    }

    fn expire(&mut self, now: Instant, index: usize) {
        self.lists.unlink(Lane::Timer, index);
        let slot = &mut self.slots[index];
        match slot.state {
            State::RequestSent | State::ReplySent | State::DisconnectSent => {
                log!(
                    debug,
                    "ID {:#010x} has no answer, and {} retries left",
                    slot.local_id,
                    slot.retries_left
                );
                let counted = slot.mra_until.is_none_or(|until| until <= now);
                match slot.retries_left.checked_sub(counted.into()) {
                    Some(left) => {
                        slot.retries_left = left;
                        self.send(index);
                        self.arm(now, index, self.response_wait(index));
                    }
                    None if slot.state == State::DisconnectSent => {
                        self.close(now, index, Ending::Local)
                    }
                    None => self.abandon(now, index, RejectReason::TIMEOUT, Ending::TimedOut),
                }
            }
            // A late poll or a peer's short timeout must not cost the last message.
            State::Closed(_) if self.lists.is_linked(Lane::Transmit, index) => {
                self.arm(now, index, self.response_wait(index))
            }
            State::Closed(_) => self.end_timewait(index),
            // The program never got round to it. Linux would ignore `TIMEOUT` from this side.
            _ => self.abandon(now, index, RejectReason::NO_RESOURCES, Ending::TimedOut),
        }
    }
}
