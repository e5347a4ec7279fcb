//! A shared receive queue. Its WQEs complete in any order, so the free ones form a list.

use bareverbs_hal::{Bus, Table};

use super::payload::Data;
#[cfg(feature = "srq")]
use super::ring::Shape;
use super::ring::{DoorbellRecord, Wq};
use super::rq::SgList;
use super::wqe::UNIT;
use super::{GRH_LEN, Segment};
use crate::Mtu;

pub(crate) struct SharedReceiveQueue {
    /// Its head and tail only count.
    pub(crate) wq: Wq<UNIT>,
    record: DoorbellRecord,
    /// Our copy of each free WQE's `next_wqe_index`, which the card reads from the WQE's first
    /// word; `None` while the WQE is posted.
    links: Table<Option<u16>>,
    first_free: u16,
    /// Never posted: the card needs a successor for the last WQE that is.
    last_free: u16,
    /// Where [`any_posted`](Self::any_posted) looks first.
    search: u16,
    /// Whether the card hears of receives. Until then they can still be given an overflow SGE.
    is_serving: bool,
    /// The last SGE of each receive, once the queue takes datagrams.
    overflow: Option<Segment>,
}

impl SharedReceiveQueue {
    #[cfg(feature = "srq")]
    pub(crate) const fn shape(depth: u32, sges: u32) -> Shape {
        Shape {
            entries: (depth + 1).next_power_of_two(),
            // The link comes first, and the overflow SGE last.
            stride: (sges + 2).next_power_of_two() * UNIT as u32,
        }
    }

    /// `links` has a place for each WQE.
    #[cfg(feature = "srq")]
    pub(crate) fn new(
        wq: Wq<UNIT>,
        record: DoorbellRecord,
        links: Table<Option<u16>>,
        bus: &impl Bus,
    ) -> Self {
        let last_free = (wq.ring().entries() - 1) as u16;
        let mut srq = Self {
            wq,
            record,
            links,
            first_free: 0,
            last_free,
            search: 0,
            is_serving: false,
            overflow: None,
        };
        for index in 0..=last_free {
            srq.link(index, (index + 1) & last_free, bus);
            srq.list(index, bus).clear();
        }
        srq
    }

    fn link(&mut self, index: u16, next: u16, bus: &impl Bus) {
        self.links[usize::from(index)] = Some(next);
        let wqe = self.wq.ring().entry(index.into(), bus);
        wqe.store32(0, next.into());
    }

    fn list<'a, B: Bus>(&self, index: u16, bus: &'a B) -> SgList<'a, B> {
        SgList::new(self.wq.ring().entry(index.into(), bus), UNIT)
    }

    fn posted_lists<'a, B: Bus>(&self, bus: &'a B) -> impl Iterator<Item = SgList<'a, B>> {
        let posted = (0..self.links.len()).filter(|&index| self.is_posted(index as u16));
        posted.map(move |index| self.list(index as u16, bus))
    }

    /// Whether each receive that the card already has can take a datagram of any MTU.
    pub(crate) fn can_take_datagrams(&self, bus: &impl Bus) -> bool {
        let is_long =
            |list: SgList<'_, _>| list.room(None) >= (GRH_LEN + Mtu::Bytes4096.bytes()) as u64;
        !self.is_serving || self.overflow.is_some() || self.posted_lists(bus).all(is_long)
    }

    /// Readies the queue for a queue pair, whose receives need `overflow` if that is given.
    pub(crate) fn serve(&mut self, overflow: Option<Segment>, bus: &impl Bus) {
        self.overflow = self.overflow.or(overflow);
        if !self.is_serving {
            for list in self.posted_lists(bus) {
                list.set(&mut list.sges().chain(overflow));
            }
            self.is_serving = true;
            self.ring_doorbell(bus);
        }
    }

    fn ring_doorbell(&self, bus: &impl Bus) {
        if self.is_serving {
            bus.order_stores();
            self.record.set(0, (self.wq.head as u16).into(), bus);
        }
    }

    pub(super) fn has_room(&self) -> bool {
        self.wq.outstanding() < self.wq.depth
    }

    /// Takes the first free WQE. With room in the queue it is not the last, so it has a successor.
    fn claim(&mut self) -> u16 {
        let index = self.first_free;
        self.wq.head = self.wq.head.wrapping_add(1);
        self.first_free = self.links[usize::from(index)].take().unwrap_or(index);
        index
    }

    /// Posts to a queue that [has room](Self::has_room).
    pub(super) fn post(&mut self, wr_id: u64, sink: impl Data, bus: &impl Bus) {
        debug_assert!(self.has_room());
        let index = self.claim();
        self.wq.request(index.into()).wr_id = wr_id;
        self.list(index, bus).offer(&sink, self.overflow);
        sink.keep(&mut self.wq, index.into());
        self.ring_doorbell(bus);
    }

    /// Whether `len` bytes have reached the overflow SGE of a [posted](Self::is_posted) WQE.
    pub(super) fn has_overflowed(&self, index: u16, len: u32, bus: &impl Bus) -> bool {
        self.overflow.is_some() && u64::from(len) > self.list(index, bus).room(self.overflow)
    }

    /// Posts the receive of a [posted](Self::is_posted) WQE again, once the card has finished with it.
    pub(super) fn repost(&mut self, from: u16, bus: &impl Bus) {
        self.free(from, bus);
        let to = self.claim();
        self.list(to, bus).set(&mut self.list(from, bus).sges());
        self.wq.relocate(from.into(), to.into());
        self.search = 0;
        self.ring_doorbell(bus);
    }

    #[inline]
    pub(super) fn is_posted(&self, index: u16) -> bool {
        self.links.get(usize::from(index)) == Some(&None)
    }

    /// Some posted WQE. Freeing each in turn takes one pass in all.
    pub(super) fn any_posted(&mut self) -> Option<u16> {
        self.search =
            (self.search..self.links.len() as u16).find(|&index| self.is_posted(index))?;
        Some(self.search)
    }

    /// Puts a [posted](Self::is_posted) WQE at the end of the free list.
    pub(super) fn free(&mut self, index: u16, bus: &impl Bus) {
        self.links[usize::from(index)] = Some(index);
        self.link(self.last_free, index, bus);
        self.last_free = index;
        self.wq.tail = self.wq.tail.wrapping_add(1);
    }
}
