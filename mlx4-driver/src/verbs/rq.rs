//! A queue pair's own receive queue, and the scatter list of any receive WQE.
//!
//! A datagram that does not fit its receive can fail the queue pair, and anybody can send one. So
//! each receive of a datagram ends in an *overflow* SGE that takes the rest of any packet. A
//! datagram that has reached it is dropped, and its receive posted again.

use core::mem::offset_of;

use bareverbs_hal::Bus;

use super::ring::{DoorbellRecord, Entry, Shape, Wq};
use super::sge::{Segment, Sge};
use super::wqe::{DataSeg, INVALID_LKEY, UNIT};
use crate::LocalKey;
use crate::error::{PostError, Verb};

/// More than the longest InfiniBand packet, and than the longest frame that a port takes.
pub(crate) const OVERFLOW_BYTES: usize = 12 << 10;

/// `T` is what its owner keeps for each SGE.
pub(crate) struct ReceiveQueue<T = ()> {
    pub(crate) wq: Wq<UNIT, T>,
    record: DoorbellRecord,
    is_open: bool,
    /// Where the head runs out of [room for a lone SGE](Self::has_single_room).
    single_end: u32,
    /// What each completion adds to `single_end`: 1 while there can be such room, else 0.
    single_step: u32,
    /// The last SGE of each receive, if they are for datagrams or frames.
    overflow: Option<Segment>,
}

impl ReceiveQueue {
    pub(crate) const fn shape(depth: u32, sges: u32) -> Shape {
        let (entries, sges) = match depth {
            0 => (0, 1),
            // A ring of one entry has been seen to fail on a card.
            1 => (2, sges),
            _ => (depth.next_power_of_two(), sges),
        };
        let stride = sges.next_power_of_two() * UNIT as u32;
        Shape { entries, stride }
    }
}

impl<T> ReceiveQueue<T> {
    /// A queue that is closed until [`set_open`](Self::set_open).
    pub(crate) fn new(
        mut wq: Wq<UNIT, T>,
        record: DoorbellRecord,
        overflow: Option<Segment>,
    ) -> Self {
        wq.irregular += u32::from(overflow.is_some());
        Self {
            overflow: overflow.filter(|_| wq.depth != 0),
            wq,
            record,
            is_open: false,
            single_end: 0,
            single_step: 0,
        }
    }

    /// Opens the queue and counts from zero, as the card does after a reset.
    pub(crate) fn restart(&mut self, bus: &impl Bus) {
        (self.wq.head, self.wq.tail) = (0, 0);
        self.record.set(0, 0, bus);
        self.set_open(true);
    }

    pub(crate) fn set_open(&mut self, open: bool) {
        self.is_open = open && self.wq.depth != 0;
        self.single_step = (self.is_open && self.wq.ring().stride() == UNIT).into();
        self.single_end = match self.single_step {
            0 => self.wq.head,
            _ => self.wq.tail.wrapping_add(self.wq.depth),
        };
    }

    /// Says why it takes no receive, if so.
    pub(crate) fn check_room(&self) -> Result<(), PostError> {
        match self.wq.depth {
            0 => Err(PostError::Unsupported(Verb::Receive)),
            _ if !self.is_open => Err(PostError::Closed),
            depth if self.wq.outstanding() == depth => Err(PostError::Full),
            _ => Ok(()),
        }
    }

    /// Whether it has room, and WQEs of just one SGE: all in one comparison.
    #[inline]
    pub(crate) fn has_single_room(&self) -> bool {
        self.wq.head != self.single_end
    }

    /// Posts to a queue that [has room](Self::check_room), and gives the request's counter.
    pub(crate) fn post(&mut self, wr_id: u64, list: &[impl Sge], bus: &impl Bus) -> u32 {
        let counter = self.push(wr_id);
        self.list(counter, bus).offer(list, self.overflow);
        self.set_open(true);
        self.ring_doorbell(counter, bus);
        counter
    }

    /// Takes the next WQE for a request, and gives its counter.
    #[inline]
    fn push(&mut self, wr_id: u64) -> u32 {
        let counter = self.wq.head;
        self.wq.head = counter.wrapping_add(1);
        self.wq.request(counter).wr_id = wr_id;
        counter
    }

    /// Posts just `sge`, which is of an `E`, to a queue with [room for that](Self::has_single_room). It
    /// is not empty, and so fills the WQE. `keep` is given the request's counter.
    #[inline]
    pub(crate) fn post_single<E: Sge>(
        &mut self,
        wr_id: u64,
        sge: Segment,
        keep: impl FnOnce(&mut Wq<UNIT, T>, u32),
        bus: &impl Bus,
    ) {
        let counter = self.push(wr_id);
        keep(&mut self.wq, counter);
        let wqe = self.wq.ring().entry(counter, bus);
        match E::RAW {
            true => sge.store_packed(wqe, 0),
            false => sge.store(wqe, 0),
        }
        self.ring_doorbell(counter, bus);
    }

    /// Gives the card the WQEs up to and including `last`.
    #[inline]
    fn ring_doorbell(&self, last: u32, bus: &impl Bus) {
        bus.order_stores();
        self.record
            .set(0, (last.wrapping_add(1) as u16).into(), bus);
    }

    /// Counts the `count` oldest receives as complete.
    #[inline]
    pub(crate) fn complete(&mut self, count: u32) {
        self.wq.tail = self.wq.tail.wrapping_add(count);
        self.single_end = self.single_end.wrapping_add(count * self.single_step);
    }

    fn list<'a, B: Bus>(&self, counter: u32, bus: &'a B) -> SgList<'a, B> {
        SgList::new(self.wq.ring().entry(counter, bus), 0)
    }

    /// Whether `len` bytes have reached the overflow SGE of the oldest receive.
    pub(crate) fn has_overflowed(&self, len: u32, bus: &impl Bus) -> bool {
        self.overflow.is_some() && u64::from(len) > self.list(self.wq.tail, bus).room(self.overflow)
    }

    /// Posts the oldest receive again, once the card has finished with it.
    pub(crate) fn repost(&mut self, bus: &impl Bus) {
        let (from, to) = (self.wq.tail, self.wq.head);
        self.list(to, bus).set(&mut self.list(from, bus).sges());
        self.wq.relocate(from, to);
        (self.wq.tail, self.wq.head) = (from.wrapping_add(1), to.wrapping_add(1));
        self.set_open(self.is_open);
        self.ring_doorbell(to, bus);
    }
}

/// The SGEs of a receive WQE, which the card reads only once the doorbell record counts it.
pub(crate) struct SgList<'a, B> {
    wqe: Entry<'a, B, UNIT>,
    start: usize,
}

impl<'a, B: Bus> SgList<'a, B> {
    /// The list from `start` to the end of `wqe`.
    pub(crate) fn new(wqe: Entry<'a, B, UNIT>, start: usize) -> Self {
        Self { wqe, start }
    }

    fn offsets(&self) -> impl Iterator<Item = usize> + use<B> {
        (self.start / UNIT..self.wqe.len() / UNIT).map(|unit| unit * UNIT)
    }

    pub(crate) fn sges(&self) -> impl Iterator<Item = Segment> {
        self.offsets().map_while(|offset| {
            let word = |at| self.wqe.load32(offset + at);
            let (len, lkey, high, low) = (word(0), word(4), word(8), word(12));
            let addr = u64::from(high) << u32::BITS | u64::from(low);
            (lkey != INVALID_LKEY).then(|| Segment::new(addr, len, LocalKey::new(lkey)))
        })
    }

    /// The bytes that fit before `overflow`.
    pub(crate) fn room(&self, overflow: Option<Segment>) -> u64 {
        let own = self.sges().take_while(|&sge| Some(sge) != overflow);
        own.map(|sge| u64::from(sge.len())).sum()
    }

    /// Offers all the capacity of `list`, and then `overflow`. What the card makes of an empty SGE
    /// is unknown, so none is written.
    pub(crate) fn offer(&self, list: &[impl Sge], overflow: Option<Segment>) {
        let own = list.iter().map(|each| each.to_fill(self.wqe.bus));
        self.set(&mut own.filter(|sge| sge.len() != 0).chain(overflow));
    }

    /// Rewrites a list that the card does not hold. A full one has no end marker.
    pub(crate) fn set(&self, sges: &mut dyn Iterator<Item = Segment>) {
        for offset in self.offsets() {
            match sges.next() {
                Some(sge) => sge.store(self.wqe, offset),
                None => return self.end_at(offset),
            }
        }
    }

    /// Puts an end marker in the place of every SGE.
    #[cfg(feature = "srq")]
    pub(crate) fn clear(&self) {
        self.offsets().for_each(|offset| self.end_at(offset));
    }

    fn end_at(&self, offset: usize) {
        self.wqe.store64(offset, INVALID_LKEY.into());
        self.wqe.store64(offset + offset_of!(DataSeg, addr), 0);
    }
}
