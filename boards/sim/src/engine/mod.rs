//! Queues, memory keys and the transport.

use std::time::Duration;

use crate::card::{Chip, Command, Outcome, Status};

pub(crate) struct Engine {}

impl Engine {
    /// An engine that owns nothing.
    pub(crate) fn new(_chip: &Chip) -> Self {
        Self {}
    }

    /// Forgets every context, at a reset or `CLOSE_HCA`.
    pub(crate) fn reset(&mut self, _chip: &mut Chip) {}

    /// Runs a command that firmware itself does not know. Called only while the HCA is open.
    pub(crate) fn command(&mut self, _chip: &mut Chip, _command: &Command) -> Outcome {
        Err(Status::BAD_OPCODE)
    }

    /// A write at `offset` within UAR page `uar`, which is not one of the EQ doorbell pages.
    pub(crate) fn doorbell(&mut self, _chip: &mut Chip, _uar: u32, _offset: u32, _data: &[u8]) {}

    /// A write at `offset` within the BlueFlame page of UAR `uar`.
    pub(crate) fn blueflame(&mut self, _chip: &mut Chip, _uar: u32, _offset: u32, _data: &[u8]) {}

    /// Does the work that is due at `chip.now`. Called only while the HCA is open and healthy.
    pub(crate) fn advance(&mut self, _chip: &mut Chip) {}

    pub(crate) fn next_deadline(&self, _chip: &Chip) -> Option<Duration> {
        None
    }
}

pub(crate) enum Barrier {
    Stores,
    Doorbell,
}

impl Engine {
    pub(crate) fn set_watching(&mut self, _watching: bool) {}
    pub(crate) fn watch_store(
        &mut self,
        _chip: &mut Chip,
        _address: u64,
        _data: &[u8],
        _atomic: bool,
    ) {
    }
    pub(crate) fn watch_barrier(&mut self, _barrier: Barrier) {}
}

impl crate::Card {
    pub(crate) fn receive(&mut self, _now: Duration, _port: u8, _frame: &crate::wire::Frame) {}
    pub(crate) fn take_sent(&mut self) -> Option<(u8, crate::wire::Frame)> {
        None
    }
}
