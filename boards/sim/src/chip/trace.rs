//! A record of firmware commands, with their mailboxes.

use std::time::Duration;

use super::Command;
use crate::{Opcode, Status};

/// One firmware command that has ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TracedCommand {
    /// When firmware ran it.
    pub at: Duration,
    /// Which command it was.
    pub opcode: Opcode,
    /// The opcode modifier.
    pub op_modifier: u8,
    /// The input modifier.
    pub in_modifier: u32,
    /// The immediate input, or the input mailbox's bus address.
    pub in_param: u64,
    /// As much of the input mailbox as the command takes; empty if it takes none.
    pub input: Vec<u8>,
    /// What firmware wrote to the output mailbox.
    pub output: Vec<u8>,
    /// The immediate result.
    pub result: u64,
    /// How it ended.
    pub status: Status,
}

/// `None` while tracing is off.
#[derive(Debug, Default)]
pub(crate) struct Trace(Option<Vec<TracedCommand>>);

impl Trace {
    pub(crate) fn enable(&mut self) {
        self.0.get_or_insert_default();
    }

    pub(crate) fn take(&mut self) -> Vec<TracedCommand> {
        self.0.as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub(crate) fn begin(&mut self, at: Duration, command: &Command) {
        let Some(commands) = &mut self.0 else { return };
        commands.push(TracedCommand {
            at,
            opcode: command.opcode,
            op_modifier: command.op_modifier,
            in_modifier: command.in_modifier,
            in_param: command.in_param,
            input: Vec::new(),
            output: Vec::new(),
            result: 0,
            status: Status::OK,
        });
    }

    pub(crate) fn current(&mut self) -> Option<&mut TracedCommand> {
        self.0.as_mut()?.last_mut()
    }

    pub(crate) fn end(&mut self, status: Status, result: u64) {
        if let Some(command) = self.current() {
            (command.status, command.result) = (status, result);
        }
    }
}
