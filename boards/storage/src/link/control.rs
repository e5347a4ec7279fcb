//! Carrying out a session's own steps, one at a time.

#![expect(unsafe_code, reason = "opens the scratch memory to the target")]

use bareverbs::{Instant, Node, Platform, Request};

use super::Channel;
use crate::session::{Capsule, Context, Data, Direction, Nexus, Queue, Step, Tag};
use crate::{Error, Url};

const SLOT: usize = Tag::CONTROL_SLOT;

/// The step that is under way.
pub(super) enum Control {
    Idle,
    /// The node has yet to take the request to connect.
    Dialing(Queue, heapless::Vec<u8, 32>),
    /// With keyed data, the scratch memory is the target's.
    Exchanging(Queue, Data),
}

impl Control {
    pub(super) fn takes_text(&self) -> bool {
        matches!(self, Self::Exchanging(_, Data::Appended(_)))
    }
}

impl<P: Platform> Channel<P> {
    /// Says when to be called again, unless the session is over.
    pub(super) fn run_control(
        &mut self,
        node: &mut Node<P>,
        nexus: &Nexus,
        now: Instant,
        is_connected: bool,
        found: &mut dyn FnMut(Url),
    ) -> Result<Option<Instant>, Error> {
        let outcome = match self.control {
            Control::Idle => None,
            Control::Dialing(queue, ref private_data) => {
                let commands = nexus.depth() * usize::from(queue == self.session.io_queue());
                (self.queues).dial(node, nexus, queue, commands, private_data)?;
                self.control = Control::Idle;
                return Ok(Some(now));
            }
            Control::Exchanging(queue, data) => {
                let Some(outcome) = self.await_exchange(queue, data, now, is_connected)? else {
                    return Ok(Some(Instant::NEVER));
                };
                Some(outcome)
            }
        };
        let scratch = &mut self.scratch[..];
        let cx = &mut Context {
            nexus,
            now,
            scratch,
            found,
        };
        if let Some(outcome) = outcome {
            self.session.conclude(cx, outcome)?;
        }
        let is_over = self.session.is_over();
        if is_over || !is_connected {
            return Ok((!is_over).then_some(Instant::NEVER));
        }
        match self.session.step(cx, self.slots.next_tag(SLOT))? {
            Step::Connect(queue, data) => self.control = Control::Dialing(queue, data),
            Step::Receive { queue, count, len } => {
                self.queues.post_receives(node, queue, count, len)?;
            }
            Step::Exchange(queue, capsule, data) => {
                self.begin_exchange(node, queue, capsule, data)?;
                self.slots.note_sent(SLOT, now);
                return Ok(Some(Instant::NEVER));
            }
            Step::Wait(until) => return Ok(Some(until)),
        }
        Ok(Some(now))
    }

    fn begin_exchange(
        &mut self,
        node: &mut Node<P>,
        queue: Queue,
        mut capsule: Capsule,
        data: Data,
    ) -> Result<(), Error> {
        let mut batch = self.queues.set.batch(self.queues.qp(queue)?)?;
        self.control = Control::Exchanging(queue, data);
        match data {
            Data::None => {}
            Data::Keyed(direction, len) => {
                if direction == Direction::FromTarget {
                    self.scratch[..len].fill(0);
                }
                // SAFETY: nothing touches it while `control` says so, and a dropped channel has
                // the slot keep it alive.
                let remote = unsafe {
                    (self.slots).register(&mut batch, SLOT, &self.scratch, 0..len, direction)
                }?;
                self.session.attach(&mut capsule, direction, remote);
            }
            Data::Appended(len) => {
                let mut message = node.buffer(capsule.len() + len)?;
                let (head, text) = message.split_at_mut(capsule.len());
                head.copy_from_slice(&capsule);
                text.copy_from_slice(&self.scratch[..len]);
                return Ok(batch.post(Request::send(message))?);
            }
        }
        Ok(batch.post(Request::send(&capsule[..]))?)
    }

    /// The outcome, once the exchange is done and the scratch memory ours again.
    fn await_exchange(
        &mut self,
        queue: Queue,
        data: Data,
        now: Instant,
        is_connected: bool,
    ) -> Result<Option<Result<(), Error>>, Error> {
        if is_connected && self.slots.owes_invalidation(SLOT) {
            let mut batch = self.queues.set.batch(self.queues.qp(queue)?)?;
            self.slots.invalidate(&mut batch, SLOT..SLOT + 1, now)?;
        }
        let Some(outcome) = self.slots.take_control() else {
            return Ok(None);
        };
        if let Data::Keyed(Direction::FromTarget, len) = data {
            self.scratch.set_len(len)?;
            // SAFETY: the slot is done, and those bytes were registered.
            unsafe { self.queues.set.reclaim(&mut self.scratch) };
            self.scratch.reset_len();
        }
        self.control = Control::Idle;
        Ok(Some(outcome))
    }
}
