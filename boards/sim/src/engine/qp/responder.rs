//! The receiving half of a connection: carrying out the peer's requests.

use std::collections::VecDeque;

use super::replies::{Replies, Reply};
use super::responses::{Answer, host_order};
use super::{Kind, Qp, State};
use crate::chip::event::QpEvent;
use crate::engine::Cx;
use crate::engine::cqe::{Arrival, Syndrome};
use crate::engine::keys::{Accessor, Denied, Right, Segment};
use crate::engine::layout::LOW_24;
use crate::engine::psn::Psn;
use crate::engine::receive_queue::Receive;
use crate::engine::wqe::ATOMIC_BYTES;
use crate::wire::{Operation, Packet, Route, Service, Transport};

/// The message whose last packet has not come yet.
#[derive(Clone, Copy, Default)]
enum Message {
    #[default]
    None,
    Send {
        received: u32,
    },
    Write {
        target: Segment,
        written: u32,
    },
}

#[derive(Default)]
pub(super) struct Responder {
    pub(super) expected: Psn,
    /// The message sequence number.
    pub(super) messages: u32,
    pub(super) replies: Replies,
    message: Message,
    /// The latest bytes of the current write, which wait to be stored with the rest of their burst.
    unstored: Vec<u8>,
    /// The request that the current send fills. UC reuses it when a message is lost.
    receive: Option<Receive>,
    /// The expected packet has been asked for, so later ones are dropped in silence.
    asked_again: bool,
    established: bool,
    /// The results of recent atomics, for when their answers are lost.
    atomic_results: VecDeque<(Psn, u64)>,
}

impl Responder {
    /// Drops everything in progress, and returns the receive that was being filled.
    pub(super) fn abandon(&mut self) -> Option<Receive> {
        (self.message, self.replies, self.unstored) = Default::default();
        self.receive.take()
    }
}

/// Why a request was not carried out.
enum Refusal {
    NotReady,
    Invalid,
    Denied,
    /// The receive request is at fault, and completes with this.
    Receive(Syndrome),
    /// The receive queue cannot be read.
    Broken,
}

impl From<Denied> for Refusal {
    fn from(_: Denied) -> Self {
        Self::Denied
    }
}

fn valid(condition: bool) -> Result<(), Refusal> {
    condition.then_some(()).ok_or(Refusal::Invalid)
}

fn target_of(header: &Transport, length: u32) -> Segment {
    Segment {
        key: header.remote_key,
        address: header.address,
        length,
    }
}

impl Qp {
    pub(super) fn receive_request(&mut self, cx: &mut Cx, packet: &Packet) {
        let (header, expected) = (&packet.transport, self.responder.expected);
        let psn = Psn::new(header.psn);
        if self.responder.replies.is_closed() {
            return;
        }
        if !self.is_reliable() {
            let starts = header.opcode.operation.position().starts();
            if starts || psn != expected {
                self.responder.message = Message::None;
            }
            self.responder.expected = psn;
        } else if psn.precedes(expected) {
            return self.repeat(cx, header);
        } else if psn != expected {
            if !std::mem::replace(&mut self.responder.asked_again, true) {
                self.reply(cx, Reply::answer(expected, Answer::OutOfSequence));
            }
            return;
        }
        if self.state == State::ReadyToReceive
            && !std::mem::replace(&mut self.responder.established, true)
        {
            self.raise(cx, QpEvent::CommunicationEstablished);
        }
        match self.execute(cx, packet) {
            Ok(reply) => {
                let responder = &mut self.responder;
                responder.expected =
                    psn + reply.map_or(1, |reply| reply.packets(self.context.mtu()));
                responder.asked_again = false;
                responder.messages = (responder.messages
                    + u32::from(header.opcode.operation.position().ends()))
                    & LOW_24;
                let acknowledgement = (header.ack_request && self.is_reliable())
                    .then(|| Reply::answer(psn, Answer::Ack));
                reply
                    .or(acknowledgement)
                    .into_iter()
                    .for_each(|reply| self.reply(cx, reply));
            }
            Err(refusal) => self.refuse(cx, psn, refusal),
        }
    }

    fn refuse(&mut self, cx: &mut Cx, psn: Psn, refusal: Refusal) {
        if let Refusal::Receive(why) = refusal
            && let Some(receive) = self.responder.receive.take()
        {
            self.fail_receive(cx, &receive, why);
        }
        if !self.is_reliable() {
            self.responder.message = Message::None;
            return match refusal {
                Refusal::Receive(_) => self.enter_error(cx),
                Refusal::Broken => self.collapse(cx),
                _ => {}
            };
        }
        let (answer, event) = match refusal {
            Refusal::NotReady => {
                cx.chip.counters.rnr_naks_sent += 1;
                self.responder.asked_again = true;
                return self.reply(
                    cx,
                    Reply::answer(psn, Answer::NotReady(self.context.expectation.rnr_timer())),
                );
            }
            Refusal::Invalid => (Answer::InvalidRequest, Some(QpEvent::InvalidRequest)),
            Refusal::Denied => (Answer::AccessError, Some(QpEvent::AccessViolation)),
            Refusal::Receive(Syndrome::LocalLength) => (Answer::InvalidRequest, None),
            Refusal::Receive(Syndrome::KeyOperation) => (Answer::AccessError, None),
            Refusal::Receive(_) => (Answer::OperationalError, None),
            Refusal::Broken => (Answer::OperationalError, Some(QpEvent::Catastrophic)),
        };
        self.reply(cx, Reply::fatal(psn, answer, event));
    }

    /// Answers a request that has been carried out before.
    fn repeat(&mut self, cx: &mut Cx, header: &Transport) {
        let (psn, operation, expected) = (
            Psn::new(header.psn),
            header.opcode.operation,
            self.responder.expected,
        );
        let reply = if operation == Operation::Read {
            let read = self
                .responder_accessor(cx, header)
                .and_then(|who| self.prepare_read(cx, who, header))
                .ok();
            read.filter(|read| read.packets(self.context.mtu()) <= expected.since(psn))
        } else if operation.is_atomic() {
            let result = self
                .responder
                .atomic_results
                .iter()
                .find(|(done, _)| *done == psn);
            result.map(|&(_, original)| Reply::atomic(psn, original))
        } else {
            header
                .ack_request
                .then(|| Reply::answer(expected.previous(), Answer::Ack))
        };
        if let Some(reply) = reply {
            self.reply(cx, reply.repeated());
        }
    }

    /// An XRC request acts in the domain of the SRQ it names.
    fn responder_accessor(&self, cx: &mut Cx, header: &Transport) -> Result<Accessor, Refusal> {
        if self.kind != Kind::Transport(Service::ExtendedReliable) {
            return Ok(self.accessor());
        }
        let srq = cx.srqs.get(header.srq).ok_or(Refusal::Invalid)?;
        valid(self.context.xrc_domain == srq.xrc_domain() && cx.cqs.get(srq.cq()).is_some())?;
        Ok(Accessor {
            pd: srq.pd(),
            ..self.accessor()
        })
    }

    /// Carries out the expected packet, and returns the reply that a read or atomic needs.
    fn execute(&mut self, cx: &mut Cx, packet: &Packet) -> Result<Option<Reply>, Refusal> {
        let (header, length, mtu) = (
            &packet.transport,
            packet.payload.len() as u32,
            self.context.mtu(),
        );
        let (operation, who) = (
            header.opcode.operation,
            self.responder_accessor(cx, header)?,
        );
        let position = operation.position();
        valid(if position.ends() {
            length <= mtu
        } else {
            length == mtu
        })?;
        let message = match (self.responder.message, position.starts()) {
            (Message::None, true) if operation.is_send() => self.take_send(cx, who, packet, 0)?,
            (Message::Send { received }, false) if operation.is_send() => {
                self.take_send(cx, who, packet, received)?
            }
            (Message::None, true) if operation.is_write() => {
                let target = target_of(header, header.length);
                valid(self.context.responder.writes())?;
                if target.length != 0 {
                    cx.keys.check(cx.chip, who, target, Right::RemoteWrite)?;
                }
                self.responder.unstored.clear();
                self.take_write(cx, who, packet, target, 0)?
            }
            (Message::Write { target, written }, false) if operation.is_write() => {
                self.take_write(cx, who, packet, target, written)?
            }
            (Message::None, true) => {
                valid(
                    length == 0
                        && self.responder.replies.fetches()
                            < 1 << self.context.responder.log_reads(),
                )?;
                let reply = if operation.is_atomic() {
                    self.run_atomic(cx, who, header)
                } else {
                    self.prepare_read(cx, who, header)
                };
                return reply.map(Some);
            }
            _ => return Err(Refusal::Invalid),
        };
        self.responder.message = if position.ends() {
            Message::None
        } else {
            message
        };
        Ok(None)
    }

    /// Makes sure that a receive request is at hand.
    fn hold_receive(&mut self, cx: &mut Cx, header: &Transport) -> Result<&Receive, Refusal> {
        if self.responder.receive.is_none() {
            let xrc_srq =
                (header.opcode.service == Service::ExtendedReliable).then_some(header.srq);
            self.responder.receive = self
                .take_receive(cx, xrc_srq)
                .map_err(|_| Refusal::Broken)?;
        }
        self.responder.receive.as_ref().ok_or(Refusal::NotReady)
    }

    fn finish_receive(&mut self, cx: &mut Cx, packet: &Packet, arrival: Arrival, length: u32) {
        let header = &packet.transport;
        if let Some(receive) = self.responder.receive.take() {
            let mut cqe = self.receive_cqe(&receive, arrival, length);
            cqe.immediate.set(header.immediate);
            if let Route::InfiniBand(local, _) = packet.route {
                cqe.set_source(local);
            }
            self.complete(cx, receive.cq, cqe, header.solicited);
        }
    }

    fn take_send(
        &mut self,
        cx: &mut Cx,
        who: Accessor,
        packet: &Packet,
        offset: u32,
    ) -> Result<Message, Refusal> {
        let (header, received) = (&packet.transport, offset + packet.payload.len() as u32);
        valid(received <= 1 << cx.chip.profile.log_max_message())?;
        self.hold_receive(cx, header)?
            .list
            .scatter(cx, offset, packet.payload)
            .map_err(Refusal::Receive)?;
        let arrival = match header.opcode.operation {
            Operation::SendWithImmediate(_) => Arrival::SendWithImmediate,
            Operation::SendWithInvalidate(_) => {
                let done = cx.keys.invalidate(cx.chip, who, header.immediate, true);
                done.map_err(|_| Refusal::Receive(Syndrome::KeyOperation))?;
                Arrival::SendWithInvalidate
            }
            _ => Arrival::Send,
        };
        if header.opcode.operation.position().ends() {
            self.finish_receive(cx, packet, arrival, received);
        }
        Ok(Message::Send { received })
    }

    fn take_write(
        &mut self,
        cx: &mut Cx,
        who: Accessor,
        packet: &Packet,
        target: Segment,
        offset: u32,
    ) -> Result<Message, Refusal> {
        let (header, length, left) = (
            &packet.transport,
            packet.payload.len() as u32,
            target.length - offset,
        );
        valid(if header.opcode.operation.position().ends() {
            length == left
        } else {
            length < left
        })?;
        let notifies = matches!(header.opcode.operation, Operation::WriteWithImmediate(_));
        if notifies {
            self.hold_receive(cx, header)?;
        }
        let (burst, held) = (
            cx.chip.host.burst_bytes(),
            self.responder.unstored.len() as u32,
        );
        let part = target.part(offset - held, held + length);
        let waits = length < left && part.length < burst && !header.ack_request;
        let unstored = &mut self.responder.unstored;
        if waits {
            cx.keys.check(cx.chip, who, part, Right::RemoteWrite)?;
            if held == 0 {
                *unstored = std::mem::take(cx.spare_burst);
                unstored.clear();
            }
            unstored.extend_from_slice(packet.payload);
        } else if held > 0 {
            unstored.extend_from_slice(packet.payload);
            *cx.spare_burst = std::mem::take(unstored);
            (cx.keys).write(cx.chip, who, part, Right::RemoteWrite, cx.spare_burst)?;
        } else {
            (cx.keys).write(cx.chip, who, part, Right::RemoteWrite, packet.payload)?;
        }
        if notifies {
            self.finish_receive(cx, packet, Arrival::WriteWithImmediate, target.length);
        }
        Ok(Message::Write {
            target,
            written: offset + length,
        })
    }

    fn prepare_read(
        &self,
        cx: &mut Cx,
        who: Accessor,
        header: &Transport,
    ) -> Result<Reply, Refusal> {
        let source = target_of(header, header.length);
        valid(
            self.context.responder.reads()
                && source.length <= 1 << cx.chip.profile.log_max_message(),
        )?;
        if source.length != 0 {
            cx.keys.check(cx.chip, who, source, Right::RemoteRead)?;
        }
        Ok(Reply::read(Psn::new(header.psn), who, source))
    }

    fn run_atomic(
        &mut self,
        cx: &mut Cx,
        who: Accessor,
        header: &Transport,
    ) -> Result<Reply, Refusal> {
        let (psn, target) = (Psn::new(header.psn), target_of(header, ATOMIC_BYTES));
        valid(
            self.context.responder.atomics() && target.address.is_multiple_of(ATOMIC_BYTES.into()),
        )?;
        let mut bytes = [0; ATOMIC_BYTES as usize];
        cx.keys
            .read(cx.chip, who, target, Right::Atomic, &mut bytes)?;
        let original = u64::from_le_bytes(host_order(cx.chip, u64::from_le_bytes(bytes)));
        let new = match header.opcode.operation {
            Operation::FetchAdd => Some(original.wrapping_add(header.swap_or_add)),
            _ => (original == header.compare).then_some(header.swap_or_add),
        };
        if let Some(new) = new {
            cx.keys.write(
                cx.chip,
                who,
                target,
                Right::Atomic,
                &host_order(cx.chip, new),
            )?;
        }
        let results = &mut self.responder.atomic_results;
        results.truncate((1 << self.context.responder.log_reads()) - 1);
        results.push_front((psn, original));
        Ok(Reply::atomic(psn, original))
    }
}
