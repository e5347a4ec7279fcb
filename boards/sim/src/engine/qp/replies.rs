//! A responder's replies, which leave in the order of the requests.

use std::collections::VecDeque;

use super::Qp;
use super::responses::Answer;
use crate::chip::event::QpEvent;
use crate::engine::Cx;
use crate::engine::keys::{Accessor, Denied, Right, Segment};
use crate::engine::psn::Psn;
use crate::wire::{Operation, Position};

/// Repeats and plain answers beyond this many waiting replies are dropped; the requester will ask again.
const MOST_WAITING: usize = 512;

#[derive(Clone, Copy)]
enum Body {
    Answer(Answer),
    /// A NAK after which the QP fails.
    Fatal(Answer, Option<QpEvent>),
    Atomic {
        original: u64,
    },
    /// Memory is read as each packet leaves, so later writes can show in it.
    Read {
        who: Accessor,
        left: Segment,
        started: bool,
    },
}

#[derive(Clone, Copy)]
pub(super) struct Reply {
    psn: Psn,
    body: Body,
    repeated: bool,
}

impl Reply {
    fn new(psn: Psn, body: Body) -> Self {
        Self {
            psn,
            body,
            repeated: false,
        }
    }

    pub(super) fn answer(psn: Psn, answer: Answer) -> Self {
        Self::new(psn, Body::Answer(answer))
    }

    pub(super) fn fatal(psn: Psn, answer: Answer, event: Option<QpEvent>) -> Self {
        Self::new(psn, Body::Fatal(answer, event))
    }

    pub(super) fn atomic(psn: Psn, original: u64) -> Self {
        Self::new(psn, Body::Atomic { original })
    }

    pub(super) fn read(psn: Psn, who: Accessor, source: Segment) -> Self {
        Self::new(
            psn,
            Body::Read {
                who,
                left: source,
                started: false,
            },
        )
    }

    pub(super) fn repeated(self) -> Self {
        Self {
            repeated: true,
            ..self
        }
    }

    pub(super) fn packets(&self, mtu: u32) -> u32 {
        match self.body {
            Body::Read { left, .. } => left.length.div_ceil(mtu).max(1),
            _ => 1,
        }
    }

    fn carries_data(&self) -> bool {
        matches!(self.body, Body::Read { .. } | Body::Atomic { .. })
    }
}

#[derive(Default)]
pub(super) struct Replies(VecDeque<(Reply, u32)>);

impl Replies {
    /// Whether a fatal NAK is waiting, after which no request is looked at.
    pub(super) fn is_closed(&self) -> bool {
        self.0
            .back()
            .is_some_and(|(reply, _)| matches!(reply.body, Body::Fatal(..)))
    }

    /// The responder resources in use.
    pub(super) fn fetches(&self) -> usize {
        self.0
            .iter()
            .filter(|(reply, _)| reply.carries_data() && !reply.repeated)
            .count()
    }
}

impl Qp {
    pub(super) fn reply(&mut self, cx: &mut Cx, reply: Reply) {
        let (waiting, mtu) = (&mut self.responder.replies.0, self.context.mtu());
        if reply.repeated && reply.carries_data() {
            // The requester has gone back, and will ask again for everything from here on.
            waiting.retain(|(other, _)| !reply.psn.precedes(other.psn + other.packets(mtu)));
        }
        let dispensable = reply.repeated || matches!(reply.body, Body::Answer(_));
        if dispensable && waiting.len() >= MOST_WAITING {
            return;
        }
        // A later reply acknowledges all before it.
        waiting.pop_back_if(|(last, _)| {
            matches!(last.body, Body::Answer(Answer::Ack)) && !reply.psn.precedes(last.psn)
        });
        waiting.push_back((reply, self.responder.messages));
        if waiting.len() == 1 && !reply.carries_data() {
            self.send_reply(cx);
        } else {
            self.schedule(cx);
        }
    }

    /// Sends one packet of the oldest reply, and returns its cost.
    pub(super) fn send_reply(&mut self, cx: &mut Cx) -> Option<usize> {
        let (reply, msn) = self.responder.replies.0.pop_front()?;
        let mut header = self.header(cx.chip, Operation::Acknowledge, reply.psn);
        (header.syndrome, header.msn) = (Answer::Ack.syndrome(), msn);
        let mut data = None;
        match reply.body {
            Body::Answer(answer) | Body::Fatal(answer, _) => header.syndrome = answer.syndrome(),
            Body::Atomic { original } => {
                (header.opcode.operation, header.original) =
                    (Operation::AtomicAcknowledge, original)
            }
            Body::Read { who, left, started } => {
                let length = left.length.min(self.context.mtu());
                header.opcode.operation =
                    Operation::ReadResponse(Position::new(!started, length == left.length));
                data = Some((who, left.part(0, length)));
                if length < left.length {
                    let body = Body::Read {
                        who,
                        left: left.part(length, left.length - length),
                        started: true,
                    };
                    self.responder.replies.0.push_front((
                        Reply {
                            psn: reply.psn + 1,
                            body,
                            ..reply
                        },
                        msn,
                    ));
                }
            }
        }
        let sent = self.send_to_peer(
            cx,
            &header,
            data.map_or(0, |(_, source)| source.length),
            |cx, room| {
                data.map_or(Ok(()), |(who, source)| {
                    cx.keys.read(cx.chip, who, source, Right::RemoteRead, room)
                })
            },
        );
        if let Body::Fatal(_, event) = reply.body {
            event.into_iter().for_each(|event| self.raise(cx, event));
            self.enter_error(cx);
        }
        Some(sent.unwrap_or_else(|Denied| {
            self.responder.replies.0.clear();
            self.reply(
                cx,
                Reply::fatal(
                    reply.psn,
                    Answer::AccessError,
                    Some(QpEvent::AccessViolation),
                ),
            );
            0
        }))
    }
}
