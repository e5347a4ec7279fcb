//! An InfiniBand switch's subnet management agent.

use std::collections::BTreeMap;

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, IntoBytes, transmute};

use super::infiniband::InfiniBandSwitch;
use crate::PortState;
use crate::chip::agent::attribute::{
    GUID_INFO, MULTICAST_TABLE, NODE_DESCRIPTION, NODE_INFO, NOTICE, NodeInfo, PKEY_TABLE,
    PORT_INFO, SL_TO_VL_TABLE, SWITCH_INFO, UNICAST_TABLE, VL_ARBITRATION_TABLE,
};
use crate::chip::agent::port_info::{
    FOUR_LANES, LINK_UP, MTU_4096, POLLING, PortInfo, UP_TO_QDR, unless_zero, vl_code,
};
use crate::chip::agent::{
    DIRECTED_ROUTE, Data, GET, GET_RESPONSE, LID_ROUTED, Packet as Smp, RETURNING, Refusal, SET,
    TRAP,
};
use crate::layout::{Nibbles, layout};
use crate::wire::{Frame, MULTICAST_LIDS, PERMISSIVE_LID, Route};

const NODE_TYPE_SWITCH: u8 = 2;
const QDR: u8 = 4;
const DATA_LANES: u8 = 8;
const ARBITRATION_ENTRIES: u8 = 8;
const PARTITIONS: u16 = 8;
/// Traps and a system image GUID.
const CAPABILITIES: u32 = 1 << 3 | 1 << 11;
/// In SwitchInfo: a link has come up or gone down since the manager last wrote this bit.
const PORT_STATE_CHANGED: u8 = 1 << 2;
const MULTICAST_GROUPS: u16 = 1024;
const GROUPS_PER_BLOCK: u16 = 32;

layout! {
    struct SwitchInfo[64] {
        0 => unicast_capacity: U16,
        4 => multicast_capacity: U16,
        6 => highest_lid: U16,
        11 => lifetime_and_change: u8,
    }

    /// Trap 128: one of a switch's links has changed.
    struct LinkChangeNotice[64] {
        0 => generic_and_type: u8,
        3 => producer: u8,
        4 => trap: U16,
        6 => issuer_lid: U16,
        10 => lid: U16,
    }

    struct TableBlock[4] {
        0 => ports_of_16: Nibbles,
        2 => block: U16,
    }
}

/// What a manager sets, and the switch for the most part only keeps.
#[derive(Default)]
pub(super) struct Settings {
    kept: BTreeMap<(u16, u32), Data>,
    links_changed: bool,
    traps_sent: u64,
}

impl Settings {
    fn get(&self, attribute: u16, modifier: u32) -> Data {
        self.kept
            .get(&(attribute, modifier))
            .copied()
            .unwrap_or_else(Data::new_zeroed)
    }

    /// Reads or replaces a table that starts as `initial` and has no effect on forwarding.
    fn table(&mut self, place: (u16, u32), initial: &[u8], new: Option<Data>) -> Data {
        self.kept.extend(new.map(|new| (place, new)));
        self.kept
            .get(&place)
            .copied()
            .unwrap_or_else(|| padded(initial))
    }

    pub(super) fn highest_lid(&self) -> u16 {
        let info: SwitchInfo = transmute!(self.get(SWITCH_INFO, 0));
        info.highest_lid.get()
    }
}

fn padded(bytes: &[u8]) -> Data {
    let mut data = Data::new_zeroed();
    data[..bytes.len()].copy_from_slice(bytes);
    data
}

impl InfiniBandSwitch {
    /// A management packet that came in on `port`, for this switch or on a directed route.
    pub(super) fn manage(&mut self, port: u8, frame: &Frame) {
        let Ok(packet) = frame.packet() else { return };
        let (Route::InfiniBand(local, _), Ok(mut smp)) =
            (packet.route, Smp::read_from_bytes(packet.payload))
        else {
            return;
        };
        if smp.class == LID_ROUTED && self.answer(port, &mut smp) {
            let reply = Frame::subnet_management(self.lid, local.source, smp.as_bytes());
            self.forward(local.source, reply, PortState::Init);
        } else if smp.class == DIRECTED_ROUTE
            && let Some(next) = self.next_hop(port, &mut smp)
        {
            self.send(
                next,
                Frame::subnet_management(PERMISSIVE_LID, PERMISSIVE_LID, smp.as_bytes()),
                PortState::Init,
            );
        }
    }

    /// Takes a directed-route packet one hop on, or turns it round, and gives the port it leaves by.
    fn next_hop(&mut self, port: u8, smp: &mut Smp) -> Option<u8> {
        let hop = usize::from(smp.hop_pointer);
        if hop == 0 || smp.hop_pointer > smp.hop_count {
            return None;
        }
        if smp.status.get() & RETURNING != 0 {
            smp.hop_pointer -= 1;
            return smp.return_path.get(hop - 1).copied().filter(|_| hop > 1);
        }
        *smp.return_path.get_mut(hop)? = port;
        if smp.hop_pointer < smp.hop_count {
            smp.hop_pointer += 1;
            return smp.initial_path.get(hop + 1).copied();
        }
        let answered = self.answer(port, smp);
        smp.status |= RETURNING;
        answered.then_some(port)
    }

    /// Turns a Get or Set into its response, and says whether there is one.
    fn answer(&mut self, port: u8, smp: &mut Smp) -> bool {
        if !matches!(smp.method, GET | SET) {
            return false;
        }
        let new = (smp.method == SET).then_some(smp.data);
        let mut own: PortInfo = transmute!(self.settings.get(PORT_INFO, 0));
        let trusted = own.key_matches(smp.key.get());
        if !trusted && own.refuses_stranger(new.is_some()) {
            self.settings.kept.insert((PORT_INFO, 0), transmute!(own));
            return false;
        }
        match self.attribute(port, smp.attribute.get(), smp.modifier.get(), new) {
            Ok(data) if smp.attribute == PORT_INFO => {
                let mut info: PortInfo = transmute!(data);
                info.key = info.visible_key(trusted);
                (smp.data, smp.status) = (transmute!(info), U16::ZERO);
            }
            Ok(data) => (smp.data, smp.status) = (data, U16::ZERO),
            Err(refusal) => smp.status.set(refusal as u16),
        }
        smp.method = GET_RESPONSE;
        true
    }

    /// Reads an attribute, or sets it to `new`.
    pub(in crate::fabric) fn attribute(
        &mut self,
        local_port: u8,
        attribute: u16,
        modifier: u32,
        new: Option<Data>,
    ) -> Result<Data, Refusal> {
        match (attribute, new) {
            (NODE_DESCRIPTION, None) => Ok(padded(b"bareverbs simulated switch")),
            (NODE_INFO, None) => Ok(transmute!(NodeInfo {
                base_version: 1,
                class_version: 1,
                node_type: NODE_TYPE_SWITCH,
                ports: self.ports(),
                system_guid: self.guid.into(),
                node_guid: self.guid.into(),
                port_guid: self.guid.into(),
                partitions: PARTITIONS.into(),
                local_port,
                ..FromZeros::new_zeroed()
            })),
            (GUID_INFO, None) if modifier == 0 => Ok(padded(&self.guid.to_be_bytes())),
            (PKEY_TABLE, _) if modifier == 0 => {
                Ok(self
                    .settings
                    .table((attribute, modifier), &u16::MAX.to_be_bytes(), new))
            }
            (SL_TO_VL_TABLE | VL_ARBITRATION_TABLE, _) => {
                Ok(self.settings.table((attribute, modifier), &[], new))
            }
            (SWITCH_INFO, _) => Ok(self.switch_info(new)),
            // The modifier's top bit says that the manager knows of extended speeds.
            (PORT_INFO, _) => {
                self.port_info(local_port, modifier as u8, new.map(|new| transmute!(new)))
            }
            (UNICAST_TABLE, _) => {
                let block: &mut Data = self
                    .unicast
                    .as_chunks_mut()
                    .0
                    .get_mut(modifier as usize)
                    .ok_or(Refusal::Value)?;
                *block = new.unwrap_or(*block);
                Ok(*block)
            }
            (MULTICAST_TABLE, _) => self.multicast_block(transmute!(U32::new(modifier)), new),
            _ => Err(Refusal::Attribute),
        }
    }

    fn switch_info(&mut self, new: Option<Data>) -> Data {
        let settings = &mut self.settings;
        settings.kept.extend(new.map(|new| ((SWITCH_INFO, 0), new)));
        let kept: SwitchInfo = transmute!(settings.get(SWITCH_INFO, 0));
        settings.links_changed &=
            new.is_none() || kept.lifetime_and_change & PORT_STATE_CHANGED == 0;
        let change = if settings.links_changed {
            PORT_STATE_CHANGED
        } else {
            0
        };
        transmute!(SwitchInfo {
            unicast_capacity: MULTICAST_LIDS.start.into(),
            multicast_capacity: MULTICAST_GROUPS.into(),
            highest_lid: kept.highest_lid,
            lifetime_and_change: kept.lifetime_and_change & !PORT_STATE_CHANGED | change,
            ..FromZeros::new_zeroed()
        })
    }

    fn port_info(
        &mut self,
        local_port: u8,
        port: u8,
        new: Option<PortInfo>,
    ) -> Result<Data, Refusal> {
        use PortState::{Active, Armed, Down, Init};
        let state = self
            .states
            .get_mut(usize::from(port))
            .ok_or(Refusal::Value)?;
        if let Some(new) = new {
            let wanted = [Down, Init, Armed, Active]
                .into_iter()
                .find(|&it| it as u8 == new.speeds_and_state.low());
            *state = match (*state, wanted) {
                (state, _) if port == 0 => state,
                (state, None) | (state @ Down, Some(Down)) => state,
                // The physical link stays up.
                (_, Some(Down)) => {
                    self.restarted |= 1 << port;
                    Init
                }
                (Init, Some(Armed)) => Armed,
                (Armed, Some(Active)) => Active,
                _ => return Err(Refusal::Value),
            };
            self.lid = if port == 0 { new.lid.get() } else { self.lid };
            self.settings
                .kept
                .insert((PORT_INFO, port.into()), transmute!(new));
        }
        let kept: PortInfo = transmute!(self.settings.get(PORT_INFO, port.into()));
        let mtu = kept.mtu_and_manager_sl;
        Ok(transmute!(PortInfo {
            capabilities: if port == 0 { CAPABILITIES } else { 0 }.into(),
            local_port,
            widths_enabled: FOUR_LANES | 1,
            widths_supported: FOUR_LANES | 1,
            width: FOUR_LANES,
            speeds_and_state: Nibbles::new(UP_TO_QDR, *state as u8),
            physical_and_default_state: Nibbles::new(
                if *state == Down { POLLING } else { LINK_UP },
                POLLING
            ),
            speed_and_enabled: Nibbles::new(QDR, UP_TO_QDR),
            mtu_and_manager_sl: Nibbles::new(unless_zero(mtu.high(), MTU_4096), mtu.low()),
            vl_cap: Nibbles::new(vl_code(DATA_LANES), 0),
            arbitration_entries: [ARBITRATION_ENTRIES; 2],
            mtu_cap: MTU_4096,
            operational_vls: Nibbles::new(
                unless_zero(kept.operational_vls.high(), vl_code(DATA_LANES)),
                0
            ),
            guid_cap: u8::from(port == 0),
            ..kept
        }))
    }

    fn multicast_block(&mut self, place: TableBlock, new: Option<Data>) -> Result<Data, Refusal> {
        let shift = u32::from(place.ports_of_16.high()) * u16::BITS;
        if place.block >= MULTICAST_GROUPS / GROUPS_PER_BLOCK || shift > self.ports().into() {
            return Err(Refusal::Value);
        }
        let mut masks: [U16; GROUPS_PER_BLOCK as usize] =
            transmute!(new.unwrap_or_else(Data::new_zeroed));
        for (lid, mask) in
            (MULTICAST_LIDS.start + place.block.get() * GROUPS_PER_BLOCK..).zip(&mut masks)
        {
            let members = self.multicast.entry(lid).or_default();
            if new.is_some() {
                *members = *members & !(u64::from(u16::MAX) << shift) | u64::from(*mask) << shift;
            }
            mask.set((*members >> shift) as u16);
        }
        Ok(transmute!(masks))
    }

    /// Notes that a link has come up or gone down, and tells the manager if there is one.
    pub(super) fn report_link_change(&mut self) {
        const GENERIC_URGENT: u8 = 0x81;
        const LINK_CHANGE: u16 = 128;
        self.settings.links_changed = true;
        self.settings.traps_sent += 1;
        let (own, lid): (PortInfo, _) =
            (transmute!(self.settings.get(PORT_INFO, 0)), self.lid.into());
        let notice = LinkChangeNotice {
            generic_and_type: GENERIC_URGENT,
            producer: NODE_TYPE_SWITCH,
            trap: LINK_CHANGE.into(),
            issuer_lid: lid,
            lid,
            ..FromZeros::new_zeroed()
        };
        let trap = Smp {
            base_version: 1,
            class: LID_ROUTED,
            class_version: 1,
            method: TRAP,
            transaction: self.settings.traps_sent.into(),
            attribute: NOTICE.into(),
            data: transmute!(notice),
            ..FromZeros::new_zeroed()
        };
        let manager = own.manager_lid.get();
        self.forward(
            manager,
            Frame::subnet_management(self.lid, manager, trap.as_bytes()),
            PortState::Init,
        );
    }
}
