//! RDMA without an operating system's RDMA stack.
//!
//! A [`Node`] is one card with everything that makes it a member of a fabric. It listens,
//! connects and accepts; a [`Connection`] then moves [`Buffer`]s, each of which belongs to the card
//! from its post to its [`Completion`].
//!
//! ```no_run
//! use core::time::Duration;
//! use bareverbs::{Config, Error, Node, Options, Platform};
//!
//! fn hello(platform: impl Platform) -> Result<(), Error> {
//!     let timeout = Duration::from_secs(30);
//!     let mut node = Node::start(platform, &Config::new())?;
//!     node.wait_active(timeout)?;
//!
//!     let mut connection = node.open(&Options::new())?;
//!     connection.receive(node.buffer(4096)?)?;
//!     node.connect(&connection, "service:7471@fe80::2:c903:0:1".parse()?, b"")?;
//!     node.wait_connected(&connection, timeout)?;
//!     connection.send(b"hello")?;
//!     connection.wait(&mut node, timeout)?;
//!     node.shutdown()
//! }
//! ```
//!
//! Only [`Node::shutdown`] and the methods called `wait…` block, and all they do is call
//! [`Node::poll`] until a deadline. Everything else returns at once. [`asynch`] has futures.
//!
//! The card's other verbs are in [`driver`], and reached through [`Node::device_mut`]. What a
//! machine must supply is in [`hal`]. A card comes from `hal::vfio::Vfio` in a Linux process, from
//! [`hal::bare_metal`] in firmware, and from the crate `bareverbs-sim` in tests.
//!
//! | Feature | Adds | Default |
//! |---|---|---|
//! | `ipoib` | IP addresses and multicast groups on InfiniBand ports | Yes |
//! | `ipv6` | IPv6 addresses, beside IPv4 ones | Yes |
//! | `roce` | Ethernet ports | Yes |
//! | `srq` | Shared receive queues, and XRC | Yes |
//! | `subnet-manager` | A small subnet manager | Yes |
//! | `vfio` | `hal::vfio`, the platform for a Linux process | |
//! | `verbs-cm` | `verbs_cm`, which connects queue pairs that the program owns | |
//! | `tokio` | The module `tokio`, on Linux | |
//! | `smoltcp-014` | An Ethernet port as a device of smoltcp 0.14 | |
//! | `log` | Logs, through `log` | |
//! | `defmt` | Logs, through `defmt`, and `defmt::Format` for identifiers and errors | |
//!
//! Later releases keep all that is documented here. Other features, and items that the
//! documentation hides, serve the sibling crates and may change, as may the size and layout of
//! any type.

#![no_std]
#![forbid(unsafe_code)]

#[macro_use(log)]
extern crate bareverbs_mlx4 as _;
#[cfg(all(feature = "tokio", target_os = "linux"))]
extern crate std;

mod address;
pub mod asynch;
mod channel;
mod cm;
mod config;
mod connection;
mod error;
mod event;
#[cfg(any(test, fuzzing))]
#[path = "../fuzz/mod.rs"]
mod fuzz;
mod id;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals;
mod list;
pub mod loopback;
#[cfg(feature = "ip")]
mod net;
mod node;
mod options;
mod path;
mod random;
mod report;
mod sa;
mod subnet;
#[cfg(all(feature = "tokio", target_os = "linux"))]
pub mod tokio;
#[cfg_attr(
    not(feature = "internals"),
    allow(dead_code, unreachable_pub, unused_imports)
)]
#[allow(missing_docs)]
mod wire;

pub use bareverbs_hal as hal;
pub use bareverbs_hal::{Instant, Notifier, Platform};
pub use bareverbs_mlx4 as driver;
pub use bareverbs_mlx4::queue::{
    Completion, Destination, Failure, GRH_LEN, PostError, QueueSet, Request, Sender, SetOptions,
    Wake,
};
#[cfg(feature = "srq")]
pub use bareverbs_mlx4::queue::{Srq, SrqOptions, XrcDomain};
pub use bareverbs_mlx4::{
    Access, Buffer, Error as DeviceError, Exposed, Gid, MemoryError, Mtu, PKey, Pd, Pending,
    PortNumber, PortState, PortStatus, Profile, QKey, ReadOnly, Refused, RemoteSlice, RoceVersion,
};
pub use {embedded_io, embedded_io_async};

pub use address::{Address, ParseAddressError};
pub use channel::{Channel, ChannelOptions, Received};
pub use cm::{CmMessage, Error as CmError, PortSpace, RejectReason, ServiceId, Stage, Transport};
pub use config::Config;
pub use connection::Connection;
pub use error::{ChannelError, Closed, Error, Silence};
pub use event::{ConnectionState, Event, NodeState};
pub use id::{ConnectionId, Listener};
#[cfg(feature = "ip")]
pub use net::{Error as IpError, Group, IpAddress, ParseIpAddressError};
#[cfg(feature = "verbs-cm")]
pub use node::verbs_cm;
pub use node::{Agreed, Incoming, Node, POLL_INTERVAL};
pub use options::Options;
pub use report::{Record, Report};
pub use sa::Error as SaError;
#[cfg(feature = "smoltcp-014")]
pub use smoltcp as smoltcp_014;
#[cfg(feature = "subnet-manager")]
pub use subnet::{ManagerScope, ManagerState, Obstacle};
