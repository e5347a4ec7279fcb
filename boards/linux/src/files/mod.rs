//! The files at either end of a copy.

#[cfg(target_os = "linux")]
mod background;
mod destination;
mod input;
mod os;
mod staged;
mod steady;
mod temporary;

use std::ffi::OsStr;
use std::fmt::Display;
use std::fs::Metadata;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use bareverbs_apps::copy::{Mode, Summary};

#[cfg(target_os = "linux")]
pub(crate) use self::background::{Claim, ReadAhead, WriteBehind};
pub(crate) use self::destination::Destination;
pub(crate) use self::input::Input;
pub(crate) use self::staged::Staged;
pub(crate) use self::temporary::remove_leftovers;

/// For a copy whose source's mode is not known.
const PRIVATE: Mode = Mode::new(0o600);
/// How much is read at a time.
const CHUNK_BYTES: usize = 128 << 10;

/// Whether it stands for standard input or output.
pub(crate) fn is_dash(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// What the copy of `source` is called in a folder.
pub(crate) fn last_part(source: &Path) -> &OsStr {
    match is_dash(source) {
        true => OsStr::new("stdin"),
        false => source.file_name().unwrap_or_default(),
    }
}

/// Whether writing to `target` would spoil `other`, which is read or else written too. Neither need
/// exist yet.
pub(crate) fn collide(target: &Path, other: &Path, other_is_read: bool) -> bool {
    let metadata = |path: &Path, is_read| match (is_dash(path), is_read) {
        (true, true) => os::stdin()?.metadata(),
        (true, false) => os::stdout()?.metadata(),
        (false, _) => path.metadata(),
    };
    let future_path = |path: &Path| -> Option<PathBuf> {
        let path = std::path::absolute(path).ok()?;
        Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
    };
    match metadata(target, false) {
        Ok(old) => is_same_file(Ok(old), metadata(other, other_is_read)),
        Err(_) => future_path(target).is_some_and(|path| Some(path) == future_path(other)),
    }
}

fn is_same_file(one: io::Result<Metadata>, other: io::Result<Metadata>) -> bool {
    let identity = |metadata: io::Result<Metadata>| {
        let inode = os::inode(&metadata.ok()?);
        inode.identity.filter(|_| !inode.is_character_device)
    };
    identity(one).is_some_and(|one| Some(one) == identity(other))
}

/// Repeats a call that a signal cut short, or that found a stream left non-blocking by our parent.
fn patiently<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error)
                if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) =>
            {
                thread::sleep(Duration::from_millis(1));
            }
            outcome => return outcome,
        }
    }
}

/// `error`, with the file that it is about.
fn explain(verb: &str, file: &dyn Display, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot {verb} {file}: {error}"))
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
pub(crate) fn report(verb: &str, file: &Path, summary: Summary, time: Duration, json: bool) {
    use crate::output::{self, say, shown};
    if json {
        let (bytes, crc32) = (summary.bytes, format!("{:08x}", summary.crc32));
        let (file, seconds) = (file.to_string_lossy(), time.as_secs_f64());
        output::json(
            &serde_json::json!({"file": file, "bytes": bytes, "crc32": crc32, "seconds": seconds}),
        );
    } else {
        say!(
            "{verb} {}: {}, verified; {}",
            shown(file),
            describe(summary),
            speed(summary.bytes, time)
        );
    }
}
