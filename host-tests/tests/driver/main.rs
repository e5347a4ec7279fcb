//! The driver on simulated cards. Every test also fails on any violation that a card records.

mod bring_up;
mod commands;
mod ethernet;
mod faults;
mod fixture;
mod identifiers;
mod link_layers;
mod memory;
mod multicast;
mod ports;
mod queues;
mod required;
mod reset;
mod retirement;
