//! How a device and the owners of its queues, perhaps on other cores, tell each other things.
//!
//! Each side stores a fact in an atomic and then puts its index on the other's [`Worklist`]. All of
//! it happens when queues are made, changed or destroyed; an operation only reads one word.

use core::cell::UnsafeCell;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, compiler_fence};

use bareverbs_hal::{Notifier, OutOfTableMemory, Shared, TableMemory};

use super::arming::Arming;
use super::handle::Qp;
use super::probe::Loan;
use super::uar::BlueFlameTurn;
use super::worklist::Worklist;
use crate::error::Failure;
use crate::owned::{Number, Owned};

/// What the device lets the owner of a queue do. Until it is restarted, a queue only moves on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
pub(crate) enum Phase {
    Receiving,
    Sending,
    /// No more sends; the card finishes those that it has, and still receives.
    Draining,
    /// No more posts; the card may still complete what it has.
    Closed,
    /// As `Closed`, for a queue that was only half made: a set drops it if it was never used.
    Botched,
    /// The card has let go: a set completes the rest itself.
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

/// The poller that is told of a queue's changes, and the index by which it knows the queue.
pub(crate) type Follower = (Shared<CqSignals>, u32);

/// What the device and the owner of a QP or an SRQ share.
#[derive(Default)]
pub(crate) struct QueueSignal {
    pub(crate) follower: Option<Follower>,
    phase: AtomicU8,
    /// From the owner: it has let go, so the queue takes no more commands.
    pub(crate) released: AtomicBool,
    /// From the owner: it has left sends outstanding, so the queue takes commands all the same.
    pub(crate) lingers: AtomicBool,
    /// From the owner: the syndrome of the first failure, or zero.
    pub(crate) syndrome: AtomicU8,
    /// From the owner: only the send queue has failed, which can be undone.
    pub(super) send_only: AtomicBool,
    /// From the device, while draining: every send has succeeded.
    pub(crate) delivered: AtomicBool,
    pub(crate) loan: Loan,
    pub(crate) fault: FirstFault,
    /// Its route allows no outstanding read or atomic.
    pub(crate) lacks_read_depth: AtomicBool,
    /// For a datagram queue pair, its port and the code of that port's MTU.
    pub(crate) port: AtomicU8,
    pub(crate) mtu: AtomicU8,
}

impl QueueSignal {
    pub(crate) fn new(
        memory: &mut dyn TableMemory,
        follower: Option<Follower>,
    ) -> Result<Shared<Self>, OutOfTableMemory> {
        Shared::new(memory, || Self {
            follower,
            ..Self::default()
        })
    }

    pub(crate) fn phase(&self) -> Phase {
        use Phase::*;
        let phases = [Receiving, Sending, Draining, Closed, Botched, Reset, Gone];
        phases[usize::from(self.phase.load(Acquire))]
    }

    /// Whether it has not yet come to `phase`.
    #[inline]
    pub(crate) fn is_before(&self, phase: Phase) -> bool {
        self.phase.load(Acquire) < phase as u8
    }

    #[inline]
    pub(crate) fn is(&self, phase: Phase) -> bool {
        self.phase.load(Acquire) == phase as u8
    }

    pub(crate) fn announce(&self, phase: Phase) {
        self.phase.fetch_max(phase as u8, Release);
        self.notify();
    }

    /// Has the follower look at it again.
    pub(crate) fn notify(&self) {
        if let Some((cq, index)) = &self.follower {
            cq.announce(*index);
        }
    }

    /// Whether its owner still has the queue, or has left it lingering.
    #[inline]
    pub(crate) fn is_held(&self) -> bool {
        !self.released.load(Acquire) || self.lingers.load(Acquire)
    }

    /// From the owner: a request has failed, other than by being flushed.
    pub(crate) fn fail(&self, syndrome: u8, send_only: bool) {
        self.send_only.store(send_only, Release);
        self.syndrome.store(syndrome.max(1), Release);
    }

    /// From the owner: the rings are as new, and the card may be given them.
    pub(crate) fn renew(&self) {
        self.syndrome.store(0, Relaxed);
        self.delivered.store(false, Relaxed);
        self.loan.renew();
        self.phase.store(Phase::Receiving as u8, Release);
    }
}

/// What posts and polls write, with a cache line to itself.
#[repr(C)]
struct Poller {
    _before: [u8; 60],
    /// The serial of the queue pair that is being posted to, or zero.
    posting: AtomicU32,
    /// The CQ's consumer index, if the device may arm it.
    consumed: AtomicU32,
    /// It has had a completion that consumed no entry.
    is_busy: AtomicBool,
    _after: [u8; 63],
}

/// A notifier that is set at most once.
#[derive(Default)]
struct OnceNotifier {
    is_set: AtomicBool,
    notifier: UnsafeCell<Option<Notifier>>,
}

// SAFETY: it is written by one thread before `is_set`, and only read after that.
unsafe impl Sync for OnceNotifier {}

/// What the device and the poller of a CQ share.
pub(crate) struct CqSignals {
    /// The queues that it follows whose signal has changed. The last index says that the card stopped.
    pub(crate) changed: Worklist,
    pub(crate) arming: Arming,
    /// Whether a device that goes to sleep arms it.
    pub(crate) wakes_device: AtomicBool,
    notifier: OnceNotifier,
    /// How many requests the CQ has room for.
    pub(crate) room: AtomicU32,
    /// The device has not yet seen how the last resize ended.
    pub(crate) resizing: AtomicBool,
    pub(crate) resize_failed: AtomicBool,
    pub(crate) fault: FirstFault,
    pub(crate) uar: Owned<Number>,
    pub(crate) blue_flame: BlueFlameTurn,
    poller: Poller,
}

impl CqSignals {
    /// For a poller that follows up to `queues`.
    pub(crate) fn new(
        memory: &mut dyn TableMemory,
        queues: usize,
        room: u32,
        uar: Owned<Number>,
    ) -> Result<Shared<Self>, OutOfTableMemory> {
        let changed = Worklist::new(memory, queues + 1)?;
        Shared::new(memory, || Self {
            changed,
            arming: Arming::default(),
            wakes_device: AtomicBool::new(false),
            notifier: OnceNotifier::default(),
            room: AtomicU32::new(room),
            resizing: AtomicBool::new(false),
            resize_failed: AtomicBool::new(false),
            fault: FirstFault::default(),
            uar,
            blue_flame: BlueFlameTurn::default(),
            poller: Poller {
                _before: [0; _],
                posting: AtomicU32::new(0),
                consumed: AtomicU32::new(0),
                is_busy: AtomicBool::new(false),
                _after: [0; _],
            },
        })
    }

    pub(crate) const fn bytes_for(queues: usize) -> usize {
        Shared::<Self>::BYTES + Worklist::bytes_for(queues + 1)
    }

    /// Comes before a post looks for announcements: see [`probe`](super::probe).
    #[inline]
    pub(crate) fn begin_post(&self, qp: Qp) {
        self.poller.posting.store(qp.0.serial.get(), Release);
        compiler_fence(SeqCst);
    }

    #[inline]
    pub(crate) fn end_post(&self) {
        self.poller.posting.store(0, Release);
    }

    /// Whether the poller may be in the middle of a post to `qp`. Ask before reading the ring.
    pub(super) fn is_posting(&self, qp: Qp) -> bool {
        self.poller.posting.load(Acquire) == qp.0.serial.get()
    }

    #[inline]
    pub(crate) fn set_consumed(&self, cons_index: u32) {
        self.poller.consumed.store(cons_index, Relaxed);
    }

    pub(crate) fn consumed(&self) -> u32 {
        self.poller.consumed.load(Relaxed)
    }

    #[inline]
    pub(crate) fn note_busy(&self) {
        self.poller.is_busy.store(true, Relaxed);
    }

    pub(crate) fn take_busy(&self) -> bool {
        self.poller.is_busy.load(Relaxed) && self.poller.is_busy.swap(false, Relaxed)
    }

    #[inline]
    pub(crate) fn wakes_device(&self) -> bool {
        self.wakes_device.load(Relaxed)
    }

    pub(crate) fn notifier(&self) -> Option<&Notifier> {
        let is_set = self.notifier.is_set.load(Acquire);
        // SAFETY: it is not written again.
        is_set
            .then(|| unsafe { &*self.notifier.notifier.get() })?
            .as_ref()
    }

    /// Says whether it had none.
    ///
    /// # Safety
    ///
    /// No other call of this is under way.
    pub(crate) unsafe fn set_notifier(&self, notifier: Notifier) -> bool {
        let is_first = self.notifier().is_none();
        if is_first {
            // SAFETY: nothing reads it yet, and the caller is the only writer.
            unsafe { *self.notifier.notifier.get() = Some(notifier) };
            self.notifier.is_set.store(true, Release);
        }
        is_first
    }

    pub(crate) fn notify(&self) {
        if let Some(notifier) = self.notifier() {
            notifier.notify();
        }
    }

    /// Has the poller look at `index`, and wakes it if it sleeps.
    pub(crate) fn announce(&self, index: u32) {
        self.changed.add(index);
        self.wake();
    }

    pub(crate) fn wake(&self) {
        if self.arming.take_sleeper() {
            self.notify();
        }
    }

    /// The index in `changed` that says that the card has stopped.
    pub(crate) fn stop_index(&self) -> u32 {
        self.changed.indices() - 1
    }
}
