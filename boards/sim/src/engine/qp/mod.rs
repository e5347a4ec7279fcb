//! Queue pairs: their state, their completions and their failure.

mod commands;
mod context;
mod datagram;
mod ethernet;
mod replies;
mod requester;
mod responder;
mod responses;
mod sender;
mod special;

use std::collections::BTreeMap;

use context::Context;
use requester::Requester;
use responder::Responder;

use super::Cx;
use super::cqe::{Arrival, Cqe, Syndrome};
use super::keys::Accessor;
use super::mtt::Unreachable;
use super::receive_queue::{Receive, ReceiveRing, ScatterList};
use super::send_queue::{Format, SendQueue};
use super::wqe::Wqe;
use crate::chip::Chip;
use crate::chip::event::{Event, QpEvent};
use crate::chip::icm::Object;
use crate::wire::{Frame, Opcode, Operation, Packet, Route, Service, Transport};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Init = 1,
    ReadyToReceive = 2,
    ReadyToSend = 3,
    SendQueueError = 4,
    Drained = 5,
    Error = 6,
    Draining = 7,
}

/// How a QP's packets are made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    /// The card builds the headers.
    Transport(Service),
    /// Software does: QP0, QP1 and raw Ethernet.
    Mlx,
}

enum Receiver {
    Own(ReceiveRing),
    Shared(u32),
    /// XRC names an SRQ in each message, and an RSS QP only points at others.
    None,
}

pub(super) struct Qp {
    number: u32,
    kind: Kind,
    state: State,
    context: Context,
    pub(super) send_queue: SendQueue,
    receiver: Receiver,
    /// A WQE that has been fetched and cannot start yet.
    next: Option<Wqe>,
    requester: Requester,
    responder: Responder,
    /// Whether the QP is in the agenda's ready list.
    scheduled: bool,
    announce_drained: bool,
    /// A completion could not be written, so the QP is about to fail.
    lost_completion: bool,
    /// The QP has failed in a way that keeps it from completing anything.
    broken: bool,
}

#[derive(Default)]
pub(super) struct Qps(BTreeMap<u32, Box<Qp>>);

impl Qps {
    /// The QP with exactly this number: the bits above those that select its slot must match too.
    pub(super) fn get(&mut self, chip: &Chip, number: u32) -> Option<&mut Qp> {
        self.0
            .get_mut(&chip.slot(Object::Qp, number))
            .map(|qp| &mut **qp)
            .filter(|qp| qp.number == number)
    }
}

impl Qp {
    pub(super) fn uar(&self) -> u32 {
        self.context.uar.value()
    }

    pub(super) fn receive_ring(&mut self) -> Option<&mut ReceiveRing> {
        match &mut self.receiver {
            Receiver::Own(ring) => Some(ring),
            _ => None,
        }
    }

    fn port(&self) -> u8 {
        self.context.path.port()
    }

    fn accessor(&self) -> Accessor {
        Accessor {
            qp: self.number,
            pd: self.context.pd.value(),
            may_use_reserved_key: self.context.shape.reserved_key(),
        }
    }

    fn is_reliable(&self) -> bool {
        matches!(
            self.kind,
            Kind::Transport(Service::ReliableConnection | Service::ExtendedReliable)
        )
    }

    fn is_connected(&self) -> bool {
        self.is_reliable() || self.kind == Kind::Transport(Service::UnreliableConnection)
    }

    fn can_receive(&self, port: u8) -> bool {
        !matches!(self.state, State::Init | State::Error) && self.port() == port
    }

    fn partition_key(&self, chip: &Chip) -> u16 {
        let index = usize::from(self.context.path.flags.partition_index());
        chip.port(self.port())
            .and_then(|port| port.pkeys.get(index).copied())
            .unwrap_or(0)
    }

    fn raise(&self, cx: &mut Cx, event: QpEvent) {
        cx.chip.raise(Event::Qp {
            qp: self.number,
            event,
        });
    }

    /// Gives the QP a turn at sending.
    fn schedule(&mut self, cx: &mut Cx) {
        if !std::mem::replace(&mut self.scheduled, true) {
            cx.agenda.ready.push_back(self.number);
        }
    }

    pub(super) fn ring_doorbell(&mut self, cx: &mut Cx) {
        let queue = &mut self.send_queue;
        // At worst the card looks at once, so a doorbell that comes before its WQE is spent. Only a
        // host whose register writes are never late can be held to that.
        queue.rung = queue.rung || !cx.watch.enabled || queue.holds(cx.chip, queue.fetched);
        queue.used = true;
        if self.state == State::Error {
            cx.agenda.hasten_sweeps();
        }
        if cx.agenda.ready.is_empty() {
            let delay = cx
                .chip
                .model
                .unknowns
                .doorbell_delay
                .mul_f64(cx.chip.rng.below(101) as f64 / 100.0);
            cx.agenda.busy_until = cx.agenda.busy_until.max(cx.chip.now + delay);
        }
        self.schedule(cx);
    }

    /// Sends about one packet, and returns what that cost in bytes of link time. The QP goes back
    /// to the end of the ready list unless it found nothing to do.
    pub(super) fn take_turn(&mut self, cx: &mut Cx) -> usize {
        self.scheduled = false;
        let cost = self
            .send_reply(cx)
            .into_iter()
            .chain(self.send_request(cx))
            .reduce(|reply, request| reply + request);
        if cost.is_some() {
            self.schedule(cx);
        }
        self.settle(cx);
        cost.unwrap_or(0)
    }

    /// A packet that is addressed to this QP.
    pub(super) fn receive(&mut self, cx: &mut Cx, port: u8, packet: &Packet) {
        let (service, operation) = (
            packet.transport.opcode.service,
            packet.transport.opcode.operation,
        );
        if !self.can_receive(port) || self.kind != Kind::Transport(service) {
            return;
        }
        if !super::link::partitions_match(
            self.partition_key(cx.chip),
            packet.transport.partition_key,
        ) {
            return cx.count(port, |counters| counters.pkey_violations += 1);
        }
        if !self.is_connected() {
            self.receive_datagram(cx, packet, None);
        } else if self.comes_from_peer(cx.chip, &packet.route) {
            if operation.is_response() {
                self.receive_response(cx, packet)
            } else {
                self.receive_request(cx, packet)
            }
        }
        self.settle(cx);
    }

    fn comes_from_peer(&self, chip: &Chip, route: &Route) -> bool {
        let path = &self.context.path;
        let matches = match route {
            Route::InfiniBand(local, _) => local.source == path.local.lid(),
            Route::RoceV1(_, global) | Route::RoceV2(_, global, _) => global.source == path.gid,
        };
        matches || path.flags.force_loopback() || !chip.model.unknowns.checks_packet_source
    }

    /// The headers of a packet to the connected peer.
    fn header(&self, chip: &Chip, operation: Operation, psn: super::psn::Psn) -> Transport {
        let Kind::Transport(service) = self.kind else {
            return Transport::default();
        };
        Transport {
            opcode: Opcode { service, operation },
            partition_key: self.partition_key(chip),
            destination_qp: self.context.remote_qp.value(),
            psn: psn.get(),
            ..Transport::default()
        }
    }

    /// Sends a packet to the connected peer, with `length` bytes from `fill`, and returns its cost.
    fn send_to_peer<E>(
        &self,
        cx: &mut Cx,
        header: &Transport,
        length: u32,
        fill: impl FnOnce(&mut Cx, &mut [u8]) -> Result<(), E>,
    ) -> Result<usize, E> {
        let path = &self.context.path;
        match path.route(cx.chip, self.context.udp_source_port.get()) {
            Ok(route) => {
                let frame =
                    Frame::build_with(&route, header, length as usize, |room| fill(cx, room))?;
                cx.transmit(
                    self.port(),
                    frame,
                    length as usize,
                    path.flags.force_loopback(),
                );
            }
            // The path was sound at RTR, so the address it names has since been taken off the port.
            Err(_) => cx.count(self.port(), |counters| counters.send_discards += 1),
        }
        Ok(length as usize)
    }

    fn complete(&mut self, cx: &mut Cx, cq: u32, cqe: Cqe, solicited: bool) {
        if self.broken {
            return;
        }
        // Linux's Ethernet driver gives a CQ exactly as many entries as its ring.
        let spare = u32::from(self.send_queue.format != Format::Ethernet);
        let written = cx.cqs.get(cq).is_some_and(|cq| {
            if cx.chip.overruns.count(self.number).is_some() {
                cq.overrun(cx.chip);
            }
            cq.push(cx.chip, cx.agenda, cqe, solicited, spare)
        });
        self.lost_completion |= !written;
    }

    fn complete_send(&mut self, cx: &mut Cx, wqe: &Wqe, outcome: Result<(), Syndrome>) {
        let reported = outcome.is_err() || wqe.control.flags.signal() != 0;
        self.send_queue.retire(wqe, reported);
        if reported {
            let length = if wqe.work.fetches() {
                wqe.length as u32
            } else {
                0
            };
            let cqe = Cqe::sent(
                self.number,
                wqe.counter,
                wqe.control.ownership.opcode(),
                length,
            );
            self.complete(
                cx,
                self.context.send_cq.value(),
                outcome.map_or_else(|why| cqe.failed(why), |()| cqe),
                false,
            );
        }
    }

    fn receive_cqe(&self, receive: &Receive, arrival: Arrival, length: u32) -> Cqe {
        let mut cqe = Cqe::received(self.number, receive.counter, arrival, length);
        cqe.source.set_qp_or_srq(receive.xrc_srq.unwrap_or(0));
        cqe
    }

    fn fail_receive(&mut self, cx: &mut Cx, receive: &Receive, why: Syndrome) {
        self.complete(
            cx,
            receive.cq,
            self.receive_cqe(receive, Arrival::Send, 0).failed(why),
            false,
        );
    }

    /// Takes the next receive request, from `xrc_srq` if that is given.
    fn take_receive(
        &mut self,
        cx: &mut Cx,
        xrc_srq: Option<u32>,
    ) -> Result<Option<Receive>, Unreachable> {
        let (who, mut cq) = (self.accessor(), self.context.receive_cq.value());
        let taken = match (&mut self.receiver, xrc_srq) {
            (Receiver::Own(queue), _) => {
                let counter = queue.taken;
                queue
                    .take(cx.chip, counter)?
                    .map(|entry| (counter, ScatterList::parse(cx.chip, who, &entry)))
            }
            (&mut Receiver::Shared(number), _) | (_, Some(number)) => {
                let srq = cx.srqs.get(number).ok_or(Unreachable)?;
                cq = xrc_srq.map_or(cq, |_| srq.cq());
                srq.take(cx.chip, who)?
            }
            (Receiver::None, None) => None,
        };
        Ok(taken.map(|(counter, list)| Receive {
            counter,
            cq,
            xrc_srq,
            list,
        }))
    }

    /// Fails the QP over something that no work request can report.
    fn collapse(&mut self, cx: &mut Cx) {
        if self.state != State::Error {
            self.raise(cx, QpEvent::Catastrophic);
            self.enter_error(cx);
        }
    }

    /// Fails the QP so that not even a flush completes.
    pub(super) fn break_down(&mut self, cx: &mut Cx) {
        self.broken = true;
        self.collapse(cx);
    }

    /// Does what was put off while the QP was in the middle of something.
    fn settle(&mut self, cx: &mut Cx) {
        if std::mem::take(&mut self.lost_completion) {
            self.collapse(cx);
        }
        if self.state == State::Draining && self.requester.is_idle() {
            self.state = State::Drained;
            if self.announce_drained {
                self.raise(cx, QpEvent::SendQueueDrained);
            }
        }
    }

    /// Completes `wqe`, the oldest, in error. Only a reliable QP stops receiving too.
    fn fail_send(&mut self, cx: &mut Cx, wqe: &Wqe, why: Syndrome) {
        self.complete_send(cx, wqe, Err(why));
        if self.is_reliable() {
            self.enter_error(cx);
        } else {
            self.state = State::SendQueueError;
            self.flush_started(cx);
        }
    }

    fn enter_error(&mut self, cx: &mut Cx) {
        if std::mem::replace(&mut self.state, State::Error) == State::Error {
            return;
        }
        self.flush_started(cx);
        if let Some(receive) = self.responder.abandon() {
            self.fail_receive(cx, &receive, Syndrome::Flushed);
        }
        match self.receiver {
            Receiver::Own(_) => {
                cx.agenda.failed.insert(self.number);
                cx.agenda.hasten_sweeps();
            }
            Receiver::Shared(_) => self.raise(cx, QpEvent::LastWqeReached),
            Receiver::None => {}
        }
    }

    /// Flushes the sends that have been started. The rest follow in the QP's turns.
    fn flush_started(&mut self, cx: &mut Cx) {
        for wqe in self.abandon_requests(cx) {
            self.complete_send(cx, &wqe, Err(Syndrome::Flushed));
        }
        self.send_queue.rung = self.send_queue.used;
        self.schedule(cx);
    }

    /// Flushes every receive that has been posted to a QP in the error state.
    pub(super) fn flush_receives(&mut self, cx: &mut Cx) {
        loop {
            match self.take_receive(cx, None) {
                Ok(Some(receive)) => self.fail_receive(cx, &receive, Syndrome::Flushed),
                Ok(None) => return,
                Err(Unreachable) => {
                    cx.agenda.failed.remove(&self.number);
                    return;
                }
            }
            cx.agenda.hasten_sweeps();
        }
    }
}
