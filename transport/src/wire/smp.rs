//! Subnet-management packets (chapter 14).

use zerocopy::big_endian::{U16, U32, U64};

use super::BODY_BYTES;

/// Attribute IDs.
pub mod attribute {
    pub const NODE_INFO: u16 = 0x11;
    pub const SWITCH_INFO: u16 = 0x12;
    pub const PORT_INFO: u16 = 0x15;
    pub const LINEAR_FORWARDING: u16 = 0x19;
    pub const MULTICAST_FORWARDING: u16 = 0x1b;
    pub const MANAGER_INFO: u16 = 0x20;
}

/// Logical states of a port.
pub mod port_state {
    /// In a `Set`: stay as you are.
    pub const UNCHANGED: u8 = 0;
    pub const DOWN: u8 = 1;
    pub const INIT: u8 = 2;
    pub const ARMED: u8 = 3;
    pub const ACTIVE: u8 = 4;
}

/// States of a subnet manager.
pub mod manager_state {
    pub const NOT_ACTIVE: u8 = 0;
    pub const DISCOVERING: u8 = 1;
    pub const STANDBY: u8 = 2;
    pub const MASTER: u8 = 3;
}

/// The LID that every port accepts.
pub const PERMISSIVE_LID: u16 = 0xffff;

/// The first multicast LID.
pub const FIRST_MULTICAST_LID: u16 = 0xc000;

/// The LID of a port that has addressed itself for loopback, and also that of its "manager". The
/// agent shows it to nobody: opensm would keep it, and size every switch's table for it.
pub const LOOPBACK_LID: u16 = FIRST_MULTICAST_LID - 1;

/// A directed route lists this many ports; the first entry is unused.
pub const ROUTE_ENTRIES: usize = 64;

word! {
    /// A port's states and link speeds.
    PortStates: u32 {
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
}

word! {
    /// A port's MTU in use and its virtual lanes.
    PortLanes: u32 {
        #[bits(4)] pub neighbor_mtu: u8,
        #[bits(4)] pub manager_service_level: u8,
        #[bits(4)] pub lanes_supported: u8,
        #[bits(4)] pub init_type: u8,
        pub high_limit: u8,
        pub arbitration_high: u8,
    }
}

word! {
    /// A port's largest MTU and its lanes in use.
    PortLimits: u32 {
        pub arbitration_low: u8,
        #[bits(4)] pub init_type_reply: u8,
        #[bits(4)] pub mtu_supported: u8,
        #[bits(3)] pub stall_count: u8,
        #[bits(5)] pub head_of_queue_life: u8,
        #[bits(4)] pub operational_lanes: u8,
        #[bits(4)] pub enforcement: u8,
    }
}

word! {
    /// The manager's request to register again, and the subnet's timeout.
    PortTiming: u8 {
        pub reregister: bool,
        #[bits(2)] pub trap_suppression: u8,
        #[bits(5)] pub subnet_timeout: u8,
    }
}

word! {
    /// Link speeds from FDR up.
    ExtendedSpeeds: u32 {
        pub capabilities: u16,
        #[bits(4)] pub active: u8,
        #[bits(4)] pub supported: u8,
        #[bits(3)] __: u8,
        #[bits(5)] pub enabled: u8,
    }
}

word! {
    /// A manager's rank and state.
    PriorityState: u8 {
        #[bits(4)] pub priority: u8,
        #[bits(4)] pub state: u8,
    }
}

word! {
    /// How long a packet may stay in a switch, and whether a port has changed state.
    SwitchLife: u8 {
        #[bits(5)] pub lifetime: u8,
        /// Cleared by writing it back as set.
        pub port_changed: bool,
        #[bits(2)] pub lane_programming: u8,
    }
}

word! {
    /// The modifier that picks a block of the multicast forwarding table.
    MulticastBlock: u32 {
        /// Which sixteen ports the masks stand for.
        #[bits(4)] pub position: u8,
        #[bits(19)] __: u32,
        #[bits(9)] pub block: u16,
    }
}

layouts! {
    /// The body of both kinds of packet. When routed by LID, only the key and the data count.
    Smp[BODY_BYTES] {
        pub management_key: U64,
        pub directed_source_lid: U16,
        pub directed_destination_lid: U16,
        _reserved: [u8; 28],
        pub data: [u8; 64],
        pub initial_path: [u8; ROUTE_ENTRIES],
        pub return_path: [u8; ROUTE_ENTRIES],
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

    /// What a subnet manager says about itself.
    ManagerInfo[21] {
        pub guid: U64,
        pub key: U64,
        pub activity: U32,
        pub priority_state: PriorityState,
    }

    /// A switch's tables and defaults.
    SwitchInfo[20] {
        pub linear_capacity: U16,
        pub random_capacity: U16,
        pub multicast_capacity: U16,
        pub linear_top: U16,
        pub default_ports: [u8; 3],
        pub life: SwitchLife,
        pub lids_per_port: U16,
        pub partition_capacity: U16,
        pub capabilities: U16,
        pub multicast_top: U16,
    }

    /// The exit ports for 64 consecutive LIDs.
    LinearForwarding[64] {
        pub ports: [u8; 64],
    }

    /// Masks of exit ports for 32 consecutive multicast LIDs.
    MulticastForwarding[64] {
        pub masks: [U16; 32],
    }
}

impl NodeInfo {
    /// The `kind` of a host's card.
    pub const CHANNEL_ADAPTER: u8 = 1;
    /// The `kind` of a switch.
    pub const SWITCH: u8 = 2;
}

impl PortInfo {
    /// The capability "a subnet manager runs here".
    pub const IS_MANAGER: u32 = 1 << 1;
    /// The capability "`extended_speeds` is valid".
    pub const EXTENDED_SPEEDS: u32 = 1 << 14;
    /// The capability "understands `reregister`".
    pub const REREGISTRATION: u32 = 1 << 25;

    /// Takes away [`LOOPBACK_LID`], and says whether the port had it.
    pub fn clear_loopback_lid(&mut self) -> bool {
        let had = self.lid == LOOPBACK_LID && self.manager_lid == LOOPBACK_LID;
        if had {
            (self.lid, self.manager_lid) = (U16::ZERO, U16::ZERO);
        }
        had
    }
}

impl LinearForwarding {
    /// The entry of a LID that nobody has.
    pub const NO_PORT: u8 = 0xff;
}
