//! Calls that poll until they are done, which the disk's own timeouts see to.

use core::ops::Range;

use bareverbs::{Buffer, Instant, Node, Platform};

use super::{Collector, Disk, Request, State};
use crate::{Error, Info};

/// Polls `node`, and `poll` after it, until that gives a value instead of its next time.
pub(crate) fn wait<P: Platform, T>(
    node: &mut Node<P>,
    mut poll: impl FnMut(&mut Node<P>) -> Result<T, Instant>,
) -> Result<T, Error> {
    loop {
        let next = node.poll(node.now());
        match poll(node) {
            Ok(value) => return Ok(value),
            Err(own) => node.sleep(own.min(next))?,
        }
    }
}

impl<P: Platform> Disk<P> {
    fn wait<T>(
        &mut self,
        node: &mut Node<P>,
        mut done: impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<T, Error> {
        wait(node, |node| {
            let next = self.poll(node);
            done(self).ok_or(next)
        })
    }

    pub(crate) fn readiness(&self) -> Option<Result<(), Error>> {
        match self.state() {
            State::Connecting | State::Reconnecting(_) => None,
            State::Ready => Some(Ok(())),
            State::Failed(cause) => Some(Err(cause)),
            State::Closing | State::Closed => Some(Err(Error::Closed)),
        }
    }

    /// Polls until the disk is ready, or has failed. One that had failed tries anew.
    pub fn wait_ready(&mut self, node: &mut Node<P>) -> Result<&Info, Error> {
        self.revive();
        self.wait(node, |disk| disk.readiness())??;
        self.info().ok_or(Error::Closed)
    }

    /// Carries out one request, and gives its buffer back unless it fails. The completions of
    /// others stay to be collected.
    pub fn execute(
        &mut self,
        node: &mut Node<P>,
        request: Request,
    ) -> Result<Option<Buffer>, Error> {
        let ticket = self.enqueue(request, Collector::Holder)?;
        let completion = self.wait(node, |disk| disk.take(ticket));
        let completion = completion.inspect_err(|_| self.abandon(ticket))?;
        completion.result.map(|()| completion.buffer)
    }

    /// Has the target put all that was written on its medium.
    pub fn flush(&mut self, node: &mut Node<P>) -> Result<(), Error> {
        self.execute(node, Request::flush()).map(drop)
    }

    /// Finishes the disk's requests, logs out and disconnects. It does not flush.
    pub fn close(&mut self, node: &mut Node<P>) -> Result<(), Error> {
        self.begin_close();
        self.staging = None;
        self.wait(node, |disk| (disk.state == State::Closed).then_some(()))
    }

    /// Fills any slice with the bytes from any `offset`, by way of the
    /// [staging buffer](crate::Options::staging).
    pub fn read_at(
        &mut self,
        node: &mut Node<P>,
        offset: u64,
        bytes: &mut [u8],
    ) -> Result<(), Error> {
        let (block_size, mut staging) = self.stage(node, offset, bytes.len())?;
        let mut done = 0;
        while done < bytes.len() {
            let span = Span::new(
                offset + done as u64,
                bytes.len() - done,
                block_size,
                &mut staging,
            )?;
            staging = self.transfer(node, Request::read(span.block, staging))?;
            bytes[done..][..span.part.len()].copy_from_slice(&staging[span.part.clone()]);
            done += span.part.len();
        }
        self.staging = Some(staging);
        Ok(())
    }

    /// Writes any slice at any `offset`, by way of the [staging buffer](crate::Options::staging).
    /// A block of which it covers only a part is read first. Nothing is written if it would pass
    /// the disk's end.
    pub fn write_at(&mut self, node: &mut Node<P>, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        let (block_size, mut staging) = self.stage(node, offset, bytes.len())?;
        let mut done = 0;
        while done < bytes.len() {
            let (at, left) = (offset + done as u64, bytes.len() - done);
            let len = match (at % block_size as u64) as usize {
                0 if left >= block_size => left - left % block_size,
                skipped => left.min(block_size - skipped),
            };
            let span = Span::new(at, len, block_size, &mut staging)?;
            if span.part.len() < block_size {
                staging = self.transfer(node, Request::read(span.block, staging))?;
            }
            staging[span.part.clone()].copy_from_slice(&bytes[done..][..span.part.len()]);
            staging = self.transfer(node, Request::write(span.block, staging))?;
            done += span.part.len();
        }
        self.staging = Some(staging);
        Ok(())
    }

    fn transfer(&mut self, node: &mut Node<P>, request: Request) -> Result<Buffer, Error> {
        self.execute(node, request)?.ok_or(Error::Closed)
    }

    /// Checks a range of bytes, and gives the block size and the staging buffer.
    fn stage(
        &mut self,
        node: &mut Node<P>,
        offset: u64,
        len: usize,
    ) -> Result<(usize, Buffer), Error> {
        let info = match &self.info {
            Some(info) => info,
            None => self.wait_ready(node)?,
        };
        info.check_range(offset, len as u64)?;
        let block_size = info.block_size as usize;
        let size = (self.nexus.options.staging / block_size).max(1) * block_size;
        let staging = self.staging.take().map_or_else(|| node.buffer(size), Ok)?;
        Ok((block_size, staging))
    }
}

/// As much of a range of bytes as a buffer holds: its first block, and where it lies in the buffer.
struct Span {
    block: u64,
    part: Range<usize>,
}

impl Span {
    /// Gives `buffer` the length of the blocks.
    fn new(offset: u64, len: usize, block_size: usize, buffer: &mut Buffer) -> Result<Self, Error> {
        let start = (offset % block_size as u64) as usize;
        let end = start + len.min(buffer.capacity() - start);
        buffer.set_len(end.next_multiple_of(block_size))?;
        Ok(Self {
            block: offset / block_size as u64,
            part: start..end,
        })
    }
}
