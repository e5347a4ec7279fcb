//! How a device posts keep-alive probes to a send queue whose set is elsewhere, and may never be polled.
//!
//! A probe is an unsignalled RDMA write or read of no bytes. The device *borrows* the ring for it,
//! and the set takes the ring back when it next starts a run of posts, skipping the entries that
//! the device has used. Neither waits for the other, and a post takes no lock:
//!
//! - A post stores where it is about to write in [`Posting`], and then looks for announcements.
//! - The device announces that it borrows the ring, lets two firmware commands pass, and then
//!   looks at `Posting`.
//!
//! So either the post sees the announcement or the device sees the post. The two commands stand in
//! for a fence in the post: a core's stores are visible long before they have ended.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Release, SeqCst};
use core::sync::atomic::{AtomicU32, AtomicUsize, compiler_fence};

use super::handle::Handle;
use super::ring::wqe::Opcode;

/// What a keep-alive probe is. The peer's queue pair must allow it; no key is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum Probe {
    /// An RDMA write of no bytes.
    Write,
    /// An RDMA read of no bytes.
    Read,
}

impl Probe {
    pub(crate) fn opcode(self) -> Opcode {
        match self {
            Self::Write => Opcode::Write,
            Self::Read => Opcode::Read,
        }
    }
}

/// Where a set may be in the middle of a post: at the address of one WQE, or anywhere in one queue.
#[derive(Default)]
pub(super) struct Posting(AtomicUsize);

impl Posting {
    /// Odd, as no WQE's address is.
    const fn anywhere_in(queue: Handle) -> usize {
        queue.offset as usize | 1
    }

    /// Needs no [`end`](Self::end): the WQE's owner bit shows when the post is over.
    #[inline(always)]
    pub(super) fn begin_at(&self, wqe: usize) {
        self.0.store(wqe, Release);
        compiler_fence(SeqCst);
    }

    #[inline(always)]
    pub(super) fn begin_in(&self, queue: Handle) {
        self.begin_at(Self::anywhere_in(queue));
    }

    #[inline(always)]
    pub(crate) fn end(&self) {
        self.0.store(0, Release);
    }

    /// Whether the set may be posting to `queue`, or writing the WQE at `wqe`. Ask before reading
    /// that one's owner bit.
    pub(crate) fn covers(&self, queue: Handle, wqe: Option<usize>) -> bool {
        let place = self.0.load(Acquire);
        Some(place) == wqe || place == Self::anywhere_in(queue)
    }
}

/// Who may post to one send ring, and how many probes the set has yet to skip.
#[derive(Default)]
pub(crate) struct Loan(AtomicU32);

/// What the set finds as it takes its ring back.
pub(crate) struct Returned {
    pub(super) probes: u32,
    /// The device has not finished writing the last of them.
    pub(super) is_writing: bool,
}

impl Loan {
    /// The device may post.
    const BORROWED: u32 = 1 << 31;
    /// The set has nothing outstanding.
    const QUIET: u32 = 1 << 30;
    const WRITING: u32 = 1 << 29;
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

    pub(super) fn is_borrowed(&self) -> bool {
        self.0.load(Acquire) & Self::BORROWED != 0
    }

    /// Whether the last thing posted is a probe.
    pub(crate) fn has_probed(&self) -> bool {
        self.0.load(Acquire) & Self::COUNT != 0
    }

    /// From the set, which has nothing outstanding and has ended its run.
    pub(super) fn mark_quiet(&self) {
        self.0.fetch_or(Self::QUIET, Release);
    }

    pub(crate) fn is_quiet(&self) -> bool {
        self.0.load(Acquire) & Self::QUIET != 0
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

    pub(crate) fn take_back(&self) -> Returned {
        // Most runs start with nothing to take, and are spared the atomic write.
        let word = match self.0.load(Acquire) {
            0 => 0,
            _ => self.0.fetch_and(Self::WRITING, AcqRel),
        };
        Returned {
            probes: word & Self::COUNT,
            is_writing: word & Self::WRITING != 0,
        }
    }
}
