//! The driver on simulated cards. Every test also fails on any violation that a card records.

mod bring_up;
mod commands;
mod faults;
mod fixture;
mod ports;
