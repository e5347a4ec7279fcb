//! A shared receive queue. Its WQEs complete in any order, so the free ones form a list.

use core::fmt;

use bareverbs_hal::{Bus, Platform, Table};

use super::QueuePair;
use super::handle::Srq;
use super::hardware::Hold;
#[cfg(feature = "srq")]
use super::ring::Shape;
use super::ring::{DoorbellRecord, Wq, check_sges};
use super::rq::SgList;
use super::sge::{Segment, Sge};
use super::signal::Phase;
use super::wc::{GRH_LEN, Wc};
use super::wqe::UNIT;
use crate::Error;
use crate::Mtu;
use crate::error::PostError;
use crate::owned::Owned;

/// Receives that any [`QueuePair`] may draw on. Each completes on the receive CQ
/// of the queue pair that took it, or with XRC on this queue's own.
#[doc(alias = "ibv_srq")]
pub struct SharedReceiveQueue<P: Platform> {
    pub(crate) srq: SrqParts<()>,
    pub(crate) bus: P::Bus,
}

impl<P: Platform> SharedReceiveQueue<P> {
    /// Its name, with the number that events and XRC peers know it by.
    #[must_use]
    pub fn handle(&self) -> Srq {
        self.srq.handle
    }

    /// Offers `list` for the next message.
    ///
    /// # Safety
    ///
    /// As for [`QueuePair::post_receive`].
    #[doc(alias = "ibv_post_srq_recv")]
    pub unsafe fn post(&mut self, id: u64, list: &[Segment]) -> Result<(), PostError> {
        self.srq.check(list.len())?;
        self.srq.rq.post(id, list, &self.bus);
        Ok(())
    }

    /// Frees the place of the receive that `wc` ends, and gives its id. `None` if it ends none of this
    /// queue's. `qp` is the queue pair that it names, which an XRC queue need not be told.
    pub fn complete(&mut self, wc: &Wc, qp: Option<&QueuePair<P>>) -> Option<u64> {
        if wc.xrc_srq != Some(self.handle().number()) {
            qp.filter(|qp| qp.srq == Some(self.handle()))?
                .recognise(wc)?;
        }
        let rq = &mut self.srq.rq;
        (wc.is_receive && rq.is_posted(wc.wqe_index)).then(|| {
            rq.free(wc.wqe_index, &self.bus);
            rq.wq.request(wc.wqe_index.into()).wr_id
        })
    }
}

impl<P: Platform> fmt::Debug for SharedReceiveQueue<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.handle().fmt(f)
    }
}

/// An owner's half of an SRQ. `T` is what it keeps for each SGE.
pub(crate) struct SrqParts<T> {
    pub(crate) rq: SharedRing<T>,
    pub(crate) handle: Srq,
    pub(crate) hold: Hold,
    pub(crate) is_xrc: bool,
}

impl<T> SrqParts<T> {
    /// Keeps it alive for a queue pair that is to draw on it.
    pub(crate) fn share(&self) -> Result<Owned<()>, Error> {
        let is_open = self.hold.signal.phase() == Phase::Receiving;
        let hardware = self.hold.hardware.as_ref().filter(|_| is_open);
        match hardware.ok_or(Error::Stale)? {
            _ if self.is_xrc => Err(Error::Invalid(
                "an XRC queue serves only the targets of its domain",
            )),
            hardware => Ok(hardware.keep_alive()),
        }
    }

    /// Says why it takes no receive of `sges`, if so.
    pub(crate) fn check(&self, sges: usize) -> Result<(), PostError> {
        if self.hold.signal.phase() != Phase::Receiving {
            return Err(PostError::Closed);
        }
        check_sges(sges, self.rq.wq.max_sge())?;
        let has_room = self.rq.wq.outstanding() < self.rq.wq.depth;
        has_room.then_some(()).ok_or(PostError::Full)
    }
}

pub(crate) struct SharedRing<T = ()> {
    /// Its head and tail only count.
    pub(crate) wq: Wq<UNIT, T>,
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

#[cfg(feature = "srq")]
impl SharedRing {
    pub(crate) const fn shape(depth: u32, sges: u32) -> Shape {
        Shape {
            entries: (depth + 1).next_power_of_two(),
            // The link comes first, and the overflow SGE last.
            stride: (sges + 2).next_power_of_two() * UNIT as u32,
        }
    }
}

impl<T> SharedRing<T> {
    /// `links` has a place for each WQE.
    #[cfg(feature = "srq")]
    pub(crate) fn new(
        wq: Wq<UNIT, T>,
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

    /// Takes the first free WQE. With room in the queue it is not the last, so it has a successor.
    fn claim(&mut self) -> u16 {
        let index = self.first_free;
        self.wq.head = self.wq.head.wrapping_add(1);
        self.first_free = self.links[usize::from(index)].take().unwrap_or(index);
        index
    }

    /// Posts to a queue that [has room](SrqParts::check), and gives the WQE's index.
    pub(crate) fn post(&mut self, wr_id: u64, list: &[impl Sge], bus: &impl Bus) -> u32 {
        let index = self.claim();
        self.wq.request(index.into()).wr_id = wr_id;
        self.list(index, bus).offer(list, self.overflow);
        self.ring_doorbell(bus);
        index.into()
    }

    /// Whether `len` bytes have reached the overflow SGE of a [posted](Self::is_posted) WQE.
    pub(crate) fn has_overflowed(&self, index: u16, len: u32, bus: &impl Bus) -> bool {
        self.overflow.is_some() && u64::from(len) > self.list(index, bus).room(self.overflow)
    }

    /// Posts the receive of a [posted](Self::is_posted) WQE again, once the card has finished with it.
    pub(crate) fn repost(&mut self, from: u16, bus: &impl Bus) {
        self.free(from, bus);
        let to = self.claim();
        self.list(to, bus).set(&mut self.list(from, bus).sges());
        self.wq.relocate(from.into(), to.into());
        self.search = 0;
        self.ring_doorbell(bus);
    }

    #[inline]
    pub(crate) fn is_posted(&self, index: u16) -> bool {
        self.links.get(usize::from(index)) == Some(&None)
    }

    /// Some posted WQE. Freeing each in turn takes one pass in all.
    pub(crate) fn any_posted(&mut self) -> Option<u16> {
        self.search =
            (self.search..self.links.len() as u16).find(|&index| self.is_posted(index))?;
        Some(self.search)
    }

    /// Puts a [posted](Self::is_posted) WQE at the end of the free list.
    pub(crate) fn free(&mut self, index: u16, bus: &impl Bus) {
        self.links[usize::from(index)] = Some(index);
        self.link(self.last_free, index, bus);
        self.last_free = index;
        self.wq.tail = self.wq.tail.wrapping_add(1);
    }
}
