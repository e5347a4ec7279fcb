//! Runs seeded simulations of nodes under faults: `soak [--seeds N] [--from SEED] [--in-turn]`.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bareverbs_host_tests::soak::{self, Failure, Link, Mishap, Tally};
use clap::Parser;

/// Among so many seeds, every kind of work and of fault must come about.
const ENOUGH_FOR_EVERY_KIND: u64 = 100;
/// Of the seeds that pass, one in so many is run twice.
const REPLAY_EVERY: u64 = 50;
/// A seed, or all the turns of one mishap, take seconds at most, unless a call never returns.
const LONGEST_RUN: Duration = Duration::from_secs(120);

/// Runs simulated nodes under random work and random faults.
#[derive(Parser)]
struct Arguments {
    /// How many seeds to run.
    #[arg(long, default_value_t = 300, value_parser = clap::value_parser!(u64).range(1..))]
    seeds: u64,
    /// The first seed.
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// Fails each firmware command and each allocation of a node in turn instead.
    #[arg(long, conflicts_with_all = ["seeds", "from"])]
    in_turn: bool,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    match arguments.in_turn {
        true => fail_in_turn(),
        false => run_seeds(arguments.seeds, arguments.from),
    }
}

fn fail_in_turn() -> Result<()> {
    use Mishap::*;
    let watchdog = start_watchdog();
    for link in [Link::InfiniBand, Link::Ethernet] {
        for mishap in [FailedCommand, HungCommand, FailedAllocation] {
            watchdog.send(format!("{link:?}: {mishap:?}"))?;
            match soak::fail_in_turn(link, mishap) {
                Ok(count) => println!("{link:?}: {mishap:?} in each of {count} places"),
                Err((turn, Failure { reason, story, .. })) => {
                    println!("{}", story.join("\n"));
                    bail!("{link:?}: {mishap:?} in place {turn}: {reason}");
                }
            }
        }
    }
    Ok(())
}

fn run_seeds(seeds: u64, from: u64) -> Result<()> {
    let (mut total, mut failed, watchdog) = (Tally::default(), Vec::new(), start_watchdog());
    if seeds > 1 {
        // A failure is reported below. Its replay shows where the panic was.
        std::panic::set_hook(Box::new(|_| {}));
    }
    for seed in (0..seeds).map(|offset| from.wrapping_add(offset)) {
        watchdog.send(format!("seed {seed}"))?;
        let outcome = soak::run(seed);
        if outcome.is_err() || seed % REPLAY_EVERY == 0 {
            ensure!(soak::run(seed) == outcome, "seed {seed} does not replay");
        }
        match outcome {
            Ok(tally) => total.add(&tally),
            Err(Failure { reason, story, .. }) => {
                if seeds == 1 {
                    println!("{}", story.join("\n"));
                }
                println!("seed {seed}: {reason}");
                failed.push(seed);
            }
        }
    }
    ensure!(
        failed.is_empty(),
        "{} of {seeds} seeds failed: {failed:?}\n`--seeds 1 --from SEED` tells the story of one",
        failed.len()
    );
    println!("{total}");
    let missing = total.missing();
    ensure!(
        missing.is_empty() || seeds < ENOUGH_FOR_EVERY_KIND,
        "these never came about: {missing:?}"
    );
    println!("{seeds} seeds passed");
    Ok(())
}

/// Ends the process if a run whose name it is sent is not followed by another in time.
fn start_watchdog() -> Sender<String> {
    let (sender, names) = mpsc::channel();
    std::thread::spawn(move || {
        let mut running = String::new();
        loop {
            match names.recv_timeout(LONGEST_RUN) {
                Ok(name) => running = name,
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => break,
            }
        }
        eprintln!("{running} hangs: it has run for {LONGEST_RUN:?}");
        std::process::exit(1);
    });
    sender
}
