//! Simulated ConnectX cards and cables, for tests and for QEMU.
//!
//! A [`Simulation`] holds cards that see only what silicon sees (configuration space, registers and
//! DMA) and exchange real packets over cables. Each gives the unmodified driver a
//! [`SimPlatform`]. Time is virtual and every random choice follows from a seed, so a failing test
//! replays exactly. Where silicon would fail silently, a card records a [`Violation`].
//!
//! ```
//! use bareverbs_sim::{CardType, Faults, Simulation};
//!
//! let sim = Simulation::new(7);
//! let (a, b) = (sim.add_card(CardType::ConnectX3), sim.add_card(CardType::ConnectX3));
//! let cable = sim.connect(&a, &b);
//! cable.set_faults(Faults::none().loss(0.02));
//!
//! // Start the driver on each; its blocking calls move the clock.
//! let platforms = [a.platform(), b.platform()];
//! ```

mod card;
mod counters;
mod engine;
mod fabric;
mod host;
mod layout;
mod model;
mod rng;
#[cfg(target_os = "linux")]
pub mod server;
mod simulation;
mod violation;
pub mod wire;

pub use card::{Card, Fault, LinkLayer, Opcode, PortState, Status, TracedCommand};
pub use counters::Counters;
pub use engine::Barrier;
pub use fabric::{CableId, Direction, Fabric, Faults, NodeId, Plug, Traffic};
pub use host::{DmaFault, HostMemory};
pub use model::{CardType, Model, Unknowns};
pub use simulation::{
    Breach, Cable, Host, MemoryUse, SimBar, SimBus, SimCard, SimPlatform, Simulation,
};
pub use violation::{Rule, Violation};
