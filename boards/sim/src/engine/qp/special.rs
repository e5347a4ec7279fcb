//! QP0 and QP1, whose packets software builds.

use zerocopy::FromBytes;

use super::context::ROCE_MODE_V2;
use super::{Qp, Qps};
use crate::chip::{Chip, Command, Outcome};
use crate::engine::cqe::Syndrome;
use crate::engine::link::partitions_match;
use crate::engine::wqe::{MlxControl, Wqe};
use crate::engine::{Cx, require};
use crate::wire::{Frame, Lrh, MANAGEMENT_LANE, Packet, Route, Service, seal};
use crate::{LinkLayer, Rule};

const BLOCK: u32 = 8;
/// Each of QP0 and QP1 has this many numbers in the block, one for each port.
const PORTS: u32 = 2;
const GENERAL_SERVICES_KEY: u32 = 0x8001_0000;

/// Whether `number` stands for QP0 or QP1, and on which port.
pub(super) fn role(chip: &Chip, number: u32) -> Option<(u32, u8)> {
    let offset = number
        .checked_sub(chip.special_qp_base?)
        .filter(|&offset| offset < 2 * PORTS)?;
    Some((offset / PORTS, 1 + (offset % PORTS) as u8))
}

impl Qps {
    /// `CONF_SPECIAL_QP`, which gives them back to firmware when the base is 0.
    pub(in crate::engine) fn configure_special(chip: &mut Chip, command: &Command) -> Outcome {
        let base = command.in_modifier;
        let in_table = (chip.profile.reserved_qps()..1 << chip.setup.log_qps).contains(&base);
        let valid = base == 0 || (base.is_multiple_of(BLOCK) && in_table);
        require(
            chip,
            valid,
            format_args!(
                "the special QPs start at {base:#x}, not at a multiple of 8 that the driver owns"
            ),
        )?;
        chip.special_qp_base = (base != 0).then_some(base);
        Ok(0)
    }

    /// Passes on the traps that firmware has raised: to the driver's QP0 as if from LID 0, or else
    /// straight to the subnet manager.
    pub(in crate::engine) fn forward_traps(&mut self, cx: &mut Cx) {
        while let Some((port, manager, trap)) = cx.chip.take_trap() {
            let own = cx.chip.port(port).map_or(0, |port| port.lid);
            let to_driver = cx.chip.special_qp_base.is_some();
            let (source, destination) = if to_driver { (0, own) } else { (own, manager) };
            let frame = Frame::subnet_management(source, destination, &trap);
            match frame.packet() {
                Ok(packet) if to_driver => self.receive_management(cx, port, &packet),
                _ => cx.transmit(port, frame, 0, false),
            }
        }
    }

    /// A packet for QP0 or QP1.
    pub(in crate::engine) fn receive_management(&mut self, cx: &mut Cx, port: u8, packet: &Packet) {
        let header = &packet.transport;
        if header.opcode.service != Service::UnreliableDatagram {
            return;
        }
        let mut partition_index = 0;
        if header.destination_qp == 1 {
            let keys = cx.chip.port(port).map_or(&[][..], |port| &port.pkeys);
            let Some(index) = keys
                .iter()
                .position(|&key| partitions_match(key, header.partition_key))
            else {
                return cx.count(port, |counters| counters.pkey_violations += 1);
            };
            if header.queue_key != GENERAL_SERVICES_KEY {
                return cx.count(port, |counters| counters.qkey_violations += 1);
            }
            partition_index = index as u8;
        }
        let Some(base) = cx.chip.special_qp_base else {
            if let Some(answer) = cx.chip.answer_packet(port, packet) {
                cx.transmit(port, answer, 0, false);
            }
            return;
        };
        let number = base + header.destination_qp * PORTS + u32::from(port - 1);
        let delivered = self
            .get(cx.chip, number)
            .filter(|qp| qp.can_receive(port))
            .is_some_and(|qp| {
                let delivered = qp.receive_datagram(cx, packet, Some(partition_index));
                qp.settle(cx);
                delivered
            });
        if !delivered && header.destination_qp == 0 {
            cx.count(port, |counters| counters.vl15_dropped += 1);
        }
    }
}

impl Qp {
    /// Sends a WQE of the MLX service type.
    pub(super) fn send_built_by_software(
        &mut self,
        cx: &mut Cx,
        wqe: &Wqe,
    ) -> Result<(), Syndrome> {
        let layer = cx
            .chip
            .port(self.port())
            .ok_or(Syndrome::LocalQpOperation)?
            .link_layer;
        let mut frame = Frame {
            layer,
            bytes: wqe.gather_all(cx, self.accessor())?,
        };
        // On Ethernet, the solicited bit means that the frame is not RoCE.
        let is_raw = layer == LinkLayer::Ethernet && wqe.control.flags.solicited();
        let finished = match layer {
            _ if is_raw => {
                super::ethernet::finish_frame(&mut frame.bytes, &wqe.control);
                Ok(())
            }
            LinkLayer::Ethernet => self.finish_roce(&mut frame),
            LinkLayer::InfiniBand => {
                self.finish_infiniband(cx.chip, &mut frame, zerocopy::transmute!(wqe.control))
            }
        };
        match finished {
            Ok(()) => cx.transmit(
                self.port(),
                frame,
                if is_raw { wqe.length as usize } else { 0 },
                wqe.control.flags.force_loopback(),
            ),
            Err(why) => {
                let message = format_args!(
                    "the packet in WQE {} of QP {:#x} is lost: {why}",
                    wqe.counter, self.number
                );
                cx.chip.violate(Rule::SoftwareHeaders, message);
            }
        }
        Ok(())
    }

    fn finish_infiniband(
        &self,
        chip: &Chip,
        frame: &mut Frame,
        control: MlxControl,
    ) -> Result<(), &'static str> {
        let port = chip.port(self.port()).ok_or("the card has no such port")?;
        let (mut lrh, _) = Lrh::read_from_prefix(&frame.bytes).map_err(|_| "it has no LRH")?;
        let flags = control.flags;
        if flags.management_lane() != matches!(role(chip, self.number), Some((0, _))) {
            return Err("the VL15 flag is for QP0, and only for it");
        }
        if control.destination_lid != lrh.destination() {
            return Err("the control segment and the LRH name different LIDs");
        }
        lrh.set_lane(if flags.management_lane() {
            MANAGEMENT_LANE
        } else {
            port.sl_to_vl[usize::from(flags.service_level())]
        });
        if !flags.keeps_source_lid() {
            lrh.set_source(port.lid | (lrh.source() % (1 << port.lmc)));
        }
        frame.bytes[..size_of::<Lrh>()].copy_from_slice(zerocopy::IntoBytes::as_bytes(&lrh));
        if flags.keeps_icrc() {
            Ok(())
        } else {
            seal_exactly(frame)
        }
    }

    fn finish_roce(&self, frame: &mut Frame) -> Result<(), &'static str> {
        seal_exactly(frame)?;
        let is_v2 = frame
            .packet()
            .is_ok_and(|packet| matches!(packet.route, Route::RoceV2(..)));
        let agrees = is_v2 == (self.context.shape.roce_mode() == ROCE_MODE_V2);
        agrees
            .then_some(())
            .ok_or("the QP computes the ICRC of the other RoCE version")
    }
}

fn seal_exactly(frame: &mut Frame) -> Result<(), &'static str> {
    match seal(frame) {
        Ok(0) => Ok(()),
        _ => Err("its headers do not describe an RDMA packet that ends with 4 bytes for the ICRC"),
    }
}
