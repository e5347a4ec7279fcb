//! The parts of management datagrams that both the driver and a node read, after chapters 13 and 14
//! of the InfiniBand specification, which explains the fields.

#![expect(missing_docs, reason = "the specification has the fields")]

use zerocopy::big_endian::{U16, U32, U64};

/// Management classes.
pub mod class {
    pub const SUBNET_LID_ROUTED: u8 = 0x01;
    pub const SUBNET_ADMINISTRATION: u8 = 0x03;
    pub const PERFORMANCE: u8 = 0x04;
    pub const CONNECTION: u8 = 0x07;
    pub const MELLANOX_1: u8 = 0x09;
    pub const MELLANOX_2: u8 = 0x0a;
    pub const CONGESTION: u8 = 0x21;
    pub const SUBNET_DIRECTED: u8 = 0x81;
}

/// Methods.
pub mod method {
    pub const GET: u8 = 0x01;
    pub const SET: u8 = 0x02;
    pub const SEND: u8 = 0x03;
    pub const TRAP: u8 = 0x05;
    pub const TRAP_REPRESS: u8 = 0x07;
    pub const GET_TABLE: u8 = 0x12;
    pub const DELETE: u8 = 0x15;
    /// Marks the response to the method in the other bits.
    pub const RESPONSE: u8 = 0x80;
    /// Answers both `GET` and `SET`.
    pub const GET_RESPONSE: u8 = GET | RESPONSE;
}

/// The attributes of subnet management.
pub mod attribute {
    pub const NODE_INFO: u16 = 0x11;
    pub const SWITCH_INFO: u16 = 0x12;
    pub const GUID_INFO: u16 = 0x14;
    pub const PORT_INFO: u16 = 0x15;
    pub const PKEY_TABLE: u16 = 0x16;
    pub const SL_TO_VL_TABLE: u16 = 0x17;
    pub const LINEAR_FORWARDING: u16 = 0x19;
    pub const MULTICAST_FORWARDING: u16 = 0x1b;
    pub const MANAGER_INFO: u16 = 0x20;
}

words! {
    /// A port's states and link speeds.
    pub PortStates: u32 {
        #[bits(4)] pub speeds_supported: u8,
        #[bits(4)] pub logical: u8,
        #[bits(4)] pub physical: u8,
        #[bits(4)] pub link_down_default: u8,
        #[bits(2)] pub key_protection: u8,
        #[bits(3)] __: u8,
        #[bits(3)] pub lid_mask_count: u8,
        #[bits(4)] pub speed_active: u8,
        #[bits(4)] pub speeds_enabled: u8,
    }

    /// A port's MTU in use and its virtual lanes.
    pub PortLanes: u32 {
        #[bits(4)] pub neighbor_mtu: u8,
        #[bits(4)] pub manager_service_level: u8,
        #[bits(4)] pub lanes_supported: u8,
        #[bits(4)] pub init_type: u8,
        pub high_limit: u8,
        pub arbitration_high: u8,
    }

    /// A port's largest MTU and its lanes in use.
    pub PortLimits: u32 {
        pub arbitration_low: u8,
        #[bits(4)] pub init_type_reply: u8,
        #[bits(4)] pub mtu_supported: u8,
        #[bits(3)] pub stall_count: u8,
        #[bits(5)] pub head_of_queue_life: u8,
        #[bits(4)] pub operational_lanes: u8,
        #[bits(4)] pub enforcement: u8,
    }

    /// The manager's request to register again, and the subnet's timeout.
    pub PortTiming: u8 {
        pub reregister: bool,
        #[bits(2)] pub trap_suppression: u8,
        #[bits(5)] pub subnet_timeout: u8,
    }

    /// Link speeds from FDR up.
    pub ExtendedSpeeds: u32 {
        pub capabilities: u16,
        #[bits(4)] pub active: u8,
        #[bits(4)] pub supported: u8,
        #[bits(3)] __: u8,
        #[bits(5)] pub enabled: u8,
    }
}

layouts! {
    /// The common header. The hop fields belong to directed routes and are otherwise zero.
    Header[24] {
        pub base_version: u8,
        pub class: u8,
        pub class_version: u8,
        pub method: u8,
        pub status: U16,
        pub hop_pointer: u8,
        pub hop_count: u8,
        pub transaction: U64,
        pub attribute: U16,
        _reserved: U16,
        pub modifier: U32,
    }

    /// Who a node is, and through which port it was asked.
    NodeInfo[40] {
        pub base_version: u8,
        pub class_version: u8,
        pub kind: u8,
        pub port_count: u8,
        pub system_guid: U64,
        pub node_guid: U64,
        pub port_guid: U64,
        pub partition_capacity: U16,
        pub device_id: U16,
        pub revision: U32,
        pub local_port: u8,
        pub vendor_id: [u8; 3],
    }

    /// A port's addresses, state and limits.
    PortInfo[64] {
        pub management_key: U64,
        pub gid_prefix: U64,
        pub lid: U16,
        pub manager_lid: U16,
        pub capabilities: U32,
        pub diagnostic_code: U16,
        pub key_lease: U16,
        pub local_port: u8,
        pub widths_enabled: u8,
        pub widths_supported: u8,
        pub width_active: u8,
        pub states: PortStates,
        pub lanes: PortLanes,
        pub limits: PortLimits,
        pub violations: [U16; 3],
        pub guid_capacity: u8,
        pub timing: PortTiming,
        pub response_time: u8,
        pub error_thresholds: u8,
        pub credit_hint: U16,
        pub round_trip_latency: U32,
        pub extended_speeds: ExtendedSpeeds,
    }
}

impl NodeInfo {
    /// The `kind` of a host's card.
    pub const CHANNEL_ADAPTER: u8 = 1;
    /// The `kind` of a switch.
    pub const SWITCH: u8 = 2;
}
