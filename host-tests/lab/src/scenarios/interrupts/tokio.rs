//! The key-value example on Tokio, under VFIO.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::IDLE_POLLS_PER_SECOND;
use crate::scenarios::bare_metal::figure;
use crate::scenarios::ip_peer::{LINUX, OURS, Pair};
use crate::{Build, Card, Guest, Job, Lab};

/// What the service prints every five seconds, before its count of polls.
const REPORT: &str = "the node has been polled ";
const REPORT_SECONDS: u64 = 5;
const IDLE_REPORTS: usize = 3;
/// Those of `kv_client`.
const PUTS: u64 = 100;
/// A PUT is two completions, each of which may take a few polls.
const POLLS_PER_PUT: u64 = 10;

pub(super) fn run(lab: &Lab) -> Result<()> {
    lab.install_example("bareverbs", "kv", Build::Quick)?;
    lab.install_c("host-tests/lab/guest/kv_client.c")?;
    let sim = lab.sim(Card::Cx3).start()?;
    let guests = lab.guests(&sim, ["ours", "linux"])?;
    // At opensm's own pace: each sweep has the node answer a dozen packets.
    let pair = Pair::new(lab, &sim, &guests, 2, "load_mlx4; start_opensm --sweep 10")?;
    let (ours, wake) = (&guests[0], lab.unique_name("wake"));
    let service = ours.spawn(format!("kv $(cards) {}/24", OURS[0]))?;
    let client = pair.linux.spawn(format!(
        "wait_active; ipoib_up {}/24; until_true ping -c 1 -W 1 {1}; kv_client connect ip {1} 7471 {wake}",
        LINUX[0], OURS[0]
    ))?;
    client.wait_for("idle")?;

    lab.step("Tokio: idle, with a client connected");
    let first = polls_after(lab, &service, 1)?;
    let last = polls_after(lab, &service, IDLE_REPORTS)?;
    let (idle, seconds) = (last - first, IDLE_REPORTS as u64 * REPORT_SECONDS);
    lab.step(format!("{idle} polls in {seconds} s"));
    ensure!(
        idle <= seconds * IDLE_POLLS_PER_SECOND,
        "the idle node was polled too often"
    );

    lab.step(format!("Tokio: {PUTS} PUTs and GETs from Linux"));
    let (before, started) = (interrupts(ours)?, Instant::now());
    fs::write(lab.share().join(&wake), "")?;
    client.wait_for("stored and read")?;
    let taken = interrupts(ours)? - before;
    let slow = figure(&client.finish_beside(&service)?, "slow")?;
    service.wait_for("the peer disconnected")?;
    let busy = polls_after(lab, &service, 1)? - last;
    lab.step(format!(
        "{taken} interrupts and {busy} polls; {slow} were slow"
    ));
    ensure!(
        taken >= PUTS,
        "the card's interrupts did not announce each PUT"
    );
    ensure!(busy >= PUTS, "the node was not polled for each PUT");
    ensure!(
        slow < PUTS / 2,
        "the timer woke the node, and not the interrupts"
    );
    let rest = (started.elapsed().as_secs() + 1) * IDLE_POLLS_PER_SECOND;
    ensure!(
        busy <= PUTS * POLLS_PER_PUT + rest,
        "the node spun between completions"
    );
    service.signal("INT")?;
    service.finish()?;
    lab.shut_down()
}

/// The service's count, that many reports from now.
fn polls_after(lab: &Lab, service: &Job, reports: usize) -> Result<u64> {
    let counts = || Vec::from_iter(service.output().split(REPORT).skip(1).map(str::to_owned));
    let index = counts().len() + reports - 1;
    lab.wait_until("the service's report", Duration::from_secs(60), || {
        let count = counts()
            .get(index)
            .and_then(|rest| Some(rest.split_once(" times")?.0.parse()));
        Ok(count.transpose()?)
    })
}

/// Those that the guest's kernel has taken from the card for VFIO.
fn interrupts(guest: &Guest) -> Result<u64> {
    let line = guest.run("grep -F 'vfio-msix[0]' /proc/interrupts")?;
    let per_cpu = line.split_whitespace().skip(1);
    let counts = per_cpu.map_while(|count| count.parse::<u64>().ok());
    counts
        .reduce(|sum, count| sum + count)
        .context("no count of interrupts")
}
