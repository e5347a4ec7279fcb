//! Requests that are awaited one by one.

use bareverbs_hal::Platform;
use bareverbs_mlx4::queue::operation::Operation;
use bareverbs_mlx4::queue::{Completion, Payload, PostError, Posted, Request, Safe, Sink};
use bareverbs_mlx4::{Buffer, Pd, RemoteSlice};

use super::AsyncNode;
use crate::fifo::Fifo;
use crate::{Connection, ConnectionId, Error, Node, Options};

/// A connection from [`AsyncNode::open`].
///
/// A request that is cancelled once it has been posted still runs, and its buffer is freed once the card is done with it. A
/// cancelled [`receive`](Self::receive) loses nothing.
pub struct AsyncConnection<P: Platform> {
    connection: Connection<P>,
    /// Messages that arrived while a request was awaited.
    arrived: Fifo<Completion>,
    /// Receives that are posted or in `arrived`.
    receives: usize,
    send_depth: u32,
    last_id: u64,
}

impl<P: Platform> AsyncConnection<P> {
    pub(super) fn open(node: &mut Node<P>, options: &Options) -> Result<Self, Error> {
        Ok(Self {
            connection: node.open(options)?,
            arrived: Fifo::new(
                node.device_mut().table_memory(),
                options.receive_depth.max(1) as usize,
            )?,
            receives: 0,
            send_depth: options.send_depth.max(1),
            last_id: 0,
        })
    }

    /// The domain in which to expose memory to the peer.
    pub fn pd(&self) -> &Pd {
        self.connection.pd()
    }

    /// Offers all of `buffer` for a message. Do so before connecting or accepting.
    pub fn post_receive(&mut self, buffer: Buffer) -> Posted<Buffer> {
        if self.receives == self.arrived.len() + self.arrived.room() {
            return Err(crate::Refused {
                error: PostError::Full,
                value: buffer,
            });
        }
        self.connection.receive(buffer)?;
        self.receives += 1;
        Ok(())
    }

    /// Waits for the next message.
    pub async fn receive(&mut self, node: &AsyncNode<P>) -> Result<Completion, Error> {
        let message = match self.arrived.pop() {
            Some(message) => message,
            None => {
                node.wait_for("a message", |node| self.next(node, Completion::is_receive))
                    .await?
            }
        };
        self.receives -= 1;
        Ok(message)
    }

    /// Posts any request, and waits for it. It is always signalled, and its ID is replaced.
    ///
    /// Of a list, the last buffer comes back and the others are freed.
    pub async fn execute<O: Operation + Safe, D: Payload + Safe>(
        &mut self,
        node: &AsyncNode<P>,
        request: Request<O, D>,
    ) -> Result<Completion, Error> {
        // Cancelled requests may fill the queue.
        node.wait_for("room in the send queue", |node| {
            self.next(node, |_| false)?;
            let qp = self.connection.id().qp();
            Ok((self.connection.queues().outstanding(qp).sends < self.send_depth).then_some(()))
        })
        .await?;
        self.last_id += 1;
        let id = self.last_id;
        self.connection.post(request.id(id).signalled())?;
        let is_last = |done: &Completion| !done.is_receive() && done.id() == id && !done.has_more();
        node.wait_for("a completion", |node| self.next(node, is_last))
            .await
    }

    /// Sends a buffer, or a few bytes without one.
    pub async fn send<D: Payload + Safe>(
        &mut self,
        node: &AsyncNode<P>,
        data: D,
    ) -> Result<Completion, Error> {
        self.execute(node, Request::send(data)).await
    }

    /// Writes to the peer's memory.
    pub async fn write<D: Payload + Safe>(
        &mut self,
        node: &AsyncNode<P>,
        data: D,
        remote: RemoteSlice,
    ) -> Result<Completion, Error> {
        self.execute(node, Request::write(data, remote)).await
    }

    /// Reads the peer's memory.
    pub async fn read<D: Sink + Safe>(
        &mut self,
        node: &AsyncNode<P>,
        sink: D,
        remote: RemoteSlice,
    ) -> Result<Completion, Error> {
        self.execute(node, Request::read(sink, remote)).await
    }

    fn next(
        &mut self,
        node: &Node<P>,
        wanted: impl Fn(&Completion) -> bool,
    ) -> Result<Option<Completion>, Error> {
        while let Some(completion) = self.connection.check(node)? {
            if wanted(&completion) {
                return Ok(Some(completion));
            }
            if completion.is_receive() {
                self.arrived.push(completion);
            }
        }
        Ok(None)
    }
}

impl<P: Platform> From<&AsyncConnection<P>> for ConnectionId {
    fn from(connection: &AsyncConnection<P>) -> Self {
        connection.connection.id()
    }
}
