//! `async` forms, for any executor.
//!
//! One task [runs](AsyncNode::run) the node; others on the same core share it by reference. No
//! future holds a buffer or a half-done step: all of that stays in the node and the queues, so any
//! of them can be cancelled at any point.

mod connection;
mod stream;

use core::cell::{Cell, RefCell};
use core::future::poll_fn;
use core::pin::pin;
use core::task::{Poll, Waker};
use core::time::Duration;

use bareverbs_hal::{Instant, Platform, Table};
use bareverbs_mlx4::{Pending, PortNumber};

use crate::{
    Address, Closed, ConnectionId, DeviceError, Error, Incoming, Listener, Node, NodeState, Options,
};
pub use connection::AsyncConnection;

/// Room for tasks that sleep between two polls of the node, beyond one for each connection.
const SPARE_WAITERS: usize = 16;

/// The tasks to wake after the node's next poll.
struct Waiters {
    wakers: Table<Option<Waker>>,
    len: usize,
    /// Counts the wake-ups, so that a task knows whether it still has its place.
    round: u64,
}

/// The round in which a task went to sleep, and its place then.
type Place = Option<(u64, usize)>;

impl Waiters {
    /// A task that finds no room is woken at once: it then polls, and loses nothing.
    fn add(&mut self, waker: &Waker, place: &mut Place) {
        let index = match *place {
            Some((round, index)) if round == self.round => index,
            _ => self.len,
        };
        let Some(kept) = self.wakers.get_mut(index) else {
            return waker.wake_by_ref();
        };
        *kept = Some(waker.clone());
        (self.len, *place) = (self.len.max(index + 1), Some((self.round, index)));
    }

    fn pop(&mut self) -> Option<Waker> {
        self.round += 1;
        self.len = self.len.checked_sub(1)?;
        self.wakers[self.len].take()
    }
}

/// A [`Node`] that tasks can share.
pub struct AsyncNode<P: Platform> {
    node: RefCell<Node<P>>,
    timeout: Duration,
    waiters: RefCell<Waiters>,
    runner: Cell<Option<Waker>>,
    /// A task has given the node something to do.
    poll_again: Cell<bool>,
}

impl<P: Platform> AsyncNode<P> {
    /// Shares `node`. Each wait ends in [`Error::TimedOut`] after `timeout`.
    ///
    /// It takes table memory for 16 waits more than the node has connections. Waits beyond that, or
    /// all if there is no such memory, keep their tasks awake.
    pub fn new(mut node: Node<P>, timeout: Duration) -> Self {
        let room = node.connection_limit() + SPARE_WAITERS;
        let wakers = Table::from_fn(node.device_mut().table_memory(), room, |_| None);
        let waiters = Waiters {
            wakers: wakers.unwrap_or_else(|_| Table::empty()),
            len: 0,
            round: 0,
        };
        Self {
            node: RefCell::new(node),
            timeout,
            waiters: RefCell::new(waiters),
            runner: Cell::new(None),
            poll_again: Cell::new(false),
        }
    }

    /// Polls the node, and wakes those who wait, until it has stopped or failed.
    ///
    /// `pause` is the executor's part. It must let other tasks run, and end by the time it is given.
    /// A polled card announces nothing, so it should also end as soon as latency demands.
    pub async fn run(&self, mut pause: impl AsyncFnMut(Instant)) -> Result<(), Error> {
        loop {
            self.poll_again.set(false);
            let (now, next, state) = {
                let mut node = self.node.borrow_mut();
                let now = node.now();
                (now, node.poll(now), node.state())
            };
            let waiters = self.waiters.borrow().len;
            core::iter::from_fn(|| self.waiters.borrow_mut().pop())
                .take(waiters)
                .for_each(Waker::wake);
            match state {
                NodeState::Stopped if next > now => return Ok(()),
                NodeState::Failed(fault) if next > now => return Err(fault.into()),
                _ => {}
            }
            let mut pause = pin!(pause(next));
            poll_fn(|context| {
                self.runner.set(Some(context.waker().clone()));
                if self.poll_again.get() {
                    Poll::Ready(())
                } else {
                    pause.as_mut().poll(context)
                }
            })
            .await;
        }
    }

    /// Calls the node's own methods. Those that block would stall every task.
    ///
    /// # Panics
    ///
    /// If `action` uses this shared node too.
    pub fn with<T>(&self, action: impl FnOnce(&mut Node<P>) -> T) -> T {
        self.poll_again.set(true);
        if let Some(runner) = self.runner.take() {
            runner.wake();
        }
        action(&mut self.node.borrow_mut())
    }

    /// Waits until `done` gives a value or an error, as [`Node::wait_for`] does.
    pub async fn wait_for<T>(
        &self,
        what: &'static str,
        mut done: impl FnMut(&mut Node<P>) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        let deadline = self.node.borrow().now() + self.timeout;
        let mut place = None;
        poll_fn(|context| {
            let node = &mut self.node.borrow_mut();
            if let Some(value) = done(node)? {
                return Poll::Ready(Ok(value));
            }
            node.ensure_alive()?;
            if node.now() >= deadline {
                return Poll::Ready(Err(Error::TimedOut(what)));
            }
            self.waiters.borrow_mut().add(context.waker(), &mut place);
            Poll::Pending
        })
        .await
    }

    /// Waits until one of the card's ports is active, and says which.
    pub async fn active(&self) -> Result<PortNumber, Error> {
        let waited = self
            .wait_for("the card to start", |node| Ok(node.active_port()))
            .await;
        self.node.borrow().explain_inactivity(waited)
    }

    /// Waits for an operation of the device.
    pub async fn wait<T>(&self, mut pending: Pending<T>) -> Result<T, Error> {
        self.wait_for("the firmware", |node| node.check(&mut pending))
            .await
    }

    /// [`Node::open`], waiting while the card is busy, starting or recovering.
    pub async fn open(&self, options: &Options) -> Result<AsyncConnection<P>, Error> {
        self.when_idle(|node| match node.state() {
            NodeState::Starting | NodeState::Recovering(_) => Err(DeviceError::Busy.into()),
            _ => AsyncConnection::open(node, options),
        })
        .await
    }

    /// [`with`](Self::with), again for as long as `action` is busy.
    async fn when_idle<T>(
        &self,
        mut action: impl FnMut(&mut Node<P>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let attempt = |node: &mut Node<P>| match action(node) {
            Err(error) if error.is_busy() => Ok(None),
            outcome => outcome.map(Some),
        };
        let outcome = self.wait_for("the card to take commands", attempt).await;
        self.with(|_| outcome)
    }

    /// Waits until a peer asks for a connection.
    pub async fn request(&self, listener: Listener) -> Result<Incoming, Error> {
        self.wait_for("a connection request", |node| node.next_request(listener))
            .await
    }

    /// Connects. If this is cancelled the attempt goes on: see [`connected`](Self::connected).
    pub async fn connect(
        &self,
        connection: impl Into<ConnectionId>,
        to: Address,
        private_data: &[u8],
    ) -> Result<(), Error> {
        let id = connection.into();
        self.when_idle(|node| node.connect(id, to, private_data))
            .await?;
        self.connected(id).await
    }

    /// Accepts. If this is cancelled the attempt goes on: see [`connected`](Self::connected).
    pub async fn accept(
        &self,
        request: &Incoming,
        connection: impl Into<ConnectionId>,
        private_data: &[u8],
    ) -> Result<(), Error> {
        let id = connection.into();
        self.when_idle(|node| node.accept(request, id, private_data))
            .await?;
        self.connected(id).await
    }

    /// Waits as [`Node::wait_connected`] does.
    pub async fn connected(&self, connection: impl Into<ConnectionId>) -> Result<(), Error> {
        let id = connection.into();
        self.wait_for("the connection", |node| node.connected(id))
            .await
    }

    /// Disconnects, and waits until the connection is over.
    pub async fn disconnect(
        &self,
        connection: impl Into<ConnectionId>,
        private_data: &[u8],
    ) -> Result<Closed, Error> {
        let id = connection.into();
        self.with(|node| node.disconnect(id, private_data))?;
        self.closed(id).await
    }

    /// Waits until a connection is over, and says why it is.
    pub async fn closed(&self, connection: impl Into<ConnectionId>) -> Result<Closed, Error> {
        let id = connection.into();
        self.wait_for("the connection to close", |node| node.closed(id))
            .await
    }

    /// The node again.
    pub fn into_inner(self) -> Node<P> {
        self.node.into_inner()
    }
}
