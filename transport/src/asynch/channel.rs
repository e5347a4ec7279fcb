//! Channels and byte streams, in two halves that different tasks can have.

use core::fmt;
use core::future::poll_fn;
use core::net::SocketAddr;
use core::task::{Context, Poll};
use core::time::Duration;

use bareverbs_hal::{Platform, Shared};
use embedded_io_async::{ErrorType, Read, Write};

use super::AsyncNode;
use super::hub::Queues;
use super::lock::{Local, Lock, Locked};
use super::pipe::{Pipe, Side};
use crate::{
    Address, Buffer, Channel, ChannelOptions, Closed, ConnectionId, Error, Gid, Incoming, Node, Pd,
    Received, Refused, RemoteSlice,
};

struct Owner<P: Platform, L: Lock> {
    pipe: Locked<Pipe<P>, L>,
    node: AsyncNode<P, L>,
    index: usize,
    id: ConnectionId,
    pd: Pd,
    linger: Duration,
}

impl<P: Platform, L: Lock> Drop for Owner<P, L> {
    fn drop(&mut self) {
        self.node.hub.with(|hub| {
            hub.leave(self.id);
            hub.remove(self.index, &Queues::Pipe(self.pipe.clone()));
            if self.pipe.with(|pipe| pipe.owes_end()) {
                hub.linger(&self.pipe, hub.node.now() + self.linger);
            }
        });
    }
}

pub(crate) struct Half<P: Platform, L: Lock> {
    owner: Shared<Owner<P, L>>,
    side: Side,
    /// How often its present wait has looked.
    spun: u32,
}

// What it points to does not move with it.
impl<P: Platform, L: Lock> Unpin for Half<P, L> {}

impl<P: Platform, L: Lock> Half<P, L> {
    /// One try at `action`; if that is busy or has no value, `context` is woken when it may have.
    #[inline]
    pub(crate) fn poll<T>(
        &mut self,
        context: &Context<'_>,
        action: impl FnOnce(&mut Channel<P>) -> Result<Option<T>, Error>,
    ) -> Poll<Result<T, Error>> {
        let waiter = (self.side, &mut self.spun);
        (self.owner.pipe).with(|pipe| pipe.attempt(waiter, context.waker(), action))
    }

    fn wait<T>(
        &mut self,
        mut action: impl FnMut(&mut Channel<P>) -> Result<Option<T>, Error>,
    ) -> impl Future<Output = Result<T, Error>> {
        poll_fn(move |context| self.poll(context, &mut action))
    }

    fn with<T>(&self, action: impl FnOnce(&mut Channel<P>) -> T) -> T {
        self.owner.pipe.with(|pipe| action(&mut pipe.channel))
    }
}

/// A [`Channel`] that is up: messages, or a stream of bytes, in both directions at once.
///
/// A cancelled call has moved nothing. The connection ends when both halves have been dropped.
pub struct AsyncChannel<P: Platform, L: Lock = Local> {
    /// What the peer sends.
    pub reader: ChannelReader<P, L>,
    /// What is sent to the peer.
    pub writer: ChannelWriter<P, L>,
}

/// The half of an [`AsyncChannel`] that receives.
pub struct ChannelReader<P: Platform, L: Lock = Local>(pub(crate) Half<P, L>);

/// The half of an [`AsyncChannel`] that sends. Dropping it [finishes](Self::finish), if the peer
/// makes room for that within the connection's [`linger`](crate::Options::linger) time.
pub struct ChannelWriter<P: Platform, L: Lock = Local>(pub(crate) Half<P, L>);

impl<P: Platform, L: Lock> AsyncNode<P, L> {
    /// Connects to a peer that accepts with a channel. Cancelling gives the attempt up.
    pub async fn connect_channel(
        &self,
        to: Address,
        options: &ChannelOptions,
    ) -> Result<AsyncChannel<P, L>, Error> {
        self.channel(options, |channel, node| channel.connect(node, to))
            .await
    }

    /// Accepts `request`, or rejects it if there is no room or it is not for a channel that this one can serve.
    pub async fn accept_channel(
        &self,
        request: &Incoming,
        options: &ChannelOptions,
    ) -> Result<AsyncChannel<P, L>, Error> {
        let accepted = self.channel(options, |channel, node| channel.accept(node, request));
        // That is refused if the request has had its answer.
        accepted
            .await
            .inspect_err(|_| _ = self.reject(request, b""))
    }

    async fn channel(
        &self,
        options: &ChannelOptions,
        begin: impl Fn(&Channel<P>, &mut Node<P>) -> Result<(), Error>,
    ) -> Result<AsyncChannel<P, L>, Error> {
        let opened = self.when_idle(|hub| {
            hub.node.ensure_room_to_open()?;
            let mut channel = Channel::open(&mut hub.node, options)?;
            channel.queues().wake_node(false);
            let (id, pd) = (ConnectionId::from(&channel), channel.pd().clone());
            let (cq, memory) = (
                channel.queues().number(),
                hub.node.device_mut().table_memory(),
            );
            let (pipe, room) = (
                Locked::new(memory, Pipe::new(channel))?,
                Shared::reserve(memory)?,
            );
            let index = hub.add(cq, Queues::Pipe(pipe.clone()));
            hub.join(id, index);
            Ok(room.fill(Owner {
                pipe,
                node: self.clone(),
                index,
                id,
                pd,
                linger: options.connection.terms.linger,
            }))
        });
        let owner = opened.await?;
        let Owner { pipe, id, .. } = &*owner;
        (self.when_idle(|hub| pipe.with(|pipe| begin(&pipe.channel, &mut hub.node)))).await?;
        let is_up =
            |node: &mut Node<P>| pipe.with(|pipe| pipe.channel.attempt(node, |_| Ok(Some(()))));
        self.watch(*id, is_up).await?;
        let half = |side| Half {
            owner: owner.clone(),
            side,
            spun: 0,
        };
        Ok(AsyncChannel {
            reader: ChannelReader(half(Side::Reader)),
            writer: ChannelWriter(half(Side::Writer)),
        })
    }
}

impl<P: Platform, L: Lock> AsyncChannel<P, L> {
    /// Its two halves.
    pub fn split(self) -> (ChannelReader<P, L>, ChannelWriter<P, L>) {
        (self.reader, self.writer)
    }

    /// How its node names it.
    pub fn id(&self) -> ConnectionId {
        self.owner().id
    }

    /// [`Node::peer_gid`].
    pub fn peer_gid(&self) -> Option<Gid> {
        self.owner().node.peek(|node| node.peer_gid(self.id()))
    }

    /// [`Node::peer_ip`].
    pub fn peer_ip(&self) -> Option<SocketAddr> {
        self.owner().node.peek(|node| node.peer_ip(self.id()))
    }

    /// As [`AsyncConnection::spin`](super::AsyncConnection::spin).
    pub fn spin(&self, turns: u32) {
        self.owner().pipe.with(|pipe| pipe.patience.spins = turns);
    }

    /// Disconnects after what has been sent, and waits until the connection is over.
    pub async fn disconnect(&self) -> Result<Closed, Error> {
        let node = &self.owner().node;
        node.with(|node| node.disconnect(self.id(), b""))?;
        node.closed(self.id()).await
    }

    fn owner(&self) -> &Owner<P, L> {
        &self.reader.0.owner
    }
}

impl<P: Platform, L: Lock> ChannelReader<P, L> {
    /// Waits for the next thing that the peer sends, and shows it to `take` where the card put it.
    /// The writer waits meanwhile.
    pub async fn receive<T>(&mut self, take: impl FnOnce(Received<'_>) -> T) -> Result<T, Error> {
        let mut take = Some(take);
        self.0
            .wait(|channel| Ok(channel.receive()?.and_then(|next| Some(take.take()?(next)))))
            .await
    }

    /// [`Channel::fetch`]. The next [`receive`](Self::receive) gives the message.
    pub fn fetch(&mut self, buffer: Buffer) -> Result<(), Refused<Buffer, Error>> {
        self.0.with(|channel| channel.fetch(buffer))
    }

    /// [`Channel::skip`].
    pub fn skip(&mut self) -> Result<(), Error> {
        self.0.with(Channel::skip)
    }
}

impl<P: Platform, L: Lock> ChannelWriter<P, L> {
    /// The longest message that [`send`](Self::send) takes.
    pub fn max_message(&self) -> usize {
        self.0.with(|channel| channel.max_message())
    }

    /// The domain in which to publish a large message.
    pub fn pd(&self) -> &Pd {
        &self.0.owner.pd
    }

    /// Sends a copy of `message` once the peer has room for it.
    pub async fn send(&mut self, message: &[u8]) -> Result<(), Error> {
        self.0.wait(|channel| channel.send(message).map(Some)).await
    }

    /// [`Channel::offer`], once the peer has room. Keep the memory until [`flushed`](Self::flushed).
    pub async fn offer(&mut self, message: RemoteSlice) -> Result<(), Error> {
        self.0
            .wait(|channel| channel.offer(message).map(Some))
            .await
    }

    /// Tells the peer that no more will be sent.
    pub async fn finish(&mut self) -> Result<(), Error> {
        self.0.wait(|channel| channel.finish().map(Some)).await
    }

    /// Waits until all that was sent has arrived, and the peer is done with every offer.
    pub async fn flushed(&mut self) -> Result<(), Error> {
        self.0.wait(Channel::flushed).await
    }
}

impl<P: Platform, L: Lock> Drop for ChannelWriter<P, L> {
    fn drop(&mut self) {
        self.0.owner.pipe.with(Pipe::finish);
    }
}

macro_rules! common {
    ($($name:ident)*) => {$(
        impl<P: Platform, L: Lock> ErrorType for $name<P, L> {
            type Error = Error;
        }

        impl<P: Platform, L: Lock> fmt::Debug for $name<P, L> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )*};
}

common!(AsyncChannel ChannelReader ChannelWriter);

impl<P: Platform, L: Lock> Read for ChannelReader<P, L> {
    async fn read(&mut self, into: &mut [u8]) -> Result<usize, Error> {
        self.0.wait(|channel| channel.read(into)).await
    }
}

impl<P: Platform, L: Lock> Write for ChannelWriter<P, L> {
    async fn write(&mut self, bytes: &[u8]) -> Result<usize, Error> {
        self.0.wait(|channel| channel.write(bytes)).await
    }

    async fn flush(&mut self) -> Result<(), Error> {
        self.flushed().await
    }
}

impl<P: Platform, L: Lock> Read for AsyncChannel<P, L> {
    async fn read(&mut self, into: &mut [u8]) -> Result<usize, Error> {
        self.reader.read(into).await
    }
}

impl<P: Platform, L: Lock> Write for AsyncChannel<P, L> {
    async fn write(&mut self, bytes: &[u8]) -> Result<usize, Error> {
        self.writer.write(bytes).await
    }

    async fn flush(&mut self) -> Result<(), Error> {
        self.writer.flush().await
    }
}
