//! The kinds of reset, and the silence that follows one.

use std::fmt::Display;
use std::time::Duration;

use super::config::ConfigSpace;
use super::hcr::Hcr;
use crate::{Card, Model, Rule};

/// PCI Express gives a function-level reset this long.
const FUNCTION_RESET_LIMIT: Duration = Duration::from_millis(100);

#[derive(Debug, Default)]
pub(super) struct ResetTimes {
    /// When a reset write that is still on its way arrives.
    pub(super) write_arrives: Option<Duration>,
    silent_until: Duration,
    /// The card has reset itself, and the driver has shown no sign of knowing.
    pub(super) unnoticed: bool,
}

impl Card {
    /// A reset from outside, such as VFIO's: like power-on, but configuration space is kept.
    pub fn bus_reset(&mut self) {
        self.chip.counters.resets += 1;
        self.reset.write_arrives = None;
        self.registers
            .reset(self.chip.model.unknowns.reset_frees_ownership);
        self.hcr = Hcr::default();
        self.close_hca();
        self.chip.stop_firmware();
    }

    /// Forgets all that was made since `INIT_HCA`.
    pub(super) fn close_hca(&mut self) {
        self.engine.reset();
        self.chip.close_hca();
    }

    /// Power goes and comes back, which ends any reset that was under way.
    pub(crate) fn cycle_power(&mut self) {
        self.bus_reset();
        self.reset = ResetTimes::default();
        self.config.forget_payload();
    }

    pub(super) fn reset_unasked(&mut self) {
        self.reset_from_inside(self.chip.now + self.chip.model.unknowns.reset_time);
        self.reset.unnoticed = true;
    }

    pub(super) fn write_reset_register(&mut self, value: u32) {
        /// Linux's value and iPXE's.
        const ACCEPTED: [u32; 2] = [1, 0x0100_0001];
        if !ACCEPTED.contains(&value) {
            let message = format_args!(
                "{value:#x} was written to the reset register; write big-endian 1 or 0x01000001"
            );
            return self.chip.violate(Rule::ResetValue, message);
        }
        self.reset.write_arrives = Some(self.chip.now + self.chip.model.unknowns.reset_write_delay);
        self.advance_reset();
    }

    pub(super) fn advance_reset(&mut self) {
        if let Some(arrival) = self.reset.write_arrives.filter(|&at| at <= self.chip.now) {
            self.reset_from_inside(arrival + self.chip.model.unknowns.reset_time);
        }
    }

    /// A memory access cannot overtake the reset write, as a configuration access can.
    pub(super) fn flush_reset_write(&mut self) {
        if self.reset.write_arrives.is_some() {
            self.reset_from_inside(self.chip.now + self.chip.model.unknowns.reset_time);
        }
    }

    /// A function-level reset by a guest, whose hypervisor emulates the BARs. All else is the
    /// guest's to restore.
    pub(crate) fn function_reset_in_guest(&mut self) {
        self.function_reset(ConfigSpace::wipe_all_but_bars);
    }

    pub(super) fn function_reset(&mut self, wipe: fn(&mut ConfigSpace, &Model)) {
        let time = self.chip.model.unknowns.reset_time;
        self.reset_and_wipe(self.chip.now + time.min(FUNCTION_RESET_LIMIT), wipe);
    }

    fn reset_from_inside(&mut self, silent_until: Duration) {
        self.reset_and_wipe(silent_until, ConfigSpace::wipe);
    }

    fn reset_and_wipe(&mut self, silent_until: Duration, wipe: fn(&mut ConfigSpace, &Model)) {
        self.bus_reset();
        wipe(&mut self.config, &self.chip.model);
        self.chip.bus_master = false;
        self.reset.silent_until = silent_until;
    }

    /// Whether every read gives all ones.
    pub(super) fn is_silent(&self) -> bool {
        self.faults.vanished || self.chip.now < self.reset.silent_until
    }

    /// Whether `access` is lost. That is the driver's fault unless the card has vanished or reset
    /// itself.
    pub(super) fn refuses_access(&mut self, access: impl Display) -> bool {
        let silent = self.is_silent();
        if silent && !self.faults.vanished && !self.reset.unnoticed {
            let message = format_args!(
                "{access} came while the card was resetting; wait until its vendor ID reads back"
            );
            self.chip.violate(Rule::AccessDuringReset, message);
        }
        silent
    }
}
