//! Subnet management attributes, for cards and switches alike.

use zerocopy::big_endian::{U16, U32, U64};

use crate::layout::layout;

pub(crate) const NOTICE: u16 = 0x0002;
pub(crate) const NODE_DESCRIPTION: u16 = 0x0010;
pub(crate) const NODE_INFO: u16 = 0x0011;
pub(crate) const SWITCH_INFO: u16 = 0x0012;
pub(crate) const GUID_INFO: u16 = 0x0014;
pub(crate) const PORT_INFO: u16 = 0x0015;
pub(crate) const PKEY_TABLE: u16 = 0x0016;
pub(crate) const SL_TO_VL_TABLE: u16 = 0x0017;
pub(crate) const VL_ARBITRATION_TABLE: u16 = 0x0018;
pub(crate) const UNICAST_TABLE: u16 = 0x0019;
pub(crate) const MULTICAST_TABLE: u16 = 0x001b;
pub(crate) const SM_INFO: u16 = 0x0020;

layout! {
    pub(crate) struct NodeInfo[64] {
        0 => base_version: u8,
        1 => class_version: u8,
        2 => node_type: u8,
        3 => ports: u8,
        4 => system_guid: U64,
        12 => node_guid: U64,
        20 => port_guid: U64,
        28 => partitions: U16,
        30 => device_id: U16,
        32 => revision: U32,
        36 => local_port: u8,
        37 => vendor: [u8; 3],
    }
}
