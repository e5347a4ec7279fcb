//! The queue set, and how it follows what its device does to its queues.

use core::cell::UnsafeCell;
use core::sync::atomic::Ordering::{Acquire, Release};
use core::{fmt, mem};

use bareverbs_hal::{Bus, Instant, Platform, Shared};

use super::slab::Slab;
use super::sleep::OwnEq;
use super::{Failure, Qp, Verb};
use crate::owned::{Home, Owned, TableBox};
use crate::verbs::handle::Handle;
use crate::verbs::hardware::CqHardware;
use crate::verbs::qp::QpParts;
use crate::verbs::signal::{Phase, QueueSignal};
use crate::verbs::srq::SrqParts;
use crate::verbs::worklist::Worklist;
use crate::verbs::{CompletionQueue, WITH_SRQ};
use crate::{Buffer, CqNumber, Error, Mtu};

/// A queue pair with its buffers, and what its set has heard of it.
pub(crate) struct SetQp {
    pub(crate) qp: QpParts<Buffer>,
    pub(crate) longest_message: u32,
    pub(crate) srq: Option<Handle>,
    /// What the destinations of its datagrams must name.
    pub(crate) port_and_domain: (u8, u32),
    /// Datagrams dropped because they did not fit their receive.
    pub(crate) too_long: u32,
    pub(crate) phase: Phase,
    pub(crate) failure: Option<Failure>,
    /// The card has stopped.
    pub(crate) stopped: bool,
    /// The set has completed all that a reset left behind.
    pub(crate) drained: bool,
    pub(crate) supervised: bool,
    /// The send queue's tail when progress was last looked for, and since when it has been there.
    pub(crate) watch: Option<(u32, Instant)>,
    /// Its place in the device's registry.
    pub(crate) position: u32,
}

impl SetQp {
    /// Readies the rings for a card that has let go of them.
    pub(crate) fn restart(&mut self, bus: &impl Bus) {
        self.qp.restart(bus);
        (self.phase, self.failure, self.drained, self.watch) =
            (Phase::Receiving, None, false, None);
    }

    pub(super) fn signal(&self) -> &QueueSignal {
        &self.qp.hold.signal
    }

    fn requests(&self) -> u32 {
        self.qp.sq.wq.depth + self.qp.rq.wq.depth + u32::from(self.qp.sq.has_probes())
    }

    /// Whether it has sends that may yet arrive.
    fn is_sending(&self) -> bool {
        self.qp.sq.wq.outstanding() != 0 && self.phase <= Phase::Draining && self.failure.is_none()
    }

    /// Lets go of it. The device holds a supervised one too, and is told.
    fn release(&mut self, news: &Worklist) {
        self.qp.hold.release();
        if self.supervised {
            news.add(self.position);
        }
    }

    /// Takes in what the device has announced.
    fn follow(&mut self, stopped: bool) {
        let QpParts { sq, rq, hold, .. } = &mut self.qp;
        let signal = &hold.signal;
        (self.phase, self.stopped) = (phase(signal, stopped), stopped);
        let lacks_depth = signal.lacks_read_depth.load(Acquire);
        sq.forbidden = (sq.unsupported)
            .with_if(Verb::Read, lacks_depth)
            .with_if(Verb::Atomic, lacks_depth);
        if let Some(mtu) = Mtu::from_code(signal.mtu.load(Acquire)) {
            self.longest_message = mtu.bytes() as u32;
            self.port_and_domain.0 = signal.port.load(Acquire);
        }
        sq.end_run();
        if signal.syndrome.load(Acquire) == 0 && self.phase <= Phase::Sending {
            self.failure = self.failure.filter(|&failure| failure == Failure::Flushed);
        }
        if self.phase >= Phase::Closed {
            rq.set_open(false);
        }
        if self.supervised && sq.wq.outstanding() == 0 && self.failure.is_none() {
            signal.loan.mark_quiet();
        }
    }
}

/// A card that has `stopped` has let go of every queue.
fn phase(signal: &QueueSignal, stopped: bool) -> Phase {
    signal.phase().max(if stopped {
        Phase::Reset
    } else {
        Phase::Receiving
    })
}

/// A shared receive queue with its buffers, and what its set has heard of it.
pub(crate) struct SetSrq {
    pub(crate) srq: SrqParts<Buffer>,
    pub(crate) phase: Phase,
    /// The queue pairs that take receives from it.
    pub(crate) users: u32,
}

pub(crate) type Qps = Slab<SetQp, true>;
pub(crate) type Srqs = Slab<SetSrq, WITH_SRQ>;

/// A set knows them by one index: queue pairs by place, then shared receive queues.
#[derive(Default)]
pub(crate) struct Queues {
    pub(crate) qps: Qps,
    pub(crate) srqs: Srqs,
}

/// The queues of a dropped set, whose buffers must outlive the card's hold on them.
#[derive(Default)]
pub(crate) struct Remains(UnsafeCell<Queues>);

// SAFETY: it is written once, as the set is dropped, and otherwise only dropped; `Queues` is `Send`.
unsafe impl Sync for Remains {}

/// A completion queue, the queue pairs and shared receive queues that report to it, and doorbells
/// of their own: all that one core needs to move data, with no lock.
///
/// The completion queue cannot overflow, because a queue is created only if its whole depth fits.
/// Dropping the set has its device destroy everything in it; the buffers that it holds are freed
/// once the card has let go of them.
#[doc(alias("ibv_cq", "cq"))]
#[repr(C)]
pub struct QueueSet<P: Platform> {
    pub(crate) queues: Queues,
    // What posts and polls write lies between two cache lines' worth that they do not, so that sets
    // side by side share no written line.
    /// The abandoned queue whose requests are being completed.
    pub(crate) draining: Option<u32>,
    pub(crate) strays: u32,
    pub(crate) failed_cqe: Option<[u8; 32]>,
    pub(crate) stopped: bool,
    pub(crate) cq: CompletionQueue<P>,
    pub(crate) home: Home,
    /// Queues that the card has let go of.
    pub(crate) abandoned: Worklist,
    /// The sum of the depths of its queues.
    pub(crate) reserved: u32,
    pub(crate) news: Shared<Worklist>,
    pub(crate) own_eq: Option<TableBox<OwnEq<P>>>,
    pub(crate) hardware: Owned<CqHardware<Remains>>,
}

impl<P: Platform> QueueSet<P> {
    /// The number of its completion queue, as events name it.
    #[must_use]
    pub fn number(&self) -> CqNumber {
        self.cq.number
    }

    /// Takes in whatever the device has announced.
    #[inline]
    pub(crate) fn listen(&mut self) {
        if !self.cq.signals.changed.is_empty() {
            self.take_announcements();
        }
    }

    #[cold]
    fn take_announcements(&mut self) {
        while let Some(index) = self.cq.signals.changed.take() {
            let is_stop = index == self.cq.signals.stop_index();
            self.stopped |= is_stop;
            let changed = if is_stop { 0..index } else { index..index + 1 };
            changed.for_each(|index| self.follow(index));
        }
    }

    fn follow(&mut self, index: u32) {
        let Queues { qps, srqs } = &mut self.queues;
        let is_abandoned = if let Some(pair) = qps.at_mut(index) {
            pair.follow(self.stopped);
            pair.phase >= Phase::Botched || pair.signal().delivered.load(Acquire)
        } else if let Some(queue) = srqs.at_mut(index.wrapping_sub(qps.places())) {
            queue.phase = phase(&queue.srq.hold.signal, self.stopped);
            queue.phase >= Phase::Botched
        } else {
            false
        };
        if is_abandoned {
            self.abandoned.add(index);
        }
    }

    /// Refuses a queue of `requests` that could overflow the completion queue.
    pub(crate) fn check_room(&self, requests: u32) -> Result<(), Error> {
        let room = self.cq.signals.room.load(Acquire);
        Error::check_room("requests", self.reserved + requests, room)
    }

    pub(crate) fn adopt(&mut self, pair: SetQp) {
        self.reserved += pair.requests();
        if let Some(queue) = pair.srq.and_then(|srq| self.queues.srqs.get_mut(srq)) {
            queue.users += 1;
        }
        self.queues.qps.insert(pair.qp.handle.0, pair);
    }

    /// Finishes with an abandoned queue that has nothing left to flush.
    pub(super) fn retire(&mut self, index: u32) {
        let Queues { qps, srqs } = &mut self.queues;
        let place = index.wrapping_sub(qps.places());
        if let Some(pair) = qps.at_mut(index) {
            pair.drained = pair.phase == Phase::Reset;
            let is_unused = pair.srq.is_none() && pair.qp.rq.wq.outstanding() == 0;
            if pair.phase == Phase::Gone || (pair.phase == Phase::Botched && is_unused) {
                self.reserved -= pair.requests();
                pair.release(&self.news);
                if let Some(queue) = pair.srq.and_then(|srq| srqs.get_mut(srq)) {
                    queue.users -= 1;
                }
                qps.remove(index);
            }
        } else if let Some(queue) = srqs.at(place).filter(|queue| queue.phase == Phase::Gone) {
            self.reserved -= queue.srq.rq.wq.depth;
            srqs.remove(place);
        }
    }

    pub(crate) fn is_drained(&mut self, qp: Qp) -> bool {
        self.tidy();
        self.queues.qps.get(qp.0).is_some_and(|pair| pair.drained)
    }
}

impl<P: Platform> Drop for QueueSet<P> {
    fn drop(&mut self) {
        self.listen();
        // The queues go first. The completion queue follows them, and holds the buffers until then.
        for queue in self.queues.srqs.values_mut() {
            queue.srq.hold.release();
        }
        for pair in self.queues.qps.values_mut() {
            (pair.signal().lingers).store(pair.supervised && pair.is_sending(), Release);
            pair.release(&self.news);
        }
        // SAFETY: nothing else reaches the remains while the set holds its handle.
        unsafe { *self.hardware.kept.0.get() = mem::take(&mut self.queues) };
        self.home.wake();
    }
}

impl<P: Platform> fmt::Debug for QueueSet<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueueSet")
            .field("number", &self.cq.number)
            .finish_non_exhaustive()
    }
}
