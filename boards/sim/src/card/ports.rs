//! A card's ports, as their cables see them.

use std::time::Duration;

use crate::wire::Frame;
use crate::{Card, FlowControl, PortState};

impl Card {
    /// Whether the far end of `port`'s cable sees a signal, as it does once the driver opens it.
    pub fn port_is_open(&self, port: u8) -> bool {
        self.chip.signals(port)
    }

    /// The state of `port`, if the card has it.
    pub fn port_state(&self, port: u8) -> Option<PortState> {
        self.chip.port(port).map(|port| port.state)
    }

    /// The LID that a subnet manager gave `port`, if one has.
    pub fn port_lid(&self, port: u8) -> Option<u16> {
        Some(self.chip.port(port)?.lid).filter(|&lid| lid != 0)
    }

    /// The flow control of `port`, if the card has it and it is Ethernet.
    pub fn flow_control(&self, port: u8) -> Option<FlowControl> {
        self.chip.flow_control(port)
    }

    /// A frame from the cable of `port`.
    pub(crate) fn receive(&mut self, now: Duration, port: u8, frame: &Frame) {
        self.chip.now = self.chip.now.max(now);
        if self.chip.is_running() {
            self.engine.receive(&mut self.chip, port, frame);
        }
    }

    /// Takes the next frame for a cable, with its port.
    pub(crate) fn take_sent(&mut self) -> Option<(u8, Frame)> {
        self.engine.take_sent()
    }
}
