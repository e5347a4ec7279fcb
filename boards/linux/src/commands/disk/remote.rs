//! A disk in a session: waiting for it, and for file I/O, while both are polled.

use std::io;
use std::task::Poll;

use anyhow::Result;
use bareverbs::Buffer;
use bareverbs_hal::Platform;
use bareverbs_storage::{Disk, Info, Options, Request, State, Url};

use crate::output::{self, note};
use crate::session::Session;
use crate::worker::Worker;

pub(super) struct Remote<'a, P: Platform> {
    session: &'a mut Session<P>,
    pub(super) disk: Disk<P>,
    pub(super) info: Info,
    is_lost: bool,
}

impl<'a, P: Platform> Remote<'a, P> {
    pub(super) fn open(session: &'a mut Session<P>, url: &Url, options: &Options) -> Result<Self> {
        let mut remote = Self {
            disk: Disk::open(&mut session.node, url, options)?,
            session,
            info: Info::default(),
            is_lost: false,
        };
        remote.info = remote.wait(|disk| match disk.state() {
            State::Failed(cause) => Err(cause.into()),
            _ => Ok(disk.info().cloned()),
        })?;
        Ok(remote)
    }

    /// Polls the disk and its node once, and sleeps a moment unless something is under way.
    pub(super) fn turn(&mut self, is_busy: bool) -> Result<()> {
        let is_due = self.disk.poll(&mut self.session.node) <= self.session.node.now();
        let cause = match self.disk.state() {
            State::Reconnecting(cause) => Some(cause),
            _ => None,
        };
        if let Some(cause) = cause.filter(|_| !self.is_lost && !output::is_backed_up()) {
            note!("reconnecting to {}: {cause}", self.disk.url());
        }
        self.is_lost = cause.is_some();
        self.session.turn(is_busy || is_due)
    }

    pub(super) fn wait<T>(
        &mut self,
        mut done: impl FnMut(&mut Disk<P>) -> Result<Option<T>>,
    ) -> Result<T> {
        loop {
            if let Some(value) = done(&mut self.disk)? {
                return Ok(value);
            }
            self.turn(false)?;
        }
    }

    /// Does `work`, which may block, on another thread.
    pub(super) fn meanwhile<T: Send + 'static>(
        &mut self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut worker = Worker::start(|| Ok(()))?;
        worker.submit(|()| work());
        self.wait(|_| Ok(ready(worker.next())?))
    }

    pub(super) fn buffer(&mut self, len: usize) -> Result<Buffer> {
        Ok(self.session.node.buffer(len)?)
    }

    pub(super) fn submit(&mut self, request: Request) -> Result<()> {
        Ok(self.disk.submit(request).map_err(|refused| refused.error)?)
    }

    /// Carries out a request, which is the only one.
    pub(super) fn execute(&mut self, request: Request) -> Result<Option<Buffer>> {
        self.submit(request)?;
        let done = self.wait(|disk| Ok(disk.next_completion()))?;
        Ok(done.result.map(|()| done.buffer)?)
    }

    pub(super) fn close(mut self) -> Result<Info> {
        self.disk.begin_close();
        self.wait(|disk| Ok((disk.state() == State::Closed).then_some(())))?;
        Ok(self.info)
    }
}

pub(super) fn ready<T>(polled: Poll<io::Result<T>>) -> io::Result<Option<T>> {
    match polled {
        Poll::Ready(result) => result.map(Some),
        Poll::Pending => Ok(None),
    }
}
