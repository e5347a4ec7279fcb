//! `real-cards`: each published firmware, under Linux's driver and under ours.

mod figures;
mod payload;
mod two_ports;

use anyhow::{Result, ensure};

use super::linux::expect_text;
use super::rack::{Bay, Rack};
use super::same_commands::{Comparison, Link};
use crate::{Card, Guest, Lab, Part};

const PARTS: [Part; 2] = [("two-ports", two_ports::run), ("payload", payload::run)];
const DEBUG_LEVEL: &str = "/sys/module/mlx4_core/parameters/debug_level";

/// Arguments, if any, name profiles and parts.
pub(super) fn run(lab: &Lab) -> Result<()> {
    let is_part = |word: &String| PARTS.iter().any(|(name, _)| name == word);
    let (parts, cards): (Vec<_>, Vec<_>) = lab.arguments().iter().cloned().partition(is_part);
    if parts.is_empty() || !cards.is_empty() {
        profiles(lab, &Card::named(&cards, &Card::PROFILES)?)?;
    }
    for (name, part) in PARTS {
        if lab.arguments().is_empty() || parts.iter().any(|word| word == name) {
            part(lab)?;
            lab.shut_down()?;
        }
    }
    Ok(())
}

/// Arguments, if any, name profiles.
pub(super) fn same_commands(lab: &Lab) -> Result<()> {
    profiles(lab, &Card::named(lab.arguments(), &Card::PROFILES)?)
}

/// Each profile is there twice: on an InfiniBand switch, and sensing an Ethernet one.
fn profiles(lab: &Lab, cards: &[Card]) -> Result<()> {
    let mut comparison = Comparison::new(lab)?;
    let start = |cards, options: &[&str]| {
        let sim = lab.sim_of(cards).without_capture().args(["--switch"]);
        sim.args(options.iter().copied()).start()
    };
    let infiniband = start(cards, &[])?;
    let sensing = start(cards, &["--link=roce1", "--auto-sense"])?;
    let ethernet = start(&[Card::Cx2Firmware2_6], &["--link=roce1"])?;
    let mut rack = Rack::new(lab.guest("profiles").memory_mib(1024));
    let bays = (0..cards.len()).map(|index| [&infiniband, &sensing].map(|it| rack.slot(it, index)));
    let bays: Vec<_> = bays.collect();
    let never_senses = rack.slot(&ethernet, 0);
    let guest = rack.boot()?;
    // True of 2.6.900, by its log.
    guest.expect_warning("UDP RSS is not supported");

    lab.step("the self-test of each, on InfiniBand and on an auto-sensing port");
    self_tests(&guest, bays.as_flattened())?;
    for (&card, [infiniband, sensing]) in cards.iter().zip(&bays) {
        // That firmware has no DPDP, without which neither Linux nor iPXE senses.
        let senses = card != Card::Cx2Firmware2_6;
        let asked = sensing
            .sim
            .commands_of(sensing.index)?
            .contains("SENSE_PORT");
        ensure!(
            asked == senses,
            "{card}: the self-test sent SENSE_PORT: {asked}"
        );

        guest.run(format!("echo 1 > {DEBUG_LEVEL}"))?;
        let logged = guest.kernel_log().len();
        comparison.add(&guest, card, infiniband, Link::InfiniBand)?;
        guest.run(format!("echo 0 > {DEBUG_LEVEL}"))?;
        if figures::are_published(card) {
            let agreed = figures::check(card, &guest.kernel_log()[logged..])?;
            lab.step(format!("{card}: {agreed} lines and flags are as published"));
        } else {
            lab.step(format!("{card}: no log has been published to compare with"));
        }
        let ethernet = if senses { sensing } else { &never_senses };
        comparison.add(&guest, card, ethernet, Link::Ethernet)?;
    }
    comparison.finish(cards == Card::PROFILES)?;
    lab.shut_down()
}

/// All at once, since each spends ten seconds waiting for a subnet manager.
fn self_tests(guest: &Guest, bays: &[Bay]) -> Result<()> {
    let test = "bareverbs selftest --device $card --report /lab/report-$card.txt";
    let jobs = bays
        .iter()
        .map(|bay| guest.spawn(bay.under("vfio-pci", test)));
    let jobs: Vec<_> = jobs.collect::<Result<_>>()?;
    (jobs.iter()).try_for_each(|job| expect_text(&job.finish()?, "self-test passed"))
}
