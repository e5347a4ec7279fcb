//! The driver on simulated cards. Every test also fails on any violation that a card records.

mod bring_up;
mod commands;
mod faults;
mod fixture;
mod ethernet;
mod identifiers;
mod multicast;
mod ports;
mod retirement;
