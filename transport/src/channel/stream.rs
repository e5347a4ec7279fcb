//! A channel as a stream of bytes, in which the boundaries of messages mean nothing.

use core::time::Duration;

use bareverbs_hal::Platform;
use embedded_io::{ErrorKind, ErrorType, Read, ReadReady, Write};

use super::format::Kind;
use super::{Channel, ChannelError, Head};
use crate::{Closed, Error, Node};

impl<P: Platform> Channel<P> {
    /// Copies out bytes that have arrived, and says how many: none yet, or zero at the end.
    pub fn read(&mut self, into: &mut [u8]) -> Result<Option<usize>, Error> {
        if into.is_empty() {
            return Ok(Some(0));
        }
        if !self.is_readable()? {
            return Ok(None);
        }
        let mut filled = 0;
        while filled < into.len() {
            let (offset, message) = match (&self.head, self.unread.front()) {
                (&Head::Unread(offset), Some((Kind::Data, message))) => (offset, message),
                _ if filled > 0 => break,
                (_, Some((Kind::End, _))) => return Ok(Some(0)),
                (_, Some(_)) => return Err(ChannelError::OfferInStream.into()),
                (_, None) => return Ok(None),
            };
            let count = (message.len() - offset).min(into.len() - filled);
            into[filled..][..count].copy_from_slice(&message[offset..][..count]);
            filled += count;
            self.head = Head::Unread(offset + count);
            if offset + count == message.len() {
                self.consume();
            }
        }
        self.note_reading();
        Ok(Some(filled))
    }

    /// Sends as many of `bytes` as one message holds, and says how many; none if it must wait.
    pub fn write(&mut self, bytes: &[u8]) -> Result<Option<usize>, Error> {
        if bytes.is_empty() {
            return Ok(Some(0));
        }
        // Before the connection is up, one byte finds out why it cannot go.
        let count = bytes.len().min(self.max_message().max(1));
        match self.send(&bytes[..count]) {
            Err(error) if error.is_busy() => Ok(None),
            sent => sent.map(|()| Some(count)),
        }
    }

    /// The channel as a blocking [`embedded_io`] stream that polls `node`, and gives each call
    /// `timeout`. A peer that disconnects without [finishing](Self::finish) is an error, not an end.
    pub fn stream<'a>(
        &'a mut self,
        node: &'a mut Node<P>,
        timeout: Duration,
    ) -> impl Read<Error = Error> + ReadReady + Write + 'a {
        Stream {
            channel: self,
            node,
            timeout,
        }
    }

    pub(crate) fn flushed(&mut self) -> Result<Option<()>, Error> {
        Ok(self.is_flushed()?.then_some(()))
    }
}

struct Stream<'a, P: Platform> {
    channel: &'a mut Channel<P>,
    node: &'a mut Node<P>,
    timeout: Duration,
}

impl<P: Platform> ErrorType for Stream<'_, P> {
    type Error = Error;
}

impl<P: Platform> Read for Stream<'_, P> {
    fn read(&mut self, into: &mut [u8]) -> Result<usize, Error> {
        self.channel
            .wait(self.node, self.timeout, |channel| channel.read(into))
    }
}

impl<P: Platform> ReadReady for Stream<'_, P> {
    fn read_ready(&mut self) -> Result<bool, Error> {
        self.node.poll(self.node.now());
        Ok(self
            .channel
            .attempt(self.node, Channel::readable)?
            .is_some())
    }
}

impl<P: Platform> Write for Stream<'_, P> {
    fn write(&mut self, bytes: &[u8]) -> Result<usize, Error> {
        self.channel
            .wait(self.node, self.timeout, |channel| channel.write(bytes))
    }

    fn flush(&mut self) -> Result<(), Error> {
        self.channel.wait(self.node, self.timeout, Channel::flushed)
    }
}

impl embedded_io::Error for Error {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::TimedOut(_) | Self::Closed(Closed::NoAnswer(_)) => ErrorKind::TimedOut,
            Self::Closed(Closed::Rejected(_)) => ErrorKind::ConnectionRefused,
            Self::Closed(Closed::ByPeer | Closed::PeerRestarted) => ErrorKind::ConnectionReset,
            Self::Closed(_) | Self::Request(_) => ErrorKind::ConnectionAborted,
            Self::Channel(ChannelError::Finished) => ErrorKind::BrokenPipe,
            Self::Channel(_) => ErrorKind::InvalidData,
            _ => ErrorKind::Other,
        }
    }
}
