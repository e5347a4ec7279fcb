//! How a device posts keep-alive probes to a send queue whose set is elsewhere, and may never be polled.
//!
//! A probe is an unsignalled RDMA write or read of no bytes. The device *borrows* the ring for it,
//! and the set takes the ring back when it next starts a run of posts, skipping the entries that
//! the device has used. Neither waits for the other, and a post takes no lock:
//!
//! - A post [marks](super::signal::CqSignals::begin_post) its queue pair, and then looks for announcements.
//! - The device announces that it borrows the ring, lets two firmware commands pass, and then
//!   looks for that mark.
//!
//! So either the post sees the announcement or the device sees the post. The two commands stand in
//! for a fence in the post: a core's stores are visible long before they have ended.

use core::mem::offset_of;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use bareverbs_hal::Bus;
use zerocopy::FromZeros;

use super::ring::Ring;
use super::sq::SendQueue;
use super::wqe::{CHUNK, CtrlSeg, Opcode, RaddrSeg, UNIT};

/// What a keep-alive probe is. The peer's queue pair must allow it; no key is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum Probe {
    /// An RDMA write of no bytes.
    Write,
    /// An RDMA read of no bytes.
    Read,
}

/// A send ring as its device sees it.
pub(crate) struct BorrowedRing {
    pub(crate) ring: Ring<CHUNK>,
    pub(crate) depth: u32,
}

impl BorrowedRing {
    /// Whether `counter` is the first WQE that has not been posted. The owner bits tell, so the
    /// card's word for it need not be trusted.
    pub(crate) fn ends_at(&self, counter: u16, bus: &impl Bus) -> bool {
        let is_posted = |counter: u16| {
            let wqe = self.ring.entry(counter.into(), bus);
            let owner = wqe.load32(offset_of!(CtrlSeg, owner_opcode)) & CtrlSeg::OWNER;
            (owner != 0) == self.ring.is_odd_pass(counter.into())
        };
        is_posted(counter.wrapping_sub(1)) && !is_posted(counter)
    }

    /// # Safety
    ///
    /// The ring [ends at](Self::ends_at) `counter`, the card holds at most `depth` WQEs, and the
    /// set leaves that WQE and the one before those alone meanwhile.
    pub(crate) unsafe fn post(&self, counter: u16, probe: Probe, bus: &impl Bus) {
        let counter = u32::from(counter);
        let completed = counter.wrapping_sub(SendQueue::most_wqes(self.depth, true));
        let headroom = self.ring.entry(completed, bus);
        headroom.stamp(headroom.len());

        let mut ctrl = CtrlSeg::new(match probe {
            Probe::Write => Opcode::RdmaWrite,
            Probe::Read => Opcode::RdmaRead,
        });
        ctrl.owner_opcode |= CtrlSeg::OWNER * u32::from(self.ring.is_odd_pass(counter));
        ctrl.qpn_vlan = ((size_of::<CtrlSeg>() + size_of::<RaddrSeg>()) / UNIT) as u32;
        let wqe = self.ring.entry(counter, bus);
        wqe.store_segment(size_of::<CtrlSeg>(), &RaddrSeg::new_zeroed());
        wqe.set_flags(&ctrl);
        wqe.publish(&ctrl);
    }
}

/// Who may post to one send ring, and how many probes the set has yet to skip.
#[derive(Default)]
pub(crate) struct Loan(AtomicU32);

/// What the set finds as it takes its ring back.
pub(crate) struct Returned {
    pub(crate) probes: u32,
    /// The device has not finished writing the last of them.
    pub(crate) is_writing: bool,
}

impl Loan {
    /// The device may post.
    const BORROWED: u32 = 1 << 31;
    /// The set has nothing outstanding.
    const QUIET: u32 = 1 << 30;
    const WRITING: u32 = 1 << 29;
    /// The set may start no more runs.
    const CLOSED: u32 = 1 << 28;
    /// A multiple of any WQE counter's range, so it may wrap.
    const COUNT: u32 = (1 << 28) - 1;

    /// For a ring that nothing has been posted to.
    pub(crate) fn renew(&self) {
        self.0.store(Self::BORROWED | Self::QUIET, Release);
    }

    /// Says whether the set had the ring, and so must be told.
    pub(crate) fn borrow(&self) -> bool {
        self.0.fetch_or(Self::BORROWED, AcqRel) & Self::BORROWED == 0
    }

    pub(crate) fn is_borrowed(&self) -> bool {
        self.0.load(Acquire) & Self::BORROWED != 0
    }

    /// Whether the last thing posted is a probe.
    pub(crate) fn has_probed(&self) -> bool {
        self.0.load(Acquire) & Self::COUNT != 0
    }

    /// From the set, which has nothing outstanding and has ended its run.
    pub(crate) fn mark_quiet(&self) {
        self.0.fetch_or(Self::QUIET, Release);
    }

    pub(crate) fn is_quiet(&self) -> bool {
        self.0.load(Acquire) & Self::QUIET != 0
    }

    /// Keeps the ring from the set for good, and says whether it is quiet. That is one step, so
    /// that a post on another core is either refused or makes the ring count as busy.
    pub(crate) fn close(&self) -> bool {
        self.0.fetch_or(Self::CLOSED, AcqRel) & Self::QUIET != 0
    }

    /// Counts a probe, unless the set has taken the ring back. [`written`](Self::written) follows.
    pub(crate) fn claim(&self) -> bool {
        let counted = |word: u32| {
            let flags = word & !Self::COUNT | Self::WRITING;
            (word & Self::BORROWED != 0).then_some(flags | word.wrapping_add(1) & Self::COUNT)
        };
        self.0.fetch_update(AcqRel, Acquire, counted).is_ok()
    }

    pub(crate) fn written(&self) {
        self.0.fetch_and(!Self::WRITING, Release);
    }

    /// Nothing once the ring is closed.
    pub(crate) fn take_back(&self) -> Option<Returned> {
        // Most runs start with nothing to take, and are spared the atomic write.
        let taken = |word| (word != 0 && word & Self::CLOSED == 0).then_some(word & Self::WRITING);
        let (Ok(word) | Err(word)) = self.0.fetch_update(AcqRel, Acquire, taken);
        (word & Self::CLOSED == 0).then_some(Returned {
            probes: word & Self::COUNT,
            is_writing: word & Self::WRITING != 0,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_post_that_meets_a_close_is_refused_or_counted() {
        let loan = Loan::default();
        loan.renew();
        assert!(loan.close());
        assert!(loan.take_back().is_none());
        assert!(loan.is_quiet());

        loan.renew();
        assert!(loan.take_back().is_some());
        assert!(!loan.close());
        assert!(loan.take_back().is_none());
    }
}
