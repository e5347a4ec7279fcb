//! What a program lets the manager do, and what it can learn of it.

use core::fmt;

use bareverbs_mlx4::{Guid, Lid};

use super::fabric::ENDS_OF_A_CABLE;

/// The end ports and switches that one manager serves, its own port included.
const STATIONS: usize = 64;

/// How much the built-in subnet manager may configure from one port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum ManagerScope {
    /// Nothing: the port waits for another manager.
    #[default]
    Off,
    /// The port and the card at the far end of its cable. A switch is left alone.
    Cable,
    /// Up to 64 end ports and switches, for a fabric that is known to have no other manager.
    Fabric,
}

impl ManagerScope {
    /// How many stations it covers; None if no manager runs.
    pub(super) const fn stations(self) -> Option<usize> {
        match self {
            Self::Off => None,
            Self::Cable => Some(ENDS_OF_A_CABLE),
            Self::Fabric => Some(STATIONS),
        }
    }
}

/// Where a port's built-in subnet manager stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum ManagerState {
    /// None runs on this port, or the port has no InfiniBand link.
    Off,
    /// It is reading the fabric.
    Discovering,
    /// It runs the subnet.
    Master,
    /// Another bareverbs node runs the subnet, and this one takes over if that one goes.
    Standby,
    /// It writes nothing, for this reason. If it was the master and no other has come, it still
    /// answers the queries of the ports that it activated.
    Aside(Obstacle),
}

impl fmt::Display for ManagerState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the built-in subnet manager ")?;
        match self {
            Self::Off => f.write_str("is not running"),
            Self::Discovering => f.write_str("is reading the fabric"),
            Self::Master => f.write_str("runs the subnet"),
            Self::Standby => f.write_str("stands by for that of another bareverbs node"),
            Self::Aside(obstacle) => write!(f, "stands aside: {obstacle}"),
        }
    }
}

/// Why the built-in subnet manager writes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Obstacle {
    /// Its scope is [`ManagerScope::Cable`], and the cable leads to a switch or a router.
    #[error("the cable leads to a switch, and it may manage only a direct cable")]
    Switch,
    /// A port announces another kind of manager.
    #[error("another subnet manager runs on port {port}")]
    OtherManager {
        /// That port.
        port: Guid,
    },
    /// Another kind of manager, which may be away now, has configured a switch since it was
    /// powered on, or an end port since its link came up.
    #[error("another subnet manager, at LID {manager}, has configured this fabric")]
    Configured {
        /// Where that manager is or was.
        manager: Lid,
    },
    /// A port or a switch is protected by an M_Key.
    #[error("port {port} is protected by another subnet manager's M_Key")]
    Protected {
        /// That port, which may be the manager's own.
        port: Guid,
    },
    /// Part of the fabric could not be read, and another manager may be there.
    #[error(
        "no answer through port {port} of {behind}: what is there is busy, starting, or protected by an M_Key"
    )]
    NoAnswer {
        /// The switch or port that the silent station is cabled to.
        behind: Guid,
        /// The number of the port that leads to it.
        port: u8,
    },
    /// The fabric has more than 64 end ports and switches.
    #[error("the fabric has more than {STATIONS} end ports and switches")]
    TooLarge,
}
