//! The state behind every handle of a simulation, its clock, and the taking of turns.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use bareverbs_hal::Instant;

use super::machine::Machine;
use crate::Fabric;
use crate::rng::Rng;

/// How far a step goes for a program that asks to be called again at once.
const BUSY_STEP: Duration = Duration::from_micros(1);
/// How far a step goes when nobody has a deadline.
pub(super) const IDLE_STEP: Duration = Duration::from_millis(1);

pub(super) struct World {
    pub(super) fabric: Fabric,
    pub(super) machines: Vec<Machine>,
    pub(super) rng: Rng,
    turns: Option<Turns>,
}

/// Blocking programs, of which one runs at a time.
struct Turns {
    /// When each program next wants to run; none once it has ended.
    deadlines: Vec<Option<Instant>>,
    running: usize,
    /// The first panic, after which the other programs are unwound.
    panic: Option<Box<dyn Any + Send>>,
}

impl World {
    pub(super) fn now(&self) -> Instant {
        Instant::ZERO + self.fabric.now()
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
    }

    /// Ends the running program's turn. Time moves once every program has had one.
    fn pass_turn(&mut self, deadline: Option<Instant>) {
        let Some(turns) = &mut self.turns else { return };
        let ended = turns.running;
        turns.deadlines[ended] = deadline;
        let count = turns.deadlines.len();
        let mut others = (1..=count).map(|distance| (ended + distance) % count);
        let Some(next) = others.find(|&program| turns.deadlines[program].is_some()) else {
            return;
        };
        turns.running = next;
        if let Some(&until) = turns
            .deadlines
            .iter()
            .flatten()
            .min()
            .filter(|_| next <= ended)
        {
            self.step(until);
        }
    }
}

pub(super) struct Shared {
    world: Mutex<World>,
    turn_passed: Condvar,
}

impl Shared {
    pub(super) fn new(seed: u64) -> Self {
        let mut rng = Rng::new(seed);
        let world = World {
            fabric: Fabric::new(rng.next_u64()),
            machines: Vec::new(),
            rng,
            turns: None,
        };
        Self {
            world: Mutex::new(world),
            turn_passed: Condvar::new(),
        }
    }

    /// A test that has panicked still drops its devices, so poison is ignored.
    pub(super) fn lock(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn pause(&self, until: Instant) {
        let mut world = self.lock();
        let Some(program) = world.turns.as_ref().map(|turns| turns.running) else {
            return world.step(until);
        };
        world.pass_turn(Some(until));
        self.turn_passed.notify_all();
        self.await_turn(world, program);
    }

    fn await_turn(&self, world: MutexGuard<'_, World>, program: usize) {
        let waiting = |world: &mut World| {
            world
                .turns
                .as_ref()
                .is_some_and(|turns| turns.running != program)
        };
        let world = self
            .turn_passed
            .wait_while(world, waiting)
            .unwrap_or_else(PoisonError::into_inner);
        let failed = world
            .turns
            .as_ref()
            .is_some_and(|turns| turns.panic.is_some());
        drop(world);
        if failed && !thread::panicking() {
            panic::resume_unwind(Box::new("another program panicked"));
        }
    }

    /// Runs `programs` in turns until all have ended, and passes on the first panic.
    pub(super) fn run<'a>(&self, programs: Vec<Box<dyn FnOnce() + Send + 'a>>) {
        let turns = Turns {
            deadlines: vec![Some(Instant::ZERO); programs.len()],
            running: 0,
            panic: None,
        };
        let mut world = self.lock();
        assert!(world.turns.is_none(), "programs are already running");
        world.turns = Some(turns);
        drop(world);
        thread::scope(|scope| {
            for (index, program) in programs.into_iter().enumerate() {
                scope.spawn(move || {
                    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
                        self.await_turn(self.lock(), index);
                        program();
                    }));
                    let mut world = self.lock();
                    if let (Some(turns), Err(panic)) = (&mut world.turns, outcome) {
                        turns.panic.get_or_insert(panic);
                    }
                    world.pass_turn(None);
                    self.turn_passed.notify_all();
                });
            }
        });
        let turns = self.lock().turns.take();
        if let Some(panic) = turns.and_then(|turns| turns.panic) {
            panic::resume_unwind(panic);
        }
    }
}
