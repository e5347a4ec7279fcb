//! Calls that poll until something has happened, or a deadline has passed.

use core::task::Poll;
use core::time::Duration;

use bareverbs_hal::Platform;
use bareverbs_mlx4::{Pending, PortNumber, PortState};

use super::{Incoming, Node};
use crate::{Closed, ConnectionId, ConnectionState, DeviceError, Error, Listener, NodeState};

/// What is waited for may raise no interrupt, as a peer's write does not. So a wait sleeps for no
/// longer than this, or than it has lasted so far.
const FIRST_SLEEP: Duration = Duration::from_millis(1);

impl<P: Platform> Node<P> {
    /// Polls until `done` gives a value or an error. At the deadline the error names `what`.
    ///
    /// If the card fails meanwhile, that is the error, unless the node
    /// [restarts by itself](crate::Config::auto_restart).
    pub fn wait_for<T>(
        &mut self,
        timeout: Duration,
        what: &'static str,
        mut done: impl FnMut(&mut Self) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        let mut value = None;
        let finished = self.poll_until(timeout, &mut |node| {
            value = done(node)?;
            Ok(value.is_some())
        });
        finished.and(value.ok_or(Error::TimedOut(what)))
    }

    /// Polls until the card runs and one of its ports is active, and says which.
    pub fn wait_active(&mut self, timeout: Duration) -> Result<PortNumber, Error> {
        let waited = self.wait_for(timeout, "the card to start", |node| Ok(node.active_port()));
        self.explain_inactivity(waited)
    }

    /// Replaces the timeout of a wait for an active port with its cause.
    pub(crate) fn explain_inactivity(
        &self,
        waited: Result<PortNumber, Error>,
    ) -> Result<PortNumber, Error> {
        if let NodeState::Recovering(cause) = self.state() {
            return Err(cause.into());
        }
        match (waited, self.furthest_port()) {
            (Err(Error::TimedOut(_)), Some((port, state))) => {
                Err(Error::PortNotActive { port, state })
            }
            _ => waited,
        }
    }

    /// Polls until a peer asks for a connection.
    #[doc(alias = "rdma_get_request")]
    pub fn wait_request(
        &mut self,
        listener: Listener,
        timeout: Duration,
    ) -> Result<Incoming, Error> {
        self.wait_for(timeout, "a connection request", |node| {
            node.next_request(listener)
        })
    }

    /// Polls until a connection is up, or in [`ConnectionState::Replied`]. The error says why it ended.
    ///
    /// One that came up and has already ended counts as up, since messages may be waiting on it.
    /// A datagram endpoint that is not looking a service up is up once it can send.
    pub fn wait_connected(
        &mut self,
        connection: impl Into<ConnectionId>,
        timeout: Duration,
    ) -> Result<(), Error> {
        let id = connection.into();
        self.wait_for(timeout, "the connection", |node| {
            node.ensure_begun(id)?;
            node.connected(id)
        })
    }

    /// Polls until a connection is over, and says why it is.
    pub fn wait_closed(
        &mut self,
        connection: impl Into<ConnectionId>,
        timeout: Duration,
    ) -> Result<Closed, Error> {
        let id = connection.into();
        self.wait_for(timeout, "the connection to close", |node| {
            node.ensure_begun(id)?;
            node.closed(id)
        })
    }

    /// Polls until an operation of the [device](Self::device_mut) ends, as it does within the
    /// firmware's own deadline.
    pub fn wait<T>(&mut self, mut pending: Pending<T>) -> Result<T, Error> {
        self.wait_for(Duration::MAX, "the firmware", |node| {
            node.check(&mut pending)
        })
    }

    /// [`begin_shutdown`](Self::begin_shutdown), then polls until the card has stopped.
    ///
    /// If a connection could not deliver its last requests, the card stops all the same, and the
    /// error is why that connection ended. That includes one that was dropped or released earlier,
    /// but none whose [event](crate::Event::Closed) has been collected.
    #[doc(alias = "ibv_close_device")]
    pub fn shutdown(&mut self) -> Result<(), Error> {
        self.begin_shutdown();
        let stopped = |node: &mut Self| Ok((node.state() == NodeState::Stopped).then_some(()));
        self.wait_for(Duration::MAX, "the card to stop", stopped)?;
        self.slots.take_loss().map_or(Ok(()), |why| Err(why.into()))
    }

    /// Not generic, so that an image holds the loop once.
    fn poll_until(
        &mut self,
        timeout: Duration,
        done: &mut dyn FnMut(&mut Self) -> Result<bool, Error>,
    ) -> Result<(), Error> {
        let began = self.now();
        let deadline = began + timeout;
        loop {
            let now = self.now();
            let next = self.poll(now);
            if done(self)? || now >= deadline {
                return Ok(());
            }
            if next > now {
                self.ensure_alive()?;
            }
            let longest = now.since(began).max(FIRST_SLEEP);
            self.sleep(next.min(deadline).min(now + longest))?;
        }
    }

    /// Fails for a connection that waits for a call which the program, being blocked, cannot make.
    pub(crate) fn ensure_begun(&self, id: ConnectionId) -> Result<(), Error> {
        let slot = self.slots.get(id)?;
        // While the card is still making it, a refusal would be the better error.
        if slot.state == ConnectionState::Idle && !slot.is_datagram() && slot.commands == 0 {
            let why = "the connection has not been told to connect or accept";
            return Err(DeviceError::Invalid(why).into());
        }
        Ok(())
    }

    /// Fails if more polling can change nothing.
    pub(crate) fn ensure_alive(&self) -> Result<(), Error> {
        match self.state() {
            NodeState::Failed(fault) => Err(fault.into()),
            NodeState::Stopped => Err(DeviceError::NotRunning.into()),
            _ => Ok(()),
        }
    }

    /// The first port that can carry traffic, if the card runs and has one.
    pub fn active_port(&self) -> Option<PortNumber> {
        self.furthest_port()
            .filter(|&(_, state)| state == PortState::Active)
            .map(|(port, _)| port)
    }

    fn furthest_port(&self) -> Option<(PortNumber, PortState)> {
        self.ensure_running().ok()?;
        let ports = PortNumber::ALL.into_iter().rev();
        let states = ports.filter_map(|port| Some((port, self.port(port).ok()?.state)));
        states.max_by_key(|&(_, state)| state as u8)
    }

    pub(crate) fn connected(&self, id: ConnectionId) -> Result<Option<()>, Error> {
        let slot = self.slots.get(id)?;
        match slot.state {
            ConnectionState::Replied | ConnectionState::Connected => Ok(Some(())),
            _ if slot.was_connected && !slot.is_datagram() => Ok(Some(())),
            ConnectionState::Idle if slot.is_datagram() && self.has_pkey_index(slot) => {
                Ok(Some(()))
            }
            ConnectionState::LookupFailed(reason) | ConnectionState::Closed(reason) => {
                Err(reason.into())
            }
            _ => Ok(None),
        }
    }

    pub(crate) fn closed(&self, id: ConnectionId) -> Result<Option<Closed>, Error> {
        Ok(match self.connection_state(id)? {
            ConnectionState::Closed(reason) => Some(reason),
            _ => None,
        })
    }

    /// Like [`wait`](Self::wait), but returns at once.
    pub fn check<T>(&mut self, pending: &mut Pending<T>) -> Result<Option<T>, Error> {
        match self.device.check(pending) {
            Poll::Ready(outcome) => Ok(Some(outcome?)),
            Poll::Pending => Ok(None),
        }
    }
}
