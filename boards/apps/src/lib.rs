//! RDMA programs written once for every board.

#![no_std]

pub mod copy;
pub mod perf;
pub mod ping;
pub mod selftest;
pub mod task;
