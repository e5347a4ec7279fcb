//! What the engine has to do next. Idle queues appear nowhere here, so they cost nothing.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

/// Receives posted to a failed QP are announced only in memory, so the card keeps looking: often at
/// first, then more rarely.
const SHORTEST_SWEEP_GAP: Duration = Duration::from_micros(50);
const LONGEST_SWEEP_GAP: Duration = Duration::from_millis(100);
const QPS_PER_SWEEP: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    /// The ACK or RNR timer of a QP.
    Qp(u32),
    /// The moderation timer of a CQ.
    Cq(u32),
}

#[derive(Default)]
pub(super) struct Agenda {
    /// QPs that may have something to send, in the order they get their turn.
    pub(super) ready: VecDeque<u32>,
    /// Until when the card is busy fetching, or the link with what it has sent.
    pub(super) busy_until: Duration,
    timers: BTreeSet<(Duration, Timer)>,
    /// QPs in the error state that have a receive queue.
    pub(super) failed: BTreeSet<u32>,
    last_swept: u32,
    last_sweep: Duration,
    sweep_gap: Duration,
}

impl Agenda {
    /// Sets or stops a timer whose owner keeps its deadline in `current`.
    pub(super) fn move_timer(
        &mut self,
        timer: Timer,
        current: &mut Option<Duration>,
        deadline: Option<Duration>,
    ) {
        if let Some(old) = std::mem::replace(current, deadline) {
            self.timers.remove(&(old, timer));
        }
        self.timers
            .extend(deadline.map(|deadline| (deadline, timer)));
    }

    pub(super) fn take_expired(&mut self, now: Duration) -> Option<Timer> {
        self.timers
            .first()
            .filter(|(deadline, _)| *deadline <= now)?;
        self.timers.pop_first().map(|(_, timer)| timer)
    }

    /// Looks at failed QPs often again, since the driver is busy with one.
    pub(super) fn hasten_sweeps(&mut self) {
        self.sweep_gap = SHORTEST_SWEEP_GAP;
    }

    /// The failed QPs whose doorbell records are to be reread now.
    pub(super) fn sweep(&mut self, now: Duration) -> Vec<u32> {
        if self.failed.is_empty() || now < self.last_sweep + SHORTEST_SWEEP_GAP {
            return Vec::new();
        }
        let in_turn = self
            .failed
            .range(self.last_swept + 1..)
            .chain(self.failed.range(..=self.last_swept));
        let qps: Vec<_> = in_turn.copied().take(QPS_PER_SWEEP).collect();
        self.last_swept = qps[qps.len() - 1];
        self.last_sweep = now;
        self.sweep_gap = (self.sweep_gap * 2).clamp(SHORTEST_SWEEP_GAP, LONGEST_SWEEP_GAP);
        qps
    }

    pub(super) fn next_timer(&self) -> Option<Duration> {
        self.timers.first().map(|(deadline, _)| *deadline)
    }

    pub(super) fn next_deadline(&self, may_send: bool) -> Option<Duration> {
        let turn = (may_send && !self.ready.is_empty()).then_some(self.busy_until);
        let sweep = (!self.failed.is_empty())
            .then(|| self.last_sweep + self.sweep_gap.max(SHORTEST_SWEEP_GAP));
        [turn, sweep, self.next_timer()].into_iter().flatten().min()
    }
}
