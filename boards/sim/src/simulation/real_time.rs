//! Cards that work by themselves, on the wall clock.
//!
//! Whoever touches a card does the work that this makes due, so that a doorbell needs no other
//! thread to be scheduled. So does a program that spins on a queue. A thread of the simulation's
//! own does the rest, and is woken only for what comes while nobody holds the cards.
//!
//! Cards with more work than the processor can do are slower cards: the thread alone works on
//! their backlog, and rests now and then for programs that wait to reach them.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};

use super::clock::WallClock;
use super::undisturbed::Undisturbed;
use super::world::{Shared, World};
use crate::{Fabric, SimCard};

/// Work that is due this soon is done at once, since no sleep is so short.
const LOOKAHEAD: Duration = Duration::from_micros(50);
/// How many steps are taken before the cards are left to others.
const STEPS_AT_ONCE: usize = 16;
/// How long the thread works without catching up before it rests.
const STINT: Duration = Duration::from_millis(1);
/// The lock is not fair: a program gets it only if it stays free until that program has woken.
const REST: Duration = Duration::from_micros(500);
/// How many batches of arrivals are taken in before the cards are left to others.
const BATCHES_AT_ONCE: usize = 2;
/// The longest that anybody spins for news, which spares another process the waking of this one.
const LONGEST_WATCH: Duration = Duration::from_micros(200);

/// What lies beyond a fabric's taps.
pub(crate) trait Outside: Send {
    /// Readable when [`Self::attend`] has work.
    fn descriptor(&self) -> Arc<OwnedFd>;

    /// Sees to those who have come, rung or gone.
    fn attend(&mut self);

    /// Whether [`Self::receive`] has work. This makes no system call.
    fn has_news(&self) -> bool;

    /// Has later news make the descriptor readable, or not.
    fn want_bells(&self, wanted: bool);

    /// Takes in a batch of what has arrived. A step must follow.
    fn receive(&mut self, fabric: &mut Fabric);

    /// Steps `fabric` to `due` or to something sooner, and passes on what that sends.
    fn step(&mut self, fabric: &mut Fabric, due: Duration);

    /// Ends a spell of work. If the cards have to wait for somebody, says when to call again.
    fn finish(&mut self, fabric: &mut Fabric) -> Option<Duration>;
}

/// Keeps a fabric up with the wall clock.
pub(super) struct Pacer {
    pub(super) outside: Option<Box<dyn Outside>>,
    /// What is sent into the first wakes the thread at the second.
    alarm: (UnixStream, Arc<OwnedFd>),
    /// When the thread wakes by itself; zero while it is awake.
    wake_at: Duration,
    /// The thread has worked for a whole [`STINT`], and has not caught up since.
    overloaded: bool,
    /// What the thread was last woken to be ready for. It keeps that time even if the timer stops,
    /// so that the next timer need not wake it.
    promised: Duration,
    stopping: bool,
}

impl Pacer {
    pub(super) fn new() -> io::Result<Self> {
        let (button, bell) = UnixStream::pair()?;
        button.set_nonblocking(true)?;
        Ok(Self {
            outside: None,
            alarm: (button, Arc::new(bell.into())),
            wake_at: Duration::ZERO,
            overloaded: false,
            promised: Duration::ZERO,
            stopping: false,
        })
    }

    fn step(&mut self, fabric: &mut Fabric, due: Duration) {
        match &mut self.outside {
            Some(outside) => outside.step(fabric, due),
            None => fabric.step(due),
        }
    }

    /// Does a bounded part of the work that is due, in order, and says when there is more.
    fn work(&mut self, fabric: &mut Fabric, clock: &WallClock) -> Duration {
        let horizon = clock.now() + LOOKAHEAD;
        for _ in 0..STEPS_AT_ONCE {
            match fabric.next_deadline().unwrap_or(Duration::MAX) {
                due if due > horizon => return due,
                due => self.step(fabric, due),
            }
        }
        Duration::ZERO
    }

    /// Brings the cards to the present, from which timers start.
    fn catch_up(&mut self, fabric: &mut Fabric, clock: &WallClock) {
        let (due, now) = (self.work(fabric, clock), clock.now());
        if due > now {
            self.step(fabric, now);
        }
    }

    fn has_news(&self) -> bool {
        self.outside.as_ref().is_some_and(|it| it.has_news())
    }

    /// Does a bounded part of what is due, and of what has arrived.
    fn turn(&mut self, fabric: &mut Fabric, clock: &WallClock) {
        self.work(fabric, clock);
        for _ in 0..BATCHES_AT_ONCE {
            if !self.has_news() {
                break;
            }
            // Even when overloaded: cards in other processes do not slow down with these.
            self.catch_up(fabric, clock);
            self.outside.iter_mut().for_each(|it| it.receive(fabric));
            self.step(fabric, fabric.now());
            self.work(fabric, clock);
        }
    }

    /// Spins for up to `time` until the cards have work or are wanted, and says whether they are.
    fn watch(
        &self,
        fabric: &mut Fabric,
        shared: &Shared,
        clock: &WallClock,
        time: Duration,
    ) -> bool {
        let end = clock.now() + time.min(LONGEST_WATCH);
        let due = fabric.next_deadline().unwrap_or(Duration::MAX);
        loop {
            let now = clock.now();
            let is_over = self.has_news() || shared.is_wanted() || now >= due;
            if is_over || now >= end {
                return is_over;
            }
            std::hint::spin_loop();
        }
    }

    /// Before an access. Whoever holds the cards needs no bell.
    pub(super) fn prepare(&mut self, fabric: &mut Fabric, clock: &WallClock) {
        self.outside.iter().for_each(|it| it.want_bells(false));
        if !self.overloaded {
            self.catch_up(fabric, clock);
        }
    }

    /// Does what an access has made due, and leaves the rest to the thread.
    pub(super) fn follow_up(&mut self, fabric: &mut Fabric, clock: &WallClock) {
        if !self.overloaded {
            self.turn(fabric, clock);
        }
        let due = self.leave(fabric, clock);
        if due < self.wake_at {
            self.promised = due;
            self.wake();
        }
    }

    /// Makes ready for nobody to hold the cards, and says when there is more to do.
    fn leave(&mut self, fabric: &mut Fabric, clock: &WallClock) -> Duration {
        let again = self.outside.as_mut().and_then(|it| it.finish(fabric));
        let again = again.map(|wait| clock.now() + wait);
        self.outside.iter().for_each(|it| it.want_bells(true));
        let news = self.has_news().then_some(Duration::ZERO);
        let due = [again, news, fabric.next_deadline()].into_iter().flatten();
        due.min().unwrap_or(Duration::MAX)
    }

    pub(super) fn wake(&mut self) {
        self.wake_at = Duration::ZERO;
        _ = rustix::io::write(&self.alarm.0, &[0]);
    }
}

impl SimCard {
    /// Lends the card the CPU of a thread that keeps finding nothing to do, and says whether it did.
    pub(crate) fn idle(&self) -> bool {
        /// More than a program makes that looks at each of its queues and then goes on.
        const EMPTY_POLLS: u32 = 16;
        /// After this long without traffic none is watched for, since the program may have other work.
        const LULL: Duration = Duration::from_millis(2);
        thread_local! {
            static POLLS: Cell<u32> = const { Cell::new(0) };
            /// The card's count of DMA accesses, and since when this thread has seen it so.
            static SEEN: Cell<(u64, Duration)> = const { Cell::new((0, Duration::ZERO)) };
        }
        POLLS.set((POLLS.get() + 1) % EMPTY_POLLS);
        let (0, Some(clock)) = (POLLS.get(), &self.shared.clock) else {
            return false;
        };
        let look = |world: &mut World| {
            let (pacer, fabric) = (world.pacer.as_mut()?, &mut world.fabric);
            pacer.turn(fabric, clock);
            let card = fabric.card_mut(world.machines[self.index].node);
            let (accesses, (seen, since)) = (card.counters().dma_accesses, SEEN.get());
            if accesses != seen {
                // The program may have something to find.
                SEEN.set((accesses, clock.now()));
                return Some(());
            }
            let time = (since + LULL).saturating_sub(clock.now());
            (pacer.watch(fabric, &self.shared, clock, time)).then_some(())
        };
        if self.shared.is_wanted() || look(&mut self.shared.lock()).is_none() {
            // Another thread, or the peer, may be waiting for this CPU.
            thread::yield_now();
        }
        true
    }
}

/// The thread of a real-time simulation, which ends when this is dropped.
pub(super) struct Worker {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    pub(super) fn start(shared: &Arc<Shared>) -> io::Result<Self> {
        let for_thread = shared.clone();
        let builder = thread::Builder::new().name("simulated cards".into());
        let _takes_no_signals = Undisturbed::begin();
        let thread = builder.spawn(move || run(&for_thread))?;
        Ok(Self {
            shared: shared.clone(),
            thread: Some(thread),
        })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some(pacer) = &mut self.shared.lock_as_it_is().pacer {
            (pacer.stopping, pacer.outside) = (true, None);
            pacer.wake();
        }
        // A panic there has been printed.
        _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Asks for short time slices, with which Linux 6.12 and later let this thread interrupt a program
/// that spins on memory. Earlier kernels do so anyway, or ignore the request.
#[cfg(target_os = "linux")]
fn ask_to_run_promptly() {
    const SLICE_NANOS: u64 = 100_000;
    // SAFETY: all zeros is a valid `sched_attr`, and the kernel keeps to the size given.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let size = size_of_val(&attributes);
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0 {
            attributes.sched_runtime = SLICE_NANOS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

fn run(shared: &Shared) {
    #[cfg(target_os = "linux")]
    ask_to_run_promptly();
    let Some(clock) = &shared.clock else { return };
    let mut is_called = false;
    let mut busy_since = Instant::now();
    loop {
        let mut guard = shared.lock_as_it_is();
        let world = &mut *guard;
        let Some(pacer) = world.pacer.as_mut().filter(|pacer| !pacer.stopping) else {
            return;
        };
        let fabric = &mut world.fabric;
        let began = clock.now();
        if let Some(outside) = &mut pacer.outside {
            outside.want_bells(false);
            if is_called {
                outside.attend();
            }
        }
        pacer.turn(fabric, clock);
        world.deliver();
        shared.worked.1.notify_all();

        let (Some(pacer), fabric) = (&mut world.pacer, &mut world.fabric) else {
            return;
        };
        if pacer.outside.is_some() {
            // For no longer than the work took, so at worst that costs twice as much.
            pacer.watch(fabric, shared, clock, clock.now() - began);
        }
        let (due, now) = (pacer.leave(fabric, clock), clock.now());
        let due = if pacer.promised > now {
            due.min(pacer.promised)
        } else {
            due
        };
        pacer.wake_at = due;
        let is_behind = due <= now;
        let must_rest = is_behind && shared.is_wanted() && busy_since.elapsed() >= STINT;
        pacer.overloaded = must_rest || (is_behind && pacer.overloaded);
        let alarm = pacer.alarm.1.clone();
        let outside = pacer.outside.as_ref().map(|it| it.descriptor());
        drop(guard);
        if must_rest {
            thread::sleep(REST);
        }

        let watched = [&alarm, outside.as_ref().unwrap_or(&alarm)];
        let mut watched = watched.map(|fd| PollFd::from_borrowed_fd(fd.as_fd(), PollFlags::IN));
        let timeout = due.saturating_sub(clock.now()).try_into().ok();
        _ = poll(&mut watched, timeout.as_ref());
        let [is_alarmed, is_readable] = watched.map(|fd| !fd.revents().is_empty());
        if is_alarmed {
            _ = rustix::io::read(&alarm, &mut [0; 64]);
        }
        is_called = is_readable;
        if must_rest || !is_behind {
            busy_since = Instant::now();
        }
    }
}
