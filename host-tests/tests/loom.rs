//! The driver's lock-free lists under every interleaving and memory order that loom can make.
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

/// Two threads each state a fact, with no ordering of its own, and add its index, while the owner takes.
fn every_fact_is_seen(indices: [u32; 2], already_listed: Option<u32>) {
    loom::model(move || {
        let list = Arc::new(worklist::Worklist::new(&mut Heap, 2).unwrap());
        let facts = Arc::new([(); 2].map(|()| AtomicBool::new(false)));
        already_listed.inspect(|&index| list.add(index));
        let adders = [0, 1].map(|fact| {
            let (list, facts) = (list.clone(), facts.clone());
            thread::spawn(move || {
                facts[fact].store(true, Relaxed);
                list.add(indices[fact]);
            })
        });
        let mut seen = [false; 2];
        let mut look = |index: u32| {
            for fact in (0..2).filter(|&fact| indices[fact] == index) {
                seen[fact] |= facts[fact].load(Relaxed);
            }
        };
        list.take().map(&mut look);
        adders.into_iter().for_each(|adder| adder.join().unwrap());
        let rest = Vec::from_iter(std::iter::from_fn(|| list.take()).take(3));
        assert!(
            rest.len() < 2 || rest == [0, 1] || rest == [1, 0],
            "{rest:?}"
        );
        rest.into_iter().for_each(look);
        assert_eq!(seen, [true; 2]);
        assert!(list.is_empty());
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
    loom::model(|| {
        let headers = Arc::new([(); 2].map(|()| Header::default()));
        let list = Arc::new(list::DroppedList::default());
        let droppers = [0, 1].map(|which| {
            let (list, headers) = (list.clone(), headers.clone());
            thread::spawn(move || {
                headers[which].is_used.store(true, Relaxed);
                list.push(Dropped(NonNull::from(&headers[which])));
            })
        });
        let mut taken = Vec::new();
        let mut sweep = || {
            let mut dropped = list.take();
            while let Some(resource) = dropped.pop() {
                assert!(resource.header().is_used.load(Relaxed) && taken.len() < 2);
                taken.push(resource.0);
            }
        };
        sweep();
        (droppers.into_iter()).for_each(|dropper| dropper.join().unwrap());
        sweep();
        taken.sort();
        assert_eq!(taken, headers.each_ref().map(NonNull::from));
    });
}
