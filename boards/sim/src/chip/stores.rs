//! The CPU's recent stores to coherent memory, and which of them the card may not see yet.

use std::collections::VecDeque;
use std::ops::Range;

/// How many stores are remembered. A missing barrier shows on the latest ones.
pub(crate) const REMEMBERED: usize = 256;

/// A memory barrier of the host's CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Barrier {
    /// Orders stores to memory.
    Stores,
    /// Also orders them before register writes.
    Doorbell,
}

/// The time between two barriers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Epoch(u64);

/// Stores by bus address. Those to a queue that the card owns are the engine's to watch.
#[derive(Default)]
pub(crate) struct StoreLog {
    /// Newest first.
    recent: VecDeque<(Epoch, Range<u64>)>,
    now: Epoch,
    /// A register write may overtake the stores from here on.
    pub(crate) flushed: Epoch,
    /// While a command runs, what `flushed` was at its go bit.
    pub(crate) command: Option<Epoch>,
    /// A page found to hold no queue and no ICM, which only a command can change. It keeps the
    /// filling of a mailbox cheap.
    pub(crate) plain_page: Range<u64>,
}

pub(crate) fn overlap(first: &Range<u64>, second: &Range<u64>) -> bool {
    first.start.max(second.start) < first.end.min(second.end)
}

impl StoreLog {
    pub(crate) fn record(&mut self, addresses: Range<u64>) {
        match self.recent.front_mut() {
            Some((epoch, last)) if (*epoch, last.end) == (self.now, addresses.start) => {
                last.end = addresses.end
            }
            _ => {
                self.recent.truncate(REMEMBERED);
                self.recent.push_front((self.now, addresses));
            }
        }
    }

    pub(crate) fn pass(&mut self, barrier: Barrier) {
        self.now.0 += 1;
        if barrier == Barrier::Doorbell {
            self.flushed = self.now;
        }
    }

    fn since(&self, first: Epoch) -> impl Iterator<Item = &Range<u64>> {
        let stores = self
            .recent
            .iter()
            .take_while(move |(epoch, _)| *epoch >= first);
        stores.map(|(_, addresses)| addresses)
    }

    /// Whether the next store may overtake one to `addresses`.
    pub(crate) fn is_unordered(&self, addresses: &Range<u64>) -> bool {
        self.since(self.now).any(|store| overlap(store, addresses))
    }

    /// Whether the next register write may overtake a store to `addresses`.
    pub(crate) fn is_unflushed(&self, addresses: &Range<u64>) -> bool {
        self.since(self.flushed)
            .any(|store| overlap(store, addresses))
    }

    /// The stores that the running command's go bit came before, or may have overtaken.
    pub(crate) fn behind_command(&self) -> impl Iterator<Item = &Range<u64>> {
        self.command.into_iter().flat_map(|first| self.since(first))
    }
}
