//! A node that tasks share, and the task that runs it.

use core::fmt;
use core::future::poll_fn;
use core::ops::ControlFlow;
use core::pin::pin;
use core::task::{Context, Poll};

use bareverbs_hal::{Instant, Platform, Shared};

use super::hub::Hub;
use super::line::{Line, Turn};
use super::lock::{Local, Lock, Locked};
use crate::{
    Access, Buffer, Closed, Config, ConnectionId, DeviceError, Error, Event, Exposed, Node,
    NodeState, Pd, Pending, PortNumber,
};

/// A [`Node`] that tasks share. Clones are the same node, which shuts down with the last of them
/// and of its connections.
pub struct AsyncNode<P: Platform, L: Lock = Local> {
    pub(super) hub: Locked<Hub<P, L>, L>,
}

impl<P: Platform> AsyncNode<P> {
    /// Shares `node` among the tasks of one core. One of them must [`run`](Self::run) it.
    pub fn new(node: Node<P>) -> Result<Self, Error> {
        Self::with_lock(node)
    }
}

impl<P: Platform, L: Lock> AsyncNode<P, L> {
    /// Like [`new`](AsyncNode::new), for any lock.
    pub fn with_lock(mut node: Node<P>) -> Result<Self, Error> {
        let room = Shared::reserve(node.device_mut().table_memory())?;
        let hub = Locked::fill(room, Hub::new(node)?);
        Ok(Self { hub })
    }

    /// The table memory that it takes beyond [`Config::table_bytes`].
    pub const fn table_bytes(config: &Config) -> usize {
        Locked::<Hub<P, L>, L>::BYTES + Hub::<P, L>::table_bytes(config)
    }

    /// Polls the node when the card interrupts or a task has given it work, until it has stopped
    /// or failed. Nothing else that is awaited here ends without it.
    ///
    /// `timer` is the executor's: it ends at the time given, by the platform's clock, or sooner.
    pub async fn run(&self, mut timer: impl AsyncFnMut(Instant)) -> Result<(), Error> {
        loop {
            let (until, flow) = poll_fn(|context| Poll::Ready(self.turn(context))).await;
            if let ControlFlow::Break(outcome) = flow {
                return outcome;
            }
            let (mut timer, mut has_yielded) = (pin!(timer(until)), false);
            let mut is_due = false;
            poll_fn(|context| {
                is_due = is_due
                    || self.is_wanted(context)
                    || self.poll_interrupt(context).is_ready()
                    || timer.as_mut().poll(context).is_ready();
                if is_due && has_yielded {
                    return Poll::Ready(());
                }
                // A busy node must not keep the tasks that it has woken from running.
                if is_due {
                    context.waker().wake_by_ref();
                }
                has_yielded = true;
                Poll::Pending
            })
            .await;
        }
    }

    pub(crate) fn turn(&self, context: &Context<'_>) -> (Instant, ControlFlow<Result<(), Error>>) {
        self.hub.with(|hub| hub.turn(context.waker()))
    }

    /// Whether a task has given the node work since its last turn. If not, the next that does wakes `context`.
    pub(crate) fn is_wanted(&self, context: &Context<'_>) -> bool {
        self.hub.with(|hub| {
            let is_idle = hub.runner.is_asleep();
            if is_idle {
                hub.runner.sleep(context.waker());
            }
            !is_idle
        })
    }

    fn poll_interrupt(&self, context: &mut Context<'_>) -> Poll<()> {
        self.peek(|node| (node.notifier()).map_or(Poll::Pending, |card| card.poll_wait(context)))
    }

    /// Begins to shut the node down if nothing but the caller needs it, and says whether it has.
    #[cfg(feature = "tokio")]
    pub(crate) fn wind_down(&self) -> bool {
        let is_abandoned = self.hub.is_unique() && !self.hub.with(|hub| hub.is_lingering());
        if is_abandoned {
            self.with(Node::begin_shutdown);
        }
        is_abandoned
    }

    /// Shuts the node down without its task, and ends every wait.
    #[cfg(feature = "tokio")]
    pub(crate) fn stop(&self) {
        self.hub.with(|hub| {
            if let Err(Error::Closed(why)) = hub.node.shutdown() {
                hub.loss.get_or_insert(why);
            }
            _ = hub.turn(core::task::Waker::noop());
            hub.end(DeviceError::NotRunning.into());
        });
    }

    /// Calls the node's own methods. Leave its polls and events to [`run`](Self::run), and use
    /// none that block.
    ///
    /// `action` must not use or drop a handle of this node: that would panic, or with a mutex deadlock.
    pub fn with<T>(&self, action: impl FnOnce(&mut Node<P>) -> T) -> T {
        self.hub.with(|hub| {
            hub.runner.wake();
            action(&mut hub.node)
        })
    }

    pub(crate) fn peek<T>(&self, look: impl FnOnce(&Node<P>) -> T) -> T {
        self.hub.with(|hub| look(&hub.node))
    }

    /// Waits until `done` gives a value or an error. It is asked after every poll of the node,
    /// which the completion of any set of the program's own causes too.
    ///
    /// Every task that waits here is woken each time, so leave it to a few.
    pub async fn wait_for<T>(
        &self,
        mut done: impl FnMut(&mut Node<P>) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        let attempt = |hub: &mut Hub<P, L>, _: Turn<'_>| {
            let outcome = hub.attempt(|hub| done(&mut hub.node));
            // It may have queued commands, or polled a set that must now be armed.
            if outcome.is_ready() || hub.node.arm(Instant::NEVER) <= hub.node.now() {
                hub.runner.wake();
            }
            outcome
        };
        self.hub.wait(|hub| &mut hub.watchers, attempt).await
    }

    /// Waits in turn for something that all in `line` wait for.
    pub(super) async fn in_line<T>(
        &self,
        line: impl Fn(&mut Hub<P, L>) -> &mut Line,
        mut done: impl FnMut(&mut Hub<P, L>) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        self.hub
            .wait(line, |hub, turn| {
                if !turn.is_first {
                    return Poll::Pending;
                }
                let outcome = hub.attempt(&mut done);
                if outcome.is_ready() {
                    hub.runner.wake();
                }
                outcome
            })
            .await
    }

    /// Repeats `action` for as long as the card is busy, starting or recovering, or is freeing the room for it.
    pub(super) async fn when_idle<T>(
        &self,
        mut action: impl FnMut(&mut Hub<P, L>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let attempt = |hub: &mut Hub<P, L>| match hub.node.state() {
            NodeState::Starting | NodeState::Recovering(_) => Ok(None),
            _ => match action(hub) {
                Err(error) if error.is_busy() || hub.will_have_room(&error) => Ok(None),
                outcome => outcome.map(Some),
            },
        };
        self.in_line(|hub| &mut hub.for_room, attempt).await
    }

    /// Waits for a connection's state to give `done` a value.
    pub(super) async fn watch<T>(
        &self,
        id: ConnectionId,
        mut done: impl FnMut(&mut Node<P>) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        self.hub
            .wait(
                |hub| &mut hub.members[id.index()].watchers,
                |hub, _| hub.attempt(|hub| done(&mut hub.node)),
            )
            .await
    }

    pub(super) async fn closed(&self, id: ConnectionId) -> Result<Closed, Error> {
        self.watch(id, |node| node.closed(id)).await
    }

    /// Waits until one of the card's ports is active, and says which.
    pub async fn active(&self) -> Result<PortNumber, Error> {
        self.in_line(|hub| &mut hub.for_port, |hub| Ok(hub.node.active_port()))
            .await
    }

    /// Waits until peers can find `port` by each of its IP addresses.
    #[cfg(feature = "ip")]
    pub async fn ip_ready(&self, port: PortNumber) -> Result<(), Error> {
        if self.peek(|node| node.addresses(port).is_empty()) {
            return Err(DeviceError::Invalid("the port has no IP address: add one first").into());
        }
        self.wait_for(|node| Ok(node.ip_ready(port)?.then_some(())))
            .await
    }

    /// Waits for an operation of the device, from [`with`](Self::with).
    pub async fn wait<T>(&self, mut pending: Pending<T>) -> Result<T, Error> {
        self.in_line(
            |hub| &mut hub.for_firmware,
            |hub| hub.node.check(&mut pending),
        )
        .await
    }

    /// How often the node has been polled, which shows whether it sleeps.
    pub fn polls(&self) -> u64 {
        self.hub.with(|hub| hub.turns)
    }

    /// [`Node::buffer`].
    pub fn buffer(&self, len: usize) -> Result<Buffer, Error> {
        self.hub.with(|hub| hub.node.buffer(len))
    }

    /// Lets the peers of `pd` reach `buffer`, as [`Device::expose`](crate::driver::Device::expose) does.
    pub async fn expose(
        &self,
        pd: &Pd,
        buffer: Buffer,
        access: Access,
    ) -> Result<Exposed<P>, Error> {
        let mut buffer = Some(buffer);
        let exposing = self.when_idle(|hub| {
            let memory = buffer.take().ok_or(DeviceError::AlreadyTaken)?;
            let refused = |refused: crate::Refused<Buffer>| {
                buffer = Some(refused.value);
                refused.error.into()
            };
            (hub.node.device_mut().expose(pd, memory, access)).map_err(refused)
        });
        let exposing = exposing.await?;
        self.wait(exposing).await
    }

    /// Waits for the next [event](Node::next_event) that no handle is there to hear: those of the
    /// card, its ports and addresses, and of connections that have been dropped.
    pub async fn next_event(&self) -> Result<Event, Error> {
        self.in_line(|hub| &mut hub.for_events, |hub| Ok(hub.next_event()))
            .await
    }

    /// Closes every connection after its sends and stops the card, as [`Node::shutdown`] does.
    pub async fn shutdown(&self) -> Result<(), Error> {
        let settled = |hub: &mut Hub<P, L>, _: Turn<'_>| match hub.is_lingering() {
            true => Poll::Pending,
            false => Poll::Ready(()),
        };
        self.hub.wait(|hub| &mut hub.watchers, settled).await;
        self.with(Node::begin_shutdown);
        self.wait_for(|node| Ok((node.state() == NodeState::Stopped).then_some(())))
            .await?;
        let loss = self.hub.with(|hub| hub.loss.take());
        loss.map_or(Ok(()), |why| Err(why.into()))
    }
}

impl<P: Platform, L: Lock> Hub<P, L> {
    /// Asks `done`, and fails if more polling could not change its answer.
    fn attempt<T>(
        &mut self,
        done: impl FnOnce(&mut Self) -> Result<Option<T>, Error>,
    ) -> Poll<Result<T, Error>> {
        match done(self)? {
            Some(value) => Poll::Ready(Ok(value)),
            None => self
                .node
                .ensure_alive()
                .map_or_else(|error| Poll::Ready(Err(error)), |()| Poll::Pending),
        }
    }
}

impl<P: Platform, L: Lock> Clone for AsyncNode<P, L> {
    fn clone(&self) -> Self {
        Self {
            hub: self.hub.clone(),
        }
    }
}

impl<P: Platform, L: Lock> fmt::Debug for AsyncNode<P, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncNode").finish_non_exhaustive()
    }
}
