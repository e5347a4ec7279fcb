//! What a platform supplies to the bareverbs RDMA stack.
//!
//! A port implements [`Platform`]: configuration space, register windows ([`Bar`]), memory the
//! card can reach ([`DmaBlock`]), the ordering and cache rules of that memory ([`Bus`]), memory
//! the card must not reach ([`TableMemory`]), time and entropy. [`Mmio`] and [`CoherentBus`] are
//! ready-made parts for the common case.

#![no_std]

#[cfg(feature = "std")]
extern crate std;

mod bar;
pub mod barrier;
mod bus;
mod coherent;
mod dma;
mod error;
mod mmio;
mod pci_address;
mod platform;
mod shared;
mod table;
mod time;

pub use bar::{Bar, BarIndex, BarUse};
pub use bus::{Bus, CoherentBus};
pub use coherent::Coherent;
pub use dma::{BusAddress, DmaAccess, DmaBlock, DmaKind, Pinned};
pub use error::Error;
pub use mmio::Mmio;
pub use pci_address::{ParsePciAddressError, PciAddress};
pub use platform::Platform;
pub use shared::Shared;
#[cfg(feature = "std")]
pub use table::Heap;
pub use table::{Table, TableBlock, TableMemory, TableOwner};
pub use time::Instant;
