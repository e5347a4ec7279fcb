//! Repeatable choices.

use std::time::Duration;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

pub(super) struct Dice(TestRng);

impl Dice {
    pub(super) fn new(seed: u64) -> Self {
        Self(TestRng::from_seed(
            RngAlgorithm::ChaCha,
            &seed.to_le_bytes().repeat(4),
        ))
    }

    pub(super) fn below(&mut self, limit: usize) -> usize {
        (self.0.next_u64() % limit as u64) as usize
    }

    pub(super) fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    pub(super) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Up to `longest`, and mostly far less.
    pub(super) fn length(&mut self, longest: usize) -> usize {
        self.below(longest + 1) >> self.below(11)
    }

    /// Up to `longest`, with each of twelve orders of two as likely as the next.
    pub(super) fn time(&mut self, longest: Duration) -> Duration {
        let micros = self.below(longest.as_micros() as usize) >> self.below(12);
        Duration::from_micros(micros as u64)
    }
}
