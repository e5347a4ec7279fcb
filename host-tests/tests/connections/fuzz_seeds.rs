//! The fuzz targets that need nodes, on their seeds and on fixed variations of them.

use bareverbs_host_tests::hostile::{card, stream};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

fn endure(run: fn(&[u8]) -> usize, seeds: Vec<Vec<u8>>, cases: u32) {
    let byte = prop_oneof![0..16u8, any::<u8>()];
    let changes = prop::collection::vec((any::<Index>(), byte), 1..8);
    let mut runner = TestRunner::new(Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 50,
        ..Config::default()
    });
    let endured = runner.run(&(select(seeds), changes), |(mut input, changes)| {
        for (at, byte) in changes {
            *at.get_mut(&mut input) = byte;
        }
        run(&input);
        Ok(())
    });
    endured.unwrap();
}

#[test]
fn no_peer_breaks_a_channel_or_a_program() {
    let successes: Vec<_> = stream::seeds()
        .iter()
        .map(|seed| stream::run(seed))
        .collect();
    // Frames of four channels; files; pings; tests of perf.
    assert_eq!(successes, [3, 2, 3, 2, 1, 1, 2, 2, 1, 1]);
    endure(stream::run, stream::seeds(), 150);
}

#[test]
fn no_lie_of_the_card_or_the_cable_breaks_a_node() {
    // On each link, every request but the last receive succeeds.
    assert_eq!([0, 1, 2, 3].map(|link| card::run(&[link; 12])), [21; 4]);
    endure(card::run, card::seeds(), 25);
}
