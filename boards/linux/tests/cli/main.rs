//! The `bareverbs` command, run as a user runs it.

mod demo;
mod owner;
#[cfg(target_os = "linux")]
mod sim;
