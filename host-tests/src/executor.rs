//! An executor on virtual time that polls a task only when it has been woken, so a lost wake-up shows.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use bareverbs::asynch::AsyncNode;
use bareverbs::{Instant, Node, Platform};
use bareverbs_sim::Simulation;

/// How far the clock moves in a round while some task has work.
const BUSY_STEP: Duration = Duration::from_micros(1);

struct Wakeup {
    task: usize,
    is_queued: AtomicBool,
    queue: Arc<Mutex<VecDeque<usize>>>,
}

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        if !self.is_queued.swap(true, Relaxed) {
            self.queue.lock().unwrap().push_back(self.task);
        }
    }
}

struct Slot {
    future: Option<Pin<Box<dyn Future<Output = ()>>>>,
    wakeup: Arc<Wakeup>,
    polls: usize,
}

/// The simulation's time, for tasks.
#[derive(Clone)]
pub struct Clock(Rc<Timers>);

struct Timers {
    now: Cell<Instant>,
    issued: Cell<u64>,
    wakers: RefCell<BTreeMap<(Instant, u64), Waker>>,
}

struct Timer<'a>(&'a Timers, (Instant, u64));

impl Drop for Timer<'_> {
    fn drop(&mut self) {
        self.0.wakers.borrow_mut().remove(&self.1);
    }
}

impl Clock {
    /// The time at which the running task was polled.
    pub fn now(&self) -> Instant {
        self.0.now.get()
    }

    /// Ends at `time`.
    pub async fn until(&self, time: Instant) {
        let timers = &*self.0;
        let timer = Timer(
            timers,
            (time, timers.issued.replace(timers.issued.get() + 1)),
        );
        poll_fn(|context| {
            if self.now() >= time {
                return Poll::Ready(());
            }
            (timers.wakers.borrow_mut()).insert(timer.1, context.waker().clone());
            Poll::Pending
        })
        .await;
    }

    /// Ends after `time`.
    pub async fn sleep(&self, time: Duration) {
        self.until(self.now() + time).await;
    }
}

/// A spawned future, and its value once it has one.
pub struct Task<T> {
    index: usize,
    value: Rc<RefCell<Option<T>>>,
}

impl<T> Task<T> {
    /// Whether it has a value.
    pub fn has_ended(&self) -> bool {
        self.value.borrow().is_some()
    }
}

/// Runs tasks and a simulation in turns.
pub struct Executor<'a> {
    sim: &'a Simulation,
    slots: Vec<Slot>,
    woken: Arc<Mutex<VecDeque<usize>>>,
    clock: Clock,
    /// How long the cards run before each poll of a task.
    pub delay: Box<dyn FnMut() -> Duration>,
}

impl<'a> Executor<'a> {
    /// One with no tasks.
    pub fn new(sim: &'a Simulation) -> Self {
        Self {
            sim,
            slots: Vec::new(),
            woken: Arc::default(),
            clock: Clock(Rc::new(Timers {
                now: Cell::new(sim.now()),
                issued: Cell::new(0),
                wakers: RefCell::default(),
            })),
            delay: Box::new(|| Duration::ZERO),
        }
    }

    /// Its timers.
    pub fn clock(&self) -> Clock {
        self.clock.clone()
    }

    /// Adds a task, which first runs in the next round.
    pub fn spawn<T: 'static>(&mut self, future: impl Future<Output = T> + 'static) -> Task<T> {
        let (index, value) = (self.slots.len(), Rc::new(RefCell::new(None)));
        let wakeup = Arc::new(Wakeup {
            task: index,
            is_queued: AtomicBool::new(false),
            queue: self.woken.clone(),
        });
        wakeup.clone().wake();
        let place = value.clone();
        self.slots.push(Slot {
            future: Some(Box::pin(
                async move { _ = place.replace(Some(future.await)) },
            )),
            wakeup,
            polls: 0,
        });
        Task { index, value }
    }

    /// Shares `node`, and spawns the task that runs it.
    pub fn share<P: Platform>(&mut self, node: Node<P>) -> AsyncNode<P> {
        let (node, clock) = (AsyncNode::new(node).unwrap(), self.clock());
        let runner = node.clone();
        self.spawn(async move { runner.run(async |until| clock.until(until).await).await });
        node
    }

    /// Drops a task's future.
    pub fn cancel<T>(&mut self, task: Task<T>) {
        self.slots[task.index].future = None;
    }

    /// How often a task has been polled.
    pub fn polls<T>(&self, task: &Task<T>) -> usize {
        self.slots[task.index].polls
    }

    /// Runs until `task` has a value.
    ///
    /// # Panics
    ///
    /// If that takes two minutes of virtual time.
    #[track_caller]
    pub fn finish<T>(&mut self, task: &Task<T>) -> T {
        let deadline = self.sim.now() + Duration::from_secs(120);
        while !task.has_ended() {
            assert!(self.sim.now() < deadline, "the task did not end");
            self.round(deadline, || task.has_ended());
        }
        task.value.take().unwrap()
    }

    /// Spawns `future`, and finishes it.
    #[track_caller]
    pub fn block_on<T: 'static>(&mut self, future: impl Future<Output = T> + 'static) -> T {
        let task = self.spawn(future);
        self.finish(&task)
    }

    /// Runs for `time`.
    pub fn run_for(&mut self, time: Duration) {
        let deadline = self.sim.now() + time;
        while self.sim.now() < deadline {
            self.round(deadline, || false);
        }
    }

    /// Polls those that have been woken, and then lets time pass unless that `is_done`.
    fn round(&mut self, deadline: Instant, is_done: impl Fn() -> bool) {
        let woken = std::mem::take(&mut *self.woken.lock().unwrap());
        for index in woken {
            self.sim.run_for((self.delay)());
            self.clock.0.now.set(self.sim.now());
            let slot = &mut self.slots[index];
            slot.wakeup.is_queued.store(false, Relaxed);
            slot.polls += 1;
            let waker = Waker::from(slot.wakeup.clone());
            (slot.future).take_if(|future| poll_task(future.as_mut(), &waker).is_ready());
        }
        let mut timers = self.clock.0.wakers.borrow_mut();
        let until = match self.woken.lock().unwrap().is_empty() && !is_done() {
            true => (timers.keys().next()).map_or(deadline, |&(time, _)| time.min(deadline)),
            false => self.sim.now() + BUSY_STEP,
        };
        self.sim.step(until);
        while let Some(due) = timers
            .first_entry()
            .filter(|first| first.key().0 <= self.sim.now())
        {
            due.remove().wake();
        }
    }
}

/// A benchmark counts the instructions inside this.
#[inline(never)]
fn poll_task(future: Pin<&mut dyn Future<Output = ()>>, waker: &Waker) -> Poll<()> {
    future.poll(&mut Context::from_waker(waker))
}
