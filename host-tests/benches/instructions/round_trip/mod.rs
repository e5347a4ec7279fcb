//! One side's work for a 64-byte message each way, through each of the transport's interfaces.
//!
//! Both sides of a [`Pair`] send at once, and then take [`TURNS`] turns between them. A turn finds
//! the completions of its own last message and of the peer's, and sends the peer's back. It is a
//! function named `measured_{key}`, so that callgrind counts it. Only futures care which of the two
//! completions comes first, so they are also counted with one message that goes back and forth.

mod asynch;
mod channel;
mod connection;

use std::time::Duration;

use anyhow::{Context, Result};
use bareverbs::{Address, Config, ConnectionId, Incoming, Listener, Node, PortNumber};
use bareverbs_hal::Instant;
use bareverbs_host_tests::bench::Harness;
use bareverbs_sim::Simulation;

use crate::host::{self, Host, Relay};
use crate::instructions::TURNS;

/// Runs the turns of one interface, and checks what has arrived.
type Work = fn(Pair) -> Result<()>;

/// Each figure's key, and its work.
pub(crate) const ROWS: &[(&str, Work)] = &[
    ("round_trip", connection::run),
    ("round_trip_channel", channel::run),
    ("round_trip_async", asynch::in_turn),
    ("round_trip_async_crossing", asynch::crossing),
];

// After so many, each message is where it first arrived.
const _: () = assert!(TURNS.is_multiple_of(4));
const MESSAGES: [[u8; 64]; 2] = [[0x5a; 64], [0xc3; 64]];
const PORT: u16 = 7471;
/// Virtual time, in which a message arrives and is acknowledged.
const FLIGHT: Duration = Duration::from_micros(50);
const PATIENCE: Duration = Duration::from_secs(60);

/// A client and a server, with active ports.
pub(crate) struct Pair {
    nodes: [Node<Host>; 2],
    listener: Listener,
    wire: Wire,
}

/// What lies between the nodes.
struct Wire {
    relay: Relay,
    sim: Simulation,
}

impl Wire {
    /// Carries what has been posted to its completion, and gives the time.
    fn deliver(&mut self) -> Instant {
        self.relay.before_waiting();
        self.sim.run_for(FLIGHT);
        self.sim.now()
    }
}

impl Pair {
    pub(crate) fn new() -> Result<Self> {
        let (sim, relay, [client, server]) = host::hosts();
        let client = Node::start(client, &Config::new().subnet_manager(false))?;
        let mut server = Node::start(server, &Config::new().subnet_manager(true))?;
        let mut pair = Self {
            listener: server.listen(format!("gid:{PORT}").parse()?)?,
            nodes: [client, server],
            wire: Wire { relay, sim },
        };
        pair.until(|nodes| Ok(nodes.iter().try_for_each(|it| it.active_port().map(drop))))?;
        Ok(pair)
    }

    /// Polls both nodes until `done` gives a value.
    fn until<T>(
        &mut self,
        mut done: impl FnMut(&mut [Node<Host>; 2]) -> Result<Option<T>>,
    ) -> Result<T> {
        let Wire { relay, sim } = &mut self.wire;
        let outcome = sim.run_until(PATIENCE, |now| {
            self.nodes.iter_mut().for_each(|node| _ = node.poll(now));
            relay.before_waiting();
            done(&mut self.nodes).transpose()
        });
        outcome.context("the nodes did not get there")?
    }

    fn address(&self) -> Result<Address> {
        Ok(Address::gid(self.nodes[1].port(PortNumber::One)?.gid, PORT))
    }

    fn request(&mut self) -> Result<Incoming> {
        let listener = self.listener;
        self.until(|[_, server]| Ok(server.next_request(listener)?))
    }

    /// Polls until both ends are connected, and the nodes have nothing left to do.
    fn settle(&mut self, ends: [ConnectionId; 2]) -> Result<()> {
        let end = self.wire.sim.now() + Duration::from_millis(10);
        self.until(|nodes| Ok((nodes[0].now() > end).then_some(())))?;
        for (node, id) in self.nodes.iter().zip(ends) {
            node.agreed(id)?;
        }
        Ok(())
    }

    /// Has each side take its share of the turns.
    fn take_turns(
        &mut self,
        mut turn: impl FnMut(usize, &mut Node<Host>, Instant) -> Result<()>,
    ) -> Result<()> {
        for _ in 0..TURNS / 2 {
            let now = self.wire.deliver();
            for (side, node) in self.nodes.iter_mut().enumerate() {
                turn(side, node, now)?;
            }
        }
        self.wire.deliver();
        Ok(())
    }

    /// Stops both nodes. A drop would wait for doorbells that nobody relays.
    fn shut_down(mut self) -> Result<()> {
        self.nodes.iter_mut().for_each(Node::begin_shutdown);
        let is_stopped = |node: &Node<_>| node.state() == bareverbs::NodeState::Stopped;
        self.until(|nodes| Ok(nodes.iter().all(is_stopped).then_some(())))
    }
}
