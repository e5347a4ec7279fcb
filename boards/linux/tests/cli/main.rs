//! The `bareverbs` command, run as a user runs it.

mod demo;
#[cfg(target_os = "linux")]
mod fabric;
#[cfg(target_os = "linux")]
mod files;
mod logging;
mod owner;
#[cfg(target_os = "linux")]
mod run;
#[cfg(target_os = "linux")]
mod sim;
