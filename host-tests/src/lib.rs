//! Tests and benchmarks of the whole stack on simulated cards.

pub mod bench;
pub mod crowd;
mod forward;
