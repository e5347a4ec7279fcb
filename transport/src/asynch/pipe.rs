//! A channel that two tasks share: one reads and one writes.

use core::task::{Poll, Waker};

use bareverbs_hal::Platform;

use super::line::Sleeper;
use super::set::Patience;
use crate::{Channel, Error, Wake};

#[derive(Clone, Copy)]
pub(super) enum Side {
    Reader,
    Writer,
}

pub(super) struct Pipe<P: Platform> {
    pub(super) channel: Channel<P>,
    pub(super) patience: Patience,
    /// By [`Side`].
    sleepers: [Sleeper; 2],
    /// The writer is gone, and the peer had no room to be told.
    owes_end: bool,
    ended: Option<Error>,
}

impl<P: Platform> Pipe<P> {
    pub(super) fn new(channel: Channel<P>) -> Self {
        Self {
            channel,
            patience: Patience::default(),
            sleepers: Default::default(),
            owes_end: false,
            ended: None,
        }
    }

    /// One try at `action`. If that is busy or has no value, the task is woken when it may have.
    #[inline]
    pub(super) fn attempt<T>(
        &mut self,
        (side, spun): (Side, &mut u32),
        waker: &Waker,
        action: impl FnOnce(&mut Channel<P>) -> Result<Option<T>, Error>,
    ) -> Poll<Result<T, Error>> {
        let outcome = match action(&mut self.channel) {
            Err(error) if error.is_busy() || error.is_aftermath() => self.ended.map(Err),
            outcome => outcome.transpose().or_else(|| self.ended.map(Err)),
        };
        let sleeper = &mut self.sleepers[side as usize];
        let Some(outcome) = outcome else {
            sleeper.sleep(waker);
            return self.patience.pend(spun, self.channel.queues(), waker);
        };
        sleeper.cancel();
        *spun = 0;
        Poll::Ready(outcome)
    }

    /// For the node's task, once the channel's event has come.
    pub(super) fn serve(&mut self) {
        if self.channel.readable() != Ok(None) {
            self.sleepers[Side::Reader as usize].wake();
        }
        self.sleepers[Side::Writer as usize].wake();
        if self.owes_end {
            self.finish();
        }
        if self.sleepers[Side::Reader as usize].is_asleep() {
            self.channel.queues().arm(Wake::Any);
        }
    }

    /// Tells the peer that nothing more will come, now or when it has room.
    pub(super) fn finish(&mut self) {
        self.owes_end = self.channel.finish().is_err_and(|error| error.is_busy());
        if self.owes_end() {
            self.channel.queues().arm(Wake::Any);
        }
    }

    pub(super) fn owes_end(&self) -> bool {
        self.owes_end && self.ended.is_none()
    }

    pub(super) fn end(&mut self, cause: Error) {
        self.ended.get_or_insert(cause);
        self.sleepers.iter_mut().for_each(Sleeper::wake);
    }
}
