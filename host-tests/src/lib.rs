//! Tests and benchmarks of the whole stack on simulated cards.

pub mod bench;
pub mod crowd;
mod forward;
pub mod hostile;
pub mod soak;
