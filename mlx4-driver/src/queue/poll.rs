//! Polling: from the card's entries, which are never trusted, to completions.
//!
//! An entry can only ever finish a request that is outstanding, and takes its buffer out of the
//! ledger as it does. One that fits no such request is counted and passed over.

use core::hint::cold_path;
use core::sync::atomic::Ordering::{Acquire, Release};

use bareverbs_hal::{Bus, Platform};

use super::completion::{Notes, QueueWord, SourceWord};
use super::handle::Handle;
use super::ring::{Cqe, Ledger, Marks};
use super::set::{Pair, Queues, Recent};
use super::signal::Phase;
use super::{Completion, Failure, QueueSet};

/// The card sets this bit in the number of an XRC target, whose receives belong to a shared queue.
const XRC_TARGET: u32 = 1 << 23;

enum Quick {
    Done(Completion),
    Empty,
    Unusual,
}

impl<P: Platform> QueueSet<P> {
    /// The next completion, if there is one. It never waits and reads no register.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Completion> {
        self.next::<true>()
    }

    /// Hands up to `limit` completions to `each`, and says how many there were.
    #[inline(always)]
    pub fn poll_each(&mut self, limit: usize, each: impl FnMut(Completion)) -> usize {
        self.each::<true>(limit, each)
    }

    /// Like [`poll`](Self::poll), for a set that has only raw requests: it passes over unsignalled
    /// ones, and looks for no buffers.
    ///
    /// # Safety
    ///
    /// No outstanding request holds a [`Buffer`](crate::Buffer); it would be lost.
    #[inline(always)]
    pub unsafe fn poll_raw(&mut self) -> Option<Completion> {
        self.next::<false>()
    }

    /// Like [`poll_each`](Self::poll_each) and [`poll_raw`](Self::poll_raw).
    ///
    /// # Safety
    ///
    /// As for `poll_raw`.
    #[inline(always)]
    pub unsafe fn poll_each_raw(&mut self, limit: usize, each: impl FnMut(Completion)) -> usize {
        self.each::<false>(limit, each)
    }

    #[inline(always)]
    fn each<const OWNED: bool>(&mut self, limit: usize, mut each: impl FnMut(Completion)) -> usize {
        let mut done = 0;
        while done < limit {
            let streak = self.streak::<OWNED>(limit - done, &mut each);
            if streak == 0 {
                let Some(completion) = self.next::<OWNED>() else {
                    break;
                };
                each(completion);
            }
            done += streak.max(1);
        }
        done
    }

    /// How many entries the card has written that have not been polled. Unsignalled requests have
    /// none, so there may be more completions than this.
    #[must_use]
    pub fn entries_waiting(&self) -> u32 {
        self.completions.waiting(&self.bus)
    }

    #[inline(always)]
    fn next<const OWNED: bool>(&mut self) -> Option<Completion> {
        match self.quick::<OWNED>() {
            Quick::Done(completion) => Some(completion),
            Quick::Empty if self.is_settled() => None,
            _ => {
                cold_path();
                // Taken apart and put together again, so that the quick path's result need not
                // pass through the memory that this call returns in.
                let Completion {
                    id,
                    buffer,
                    origin,
                    len,
                    status,
                    marks,
                    notes,
                    queue_word,
                    details,
                } = self.careful(OWNED)?;
                Some(Completion {
                    id,
                    buffer,
                    origin,
                    len,
                    status,
                    marks,
                    notes,
                    queue_word,
                    details,
                })
            }
        }
    }

    #[inline(always)]
    fn is_settled(&self) -> bool {
        self.signals.changed.is_empty() && self.abandoned.is_empty() && self.draining.is_none()
    }

    /// Handles a success on a queue pair's own queues, with at most one buffer.
    #[inline(always)]
    fn quick<const OWNED: bool>(&mut self) -> Quick {
        let Self {
            queues,
            completions,
            recent,
            bus,
            ..
        } = self;
        let Some((cqe, marks)) = completions.peek(bus) else {
            return Quick::Empty;
        };
        let word = cqe.queue_word();
        let Some(pair) = queues.recall(word, recent) else {
            return Quick::Unusual;
        };
        if marks.is_among(Marks::PLAIN_SENDS) {
            let send = &mut pair.send;
            let (position, mut count) = (cqe.position(), send.tail);
            let is_oldest = position == count as u16;
            if is_oldest {
                if count == send.head {
                    return Quick::Unusual;
                }
            } else {
                cold_path();
                let ahead = u32::from(position.wrapping_sub(count as u16));
                if ahead >= send.outstanding() {
                    return Quick::Unusual;
                }
                count = count.wrapping_add(if OWNED { 0 } else { ahead });
            }
            send.tail = count.wrapping_add(1);
            // SAFETY: a ring with a request outstanding has entries, and the mask bounds the index.
            let (id, buffer) =
                unsafe { send.ledger.record(count & send.mask) }.finish::<OWNED>(None, bus);
            // The entry stays until the unsignalled requests before it have had their completions.
            if !OWNED || is_oldest {
                completions.consume(bus);
            }
            Quick::Done(Completion::bare(pair.handle, true, id, buffer))
        } else if marks.is_among(Marks::PLAIN_RECEIVES) && pair.receive.outstanding() != 0 {
            let (receive, len) = (&mut pair.receive, cqe.len());
            let index = receive.oldest();
            receive.pass(1);
            // SAFETY: as above.
            let (id, buffer) = unsafe { receive.ledger.record(index) }
                .finish::<OWNED>(Some(filled(marks, len)), bus);
            let completion = Completion::bare(pair.handle, false, id, buffer).received(
                marks,
                word,
                len,
                cqe.details(),
            );
            completions.consume(bus);
            Quick::Done(completion)
        } else {
            Quick::Unusual
        }
    }

    /// [`poll`](Self::poll) in less code.
    pub(super) fn poll_slowly(&mut self) -> Option<Completion> {
        self.careful(true)
    }

    /// Handles anything, the work left by destroyed queues included.
    #[inline(never)]
    fn careful(&mut self, with_implied: bool) -> Option<Completion> {
        // A card that has gone wrong could write strays for ever.
        const PATIENCE: usize = 1024;
        for _ in 0..PATIENCE {
            // Before the ring is read: an empty ring then proves that an abandoned queue has no
            // entry left in it.
            self.listen();
            let bus = self.bus.clone();
            let Some((cqe, marks)) = self.completions.peek(&bus) else {
                return self.drain();
            };
            if marks.kind() == Marks::RESIZED {
                if self.signals.resize_failed.load(Acquire) {
                    (self.completions.successor, self.queues.next_ring) = (None, None);
                }
                self.completions.switch(&bus);
                self.queues.ring = self.queues.next_ring.take().or(self.queues.ring.take());
                continue;
            }
            let completion = self.interpret(&cqe, marks, &bus);
            self.strays = self.strays.saturating_add(completion.is_none().into());
            let notes = completion
                .as_ref()
                .map_or(Notes::empty(), |completion| completion.notes);
            if !notes.contains(Notes::MORE) && !notes.contains(Notes::IMPLIED) {
                self.completions.consume(&bus);
            }
            if completion.is_some() && (with_implied || !notes.contains(Notes::IMPLIED)) {
                return completion;
            }
        }
        None
    }

    fn interpret(
        &mut self,
        cqe: &Cqe<'_, P::Bus>,
        marks: Marks,
        bus: &P::Bus,
    ) -> Option<Completion> {
        let (word, position, details) = (cqe.queue_word(), cqe.position(), cqe.details());
        let number = QueueWord::number_in(word);
        let syndrome = (marks.kind() == Marks::FAILED).then(|| cqe.syndrome());
        let is_known =
            marks.is_of_send() || syndrome.is_some() || marks.kind() <= Marks::RECEIVED_INVALIDATE;
        let len = if marks.is_of_send() || syndrome.is_some() {
            0
        } else {
            cqe.len()
        };
        let filled = filled(marks, len);
        let Queues { pairs, shared, .. } = &mut self.queues;
        let place = pairs.find(number);
        let mut completion = if !is_known {
            return None;
        } else if number & XRC_TARGET != 0 && !marks.is_of_send() {
            let number = SourceWord::from_bits(details.source.get()).number();
            let queue = shared.at_mut(shared.find(number)?)?;
            let mut completion = queue.ring.finish(queue.handle, position, filled, bus)?;
            completion.notes.set(Notes::SHARED, true);
            completion
        } else {
            let pair = pairs.at_mut(place?)?;
            match pair.shared {
                _ if marks.is_of_send() => pair.finish_send(Some(position), bus)?,
                Some(srq) => {
                    shared
                        .get_mut(srq)?
                        .ring
                        .finish(pair.handle, position, filled, bus)?
                }
                None => pair.finish_receive(filled, bus)?,
            }
        };
        match syndrome {
            _ if completion.notes.contains(Notes::IMPLIED) => {}
            Some(syndrome) => {
                completion.status = Err(Failure::from_syndrome(syndrome));
                place.inspect(|&place| self.fail(place, syndrome, marks.is_of_send()));
            }
            None if marks.is_of_send() => {}
            None => completion = completion.received(marks, word, len, details),
        }
        Some(completion)
    }

    /// Closes a queue pair that the card has failed, and tells the device of the first cause.
    fn fail(&mut self, place: u32, syndrome: u8, is_send: bool) {
        let Some(pair) = self.queues.pairs.at_mut(place) else {
            return;
        };
        let failure = Failure::from_syndrome(syndrome);
        let send_only = is_send && !pair.reliable;
        if !send_only {
            pair.receive.set_open(false);
        }
        // Flushes may trail a failure of the send queue alone, even after it has been resumed.
        if send_only && failure == Failure::Flushed {
            return;
        }
        pair.send.end_run();
        let known = pair.failure.is_some_and(|known| known != Failure::Flushed);
        if !known {
            pair.failure = Some(failure);
        }
        if !known && failure != Failure::Flushed {
            let signal = &self.signals.queues[place as usize];
            signal.send_only.store(send_only, Release);
            signal.syndrome.store(syndrome.max(1), Release);
            self.news.add(pair.position);
        }
    }

    /// Completes one request of a queue that the card has let go of. The ring must be empty.
    fn drain(&mut self) -> Option<Completion> {
        while let Some(index) = self.draining.or_else(|| self.abandoned.take()) {
            let Queues { pairs, shared, .. } = &mut self.queues;
            let completion = if let Some(pair) = pairs.at_mut(index) {
                let left = |pair: &mut Pair| {
                    pair.finish_send(None, &self.bus)
                        .or_else(|| pair.finish_receive(0, &self.bus))
                };
                Some(pair)
                    .filter(|pair| pair.phase >= Phase::Reset)
                    .and_then(left)
            } else {
                let queue = shared.at_mut(index.wrapping_sub(pairs.places()));
                queue
                    .filter(|queue| queue.phase >= Phase::Reset)
                    .and_then(|queue| {
                        let position = queue.ring.any_posted()?;
                        let mut completion =
                            queue.ring.finish(queue.handle, position, 0, &self.bus)?;
                        completion.notes.set(Notes::SHARED, true);
                        Some(completion)
                    })
            };
            if let Some(completion) = completion {
                self.draining = Some(index);
                let status = Err(if self.stopped {
                    Failure::CardStopped
                } else {
                    Failure::Flushed
                });
                return Some(Completion {
                    status,
                    ..completion
                });
            }
            self.draining = None;
            self.retire(index);
        }
        None
    }

    /// Retires abandoned queues for as long as that loses no completion.
    pub(super) fn tidy(&mut self) {
        self.listen();
        if self.completions.peek(&self.bus).is_some() {
            return;
        }
        while let Some(index) = self.draining.or_else(|| self.abandoned.take()) {
            let Queues { pairs, shared, .. } = &self.queues;
            let busy = match (
                pairs.at(index),
                shared.at(index.wrapping_sub(pairs.places())),
            ) {
                (Some(pair), _) => {
                    pair.phase >= Phase::Reset
                        && pair.send.outstanding() + pair.receive.outstanding() != 0
                }
                (_, queue) => queue.is_some_and(|queue| {
                    queue.phase >= Phase::Reset && queue.ring.outstanding != 0
                }),
            };
            self.draining = busy.then_some(index);
            if busy {
                return;
            }
            self.retire(index);
        }
    }
}

/// The bytes that a receive's buffers hold: none if an RDMA write used it up.
#[inline(always)]
pub(super) fn filled(marks: Marks, len: u32) -> u32 {
    if marks.kind() == Marks::WRITTEN {
        0
    } else {
        len
    }
}

impl Queues {
    /// The queue pair that an entry starting with `word` is for, if all its requests are simple.
    #[inline(always)]
    pub(super) fn recall(&mut self, word: u32, recent: &mut Recent) -> Option<&mut Pair> {
        if recent.word != u64::from(word) {
            cold_path();
            let place = self.pairs.find(QueueWord::number_in(word))?;
            let pair = self.pairs.at(place)?;
            if pair.send.ledger.needs_care() || pair.receive.ledger.needs_care() {
                return None;
            }
            *recent = Recent {
                word: word.into(),
                offset: pair.handle.offset,
            };
        }
        // SAFETY: `recent` is cleared whenever a queue pair is removed.
        Some(unsafe { self.pairs.at_offset(recent.offset) })
    }
}

/// The completion for the next buffer of the request at `index`.
pub(super) fn next_part(
    ledger: &mut Ledger,
    index: u32,
    origin: Handle,
    filled: Option<u32>,
    bus: &impl Bus,
) -> Completion {
    let (id, buffer, more) = ledger.take_next(index, filled, bus);
    Completion {
        notes: if more { Notes::MORE } else { Notes::empty() },
        ..Completion::bare(origin, filled.is_none(), id, buffer)
    }
}

impl Pair {
    /// Completes the oldest send, given the position of one that has ended if the card said so.
    fn finish_send(&mut self, position: Option<u16>, bus: &impl Bus) -> Option<Completion> {
        let send = &mut self.send;
        let ahead = position.map_or(0, |position| position.wrapping_sub(send.tail as u16));
        if u32::from(ahead) >= send.outstanding() {
            return None;
        }
        let mut completion = next_part(
            &mut send.ledger,
            send.tail & send.mask,
            self.handle,
            None,
            bus,
        );
        completion.notes.set(Notes::IMPLIED, ahead != 0);
        send.tail = send.tail.wrapping_add((!completion.has_more()).into());
        Some(completion)
    }

    fn finish_receive(&mut self, filled: u32, bus: &impl Bus) -> Option<Completion> {
        let receive = &mut self.receive;
        if receive.outstanding() == 0 {
            return None;
        }
        let index = receive.oldest();
        let completion = next_part(&mut receive.ledger, index, self.handle, Some(filled), bus);
        receive.pass((!completion.has_more()).into());
        Some(completion)
    }
}

impl super::ring::SharedRing {
    fn finish(
        &mut self,
        origin: Handle,
        position: u16,
        filled: u32,
        bus: &impl Bus,
    ) -> Option<Completion> {
        if !self.is_posted(position) {
            return None;
        }
        let completion = next_part(&mut self.ledger, position.into(), origin, Some(filled), bus);
        if !completion.has_more() {
            self.free(position, bus);
        }
        Some(completion)
    }
}
