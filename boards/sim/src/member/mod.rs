//! A fabric between processes. Each has its own card, and there is nobody else: no daemon to start,
//! and none whose death matters.

mod address;
mod directory;
mod fork;
mod manager;
mod options;
mod ring;
mod stream;
mod switch;
mod uplink;

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub use address::Peer;
pub use directory::PortClaim;
use directory::{Directory, Traits};
pub use options::MemberOptions;
use stream::{Greeting, LONGEST_STALL};
use switch::Switch;
use uplink::{Reporter, Uplink};
use zerocopy::FromZeros;

use crate::fabric::Capture;
use crate::profile::Feature;
use crate::rng::Rng;
use crate::wire::Frame;
use crate::{Host, SimCard, SimPlatform, Simulation, Violation};

/// A simulated card in this process, on a fabric that it shares with other processes.
///
/// The card works by itself, in real time. An InfiniBand port becomes active as soon as the driver
/// opens it, and the fabric answers its queries for paths and multicast groups.
pub struct Member {
    simulation: Simulation,
    card: SimCard,
    directory: Arc<Directory>,
    reporter: Reporter,
}

fn entropy() -> u64 {
    RandomState::new().hash_one(())
}

/// Says in an error what could not be done, and to which file.
fn failed(action: &str, path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{action} {path:?}: {error}"))
}

fn print(news: fmt::Arguments<'_>) {
    let line = format!("bareverbs: the simulated card {news}\n");
    _ = rustix::io::write(io::stderr().as_fd(), line.as_bytes());
}

impl Member {
    /// The prefix length of the network that holds every [`Peer::ipv4`].
    pub const IPV4_PREFIX: u8 = 16;
    /// The prefix length of the network that holds every [`Peer::ipv6`].
    pub const IPV6_PREFIX: u8 = 64;

    /// Makes a card with one port, and cables it to the fabric.
    pub fn join(options: &MemberOptions) -> io::Result<Self> {
        let fabric = (options.fabric.clone()).map_or_else(Self::private_fabric, Ok)?;
        let (directory, listener) = Directory::join(&fabric, options.link)
            .map_err(failed("cannot join the fabric", &fabric))?;
        let (own, directory) = (directory.own, Arc::new(directory));
        let shared = |path| Capture::share(path).map_err(failed("cannot capture to", path));
        let capture = options.pcap.as_deref().map(shared).transpose()?;
        let greeting = Greeting {
            version: Greeting::VERSION,
            loses_frames: (options.loss > 0.0).into(),
            lid: own.lid().into(),
            capture: capture.as_ref().map_or([0; 2], |it| it.1).map(Into::into),
            ..FromZeros::new_zeroed()
        };
        let switch = Switch::new(directory.clone(), listener, greeting)?;

        let simulation = Simulation::try_real_time(entropy())?;
        let model = own.model(options.card).with_link(options.link);
        let card = simulation.add_card_with(model, Host::default());
        directory.publish(Traits {
            lacks_roce_v2: (card.with(|card| !card.chip.profile.has(Feature::RoceV2))).into(),
            has_host_addresses: options.has_host_addresses.into(),
            ..FromZeros::new_zeroed()
        })?;
        let tap = simulation.add_tap(options.link);
        simulation.connect(&card, tap);
        let report = |violation: &Violation| print(format_args!("saw a rule broken: {violation}"));
        let reporter: Reporter = Arc::new(Mutex::new(Box::new(report)));
        simulation.attach(Uplink {
            own,
            arrival: Frame {
                layer: options.link,
                bytes: Vec::new(),
            },
            card: card.port(1).node,
            tap: tap.node,
            switch,
            loss: options.loss,
            rng: Rng::new(entropy()),
            capture: capture.map(|it| it.0),
            reporter: reporter.clone(),
            violations_reported: 0,
        });
        Ok(Self {
            simulation,
            card,
            directory,
            reporter,
        })
    }

    /// The folder of the default fabric, which is made if need be. Only this user can reach it.
    pub fn private_fabric() -> io::Result<PathBuf> {
        directory::private_fabric()
    }

    /// Empties the capture at `path` for a new run, unless another run is using it. This one is
    /// using it for as long as the file is open.
    pub fn begin_capture(path: &Path) -> io::Result<std::fs::File> {
        Capture::begin_sharing(path).map_err(failed("cannot capture to", path))
    }

    /// The platform to hand to the driver.
    pub fn platform(&self) -> SimPlatform {
        self.card.platform()
    }

    /// The card, to read its counters or to make it fail.
    pub fn card(&self) -> &SimCard {
        &self.card
    }

    /// Calls `report` for each rule that is broken, in place of printing a line on standard error.
    /// It must not use the card.
    pub fn on_violation(&self, report: impl FnMut(&Violation) + Send + 'static) {
        _ = self.reporter.lock().map(|mut it| *it = Box::new(report));
    }

    /// This member's addresses.
    pub fn address(&self) -> Peer {
        self.directory.own
    }

    /// The IPv4 address that is kept for this member.
    pub fn ipv4(&self) -> Ipv4Addr {
        self.address().ipv4()
    }

    /// The IPv6 address that is kept for this member.
    pub fn ipv6(&self) -> Ipv6Addr {
        self.address().ipv6()
    }

    /// The link-local GID of its port.
    pub fn gid(&self) -> Ipv6Addr {
        self.card.gid(1)
    }

    /// Takes `port` of one of rdma_cm's port spaces for the whole fabric, or any free port for 0.
    /// The error for one that is taken is [`io::ErrorKind::AddrInUse`].
    pub fn claim_port(&self, space: u16, port: u16) -> io::Result<PortClaim> {
        self.directory.claim_port(space, port)
    }

    /// The member that has claimed a port, which may be this one.
    pub fn find_port(&self, space: u16, port: u16) -> io::Result<Option<Peer>> {
        self.directory.find_port(space, port)
    }

    /// Whether a live process is this member. Its addresses go to another only after some 49,000
    /// more have joined.
    pub fn is_alive(&self, peer: Peer) -> io::Result<bool> {
        self.directory.is_alive(peer)
    }

    /// Fails if the card of `peer` would drop RoCE v2 packets in silence.
    pub fn ensure_roce_v2(&self, peer: Peer) -> io::Result<()> {
        if (self.directory.traits(peer)).is_none_or(|it| it.lacks_roce_v2 == 0) {
            return Ok(());
        }
        let ip = peer.ipv4();
        let why = format!("the card of {ip} has only RoCE v1, and this end speaks RoCE v2");
        let cure = "give both the same --link";
        Err(io::Error::new(
            io::ErrorKind::Unsupported,
            format!("{why}; {cure}"),
        ))
    }

    /// Whether `peer` joined with [`MemberOptions::has_host_addresses`].
    #[doc(hidden)]
    pub fn has_host_addresses(&self, peer: Peer) -> bool {
        (self.directory.traits(peer)).is_some_and(|it| it.has_host_addresses != 0)
    }

    /// For a program to call each time it finds a completion queue empty. Now and then that does
    /// the card's work, for which the card's own thread may find no CPU while programs spin. If it says
    /// so, the program is to look again.
    #[doc(hidden)]
    pub fn idle(&self) -> bool {
        self.card.idle()
    }

    /// Waits for peers whose slowness holds up the card, so that it can send its last before `exit`.
    /// Dropping the member does so too.
    pub fn flush(&self) {
        let deadline = Instant::now() + LONGEST_STALL;
        while self.card.with(|card| card.chip.cable_is_full) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl fmt::Debug for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Member").field(&self.address()).finish()
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.flush();
        // They have been reported, and are no reason to panic.
        self.simulation.take_violations();
    }
}
