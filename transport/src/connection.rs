//! A connection with queues of its own.

use core::fmt;
use core::time::Duration;

use bareverbs_hal::{Notifier, Platform};
use bareverbs_mlx4::queue::operation::Operation;
use bareverbs_mlx4::queue::{Completion, Failure, Payload, Posted, QueueSet, Request, Safe, Sink};
use bareverbs_mlx4::{Pd, RemoteSlice};

use crate::{ConnectionId, DeviceError, Error, Node, Options};

/// One end of a connection, with a completion queue and doorbells of its own.
///
/// Its [`Node`] sets it up and ends it. In between it needs nothing else, takes no lock, and can
/// move to another thread. Dropping it [disconnects](Node::disconnect), after its sends.
#[doc(alias("rdma_cm_id", "ibv_qp"))]
pub struct Connection<P: Platform> {
    queues: QueueSet<P>,
    id: ConnectionId,
    pd: Pd,
}

impl<P: Platform> Node<P> {
    /// Makes a connection with queues of its own. Post its receives and expose its memory, then
    /// [`connect`](Self::connect) or [`accept`](Self::accept).
    ///
    /// When many are opened without a poll, or in the place of one that was just dropped, it polls
    /// until the firmware has caught up, for up to 50 ms. A full queue of commands [is busy](Error::is_busy).
    #[doc(alias("rdma_create_ep", "rdma_create_id", "rdma_create_qp"))]
    pub fn open(&mut self, options: &Options) -> Result<Connection<P>, Error> {
        let (queues, id) = self.open_alone(options)?;
        let pd = self.pd(id)?.clone();
        Ok(Connection { queues, id, pd })
    }
}

impl<P: Platform> Connection<P> {
    /// How events name it.
    #[inline]
    pub fn id(&self) -> ConnectionId {
        self.id
    }

    /// The domain in which to expose memory to the peer.
    pub fn pd(&self) -> &Pd {
        &self.pd
    }

    /// Its queue set, for batches, raw posts, arming and diagnosis.
    #[inline]
    pub fn queues(&mut self) -> &mut QueueSet<P> {
        &mut self.queues
    }

    /// Offers all of a buffer for the next message. Do so before connecting or accepting.
    #[inline]
    #[doc(alias("ibv_post_recv", "rdma_post_recv"))]
    pub fn receive<D: Sink + Safe>(&mut self, sink: D) -> Posted<D> {
        self.queues.receive(self.id.0, 0, sink)
    }

    /// Sends a buffer, or a few bytes without one.
    #[inline]
    #[doc(alias("rdma_post_send", "IBV_WR_SEND"))]
    pub fn send<D: Payload + Safe>(&mut self, data: D) -> Posted<D> {
        self.post(Request::send(data))
    }

    /// Writes to the peer's memory.
    #[inline]
    #[doc(alias("rdma_post_write", "IBV_WR_RDMA_WRITE"))]
    pub fn write<D: Payload + Safe>(&mut self, data: D, remote: RemoteSlice) -> Posted<D> {
        self.post(Request::write(data, remote))
    }

    /// Reads the peer's memory.
    #[inline]
    #[doc(alias("rdma_post_read", "IBV_WR_RDMA_READ"))]
    pub fn read<D: Sink + Safe>(&mut self, sink: D, remote: RemoteSlice) -> Posted<D> {
        self.post(Request::read(sink, remote))
    }

    /// Posts any request.
    #[inline]
    #[doc(alias = "ibv_post_send")]
    pub fn post<O: Operation + Safe, D: Payload + Safe>(
        &mut self,
        request: Request<O, D>,
    ) -> Posted<D> {
        self.queues.post(self.id.0, request)
    }

    /// The next completion, if there is one. Each request has one, which gives its buffer back.
    #[inline]
    #[doc(alias = "ibv_poll_cq")]
    pub fn poll(&mut self) -> Option<Completion> {
        self.queues.poll()
    }

    /// Sleeps until there is something to [`poll`](Self::poll), or `timeout` has passed. It may end
    /// sooner, and needs no node at hand.
    pub fn sleep(&mut self, timeout: Duration) -> Result<(), Error> {
        Ok(self.queues.sleep(timeout)?)
    }

    /// As [`QueueSet::notifier`].
    pub fn notifier(&mut self) -> Result<&Notifier, Error> {
        Ok(self.queues.notifier()?)
    }

    /// As [`QueueSet::arm_notifier`].
    pub fn arm_notifier(&mut self) -> Result<bool, Error> {
        Ok(self.queues.arm_notifier()?)
    }

    /// Polls `node` until a request succeeds.
    ///
    /// The buffers of requests that fail are freed. The error comes after every success, and is why
    /// the connection ended. If only unsignalled sends are outstanding the wait is refused, since
    /// they complete only with a later request. With nothing posted it waits for the connection's end.
    #[doc(alias("rdma_get_send_comp", "rdma_get_recv_comp"))]
    pub fn wait(&mut self, node: &mut Node<P>, timeout: Duration) -> Result<Completion, Error> {
        let waited = node.wait_for(timeout, "a completion", |node| {
            let completion = self.check(node)?;
            if completion.is_none() {
                node.ensure_begun(self.id)?;
            }
            if completion.is_none()
                && self.has_only_unsignalled_sends()
                && self.queues.outstanding(self.id.0).receives == 0
            {
                let why =
                    "only unsignalled sends are outstanding: signal the last to wait for them";
                return Err(DeviceError::Invalid(why).into());
            }
            Ok(completion)
        });
        let outstanding = self.queues.outstanding(self.id.0);
        match waited {
            Err(Error::TimedOut(_)) if outstanding.sends == 0 && outstanding.receives == 0 => {
                Err(Error::TimedOut("a completion, with nothing posted"))
            }
            Err(Error::TimedOut(_)) if self.has_only_unsignalled_sends() => Err(Error::TimedOut(
                "a message; the sends are unsignalled, and complete only with a later signalled one",
            )),
            waited => waited,
        }
    }

    fn has_only_unsignalled_sends(&self) -> bool {
        let sends = self.queues.outstanding(self.id.0).sends;
        sends != 0 && sends == self.queues.unsignalled(self.id.0)
    }

    /// Like [`wait`](Self::wait), but returns at once.
    pub fn check(&mut self, node: &Node<P>) -> Result<Option<Completion>, Error> {
        let mut failure = None;
        // Messages can lie behind a failed send. The node then has the failure, for a later call.
        while let Some(completion) = self.poll() {
            match completion.status() {
                Ok(()) => return Ok(Some(completion)),
                // The node knows the cause, or will.
                Err(Failure::Flushed | Failure::CardStopped) => {}
                Err(cause) => failure = failure.or(Some(cause)),
            }
        }
        failure.map_or_else(
            || node.ensure_open(self.id).map(|()| None),
            |failure| Err(failure.into()),
        )
    }
}

impl<P: Platform> From<&Connection<P>> for ConnectionId {
    fn from(connection: &Connection<P>) -> Self {
        connection.id
    }
}

impl<P: Platform> From<&mut Connection<P>> for ConnectionId {
    fn from(connection: &mut Connection<P>) -> Self {
        connection.id
    }
}

impl<P: Platform> fmt::Debug for Connection<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connection")
            .field(&self.id.0.number())
            .finish()
    }
}
