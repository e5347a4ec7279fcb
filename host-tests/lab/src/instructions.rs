//! The operations whose instructions are counted, and how to read them from callgrind's profile.

use anyhow::{Context, Result, ensure};

/// Makes callgrind count only the measured functions, and write a profile that names them in full.
pub(crate) const CALLGRIND_OPTIONS: [&str; 6] = [
    "--tool=callgrind",
    "--quiet",
    "--collect-atstart=no",
    "--toggle-collect=*measured_*",
    "--compress-strings=no",
    "--compress-pos=no",
];

/// The requests of each job.
pub(crate) const REQUESTS: u64 = 1024;

/// The turns of each round trip, on both sides together.
#[allow(dead_code, reason = "the host's benchmark shares this file")]
pub(crate) const TURNS: u64 = 1024;

/// Each operation's description, the end of its function's name, and the jobs that call it.
pub(crate) const OPERATIONS: [(&str, &str, u64); 6] = [
    ("post one RDMA write, one segment", "write", 1),
    ("post one 16-byte inline send by BlueFlame", "inline", 2),
    ("post 16 writes, per request", "batch", 1),
    ("post one receive", "receive", 2),
    ("poll one completion", "poll", 2),
    ("poll 16, per completion", "poll_batch", 2),
];

/// The instructions per request of each of the [`OPERATIONS`], in the functions named
/// `measured_{layer}_*`.
pub(crate) fn per_request(profile: &str, layer: &str) -> Result<Vec<f64>> {
    let count = |(_, operation, jobs): (_, &str, u64)| {
        Ok(counted(profile, &format!("{layer}_{operation}"))? / (jobs * REQUESTS) as f64)
    };
    OPERATIONS.into_iter().map(count).collect()
}

/// All instructions in the function named `measured_{key}`, callees included.
pub(crate) fn counted(profile: &str, key: &str) -> Result<f64> {
    let name = format!("measured_{key}");
    let (mut total, mut inside) = (0, false);
    for line in profile.lines() {
        if let Some(function) = line.strip_prefix("fn=").or(line.strip_prefix("cfn=")) {
            // Its name would match too, and so turn the counting off again.
            let is_nested = function.contains("measured_") && function.contains("{closure");
            ensure!(!is_nested, "{function} must be inlined to be counted");
        }
        if let Some(function) = line.strip_prefix("fn=") {
            inside = function.split([':', '<', '.']).any(|part| part == name);
        } else if inside && line.starts_with(|first: char| first.is_ascii_digit()) {
            total += line.split(' ').nth(1).map_or(Ok(0), str::parse::<u64>)?;
        }
    }
    ensure!(total > 0, "callgrind counted nothing in {name}");
    Ok(total as f64)
}

/// One of the numbers on the line of `table` that starts with `key`.
#[allow(dead_code, reason = "the host's benchmark shares this file")]
pub(crate) fn column(table: &str, key: &str, index: usize) -> Result<f64> {
    let word = table.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|&first| first == key)?;
        words.nth(index)
    });
    let figure = word.and_then(|word| word.parse().ok());
    figure.with_context(|| format!("there is no figure for {key}"))
}
