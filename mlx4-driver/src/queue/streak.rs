//! Polling many completions at once.
//!
//! Entries tend to come in streaks from one queue. Whatever bounds a streak (the caller's limit,
//! the requests outstanding, the ends of two rings) is worked out once, and the counts stay in
//! registers until it ends.

use bareverbs_hal::Platform;

use super::poll::filled;
use super::ring::Marks;
use super::{Completion, QueueSet};

impl<P: Platform> QueueSet<P> {
    /// Hands over up to `limit` successes of one queue, and says how many.
    #[inline(always)]
    pub(super) fn streak<const OWNED: bool>(
        &mut self,
        limit: usize,
        each: &mut impl FnMut(Completion),
    ) -> usize {
        let Self {
            queues,
            completions,
            recent,
            bus,
            ..
        } = self;
        let mut cursor = completions.cursor();
        let Some((first, marks)) = cursor.peek(bus) else {
            return 0;
        };
        let word = first.queue_word();
        let Some(pair) = queues.recall(word, recent) else {
            return 0;
        };
        let (origin, limit) = (pair.handle, limit.min(completions.before_end()));
        let done;
        if marks.is_of_send() {
            let send = &mut pair.send;
            let (start, head) = (send.tail, send.head);
            let mut tail = start;
            for record in send.ledger.span(
                start & send.mask,
                limit.min(head.wrapping_sub(start) as usize),
            ) {
                let Some((cqe, _)) = cursor.peek_among(Marks::PLAIN_SENDS, bus) else {
                    break;
                };
                if cqe.queue_word() != word {
                    break;
                }
                let position = cqe.position();
                if position == tail as u16 {
                    // SAFETY: at most one step for each of `limit` records.
                    unsafe { cursor.step() };
                } else if !OWNED
                    || u32::from(position.wrapping_sub(tail as u16)) >= head.wrapping_sub(tail)
                {
                    break;
                }
                tail = tail.wrapping_add(1);
                let (id, buffer) = record.finish::<OWNED>(None, bus);
                each(Completion::bare(origin, true, id, buffer));
            }
            (send.tail, done) = (tail, tail.wrapping_sub(start) as usize);
        } else {
            let receive = &mut pair.receive;
            let (start, outstanding) = (receive.oldest(), receive.outstanding() as usize);
            for record in receive.ledger.span(start, limit.min(outstanding)) {
                let Some((cqe, marks)) = cursor.peek_among(Marks::PLAIN_RECEIVES, bus) else {
                    break;
                };
                if cqe.queue_word() != word {
                    break;
                }
                let len = cqe.len();
                let (id, buffer) = record.finish::<OWNED>(Some(filled(marks, len)), bus);
                // SAFETY: one step for each of `limit` records.
                unsafe { cursor.step() };
                each(Completion::bare(origin, false, id, buffer).received(
                    marks,
                    word,
                    len,
                    cqe.details(),
                ));
            }
            done = completions.distance(cursor);
            receive.pass(done as u32);
        }
        completions.catch_up(cursor, bus);
        done
    }
}
