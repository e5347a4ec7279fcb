//! The control task, and what its sequences are written with: the card's state, time and commands.

use core::convert::Infallible;
use core::future::poll_fn;
use core::pin::Pin;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;
use core::task::{Context, Poll, Waker};
use core::{mem, ptr};

use bareverbs_hal::{Instant, OutOfTableMemory, Platform, Shared, TableMemory};

use crate::Error;
use crate::cmd::Command;
use crate::hca::{Hca, Moment, Phase};
use crate::owned::{Room, TableBox};

/// Bounds the work of one poll. A command that ends at once takes one.
const STEPS_PER_POLL: u32 = 32;

/// What the firmware says to a command that it has run. In a `Result<Verdict, _>` the outer error
/// means that the card needs a reset, and `??` makes a refusal mean that too.
pub(super) type Verdict = Result<(), Error>;

/// What a poll lends the task.
struct Turn<P: Platform> {
    hca: *mut Hca<P>,
    steps: u32,
    /// When the task wants its next.
    next: Instant,
}

/// A future's size is the compiler's choice. A test holds it to this.
type FutureRoom<F> = Room<F, 95>;

/// The table memory that a task takes.
pub(crate) const TASK_BYTES: usize = FutureRoom::<()>::BYTES + Shared::<AtomicPtr<()>>::BYTES;

pub(crate) struct Task<P: Platform> {
    cx: Cx<P>,
    future: TableBox<dyn Future<Output = Infallible> + Send>,
    is_in_poll: bool,
}

impl<P: Platform> Task<P> {
    pub(super) fn new<F>(
        memory: &mut dyn TableMemory,
        life: fn(Cx<P>) -> F,
    ) -> Result<Self, OutOfTableMemory>
    where
        F: Future<Output = Infallible> + Send + 'static,
    {
        let cx = Cx(Shared::new(memory, AtomicPtr::default)?);
        let future = life(Cx(cx.0.clone()));
        let future = FutureRoom::reserve(memory)?.map(|room| room.fill(future) as _);
        Ok(Self {
            cx,
            future,
            is_in_poll: false,
        })
    }

    /// Whether a panic has unwound through it, so that it cannot go on.
    pub(crate) fn has_panicked(&self) -> bool {
        self.is_in_poll
    }

    /// Runs it until it has to wait, and says until when.
    pub(crate) fn poll(&mut self, hca: &mut Hca<P>, now: Instant) -> Instant {
        (hca.idle_until, hca.next_look) = (Instant::ZERO, Instant::ZERO);
        (hca.now, self.is_in_poll) = (now, true);
        let mut turn = Turn {
            hca,
            steps: STEPS_PER_POLL,
            next: now,
        };
        self.cx.0.store(&raw mut turn, Relaxed);
        // SAFETY: a box's value never moves.
        let future = unsafe { Pin::new_unchecked(&mut *self.future) };
        let Poll::Pending = future.poll(&mut Context::from_waker(Waker::noop()));
        self.cx.0.store(ptr::null_mut(), Relaxed);
        (hca.tables.operations.has_grown, self.is_in_poll) = (false, false);
        turn.next
    }
}

/// A sequence's way to the card. The state is lent for one call of [`with`](Self::with) at a time,
/// since the program changes it between polls.
pub(super) struct Cx<P: Platform>(Shared<AtomicPtr<Turn<P>>>);

impl<P: Platform> Cx<P> {
    fn with_turn<T>(&self, action: impl FnOnce(&mut Turn<P>, &mut Hca<P>) -> T) -> T {
        let turn = self.0.load(Relaxed);
        assert!(!turn.is_null(), "the card's state is lent twice");
        self.0.store(ptr::null_mut(), Relaxed);
        // SAFETY: only the future calls this, so `Task::poll` is running, and has set both
        // pointers from exclusive borrows. Taking the turn out keeps a nested call from them.
        let outcome = unsafe { action(&mut *turn, &mut *(*turn).hca) };
        self.0.store(turn, Relaxed);
        outcome
    }

    pub(super) fn with<T>(&self, action: impl FnOnce(&mut Hca<P>) -> T) -> T {
        self.with_turn(|_, hca| action(hca))
    }

    pub(super) fn now(&self) -> Instant {
        self.with(|hca| hca.now)
    }

    pub(super) fn phase(&self) -> Phase {
        self.with(|hca| hca.phase())
    }

    /// Ends this poll, and asks for the next by `until`. It may come sooner.
    pub(super) fn pause(&self, until: Instant) -> impl Future<Output = ()> + use<P> {
        self.with_turn(|turn, _| turn.next = until);
        let mut outcome = Poll::Pending;
        poll_fn(move |_| mem::replace(&mut outcome, Poll::Ready(())))
    }

    pub(super) async fn sleep_until(&self, time: Instant) {
        while self.now() < time {
            self.pause(time).await;
        }
    }

    /// Ends this poll if it has done its share.
    pub(super) fn spend_step(&self) -> impl Future<Output = ()> {
        poll_fn(|_| {
            self.with_turn(|turn, hca| {
                turn.next = hca.now;
                let Some(left) = turn.steps.checked_sub(1) else {
                    return Poll::Pending;
                };
                turn.steps = left;
                Poll::Ready(())
            })
        })
    }

    /// Looks after what cannot wait for a sequence to end. Fails if the card needs a reset.
    pub(super) async fn attend(&self) -> Result<(), Error> {
        let watch = |hca: &mut Hca<P>| match hca.phase() {
            Phase::Running | Phase::Draining => hca.watch(),
            Phase::Aborting => Err(Error::NotRunning),
            _ => Ok(false),
        };
        loop {
            self.spend_step().await;
            if !self.with(watch)? {
                return Ok(());
            }
        }
    }

    /// Waits for the command that has been started. Fails if the card needs a reset.
    pub(super) async fn verdict(&self) -> Result<Verdict, Error> {
        self.with(|hca| hca.note(Moment::Started));
        while let Some(later) = self.with(|hca| hca.hcr.poll(hca.now))? {
            self.pause(later).await;
            self.attend().await?;
        }
        Ok(self.with(|hca| {
            hca.note(Moment::Ended);
            hca.hcr.verdict(hca.stage)
        }))
    }

    /// Starts a command that the firmware may refuse, and gives the wait for its verdict.
    pub(super) fn attempt<'a>(
        &'a self,
        command: Command<'_>,
    ) -> impl Future<Output = Result<Verdict, Error>> + use<'a, P> {
        self.with(|hca| hca.hcr.start(&command, hca.stage, hca.now));
        self.verdict()
    }

    /// Starts a command that bring-up can do without, and gives the wait for whether it succeeds.
    pub(super) fn tolerate<'a>(
        &'a self,
        command: Command<'_>,
    ) -> impl Future<Output = Result<bool, Error>> + use<'a, P> {
        self.with(|hca| hca.hcr.start(&command, hca.stage, hca.now));
        async {
            let refusal = self.verdict().await?.err();
            self.with(|hca| hca.tolerated = hca.tolerated.or(refusal));
            Ok(refusal.is_none())
        }
    }

    /// Starts a command whose refusal leaves only a reset, and gives the wait for it.
    pub(super) fn command<'a>(
        &'a self,
        command: Command<'_>,
    ) -> impl Future<Output = Result<(), Error>> + use<'a, P> {
        self.with(|hca| hca.hcr.start(&command, hca.stage, hca.now));
        async { self.verdict().await? }
    }
}
