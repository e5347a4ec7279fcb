//! `firmware-counts`: post and poll in an aarch64 image that is built as the others are.

use anyhow::{Result, ensure};

use super::bare_metal::figure;
use crate::firmware::Board;
use crate::{Card, Lab};

/// Under this option the image's clock counts instructions, one to the nanosecond.
const COUNTING: [&str; 2] = ["-icount", "shift=0"];
/// Each figure's name in the image's log, what it is, and its limit.
const FIGURES: [(&str, &str, u64); 4] = [
    ("receive", "post one receive", 76),
    ("send", "post one 64-byte send", 146),
    ("poll", "poll one completion", 78),
    ("idle", "an idle poll of the node", 136),
];

pub(super) fn run(lab: &Lab) -> Result<()> {
    let image = Board::Aarch64.build_with("counts", &["--no-default-features"])?;
    let sim = lab.sim(Card::Cx3).start()?;
    let firmware = image.boot(lab, |machine| machine.args(COUNTING).card(sim.card(0)))?;
    let log = firmware.finish()?;
    println!("{:<40}{:>10}{:>10}", "instructions", "measured", "limit");
    let mut over = Vec::new();
    for (name, what, limit) in FIGURES {
        let measured = figure(&log, name)?;
        println!("{what:<40}{measured:>10}{limit:>10}");
        over.extend((!(1..=limit).contains(&measured)).then_some(what));
    }
    ensure!(over.is_empty(), "over the limit: {}", over.join("; "));
    Ok(())
}
