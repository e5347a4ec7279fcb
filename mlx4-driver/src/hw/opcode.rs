//! Opcodes and statuses.

use core::fmt;

macro_rules! opcodes {
    ($($variant:ident = $code:literal $name:literal,)*) => {
        /// A firmware command. It is shown under the name that Mellanox and Linux give it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[cfg_attr(feature = "defmt", derive(defmt::Format))]
        #[non_exhaustive]
        pub enum Opcode {
            $(#[doc = concat!("`", $name, "`.")] $variant,)*
        }

        impl Opcode {
            /// The number that the card knows it by.
            #[must_use]
            pub const fn code(self) -> u16 {
                const CODES: &[u16] = &[$($code),*];
                CODES[self as usize]
            }
        }

        impl fmt::Display for Opcode {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                // One string costs far less than a table of them.
                let mut names = concat!($($name, " "),*).split_ascii_whitespace();
                f.write_str(names.nth(*self as usize).unwrap_or_default())
            }
        }
    };
}

opcodes! {
    QueryDevCap = 0x003 "QUERY_DEV_CAP",
    QueryFw = 0x004 "QUERY_FW",
    QueryAdapter = 0x006 "QUERY_ADAPTER",
    InitHca = 0x007 "INIT_HCA",
    CloseHca = 0x008 "CLOSE_HCA",
    InitPort = 0x009 "INIT_PORT",
    ClosePort = 0x00a "CLOSE_PORT",
    SetPort = 0x00c "SET_PORT",
    Sw2HwMpt = 0x00d "SW2HW_MPT",
    Hw2SwMpt = 0x00f "HW2SW_MPT",
    MapEq = 0x012 "MAP_EQ",
    Sw2HwEq = 0x013 "SW2HW_EQ",
    Hw2SwEq = 0x014 "HW2SW_EQ",
    Sw2HwCq = 0x016 "SW2HW_CQ",
    Hw2SwCq = 0x017 "HW2SW_CQ",
    Rst2InitQp = 0x019 "RST2INIT_QP",
    Init2RtrQp = 0x01a "INIT2RTR_QP",
    Rtr2RtsQp = 0x01b "RTR2RTS_QP",
    Rts2RtsQp = 0x01c "RTS2RTS_QP",
    SqErr2RtsQp = 0x01d "SQERR2RTS_QP",
    ToErrQp = 0x01e "2ERR_QP",
    Rts2SqdQp = 0x01f "RTS2SQD_QP",
    Sqd2RtsQp = 0x020 "SQD2RTS_QP",
    ToRstQp = 0x021 "2RST_QP",
    QueryQp = 0x022 "QUERY_QP",
    ConfSpecialQp = 0x023 "CONF_SPECIAL_QP",
    MadIfc = 0x024 "MAD_IFC",
    WriteMcg = 0x026 "WRITE_MCG",
    MgidHash = 0x027 "MGID_HASH",
    ModifyCq = 0x02c "MODIFY_CQ",
    Init2InitQp = 0x02d "INIT2INIT_QP",
    ModStatCfg = 0x034 "MOD_STAT_CFG",
    Sw2HwSrq = 0x035 "SW2HW_SRQ",
    Hw2SwSrq = 0x036 "HW2SW_SRQ",
    QuerySrq = 0x037 "QUERY_SRQ",
    ConfigDev = 0x03a "CONFIG_DEV",
    Sqd2SqdQp = 0x038 "SQD2SQD_QP",
    ArmSrq = 0x040 "ARM_SRQ",
    QueryPort = 0x043 "QUERY_PORT",
    SetVlanFilter = 0x047 "SET_VLAN_FLTR",
    SetMulticastFilter = 0x048 "SET_MCAST_FLTR",
    SensePort = 0x04d "SENSE_PORT",
    QueryFunc = 0x056 "QUERY_FUNC",
    GetOpReq = 0x059 "GET_OP_REQ",
    MadDemux = 0x203 "MAD_DEMUX",
    RunFw = 0xff6 "RUN_FW",
    UnmapIcm = 0xff9 "UNMAP_ICM",
    MapIcm = 0xffa "MAP_ICM",
    UnmapIcmAux = 0xffb "UNMAP_ICM_AUX",
    MapIcmAux = 0xffc "MAP_ICM_AUX",
    SetIcmSize = 0xffd "SET_ICM_SIZE",
    UnmapFa = 0xffe "UNMAP_FA",
    MapFa = 0xfff "MAP_FA",
}

/// The firmware's reason for refusing a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Status(pub(crate) u8);

impl Status {
    /// The request exceeds what the card can do.
    pub const EXCEEDS_LIMIT: Self = Self(0x08);
    /// A queue pair is not in the state that the command starts from.
    pub const BAD_QP_STATE: Self = Self(0x10);
    /// Windows are bound to a region.
    pub const WINDOWS_BOUND: Self = Self(0x21);
    /// A management datagram was discarded and gets no reply.
    pub const BAD_PACKET: Self = Self(0x30);
    /// A new size is too small for what is outstanding.
    pub const BAD_SIZE: Self = Self(0x40);

    /// The number that the card reported.
    #[must_use]
    pub const fn code(self) -> u8 {
        self.0
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let meaning = match self.0 {
            0x01 => "internal error",
            0x02 => "unsupported command",
            0x03 => "bad parameter",
            0x04 => "bad system state",
            0x05 => "reserved or unallocated resource",
            0x06 => "resource busy",
            0x08 => "limit exceeded",
            0x09 => "bad resource state",
            0x0a => "index out of range",
            0x0b => "corrupt firmware image",
            0x0c => "context memory error",
            0x10 => "bad queue pair state",
            0x20 => "bad segment",
            0x21 => "windows are bound to the region",
            0x30 => "bad management packet",
            0x40 => "bad size",
            _ => "unknown error",
        };
        write!(f, "{meaning} (status {:#04x})", self.0)
    }
}
