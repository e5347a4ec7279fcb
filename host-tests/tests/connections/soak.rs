//! A few of the seeded runs that `cargo lab soak` does by the hundred.

use bareverbs_host_tests::soak;

#[test]
fn nothing_is_lost_under_random_faults_and_a_seed_replays_exactly() {
    let runs = [0, 1, 2, 0].map(soak::run);
    assert_eq!(runs[0], runs[3]);
    assert_ne!(runs[0], runs[1]);
    assert!(runs.iter().any(|run| run.failures > 0));
}
