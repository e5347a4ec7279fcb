//! The state behind every handle of a simulation, its clock, and the taking of turns.

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread};
use std::time::Duration;

use bareverbs_hal::Instant;

use super::clock::WallClock;
use super::machine::Machine;
use super::real_time::Pacer;
use super::turns::{Cause, Rota, Turns};
use super::undisturbed::Undisturbed;
use crate::rng::Rng;
use crate::{Fabric, NodeId};

/// How far a step goes for a program that asks to be called again at once.
const BUSY_STEP: Duration = Duration::from_micros(1);
/// How far a step goes when nobody has a deadline.
pub(super) const IDLE_STEP: Duration = Duration::from_millis(1);
/// The longest pause in real time, unless the cards do something.
const NAP: Duration = Duration::from_micros(500);
/// What drivers allow a card to come back from a reset, and a little more.
const RESET_WAIT: Duration = Duration::from_millis(1100);

pub(super) struct World {
    pub(super) fabric: Fabric,
    pub(super) machines: Vec<Machine>,
    pub(super) rng: Rng,
    /// Only in real time.
    pub(super) pacer: Option<Pacer>,
    pub(super) machine_at: HashMap<NodeId, usize>,
    rota: Arc<Rota>,
    /// The resets so far, and what may still be skipped of the wait after the last.
    resets: (u64, Duration),
}

impl World {
    pub(super) fn now(&self) -> Instant {
        Instant::ZERO + self.fabric.now()
    }

    /// Passes on what has happened to the cards: to notifiers, and to programs that have paused.
    pub(super) fn deliver(&mut self) {
        while let Some(node) = self.fabric.take_stirred() {
            if let Some(&index) = self.machine_at.get(&node) {
                self.rota.with(|turns| turns.wake(Cause::Card(index)));
                self.deliver_interrupts(index);
            }
        }
    }

    pub(super) fn deliver_interrupts(&mut self, index: usize) {
        let machine = &mut self.machines[index];
        while let Some(vector) = self.fabric.take_interrupt(machine.node) {
            machine.vectors.raise(vector);
        }
    }

    /// How much of `wait` can be skipped: that after a reset, while no card runs that could tell.
    fn skippable(&mut self, wait: Duration) -> Duration {
        let resets = self.fabric.cards_mut().map(|it| it.counters().resets).sum();
        if resets != self.resets.0 {
            self.resets = (resets, RESET_WAIT);
        }
        if self.fabric.cards_mut().any(|it| it.holds_host_memory()) {
            self.resets.1 = Duration::ZERO;
        }
        let skipped = wait.min(self.resets.1);
        self.resets.1 -= skipped;
        skipped
    }

    pub(super) fn step(&mut self, until: Instant) {
        let now = self.fabric.now();
        let wanted = (until != Instant::NEVER).then(|| until.since(Instant::ZERO));
        let wanted = wanted.map(|wanted| {
            if wanted > now {
                wanted
            } else {
                now + BUSY_STEP
            }
        });
        let next = self.fabric.next_deadline().into_iter().chain(wanted).min();
        self.fabric.step(next.unwrap_or(now + IDLE_STEP));
        self.deliver();
    }

    /// Gives the turn to the next program, and moves the clock until there is one.
    fn pass_turn(&mut self) -> Option<Thread> {
        loop {
            let until = match self.rota.with(Turns::pass)? {
                Ok(next) => return next,
                Err(until) => until,
            };
            // Only a thread outside the simulation could end such a wait.
            if until == Instant::NEVER && self.fabric.next_deadline().is_none() {
                self.rota.with(Turns::wake_all);
            }
            self.step(until);
            self.rota.with(|turns| turns.stepped(self.now()));
        }
    }
}

pub(super) struct Shared {
    world: Mutex<World>,
    /// How many threads wait for it.
    waiting: AtomicUsize,
    pub(super) rota: Arc<Rota>,
    /// Only in real time.
    pub(super) clock: Option<WallClock>,
    /// In real time, the cards' thread has had a turn.
    pub(super) worked: (Mutex<()>, Condvar),
}

/// The world at the present time. In real time, what an access makes due is done when this ends.
pub(super) struct Locked<'a> {
    world: MutexGuard<'a, World>,
    clock: Option<&'a WallClock>,
    /// A handler that called `exit` would wait for its own thread's lock. Dropped after that lock.
    _undisturbed: Option<Undisturbed>,
}

impl Deref for Locked<'_> {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut World {
        &mut self.world
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        let world = &mut *self.world;
        if let (Some(pacer), Some(clock)) = (&mut world.pacer, self.clock) {
            pacer.follow_up(&mut world.fabric, clock);
            world.deliver();
        }
    }
}

impl Shared {
    pub(super) fn new(seed: u64, pacer: Option<Pacer>) -> Self {
        let clock = pacer.as_ref().map(|_| WallClock::start());
        let mut rng = Rng::new(seed);
        let world = World {
            fabric: Fabric::new(rng.next_u64()),
            machines: Vec::new(),
            rng,
            pacer,
            machine_at: HashMap::new(),
            rota: Arc::default(),
            resets: (0, Duration::ZERO),
        };
        Self {
            rota: world.rota.clone(),
            world: Mutex::new(world),
            clock,
            waiting: AtomicUsize::new(0),
            worked: Default::default(),
        }
    }

    /// A test that has panicked still drops its devices, so poison is ignored.
    pub(super) fn lock_as_it_is(&self) -> MutexGuard<'_, World> {
        self.world.try_lock().unwrap_or_else(|refusal| {
            // A poisoned one holds the lock.
            drop(refusal);
            self.waiting.fetch_add(1, Relaxed);
            let world = self.world.lock().unwrap_or_else(PoisonError::into_inner);
            self.waiting.fetch_sub(1, Relaxed);
            world
        })
    }

    /// Whether another thread waits for the lock.
    pub(super) fn is_wanted(&self) -> bool {
        self.waiting.load(Relaxed) != 0
    }

    pub(super) fn lock(&self) -> Locked<'_> {
        let _undisturbed = self.clock.as_ref().map(|_| Undisturbed::begin());
        let (mut guard, clock) = (self.lock_as_it_is(), self.clock.as_ref());
        let world = &mut *guard;
        if let (Some(pacer), Some(clock)) = (&mut world.pacer, clock) {
            pacer.prepare(&mut world.fabric, clock);
        }
        Locked {
            world: guard,
            clock,
            _undisturbed,
        }
    }

    pub(super) fn now(&self) -> Instant {
        match &self.clock {
            Some(clock) => Instant::ZERO + clock.now(),
            None => self.lock_as_it_is().now(),
        }
    }

    /// In real time, skips what it may of a wait until `until`, and gives the rest.
    pub(super) fn shorten(&self, until: Instant) -> Duration {
        let wait = until.since(self.now());
        if let Some(clock) = self.clock.as_ref().filter(|_| until != Instant::NEVER) {
            clock.skip(self.lock_as_it_is().skippable(wait));
        }
        until.since(self.now())
    }

    /// Lets the cards and the other programs run until `until` at the latest.
    pub(super) fn pause(&self, until: Instant, cause: Cause) {
        if self.clock.is_some() {
            let nap = self.shorten(until).min(NAP);
            let alone = self.worked.0.lock().unwrap_or_else(PoisonError::into_inner);
            return drop(self.worked.1.wait_timeout(alone, nap));
        }
        let paused = self.rota.with(|turns| {
            turns
                .running()
                .inspect(|&program| turns.pause(program, until, cause))
        });
        match paused.flatten() {
            Some(program) => {
                self.pass_turn();
                self.await_turn(program);
            }
            None => self.lock_as_it_is().step(until),
        }
    }

    fn pass_turn(&self) {
        let next = self.lock_as_it_is().pass_turn();
        if let Some(next) = next.filter(|next| next.id() != thread::current().id()) {
            next.unpark();
        }
    }

    fn await_turn(&self, program: usize) {
        if self.rota.await_turn(program) && !thread::panicking() {
            panic::resume_unwind(Box::new("another program panicked"));
        }
    }

    /// Runs `programs` until all have ended, in turns unless time is real, and passes on the first
    /// panic.
    pub(super) fn run<'a>(&self, programs: Vec<Box<dyn FnOnce() + Send + 'a>>) {
        let mut rota = self.rota.lock();
        assert!(rota.is_none(), "programs are already running");
        *rota = Some(Turns::new(programs.len()));
        drop(rota);
        let take_turns = self.clock.is_none();
        thread::scope(|scope| {
            for (index, program) in programs.into_iter().enumerate() {
                scope.spawn(move || {
                    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
                        if take_turns {
                            self.await_turn(index);
                        }
                        program();
                    }));
                    self.rota.with(|turns| turns.end(index, outcome.err()));
                    if take_turns {
                        self.pass_turn();
                    }
                });
            }
        });
        let turns = self.rota.lock().take();
        if let Some(panic) = turns.and_then(|turns| turns.panic) {
            panic::resume_unwind(panic);
        }
    }
}
