//! The cards on wall-clock time, shared by the engine thread and the threads that serve sockets.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::SyncSender;
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::Notice;
use crate::wire::Frame;
use crate::{Card, Fabric, NodeId};

/// A sleep shorter than this would overshoot by more than it saves.
const SHORTEST_SLEEP: Duration = Duration::from_micros(30);

/// A card, and the way to interrupt its client.
pub(super) struct Slot {
    pub(super) card: NodeId,
    /// An eventfd for each MSI-X vector that the client listens to.
    pub(super) vectors: BTreeMap<u16, File>,
    /// Vectors that fired while it did not.
    pub(super) pending: BTreeSet<u16>,
    violations_reported: usize,
}

pub(super) struct State {
    pub(super) fabric: Fabric,
    pub(super) slots: Vec<Slot>,
    /// The tap that stands for a network backend, and where its frames go once one has connected.
    pub(super) backend: Option<(NodeId, SyncSender<Frame>)>,
    pub(super) notify: Box<dyn FnMut(Notice) + Send>,
    pub(super) clients: usize,
    pub(super) stopping: bool,
    /// When the engine thread wakes by itself.
    wake_at: Duration,
}

impl State {
    pub(super) fn card(&mut self, slot: usize) -> &mut Card {
        self.fabric.card_mut(self.slots[slot].card)
    }

    /// Passes on all that the cards have produced for the outside.
    fn deliver(&mut self) {
        for (index, slot) in self.slots.iter_mut().enumerate() {
            let card = self.fabric.card_mut(slot.card);
            for command in card.take_trace() {
                (self.notify)(Notice::Command {
                    card: index,
                    command,
                });
            }
            let reported =
                std::mem::replace(&mut slot.violations_reported, card.violations().len());
            for violation in card.violations().iter().skip(reported).cloned() {
                (self.notify)(Notice::Violation {
                    card: index,
                    violation,
                });
            }
            slot.pending
                .extend(std::iter::from_fn(|| card.take_interrupt()));
            let signal = |mut eventfd: &File| eventfd.write_all(&1u64.to_ne_bytes()).is_ok();
            slot.pending
                .retain(|vector| !slot.vectors.get(vector).is_some_and(signal));
        }
        if let Some((tap, backend)) = &self.backend {
            while let Some(frame) = self.fabric.tap_receive(*tap) {
                // A backend that is slow or gone loses frames, as a switch would.
                _ = backend.try_send(frame);
            }
        }
    }
}

pub(super) struct Bench {
    state: Mutex<State>,
    wake_engine: Condvar,
    /// Threads that want the lock. A busy engine thread lets them in first.
    waiting: AtomicUsize,
    started: Instant,
}

impl Bench {
    pub(super) fn new(
        fabric: Fabric,
        cards: &[NodeId],
        notify: Box<dyn FnMut(Notice) + Send>,
    ) -> Self {
        let slot = |&card| Slot {
            card,
            vectors: BTreeMap::new(),
            pending: BTreeSet::new(),
            violations_reported: 0,
        };
        let slots = cards.iter().map(slot).collect();
        let state = State {
            fabric,
            slots,
            backend: None,
            notify,
            clients: 0,
            stopping: false,
            wake_at: Duration::ZERO,
        };
        Self {
            state: Mutex::new(state),
            wake_engine: Condvar::new(),
            waiting: AtomicUsize::new(0),
            started: Instant::now(),
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a simulator thread panicked")
    }

    /// Runs `access` at the present time. No DMA is under way meanwhile.
    pub(super) fn with<T>(&self, access: impl FnOnce(&mut State) -> T) -> T {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let mut state = self.lock();
        self.waiting.fetch_sub(1, Ordering::Relaxed);
        state.fabric.advance(self.started.elapsed());
        let result = access(&mut state);
        state.deliver();
        if state.stopping
            || state
                .fabric
                .next_deadline()
                .is_some_and(|due| due < state.wake_at)
        {
            state.wake_at = Duration::ZERO;
            self.wake_engine.notify_one();
        }
        result
    }

    /// The engine thread: moves packets and fires timers, and sleeps when none is due.
    pub(super) fn run_engine(&self) {
        let mut state = self.lock();
        while !state.stopping {
            state.fabric.advance(self.started.elapsed());
            state.deliver();
            let due = state.fabric.next_deadline().unwrap_or(Duration::MAX);
            let idle = due.saturating_sub(self.started.elapsed());
            if idle >= SHORTEST_SLEEP || self.waiting.load(Ordering::Relaxed) > 0 {
                state.wake_at = due;
                state = self
                    .wake_engine
                    .wait_timeout(state, idle.max(SHORTEST_SLEEP))
                    .expect("a simulator thread panicked")
                    .0;
                state.wake_at = Duration::ZERO;
            }
        }
    }
}
