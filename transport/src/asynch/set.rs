//! A queue set that tasks share. Whoever polls it hands each completion to the task that it is for.

use core::task::{Poll, Waker};

use bareverbs_hal::{Fifo, OutOfTableMemory, Platform, Table, TableMemory};
use bareverbs_mlx4::queue::{Posted, Qp, Srq};

use super::line::Line;
use super::sends::Sends;
use crate::{Buffer, Completion, Error, PostError, QueueSet, Refused, Wake};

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
    /// Has the task run again at once, unless it has `spun` enough. Says whether it will.
    #[inline]
    pub(super) fn spin(&self, spun: &mut u32, waker: &Waker) -> bool {
        let goes_on = *spun < self.spins;
        if goes_on {
            *spun += 1;
            waker.wake_by_ref();
        }
        goes_on
    }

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
        if !self.spin(spun, waker) {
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
    source: Source,
    /// Messages that no task has taken yet.
    pub(super) arrived: Fifo<Completion>,
    /// How many more receives `arrived` has room for.
    pub(super) room: usize,
    pub(super) receivers: Line,
    /// Why no more will arrive.
    pub(super) ended: Option<Error>,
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
            sends: Table::from_fn(memory, connections, |_| Sends::none())?,
            source,
            arrived: Fifo::new(memory, receive_depth)?,
            room: receive_depth,
            receivers: Line::new(),
            ended: None,
        })
    }

    pub(super) const fn table_bytes(receive_depth: usize, connections: usize) -> usize {
        Table::<Sends>::bytes_for(connections) + Fifo::<Completion>::table_bytes(receive_depth)
    }

    #[inline]
    pub(super) fn sends(&mut self, tag: u32) -> &mut Sends {
        self.sender(tag).0
    }

    /// A connection's sends, and where to post them.
    #[inline]
    pub(super) fn sender(&mut self, tag: u32) -> (&mut Sends, &mut QueueSet<P>) {
        let last = self.sends.len() - 1;
        (&mut self.sends[last.min(tag as usize)], &mut self.queues)
    }

    #[inline]
    pub(super) fn post_receive(&mut self, buffer: Buffer) -> Posted<Buffer> {
        if self.room == 0 {
            return Err(Refused {
                error: PostError::Full,
                value: buffer,
            });
        }
        match self.source {
            Source::Own(qp) => self.queues.receive(qp, 0, buffer),
            Source::Shared(srq) => self.queues.receive_shared(srq, 0, buffer),
        }?;
        self.room -= 1;
        Ok(())
    }

    /// Hands out every completion that there is.
    pub(super) fn dispatch(&mut self) {
        while let Some(completion) = self.queues.poll() {
            self.hand_out(completion);
        }
    }

    #[inline]
    fn hand_out(&mut self, completion: Completion) {
        if !completion.is_receive() {
            return self.sends(completion.tag()).complete(completion);
        } else if completion.status().is_ok() {
            self.arrived.push(completion);
            return self.receivers.open();
        }
        self.room += 1;
        if let (Source::Shared(_), Some(buffer)) = (self.source, completion.into_buffer()) {
            // That ends one connection, and must not cost the others a receive.
            _ = self.post_receive(buffer);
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
}
