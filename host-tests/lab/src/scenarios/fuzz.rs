//! The hostile-input targets under libFuzzer, on the host.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::Lab;

const TARGETS: [&str; 5] = ["parsers", "cm", "stream", "card", "storage"];
const DEFAULT_SECONDS: u32 = 600;

fn folder() -> PathBuf {
    Lab::workspace().join("target/fuzz")
}

fn build() -> Result<PathBuf> {
    let package = Lab::workspace().join("host-tests/fuzz");
    let status = Command::new(env!("CARGO"))
        .current_dir(&package)
        .env("RUSTC_WRAPPER", package.join("instrument.sh"))
        .args(["build", "--example", "fuzz", "--target-dir"])
        .arg(folder())
        .status()?;
    ensure!(
        status.success(),
        "the fuzzer did not build, as shown above; libFuzzer also needs a C++ compiler"
    );
    Ok(folder().join("debug/examples/fuzz"))
}

pub(super) fn run(lab: &Lab) -> Result<()> {
    let (mut targets, mut seconds) = (Vec::new(), DEFAULT_SECONDS);
    let mut words = lab.arguments().iter().map(String::as_str);
    while let Some(word) = words.next() {
        match word {
            "--seconds" => {
                let number = words.next().and_then(|number| number.parse().ok());
                seconds = number.context("--seconds needs a whole number")?;
            }
            _ if TARGETS.contains(&word) => targets.push(word),
            _ => bail!(
                "`{word}` is neither --seconds nor one of {}",
                TARGETS.join(", ")
            ),
        }
    }
    if targets.is_empty() {
        targets.extend(TARGETS);
    }
    let fuzzer = build()?;
    for target in targets {
        // Outside the scenario's folder, so that the next run goes on from it.
        let corpus = folder().join("corpus").join(target);
        fs::create_dir_all(&corpus)?;
        let log = lab.dir().join(format!("{target}.log"));
        lab.step(format_args!("{target}, for {seconds} s of CPU"));
        // An NVMe discovery log has 1 KiB for each entry.
        let longest = if target == "storage" { 4096 } else { 1024 };
        let status = Command::new(&fuzzer)
            .env("FUZZ_TARGET", target)
            .env("FUZZ_SEEDS", &corpus)
            .env("FUZZ_SECONDS", seconds.to_string())
            .arg(format!("-max_len={longest}"))
            .args(["-timeout=300", "-print_final_stats=1"])
            .arg(format!("-artifact_prefix={}/{target}-", folder().display()))
            .arg(&corpus)
            .stderr(File::create(&log)?)
            .status()?;
        let output = String::from_utf8_lossy(&fs::read(&log)?).into_owned();
        let last = |key: &str| {
            let (_, rest) = output.rsplit_once(key)?;
            rest.split_whitespace().next()
        };
        if let Some(input) = last("Test unit written to ") {
            ensure!(
                status.success(),
                "see {}, and repeat it with: FUZZ_TARGET={target} {} {input}",
                log.display(),
                fuzzer.display()
            );
        }
        let (true, Some(inputs), Some(edges)) = (
            status.success(),
            last("number_of_executed_units:"),
            last(" cov: "),
        ) else {
            bail!("the fuzzer ended with {status}; see {}", log.display());
        };
        println!("{target}: {inputs} inputs, {edges} edges, no failure");
    }
    Ok(())
}
