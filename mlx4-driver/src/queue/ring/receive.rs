//! A queue pair's own receive queue.

use bareverbs_hal::Bus;

use super::list::List;
use super::wqe::{Entry, UNIT};
use super::{Ledger, Shape, Spot};
use crate::queue::Segment;
use crate::queue::payload::Data;
use crate::queue::piece::Pieces;

pub(crate) struct ReceiveRing {
    ring: Spot,
    stride: usize,
    /// The word from which the card learns how many receives have been posted.
    record: Spot,
    head: u32,
    tail: u32,
    mask: u32,
    /// Where `head` runs out of [quick room](Self::has_quick_room).
    stop: u32,
    /// What each completion adds to `stop`: 1 while there can be quick room, else 0.
    gain: u32,
    is_open: bool,
    pub(crate) depth: u32,
    pub(crate) ledger: Ledger,
    /// The last segment of each receive, if they are for datagrams or frames.
    pub(crate) overflow: Option<Segment>,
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
    /// `ring` has `shape`, which came from [`shape`](Self::shape) with the segments of `ledger`
    /// and `overflow`; the ledger has as many entries. Unless there are none, `record` is a word.
    pub(crate) unsafe fn new(
        ring: Spot,
        shape: Shape,
        record: Spot,
        depth: u32,
        (ledger, overflow): (Ledger, Option<Segment>),
    ) -> Self {
        let (stride, mask) = (shape.stride as usize, shape.entries.wrapping_sub(1));
        Self {
            ring,
            stride,
            record,
            head: 0,
            tail: 0,
            mask,
            stop: 0,
            gain: 0,
            is_open: false,
            depth,
            ledger,
            overflow,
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
        self.is_open = open && self.depth != 0;
        self.gain = (self.is_open && self.stride == UNIT).into();
        self.stop = if self.gain == 0 {
            self.head
        } else {
            self.tail.wrapping_add(self.depth)
        };
    }

    pub(crate) fn is_open(&self) -> bool {
        self.is_open
    }

    #[inline(always)]
    pub(crate) fn outstanding(&self) -> u32 {
        self.head.wrapping_sub(self.tail)
    }

    /// The entry of the oldest receive.
    #[inline(always)]
    pub(crate) fn oldest(&self) -> u32 {
        self.tail & self.mask
    }

    /// Frees the entries of `count` outstanding receives.
    #[inline(always)]
    pub(crate) fn pass(&mut self, count: u32) {
        self.tail = self.tail.wrapping_add(count);
        self.stop = self.stop.wrapping_add(count * self.gain);
    }

    fn list<'a, B: Bus>(&self, count: u32, bus: &'a B) -> List<'a, B> {
        assert!(self.depth != 0);
        // SAFETY: the ring has entries, and the mask bounds the index.
        unsafe {
            let entry = Entry::new(self.ring.entry(count & self.mask, self.stride), bus);
            List::new(entry, 0, self.stride)
        }
    }

    /// Whether `len` bytes have reached the overflow segment of the oldest receive.
    pub(crate) fn has_overflowed(&self, len: u32, bus: &impl Bus) -> bool {
        self.overflow.is_some() && u64::from(len) > self.list(self.tail, bus).room(self.overflow)
    }

    /// Posts the oldest receive again, once the card has finished with it.
    pub(crate) fn repost(&mut self, bus: &impl Bus) {
        let (from, to) = (self.list(self.tail, bus), self.list(self.head, bus));
        to.set(from.segments());
        self.ledger.relocate(self.oldest(), self.head & self.mask);
        self.pass(1);
        self.head = self.head.wrapping_add(1);
        self.set_open(self.is_open);
        bus.order_stores();
        // SAFETY: a ring with entries has a record.
        unsafe { Entry::new(self.record, bus).word(0, (self.head as u16).into()) }
    }

    pub(crate) fn has_room(&self) -> bool {
        self.is_open && self.outstanding() < self.depth
    }

    /// Whether the ring has room, and entries of just one segment: all in one comparison.
    #[inline(always)]
    pub(crate) fn has_quick_room(&self) -> bool {
        self.head != self.stop
    }

    /// # Safety
    ///
    /// The ring [has room](Self::has_room), [quick](Self::has_quick_room) if `QUICK`, and the list
    /// is no longer than its ledger's.
    #[inline(always)]
    pub(crate) unsafe fn post<const QUICK: bool>(
        &mut self,
        id: u64,
        data: impl Pieces,
        bus: &impl Bus,
    ) {
        let (count, stride) = (self.head, if QUICK { UNIT } else { self.stride });
        let head = count.wrapping_add(1);
        self.head = head;
        let index = count & self.mask;
        if !QUICK && self.gain == 0 {
            self.stop = head;
        }
        // SAFETY: the mask bounds the index, and the caller has checked the list.
        unsafe {
            let line = self.ledger.line(index);
            let pocket = self.ledger.open(line, id);
            let entry = Entry::new(self.ring.entry(index, stride), bus);
            data.scatter(
                entry,
                0,
                stride,
                if QUICK { None } else { self.overflow },
                bus,
            );
            data.keep(pocket);
            bus.order_stores();
            Entry::new(self.record, bus).word(0, (head as u16).into());
        }
    }
}
