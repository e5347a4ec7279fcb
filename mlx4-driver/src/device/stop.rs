//! Stopping the card: in good order if it cooperates, by reset if not.
//!
//! Memory that the card has been told of is freed in one place, `card_has_stopped`.

use bareverbs_hal::{Instant, Platform};

use super::{Next, Phase};
use crate::command::{Command, Opcode, Outcome, Purpose};
use crate::event::event_mask;
use crate::icm::{PAGE, REGIONS};
use crate::{Device, Error, Event, PortNumber, ResourceKind, Stage};

/// In MAP_EQ's modifier.
const UNMAP_EVENTS: u32 = 1 << 31;

/// Objects that may outlive the device, in an order that takes users before what they use.
const LEFTOVERS: [(ResourceKind, Opcode); 5] = [
    (ResourceKind::QueuePair, Opcode::ToRstQp),
    (ResourceKind::SharedReceiveQueue, Opcode::Hw2SwSrq),
    (ResourceKind::CompletionQueue, Opcode::Hw2SwCq),
    (ResourceKind::MemoryKey, Opcode::Hw2SwMpt),
    (ResourceKind::MemoryKey, Opcode::Hw2SwMpt),
];
/// The first pass over the keys takes only windows and fast regions, and the second the rest.
const CHILD_KEYS: u8 = 3;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum StopStep {
    ClosePort(PortNumber),
    /// An index into `LEFTOVERS`, and how far that kind has been searched.
    Leftovers(u8, u32),
    ReturnSpecialQps,
    UnmapEvents,
    DestroyEventQueue,
    Close,
    /// How many regions are still mapped.
    UnmapContexts(u8),
    UnmapAuxiliary,
    UnmapFirmware,
    Done,
}

impl StopStep {
    pub(super) const FIRST: Self = Self::ClosePort(PortNumber::One);
}

impl<P: Platform> Device<P> {
    pub(super) fn tear_down(&mut self, step: StopStep, now: Instant) -> Result<Next, Error> {
        match self.hcr.poll(now)? {
            Outcome::Running(later) => return Ok(Next::At(later)),
            Outcome::Ended(outcome) => outcome?,
        }
        if step == StopStep::Done {
            self.disable_interrupts();
            self.card_has_stopped();
            self.leave_card();
            return Ok(Next::Now);
        }
        let (command, next) = self.stop_step(step);
        if let Some(command) = command {
            self.hcr.start(&command, Stage::Shutdown, now);
        }
        self.phase = Phase::Stopping(next);
        Ok(Next::Now)
    }

    /// The command for `step`, if it needs one, and the step that follows.
    fn stop_step(&self, step: StopStep) -> (Option<Command<'static>>, StopStep) {
        use StopStep::*;
        let plain = |opcode, subject| Some(Command::new(opcode, subject));
        match step {
            ClosePort(port) => {
                let close = plain(Opcode::ClosePort, port.get().into());
                let next = match port {
                    PortNumber::One => ClosePort(PortNumber::Two),
                    PortNumber::Two => Leftovers(0, 0),
                };
                (close.filter(|_| self.ports[port.index()].is_open()), next)
            }
            Leftovers(index, searched) => {
                let Some(&(kind, opcode)) = LEFTOVERS.get(usize::from(index)) else {
                    return (None, ReturnSpecialQps);
                };
                let numbers = self.tables.numbers(kind);
                let is_due = |position| {
                    index < CHILD_KEYS
                        || self.home.keys().has_parent(position) == (index == CHILD_KEYS)
                };
                let Some((position, number)) = numbers.next_on_card(searched as usize, is_due)
                else {
                    return (None, Leftovers(index + 1, 0));
                };
                let subject = match kind {
                    ResourceKind::MemoryKey => numbers.untagged(number),
                    _ => number,
                };
                let command = Command::take_back(opcode, subject);
                (Some(command), Leftovers(index, position as u32 + 1))
            }
            ReturnSpecialQps => (plain(Opcode::ConfSpecialQp, 0), UnmapEvents),
            UnmapEvents => {
                let unmap = Command::new(Opcode::MapEq, UNMAP_EVENTS | self.ring.number);
                let unmap = unmap.immediate(event_mask(&self.capabilities));
                (Some(unmap), DestroyEventQueue)
            }
            DestroyEventQueue => (
                Some(Command::take_back(Opcode::Hw2SwEq, self.ring.number)),
                Close,
            ),
            Close => (plain(Opcode::CloseHca, 0), UnmapContexts(REGIONS as u8)),
            UnmapContexts(0) => (None, UnmapAuxiliary),
            UnmapContexts(left) => {
                let (address, len) = self.bring_up.layout.region(usize::from(left) - 1);
                let unmap = Command::new(Opcode::UnmapIcm, (len / PAGE) as u32);
                (Some(unmap.immediate(address)), UnmapContexts(left - 1))
            }
            UnmapAuxiliary => (plain(Opcode::UnmapIcmAux, 0), UnmapFirmware),
            UnmapFirmware => (plain(Opcode::UnmapFa, 0), Done),
            Done => (None, Done),
        }
    }

    /// Fails everything that is under way, and resets the card unless that is what failed.
    pub(super) fn fail(&mut self, error: Error) {
        let fault = *self.fault.get_or_insert(error);
        if matches!(self.phase, Phase::Running | Phase::Draining) {
            self.tables.backlog.push(Event::Fatal);
        }
        while let Some(slot) = self.tables.commands.head() {
            // A command that timed out may have taken effect, so a set must not hear that it
            // failed and give buffers back. It hears from `card_has_stopped` instead.
            if let Purpose::Queue(_) = slot.purpose {
                slot.purpose = Purpose::Plain;
            }
            self.end_head(Err(fault));
        }
        self.tables.queues.card_failed();
        self.close_ports();
        match self.phase {
            Phase::Resetting { .. } => {
                self.disable_interrupts();
                self.leave_card();
            }
            _ => self.phase = Phase::ABORT,
        }
    }

    pub(super) fn disable_interrupts(&mut self) {
        if self.profile.interrupts {
            self.platform.disable_interrupts();
        }
    }

    fn close_ports(&mut self) {
        for (port, number) in self.ports.iter_mut().zip(PortNumber::ALL) {
            port.set_open(number, false, &mut self.tables.backlog);
        }
    }

    /// Frees what the card held, now that it has been shut down or reset.
    pub(super) fn card_has_stopped(&mut self) {
        self.card_is_live = false;
        self.tables.clear_card();
        self.home.keys().withdraw_all();
        self.tables.queues.card_stopped();
        self.close_ports();
        let memory = &mut self.bring_up;
        for block in [
            &mut memory.contexts,
            &mut memory.auxiliary,
            &mut memory.firmware_area,
        ] {
            if let Some(block) = block.take() {
                // SAFETY: the card has forgotten it, and views of it are never kept.
                unsafe { self.platform.free(block) };
            }
        }
        while let Some(retiree) = self.stuck.pop() {
            let _ = retiree.release(self);
        }
        while let Next::Now = self.release_while_stopped() {}
    }

    /// Frees one dropped resource, unless the card may still be using it.
    pub(super) fn release_while_stopped(&mut self) -> Next {
        if !self.card_is_live
            && let Some(retiree) = self.next_dropped()
        {
            let _ = retiree.release(self);
            return Next::Now;
        }
        Next::At(Instant::NEVER)
    }

    /// Stops the card, and frees all that can be freed.
    pub(super) fn dismantle(&mut self) {
        // The fault is not lost: whoever cares has called `shutdown` or `fault`.
        let _ = self.shutdown();
        if self.card_is_live {
            return;
        }
        while let Next::Now = self.release_while_stopped() {}
        if let Some(block) = self.control.take() {
            // SAFETY: the card has stopped, and the device is never polled again.
            unsafe { self.platform.free(block) };
        }
    }
}
