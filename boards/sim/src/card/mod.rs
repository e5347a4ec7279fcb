//! One card, as the host's bus and the cables see it: registers in front of a chip and its engine.

pub(crate) mod config;
mod end_port;
mod faults;
mod hcr;
mod memory;
mod ports;
mod registers;
mod reset;

use std::time::Duration;

pub(crate) use end_port::EndPort;
pub use faults::Fault;

use crate::chip::Chip;
use crate::chip::port::Port;
use crate::engine::Engine;
use crate::{Counters, HostMemory, Model, TracedCommand, Violation};

/// A simulated card. It does nothing by itself: the caller supplies bus accesses, packets and time.
pub struct Card {
    pub(crate) chip: Chip,
    engine: Engine,
    config: config::ConfigSpace,
    registers: registers::Registers,
    hcr: hcr::Hcr,
    reset: reset::ResetTimes,
    faults: faults::Faults,
}

impl Card {
    /// A card just after power-on, with memory decoding and bus mastering off.
    pub fn new(model: Model, seed: u64, host: impl HostMemory) -> Self {
        let chip = Chip::new(model, seed, Box::new(host));
        Self {
            engine: Engine::default(),
            config: config::ConfigSpace::new(&chip.model),
            registers: registers::Registers::new(&chip.model),
            hcr: Default::default(),
            reset: Default::default(),
            faults: Default::default(),
            chip,
        }
    }

    /// Moves the card's clock to `now` and does all that is due. Accesses happen at this time.
    pub fn advance(&mut self, now: Duration) {
        self.chip.now = self.chip.now.max(now);
        self.advance_reset();
        self.advance_commands();
        self.chip.advance_links();
        self.chip.advance_requests();
        if self.chip.is_running() {
            self.engine.advance(&mut self.chip);
        }
    }

    /// When [`Self::advance`] next has work, if ever.
    pub fn next_deadline(&self) -> Option<Duration> {
        let commands = self
            .hcr
            .next_deadline(self.chip.profile.max_commands())
            .filter(|_| !self.chip.firmware.dead);
        let engine = self
            .chip
            .is_running()
            .then(|| self.engine.next_deadline(&self.chip))
            .flatten();
        let links = self.chip.ports.iter().map(Port::next_deadline);
        let requests = self.chip.requests.next_deadline();
        [self.reset.write_arrives, commands, engine, requests]
            .into_iter()
            .chain(links)
            .flatten()
            .min()
    }

    /// When the next timer of a QP or CQ runs out.
    #[cfg(target_os = "linux")]
    pub(crate) fn next_timer(&self) -> Option<Duration> {
        self.engine.next_timer()
    }

    /// Takes the next MSI-X vector that has fired.
    pub fn take_interrupt(&mut self) -> Option<u16> {
        self.chip.take_interrupt()
    }

    /// Starts recording firmware commands, for [`Self::take_trace`].
    pub fn trace_commands(&mut self) {
        self.chip.trace.enable();
    }

    /// Takes the commands recorded since the last call.
    pub fn take_trace(&mut self) -> Vec<TracedCommand> {
        self.chip.trace.take()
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
