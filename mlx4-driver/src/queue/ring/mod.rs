//! The rings that the card reads and writes, and what is kept about each request meanwhile.

mod borrowed;
mod completion;
mod ledger;
mod list;
mod receive;
mod send;
mod shared;
pub(crate) mod wqe;

pub(crate) use borrowed::BorrowedRing;
pub(crate) use completion::{CompletionRing, Cqe, Details, Marks};
pub(crate) use ledger::{Ledger, Pocket};
pub(crate) use list::OVERFLOW_BYTES;
pub(crate) use receive::ReceiveRing;
pub(crate) use send::{Place, SendRing, Written, fill};
pub(crate) use shared::SharedRing;

use core::ptr::NonNull;

use super::hint::in_one_register;

/// The shape of a ring of work queue entries. Both figures are powers of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    /// Zero for a ring that the queue does not have.
    pub(crate) entries: u32,
    pub(crate) stride: u32,
}

impl Shape {
    pub(crate) const fn bytes(self) -> usize {
        self.entries as usize * self.stride as usize
    }
}

/// A position in coherent memory that the device keeps allocated for as long as the set uses it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Spot(pub(crate) NonNull<u8>);

// SAFETY: coherent memory belongs to no thread, and only the owning set stores through a spot.
unsafe impl Send for Spot {}

impl Spot {
    /// # Safety
    ///
    /// The result lies in the same block.
    #[inline(always)]
    pub(crate) unsafe fn add(self, bytes: usize) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { self.0.add(bytes) })
    }

    /// [`add`](Self::add), for the start of an entry.
    ///
    /// # Safety
    ///
    /// As for `add`.
    #[inline(always)]
    unsafe fn entry(self, index: u32, stride: usize) -> Self {
        // SAFETY: the caller's promise.
        Self(in_one_register(unsafe {
            self.0.add(index as usize * stride)
        }))
    }
}
