//! Instructions and bus traffic for the same work, with rdma-core and with this stack.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::instructions::{CALLGRIND_OPTIONS, OPERATIONS, REQUESTS, per_request};
use crate::{Build, Card, Counters, Guest, Lab, Sim};

const WORK_LIMIT: Duration = Duration::from_secs(900);
/// The most that the driver and the safe API may take of rdma-core's instructions.
const BUDGETS: [f64; 2] = [1.0 / 3.0, 1.0 / 2.0];

pub(super) fn run(lab: &Lab) -> Result<()> {
    lab.install_c("host-tests/lab/guest/verbs_bench.c")?;
    lab.install_example("bareverbs-host-tests", "data_path", Build::Release)?;
    let sim = lab.sim(Card::Cx3).without_capture().start()?;
    let guest = lab
        .guest("both")
        .card(sim.card(0))
        .card(sim.card(1))
        .boot()?;
    let callgrind = |name| {
        format!(
            "valgrind {} --callgrind-out-file=/lab/{name}.callgrind",
            CALLGRIND_OPTIONS.map(|it| format!("'{it}'")).join(" ")
        )
    };

    lab.step("this stack");
    let ours = format!(
        "bind_vfio; {} data_path $(cards); unbind_vfio",
        callgrind("ours")
    );
    let ours = Jobs::record(lab, &sim, &guest, &ours)?;
    lab.step("rdma-core");
    let linux = format!(
        "load_mlx4; until_true test -e /sys/class/infiniband/mlx4_1
        echo 'done: bring-up'; until_true rm /lab/go 2> /dev/null
        start_opensm; wait_active; until_true grep -q ACTIVE /sys/class/infiniband/mlx4_1/ports/1/state; stop_opensm
        {} verbs_bench",
        callgrind("linux")
    );
    let linux = Jobs::record(lab, &sim, &guest, &linux)?;

    let instructions = compare_instructions(lab);
    compare_traffic(&ours, &linux).and(instructions)
}

fn compare_instructions(lab: &Lab) -> Result<()> {
    let profile = |name| fs::read_to_string(lab.share().join(format!("{name}.callgrind")));
    let (ours, linux) = (
        profile("ours")?,
        per_request(&profile("linux")?, "rdma_core")?,
    );
    let (driver, safe) = (per_request(&ours, "driver")?, per_request(&ours, "safe")?);
    println!(
        "{:44}{:>10}{:>16}{:>16}",
        "instructions per request", "rdma-core", "driver", "safe API"
    );
    let (mut rows, mut over_budget) = (Vec::new(), Vec::new());
    for (index, &(operation, ..)) in OPERATIONS.iter().enumerate() {
        let (theirs, layers) = (linux[index], [driver[index], safe[index]]);
        let [first, second] = layers.map(|count| format!("{count:.1} (1/{:.1})", theirs / count));
        println!("{operation:44}{theirs:10.1}{first:>16}{second:>16}");
        rows.push(json!({"operation": operation, "rdma_core": theirs, "driver": layers[0], "safe_api": layers[1]}));
        if layers
            .iter()
            .zip(BUDGETS)
            .any(|(count, share)| *count > theirs * share)
        {
            over_budget.push(operation);
        }
    }
    fs::write(
        Lab::output_dir().join("bench.json"),
        serde_json::to_string_pretty(&rows)? + "\n",
    )?;
    ensure!(
        over_budget.is_empty(),
        "over budget: {}",
        over_budget.join("; ")
    );
    Ok(())
}

fn compare_traffic(ours: &Jobs, linux: &Jobs) -> Result<()> {
    let mut faults = Vec::new();
    println!(
        "\n{:44}{:>10}{:>16}",
        "from the simulator's counters", "Linux", "ours"
    );
    let mut row = |what: &str, theirs: u64, count: u64, is_good: bool| {
        println!("{what:44}{theirs:10}{count:16}");
        faults.extend((!is_good).then(|| what.to_owned()));
    };
    // Both cards are brought up alike; only one of them does each other job.
    for (job, counter, cards, factor) in [
        ("bring-up", "commands", 2, 2),
        ("bring-up", "host_bytes_mapped", 2, 1),
        ("connection", "commands", 1, 1),
        ("registration", "commands", 1, 1),
    ] {
        let [theirs, count] = [
            linux.get(job, counter)? / cards,
            ours.get(job, counter)? / cards,
        ];
        row(
            &format!("{job}: {counter}"),
            theirs,
            count,
            count * factor <= theirs,
        );
    }
    for (job, expected) in [
        ("write", [0, REQUESTS, 0]),
        ("batch", [0, REQUESTS / 16, 0]),
        ("inline", [0, 0, REQUESTS]),
    ] {
        for (counter, expected) in ["register_reads", "doorbells", "blueflame_bursts"]
            .into_iter()
            .zip(expected)
        {
            let count = |jobs: &Jobs, layer| jobs.get(&format!("{layer} {job}"), counter);
            let (driver, safe) = (count(ours, "driver")?, count(ours, "safe")?);
            row(
                &format!("{REQUESTS} x {job}: {counter}"),
                count(linux, "rdma_core")?,
                safe,
                [driver, safe] == [expected; 2],
            );
        }
    }
    ensure!(faults.is_empty(), "too much traffic: {}", faults.join("; "));
    Ok(())
}

/// How far the counters rose in each job.
struct Jobs(BTreeMap<String, Counters>);

impl Jobs {
    /// Runs a script that prints `done: JOB` after each job, then waits for the file `go` and
    /// removes it.
    fn record(lab: &Lab, sim: &Sim, guest: &Guest, script: &str) -> Result<Self> {
        let (mut jobs, mut before) = (BTreeMap::new(), sim.counters()?);
        let program = guest.spawn(script)?;
        lab.wait_until(&program, WORK_LIMIT, || {
            let output = program.output();
            let mut done = output
                .split_inclusive('\n')
                .filter_map(|line| line.strip_prefix("done: ")?.strip_suffix('\n'));
            if let Some(job) = done.nth(jobs.len()) {
                let now = sim.counters()?;
                jobs.insert(job.to_owned(), now.clone().since(&before));
                before = now;
                fs::write(lab.share().join("go"), "")?;
            }
            Ok(program.status())
        })?;
        program.finish()?;
        Ok(Self(jobs))
    }

    /// One counter of one job, for both cards together.
    fn get(&self, job: &str, counter: &str) -> Result<u64> {
        let counters = self
            .0
            .get(job)
            .with_context(|| format!("the job {job} did not run"))?;
        Ok(counters.get(0, counter)? + counters.get(1, counter)?)
    }
}
