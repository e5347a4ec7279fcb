//! Polling: from the card's CQEs, which are never trusted, to completions.
//!
//! A CQE can only ever finish a request that is outstanding, and takes its buffer out of the queue
//! as it does. One that fits no such request is counted and passed over.
//!
//! Successes with at most one buffer are handled here, and all else in [`general`].

mod buffers;
mod general;
mod receive;

use core::hint::cold_path;
use core::iter::zip;

use bareverbs_hal::{Bus, Platform};

use super::{Completion, QueueSet};
use crate::memory::Buffer;
use crate::verbs::cqe::Cqe;
use crate::verbs::cqe::opcode::{RECEIVED, RECV_RDMA_WRITE_IMM, SENT};
use crate::verbs::handle::Handle;
use crate::verbs::ring::WorkRequest;

/// What a caller of [`QueueSet::poll_if`] waits for.
#[doc(hidden)]
#[derive(Clone, Copy, PartialEq)]
pub enum Expected {
    Receive,
    Send { tag: u32, id: u64 },
}

impl<P: Platform> QueueSet<P> {
    /// The next completion, if there is one. It never waits and reads no register.
    #[doc(alias = "ibv_poll_cq")]
    #[inline]
    pub fn poll(&mut self) -> Option<Completion> {
        self.poll_for::<true>(None)
    }

    /// Like [`poll`](Self::poll), but only if the next completion is the `expected` success. It may
    /// also leave one that is, if that has several buffers or its queue is unusual.
    #[doc(hidden)]
    #[inline]
    pub fn poll_if(&mut self, expected: Expected) -> Option<Completion> {
        self.poll_for::<true>(Some(expected))
    }

    /// Hands up to `limit` completions to `each`, and says how many there were.
    ///
    /// If `each` panics, completions that it has had may come again, without their buffers.
    #[inline]
    pub fn poll_each(&mut self, limit: usize, each: impl FnMut(Completion)) -> usize {
        self.poll_many::<true>(limit, each)
    }

    /// Like [`poll`](Self::poll), for a set that has only raw requests: it passes over unsignalled
    /// ones, and looks for no buffers.
    ///
    /// # Safety
    ///
    /// No outstanding request holds a [`Buffer`](crate::Buffer); it would be lost.
    #[inline]
    pub unsafe fn poll_raw(&mut self) -> Option<Completion> {
        self.poll_for::<false>(None)
    }

    /// Like [`poll_each`](Self::poll_each) and [`poll_raw`](Self::poll_raw).
    ///
    /// # Safety
    ///
    /// As for `poll_raw`.
    #[inline]
    pub unsafe fn poll_each_raw(&mut self, limit: usize, each: impl FnMut(Completion)) -> usize {
        self.poll_many::<false>(limit, each)
    }

    /// How many entries the card has written that have not been polled. Unsignalled requests have
    /// none, so there may be more completions than this.
    #[must_use]
    pub fn entries_waiting(&self) -> u32 {
        self.cq.ring.waiting(&self.cq.bus)
    }

    /// Whether a [`poll`](Self::poll) would find nothing, and do nothing.
    #[inline]
    #[must_use]
    pub fn is_idle(&self) -> bool {
        self.cq.ring.peek(&self.cq.bus).is_none() && self.is_settled()
    }

    /// Whether it has taken in all that its device has announced, and owes no completion for that.
    #[inline]
    fn is_settled(&self) -> bool {
        self.cq.signals.changed.is_empty() && self.abandoned.is_empty() && self.draining.is_none()
    }

    /// Requests have buffers only if `OWNED`.
    #[inline(always)] // For "poll one completion".
    fn poll_for<const OWNED: bool>(&mut self, only: Option<Expected>) -> Option<Completion> {
        let (cq, bus) = (&mut self.cq.ring, &self.cq.bus);
        let Some(cqe) = cq.peek(bus) else {
            return if self.is_settled() {
                None
            } else {
                self.poll_unusual(only, OWNED)
            };
        };
        let Some(queue) = self.queues.qps.by_number(cqe.vlan_my_qpn().qpn()) else {
            return self.poll_unusual(only, OWNED);
        };
        let (sq, rq) = (&mut queue.qp.sq, &mut queue.qp.rq);
        if RECEIVED.contains(&cqe.sr_opcode) && rq.wq.is_plain() && rq.wq.outstanding() != 0 {
            if let Some(Expected::Send { .. }) = only {
                return None;
            }
            let oldest = rq.wq.tail;
            rq.complete(1);
            let completion = received::<OWNED>(queue.qp.handle.0, rq.wq.request(oldest), &cqe, bus);
            cq.consume(1, bus);
            self.cq.publish();
            return Some(completion);
        }
        if !SENT.contains(&cqe.sr_opcode) || !sq.wq.is_plain() || sq.wq.outstanding() == 0 {
            return self.poll_unusual(only, OWNED);
        }
        let (mut counter, mut sr_opcode) = (sq.wq.tail, cqe.sr_opcode);
        let unsignalled = u32::from(cqe.wqe_index().wrapping_sub(counter as u16));
        if unsignalled != 0 {
            if unsignalled >= sq.wq.outstanding() {
                return self.poll_unusual(only, OWNED);
            } else if OWNED {
                sr_opcode = Completion::SEND_WITHOUT_CQE;
            } else {
                counter = counter.wrapping_add(unsignalled);
            }
        }
        if let Some(only) = only
            && let (tag, id) = (queue.qp.handle.0.tag, sq.wq.request(counter).wr_id)
            && only != (Expected::Send { tag, id })
        {
            return None;
        }
        sq.wq.tail = counter.wrapping_add(1);
        let request = sq.wq.request(counter).finish::<OWNED>(None, bus);
        // The CQE stays until the unsignalled requests before its own have had their completions.
        if !OWNED || unsignalled == 0 {
            cq.consume(1, bus);
            self.cq.publish();
        } else if P::INTERRUPTS {
            self.cq.signals.note_busy();
        }
        Some(Completion::new(queue.qp.handle.0, sr_opcode, request))
    }

    #[inline(always)] // For "poll one completion".
    fn poll_unusual(
        &mut self,
        only: Option<Expected>,
        with_unsignalled: bool,
    ) -> Option<Completion> {
        cold_path(); // For "poll one completion".
        if only.is_some() {
            return None;
        }
        let completion = self.poll_general(with_unsignalled)?;
        // Moved field by field, so that only this completion has to pass through memory.
        Some(Completion {
            wr_id: completion.wr_id,
            ..completion
        })
    }

    #[inline]
    fn poll_many<const OWNED: bool>(
        &mut self,
        limit: usize,
        mut each: impl FnMut(Completion),
    ) -> usize {
        let mut done = 0;
        while done < limit {
            let streak = self.poll_streak::<OWNED>(limit - done, &mut each);
            if streak == 0 {
                let Some(completion) = self.poll_for::<OWNED>(None) else {
                    break;
                };
                each(completion);
            }
            done += streak.max(1);
        }
        done
    }

    /// Hands over up to `limit` signalled successes of one queue, and says how many. CQEs tend to
    /// come in such streaks, whose queue is found once and whose counters stay in registers.
    #[inline]
    fn poll_streak<const OWNED: bool>(
        &mut self,
        limit: usize,
        each: &mut impl FnMut(Completion),
    ) -> usize {
        let (cq, bus) = (&mut self.cq.ring, &self.cq.bus);
        let Some(first) = cq.peek(bus) else {
            return 0;
        };
        let vlan_my_qpn = first.vlan_my_qpn();
        let Some(queue) = self.queues.qps.by_number(vlan_my_qpn.qpn()) else {
            return 0;
        };
        let (origin, sq, rq) = (queue.qp.handle.0, &mut queue.qp.sq, &mut queue.qp.rq);
        let is_ours = |cqe: &Cqe<'_, _>| cqe.vlan_my_qpn() == vlan_my_qpn;
        let mut done = 0;
        if first.is_send() && sq.wq.is_plain() {
            let tail = sq.wq.tail;
            for (request, cqe) in zip(sq.wq.oldest(limit), cq.peek_ahead(SENT, bus)) {
                let is_next = |cqe: &Cqe<'_, _>| cqe.wqe_index() == tail.wrapping_add(done) as u16;
                let Some(cqe) = cqe.filter(is_ours).filter(is_next) else {
                    break;
                };
                each(Completion::new(
                    origin,
                    cqe.sr_opcode,
                    request.finish::<OWNED>(None, bus),
                ));
                done += 1;
            }
            sq.wq.tail = tail.wrapping_add(done);
        } else if rq.wq.is_plain() {
            for (request, cqe) in zip(rq.wq.oldest(limit), cq.peek_ahead(RECEIVED, bus)) {
                let Some(cqe) = cqe.filter(is_ours) else {
                    break;
                };
                each(received::<OWNED>(origin, request, &cqe, bus));
                done += 1;
            }
            rq.complete(done);
        }
        cq.consume(done, bus);
        self.cq.publish();
        done as usize
    }
}

#[inline(always)] // For "poll one completion".
fn received<const OWNED: bool>(
    origin: Handle,
    request: &mut WorkRequest<Buffer>,
    cqe: &Cqe<'_, impl Bus>,
    bus: &impl Bus,
) -> Completion {
    let byte_cnt = cqe.byte_cnt();
    let request = request.finish::<OWNED>(Some(filled(cqe.sr_opcode, byte_cnt)), bus);
    let mut completion = Completion::new(origin, cqe.sr_opcode, request);
    completion.set_message(cqe, byte_cnt);
    completion
}

/// The bytes that a receive's buffers hold: none if an RDMA write used it up.
#[inline]
fn filled(opcode: u8, byte_cnt: u32) -> u32 {
    if opcode == RECV_RDMA_WRITE_IMM {
        0
    } else {
        byte_cnt
    }
}
