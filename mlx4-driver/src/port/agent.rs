//! The management agent in the firmware, which MAD_IFC reaches.

use core::mem::offset_of;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, Unaligned};

use super::{Port, PortCapabilities, PortState};
use crate::cmd::{Command, Reply, Request, parse};
use crate::hw::Opcode;
use crate::mad::attribute::{GUID_INFO, NODE_INFO, PKEY_TABLE, PORT_INFO, SL_TO_VL_TABLE};
use crate::mad::class::{SUBNET_DIRECTED, SUBNET_LID_ROUTED};
use crate::mad::method::{GET, SET};
use crate::mad::{Header, NodeInfo, PortInfo};
use crate::{Capabilities, Error, Feature, Gid, Guid, Lid, Mtu, PKey, PortEvent, PortNumber, Qpn};

/// The size of a management datagram.
pub const MAD_BYTES: usize = 256;

const VERSION: u8 = 1;

/// MAD_IFC's modifiers: skip the M_Key and B_Key checks, or say where the datagram came from.
const IGNORE_KEYS: u8 = 0b011;
const WITH_ORIGIN: u8 = 0b100;
const SOURCE_LID_SHIFT: u32 = 16;

/// A subnet or performance management datagram; both have their data at byte 64.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Mad<T> {
    header: Header,
    _key_and_route: [u8; 40],
    data: T,
}

/// The data of a reply that reports success.
pub(super) fn attribute<T: FromBytes + IntoBytes + Unaligned>(reply: &Reply) -> Result<T, Error> {
    let Mad { data, .. } = parse(reply);
    check_status(reply).map(|()| data)
}

fn check_status(reply: &Reply) -> Result<(), Error> {
    let header: Header = parse(reply);
    match header.status.get() {
        0 => Ok(()),
        status => Err(Error::Management {
            attribute: header.attribute.get(),
            status,
        }),
    }
}

/// A Get for the card's own agent.
#[repr(align(4))]
pub(crate) struct Query(Mad<[u8; 4]>);

impl Query {
    #[inline(never)] // Smaller than inside the control task.
    pub(super) fn new(class: u8, attribute: u16, modifier: u32, data: [u8; 4]) -> Self {
        let mut query = Self(Mad::new_zeroed());
        let header = &mut query.0.header;
        (header.base_version, header.class_version) = (VERSION, VERSION);
        (header.class, header.method) = (class, GET);
        (header.attribute, header.modifier) = (attribute.into(), modifier.into());
        query.0.data = data;
        query
    }

    fn subnet(attribute: u16, modifier: u32) -> Self {
        Self::new(SUBNET_LID_ROUTED, attribute, modifier, [0; 4])
    }

    pub(crate) fn node_info() -> Self {
        Self::subnet(NODE_INFO, 0)
    }

    pub(crate) fn guids() -> Self {
        Self::subnet(GUID_INFO, 0)
    }

    pub(crate) fn pkeys(block: u16) -> Self {
        Self::subnet(PKEY_TABLE, block.into())
    }

    pub(crate) fn lanes() -> Self {
        Self::subnet(SL_TO_VL_TABLE, 0)
    }

    pub(crate) fn port_info(port: PortNumber) -> Self {
        Self::subnet(PORT_INFO, port.get().into())
    }

    pub(crate) fn command(&self, port: PortNumber) -> Command<'_> {
        let command = Command::new(Opcode::MadIfc, port.get().into());
        command
            .op_modifier(IGNORE_KEYS)
            .inbox(&self.0)
            .with_outbox()
    }
}

pub(crate) fn read_pkeys(reply: &Reply) -> Result<[PKey; 32], Error> {
    attribute::<[U16; 32]>(reply).map(|keys| keys.map(|key| PKey::new(key.get())))
}

pub(crate) fn read_node_info(reply: &Reply, card: &mut Capabilities) -> Result<(), Error> {
    check_status(reply)?;
    let info: &NodeInfo = &parse::<Mad<_>>(reply).data;
    card.node_guid = Guid::new(info.node_guid.get());
    card.system_image_guid = Guid::new(info.system_guid.get());
    Ok(())
}

impl PortInfo {
    /// Whether the port's capability mask has all of `wanted`.
    #[must_use]
    pub fn offers(&self, wanted: PortCapabilities) -> bool {
        self.capabilities.get() & wanted.bits() == wanted.bits()
    }

    fn state(&self) -> PortState {
        match self.states.logical() {
            2 => PortState::NoManager,
            3 => PortState::Armed,
            // A manager can activate a port without an address. Nothing reaches it until it has one.
            4 | 5 if !Lid::new(self.lid.get()).is_unicast() => PortState::Armed,
            4 | 5 => PortState::Active,
            _ => PortState::NoLink,
        }
    }

    fn rate_mbps(&self) -> u32 {
        let lanes = match self.width_active & 0xf {
            2 => 4,
            4 => 8,
            8 => 12,
            _ => 1,
        };
        let extended = self.offers(PortCapabilities::EXTENDED_SPEEDS);
        let lane_mbps = match self.extended_speeds.active() {
            1 if extended => 14_000,
            _ => 2_500 * u32::from(self.states.speed_active()),
        };
        lanes * lane_mbps
    }
}

impl Port {
    pub(crate) fn read_guid(&mut self, reply: &Reply) -> Result<(), Error> {
        check_status(reply)?;
        let guid = Guid::new(parse::<Mad<U64>>(reply).data.get());
        self.status.gid = Gid::from_parts(Gid::DEFAULT_PREFIX, guid);
        Ok(())
    }

    /// Takes in the table of virtual lanes. As in Linux, a refusal leaves the old one in use.
    pub(crate) fn read_lanes(&mut self, reply: &Reply) {
        if check_status(reply).is_ok() {
            let pairs = parse::<Mad<[u8; 8]>>(reply).data;
            for (level, lane) in self.status.virtual_lanes.iter_mut().enumerate() {
                *lane = pairs[level / 2] >> (4 - level % 2 * 4) & 0xf;
            }
        }
    }

    /// Takes in the state of a port that has not been opened.
    pub(crate) fn read_first_port_info(&mut self, reply: &Reply) -> Result<(), Error> {
        self.read_port_info(reply)?;
        self.status.state = PortState::Closed;
        self.offered = self.status.capabilities;
        Ok(())
    }

    pub(super) fn read_port_info(&mut self, reply: &Reply) -> Result<(), Error> {
        check_status(reply)?;
        let info: &PortInfo = &parse::<Mad<_>>(reply).data;
        let status = &mut self.status;
        status.state = info.state();
        status.gid = Gid::from_parts(info.gid_prefix.get(), status.gid.guid());
        status.lid = Lid::new(info.lid.get());
        status.lmc = info.states.lid_mask_count();
        status.sm_lid = Lid::new(info.manager_lid.get());
        status.sm_service_level = info.lanes.manager_service_level();
        status.subnet_timeout = info.timing.subnet_timeout();
        status.capabilities = PortCapabilities::from_bits_retain(info.capabilities.get());
        status.mtu = Mtu::from_code(info.lanes.neighbor_mtu()).unwrap_or(Mtu::Bytes256);
        // The firmware reports some speed even with no link.
        status.rate_mbps = match status.state {
            PortState::NoLink => 0,
            _ => info.rate_mbps(),
        };
        Ok(())
    }
}

/// Notes what a datagram that the firmware has taken may have changed. Older cards raise no event
/// for any of it, and none raises one for every change of state.
pub(crate) fn snoop(ports: &mut [Port; 2], card: &Capabilities, request: &Request, input: &[u8]) {
    let Some(mad): Option<Mad<PortInfo>> = input.first_chunk().map(parse) else {
        return;
    };
    if !matches!(mad.header.class, SUBNET_LID_ROUTED | SUBNET_DIRECTED) || mad.header.method != SET
    {
        return;
    }
    let silent = !card.has(Feature::PortManagementEvents);
    let mut port = PortNumber::new(request.in_modifier as u8);
    let event = match mad.header.attribute.get() {
        PORT_INFO => {
            port = PortNumber::new(mad.header.modifier.get() as u8).or(port);
            (mad.data.timing.reregister() && silent).then_some(PortEvent::Reregister)
        }
        PKEY_TABLE if silent => Some(PortEvent::Partitions),
        GUID_INFO if silent => Some(PortEvent::Gid),
        SL_TO_VL_TABLE => Some(PortEvent::ServiceLevels),
        _ => return,
    };
    if let Some(port) = port {
        ports[port.index()].suspect_change(event);
    }
}

/// Where a management datagram came from, as its completion tells.
///
/// The firmware needs this to check the sender's keys and to report violations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MadOrigin {
    /// The sender's LID.
    pub lid: Lid,
    /// The sender's queue pair.
    pub qpn: Qpn,
    /// The service level that it came on.
    pub service_level: u8,
    /// The low bits of the LID that it was sent to.
    pub path_bits: u8,
    /// The index of its partition key in the port's table.
    pub pkey_index: u16,
}

#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C, align(4))]
struct MadWithOrigin {
    mad: [u8; MAD_BYTES],
    local_qpn: U32,
    _reserved0: U32,
    remote_qpn: U32,
    service_level: u8,
    grh_and_path_bits: u8,
    _reserved1: [u8; 4],
    pkey_index: U16,
}

/// A datagram for the firmware's agent to answer.
pub(crate) struct Relay {
    input: MadWithOrigin,
    in_modifier: u32,
    op_modifier: u8,
}

impl Relay {
    const HAS_GRH: u8 = 1 << 7;

    pub(crate) fn new(port: PortNumber, mad: &[u8; MAD_BYTES], origin: Option<&MadOrigin>) -> Self {
        let mut input = MadWithOrigin::new_zeroed();
        input.mad = *mad;
        let (mut in_modifier, mut op_modifier) = (u32::from(port.get()), IGNORE_KEYS);
        if let Some(origin) = origin {
            let is_subnet = matches!(
                mad[offset_of!(Header, class)],
                SUBNET_LID_ROUTED | SUBNET_DIRECTED
            );
            input.local_qpn = u32::from(!is_subnet).into();
            input.remote_qpn = origin.qpn.get().into();
            input.service_level = origin.service_level << 4;
            input.grh_and_path_bits = origin.path_bits & !Self::HAS_GRH;
            input.pkey_index = origin.pkey_index.into();
            in_modifier |= u32::from(origin.lid.get()) << SOURCE_LID_SHIFT;
            op_modifier = WITH_ORIGIN;
        }
        Self {
            input,
            in_modifier,
            op_modifier,
        }
    }

    pub(crate) fn command(&self) -> Command<'_> {
        let command = Command::new(Opcode::MadIfc, self.in_modifier).op_modifier(self.op_modifier);
        command.inbox(&self.input).with_outbox()
    }
}
