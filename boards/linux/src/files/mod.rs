//! The files at either end of a copy, and its progress.

mod input;
mod staged;
mod temporary;

use std::time::Duration;

use bareverbs_apps::copy::Summary;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub(crate) use self::input::Input;
pub(crate) use self::staged::Staged;

/// A bar on standard error, drawn only if that is a terminal, and cleared when dropped.
pub(crate) fn progress_bar(size: Option<u64>) -> ProgressBar {
    let (bar, template) = match size {
        Some(size) => (
            ProgressBar::new(size),
            "{wide_bar} {bytes} of {total_bytes}",
        ),
        None => (ProgressBar::no_length(), "{spinner} {bytes}"),
    };
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}

pub(crate) fn describe(summary: Summary) -> String {
    let unit = if summary.bytes == 1 { "byte" } else { "bytes" };
    format!("{} {unit}, CRC-32 {:08x}", summary.bytes, summary.crc32)
}

pub(crate) fn speed(bytes: u64, time: Duration) -> String {
    let seconds = time.as_secs_f64();
    format!(
        "{:.1} MB/s over {seconds:.3} s",
        bytes as f64 / 1e6 / seconds
    )
}

/// Tells how a copy on a real card went.
#[cfg(target_os = "linux")]
pub(crate) fn report(
    verb: &str,
    file: &str,
    summary: Summary,
    time: Duration,
    json: bool,
) -> anyhow::Result<()> {
    use crate::output::say;
    if json {
        let (bytes, crc32) = (summary.bytes, format!("{:08x}", summary.crc32));
        let seconds = time.as_secs_f64();
        say!(
            "{:#}",
            serde_json::json!({"file": file, "bytes": bytes, "crc32": crc32, "seconds": seconds})
        )
    } else {
        say!(
            "{verb} {file}: {}, verified; {}",
            describe(summary),
            speed(summary.bytes, time)
        )
    }
}
