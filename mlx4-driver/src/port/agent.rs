//! The management agent in the firmware, which MAD_IFC reaches.

use core::mem::offset_of;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, Unaligned};

use super::{Port, PortCapabilities, PortState};
use crate::cmd::{Command, Reply, Request, parse};
use crate::hw::Opcode;
use crate::{Capabilities, Error, Feature, Gid, Guid, Lid, Mtu, PKey, PortEvent, PortNumber, Qpn};

/// The size of a management datagram.
pub const MAD_BYTES: usize = 256;

const VERSION: u8 = 1;
const LID_ROUTED: u8 = 0x01;
const DIRECTED_ROUTE: u8 = 0x81;
const GET: u8 = 0x01;
const SET: u8 = 0x02;

const NODE_INFO: u16 = 0x11;
const GUID_INFO: u16 = 0x14;
const PORT_INFO: u16 = 0x15;
const PKEY_TABLE: u16 = 0x16;
const SL_TO_VL_TABLE: u16 = 0x17;

/// MAD_IFC's modifiers: skip the M_Key and B_Key checks, or say where the datagram came from.
const IGNORE_KEYS: u8 = 0b011;
const WITH_ORIGIN: u8 = 0b100;
const SOURCE_LID_SHIFT: u32 = 16;

/// A subnet or performance management datagram; both have their data at byte 64.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Mad<T> {
    header: Header,
    data: T,
}

#[derive(FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub(crate) struct Header {
    base_version: u8,
    class: u8,
    class_version: u8,
    method: u8,
    status: U16,
    _reserved0: [u8; 10],
    attribute: U16,
    _reserved1: [u8; 2],
    modifier: U32,
    _reserved2: [u8; 40],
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
        Self::new(LID_ROUTED, attribute, modifier, [0; 4])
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

#[derive(FromBytes, IntoBytes, Unaligned)]
#[repr(C)]
struct NodeInfo {
    _versions_type_and_ports: [u8; 4],
    system_image_guid: U64,
    node_guid: U64,
}

pub(crate) fn read_node_info(reply: &Reply, card: &mut Capabilities) -> Result<(), Error> {
    check_status(reply)?;
    let info: &NodeInfo = &parse::<Mad<_>>(reply).data;
    card.node_guid = Guid::new(info.node_guid.get());
    card.system_image_guid = Guid::new(info.system_image_guid.get());
    Ok(())
}

/// A name with `_and_` is two nibbles, the high one first.
#[derive(FromBytes, IntoBytes, Unaligned)]
#[repr(C)]
struct PortInfo {
    _management_key: U64,
    prefix: U64,
    lid: U16,
    sm_lid: U16,
    capabilities: U32,
    _reserved0: [u8; 7],
    width: u8,
    speeds_and_state: u8,
    _physical_state: u8,
    lmc: u8,
    speed_and_enabled: u8,
    mtu_and_sm_level: u8,
    _reserved1: [u8; 14],
    subnet_timeout: u8,
    _reserved2: [u8; 10],
    extended_speed_and_supported: u8,
}

impl PortInfo {
    /// In `subnet_timeout`.
    const REREGISTER: u8 = 1 << 7;

    fn state(&self) -> PortState {
        match self.speeds_and_state & 0xf {
            2 => PortState::NoManager,
            3 => PortState::Armed,
            // A manager can activate a port without an address. Nothing reaches it until it has one.
            4 | 5 if !Lid::new(self.lid.get()).is_unicast() => PortState::Armed,
            4 | 5 => PortState::Active,
            _ => PortState::NoLink,
        }
    }

    fn rate_mbps(&self, capabilities: PortCapabilities) -> u32 {
        let lanes = match self.width & 0xf {
            2 => 4,
            4 => 8,
            8 => 12,
            _ => 1,
        };
        let extended = capabilities.contains(PortCapabilities::EXTENDED_SPEEDS);
        let lane_mbps = match self.extended_speed_and_supported >> 4 {
            1 if extended => 14_000,
            _ => 2_500 * u32::from(self.speed_and_enabled >> 4),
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
            let pairs = &reply[size_of::<Header>()..];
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
        status.gid = Gid::from_parts(info.prefix.get(), status.gid.guid());
        status.lid = Lid::new(info.lid.get());
        status.lmc = info.lmc & 0x7;
        status.sm_lid = Lid::new(info.sm_lid.get());
        status.sm_service_level = info.mtu_and_sm_level & 0xf;
        status.subnet_timeout = info.subnet_timeout & 0x1f;
        status.capabilities = PortCapabilities::from_bits_retain(info.capabilities.get());
        status.mtu = Mtu::from_code(info.mtu_and_sm_level >> 4).unwrap_or(Mtu::Bytes256);
        // The firmware reports some speed even with no link.
        status.rate_mbps = match status.state {
            PortState::NoLink => 0,
            _ => info.rate_mbps(status.capabilities),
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
    if !matches!(mad.header.class, LID_ROUTED | DIRECTED_ROUTE) || mad.header.method != SET {
        return;
    }
    let silent = !card.has(Feature::PortManagementEvents);
    let mut port = PortNumber::new(request.in_modifier as u8);
    let event = match mad.header.attribute.get() {
        PORT_INFO => {
            port = PortNumber::new(mad.header.modifier.get() as u8).or(port);
            let reregister = mad.data.subnet_timeout & PortInfo::REREGISTER != 0;
            (reregister && silent).then_some(PortEvent::Reregister)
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
            let is_subnet = matches!(mad[offset_of!(Header, class)], LID_ROUTED | DIRECTED_ROUTE);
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
