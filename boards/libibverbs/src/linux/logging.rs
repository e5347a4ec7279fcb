//! The log, on the program's standard error.

use alloc::boxed::Box;
use alloc::format;
use std::time::Instant;

use env_filter::{Builder, FilteredLog};
use log::{Level, LevelFilter, Log, Metadata, Record};

/// Logs what `BAREVERBS_LOG` asks for, and otherwise only this library's errors.
pub(super) fn start() {
    let mut filter = Builder::new();
    filter.filter_module(env!("CARGO_CRATE_NAME"), LevelFilter::Warn);
    if let Ok(directives) = std::env::var("BAREVERBS_LOG") {
        let mut asked = Builder::new();
        match asked.try_parse(&directives) {
            Ok(_) => filter = asked,
            Err(mistake) => print(&format!("bareverbs: ignoring BAREVERBS_LOG: {mistake}\n")),
        }
    }
    let filter = filter.build();
    let level = filter.filter();
    if log::set_boxed_logger(Box::new(FilteredLog::new(Logger(Instant::now()), filter))).is_ok() {
        log::set_max_level(level);
    }
}

/// One `write`, and no lock that a forked child could find taken.
fn print(line: &str) {
    let _whole = super::Uncancellable::begin();
    // SAFETY: the bytes are readable.
    unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
}

struct Logger(Instant);

impl Log for Logger {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        let (seconds, level, text) = (
            self.0.elapsed().as_secs_f64(),
            record.level(),
            record.args(),
        );
        print(&match level {
            Level::Error | Level::Warn => format!("bareverbs: {text}\n"),
            _ => format!("{seconds:10.6} {level:5} {}: {text}\n", record.target()),
        });
    }

    fn flush(&self) {}
}
