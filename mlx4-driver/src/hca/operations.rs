//! Operations that wait their turn, and outcomes that wait to be collected.
//!
//! Operations come in batches, whose last slot holds the outcome. Plain success needs no record: a
//! ticket whose slot has moved on succeeded. So only failures and replies hold a slot, and only
//! until their ticket is checked or dropped, or the card is restarted.

use core::mem;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Relaxed, Release};
use core::task::Poll;

use bareverbs_hal::{OutOfTableMemory, Platform, Shared, Table, TableMemory};

use super::cq::Resize;
use super::pending::Ticket;
use super::{Hca, Pending, Phase};
use crate::cmd::{Command, INPUT_BYTES, REPLY_BYTES, Reply, Request};
use crate::mcg::Membership;
use crate::owned::{Dropped, Home, Number};
use crate::verbs::modify::Modify;
use crate::verbs::signal::{self, QueueSignal};
use crate::{CqNumber, Error, PortNumber, Qpn};

/// What the control task is to do.
#[derive(Clone, Copy)]
pub(crate) enum Operation {
    /// It only marks a place in the queue.
    Nothing,
    /// One command that depends on no state, so that its input mailbox can wait in its slot. It is
    /// skipped unless the card holds the object.
    Command(Request, Option<Number>),
    /// A transition, whose command and context follow from the state that the QP then has.
    ModifyQp(Qpn, Modify),
    QueryQp(Qpn),
    /// 2RST or HW2SW, after whatever must come first. An object that the card does not hold, since
    /// its creation failed or the card was reset, needs none.
    TakeBack(Number),
    /// Adds a queue pair to a multicast group, or to those that an Ethernet address steers to.
    Attach(Membership),
    Detach(Membership),
}

/// What follows an operation.
#[derive(Default)]
pub(crate) enum Then {
    #[default]
    Nothing,
    Free(Dropped),
    /// Sets a flag on success, for a handle that may be on another core.
    Flag(Shared<AtomicBool>),
    /// Tells a queue's owner of its phase, on success.
    Announce(Shared<QueueSignal>, signal::Phase),
    /// Likewise on failure.
    OrAnnounce(Shared<QueueSignal>, signal::Phase),
    OpenCq(CqNumber),
    ResizeCq(Resize),
    /// Records that a port is open, or closed.
    PortIs(PortNumber, bool),
    QueryPort(PortNumber),
}

#[derive(Clone, Copy)]
enum Progress {
    Free,
    Queued,
    Ended(Result<(), Error>),
}

pub(crate) struct Slot {
    pub(crate) operation: Operation,
    pub(crate) then: Then,
    progress: Progress,
    ends_batch: bool,
    /// The next slot in the queue, or in the free list.
    next: u16,
    len: u16,
    /// The input, and later the reply.
    data: [u8; INPUT_BYTES],
}

pub(crate) struct OperationQueue {
    slots: Table<Slot>,
    home: Home,
    first_free: u16,
    free: usize,
    head: u16,
    tail: u16,
    /// How many operations have ever been queued, and how many of those have ended.
    queued: u64,
    ended: u64,
    serial: u32,
    /// Tickets of an earlier one have lost their outcomes.
    epoch: u32,
    /// Why the rest of the batch at the head is skipped.
    batch_error: Option<Error>,
    /// The control task has been given a first operation, a phase or an event since it last ran.
    pub(crate) has_grown: bool,
    /// A batch has ended, or the card or a port may have changed its state.
    pub(crate) has_moved: bool,
}

impl OperationQueue {
    pub(crate) const fn table_bytes(slots: usize) -> usize {
        Table::<Slot>::bytes_for(slots)
    }

    pub(crate) fn new(memory: &mut dyn TableMemory, home: Home) -> Result<Self, OutOfTableMemory> {
        let slots = Table::from_fn(memory, home.claims().len(), |index| Slot {
            operation: Operation::Nothing,
            then: Then::Nothing,
            progress: Progress::Free,
            ends_batch: false,
            next: index as u16 + 1,
            len: 0,
            data: [0; INPUT_BYTES],
        })?;
        Ok(Self {
            free: slots.len(),
            slots,
            home,
            first_free: 0,
            head: 0,
            tail: 0,
            queued: 0,
            ended: 0,
            serial: 0,
            epoch: 0,
            batch_error: None,
            has_grown: false,
            has_moved: false,
        })
    }

    #[inline]
    pub(crate) fn reserve(&mut self, count: usize) -> Result<(), Error> {
        match self.free >= count {
            true => Ok(()),
            false => self.make_room(count),
        }
    }

    /// Frees the slots of outcomes whose tickets have been dropped.
    fn make_room(&mut self, count: usize) -> Result<(), Error> {
        let holds_outcomes = self.free + ((self.queued - self.ended) as usize) < self.slots.len();
        if holds_outcomes {
            for index in 0..self.slots.len() {
                let ended = matches!(self.slots[index].progress, Progress::Ended(_));
                if ended && self.home.claims()[index].load(Relaxed) == 0 {
                    self.release(index as u16);
                }
            }
        }
        match self.free < count {
            true => Err(Error::Busy),
            false => Ok(()),
        }
    }

    /// Frees the slots of outcomes that nobody has collected. No command is queued.
    pub(crate) fn discard_outcomes(&mut self) {
        self.epoch = self.epoch.wrapping_add(1);
        for index in 0..self.slots.len() {
            if let Progress::Ended(_) = self.slots[index].progress {
                self.release(index as u16);
            }
        }
    }

    /// Like [`end_batch`](Self::end_batch), for a batch whose outcome nobody wants.
    pub(crate) fn end_unclaimed_batch(&mut self) {
        self.slots[usize::from(self.tail)].ends_batch = true;
    }

    /// Ends the batch of commands that have just been [appended](Self::append). When one of them
    /// fails the rest are skipped.
    #[inline]
    pub(crate) fn end_batch(&mut self) -> Pending<()> {
        self.serial = self.serial.checked_add(1).unwrap_or(1);
        self.slots[usize::from(self.tail)].ends_batch = true;
        self.home.claims()[usize::from(self.tail)].store(self.serial, Relaxed);
        Pending::new(Some(Ticket {
            home: self.home.clone(),
            slot: self.tail,
            serial: self.serial,
            epoch: self.epoch,
            count: self.queued,
        }))
    }

    /// Makes the batch of `earlier` part of the next one, which has been queued since with no poll
    /// in between: its failure skips that batch and is reported by it.
    pub(crate) fn merge(&mut self, earlier: Pending<()>) {
        if let Some(ticket) = &earlier.ticket {
            self.slots[usize::from(ticket.slot)].ends_batch = false;
        }
    }

    /// Queues a command, for which room has been [reserved](Self::reserve).
    pub(crate) fn append(&mut self, command: &Command<'_>, then: Then) {
        self.push(Operation::Command(command.request, None), then);
        let slot = &mut self.slots[usize::from(self.tail)];
        slot.len = command.inbox.len() as u16;
        slot.data[..command.inbox.len()].copy_from_slice(command.inbox);
    }

    /// Queues an operation, for which room has been [reserved](Self::reserve), and gives its count.
    pub(crate) fn push(&mut self, operation: Operation, then: Then) -> u64 {
        assert!(self.free > 0, "no slot was reserved");
        let index = self.first_free;
        let slot = &mut self.slots[usize::from(index)];
        self.first_free = slot.next;
        (slot.operation, slot.then) = (operation, then);
        slot.progress = Progress::Queued;
        slot.ends_batch = false;
        match self.queued - self.ended {
            0 => (self.head, self.has_grown) = (index, true),
            _ => self.slots[usize::from(self.tail)].next = index,
        }
        self.tail = index;
        self.queued += 1;
        self.free -= 1;
        self.home.wake();
        self.queued
    }

    /// Whether the operation of a [count](Self::push) has ended.
    #[inline]
    pub(crate) fn has_ended(&self, count: u64) -> bool {
        self.ended >= count
    }

    #[inline]
    fn release(&mut self, index: u16) {
        self.home.claims()[usize::from(index)].store(0, Relaxed);
        let slot = &mut self.slots[usize::from(index)];
        slot.progress = Progress::Free;
        slot.next = mem::replace(&mut self.first_free, index);
        self.free += 1;
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.queued == self.ended
    }

    /// The operation whose turn it is.
    #[inline]
    pub(crate) fn head(&mut self) -> Option<&mut Slot> {
        (!self.is_empty()).then(|| &mut self.slots[usize::from(self.head)])
    }

    pub(crate) fn head_inbox(&self) -> &[u8] {
        let slot = &self.slots[usize::from(self.head)];
        &slot.data[..slot.len.into()]
    }

    pub(crate) fn head_outbox(&mut self) -> &mut [u8] {
        &mut self.slots[usize::from(self.head)].data[..REPLY_BYTES]
    }

    /// Why the head must be skipped, if an earlier command of its batch failed.
    #[inline]
    pub(crate) fn batch_error(&self) -> Option<Error> {
        self.batch_error
    }

    /// Ends the head.
    #[inline]
    fn pop(&mut self, outcome: Result<(), Error>) {
        let index = self.head;
        let slot = &mut self.slots[usize::from(index)];
        self.head = slot.next;
        self.ended += 1;
        self.has_moved |= slot.ends_batch;
        self.batch_error = outcome.err().filter(|_| !slot.ends_batch);
        let is_query = match slot.operation {
            Operation::Command(request, _) => request.has_outbox,
            operation => matches!(operation, Operation::QueryQp(_)),
        };
        if slot.ends_batch && (outcome.is_err() || is_query) {
            slot.progress = Progress::Ended(outcome);
        } else {
            self.release(index);
        }
    }

    /// Whether the batch of `ticket` is one of this queue's, and has yet to end.
    #[inline]
    pub(crate) fn is_running(&self, ticket: &Ticket) -> bool {
        !self.has_ended(ticket.count) && ticket.home == self.home
    }

    /// How the batch of `ticket` has ended, with its last reply. That uses the ticket up.
    pub(crate) fn outcome(&mut self, ticket: &mut Option<Ticket>) -> Poll<Result<&Reply, Error>> {
        const NO_REPLY: &Reply = &[0; REPLY_BYTES];
        let held = match &*ticket {
            Some(ticket) if ticket.home != self.home => {
                return Poll::Ready(Err(Error::WrongDevice));
            }
            Some(old) if old.epoch != self.epoch => {
                *ticket = None;
                return Poll::Ready(Err(Error::Stale));
            }
            Some(ticket) => {
                let claim = self.home.claims()[usize::from(ticket.slot)].load(Relaxed);
                (claim == ticket.serial).then_some(ticket.slot)
            }
            None => None,
        };
        let Some(index) = held else {
            *ticket = None;
            return Poll::Ready(Ok(NO_REPLY));
        };
        let Progress::Ended(outcome) = self.slots[usize::from(index)].progress else {
            return Poll::Pending;
        };
        *ticket = None;
        self.release(index);
        let reply = self.slots[usize::from(index)].data.first_chunk();
        Poll::Ready(outcome.map(|()| reply.unwrap_or(NO_REPLY)))
    }
}

impl<P: Platform> Hca<P> {
    /// The operation queue, with room for a batch of `count`.
    pub(crate) fn batch(&mut self, count: usize) -> Result<&mut OperationQueue, Error> {
        self.ensure_running()?;
        self.tables.operations.reserve(count)?;
        Ok(&mut self.tables.operations)
    }

    /// Queues one command.
    pub(crate) fn submit(
        &mut self,
        command: &Command<'_>,
        then: Then,
    ) -> Result<Pending<()>, Error> {
        self.submit_for(None, command, then)
    }

    /// Queues one command that `needs` the card to hold an object, whose creation may yet fail.
    pub(super) fn submit_for(
        &mut self,
        needs: Option<Number>,
        command: &Command<'_>,
        then: Then,
    ) -> Result<Pending<()>, Error> {
        let batch = self.batch(1)?;
        batch.append(command, then);
        batch.slots[usize::from(batch.tail)].operation = Operation::Command(command.request, needs);
        Ok(batch.end_batch())
    }

    /// Queues one operation.
    pub(crate) fn queue(&mut self, operation: Operation, then: Then) -> Result<Pending<()>, Error> {
        let batch = self.batch(1)?;
        batch.push(operation, then);
        Ok(batch.end_batch())
    }

    /// Ends the operation whose turn it is, whether it ran, was skipped or is being abandoned.
    pub(crate) fn end_operation(&mut self, mut outcome: Result<(), Error>) {
        let Some(slot) = self.tables.operations.head() else {
            return;
        };
        match (mem::take(&mut slot.then), outcome.is_ok()) {
            (Then::Free(dropped), true) => outcome = self.free_dropped(dropped),
            (Then::Free(dropped), false) => self.stuck.push(dropped),
            (Then::Flag(flag), succeeded) => flag.store(succeeded, Release),
            (Then::PortIs(port, open), true) => self.set_port_open(port, open),
            (Then::QueryPort(port), _) => self.ports[port.index()].suspect_change(None),
            // A command that timed out may have taken effect, so a set must not hear that it
            // failed and give buffers back. It hears from `card_has_stopped` instead.
            _ if self.phase == Phase::Aborting => {}
            (Then::Announce(signal, phase), true) | (Then::OrAnnounce(signal, phase), false) => {
                signal.announce(phase);
            }
            (Then::OpenCq(number), succeeded) => self.open_cq(number, succeeded),
            (Then::ResizeCq(resize), succeeded) => self.end_resize(resize, succeeded),
            _ => {}
        }
        self.tables.operations.pop(outcome);
    }
}
