//! The ends of a copy on a real card, whose file I/O is left to a [`Worker`].

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, OnceLock};
use std::task::{Poll, ready};

use bareverbs_apps::copy::{Cause, Offer, Source, Store, Summary};

use super::{CHUNK_BYTES, Destination, Input, Staged};
use crate::worker::Worker;

/// The most chunks that are with a worker.
const DEPTH: usize = 8;

/// An [`Input`] that never blocks.
pub(crate) struct ReadAhead {
    worker: Worker<Input, Vec<u8>>,
    chunk: io::Cursor<Vec<u8>>,
}

impl ReadAhead {
    pub(crate) fn new(input: Input) -> io::Result<Self> {
        Ok(Self {
            worker: Worker::start(|| Ok(input))?,
            chunk: io::Cursor::default(),
        })
    }
}

impl Source for ReadAhead {
    type Error = io::Error;

    fn read(&mut self, into: &mut [u8]) -> Poll<io::Result<usize>> {
        while self.worker.outstanding() < DEPTH {
            self.worker.submit(|input| {
                let mut chunk = vec![0; CHUNK_BYTES];
                let len = input.fill(&mut chunk)?;
                chunk.truncate(len);
                Ok(chunk)
            });
        }
        if self.chunk.position() == self.chunk.get_ref().len() as u64 {
            self.chunk = io::Cursor::new(ready!(self.worker.next())?);
        }
        Poll::Ready(io::Read::read(&mut self.chunk, into))
    }

    fn confirm(&mut self, read: Summary) -> Poll<io::Result<()>> {
        self.worker
            .run(move |input| input.ensure_unchanged(read).map(|()| Vec::new()))
    }
}

/// One sender's bid for a destination that takes a single file.
#[derive(Clone, Default)]
pub(crate) struct Claim {
    bidder: u64,
    winner: Arc<OnceLock<u64>>,
}

impl Claim {
    /// The bid of the next sender.
    pub(crate) fn next(&mut self) -> Self {
        self.bidder += 1;
        self.clone()
    }

    fn take(&self) -> io::Result<()> {
        match *self.winner.get_or_init(|| self.bidder) == self.bidder {
            true => Ok(()),
            false => Err(io::Error::other(Taken)),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("another sender was first")]
struct Taken;

/// A [`Destination`] that never blocks.
pub(crate) struct WriteBehind {
    destination: Destination,
    claim: Claim,
    /// There once a file has been offered.
    worker: Option<Worker<(Staged, Claim)>>,
}

impl WriteBehind {
    pub(crate) fn new(destination: Destination, claim: Claim) -> Self {
        Self {
            destination,
            claim,
            worker: None,
        }
    }

    /// Whether it has begun to change the destination, which no other then can.
    pub(crate) fn has_won(&self) -> bool {
        self.claim.winner.get() == Some(&self.claim.bidder)
    }

    fn worker(&mut self) -> io::Result<&mut Worker<(Staged, Claim)>> {
        self.worker
            .as_mut()
            .ok_or_else(|| io::Error::other("no file has been offered"))
    }
}

impl Store for WriteBehind {
    type Error = io::Error;

    fn begin(&mut self, offer: &Offer) -> io::Result<()> {
        let (destination, claim) = (self.destination.clone(), self.claim.clone());
        let Offer { name, mode, .. } = offer.clone();
        let open = move || {
            Ok((
                destination.open(OsStr::from_bytes(name.as_bytes()), mode)?,
                claim,
            ))
        };
        self.worker = Some(Worker::start(open)?);
        Ok(())
    }

    fn ready(&mut self) -> Poll<io::Result<()>> {
        self.worker
            .as_mut()
            .map_or(Poll::Ready(Ok(())), |worker| worker.settle(DEPTH - 1))
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let bytes = bytes.to_vec();
        self.worker()?.submit(move |(staged, claim)| {
            // What goes to a pipe or a device cannot be taken back.
            if staged.working_path().is_none() && !bytes.is_empty() {
                claim.take()?;
            }
            staged.write(&bytes)
        });
        Ok(())
    }

    fn flush(&mut self) -> Poll<io::Result<()>> {
        self.worker()?.run(|(staged, _)| staged.flush())
    }

    fn commit(&mut self) -> Poll<io::Result<()>> {
        self.worker()?
            .run(|(staged, claim)| claim.take().and_then(|()| staged.commit()))
    }

    fn cause(error: &io::Error) -> Cause {
        match error.kind() {
            ErrorKind::AlreadyExists => Cause::Exists,
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Cause::Full,
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => Cause::Denied,
            _ if error.get_ref().is_some_and(|inner| inner.is::<Taken>()) => Cause::Taken,
            _ => Cause::Unknown,
        }
    }
}
