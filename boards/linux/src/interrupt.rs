//! Ctrl-C, turned into a request that a command honours once its card is shut down.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::{Context, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// How often a wait looks for a signal.
const TICK: Duration = Duration::from_millis(50);
/// How long a wait goes on after one, for work that is about to end by itself.
const GRACE: Duration = Duration::from_millis(500);

static CAUGHT: OnceLock<Interrupt> = OnceLock::new();

/// The error of a command that was asked to stop.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub(crate) struct Interrupted;

/// Tells a command's loop that Ctrl-C or SIGTERM has arrived.
#[derive(Clone, Default)]
pub(crate) struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// Catches the first signal. A second one ends the process, in case the shutdown hangs.
    pub(crate) fn catch() -> Result<Self> {
        if let Some(caught) = CAUGHT.get() {
            return Ok(caught.clone());
        }
        let requested = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_default(signal, Arc::clone(&requested))
                .and_then(|_| flag::register(signal, Arc::clone(&requested)))
                .context("cannot catch Ctrl-C")?;
        }
        Ok(CAUGHT.get_or_init(|| Self(requested)).clone())
    }

    /// Fails once a signal has arrived.
    pub(crate) fn check(&self) -> Result<(), Interrupted> {
        if self.0.load(Ordering::Relaxed) {
            Err(Interrupted)
        } else {
            Ok(())
        }
    }
}

/// Calls `attempt`, which may block for the time that it is given, until it has a value.
pub(crate) fn wait<T>(mut attempt: impl FnMut(Duration) -> Option<T>) -> Result<T, Interrupted> {
    let mut noticed = None;
    loop {
        if let Some(value) = attempt(TICK) {
            return Ok(value);
        }
        if CAUGHT.get().is_some_and(|caught| caught.check().is_err())
            && noticed.get_or_insert_with(Instant::now).elapsed() > GRACE
        {
            return Err(Interrupted);
        }
    }
}

/// Does `work`, which holds no card, on a thread that Ctrl-C leaves behind if it is blocked: on a
/// silent pipe, say, or a FIFO that nobody opens.
pub(crate) fn abandonable<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    Interrupt::catch()?;
    let (running, ended) = mpsc::channel::<()>();
    let thread = thread::Builder::new().spawn(move || {
        let _until_it_ends = running;
        work()
    });
    let thread = thread.context("cannot start a thread")?;
    wait(|time| (ended.recv_timeout(time) != Err(RecvTimeoutError::Timeout)).then_some(()))?;
    thread
        .join()
        .unwrap_or_else(|cause| panic::resume_unwind(cause))
}
