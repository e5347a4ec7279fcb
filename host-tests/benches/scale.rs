//! What a connection costs when there are 1,000 and when there are 10,000.
//!
//! `cargo bench -p bareverbs-host-tests --bench scale` runs itself under callgrind, and counts the
//! instructions of both nodes, less those of the simulator beneath them.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use bareverbs_host_tests::crowd::Crowd;

const COUNTS: [usize; 2] = [1000, 10_000];
const STEPS: [&str; 4] = [
    "connection made",
    "completion",
    "idle poll",
    "connection closed",
];
const IDLE_POLLS: usize = 1000;
const TOLERANCE: f64 = 0.2;

/// Callgrind writes a profile each time this is called.
#[inline(never)]
fn end_of_step(operations: usize) {
    println!("{operations}");
}

fn work(count: usize) {
    let mut crowd = Crowd::new(count);
    end_of_step(0);
    crowd.connect();
    end_of_step(count);
    let memory = crowd.cards[0].memory_in_use();
    end_of_step(crowd.exchange());
    crowd.idle(IDLE_POLLS);
    end_of_step(IDLE_POLLS);
    crowd.close();
    end_of_step(count);
    println!("{}\n{}", memory.dma_bytes, memory.table_bytes);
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

/// The instructions for each operation of each step, and the bytes of DMA and table memory.
fn measure(count: usize) -> Result<(Vec<f64>, Vec<f64>)> {
    let profile = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("scale-{count}"));
    let output = Command::new("valgrind")
        .args([
            "--tool=callgrind",
            "--toggle-collect=*crowd::metered",
            "--dump-before=scale::end_of_step",
        ])
        .args([
            "--separate-callers=24",
            "--compress-strings=no",
            "--compress-pos=no",
        ])
        .arg(format!("--callgrind-out-file={}", profile.display()))
        .arg(std::env::current_exe()?)
        .arg(count.to_string())
        .output()
        .context("cannot run valgrind")?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let numbers = String::from_utf8(output.stdout)?
        .lines()
        .map(str::parse)
        .collect::<Result<Vec<f64>, _>>()?;
    let (operations, memory) = numbers.split_at(1 + STEPS.len());
    let costs = (1..=STEPS.len()).map(|step| {
        let text = std::fs::read_to_string(profile.with_extension((step + 1).to_string()))?;
        Ok(instructions(&text) as f64 / operations[step])
    });
    Ok((costs.collect::<Result<_>>()?, memory.to_vec()))
}

fn main() -> Result<()> {
    if let Some(count) = std::env::args().nth(1).and_then(|count| count.parse().ok()) {
        work(count);
        return Ok(());
    }
    let [(few, few_bytes), (many, many_bytes)] = [measure(COUNTS[0])?, measure(COUNTS[1])?];
    println!(
        "{:<32}{:>10}{:>10}{:>9}",
        "connections", COUNTS[0], COUNTS[1], "change"
    );
    let mut flat = true;
    for ((step, few), many) in STEPS.iter().zip(few).zip(many) {
        let change = many / few - 1.0;
        println!(
            "{:<32}{few:>10.0}{many:>10.0}{:>+8.1}%",
            format!("instructions/{step}"),
            change * 100.0
        );
        flat &= change.abs() <= TOLERANCE;
    }
    for ((kind, few), many) in ["DMA", "table"].iter().zip(few_bytes).zip(many_bytes) {
        let each = (many - few) / (COUNTS[1] - COUNTS[0]) as f64;
        println!(
            "{:<32}{:>10.0}{:>10.0}  {each:.0} bytes for each more",
            format!("KiB of {kind} memory, one node"),
            few / 1024.0,
            many / 1024.0
        );
    }
    ensure!(flat, "a cost changed by more than {}%", TOLERANCE * 100.0);
    Ok(())
}
