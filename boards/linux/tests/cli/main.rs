//! The `bareverbs` command, run as a user runs it.

#[cfg(target_os = "linux")]
mod sim;
