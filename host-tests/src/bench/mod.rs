//! The work whose instructions are counted, on any platform. `lab/guest/verbs_bench.c` does the
//! same with libibverbs.
//!
//! Callgrind counts inside the functions named `measured_*`, each of which makes one call of the
//! driver with arguments that it has to load, as libibverbs loads a work request.

mod measured;
mod rig;
mod work;

pub use rig::{Harness, Rig};
pub use work::{Api, REQUESTS};
