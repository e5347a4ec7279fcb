//! A send queue's requests, each with a ticket from its post until its future has returned.

use core::mem;
use core::task::Waker;

use bareverbs_hal::{OutOfTableMemory, Table, TableMemory};

use super::line::{Line, Sleeper};
use crate::{Completion, Error};

/// Names a ticket, and is its request's ID. Receives have zero.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct TicketId(pub(super) u64);

enum Ticket {
    /// With the next that is.
    Vacant(TicketId),
    Awaited(Sleeper),
    /// Its future has been dropped.
    Abandoned,
    /// Another task has polled its completion, or its connection has ended.
    Done(Result<Completion, Error>),
}

pub(super) struct Sends {
    tickets: Table<Ticket>,
    first_vacant: TicketId,
    taken: usize,
    /// Those that wait to post.
    pub(super) room: Line,
    /// Why no more will complete.
    pub(super) ended: Option<Error>,
}

impl Sends {
    /// For a send queue of `depth`.
    pub(super) fn new(
        memory: &mut dyn TableMemory,
        depth: usize,
    ) -> Result<Self, OutOfTableMemory> {
        let vacant = |index| Ticket::Vacant(TicketId(index as u64 + 2));
        Ok(Self {
            tickets: Table::from_fn(memory, depth, vacant)?,
            ..Self::none()
        })
    }

    /// For a place that has no connection.
    pub(super) fn none() -> Self {
        Self {
            tickets: Table::empty(),
            first_vacant: TicketId(1),
            taken: 0,
            room: Line::new(),
            ended: None,
        }
    }

    /// Passes to the next connection in its place, which brings `spare` tickets in case there are
    /// none. Futures of the last may still stand in the line or hold one.
    #[cfg(feature = "srq")]
    pub(super) fn renew(&mut self, spare: Self) {
        if self.tickets.is_empty() {
            self.tickets = spare.tickets;
        }
        for id in (1..=self.tickets.len() as u64).map(TicketId) {
            if let Some(Ticket::Abandoned) = self.ticket(id) {
                self.release(id);
            }
        }
        self.ended = None;
    }

    pub(super) const fn table_bytes(depth: usize) -> usize {
        Table::<Ticket>::bytes_for(depth)
    }

    pub(super) fn is_awaited(&self) -> bool {
        self.taken != 0 || !self.room.is_empty()
    }

    pub(super) fn has_vacancy(&self) -> bool {
        self.taken < self.tickets.len()
    }

    #[inline]
    fn ticket(&mut self, TicketId(id): TicketId) -> Option<&mut Ticket> {
        self.tickets.get_mut(id.wrapping_sub(1) as usize)
    }

    /// Has `post` post a request with the next ticket, which is taken if that says that it has.
    #[inline]
    pub(super) fn issue(&mut self, post: impl FnOnce(TicketId) -> bool) -> Option<TicketId> {
        let id = self.first_vacant;
        let ticket = self.ticket(id)?;
        let &mut Ticket::Vacant(next) = ticket else {
            return None;
        };
        post(id).then_some(())?;
        // It holds nothing to drop.
        mem::forget(mem::replace(ticket, Ticket::Awaited(Sleeper::default())));
        (self.first_vacant, self.taken) = (next, self.taken + 1);
        Some(id)
    }

    /// Frees a ticket that has no completion.
    #[inline]
    pub(super) fn release(&mut self, id: TicketId) {
        let next = mem::replace(&mut self.first_vacant, id);
        if let Some(ticket) = self.ticket(id) {
            if let Ticket::Awaited(sleeper) = ticket {
                sleeper.cancel();
            }
            // It holds nothing to drop.
            mem::forget(mem::replace(ticket, Ticket::Vacant(next)));
        }
        self.taken -= 1;
        self.room.open();
    }

    /// That of a cancelled request is dropped, and its buffer freed. So is a flush, whose task
    /// waits on for the cause.
    pub(super) fn complete(&mut self, completion: Completion) {
        let id = TicketId(completion.id());
        let is_flush = |failure| Error::from(failure).is_aftermath();
        match self.ticket(id) {
            _ if completion.has_more() || completion.status().is_err_and(is_flush) => {}
            Some(Ticket::Abandoned) => self.release(id),
            Some(ticket) => {
                if let Ticket::Awaited(sleeper) = ticket {
                    sleeper.wake();
                    *ticket = Ticket::Done(Ok(completion));
                }
            }
            None => {}
        }
        // The send queue has room, which may be all that the next lacked.
        self.room.open();
    }

    /// The outcome, if it has come, which frees the ticket.
    pub(super) fn take(&mut self, id: TicketId) -> Option<Result<Completion, Error>> {
        let ticket = self
            .ticket(id)
            .filter(|ticket| matches!(ticket, Ticket::Done(_)))?;
        let done = mem::replace(ticket, Ticket::Abandoned);
        self.release(id);
        match done {
            Ticket::Done(outcome) => Some(outcome),
            _ => None,
        }
    }

    /// Has the completion wake `waker`, or nobody while the task runs.
    pub(super) fn set_waker(&mut self, id: TicketId, waker: Option<&Waker>) {
        match (self.ticket(id), waker) {
            (Some(Ticket::Awaited(sleeper)), Some(waker)) => sleeper.sleep(waker),
            (Some(Ticket::Awaited(sleeper)), None) => sleeper.cancel(),
            _ => {}
        }
    }

    pub(super) fn cancel(&mut self, id: TicketId) {
        if self.take(id).is_none()
            && let Some(ticket) = self.ticket(id)
        {
            *ticket = Ticket::Abandoned;
        }
    }

    pub(super) fn end(&mut self, cause: Error) {
        let cause = *self.ended.get_or_insert(cause);
        self.room.open();
        for ticket in self.tickets.iter_mut() {
            if let Ticket::Awaited(sleeper) = ticket {
                sleeper.wake();
                // The place may have another connection by the time its task runs.
                *ticket = Ticket::Done(Err(cause));
            }
        }
    }
}
