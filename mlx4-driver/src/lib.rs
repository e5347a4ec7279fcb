//! A no_std, register-level driver for Mellanox ConnectX-2 and ConnectX-3 cards.
//!
//! Programs reach it as `bareverbs::driver`. A [`Device`] runs firmware commands, registers memory
//! and makes [`queue`]s; a `bareverbs::Node` owns one, and brings its ports up.
//!
//! Items that the documentation hides serve the sibling crates, and may change in any release.

#![no_std]

#[cfg(test)]
extern crate std;

#[macro_use]
mod macros;

mod capabilities;
mod command;
mod device;
mod error;
mod event;
mod firmware;
mod icm;
mod id;
mod memory;
mod multicast;
mod port;
mod profile;
pub mod queue;
mod registers;
#[cfg(test)]
mod testing;

pub use capabilities::{Capabilities, Feature, FirmwareVersion, Model};
pub use command::{Opcode, Pending, Provisional, Status};
pub use device::{CardMemory, Device, State, Usage};
pub use error::{Error, ResourceKind, Stage};
pub use event::{Event, PortEvent, QpEvent};
pub use id::{
    CqNumber, Gid, Guid, Lid, LocalKey, MacAddress, Mtu, PKey, ParseIdError, PortNumber, Psn, QKey,
    Qpn, RemoteKey, SrqNumber,
};
pub use memory::{
    Access, Buffer, Chunks, Exposed, FastRegion, MemoryError, PageList, Pd, ReadOnly, Refused,
    Region, RemoteSlice, Window, WindowKind,
};
pub use port::RoceVersion;
#[cfg(feature = "roce")]
pub use port::{FIRST_VLAN_INDEX, MAX_GIDS};
pub use port::{
    LinkLayer, MAD_BYTES, MadOrigin, PortCapabilities, PortErrors, PortState, PortStatus,
    PortTraffic,
};
pub use profile::Profile;
