//! Tests and benchmarks of the whole stack on simulated cards.
