//! Cards that work by themselves, on the wall clock.
//!
//! Whoever touches a card does the work that this makes due, so that a doorbell needs no other
//! thread to be scheduled. A thread of the simulation's own does the rest.
//!
//! Cards with more work than the processor can do are slower cards: the thread alone works on
//! their backlog, and rests now and then so that programs can reach them.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};

use super::clock::WallClock;
use super::world::Shared;
use crate::Fabric;

/// Work that is due this soon is done at once, since no sleep is so short.
const LOOKAHEAD: Duration = Duration::from_micros(50);
/// How many steps are taken before the cards are left to others.
const STEPS_AT_ONCE: usize = 16;
/// How long the thread works without catching up before it rests.
const STINT: Duration = Duration::from_millis(1);
/// The lock is not fair: a program gets it only if it stays free until that program has woken.
const REST: Duration = Duration::from_micros(500);

/// What lies beyond a fabric's taps.
pub(crate) trait Outside: Send {
    /// Readable when [`Self::receive`] has work.
    fn descriptor(&self) -> Arc<OwnedFd>;

    /// Takes in what has arrived.
    fn receive(&mut self, fabric: &mut Fabric);

    /// Steps `fabric` to `due` or to something sooner, and collects what that sends.
    fn step(&mut self, fabric: &mut Fabric, due: Duration);

    /// Passes on what has been collected. If some has to wait, says when to call again.
    fn send(&mut self, fabric: &mut Fabric) -> Option<Duration>;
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

    /// Brings the cards to the present, from which an access starts its timers.
    pub(super) fn catch_up(&mut self, fabric: &mut Fabric, clock: &WallClock) {
        if self.overloaded {
            return;
        }
        let (due, now) = (self.work(fabric, clock), clock.now());
        if due > now {
            self.step(fabric, now);
        }
    }

    /// Does what an access has made due, and leaves the rest to the thread.
    pub(super) fn follow_up(&mut self, fabric: &mut Fabric, clock: &WallClock) {
        if !self.overloaded {
            self.work(fabric, clock);
        }
        if self.send(fabric, clock) < self.wake_at {
            self.wake();
        }
    }

    /// Says when there is more to do.
    fn send(&mut self, fabric: &mut Fabric, clock: &WallClock) -> Duration {
        let again = self.outside.as_mut().and_then(|it| it.send(fabric));
        let again = again.map(|wait| clock.now() + wait);
        let due = again.into_iter().chain(fabric.next_deadline()).min();
        due.unwrap_or(Duration::MAX)
    }

    pub(super) fn wake(&mut self) {
        self.wake_at = Duration::ZERO;
        _ = rustix::io::write(&self.alarm.0, &[0]);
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
        let thread = without_signals(|| builder.spawn(move || run(&for_thread)))?;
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

/// A thread made in `spawn` takes none of the program's signals.
fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let spawned = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
        spawned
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
    let mut has_arrivals = false;
    let mut busy_since = Instant::now();
    loop {
        let mut guard = shared.lock_as_it_is();
        let world = &mut *guard;
        let Some(pacer) = world.pacer.as_mut().filter(|pacer| !pacer.stopping) else {
            return;
        };
        let fabric = &mut world.fabric;
        if has_arrivals {
            pacer.catch_up(fabric, clock);
            pacer.outside.iter_mut().for_each(|it| it.receive(fabric));
        }
        pacer.work(fabric, clock);
        let due = pacer.send(fabric, clock);
        pacer.wake_at = due;
        // Cards in other processes would not slow down with these.
        let is_behind = pacer.outside.is_none() && due <= clock.now();
        let must_rest = is_behind && busy_since.elapsed() >= STINT;
        pacer.overloaded = must_rest || (is_behind && pacer.overloaded);
        let alarm = pacer.alarm.1.clone();
        let outside = pacer.outside.as_ref().map(|it| it.descriptor());
        world.deliver();
        drop(guard);
        shared.worked.notify_all();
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
        has_arrivals = is_readable;
        if must_rest || !is_behind {
            busy_since = Instant::now();
        }
    }
}
