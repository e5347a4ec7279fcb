//! A few of the seeded runs that `cargo lab soak` does by the hundred.

use bareverbs_host_tests::soak;

fn run(seed: u64) -> soak::Tally {
    soak::run(seed).unwrap_or_else(|failure| panic!("seed {seed}: {}", failure.reason))
}

#[test]
fn nothing_is_lost_under_random_faults_and_a_seed_replays_exactly() {
    let runs = [0, 1, 2, 3, 4, 0].map(run);
    assert_eq!(runs[0], runs[5]);
    assert_ne!(runs[0].digest, runs[1].digest);
    assert!(runs.iter().all(|run| !run.bites.is_empty()));
}

#[test]
fn a_node_rests_while_it_has_no_memory_to_replace_its_management_queues() {
    assert!(!run(270).bites.is_empty());
}
