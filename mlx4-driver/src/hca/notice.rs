//! What a command in the device's queue needs from the commands before it, and means to a set.

use core::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use bareverbs_hal::Shared;

use super::Then;
use crate::CqNumber;
use crate::hw::QpState;
use crate::queue::signal::{Phase, SetSignals};

pub(crate) enum Step {
    /// Gives the card the completion queue.
    CreateCq(CqNumber),
    /// Changes nothing that the set knows of.
    Use,
    /// Changes how many requests the set has room for.
    Resize { from: u32, to: u32 },
    /// The queue at `index` enters `state`; if `decisive`, as it is made or destroyed.
    Enter {
        index: u32,
        state: QpState,
        decisive: bool,
    },
}

pub(crate) struct Notice {
    signals: Shared<SetSignals>,
    step: Step,
    /// A queue that the card must hold, perhaps in a certain state.
    pub(crate) needs: Option<(u32, Option<QpState>)>,
    /// The place of the queue that it is about, and the serial of that queue.
    subject: Option<(u32, u32)>,
}

impl From<Notice> for Then {
    fn from(notice: Notice) -> Self {
        Self::Notify(notice)
    }
}

impl Notice {
    pub(crate) fn new(signals: &Shared<SetSignals>, step: Step) -> Self {
        let notice = Self {
            signals: signals.clone(),
            step,
            needs: None,
            subject: None,
        };
        match notice.step {
            Step::Enter { index, .. } => notice.about(index),
            _ => notice,
        }
    }

    pub(crate) fn enter(
        signals: &Shared<SetSignals>,
        index: u32,
        state: QpState,
        decisive: bool,
    ) -> Self {
        Self::new(
            signals,
            Step::Enter {
                index,
                state,
                decisive,
            },
        )
    }

    fn about(mut self, index: u32) -> Self {
        self.subject
            .get_or_insert((index, self.signals.queues[index as usize].serial()));
        self
    }

    pub(crate) fn needing(self, index: u32, state: Option<QpState>) -> Self {
        Self {
            needs: Some((index, state)),
            ..self.about(index)
        }
    }

    /// Whether its queue has since made way for another, which the card had let go of first.
    fn is_outdated(&self) -> bool {
        self.subject
            .is_some_and(|(index, serial)| self.signals.queues[index as usize].serial() != serial)
    }

    /// Whether something that the command builds on has failed, so that the card must not see it.
    pub(crate) fn is_moot(&self) -> bool {
        let is_free = matches!(
            self.step,
            Step::CreateCq(_)
                | Step::Enter {
                    state: QpState::Reset,
                    ..
                }
        );
        let is_met = self.needs.is_none_or(|(index, needed)| {
            let state = self.signals.queues[index as usize].confirmed();
            state != QpState::Reset && needed.is_none_or(|needed| needed == state)
        });
        !(is_free || (is_met && !self.is_outdated() && self.signals.opened.load(Relaxed)))
    }

    /// The command has ended, or been skipped. Gives the CQ that is owed an event, if any.
    pub(crate) fn deliver(self, succeeded: bool) -> Option<CqNumber> {
        if self.is_outdated() {
            return None;
        }
        let Self { signals, step, .. } = self;
        match step {
            Step::CreateCq(number) => {
                signals.opened.store(succeeded, SeqCst);
                let is_owed = signals.armed_early.load(SeqCst);
                return is_owed.then_some(number);
            }
            Step::Use => {}
            Step::Resize { from, to } => {
                signals
                    .room
                    .store(if succeeded { to } else { from }, Release);
                signals.resize_failed.store(!succeeded, Release);
                signals.resizing.store(false, Release);
            }
            Step::Enter {
                index,
                state,
                decisive,
            } => {
                let signal = &signals.queues[index as usize];
                // The card may hold the queue until a 2RST that is still queued has run.
                let awaits_reset = signal.planned() == QpState::Reset;
                signal.settle(state, succeeded);
                let is_reset = signal.planned() == QpState::Reset;
                let phase = match (succeeded, state, decisive) {
                    (true, QpState::ReadyToSend, _) => Phase::Sending,
                    (true, QpState::Reset, false) if is_reset => Phase::Reset,
                    (false, QpState::Init, false) if is_reset && !awaits_reset => Phase::Reset,
                    (true, QpState::Reset, true) | (false, QpState::Init, true) => Phase::Gone,
                    (false, QpState::ReadyToSend, true) => Phase::Botched,
                    _ => return None,
                };
                signals.announce(index, phase);
            }
        }
        None
    }
}
