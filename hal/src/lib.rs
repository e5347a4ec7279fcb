//! What a platform supplies to the bareverbs RDMA stack.

#![no_std]

mod pci_address;

pub use pci_address::{ParsePciAddressError, PciAddress};
