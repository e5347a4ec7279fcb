//! Keeping one of the node's own completion queues armed, on a card that may be sick.

/// So many events in a row without a completion mean that the card holds an entry which cannot be
/// read. Armed again, it would fire at once for ever.
const MOST_IN_VAIN: u8 = 4;

/// Counts the events since the last completion.
#[derive(Default)]
pub(super) struct Alarm(u8);

impl Alarm {
    pub(super) fn note_event(&mut self) {
        self.0 = self.0.saturating_add(1);
    }

    pub(super) fn note_completion(&mut self) {
        self.0 = 0;
    }

    pub(super) fn may_arm(&self) -> bool {
        self.0 < MOST_IN_VAIN
    }
}
