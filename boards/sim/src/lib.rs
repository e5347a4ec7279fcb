//! Simulated ConnectX cards and cables, for tests and for QEMU.

mod card;
mod counters;
mod engine;
mod host;
mod model;
mod rng;
mod violation;

pub use card::{Card, LinkLayer, Opcode, PortState, Status};
pub use counters::Counters;
pub use host::{DmaFault, HostMemory};
pub use model::{CardType, Model, Unknowns};
pub use violation::{Rule, Violation};
