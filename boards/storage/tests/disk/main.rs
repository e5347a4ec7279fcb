//! Both initiators against mock targets, on simulated cards.

mod access;
mod faults;
mod finding;
mod rig;
mod transfers;
