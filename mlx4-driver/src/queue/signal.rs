//! How a device and its queue sets, perhaps on other cores, tell each other things.
//!
//! Each side stores a fact in an atomic and then puts its index on the other's [`Worklist`]. All of
//! it happens when queues are made, changed or destroyed; an operation only reads one word.

use core::cell::UnsafeCell;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, compiler_fence};

use bareverbs_hal::{OutOfTableMemory, Shared, Table, TableMemory};

use super::handle::Handle;
use super::probe::Loan;
use super::set::Queues;
use super::slab::NOWHERE;
use super::{Failure, Qp};
use crate::hw::QpState;
use crate::owned::{Number, Owned};

const UNLISTED: u32 = NOWHERE - 1;

/// A lock-free set of indices that any core adds to and one owner takes from.
pub(crate) struct Worklist {
    first: AtomicU32,
    links: Table<AtomicU32>,
}

impl Worklist {
    pub(crate) fn new(
        memory: &mut dyn TableMemory,
        indices: usize,
    ) -> Result<Self, OutOfTableMemory> {
        Ok(Self {
            first: AtomicU32::new(NOWHERE),
            links: Table::from_fn(memory, indices, |_| AtomicU32::new(UNLISTED))?,
        })
    }

    pub(crate) const fn bytes_for(indices: usize) -> usize {
        Table::<AtomicU32>::bytes_for(indices)
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.first.load(Relaxed) == NOWHERE
    }

    /// Whoever takes `index` next sees all that the caller did before.
    pub(crate) fn add(&self, index: u32) {
        let link = &self.links[index as usize];
        // A link is rewritten even when it is listed, so that `take` synchronises with this call.
        let claim = |next| Some(if next == UNLISTED { NOWHERE } else { next });
        if link.fetch_update(AcqRel, Acquire, claim) != Ok(UNLISTED) {
            return;
        }
        let push = |first| {
            link.swap(first, AcqRel);
            Some(index)
        };
        let _ = self.first.fetch_update(Release, Relaxed, push);
    }

    /// Only the owner takes, so the first index cannot leave and return in between.
    pub(crate) fn take(&self) -> Option<u32> {
        let pop = |first| Some(self.links.get(first as usize)?.load(Relaxed));
        let index = self.first.fetch_update(AcqRel, Acquire, pop).ok()?;
        self.links[index as usize].swap(UNLISTED, AcqRel);
        Some(index)
    }
}

/// What the device lets a set do with one queue. Until it is restarted, a queue only moves on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
pub(crate) enum Phase {
    Receiving,
    Sending,
    /// No more sends; the card finishes those that it has, and still receives.
    Draining,
    /// No more posts; the card may still complete what it has.
    Closed,
    /// As `Closed`, for a queue that was only half made: the set drops it if it was never used.
    Botched,
    /// The card has let go: the set completes the rest itself.
    Reset,
    /// As `Reset`, and then the set gives up the queue's place.
    Gone,
}

/// Why the card can complete nothing more of a queue.
#[derive(Clone, Copy)]
pub(crate) enum Fault {
    CqOverrun = 1,
    CqAccess,
    Srq,
}

/// The first [`Fault`], if there has been one.
#[derive(Default)]
pub(crate) struct FirstFault(AtomicU8);

impl FirstFault {
    /// Says whether it is the first.
    pub(crate) fn set(&self, fault: Fault) -> bool {
        let exchanged = self.0.compare_exchange(0, fault as u8, Release, Relaxed);
        exchanged.is_ok()
    }

    pub(crate) fn get(&self) -> Option<Failure> {
        use Failure::*;
        [None, Some(CqOverrun), Some(CqAccess), Some(SrqFault)][usize::from(self.0.load(Acquire))]
    }
}

/// What is known about one queue on both sides.
#[derive(Default)]
pub(crate) struct QueueSignal {
    /// That of the queue now in this place: news of an earlier one must not reach it.
    serial: AtomicU32,
    phase: AtomicU8,
    /// The state after the commands queued so far, and after those that have succeeded.
    planned: AtomicU8,
    confirmed: AtomicU8,
    /// From the set: the syndrome of the first failure, or zero.
    pub(crate) syndrome: AtomicU8,
    /// From the set: only the send queue has failed, which can be undone.
    pub(super) send_only: AtomicBool,
    /// From the device, while draining: every send has succeeded.
    pub(crate) delivered: AtomicBool,
    /// From the set: it has been dropped, and left sends outstanding here.
    pub(crate) lingers: AtomicBool,
    pub(crate) loan: Loan,
    pub(crate) fault: FirstFault,
    /// Its route allows no outstanding read or atomic.
    pub(crate) lacks_read_depth: AtomicBool,
    /// For a datagram queue pair, the code of its port's MTU.
    pub(crate) mtu: AtomicU8,
}

impl QueueSignal {
    pub(crate) fn phase(&self) -> Phase {
        use Phase::*;
        let phases = [Receiving, Sending, Draining, Closed, Botched, Reset, Gone];
        phases[usize::from(self.phase.load(Acquire))]
    }

    pub(crate) fn planned(&self) -> QpState {
        QpState::from_code(self.planned.load(Relaxed))
    }

    pub(crate) fn plan(&self, state: QpState) {
        self.planned.store(state as u8, Relaxed);
    }

    pub(crate) fn confirmed(&self) -> QpState {
        QpState::from_code(self.confirmed.load(Relaxed))
    }

    pub(crate) fn settle(&self, state: QpState, succeeded: bool) {
        // These two can follow any state, so they stand although a command before them has failed.
        let is_closing = matches!(self.planned(), QpState::Error | QpState::Reset);
        if succeeded {
            self.confirmed.store(state as u8, Relaxed);
        } else if self.planned() == state || !is_closing {
            self.planned.store(self.confirmed.load(Relaxed), Relaxed);
        }
    }

    pub(crate) fn serial(&self) -> u32 {
        self.serial.load(Relaxed)
    }

    /// The set has given the place up.
    pub(super) fn vacate(&self) {
        self.serial.store(0, Relaxed);
    }

    /// Starts afresh for the queue of `handle`.
    pub(crate) fn renew(&self, handle: Handle) {
        self.serial.store(handle.serial.get(), Relaxed);
        self.lacks_read_depth.store(false, Relaxed);
        let states = [&self.phase, &self.planned, &self.confirmed];
        for byte in [states, [&self.syndrome, &self.fault.0, &self.mtu]].as_flattened() {
            byte.store(0, Relaxed);
        }
        self.delivered.store(false, Relaxed);
        self.loan.renew();
    }
}

/// What one set shares with its device.
#[repr(C)]
pub(crate) struct SetSignals {
    /// Indices into `queues` whose phase has changed; one past them means that the card stopped.
    pub(crate) changed: Worklist,
    /// Queue pairs by place, then shared receive queues.
    pub(crate) queues: Table<QueueSignal>,
    /// Completion events so far, which the card wants to hear when the set is armed again.
    pub(crate) events: AtomicU8,
    /// How many requests the completion queue has room for.
    pub(crate) room: AtomicU32,
    /// The device has not yet seen how the last resize ended.
    pub(crate) resizing: AtomicBool,
    pub(crate) resize_failed: AtomicBool,
    /// The card has taken the completion queue.
    pub(crate) opened: AtomicBool,
    /// The set was armed before that, so it is owed an event.
    pub(crate) armed_early: AtomicBool,
    /// That of its completion queue.
    pub(crate) fault: FirstFault,
    /// The set is gone, so its queues take no more commands.
    pub(crate) dropped: AtomicBool,
    pub(crate) doorbell_page: Owned<Number>,
    /// The serial of the queue pair that the set is posting to, or zero. Every post writes it, so
    /// it lies a cache line from either end.
    posting: AtomicU32,
    /// The queues of a dropped set: their buffers live until the device lets go of this too.
    remains: UnsafeCell<Option<Queues>>,
}

// SAFETY: `remains` is written once, by `bequeath`, and otherwise only dropped; `Queues` is `Send`.
unsafe impl Sync for SetSignals {}

impl SetSignals {
    pub(crate) fn new(
        memory: &mut dyn TableMemory,
        queues: usize,
        room: u32,
        doorbell_page: Owned<Number>,
    ) -> Result<Self, OutOfTableMemory> {
        Ok(Self {
            changed: Worklist::new(memory, queues + 1)?,
            queues: Table::from_fn(memory, queues, |_| QueueSignal::default())?,
            events: AtomicU8::new(0),
            room: AtomicU32::new(room),
            resizing: AtomicBool::new(false),
            resize_failed: AtomicBool::new(false),
            opened: AtomicBool::new(false),
            armed_early: AtomicBool::new(false),
            fault: FirstFault::default(),
            dropped: AtomicBool::new(false),
            doorbell_page,
            posting: AtomicU32::new(0),
            remains: UnsafeCell::default(),
        })
    }

    pub(crate) const fn bytes_for(queues: usize) -> usize {
        Shared::<Self>::BYTES
            + Worklist::bytes_for(queues + 1)
            + Table::<QueueSignal>::bytes_for(queues)
    }

    /// The signal at `index`, while the set has the queue of `handle` there, or has left it lingering.
    pub(crate) fn of(&self, index: u32, handle: Handle) -> Option<&QueueSignal> {
        let signal = &self.queues[index as usize];
        let is_kept = !self.dropped.load(Acquire) || signal.lingers.load(Acquire);
        (signal.serial() == handle.serial.get() && is_kept).then_some(signal)
    }

    /// Comes before a post looks for announcements: see [`probe`](super::probe).
    #[inline]
    pub(super) fn begin_post(&self, qp: Qp) {
        self.posting.store(qp.0.serial.get(), Release);
        compiler_fence(SeqCst);
    }

    #[inline]
    pub(super) fn end_post(&self) {
        self.posting.store(0, Release);
    }

    /// Whether the set may be in the middle of a post to `qp`. Ask before reading the ring.
    pub(super) fn is_posting(&self, qp: Qp) -> bool {
        self.posting.load(Acquire) == qp.0.serial.get()
    }

    pub(crate) fn announce(&self, index: u32, phase: Phase) {
        self.queues[index as usize]
            .phase
            .fetch_max(phase as u8, Release);
        self.changed.add(index);
    }

    pub(super) fn is_delivered(&self, index: u32) -> bool {
        self.queues[index as usize].delivered.load(Acquire)
    }

    pub(crate) fn announce_stop(&self) {
        self.changed.add(self.queues.len() as u32);
    }

    /// # Safety
    ///
    /// Only the set calls this, as it is dropped.
    pub(super) unsafe fn bequeath(&self, queues: &mut Queues) {
        // SAFETY: nothing else reaches `remains` while the set holds its clone.
        unsafe { *self.remains.get() = Some(core::mem::take(queues)) };
    }
}
