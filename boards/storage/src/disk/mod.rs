//! A remote disk: its requests, and the links that carry them, one after another.

mod blocking;
mod queue;
mod request;

use core::fmt;
use core::time::Duration;

use bareverbs::{Buffer, Instant, Node, NodeState, Platform, Refused};

pub(crate) use self::blocking::wait;
use self::queue::Queue;
pub(crate) use self::queue::{Collector, Ticket};
pub use self::request::{Completion, Request};
use crate::link::{Link, Progress};
use crate::session::Nexus;
use crate::{Error, Info, Options, Url};

/// The least time from one attempt to connect to the next.
const RECONNECT_INTERVAL: Duration = Duration::from_millis(250);
/// The same while the target is still busy with the last session.
const FENCE_INTERVAL: Duration = Duration::from_secs(1);
/// The least time that an attempt gets, since tgtd crashes if one is withdrawn while it accepts.
const SHORTEST_ATTEMPT: Duration = Duration::from_secs(2);

/// Where a disk stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// It has never been ready. Requests wait, and the first refusal fails them.
    Connecting,
    /// It carries out requests.
    Ready,
    /// Its connection is lost, last for this reason. Requests wait.
    Reconnecting(Error),
    /// It could not connect, or not again in time, and its requests have failed. The next one
    /// makes it try anew.
    Failed(Error),
    /// It finishes its requests, and then logs out.
    Closing,
    /// It has disconnected for good.
    Closed,
}

/// A namespace or a LUN of a target.
///
/// Every method that takes a node must be given the one that the disk was opened on. Dropping a
/// disk disconnects it; the buffers that it holds are freed once the target cannot reach them.
pub struct Disk<P: Platform> {
    nexus: Nexus,
    state: State,
    link: Option<Link<P>>,
    queue: Queue,
    info: Option<Info>,
    next_attempt: Instant,
    /// When it gives up reconnecting. The next attempt fills in a `None`.
    deadline: Option<Instant>,
    /// When the link that is ending stopped being ready.
    lost_at: Option<Instant>,
    wants_closing: bool,
    reconnections: u32,
    staging: Option<Buffer>,
}

impl<P: Platform> Disk<P> {
    /// Makes a disk of a URL with a namespace or a LUN. The polls that follow wait for the node's
    /// port and connect; the port needs an [IP address](Node::add_address).
    pub fn open(node: &mut Node<P>, url: &Url, options: &Options) -> Result<Self, Error> {
        if url.unit.is_none() {
            let why = "the URL names no disk: it must end in a name and a namespace ID or LUN";
            return Err(Error::Invalid(why));
        }
        Ok(Self {
            nexus: Nexus::new(node, url, options)?,
            state: State::Connecting,
            link: None,
            queue: Queue::new(node, options)?,
            info: None,
            next_attempt: Instant::ZERO,
            deadline: None,
            lost_at: None,
            wants_closing: false,
            reconnections: 0,
            staging: None,
        })
    }

    /// Where it is.
    pub fn url(&self) -> &Url {
        &self.nexus.url
    }

    /// Its size and identity, from when it is first ready.
    pub fn info(&self) -> Option<&Info> {
        self.info.as_ref()
    }

    /// Where it stands.
    pub fn state(&self) -> State {
        match self.state {
            state if state != State::Closed && self.wants_closing => State::Closing,
            state => state,
        }
    }

    /// How often it has become ready again.
    pub fn reconnections(&self) -> u32 {
        self.reconnections
    }

    /// Queues a request for the next [`poll`](Self::poll). It is refused only if the disk
    /// [is busy](Error::is_busy) or closed; whatever else is wrong shows in its completion.
    ///
    /// Requests run at the same time, and complete in any order.
    pub fn submit(&mut self, request: Request) -> Result<(), Refused<Request, Error>> {
        self.enqueue(request, Collector::Anyone).map(drop)
    }

    pub(crate) fn enqueue(
        &mut self,
        request: Request,
        collector: Collector,
    ) -> Result<Ticket, Refused<Request, Error>> {
        let refuse = |error, value| Refused { error, value };
        if self.wants_closing {
            return Err(refuse(Error::Closed, request));
        }
        self.revive();
        let added = self.queue.add(request, collector);
        added.map_err(|request| refuse(Error::Busy, request))
    }

    /// Gives an idle disk that is not connected its full time again.
    pub(crate) fn revive(&mut self) {
        if self.queue.is_idle() {
            (self.deadline, self.lost_at) = (None, None);
        }
        if let State::Failed(cause) = self.state {
            self.state = match self.info {
                Some(_) => State::Reconnecting(cause),
                None => State::Connecting,
            };
        }
    }

    /// The oldest completion that has not been collected.
    pub fn next_completion(&mut self) -> Option<Completion> {
        self.queue.next_completion()
    }

    pub(crate) fn take(&mut self, ticket: Ticket) -> Option<Completion> {
        self.queue.take(ticket)
    }

    pub(crate) fn unfinished(&self) -> usize {
        self.queue.unfinished
    }

    pub(crate) fn abandon(&mut self, ticket: Ticket) {
        self.queue.abandon(ticket);
    }

    /// Has it finish its requests, log out and disconnect. Poll until it is [`State::Closed`].
    pub fn begin_close(&mut self) {
        self.wants_closing = true;
    }

    /// Takes in answers, sends what was submitted with one doorbell, and keeps the disk connected.
    /// Returns the latest time at which to poll the node, and then this, again.
    pub fn poll(&mut self, node: &mut Node<P>) -> Instant {
        let now = node.now();
        if self.wants_closing && self.queue.is_idle() && !self.is_leaving() {
            self.state = State::Closing;
            self.link.iter_mut().for_each(|link| link.close(node, now));
        }
        let Some(link) = &mut self.link else {
            return self.start_link(node, now);
        };
        let progress = link.poll(node, &self.nexus, now, &mut drop);
        if let Some(alarm) = self.queue.collect(link, now) {
            link.end(node, Err(alarm));
        }
        match progress {
            Progress::Until(next) => match self.serve(now) {
                Ok(own) => next.min(own),
                Err(cause) => {
                    (self.link.iter_mut()).for_each(|link| link.end(node, Err(cause)));
                    now
                }
            },
            Progress::Ended(outcome) => {
                self.lose_link(now, outcome.err().unwrap_or(Error::Closed));
                now
            }
        }
    }

    fn is_leaving(&self) -> bool {
        matches!(self.state, State::Closing | State::Closed)
    }

    /// Follows the link's state, and gives it commands. Says when there is more to do.
    fn serve(&mut self, now: Instant) -> Result<Instant, Error> {
        let Some(link) = &mut self.link else {
            return Ok(now);
        };
        let info = match (link.disk(), self.state, &mut self.info) {
            (Some(_), State::Ready, Some(info)) => info,
            (Some(found), _, known) => {
                if let Some(known) = known {
                    known.check_same_disk(found)?;
                    self.reconnections = self.reconnections.saturating_add(1);
                }
                log!(
                    info,
                    "{} is ready: {} bytes, {}",
                    self.nexus.url,
                    found.bytes(),
                    found.id
                );
                (self.state, self.lost_at) = (State::Ready, None);
                known.insert(found.clone())
            }
            (None, State::Ready, _) => {
                let cause = link.cause().unwrap_or(Error::Closed);
                log!(warn, "{}: reconnecting, since {cause}", self.nexus.url);
                (self.state, self.lost_at) = (State::Reconnecting(cause), Some(now));
                return Ok(now);
            }
            (None, ..) => return Ok(Instant::NEVER),
        };
        let next = self.queue.next_sending();
        if let Some(mut sender) = link.sender(now, next <= now)?
            && next <= now
        {
            self.queue.send(&mut sender, info)?;
        }
        Ok(match next > now {
            _ if self.wants_closing && self.queue.is_idle() => now,
            true => next,
            false => Instant::NEVER,
        })
    }

    fn start_link(&mut self, node: &Node<P>, now: Instant) -> Instant {
        let timeout = now + self.nexus.options.timeout;
        let deadline = match self.state {
            State::Connecting => timeout,
            State::Reconnecting(cause) => {
                let patience = self.nexus.options.reconnect_time;
                let is_new = self.deadline.is_none();
                let deadline = *self.deadline.get_or_insert(now + patience);
                let is_dead = matches!(node.state(), NodeState::Stopped | NodeState::Failed(_));
                if is_dead || now >= deadline && !is_new {
                    return self.fail(cause);
                }
                if now < self.next_attempt && !is_new {
                    return self.next_attempt.min(deadline);
                }
                // With no time to reconnect in, a new request still gets one attempt.
                if deadline > now {
                    deadline.max(now + SHORTEST_ATTEMPT).min(timeout)
                } else {
                    timeout
                }
            }
            State::Closing => {
                self.state = State::Closed;
                return Instant::NEVER;
            }
            _ => return Instant::NEVER,
        };
        self.nexus.fence.take_if(|fence| now >= fence.until);
        (self.link, self.next_attempt) = (Some(Link::new(deadline)), now + RECONNECT_INTERVAL);
        now
    }

    fn lose_link(&mut self, now: Instant, cause: Error) {
        let Some(link) = self.link.take() else {
            return;
        };
        log!(debug, "{}: disconnected: {cause}", self.nexus.url);
        let has_passed = link.session().is_some_and(|it| !it.is_fenced());
        let was_fenced = self.nexus.fence.take_if(|_| has_passed).is_some();
        if self.queue.has_writes_in_flight() {
            self.nexus.fence = link.session().and_then(|session| session.fence(now));
        }
        if self.nexus.fence.is_some() && matches!(cause, Error::Interrupted(_)) {
            self.next_attempt = now + FENCE_INTERVAL;
        }
        let deadline = self.queue.interrupt(&link, self.lost_at.unwrap_or(now));
        let was_ready = self.state == State::Ready || self.lost_at.take().is_some();
        self.deadline = Some(deadline).filter(|_| was_ready).or(self.deadline);
        self.state = match (self.state, cause) {
            (State::Closing, _) => State::Closing,
            (State::Connecting, _) | (_, Error::DiskChanged(_)) => {
                self.fail(cause);
                return;
            }
            // That session was there only to pass the fence.
            (State::Reconnecting(last), Error::Closed) if was_fenced => {
                self.next_attempt = now;
                State::Reconnecting(last)
            }
            // An attempt that the deadline cut short says less than the one before.
            (State::Reconnecting(last), Error::TimedOut(_))
                if !was_ready && self.deadline.is_some_and(|deadline| now >= deadline) =>
            {
                State::Reconnecting(last)
            }
            _ => State::Reconnecting(cause),
        };
    }

    fn fail(&mut self, cause: Error) -> Instant {
        log!(warn, "{} has failed: {cause}", self.nexus.url);
        self.queue.fail(cause);
        self.state = State::Failed(cause);
        Instant::ZERO
    }
}

impl<P: Platform> Drop for Disk<P> {
    fn drop(&mut self) {
        self.link
            .iter_mut()
            .for_each(|link| self.queue.entrust(link));
    }
}

impl<P: Platform> fmt::Debug for Disk<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Disk")
            .field("url", self.url())
            .field("state", &self.state())
            .finish_non_exhaustive()
    }
}
