//! A no_std, register-level driver for Mellanox ConnectX-2 and ConnectX-3 cards.

#![no_std]

mod id;

pub use id::{
    CqNumber, Gid, Guid, Lid, LocalKey, MacAddress, Mtu, PKey, ParseIdError, PortNumber, Psn, QKey,
    Qpn, RemoteKey, SrqNumber,
};
