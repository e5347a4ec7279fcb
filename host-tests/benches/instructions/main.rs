//! Instructions counted on this host without the lab, against the figures on record.
//!
//! `cargo bench -p bareverbs-host-tests --bench instructions` runs itself under callgrind, and fails
//! if a figure has risen by 5%. With `-- --record` it writes them to `record.txt` instead, and with
//! `-- --connections=N` it only prints them, for a crowd of that size.

#[path = "../scale/costs.rs"]
mod costs;
mod host;
#[path = "../../lab/src/instructions.rs"]
mod instructions;
mod round_trip;

use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use bareverbs_host_tests::bench::{self, Api, Rig};

use crate::costs::Steps;
use crate::instructions::{CALLGRIND_OPTIONS, OPERATIONS, REQUESTS, TURNS, counted, per_request};
use crate::round_trip::{Pair, ROWS};

const _: () = assert!(bench::REQUESTS as u64 == REQUESTS);
const LAYERS: [Api; 2] = [Api::Driver, Api::Safe];
/// Few, to be quick. The `scale` benchmark shows that more cost the same.
const CONNECTIONS: usize = 256;
const RECORD: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/benches/instructions/record.txt"
);
const TOLERANCE: f64 = 0.05;

fn work() -> Result<()> {
    let (_sim, relay, hosts) = host::hosts();
    let mut rig = Rig::new(hosts, relay)?;
    LAYERS.into_iter().try_for_each(|api| rig.run(api))?;
    for (key, run) in ROWS {
        run(Pair::new()?).context(*key)?;
    }
    Ok(())
}

fn measure(connections: usize) -> Result<Vec<(String, f64)>> {
    let program = env::current_exe()?;
    let profile = program.with_extension("callgrind");
    let status = Command::new("valgrind")
        .args(CALLGRIND_OPTIONS)
        .arg(format!("--callgrind-out-file={}", profile.display()))
        .arg(program)
        .arg("--work")
        .status()
        .context("cannot run valgrind: is it installed?")?;
    ensure!(status.success(), "the work failed: {status}");
    let profile = fs::read_to_string(profile)?;

    let mut figures = Vec::new();
    for (key, _) in ROWS {
        figures.push((key.to_string(), counted(&profile, key)? / TURNS as f64));
    }
    for layer in LAYERS.map(Api::name) {
        let keys = OPERATIONS.map(|(_, operation, _)| format!("{layer}_{operation}"));
        figures.extend(keys.into_iter().zip(per_request(&profile, layer)?));
    }
    figures.extend(costs::measure(connections, Steps::Usual)?);
    Ok(figures)
}

fn compare(figures: &[(String, f64)]) -> Result<()> {
    let record = fs::read_to_string(RECORD)?;
    let mut faults = Vec::new();
    println!(
        "{:32}{:>10}{:>10}{:>9}",
        "instructions", "now", "record", "change"
    );
    for (key, count) in figures {
        let recorded = instructions::column(&record, key, 0)?;
        let change = count / recorded - 1.0;
        println!(
            "{key:32}{count:10.1}{recorded:10.1}{:+8.1}%",
            change * 100.0
        );
        faults.extend((change >= TOLERANCE).then_some(key.as_str()));
    }
    let faults = faults.join(", ");
    ensure!(faults.is_empty(), "5% or more above {RECORD}: {faults}");
    Ok(())
}

fn main() -> Result<()> {
    let is_given = |flag| env::args().any(|argument| argument == flag);
    if costs::work_if_asked() {
        return Ok(());
    } else if is_given("--work") {
        return work();
    }
    let lines = |figures: &[(String, f64)]| -> String {
        let line = |(key, count): &(String, f64)| format!("{key} {count:.1}\n");
        figures.iter().map(line).collect()
    };
    if let Some(count) = env::args().find_map(|it| Some(it.strip_prefix("--connections=")?.parse()))
    {
        print!("{}", lines(&measure(count?)?));
        return Ok(());
    }
    let mut figures = measure(CONNECTIONS)?;
    figures.extend(costs::measure(CONNECTIONS, Steps::Longest)?);
    if is_given("--record") {
        fs::write(RECORD, lines(&figures))?;
    }
    compare(&figures)
}
