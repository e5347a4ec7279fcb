//! A disk that tasks share, on an [`AsyncNode`].

use core::fmt;
use core::future::poll_fn;
use core::ops::ControlFlow;
use core::task::Poll;

use bareverbs::asynch::{AsyncNode, Local, Lock};
use bareverbs::{Buffer, Instant, Node, Platform};

use crate::disk::{Collector, Ticket};
use crate::{Disk, Error, Info, Listing, Options, Request, State, Url};

/// Polls until `poll` breaks. It gives the time for its next call otherwise, which matters only if
/// it has come: the node's task asks again at least every [`POLL_INTERVAL`](bareverbs::POLL_INTERVAL).
async fn drive<P: Platform, L: Lock, T>(
    node: &AsyncNode<P, L>,
    mut poll: impl FnMut(&mut Node<P>) -> ControlFlow<T, Instant>,
) -> Result<T, Error> {
    loop {
        // A wait that ends has the node polled, and the other waits asked.
        let waited = node.wait_for(|node| {
            Ok(match poll(node) {
                ControlFlow::Break(value) => Some(Some(value)),
                ControlFlow::Continue(next) => (next <= node.now()).then_some(None),
            })
        });
        if let Some(value) = waited.await? {
            return Ok(value);
        }
        let mut has_yielded = false;
        poll_fn(|context| {
            if core::mem::replace(&mut has_yielded, true) {
                return Poll::Ready(());
            }
            context.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
    }
}

/// [`list`](crate::list), for a task.
pub async fn list<P: Platform, L: Lock>(
    node: &AsyncNode<P, L>,
    url: &Url,
    options: &Options,
    mut found: impl FnMut(Url),
) -> Result<(), Error> {
    let mut listing = node.with(|node| Listing::start(node, url, options))?;
    drive(node, |node| listing.poll(node, &mut found)).await?
}

/// A [`Disk`] for any number of tasks at once.
///
/// Any of its futures can be cancelled. A request that was submitted is then still carried out, and
/// its buffer freed afterwards.
pub struct AsyncDisk<P: Platform, L: Lock = Local> {
    node: AsyncNode<P, L>,
    /// Whoever holds both locks took the node's first.
    disk: L::Cell<Disk<P>>,
}

/// A submitted request, which is abandoned if this is dropped.
struct Claim<'a, P: Platform, L: Lock>(&'a AsyncDisk<P, L>, Option<Ticket>);

impl<P: Platform, L: Lock> Drop for Claim<'_, P, L> {
    fn drop(&mut self) {
        if let Some(ticket) = self.1 {
            L::with(&self.0.disk, |disk| disk.abandon(ticket));
        }
    }
}

impl<P: Platform, L: Lock> AsyncDisk<P, L> {
    /// [Opens](Disk::open) a disk, and waits until it is ready.
    pub async fn open(node: &AsyncNode<P, L>, url: &Url, options: &Options) -> Result<Self, Error> {
        let disk = L::new(node.with(|node| Disk::open(node, url, options))?);
        let this = Self {
            node: node.clone(),
            disk,
        };
        this.until(|disk| disk.readiness()).await??;
        Ok(this)
    }

    async fn until<T>(&self, mut done: impl FnMut(&mut Disk<P>) -> Option<T>) -> Result<T, Error> {
        let mut poll = |disk: &mut Disk<P>, node: &mut Node<P>| {
            let before = (disk.unfinished(), disk.state());
            let next = disk.poll(node);
            // That may be what another task waits for.
            let has_changed = before != (disk.unfinished(), disk.state());
            let next = if has_changed { Instant::ZERO } else { next };
            done(disk).map_or(ControlFlow::Continue(next), ControlFlow::Break)
        };
        drive(&self.node, |node| {
            L::with(&self.disk, |disk| poll(disk, node))
        })
        .await
    }

    /// Its size and identity.
    pub fn info(&self) -> Info {
        L::with(&self.disk, |disk| disk.info().cloned().unwrap_or_default())
    }

    /// Where it stands.
    pub fn state(&self) -> State {
        L::with(&self.disk, |disk| disk.state())
    }

    /// Carries out one request, once there is room for it, and gives its buffer back unless it fails.
    pub async fn execute(&self, request: Request) -> Result<Option<Buffer>, Error> {
        let mut request = Some(request);
        // The disk is polled meanwhile, since the requests in the way may all have been abandoned.
        let submitted = self.until(
            |disk| match disk.enqueue(request.take()?, Collector::Holder) {
                Err(refused) if refused.error.is_busy() => {
                    request = Some(refused.value);
                    None
                }
                outcome => Some(outcome),
            },
        );
        let ticket = submitted.await??;
        let mut claim = Claim(self, Some(ticket));
        let completion = self.until(|disk| disk.take(ticket)).await?;
        claim.1 = None;
        completion.result.map(|()| completion.buffer)
    }

    /// Fills `buffer`, up to its length, with the blocks from `block` on.
    pub async fn read(&self, block: u64, buffer: Buffer) -> Result<Buffer, Error> {
        self.execute(Request::read(block, buffer))
            .await?
            .ok_or(Error::Closed)
    }

    /// Writes `buffer` to the blocks from `block` on.
    pub async fn write(&self, block: u64, buffer: Buffer) -> Result<Buffer, Error> {
        self.execute(Request::write(block, buffer))
            .await?
            .ok_or(Error::Closed)
    }

    /// Has the target put all that was written on its medium.
    pub async fn flush(&self) -> Result<(), Error> {
        self.execute(Request::flush()).await.map(drop)
    }

    /// Keeps the disk connected while no request is awaited, until it is closed. Without that, a
    /// request after a long pause may first have to reconnect.
    pub async fn keep_alive(&self) -> Result<(), Error> {
        self.until(|disk| (disk.state() == State::Closed).then_some(()))
            .await
    }

    /// Finishes the disk's requests, logs out and disconnects. It does not flush.
    pub async fn close(&self) -> Result<(), Error> {
        L::with(&self.disk, Disk::begin_close);
        self.keep_alive().await
    }
}

impl<P: Platform, L: Lock> fmt::Debug for AsyncDisk<P, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncDisk").finish_non_exhaustive()
    }
}
