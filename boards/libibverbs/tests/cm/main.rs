//! librdmacm's calls, between processes on a simulated fabric.

#![cfg(target_os = "linux")]
#![allow(clippy::undocumented_unsafe_blocks, reason = "these are C programs")]

mod channels;
mod connections;
mod datagrams;
mod header;
mod members;
mod ports;
mod support;
