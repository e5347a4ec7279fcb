//! A request, from its wait for room in the send queue to its completion.

use core::pin::Pin;
use core::task::{Context, Poll, Waker, ready};

use bareverbs_hal::Platform;
use bareverbs_mlx4::queue::operation::Operation;
use bareverbs_mlx4::queue::{Expected, Payload, Qp, Safe};
use pin_project_lite::pin_project;

use super::line::{Place, Turn, take_turn};
use super::lock::{Lock, Locked};
use super::sends::TicketId;
use super::set::Set;
use crate::{Completion, Error, PostError, Request, Wake};

pin_project! {
    /// It is no `async fn`, which the compiler would never merge with its caller.
    pub(super) struct Execution<'a, P: Platform, L: Lock, O, D> {
        set: &'a Locked<Set<P>, L>,
        qp: Qp,
        // Once it is posted it has the ticket instead.
        request: Option<Request<O, D>>,
        ticket: Option<TicketId>,
        spun: u32,
        #[pin]
        place: Place,
    }

    impl<P: Platform, L: Lock, O, D> PinnedDrop for Execution<'_, P, L, O, D> {
        #[inline]
        fn drop(this: Pin<&mut Self>) {
            let this = this.project();
            if this.ticket.is_some() || !this.place.is_initial() {
                this.set.cancel(*this.qp, this.place, *this.ticket);
            }
        }
    }
}

impl<P: Platform, L: Lock> Locked<Set<P>, L> {
    /// Posts `request` when its turn has come and there is room, and waits for its completion.
    #[inline]
    pub(super) fn execute<O, D>(
        &self,
        qp: Qp,
        request: Request<O, D>,
    ) -> Execution<'_, P, L, O, D> {
        Execution {
            set: self,
            qp,
            request: Some(request),
            ticket: None,
            spun: 0,
            place: Place::new(),
        }
    }

    #[cold]
    fn cancel(&self, qp: Qp, place: Pin<&mut Place>, ticket: Option<TicketId>) {
        self.with(|set| {
            let sends = set.sends(qp.tag());
            sends.room.leave(place);
            ticket.into_iter().for_each(|ticket| sends.cancel(ticket));
        });
    }
}

impl<P: Platform, L: Lock, O: Operation + Safe + Copy, D: Payload + Safe> Future
    for Execution<'_, P, L, O, D>
{
    type Output = Result<Completion, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let (this, waker) = (self.project(), context.waker());
        let (qp, tag) = (*this.qp, this.qp.tag());
        this.set.with(|set| {
            let ticket = match *this.ticket {
                Some(ticket) => ticket,
                None => {
                    let ticket = ready!(set.post(qp, this.request, (this.place, waker)))?;
                    *this.ticket = Some(ticket);
                    if set.patience.spin(this.spun, waker) {
                        return Poll::Pending;
                    }
                    ticket
                }
            };
            if let Some(done) = set.queues.poll_if(Expected::Send { tag, id: ticket.0 }) {
                set.sends(tag).release(ticket);
                *this.ticket = None;
                return Poll::Ready(Ok(done));
            }
            set.await_completion((tag, this.ticket), this.spun, waker)
        })
    }
}

impl<P: Platform> Set<P> {
    #[inline]
    fn post<O: Operation + Safe + Copy, D: Payload + Safe>(
        &mut self,
        qp: Qp,
        request: &mut Option<Request<O, D>>,
        (place, waker): (Pin<&mut Place>, &Waker),
    ) -> Poll<Result<TicketId, Error>> {
        let ((sends, queues), mut refusal) = (self.sender(qp.tag()), PostError::Full);
        if sends.room.resume(&place) {
            let post = |TicketId(id)| {
                let posted = request
                    .take()
                    .map(|next| queues.try_post(qp, next.signalled().id(id)));
                let Some(Err(refused)) = posted else {
                    return true;
                };
                (refusal, *request) = (refused.error, Some(refused.value));
                false
            };
            if let Some(ticket) = sends.issue(post) {
                if !place.is_initial() {
                    sends.room.leave(place);
                }
                return Poll::Ready(Ok(ticket));
            }
        }
        self.await_room(qp, refusal, (place, waker)).map(Err)
    }

    /// Why a request that was refused will never be posted. If the connection is closing, it waits
    /// to hear the cause.
    fn await_room(
        &mut self,
        qp: Qp,
        refusal: PostError,
        task: (Pin<&mut Place>, &Waker),
    ) -> Poll<Error> {
        let (is_full, error) = (refusal == PostError::Full, Error::from(refusal));
        let attempt = |set: &mut Self, turn: Turn<'_>| {
            let sends = set.sends(qp.tag());
            if !is_full && !error.is_aftermath() {
                return Poll::Ready(error);
            } else if let Some(cause) = sends.ended {
                return Poll::Ready(cause);
            }
            // A keep-alive check has the ring for a moment, and will have no completion.
            let is_probed = is_full && turn.is_first && sends.has_vacancy();
            if is_probed && set.queues.outstanding(qp).sends == 0 {
                turn.waker.wake_by_ref();
            }
            // Its room may come from a cancelled request, which no task polls for.
            set.queues.arm(Wake::Any);
            Poll::Pending
        };
        take_turn(self, |set| &mut set.sends(qp.tag()).room, task, attempt)
    }

    fn await_completion(
        &mut self,
        (tag, ticket): (u32, &mut Option<TicketId>),
        spun: &mut u32,
        waker: &Waker,
    ) -> Poll<Result<Completion, Error>> {
        let Some(id) = *ticket else {
            return Poll::Pending;
        };
        self.sends(tag).set_waker(id, None);
        self.dispatch();
        let sends = self.sends(tag);
        if let Some(done) = sends.take(id) {
            *ticket = None;
            return Poll::Ready(done.and_then(|done| Ok(done.status().map(|()| done)?)));
        } else if let Some(cause) = sends.ended {
            return Poll::Ready(Err(cause));
        }
        sends.set_waker(id, Some(waker));
        self.patience.pend(spun, &mut self.queues, waker)
    }
}
