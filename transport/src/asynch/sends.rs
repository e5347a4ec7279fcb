//! A send queue's requests in flight, each of which hands its completion to the future that posted it.

use core::pin::Pin;
use core::task::Waker;

use bareverbs_hal::ListId;
use pin_list::{Node, PinList};

use super::line::{Line, Sleeper};
use crate::{Completion, Error};

pub(super) struct Awaited {
    id: u64,
    sleeper: Sleeper,
}

pub(super) struct InFlight;

impl pin_list::Types for InFlight {
    type Id = ListId;
    type Protected = Awaited;
    type Removed = Completion;
    type Unprotected = ();
}

/// The part of a future that its completion is put into.
pub(super) type Receipt<'a> = Pin<&'a mut Node<InFlight>>;

pub(super) struct Sends {
    /// In the order posted, which is that of their completions. Cancelled ones are left out.
    in_flight: PinList<InFlight>,
    /// Those that wait to post.
    pub(super) room: Line,
    /// Why no more will complete.
    pub(super) ended: Option<Error>,
}

impl Sends {
    pub(super) fn new() -> Self {
        Self {
            in_flight: PinList::new(ListId::unique()),
            room: Line::new(),
            ended: None,
        }
    }

    pub(super) fn is_awaited(&self) -> bool {
        !self.in_flight.is_empty() || !self.room.is_empty()
    }

    #[inline]
    pub(super) fn add(&mut self, receipt: Receipt<'_>, id: u64) {
        let sleeper = Sleeper::default();
        (self.in_flight).push_back(receipt, Awaited { id, sleeper }, ());
    }

    /// That of a cancelled request is dropped, and its buffer freed.
    #[inline]
    pub(super) fn complete(&mut self, completion: Completion) {
        if completion.has_more() {
            return;
        }
        let mut oldest = self.in_flight.cursor_front_mut();
        if oldest.protected().map(|awaited| awaited.id) == Some(completion.id())
            && let Ok(mut awaited) = oldest.remove_current(completion)
        {
            awaited.sleeper.wake();
        }
        self.room.open();
    }

    /// The completion, if it has come. Otherwise the task is noted as running.
    #[inline]
    pub(super) fn take(&mut self, receipt: Receipt<'_>) -> Option<Completion> {
        match receipt.initialized_mut()?.take_removed(&self.in_flight) {
            Ok((completion, ())) => Some(completion),
            Err(receipt) => {
                receipt.protected_mut(&mut self.in_flight)?.sleeper.cancel();
                None
            }
        }
    }

    #[inline]
    pub(super) fn sleep(&mut self, receipt: Receipt<'_>, waker: &Waker) {
        let receipt = receipt.initialized();
        if let Some(awaited) = receipt.and_then(|own| own.protected_mut(&mut self.in_flight)) {
            awaited.sleeper.sleep(waker);
        }
    }

    pub(super) fn cancel(&mut self, receipt: Receipt<'_>) {
        if let Some(receipt) = receipt.initialized_mut() {
            receipt.reset(&mut self.in_flight);
        }
    }

    pub(super) fn end(&mut self, cause: Error) {
        self.ended.get_or_insert(cause);
        self.room.open();
        let mut cursor = self.in_flight.cursor_front_mut();
        while let Some(awaited) = cursor.protected_mut() {
            awaited.sleeper.wake();
            cursor.move_next();
        }
    }
}
