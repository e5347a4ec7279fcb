//! What the two ends of a connection agree on.

use core::time::Duration;

use super::path::Path;
use crate::{Error, Mtu, Psn, Qpn};

const RNR_UNIT: Duration = Duration::from_micros(10);
const ACK_UNIT: Duration = Duration::from_nanos(4096);
const TIMER_CODES: u8 = 32;
/// As a count of RNR retries this means for ever.
const MOST_RETRIES: u8 = 7;

/// The peer of a connected queue pair, and how patiently to talk to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[must_use]
pub struct Route {
    pub(crate) path: Path,
    pub(crate) peer: Qpn,
    pub(crate) mtu: Mtu,
    pub(crate) send_psn: Psn,
    pub(crate) receive_psn: Psn,
    pub(crate) initiator_depth: u8,
    pub(crate) responder_depth: u8,
    pub(crate) ack_timeout: u8,
    pub(crate) retries: u8,
    pub(crate) rnr_retries: u8,
    pub(crate) rnr_code: u8,
}

impl Route {
    /// A route to queue pair `peer`. Both ends must use the same `mtu`.
    pub const fn new(path: Path, peer: Qpn, mtu: Mtu) -> Self {
        Self {
            path,
            peer,
            mtu,
            send_psn: Psn::new(0),
            receive_psn: Psn::new(0),
            initiator_depth: 1,
            responder_depth: 1,
            ack_timeout: 14,
            retries: MOST_RETRIES,
            rnr_retries: MOST_RETRIES,
            rnr_code: 12,
        }
    }

    /// Sets the first sequence number that we send, and the first that we expect; both start at 0.
    pub const fn psns(mut self, send_psn: Psn, receive_psn: Psn) -> Self {
        (self.send_psn, self.receive_psn) = (send_psn, receive_psn);
        self
    }

    /// Sets how many reads and atomics we may have outstanding, and how many of the peer's we
    /// serve at once; both start at 1. The card rounds ours down and the peer's up to a power of two.
    pub const fn read_depths(mut self, initiator_depth: u8, responder_depth: u8) -> Self {
        (self.initiator_depth, self.responder_depth) = (initiator_depth, responder_depth);
        self
    }

    /// Waits 4.096 µs times two to the power `code` for an acknowledgement: 14 (67 ms) unless set,
    /// and for ever if 0.
    pub const fn ack_timeout_code(mut self, code: u8) -> Self {
        self.ack_timeout = code;
        self
    }

    /// Sends a packet again up to this many times, 7 at most and unless set.
    pub const fn retries(self, retries: u8) -> Self {
        Self { retries, ..self }
    }

    /// Sends a message again up to this many times while the peer has no receive for it. The
    /// default, 7, means for ever: [`stalled_for`](crate::queue::QueueSet::stalled_for) shows the wait.
    pub const fn rnr_retries(mut self, rnr_retries: u8) -> Self {
        self.rnr_retries = rnr_retries;
        self
    }

    /// Tells a peer whose message finds no receive here to wait at least this long, from 10 µs to
    /// 655 ms; 0.64 ms unless set. How long *we* wait is up to the peer's setting.
    pub fn rnr_delay(self, delay: Duration) -> Self {
        self.rnr_code(Self::code_for_rnr_delay(delay))
    }

    /// The first half of [`rnr_delay`](Self::rnr_delay), for those who keep the code.
    pub fn code_for_rnr_delay(delay: Duration) -> u8 {
        (1..TIMER_CODES)
            .find(|&code| rnr_delay(code) >= delay)
            .unwrap_or(0)
    }

    /// The second half.
    pub const fn rnr_code(self, rnr_code: u8) -> Self {
        Self { rnr_code, ..self }
    }

    /// The longest that a silent peer can go unnoticed while a request is outstanding. A card may
    /// take four times the timeout for each try. `None` if it waits for ever.
    #[must_use]
    pub fn detection_time(&self) -> Option<Duration> {
        let timeout = ACK_UNIT * 1u32.checked_shl(self.ack_timeout.into())?;
        (self.ack_timeout != 0).then(|| timeout * 4 * (u32::from(self.retries) + 1))
    }

    pub(crate) fn check(&self, most_initiated: u8, most_served: u8) -> Result<(), Error> {
        [
            ("retries", self.retries, MOST_RETRIES),
            ("RNR retries", self.rnr_retries, MOST_RETRIES),
            (
                "doublings of the ACK timeout",
                self.ack_timeout,
                TIMER_CODES - 1,
            ),
            ("outstanding reads", self.initiator_depth, most_initiated),
            ("reads served at once", self.responder_depth, most_served),
        ]
        .into_iter()
        .try_for_each(|(what, given, limit)| Error::check_limit(what, given.into(), limit.into()))
    }
}

/// The delays go 1, 2, 3, 4, 6, 8, 12 and so on, with code 0 as the last and longest.
pub(crate) fn rnr_delay(code: u8) -> Duration {
    let code = if code == 0 { TIMER_CODES } else { code };
    RNR_UNIT * (((2 + u32::from(code % 2)) << (code / 2)) / 2)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Lid, PortNumber};

    const ROUTE: Route = Route::new(
        Path::infiniband(PortNumber::One, Lid::new(1)),
        Qpn::new(2),
        Mtu::Bytes256,
    );

    #[test]
    fn rnr_delays_are_those_of_the_specification() {
        let micros = [1, 2, 3, 5, 12, 13, 14, 31, 0].map(|code| rnr_delay(code).as_micros());
        assert_eq!(micros, [10, 20, 30, 60, 640, 960, 1280, 491_520, 655_360]);
    }

    #[test]
    fn an_rnr_delay_is_rounded_up_and_defaults_to_under_a_millisecond() {
        let codes = [0, 641, 500_000, u64::MAX]
            .map(|micros| ROUTE.rnr_delay(Duration::from_micros(micros)).rnr_code);
        assert_eq!(codes, [1, 13, 0, 0]);
        assert!(rnr_delay(ROUTE.rnr_code) < Duration::from_millis(1));
    }

    #[test]
    fn detection_time_follows_from_the_settings() {
        assert_eq!(
            ROUTE.ack_timeout_code(8).retries(1).detection_time(),
            Some(Duration::from_nanos(8 << 20))
        );
        assert_eq!(ROUTE.ack_timeout_code(0).detection_time(), None);
        assert_eq!(ROUTE.ack_timeout_code(200).detection_time(), None);
    }
}
