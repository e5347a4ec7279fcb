//! The driver's lock-free lists and its arming under loom's interleavings and memory orders.
//!
//! Their own source files are built here, over loom's atomics.

use std::ptr::NonNull;

use bareverbs_hal::Heap;
use loom::sync::Arc;
use loom::sync::atomic::{self, AtomicBool, AtomicPtr, Ordering::Relaxed};
use loom::thread;

#[expect(dead_code, reason = "its sizes do not matter here")]
#[path = "../../mlx4-driver/src/verbs/worklist.rs"]
mod worklist;

#[path = "../../mlx4-driver/src/owned/list.rs"]
mod list;

#[expect(dead_code, reason = "only what races is tested here")]
#[path = "../../mlx4-driver/src/verbs/arming.rs"]
mod arming;

#[expect(dead_code, reason = "only what races is tested here")]
#[path = "../../mlx4-driver/src/owned/sleeper.rs"]
mod sleeper;

/// What `list` knows of a resource, and a fact that its last user has left in it.
#[derive(Default)]
struct Header {
    next: AtomicPtr<Header>,
    is_used: AtomicBool,
}

struct Dropped(NonNull<Header>);

impl Dropped {
    fn header(&self) -> &Header {
        // SAFETY: the test keeps each header alive for longer than the list.
        unsafe { self.0.as_ref() }
    }
}

/// Each further preemption takes many times as long. `LOOM_MAX_PREEMPTIONS` asks for more.
fn model(test: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(2);
    model.check(test);
}

/// Runs `write` on two threads, and `read` on a third meanwhile. It is spawned last because loom
/// seldom moves an earlier thread's first load behind the others' writes.
fn race<S: 'static, T: 'static>(shared: &Arc<S>, write: fn(&S, usize), read: fn(&S) -> T) -> T {
    let writers = [0, 1].map(|which| {
        let shared = shared.clone();
        thread::spawn(move || write(&shared, which))
    });
    let shared = shared.clone();
    let outcome = thread::spawn(move || read(&shared)).join().unwrap();
    for writer in writers {
        writer.join().unwrap();
    }
    outcome
}

/// Two facts, with no ordering of their own, and the index under which each is announced.
struct News {
    list: worklist::Worklist,
    facts: [AtomicBool; 2],
    indices: [u32; 2],
}

impl News {
    fn announce(&self, fact: usize) {
        self.facts[fact].store(true, Relaxed);
        self.list.add(self.indices[fact]);
    }

    /// The facts that the next index shows.
    fn take(&self) -> Option<[bool; 2]> {
        let index = self.list.take()?;
        Some([0, 1].map(|fact| self.indices[fact] == index && self.facts[fact].load(Relaxed)))
    }
}

fn every_fact_is_seen(indices: [u32; 2], already_listed: Option<u32>) {
    model(move || {
        let news = Arc::new(News {
            list: worklist::Worklist::new(&mut Heap, 2).unwrap(),
            facts: Default::default(),
            indices,
        });
        already_listed.inspect(|&index| news.list.add(index));
        let early = race(&news, News::announce, News::take);
        let late = [
            news.take(),
            (indices[0] != indices[1]).then(|| news.take()).flatten(),
        ];
        assert!(news.list.is_empty());
        let is_seen = |fact: usize| {
            late.iter()
                .chain([&early])
                .flatten()
                .any(|shown| shown[fact])
        };
        assert!(is_seen(0) && is_seen(1));
    });
}

#[test]
fn a_worklist_loses_neither_of_two_indices() {
    every_fact_is_seen([0, 1], None);
}

#[test]
fn a_worklist_has_an_index_once_however_many_add_it() {
    every_fact_is_seen([0, 0], None);
}

#[test]
fn an_index_that_is_added_as_it_is_taken_still_brings_its_fact() {
    every_fact_is_seen([0, 1], Some(0));
}

#[test]
fn each_dropped_resource_is_taken_once_and_after_its_last_use() {
    type Shared = (list::DroppedList, [Header; 2]);
    fn last_use((list, headers): &Shared, which: usize) {
        headers[which].is_used.store(true, Relaxed);
        list.push(Dropped(NonNull::from(&headers[which])));
    }
    fn sweep((list, _): &Shared) -> Vec<NonNull<Header>> {
        let mut dropped = list.take();
        let taken = std::iter::from_fn(|| dropped.pop()).take(3);
        let taken = taken.inspect(|resource| assert!(resource.header().is_used.load(Relaxed)));
        taken.map(|resource| resource.0).collect()
    }
    model(|| {
        let shared = Arc::new(Shared::default());
        let mut taken = [race(&shared, last_use, sweep), sweep(&shared)].concat();
        taken.sort();
        assert_eq!(taken, shared.1.each_ref().map(NonNull::from));
    });
}

/// Work that one thread leaves as another looks for it and falls asleep.
fn no_sleep_on_work<S: Default + 'static>(wake: fn(&S) -> bool, fall_asleep: fn(&S) -> bool) {
    model(move || {
        let shared = Arc::new((S::default(), AtomicBool::new(false)));
        let other = shared.clone();
        let sleeper = thread::spawn(move || fall_asleep(&other.0) && !other.1.load(Relaxed));
        shared.1.store(true, Relaxed);
        let is_woken = wake(&shared.0);
        assert!(!sleeper.join().unwrap() || is_woken);
    });
}

#[test]
fn a_device_sees_a_handle_s_work_or_is_woken() {
    no_sleep_on_work(sleeper::Sleeper::stir, sleeper::Sleeper::fall_asleep);
}

#[test]
fn a_poller_sees_an_announcement_or_is_woken() {
    no_sleep_on_work(arming::Arming::take_sleeper, |cq| {
        cq.request(arming::Purpose::Notifier);
        true
    });
}

#[test]
fn a_request_is_answered_by_the_event_under_way_or_rings_with_the_next_sequence() {
    model(|| {
        let cq = Arc::new(arming::Arming::default());
        cq.open(true);
        assert_eq!(cq.request(arming::Purpose::Interrupt), Some(0));
        let other = cq.clone();
        let poller = thread::spawn(move || other.request(arming::Purpose::Event));
        let is_reported = cq.fire().is_reported();
        assert_eq!(poller.join().unwrap(), (!is_reported).then_some(1));
    });
}
