//! Blocking programs, of which one runs at a time. A step wakes only those that it concerns.

use std::any::Any;
use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread};

use bareverbs_hal::Instant;

use crate::fabric::Deadlines;

/// How many polling programs a step wakes with no cause, in turn, so that each soon notices what
/// the simulation cannot see: a flag that another has set, or a second card.
const WOKEN_UNASKED: usize = 2;

/// What ends a pause before its deadline.
#[derive(Clone, Copy)]
pub(super) enum Cause {
    /// Any step.
    Step,
    /// Anything that happens to the card of this machine.
    Card(usize),
    /// One of this machine's notifiers.
    Notifier(usize),
}

#[derive(Default)]
pub(super) struct Turns {
    threads: Vec<Option<Thread>>,
    running: Option<usize>,
    live: BTreeSet<usize>,
    /// Those that run before the clock next moves.
    ready: BTreeSet<usize>,
    deadlines: Deadlines<Instant>,
    stepping: Vec<usize>,
    polling: BTreeSet<usize>,
    last_woken_unasked: usize,
    /// By machine. A program that has since been woken otherwise is woken once in vain.
    on_card: Vec<Vec<usize>>,
    on_notifier: Vec<Vec<usize>>,
    /// The first panic, after which the other programs are unwound.
    pub(super) panic: Option<Box<dyn Any + Send>>,
}

fn enlist(lists: &mut Vec<Vec<usize>>, machine: usize, program: usize) {
    if lists.len() <= machine {
        lists.resize(machine + 1, Vec::new());
    }
    if !lists[machine].contains(&program) {
        lists[machine].push(program);
    }
}

impl Turns {
    pub(super) fn new(programs: usize) -> Self {
        Self {
            threads: vec![None; programs],
            running: Some(0).filter(|_| programs > 0),
            live: (0..programs).collect(),
            ready: (1..programs).collect(),
            ..Self::default()
        }
    }

    pub(super) fn running(&self) -> Option<usize> {
        self.running
    }

    pub(super) fn pause(&mut self, program: usize, until: Instant, cause: Cause) {
        self.deadlines.set(program, Some(until));
        self.ready.remove(&program);
        match cause {
            Cause::Step => self.stepping.push(program),
            Cause::Card(machine) => {
                self.polling.insert(program);
                enlist(&mut self.on_card, machine, program);
            }
            Cause::Notifier(machine) => enlist(&mut self.on_notifier, machine, program),
        }
    }

    pub(super) fn end(&mut self, program: usize, panic: Option<Box<dyn Any + Send>>) {
        self.panic = self.panic.take().or(panic);
        self.live.remove(&program);
        self.ready.remove(&program);
        if self.panic.is_some() {
            self.wake_all();
        }
    }

    pub(super) fn wake_all(&mut self) {
        self.ready.clone_from(&self.live);
    }

    pub(super) fn wake(&mut self, cause: Cause) {
        let programs = match cause {
            Cause::Step => Some(&mut self.stepping),
            Cause::Card(machine) => self.on_card.get_mut(machine),
            Cause::Notifier(machine) => self.on_notifier.get_mut(machine),
        };
        let programs = programs.into_iter().flat_map(|list| list.drain(..));
        self.ready
            .extend(programs.filter(|program| self.live.contains(program)));
    }

    /// Wakes those that a step to `now` concerns, whatever the cards did in it.
    pub(super) fn stepped(&mut self, now: Instant) {
        self.wake(Cause::Step);
        (self.ready).extend(std::iter::from_fn(|| self.deadlines.take_due(now)));
        let later = self.polling.range(self.last_woken_unasked + 1..);
        for &program in later.chain(&self.polling).take(WOKEN_UNASKED) {
            self.ready.insert(program);
            self.last_woken_unasked = program;
        }
    }

    /// Gives the turn to a program that is ready. If there is none, the error says how far the
    /// clock may move.
    pub(super) fn pass(&mut self) -> Result<Option<Thread>, Instant> {
        self.running = self.ready.pop_first();
        match self.running {
            Some(program) => {
                self.deadlines.set(program, None);
                self.polling.remove(&program);
                Ok(self.threads[program].clone())
            }
            None => self.deadlines.first().map_or(Ok(None), Err),
        }
    }
}

/// The turns, while programs are running. It is locked after the world, if both are.
#[derive(Default)]
pub(super) struct Rota(Mutex<Option<Turns>>);

impl Rota {
    pub(super) fn lock(&self) -> MutexGuard<'_, Option<Turns>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn with<T>(&self, action: impl FnOnce(&mut Turns) -> T) -> Option<T> {
        self.lock().as_mut().map(action)
    }

    /// Blocks until it is `program`'s turn, and says whether another has panicked.
    pub(super) fn await_turn(&self, program: usize) -> bool {
        loop {
            let turn = self.with(|turns| {
                turns.threads[program].get_or_insert_with(thread::current);
                (turns.running == Some(program)).then_some(turns.panic.is_some())
            });
            match turn.flatten() {
                Some(has_failed) => return has_failed,
                None => thread::park(),
            }
        }
    }
}
