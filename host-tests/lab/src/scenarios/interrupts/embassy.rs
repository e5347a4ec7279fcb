//! The Embassy image on aarch64, which waits in `wfi`.

use anyhow::{Context, Result, ensure};

use super::IDLE_POLLS_PER_SECOND;
use crate::Lab;
use crate::firmware::Board;
use crate::scenarios::bare_metal::{Bench, figure};

/// What the image logs each second.
const REPORT: &str = "so far:";
const IDLE_SECONDS: usize = 10;
const PINGS: u64 = 100;
/// A poll may take a few rounds of the executor, and the image's other tasks have 11 a second.
const IDLE_ROUNDS_PER_SECOND: u64 = 200;
/// A ping is six completions, each of which may take a few polls.
const POLLS_PER_PING: u64 = 40;

/// How far the image's counts have risen between two lines of its log.
#[derive(Debug)]
struct Counts {
    ms: u64,
    polls: u64,
    interrupts: u64,
    /// Sleeps of the node that ran to their end.
    timeouts: u64,
    rounds: u64,
}

impl Counts {
    fn between(first: &str, last: &str) -> Result<Self> {
        let rise = |name| anyhow::Ok(figure(last, name)? - figure(first, name)?);
        Ok(Self {
            ms: rise("ms")?,
            polls: rise("polls")?,
            interrupts: rise("interrupts")?,
            timeouts: rise("timeouts")?,
            rounds: rise("rounds")?,
        })
    }

    fn at(&self, per_second: u64) -> u64 {
        per_second * self.ms / 1000
    }
}

fn last_line<'a>(log: &'a str, words: &str) -> Result<&'a str> {
    let line = log.lines().rfind(|line| line.contains(words));
    line.with_context(|| format!("no `{words}` in:\n{log}"))
}

pub(super) fn run(lab: &Lab) -> Result<()> {
    let image = Board::Aarch64.build("embassy")?;
    // opensm's own default. The lab's usual sweep each second gives the node packets to answer.
    let bench = Bench::start_with(lab, 1, "--sweep 10")?;
    let firmware = bench.boot(&image, &[])?;
    firmware.wait_for("self-test passed", 1)?;
    bench.await_address()?;

    lab.step("Embassy: idle on a managed subnet");
    let reports = firmware.wait_for(REPORT, 1)?.matches(REPORT).count();
    let before = firmware.wait_for(REPORT, reports + 1)?;
    let after = firmware.wait_for(REPORT, reports + 1 + IDLE_SECONDS)?;
    let idle = Counts::between(last_line(&before, REPORT)?, last_line(&after, REPORT)?)?;
    lab.step(format!("{idle:?}"));
    ensure!(
        idle.polls <= idle.at(IDLE_POLLS_PER_SECOND),
        "the idle node was polled too often"
    );
    ensure!(
        idle.timeouts > 0,
        "the idle node never slept until its timer"
    );
    ensure!(
        idle.rounds <= idle.at(IDLE_ROUNDS_PER_SECOND),
        "the idle executor spins"
    );

    lab.step(format!("Embassy: {PINGS} pings from Linux"));
    let counters = bench.sim.counters()?;
    bench.rping_times(&firmware, PINGS)?;
    let log = firmware.finish()?;
    let raised = bench
        .sim
        .counters()?
        .since(&counters)
        .get(1, "interrupts")?;
    let busy = Counts::between(last_line(&log, "accepted:")?, last_line(&log, "finished:")?)?;
    lab.step(format!("{busy:?}; the card raised {raised}"));
    // Each ping has the image wait for Linux twice, unless Linux is the quicker.
    ensure!(
        busy.interrupts >= PINGS / 2,
        "the card's interrupts did not reach the image"
    );
    ensure!(
        busy.interrupts <= raised,
        "the image took interrupts that the card did not raise"
    );
    let most = PINGS * POLLS_PER_PING + busy.at(IDLE_POLLS_PER_SECOND);
    ensure!(busy.polls <= most, "the node spun between completions");
    ensure!(
        busy.timeouts < PINGS / 2,
        "the timer woke the node, and not the interrupts"
    );
    lab.shut_down()
}
