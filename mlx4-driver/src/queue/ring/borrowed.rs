//! A send ring as its device sees it, to [post a probe](crate::queue::probe).

use core::mem::offset_of;

use bareverbs_hal::Bus;
use zerocopy::FromZeros;

use super::wqe::{Control, Entry, OwnerWord, RemoteSegment, UNIT};
use super::{Shape, Spot};
use crate::queue::Probe;

pub(crate) struct BorrowedRing {
    ring: Spot,
    shape: Shape,
    depth: u32,
}

impl BorrowedRing {
    /// # Safety
    ///
    /// These are a [`SendRing`](super::SendRing)'s, whose memory outlives the result.
    pub(crate) unsafe fn new(ring: Spot, shape: Shape, depth: u32) -> Self {
        Self { ring, shape, depth }
    }

    fn spot(&self, counter: u32) -> Spot {
        let Shape { entries, stride } = self.shape;
        // SAFETY: the remainder keeps it inside the ring.
        unsafe { self.ring.entry(counter % entries, stride as usize) }
    }

    fn is_odd_pass(&self, counter: u16) -> bool {
        u32::from(counter) & self.shape.entries != 0
    }

    pub(crate) fn address(&self, counter: u16) -> usize {
        self.spot(counter.into()).0.addr().get()
    }

    /// Whether `counter` is the first WQE that has not been posted. The owner bits tell, so the
    /// card's word for it need not be trusted.
    pub(crate) fn ends_at(&self, counter: u16, bus: &impl Bus) -> bool {
        let is_posted = |counter: u16| {
            // SAFETY: every WQE starts with its owner word.
            let word = unsafe { bus.load32(self.spot(counter.into()).0.cast()) };
            OwnerWord::from(u32::from_be(word)).odd_pass() == self.is_odd_pass(counter)
        };
        is_posted(counter.wrapping_sub(1)) && !is_posted(counter)
    }

    /// # Safety
    ///
    /// The ring [ends at](Self::ends_at) `counter`, the card has finished all before it, and the
    /// set leaves that WQE and the one `depth` before it alone meanwhile.
    pub(crate) unsafe fn post(&self, counter: u16, probe: Probe, bus: &impl Bus) {
        const BYTES: usize = size_of::<Control>() + size_of::<RemoteSegment>();
        let headroom = u32::from(counter) + self.shape.entries - self.depth;
        let entry = Entry::new(self.spot(counter.into()), bus);
        let owner = OwnerWord::from(OwnerWord::of(probe.opcode(), 0));
        let owner = owner.with_odd_pass(self.is_odd_pass(counter));
        // SAFETY: a probe fits the shortest WQE, and the caller's promise.
        unsafe {
            Entry::new(self.spot(headroom), bus).stamp(self.shape.stride as usize);
            entry.put(size_of::<Control>(), &RemoteSegment::new_zeroed());
            entry.double_word(offset_of!(Control, flags), 0);
            entry.word(offset_of!(Control, size), (BYTES / UNIT) as u32);
            bus.order_stores();
            entry.word(offset_of!(Control, owner), owner.into());
        }
    }
}
