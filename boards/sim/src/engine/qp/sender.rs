//! Taking WQEs from the send queue, and deciding when each may start.

use super::{Kind, Qp, State};
use crate::Rule;
use crate::engine::Cx;
use crate::engine::cqe::Syndrome;
use crate::engine::keys::Right;
use crate::engine::send_queue::Format;
use crate::engine::wqe::{ATOMIC_BYTES, Extra, Local, Piece, Work, Wqe};

/// The longest frame that a raw QP can send.
const LONGEST_FRAME: u64 = 16 << 10;
const LONGEST_SEGMENTED: u64 = 128 << 10;

impl Qp {
    /// Takes the send queue one step on, and returns the bytes sent; none if it has to wait.
    pub(super) fn send_request(&mut self, cx: &mut Cx) -> Option<usize> {
        match self.state {
            State::Init | State::ReadyToReceive | State::Drained => None,
            State::Error | State::SendQueueError => {
                let wqe = self.next_wqe(cx)?;
                self.complete_send(cx, &wqe, Err(Syndrome::Flushed));
                Some(0)
            }
            State::Draining => self.send_packet(cx),
            State::ReadyToSend if self.requester.has_unsent() => self.send_packet(cx),
            State::ReadyToSend => {
                let wqe = self.next_wqe(cx)?;
                let verdict = self.admit(cx, &wqe);
                if self.must_wait(&wqe, verdict.is_err()) {
                    self.next = Some(wqe);
                    return None;
                }
                self.start(cx, wqe, verdict)
            }
        }
    }

    fn next_wqe(&mut self, cx: &mut Cx) -> Option<Wqe> {
        self.next.take().or_else(|| {
            self.send_queue.fetch(cx.chip).unwrap_or_else(|_| {
                self.send_queue.used = false;
                self.collapse(cx);
                None
            })
        })
    }

    /// Checks all that can be known of a request before it starts.
    fn admit(&self, cx: &mut Cx, wqe: &Wqe) -> Result<(), Syndrome> {
        let offered = match wqe.work {
            Work::Local(Local::Nop)
            | Work::Datagram(..)
            | Work::Send(Extra::None | Extra::Immediate) => true,
            Work::Local(Local::FastRegister(_)) => {
                self.is_connected() && self.context.requester.fast_registration()
            }
            Work::Write(..) | Work::Local(_) => self.is_connected(),
            Work::Send(Extra::Invalidate) => self.is_reliable(),
            Work::Read(_) | Work::CompareSwap(..) | Work::FetchAdd(..) => {
                self.is_reliable()
                    && wqe
                        .pieces
                        .iter()
                        .all(|piece| matches!(piece, Piece::Memory(_)))
            }
            Work::Segmented(_, address) => {
                address.is_some() || self.send_queue.format == Format::Ethernet
            }
            Work::Unknown => false,
        };
        if !offered {
            return Err(Syndrome::LocalQpOperation);
        }
        let longest = 1
            << self
                .context
                .shape
                .log_max_message()
                .min(cx.chip.profile.log_max_message());
        let fits = match wqe.work {
            Work::CompareSwap(..) | Work::FetchAdd(..) => wqe.length == u64::from(ATOMIC_BYTES),
            Work::Datagram(..) => wqe.length <= longest.min(self.context.mtu().into()),
            Work::Segmented(..) => wqe.length <= LONGEST_SEGMENTED,
            _ if self.kind == Kind::Mlx => wqe.length <= longest.min(LONGEST_FRAME),
            _ => wqe.length <= longest,
        };
        if !fits {
            return Err(Syndrome::LocalLength);
        }
        let right = if wqe.work.fetches() {
            Right::LocalWrite
        } else {
            Right::LocalRead
        };
        Ok(wqe
            .segments()
            .try_for_each(|segment| cx.keys.check(cx.chip, self.accessor(), segment, right))?)
    }

    /// Completions come in order, so what ends at once waits for everything before it.
    fn must_wait(&self, wqe: &Wqe, fails: bool) -> bool {
        let (requester, flags) = (&self.requester, wqe.control.flags);
        if fails
            || matches!(wqe.work, Work::Local(_))
            || (self.is_reliable() && flags.strong_order())
        {
            return !requester.is_idle();
        }
        let depth = 1 << self.context.requester.log_reads();
        (wqe.control.size.fence() && requester.fetches > 0)
            || (wqe.work.fetches() && requester.fetches >= depth)
    }

    fn start(&mut self, cx: &mut Cx, wqe: Wqe, verdict: Result<(), Syndrome>) -> Option<usize> {
        let outcome = match (verdict, wqe.work) {
            (Err(why), _) => Err(why),
            (_, Work::Local(local)) => self.run_local(cx, &wqe, local),
            (_, Work::Datagram(address, extra)) => self.send_datagram(cx, &wqe, &address, extra),
            (_, Work::Segmented(sizes, Some(address))) => {
                self.send_datagram_segments(cx, &wqe, &address, sizes)
            }
            (_, Work::Segmented(sizes, None)) => self.send_segments(cx, &wqe, sizes),
            _ if self.kind != Kind::Mlx => {
                self.requester.push(wqe, self.context.mtu());
                return self.send_packet(cx);
            }
            _ if wqe.length == 0 => {
                self.send_queue
                    .hang(cx.chip, wqe.counter, "its size leaves out the packet");
                return None;
            }
            _ => self.send_built_by_software(cx, &wqe),
        };
        cx.chip.counters.segmented_sends += u64::from(matches!(wqe.work, Work::Segmented(..)));
        match outcome {
            Ok(()) => self.complete_send(cx, &wqe, Ok(())),
            Err(why) => self.fail_send(cx, &wqe, why),
        }
        Some(if outcome.is_ok() {
            wqe.length as usize
        } else {
            0
        })
    }

    fn run_local(&self, cx: &mut Cx, wqe: &Wqe, local: Local) -> Result<(), Syndrome> {
        let who = self.accessor();
        let (done, needs_order) = match local {
            Local::Nop => (Ok(()), false),
            Local::Bind(bind) => (cx.keys.bind(cx.chip, who, &bind), bind.kind.type_2()),
            Local::FastRegister(request) => (cx.keys.fast_register(cx.chip, who, &request), true),
            Local::Invalidate(key) => (cx.keys.invalidate(cx.chip, who, key, false), true),
        };
        if needs_order && !wqe.control.flags.strong_order() {
            let message = format_args!(
                "WQE {} of QP {:#x} changes a key without the strong-ordering bit",
                wqe.counter, self.number
            );
            cx.chip.violate(Rule::StrongOrdering, message);
        }
        done.map_err(|_| Syndrome::KeyOperation)
    }
}
