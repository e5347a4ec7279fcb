//! `interrupts`: programs that sleep answer Linux, are woken by the card, and poll seldom when idle.

mod embassy;
mod tokio;

use anyhow::Result;

use crate::Lab;

/// The most that an idle node may be polled.
const IDLE_POLLS_PER_SECOND: u64 = 20;

pub(super) fn run(lab: &Lab) -> Result<()> {
    lab.run_parts(&[("embassy", embassy::run), ("tokio", tokio::run)])
}
