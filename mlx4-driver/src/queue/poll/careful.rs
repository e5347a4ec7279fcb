//! The poll that handles anything: failures, lists, datagrams, shared receive queues, a resize, and the work
//! left by destroyed queues.
//!
//! A completion is large, so there is one, which each step fills in further.

use core::sync::atomic::Ordering::{Acquire, Release};

use bareverbs_hal::{Bus, Platform};

use super::filled;
use super::receive::Receive;
use crate::Qpn;
use crate::queue::completion::{Notes, QueueWord, SourceWord};
use crate::queue::handle::Handle;
use crate::queue::options::Service;
use crate::queue::ring::{Cqe, Ledger, Marks};
use crate::queue::set::{Pair, Queues};
use crate::queue::signal::Phase;
use crate::queue::{Completion, Failure, QueueSet, WITH_SRQ};

/// The most entries that one poll passes over: a card that has gone wrong could write strays for ever.
const PATIENCE: usize = 1024;

impl<P: Platform> QueueSet<P> {
    /// [`poll`](Self::poll) in less code.
    pub(in crate::queue) fn poll_slowly(&mut self) -> Option<Completion> {
        self.careful(true)
    }

    #[inline(never)]
    pub(super) fn careful(&mut self, with_implied: bool) -> Option<Completion> {
        let bus = self.bus.clone();
        let mut patience = PATIENCE;
        while patience > 0 {
            // Before the ring is read: an empty ring then proves that an abandoned queue has no
            // entry left in it.
            self.listen();
            let mut done = Completion::bare(Handle::NONE, false, 0, None);
            let is_wanted = match self.completions.peek(&bus) {
                None => self.drain(&mut done).map(|()| true)?,
                Some((_, marks)) if marks.kind() == Marks::RESIZED => {
                    self.switch_rings();
                    false
                }
                Some((cqe, marks)) if self.fails_probe(&cqe, marks) => {
                    self.completions.consume(&bus);
                    false
                }
                Some((cqe, marks)) => {
                    let fits = self.interpret(&cqe, marks, &mut done).is_some();
                    self.strays = self.strays.saturating_add((!fits).into());
                    if !done.notes.intersects(Notes::MORE.union(Notes::IMPLIED)) {
                        self.completions.consume(&bus);
                    }
                    fits && !done.notes.contains(Notes::DROPPED)
                        && (with_implied || !done.notes.contains(Notes::IMPLIED))
                }
            };
            if is_wanted {
                return Some(done);
            }
            // The ledger bounds the unsignalled requests.
            patience -= usize::from(!done.notes.contains(Notes::IMPLIED));
        }
        None
    }

    fn switch_rings(&mut self) {
        let mut next_ring = self.queues.next_ring.take();
        if self.signals.resize_failed.load(Acquire) {
            (self.completions.successor, next_ring) = (None, None);
        }
        self.completions.switch(&self.bus);
        if next_ring.is_some() {
            self.queues.ring = next_ring;
        }
    }

    /// If the entry is that of a keep-alive probe, which has one only when it fails, takes note.
    fn fails_probe(&mut self, cqe: &Cqe<'_, P::Bus>, marks: Marks) -> bool {
        let pairs = &self.queues.pairs;
        let is_probe = |&place: &u32| {
            let send = pairs.at(place).map(|pair| &pair.send);
            send.is_some_and(|send| send.has_probes() && send.behind(cqe.position()).is_none())
        };
        let failed_send = marks.is_of_send() && marks.kind() == Marks::FAILED;
        let place = failed_send.then(|| pairs.find(QueueWord::number_in(cqe.queue_word())));
        let Some(place) = place.flatten().filter(is_probe) else {
            return false;
        };
        let syndrome = cqe.syndrome();
        self.fail(place, (Failure::from_syndrome(syndrome), syndrome), true);
        true
    }

    /// Completes the request that an entry is for, if there is one.
    fn interpret(
        &mut self,
        cqe: &Cqe<'_, P::Bus>,
        marks: Marks,
        done: &mut Completion,
    ) -> Option<()> {
        let (word, position, details) = (cqe.queue_word(), cqe.position(), cqe.details());
        let (number, is_send) = (QueueWord::number_in(word), marks.is_of_send());
        let has_failed = marks.kind() == Marks::FAILED;
        let is_message = !is_send && !has_failed;
        if is_message && marks.kind() > Marks::RECEIVED_INVALIDATE {
            return None;
        }
        let len = if is_message { cqe.len() } else { 0 };
        let (filled, bus) = (filled(marks, len), &self.bus);
        let Queues { pairs, shared, .. } = &mut self.queues;
        let place = pairs.find(number);
        let source = SourceWord::from_bits(details.source.get());
        let mut syndrome = has_failed.then(|| cqe.syndrome());
        if WITH_SRQ && number & Qpn::XRC_TARGET != 0 && !is_send {
            let queue = shared.at_mut(shared.find(source.number())?)?;
            Receive::shared(&mut queue.ring, position)?.finish(filled, None, done, bus);
            (done.origin, done.notes) = (queue.handle, done.notes.union(Notes::SHARED));
        } else if is_send {
            let pair = pairs.at_mut(place?)?;
            done.origin = pair.handle;
            pair.finish_send(pair.send.behind(position)?, done, bus)?;
        } else {
            let pair = pairs.at_mut(place?)?;
            done.origin = pair.handle;
            let receive = match pair.shared {
                Some(srq) if WITH_SRQ => Receive::shared(&mut shared.get_mut(srq)?.ring, position),
                _ => Receive::oldest(&mut pair.receive),
            }?;
            if !receive.has_overflowed(filled, bus) {
                let is_datagram = is_message && pair.service == Service::Datagram;
                receive.finish(filled, is_datagram.then(|| source.global()), done, bus);
            } else if pair.service.is_connected() {
                // It shares its receives with datagrams, so the card has let this pass.
                receive.finish(0, None, done, bus);
                syndrome = Some(Failure::LOCAL_LENGTH);
            } else {
                receive.repost(bus);
                (pair.too_long, done.notes) = (pair.too_long.saturating_add(1), Notes::DROPPED);
            }
        }
        if is_message && syndrome.is_none() {
            done.note_message(marks, word, len, details);
        } else if let Some(syndrome) = syndrome
            && !done.notes.contains(Notes::IMPLIED)
        {
            let failure = Failure::from_syndrome(syndrome);
            done.status = Err(failure);
            if let Some(place) = place {
                self.fail(place, (failure, syndrome), is_send);
            }
        }
        Some(())
    }

    /// Closes a queue pair that the card has failed, and tells the device of the first cause.
    fn fail(&mut self, place: u32, (failure, syndrome): (Failure, u8), is_send: bool) {
        let Some(pair) = self.queues.pairs.at_mut(place) else {
            return;
        };
        let send_only = is_send && !pair.service.is_reliable();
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
    fn drain(&mut self, done: &mut Completion) -> Option<()> {
        let index = self.next_to_drain()?;
        let (Queues { pairs, shared, .. }, bus) = (&mut self.queues, &self.bus);
        done.status = Err(match self.signals.queues[index as usize].fault.get() {
            Some(fault) => fault,
            None if self.stopped => Failure::CardStopped,
            None => Failure::Flushed,
        });
        let receive = if let Some(pair) = pairs.at_mut(index) {
            done.origin = pair.handle;
            if pair.send.outstanding() != 0 {
                // Unsignalled sends that ended a delivered stream have no CQE to tell of them.
                if self.signals.is_delivered(index) {
                    done.status = Ok(());
                }
                return pair.finish_send(0, done, bus);
            }
            Receive::oldest(&mut pair.receive)
        } else {
            let queue = shared.at_mut(index.wrapping_sub(pairs.places()))?;
            (done.origin, done.notes) = (queue.handle, Notes::SHARED);
            let position = queue.ring.any_posted()?;
            Receive::shared(&mut queue.ring, position)
        };
        receive.map(|receive| receive.finish(0, None, done, bus))
    }

    /// Retires abandoned queues for as long as that loses no completion.
    pub(crate) fn tidy(&mut self) {
        self.listen();
        if self.completions.peek(&self.bus).is_none() {
            self.next_to_drain();
        }
    }

    /// Retires abandoned queues up to the first that has requests left. The ring must be empty.
    fn next_to_drain(&mut self) -> Option<u32> {
        loop {
            let index = self.draining.take().or_else(|| self.abandoned.take())?;
            let Queues { pairs, shared, .. } = &self.queues;
            let has_work = match pairs.at(index) {
                Some(pair) if pair.send.outstanding() != 0 && self.signals.is_delivered(index) => {
                    true
                }
                Some(pair) => {
                    pair.phase >= Phase::Reset
                        && pair.send.outstanding() + pair.receive.outstanding() != 0
                }
                None => shared
                    .at(index.wrapping_sub(pairs.places()))
                    .is_some_and(|queue| {
                        queue.phase >= Phase::Reset && queue.ring.outstanding != 0
                    }),
            };
            if has_work {
                self.draining = Some(index);
                return Some(index);
            }
            self.retire(index);
        }
    }
}

impl Completion {
    /// Takes the next buffer of the request at `index`, and says whether that was its last.
    pub(super) fn take_part(
        &mut self,
        ledger: &mut Ledger,
        index: u32,
        filled: Option<u32>,
        bus: &impl Bus,
    ) -> bool {
        let more;
        (self.id, more) = ledger.take_next(index, filled, &mut self.buffer, bus);
        if more {
            self.notes = self.notes.union(Notes::MORE);
        }
        !more
    }
}

impl Pair {
    /// Completes the oldest send, given that the one `ahead` of it has ended.
    fn finish_send(&mut self, ahead: u32, done: &mut Completion, bus: &impl Bus) -> Option<()> {
        let send = &mut self.send;
        if ahead >= send.outstanding() {
            return None;
        }
        done.marks = Marks::bare(true);
        if ahead != 0 {
            done.notes = Notes::IMPLIED;
        }
        if done.take_part(&mut send.ledger, send.tail & send.mask, None, bus) {
            send.pass();
        }
        Some(())
    }
}
