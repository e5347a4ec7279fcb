//! What a crowd of connections costs: the instructions of both nodes, less those of the simulator
//! beneath them.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use bareverbs_host_tests::crowd::Crowd;

const IDLE_POLLS: usize = 1000;

/// What to count.
#[derive(Clone, Copy)]
pub(crate) enum Steps {
    /// Making connections, using them, leaving them idle and closing them.
    Usual,
    /// Single polls of a node that is flooded, and then loses its card.
    Longest,
}

impl Steps {
    /// Asks the process under callgrind for them.
    fn flag(self) -> &'static str {
        match self {
            Self::Usual => "--usual=",
            Self::Longest => "--longest=",
        }
    }
}

/// Callgrind writes a profile each time this is called.
#[inline(never)]
fn end_of_step(key: &str, operations: usize) {
    println!("{key} {operations}");
}

/// Does the work if this process is the one under callgrind, and says whether it was.
pub(crate) fn work_if_asked() -> bool {
    let count =
        |steps: Steps| env::args().find_map(|it| it.strip_prefix(steps.flag())?.parse().ok());
    (count(Steps::Usual)
        .map(usual)
        .or_else(|| count(Steps::Longest).map(longest)))
    .is_some()
}

fn longest(count: usize) {
    let mut crowd = Crowd::new(count);
    let frames = crowd.tap();
    crowd.add_addresses();
    crowd.connect();
    end_of_step("start", 0);
    crowd.flood(&frames, || end_of_step("longest_poll_flooded", 1));
    crowd.fail(|| end_of_step("longest_poll_failing", 1));
}

fn usual(count: usize) {
    let mut crowd = Crowd::new(count);
    crowd.add_addresses();
    end_of_step("start", 0);
    crowd.connect();
    end_of_step("connection_made", count);
    end_of_step("completion", crowd.exchange());
    crowd.settle();
    end_of_step("rest", 0);
    crowd.idle(IDLE_POLLS);
    end_of_step("idle_poll", IDLE_POLLS);
    crowd.close();
    end_of_step("connection_closed", count);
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

/// Each step's key, and its instructions for each operation: the most, if it was repeated.
pub(crate) fn measure(count: usize, steps: Steps) -> Result<Vec<(String, f64)>> {
    let argument = format!("{}{count}", steps.flag());
    let profile = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("crowd{argument}"));
    let output = Command::new("valgrind")
        .args([
            "--tool=callgrind",
            "--toggle-collect=*crowd::metered",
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
