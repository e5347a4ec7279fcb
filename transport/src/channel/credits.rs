//! Flow control, without I/O: a frame is sent only when a receive is known to await it.
//!
//! Each message costs a credit, which returns once the reader has consumed it. Frames that only
//! return credits cost none, or two idle ends would acknowledge each other for ever. They need
//! receives all the same, so their number is bounded instead. One is sent when half the window
//! has been consumed, which can happen twice before the peer must have seen the first; and after
//! each offer, of which [`MAX_OFFERS`] can be open.

use heapless::Deque;

use super::ChannelError;
use super::format::{Header, Kind};

/// Large messages that may await their reader at once.
pub(super) const MAX_OFFERS: usize = 2;
/// Receives posted beyond the window, for frames that cost no credit.
pub(super) const SPARE_RECEIVES: usize = 2 + MAX_OFFERS;

#[derive(Debug)]
pub(super) struct Credits {
    window: u16,
    peer_window: u16,
    /// Messages sent, and how many of them the peer has consumed. Both wrap.
    sent: u16,
    acknowledged: u16,
    /// The value of `sent` after each open offer.
    offers: Deque<u16, MAX_OFFERS>,
    /// Messages received whose credit the peer does not have back yet.
    held: u16,
    /// Those of `held` that the reader has consumed.
    owed: u16,
    /// An offer has been consumed, and its sender is waiting to hear so.
    urgent: bool,
    end_sent: bool,
    end_received: bool,
}

impl Credits {
    /// Nothing can be sent until [`Self::open`].
    pub(super) fn new(window: u16) -> Self {
        Self {
            window,
            peer_window: 0,
            sent: 0,
            acknowledged: 0,
            offers: Deque::new(),
            held: 0,
            owed: 0,
            urgent: false,
            end_sent: false,
            end_received: false,
        }
    }

    pub(super) fn open(&mut self, peer_window: u16) {
        self.peer_window = peer_window;
    }

    /// Messages sent that the peer's reader is not known to have consumed.
    #[inline]
    pub(super) fn unacknowledged(&self) -> u16 {
        self.sent.wrapping_sub(self.acknowledged)
    }

    pub(super) fn open_offers(&self) -> usize {
        self.offers.len()
    }

    #[inline]
    pub(super) fn end_sent(&self) -> bool {
        self.end_sent
    }

    /// The header for a frame of `kind`, if one may go now. Report it with [`Self::sent`].
    #[inline]
    pub(super) fn header(&self, kind: Kind) -> Option<Header> {
        let has_credit = self.unacknowledged() < self.peer_window && !self.end_sent;
        let allowed = match kind {
            Kind::Credit => self.urgent || self.owed >= self.window - self.owed,
            Kind::Offer => has_credit && !self.offers.is_full(),
            Kind::Data | Kind::End => has_credit,
        };
        allowed.then_some(Header {
            kind,
            credits: self.owed,
        })
    }

    #[inline]
    pub(super) fn sent(&mut self, header: Header) {
        self.held -= header.credits;
        self.owed -= header.credits;
        self.urgent = false;
        if header.kind != Kind::Credit {
            self.sent = self.sent.wrapping_add(1);
        }
        if header.kind == Kind::Offer {
            // `header` made sure of the room.
            let _ = self.offers.push_back(self.sent);
        }
        self.end_sent |= header.kind == Kind::End;
    }

    /// A credit frame's receive must be posted again before anything more is sent.
    #[inline]
    pub(super) fn received(&mut self, header: Header) -> Result<(), ChannelError> {
        if header.credits > self.unacknowledged() {
            return Err(ChannelError::UnearnedCredit);
        }
        if header.kind != Kind::Credit {
            if self.end_received || self.held == self.window {
                return Err(ChannelError::Overrun);
            }
            self.held += 1;
            self.end_received = header.kind == Kind::End;
        }
        while let Some(offer) = self.offers.front()
            && offer.wrapping_sub(self.acknowledged) <= header.credits
        {
            self.offers.pop_front();
        }
        self.acknowledged = self.acknowledged.wrapping_add(header.credits);
        Ok(())
    }

    /// The reader is done with the oldest message, and its receive is posted again.
    #[inline]
    pub(super) fn consumed(&mut self, kind: Kind) {
        self.owed += 1;
        self.urgent |= kind == Kind::Offer;
    }
}

#[cfg(test)]
mod tests {
    extern crate std;
    use std::collections::VecDeque;
    use std::vec::Vec;

    use proptest::prelude::*;

    use super::*;

    /// One end, with its receive queue counted.
    struct End {
        credits: Credits,
        receives: usize,
        arrived: VecDeque<Header>,
        unread: VecDeque<Kind>,
    }

    impl End {
        fn new(window: u16, peer_window: u16) -> Self {
            let mut credits = Credits::new(window);
            credits.open(peer_window);
            Self {
                credits,
                receives: usize::from(window) + SPARE_RECEIVES,
                arrived: VecDeque::new(),
                unread: VecDeque::new(),
            }
        }

        fn send(&mut self, peer: &mut Self, kind: Kind) -> bool {
            let Some(header) = self.credits.header(kind) else {
                return false;
            };
            self.credits.sent(header);
            assert!(peer.receives > 0, "a frame found no receive");
            peer.receives -= 1;
            peer.arrived.push_back(header);
            true
        }

        fn poll(&mut self) -> bool {
            let Some(header) = self.arrived.pop_front() else {
                return false;
            };
            self.credits.received(header).unwrap();
            match header.kind {
                Kind::Credit => self.receives += 1,
                kind => self.unread.push_back(kind),
            }
            true
        }

        fn read(&mut self) -> bool {
            let Some(kind) = self.unread.pop_front() else {
                return false;
            };
            self.receives += 1;
            self.credits.consumed(kind);
            true
        }

        fn catch_up(&mut self, peer: &mut Self) -> bool {
            self.poll() | self.read() | self.send(peer, Kind::Credit)
        }
    }

    proptest! {
        #[test]
        fn no_schedule_starves_a_frame_of_its_receive_or_deadlocks(
            windows in (1..9u16, 1..9u16),
            steps in prop::collection::vec((any::<bool>(), 0..5u8), 0..400),
        ) {
            let mut a = End::new(windows.0, windows.1);
            let mut b = End::new(windows.1, windows.0);
            for (first, step) in steps {
                let (end, peer) = if first { (&mut a, &mut b) } else { (&mut b, &mut a) };
                match step {
                    0 => end.send(peer, Kind::Data),
                    1 => end.send(peer, Kind::Offer),
                    2 => end.send(peer, Kind::Credit),
                    3 => end.poll(),
                    _ => end.read(),
                };
            }
            let settles = (0..100).any(|_| !(a.catch_up(&mut b) | b.catch_up(&mut a)));
            prop_assert!(settles);
            for end in [a, b] {
                prop_assert_eq!(end.credits.open_offers(), 0);
                prop_assert!(end.credits.header(Kind::Data).is_some());
            }
        }

        #[test]
        fn a_peer_never_makes_us_hold_more_than_the_window(
            frames in prop::collection::vec((0..6u32, 0..3u32), 0..50),
        ) {
            let mut credits = Credits::new(4);
            let held: Vec<_> = frames
                .into_iter()
                .filter_map(|(kind, returned)| Header::parse(kind << 24 | returned).ok())
                .filter(|&header| credits.received(header).is_ok() && header.kind != Kind::Credit)
                .collect();
            prop_assert!(held.len() <= 4);
            prop_assert!(held.iter().all(|header| header.credits == 0));
        }
    }

    #[test]
    fn counters_wrap() {
        let (mut a, mut b) = (End::new(3, 3), End::new(3, 3));
        for _ in 0..70_000 {
            assert!(a.send(&mut b, Kind::Offer));
            while a.catch_up(&mut b) | b.catch_up(&mut a) {}
            assert_eq!(a.credits.open_offers(), 0);
        }
    }
}
