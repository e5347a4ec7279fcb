//! The scatter list of a receive WQE, read back.
//!
//! A datagram that does not fit its receive can fail the queue pair, and anybody can send one. So
//! each receive of a datagram ends in an *overflow* segment that takes the rest of any packet. A
//! datagram that has reached it is dropped, and its receive posted again.

use bareverbs_hal::Bus;

use super::wqe::{Entry, UNIT};
use crate::queue::Segment;

/// More than the longest InfiniBand packet, and than the longest frame that a port takes.
pub(crate) const OVERFLOW_BYTES: usize = 12 << 10;

pub(super) struct List<'a, B> {
    entry: Entry<'a, B>,
    start: usize,
    stride: usize,
}

impl<'a, B: Bus> List<'a, B> {
    /// # Safety
    ///
    /// `entry` is `stride` bytes long, and its list begins at the segment at `start`.
    pub(super) unsafe fn new(entry: Entry<'a, B>, start: usize, stride: usize) -> Self {
        Self {
            entry,
            start,
            stride,
        }
    }

    pub(super) fn segments(&self) -> impl Iterator<Item = Segment> {
        // SAFETY: the offsets are below the stride.
        (self.start..self.stride)
            .step_by(UNIT)
            .map_while(|offset| unsafe { self.entry.segment(offset) })
    }

    /// The bytes that fit before `overflow`.
    pub(super) fn room(&self, overflow: Option<Segment>) -> u64 {
        let own = self.segments().take_while(|&part| Some(part) != overflow);
        own.map(|part| u64::from(part.len())).sum()
    }

    /// Rewrites a list that the card does not hold.
    pub(super) fn set(&self, mut segments: impl Iterator<Item = Segment>) {
        for offset in (self.start..self.stride).step_by(UNIT) {
            // SAFETY: the offset is below the stride.
            unsafe {
                match segments.next() {
                    Some(segment) => self.entry.scatter(offset, segment),
                    None => return self.entry.end_list(offset),
                }
            }
        }
    }
}
