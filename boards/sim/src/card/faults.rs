//! Failures of the card itself, on request.

use crate::chip::countdown::Countdowns;
use crate::chip::requests::Steering;
use crate::model::{Collapse, Mishap};
use crate::{Card, Opcode, Status};

/// A failure to inject with [`SimCard::inject`](crate::SimCard::inject).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// One firmware command does nothing and ends with `status`.
    CommandFails {
        /// Counts only commands with this opcode, if given.
        opcode: Option<Opcode>,
        /// How many such commands succeed first.
        after: u64,
        /// The status that it ends with.
        status: Status,
    },
    /// One firmware command never ends, nor do any behind it, until the card is reset.
    CommandHangs {
        /// Counts only commands with this opcode, if given.
        opcode: Option<Opcode>,
        /// How many such commands succeed first.
        after: u64,
    },
    /// A completion finds its CQ full, through no fault of the driver's. The completion is lost,
    /// the card raises a CQ error event, and the CQ takes no more entries, not even flushes. Each
    /// QP that completes there from then on fails with a catastrophic error event.
    CqOverrun {
        /// Counts only this QP's completions, if given.
        qp: Option<u32>,
        /// How many such completions are written first.
        after: u64,
    },
    /// A QP has a catastrophic error: the card raises that event, and the QP enters the error state
    /// and completes nothing more, not even in a flush.
    QpFails {
        /// Its number. Injection panics if the card has no such QP.
        qp: u32,
    },
    /// An SRQ has a catastrophic error: the card raises that event, and each QP that next needs a
    /// receive from it fails.
    SrqFails {
        /// Its number. Injection panics if the card has no such SRQ.
        srq: u32,
    },
    /// Firmware dies until the card is reset. The error buffer says so; nothing else does, and
    /// links stay up.
    FatalError,
    /// Every command hangs, and no reset helps.
    Wedge,
    /// The card drops off the bus: reads give all ones, writes are lost and DMA stops.
    Vanish,
    /// The card resets itself, which also wipes its configuration space. Accesses are lost, and
    /// are no violation until the PCI command register has been written again.
    Reset,
    /// Running firmware raises `OP_REQUIRED`, to have a queue pair of its own attached to an
    /// Ethernet multicast group or detached, as for a port that a BMC shares. No answer within
    /// 10 s is a violation; [`Counters`](crate::Counters) counts the answers.
    SteeringRequired {
        /// The port.
        port: u8,
        /// The group's MAC address.
        group: [u8; 6],
        /// Whether to attach.
        attach: bool,
    },
    /// The same, for an operation that no driver knows and each must decline.
    UnknownOperationRequired,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CommandFault {
    Fail(Status),
    Hang,
}

impl CommandFault {
    pub(super) fn of(mishap: Mishap) -> Option<Self> {
        match mishap.status {
            None => Some(Self::Hang),
            Some(Status::OK) => None,
            Some(status) => Some(Self::Fail(status)),
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Faults {
    countdowns: Countdowns<Opcode, CommandFault>,
    wedged: bool,
    pub(super) vanished: bool,
}

impl Faults {
    pub(super) fn next_command(&mut self, opcode: Opcode) -> Option<CommandFault> {
        let struck = self.countdowns.count(opcode);
        if self.wedged {
            Some(CommandFault::Hang)
        } else {
            struck
        }
    }
}

impl Card {
    /// Makes the card fail, now or later.
    pub fn inject(&mut self, fault: Fault) {
        let commands = &mut self.faults.countdowns;
        match fault {
            Fault::CommandFails {
                opcode,
                after,
                status,
            } => commands.add(opcode, after, CommandFault::Fail(status)),
            Fault::CommandHangs { opcode, after } => {
                commands.add(opcode, after, CommandFault::Hang)
            }
            Fault::CqOverrun { qp, after } => self.chip.overruns.add(qp, after, ()),
            Fault::QpFails { qp } => self.engine.fail_qp(&mut self.chip, qp),
            Fault::SrqFails { srq } => self.engine.fail_srq(&mut self.chip, srq),
            Fault::FatalError => self.chip.firmware.dead = true,
            Fault::Wedge => self.faults.wedged = true,
            Fault::SteeringRequired {
                port,
                group,
                attach,
            } => self.chip.require_operation(Some(Steering {
                port,
                group,
                attach,
            })),
            Fault::UnknownOperationRequired => self.chip.require_operation(None),
            Fault::Reset => self.reset_unasked(),
            Fault::Vanish => {
                self.bus_reset();
                self.registers.reset(true);
                self.faults.vanished = true;
            }
        }
    }

    pub(super) fn collapse(&mut self, collapse: Option<Collapse>) {
        match collapse {
            Some(Collapse::Crash) => self.inject(Fault::FatalError),
            Some(Collapse::Vanish) => self.inject(Fault::Vanish),
            Some(Collapse::Reset) => self.inject(Fault::Reset),
            None => {}
        }
    }

    /// Whether an injected fault has yet to strike.
    pub fn has_pending_fault(&self) -> bool {
        !(self.faults.countdowns.is_empty() && self.chip.overruns.is_empty())
    }

    /// Withdraws faults that have not struck, and ends [`Fault::Wedge`] and [`Fault::Vanish`]. A
    /// card that had vanished comes back freshly reset. Dead or hung firmware still needs a reset.
    pub fn clear_faults(&mut self) {
        self.faults = Faults::default();
        self.chip.overruns = Countdowns::default();
    }
}
