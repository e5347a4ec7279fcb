//! The notifiers that a card's MSI-X vectors raise.

use std::collections::BTreeMap;
#[cfg(target_os = "linux")]
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
#[cfg(target_os = "linux")]
use std::sync::{OnceLock, atomic};
use std::task::{Context, Poll};

#[cfg(target_os = "linux")]
use bareverbs_hal::EventFd;
use bareverbs_hal::{Error, Flag, Instant, Notifier, Notify};

use super::turns::{Cause, Rota};
use super::world::Shared;

/// What is raised.
pub(super) struct Line {
    flag: Flag,
    /// Made when it is first asked for, since most simulations need none.
    #[cfg(target_os = "linux")]
    event: OnceLock<Option<EventFd>>,
    rota: Arc<Rota>,
    machine: usize,
}

impl Line {
    pub(super) fn new(shared: &Shared, machine: usize) -> Arc<Self> {
        Arc::new(Self {
            flag: Flag::new(),
            #[cfg(target_os = "linux")]
            event: OnceLock::new(),
            rota: shared.rota.clone(),
            machine,
        })
    }

    fn raise(&self) {
        self.flag.raise();
        self.rota
            .with(|turns| turns.wake(Cause::Notifier(self.machine)));
        #[cfg(target_os = "linux")]
        {
            // Either this sees a descriptor that is being made, or its maker sees the flag.
            atomic::fence(atomic::Ordering::SeqCst);
            if let Some(Some(event)) = self.event.get() {
                // Not by the C library, where a thread that holds the cards could be cancelled.
                _ = rustix::io::write(event, &1u64.to_ne_bytes());
            }
        }
    }

    #[cfg(target_os = "linux")]
    fn event(&self) -> Option<&EventFd> {
        if self.event.get().is_none() {
            _ = self.event.set(EventFd::new(std::time::Instant::now()).ok());
            atomic::fence(atomic::Ordering::SeqCst);
            if self.flag.is_raised() {
                self.raise();
            }
        }
        self.event.get()?.as_ref()
    }

    fn lower_descriptor(&self) {
        #[cfg(target_os = "linux")]
        if let Some(Some(event)) = self.event.get() {
            _ = rustix::io::read(event, &mut [0; 8]);
        }
    }
}

/// A host's MSI-X vectors.
#[derive(Default)]
pub(super) struct Vectors {
    pub(super) lines: BTreeMap<u16, Arc<Line>>,
    /// How many of them the host listens to.
    pub(super) routed: u16,
}

impl Vectors {
    pub(super) fn raise(&self, vector: u16) {
        if let Some(line) = self.lines.get(&vector).filter(|_| vector < self.routed) {
            line.raise();
        }
    }
}

struct Waiter {
    line: Arc<Line>,
    shared: Arc<Shared>,
}

pub(super) fn notifier(shared: &Arc<Shared>, line: Arc<Line>) -> Notifier {
    let shared = shared.clone();
    Notifier::from_arc(Arc::new(Waiter { line, shared }))
}

impl Notify for Waiter {
    fn notify(&self) {
        self.line.raise();
    }

    fn clear(&self) -> bool {
        self.line.lower_descriptor();
        self.line.flag.clear()
    }

    fn wait(&self, until: Instant) -> bool {
        if self.shared.clock.is_some() {
            if self.line.flag.is_raised() {
                return self.clear();
            }
            #[cfg(target_os = "linux")]
            if let Some(event) = self.line.event() {
                event.wait(event.now() + self.shared.shorten(until));
                return self.line.flag.clear();
            }
        }
        // A program that never has to wait must still let the clock move, and the others run.
        let until = if self.line.flag.is_raised() {
            Instant::ZERO
        } else {
            until
        };
        loop {
            self.shared.pause(until, Cause::Notifier(self.line.machine));
            if self.line.flag.is_raised() || self.now() >= until {
                return self.clear();
            }
        }
    }

    fn poll_wait(&self, context: &mut Context<'_>) -> Poll<()> {
        self.line.lower_descriptor();
        self.line.flag.poll_wait(context)
    }

    fn now(&self) -> Instant {
        self.shared.now()
    }

    fn another(&self) -> Result<Notifier, Error> {
        Ok(notifier(
            &self.shared,
            Line::new(&self.shared, self.line.machine),
        ))
    }

    #[cfg(target_os = "linux")]
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.line.event().map(AsFd::as_fd)
    }
}
