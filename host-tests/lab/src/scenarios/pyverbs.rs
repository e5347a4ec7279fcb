//! rdma-core's own test suite, on Linux's driver over the simulator.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::linux::IP;
use crate::{Card, Lab};

pub(super) const RUNNER: &str = include_str!("../../guest/run_pyverbs.py");
/// The tests that must pass. A skip counts as a failure.
const REQUIRED: &str = include_str!("../../pyverbs-required.txt");
const SUITE_LIMIT: Duration = Duration::from_secs(30 * 60);

/// Arguments, if any, choose the tests whose names contain one of them.
pub(super) fn run(lab: &Lab) -> Result<()> {
    // The tests loop back within one card; the other is there to bring the link up.
    let sim = lab
        .sim(Card::Cx3)
        .without_capture()
        .violations_at_end()
        .start()?;
    let guest = lab.guest("linux").memory_mib(1024);
    // `test_resize_cq` takes it that a send is complete soon after its doorbell. A posted write
    // would let the guest run on while the simulator waits for a CPU.
    let tested = sim.card(0).with("x-no-posted-writes", true);
    let guest = guest.card(tested).card(sim.card(1)).boot()?;
    fs::write(lab.share().join("run_pyverbs.py"), RUNNER)?;
    guest.run(format!(
        "load_mlx4; start_opensm; wait_active; ipoib_up {}/24
         cp -r /usr/share/doc/rdma-core/tests /tmp
         gunzip /tmp/tests/*.gz",
        IP[0]
    ))?;

    lab.step("run the suite");
    let patterns = lab.arguments();
    let suite = format!(
        "python3 run_pyverbs.py /tmp --dev mlx4_0 {}",
        patterns.join(" ")
    );
    let output = guest.spawn(suite)?.limit(SUITE_LIMIT).finish()?;
    judge(lab, &output, |name| {
        patterns.is_empty() || patterns.iter().any(|it| name.contains(it))
    })
}

/// Fails unless the runner's `output` has a pass for each required test that is `chosen`.
pub(super) fn judge(lab: &Lab, output: &str, chosen: impl Fn(&str) -> bool) -> Result<()> {
    let results: Vec<_> = output
        .lines()
        .filter_map(|it| it.strip_prefix("RESULT\t"))
        .collect();
    fs::write(lab.dir().join("results.tsv"), results.join("\n") + "\n")?;
    let verdicts: BTreeMap<_, _> = results
        .iter()
        .filter_map(|it| it.split_once('\t'))
        .collect();
    for kind in ["passed", "skipped", "failed"] {
        let count = verdicts.values().filter(|it| it.starts_with(kind)).count();
        lab.step(format!("{count} {kind}"));
    }

    let required = REQUIRED
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'));
    let shortfalls: Vec<_> = required
        .filter(|name| chosen(name))
        .map(|name| (name, verdicts.get(name).copied().unwrap_or("did not run")))
        .filter(|(_, verdict)| !verdict.starts_with("passed"))
        .map(|(name, verdict)| format!("{name}: {verdict}"))
        .collect();
    ensure!(
        verdicts.values().any(|it| it.starts_with("passed")),
        "no test passed"
    );
    ensure!(
        shortfalls.is_empty(),
        "required tests did not pass:\n{}",
        shortfalls.join("\n")
    );
    Ok(())
}
