//! Channels as Tokio's streams of bytes.

use core::pin::Pin;
use core::task::{Context, Poll, ready};
use std::io;

use embedded_io::Error as _;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::coop::poll_proceed;

use super::{AsyncChannel, ChannelReader, ChannelWriter};
use crate::{Channel, ChannelError, Error, Platform};

/// The [`Error`] stays inside, for [`io::Error::downcast`].
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind().into(), error)
    }
}

/// A stream that always has data must still let its thread's other tasks run.
fn cooperate<T>(
    context: &mut Context<'_>,
    step: impl FnOnce(&Context<'_>) -> Poll<Result<T, Error>>,
) -> Poll<io::Result<T>> {
    let budget = ready!(poll_proceed(context));
    let outcome = ready!(step(context));
    budget.made_progress();
    Poll::Ready(Ok(outcome?))
}

impl<P: Platform> AsyncRead for ChannelReader<P> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = |channel: &mut Channel<P>| channel.read(into.initialize_unfilled());
        cooperate(context, |context| self.0.poll(context, read)).map_ok(|count| into.advance(count))
    }
}

impl<P: Platform> AsyncWrite for ChannelWriter<P> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        cooperate(context, |context| {
            self.0.poll(context, |channel| channel.write(bytes))
        })
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        cooperate(context, |context| self.0.poll(context, Channel::flushed))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let finish = |channel: &mut Channel<P>| match channel.finish() {
            Ok(()) | Err(Error::Channel(ChannelError::Finished)) => channel.flushed(),
            // The peer has had everything, and has left.
            Err(Error::Closed(_)) if channel.flushed() == Ok(Some(())) => Ok(Some(())),
            Err(error) => Err(error),
        };
        cooperate(context, |context| self.0.poll(context, finish))
    }
}

impl<P: Platform> AsyncRead for AsyncChannel<P> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.reader).poll_read(context, into)
    }
}

impl<P: Platform> AsyncWrite for AsyncChannel<P> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.writer).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_shutdown(context)
    }
}
