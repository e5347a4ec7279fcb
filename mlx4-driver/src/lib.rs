//! A no_std, register-level driver for Mellanox ConnectX-2 and ConnectX-3 cards.
//!
//! Programs reach it as `bareverbs::driver`. A [`Device`] runs firmware commands, registers memory
//! and makes [`queue`]s. A `bareverbs::Node` owns one and brings its ports up; without a node:
//!
//! ```
//! use bareverbs_hal::Platform;
//! use bareverbs_mlx4::{Device, Error, PortNumber, Profile};
//!
//! fn link_up<P: Platform>(platform: P) -> Result<Device<P>, Error> {
//!     let mut device = Device::open(platform, &Profile::new())?;
//!     let opening = device.open_port(PortNumber::One)?;
//!     device.wait(opening)?;
//!     Ok(device)
//! }
//! ```
//!
//! An InfiniBand port then needs its subnet manager answered: see [`Device::open_management`].
//!
//! # Layers
//!
//! Each module uses only those in the rows below it.
//!
//! | Module | Holds |
//! |---|---|
//! | `device` | The public calls: check the arguments, queue operations, return a [`Pending`] |
//! | `control` | The one task that talks to the firmware: reset, bring-up, queued operations, tear-down |
//! | `hca` | A card's state: its tables, the operation queue, and making and changing its queues |
//! | `queue`, `event` | The safe layer: sets, requests and who owns a buffer meanwhile; the EQ |
//! | `verbs` | CQs, QPs and SRQs as the card has them: contexts, transitions, rings, post and poll |
//! | `memory`, `port` | Buffers, regions and windows; a port's state, and its agent in the firmware |
//! | `owned` | Handles that may be dropped on any core |
//! | `firmware`, `mad`, `icm`, `mcg` | Layouts for bring-up and management; context memory, MTTs and numbers; the multicast table |
//! | `cmd`, `profile`, `capabilities` | The command register; what is asked of a card, and what it offers |
//! | `error`, `hw`, `id` | Causes; the card's codes and registers; typed numbers and addresses |

#![no_std]

#[cfg(test)]
extern crate std;

#[macro_use]
mod macros;

mod capabilities;
mod cmd;
mod control;
mod device;
mod error;
mod event;
mod firmware;
mod hca;
mod hw;
mod icm;
mod id;
pub mod mad;
mod mcg;
mod memory;
mod owned;
mod port;
mod profile;
pub mod queue;
#[cfg(test)]
mod testing;
pub mod verbs;

pub use capabilities::{Capabilities, FirmwareVersion, Model};
pub use device::{CardMemory, Device, State, Usage};
#[cfg(feature = "roce")]
pub use device::{FIRST_VLAN_INDEX, MAX_GIDS};
pub use error::{Error, MemoryError, Refused, ResourceKind, Stage};
pub use event::Event;
pub use hca::{Activity, Observer, Pending, Provisional};
pub use hw::{Access, Feature, Opcode, Status};
pub use id::{
    CqNumber, Gid, Guid, Lid, LinkLayer, LocalKey, MacAddress, Mtu, PKey, ParseIdError, PortNumber,
    Psn, QKey, Qpn, RemoteKey, RoceVersion, SrqNumber,
};
pub use memory::{
    Buffer, Chunks, Exposed, FastRegion, PageList, Pd, ReadOnly, Region, RemoteSlice, Window,
    WindowKind,
};
pub use port::{
    MAD_BYTES, MadOrigin, PortCapabilities, PortErrors, PortEvent, PortState, PortStatus,
    PortTraffic,
};
pub use profile::Profile;
pub use verbs::event::QpEvent;
