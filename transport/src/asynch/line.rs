//! Tasks that wait for the same thing. Each one's place is inside its future, so there can be any number.

use core::future::poll_fn;
use core::pin::{Pin, pin};
use core::task::{Poll, Waker};

use bareverbs_hal::ListId;
use pin_list::{Node, NodeData, PinList};

use super::lock::{Lock, Locked};

/// Where a task leaves its waker. It is empty while the task runs, and once it has been woken.
#[derive(Default)]
pub(super) struct Sleeper(Option<Waker>);

impl Sleeper {
    #[inline]
    pub(super) fn sleep(&mut self, waker: &Waker) {
        self.0 = Some(waker.clone());
    }

    #[inline]
    pub(super) fn wake(&mut self) {
        if let Some(waker) = self.0.take() {
            waker.wake();
        }
    }

    /// So that a running task does not wake itself.
    #[inline]
    pub(super) fn cancel(&mut self) {
        self.0 = None;
    }

    pub(super) fn is_asleep(&self) -> bool {
        self.0.is_some()
    }
}

pub(super) struct Places;

impl pin_list::Types for Places {
    type Id = ListId;
    type Protected = Sleeper;
    type Removed = ();
    type Unprotected = ();
}

/// The part of a future that stands in a line.
pub(super) type Place = Node<Places>;

/// Waiting tasks, oldest first. A task keeps its place until it leaves, so none is overtaken.
pub(super) struct Line {
    places: PinList<Places>,
    /// There may be more of what they wait for, so the first wakes the next as it leaves.
    is_open: bool,
}

impl Line {
    pub(super) fn new() -> Self {
        Self {
            places: PinList::new(ListId::unique()),
            is_open: false,
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    /// Lets the tasks through in turn, until one finds nothing or the line is closed.
    #[inline]
    pub(super) fn open(&mut self) {
        self.is_open = true;
        if let Some(first) = self.places.cursor_front_mut().protected_mut() {
            first.wake();
        }
    }

    #[inline]
    pub(super) fn close(&mut self) {
        self.is_open = false;
    }

    /// For tasks that take no turns.
    pub(super) fn wake_all(&mut self) {
        let mut cursor = self.places.cursor_front_mut();
        while let Some(sleeper) = cursor.protected_mut() {
            sleeper.wake();
            cursor.move_next();
        }
    }

    /// Notes that the task at `place` runs, and says whether nobody is ahead of it.
    #[inline]
    pub(super) fn resume(&mut self, place: &Place) -> bool {
        let cursor = place.initialized();
        let Some(mut cursor) = cursor.and_then(|place| place.cursor_mut(&mut self.places)) else {
            return self.is_empty();
        };
        cursor.protected_mut().map(Sleeper::cancel);
        cursor.move_previous();
        cursor.protected().is_none()
    }

    fn sleep(&mut self, place: Pin<&mut Place>, waker: &Waker) {
        let sleeper = Sleeper(Some(waker.clone()));
        match place.initialized() {
            Some(known) => known
                .protected_mut(&mut self.places)
                .map(|old| *old = sleeper),
            None => Some(_ = self.places.push_back(place, sleeper, ())),
        };
    }

    pub(super) fn leave(&mut self, place: Pin<&mut Place>) {
        if let Some(place) = place.initialized_mut()
            && let (NodeData::Linked(_), ()) = place.reset(&mut self.places)
            && self.is_open
        {
            self.open();
        }
    }
}

/// What a waiting task is told each time that it runs.
#[derive(Clone, Copy)]
pub(super) struct Turn<'a> {
    /// Nobody is ahead of it in its line.
    pub(super) is_first: bool,
    pub(super) waker: &'a Waker,
}

/// One try of a task that waits in one of the state's lines until `attempt` is ready.
pub(super) fn take_turn<S, T>(
    state: &mut S,
    line: impl Fn(&mut S) -> &mut Line,
    (place, waker): (Pin<&mut Place>, &Waker),
    attempt: impl FnOnce(&mut S, Turn<'_>) -> Poll<T>,
) -> Poll<T> {
    let is_first = line(state).resume(&place);
    let outcome = attempt(state, Turn { is_first, waker });
    let line = line(state);
    if outcome.is_ready() {
        line.leave(place);
    } else {
        line.is_open &= !is_first;
        line.sleep(place, waker);
    }
    outcome
}

/// Leaves the line if the wait is cancelled.
struct Waiter<'a, S, L: Lock, F: Fn(&mut S) -> &mut Line> {
    place: Pin<&'a mut Place>,
    state: &'a Locked<S, L>,
    line: F,
}

impl<S, L: Lock, F: Fn(&mut S) -> &mut Line> Drop for Waiter<'_, S, L, F> {
    fn drop(&mut self) {
        if !self.place.is_initial() {
            (self.state).with(|state| (self.line)(state).leave(self.place.as_mut()));
        }
    }
}

impl<S, L: Lock> Locked<S, L> {
    /// Waits in one of the state's lines until `attempt` is ready.
    pub(super) async fn wait<T>(
        &self,
        line: impl Fn(&mut S) -> &mut Line,
        mut attempt: impl FnMut(&mut S, Turn<'_>) -> Poll<T>,
    ) -> T {
        let mut waiter = Waiter {
            place: pin!(Place::new()),
            state: self,
            line,
        };
        poll_fn(|context| {
            let task = (waiter.place.as_mut(), context.waker());
            self.with(|state| take_turn(state, &waiter.line, task, &mut attempt))
        })
        .await
    }
}
