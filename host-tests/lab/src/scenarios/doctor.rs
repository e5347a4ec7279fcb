//! `doctor`'s part of the `vfio` scenario: each finding is provoked, then cured as it advises.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::linux::expect_text;
use crate::{Card, Guest, Lab};

/// The guest has no sudo, and its scripts are root already.
const SUDO: &str = r#"sudo() { "$@"; }"#;
const NOBODY: &str = "setpriv --reuid=65534 --regid=65534 --clear-groups";
const NEIGHBOUR: &str = "e1000";

/// `doctor`'s findings, which must be exactly `expected`, as `user` gets them.
fn findings(guest: &Guest, user: &str, expected: &[&str]) -> Result<Vec<Value>> {
    let outcome = guest.attempt(format!("{user} bareverbs doctor --json 2> /dev/null"))?;
    let report: Value =
        serde_json::from_str(&outcome.output).with_context(|| outcome.output.clone())?;
    let findings = report["findings"]
        .as_array()
        .context("no findings")?
        .clone();
    ensure!(
        findings.iter().map(|finding| &finding["name"]).eq(expected)
            && (outcome.status == 0) == expected.is_empty(),
        "expected the findings {expected:?}; doctor ended with {} and said {report:#}",
        outcome.status
    );
    Ok(findings)
}

fn text<'a>(finding: &'a Value, field: &str) -> &'a str {
    finding[field].as_str().unwrap_or_default()
}

pub(super) fn run(lab: &Lab) -> Result<()> {
    let sim = lab.sim(Card::Cx3).start()?;
    // The IOMMU cannot tell the devices behind a conventional bridge apart.
    let shared = lab
        .guest("shared-group")
        .args(["-device", "pcie-pci-bridge,id=bridge"])
        .args([
            "-device",
            &format!("{NEIGHBOUR},bus=bridge,addr=2,romfile="),
        ])
        .card(sim.card(0).with("bus", "bridge").with("addr", "1"))
        .boot()?;
    let plain = lab
        .guest("no-iommu")
        .kernel_options("intel_iommu=off")
        .card(sim.card(1))
        .boot()?;

    lab.step("doctor: no IOMMU, no card");
    findings(&plain, "", &["no-iommu", "wrong-driver"])?;
    plain.run("echo 1 > /sys/bus/pci/devices/$(cards)/remove")?;
    findings(&plain, "", &["no-card"])?;

    lab.step("doctor: the wrong driver and a shared group, then their cures");
    shared.run(format!(
        "modprobe -a mlx4_core {NEIGHBOUR} vfio_iommu_type1"
    ))?;
    let found = findings(&shared, "", &["wrong-driver", "shared-group"])?;
    expect_text(text(&found[0], "problem"), "mlx4_core")?;
    expect_text(
        text(&found[1], "problem"),
        &format!("0000:01:02.0 ({NEIGHBOUR})"),
    )?;
    expect_text(
        &shared.attempt("bareverbs info")?.output,
        text(&found[1], "cure"),
    )?;
    for finding in &found {
        shared.run(format!("{SUDO}; {}", text(finding, "cure")))?;
    }
    findings(&shared, "", &[])?;

    lab.step("doctor: permissions and the memlock limit, then their cures");
    let found = findings(&shared, NOBODY, &["permissions", "memlock"])?;
    shared.run(format!(
        "{SUDO}; id() {{ echo 65534; }}; {}",
        text(&found[0], "cure")
    ))?;
    let cured = format!("{SUDO}; {}\n{NOBODY}", text(&found[1], "cure"));
    findings(&shared, &cured, &[])?;
    shared.run(format!("{cured} bareverbs selftest --report /tmp/report"))?;
    lab.shut_down()
}
