//! Whole paths, as programs call them, against their limits.

use std::fs;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use serde_json::{Map, json};

use crate::instructions::{TURNS, column, counted};
use crate::{Lab, output_of};

/// The folder of the guests' share in which our library goes by libibverbs' name.
pub(super) const LIBRARY_FOLDER: &str = "our-verbs";
/// Its key also names the measured function of `round_trip.c`.
const VERBS: &str = "round_trip_verbs";

enum Limit {
    Instructions(f64),
    OfRdmaCore(f64),
}

const PATHS: [(&str, Limit); 7] = [
    ("round_trip", Limit::OfRdmaCore(1.0 / 2.0)),
    ("round_trip_channel", Limit::OfRdmaCore(1.0)),
    ("round_trip_async", Limit::OfRdmaCore(1.0)),
    (VERBS, Limit::OfRdmaCore(2.0 / 3.0)),
    ("idle_poll", Limit::Instructions(100.0)),
    ("connection_made", Limit::Instructions(60_000.0)),
    ("connection_closed", Limit::Instructions(30_000.0)),
];

fn cargo(arguments: &str) -> Result<String> {
    output_of(
        Command::new(env!("CARGO"))
            .current_dir(Lab::workspace())
            .args(arguments.split(' '))
            .stderr(Stdio::inherit()),
    )
}

pub(super) fn install_library(lab: &Lab) -> Result<()> {
    let built = lab.install_release_library()?;
    let folder = lab.share().join(LIBRARY_FOLDER);
    fs::create_dir_all(&folder)?;
    fs::copy(built, folder.join("libibverbs.so.1"))?;
    Ok(())
}

/// The table of the `instructions` benchmark, with the idle poll of 10,000 connections first. No
/// guest could make so many in time.
pub(super) fn count_on_host() -> Result<String> {
    let bench = "bench --package bareverbs-host-tests --bench instructions";
    let crowded = cargo(&format!("{bench} -- --connections=10000"))?;
    let idle = column(&crowded, "idle_poll", 0)?;
    Ok(format!("idle_poll {idle}\n{}", cargo(bench)?))
}

/// Prints the figures of `host` and of the guest's two round trips, and writes them to `paths.json`.
pub(super) fn compare(lab: &Lab, host: &str) -> Result<()> {
    let round_trip = |name: &str, is_ours| {
        let profile = fs::read_to_string(lab.share().join(format!("{name}.callgrind")))?;
        ensure!(
            profile.contains(LIBRARY_FOLDER) == is_ours,
            "{name} ran on the wrong library"
        );
        Ok(counted(&profile, VERBS)? / TURNS as f64)
    };
    let rdma_core = round_trip("stock-trip", false)?;
    println!(
        "{:44}{:>10}{:>16}{:>10}",
        "instructions", "rdma-core", "ours", "limit"
    );
    let (mut rows, mut over) = (Map::new(), Vec::new());
    for (key, limit) in PATHS {
        let ours = match key {
            VERBS => round_trip("our-trip", true)?,
            _ => column(host, key, 0)?,
        };
        let (row, limit) = match limit {
            Limit::Instructions(limit) => {
                println!("{key:44}{ours:26.1}{limit:10.0}");
                (json!({"ours": ours}), limit)
            }
            Limit::OfRdmaCore(share) => {
                let limit = rdma_core * share;
                let shown = format!("{ours:.1} (1/{:.2})", rdma_core / ours);
                println!("{key:44}{rdma_core:10.1}{shown:>16}{limit:10.0}");
                (json!({"ours": ours, "rdma_core": rdma_core}), limit)
            }
        };
        rows.insert(key.into(), row);
        over.extend((ours > limit).then_some(key));
    }
    println!();
    let results = Lab::output_dir().join("paths.json");
    fs::write(results, serde_json::to_string_pretty(&rows)? + "\n")?;
    ensure!(over.is_empty(), "over the limit: {}", over.join(", "));
    Ok(())
}
