//! Fuzz targets that need no card. They check private state, so tests and the fuzzer build them as
//! modules of the crate: this one as `fuzz`, and the folder `cm` as `cm::fuzz`.
//!
//! A target's `run` takes any bytes, panics if a promise is broken, and says how many exchanges
//! succeeded. Its `seeds` are inputs in which some do. `cargo lab fuzz` gives both to libFuzzer.

#![cfg_attr(not(fuzzing), allow(unreachable_pub))]

extern crate std;

mod frames;
pub mod parsers;
mod sa;
mod subnet_manager;
mod text;

use std::vec::Vec;

use zerocopy::IntoBytes;

use crate::wire::Mad;

/// The input as steps of `N` bytes. Steps of one size keep their meaning when a neighbour changes.
pub(crate) fn steps<const N: usize>(input: &[u8]) -> impl Iterator<Item = [u8; N]> {
    input.as_chunks().0.iter().copied()
}

/// Flips bits of `mad`, by pairs of an offset and a mask.
pub(crate) fn damage(mad: &mut Mad, flips: &[u8]) {
    for [offset, mask] in steps(flips) {
        mad.as_mut_bytes()[usize::from(offset)] ^= mask;
    }
}

/// Runs the seeds, which must succeed, and `cases` fixed variations on them.
#[cfg(test)]
pub(crate) fn endure(run: fn(&[u8]) -> usize, seeds: &[Vec<u8>], cases: u32) {
    use proptest::prelude::*;
    use proptest::sample::{Index, select};
    use proptest::test_runner::{Config, RngSeed, TestRunner};

    for (number, seed) in seeds.iter().enumerate() {
        assert!(run(seed) > 0, "seed {number} gets nowhere");
    }
    let changes = prop::collection::vec((any::<Index>(), prop_oneof![0..16u8, any::<u8>()]), 0..12);
    let inputs = (prop::collection::vec(select(seeds.to_vec()), 1..5), changes);
    let mut runner = TestRunner::new(Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    });
    let endured = runner.run(&inputs, |(parts, changes)| {
        let mut input = parts.concat();
        for (at, byte) in changes {
            *at.get_mut(&mut input) = byte;
        }
        run(&input);
        Ok(())
    });
    endured.unwrap();
}

/// Each of `inputs`, after `first`.
fn behind(first: u8, inputs: Vec<Vec<u8>>) -> impl Iterator<Item = Vec<u8>> {
    inputs
        .into_iter()
        .map(move |input| [&[first][..], &input].concat())
}
