//! One card, as the host's bus and the cables see it.

pub(crate) mod agent;
mod chip;
mod command;
pub(crate) mod eq;
pub(crate) mod icm;
pub(crate) mod multicast;
mod opcode;
pub(crate) mod port;

use std::any::Any;
use std::time::Duration;

pub(crate) use chip::Chip;
pub(crate) use command::{Command, Outcome};
pub use opcode::{Opcode, Status};
pub use port::{LinkLayer, PortState};

use crate::engine::Engine;
use crate::{Counters, HostMemory, Model, Violation};

/// A simulated card. It does nothing by itself: the caller supplies bus accesses, packets and time.
pub struct Card {
    pub(crate) chip: Chip,
    pub(crate) engine: Engine,
}

impl Card {
    /// The sizes of BAR 0 (registers) and BAR 2 (doorbell and BlueFlame pages).
    pub const BAR_BYTES: [u64; 2] = [1 << 20, 8 << 20];

    /// A card just after power-on, with memory decoding and bus mastering off.
    pub fn new(model: Model, seed: u64, host: impl HostMemory) -> Self {
        let chip = Chip::new(model, seed, Box::new(host));
        Self {
            engine: Engine::new(&chip),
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
        self.engine.advance(&mut self.chip);
    }

    /// Whether the engine may run: the HCA is open, firmware is healthy and the card is present.
    pub(crate) fn is_running(&self) -> bool {
        true
    }

    /// When [`Self::advance`] next has work, if ever.
    pub fn next_deadline(&self) -> Option<Duration> {
        self.engine.next_deadline(&self.chip)
    }

    /// Reads 1, 2 or 4 bytes of configuration space.
    pub fn config_read(&mut self, offset: u16, into: &mut [u8]) {
        let _ = (offset, into);
    }

    /// Writes 1, 2 or 4 bytes of configuration space.
    pub fn config_write(&mut self, offset: u16, data: &[u8]) {
        let _ = (offset, data);
    }

    /// One read of BAR 0 or 2, in bus byte order.
    pub fn bar_read(&mut self, bar: u8, offset: u64, into: &mut [u8]) {
        let _ = (bar, offset, into);
    }

    /// One write to BAR 0 or 2, in bus byte order.
    pub fn bar_write(&mut self, bar: u8, offset: u64, data: &[u8]) {
        let _ = (bar, offset, data);
    }

    /// A reset from outside, such as VFIO's: like power-on, but configuration space is kept.
    pub fn bus_reset(&mut self) {}

    /// Tells the card that the host has just withdrawn `len` bytes at `address` from DMA.
    pub fn host_unmapped(&mut self, address: u64, len: u64) {
        let _ = (address, len);
    }

    /// Takes the next MSI-X vector that has fired.
    pub fn take_interrupt(&mut self) -> Option<u16> {
        None
    }

    /// Whether the driver has opened `port`, so that the far end of its cable sees a signal.
    pub fn port_is_open(&self, port: u8) -> bool {
        let _ = port;
        false
    }

    /// Says whether a cable joins `port` to an open port. The link trains when both hold.
    pub fn set_carrier(&mut self, port: u8, present: bool) {
        let _ = (port, present);
    }

    /// The state of `port`, if the card has it.
    pub fn port_state(&self, port: u8) -> Option<PortState> {
        self.chip.port(port).map(|port| port.state)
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
