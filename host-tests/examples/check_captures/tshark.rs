//! What tshark reads in each frame.

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::net::IpAddr;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use zerocopy::big_endian::{U16, U32, U64};

/// One frame's InfiniBand fields, and how comparing with them has gone.
#[derive(Default)]
pub(crate) struct Fields {
    shown: HashMap<String, String>,
    agreed: usize,
    disagreements: Vec<String>,
}

impl Fields {
    pub(crate) fn has(&self, name: &str) -> bool {
        self.shown.contains_key(name)
    }

    /// Compares `ours` with tshark's field `name`, which it must have, and passes it on.
    pub(crate) fn check<T: Value>(&mut self, name: &str, ours: T) -> T {
        match self.shown.get(name) {
            Some(shown) if ours.is_shown_as(shown) => self.agreed += 1,
            shown => self
                .disagreements
                .push(format!("{name}: we read {ours:?}, tshark {shown:?}")),
        }
        ours
    }

    /// How many fields were compared, if all agreed.
    pub(crate) fn verdict(&self) -> Result<usize> {
        ensure!(
            self.disagreements.is_empty(),
            "{}",
            self.disagreements.join("\n")
        );
        Ok(self.agreed)
    }
}

pub(crate) trait Value: std::fmt::Debug {
    fn is_shown_as(&self, text: &str) -> bool;
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl Value for $number {
            fn is_shown_as(&self, text: &str) -> bool {
                let shown = text.strip_prefix("0x").map_or(text.parse(), |digits| u64::from_str_radix(digits, 16));
                shown == Ok(u64::from(*self))
            }
        }
    )*};
}
numbers!(bool, u8, u16, u32, U16, U32, U64);

impl Value for &[u8] {
    fn is_shown_as(&self, text: &str) -> bool {
        match text.parse() {
            Ok(IpAddr::V4(address)) => self.ends_with(&address.octets()),
            Ok(IpAddr::V6(address)) if self.len() == 16 => *self == address.octets(),
            _ => text
                .split(':')
                .map(|byte| u8::from_str_radix(byte, 16).ok())
                .eq(self.iter().copied().map(Some)),
        }
    }
}

impl<const N: usize> Value for [u8; N] {
    fn is_shown_as(&self, text: &str) -> bool {
        self.as_slice().is_shown_as(text)
    }
}

/// The value of an attribute in a line of PDML.
fn attribute<'l>(line: &'l str, opening: &str) -> Option<&'l str> {
    Some(line.split_once(opening)?.1.split_once('"')?.0)
}

/// Calls `visit` for each frame of the capture, in order.
pub(crate) fn each_frame(
    file: &Path,
    mut visit: impl FnMut(&mut Fields) -> Result<()>,
) -> Result<()> {
    let mut tshark = Command::new("tshark")
        .args(["-n", "-T", "pdml", "-J", "infiniband", "-r"])
        .arg(file)
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .context("cannot run `tshark`")?;
    let mut fields = Fields::default();
    let visited = BufReader::new(tshark.stdout.take().context("tshark has no output")?)
        .lines()
        .try_for_each(|line| {
            let line = line?;
            if let (Some(name), Some(shown)) = (
                attribute(&line, "<field name=\"infiniband."),
                attribute(&line, " show=\""),
            ) {
                fields
                    .shown
                    .entry(name.to_owned())
                    .or_insert_with(|| shown.to_owned());
            } else if line == "</packet>" {
                visit(&mut std::mem::take(&mut fields))?;
            }
            anyhow::Ok(())
        });
    // Its output is closed by now, which ends it.
    let status = tshark.wait()?;
    visited?;
    ensure!(status.success(), "tshark failed ({status})");
    Ok(())
}
