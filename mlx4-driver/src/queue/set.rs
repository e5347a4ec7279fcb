//! The queue set, and how it follows what its device does to its queues.

use core::fmt;
use core::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use bareverbs_hal::{Bus, Instant, Platform, Shared};

use super::cq::CompletionQueue;
use super::handle::Handle;
use super::hardware::{CqHardware, QpHardware, RingMemory, SrqHardware};
use super::options::Service;
use super::rq::ReceiveQueue;
use super::signal::{Phase, QueueSignal, SetSignals, Worklist};
use super::slab::Slab;
use super::sq::SendQueue;
use super::srq::SharedReceiveQueue;
use super::uar::Uar;
use super::{Failure, Qp, Srq, Verb, WITH_SRQ};
use crate::error::Verbs;
use crate::owned::{Home, Owned};
use crate::{CqNumber, Mtu};

/// The data path's half of a queue pair.
pub(crate) struct QueuePair {
    pub(crate) sq: SendQueue,
    pub(crate) rq: ReceiveQueue,
    pub(crate) handle: Handle,
    /// What it can never do, and what its route rules out.
    pub(crate) forbidden: Verbs,
    /// What it can never do.
    pub(crate) unsupported: Verbs,
    pub(crate) longest_message: u32,
    pub(crate) srq: Option<Handle>,
    pub(crate) service: Service,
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
    /// Gone only while the set is being dropped.
    pub(crate) hardware: Option<Owned<QpHardware>>,
}

impl QueuePair {
    /// Readies the rings for a card that does not hold them yet.
    pub(crate) fn restart(&mut self, bus: &impl Bus) {
        self.sq.restart(bus);
        self.rq.restart(bus);
        (self.phase, self.failure, self.drained, self.watch) =
            (Phase::Receiving, None, false, None);
    }

    fn requests(&self) -> u32 {
        self.sq.wq.depth + self.rq.wq.depth + u32::from(self.sq.has_probes())
    }

    /// Whether it has sends that may yet arrive.
    fn is_sending(&self) -> bool {
        self.sq.wq.outstanding() != 0 && self.phase <= Phase::Draining && self.failure.is_none()
    }

    fn enter(&mut self, phase: Phase, signal: &QueueSignal) {
        let has_failed = signal.syndrome.load(Acquire) != 0;
        let lacks_depth = signal.lacks_read_depth.load(Acquire);
        self.forbidden = self
            .unsupported
            .with_if(Verb::Read, lacks_depth)
            .with_if(Verb::Atomic, lacks_depth);
        if let Some(mtu) = Mtu::from_code(signal.mtu.load(Acquire)) {
            self.longest_message = mtu.bytes() as u32;
        }
        self.phase = phase;
        self.sq.end_run();
        if !has_failed && phase <= Phase::Sending {
            self.failure = self.failure.filter(|&failure| failure == Failure::Flushed);
        }
        if phase >= Phase::Closed {
            self.rq.set_open(false);
        }
    }
}

/// The data path's half of a shared receive queue.
pub(crate) struct SharedQueue {
    pub(crate) rq: SharedReceiveQueue,
    pub(crate) handle: Handle,
    pub(crate) phase: Phase,
    /// The queue pairs that take receives from it.
    pub(crate) users: u32,
    #[cfg_attr(not(feature = "srq"), expect(dead_code))]
    pub(crate) destroyed: bool,
    pub(crate) hardware: Option<Owned<SrqHardware>>,
}

pub(crate) type Qps = Slab<QueuePair, true>;
pub(crate) type Srqs = Slab<SharedQueue, WITH_SRQ>;

#[derive(Default)]
pub(crate) struct Queues {
    pub(crate) qps: Qps,
    pub(crate) srqs: Srqs,
    /// The completion ring after a resize, and the one that a resize under way will bring.
    pub(crate) ring: Option<Owned<RingMemory>>,
    pub(crate) next_ring: Option<Owned<RingMemory>>,
}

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
    pub(crate) cq: CompletionQueue,
    pub(crate) uar: Uar<P::Bar>,
    /// The abandoned queue whose requests are being completed.
    pub(crate) draining: Option<u32>,
    pub(crate) strays: u32,
    pub(crate) failed_cqe: Option<[u8; 32]>,
    pub(crate) stopped: bool,
    pub(crate) bus: P::Bus,
    pub(crate) home: Home,
    pub(crate) signals: Shared<SetSignals>,
    /// Queues that the card has let go of, by their index in `signals`.
    pub(crate) abandoned: Worklist,
    /// The sum of the depths of its queues.
    pub(crate) reserved: u32,
    pub(crate) news: Shared<Worklist>,
    pub(crate) number: CqNumber,
    pub(crate) hardware: Owned<CqHardware>,
}

/// What [`QueueSet::arm`] waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Wake {
    /// Any completion entry.
    Any,
    /// A [solicited](super::Request::solicited) message, or a failure.
    Solicited,
}

impl<P: Platform> QueueSet<P> {
    /// The number of its completion queue, as events name it.
    #[must_use]
    pub fn number(&self) -> CqNumber {
        self.number
    }

    /// Asks for one completion event from the device, at once if an entry is waiting.
    ///
    /// A set that is still being created gets its event when that ends, with or without an entry.
    /// Completions that the set makes itself, for a destroyed queue or a stopped card, raise none.
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&mut self, wake: Wake) {
        self.listen();
        if self.stopped {
            return;
        }
        if !self.signals.opened.load(Acquire) {
            // Either the device sees the request, or this sees that the card has the queue.
            self.signals.armed_early.store(true, SeqCst);
            if !self.signals.opened.load(SeqCst) {
                return;
            }
        }
        let events = self.signals.events.load(Acquire);
        let doorbell = self.cq.arm(
            self.number.get(),
            events,
            wake == Wake::Solicited,
            &self.bus,
        );
        self.uar.arm_cq(doorbell, &self.bus);
    }

    /// Takes in whatever the device has announced.
    #[inline]
    pub(crate) fn listen(&mut self) {
        if !self.signals.changed.is_empty() {
            self.take_announcements();
        }
    }

    #[cold]
    fn take_announcements(&mut self) {
        let queues = self.signals.queues.len() as u32;
        while let Some(index) = self.signals.changed.take() {
            self.stopped |= index == queues;
            let changed = if index == queues {
                0..queues
            } else {
                index..index + 1
            };
            changed.for_each(|index| self.follow(index));
        }
    }

    fn follow(&mut self, index: u32) {
        let signal = &self.signals.queues[index as usize];
        let phase = signal.phase().max(if self.stopped {
            Phase::Reset
        } else {
            Phase::Receiving
        });
        let Queues { qps, srqs, .. } = &mut self.queues;
        if let Some(pair) = qps.at_mut(index) {
            pair.enter(phase, signal);
            pair.stopped = self.stopped;
            if pair.supervised && pair.sq.wq.outstanding() == 0 && pair.failure.is_none() {
                signal.loan.mark_quiet();
            }
        } else if let Some(queue) = srqs.at_mut(index.wrapping_sub(qps.places())) {
            queue.phase = phase;
        }
        if phase >= Phase::Botched || self.signals.is_delivered(index) {
            self.abandoned.add(index);
        }
    }

    /// The protection domain of `qp`, unless the handle is stale.
    pub(crate) fn pd_of(&self, qp: Qp) -> Option<&crate::Pd> {
        Some(self.queues.qps.get(qp.0)?.hardware.as_ref()?.pd())
    }

    /// Where the signals have `srq`.
    pub(crate) fn index_of(&self, srq: Srq) -> u32 {
        self.queues.qps.places() + srq.place()
    }

    pub(crate) fn adopt(&mut self, pair: QueuePair) {
        self.reserved += pair.requests();
        if let Some(queue) = pair.srq.and_then(|srq| self.queues.srqs.get_mut(srq)) {
            queue.users += 1;
        }
        self.queues.qps.insert(pair.handle, pair);
    }

    /// Finishes with an abandoned queue that has nothing left to flush.
    pub(super) fn retire(&mut self, index: u32) {
        let Queues { qps, srqs, .. } = &mut self.queues;
        let place = index.wrapping_sub(qps.places());
        if let Some(pair) = qps.at_mut(index) {
            pair.drained = pair.phase == Phase::Reset;
            let is_unused = pair.srq.is_none() && pair.rq.wq.outstanding() == 0;
            if pair.phase == Phase::Gone || (pair.phase == Phase::Botched && is_unused) {
                self.reserved -= pair.requests();
                if pair.supervised {
                    self.signals.queues[index as usize].vacate();
                    self.news.add(pair.position);
                }
                if let Some(queue) = pair.srq.and_then(|srq| srqs.get_mut(srq)) {
                    queue.users -= 1;
                }
                qps.remove(index);
            }
        } else if let Some(queue) = srqs.at(place).filter(|queue| queue.phase == Phase::Gone) {
            self.reserved -= queue.rq.wq.depth;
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
        for pair in self.queues.qps.values_mut() {
            let signal = &self.signals.queues[Qp(pair.handle).place() as usize];
            (signal.lingers).store(pair.supervised && pair.is_sending(), Release);
        }
        self.signals.dropped.store(true, Release);
        // The queues go first. The completion queue follows them, and holds the buffers until then.
        for pair in self.queues.qps.values_mut() {
            if pair.supervised {
                self.news.add(pair.position);
            }
            pair.hardware = None;
        }
        self.queues
            .srqs
            .values_mut()
            .for_each(|queue| queue.hardware = None);
        // SAFETY: this is the set, being dropped.
        unsafe { self.signals.bequeath(&mut self.queues) };
    }
}

impl<P: Platform> fmt::Debug for QueueSet<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueueSet")
            .field("number", &self.number)
            .finish_non_exhaustive()
    }
}
