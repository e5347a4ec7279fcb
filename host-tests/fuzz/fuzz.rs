//! Runs one hostile-input target under libFuzzer, whose arguments it takes. `cargo lab fuzz` builds
//! and starts it.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `FUZZ_TARGET` | `parsers`, `cm`, `stream`, `card` or `storage` |
//! | `FUZZ_SEEDS` | A folder to write the target's seeds to |
//! | `FUZZ_SECONDS` | The CPU time after which to stop |

#![no_main]

use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, fs, thread};

use bareverbs::internals::fuzz::{cm, parsers};
use bareverbs_host_tests::hostile::{card, stream};
use bareverbs_mock_targets::scripted;
use bareverbs_storage::fuzz as storage;

type Target = (fn(&[u8]) -> usize, fn() -> Vec<Vec<u8>>);

static TARGET: LazyLock<Target> = LazyLock::new(|| match env::var("FUZZ_TARGET").as_deref() {
    Ok("parsers") => (parsers::run, parsers::seeds),
    Ok("cm") => (cm::run, cm::seeds),
    Ok("stream") => (stream::run, stream::seeds),
    Ok("card") => (card::run, card::seeds),
    Ok("storage") => (storage::run, storage_seeds),
    other => panic!("FUZZ_TARGET names no target: {other:?}"),
});

fn storage_seeds() -> Vec<Vec<u8>> {
    let record = |(choice, url)| storage::record(choice, &mut scripted(url));
    (0..).zip(storage::URLS).map(record).collect()
}

fn cpu_seconds() -> i64 {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    time.tv_sec
}

/// libFuzzer's own limit is on the wall clock, which says little on a busy machine.
fn stop_after(seconds: i64) {
    while cpu_seconds() < seconds {
        thread::sleep(Duration::from_millis(200));
    }
    // SAFETY: libFuzzer handles this signal, by stopping after the input that is running.
    unsafe { libc::raise(libc::SIGUSR1) };
}

fn prepare() {
    if let Some(folder) = env::var_os("FUZZ_SEEDS") {
        for (number, seed) in TARGET.1().iter().enumerate() {
            let path = Path::new(&folder).join(format!("seed-{number}"));
            fs::write(path, seed).expect("FUZZ_SEEDS is a folder");
        }
    }
    if let Ok(seconds) = env::var("FUZZ_SECONDS") {
        let seconds = seconds.parse().expect("FUZZ_SECONDS is a number");
        thread::spawn(move || stop_after(seconds));
    }
}

libfuzzer_sys::fuzz_target!(init: prepare(), |input: &[u8]| {
    TARGET.0(input);
});
