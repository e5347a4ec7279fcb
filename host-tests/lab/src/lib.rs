//! The lab: stock Linux and firmware images under QEMU, on simulated cards.
//!
//! A scenario is a function in `src/scenarios` that takes a [`Lab`], starts a [`Sim`] and some
//! [`Guest`]s or [`Machine`]s, and runs commands in them. Every wait has a deadline. A kernel
//! warning, an error of opensm's, a simulator violation or a process that dies fails the scenario without its asking.

mod build;
mod capture;
mod firmware;
mod guest;
mod hex;
mod instructions;
mod job;
mod kernel_log;
mod lab;
mod machine;
mod opensm_log;
mod process;
mod provision;
mod runner;
mod scenarios;
mod sim;

pub use build::Build;
pub use capture::Capture;
pub use guest::{Guest, GuestBuilder};
pub use job::{Job, Outcome};
pub use lab::{Lab, Part};
pub use machine::{Arch, Machine, MachineBuilder};
pub use process::output_of;
pub use runner::main;
pub use sim::{Card, Counters, Sim, SimBuilder, Slot};
