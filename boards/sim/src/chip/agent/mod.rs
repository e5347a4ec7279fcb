//! Firmware's management agents, reached through `MAD_IFC` or straight from the wire.

pub(crate) mod attribute;
mod performance;
pub(crate) mod port_info;
mod subnet;

use std::collections::VecDeque;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromZeros, transmute};

use attribute::{NOTICE, SM_INFO};
pub(super) use port_info::{MTU_4096, Management, SDR};

use super::{Chip, Command, Outcome};
use crate::layout::layout;
use crate::wire::{self, Frame, LocalRoute, Route, Transport};
use crate::{PortState, Rule, Status};

pub(crate) type Mad = [u8; 256];
/// An attribute of either agent. None is longer.
pub(crate) type Data = [u8; 64];

pub(crate) const LID_ROUTED: u8 = 0x01;
const PERFORMANCE: u8 = 0x04;
pub(crate) const DIRECTED_ROUTE: u8 = 0x81;

pub(crate) const GET: u8 = 0x01;
pub(crate) const SET: u8 = 0x02;
pub(crate) const TRAP: u8 = 0x05;
const TRAP_REPRESS: u8 = 0x07;
pub(crate) const GET_RESPONSE: u8 = 0x81;

pub(crate) const RETURNING: u16 = 0x8000;
const TRAPS_KEPT: usize = 4;

/// Why an agent refuses a request, as a MAD's status field says it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Refusal {
    Version = 0x04,
    Method = 0x08,
    Attribute = 0x0c,
    Value = 0x1c,
}

layout! {
    /// A MAD. The hops, key and return path are those of subnet management.
    pub(crate) struct Packet[256] {
        0 => base_version: u8,
        1 => class: u8,
        2 => class_version: u8,
        3 => method: u8,
        4 => status: U16,
        6 => hop_pointer: u8,
        7 => hop_count: u8,
        8 => transaction: U64,
        16 => attribute: U16,
        20 => modifier: U32,
        24 => key: U64,
        64 => data: Data,
        128 => initial_path: [u8; 64],
        192 => return_path: [u8; 64],
    }

    /// Trap 144: something about a port has changed.
    struct LocalChangeNotice[64] {
        0 => generic_and_type: u8,
        3 => producer: u8,
        4 => trap: U16,
        6 => issuer_lid: U16,
        12 => lid: U16,
        16 => capability_mask: U32,
    }
}

/// What the agents keep for the whole card.
#[derive(Debug, Default)]
pub(super) struct Node {
    description: Option<Data>,
    traps: VecDeque<(u8, Mad)>,
    /// The priority of the subnet manager that a port with no host shows.
    manager_priority: Option<u8>,
}

impl Chip {
    /// `MAD_IFC`. The reply lacks the direction bit, which is the driver's to set.
    pub(super) fn relay_mad(&mut self, command: &Command) -> Outcome {
        const IGNORE_KEY: u8 = 1;
        let request: Packet = self.input(command)?;
        let port = self.commanded_port(command, command.in_modifier)?.number;
        if matches!(request.class, LID_ROUTED | DIRECTED_ROUTE) && request.attribute == SM_INFO {
            self.violate(
                Rule::SmInfoToFirmware,
                "MAD_IFC was given SMInfo, which only a subnet manager can answer",
            );
        }
        let reply = self
            .process(port, request, command.op_modifier & IGNORE_KEY == 0)
            .ok_or(Status::BAD_PACKET)?;
        self.output(command, &reply)
    }

    /// Firmware's answer to a packet that came for QP0 or QP1 while no driver has taken them.
    pub(crate) fn answer_packet(&mut self, port: u8, packet: &wire::Packet) -> Option<Frame> {
        let Route::InfiniBand(local, _) = packet.route else {
            return None;
        };
        let answer = self.answer_mad(port, packet.payload.try_into().ok()?)?;
        let back = LocalRoute {
            destination: local.source,
            source: local.destination,
            ..local
        };
        let asked = packet.transport;
        let header = Transport {
            destination_qp: asked.source_qp,
            source_qp: asked.destination_qp,
            ..asked
        };
        Some(Frame::build(
            &Route::InfiniBand(back, None),
            &header,
            &answer,
        ))
    }

    /// Reads an attribute of the subnet agent, or sets it to `new`, as the holder of the M_Key.
    pub(crate) fn attribute(
        &mut self,
        port: u8,
        attribute: u16,
        modifier: u32,
        new: Option<Data>,
    ) -> Result<Data, Refusal> {
        let mut data = new.unwrap_or([0; 64]);
        let request = subnet::Request {
            port,
            attribute,
            modifier,
            set: new.is_some(),
            trusted: true,
        };
        self.subnet_attribute(request, &mut data).map(|()| data)
    }

    fn answer_mad(&mut self, port: u8, request: &Mad) -> Option<Mad> {
        let mut request: Packet = transmute!(*request);
        let directed = request.class == DIRECTED_ROUTE;
        if directed {
            // A channel adapter forwards nothing, so the route must end here.
            if request.hop_pointer != request.hop_count || request.status.get() & RETURNING != 0 {
                return None;
            }
            *request
                .return_path
                .get_mut(usize::from(request.hop_pointer))? = port;
        }
        let mut reply = self
            .process(port, request, true)
            .filter(|_| matches!(request.method, GET | SET))?;
        if directed {
            reply.status |= RETURNING;
        }
        Some(transmute!(reply))
    }

    fn process(&mut self, port: u8, mut packet: Packet, check_key: bool) -> Option<Packet> {
        let subnet = matches!(packet.class, LID_ROUTED | DIRECTED_ROUTE);
        let set = packet.method == SET;
        let info = &mut self.port_mut(port)?.management.kept;
        let trusted = !subnet || !check_key || info.key_matches(packet.key.get());
        if !trusted && info.refuses_stranger(set) {
            return None;
        }
        let (attribute, modifier) = (packet.attribute.get(), packet.modifier.get());
        let result = match packet.method {
            _ if packet.base_version != 1 || packet.class_version != 1 => Err(Refusal::Version),
            TRAP_REPRESS if subnet => return Some(packet),
            GET | SET if subnet => self.subnet_attribute(
                subnet::Request {
                    port,
                    attribute,
                    modifier,
                    set,
                    trusted,
                },
                &mut packet.data,
            ),
            GET | SET if packet.class == PERFORMANCE => {
                self.performance_attribute(attribute, set, &mut packet.data)
            }
            GET | SET => Err(Refusal::Attribute),
            _ => Err(Refusal::Method),
        };
        packet.method = GET_RESPONSE;
        packet.status = result.err().map_or(0, |refusal| refusal as u16).into();
        Some(packet)
    }

    pub(super) fn set_node_description(&mut self, command: &Command) -> Outcome {
        self.node.description = Some(self.input(command)?);
        Ok(0)
    }

    /// Makes port 1 show a master subnet manager of this priority, or none.
    pub(crate) fn show_manager(&mut self, priority: Option<u8>) {
        const IS_SM: u32 = 1 << 1;
        self.node.manager_priority = priority;
        let management = &mut self.ports[0].management;
        let others = management.capabilities() & !IS_SM;
        if management.set_capabilities(others | priority.map_or(0, |_| IS_SM)) {
            self.report_local_change(1);
        }
    }

    /// Tells the subnet manager, if there is one, that a port's capabilities have changed.
    pub(super) fn report_local_change(&mut self, number: u8) {
        const GENERIC_INFORMATION: u8 = 0x84;
        const LOCAL_CHANGE: u16 = 144;
        let transaction = self.rng.next_u64().into();
        let Some(port) = self
            .port(number)
            .filter(|port| port.state == PortState::Active)
        else {
            return;
        };
        let notice = LocalChangeNotice {
            generic_and_type: GENERIC_INFORMATION,
            producer: subnet::CHANNEL_ADAPTER,
            trap: LOCAL_CHANGE.into(),
            issuer_lid: port.lid.into(),
            lid: port.lid.into(),
            capability_mask: port.management.capabilities().into(),
            ..FromZeros::new_zeroed()
        };
        let trap = Packet {
            base_version: 1,
            class: LID_ROUTED,
            class_version: 1,
            method: TRAP,
            transaction,
            attribute: NOTICE.into(),
            data: transmute!(notice),
            ..FromZeros::new_zeroed()
        };
        if self.node.traps.len() < TRAPS_KEPT {
            self.node.traps.push_back((number, transmute!(trap)));
        }
    }

    /// A trap, with its port and the subnet manager's LID. It reaches the driver's QP0 as if from
    /// LID 0, for the driver to forward; without a QP0 it goes straight to the manager.
    pub(crate) fn take_trap(&mut self) -> Option<(u8, u16, Mad)> {
        let (port, trap) = self.node.traps.pop_front()?;
        Some((port, self.port(port)?.management.manager_lid(), trap))
    }
}
