//! Other people's captures against our wire formats and the simulator's codec.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::{Build, Lab, output_of};

/// The captures' licences keep them out of the repository, so they lie beside it.
fn default_folder() -> PathBuf {
    Lab::workspace().join("../shared/captures")
}

pub(super) fn missing() -> Option<String> {
    let folder = default_folder();
    (!folder.is_dir()).then(|| {
        format!(
            "there is no {}; run `cargo lab captures DIR`",
            folder.display()
        )
    })
}

pub(super) fn run(lab: &Lab) -> Result<()> {
    ensure!(lab.arguments().len() <= 1, "`captures` takes one folder");
    let folder = lab
        .arguments()
        .first()
        .map_or_else(default_folder, PathBuf::from);
    let checker = lab.install_example("bareverbs-host-tests", "check_captures", Build::Quick)?;
    output_of(Command::new(checker).arg(folder))?
        .lines()
        .for_each(|line| lab.step(line));
    Ok(())
}
