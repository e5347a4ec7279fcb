//! The libraries' logs, printed by the same thread as all other output.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use env_filter::{Builder, FilteredLog};
use log::{LevelFilter, Log, Metadata, Record};

use crate::output::{self, note};

/// Logs what `verbosity` and `RUST_LOG` ask for; with neither, nothing.
pub(crate) fn start(verbosity: u8) {
    let level = match verbosity {
        0 => LevelFilter::Off,
        1 => LevelFilter::Info,
        2 => LevelFilter::Debug,
        _ => LevelFilter::Trace,
    };
    let mut filter = Builder::new();
    filter.filter_level(level);
    if let Ok(directives) = std::env::var("RUST_LOG")
        && let Err(mistake) = filter.try_parse(&directives)
    {
        note!("bareverbs: ignoring RUST_LOG: {mistake}");
    }
    let filter = filter.build();
    log::set_max_level(filter.filter());
    let logger = Logger {
        start: Instant::now(),
        skipped: AtomicUsize::new(0),
    };
    log::set_boxed_logger(Box::new(FilteredLog::new(logger, filter)))
        .expect("this is the only logger");
}

/// Says how many lines were skipped since the last that was printed.
pub(crate) fn finish() {
    log::logger().flush();
}

struct Logger {
    start: Instant,
    skipped: AtomicUsize,
}

impl Log for Logger {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        // A peer can cause lines without end, and they must not pile up behind a slow reader.
        if !output::has_room_for_logs() {
            self.skipped.fetch_add(1, Relaxed);
            return;
        }
        self.flush();
        let (seconds, level) = (self.start.elapsed().as_secs_f64(), record.level());
        note!(
            "{seconds:10.6} {level:5} {}: {}",
            record.target(),
            record.args()
        );
    }

    fn flush(&self) {
        if let count @ 1.. = self.skipped.swap(0, Relaxed) {
            note!("bareverbs: {count} log lines were left out while nobody read them");
        }
    }
}
