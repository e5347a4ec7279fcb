//! The commands that move a QP between states.

use zerocopy::FromZeros;

use super::context::{
    Context, EthernetFlags, MIGRATED, MTU_CODES, MTU_ETHERNET, Mailbox, Optional, ROCE_MODE_V2,
    Update,
};
use super::{Kind, Qp, Qps, Receiver, State};
use crate::chip::event::QpEvent;
use crate::chip::icm::Object;
use crate::chip::{Chip, Command, Outcome};
use crate::engine::layout::{LOW_24, Number};
use crate::engine::mtt::Ring;
use crate::engine::psn::Psn;
use crate::engine::receive_queue::{RECORD_ALIGNMENT, ReceiveRing};
use crate::engine::send_queue::{Format, SendQueue};
use crate::engine::watch::Watched;
use crate::engine::wqe::{CHUNK_BYTES, SEGMENT_BYTES};
use crate::engine::{Cx, check_pd, check_uar, doorbell_record, require};
use crate::profile::Feature;
use crate::wire::{Route, Service};
use crate::{LinkLayer, Opcode, Rule, Status};

/// In the input modifier of `RTS2SQD`.
const ANNOUNCE_DRAINED: u32 = 1 << 31;
/// In the opcode modifier of `2RST`: without it, the old context is written to a mailbox.
const RESET_WITHOUT_MAILBOX: u8 = 1 << 1;

fn kind_of(service: u8) -> Option<Kind> {
    Some(match service {
        0 => Kind::Transport(Service::ReliableConnection),
        1 => Kind::Transport(Service::UnreliableConnection),
        3 => Kind::Transport(Service::UnreliableDatagram),
        6 => Kind::Transport(Service::ExtendedReliable),
        7 => Kind::Mlx,
        _ => return None,
    })
}

impl Qps {
    pub(in crate::engine) fn command(&mut self, cx: &mut Cx, command: &Command) -> Outcome {
        let (opcode, number) = (command.opcode, command.in_modifier & LOW_24);
        let slot = cx.chip.slot(Object::Qp, number);
        let holder = self.0.get(&slot).map(|qp| (qp.number, qp.state));
        if holder.is_some_and(|(holder, _)| holder != number || opcode == Opcode::RST2INIT_QP) {
            let message = format_args!("{opcode} of QP {number:#x}, whose slot holds {holder:x?}");
            return Err(cx
                .chip
                .refuse(Status::BAD_QP_STATE, Rule::ContextState, message));
        }
        match (opcode, self.get(cx.chip, number)) {
            (Opcode::RST2INIT_QP, _) => {
                let mailbox: Mailbox = cx.chip.input(command)?;
                self.0
                    .insert(slot, Box::new(Qp::create(cx, number, mailbox.context)?));
                Ok(0)
            }
            (Opcode::QUERY_QP, None) => cx.chip.output(command, &Mailbox::new_zeroed()),
            (Opcode::QUERY_QP, Some(qp)) => {
                qp.send_queue.counters_shown();
                cx.chip.output(command, &qp.describe(cx.chip))
            }
            (Opcode::TO_RST_QP | Opcode::TO_ERR_QP, None) => Ok(0),
            (Opcode::TO_RST_QP, Some(qp)) => {
                if command.op_modifier & RESET_WITHOUT_MAILBOX == 0 {
                    cx.chip.output(command, &qp.describe(cx.chip))?;
                }
                qp.destroy(cx);
                self.0.remove(&slot);
                Ok(0)
            }
            (Opcode::TO_ERR_QP, Some(qp)) => {
                qp.enter_error(cx);
                Ok(0)
            }
            (Opcode::UPDATE_QP, Some(qp)) => qp.update(cx.chip, command),
            (_, Some(qp)) => qp.transition(cx, command).map(|()| 0),
            (_, None) => {
                let message = format_args!("{opcode} of QP {number:#x}, which is in RESET");
                Err(cx
                    .chip
                    .refuse(Status::BAD_QP_STATE, Rule::ContextState, message))
            }
        }
    }
}

/// Only a QP's path is checked: rdma-core and iPXE put any rate in a datagram's address.
fn check_static_rate(chip: &mut Chip, code: u8, qp: u32) {
    if !chip.profile.takes_static_rate(code) {
        let offered = chip.profile.capabilities.static_rates.get();
        let message = format_args!(
            "QP {qp:#x} is given static rate {code}, whose bit is not in the card's {offered:#06x}"
        );
        chip.violate(Rule::StaticRate, message);
    }
}

/// The send ring and the receive ring, which share one buffer with the larger stride first.
fn rings(
    chip: &mut Chip,
    number: u32,
    context: &Context,
    has_receive_ring: bool,
) -> Result<(Ring, Option<Ring>), Status> {
    let (shape, pages) = (context.shape, context.pages.list(chip)?);
    let start = u64::from(context.responder.page_offset_chunks()) * CHUNK_BYTES as u64;
    let longest_send =
        usize::from(chip.profile.capabilities.max_send_wqe_bytes.get()).next_power_of_two();
    let longest_receive = chip.profile.max_receive_wqe_bytes();
    let mut ring =
        |name, log_size: u8, log_segments: u8, strides: std::ops::RangeInclusive<usize>| {
            let stride = SEGMENT_BYTES << log_segments;
            let fits = log_size <= chip.profile.log_max_wqes() && strides.contains(&stride);
            require(
                chip,
                fits,
                format_args!("QP {number:#x} has {name} of 2^{log_size} entries of {stride} bytes"),
            )?;
            Ok::<_, Status>(Ring {
                pages,
                start,
                entries: 1 << log_size,
                stride: stride as u32,
                name,
            })
        };
    // Linux gives an XRC target, which never sends, the 32 bytes of an empty request.
    let shortest_send = match kind_of(context.flags.service()) {
        Some(Kind::Transport(Service::ExtendedReliable)) => 2 * SEGMENT_BYTES,
        _ => CHUNK_BYTES,
    };
    let mut send = ring(
        "a send queue",
        shape.log_sq_size(),
        shape.log_sq_segments(),
        shortest_send..=longest_send,
    )?;
    if !has_receive_ring {
        return Ok((send, None));
    }
    let mut receive = ring(
        "a receive queue",
        shape.log_rq_size(),
        shape.log_rq_segments(),
        SEGMENT_BYTES..=longest_receive,
    )?;
    if receive.stride > send.stride {
        send.start += receive.bytes();
    } else {
        receive.start += send.bytes();
    }
    Ok((send, Some(receive)))
}

impl Qp {
    fn create(cx: &mut Cx, number: u32, context: Context) -> Result<Self, Status> {
        let (chip, service) = (&mut *cx.chip, context.flags.service());
        let Some(kind) = kind_of(service) else {
            let message = format_args!("QP {number:#x} has service type {service}");
            return Err(chip.refuse(Status::BAD_PARAMETER, Rule::ContextField, message));
        };
        let is_special = super::special::role(chip, number).is_some();
        require(
            chip,
            kind == Kind::Mlx || !is_special,
            format_args!("special QP {number:#x} is not of the MLX service type"),
        )?;
        check_pd(chip, context.pd.value())?;
        check_uar(chip, context.uar.value())?;
        for cq in [context.send_cq.value(), context.receive_cq.value()] {
            let exists = cx.cqs.get(cq).is_some();
            require(
                chip,
                exists,
                format_args!("QP {number:#x} completes to CQ {cq:#x}, which does not exist"),
            )?;
        }
        let is_xrc = kind == Kind::Transport(Service::ExtendedReliable);
        let srq = (context.shared.attached() && !is_xrc).then(|| context.shared.srq());
        if let Some(srq) = srq {
            let usable = cx.srqs.get(srq).is_some() && context.responder.invalid_credits();
            require(
                chip,
                usable,
                format_args!(
                    "QP {number:#x} needs SRQ {srq:#x} to exist, and its invalid-credits bit set"
                ),
            )?;
        }

        // Linux leaves junk in the receive queue's fields of a QP that has none.
        let (send, receive) = rings(
            chip,
            number,
            &context,
            !is_xrc && srq.is_none() && !context.flags.rss(),
        )?;
        let format = match kind {
            Kind::Transport(Service::UnreliableDatagram) => Format::Datagram,
            Kind::Mlx if context.shape.mtu() == MTU_ETHERNET => Format::Ethernet,
            _ => Format::Plain,
        };
        let send_queue = SendQueue::new(number, send, format, !context.shape.no_prefetch());
        // Linux prepares neither its Ethernet rings nor the unused ring of an XRC target.
        if format != Format::Ethernet && !is_xrc {
            send_queue.check_prepared(chip)?;
        }
        let receiver = match (receive, srq) {
            (Some(ring), _) => Receiver::Own(ReceiveRing::new(
                ring,
                doorbell_record(chip, context.record.get(), RECORD_ALIGNMENT),
            )),
            (None, srq) => srq.map_or(Receiver::None, Receiver::Shared),
        };
        chip.claim(Object::Qp, number)?;
        cx.watch.add_send_ring(chip, number, &send);
        if let Receiver::Own(queue) = &receiver {
            cx.watch
                .add_counted_ring(chip, Watched::Qp(number), &queue.ring, queue.record);
        }
        let qp = Self {
            number,
            kind,
            state: State::Init,
            context,
            send_queue,
            receiver,
            next: None,
            requester: Default::default(),
            responder: Default::default(),
            scheduled: false,
            announce_drained: false,
            lost_completion: false,
            broken: false,
        };
        qp.count_uses(cx, 1);
        Ok(qp)
    }

    fn count_uses(&self, cx: &mut Cx, change: i32) {
        for cq in [self.context.send_cq, self.context.receive_cq] {
            if let Some(cq) = cx.cqs.get(cq.value()) {
                cq.users = cq.users.saturating_add_signed(change);
            }
        }
        if let Receiver::Shared(srq) = self.receiver
            && let Some(srq) = cx.srqs.get(srq)
        {
            srq.users = srq.users.saturating_add_signed(change);
        }
    }

    fn destroy(&mut self, cx: &mut Cx) {
        self.abandon_requests(cx);
        self.count_uses(cx, -1);
        cx.agenda.failed.remove(&self.number);
        cx.watch.remove(Watched::Qp(self.number));
        cx.chip.release(Object::Qp, self.number);
    }

    fn transition(&mut self, cx: &mut Cx, command: &Command) -> Result<(), Status> {
        let (from, to) = match command.opcode {
            Opcode::INIT2INIT_QP => (State::Init, State::Init),
            Opcode::INIT2RTR_QP => (State::Init, State::ReadyToReceive),
            Opcode::RTR2RTS_QP => (State::ReadyToReceive, State::ReadyToSend),
            Opcode::RTS2RTS_QP => (State::ReadyToSend, State::ReadyToSend),
            Opcode::RTS2SQD_QP => (State::ReadyToSend, State::Draining),
            Opcode::SQD2SQD_QP => (State::Drained, State::Drained),
            Opcode::SQD2RTS_QP => (State::Drained, State::ReadyToSend),
            Opcode::SQERR2RTS_QP => (State::SendQueueError, State::ReadyToSend),
            _ => return Err(Status::BAD_OPCODE),
        };
        if self.state != from {
            // The card enters these by itself, so the driver may not know yet.
            if !matches!(
                self.state,
                State::Error | State::SendQueueError | State::Draining
            ) {
                let message = format_args!(
                    "{} of QP {:#x}, which is in {:?}",
                    command.opcode, self.number, self.state
                );
                cx.chip.violate(Rule::ContextState, message);
            }
            return Err(Status::BAD_QP_STATE);
        }
        if to == State::Draining {
            self.announce_drained = command.in_modifier & ANNOUNCE_DRAINED != 0;
        } else {
            let mailbox: Mailbox = cx.chip.input(command)?;
            self.apply(cx, command.opcode, &mailbox)?;
        }
        self.state = to;
        if self.send_queue.rung || self.next.is_some() {
            self.schedule(cx);
        }
        self.settle(cx);
        Ok(())
    }

    /// Takes from a mailbox the fields that its transition needs, and the optional ones it names.
    fn apply(&mut self, cx: &mut Cx, opcode: Opcode, mailbox: &Mailbox) -> Result<(), Status> {
        let (mut context, new) = (self.context, &mailbox.context);
        let may_move = matches!(opcode, Opcode::INIT2RTR_QP | Opcode::SQD2SQD_QP);
        let optional = mailbox.optional;
        context.update(
            new,
            if may_move {
                optional
            } else {
                optional.with_path(false).with_schedule(false)
            },
        );
        match opcode {
            Opcode::INIT2RTR_QP => {
                context.update(
                    new,
                    Optional::new()
                        .with_path(true)
                        .with_rnr_timer(true)
                        .with_responder_reads(true),
                );
                context.shape.set_mtu(new.shape.mtu());
                context
                    .shape
                    .set_log_max_message(new.shape.log_max_message());
                context.shape.set_roce_mode(new.shape.roce_mode());
                context.remote_qp = new.remote_qp;
                self.check_receiving(cx.chip, &context)?;
                self.responder.expected = Psn::new(new.expectation.psn());
            }
            Opcode::RTR2RTS_QP => {
                let required = Optional::new()
                    .with_ack_timeout(true)
                    .with_retries(true)
                    .with_rnr_retries(true);
                context.update(new, required.with_requester_reads(true));
                context
                    .requester
                    .set_log_ack_interval(new.requester.log_ack_interval());
                context.udp_source_port = new.udp_source_port;
                self.requester.start(Psn::new(new.send_psn.value()));
            }
            _ => {}
        }
        if self.state == State::ReadyToSend
            && self.context.flags.migration() != MIGRATED
            && context.flags.migration() == MIGRATED
        {
            context.path = context.alternate;
            self.raise(cx, QpEvent::PathMigrated);
        }
        if self.is_connected() && may_move {
            check_static_rate(cx.chip, context.path.hops.static_rate(), self.number);
        }
        self.context = context;
        Ok(())
    }

    /// `UPDATE_QP`. Of what it changes, only the source MAC has an effect here.
    fn update(&mut self, chip: &mut Chip, command: &Command) -> Outcome {
        const MAC_INDEX: u64 = 1 << 34;
        chip.offers(Feature::UpdateQp)?;
        let update: Update = chip.input(command)?;
        if update.path_changes.get() & MAC_INDEX != 0 {
            let index = update.context.path.local.path_bits();
            self.context.path.local.set_path_bits(index);
        }
        Ok(0)
    }

    /// Checks a context with which the QP is to become ready to receive.
    fn check_receiving(&mut self, chip: &mut Chip, context: &Context) -> Result<(), Status> {
        let (number, port, mtu) = (self.number, context.path.port(), context.shape.mtu());
        let layer = chip.port(port).map(|port| port.link_layer);
        let own_port = super::special::role(chip, number).is_none_or(|(_, own)| own == port);
        require(
            chip,
            layer.is_some() && own_port,
            format_args!("the schedule queue of QP {number:#x} names port {port}"),
        )?;
        if self.kind == Kind::Mlx && mtu == MTU_ETHERNET {
            self.send_queue.format = Format::Ethernet;
            return Ok(());
        }
        require(
            chip,
            MTU_CODES.contains(&mtu),
            format_args!("QP {number:#x} has MTU code {mtu}"),
        )?;
        let log_reads = context.responder.log_reads();
        let room = chip.setup.log_reads_per_qp;
        require(
            chip,
            log_reads <= room,
            format_args!(
                "QP {number:#x} answers 2^{log_reads} reads at once; there is room for 2^{room}"
            ),
        )?;
        if self.kind == Kind::Mlx {
            return Ok(());
        }
        let (on_ethernet, path) = (layer == Some(LinkLayer::Ethernet), &context.path);
        let fault = if path.hops.ethernet() != on_ethernet {
            Some("its Ethernet bit does not match the port")
        } else if !self.is_connected() {
            None
        } else if on_ethernet && !path.local.has_grh() {
            Some("RoCE needs the GRH bit")
        } else {
            path.route(chip, 0).map_or_else(Some, |route| {
                let agrees = matches!(route, Route::RoceV2(..))
                    == (context.shape.roce_mode() == ROCE_MODE_V2);
                (!agrees).then_some("the QP's RoCE mode is not the version of its GID")
            })
        };
        if let Some(fault) = fault {
            chip.violate(
                Rule::UnusableAddress,
                format_args!("the path of QP {number:#x} is unusable: {fault}"),
            );
        }
        Ok(())
    }

    fn describe(&self, chip: &Chip) -> Mailbox {
        let mut context = self.context;
        context.flags.set_state(self.state as u8);
        context.local_qp = Number::of(self.number);
        context.send_psn = Number::of(self.requester.next_psn().get());
        context.last_acked_psn = Number::of(self.requester.oldest.previous().get());
        context.expectation.set_psn(self.responder.expected.get());
        context.msn = Number::of(self.responder.messages);
        context.sq_counter.set(self.send_queue.fetched as u16);
        if let Some((psn, counter)) = self.requester.resending() {
            if chip.model.unknowns.retry_rewinds_psn {
                context.send_psn = Number::of(psn.get());
            }
            if chip.model.unknowns.retry_rewinds_wqe_counter {
                context.sq_counter.set(counter as u16);
            }
        }
        if let Receiver::Own(queue) = &self.receiver {
            context.rq_counter.set(queue.taken);
        }
        // A real card was seen to read these back as zero while they were in effect.
        context.path.schedule.set_lowest_queue_bit(false);
        context.ethernet = EthernetFlags::new();
        Mailbox {
            context,
            ..Mailbox::new_zeroed()
        }
    }
}
