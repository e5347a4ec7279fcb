//! The driver's public calls. Each checks its arguments, queues operations, and returns at once.

mod buffers;
mod create_qp;
mod diagnose;
#[cfg(feature = "roce")]
mod ethernet;
mod mad;
mod modify_qp;
mod multicast;
mod observe;
mod ports;
mod regions;
mod sets;
mod sleep;
#[cfg(feature = "srq")]
mod srq;
mod supervise;
mod usage;
mod verbs;
mod verbs_keys;
mod windows;

use core::fmt;
use core::task::Poll;

use bareverbs_hal::{Instant, Platform};

#[cfg(feature = "roce")]
pub use self::ethernet::{FIRST_VLAN_INDEX, MAX_GIDS};
pub use self::usage::{CardMemory, Usage};
use crate::control::{self, Task};
use crate::hca::{Hca, Phase};
use crate::owned::{DmaMemory, FreeMemory};
use crate::{Capabilities, Error, Event, Pending, Profile, Refused};

/// Where a [`Device`] stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum State {
    /// Being reset and set up, which takes about two seconds on a real card.
    Starting,
    /// Ready for use.
    Running,
    /// Being shut down, or reset after a fault.
    Stopping,
    /// Shut down in good order.
    Stopped,
    /// Stopped by this fault.
    Failed(Error),
}

/// One card.
///
/// Nothing here blocks unless its name or its documentation says so. [`poll`](Self::poll) does all
/// the work: bring-up, the firmware commands that operations have queued, events, destroying
/// what has been dropped, and tear-down.
///
/// Dropping a device shuts the card down, and waits for that. Queue sets and memory that outlive
/// it stay valid for the CPU, and are freed as they are dropped. The platform goes with the last.
pub struct Device<P: Platform> {
    hca: Hca<P>,
    task: Task<P>,
    restarts: u32,
}

impl<P: Platform> Device<P> {
    /// Checks that `platform` leads to a supported card and sets up the driver's tables. The card
    /// is not touched until the first [`poll`](Self::poll).
    pub fn start(platform: P, profile: &Profile) -> Result<Self, Refused<P>> {
        let (hca, task) = Hca::new(platform, profile, |platform| Ok(control::spawn(platform)?))?;
        Ok(Self {
            hca,
            task,
            restarts: 0,
        })
    }

    /// [`start`](Self::start), then waits until the card is running. On failure the card is
    /// stopped and the platform dropped.
    #[doc(alias = "ibv_open_device")]
    pub fn open(platform: P, profile: &Profile) -> Result<Self, Error> {
        let mut device = Self::start(platform, profile)?;
        device.wait_until_running()?;
        Ok(device)
    }

    /// Does a bounded amount of work, and returns the latest time at which to call again.
    ///
    /// Call sooner after starting an operation or dropping a resource. Without interrupts, events
    /// are noticed only here.
    #[inline]
    pub fn poll(&mut self, now: Instant) -> Instant {
        match self.hca.keeps_waiting(now) {
            Some(next) => next,
            None => self.run_task(now),
        }
    }

    fn run_task(&mut self, now: Instant) -> Instant {
        if P::INTERRUPTS {
            self.hca.home.sleeper().take_work();
        }
        // A platform or the destructor of adopted memory may panic, and the card must still stop.
        if self.task.has_panicked()
            && let Ok(task) = control::spawn(&mut *self.hca.platform)
        {
            self.task = task;
            self.hca.fail(Error::Panicked);
        }
        self.task.poll(&mut self.hca, now)
    }

    /// Where the card stands.
    pub fn state(&self) -> State {
        match self.hca.phase() {
            Phase::Starting => State::Starting,
            Phase::Running => State::Running,
            Phase::Draining | Phase::Stopping | Phase::Aborting => State::Stopping,
            Phase::Stopped => self.hca.fault.map_or(State::Stopped, State::Failed),
        }
    }

    /// What made the card fail, from the moment it did until it is restarted.
    pub fn fault(&self) -> Option<Error> {
        self.hca.fault
    }

    /// The sizes that it was started with.
    pub fn profile(&self) -> &Profile {
        &self.hca.profile
    }

    /// The card's identity and limits.
    #[doc(alias = "ibv_query_device")]
    pub fn capabilities(&self) -> &Capabilities {
        &self.hca.capabilities
    }

    /// The oldest event that [`poll`](Self::poll) has found and nobody has collected.
    #[doc(alias = "ibv_get_async_event", alias = "ibv_get_cq_event")]
    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        let tables = &mut self.hca.tables;
        match tables.backlog.pop() {
            Some(event) => Some(event.unwrap_or_else(Event::Lost)),
            None => tables.queues.next_event(),
        }
    }

    /// What [`poll`](Self::poll) would return, if it has nothing to do and has left neither events
    /// nor [progress](Self::take_progress) to collect.
    #[inline]
    pub fn idle_until(&self, now: Instant) -> Option<Instant> {
        let hca = &self.hca;
        let is_busy = || hca.has_work() || hca.tables.operations.has_moved || self.has_events();
        (now < hca.idle_until && !is_busy()).then_some(hca.idle_until)
    }

    /// Whether [`next_event`](Self::next_event) may have one.
    #[inline]
    pub fn has_events(&self) -> bool {
        let tables = &self.hca.tables;
        !tables.backlog.is_empty() || !tables.queues.news.is_empty()
    }

    /// Whether, since the last call, an operation has ended, or the card or a port may have
    /// changed its state. If not, no [`Pending`] need be checked.
    #[inline]
    pub fn take_progress(&mut self) -> bool {
        core::mem::take(&mut self.hca.tables.operations.has_moved)
    }

    /// The outcome of an operation, if [`poll`](Self::poll) has brought it to an end.
    #[inline]
    pub fn check<T>(&mut self, pending: &mut Pending<T>) -> Poll<Result<T, Error>> {
        pending.check(&mut self.hca.tables.operations)
    }

    /// Polls until an operation ends. Each command gets ten seconds before the card is reset.
    pub fn wait<T>(&mut self, mut pending: Pending<T>) -> Result<T, Error> {
        self.poll_until(|device| device.check(&mut pending))
    }

    /// Polls until the card is running, or has been stopped again after a failure.
    pub fn wait_until_running(&mut self) -> Result<(), Error> {
        self.poll_until(|device| match device.state() {
            State::Starting | State::Stopping => Poll::Pending,
            _ => Poll::Ready(device.ensure_running()),
        })
    }

    fn poll_until<T>(&mut self, mut done: impl FnMut(&mut Self) -> Poll<T>) -> T {
        loop {
            let next = self.poll(self.now());
            if let Poll::Ready(value) = done(self) {
                return value;
            }
            self.hca.platform.pause(next);
        }
    }

    /// Starts to shut the card down. Commands already queued still run, and whatever the card
    /// then holds is taken from it. Poll until the [`state`](Self::state) is final.
    ///
    /// If the card has failed and could not be reset, this tries again, to get its memory back.
    pub fn begin_shutdown(&mut self) {
        match self.hca.phase() {
            Phase::Running => {
                self.hca.tables.groups.orphan(None);
                self.hca.enter(Phase::Draining);
            }
            Phase::Starting => self.hca.enter(Phase::Aborting),
            Phase::Stopped if self.hca.card_is_live => self.hca.enter(Phase::Aborting),
            _ => {}
        }
    }

    /// Shuts the card down and waits for that. The error is the fault, if the card had one.
    #[doc(alias = "ibv_close_device")]
    pub fn shutdown(&mut self) -> Result<(), Error> {
        self.begin_shutdown();
        self.poll_until(|device| match device.hca.phase() {
            Phase::Stopped => Poll::Ready(device.hca.fault.map_or(Ok(()), Err)),
            _ => Poll::Pending,
        })
    }

    /// Starts a card that has stopped or failed again, from its reset on.
    ///
    /// The card forgets every queue and region. Their handles must be dropped to free their places
    /// in its tables; plain buffers and protection domains stay good. A [`Pending`] from before that
    /// has not been checked ends in [`Error::Stale`].
    pub fn restart(&mut self) -> Result<(), Error> {
        if self.hca.phase() != Phase::Stopped {
            return Err(Error::Invalid("only a stopped card can be restarted"));
        }
        self.hca.tables.operations.discard_outcomes();
        self.hca.fault = None;
        self.hca.enter(Phase::Starting);
        self.restarts = self.restarts.wrapping_add(1);
        Ok(())
    }

    /// How often it has been restarted.
    pub fn restarts(&self) -> u32 {
        self.restarts
    }

    /// Shuts the card down if need be, waits for that, and hands the platform back.
    ///
    /// Drop buffers and queue sets first: with the platform gone, they have nowhere to return
    /// their DMA memory to.
    pub fn into_platform(mut self) -> P {
        self.dismantle()
            .expect("only this and `drop` take the platform")
    }

    /// Stops the card, frees all that can be freed, and gives the platform up.
    fn dismantle(&mut self) -> Option<P> {
        self.hca.platform.0.as_ref()?;
        // The fault is not lost: whoever cares has called `shutdown` or `fault`.
        let _ = self.shutdown();
        let hca = &mut self.hca;
        while hca.free_one_dropped() {}
        if let Some(block) = hca.control_block.take_if(|_| !hca.card_is_live) {
            _ = hca.platform.free_memory(DmaMemory::Allocated(block));
        }
        hca.platform.0.take()
    }

    /// The card's fault, or [`Error::NotRunning`], unless it is running.
    pub fn ensure_running(&self) -> Result<(), Error> {
        self.hca.ensure_running()
    }

    /// Succeeds if `count` firmware commands can be queued now, which lets a caller start a
    /// series of operations only if none of them will meet [`Error::Busy`].
    pub fn reserve_commands(&mut self, count: usize) -> Result<(), Error> {
        self.hca.batch(count).map(drop)
    }

    /// Whether a command is queued, so that polling will make room.
    pub fn has_commands(&mut self) -> bool {
        !self.hca.tables.operations.is_empty()
    }

    /// The platform.
    pub fn platform(&self) -> &P {
        &self.hca.platform
    }

    /// The platform's memory for tables.
    pub fn table_memory(&mut self) -> &mut dyn bareverbs_hal::TableMemory {
        &mut *self.hca.platform
    }

    /// Fills `bytes` from the platform's source of entropy.
    pub fn fill_entropy(&mut self, bytes: &mut [u8]) -> Result<(), Error> {
        Ok(self.hca.platform.fill_entropy(bytes)?)
    }

    /// The platform's clock.
    pub fn now(&self) -> Instant {
        self.hca.platform.now()
    }
}

impl<P: Platform> Drop for Device<P> {
    fn drop(&mut self) {
        let platform = self.dismantle().filter(|_| self.hca.resources > 0);
        if !self.hca.card_is_live {
            let heir = platform.zip(self.hca.platform_room.take());
            let heir = heir.map(|(platform, room)| room.map(|room| room.fill(platform) as _));
            self.hca.home.close(heir);
        }
    }
}

impl<P: Platform> fmt::Debug for Device<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device")
            .field("model", &self.hca.capabilities.model)
            .field("state", &self.state())
            .finish_non_exhaustive()
    }
}
