//! The requests that a disk holds: cutting them into commands, and repeating those.
//!
//! A command that must be repeated only moves its request's position back, so that the next link
//! can cut the rest to its own limit.

#![expect(unsafe_code, reason = "owns the buffers that the target reaches")]

use core::time::Duration;

use bareverbs::hal::Table;
use bareverbs::{DeviceError, Instant, MemoryError, Node, Platform};
use heapless::Deque;

use super::{Completion, Request};
use crate::error::Remedy;
use crate::link::{Bits, Link, Sender};
use crate::session::{Command, Operation, Tag};
use crate::{Error, Info, Options};

const MAX_DEPTH: usize = Options::MAX_DEPTH as usize;
/// How long nothing is sent after the target has put a command off.
const BACKOFF: Duration = Duration::from_millis(20);

/// Who collects a completion.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Collector {
    /// Whoever asks for the next one.
    Anyone,
    /// The holder of its [`Ticket`].
    Holder,
    Nobody,
}

/// Names a request until its completion is taken, or it is abandoned.
#[derive(Clone, Copy)]
pub(crate) struct Ticket(u8);

struct Entry {
    request: Request,
    collector: Collector,
    /// The buffer's length, which is not looked at while the target may write.
    len: usize,
    /// Where its next command starts, if it has one, and is then among those that are waiting.
    next: Option<usize>,
    in_flight: u32,
    result: Result<(), Error>,
    /// The furthest point from which it has had to be repeated, and when to give up on that.
    setback: Option<(usize, Instant)>,
}

/// A command in flight: its request, and where in that it starts.
#[derive(Clone, Copy)]
struct Piece(u8, usize);

pub(super) struct Queue {
    entries: Table<Option<Entry>>,
    free_entries: Bits,
    /// By the link's slots.
    pieces: Table<Option<Piece>>,
    free_slots: Bits,
    waiting: Deque<u8, MAX_DEPTH>,
    done: Deque<u8, MAX_DEPTH>,
    pub(super) unfinished: usize,
    patience: Duration,
    not_before: Instant,
}

impl Queue {
    pub(super) fn new<P: Platform>(node: &mut Node<P>, options: &Options) -> Result<Self, Error> {
        let (memory, depth) = (node.device_mut().table_memory(), options.depth as usize);
        let first_slot = Tag::CONTROL_SLOT + 1;
        Ok(Self {
            entries: Table::from_fn(memory, depth, |_| None)?,
            free_entries: Bits::of(0..depth),
            pieces: Table::from_fn(memory, first_slot + depth, |_| None)?,
            free_slots: Bits::of(first_slot..first_slot + depth),
            waiting: Deque::new(),
            done: Deque::new(),
            unfinished: 0,
            patience: options.reconnect_time,
            not_before: Instant::ZERO,
        })
    }

    pub(super) fn is_idle(&self) -> bool {
        self.unfinished == 0
    }

    /// When something that is waiting may be sent, as far as this side decides.
    pub(super) fn next_sending(&self) -> Instant {
        match self.waiting.is_empty() {
            true => Instant::NEVER,
            false => self.not_before,
        }
    }

    pub(super) fn add(
        &mut self,
        request: Request,
        collector: Collector,
    ) -> Result<Ticket, Request> {
        let Some(index) = self.free_entries.take(0) else {
            return Err(request);
        };
        self.entries[index] = Some(Entry {
            len: request.buffer.as_ref().map_or(0, |buffer| buffer.len()),
            request,
            collector,
            next: Some(0),
            in_flight: 0,
            result: Ok(()),
            setback: None,
        });
        // Each entry is there at most once, so it has room.
        _ = self.waiting.push_back(index as u8);
        self.unfinished += 1;
        Ok(Ticket(index as u8))
    }

    pub(super) fn next_completion(&mut self) -> Option<Completion> {
        let index = self.done.pop_front()?;
        self.take(Ticket(index))
    }

    pub(super) fn take(&mut self, Ticket(index): Ticket) -> Option<Completion> {
        let entry = self.entries[usize::from(index)].take_if(|entry| entry.is_finished())?;
        self.free_entries.add(index.into());
        Some(Completion {
            id: entry.request.id,
            result: entry.result,
            buffer: entry.request.buffer,
        })
    }

    /// Has a request's buffer dropped when it is finished.
    pub(super) fn abandon(&mut self, ticket: Ticket) {
        if self.take(ticket).is_none()
            && let Some(entry) = &mut self.entries[usize::from(ticket.0)]
        {
            entry.collector = Collector::Nobody;
        }
    }

    /// Sends what the target has room for. An error is the link's.
    pub(super) fn send<P: Platform>(
        &mut self,
        sender: &mut Sender<'_, P>,
        info: &Info,
    ) -> Result<(), Error> {
        while let Some(&index) = self.waiting.front()
            && !self.must_wait_for_writes(index)
            && sender.has_room()
            && let Some(entry) = &mut self.entries[usize::from(index)]
            && let Some(start) = entry.next
            && let Some(slot) = self.free_slots.take(0)
        {
            if start == 0 {
                entry.result = entry.result.and(entry.check(info));
            }
            let (operation, len) = (entry.request.operation, entry.len);
            let mut end = len;
            if entry.result.is_ok() && (len > 0 || operation == Operation::Flush) {
                let shift = info.block_size.trailing_zeros();
                let blocks = (len - start).min(info.max_transfer as usize) >> shift;
                end = start + (blocks << shift);
                let command = Command {
                    operation,
                    block: entry.request.block + (start >> shift) as u64,
                    blocks: blocks as u32,
                };
                let data = entry.request.buffer.as_ref().map(|it| (it, start..end));
                // SAFETY: the buffer stays in the entry while `pieces` has a command of it.
                match unsafe { sender.send(slot, command, data) } {
                    Err(error) if is_about_the_buffer(error) => entry.result = Err(error),
                    sent => {
                        self.pieces[slot] = Some(Piece(index, start));
                        entry.in_flight += 1;
                        sent?;
                    }
                }
            }
            if self.pieces[slot].is_none() {
                self.free_slots.add(slot);
            }
            entry.next = Some(end).filter(|_| end < len);
            if entry.next.is_none() {
                self.waiting.pop_front();
                self.settle(index);
            }
        }
        Ok(())
    }

    fn must_wait_for_writes(&self, index: u8) -> bool {
        self.is(index, Operation::Flush) && self.has_writes_in_flight()
    }

    pub(super) fn has_writes_in_flight(&self) -> bool {
        let mut pieces = self.pieces.iter().flatten();
        pieces.any(|piece| self.is(piece.0, Operation::Write))
    }

    fn is(&self, index: u8, operation: Operation) -> bool {
        let entry = self.entries[usize::from(index)].as_ref();
        entry.is_some_and(|entry| entry.request.operation == operation)
    }

    /// Takes the outcomes of the commands that are done. Returns one that calls for a new session.
    pub(super) fn collect<P: Platform>(
        &mut self,
        link: &mut Link<P>,
        now: Instant,
    ) -> Option<Error> {
        let mut alarm = None;
        while let Some((slot, outcome)) = link.take_done() {
            let Some(Piece(index, start)) = self.release(link, slot) else {
                continue;
            };
            if let Err(error) = outcome {
                let remedy = error.remedy();
                if remedy == Remedy::None || self.rewind(index, start, now) <= now {
                    self.note_failure(index, error);
                }
                match remedy {
                    Remedy::None => {}
                    Remedy::Retry => self.not_before = now + BACKOFF,
                    Remedy::Reconnect => alarm = Some(error),
                }
            }
            self.settle(index);
        }
        alarm
    }

    /// Frees a slot whose data the target cannot reach any more.
    fn release<P: Platform>(&mut self, link: &Link<P>, slot: usize) -> Option<Piece> {
        let piece = self.pieces[slot].take()?;
        self.free_slots.add(slot);
        let entry = self.entries[usize::from(piece.0)].as_mut()?;
        entry.in_flight -= 1;
        if let (0, Operation::Read, Some(buffer)) = (
            entry.in_flight,
            entry.request.operation,
            &mut entry.request.buffer,
        ) {
            // SAFETY: none of its commands is in flight, and a read replaces what it held.
            unsafe { link.reclaim(buffer) }
        }
        Some(piece)
    }

    /// Has a request go on from `start` at the latest, before others. Says when to give up on that.
    fn rewind(&mut self, index: u8, start: usize, now: Instant) -> Instant {
        let Some(entry) = &mut self.entries[usize::from(index)] else {
            return Instant::NEVER;
        };
        if entry.next.is_none() {
            _ = self.waiting.push_front(index);
        }
        entry.next = Some(entry.next.map_or(start, |next| next.min(start)));
        let standing = entry.setback.filter(|&(furthest, _)| start <= furthest);
        let (_, deadline) = *entry
            .setback
            .insert(standing.unwrap_or((start, now + self.patience)));
        deadline
    }

    fn note_failure(&mut self, index: u8, error: Error) {
        if let Some(entry) = &mut self.entries[usize::from(index)] {
            entry.result = entry.result.and(Err(error));
        }
    }

    /// Takes back what a link that has ended had in flight. Says when to give up on reconnecting:
    /// a request that ends each new link too must not be repeated for ever.
    pub(super) fn interrupt<P: Platform>(&mut self, link: &Link<P>, since: Instant) -> Instant {
        let mut deadline = since + self.patience;
        if let Some(&index) = self.waiting.front()
            && let Some(Entry {
                next: Some(next), ..
            }) = self.entries[usize::from(index)]
        {
            deadline = deadline.min(self.rewind(index, next, since));
        }
        for slot in (0..self.pieces.len()).rev() {
            if let Some(Piece(index, start)) = self.release(link, slot) {
                deadline = deadline.min(self.rewind(index, start, since));
            }
        }
        deadline
    }

    /// Fails all that is waiting. Nothing is in flight.
    pub(super) fn fail(&mut self, error: Error) {
        while let Some(index) = self.waiting.pop_front() {
            self.note_failure(index, error);
            if let Some(entry) = &mut self.entries[usize::from(index)] {
                entry.next = None;
            }
            self.settle(index);
        }
    }

    /// Hands a request to its collector, if it has just finished.
    fn settle(&mut self, index: u8) {
        let entry = self.entries[usize::from(index)].as_ref();
        let Some(entry) = entry.filter(|entry| entry.is_finished()) else {
            return;
        };
        self.unfinished -= 1;
        match entry.collector {
            Collector::Anyone => _ = self.done.push_back(index),
            Collector::Holder => {}
            Collector::Nobody => _ = self.take(Ticket(index)),
        }
    }

    /// Makes it safe to drop this queue while `link` has commands in flight.
    pub(super) fn entrust<P: Platform>(&self, link: &mut Link<P>) {
        for (slot, piece) in self.pieces.iter().enumerate() {
            let entry = piece.and_then(|piece| self.entries[usize::from(piece.0)].as_ref());
            if let Some(buffer) = entry.and_then(|entry| entry.request.buffer.as_ref()) {
                link.keep_alive(slot, buffer);
            }
        }
    }
}

impl Entry {
    fn is_finished(&self) -> bool {
        self.next.is_none() && self.in_flight == 0
    }

    fn check(&self, info: &Info) -> Result<(), Error> {
        let block_size = info.block_size;
        if !self.len.is_multiple_of(block_size as usize) {
            return Err(Error::PartialBlock { block_size });
        }
        if self.request.operation == Operation::Write && info.read_only {
            return Err(Error::ReadOnly);
        }
        let offset = self.request.block.saturating_mul(block_size.into());
        info.check_range(offset, self.len as u64)
    }
}

/// Whether the buffer is another card's, or registered in another domain.
fn is_about_the_buffer(error: Error) -> bool {
    error == DeviceError::WrongDevice.into() || error == MemoryError::WrongDomain.into()
}
