//! Many connections between two nodes, each node's on one queue set.

use std::alloc::Layout;
use std::hint::black_box;
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::Duration;

use bareverbs::driver::queue::SetOptions;
use bareverbs::{
    Address, Buffer, Config, ConnectionId, Event, Listener, Node, NodeState, Options, PortNumber,
    PortState, QueueSet, Request,
};
use bareverbs_hal::{
    BarIndex, BarUse, CoherentBus, DmaBlock, DmaKind, Error, Instant, Notifier, Platform,
    TableBlock, TableMemory,
};
use bareverbs_sim::wire::Frame;
use bareverbs_sim::{
    Cable, CardType, Direction, Fault, Host, Model, SimBar, SimCard, SimPlatform, Simulation,
};

/// In virtual time.
const LIMIT: Duration = Duration::from_secs(600);
/// Connections that are being made, used or closed at once.
const AT_ONCE: usize = 32;
/// Management datagrams that fill a node's queue.
const FLOOD: usize = 256;
const MESSAGE: usize = 64;
const PORT: u16 = 7471;

/// Every call into the stack goes through here, where a profiler can find it.
#[inline(never)]
fn metered(calls: &mut dyn FnMut()) {
    calls();
    black_box(());
}

/// A simulated host on which a store to a ring is one instruction, as on a real one.
struct PlainHost(SimPlatform);

// SAFETY: forwarded.
unsafe impl TableMemory for PlainHost {
    fn allocate_table(&mut self, layout: Layout) -> Result<TableBlock, Error> {
        self.0.allocate_table(layout)
    }
}

// SAFETY: memory comes from the simulator, whose coherent host needs no syncing.
unsafe impl Platform for PlainHost {
    type Bar = SimBar;
    type Bus = CoherentBus;
    const INTERRUPTS: bool = true;

    crate::forward_platform!();
    crate::forward_platform! {
        fn map_bar(bar: BarIndex, offset: u64, len: usize, purpose: BarUse) -> Result<SimBar, Error>;
        fn allocate(layout: Layout, kind: DmaKind) -> Result<DmaBlock, Error>;
        fn notifier(vector: u16) -> Result<Notifier, Error>;
        fn enable_msix(vectors: u16) -> Result<u16, Error>;
        fn disable_msix();
    }

    fn bus(&self) -> CoherentBus {
        CoherentBus
    }
}

struct Side {
    node: Node<PlainHost>,
    queues: QueueSet<PlainHost>,
    /// By index.
    connections: Vec<ConnectionId>,
    buffers: Vec<Buffer>,
    connected: usize,
    closed: usize,
}

impl Side {
    fn new(mut node: Node<PlainHost>, count: usize) -> Self {
        let set = SetOptions::for_qps(count as u32, &options().queue_pair());
        let queues = node.device_mut().create_queue_set(&set).unwrap();
        let buffers = node
            .buffer(AT_ONCE * MESSAGE)
            .unwrap()
            .into_chunks(MESSAGE)
            .unwrap();
        Self {
            queues: node.wait(queues).unwrap(),
            node,
            connections: Vec::with_capacity(count),
            buffers: buffers.collect(),
            connected: 0,
            closed: 0,
        }
    }

    fn open(&mut self) -> ConnectionId {
        let id = self.node.open_on(&mut self.queues, &options()).unwrap();
        self.connections.push(id);
        id
    }

    fn count_events(&mut self) {
        while let Some(event) = self.node.next_event() {
            self.connected += usize::from(matches!(event, Event::Connected(_)));
            self.closed += usize::from(matches!(event, Event::Closed(..)));
        }
    }
}

fn options() -> Options {
    Options::new().send_depth(2).receive_depth(2)
}

/// A client and a server. Each step checks its outcome, and panics if that is wrong.
pub struct Crowd {
    sides: [Side; 2],
    listener: Listener,
    count: usize,
    settled_at: Instant,
    /// The client's card and the server's.
    pub cards: [SimCard; 2],
    /// The cable between them.
    pub cable: Cable,
    sim: Simulation,
}

impl Crowd {
    /// Starts both nodes, with room for `count` connections.
    pub fn new(count: usize) -> Self {
        Self::with(count, |model| model)
    }

    /// Like [`new`](Self::new), with cards that `model` has changed.
    pub fn with(count: usize, model: fn(Model) -> Model) -> Self {
        let sim = Simulation::new(1);
        let host = || Host::default().without_store_checks();
        let cards =
            [(); 2].map(|()| sim.add_card_with(model(sim.next_model(CardType::ConnectX3)), host()));
        let cable = sim.connect(&cards[0], &cards[1]);
        let config = Config::for_connections(count as u32);
        let mut nodes = [0, 1].map(|side| {
            Node::start(
                PlainHost(cards[side].platform()),
                &config.subnet_manager(side == 1),
            )
            .unwrap()
        });
        let listener = nodes[1]
            .listen(format!("gid:{PORT}").parse().unwrap())
            .unwrap();
        let is_active = |node: &Node<_>| {
            node.port(PortNumber::One)
                .is_ok_and(|port| port.state == PortState::Active)
        };
        let active = sim.run_until(LIMIT, |now| {
            nodes.iter_mut().for_each(|node| _ = node.poll(now));
            nodes.iter().all(is_active).then_some(())
        });
        assert!(active.is_some());
        let mut crowd = Self {
            sides: nodes.map(|node| Side::new(node, count)),
            listener,
            count,
            settled_at: Instant::ZERO,
            cards,
            cable,
            sim,
        };
        crowd.rest(Duration::from_millis(100));
        crowd
    }

    /// Gives each node an IP address, and waits until both can use theirs.
    pub fn add_addresses(&mut self) {
        for (side, address) in self.sides.iter_mut().zip(["10.0.0.1/24", "10.0.0.2/24"]) {
            side.node.add_address(address.parse().unwrap()).unwrap();
        }
        let is_ready = |side: &Side| side.node.ip_ready(PortNumber::One).unwrap();
        self.run(|sides| sides.iter().all(is_ready));
    }

    /// Polls until the client has nothing to do at once, not even a keep-alive check.
    pub fn settle(&mut self) {
        let (deadline, [client, server]) =
            (self.sim.now() + Duration::from_secs(1), &mut self.sides);
        loop {
            let now = self.sim.now();
            assert!(now < deadline, "the client never rests");
            let next = client.node.poll(now);
            assert!(client.queues.poll().is_none());
            if next > now && !client.node.device_mut().has_commands() {
                self.settled_at = now;
                return;
            }
            self.sim.step(next.min(server.node.poll(now)));
        }
    }

    /// Polls both nodes for `time`.
    pub fn rest(&mut self, time: Duration) {
        let end = self.sim.now() + time;
        self.run(|[client, _]| client.node.now() > end);
    }

    /// Shuts the client down, and says how many of its peers have heard a second later.
    pub fn shut_down(&mut self) -> usize {
        self.sides[0].node.begin_shutdown();
        self.run(|[client, _]| client.node.state() == NodeState::Stopped);
        self.rest(Duration::from_secs(1));
        self.sides[1].closed
    }

    fn run(&mut self, mut done: impl FnMut(&mut [Side; 2]) -> bool) {
        let deadline = self.sim.now() + LIMIT;
        let mut finished = false;
        while !finished {
            let (now, mut next) = (self.sim.now(), deadline);
            assert!(now < deadline, "the step did not end");
            metered(&mut || {
                finished = done(&mut self.sides);
                for side in &mut self.sides {
                    next = next.min(side.node.poll(now));
                    side.count_events();
                }
            });
            self.sim.step(next.min(now + Duration::from_millis(1)));
        }
    }

    /// Makes every connection.
    pub fn connect(&mut self) {
        let (count, listener) = (self.count, self.listener);
        let address = Address::gid(self.sides[1].node.port(PortNumber::One).unwrap().gid, PORT);
        self.run(|[client, server]| {
            while client.connections.len() < count.min(server.connected + AT_ONCE) {
                let id = client.open();
                client.node.connect(id, address, b"").unwrap();
            }
            if let Some(request) = server.node.next_request(listener).as_ref().unwrap() {
                let id = server.open();
                server.node.accept(request, id, b"").unwrap();
            }
            assert_eq!(client.closed + server.closed, 0);
            client.connected + server.connected == 2 * count
        });
    }

    /// Sends one message on each connection, and says how many completions there were.
    pub fn exchange(&mut self) -> usize {
        let [client, server] = &mut self.sides;
        for (near, far) in client
            .connections
            .chunks(AT_ONCE)
            .zip(server.connections.chunks(AT_ONCE))
        {
            metered(&mut || {
                for (near, far) in near.iter().zip(far) {
                    server
                        .queues
                        .receive(far.qp(), 0, server.buffers.pop().unwrap())
                        .unwrap();
                    client
                        .queues
                        .post(near.qp(), Request::send(&near.index().to_le_bytes()))
                        .unwrap();
                }
            });
            self.sim.run_for(Duration::from_millis(1));
            metered(&mut || {
                let sent = client
                    .queues
                    .poll_each(AT_ONCE, |done| done.status().unwrap());
                let received = server.queues.poll_each(AT_ONCE, |done| {
                    let (index, buffer) = (done.tag() as usize, done.into_buffer().unwrap());
                    assert_eq!(*buffer, index.to_le_bytes());
                    server.buffers.push(buffer);
                });
                assert_eq!([sent, received], [near.len(); 2]);
            });
        }
        2 * self.count
    }

    /// Polls the client's node and queue set `times` times, at the time when it [settled](Self::settle).
    pub fn idle(&mut self, times: usize) {
        let (now, [client, _]) = (self.settled_at, &mut self.sides);
        metered(&mut || {
            for _ in 0..times {
                // Or the compiler would look only once.
                let client = black_box(&mut *client);
                client.node.poll(now);
                assert!(client.queues.poll().is_none());
            }
        });
    }

    /// Keeps the first frames that the client sends from now on.
    pub fn tap(&self) -> Receiver<Frame> {
        let (tap, frames) = sync_channel(2 * FLOOD);
        self.cable.drop_when(move |direction, frame| {
            if direction == Direction::Forward {
                _ = tap.try_send(frame.clone());
            }
            false
        });
        frames
    }

    /// Fills the server's queues while it is not polled, and calls `polled` after each poll that it
    /// then needs: first with `frames` once more, and then with requests to disconnect.
    pub fn flood(&mut self, frames: &Receiver<Frame>, mut polled: impl FnMut()) {
        let frames: Vec<_> = frames.try_iter().collect();
        // The first are for IP, whose queue they then fill too.
        for frame in (0..FLOOD)
            .flat_map(|_| frames.iter().take(4))
            .take(FLOOD / 2)
            .chain(&frames)
        {
            self.cable.inject(Direction::Forward, frame.clone());
        }
        self.sim.run_for(Duration::from_millis(5));
        self.poll_server(&mut polled, |server| {
            !server.node.device_mut().has_commands()
        });

        let [client, _] = &mut self.sides;
        for &id in client.connections.iter().take(FLOOD) {
            client.node.disconnect(id, b"").unwrap();
        }
        let end = self.sim.now() + Duration::from_millis(50);
        while let now = self.sim.now()
            && now < end
        {
            self.sim.step(client.node.poll(now).min(end));
        }
        self.poll_server(&mut polled, |server| server.closed >= AT_ONCE);
    }

    /// Crashes the server's firmware, and calls `polled` after each poll until all has ended.
    pub fn fail(&mut self, mut polled: impl FnMut()) {
        let count = self.count;
        self.cards[1].inject(Fault::FatalError);
        self.poll_server(&mut polled, |server| {
            server.closed == count && matches!(server.node.state(), NodeState::Failed(_))
        });
    }

    /// Polls only the server, when it asks, until it is `done` and has nothing to do at once.
    fn poll_server(&mut self, polled: &mut impl FnMut(), done: impl Fn(&mut Side) -> bool) {
        let (deadline, [_, server]) = (self.sim.now() + LIMIT, &mut self.sides);
        loop {
            let (now, mut next) = (self.sim.now(), deadline);
            assert!(now < deadline, "the step did not end");
            metered(&mut || next = server.node.poll(now));
            polled();
            server.count_events();
            if next > now && done(server) {
                return;
            }
            self.sim.run_for(next.since(now));
        }
    }

    /// Closes and destroys every connection.
    pub fn close(&mut self) {
        let (count, mut released) = (self.count, [0; 2]);
        self.run(|sides| {
            // The server destroys each once it has heard.
            let limits = [count.min(released[1] + AT_ONCE), sides[1].closed];
            for ((side, released), limit) in sides.iter_mut().zip(&mut released).zip(limits) {
                while *released < limit {
                    side.node.release(side.connections[*released]).unwrap();
                    *released += 1;
                }
                assert!(side.queues.poll().is_none());
            }
            sides.iter().all(|side| {
                side.node
                    .connection_state(side.connections[count - 1])
                    .is_err()
            })
        });
    }
}
