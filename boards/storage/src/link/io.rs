//! Sending I/O commands, as many as there are for one doorbell.

#![expect(unsafe_code, reason = "opens the program's buffers to the target")]

use core::ops::Range;

use bareverbs::driver::queue::Batch;
use bareverbs::{Buffer, Instant, Platform, Request};

use super::Link;
use super::slots::Slots;
use crate::Error;
use crate::session::{Command, Direction, Operation, Session, Tag};

/// Commands that share a doorbell, which rings when this is dropped.
pub(crate) struct Sender<'a, P: Platform> {
    batch: Batch<'a, P>,
    session: &'a mut Session,
    slots: &'a mut Slots<P>,
    in_flight: &'a mut u32,
    depth: u32,
    now: Instant,
}

impl<P: Platform> Link<P> {
    /// Posts what the target is owed, and gives the means to add commands if there are any
    /// `to_send`. Nothing is sent unless the disk is ready.
    pub(crate) fn sender(
        &mut self,
        now: Instant,
        to_send: bool,
    ) -> Result<Option<Sender<'_, P>>, Error> {
        let depth = self.disk().map(|info| info.depth);
        let (Some(depth), Some(channel)) = (depth, &mut self.channel) else {
            return Ok(None);
        };
        let pong = channel.session.take_pong();
        if !to_send && pong.is_none() && !channel.slots.owe_invalidations() {
            return Ok(None);
        }
        let qp = channel.queues.qp(channel.session.io_queue())?;
        let mut batch = channel.queues.set.batch(qp)?;
        let slots = &mut channel.slots;
        slots.invalidate(&mut batch, Tag::CONTROL_SLOT + 1..slots.len(), now)?;
        if let Some(pong) = pong {
            batch.post(Request::send(&pong[..]))?;
        }
        Ok(Some(Sender {
            batch,
            session: &mut channel.session,
            slots,
            in_flight: &mut channel.in_flight,
            depth,
            now,
        }))
    }

    /// The slot of a command that is done, and its outcome. The target cannot reach its data.
    pub(crate) fn take_done(&mut self) -> Option<(usize, Result<(), Error>)> {
        let channel = self.channel.as_mut()?;
        let done = channel.slots.take_done()?;
        channel.in_flight -= 1;
        Some(done)
    }

    /// Lets `buffer` be dropped, with this link, while the slot's command is in flight.
    pub(crate) fn keep_alive(&mut self, slot: usize, buffer: &Buffer) {
        if let Some(channel) = &mut self.channel {
            channel.slots.keep_alive(slot, buffer);
        }
    }

    /// Shows the CPU what the target wrote to a buffer.
    ///
    /// # Safety
    ///
    /// No command for the buffer is in flight, and nothing that the CPU stored in it matters.
    pub(crate) unsafe fn reclaim(&self, buffer: &mut Buffer) {
        if let Some(channel) = &self.channel {
            // SAFETY: the caller's promise.
            unsafe { channel.queues.set.reclaim(buffer) }
        }
    }
}

impl<P: Platform> Sender<'_, P> {
    /// Whether the target takes another command.
    pub(crate) fn has_room(&self) -> bool {
        *self.in_flight < self.depth && self.session.has_room()
    }

    /// Sends a command in a slot that is free. If its `data` cannot be registered, nothing changes.
    ///
    /// # Safety
    ///
    /// Until the slot [is done](Link::take_done) or the link has ended, those bytes are neither
    /// touched nor freed, unless the slot [keeps them alive](Link::keep_alive).
    pub(crate) unsafe fn send(
        &mut self,
        slot: usize,
        command: Command,
        data: Option<(&Buffer, Range<usize>)>,
    ) -> Result<(), Error> {
        let direction = match command.operation {
            Operation::Read => Direction::FromTarget,
            _ => Direction::ToTarget,
        };
        let remote = data.map(|(buffer, range)| {
            // SAFETY: the caller's promise.
            unsafe { (self.slots).register(&mut self.batch, slot, buffer, range, direction) }
        });
        let remote = remote.transpose()?;
        let mut capsule = self.session.encode(self.slots.next_tag(slot), command);
        self.slots.note_sent(slot, self.now);
        *self.in_flight += 1;
        let Some(remote) = remote else {
            return Ok(self.batch.post(Request::send(&capsule[..]))?);
        };
        self.session.attach(&mut capsule, direction, remote);
        // The next registration's completion stands for this one's.
        Ok(self.batch.post(Request::send(&capsule[..]).unsignalled())?)
    }
}
