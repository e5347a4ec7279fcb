//! Connections and datagram endpoints whose requests are awaited.

use core::fmt;
use core::net::SocketAddr;

use bareverbs_hal::{Platform, Shared};
use bareverbs_mlx4::queue::operation::Operation;
use bareverbs_mlx4::queue::{Payload, Posted, Safe, Verb};

use super::AsyncNode;
use super::hub::{Hub, Queues};
use super::lock::{Local, Lock, Locked};
use super::reception::Reception;
use super::sends::Sends;
use super::set::{Set, Source};
use crate::{
    Address, Buffer, Closed, Completion, ConnectionId, Destination, Error, Gid, Incoming, Options,
    Pd, PostError, ReadOnly, Refused, RemoteSlice, Request, Transport,
};

/// A payload that one [`Completion`] can give back. To gather, list [`ReadOnly`] parts.
pub trait OneBuffer: Payload + Safe {}

impl OneBuffer for () {}
impl OneBuffer for Buffer {}
impl OneBuffer for ReadOnly {}
impl OneBuffer for &[u8] {}
impl<const N: usize> OneBuffer for &[u8; N] {}
impl<const N: usize> OneBuffer for [ReadOnly; N] {}

/// A queue pair that cannot send has a ticket too, so that a request hears why.
pub(super) fn send_depth(options: &Options) -> usize {
    options.send_depth.max(1) as usize
}

/// A queue set that the node's task serves for as long as this lives.
pub(super) struct Served<P: Platform, L: Lock> {
    pub(super) set: Locked<Set<P>, L>,
    pub(super) node: AsyncNode<P, L>,
    pub(super) index: usize,
    pub(super) is_shared: bool,
}

impl<P: Platform, L: Lock> Served<P, L> {
    pub(super) fn new(
        node: &AsyncNode<P, L>,
        hub: &mut Hub<P, L>,
        mut set: Set<P>,
        is_shared: bool,
    ) -> Result<Shared<Self>, Error> {
        // Its tasks arm it, and only when they would sleep.
        set.queues.wake_node(false);
        let (cq, memory) = (set.queues.number(), hub.node.device_mut().table_memory());
        let (set, room) = (Locked::new(memory, set)?, Shared::reserve(memory)?);
        #[cfg(feature = "srq")]
        if is_shared {
            hub.tend(&set);
        }
        Ok(room.fill(Self {
            index: hub.add(cq, Queues::Set(set.clone())),
            set,
            node: node.clone(),
            is_shared,
        }))
    }
}

impl<P: Platform, L: Lock> Drop for Served<P, L> {
    fn drop(&mut self) {
        self.node.hub.with(|hub| {
            #[cfg(feature = "srq")]
            if self.is_shared {
                hub.stop_tending(&self.set);
            }
            hub.remove(self.index, &Queues::Set(self.set.clone()));
        });
    }
}

pub(super) struct Owner<P: Platform, L: Lock> {
    pub(super) served: Shared<Served<P, L>>,
    pub(super) id: ConnectionId,
    pub(super) pd: Pd,
    pub(super) is_datagram: bool,
}

impl<P: Platform, L: Lock> Drop for Owner<P, L> {
    fn drop(&mut self) {
        self.served.node.hub.with(|hub| {
            hub.leave(self.id);
            if self.served.is_shared {
                // It fails only if the card has lost the connection already.
                _ = hub.node.release(self.id);
            }
        });
    }
}

/// A connection or a datagram endpoint, which any number of tasks can use at once.
///
/// Clones are the same connection, and dropping the last [disconnects](Self::disconnect) it.
///
/// Requests are posted in the order in which their futures first run, and wait their turn if the
/// send queue is full, in which each counts until its future has returned. One that is cancelled once it has been posted still runs, and its buffer is
/// freed when the card is done with it, as is that of one that fails.
pub struct AsyncConnection<P: Platform, L: Lock = Local>(pub(super) Shared<Owner<P, L>>);

impl<P: Platform, L: Lock> AsyncNode<P, L> {
    /// [`Node::open`](crate::Node::open), waiting while the card is busy, starting or recovering.
    pub async fn open(&self, options: &Options) -> Result<AsyncConnection<P, L>, Error> {
        let opened = self.when_idle(|hub| {
            hub.node.ensure_room_to_open()?;
            let room = Shared::reserve(hub.node.device_mut().table_memory())?;
            let (queues, id) = hub.node.open_alone(options)?;
            let pd = hub.node.pd(id)?.clone();
            let receives = (Source::Own(id.qp()), options.receive_depth.max(1) as usize);
            let memory = hub.node.device_mut().table_memory();
            let mut set = Set::new(memory, queues, receives, 1)?;
            *set.sends(0) = Sends::new(memory, send_depth(options))?;
            let served = Served::new(self, hub, set, false)?;
            hub.join(id, served.index);
            Ok(AsyncConnection(room.fill(Owner {
                served,
                id,
                pd,
                is_datagram: options.terms.offer.transport == Transport::Ud,
            })))
        });
        opened.await?.usable().await
    }
}

impl<P: Platform, L: Lock> AsyncConnection<P, L> {
    /// The table memory that one takes beyond that of its queues.
    pub fn table_bytes(options: &Options) -> usize {
        Shared::<Owner<P, L>>::BYTES
            + Shared::<Served<P, L>>::BYTES
            + Locked::<Set<P>, L>::BYTES
            + Set::<P>::table_bytes(options.receive_depth.max(1) as usize, 1)
            + Sends::table_bytes(send_depth(options))
    }

    /// A new datagram endpoint must be able to send.
    pub(super) async fn usable(self) -> Result<Self, Error> {
        if self.0.is_datagram {
            self.connected().await?;
        }
        Ok(self)
    }

    /// How its node and its completions name it.
    pub fn id(&self) -> ConnectionId {
        self.0.id
    }

    /// Its node.
    pub fn node(&self) -> &AsyncNode<P, L> {
        &self.0.served.node
    }

    /// The domain in which to expose memory to the peer.
    pub fn pd(&self) -> &Pd {
        &self.0.pd
    }

    /// [`Node::peer_gid`](crate::Node::peer_gid).
    pub fn peer_gid(&self) -> Option<Gid> {
        self.node().peek(|node| node.peer_gid(self))
    }

    /// [`Node::peer_ip`](crate::Node::peer_ip).
    pub fn peer_ip(&self) -> Option<SocketAddr> {
        self.node().peek(|node| node.peer_ip(self))
    }

    /// Has each wait look `turns` more times, yielding in between, before it arms the card and
    /// sleeps. That trades CPU time for an interrupt's latency. Connections of a shared queue share this too.
    pub fn spin(&self, turns: u32) {
        self.0.served.set.with(|set| set.patience.spins = turns);
    }

    /// Connects, or for an endpoint looks a service up. If this is cancelled the attempt goes on:
    /// see [`connected`](Self::connected).
    pub async fn connect(&self, to: Address, private_data: &[u8]) -> Result<(), Error> {
        (self
            .node()
            .when_idle(|hub| hub.node.connect(self, to, private_data)))
        .await?;
        self.connected().await
    }

    /// Accepts. If this is cancelled the attempt goes on: see [`connected`](Self::connected).
    pub async fn accept(&self, request: &Incoming, private_data: &[u8]) -> Result<(), Error> {
        (self
            .node()
            .when_idle(|hub| hub.node.accept(request, self, private_data)))
        .await?;
        self.connected().await
    }

    /// Waits as [`Node::wait_connected`](crate::Node::wait_connected) does.
    pub async fn connected(&self) -> Result<(), Error> {
        let id = self.id();
        match self.0.is_datagram {
            // That an endpoint is ready has no event.
            true => self.node().wait_for(|node| node.connected(id)).await,
            false => self.node().watch(id, |node| node.connected(id)).await,
        }
    }

    /// Disconnects after the requests that have been posted, and waits until the connection is over.
    pub async fn disconnect(&self, private_data: &[u8]) -> Result<Closed, Error> {
        self.node()
            .with(|node| node.disconnect(self, private_data))?;
        self.closed().await
    }

    /// Waits until the connection is over, and says why it is.
    pub async fn closed(&self) -> Result<Closed, Error> {
        let closed = self.node().closed(self.id()).await;
        // A restarted card may have given its place to another.
        let tag = self.id().qp().tag();
        closed.or_else(
            |error| match self.0.served.set.with(|set| set.sends(tag).ended) {
                Some(Error::Closed(reason)) => Ok(reason),
                _ => Err(error),
            },
        )
    }

    /// Offers all of `buffer` for a message. Do so before connecting or accepting.
    #[inline]
    pub fn post_receive(&self, buffer: Buffer) -> Posted<Buffer> {
        if self.0.served.is_shared {
            return Err(Refused {
                error: PostError::Unsupported(Verb::Receive),
                value: buffer,
            });
        }
        self.0.served.set.with(|set| set.post_receive(buffer))
    }

    /// Waits for a message to arrive in a buffer that was [offered](Self::post_receive). Several
    /// tasks take turns, and cancelling loses no message. After the last, the error is why the
    /// connection ended.
    #[inline]
    pub fn receive(&self) -> impl Future<Output = Result<Completion, Error>> {
        let served = &self.0.served;
        Reception::new((!served.is_shared).then_some(&served.set))
    }

    /// Posts any request, and waits for it. It is always signalled, and its ID is replaced.
    #[inline]
    pub fn execute<O: Operation + Safe + Copy, D: OneBuffer>(
        &self,
        request: Request<O, D>,
    ) -> impl Future<Output = Result<Completion, Error>> {
        self.0.served.set.execute(self.id().qp(), request)
    }

    /// Sends a buffer, or a few bytes without one.
    #[inline]
    pub fn send(&self, data: impl OneBuffer) -> impl Future<Output = Result<Completion, Error>> {
        self.execute(Request::send(data))
    }

    /// Writes to the peer's memory.
    pub fn write(
        &self,
        data: impl OneBuffer,
        remote: RemoteSlice,
    ) -> impl Future<Output = Result<Completion, Error>> {
        self.execute(Request::write(data, remote))
    }

    /// Reads the peer's memory.
    pub fn read(
        &self,
        into: Buffer,
        remote: RemoteSlice,
    ) -> impl Future<Output = Result<Completion, Error>> {
        self.execute(Request::read(into, remote))
    }

    /// Sends a datagram.
    pub async fn send_to(
        &self,
        data: impl OneBuffer,
        to: &Destination,
    ) -> Result<Completion, Error> {
        self.execute(Request::send(data).to(to)).await
    }

    /// [`Node::destination`](crate::Node::destination).
    pub fn destination(&self) -> Result<Destination, Error> {
        self.node().peek(|node| node.destination(self))
    }

    /// [`Node::sender`](crate::Node::sender).
    pub fn sender(&self, datagram: &Completion) -> Result<Destination, Error> {
        self.node().peek(|node| node.sender(self, datagram))
    }
}

impl<P: Platform, L: Lock> Clone for AsyncConnection<P, L> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<P: Platform, L: Lock> From<&AsyncConnection<P, L>> for ConnectionId {
    fn from(connection: &AsyncConnection<P, L>) -> Self {
        connection.id()
    }
}

impl<P: Platform, L: Lock> fmt::Debug for AsyncConnection<P, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let number = self.id().qp().number();
        f.debug_tuple("AsyncConnection").field(&number).finish()
    }
}
