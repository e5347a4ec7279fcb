//! `no-std`: the libraries and every image build, free of lints, for each bare-metal target.

use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use super::linux::expect_text;
use crate::Lab;
use crate::firmware::{Board, cross_cargo};

const MICROCONTROLLER: &str = "thumbv7em-none-eabihf";
const LIBRARIES: [&str; 5] = [
    "--package=bareverbs-hal",
    "--package=bareverbs-mlx4",
    "--package=bareverbs",
    "--package=bareverbs-apps",
    "--package=bareverbs-storage",
];

/// Every build runs even if one is faulty, so that one run shows all there is to mend.
pub(super) fn run(lab: &Lab) -> Result<()> {
    let mut clean = true;
    for (verb, features) in [
        ("clippy", Some("--no-default-features")),
        ("clippy", Some("--features=defmt")),
        ("build", None),
    ] {
        let choice = features.unwrap_or("with default features");
        lab.step(format!("{MICROCONTROLLER}: {verb} {choice}"));
        let mut cargo = cross_cargo("", verb, MICROCONTROLLER)?;
        clean &= is_clean(cargo.args(LIBRARIES).args(features))?;
    }
    for feature in [
        "ipoib",
        "roce",
        "srq",
        "subnet-manager",
        "smoltcp-014",
        "verbs-cm",
    ] {
        lab.step(format!("{MICROCONTROLLER}: clippy with only `{feature}`"));
        let mut cargo = cross_cargo("", "clippy", MICROCONTROLLER)?;
        let alone = [
            "--package=bareverbs",
            "--no-default-features",
            "--features",
            feature,
        ];
        clean &= is_clean(cargo.args(alone))?;
    }
    for board in Board::ALL {
        lab.step(format!("{}: clippy of the images", board.name()));
        clean &= is_clean(board.cargo("clippy")?.args(["--lib", "--examples"]))?;
    }
    lab.step("aarch64: clippy of the library for C");
    clean &= is_clean(&mut cross_cargo(
        "boards/libibverbs/static",
        "clippy",
        "aarch64-unknown-none",
    )?)?;
    let disk = ["--example=disk", "--features=disk"];
    clean &= is_clean(Board::Aarch64.cargo("clippy")?.args(disk))?;
    ensure!(clean, "there are errors or warnings, shown above");
    lab.step("aarch64: an image that allocates does not link");
    let mut cargo = Board::Aarch64.cargo("build")?;
    cargo.args(["--test", "heap"]);
    let output = cargo.stderr(Stdio::piped()).output()?;
    expect_text(
        &String::from_utf8_lossy(&output.stderr),
        "undefined symbol: this_image_must_not_use_a_heap",
    )
}

/// Whether `cargo` succeeds without a warning. What it has to say is passed on.
fn is_clean(cargo: &mut Command) -> Result<bool> {
    cargo.args(["--quiet", "--keep-going", "--color=never"]);
    let output = cargo.stderr(Stdio::piped()).output()?;
    let messages = String::from_utf8_lossy(&output.stderr);
    eprint!("{messages}");
    // A diagnostic points at its place; cargo's own notes, such as a network retry, do not.
    Ok(output.status.success() && !messages.contains("--> "))
}
