//! Runs seeded simulations of nodes under faults: `soak [--seeds N] [--from SEED]`.

use std::panic::catch_unwind;

use anyhow::{Result, bail, ensure};
use bareverbs_host_tests::soak::{self, Tally};

fn main() -> Result<()> {
    let (mut seeds, mut from) = (300, 0u64);
    for pair in std::env::args().skip(1).collect::<Vec<_>>().chunks(2) {
        match pair {
            [flag, count] if flag == "--seeds" => seeds = count.parse()?,
            [flag, seed] if flag == "--from" => from = seed.parse()?,
            _ => bail!("usage: soak [--seeds N] [--from SEED]"),
        }
    }
    let (mut total, mut failed) = (Tally::default(), Vec::new());
    for seed in (0..seeds).map(|offset| from.wrapping_add(offset)) {
        let Ok(tally) = catch_unwind(|| soak::run(seed)) else {
            eprintln!("seed {seed} failed; replay it with --from {seed} --seeds 1");
            failed.push(seed);
            continue;
        };
        total.connections += tally.connections;
        total.completions += tally.completions;
        total.failures += tally.failures;
        for (fault, count) in tally.faults {
            *total.faults.entry(fault).or_default() += count;
        }
    }
    let Tally {
        connections,
        completions,
        failures,
        faults,
    } = total;
    println!(
        "{connections} connection ends, {completions} completions, {failures} of them failed or flushed"
    );
    faults
        .iter()
        .for_each(|(fault, count)| println!("{count:>8} {fault}"));
    ensure!(
        failed.is_empty(),
        "{} of {seeds} seeds failed: {failed:?}",
        failed.len()
    );
    println!("{seeds} seeds passed");
    Ok(())
}
