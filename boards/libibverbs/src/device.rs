//! The process's one card. Every call but those of the data path takes its lock.

use core::ops::{Deref, DerefMut};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use core::task::Poll;
use core::time::Duration;

use bareverbs::driver::LinkLayer;
use bareverbs::{
    Config, DeviceError, Event, Instant, IpAddress, Node, NodeState, Pending, PortNumber,
    PortState, driver,
};

use crate::abi::EIO;
use crate::card::Card;
use crate::error::{Result, ensure};
use crate::{cm, sys, verbs};

/// How soon a call that waits looks again.
const LOOK_AGAIN: Duration = Duration::from_micros(100);

/// Programs expect a port that was brought up long ago.
const PORT_PATIENCE: Duration = Duration::from_secs(15);

/// The tables that a card has in a process.
#[cfg(target_os = "linux")]
pub(crate) const PROFILE: driver::Profile = driver::Profile::new()
    .queue_pairs(8000)
    .completion_queues(8000)
    .shared_receive_queues(960)
    .protection_domains(4000)
    .xrc_domains(64)
    .memory_keys(32_000)
    .multicast_attachments(256)
    .translation_entries(2_000_000);

pub(crate) struct Device {
    pub(crate) core: sys::Mutex<Core>,
    pub(crate) host: sys::Host,
    /// This is a child of the process that opened it.
    pub(crate) is_inherited: AtomicBool,
}

/// What the device's lock guards.
pub(crate) struct Core {
    pub(crate) node: Node<Card>,
    pub(crate) verbs: verbs::State,
    pub(crate) cm: cm::State,
}

// SAFETY: its pointers lead to objects that any thread may use.
unsafe impl Send for Core {}

impl Device {
    /// The process's device, which is started on first use.
    pub(crate) fn get() -> Result<&'static Self> {
        sys::device()
    }

    /// Starts the card, and waits until it runs and for a while until `port` has its `addresses`.
    pub(crate) fn start(
        card: Card,
        config: &Config,
        port: PortNumber,
        addresses: &[IpAddress],
    ) -> Result<Core> {
        let mut node = Node::start(card, config)?;
        node.wait_for(Duration::MAX, "the card to start", |node| {
            Ok((node.state() == NodeState::Running).then_some(()))
        })?;
        (addresses.iter()).try_for_each(|&address| node.add_address(address))?;
        let is_up = node.wait_for(PORT_PATIENCE, "the port", |node| {
            let is_active = node.port(port)?.state == PortState::Active;
            let has_ip =
                node.port(port)?.link_layer == LinkLayer::Ethernet || !addresses.is_empty();
            Ok((is_active && (!has_ip || node.ip_ready(port)?)).then_some(()))
        });
        if let Err(error) = is_up {
            let state = node.port(port)?.state;
            log::warn!("port {port} is not ready ({state}): {error}");
        }
        let (verbs, cm) = Default::default();
        let mut core = Core { node, verbs, cm };
        // What led to this is no news to the program.
        core.progress();
        Ok(core)
    }

    pub(crate) fn new(core: Core, host: sys::Host) -> Self {
        Self {
            core: sys::Mutex::new(core),
            host,
            is_inherited: AtomicBool::new(false),
        }
    }

    #[inline]
    pub(crate) fn ensure_own(&self) -> Result<()> {
        let why = "the device was opened before a fork, and belongs to the parent";
        ensure(!self.is_inherited.load(Relaxed), EIO, why)
    }

    /// Takes the lock. When it is let go, the node is polled for what has been begun.
    pub(crate) fn lock(&self) -> Result<Locked<'_>> {
        self.ensure_own()?;
        Ok(Locked {
            core: self.core.lock(),
            _wake: Wake(&self.host),
        })
    }

    /// Waits for the fabric, which may take seconds, and leaves the lock free between looks.
    pub(crate) fn wait_until<T>(
        &self,
        mut look: impl FnMut(&mut Core) -> Poll<Result<T>>,
    ) -> Result<T> {
        loop {
            let mut core = self.lock()?;
            if let Poll::Ready(outcome) = look(&mut core) {
                return outcome;
            }
            core.progress();
            drop(core);
            sys::pause(LOOK_AGAIN);
        }
    }
}

impl Core {
    /// Polls the node and both libraries, and says when to do so again.
    pub(crate) fn progress(&mut self) -> Instant {
        let next = self.poll_node();
        cm::progress(self, next)
    }

    fn poll_node(&mut self) -> Instant {
        let next = self.node.poll(self.node.now());
        while let Some(event) = self.node.next_event() {
            match event {
                Event::Device(event) => self.verbs.deliver(event),
                Event::AddressConflict(address) => {
                    log::warn!("another host has the address {}", address.ip());
                }
                _ => {}
            }
        }
        next
    }

    /// Polls the node alone until `done` gives a value, which the firmware must be about to bring.
    fn poll_until<T>(&mut self, mut done: impl FnMut(&mut Node<Card>) -> Option<T>) -> T {
        loop {
            let next = self.poll_node();
            if let Some(value) = done(&mut self.node) {
                return value;
            }
            let left = next.since(self.node.now());
            sys::pause(left.min(LOOK_AGAIN));
        }
    }

    /// Makes a call of the driver, once more if what has been dropped or queued was in its way.
    pub(crate) fn attempt<T>(
        &mut self,
        mut call: impl FnMut(&mut driver::Device<Card>) -> core::result::Result<T, DeviceError>,
    ) -> Result<T> {
        match call(self.node.device_mut()) {
            Err(DeviceError::Busy | DeviceError::Exhausted { .. }) => {
                self.settle();
                Ok(call(self.node.device_mut())?)
            }
            outcome => Ok(outcome?),
        }
    }

    /// Waits until the firmware has done all that is queued.
    pub(crate) fn settle(&mut self) {
        self.poll_until(|node| (!node.device_mut().has_commands()).then_some(()));
    }

    /// Waits for an operation of the firmware.
    pub(crate) fn wait<T>(&mut self, mut pending: Pending<T>) -> Result<T> {
        Ok(self.poll_until(|node| node.check(&mut pending).transpose())?)
    }

    /// Begins an operation of the firmware, and waits for it.
    pub(crate) fn run<T>(
        &mut self,
        begin: impl FnMut(&mut driver::Device<Card>) -> core::result::Result<Pending<T>, DeviceError>,
    ) -> Result<T> {
        let pending = self.attempt(begin)?;
        self.wait(pending)
    }
}

pub(crate) struct Locked<'a> {
    core: sys::MutexGuard<'a, Core>,
    /// Dropped second, so that whoever is woken finds the lock free.
    _wake: Wake<'a>,
}

struct Wake<'a>(&'a sys::Host);

impl Drop for Wake<'_> {
    fn drop(&mut self) {
        self.0.wake();
    }
}

impl Deref for Locked<'_> {
    type Target = Core;

    fn deref(&self) -> &Core {
        &self.core
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Core {
        &mut self.core
    }
}
