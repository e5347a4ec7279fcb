//! A card, joined to the protocols that make it a member of a fabric.
//!
//! | Job | Files |
//! |---|---|
//! | The program's calls | `connect`, `listen`, `peer`, `close`, `blocking`, `sleep` |
//! | What a poll does, and what it skips | `poll`, `alarm` |
//! | Starting and stopping | `lifecycle`, `footprint`, `card`, `recorder` |
//! | Each connection's record, and its next step | `slots`, `progress`, `commands`, `handshake` |
//! | Keep-alive, lingering, and a lost RTU | `watch`, `rtu` |
//! | Management datagrams | `mad`, `dispatch` |
//! | Ports and partitions | `port`, `pkeys`, `partitions` |
//! | Paths | `resolve`, `addressing` |
//! | IPoIB and RoCE | `network` |
//! | All this for queue pairs that the program owns | `verbs_cm` |

mod addressing;
mod alarm;
mod blocking;
mod card;
mod close;
mod commands;
mod connect;
mod dispatch;
mod footprint;
mod handshake;
mod lifecycle;
mod listen;
mod mad;
#[cfg(feature = "ip")]
mod network;
mod partitions;
mod peer;
mod pkeys;
mod poll;
mod port;
mod progress;
mod recorder;
mod resolve;
mod rtu;
mod sleep;
mod slots;
#[cfg(feature = "verbs-cm")]
pub mod verbs_cm;
mod watch;
mod worklist;

use core::fmt;
use core::sync::atomic::{AtomicU32, Ordering};

use bareverbs_hal::{Backlog, Instant, Platform, Table};
use bareverbs_mlx4::{Buffer, Device, Event as DeviceEvent, PortNumber, PortStatus, Refused};

use crate::cm::Cm;
use crate::random::Random;
use crate::{Config, Error, Event};
use card::Card;
use commands::QpCommands;
pub use connect::Agreed;
pub(crate) use handshake::Handshake;
use lifecycle::{Phase, Recovery};
pub use listen::Incoming;
use mad::MadLayer;
use port::Port;
use resolve::Resolver;
use rtu::RtuWatch;
use slots::Slots;
use watch::SendWatch;

/// One poll does at most this many of each kind of step, except that a host or path which cannot be
/// found is reported at once to all who wait for it.
const BUDGET: usize = 32;
/// Room for the device's events, beyond one for each connection's completion queue.
const SPARE_EVENTS: usize = 16;

/// The longest that a running [`Node`] may go without a [poll](Node::poll).
///
/// A subnet manager gives a port about 800 ms to answer, and then drops it from the fabric with
/// its connections. An answer takes several polls, so also keep to the time that each returns.
pub const POLL_INTERVAL: core::time::Duration = core::time::Duration::from_millis(100);

static NODES_STARTED: AtomicU32 = AtomicU32::new(0);

/// One card as a member of a fabric: its ports, listeners and connections.
///
/// A node works only while it is [polled](Self::poll), by the program or by one of the blocking
/// calls. Connections that are up move data without it, but a node that is left alone for longer
/// than [`POLL_INTERVAL`] may be dropped by its subnet manager, which cuts them.
///
/// Dropping a node [shuts it down](Self::shutdown), and waits for that. Connections and buffers may outlive it.
#[doc(alias("ibv_context", "rdma_event_channel"))]
pub struct Node<P: Platform> {
    /// Tells this node's listeners and requests from another's.
    serial: u32,
    phase: Phase,
    recovery: Recovery,
    mads: MadLayer<P>,
    ports: Table<Port>,
    #[cfg(feature = "ip")]
    network: network::Network<P>,
    cm: Cm,
    slots: Slots,
    commands: QpCommands,
    resolver: Resolver<P>,
    rtu: RtuWatch,
    watch: SendWatch,
    device_events: Backlog<DeviceEvent>,
    /// Something has happened since the program last found no event.
    may_have_events: bool,
    /// The program should have another turn before it sleeps: the last poll has changed what it can
    /// see, or it has taken an event, and may take one at a time.
    owes_turn: bool,
    /// The time of the last poll.
    now: Instant,
    /// Something has been done that the protocols may have to follow up. A call of the program's
    /// that gives them work sets this.
    poll_again: bool,
    /// Like that, but IP has nothing to do with it.
    has_connection_work: bool,
    /// Without either: when the protocols are next run, and the time that they last asked for.
    due: Instant,
    deadline: Instant,
    /// Last, so that the queues above are handed to it before it shuts down.
    device: Card<P>,
}

impl<P: Platform> Node<P> {
    /// Sets up the node's tables. The card is reset and started by the polls that follow.
    #[doc(alias = "ibv_open_device")]
    pub fn start(platform: P, config: &Config) -> Result<Self, Error> {
        Self::start_or(platform, config, |error, _| error)
    }

    /// Like [`start`](Self::start), but a refusal hands the platform back, for another try with a
    /// smaller configuration.
    pub fn try_start(platform: P, config: &Config) -> Result<Self, Refused<P, Error>> {
        Self::start_or(platform, config, |error, value| Refused { error, value })
    }

    /// Makes the caller's own kind of `Result`, since converting one would copy the node on the stack.
    // With `around` inlined, the stack holds one half-made node, and only during this call.
    #[inline(never)]
    fn start_or<E>(platform: P, config: &Config, refuse: fn(Error, P) -> E) -> Result<Self, E> {
        let mut card = match Device::start(platform, &config.profile) {
            Ok(device) => Card::new(device),
            Err(Refused { error, value }) => return Err(refuse(error.into(), value)),
        };
        Self::around(&mut card, config).map_err(|error| refuse(error, card.take_platform()))
    }

    /// Takes the card only if it succeeds.
    #[inline(always)]
    fn around(device: &mut Card<P>, config: &Config) -> Result<Self, Error> {
        let mut seed = [0; 16];
        device.fill_entropy(&mut seed)?;
        let mut random = Random::new(seed);
        let (now, memory) = (device.now(), device.table_memory());
        Ok(Self {
            serial: NODES_STARTED.fetch_add(1, Ordering::Relaxed),
            phase: Phase::Starting,
            recovery: Recovery::new(config.auto_restart),
            mads: MadLayer::new(memory, config)?,
            ports: port::make_ports(memory, config, &mut random)?,
            #[cfg(feature = "ip")]
            network: network::Network::new(memory, config)?,
            cm: Cm::new(memory, config.connections, config.listeners, random)?,
            slots: Slots::new(memory, config.connections)?,
            commands: QpCommands::new(memory, config.connections)?,
            resolver: Resolver::new(memory, config.connections)?,
            rtu: RtuWatch::new(memory, config.connections)?,
            watch: SendWatch::new(memory, config.connections)?,
            device_events: Backlog::new(memory, config.connections + SPARE_EVENTS)?,
            may_have_events: false,
            owes_turn: false,
            now,
            poll_again: false,
            has_connection_work: false,
            due: Instant::ZERO,
            deadline: Instant::ZERO,
            device: Card::new(device.take()),
        })
    }

    /// The oldest event that [`poll`](Self::poll) has found and nobody has collected.
    #[doc(alias("rdma_get_cm_event", "ibv_get_async_event"))]
    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        let event = (self.may_have_events || self.is_marked()).then(|| self.find_event())?;
        (self.may_have_events, self.owes_turn) = (event.is_some(), event.is_some());
        event
    }

    fn find_event(&mut self) -> Option<Event> {
        #[cfg(feature = "ip")]
        if let Some(event) = self.network.next_event() {
            return Some(event);
        }
        if let Some(event) = self.device_events.pop() {
            return Some(Event::Device(event.unwrap_or_else(DeviceEvent::Lost)));
        }
        self.slots
            .next_event()
            .or_else(|| self.next_request_event())
    }

    /// A port's state and addresses. This reads no register.
    #[doc(alias("ibv_query_port", "ibv_query_gid"))]
    pub fn port(&self, port: PortNumber) -> Result<&PortStatus, Error> {
        Ok(self.device.port(port)?)
    }

    /// `len` zeroed bytes that any connection of this node can send from and receive into.
    pub fn buffer(&mut self, len: usize) -> Result<Buffer, Error> {
        Ok(self.device.allocate(len)?)
    }

    /// The platform's clock.
    pub fn now(&self) -> Instant {
        self.device.now()
    }

    /// The card.
    pub fn device(&self) -> &Device<P> {
        &self.device
    }

    /// The card, for memory registration, shared queues and the other verbs.
    ///
    /// Wait with [`wait`](Self::wait), since the device's own waits leave the fabric unanswered. Do
    /// not start, stop or replace it, close its ports, collect its events, or change the state of a
    /// connection's queue pair: that is safe, but the node no longer knows where it stands.
    pub fn device_mut(&mut self) -> &mut Device<P> {
        &mut self.device
    }

    /// Shuts the card down if need be, waits for that, and hands the platform back.
    pub fn into_platform(mut self) -> P {
        // A card that has failed is stopped too.
        let _ = self.shutdown();
        let device = self.device.take();
        // What the node holds goes back to the platform first.
        drop(self);
        device.into_platform()
    }

    pub(crate) fn connection_limit(&self) -> usize {
        self.slots.capacity()
    }
}

impl<P: Platform> Drop for Node<P> {
    fn drop(&mut self) {
        if self.device.is_there() {
            // A program that wants the outcome calls this itself.
            let _ = self.shutdown();
        }
    }
}

impl<P: Platform> fmt::Debug for Node<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node")
            .field("state", &self.state())
            .finish_non_exhaustive()
    }
}
