//! The `bareverbs` command, run as a user runs it.

mod owner;
#[cfg(target_os = "linux")]
mod sim;
