//! The C interfaces of libibverbs and librdmacm, over a [`Node`](bareverbs::Node).
//!
//! The core is `no_std`, and needs an allocator. On Linux it opens the card that the environment
//! names and polls it from a thread of its own. Anywhere else the firmware hands it a card, and
//! calls that block do the polling.
//!
//! Each `extern` function is the one of that name in rdma-core's manual, and is safe to call as that
//! describes.
//!
//! | Module | Holds |
//! |---|---|
//! | [`verbs`], [`cm`] | The calls of the two libraries |
//! | `device` | The process's one card, and its lock |
//! | `events`, `call` | Queues behind file descriptors; what surrounds each call from C |
//! | `sys` | Locks, waiting and `errno`, from `linux` or `bare` |
//! | [`abi`], `card`, `error`, `lock` | C's types; any platform as one type; causes; a spin lock |

#![no_std]
#![allow(
    clippy::missing_safety_doc,
    reason = "the contracts are those of the C interfaces"
)]

extern crate alloc;
#[cfg(target_os = "linux")]
extern crate std;

#[macro_use]
pub mod abi;
mod call;
mod card;
pub mod cm;
mod device;
mod error;
mod events;
mod lock;
#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
#[cfg_attr(not(target_os = "linux"), path = "bare.rs")]
mod sys;
pub mod verbs;

pub use error::Error;
#[cfg(not(target_os = "linux"))]
pub use sys::{idle as poll, start};
