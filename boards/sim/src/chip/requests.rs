//! What firmware asks of the driver: the `OP_REQUIRED` event, and `GET_OP_REQ`.

use std::collections::VecDeque;
use std::time::Duration;

use zerocopy::FromZeros;
use zerocopy::big_endian::{U16, U32};

use super::event::Event;
use super::multicast::ethernet_gid;
use super::port::{Gid, Mac};
use super::{Chip, Command, Outcome};
use crate::layout::layout;
use crate::{Opcode, Rule, Status};

/// A QP that firmware keeps for itself.
const OWN_QP: u32 = 0x20;
/// How long firmware waits for an answer. A guess.
const PATIENCE: Duration = Duration::from_secs(10);

layout! {
    /// The operation is a command's opcode, and a multicast entry follows it.
    struct Mailbox[0x100] {
        0x14 => token: U16,
        0x1a => operation: U16,
        0x24 => protocol_and_removal: u8,
        0x27 => members: u8,
        0x30 => gid: Gid,
        0x40 => qp: U32,
    }
}

/// Firmware's own QP is to join or leave an Ethernet group.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Steering {
    pub(crate) port: u8,
    pub(crate) group: Mac,
    pub(crate) attach: bool,
}

#[derive(Debug)]
struct Request {
    /// `None` for an operation that no driver knows.
    steering: Option<Steering>,
    token: u16,
    due: Duration,
    fetched: bool,
}

/// The requests that the driver has not answered, oldest first.
#[derive(Debug, Default)]
pub(crate) struct Requests(VecDeque<Request>);

impl Requests {
    pub(crate) fn next_deadline(&self) -> Option<Duration> {
        Some(self.0.front()?.due)
    }
}

impl Chip {
    pub(crate) fn require_operation(&mut self, steering: Option<Steering>) {
        if self.is_running() {
            self.requests.0.push_back(Request {
                steering,
                token: self.rng.next_u64() as u16 | 1,
                due: self.now + PATIENCE,
                fetched: false,
            });
            self.raise(Event::OperationRequired);
        }
    }

    pub(crate) fn advance_requests(&mut self) {
        let now = self.now;
        while self.requests.0.pop_front_if(|it| it.due <= now).is_some() {
            let why = match self.eq_for(Event::OperationRequired) {
                _ if !self.is_running() => continue,
                Some(_) => "GET_OP_REQ did not fetch and answer it",
                None => "no EQ is mapped to take event 0x1a",
            };
            let message =
                format_args!("firmware asked for an operation {PATIENCE:?} ago, but {why}");
            self.violate(Rule::OperationRequired, message);
        }
    }

    /// `GET_OP_REQ`.
    pub(super) fn exchange_request(&mut self, command: &Command) -> Outcome {
        const FETCH: u8 = 0;
        const ANSWER: u8 = 1;
        match (command.op_modifier, self.requests.0.front_mut()) {
            (FETCH, Some(request)) => {
                request.fetched = true;
                let mailbox = request.mailbox();
                self.output(command, &mailbox)
            }
            (ANSWER, Some(request)) if request.fetched => {
                let (steering, token) = (request.steering, request.token);
                self.requests.0.pop_front();
                self.take_answer(steering, token, command.in_modifier);
                Ok(0)
            }
            (FETCH | ANSWER, _) => Err(self.refuse(
                Status::BAD_SYSTEM_STATE,
                Rule::OperationRequired,
                "GET_OP_REQ found no request to fetch, or none that had been fetched to answer",
            )),
            _ => Err(Status::BAD_OPCODE),
        }
    }

    /// `answer` holds the token, then zero for success.
    fn take_answer(&mut self, steering: Option<Steering>, token: u16, answer: u32) {
        let (echo, failure) = ((answer >> 16) as u16, answer as u16);
        if failure != 0 {
            self.counters.operations_declined += 1;
            return;
        }
        // A little-endian Linux shifts the token out of the word.
        let problem = if ![token, 0].contains(&echo) {
            "with another request's token"
        } else if !steering.is_some_and(|steering| self.is_steered(steering)) {
            "but it was not done"
        } else {
            self.counters.operations_served += 1;
            return;
        };
        let message = format_args!("GET_OP_REQ reports an operation as done, {problem}");
        self.violate(Rule::OperationRequired, message);
    }

    /// Without steering by group there is nothing to do, and Linux reports success.
    fn is_steered(&self, steering: Steering) -> bool {
        let members = self.groups.ethernet_members(steering.port, &steering.group);
        let attached = members.is_some_and(|all| all.iter().any(|member| member.qp == OWN_QP));
        !self.groups.steer_ethernet || attached == steering.attach
    }
}

impl Request {
    fn mailbox(&self) -> Mailbox {
        const ETHERNET: u8 = 1 << 6;
        const UNKNOWN: u16 = 0xfff;
        let mut mailbox = Mailbox {
            token: self.token.into(),
            operation: UNKNOWN.into(),
            ..FromZeros::new_zeroed()
        };
        if let Some(steering) = self.steering {
            mailbox.operation = Opcode::WRITE_MCG.0.into();
            mailbox.protocol_and_removal = ETHERNET | u8::from(!steering.attach);
            mailbox.gid = ethernet_gid(steering.port, &steering.group);
            (mailbox.members, mailbox.qp) = (1, OWN_QP.into());
        }
        mailbox
    }
}
