//! The command register, and the commands that wait behind it.

use std::collections::VecDeque;
use std::time::Duration;

use bitfield_struct::bitfield;

use super::faults::CommandFault;
use crate::chip::event::Event;
use crate::chip::stores::Epoch;
use crate::chip::{Command, Outcome};
use crate::model::Collapse;
use crate::{Card, Opcode, Rule, Status};

const IN_PARAM: usize = 0;
const IN_MODIFIER: usize = 2;
const OUT_PARAM: usize = 3;
const TOKEN: usize = 5;
const CONTROL: usize = 6;

/// What real cards show after a reset: idle, with junk for the status and the event bit.
const CONTROL_AFTER_RESET: u32 = 0x2645_1463;

#[bitfield(u32)]
struct Control {
    #[bits(12)]
    opcode: u16,
    #[bits(4)]
    op_modifier: u8,
    #[bits(5)]
    __: u8,
    toggle: bool,
    event: bool,
    go: bool,
    status: u8,
}

#[derive(Debug)]
struct Posted {
    command: Command,
    /// Set if the result goes to an EQ rather than the register.
    token: Option<u16>,
    /// `None` for a command that never ends.
    due: Option<Duration>,
    forced_status: Option<Status>,
    /// What becomes of the card once it has ended.
    collapse: Option<Collapse>,
    /// The stores from here on were not certain to be visible at the go bit.
    unflushed: Epoch,
}

#[derive(Debug)]
pub(super) struct Hcr {
    parameters: [u32; CONTROL],
    control: Control,
    queue: VecDeque<Posted>,
    /// When firmware takes an event-mode command out of the register, if it has room.
    taken_at: Option<Duration>,
}

impl Default for Hcr {
    fn default() -> Self {
        Self {
            parameters: [0; CONTROL],
            control: Control::from_bits(CONTROL_AFTER_RESET),
            queue: VecDeque::new(),
            taken_at: None,
        }
    }
}

impl Hcr {
    pub(super) fn read(&self, word: usize) -> u32 {
        self.parameters
            .get(word)
            .copied()
            .unwrap_or(self.control.into_bits())
    }

    fn wide(&self, word: usize) -> u64 {
        u64::from(self.parameters[word]) << 32 | u64::from(self.parameters[word + 1])
    }

    fn take_deadline(&self, room: usize) -> Option<Duration> {
        self.taken_at.filter(|_| self.queue.len() <= room)
    }

    pub(super) fn next_deadline(&self, room: usize) -> Option<Duration> {
        self.queue
            .front()
            .and_then(|first| first.due)
            .into_iter()
            .chain(self.take_deadline(room))
            .min()
    }
}

impl Card {
    pub(super) fn write_hcr(&mut self, word: usize, value: u32) {
        if self.hcr.control.go() {
            let running = Opcode(self.hcr.control.opcode());
            let message = format_args!(
                "word {word} of the command register was written while go was still set for {running}"
            );
            return self.chip.violate(Rule::CommandRegisterBusy, message);
        }
        match self.hcr.parameters.get_mut(word) {
            Some(parameter) => *parameter = value,
            None if Control::from_bits(value).go() => self.post(Control::from_bits(value)),
            None => {}
        }
    }

    fn post(&mut self, control: Control) {
        let command = Command {
            opcode: Opcode(control.opcode()),
            op_modifier: control.op_modifier(),
            in_modifier: self.hcr.parameters[IN_MODIFIER],
            in_param: self.hcr.wide(IN_PARAM),
            out_param: self.hcr.wide(OUT_PARAM),
        };
        if control.toggle() == self.hcr.control.toggle() {
            let message = format_args!(
                "{} was posted without flipping the toggle bit; the first command after a reset sets it",
                command.opcode
            );
            self.chip.violate(Rule::CommandToggle, message);
        }
        self.check_payload_size(command.opcode);
        self.hcr.control = control;
        self.chip.counters.commands += 1;
        let by_opcode = &mut self.chip.counters.commands_by_opcode;
        let nth = by_opcode.entry(command.opcode).or_default();
        *nth += 1;
        let mishap = (self.chip.model).mishap(command.opcode, command.op_modifier, *nth);
        let collapse = mishap.and_then(|mishap| mishap.collapse);

        let time = self.command_time(command.opcode);
        let start = self
            .hcr
            .queue
            .back()
            .and_then(|last| last.due)
            .unwrap_or(self.chip.now);
        let fault =
            (self.faults.next_command(command.opcode)).or_else(|| CommandFault::of(mishap?));
        let hangs = fault == Some(CommandFault::Hang) || self.blocked_by_semaphore(command.opcode);
        self.hcr.taken_at = control.event().then_some(self.chip.now + time / 2);
        self.hcr.queue.push_back(Posted {
            command,
            token: control
                .event()
                .then_some((self.hcr.parameters[TOKEN] >> 16) as u16),
            due: (!hangs).then_some(start.max(self.chip.now) + time),
            unflushed: self.chip.stores.flushed,
            forced_status: match fault {
                Some(CommandFault::Fail(status)) => Some(status),
                _ => None,
            },
            collapse,
        });
        if hangs {
            self.collapse(collapse);
        }
    }

    fn command_time(&mut self, opcode: Opcode) -> Duration {
        let unknowns = &self.chip.model.unknowns;
        if matches!(opcode, Opcode::RUN_FW | Opcode::INIT_HCA) {
            return unknowns.boot_time;
        }
        let half = unknowns.command_time / 2;
        half + Duration::from_nanos(self.chip.rng.below(half.as_nanos() as u64))
    }

    /// Firmware needs the reset semaphore to load itself from flash.
    fn blocked_by_semaphore(&mut self, opcode: Opcode) -> bool {
        let blocked = opcode == Opcode::RUN_FW && self.registers.reset_semaphore_is_taken();
        if blocked {
            let message = "RUN_FW hangs, because the reset semaphore (BAR 0 + 0xf03fc) was read after the last reset";
            self.chip.violate(Rule::ResetSemaphoreHeld, message);
        }
        blocked
    }

    pub(super) fn advance_commands(&mut self) {
        let now = self.chip.now;
        while !self.chip.firmware.dead
            && let Some(posted) = self
                .hcr
                .queue
                .pop_front_if(|first| first.due.is_some_and(|due| due <= now))
        {
            self.finish(&posted);
            self.collapse(posted.collapse);
        }
        let taken_at = self.hcr.take_deadline(self.chip.profile.max_commands());
        if !self.chip.firmware.dead && taken_at.is_some_and(|at| at <= now) {
            self.hcr.taken_at = None;
            self.hcr.control.set_go(false);
        }
    }

    fn execute(&mut self, command: &Command) -> Outcome {
        self.chip.check_stage(command.opcode)?;
        if command.opcode == Opcode::CLOSE_HCA {
            self.close_hca();
            return Ok(0);
        }
        let outcome = self.chip.command(command);
        outcome.unwrap_or_else(|| self.engine.command(&mut self.chip, command))
    }

    fn finish(&mut self, posted: &Posted) {
        let command = &posted.command;
        self.chip.trace.begin(self.chip.now, command);
        self.chip.stores.command = Some(posted.unflushed);
        let outcome = posted
            .forced_status
            .map_or_else(|| self.execute(command), Err);
        (self.chip.stores.command, self.chip.stores.plain_page) = (None, 0..0);
        let (status, result) = (outcome.err().unwrap_or(Status::OK), outcome.unwrap_or(0));
        self.chip.trace.end(status, result);

        let Some(token) = posted.token else {
            self.hcr.parameters[OUT_PARAM] = (result >> 32) as u32;
            self.hcr.parameters[OUT_PARAM + 1] = result as u32;
            self.hcr.control = self.hcr.control.with_status(status.0).with_go(false);
            return;
        };
        let event = Event::CommandDone {
            token,
            status,
            result,
        };
        if self.chip.eq_for(event).is_none() {
            let message = format_args!(
                "{} asked for an event, but no EQ is mapped to take command events",
                command.opcode
            );
            self.chip.violate(Rule::CommandEventUnmapped, message);
        }
        self.chip.raise(event);
    }
}
