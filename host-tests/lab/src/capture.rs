//! What crossed the simulator's cables, as tshark reads it.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::output_of;

/// A simulator's capture, or a stretch of it. Read it after [`Lab::shut_down`](crate::Lab::shut_down).
#[derive(Clone, Debug)]
pub struct Capture {
    pub(crate) file: PathBuf,
    /// On the simulator's clock.
    pub(crate) period: Option<Range<Duration>>,
}

impl Capture {
    /// A filter for what a card sends to a switch, or card 0 to whatever is on its cable.
    pub const OUTWARD: &str = "erf.flags.cap == 0";
    /// A filter for the other direction.
    pub const INWARD: &str = "erf.flags.cap == 1";
    /// A filter for the packets of reliable connections, whose opcodes are the lowest.
    pub const RELIABLE: &str = "infiniband.bth.opcode < 0x20";

    /// For each packet that passes every display filter, its `fields` with spaces between.
    pub fn fields(&self, filters: &[&str], fields: &[&str]) -> Result<Vec<String>> {
        let period = self.period.as_ref().map(|period| {
            let [start, end] = [period.start, period.end].map(|time| time.as_secs_f64());
            format!("frame.time_epoch >= {start:.6} && frame.time_epoch < {end:.6}")
        });
        let filters: Vec<_> = filters.iter().copied().chain(period.as_deref()).collect();
        let lines = output_of(
            Command::new("tshark")
                .args(["-n", "-Y", &format!("({})", filters.join(") && ("))])
                .args(["-T", "fields", "-E", "separator=/s"])
                .args(fields.iter().flat_map(|field| ["-e", field]))
                .arg("-r")
                .arg(&self.file),
        )?;
        Ok(lines.lines().map(str::to_owned).collect())
    }

    /// How many packets pass every display filter.
    pub fn count(&self, filters: &[&str]) -> Result<usize> {
        Ok(self.fields(filters, &["frame.number"])?.len())
    }

    /// Fails unless some packets pass every display filter, and all have these values in their
    /// fields.
    pub fn expect(&self, filters: &[&str], values: &[(&str, &str)]) -> Result<()> {
        let (fields, values): (Vec<_>, Vec<_>) = values.iter().copied().unzip();
        let (packets, expected) = (self.fields(filters, &fields)?, values.join(" "));
        let found: BTreeSet<_> = packets.iter().collect();
        ensure!(
            found == [&expected].into(),
            "in {self:?}, packets with {filters:?} should have {fields:?} of `{expected}`, and have {found:?}"
        );
        Ok(())
    }
}
