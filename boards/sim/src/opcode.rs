//! Firmware command opcodes and statuses.

use std::fmt;

macro_rules! opcodes {
    ($($name:ident = $value:literal,)*) => {
        impl Opcode {
            $(#[doc = concat!("`", stringify!($name), "`.")]
            pub const $name: Self = Self($value);)*

            /// The usual name, if the simulator knows the command.
            pub fn name(self) -> Option<&'static str> {
                match self.0 {
                    $($value => Some(stringify!($name)),)*
                    _ => None,
                }
            }
        }
    };
}

/// The opcode of a firmware command.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Opcode(pub u16);

opcodes! {
    QUERY_DEV_CAP = 0x3, QUERY_FW = 0x4, QUERY_ADAPTER = 0x6, INIT_HCA = 0x7, CLOSE_HCA = 0x8,
    INIT_PORT = 0x9, CLOSE_PORT = 0xa, QUERY_HCA = 0xb, SET_PORT = 0xc,
    SW2HW_MPT = 0xd, QUERY_MPT = 0xe, HW2SW_MPT = 0xf, READ_MTT = 0x10, WRITE_MTT = 0x11,
    MAP_EQ = 0x12, SW2HW_EQ = 0x13, HW2SW_EQ = 0x14, QUERY_EQ = 0x15,
    SW2HW_CQ = 0x16, HW2SW_CQ = 0x17, QUERY_CQ = 0x18,
    RST2INIT_QP = 0x19, INIT2RTR_QP = 0x1a, RTR2RTS_QP = 0x1b, RTS2RTS_QP = 0x1c,
    SQERR2RTS_QP = 0x1d, TO_ERR_QP = 0x1e, RTS2SQD_QP = 0x1f, SQD2RTS_QP = 0x20, TO_RST_QP = 0x21,
    QUERY_QP = 0x22, CONF_SPECIAL_QP = 0x23, MAD_IFC = 0x24,
    READ_MCG = 0x25, WRITE_MCG = 0x26, MGID_HASH = 0x27,
    MODIFY_CQ = 0x2c, INIT2INIT_QP = 0x2d, SYNC_TPT = 0x2f, DIAG_RPRT = 0x30, NOP = 0x31,
    MOD_STAT_CFG = 0x34, SW2HW_SRQ = 0x35, HW2SW_SRQ = 0x36, QUERY_SRQ = 0x37, SQD2SQD_QP = 0x38,
    CONFIG_DEV = 0x3a, ACCESS_REG = 0x3b, ARM_SRQ = 0x40, QUERY_PORT = 0x43,
    SET_VLAN_FLTR = 0x47, SET_MCAST_FLTR = 0x48, DUMP_ETH_STATS = 0x49, SENSE_PORT = 0x4d,
    QUERY_IF_STAT = 0x54, QUERY_FUNC = 0x56, GET_OP_REQ = 0x59, SET_NODE = 0x5a,
    UPDATE_QP = 0x61, MAD_DEMUX = 0x203,
    RUN_FW = 0xff6, UNMAP_ICM = 0xff9, MAP_ICM = 0xffa, UNMAP_ICM_AUX = 0xffb,
    MAP_ICM_AUX = 0xffc, SET_ICM_SIZE = 0xffd, UNMAP_FA = 0xffe, MAP_FA = 0xfff,
}

impl fmt::Display for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => f.write_str(name),
            None => write!(f, "opcode {:#x}", self.0),
        }
    }
}

impl fmt::Debug for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The status byte that ends a firmware command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Status(pub u8);

impl Status {
    /// Success.
    pub const OK: Self = Self(0x00);
    /// Firmware failed inside, or on the bus.
    pub const INTERNAL_ERROR: Self = Self(0x01);
    /// The opcode or its modifier is not supported.
    pub const BAD_OPCODE: Self = Self(0x02);
    /// A parameter is out of range.
    pub const BAD_PARAMETER: Self = Self(0x03);
    /// Firmware is not in a state to take this command.
    pub const BAD_SYSTEM_STATE: Self = Self(0x04);
    /// The resource is reserved or not allocated.
    pub const BAD_RESOURCE: Self = Self(0x05);
    /// The resource is in use.
    pub const RESOURCE_BUSY: Self = Self(0x06);
    /// The request exceeds the card's limits.
    pub const EXCEEDS_LIMIT: Self = Self(0x08);
    /// The resource is in the wrong state or has the wrong owner.
    pub const BAD_RESOURCE_STATE: Self = Self(0x09);
    /// The index is out of range.
    pub const BAD_INDEX: Self = Self(0x0a);
    /// The context could not be reached in ICM.
    pub const ICM_ERROR: Self = Self(0x0c);
    /// The QP is not in the state that the transition starts from.
    pub const BAD_QP_STATE: Self = Self(0x10);
    /// A memory region's address or size is wrong.
    pub const BAD_SEGMENT: Self = Self(0x20);
    /// The region has windows bound to it.
    pub const REGION_BOUND: Self = Self(0x21);
    /// The management datagram is to be dropped.
    pub const BAD_PACKET: Self = Self(0x30);
    /// The CQ holds more entries than its new size, or the port has no room for that many VLs.
    pub const BAD_SIZE: Self = Self(0x40);
}
