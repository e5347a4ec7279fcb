//! Channels and byte streams.

use bareverbs_hal::Platform;
use embedded_io_async::{ErrorType, Read, Write};

use super::AsyncNode;
use crate::{Channel, Error, Received};

impl<P: Platform> AsyncNode<P> {
    /// Waits as [`Channel::wait`] does.
    pub async fn on_channel<T>(
        &self,
        channel: &mut Channel<P>,
        mut action: impl FnMut(&mut Channel<P>) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        self.wait_for("the channel", |node| channel.attempt(node, &mut action))
            .await
    }

    /// Sends a message once there is a credit for it. If this is cancelled, it was not sent.
    pub async fn send(&self, channel: &mut Channel<P>, message: &[u8]) -> Result<(), Error> {
        self.on_channel(channel, |channel| channel.send(message).map(Some))
            .await
    }

    /// Waits for the next thing that the peer sends.
    pub async fn receive<'c>(&self, channel: &'c mut Channel<P>) -> Result<Received<'c>, Error> {
        self.on_channel(channel, Channel::readable).await?;
        Ok(channel.receive()?.unwrap_or(Received::End))
    }

    /// `channel` as an [`embedded_io_async`] stream. A cancelled call has moved no bytes.
    pub fn stream<'a>(
        &'a self,
        channel: &'a mut Channel<P>,
    ) -> impl Read<Error = Error> + Write + 'a {
        Stream {
            node: self,
            channel,
        }
    }
}

struct Stream<'a, P: Platform> {
    node: &'a AsyncNode<P>,
    channel: &'a mut Channel<P>,
}

impl<P: Platform> ErrorType for Stream<'_, P> {
    type Error = Error;
}

impl<P: Platform> Read for Stream<'_, P> {
    async fn read(&mut self, into: &mut [u8]) -> Result<usize, Error> {
        self.node
            .on_channel(self.channel, |channel| channel.read(into))
            .await
    }
}

impl<P: Platform> Write for Stream<'_, P> {
    async fn write(&mut self, bytes: &[u8]) -> Result<usize, Error> {
        self.node
            .on_channel(self.channel, |channel| channel.write(bytes))
            .await
    }

    async fn flush(&mut self) -> Result<(), Error> {
        self.node.on_channel(self.channel, Channel::flushed).await
    }
}
