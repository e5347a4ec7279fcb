//! What a platform supplies to the bareverbs RDMA stack.
//!
//! A port implements [`Platform`]: configuration space, register windows ([`Bar`]), memory the
//! card can reach ([`DmaBlock`]), the ordering and cache rules of that memory ([`Bus`]), memory
//! the card must not reach ([`TableMemory`]), time and entropy. [`Mmio`] and [`CoherentBus`] are
//! ready-made parts for the common case.
//!
//! Two platforms are ready: [`bare_metal`] for firmware, and `vfio`, behind the feature of that
//! name, for a Linux process.
//!
//! Items that the documentation hides serve the sibling crates, and may change in any release.

#![no_std]

#[cfg(feature = "std")]
extern crate std;

mod arena;
mod backlog;
mod bar;
pub mod bare_metal;
#[doc(hidden)]
pub mod barrier;
mod bus;
mod coherent;
mod dma;
mod error;
mod fifo;
mod list_id;
mod mmio;
mod notifier;
mod pci_address;
mod pci_config;
mod platform;
mod shared;
mod table;
mod time;
#[cfg(all(feature = "vfio", target_os = "linux"))]
pub mod vfio;

pub use arena::{DmaArena, TableArena};
pub use backlog::Backlog;
pub use bar::{Bar, BarIndex, BarUse};
pub use bus::{Bus, CoherentBus};
pub use coherent::Coherent;
pub use dma::{BusAddress, DmaAccess, DmaBlock, DmaKind, Pinned};
pub use error::Error;
pub use fifo::Fifo;
pub use list_id::ListId;
pub use mmio::Mmio;
#[cfg(all(feature = "std", target_os = "linux"))]
pub use notifier::EventFd;
pub use notifier::{Flag, Notifier, Notify};
pub use pci_address::{ParsePciAddressError, PciAddress};
pub use pci_config::find_express;
pub use platform::Platform;
pub use shared::{Shared, Vacant};
#[cfg(feature = "std")]
pub use table::Heap;
pub use table::{OutOfTableMemory, Table, TableBlock, TableMemory, TableOwner};
pub use time::Instant;

/// The page that CPU and bus addresses always agree within, whatever the host's page size.
const PAGE: usize = 4096;
