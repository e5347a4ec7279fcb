//! One card, as the host's bus and the cables see it.

pub(crate) mod agent;
mod capabilities;
mod chip;
mod command;
pub(crate) mod config;
mod end_port;
pub(crate) mod eq;
mod ethernet;
mod event;
mod faults;
mod firmware;
mod hca;
mod hcr;
pub(crate) mod icm;
mod loans;
pub(crate) mod multicast;
mod opcode;
pub(crate) mod port;
mod port_commands;
mod registers;
mod reset;
pub(crate) mod stores;
mod trace;

use std::any::Any;
use std::time::Duration;

pub(crate) use chip::Chip;
pub(crate) use command::{Command, Outcome};
pub(crate) use end_port::EndPort;
pub use ethernet::FlowControl;
pub use faults::Fault;
pub use opcode::{Opcode, Status};
pub use port::{LinkLayer, PortState};
pub use stores::Barrier;
pub use trace::TracedCommand;

use crate::engine::Engine;
use crate::{Counters, HostMemory, Model, Violation};

/// A simulated card. It does nothing by itself: the caller supplies bus accesses, packets and time.
pub struct Card {
    pub(crate) chip: Chip,
    pub(crate) engine: Engine,
    config: config::ConfigSpace,
    registers: registers::Registers,
    hcr: hcr::Hcr,
    reset: reset::ResetTimes,
    faults: faults::Faults,
}

impl Card {
    /// The sizes of BAR 0 (registers) and BAR 2 (doorbell and BlueFlame pages).
    pub const BAR_BYTES: [u64; 2] = [1 << 20, 8 << 20];

    /// A card just after power-on, with memory decoding and bus mastering off.
    pub fn new(model: Model, seed: u64, host: impl HostMemory) -> Self {
        let chip = Chip::new(model, seed, Box::new(host));
        Self {
            engine: Engine::default(),
            config: config::ConfigSpace::new(&chip.model),
            registers: Default::default(),
            hcr: Default::default(),
            reset: Default::default(),
            faults: Default::default(),
            chip,
        }
    }

    /// The host memory given to [`Self::new`], if it is an `H`.
    pub fn host_mut<H: HostMemory>(&mut self) -> Option<&mut H> {
        (&mut *self.chip.host as &mut dyn Any).downcast_mut()
    }

    /// Moves the card's clock to `now` and does all that is due. Accesses happen at this time.
    pub fn advance(&mut self, now: Duration) {
        self.chip.now = self.chip.now.max(now);
        self.advance_reset();
        self.advance_commands();
        self.chip.advance_links();
        if self.is_running() {
            self.engine.advance(&mut self.chip);
        }
    }

    /// Whether the engine may run: the HCA is open, firmware is healthy and DMA is allowed.
    pub(crate) fn is_running(&self) -> bool {
        self.chip.firmware.stage == firmware::Stage::Open
            && !self.chip.firmware.dead
            && self.chip.bus_master
    }

    /// When [`Self::advance`] next has work, if ever.
    pub fn next_deadline(&self) -> Option<Duration> {
        let commands = self
            .hcr
            .next_deadline()
            .filter(|_| !self.chip.firmware.dead);
        let engine = self
            .is_running()
            .then(|| self.engine.next_deadline(&self.chip))
            .flatten();
        let links = self.chip.ports.iter().map(port::Port::next_deadline);
        [self.reset.write_arrives, commands, engine]
            .into_iter()
            .chain(links)
            .flatten()
            .min()
    }

    /// The card's description.
    pub fn model(&self) -> &Model {
        &self.chip.model
    }

    /// What has crossed the bus so far.
    pub fn counters(&self) -> &Counters {
        &self.chip.counters
    }

    /// The rules that the driver has broken so far.
    pub fn violations(&self) -> &[Violation] {
        self.chip.violations.as_slice()
    }

    /// Takes the violations, leaving none.
    pub fn take_violations(&mut self) -> Vec<Violation> {
        self.chip.violations.take()
    }
}
