//! RDMA without an operating system's RDMA stack.

#![no_std]

mod cm;
mod random;
mod route;
mod sa;
mod subnet;
#[doc(hidden)]
pub mod wire;
