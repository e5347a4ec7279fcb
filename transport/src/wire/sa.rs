//! Subnet administration (chapter 15).

use bareverbs_mlx4::{layouts, words};
use zerocopy::big_endian::{U16, U32, U64};

use super::BODY_BYTES;

/// Attribute IDs.
pub mod attribute {
    pub const CLASS_PORT_INFO: u16 = 0x01;
    pub const PATH_RECORD: u16 = 0x35;
    pub const MEMBER_RECORD: u16 = 0x38;
}

/// Statuses of this class.
pub mod status {
    pub const NO_RESOURCES: u16 = 0x0100;
    pub const INVALID_REQUEST: u16 = 0x0200;
    pub const NO_RECORDS: u16 = 0x0300;
    pub const INVALID_GID: u16 = 0x0500;
    pub const INSUFFICIENT_COMPONENTS: u16 = 0x0600;
}

/// Bits of the component mask that select on fields of a [`PathRecord`].
pub mod path_component {
    pub const SERVICE_ID: u64 = 0b11;
    pub const DESTINATION_GID: u64 = 1 << 2;
    pub const SOURCE_GID: u64 = 1 << 3;
    pub const DESTINATION_LID: u64 = 1 << 4;
    pub const SOURCE_LID: u64 = 1 << 5;
    pub const TRAFFIC_CLASS: u64 = 1 << 10;
    pub const REVERSIBLE: u64 = 1 << 11;
    pub const PATH_COUNT: u64 = 1 << 12;
    pub const PKEY: u64 = 1 << 13;
    pub const QOS_CLASS: u64 = 1 << 14;
}

/// Bits of the component mask that select on fields of a [`MemberRecord`].
pub mod member_component {
    pub const GROUP: u64 = 1 << 0;
    pub const PORT_GID: u64 = 1 << 1;
    pub const QKEY: u64 = 1 << 2;
    pub const MTU: u64 = 0b11 << 4;
    pub const TRAFFIC_CLASS: u64 = 1 << 6;
    pub const PKEY: u64 = 1 << 7;
    pub const RATE: u64 = 0b11 << 8;
    pub const SERVICE_LEVEL: u64 = 1 << 12;
    pub const FLOW_LABEL: u64 = 1 << 13;
    pub const HOP_LIMIT: u64 = 1 << 14;
    pub const JOIN_STATE: u64 = 1 << 16;
}

/// The join state of a member that sends and receives.
pub const FULL_MEMBER: u8 = 1;

words! {
    /// A value, and how a query compares with it.
    pub Selected: u8 {
        #[bits(2)] pub selector: u8,
        #[bits(6)] pub value: u8,
    }
}

impl Selected {
    /// Selects `value` and nothing else.
    pub const fn exactly(value: u8) -> Self {
        const EXACTLY: u8 = 2;
        Self::new().with_selector(EXACTLY).with_value(value & 0x3f)
    }
}

words! {
    /// The first word of the header for transfers of several packets.
    pub TransferControl: u32 {
        pub version: u8,
        pub kind: u8,
        #[bits(5)] pub response_time: u8,
        pub last: bool,
        pub first: bool,
        pub active: bool,
        pub status: u8,
    }
}

impl TransferControl {
    /// A data packet that is the whole transfer, with no promise about response times.
    pub const ONLY_SEGMENT: Self = Self::new()
        .with_version(1)
        .with_kind(1)
        .with_response_time(0x1f)
        .with_last(true)
        .with_first(true)
        .with_active(true);
}

words! {
    /// What a path's global route header holds.
    pub PathRouting: u32 {
        pub raw_traffic: bool,
        #[bits(3)] __: u8,
        #[bits(20)] pub flow_label: u32,
        pub hop_limit: u8,
    }

    /// A path's class and partition.
    pub PathSelection: u32 {
        pub traffic_class: u8,
        pub reversible: bool,
        #[bits(7)] pub path_count: u8,
        pub pkey: u16,
    }

    /// A path's service level and limits. The last two are [`Selected`].
    pub PathQuality: u32 {
        #[bits(12)] pub qos_class: u16,
        #[bits(4)] pub service_level: u8,
        #[bits(8)] pub mtu: Selected,
        #[bits(8)] pub rate: Selected,
    }

    /// How packets to a group are routed.
    pub GroupRouting: u32 {
        #[bits(4)] pub service_level: u8,
        #[bits(20)] pub flow_label: u32,
        pub hop_limit: u8,
    }

    /// How a port belongs to a group.
    pub Membership: u32 {
        #[bits(4)] pub scope: u8,
        #[bits(4)] pub join_state: u8,
        pub proxy: bool,
        #[bits(23)] __: u32,
    }

    /// The second capability mask, and how long an answer may take.
    pub ClassTiming: u32 {
        #[bits(27)] pub capabilities: u32,
        #[bits(5)] pub response_time: u8,
    }
}

layouts! {
    /// The body of every message of this class.
    Message[BODY_BYTES] {
        pub transfer: TransferControl,
        pub segment: U32,
        pub payload_length: U32,
        pub manager_key: U64,
        /// The size of a record, in eight-byte words.
        pub record_words: U16,
        _reserved: U16,
        pub components: U64,
        pub record: [u8; 200],
    }

    /// A way from one port to another.
    PathRecord[64] {
        pub service_id: U64,
        pub destination_gid: [u8; 16],
        pub source_gid: [u8; 16],
        pub destination_lid: U16,
        pub source_lid: U16,
        pub routing: PathRouting,
        pub selection: PathSelection,
        pub quality: PathQuality,
        pub packet_lifetime: Selected,
        pub preference: u8,
        _reserved: [u8; 6],
    }

    /// One port's membership of a multicast group.
    MemberRecord[52] {
        pub group: [u8; 16],
        pub port_gid: [u8; 16],
        pub qkey: U32,
        pub lid: U16,
        pub mtu: Selected,
        pub traffic_class: u8,
        pub pkey: U16,
        pub rate: Selected,
        pub packet_lifetime: Selected,
        pub routing: GroupRouting,
        pub membership: Membership,
    }

    /// What a class's manager can do.
    ClassPortInfo[72] {
        pub base_version: u8,
        pub class_version: u8,
        pub capabilities: U16,
        pub timing: ClassTiming,
        pub redirection: [u8; 32],
        pub trap_destination: [u8; 32],
    }
}

impl ClassPortInfo {
    /// The capability "supports datagram multicast".
    pub const MULTICAST: u16 = 1 << 9;
}

impl Message {
    /// The part of the administration header that a transfer's payload length counts.
    pub const COUNTED_HEADER_BYTES: usize = 20;
}
