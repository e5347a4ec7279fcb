//! Simulated ConnectX cards and cables, for testing RDMA code with no hardware.
//!
//! A [`Simulation`] holds cards that see only what silicon sees (configuration space, registers and
//! DMA) and exchange real packets over cables. Each gives the unmodified driver a
//! [`SimPlatform`]. Time is virtual and every random choice follows from a seed, so a failing test
//! replays exactly. Where silicon would fail silently, a card records a [`Violation`], and dropping
//! the simulation then fails the test.
//!
//! ```
//! use bareverbs_hal::Platform;
//! use bareverbs_sim::{CardType, Fault, Faults, Simulation};
//!
//! // The code under test takes any platform, so it also runs on a real card.
//! fn vendor(mut card: impl Platform) -> u16 {
//!     card.read_config(0).unwrap() as u16
//! }
//!
//! let sim = Simulation::new(7);
//! let (a, b) = (sim.add_card(CardType::ConnectX3), sim.add_card(CardType::ConnectX3));
//! sim.connect(&a, &b).set_faults(Faults::none().loss(0.02));
//! b.inject(Fault::Vanish);
//!
//! let vendors = sim.run_both(|| vendor(a.platform()), || vendor(b.platform()));
//! assert_eq!(vendors, (0x15b3, 0xffff));
//! assert!(a.memory_in_use().is_empty());
//! ```
//!
//! | To | See |
//! |---|---|
//! | Build a fabric and move its clock | [`Simulation`] |
//! | Break a card or its host, and count what it did | [`SimCard`], [`Fault`] |
//! | Break a cable, or read and forge its packets | [`Cable`], [`Faults`], [`wire`] |
//! | Choose another card or machine | [`Model`], [`Host`] |
//! | Run cards in real time, in one process or in many | `Simulation::real_time`, `Member` |
//! | Repeat what a real card did | [`Report`] |

mod card;
mod chip;
mod counters;
mod engine;
mod fabric;
mod host;
mod layout;
mod link;
#[cfg(target_os = "linux")]
mod member;
mod model;
mod opcode;
mod profile;
mod report;
mod rng;
mod simulation;
mod violation;
pub mod wire;

pub use card::Fault;
pub use chip::{FlowControl, TracedCommand};
pub use counters::Counters;
pub use fabric::{Direction, Faults, Plug, Traffic};
pub use link::{LinkLayer, PortState};
#[cfg(target_os = "linux")]
pub use member::{Member, MemberOptions, Peer, PortClaim};
pub use model::{Model, PortMode, Unknowns};
pub use opcode::{Opcode, Status};
pub use profile::CardType;
pub use report::{Report, ReportError};
pub use simulation::{
    Breach, Cable, Host, MemoryUse, SimBar, SimBus, SimCard, SimPlatform, Simulation, Switch,
};
pub use violation::{Rule, Violation};

// The rest serves the `bareverbs` command and this repository's tests, and may change in any
// release.
#[cfg(target_os = "linux")]
#[doc(hidden)]
pub mod server;

#[doc(hidden)]
pub use {
    card::Card,
    chip::Barrier,
    fabric::{CableId, Fabric, NodeId},
    host::{DmaFault, HostMemory},
    simulation::Undisturbed,
};
