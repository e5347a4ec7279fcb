//! A shared receive queue. Its entries complete in any order, so they form a list, not a ring.

use bareverbs_hal::{Bus, Table};

#[cfg(feature = "srq")]
use super::Shape;
use super::list::List;
use super::wqe::{Entry, UNIT};
use super::{Ledger, Spot};
use crate::Mtu;
use crate::queue::payload::Data;
use crate::queue::piece::Pieces;
use crate::queue::{GRH_LEN, Segment};

pub(crate) struct SharedRing {
    ring: Spot,
    stride: usize,
    record: Spot,
    /// Our copy of each free entry's successor, which the card also reads from the entry's first
    /// word; `None` while the entry is posted.
    links: Table<Option<u16>>,
    first_free: u16,
    /// Never posted: the card needs a successor for the last entry that is.
    last_free: u16,
    posted: u16,
    /// Where [`any_posted`](Self::any_posted) looks first.
    search: u16,
    /// Whether the card hears of receives. Until then they can still be given an overflow segment.
    is_serving: bool,
    /// The last segment of each receive, once the queue takes datagrams.
    overflow: Option<Segment>,
    pub(crate) outstanding: u32,
    pub(crate) depth: u32,
    pub(crate) ledger: Ledger,
}

impl SharedRing {
    #[cfg(feature = "srq")]
    pub(crate) const fn shape(depth: u32, segments: u32) -> Shape {
        Shape {
            entries: (depth + 1).next_power_of_two(),
            // The link comes first, and the overflow segment last.
            stride: (segments + 2).next_power_of_two() * UNIT as u32,
        }
    }

    /// # Safety
    ///
    /// `ring` has `shape`, which came from [`shape`](Self::shape) with the segments of `ledger`;
    /// that and `links` have as many entries. `record` is a word.
    #[cfg(feature = "srq")]
    pub(crate) unsafe fn new(
        (ring, record): (Spot, Spot),
        shape: Shape,
        depth: u32,
        (ledger, links): (Ledger, Table<Option<u16>>),
        bus: &impl Bus,
    ) -> Self {
        let (stride, last_free) = (shape.stride as usize, (shape.entries - 1) as u16);
        let mut this = Self {
            ring,
            stride,
            record,
            links,
            first_free: 0,
            last_free,
            posted: 0,
            search: 0,
            is_serving: false,
            overflow: None,
            outstanding: 0,
            depth,
            ledger,
        };
        for index in 0..=last_free {
            this.link(index, (index + 1) & last_free, bus);
            for offset in (UNIT..stride).step_by(UNIT) {
                // SAFETY: the offset is below the stride.
                unsafe { this.entry(index, bus).end_list(offset) }
            }
        }
        this
    }

    /// # Safety
    ///
    /// `index` is an entry of the ring.
    #[inline(always)]
    unsafe fn entry<'a, B: Bus>(&self, index: u16, bus: &'a B) -> Entry<'a, B> {
        // SAFETY: the caller's promise.
        Entry::new(
            unsafe { self.ring.add(usize::from(index) * self.stride) },
            bus,
        )
    }

    #[inline]
    fn link(&mut self, index: u16, next: u16, bus: &impl Bus) {
        self.links[usize::from(index)] = Some(next);
        // SAFETY: the index has just been checked against a table of as many entries.
        unsafe { self.entry(index, bus).word(0, next.into()) }
    }

    fn list<'a, B: Bus>(&self, index: u16, bus: &'a B) -> List<'a, B> {
        assert!(usize::from(index) < self.links.len());
        // SAFETY: just checked; the list follows the link.
        unsafe { List::new(self.entry(index, bus), UNIT, self.stride) }
    }

    fn posted_lists<'a, B: Bus>(&self, bus: &'a B) -> impl Iterator<Item = List<'a, B>> {
        let posted = (0..self.links.len()).filter(|&index| self.is_posted(index as u16));
        posted.map(move |index| self.list(index as u16, bus))
    }

    /// Whether each receive that the card already has can take a datagram of any MTU.
    pub(crate) fn can_take_datagrams(&self, bus: &impl Bus) -> bool {
        let is_long =
            |list: List<'_, _>| list.room(None) >= (GRH_LEN + Mtu::Bytes4096.bytes()) as u64;
        !self.is_serving || self.overflow.is_some() || self.posted_lists(bus).all(is_long)
    }

    /// Readies the queue for a queue pair, whose receives need `overflow` if that is given.
    pub(crate) fn serve(&mut self, overflow: Option<Segment>, bus: &impl Bus) {
        self.overflow = self.overflow.or(overflow);
        if !self.is_serving {
            for list in self.posted_lists(bus) {
                list.set(list.segments().chain(overflow));
            }
            self.is_serving = true;
            self.announce(bus);
        }
    }

    #[inline(always)]
    fn announce(&self, bus: &impl Bus) {
        if self.is_serving {
            bus.order_stores();
            // SAFETY: the record is a word.
            unsafe { Entry::new(self.record, bus).word(0, self.posted.into()) }
        }
    }

    /// Takes the first free entry for a receive.
    ///
    /// # Safety
    ///
    /// Fewer than `depth` receives are outstanding.
    #[inline(always)]
    unsafe fn claim(&mut self) -> u16 {
        let index = self.first_free;
        self.posted = self.posted.wrapping_add(1);
        self.outstanding += 1;
        // SAFETY: the depth is below the number of entries, so a free one with a successor is
        // left; links only ever name entries.
        unsafe {
            self.first_free = self
                .links
                .get_unchecked_mut(usize::from(index))
                .take()
                .unwrap_unchecked();
        }
        index
    }

    /// # Safety
    ///
    /// Fewer than `depth` receives are outstanding, and the list is no longer than the ledger's.
    #[inline(always)]
    pub(crate) unsafe fn post(&mut self, id: u64, data: impl Pieces, bus: &impl Bus) {
        // SAFETY: the caller's promise.
        unsafe {
            let index = self.claim();
            data.scatter(
                self.entry(index, bus),
                UNIT,
                self.stride,
                self.overflow,
                bus,
            );
            let line = self.ledger.line(index.into());
            data.keep(self.ledger.open(line, id));
        }
        self.announce(bus);
    }

    /// Whether `len` bytes have reached the overflow segment of a [posted](Self::is_posted) entry.
    pub(crate) fn has_overflowed(&self, index: u16, len: u32, bus: &impl Bus) -> bool {
        self.overflow.is_some() && u64::from(len) > self.list(index, bus).room(self.overflow)
    }

    /// Posts the receive of a [posted](Self::is_posted) entry again, once the card has finished
    /// with it.
    pub(crate) fn repost(&mut self, from: u16, bus: &impl Bus) {
        assert!(self.is_posted(from));
        self.free(from, bus);
        // SAFETY: one has just been freed.
        let to = unsafe { self.claim() };
        self.list(to, bus).set(self.list(from, bus).segments());
        self.ledger.relocate(from.into(), to.into());
        self.search = 0;
        self.announce(bus);
    }

    #[inline]
    pub(crate) fn is_posted(&self, index: u16) -> bool {
        self.links.get(usize::from(index)) == Some(&None)
    }

    /// Some posted entry. Freeing each in turn takes one pass in all.
    pub(crate) fn any_posted(&mut self) -> Option<u16> {
        self.search =
            (self.search..self.links.len() as u16).find(|&index| self.is_posted(index))?;
        Some(self.search)
    }

    /// Puts a [posted](Self::is_posted) entry at the end of the free list.
    #[inline]
    pub(crate) fn free(&mut self, index: u16, bus: &impl Bus) {
        self.links[usize::from(index)] = Some(index);
        self.link(self.last_free, index, bus);
        self.last_free = index;
        self.outstanding -= 1;
    }
}
