//! RDMA programs written once for every board.

#![no_std]

pub mod copy;
