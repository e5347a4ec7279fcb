//! Buffers that have come back.

use bareverbs::{Buffer, Completion};

use crate::soak::Scene;
use crate::soak::ledger::LONGEST;

/// Fills a buffer that has been given back, to show whether the card still writes to it.
pub(super) const UNTOUCHED: [u8; LONGEST] = [0xfd; LONGEST];

/// A buffer that the card has no right to.
pub(in crate::soak) struct Spare(pub(in crate::soak) Buffer);

impl Spare {
    pub(super) fn new(mut buffer: Buffer) -> Self {
        buffer.set(&UNTOUCHED[..buffer.capacity()]).unwrap();
        Self(buffer)
    }

    /// Enters the completion of one of `end`'s requests, other than a receive.
    pub(super) fn from_request(end: usize, completion: Completion, scene: &mut Scene) -> Self {
        let id = completion.id();
        let (buffer, succeeded) = unpack(end, completion, scene);
        scene.ledger.completed(end, id, succeeded, &buffer);
        Self::new(buffer)
    }

    pub(super) fn check(&self) {
        assert!(
            *self.0 == UNTOUCHED[..self.0.len()],
            "a buffer was written after it had been given back"
        );
    }

    pub(super) fn take(self) -> Buffer {
        self.check();
        self.0
    }
}

/// Counts a completion, and gives its buffer and whether it succeeded.
pub(super) fn unpack(end: usize, completion: Completion, scene: &mut Scene) -> (Buffer, bool) {
    let (id, succeeded) = (completion.id(), completion.status().is_ok());
    scene.journal.completion(end, id, succeeded);
    let buffer = completion.into_buffer().expect("a request kept its buffer");
    (buffer, succeeded)
}
