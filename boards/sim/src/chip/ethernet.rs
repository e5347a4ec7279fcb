//! An Ethernet port's tables and filters, and which QPs receive a frame.

use std::collections::BTreeSet;

use bitfield_struct::bitfield;
use zerocopy::FromZeros;
use zerocopy::big_endian::{U16, U32, U64};

use super::multicast::Member;
use super::port::{Gid, Mac, RoceVersion, TABLE_ENTRIES};
use super::{Chip, Command, Outcome};
use crate::layout::layout;
use crate::profile::Feature;
use crate::wire::ethernet::{VLAN_ID_MASK, is_multicast};
use crate::{LinkLayer, PortState, Status};

/// The most that Linux or iPXE adds to the MTU, for headers, tags and the checksum.
const FRAME_OVERHEAD: u16 = 54;
const QP_MASK: u32 = 0xff_ffff;
const BROADCAST: Mac = [0xff; 6];

layout! {
    struct General[0x100] {
        0x3 => changes: u8,
        0x6 => max_frame_bytes: U16,
        0x8 => sends_pause: u8,
        0x9 => sends_pfc: u8,
        0xc => obeys_pause: u8,
        0xd => obeys_pfc: u8,
    }

    /// How frames find a QP when steering by group is off.
    struct ReceiveQps[0x100] {
        0x00 => base: U32,
        0x05 => log_macs: u8,
        0x14 => unicast_miss: U32,
        0x18 => multicast: U32,
    }

    struct MacEntry[8] {
        0x0 => flags: u8,
        0x2 => mac: Mac,
    }

    struct RoceAddress[32] {
        0x00 => gid: Gid,
        0x1b => version: u8,
    }

    struct DeviceConfiguration[0x88] {
        0x00 => changes: U32,
        0x16 => roce_v2_udp_port: U16,
    }

    /// `ACCESS_REG`'s mailbox, with the register of port types and speeds (PTYS) in it.
    struct SpeedRegister[0x54] {
        0x02 => status: u8,
        0x04 => register: U16,
        0x06 => method: u8,
        0x15 => port: u8,
        0x20 => supported: U32,
        0x2c => enabled: U32,
        0x38 => running: U32,
    }

    /// Every frame is counted as untagged, and none by its size.
    struct Statistics[0xbac] {
        0x3a0 => received_good: U64,
        0x478 => received_bytes: U64,
        0x540 => received: U64,
        0x998 => sent_good: U64,
        0xa78 => sent_bytes: U64,
        0xb58 => sent: U64,
        0xb8c => crc_errors: U32,
        0xba8 => send_drops: U32,
    }
}

#[bitfield(u32)]
struct DefaultQp {
    #[bits(24)]
    qp: u32,
    #[bits(6)]
    __: u8,
    /// Nonzero if the QP takes multicast; only the high bit counts for unicast.
    #[bits(2)]
    mode: u8,
}

/// The flow control of an Ethernet port, as `SET_PORT` chose it. Nothing here is ever congested, so
/// it changes no traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FlowControl {
    /// The port sends global pause frames.
    pub sends_pause: bool,
    /// The port stops for global pause frames.
    pub obeys_pause: bool,
    /// A bit for each priority that the port sends PFC frames for.
    pub sends_pfc: u8,
    /// A bit for each priority that the port stops for PFC frames.
    pub obeys_pfc: u8,
}

#[derive(Clone, Debug, Default)]
pub(super) struct EthernetTables {
    flow_control: FlowControl,
    pub(super) macs: Vec<Option<Mac>>,
    pub(super) vlans: Vec<Option<u16>>,
    pub(super) gids: Vec<Option<(Gid, RoceVersion)>>,
    receive_qps: Option<ReceiveQps>,
    /// A bit for each VLAN that passes, highest first. All pass until it is set.
    vlan_filter: Option<[U32; 128]>,
    multicast_filter: BTreeSet<Mac>,
    multicast_filter_on: bool,
}

impl EthernetTables {
    fn passes(&self, destination: &Mac, vlan: Option<u16>) -> bool {
        let vlan_passes = match (vlan, &self.vlan_filter) {
            (Some(id @ 1..), Some(filter)) => {
                filter[filter.len() - 1 - usize::from(id) / 32].get() >> (id % 32) & 1 != 0
            }
            _ => true,
        };
        let filtered =
            self.multicast_filter_on && is_multicast(*destination) && *destination != BROADCAST;
        vlan_passes && (!filtered || self.multicast_filter.contains(destination))
    }
}

fn gid_entry(gid: Gid, version: RoceVersion) -> Option<(Gid, RoceVersion)> {
    (gid != [0; 16]).then_some((gid, version))
}

impl Chip {
    pub(crate) fn flow_control(&self, port: u8) -> Option<FlowControl> {
        let port = self.port(port)?;
        (port.link_layer == LinkLayer::Ethernet).then_some(port.ethernet.flow_control)
    }

    fn ethernet(&mut self, command: &Command) -> Result<&mut EthernetTables, Status> {
        Ok(&mut self.port_of_kind(command, LinkLayer::Ethernet)?.ethernet)
    }

    pub(super) fn set_ethernet_port(&mut self, command: &Command) -> Outcome {
        const GENERAL: u8 = 0x0;
        const RECEIVE_QPS: u8 = 0x1;
        const MACS: u8 = 0x2;
        const VLANS: u8 = 0x3;
        const PRIORITY_MAP: u8 = 0x4;
        const GIDS: u8 = 0x5;
        const ROCE_ADDRESSES: u8 = 0xd;
        const MAC_VALID: u8 = 0x80;
        const VLAN_VALID: u32 = 1 << 31;
        match (command.in_modifier >> 8) as u8 {
            GENERAL => self.set_general(command)?,
            RECEIVE_QPS => self.ethernet(command)?.receive_qps = Some(self.input(command)?),
            MACS => {
                let table: [MacEntry; TABLE_ENTRIES] = self.input(command)?;
                self.ethernet(command)?.macs = table
                    .map(|entry| (entry.flags & MAC_VALID != 0).then_some(entry.mac))
                    .into();
            }
            VLANS => {
                let table: [U32; TABLE_ENTRIES] = self.input(command)?;
                let id = |entry: U32| {
                    (entry.get() & VLAN_VALID != 0).then_some(entry.get() as u16 & VLAN_ID_MASK)
                };
                self.ethernet(command)?.vlans = table.map(id).into();
            }
            // A cable has one queue, so priorities change nothing.
            PRIORITY_MAP => _ = self.ethernet(command)?,
            GIDS => {
                let table: [Gid; TABLE_ENTRIES] = self.input(command)?;
                self.ethernet(command)?.gids =
                    table.map(|gid| gid_entry(gid, RoceVersion::V1)).into();
            }
            ROCE_ADDRESSES if self.profile.has(Feature::RoceV2) => {
                let table: [RoceAddress; TABLE_ENTRIES] = self.input(command)?;
                let version = |entry: &RoceAddress| {
                    if entry.version == 2 {
                        RoceVersion::V2
                    } else {
                        RoceVersion::V1
                    }
                };
                self.ethernet(command)?.gids = table
                    .map(|entry| gid_entry(entry.gid, version(&entry)))
                    .into();
            }
            table => {
                return Err(self
                    .bad_port_setting(command, format_args!("this card has no table {table:#x}")));
            }
        }
        Ok(0)
    }

    fn set_general(&mut self, command: &Command) -> Result<(), Status> {
        const SET_SIZE: u8 = 1;
        const SET_OBEYING: u8 = 2;
        const SET_SENDING: u8 = 4;
        const PAUSE: u8 = 0x80;
        let general: General = self.input(command)?;
        let bytes = general.max_frame_bytes.get();
        let number = self.commanded_port(command, command.in_modifier)?.number;
        let mtu = self.profile.ports[usize::from(number - 1)].max_ethernet_mtu;
        let most = mtu.get().saturating_add(FRAME_OVERHEAD);
        if bytes > most {
            return Err(self.bad_port_setting(
                command,
                format_args!("frames of {bytes} bytes exceed {most}"),
            ));
        }
        let mut flow = self.ethernet(command)?.flow_control;
        if general.changes & SET_SENDING != 0 {
            flow.sends_pause = general.sends_pause & PAUSE != 0;
            flow.sends_pfc = general.sends_pfc;
        }
        if general.changes & SET_OBEYING != 0 {
            flow.obeys_pause = general.obeys_pause & PAUSE != 0;
            flow.obeys_pfc = general.obeys_pfc;
        }
        if flow.sends_pause && flow.sends_pfc != 0 || flow.obeys_pause && flow.obeys_pfc != 0 {
            return Err(self.bad_port_setting(
                command,
                format_args!("global pause and PFC exclude each other, but it gives {flow:?}"),
            ));
        }
        let port = self.port_of_kind(command, LinkLayer::Ethernet)?;
        port.ethernet.flow_control = flow;
        if general.changes & SET_SIZE != 0 {
            port.mtu_bytes = bytes.into();
        }
        Ok(())
    }

    pub(super) fn set_vlan_filter(&mut self, command: &Command) -> Outcome {
        self.ethernet(command)?.vlan_filter = Some(self.input(command)?);
        Ok(0)
    }

    pub(super) fn set_multicast_filter(&mut self, command: &Command) -> Outcome {
        const ADD: u8 = 0;
        const DISABLE: u8 = 1;
        const ENABLE: u8 = 2;
        const CLEAR_FIRST: u8 = 0x80;
        let tables = self.ethernet(command)?;
        match command.op_modifier {
            ADD => {
                let [flags, _, mac @ ..] = command.in_param.to_be_bytes();
                if flags & CLEAR_FIRST != 0 {
                    tables.multicast_filter.clear();
                }
                tables.multicast_filter.insert(mac);
            }
            DISABLE => tables.multicast_filter_on = false,
            ENABLE => tables.multicast_filter_on = true,
            _ => return Err(Status::BAD_OPCODE),
        }
        Ok(0)
    }

    pub(super) fn dump_ethernet_statistics(&mut self, command: &Command) -> Outcome {
        const CLEAR: u32 = 1 << 8;
        const FLOW_CONTROL: u32 = 1 << 12;
        if command.in_modifier & FLOW_CONTROL != 0 {
            // No pause frame is ever sent or received, on any priority.
            self.ethernet(command)?;
            return self.output(command, &[0u8; 0x280]);
        }
        let counters = &mut self.port_of_kind(command, LinkLayer::Ethernet)?.counters;
        let statistics = Statistics {
            received_good: counters.received_packets.into(),
            received_bytes: counters.received_bytes.into(),
            received: counters.received_packets.into(),
            sent_good: counters.sent_packets.into(),
            sent_bytes: counters.sent_bytes.into(),
            sent: counters.sent_packets.into(),
            crc_errors: (counters.receive_errors as u32).into(),
            send_drops: (counters.send_discards as u32).into(),
            ..FromZeros::new_zeroed()
        };
        if command.in_modifier & CLEAR != 0 {
            *counters = Default::default();
        }
        self.output(command, &statistics)
    }

    pub(super) fn configure_device(&mut self, command: &Command) -> Outcome {
        const SET: u8 = 0;
        const QUERY: u8 = 1;
        const SET_ROCE_V2_PORT: u32 = 1 << 3;
        self.offers(Feature::ConfigDev)?;
        match command.op_modifier {
            SET => {
                let configuration: DeviceConfiguration = self.input(command)?;
                if configuration.changes.get() & SET_ROCE_V2_PORT != 0 {
                    self.offers(Feature::RoceV2)?;
                    self.roce_v2_udp_port = Some(configuration.roce_v2_udp_port.get());
                }
                Ok(0)
            }
            QUERY => {
                let roce_v2_udp_port = self.roce_v2_udp_port.unwrap_or(0).into();
                self.output(
                    command,
                    &DeviceConfiguration {
                        roce_v2_udp_port,
                        ..FromZeros::new_zeroed()
                    },
                )
            }
            _ => Err(Status::BAD_OPCODE),
        }
    }

    /// `ACCESS_REG`, from which Linux reads the speed of a link. There is only one to choose.
    pub(super) fn access_register(&mut self, command: &Command) -> Outcome {
        const PTYS: u16 = 0x5004;
        const QUERY: u8 = 1;
        const NOT_SUPPORTED: u8 = 4;
        const FORTY_GIGABIT_COPPER: u32 = 1 << 6;
        self.offers(Feature::ProtocolControl)?;
        let mut access: SpeedRegister = self.input(command)?;
        if access.register == PTYS && access.method == QUERY {
            let up = self.commanded_port(command, access.port.into())?.state != PortState::Down;
            access.supported = FORTY_GIGABIT_COPPER.into();
            access.enabled = access.supported;
            access.running = if up { access.supported } else { U32::ZERO };
        } else {
            access.status = NOT_SUPPORTED;
        }
        self.output(command, &access)
    }

    /// The QPs that receive a frame that is not RoCE, after the port's filters. `vlan` is an ID.
    pub(crate) fn steer_frame(
        &self,
        number: u8,
        destination: &Mac,
        vlan: Option<u16>,
    ) -> Vec<Member> {
        let Some(port) = self
            .port(number)
            .filter(|port| port.ethernet.passes(destination, vlan))
        else {
            return Vec::new();
        };
        if self.groups.steer_ethernet {
            return self.groups.frame_receivers(number, destination);
        }
        let Some(qps) = port.ethernet.receive_qps else {
            return Vec::new();
        };
        let [miss, multicast] =
            [qps.unicast_miss, qps.multicast].map(|word| DefaultQp::from_bits(word.get()));
        let qp = if is_multicast(*destination) {
            (multicast.mode() != 0).then_some(multicast.qp())
        } else if let Some(index) = port.mac_index(destination) {
            let offset = u32::from(index) & ((1 << (qps.log_macs & 0xf)) - 1);
            Some((qps.base.get() & QP_MASK) + offset)
        } else {
            (miss.mode() >> 1 != 0).then_some(miss.qp())
        };
        qp.map(|qp| Member {
            qp,
            block_loopback: false,
        })
        .into_iter()
        .collect()
    }
}
