//! What the command prints. A thread of its own does the writing, so that a full pipe or a stopped
//! terminal never keeps a node from being polled.

use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{LazyLock, OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use bareverbs_apps::copy::Escaped;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::interrupt;

/// A program that prints without end should hold back once this many lines wait.
const LONG_BACKLOG: usize = 4096;

static PRINTER: LazyLock<mpsc::Sender<Item>> = LazyLock::new(|| {
    let (sender, items) = mpsc::channel();
    thread::spawn(|| print(items));
    sender
});
static BACKLOG: AtomicUsize = AtomicUsize::new(0);
static STDOUT_FAILURE: OnceLock<io::Error> = OnceLock::new();
static STDOUT_IS_TAKEN: AtomicBool = AtomicBool::new(false);

enum Item {
    Stdout(String),
    Stderr(String),
    Progress { bytes: u64, size: Option<u64> },
}

/// Prints a line of the command's report.
macro_rules! say {
    ($($text:tt)*) => { $crate::output::report(format!($($text)*)) };
}
/// Prints a line on standard error.
macro_rules! note {
    ($($text:tt)*) => { $crate::output::remark(format!($($text)*)) };
}
pub(crate) use {note, say};

pub(crate) fn report(line: String) {
    queue(match STDOUT_IS_TAKEN.load(SeqCst) {
        true => Item::Stderr(line),
        false => Item::Stdout(line),
    });
}

pub(crate) fn remark(line: String) {
    queue(Item::Stderr(line));
}

/// Prints a report as JSON, in ASCII: a name then keeps its value, and cannot act on a terminal.
pub(crate) fn json(value: &serde_json::Value) {
    let escape = |unit| match char::from_u32(u32::from(unit)) {
        Some(plain @ ..='~') => plain.to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    report(format!("{value:#}").encode_utf16().map(escape).collect());
}

/// Draws a bar on standard error, if that is a terminal. The next line takes its place.
pub(crate) fn progress(bytes: u64, size: Option<u64>) {
    static IS_WANTED: LazyLock<bool> = LazyLock::new(|| io::stderr().is_terminal());
    if *IS_WANTED && BACKLOG.load(SeqCst) == 0 {
        queue(Item::Progress { bytes, size });
    }
}

/// Leaves standard output to a file's bytes, and sends the report to standard error.
pub(crate) fn give_stdout_away() {
    STDOUT_IS_TAKEN.store(true, SeqCst);
}

/// Whether the reader has fallen far behind.
pub(crate) fn is_backed_up() -> bool {
    BACKLOG.load(SeqCst) >= LONG_BACKLOG
}

/// Logs take only half the backlog, so that they never hold a report back.
pub(crate) fn has_room_for_logs() -> bool {
    BACKLOG.load(SeqCst) < LONG_BACKLOG / 2
}

/// Whether standard output takes no more.
pub(crate) fn is_closed() -> bool {
    STDOUT_FAILURE.get().is_some()
}

/// Waits until all is printed. A reader that has gone, as `head` does, is no failure.
pub(crate) fn flush() -> Result<()> {
    interrupt::wait(|patience| {
        if BACKLOG.load(SeqCst) == 0 {
            return Some(());
        }
        thread::sleep(patience.min(Duration::from_millis(2)));
        None
    })?;
    match STDOUT_FAILURE.get() {
        Some(error) if error.kind() != ErrorKind::BrokenPipe => {
            bail!("cannot write the report to standard output: {error}")
        }
        _ => Ok(()),
    }
}

/// A path as it may be printed.
pub(crate) fn shown(path: &Path) -> impl Display {
    Escaped(path.as_os_str().as_encoded_bytes())
}

fn queue(item: Item) {
    BACKLOG.fetch_add(1, SeqCst);
    if PRINTER.send(item).is_err() {
        BACKLOG.store(0, SeqCst);
    }
}

fn print(items: mpsc::Receiver<Item>) {
    let mut bar = None;
    for item in items {
        match item {
            Item::Progress { bytes, size } => bar
                .get_or_insert_with(|| progress_bar(size))
                .set_position(bytes),
            Item::Stdout(line) => {
                bar = None;
                if let Err(error) = write_line(io::stdout(), &line) {
                    STDOUT_FAILURE.get_or_init(|| error);
                }
            }
            Item::Stderr(line) => {
                bar = None;
                // There is nowhere left to complain.
                write_line(io::stderr(), &line).ok();
            }
        }
        BACKLOG.fetch_sub(1, SeqCst);
    }
}

/// Names are escaped where they are known; this catches what the system or the card put in a text.
fn write_line(mut to: impl Write, text: &str) -> io::Result<()> {
    let mut line = String::new();
    for character in text.chars().chain(['\n']) {
        match character {
            _ if character == '\n' || !character.is_control() => line.push(character),
            _ => line.extend(character.escape_debug()),
        }
    }
    to.write_all(line.as_bytes())
}

fn progress_bar(size: Option<u64>) -> ProgressBar {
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
