//! The kinds of link.

use core::fmt;

/// What a port speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum LinkLayer {
    /// InfiniBand.
    InfiniBand,
    /// Ethernet, and RoCE on top of it.
    Ethernet,
}

impl fmt::Display for LinkLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::InfiniBand => "InfiniBand",
            Self::Ethernet => "Ethernet",
        })
    }
}

/// How RDMA packets are framed on Ethernet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum RoceVersion {
    /// With an InfiniBand route header, which routers do not forward.
    V1,
    /// In UDP over IPv4 or IPv6. Only a ConnectX-3 Pro has it.
    V2,
}
