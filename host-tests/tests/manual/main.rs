//! The Rust blocks of the README and of `docs/`, run as they are printed. A module is a page.

// A page may name a result that it has no room to use.
#![allow(unused_variables, unused_mut)]

mod asynch;
mod channel;
mod connections;
mod fabrics;
mod memory;
mod porting;
mod readme;
mod reliability;
mod report;
mod rig;
#[cfg(target_os = "linux")]
mod sleeping;
mod storage;
mod subnet_manager;
mod testing;
mod troubleshooting;
mod verbs;
