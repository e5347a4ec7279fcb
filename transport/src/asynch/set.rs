//! A queue set that tasks share. Whoever polls it hands each completion to the task that it is for.

use core::future::poll_fn;
use core::pin::pin;
use core::task::{Poll, Waker};

use bareverbs_hal::{OutOfTableMemory, Platform, Table, TableMemory};
use bareverbs_mlx4::queue::operation::Operation;
use bareverbs_mlx4::queue::{Payload, Posted, Qp, Safe, Srq};
use pin_list::Node;

use super::line::{Line, Turn};
use super::lock::{Lock, Locked};
use super::sends::{Receipt, Sends};
use crate::fifo::Fifo;
use crate::{Buffer, Completion, Error, PostError, QueueSet, Refused, Request, Wake};

/// Where a set's receives are posted.
#[derive(Clone, Copy)]
pub(super) enum Source {
    Own(Qp),
    #[cfg_attr(not(feature = "srq"), expect(dead_code))]
    Shared(Srq),
}

/// How a task that has found nothing goes on.
#[derive(Default)]
pub(super) struct Patience {
    /// How many more times it looks before it sleeps.
    pub(super) spins: u32,
}

impl Patience {
    /// Has the task run again: at once while it spins, and then when `queues` has a completion.
    ///
    /// Arming raises the event at once if an entry is waiting, so none can slip in before it.
    #[inline]
    pub(super) fn pend<P: Platform, T>(
        &self,
        spun: &mut u32,
        queues: &mut QueueSet<P>,
        waker: &Waker,
    ) -> Poll<T> {
        if *spun < self.spins {
            *spun += 1;
            waker.wake_by_ref();
        } else {
            queues.arm(Wake::Any);
        }
        Poll::Pending
    }
}

pub(super) struct Set<P: Platform> {
    pub(super) queues: QueueSet<P>,
    pub(super) patience: Patience,
    /// One for a connection that is alone; otherwise by [`ConnectionId::index`](crate::ConnectionId::index).
    sends: Table<Sends>,
    last_id: u64,
    source: Source,
    /// Messages that no task has taken yet.
    arrived: Fifo<Completion>,
    /// Receives that the card has.
    posted: usize,
    receivers: Line,
    /// Why no more will arrive.
    ended: Option<Error>,
}

impl<P: Platform> Set<P> {
    pub(super) fn new(
        memory: &mut dyn TableMemory,
        queues: QueueSet<P>,
        (source, receive_depth): (Source, usize),
        connections: usize,
    ) -> Result<Self, OutOfTableMemory> {
        Ok(Self {
            queues,
            patience: Patience::default(),
            sends: Table::from_fn(memory, connections, |_| Sends::new())?,
            last_id: 0,
            source,
            arrived: Fifo::new(memory, receive_depth)?,
            posted: 0,
            receivers: Line::new(),
            ended: None,
        })
    }

    pub(super) const fn table_bytes(receive_depth: usize, connections: usize) -> usize {
        Table::<Sends>::bytes_for(connections) + Fifo::<Completion>::table_bytes(receive_depth)
    }

    #[inline]
    pub(super) fn sends(&mut self, tag: u32) -> &mut Sends {
        let last = self.sends.len() - 1;
        &mut self.sends[last.min(tag as usize)]
    }

    #[inline]
    pub(super) fn post_receive(&mut self, buffer: Buffer) -> Posted<Buffer> {
        if self.posted == self.arrived.room() {
            return Err(Refused {
                error: PostError::Full,
                value: buffer,
            });
        }
        match self.source {
            Source::Own(qp) => self.queues.receive(qp, 0, buffer),
            Source::Shared(srq) => self.queues.receive_shared(srq, 0, buffer),
        }?;
        self.posted += 1;
        Ok(())
    }

    /// Hands out every completion that there is.
    pub(super) fn dispatch(&mut self) {
        while let Some(completion) = self.queues.poll() {
            if !completion.is_receive() {
                self.sends(completion.tag()).complete(completion);
                continue;
            }
            self.posted -= 1;
            if completion.status().is_ok() {
                self.arrived.push(completion);
                self.receivers.open();
            } else if let (Source::Shared(_), Some(buffer)) =
                (self.source, completion.into_buffer())
            {
                // That ends one connection, and must not cost the others a receive.
                _ = self.post_receive(buffer);
            }
        }
    }

    /// For the node's task, once the set's event has come.
    pub(super) fn serve(&mut self) {
        self.dispatch();
        let is_awaited = match self.source {
            Source::Own(_) => !self.receivers.is_empty() || self.sends(0).is_awaited(),
            // Asking each connection would cost more than an event that nobody needs.
            Source::Shared(_) => true,
        };
        if is_awaited && self.ended.is_none() {
            self.queues.arm(Wake::Any);
        }
    }

    /// One connection is over.
    pub(super) fn end_connection(&mut self, qp: Qp, cause: Error) {
        self.dispatch();
        match self.source {
            Source::Own(_) => self.end(cause),
            Source::Shared(_) => self.sends(qp.tag()).end(cause),
        }
    }

    /// Nothing more will complete.
    pub(super) fn end(&mut self, cause: Error) {
        self.dispatch();
        if self.ended.is_none() {
            self.ended = Some(cause);
            self.receivers.open();
            self.sends.iter_mut().for_each(|sends| sends.end(cause));
        }
    }

    #[inline]
    fn receive(&mut self, turn: Turn<'_>, spun: &mut u32) -> Poll<Result<Completion, Error>> {
        if turn.is_first {
            if self.arrived.len() == 0 {
                self.dispatch();
            }
            if let Some(message) = self.arrived.pop() {
                if self.arrived.len() == 0 && self.ended.is_none() {
                    self.receivers.close();
                }
                return Poll::Ready(Ok(message));
            }
            if let Some(cause) = self.ended {
                return Poll::Ready(Err(cause));
            }
        }
        self.patience.pend(spun, &mut self.queues, turn.waker)
    }
}

/// Takes a cancelled request out of those in flight.
struct Flight<'a, P: Platform, L: Lock> {
    receipt: Receipt<'a>,
    set: &'a Locked<Set<P>, L>,
    tag: u32,
}

impl<P: Platform, L: Lock> Drop for Flight<'_, P, L> {
    #[inline]
    fn drop(&mut self) {
        if !self.receipt.is_initial() {
            (self.set).with(|set| set.sends(self.tag).cancel(self.receipt.as_mut()));
        }
    }
}

impl<P: Platform, L: Lock> Locked<Set<P>, L> {
    /// The next message. It stays in the set until a task returns with it, so cancelling loses none.
    pub(super) fn receive(&self) -> impl Future<Output = Result<Completion, Error>> {
        let mut spun = 0;
        self.wait(
            |set| &mut set.receivers,
            move |set, turn| set.receive(turn, &mut spun),
        )
    }

    /// Posts `request` when its turn has come and there is room, and waits for its completion.
    pub(super) async fn execute<O: Operation + Safe + Copy, D: Payload + Safe>(
        &self,
        qp: Qp,
        request: Request<O, D>,
    ) -> Result<Completion, Error> {
        let (tag, mut request, mut spun) = (qp.tag(), Some(request.signalled()), 0);
        let mut flight = Flight {
            receipt: pin!(Node::new()),
            set: self,
            tag,
        };
        let post = |set: &mut Set<P>, turn: Turn<'_>| {
            if let Some(next) = request.take_if(|_| turn.is_first) {
                set.last_id += 1;
                let id = set.last_id;
                match set.queues.try_post(qp, next.id(id)) {
                    Ok(()) => {
                        set.sends(tag).add(flight.receipt.as_mut(), id);
                        return Poll::Ready(Ok(()));
                    }
                    Err(Refused {
                        error: PostError::Full,
                        value,
                    }) => {
                        request = Some(value);
                        if let Some(cause) = set.sends(tag).ended {
                            return Poll::Ready(Err(cause));
                        }
                        // A keep-alive check has the ring for a moment, and will have no completion.
                        if set.queues.outstanding(qp).sends == 0 {
                            turn.waker.wake_by_ref();
                        }
                    }
                    Err(refused) => return Poll::Ready(Err(refused.into())),
                }
            }
            // Its room may come from a cancelled request, which no task polls for.
            set.queues.arm(Wake::Any);
            Poll::Pending
        };
        self.wait(|set| &mut set.sends(tag).room, post).await?;
        poll_fn(|context| {
            self.with(|set| {
                let mut done = set.sends(tag).take(flight.receipt.as_mut());
                if done.is_none() {
                    set.dispatch();
                    done = set.sends(tag).take(flight.receipt.as_mut());
                }
                let sends = set.sends(tag);
                match (done, &sends.ended) {
                    (Some(done), _) => Poll::Ready(Ok(done.status().map(|()| done)?)),
                    (None, &Some(cause)) => Poll::Ready(Err(cause)),
                    (None, None) => {
                        sends.sleep(flight.receipt.as_mut(), context.waker());
                        (set.patience).pend(&mut spun, &mut set.queues, context.waker())
                    }
                }
            })
        })
        .await
    }
}
