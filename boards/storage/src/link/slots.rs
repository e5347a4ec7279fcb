//! The commands in flight, each with a key that is valid from its sending until its answer.
//!
//! A command is a signalled fast registration and an unsignalled send. It is done once it has been
//! answered and its key is known to be invalid: because the answer invalidated it, or because a
//! request of ours has since.

#![expect(unsafe_code, reason = "opens buffers to the target")]

use core::ops::Range;

use bareverbs::driver::queue::Batch;
use bareverbs::driver::{FastRegion, RemoteKey};
use bareverbs::hal::Table;
use bareverbs::{Access, Buffer, Completion, Instant, Node, Pd, Pending, Platform, RemoteSlice};

use crate::Error;
use crate::session::{Answer, Direction, Tag};

/// A contiguous range needs a second page only across a 2 GiB boundary.
const PAGES: u32 = 2;

/// The wr_ids of key changes: one of these, plus the slot. Sends have 0.
const REGISTRATION: u64 = 1 << 8;
const INVALIDATION: u64 = 2 << 8;

/// A set of small numbers.
#[derive(Clone, Copy, Default)]
pub(crate) struct Bits(u128);

impl Bits {
    pub(crate) fn of(range: Range<usize>) -> Self {
        Self((1 << range.end) - (1 << range.start))
    }

    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub(crate) fn add(&mut self, number: usize) {
        self.0 |= 1 << number;
    }

    /// Says whether it was there.
    pub(crate) fn remove(&mut self, number: usize) -> bool {
        let before = self.0;
        self.0 &= !(1 << number);
        self.0 != before
    }

    /// Takes the lowest that is at least `from`.
    pub(crate) fn take(&mut self, from: usize) -> Option<usize> {
        let rest = self.0 >> from;
        let number = (rest != 0).then(|| rest.trailing_zeros() as usize + from)?;
        self.remove(number);
        Some(number)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Key {
    Invalid,
    Registering,
    Valid,
}

struct Slot<P: Platform> {
    region: Option<FastRegion<P>>,
    key: Key,
    tag: Tag,
    /// Since when it has waited for the target or the card.
    since: Instant,
    outcome: Result<(), Error>,
}

pub(super) struct Slots<P: Platform> {
    slots: Table<Slot<P>>,
    /// The regions are made one at a time, which leaves the command queue to others.
    made: usize,
    making: Option<Pending<FastRegion<P>>>,
    unanswered: Bits,
    to_invalidate: Bits,
    done: Bits,
}

impl<P: Platform> Slots<P> {
    pub(super) fn new(node: &mut Node<P>, count: usize) -> Result<Self, Error> {
        let slot = |index| Slot {
            region: None,
            key: Key::Invalid,
            tag: Tag::first(index),
            since: Instant::NEVER,
            outcome: Ok(()),
        };
        Ok(Self {
            slots: Table::from_fn(node.device_mut().table_memory(), count, slot)?,
            made: 0,
            making: None,
            unanswered: Bits::default(),
            to_invalidate: Bits::default(),
            done: Bits::default(),
        })
    }

    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn have_regions(&self) -> bool {
        self.made == self.slots.len()
    }

    /// Works towards [`have_regions`](Self::have_regions). Says whether it gave the node work.
    pub(super) fn make_regions(&mut self, node: &mut Node<P>, pd: &Pd) -> Result<bool, Error> {
        if let Some(making) = &mut self.making {
            let Some(mut region) = node.check(making)? else {
                return Ok(false);
            };
            region.cycle_keys();
            self.slots[self.made].region = Some(region);
            (self.made, self.making) = (self.made + 1, None);
        }
        if !self.have_regions() {
            self.making = Some(node.device_mut().create_fast_region_for_pages(pd, PAGES)?);
        }
        Ok(true)
    }

    fn region(&mut self, slot: usize) -> Result<&mut FastRegion<P>, Error> {
        let region = self.slots[slot].region.as_mut();
        region.ok_or(Error::Invalid("the command has no key yet"))
    }

    /// The tag that the slot's next command will have.
    pub(super) fn next_tag(&self, slot: usize) -> Tag {
        self.slots[slot].tag.next()
    }

    /// Opens part of `buffer` for the command that is about to be [sent](Self::note_sent).
    ///
    /// # Safety
    ///
    /// Until the slot [is done](Self::take_done) or the link has ended, those bytes are neither
    /// touched nor freed, unless the slot [keeps them alive](Self::keep_alive).
    pub(super) unsafe fn register(
        &mut self,
        batch: &mut Batch<'_, P>,
        slot: usize,
        buffer: &Buffer,
        range: Range<usize>,
        direction: Direction,
    ) -> Result<RemoteSlice, Error> {
        let access = match direction {
            Direction::FromTarget => Access::REMOTE_WRITE,
            Direction::ToTarget => Access::REMOTE_READ,
        };
        let (id, region) = (REGISTRATION + slot as u64, self.region(slot)?);
        // SAFETY: the caller's promise. A slot is done only when its key is invalid, and a link
        // ends only when none of its domain's queue pairs works.
        let remote =
            unsafe { batch.fast_register(id, region, buffer, range.start, range.len(), access) }?;
        self.slots[slot].key = Key::Registering;
        Ok(remote)
    }

    /// Lets `buffer` be dropped while the slot's key may cover it.
    pub(super) fn keep_alive(&mut self, slot: usize, buffer: &Buffer) {
        if let Ok(region) = self.region(slot) {
            region.keep_alive(buffer);
        }
    }

    pub(super) fn note_sent(&mut self, slot: usize, now: Instant) {
        self.unanswered.add(slot);
        let slot = &mut self.slots[slot];
        (slot.tag, slot.since) = (slot.tag.next(), now);
    }

    /// Takes the successful completion of a request on a send queue.
    pub(super) fn note_completion(&mut self, completion: &Completion) {
        let index = usize::from(completion.id() as u8);
        match completion.id() - index as u64 {
            REGISTRATION => self.slots[index].key = Key::Valid,
            INVALIDATION => self.finish(index),
            _ => {}
        }
    }

    /// Takes an answer, in a message that may have `invalidated` a key.
    pub(super) fn note_answer(
        &mut self,
        answer: Answer,
        invalidated: Option<RemoteKey>,
    ) -> Result<(), Error> {
        let index = answer.tag.slot();
        let slot = self.slots.get_mut(index).filter(|it| it.tag == answer.tag);
        let slot = slot.filter(|_| self.unanswered.remove(index));
        let slot = slot.ok_or(Error::Protocol("an answer to no command"))?;
        let own_key = slot.region.as_ref().map(FastRegion::key);
        if invalidated.is_some() && invalidated != own_key {
            return Err(Error::Protocol("an answer that invalidates another key"));
        }
        slot.outcome = answer.outcome;
        match (slot.key, invalidated) {
            (Key::Invalid, _) | (Key::Valid, Some(_)) => self.finish(index),
            // An answer that guessed its way ahead of the registration has invalidated nothing.
            _ => self.to_invalidate.add(index),
        }
        Ok(())
    }

    fn finish(&mut self, index: usize) {
        let slot = &mut self.slots[index];
        (slot.key, slot.since) = (Key::Invalid, Instant::NEVER);
        self.done.add(index);
    }

    pub(super) fn owes_invalidation(&self, slot: usize) -> bool {
        { self.to_invalidate }.remove(slot)
    }

    /// Invalidates the keys that answers have left valid `among` these slots.
    pub(super) fn invalidate(
        &mut self,
        batch: &mut Batch<'_, P>,
        among: Range<usize>,
        now: Instant,
    ) -> Result<(), Error> {
        let mut due = Bits(self.to_invalidate.0 & Bits::of(among).0);
        self.to_invalidate.0 &= !due.0;
        while let Some(slot) = due.take(0) {
            batch.invalidate(INVALIDATION + slot as u64, self.region(slot)?)?;
            self.slots[slot].since = now;
        }
        Ok(())
    }

    pub(super) fn owe_invalidations(&self) -> bool {
        !self.to_invalidate.is_empty()
    }

    /// The outcome of the session's own command, if that is done.
    pub(super) fn take_control(&mut self) -> Option<Result<(), Error>> {
        let is_done = self.done.remove(Tag::CONTROL_SLOT);
        is_done.then(|| self.slots[Tag::CONTROL_SLOT].outcome)
    }

    /// An I/O command that is done, and its outcome.
    pub(super) fn take_done(&mut self) -> Option<(usize, Result<(), Error>)> {
        let slot = self.done.take(Tag::CONTROL_SLOT + 1)?;
        Some((slot, self.slots[slot].outcome))
    }

    /// Since when the longest wait for the target or the card has lasted.
    pub(super) fn oldest(&self) -> Instant {
        let waiting = (0..self.len()).filter(|&slot| !self.owes_invalidation(slot));
        let since = waiting.map(|slot| self.slots[slot].since);
        since.min().unwrap_or(Instant::NEVER)
    }
}
