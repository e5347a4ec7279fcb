//! The driver on simulated cards. Every test also fails on any violation that a card records.

mod bring_up;
mod commands;
mod ethernet;
mod faults;
mod fixture;
mod identifiers;
mod multicast;
mod ports;
mod retirement;
mod queues;
