//! Packet sequence numbers, which wrap at 24 bits.

use std::ops::Add;

use super::layout::LOW_24;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Psn(u32);

impl Psn {
    pub(super) fn new(value: u32) -> Self {
        Self(value & LOW_24)
    }

    pub(super) fn get(self) -> u32 {
        self.0
    }

    pub(super) fn previous(self) -> Self {
        self + LOW_24
    }

    /// How far this lies after `earlier`.
    pub(super) fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0) & LOW_24
    }

    /// Whether this lies in the half of the number space that comes before `other`.
    pub(super) fn precedes(self, other: Self) -> bool {
        self.since(other) > LOW_24 / 2
    }
}

impl Add<u32> for Psn {
    type Output = Self;

    fn add(self, packets: u32) -> Self {
        Self::new(self.0.wrapping_add(packets))
    }
}
