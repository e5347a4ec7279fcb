//! `demo` and `demo-speed`: the main job as Wireshark sees it, and at full size.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::{Lab, output_of};

const CARDS: [&str; 3] = ["cx2", "cx3", "cx3pro"];
const MESSAGES: [&str; 6] = [
    "ConnectRequest",
    "ConnectReply",
    "ReadyToUse",
    "RDMA Write",
    "DisconnectRequest",
    "DisconnectReply",
];

const MEBIBYTE: usize = 1 << 20;
const LEAST_SPEED: f64 = 300e6;
const MOST_MEMORY: u64 = 200_000_000;
/// What the allocator and the page cache's accounting may differ by between two runs.
const MEMORY_NOISE: u64 = 2_000_000;

pub(super) fn capture(lab: &Lab) -> Result<()> {
    let private_data: String = (0..92).map(|byte| format!("{:02x}", 0xff - byte)).collect();
    for card in CARDS {
        let pcap = lab.dir().join(format!("{card}.pcap"));
        let options = ["--size", "1M", "--loss", "0.02", "--card", card];
        let mut demo = Command::new(lab.install_bareverbs()?);
        demo.arg("demo")
            .args(options)
            .args(["--private-data", &private_data]);
        output_of(demo.arg("--pcap").arg(&pcap))?;

        let tshark = |arguments: &[&str]| {
            output_of(Command::new("tshark").arg("-r").arg(&pcap).args(arguments))
        };
        let summary = tshark(&[])?;
        for message in MESSAGES {
            ensure!(summary.contains(message), "tshark shows no {message}");
        }
        let bad = tshark(&[
            "-Y",
            "_ws.malformed || _ws.expert.severity >= error || !infiniband",
        ])?;
        ensure!(bad.is_empty(), "tshark cannot decode these:\n{bad}");
        let shown = tshark(&[
            "-Y",
            "infiniband.cm.req",
            "-Tfields",
            "-e",
            "infiniband.cm.req.private",
        ])?;
        let as_given = !shown.is_empty() && shown.lines().all(|line| line == private_data);
        ensure!(
            as_given,
            "tshark shows the request's private data as {shown:?}"
        );
        lab.step(format!(
            "{card}: tshark decodes {} packets and the private data",
            summary.lines().count()
        ));
    }
    Ok(())
}

pub(super) fn speed(lab: &Lab) -> Result<()> {
    let program = lab.install_release_bareverbs()?;
    let (file, copy) = (lab.dir().join("file"), lab.dir().join("copy"));
    let mut misses = Vec::new();
    for card in CARDS {
        let mut least_memory = u64::MAX;
        for mebibytes in [64, 1024] {
            write_distinct_words(&file, mebibytes)?;
            let mut demo = Command::new(&program);
            demo.arg("demo")
                .arg(&file)
                .args(["--card", card, "--out"])
                .arg(&copy);
            let (seconds, memory) = measure(&mut demo)?;
            output_of(Command::new("cmp").args([&file, &copy]))?;
            let speed = (mebibytes * MEBIBYTE) as f64 / seconds;
            let line = format!(
                "{card}: {mebibytes} MiB, identical, {:.0} MB/s in {:.1} MB",
                speed / 1e6,
                memory as f64 / 1e6
            );
            lab.step(&line);
            least_memory = least_memory.min(memory);
            let too_slow = mebibytes == 1024 && speed < LEAST_SPEED;
            if too_slow || memory >= MOST_MEMORY || memory > least_memory + MEMORY_NOISE {
                misses.push(line);
            }
            fs::remove_file(&copy)?;
        }
    }
    fs::remove_file(&file)?;
    ensure!(
        misses.is_empty(),
        "under 300 MB/s, over 200 MB, or growing with the file:\n{}",
        misses.join("\n")
    );
    Ok(())
}

/// No two words are alike, so a chunk in the wrong place shows.
fn write_distinct_words(path: &Path, mebibytes: usize) -> Result<()> {
    const ODD_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
    let (mut file, mut block, mut count) = (File::create(path)?, vec![0; MEBIBYTE], 0u64);
    for _ in 0..mebibytes {
        for word in block.as_chunks_mut().0 {
            count += 1;
            *word = count.wrapping_mul(ODD_MULTIPLIER).to_le_bytes();
        }
        file.write_all(&block)?;
    }
    Ok(file.sync_all()?)
}

/// The seconds from start to exit, and the peak resident memory in bytes.
fn measure(command: &mut Command) -> Result<(f64, u64)> {
    let start = Instant::now();
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    let mut story = String::new();
    child
        .stdout
        .take()
        .context("it has no output")?
        .read_to_string(&mut story)?;
    let mut status = 0;
    // SAFETY: `rusage` is plain integers, and both pointers are to locals.
    let (reaped, usage) = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (
            libc::wait4(child.id().cast_signed(), &raw mut status, 0, &raw mut usage),
            usage,
        )
    };
    ensure!(reaped > 0 && status == 0, "the demo failed after:\n{story}");
    Ok((
        start.elapsed().as_secs_f64(),
        u64::try_from(usage.ru_maxrss)? * 1024,
    ))
}
