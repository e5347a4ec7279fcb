//! Queue sets, and every verb.

mod datagrams;
mod ethernet;
mod faults;
mod hostile;
mod lifetime;
mod model;
mod notices;
mod overflow;
mod overlapping;
mod raw;
mod refusals;
pub(crate) mod rig;
mod runs;
mod shared;
mod states;
mod verbs;
