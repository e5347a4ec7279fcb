//! Many connections between two nodes, each node's on one queue set.

use std::time::Duration;

use bareverbs::driver::queue::SetOptions;
use bareverbs::{
    Address, Buffer, Config, ConnectionId, Event, Listener, Node, NodeState, Options, PortNumber,
    PortState, QueueSet, Request,
};
use bareverbs_sim::{Cable, CardType, Host, Model, SimCard, SimPlatform, Simulation};

/// In virtual time.
const LIMIT: Duration = Duration::from_secs(600);
/// Connections that are being made, used or closed at once.
const AT_ONCE: usize = 32;
const MESSAGE: usize = 64;
const PORT: u16 = 7471;

/// Every call into the stack goes through here, where a profiler can find it.
#[inline(never)]
fn metered(calls: &mut dyn FnMut()) {
    calls();
    std::hint::black_box(());
}

struct Side {
    node: Node<SimPlatform>,
    queues: QueueSet<SimPlatform>,
    /// By index.
    connections: Vec<ConnectionId>,
    buffers: Vec<Buffer>,
    connected: usize,
    closed: usize,
}

impl Side {
    fn new(mut node: Node<SimPlatform>, count: usize) -> Self {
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
            Node::start(cards[side].platform(), &config.subnet_manager(side == 1)).unwrap()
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
            cards,
            cable,
            sim,
        };
        crowd.rest(Duration::from_millis(100));
        crowd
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
            if let Some(request) = server.node.next_request(listener).unwrap() {
                let id = server.open();
                server.node.accept(&request, id, b"").unwrap();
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

    /// Polls the client's node and queue set `times` times, with nothing to do.
    pub fn idle(&mut self, times: usize) {
        let (now, [client, _]) = (self.sim.now(), &mut self.sides);
        metered(&mut || {
            for _ in 0..times {
                client.node.poll(now);
                assert!(client.queues.poll().is_none());
            }
        });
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
