//! Between the QPs and the ports: what may leave, what loops back, and who gets what arrives.

use std::collections::VecDeque;

use zerocopy::FromBytes;

use super::qp::Qps;
use super::{Cx, Engine};
use crate::chip::Chip;
use crate::chip::port::{Port, PortCounters, RoceVersion};
use crate::wire::ethernet::{self, is_multicast};
use crate::wire::{
    Frame, GRH_BYTES, ICRC_BYTES, Lrh, MANAGEMENT_LANE, MULTICAST_LIDS, MULTICAST_QP,
    PERMISSIVE_LID, Packet, ParseError, Route, Service,
};
use crate::{LinkLayer, PortState};

const FULL_MEMBER: u16 = 1 << 15;
/// The most that an InfiniBand packet adds to its payload: LRH, GRH, the longest transport headers
/// that go with a full payload, and the ICRC.
const MOST_OVERHEAD: usize = size_of::<Lrh>() + GRH_BYTES + 36 + ICRC_BYTES;

/// Whether two P_Keys name one partition, and are not both limited members of it.
pub(super) fn partitions_match(ours: u16, theirs: u16) -> bool {
    ours & !FULL_MEMBER != 0
        && (ours ^ theirs) & !FULL_MEMBER == 0
        && (ours | theirs) & FULL_MEMBER != 0
}

/// How a frame came to a port.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    Cable,
    /// From this port, which is among those it is addressed to.
    Loopback,
    /// From this port, whatever it is addressed to.
    Forced,
}

/// Frames that the QPs have sent, with their ports.
#[derive(Default)]
pub(super) struct Outbox {
    to_cable: VecDeque<(u8, Frame)>,
    pub(super) looped: VecDeque<(u8, Frame, Origin)>,
}

fn fits(port: &Port, frame: &Frame) -> bool {
    const FCS_BYTES: usize = 4;
    let (bytes, limit) = (frame.bytes.len(), port.mtu_bytes as usize);
    match frame.layer {
        LinkLayer::InfiniBand => bytes <= limit + MOST_OVERHEAD,
        LinkLayer::Ethernet => bytes + FCS_BYTES <= limit,
    }
}

impl Cx<'_> {
    pub(super) fn count(&mut self, port: u8, update: impl FnOnce(&mut PortCounters)) {
        if let Some(port) = self.chip.port_mut(port) {
            update(&mut port.counters);
        }
    }

    /// Sends a frame, of which `payload` bytes are a user's data.
    pub(super) fn transmit(
        &mut self,
        number: u8,
        frame: Frame,
        payload: usize,
        force_loopback: bool,
    ) {
        let Some(port) = self.chip.port(number) else {
            return;
        };
        let (to_self, to_group, needs) = match frame.layer {
            LinkLayer::InfiniBand => {
                let Ok((lrh, _)) = Lrh::read_from_prefix(&frame.bytes) else {
                    return;
                };
                let needs = if lrh.lane() == MANAGEMENT_LANE {
                    PortState::Init
                } else {
                    PortState::Active
                };
                (
                    port.has_lid(lrh.destination()),
                    MULTICAST_LIDS.contains(&lrh.destination()),
                    needs,
                )
            }
            LinkLayer::Ethernet => {
                let Some((mac, ..)) = ethernet::split(&frame.bytes) else {
                    return;
                };
                let (own, group) = (
                    port.mac_index(&mac.destination).is_some(),
                    is_multicast(mac.destination),
                );
                let is_roce = (own || group) && frame.packet().is_ok();
                (own && is_roce, group && is_roce, PortState::Active)
            }
        };
        let can_loop = self.chip.can_loop_back(number);
        let can_leave = port.state >= needs && fits(port, &frame);
        if to_group && can_loop {
            self.outbox
                .looped
                .push_back((number, frame.clone(), Origin::Loopback));
        }
        let stays = !to_group && (to_self || force_loopback);
        if stays && can_loop {
            self.outbox.looped.push_back((
                number,
                frame,
                if force_loopback {
                    Origin::Forced
                } else {
                    Origin::Loopback
                },
            ));
        } else if !stays && can_leave {
            self.count(number, |counters| {
                counters.sent_packets += 1;
                counters.sent_bytes += frame.bytes.len() as u64;
            });
            self.chip.counters.packets_sent += 1;
            self.chip.counters.payload_bytes_sent += payload as u64;
            self.outbox.to_cable.push_back((number, frame));
        } else {
            self.count(number, |counters| counters.send_discards += 1);
        }
    }
}

/// Whether a port takes a packet in.
fn accepts(port: &Port, packet: &Packet, origin: Origin) -> bool {
    let to_group = packet.transport.destination_qp == MULTICAST_QP;
    match packet.route {
        Route::InfiniBand(local, _)
            if (local.lane == MANAGEMENT_LANE) != (packet.transport.destination_qp == 0) =>
        {
            false
        }
        _ if origin == Origin::Forced => true,
        Route::InfiniBand(local, _) if local.lane == MANAGEMENT_LANE => {
            local.destination == PERMISSIVE_LID || port.has_lid(local.destination)
        }
        Route::InfiniBand(..) if origin == Origin::Cable && port.state < PortState::Armed => false,
        Route::InfiniBand(local, _) if to_group => MULTICAST_LIDS.contains(&local.destination),
        Route::InfiniBand(local, global) => {
            port.has_lid(local.destination)
                && global.is_none_or(|global| {
                    port.gid_index(&global.destination, RoceVersion::V1)
                        .is_some()
                })
        }
        Route::RoceV1(mac, _) | Route::RoceV2(mac, ..) if to_group => is_multicast(mac.destination),
        Route::RoceV1(mac, global) | Route::RoceV2(mac, global, _) => {
            let version = if matches!(packet.route, Route::RoceV1(..)) {
                RoceVersion::V1
            } else {
                RoceVersion::V2
            };
            port.mac_index(&mac.destination).is_some()
                && port.gid_index(&global.destination, version).is_some()
        }
    }
}

impl Qps {
    /// Hands a frame that has come to port `number` to the QPs it is for.
    pub(super) fn dispatch(&mut self, cx: &mut Cx, number: u8, frame: &Frame, origin: Origin) {
        let knows_v2 = cx.chip.roce_v2_udp_port.is_some();
        let packet = match frame.packet() {
            Ok(packet) if knows_v2 || !matches!(packet.route, Route::RoceV2(..)) => packet,
            Ok(_) | Err(ParseError::NotRdma) if frame.layer == LinkLayer::Ethernet => {
                return self.receive_frame(cx, number, &frame.bytes);
            }
            _ => return cx.count(number, |counters| counters.receive_errors += 1),
        };
        if !cx
            .chip
            .port(number)
            .is_some_and(|port| accepts(port, &packet, origin))
        {
            return;
        }
        match (packet.transport.destination_qp, packet.route.global()) {
            (0 | 1, _) => self.receive_management(cx, number, &packet),
            (MULTICAST_QP, Some(global))
                if packet.transport.opcode.service == Service::UnreliableDatagram =>
            {
                for member in cx.chip.multicast_members(&global.destination) {
                    let blocked = member.block_loopback
                        && origin != Origin::Cable
                        && member.qp == packet.transport.source_qp;
                    if let Some(qp) = self.get(cx.chip, member.qp).filter(|_| !blocked) {
                        qp.receive(cx, number, &packet);
                    }
                }
            }
            (destination, _) => {
                if let Some(qp) = self.get(cx.chip, destination) {
                    qp.receive(cx, number, &packet);
                }
            }
        }
    }
}

impl Engine {
    /// A frame from the cable of port `number`.
    pub(crate) fn receive(&mut self, chip: &mut Chip, number: u8, frame: &Frame) {
        let is_up =
            |port: &&mut Port| port.state != PortState::Down && port.link_layer == frame.layer;
        let Some(port) = chip.port_mut(number).filter(is_up) else {
            return;
        };
        if !fits(port, frame) {
            port.counters.receive_errors += 1;
            return;
        }
        port.counters.received_packets += 1;
        port.counters.received_bytes += frame.bytes.len() as u64;
        let (qps, mut cx) = self.split(chip);
        qps.dispatch(&mut cx, number, frame, Origin::Cable);
    }

    /// Takes the next frame for a cable, with its port.
    pub(crate) fn take_sent(&mut self) -> Option<(u8, Frame)> {
        self.outbox.to_cable.pop_front()
    }
}
