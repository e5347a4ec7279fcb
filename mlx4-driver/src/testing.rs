//! What the unit tests share.

use proptest::test_runner::{Config, RngSeed};

/// Property tests that run the same cases every time.
pub(crate) fn seeded() -> Config {
    Config {
        cases: 1024,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}
