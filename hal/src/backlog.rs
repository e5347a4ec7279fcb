//! A queue of events that never refuses one.

use core::mem;

use crate::{Fifo, OutOfTableMemory, TableMemory};

/// Events that wait to be collected. When it is full the oldest give way, and are counted.
#[doc(hidden)]
pub struct Backlog<T> {
    events: Fifo<T>,
    lost: u32,
}

impl<T> Backlog<T> {
    /// The table memory that one of `capacity` takes.
    pub const fn table_bytes(capacity: usize) -> usize {
        Fifo::<T>::table_bytes(capacity)
    }

    /// An empty one.
    pub fn new(memory: &mut dyn TableMemory, capacity: usize) -> Result<Self, OutOfTableMemory> {
        Ok(Self {
            events: Fifo::new(memory, capacity)?,
            lost: 0,
        })
    }

    /// Adds an event.
    pub fn push(&mut self, event: T) {
        if self.is_full() {
            self.events.discard();
            self.lost = self.lost.saturating_add(1);
        }
        self.events.push(event);
    }

    /// The oldest event, or before that how many have given way.
    #[inline]
    pub fn pop(&mut self) -> Option<Result<T, u32>> {
        if self.lost > 0 {
            return Some(Err(mem::take(&mut self.lost)));
        }
        self.events.pop().map(Ok)
    }

    /// Whether it holds no event.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    /// Whether the next event will cost another its place.
    pub fn is_full(&self) -> bool {
        self.events.room() == 0
    }

    /// The events, in no particular order.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.events.iter_mut()
    }
}

#[cfg(all(test, feature = "std"))]
mod tests {
    use std::vec::Vec;

    use super::Backlog;
    use crate::Heap;

    #[test]
    fn the_oldest_give_way_and_their_count_comes_first() {
        let mut backlog = Backlog::new(&mut Heap, 3).unwrap();
        (1..=5).for_each(|event| backlog.push(event));
        assert!(backlog.is_full());
        let popped: Vec<_> = core::iter::from_fn(|| backlog.pop()).collect();
        assert_eq!(popped, [Err(2), Ok(3), Ok(4), Ok(5)]);
        assert!(backlog.is_empty() && backlog.iter_mut().next().is_none());
    }
}
