//! The control plane: one card from reset to shutdown.

mod home;
mod reset;
mod retire;
mod run;
mod services;
mod start;
mod stop;
mod tables;

use core::mem::ManuallyDrop;
use core::task::Poll;
use core::{fmt, time::Duration};

use bareverbs_hal::{BusAddress, Coherent, DmaBlock, Instant, Platform};

pub(crate) use self::home::Home;
use self::reset::{Pci, ResetStep};
use self::retire::RetireList;
pub(crate) use self::retire::{Owned, Resource, Retiree};
use self::run::InFlight;
pub use self::start::CardMemory;
use self::start::{BringUp, StartStep};
use self::stop::StopStep;
use self::tables::Tables;
pub use self::tables::Usage;
pub(crate) use self::tables::table_bytes;
use crate::command::{Hcr, MAILBOX_BYTES};
use crate::event::{self, EventRing};
use crate::port::Port;
use crate::queue::OVERFLOW_BYTES;
use crate::registers::{Page, REGISTER_BAR};
use crate::{Capabilities, Error, Event, Pending, Profile, Refused};

/// The page of BAR0 with the command register and the ownership word.
const COMMAND_PAGE: u64 = 0x8_0000;
/// Bounds the work of one poll.
const STEPS_PER_POLL: usize = 64;

/// The two mailboxes, the event ring, and where the card puts the rest of a long datagram.
pub(crate) fn control_bytes(profile: &Profile) -> usize {
    2 * MAILBOX_BYTES + profile.event_entries() * event::ENTRY_BYTES + OVERFLOW_BYTES
}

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

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// `then_start` is false for the reset that stops a failed card.
    Resetting {
        step: ResetStep,
        then_start: bool,
    },
    Starting(StartStep),
    Running,
    /// Finishing the commands that were queued before shutdown.
    Draining,
    Stopping(StopStep),
    Stopped,
}

/// What a step asks for: to be called again at once, or at a later time.
enum Next {
    Now,
    At(Instant),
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
    /// Taken only by `into_platform`, which sets `platform_taken`.
    pub(crate) platform: ManuallyDrop<P>,
    platform_taken: bool,
    pub(crate) profile: Profile,
    capabilities: Capabilities,
    phase: Phase,
    fault: Option<Error>,
    /// Whether the card may still reach memory that it has been told of.
    card_is_live: bool,
    restarts: u32,
    pci: Pci<P>,
    hcr: Hcr<P>,
    in_flight: InFlight,
    ring: EventRing<P>,
    pub(crate) overflow_address: BusAddress,
    /// The mailboxes, the ring and the overflow area; freed only with the device.
    control: Option<DmaBlock>,
    bring_up: BringUp<P>,
    next_health_check: Instant,
    home: Home,
    /// How many resources have not been destroyed.
    resources: usize,
    pub(crate) tables: Tables,
    /// Dropped resources that wait for room in the command queue.
    retiring: RetireList,
    /// Dropped resources that the card would not give up; a reset frees them.
    stuck: RetireList,
    pub(crate) ports: [Port; 2],
}

impl<P: Platform> Device<P> {
    /// Checks that `platform` leads to a supported card and sets up the driver's tables. The card
    /// is not touched until the first [`poll`](Self::poll).
    #[doc(hidden)]
    #[inline(never)]
    pub fn start(mut platform: P, profile: &Profile) -> Result<Self, Refused<P>> {
        let parts = (|| {
            profile.validate()?;
            let (pci, capabilities) = Pci::identify(&mut platform)?;
            let page = Page::map(&mut platform, REGISTER_BAR, COMMAND_PAGE)?;
            let home = Home::new(&mut platform, profile)?;
            let tables = Tables::new(&mut platform, profile, &home)?;
            let control = services::allocate_pages(&mut platform, control_bytes(profile))?;
            Ok((pci, capabilities, page, home, tables, control))
        })();
        let (pci, capabilities, page, home, tables, control) = match parts {
            Ok(parts) => parts,
            Err(error) => {
                return Err(Refused {
                    error,
                    value: platform,
                });
            }
        };
        // SAFETY: the block is coherent, and is freed only when the views are used no more.
        let view = unsafe { Coherent::new(&control, platform.bus()) };
        let ring_offset = 2 * MAILBOX_BYTES;
        let overflow_offset = control_bytes(profile) - OVERFLOW_BYTES;
        let ring = view.slice(ring_offset, overflow_offset - ring_offset);
        Ok(Self {
            platform: ManuallyDrop::new(platform),
            platform_taken: false,
            profile: *profile,
            capabilities,
            phase: Phase::FIRST,
            fault: None,
            card_is_live: false,
            restarts: 0,
            pci,
            hcr: Hcr::new(page, view.slice(0, ring_offset), control.bus()),
            in_flight: InFlight::Queued,
            ring: EventRing::new(ring, control.bus().offset(ring_offset), profile.interrupts),
            overflow_address: control.bus().offset(overflow_offset),
            control: Some(control),
            bring_up: BringUp::default(),
            next_health_check: Instant::ZERO,
            home,
            resources: 0,
            tables,
            retiring: RetireList::default(),
            stuck: RetireList::default(),
            ports: [Port::default(); 2],
        })
    }

    /// [`start`](Self::start), then waits until the card is running. On failure the card is
    /// stopped and the platform dropped.
    #[doc(hidden)]
    pub fn open(platform: P, profile: &Profile) -> Result<Self, Error> {
        let mut device = Self::start(platform, profile)?;
        device.wait_until_running()?;
        Ok(device)
    }

    /// Does a bounded amount of work, and returns the latest time at which to call again.
    ///
    /// Call sooner after starting an operation or dropping a resource. Without interrupts, events
    /// are noticed only here.
    pub fn poll(&mut self, now: Instant) -> Instant {
        for _ in 0..STEPS_PER_POLL {
            let next = match self.phase {
                Phase::Resetting { step, then_start } => self.reset(step, then_start, now),
                Phase::Starting(step) => self.bring_up(step, now),
                Phase::Running | Phase::Draining => self.run(now),
                Phase::Stopping(step) => self.tear_down(step, now),
                Phase::Stopped => Ok(self.release_while_stopped()),
            };
            match next {
                Ok(Next::Now) => {}
                Ok(Next::At(later)) => return later,
                Err(error) => self.fail(error),
            }
        }
        now
    }

    /// Where the card stands.
    pub fn state(&self) -> State {
        match (self.phase, self.fault) {
            (
                Phase::Resetting {
                    then_start: true, ..
                }
                | Phase::Starting(_),
                _,
            ) => State::Starting,
            (Phase::Running, _) => State::Running,
            (Phase::Stopped, None) => State::Stopped,
            (Phase::Stopped, Some(fault)) => State::Failed(fault),
            _ => State::Stopping,
        }
    }

    /// What made the card fail, from the moment it did until it is restarted.
    pub fn fault(&self) -> Option<Error> {
        self.fault
    }

    /// The card's identity and limits.
    pub fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    /// The oldest event that [`poll`](Self::poll) has found and nobody has collected.
    pub fn next_event(&mut self) -> Option<Event> {
        let tables = &mut self.tables;
        tables.backlog.pop().or_else(|| tables.queues.next_event())
    }

    /// The outcome of an operation, if [`poll`](Self::poll) has brought it to an end.
    pub fn check<T>(&mut self, pending: &mut Pending<T>) -> Poll<Result<T, Error>> {
        pending.check(&mut self.tables.commands)
    }

    /// Polls until an operation ends. Each command gets ten seconds before the card is reset.
    pub fn wait<T>(&mut self, mut pending: Pending<T>) -> Result<T, Error> {
        self.poll_until(|device| device.check(&mut pending))
    }

    /// Polls until the card is running, or has been stopped again after a failure.
    #[doc(hidden)]
    pub fn wait_until_running(&mut self) -> Result<(), Error> {
        self.poll_until(|device| match device.state() {
            State::Starting | State::Stopping => Poll::Pending,
            _ => Poll::Ready(device.ensure_running()),
        })
    }

    /// Polls until there is an event, or `timeout` has passed. A card that has stopped has no
    /// more to come, which is an error.
    pub fn wait_for_event(&mut self, timeout: Duration) -> Result<Option<Event>, Error> {
        let deadline = self.now() + timeout;
        loop {
            let now = self.now();
            let next = self.poll(now);
            match self.next_event() {
                None if self.phase == Phase::Stopped => {
                    return self.ensure_running().map(|()| None);
                }
                None if now < deadline => self.sleep(next.min(deadline))?,
                event => return Ok(event),
            }
        }
    }

    /// Gives the CPU away until `until` at the latest. With [`Profile::interrupts`] it sleeps
    /// until the card raises an event; without, it returns within about a millisecond.
    pub fn sleep(&mut self, until: Instant) -> Result<(), Error> {
        if self.profile.interrupts && self.phase == Phase::Running {
            self.platform.wait_for_interrupt(until)?;
        } else {
            self.platform.pause(until);
        }
        Ok(())
    }

    fn poll_until<T>(&mut self, mut done: impl FnMut(&mut Self) -> Poll<T>) -> T {
        loop {
            let next = self.poll(self.now());
            if let Poll::Ready(value) = done(self) {
                return value;
            }
            self.platform.pause(next);
        }
    }

    /// Starts to shut the card down. Commands already queued still run, and whatever the card
    /// then holds is taken from it. Poll until the [`state`](Self::state) is final.
    ///
    /// If the card has failed and could not be reset, this tries again, to get its memory back.
    pub fn begin_shutdown(&mut self) {
        match self.phase {
            Phase::Running => {
                self.tables.groups.orphan(None);
                self.phase = Phase::Draining;
            }
            Phase::Resetting { step, .. } => {
                let then_start = false;
                self.phase = Phase::Resetting { step, then_start };
            }
            Phase::Starting(_) => self.phase = Phase::ABORT,
            Phase::Stopped if self.card_is_live => self.phase = Phase::RECLAIM,
            Phase::Draining | Phase::Stopping(_) | Phase::Stopped => {}
        }
    }

    /// Shuts the card down and waits for that. The error is the fault, if the card had one.
    pub fn shutdown(&mut self) -> Result<(), Error> {
        self.begin_shutdown();
        self.poll_until(|device| match device.phase {
            Phase::Stopped => Poll::Ready(device.fault.map_or(Ok(()), Err)),
            _ => Poll::Pending,
        })
    }

    /// Starts a card that has stopped or failed again, from its reset on.
    ///
    /// The card forgets every queue and region. Their handles must be dropped to free their places
    /// in its tables; plain buffers and protection domains stay good. A [`Pending`] from before that
    /// has not been checked ends in [`Error::Stale`].
    pub fn restart(&mut self) -> Result<(), Error> {
        if self.phase != Phase::Stopped {
            return Err(Error::Invalid("only a stopped card can be restarted"));
        }
        self.tables.commands.discard_outcomes();
        self.fault = None;
        self.phase = Phase::FIRST;
        self.restarts = self.restarts.wrapping_add(1);
        Ok(())
    }

    /// How often it has been restarted.
    #[doc(hidden)]
    pub fn restarts(&self) -> u32 {
        self.restarts
    }

    /// Shuts the card down if need be, waits for that, and hands the platform back.
    ///
    /// Drop buffers and queue sets first: with the platform gone, they have nowhere to return
    /// their DMA memory to.
    pub fn into_platform(mut self) -> P {
        self.dismantle();
        self.platform_taken = true;
        // SAFETY: the flag keeps `drop`, which is all that follows, away from the platform.
        unsafe { ManuallyDrop::take(&mut self.platform) }
    }

    /// The platform.
    pub fn platform(&self) -> &P {
        &self.platform
    }

    /// The platform's memory for tables.
    #[doc(hidden)]
    pub fn table_memory(&mut self) -> &mut dyn bareverbs_hal::TableMemory {
        &mut *self.platform
    }

    /// Fills `bytes` from the platform's source of entropy.
    #[doc(hidden)]
    pub fn fill_entropy(&mut self, bytes: &mut [u8]) -> Result<(), Error> {
        Ok(self.platform.fill_entropy(bytes)?)
    }

    /// The platform's clock.
    pub fn now(&self) -> Instant {
        self.platform.now()
    }
}

impl<P: Platform> Drop for Device<P> {
    fn drop(&mut self) {
        if !self.platform_taken {
            self.dismantle();
            // SAFETY: it has not been taken, and nothing uses it after this.
            let platform = unsafe { ManuallyDrop::take(&mut self.platform) };
            if !self.card_is_live && self.resources > 0 {
                // SAFETY: it is this device's, and the home is closed below.
                unsafe { self.home.bequeath(platform) }
            }
        }
        if !self.card_is_live {
            // SAFETY: the card has stopped, and this is its device's last act.
            unsafe { self.home.close() }
        }
    }
}

impl<P: Platform> fmt::Debug for Device<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device")
            .field("model", &self.capabilities.model)
            .field("state", &self.state())
            .finish_non_exhaustive()
    }
}
