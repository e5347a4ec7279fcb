//! The subnet management agent: every attribute but PortInfo.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromZeros, transmute};

use super::attribute::{
    GUID_INFO, NODE_DESCRIPTION, NODE_INFO, NodeInfo, PKEY_TABLE, PORT_INFO, SL_TO_VL_TABLE,
    SM_INFO, VL_ARBITRATION_TABLE,
};
use super::{Data, Refusal};
use crate::chip::Chip;
use crate::chip::event::Event;
use crate::chip::event::PortChange;
use crate::chip::port::{Port, TABLE_ENTRIES};
use crate::layout::{Nibbles, layout};
use crate::profile::Feature;

pub(super) const CHANNEL_ADAPTER: u8 = 1;
const MELLANOX_OUI: [u8; 3] = [0x00, 0x02, 0xc9];
const DEFAULT_DESCRIPTION: &[u8] = b"MT25408 ConnectX Mellanox Technologies";

/// Mellanox's own, which says whether a link runs FDR10. None here does.
const EXTENDED_PORT_INFO: u16 = 0xff90;

layout! {
    struct SmInfo[64] {
        0 => guid: U64,
        16 => activity: U32,
        20 => priority_and_state: Nibbles,
    }

    struct SlToVl[64] {
        0 => pairs: [Nibbles; 8],
    }
}

#[derive(Clone, Copy)]
pub(super) struct Request {
    /// The port that it came in by.
    pub(super) port: u8,
    pub(super) attribute: u16,
    pub(super) modifier: u32,
    pub(super) set: bool,
    /// Whether it had the port's M_Key.
    pub(super) trusted: bool,
}

/// Reads or replaces block `block` of `table`. Returns the block, and a bit for each change.
fn exchange_block<T: Copy + PartialEq, const N: usize>(
    table: &mut [T],
    block: u32,
    new: Option<[T; N]>,
) -> Result<([T; N], u32), Refusal> {
    let entries = table
        .as_chunks_mut::<N>()
        .0
        .get_mut(block as usize)
        .ok_or(Refusal::Value)?;
    let old = std::mem::replace(entries, new.unwrap_or(*entries));
    let changed = (0..N)
        .filter(|&index| old[index] != entries[index])
        .map(|index| 1 << index)
        .sum();
    Ok((*entries, changed))
}

impl Chip {
    pub(super) fn subnet_attribute(
        &mut self,
        request: Request,
        data: &mut Data,
    ) -> Result<(), Refusal> {
        let change = match (request.attribute, request.set) {
            (NODE_DESCRIPTION, false) => {
                let default = std::array::from_fn(|index| {
                    DEFAULT_DESCRIPTION.get(index).copied().unwrap_or(0)
                });
                *data = self.node.description.unwrap_or(default);
                None
            }
            (NODE_INFO, false) => {
                *data = self.node_info(request.port)?;
                None
            }
            (SM_INFO, false) => {
                *data = self.sm_info(request.port).ok_or(Refusal::Attribute)?;
                None
            }
            (PORT_INFO, _) => return self.port_info(request, data),
            (EXTENDED_PORT_INFO, _) => {
                *data = [0; 64];
                None
            }
            _ => self
                .port_mut(request.port)
                .ok_or(Refusal::Value)?
                .table_attribute(request, data)?,
        };
        if let Some(change) = change {
            self.announce(request.port, change);
        }
        Ok(())
    }

    /// Tells the driver what a manager changed, on cards that do.
    pub(super) fn announce(&mut self, port: u8, change: PortChange) {
        if self.profile.has(Feature::PortManagementEvents) {
            self.raise(Event::PortManagement { port, change });
        }
    }

    fn sm_info(&self, port: u8) -> Option<Data> {
        const MASTER: u8 = 3;
        Some(transmute!(SmInfo {
            guid: self.port(port)?.guid().into(),
            activity: (self.now.as_millis() as u32).into(),
            priority_and_state: Nibbles::new(self.node.manager_priority?, MASTER),
            ..FromZeros::new_zeroed()
        }))
    }

    fn node_info(&self, port: u8) -> Result<Data, Refusal> {
        Ok(transmute!(NodeInfo {
            base_version: 1,
            class_version: 1,
            node_type: CHANNEL_ADAPTER,
            ports: self.model.port_count(),
            system_guid: self.model.node_guid.wrapping_add(3).into(),
            node_guid: self.model.node_guid.into(),
            port_guid: self.port(port).ok_or(Refusal::Value)?.guid().into(),
            partitions: (TABLE_ENTRIES as u16).into(),
            device_id: self.profile.pci.device_id.into(),
            revision: u32::from(self.profile.pci.revision).into(),
            local_port: port,
            vendor: MELLANOX_OUI,
            ..FromZeros::new_zeroed()
        }))
    }
}

impl Port {
    fn table_attribute(
        &mut self,
        request: Request,
        data: &mut Data,
    ) -> Result<Option<PortChange>, Refusal> {
        let Request { modifier, set, .. } = request;
        match request.attribute {
            GUID_INFO => {
                let given: [U64; 8] = transmute!(*data);
                let mut new = given.map(U64::get);
                if modifier == 0 {
                    new[0] = self.guid();
                }
                let (guids, entries) =
                    exchange_block(&mut self.management.guids, modifier, set.then_some(new))?;
                *data = transmute!(guids.map(U64::new));
                Ok((entries != 0).then_some(PortChange::Guids {
                    block: modifier,
                    entries,
                }))
            }
            PKEY_TABLE => {
                let given: [U16; 32] = transmute!(*data);
                // The high half of the modifier is a switch's port number.
                let block = u32::from(modifier as u16);
                let (pkeys, entries) =
                    exchange_block(&mut self.pkeys, block, set.then_some(given.map(U16::get)))?;
                *data = transmute!(pkeys.map(U16::new));
                Ok((entries != 0).then_some(PortChange::PartitionKeys { block, entries }))
            }
            SL_TO_VL_TABLE => {
                let given: SlToVl = transmute!(*data);
                let table = self.sl_to_vl.as_chunks_mut().0;
                if set {
                    table.copy_from_slice(&given.pairs.map(|pair| [pair.high(), pair.low()]));
                }
                let pairs =
                    std::array::from_fn(|index| Nibbles::new(table[index][0], table[index][1]));
                *data = transmute!(SlToVl {
                    pairs,
                    ..FromZeros::new_zeroed()
                });
                Ok(None)
            }
            VL_ARBITRATION_TABLE => {
                let [low, high] = &mut self.management.arbitration;
                let table = match modifier >> 16 {
                    1 => low,
                    3 => high,
                    _ => return Err(Refusal::Value),
                };
                if set {
                    *table = *data;
                }
                *data = *table;
                Ok(None)
            }
            _ => Err(Refusal::Attribute),
        }
    }
}
