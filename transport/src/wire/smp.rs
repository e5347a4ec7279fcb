//! Subnet-management packets (chapter 14).

use bareverbs_mlx4::{layouts, words};
use zerocopy::big_endian::{U16, U32, U64};

pub use bareverbs_mlx4::mad::{NodeInfo, PortInfo, attribute};

use super::BODY_BYTES;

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

words! {
    /// A manager's rank and state.
    pub PriorityState: u8 {
        #[bits(4)] pub priority: u8,
        #[bits(4)] pub state: u8,
    }

    /// How long a packet may stay in a switch, and whether a port has changed state.
    pub SwitchLife: u8 {
        #[bits(5)] pub lifetime: u8,
        /// Cleared by writing it back as set.
        pub port_changed: bool,
        #[bits(2)] pub lane_programming: u8,
    }

    /// The modifier that picks a block of the multicast forwarding table.
    pub MulticastBlock: u32 {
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

/// Takes [`LOOPBACK_LID`] away from a port, and says whether it had it.
pub fn clear_loopback_lid(info: &mut PortInfo) -> bool {
    let had = info.lid == LOOPBACK_LID && info.manager_lid == LOOPBACK_LID;
    if had {
        (info.lid, info.manager_lid) = (U16::ZERO, U16::ZERO);
    }
    had
}

impl LinearForwarding {
    /// The entry of a LID that nobody has.
    pub const NO_PORT: u8 = 0xff;
}
