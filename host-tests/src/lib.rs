//! Tests and benchmarks of the whole stack on simulated cards.

pub mod bench;
pub mod crowd;
mod forward;

/// Compiles the README's example.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
pub mod soak;
