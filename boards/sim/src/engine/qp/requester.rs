//! The sending half of a connection: segmentation, timers and retries.

use std::collections::VecDeque;
use std::time::Duration;

use super::Qp;
use crate::engine::Cx;
use crate::engine::agenda::Timer;
use crate::engine::cqe::Syndrome;
use crate::engine::psn::Psn;
use crate::engine::wqe::{Extra, Work, Wqe};
use crate::wire::{Operation, Position, Transport};

/// How many packets may be unacknowledged. It stands in for link-level flow control.
const WINDOW: u32 = 128;
/// Acknowledgements are asked for at least this often, so that the window stays open.
const LOG_LONGEST_ACK_INTERVAL: u8 = 5;
const ACK_TIMEOUT_UNIT: Duration = Duration::from_nanos(4096);
const WAIT_FOR_LATE_PEER: Duration = Duration::from_millis(20);

pub(super) struct Request {
    pub(super) wqe: Wqe,
    pub(super) first: Psn,
    /// The PSNs it takes: for a read, one for each packet of the answer.
    pub(super) packets: u32,
}

impl Request {
    pub(super) fn end(&self) -> Psn {
        self.first + self.packets
    }
}

/// The payload of some packets of one request, fetched at once.
struct Burst {
    bytes: Vec<u8>,
    /// How many of them have been sent, and the PSN of the packet that takes the next.
    sent: usize,
    next: Psn,
}

#[derive(Default)]
pub(super) struct Requester {
    /// Started and not complete, oldest first.
    pub(super) requests: VecDeque<Request>,
    /// The oldest PSN that has not been acknowledged.
    pub(super) oldest: Psn,
    /// The PSN to send next, which a retry moves back.
    pub(super) cursor: Psn,
    /// The first PSN that has never been sent.
    pub(super) unsent: Psn,
    /// The PSN of the next request.
    end: Psn,
    /// The reads and atomics among `requests`.
    pub(super) fetches: u32,
    /// Retries of each kind since the last progress.
    pub(super) retries: u8,
    pub(super) rnr_retries: u8,
    /// The timer is an RNR wait, during which nothing is sent.
    pub(super) backing_off: bool,
    /// A gap has been answered with a retry, so further signs of it are ignored.
    pub(super) retrying: bool,
    deadline: Option<Duration>,
    /// Kept only while some of it is still to be sent.
    burst: Option<Burst>,
}

impl Requester {
    pub(super) fn start(&mut self, psn: Psn) {
        (self.oldest, self.cursor, self.unsent, self.end) = (psn, psn, psn, psn);
    }

    pub(super) fn next_psn(&self) -> Psn {
        self.end
    }

    /// The PSN and the WQE counter that a retry has gone back to, until it has caught up.
    pub(super) fn resending(&self) -> Option<(Psn, u32)> {
        let request = self
            .requests
            .iter()
            .find(|it| self.cursor.precedes(it.end()))?;
        (self.cursor.precedes(self.unsent)).then_some((self.cursor, request.wqe.counter))
    }

    /// Takes the PSN of a datagram.
    pub(super) fn take_psn(&mut self) -> Psn {
        let psn = self.end;
        self.start(psn + 1);
        psn
    }

    pub(super) fn is_idle(&self) -> bool {
        self.requests.is_empty()
    }

    pub(super) fn has_unsent(&self) -> bool {
        self.cursor != self.end
    }

    pub(super) fn push(&mut self, wqe: Wqe, mtu: u32) {
        let packets = (wqe.length as u32).div_ceil(mtu).max(1);
        self.fetches += u32::from(wqe.work.fetches());
        self.requests.push_back(Request {
            wqe,
            first: self.end,
            packets,
        });
        self.end = self.end + packets;
    }
}

impl Qp {
    pub(super) fn set_timer(&mut self, cx: &mut Cx, wait: Option<Duration>) {
        let deadline = wait.map(|wait| cx.chip.now + wait);
        cx.agenda.move_timer(
            Timer::Qp(self.number),
            &mut self.requester.deadline,
            deadline,
        );
    }

    /// Runs the ACK timer afresh if anything is waiting for an answer.
    pub(super) fn restart_ack_timer(&mut self, cx: &mut Cx) {
        let log_timeout = self.context.path.hops.log_ack_timeout();
        let runs = log_timeout != 0 && self.requester.oldest != self.requester.cursor;
        self.set_timer(cx, runs.then(|| ACK_TIMEOUT_UNIT * (1 << log_timeout)));
    }

    /// Gives up every request that has been started.
    pub(super) fn abandon_requests(&mut self, cx: &mut Cx) -> Vec<Wqe> {
        self.set_timer(cx, None);
        let abandoned = std::mem::take(&mut self.requester);
        self.requester.start(abandoned.unsent);
        abandoned
            .requests
            .into_iter()
            .map(|request| request.wqe)
            .collect()
    }

    /// Completes the oldest request in error.
    pub(super) fn fail_oldest(&mut self, cx: &mut Cx, why: Syndrome) {
        if let Some(request) = self.requester.requests.pop_front() {
            self.fail_send(cx, &request.wqe, why);
        }
    }

    pub(in crate::engine) fn timer_expired(&mut self, cx: &mut Cx) {
        self.requester.deadline = None;
        if std::mem::take(&mut self.requester.backing_off) {
            self.schedule(cx);
        } else if cx.chip.peer_is_late {
            self.set_timer(cx, Some(WAIT_FOR_LATE_PEER));
        } else {
            self.retry(cx);
        }
        self.settle(cx);
    }

    /// Goes back to the oldest packet that has not been acknowledged.
    pub(super) fn retry(&mut self, cx: &mut Cx) {
        if self.requester.retries >= self.context.requester.retries() {
            return self.fail_oldest(cx, Syndrome::RetriesExceeded);
        }
        cx.chip.counters.retransmissions += 1;
        self.requester.retries += 1;
        self.requester.retrying = true;
        self.requester.cursor = self.requester.oldest;
        self.set_timer(cx, None);
        self.schedule(cx);
    }

    /// Sends the packet at the cursor, if there is one and it may go.
    pub(super) fn send_packet(&mut self, cx: &mut Cx) -> Option<usize> {
        let requester = &mut self.requester;
        if requester.backing_off || requester.cursor.since(requester.oldest) >= WINDOW {
            return None;
        }
        let mut burst = requester.burst.take();
        let Requester {
            requests,
            oldest,
            cursor,
            ..
        } = &self.requester;
        let position = requests
            .partition_point(|request| request.end().since(*oldest) <= cursor.since(*oldest));
        let request = requests.get(position)?;
        let (wqe, offset) = (
            &request.wqe,
            cursor.since(request.first) * self.context.mtu(),
        );
        let header = self.request_header(cx, request, offset);
        let (length, after) = if wqe.work.fetches() {
            (0, request.end())
        } else {
            (
                (wqe.length as u32 - offset).min(self.context.mtu()),
                *cursor + 1,
            )
        };
        let cost = match self.send_to_peer(cx, &header, length, |cx, room| {
            self.fill(cx, wqe, offset, &mut burst, room)
        }) {
            Ok(cost) => cost,
            Err(why) if position == 0 => {
                self.fail_oldest(cx, why);
                return Some(0);
            }
            // It fails in its turn, once the requests before it have completed.
            Err(_) => return None,
        };
        (self.requester.cursor, self.requester.burst) = (after, burst);
        if self.requester.unsent.precedes(after) {
            self.requester.unsent = after;
        }
        if !self.is_reliable() {
            self.advance_to(cx, after);
        } else if self.requester.deadline.is_none() {
            self.restart_ack_timer(cx);
        }
        Some(cost)
    }

    /// Fills `room` with the payload at the cursor, which is `offset` into `wqe`.
    fn fill(
        &self,
        cx: &mut Cx,
        wqe: &Wqe,
        offset: u32,
        burst: &mut Option<Burst>,
        room: &mut [u8],
    ) -> Result<(), Syndrome> {
        let (cursor, mtu) = (self.requester.cursor, self.context.mtu());
        let mut fetched = match burst.take().filter(|it| it.next == cursor) {
            Some(fetched) => fetched,
            None => {
                let length = (wqe.length as u32 - offset).min(cx.chip.host.burst_bytes());
                if room.is_empty() || length <= mtu {
                    return wqe.gather(cx, self.accessor(), offset, room);
                }
                let mut bytes = std::mem::take(cx.spare_burst);
                bytes.resize(length as usize, 0);
                wqe.gather(cx, self.accessor(), offset, &mut bytes)?;
                Burst {
                    next: cursor,
                    bytes,
                    sent: 0,
                }
            }
        };
        room.copy_from_slice(&fetched.bytes[fetched.sent..][..room.len()]);
        (fetched.sent, fetched.next) = (fetched.sent + room.len(), cursor + 1);
        match fetched.sent < fetched.bytes.len() {
            true => *burst = Some(fetched),
            false => *cx.spare_burst = fetched.bytes,
        }
        Ok(())
    }

    fn request_header(&self, cx: &Cx, request: &Request, offset: u32) -> Transport {
        let (wqe, psn) = (&request.wqe, self.requester.cursor);
        let position = Position::new(offset == 0, psn + 1 == request.end());
        let operation = match (wqe.work, position.ends()) {
            (Work::Send(Extra::Immediate), true) => Operation::SendWithImmediate(position),
            (Work::Send(Extra::Invalidate), true) => Operation::SendWithInvalidate(position),
            (Work::Write(_, Extra::Immediate), true) => Operation::WriteWithImmediate(position),
            (Work::Write(..), _) => Operation::Write(position),
            (Work::Read(_), _) => Operation::Read,
            (Work::CompareSwap(..), _) => Operation::CompareSwap,
            (Work::FetchAdd(..), _) => Operation::FetchAdd,
            _ => Operation::Send(position),
        };
        let (flags, ends) = (wqe.control.flags, operation.position().ends());
        let interval = 1
            << self
                .context
                .requester
                .log_ack_interval()
                .min(LOG_LONGEST_ACK_INTERVAL);
        let mut header = self.header(cx.chip, operation, psn);
        header.ack_request = self.is_reliable() && (ends || psn.get().is_multiple_of(interval));
        header.solicited = ends
            && flags.solicited()
            && matches!(wqe.work, Work::Send(_) | Work::Write(_, Extra::Immediate));
        header.srq = flags.remote_srq();
        header.immediate = wqe.control.immediate.get();
        if let Work::Write(remote, _)
        | Work::Read(remote)
        | Work::CompareSwap(remote, _)
        | Work::FetchAdd(remote, _) = wqe.work
        {
            // A read that is retried asks only for what is still missing.
            header.address = remote.address.get().wrapping_add(offset.into());
            header.length = wqe.length as u32 - offset;
            header.remote_key = remote.key.get();
        }
        if let Work::CompareSwap(_, operands) | Work::FetchAdd(_, operands) = wqe.work {
            (header.swap_or_add, header.compare) =
                (operands.swap_or_add.get(), operands.compare.get());
        }
        header
    }

    /// Takes every packet before `psn` as delivered, and completes the requests that this ends.
    pub(super) fn advance_to(&mut self, cx: &mut Cx, psn: Psn) {
        let requester = &mut self.requester;
        if psn == requester.oldest {
            return;
        }
        (requester.oldest, requester.retries, requester.rnr_retries) = (psn, 0, 0);
        (requester.retrying, requester.backing_off) = (false, false);
        if requester.cursor.precedes(psn) {
            requester.cursor = psn;
        }
        while let Some(request) = self
            .requester
            .requests
            .pop_front_if(|request| !psn.precedes(request.end()))
        {
            self.requester.fetches -= u32::from(request.wqe.work.fetches());
            self.complete_send(cx, &request.wqe, Ok(()));
        }
        self.restart_ack_timer(cx);
        if self.requester.has_unsent() || self.next.is_some() || self.send_queue.rung {
            self.schedule(cx);
        }
    }
}
