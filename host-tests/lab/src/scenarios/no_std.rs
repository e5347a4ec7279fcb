//! `no-std`: the libraries and every image build, free of lints, for each bare-metal target.

use anyhow::Result;

use crate::firmware::{Board, cross_cargo};
use crate::{Lab, output_of};

const MICROCONTROLLER: &str = "thumbv7em-none-eabihf";
const LIBRARIES: [&str; 4] = [
    "bareverbs-hal",
    "bareverbs-mlx4",
    "bareverbs",
    "bareverbs-apps",
];
const NO_WARNINGS: [&str; 2] = ["--", "--deny=warnings"];

pub(super) fn run(lab: &Lab) -> Result<()> {
    let packages = LIBRARIES.map(|name| format!("--package={name}"));
    for (verb, features, rest) in [
        ("clippy", "--no-default-features", &NO_WARNINGS[..]),
        ("clippy", "--features=defmt", &NO_WARNINGS[..]),
        ("build", "--features=", &[]),
    ] {
        lab.step(format!(
            "{verb} {features} of the libraries for {MICROCONTROLLER}"
        ));
        output_of(
            cross_cargo("", verb, MICROCONTROLLER)?
                .args(&packages)
                .arg(features)
                .args(rest),
        )?;
    }
    for board in Board::ALL {
        lab.step(format!("clippy of the images for {}", board.name()));
        output_of(
            board
                .cargo("clippy")?
                .args(["--lib", "--examples", "--all-features"])
                .args(NO_WARNINGS),
        )?;
    }
    Ok(())
}
