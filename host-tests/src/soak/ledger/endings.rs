//! When and why connections end, and what must have arrived by then.

use std::time::Duration;

use bareverbs::{Closed, Failure, Instant};

use super::Ledger;
use crate::soak::{Feature, Tally};

/// The manual's figures for the default options.
pub(in crate::soak) const KEEP_ALIVE: Duration = Duration::from_secs(30);
const LINGER: Duration = Duration::from_secs(10);
/// Ample for a node to notice that the time is up, and to flush a queue pair.
const FLUSH_TIME: Duration = Duration::from_millis(100);

/// How a program ends a connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::soak) enum Manner {
    Disconnect,
    /// Or `release`, on a shared queue set.
    Drop,
    Shutdown,
    Abort,
}

impl Manner {
    /// Those that leave the node running.
    pub(in crate::soak) const OF_ONE: [Self; 3] = [Self::Disconnect, Self::Drop, Self::Abort];
}

#[derive(Default)]
pub(super) struct Life {
    /// No fault has struck since it was opened.
    is_calm: bool,
    connected: Option<Instant>,
    closing: Option<(Manner, Instant)>,
    /// Something had yet to arrive when its program closed it.
    had_backlog: bool,
    /// Its program has left it unpolled, so that its receives may have run out.
    was_deaf: bool,
    /// When its peer died.
    orphaned: Option<Instant>,
    closed: Option<Closed>,
    /// Its peer has ended with no fault, and had got everything.
    has_delivered: bool,
    /// Its peer has ended with no fault, and had not.
    has_lost_messages: bool,
}

impl Life {
    pub(super) fn new(is_calm: bool) -> Self {
        Self {
            is_calm,
            ..Self::default()
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.closed.is_some()
    }

    /// Whether its program was told that everything had arrived.
    pub(super) fn claims_delivery(&self) -> bool {
        self.closed == Some(Closed::Here) && self.manner().is_some_and(|one| one != Manner::Abort)
    }

    /// Whether its program was not told of a loss. One that drops an end sees no completion.
    pub(super) fn hides_loss(&self) -> bool {
        self.has_lost_messages && !self.is_closed()
    }

    fn manner(&self) -> Option<Manner> {
        self.closing.map(|(manner, _)| manner)
    }
}

impl Ledger {
    fn life(&self, end: usize) -> &Life {
        &self.accounts[end].life
    }

    /// From now on any connection may fail.
    pub(in crate::soak) fn disturb(&mut self) {
        self.is_disturbed = true;
        for account in &mut self.accounts {
            account.life.is_calm = false;
        }
    }

    /// The faults are over, and no connection that is opened from now on may fail.
    pub(in crate::soak) fn calm_down(&mut self) {
        self.is_disturbed = false;
    }

    pub(in crate::soak) fn is_calm(&self) -> bool {
        !self.is_disturbed
    }

    pub(in crate::soak) fn connected(&mut self, end: usize, now: Instant) {
        let life = &mut self.accounts[end].life;
        assert!(
            life.connected.is_none() && !life.is_closed(),
            "end {end} came up twice, or after its end"
        );
        life.connected = Some(now);
    }

    /// Its program has ended it. Only an abort overrules an earlier call.
    pub(in crate::soak) fn closing(&mut self, end: usize, manner: Manner, now: Instant) {
        if !self.is_ending(end) || manner == Manner::Abort && !self.life(end).is_closed() {
            let account = &mut self.accounts[end];
            account.life.closing = Some((manner, now));
            account.life.had_backlog = !account.under_way.is_empty();
        }
    }

    pub(in crate::soak) fn is_closing(&self, end: usize) -> bool {
        self.life(end).closing.is_some()
    }

    pub(in crate::soak) fn is_ending(&self, end: usize) -> bool {
        self.is_closing(end) || self.life(end).is_closed()
    }

    pub(in crate::soak) fn deafen(&mut self, end: usize) {
        self.accounts[end].life.was_deaf = true;
    }

    pub(in crate::soak) fn closed(&mut self, end: usize, reason: Closed, now: Instant) {
        let life = self.life(end);
        assert!(!life.is_closed(), "end {end} ended twice");
        assert!(
            reason != Closed::Failed(Failure::LocalLength),
            "end {end} was closed by a message that was too long"
        );
        let was_asked_for = match reason {
            Closed::Here => life.closing.is_some(),
            Closed::Undelivered => life.closing.is_some() && !self.must_deliver(end),
            Closed::ByPeer => self.peer(end).is_none_or(|peer| self.is_ending(peer)),
            _ => false,
        };
        assert!(
            was_asked_for || !life.is_calm || life.connected.is_none(),
            "end {end} ended with no fault: {reason}"
        );
        self.accounts[end].life.closed = Some(reason);
        // It may be gone before the world has seen the overrun strike.
        if reason == Closed::Failed(Failure::CqOverrun) {
            self.expect_overrun(end);
        }
        self.died(end, now);
    }

    /// Nothing that its peer sends to `end` is answered any more.
    pub(in crate::soak) fn died(&mut self, end: usize, now: Instant) {
        if let Some(peer) = self.peer(end) {
            self.accounts[peer].life.orphaned.get_or_insert(now);
        }
    }

    /// Whether nothing excuses the failure of one of its requests.
    pub(super) fn must_deliver(&self, end: usize) -> bool {
        let life = self.life(end);
        let peer = self.peer(end).map(|peer| self.life(peer));
        life.is_calm
            && life.manner() != Some(Manner::Abort)
            && peer.is_some_and(|peer| peer.closing.is_none() && !peer.was_deaf)
    }

    /// `end` is over, and has read all that it will.
    pub(super) fn check_delivery_to(&mut self, end: usize, window: &[u8]) {
        let Some(sender) = self.peer(end) else {
            return;
        };
        let (must_deliver, account) = (self.must_deliver(sender), &mut self.accounts[sender]);
        let has_delivered = account.has_delivered(window);
        assert!(
            has_delivered || !must_deliver,
            "end {sender} closed with no fault, and not all that it had accepted arrived"
        );
        account.life.has_delivered = has_delivered && must_deliver;
        account.life.has_lost_messages = !has_delivered && account.life.is_calm;
    }

    /// Time counts only from `attended`, since when the end's node has missed no poll.
    pub(in crate::soak) fn check_deadlines(&self, end: usize, attended: Instant, now: Instant) {
        let life = self.life(end);
        if let (Some(connected), Some(orphaned)) = (life.connected, life.orphaned) {
            assert!(
                self.is_ending(end) || now <= orphaned.max(connected).max(attended) + KEEP_ALIVE,
                "end {end} has outlived its peer by more than {KEEP_ALIVE:?}"
            );
        }
        if let Some((manner, since)) = life.closing.filter(|_| life.is_calm) {
            let limit = match manner {
                Manner::Abort => FLUSH_TIME,
                _ => LINGER + FLUSH_TIME,
            };
            assert!(
                !self.has_requests(end) || now <= since.max(attended) + limit,
                "end {end} still holds requests {limit:?} after its {manner:?}"
            );
        }
    }

    /// Counts the endings that put a promise to the test.
    pub(in crate::soak) fn count_endings(&self, tally: &mut Tally) {
        for (end, account) in self.accounts.iter().enumerate() {
            let life = &account.life;
            let was_unheard = self.peer(end).is_some_and(|peer| self.life(peer).was_deaf);
            tally.note(match life.manner().filter(|_| life.had_backlog) {
                _ if life.closed == Some(Closed::PeerDead) => Feature::DeadPeer,
                Some(Manner::Abort) if was_unheard && account.has_failed => Feature::Abort,
                _ if was_unheard && life.closed == Some(Closed::Undelivered) => {
                    Feature::LingerExpired
                }
                Some(Manner::Disconnect) if life.has_delivered => Feature::Disconnect,
                Some(Manner::Drop) if life.has_delivered => Feature::Drop,
                Some(Manner::Shutdown) if life.has_delivered => Feature::Shutdown,
                _ => continue,
            });
        }
    }
}
