//! Tests and benchmarks of the whole stack on simulated cards.

pub mod bench;
pub mod crowd;
pub mod executor;
mod forward;
pub mod hostile;
pub mod soak;
