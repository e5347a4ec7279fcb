//! Seeded runs of simulated nodes under random faults, on the host.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::{Build, Lab};

pub(super) fn run(lab: &Lab) -> Result<()> {
    let soak = lab.install_example("bareverbs-host-tests", "soak", Build::Release)?;
    let status = Command::new(soak).args(lab.arguments()).status()?;
    ensure!(status.success(), "the soak ended with {status}");
    Ok(())
}
