//! The `bareverbs` command, run as a user runs it.

mod owner;
mod demo;
#[cfg(target_os = "linux")]
mod sim;
