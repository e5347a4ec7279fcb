//! libibverbs through its C entry points. The process has one simulated card, which talks to itself.

#![cfg(target_os = "linux")]
#![allow(
    unsafe_op_in_unsafe_fn,
    clippy::undocumented_unsafe_blocks,
    reason = "each test is a C program"
)]

mod events;
mod memory;
mod process;
mod queues;
mod rig;
mod traffic;
