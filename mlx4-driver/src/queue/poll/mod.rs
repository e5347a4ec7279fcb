//! Polling: from the card's entries, which are never trusted, to completions.
//!
//! An entry can only ever finish a request that is outstanding, and takes its buffer out of the
//! ledger as it does. One that fits no such request is counted and passed over.

mod careful;
mod receive;
mod streak;

use core::hint::cold_path;

use bareverbs_hal::Platform;

use super::completion::QueueWord;
use super::hint::QUICK_PATHS;
use super::ring::Marks;
use super::set::{Pair, Queues, Recent};
use super::{Completion, QueueSet};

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
    ///
    /// If `each` panics, completions that it has had may come again, without their buffers.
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
            let streak = match QUICK_PATHS {
                true => self.streak::<OWNED>(limit - done, &mut each),
                false => 0,
            };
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
        if !QUICK_PATHS {
            return self.careful(OWNED);
        }
        match self.quick::<OWNED>() {
            Quick::Done(completion) => Some(completion),
            Quick::Empty if self.is_settled() => None,
            _ => {
                cold_path();
                // Moved field by field, so that the quick path's result need not pass through the
                // memory that this call returns in.
                let completion = self.careful(OWNED)?;
                Some(Completion {
                    id: completion.id,
                    ..completion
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
        if marks.is_among(Marks::PLAIN_RECEIVES) {
            if pair.receive.outstanding() == 0 {
                return Quick::Unusual;
            }
            let (receive, len) = (&mut pair.receive, cqe.len());
            let index = receive.oldest();
            receive.pass(1);
            // SAFETY: as above.
            let (id, buffer) = unsafe { receive.ledger.record(index) }
                .finish::<OWNED>(Some(filled(marks, len)), bus);
            let mut completion = Completion::bare(pair.handle, false, id, buffer);
            completion.note_message(marks, word, len, cqe.details());
            completions.consume(bus);
            Quick::Done(completion)
        } else if marks.is_among(Marks::PLAIN_SENDS) {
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
        } else {
            Quick::Unusual
        }
    }
}

/// The bytes that a receive's buffers hold: none if an RDMA write used it up.
#[inline(always)]
fn filled(marks: Marks, len: u32) -> u32 {
    if marks.kind() == Marks::WRITTEN {
        0
    } else {
        len
    }
}

impl Queues {
    /// The queue pair that an entry starting with `word` is for, if all its requests are simple.
    /// Those of datagrams are not.
    #[inline(always)]
    fn recall(&mut self, word: u32, recent: &mut Recent) -> Option<&mut Pair> {
        if recent.word == u64::from(word) {
            // SAFETY: `recent` is cleared whenever a queue pair is removed.
            return Some(unsafe { self.pairs.at_offset(recent.offset) });
        }
        cold_path();
        let pair = self.pairs.by_number(QueueWord::number_in(word))?;
        let takes_datagrams = pair.receive.overflow.is_some();
        if takes_datagrams || pair.send.needs_care() || pair.receive.ledger.needs_care() {
            return None;
        }
        *recent = Recent {
            word: word.into(),
            offset: pair.handle.offset,
        };
        Some(pair)
    }
}
