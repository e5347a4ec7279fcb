//! RDMA programs written once for every board.
//!
//! A board runs the [`selftest`] and answers [`ping`]s; [`task`] steps either without an executor.
//! [`copy`] and [`perf`] are the protocols of the `bareverbs` command's `send`, `recv` and `perf`.

#![no_std]

pub mod copy;
pub mod perf;
pub mod ping;
pub mod selftest;
pub mod task;
