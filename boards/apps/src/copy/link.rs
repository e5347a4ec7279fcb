//! What both sides of a copy do with their connection.

use bareverbs::hal::Platform;
use bareverbs::{Closed, Completion, Connection, ConnectionState, Node, Options};
use zerocopy::IntoBytes;

use super::format::{MESSAGE_BYTES, Message, SLOTS};
use super::{Error, stack};

/// A message or a write for each slot, the offer, and the end or the verdict.
pub(super) const RECEIVES: usize = SLOTS + 2;
/// An unsignalled request keeps its place until a later one completes.
const SENDS: u32 = 4 * RECEIVES as u32;

pub(super) type Completions = heapless::Vec<Completion, { 2 * SLOTS }>;

pub(super) struct Link<P: Platform> {
    pub(super) connection: Connection<P>,
}

impl<P: Platform> Link<P> {
    pub(super) fn open<E>(node: &mut Node<P>, options: Options) -> Result<Self, Error<E>> {
        let mut connection =
            node.open(&options.send_depth(SENDS).receive_depth(RECEIVES as u32))?;
        let buffers = node
            .buffer(RECEIVES * MESSAGE_BYTES)?
            .into_chunks(MESSAGE_BYTES);
        for buffer in buffers.map_err(stack)? {
            connection.receive(buffer).map_err(stack)?;
        }
        Ok(Self { connection })
    }

    /// Short enough to go inline, and so by BlueFlame.
    pub(super) fn say<E>(&mut self, message: Message) -> Result<(), Error<E>> {
        self.connection
            .send(message.header().as_bytes())
            .map_err(stack)
    }

    /// The requests that have succeeded. One that fails ends the connection, which is the error
    /// once nothing is left from before.
    pub(super) fn poll<E>(&mut self, node: &Node<P>) -> Result<Completions, Error<E>> {
        let mut done = Completions::new();
        let state = node.connection_state(&self.connection)?;
        if matches!(state, ConnectionState::Idle | ConnectionState::Connecting) {
            return Ok(done);
        }
        let polled = self
            .connection
            .queues()
            .poll_each(done.capacity(), |completion| {
                done.extend(completion.status().is_ok().then_some(completion));
            });
        match state {
            ConnectionState::Closed(Closed::ByPeer) if polled == 0 => Err(Error::Abandoned),
            ConnectionState::Closed(reason) if polled == 0 => Err(stack(reason)),
            _ => Ok(done),
        }
    }

    pub(super) fn is_up(&self, node: &Node<P>) -> bool {
        node.connection_state(&self.connection) == Ok(ConnectionState::Connected)
    }
}

/// Passes over a post that a closing connection refused: the next poll says why it closed.
pub(super) fn unless_closing<E>(result: Result<(), Error<E>>) -> Result<(), Error<E>> {
    match result {
        Err(Error::Stack(bareverbs::Error::Post(bareverbs::PostError::Closed))) => Ok(()),
        other => other,
    }
}
