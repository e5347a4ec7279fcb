//! The wait for a message.

use core::pin::Pin;
use core::task::{Context, Poll, Waker};

use bareverbs_hal::Platform;
use bareverbs_mlx4::queue::Expected;
use pin_project_lite::pin_project;

use super::line::{Place, Turn, take_turn};
use super::lock::{Lock, Locked};
use super::set::Set;
use crate::{Completion, DeviceError, Error};

pin_project! {
    /// A message stays in the set until this returns with it, so cancelling loses none. It is no
    /// `async fn`, which the compiler would never merge with its caller.
    pub(super) struct Reception<'a, P: Platform, L: Lock> {
        // None for a connection of a shared queue.
        set: Option<&'a Locked<Set<P>, L>>,
        spun: u32,
        #[pin]
        place: Place,
    }

    impl<P: Platform, L: Lock> PinnedDrop for Reception<'_, P, L> {
        #[inline]
        fn drop(this: Pin<&mut Self>) {
            let this = this.project();
            if !this.place.is_initial()
                && let Some(set) = this.set
            {
                set.with(|set| set.receivers.leave(this.place));
            }
        }
    }
}

impl<'a, P: Platform, L: Lock> Reception<'a, P, L> {
    #[inline]
    pub(super) fn new(set: Option<&'a Locked<Set<P>, L>>) -> Self {
        Self {
            set,
            spun: 0,
            place: Place::new(),
        }
    }
}

impl<P: Platform, L: Lock> Future for Reception<'_, P, L> {
    type Output = Result<Completion, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        const SHARED: &str = "the connection's messages arrive in its shared receive queue";
        let this = self.project();
        let set = this.set.ok_or(DeviceError::Invalid(SHARED))?;
        set.with(|set| {
            if set.receivers.is_empty()
                && set.arrived.is_empty()
                && let Some(message) = set.queues.poll_if(Expected::Receive)
            {
                set.room += 1;
                return Poll::Ready(Ok(message));
            }
            set.await_message(this.spun, (this.place, context.waker()))
        })
    }
}

impl<P: Platform> Set<P> {
    fn await_message(
        &mut self,
        spun: &mut u32,
        task: (Pin<&mut Place>, &Waker),
    ) -> Poll<Result<Completion, Error>> {
        let attempt = |set: &mut Self, turn: Turn<'_>| {
            if turn.is_first {
                if set.arrived.is_empty() {
                    set.dispatch();
                }
                if let Some(message) = set.arrived.pop() {
                    set.room += 1;
                    if set.arrived.is_empty() && set.ended.is_none() {
                        set.receivers.close();
                    }
                    return Poll::Ready(Ok(message));
                } else if let Some(cause) = set.ended {
                    return Poll::Ready(Err(cause));
                }
            }
            set.patience.pend(spun, &mut set.queues, turn.waker)
        };
        take_turn(self, |set| &mut set.receivers, task, attempt)
    }
}
