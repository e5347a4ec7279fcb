//! What a program asks of a disk, and what it gets back.

use bareverbs::Buffer;

use crate::Error;
use crate::session::Operation;

/// A read, a write or a flush. Its buffer is the disk's until its [`Completion`].
///
/// The buffer is one that works in any domain: allocated or adopted, not registered. Its length is
/// any whole number of blocks.
#[derive(Debug)]
#[must_use = "a request does nothing until it is submitted"]
pub struct Request {
    pub(super) operation: Operation,
    pub(super) block: u64,
    pub(super) buffer: Option<Buffer>,
    pub(super) id: u64,
}

impl Request {
    fn new(operation: Operation, block: u64, buffer: Option<Buffer>) -> Self {
        Self {
            operation,
            block,
            buffer,
            id: 0,
        }
    }

    /// Fills `buffer`, up to its length, with the blocks from `block` on.
    pub fn read(block: u64, buffer: Buffer) -> Self {
        Self::new(Operation::Read, block, Some(buffer))
    }

    /// Writes `buffer` to the blocks from `block` on.
    pub fn write(block: u64, buffer: Buffer) -> Self {
        Self::new(Operation::Write, block, Some(buffer))
    }

    /// Waits for the writes that were submitted before it, and has the target empty its cache.
    pub fn flush() -> Self {
        Self::new(Operation::Flush, 0, None)
    }

    /// Sets the number that comes back in the completion. It is 0 otherwise.
    pub fn id(self, id: u64) -> Self {
        Self { id, ..self }
    }

    /// The buffer of a request that was refused.
    pub fn into_buffer(self) -> Option<Buffer> {
        self.buffer
    }
}

/// The end of a [`Request`]. The target can no longer reach its buffer.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The request's [`id`](Request::id).
    pub id: u64,
    /// Whether the target confirmed all of it. Any part of a write that failed may be on the disk.
    pub result: Result<(), Error>,
    /// The buffer of a read or a write.
    pub buffer: Option<Buffer>,
}
