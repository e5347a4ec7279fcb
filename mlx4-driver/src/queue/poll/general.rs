//! The poll that handles anything: failures, lists, datagrams, shared receive queues, a resize, and the work
//! left by destroyed queues.
//!
//! A completion is large, so there is one, which each step fills in further.

use core::sync::atomic::Ordering::Acquire;

use bareverbs_hal::{Bus, Platform};

use super::filled;
use super::receive::Receive;
use crate::queue::completion::Flags;
use crate::queue::set::{Queues, SetQp};
use crate::queue::{Completion, Failure, QueueSet};
use crate::verbs::WITH_SRQ;
use crate::verbs::cqe::{Cqe, opcode};
use crate::verbs::handle::Handle;
use crate::verbs::options::Service;
use crate::verbs::ring::Wq;
use crate::verbs::signal::{Phase, QueueSignal};
use crate::{Buffer, Qpn};

/// The most CQEs that one poll passes over: a card that has gone wrong could write strays for ever.
const PATIENCE: usize = 1024;

impl<P: Platform> QueueSet<P> {
    /// The next completion of any kind. Unsignalled requests are passed over unless asked for.
    pub(in crate::queue) fn poll_general(&mut self, with_unsignalled: bool) -> Option<Completion> {
        let bus = self.cq.bus.clone();
        let mut patience = PATIENCE;
        while patience > 0 {
            // Before the ring is read: an empty ring then proves that an abandoned queue has no
            // entry left in it.
            self.listen();
            let mut done =
                Completion::new(Handle::NONE, Completion::RECEIVE_WITHOUT_CQE, (0, None));
            let is_wanted = match self.cq.ring.peek(&bus) {
                None => {
                    self.drain(&mut done)?;
                    self.keep_node_awake();
                    true
                }
                Some(cqe) if cqe.opcode() == opcode::RESIZE => {
                    self.cq.switch_rings();
                    false
                }
                Some(cqe) if self.fails_probe(&cqe) => {
                    self.cq.ring.consume(1, &bus);
                    false
                }
                Some(cqe) => {
                    let fits = self.interpret(&cqe, &mut done).is_some();
                    self.strays = self.strays.saturating_add((!fits).into());
                    if !done.flags.intersects(Flags::MORE.union(Flags::UNSIGNALLED)) {
                        self.cq.ring.consume(1, &bus);
                    } else if P::INTERRUPTS {
                        self.cq.signals.note_busy();
                    }
                    fits && !done.flags.contains(Flags::DROPPED)
                        && (with_unsignalled || !done.flags.contains(Flags::UNSIGNALLED))
                }
            };
            self.cq.publish();
            if is_wanted {
                return Some(done);
            }
            // The queue's depth bounds the unsignalled requests.
            patience -= usize::from(!done.flags.contains(Flags::UNSIGNALLED));
        }
        None
    }

    /// If the CQE is that of a keep-alive probe, which has one only when it fails, takes note.
    fn fails_probe(&mut self, cqe: &Cqe<'_, P::Bus>) -> bool {
        let qps = &self.queues.qps;
        let is_probe = |&place: &u32| {
            let sq = qps.at(place).map(|pair| &pair.qp.sq);
            sq.is_some_and(|sq| sq.has_probes() && sq.older_than(cqe.wqe_index()).is_none())
        };
        let failed_send = cqe.is_send() && cqe.opcode() == opcode::ERROR;
        let place = failed_send.then(|| qps.find(cqe.vlan_my_qpn().qpn()));
        let Some(place) = place.flatten().filter(is_probe) else {
            return false;
        };
        self.fail(place, cqe.syndromes().0, true);
        true
    }

    /// Completes the request that a CQE is for, if there is one.
    fn interpret(&mut self, cqe: &Cqe<'_, P::Bus>, done: &mut Completion) -> Option<()> {
        let (wqe_index, source) = (cqe.wqe_index(), cqe.message().source());
        let (number, is_send) = (cqe.vlan_my_qpn().qpn(), cqe.is_send());
        let has_failed = cqe.opcode() == opcode::ERROR;
        let is_message = !is_send && !has_failed;
        if is_message && !opcode::RECEIVED.contains(&cqe.opcode()) {
            return None;
        }
        let len = if is_message { cqe.byte_cnt() } else { 0 };
        let (filled, bus) = (filled(cqe.opcode(), len), &self.cq.bus);
        let Queues { qps, srqs } = &mut self.queues;
        let place = qps.find(number);
        let mut syndromes = has_failed.then(|| cqe.syndromes());
        if has_failed && self.failed_cqe.is_none() {
            self.failed_cqe = Some(cqe.bytes());
        }
        if WITH_SRQ && number & Qpn::XRC_TARGET != 0 && !is_send {
            let queue = srqs.at_mut(srqs.find(source.rqpn())?)?;
            Receive::shared(&mut queue.srq.rq, wqe_index)?.finish(filled, None, done, bus);
            (done.origin, done.flags) = (queue.srq.handle.0, done.flags.union(Flags::SRQ));
        } else if is_send {
            let pair = qps.at_mut(place?)?;
            done.origin = pair.qp.handle.0;
            pair.finish_send(pair.qp.sq.older_than(wqe_index)?, done, bus)?;
        } else {
            let pair = qps.at_mut(place?)?;
            done.origin = pair.qp.handle.0;
            let mut receive = match pair.srq {
                Some(srq) if WITH_SRQ => Receive::shared(&mut srqs.get_mut(srq)?.srq.rq, wqe_index),
                _ => Receive::oldest(&mut pair.qp.rq),
            }?;
            if !receive.has_overflowed(filled, bus) {
                let is_datagram = is_message && pair.qp.service == Service::Datagram;
                receive.finish(filled, is_datagram.then(|| source.has_grh()), done, bus);
            } else if pair.qp.service.is_connected() {
                // It shares its receives with datagrams, so the card has let this pass.
                receive.finish(0, None, done, bus);
                syndromes = Some((Failure::LOCAL_LENGTH, 0));
            } else {
                receive.repost(bus);
                (pair.too_long, done.flags) = (pair.too_long.saturating_add(1), Flags::DROPPED);
            }
        }
        match syndromes {
            _ if done.flags.contains(Flags::UNSIGNALLED) => {}
            Some((syndrome, vendor_err_syndrome)) => {
                done.status = Err(Failure::from_syndrome(syndrome));
                done.vendor_err_syndrome = vendor_err_syndrome;
                if let Some(place) = place {
                    self.fail(place, syndrome, is_send);
                }
            }
            None if is_send => done.sr_opcode = opcode::IS_SEND | cqe.opcode(),
            None => {
                done.sr_opcode = cqe.opcode();
                done.set_message(cqe, len);
            }
        }
        Some(())
    }

    /// Closes a queue pair that the card has failed, and tells the device of the first cause.
    fn fail(&mut self, place: u32, syndrome: u8, is_send: bool) {
        let failure = Failure::from_syndrome(syndrome);
        let Some(pair) = self.queues.qps.at_mut(place) else {
            return;
        };
        let send_only = is_send && !pair.qp.service.is_reliable();
        if !send_only {
            pair.qp.rq.set_open(false);
        }
        // Flushes may trail a failure of the send queue alone, even after it has been resumed.
        if send_only && failure == Failure::Flushed {
            return;
        }
        pair.qp.sq.end_run();
        let known = pair.failure.is_some_and(|known| known != Failure::Flushed);
        if !known {
            pair.failure = Some(failure);
        }
        if !known && failure != Failure::Flushed {
            pair.signal().fail(syndrome, send_only);
            self.news.add(pair.position);
            self.home.wake();
        }
    }

    /// Completes one request of a queue that the card has let go of. The ring must be empty.
    fn drain(&mut self, done: &mut Completion) -> Option<()> {
        let index = self.next_to_drain()?;
        let (Queues { qps, srqs }, bus) = (&mut self.queues, &self.cq.bus);
        let cause = |signal: &QueueSignal| match signal.fault.get() {
            Some(fault) => fault,
            None if self.stopped => Failure::CardStopped,
            None => Failure::Flushed,
        };
        let receive = if let Some(pair) = qps.at_mut(index) {
            (done.origin, done.status) = (pair.qp.handle.0, Err(cause(pair.signal())));
            if pair.qp.sq.wq.outstanding() != 0 {
                // Unsignalled sends that ended a delivered stream have no CQE to tell of them.
                if pair.signal().delivered.load(Acquire) {
                    done.status = Ok(());
                }
                return pair.finish_send(0, done, bus);
            }
            Receive::oldest(&mut pair.qp.rq)
        } else {
            let queue = srqs.at_mut(index.wrapping_sub(qps.places()))?;
            (done.origin, done.flags) = (queue.srq.handle.0, Flags::SRQ);
            done.status = Err(cause(&queue.srq.hold.signal));
            let wqe_index = queue.srq.rq.any_posted()?;
            Receive::shared(&mut queue.srq.rq, wqe_index)
        };
        receive.map(|receive| receive.finish(0, None, done, bus))
    }

    /// Retires abandoned queues for as long as that loses no completion.
    pub(crate) fn tidy(&mut self) {
        self.listen();
        if self.cq.ring.peek(&self.cq.bus).is_none() {
            self.next_to_drain();
        }
    }

    /// Retires abandoned queues up to the first that has requests left. The ring must be empty.
    fn next_to_drain(&mut self) -> Option<u32> {
        loop {
            let index = self.draining.take().or_else(|| self.abandoned.take())?;
            let Queues { qps, srqs } = &self.queues;
            let has_work = match qps.at(index) {
                Some(pair)
                    if pair.qp.sq.wq.outstanding() != 0
                        && pair.signal().delivered.load(Acquire) =>
                {
                    true
                }
                Some(pair) => {
                    pair.phase >= Phase::Reset
                        && pair.qp.sq.wq.outstanding() + pair.qp.rq.wq.outstanding() != 0
                }
                None => srqs
                    .at(index.wrapping_sub(qps.places()))
                    .is_some_and(|queue| {
                        queue.phase >= Phase::Reset && queue.srq.rq.wq.outstanding() != 0
                    }),
            };
            if has_work {
                self.draining = Some(index);
                return Some(index);
            }
            self.retire(index);
        }
    }
}

impl Completion {
    /// Takes the next buffer of the request at `counter`, and says whether that was its last.
    pub(super) fn take_next<const MIN: usize>(
        &mut self,
        wq: &mut Wq<MIN, Buffer>,
        counter: u32,
        filled: Option<u32>,
        bus: &impl Bus,
    ) -> bool {
        let more;
        self.wr_id = wq.request(counter).wr_id;
        (self.buffer, more) = wq.take_next(counter, filled, bus);
        if more {
            self.flags = self.flags.union(Flags::MORE);
        }
        !more
    }
}

impl SetQp {
    /// Completes the oldest send, given that the one `ahead` of it has ended.
    fn finish_send(&mut self, ahead: u32, done: &mut Completion, bus: &impl Bus) -> Option<()> {
        let (oldest, wq) = (self.qp.sq.wq.tail, &mut self.qp.sq.wq);
        if ahead >= wq.outstanding() {
            return None;
        }
        done.sr_opcode = Completion::SEND_WITHOUT_CQE;
        if ahead != 0 {
            done.flags = Flags::UNSIGNALLED;
        }
        if done.take_next(wq, oldest, None, bus) {
            self.qp.sq.complete_oldest();
        }
        Some(())
    }
}
