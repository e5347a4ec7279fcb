//! One attempt to be connected: it carries out a session's steps, and then its I/O.

mod control;
mod io;
mod queues;
mod slots;

use core::time::Duration;

use bareverbs::{
    Buffer, Closed, CmError, ConnectionState, Failure, Instant, Node, NodeState, Platform, Stage,
};

use self::control::Control;
pub(crate) use self::io::Sender;
use self::queues::Queues;
pub(crate) use self::slots::Bits;
use self::slots::Slots;
use crate::session::{Nexus, SCRATCH_LEN, Session};
use crate::{Error, Info, Url};

/// How often a port that is not yet active, or a node that is busy, is tried again.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
/// How long a target has to answer a logout.
const CLOSING_TIME: Duration = Duration::from_secs(2);

/// Where a poll left a link.
pub(crate) enum Progress {
    /// Poll again by then.
    Until(Instant),
    /// The target can reach no memory any more. The link must be dropped.
    Ended(Result<(), Error>),
}

pub(crate) struct Link<P: Platform> {
    /// From when the card runs.
    channel: Option<Channel<P>>,
    /// When to give up, until the disk is ready and once it is closing.
    deadline: Instant,
    ending: Option<Result<(), Error>>,
}

struct Channel<P: Platform> {
    session: Session,
    queues: Queues<P>,
    slots: Slots<P>,
    scratch: Buffer,
    control: Control,
    in_flight: u32,
    /// No wait times out before this.
    next_check: Instant,
    /// Since when the target has taken no command, with none in flight.
    starved_since: Instant,
}

impl<P: Platform> Link<P> {
    pub(crate) fn new(deadline: Instant) -> Self {
        Self {
            channel: None,
            deadline,
            ending: None,
        }
    }

    /// The disk, while it takes I/O.
    pub(crate) fn disk(&self) -> Option<&Info> {
        let channel = self.channel.as_ref().filter(|_| self.ending.is_none())?;
        channel.session.disk()
    }

    /// Its session, from when the card runs.
    pub(crate) fn session(&self) -> Option<&Session> {
        Some(&self.channel.as_ref()?.session)
    }

    /// Why it is ending, if not by design.
    pub(crate) fn cause(&self) -> Option<Error> {
        self.ending?.err()
    }

    pub(crate) fn poll(
        &mut self,
        node: &mut Node<P>,
        nexus: &Nexus,
        now: Instant,
        found: &mut dyn FnMut(Url),
    ) -> Progress {
        if let Some(outcome) = self.ending {
            let closed = self.channel.as_ref().map(|it| it.queues.closed(node));
            return match (closed.unwrap_or(Some(Closed::Here)), outcome) {
                (None, _) => Progress::Until(Instant::NEVER),
                (Some(Closed::Here), _) => Progress::Ended(outcome),
                // A post is refused before the node says why.
                (Some(reason), Err(Error::Node(bareverbs::Error::Post(_)))) => {
                    Progress::Ended(Err(reason.into()))
                }
                (Some(_), _) => Progress::Ended(outcome),
            };
        }
        let outcome = match self.advance(node, nexus, now, found) {
            Ok(None) => Ok(()),
            Ok(Some(next)) if self.disk().is_some() => return Progress::Until(next),
            Ok(Some(next)) if now < self.deadline => {
                return Progress::Until(next.min(self.deadline));
            }
            Ok(Some(_)) => Err(self.stall(node)),
            Err(error) if now < self.deadline && is_premature(node, error) => {
                return Progress::Until(now + RETRY_INTERVAL);
            }
            Err(error) => Err(error),
        };
        self.end(node, outcome);
        Progress::Until(now)
    }

    fn stall(&self, node: &Node<P>) -> Error {
        let Some(channel) = &self.channel else {
            return Error::TimedOut("the card to start");
        };
        // On a link where nothing else is heard, the node waits longer for ARP than a disk does.
        let is_unresolved = |id| {
            node.connection_state(id) == Ok(ConnectionState::Connecting)
                && node.peer_gid(id).is_none()
        };
        match channel.queues.ids().any(is_unresolved) {
            true => Error::TimedOut("the target's address to be found on the network"),
            false => channel.session.stall(),
        }
    }

    /// Says when to be polled again, unless the session is over.
    fn advance(
        &mut self,
        node: &mut Node<P>,
        nexus: &Nexus,
        now: Instant,
        found: &mut dyn FnMut(Url),
    ) -> Result<Option<Instant>, Error> {
        let channel = match &mut self.channel {
            Some(channel) => channel,
            None => match node.state() {
                NodeState::Starting => return Ok(Some(Instant::NEVER)),
                NodeState::Recovering(cause) => return Err(cause.into()),
                _ => Channel::make(&mut self.channel, node, nexus)?,
            },
        };
        if !channel.slots.have_regions() {
            let has_asked = channel.slots.make_regions(node, &channel.queues.pd)?;
            return Ok(Some(if has_asked { now } else { Instant::NEVER }));
        }
        let has_more = channel.take_completions()?;
        let are_up = channel.queues.are_up(node);
        let Some(next) = channel.run_control(node, nexus, now, are_up == Ok(true), found)? else {
            return Ok(None);
        };
        // Only now, since a target may say why it refuses a session and then disconnect.
        if let Err((id, reason)) = are_up
            && !has_more
        {
            let private_data = node.private_data(id, Stage::Closing);
            return Err(channel.session.explain(reason, private_data));
        }
        match has_more {
            true => Ok(Some(now)),
            false => Ok(Some(next.min(channel.watch(now, nexus.options.timeout)?))),
        }
    }

    /// Disconnects at once. Poll the node, and this until it has [ended](Progress::Ended).
    pub(crate) fn end(&mut self, node: &mut Node<P>, outcome: Result<(), Error>) {
        self.ending.get_or_insert(outcome);
        for id in self.channel.iter().flat_map(|channel| channel.queues.ids()) {
            // One that the node has lost needs no ending.
            _ = node.abort(id);
        }
    }

    /// Ends the session in order, if it is up. No command is in flight.
    pub(crate) fn close(&mut self, node: &mut Node<P>, now: Instant) {
        let is_up = self.disk().is_some();
        match &mut self.channel {
            Some(channel) if is_up => {
                channel.session.close();
                self.deadline = now + CLOSING_TIME;
            }
            _ => self.end(node, Ok(())),
        }
    }
}

/// Whether `error` only says that this side is not yet able to connect.
fn is_premature<P: Platform>(node: &Node<P>, error: Error) -> bool {
    use bareverbs::Error::{Cm, Device, PortNotActive};
    match error {
        Error::Node(PortNotActive { .. } | Device(bareverbs::DeviceError::Busy)) => true,
        // Those of the last session may still be on their way out.
        Error::Node(Cm(CmError::TooManyConnections(_))) => true,
        Error::Node(Device(cause)) => node.state() == NodeState::Recovering(cause),
        _ => false,
    }
}

impl<P: Platform> Channel<P> {
    // Its temporaries are then off the stack of every poll.
    #[inline(never)]
    fn make<'a>(
        place: &'a mut Option<Self>,
        node: &mut Node<P>,
        nexus: &Nexus,
    ) -> Result<&'a mut Self, Error> {
        Ok(place.insert(Self {
            queues: Queues::new(node, nexus)?,
            session: Session::new(nexus, node.device().capabilities().node_guid),
            slots: Slots::new(node, 1 + nexus.depth())?,
            scratch: node.buffer(SCRATCH_LEN)?,
            control: Control::Idle,
            in_flight: 0,
            next_check: Instant::ZERO,
            starved_since: Instant::NEVER,
        }))
    }

    /// Says whether more may be waiting: a target that never pauses must not hold a poll up.
    fn take_completions(&mut self) -> Result<bool, Error> {
        for _ in 0..4 * self.slots.len() + 16 {
            let Some(completion) = self.queues.set.poll() else {
                return Ok(false);
            };
            match completion.status() {
                Ok(()) if completion.is_receive() => self.take_message(completion)?,
                Ok(()) => self.slots.note_completion(&completion),
                // The node knows the cause, or will.
                Err(Failure::Flushed | Failure::CardStopped) => {}
                Err(failure) => return Err(failure.into()),
            }
        }
        Ok(true)
    }

    fn take_message(&mut self, completion: bareverbs::Completion) -> Result<(), Error> {
        let (qp, invalidated) = (completion.qp(), completion.invalidated());
        let (Some(qp), Some(buffer)) = (qp, completion.into_buffer()) else {
            return Ok(());
        };
        let scratch = match self.control.takes_text() {
            true => &mut self.scratch[..],
            false => &mut [],
        };
        match self.session.receive(&buffer, scratch)? {
            Some(answer) => self.slots.note_answer(answer, invalidated)?,
            None if invalidated.is_none() => {}
            None => return Err(Error::Protocol("a notice that invalidates a key")),
        }
        // It is refused only if the connection has ended.
        _ = self.queues.set.receive(qp, 0, buffer);
        Ok(())
    }

    /// Fails if the target has kept something waiting for `timeout`. Says when to look again.
    fn watch(&mut self, now: Instant, timeout: Duration) -> Result<Instant, Error> {
        self.starved_since = match self.in_flight == 0 && !self.session.has_room() {
            true => self.starved_since.min(now),
            false => Instant::NEVER,
        };
        if now >= self.next_check {
            self.next_check = self.slots.oldest().min(self.starved_since).min(now) + timeout;
        }
        match (now < self.next_check, self.in_flight) {
            (true, _) => Ok(self.next_check),
            (false, 0) => Err(self.session.stall()),
            (false, _) => Err(Error::TimedOut("the answer to a command")),
        }
    }
}

impl<P: Platform> Drop for Channel<P> {
    fn drop(&mut self) {
        (self.slots).keep_alive(crate::session::Tag::CONTROL_SLOT, &self.scratch);
    }
}
