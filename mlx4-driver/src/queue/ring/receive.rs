//! A queue pair's own receive queue.

use bareverbs_hal::Bus;

use super::wqe::{Entry, UNIT};
use super::{Ledger, Shape, Spot};
use crate::queue::payload::Data;
use crate::queue::piece::Pieces;

pub(crate) struct ReceiveRing {
    ring: Spot,
    stride: usize,
    /// The word from which the card learns how many receives have been posted.
    record: Spot,
    pub(crate) head: u32,
    pub(crate) tail: u32,
    pub(crate) mask: u32,
    /// The depth while the queue is open, else zero: one comparison covers both.
    limit: u32,
    pub(crate) depth: u32,
    pub(crate) ledger: Ledger,
}

impl ReceiveRing {
    pub(crate) const fn shape(depth: u32, segments: u32) -> Shape {
        // A ring of one entry has been seen to fail on a card.
        let entries = if depth == 1 {
            2
        } else {
            depth.next_power_of_two()
        };
        match depth {
            0 => Shape {
                entries: 0,
                stride: UNIT as u32,
            },
            _ => Shape {
                entries,
                stride: segments.next_power_of_two() * UNIT as u32,
            },
        }
    }

    /// A ring that is closed until [`set_open`](Self::set_open).
    ///
    /// # Safety
    ///
    /// `ring` has `shape`, which came from [`shape`](Self::shape) with the segments of `ledger`;
    /// that has as many entries. Unless there are none, `record` is a word.
    pub(crate) unsafe fn new(
        ring: Spot,
        shape: Shape,
        record: Spot,
        depth: u32,
        ledger: Ledger,
    ) -> Self {
        let (stride, mask) = (shape.stride as usize, shape.entries.wrapping_sub(1));
        Self {
            ring,
            stride,
            record,
            head: 0,
            tail: 0,
            mask,
            limit: 0,
            depth,
            ledger,
        }
    }

    /// Starts counting from zero, as the card does after a reset.
    pub(crate) fn restart(&mut self, bus: &impl Bus) {
        (self.head, self.tail) = (0, 0);
        if self.depth != 0 {
            // SAFETY: a ring with entries has a record.
            unsafe { Entry::new(self.record, bus).word(0, 0) }
        }
    }

    pub(crate) fn set_open(&mut self, open: bool) {
        self.limit = if open { self.depth } else { 0 };
    }

    pub(crate) fn is_open(&self) -> bool {
        self.limit != 0
    }

    #[inline(always)]
    pub(crate) fn outstanding(&self) -> u32 {
        self.head.wrapping_sub(self.tail)
    }

    #[inline(always)]
    pub(crate) fn has_room(&self) -> bool {
        self.outstanding() < self.limit
    }

    /// # Safety
    ///
    /// The ring [has room](Self::has_room), and the list is no longer than its ledger's.
    #[inline(always)]
    pub(crate) unsafe fn post(&mut self, id: u64, data: impl Pieces, bus: &impl Bus) {
        let index = self.head & self.mask;
        self.head = self.head.wrapping_add(1);
        let count = self.head as u16;
        // SAFETY: the mask bounds the index, and the caller has checked the list.
        unsafe {
            let entry = Entry::new(self.ring.add(index as usize * self.stride), bus);
            data.scatter(entry, 0, self.stride, bus);
            data.keep(self.ledger.open(index, id));
            bus.order_stores();
            Entry::new(self.record, bus).word(0, count.into());
        }
    }
}
