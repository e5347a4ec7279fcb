//! Counts the instructions of each step of this program, less those of the simulator.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

/// Callgrind writes a profile each time this is called.
#[inline(never)]
pub(crate) fn end_of_step(key: &str, operations: usize) {
    println!("{key} {operations}");
}

/// The instructions of the functions that have no part of the simulator among their callers.
fn instructions(profile: &str) -> u64 {
    let (mut total, mut counts, mut is_call) = (0, false, false);
    for line in profile.lines() {
        if let Some(chain) = line.strip_prefix("fn=") {
            counts = !chain.contains("bareverbs_sim::");
        } else if counts && !is_call && line.starts_with(|first: char| first.is_ascii_digit()) {
            total += line
                .split(' ')
                .nth(1)
                .and_then(|cost| cost.parse().ok())
                .unwrap_or(0);
        }
        is_call = line.starts_with("calls=");
    }
    total
}

/// Runs this program with `argument`, and counts `within` the functions of that name. It gives each
/// step's key, and its instructions for each operation: the most, if it was repeated.
pub(crate) fn measure(within: &str, argument: &str) -> Result<Vec<(String, f64)>> {
    let profile = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("steps{argument}"));
    let output = Command::new("valgrind")
        .args([
            "--tool=callgrind",
            &format!("--toggle-collect={within}"),
            &format!("--dump-before={}::end_of_step", module_path!()),
            "--separate-callers=24",
            "--compress-strings=no",
            "--compress-pos=no",
        ])
        .arg(format!("--callgrind-out-file={}", profile.display()))
        .arg(env::current_exe()?)
        .arg(argument)
        .output()
        .context("cannot run valgrind: is it installed?")?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let mut costs: Vec<(String, f64)> = Vec::new();
    for (step, part) in String::from_utf8(output.stdout)?.lines().zip(1..) {
        let (key, operations) = step.split_once(' ').context("a step has no count")?;
        let total = instructions(&fs::read_to_string(
            profile.with_extension(part.to_string()),
        )?);
        if operations != "0" {
            ensure!(total > 0, "callgrind counted nothing for {key}");
            let cost = total as f64 / operations.parse::<f64>()?;
            match costs.last_mut() {
                Some((last, most)) if last == key => *most = most.max(cost),
                _ => costs.push((key.into(), cost)),
            }
        }
    }
    Ok(costs)
}
