//! Both ends of ping against each other, and against peers that misbehave.

use std::time::Duration;

use bareverbs::{
    Address, Closed, Config, ConnectionState, Gid, Node, Options, PortNumber, PortState,
};
use bareverbs_apps::ping::{Client, DEFAULT_PORT, Error, Event, SIZES, Server};
use bareverbs_sim::{Cable, CardType, Faults, SimPlatform, Simulation};

type SimNode = Node<SimPlatform>;

const CLIENTS: usize = 2;

struct Bench {
    near: SimNode,
    far: SimNode,
    server: Server<SimPlatform, CLIENTS>,
    events: Vec<Event>,
    cable: Cable,
    sim: Simulation,
}

impl Bench {
    fn new() -> Self {
        let sim = Simulation::new(3);
        let [a, b] = [(); 2].map(|()| sim.add_card(CardType::ConnectX3));
        let config = Config::for_connections(8);
        let near = Node::start(a.platform(), &config.subnet_manager(true)).unwrap();
        let mut far = Node::start(b.platform(), &config).unwrap();
        let server = Server::listen_with(
            &mut far,
            Options::new(),
            Address::gid(Gid::UNSPECIFIED, DEFAULT_PORT),
        )
        .unwrap();
        let mut bench = Self {
            near,
            far,
            server,
            events: Vec::new(),
            cable: sim.connect(&a, &b),
            sim,
        };
        let active = |node: &SimNode| {
            node.port(PortNumber::One)
                .is_ok_and(|port| port.state == PortState::Active)
        };
        bench.until(|bench| (active(&bench.near) && active(&bench.far)).then_some(()));
        bench
    }

    fn until<T>(&mut self, mut done: impl FnMut(&mut Self) -> Option<T>) -> T {
        let deadline = self.sim.now() + Duration::from_secs(300);
        loop {
            let now = self.sim.now();
            assert!(now < deadline, "it did not happen in time");
            let next = self.near.poll(now).min(self.far.poll(now));
            self.events.extend(self.server.poll(&mut self.far));
            if let Some(value) = done(self) {
                return value;
            }
            self.sim.step(next.min(now + Duration::from_millis(100)));
        }
    }

    fn address(&self, port: u16) -> Address {
        Address::gid(self.far.port(PortNumber::One).unwrap().gid, port)
    }

    fn client(&mut self, size: usize) -> Result<Client<SimPlatform>, Error> {
        let address = self.address(DEFAULT_PORT);
        Client::connect(&mut self.near, PortNumber::One, address, size)
    }

    fn ping(&mut self, size: usize, count: u64) -> Client<SimPlatform> {
        let mut client = self.client(size).unwrap();
        for sequence in 0..count {
            assert_eq!(
                self.until(|bench| client.poll(&mut bench.near).unwrap())
                    .sequence,
                sequence
            );
        }
        client
    }

    /// How the server's current client ends.
    fn ending(&mut self) -> (u64, Option<Error>) {
        self.until(|bench| match bench.events.pop()? {
            Event::Finished { pings, error, .. } => Some((pings, error)),
            _ => None,
        })
    }
}

#[test]
fn one_client_after_another_is_answered_at_every_size_on_a_lossy_cable() {
    let mut bench = Bench::new();
    bench.cable.set_faults(Faults::none().loss(0.02));
    for size in [*SIZES.start(), 64, 4097, *SIZES.end()] {
        let client = bench.ping(size, 12);
        bench.near.disconnect(client.connection(), &[]).unwrap();
        assert_eq!(bench.ending(), (12, None));
    }
}

#[test]
fn a_size_that_rping_would_refuse_is_refused() {
    let mut bench = Bench::new();
    for size in [0, SIZES.start() - 1, SIZES.end() + 1] {
        assert_eq!(bench.client(size).err(), Some(Error::Size(size)));
    }
}

#[test]
fn a_port_that_nobody_serves_gives_the_rejection() {
    let mut bench = Bench::new();
    let address = bench.address(1);
    let mut client = Client::connect(&mut bench.near, PortNumber::One, address, 64).unwrap();
    let error = bench.until(|bench| client.poll(&mut bench.near).err());
    assert!(
        matches!(
            error,
            Error::Stack(bareverbs::Error::Closed(Closed::Rejected(_)))
        ),
        "{error}"
    );
}

#[test]
fn a_silent_client_holds_up_no_other_and_keeps_its_place_while_there_is_room() {
    let mut bench = Bench::new();
    let mut silent = bench.ping(64, 1);
    let start = bench.sim.now();
    let _second = bench.ping(64, 2);
    assert!(bench.sim.now().since(start) < Duration::from_secs(1));
    bench.until(|bench| (bench.sim.now().since(start) > Duration::from_secs(90)).then_some(()));
    assert_eq!(
        bench
            .until(|bench| silent.poll(&mut bench.near).unwrap())
            .sequence,
        1
    );
}

#[test]
fn a_full_server_gives_the_place_of_the_longest_idle_to_a_new_client() {
    let mut bench = Bench::new();
    let _idle = [bench.ping(64, 1), bench.ping(64, 2)];
    let start = bench.sim.now();
    let _third = bench.ping(64, 3);
    assert!(bench.sim.now().since(start) < Duration::from_secs(4));
    assert_eq!(bench.ending(), (1, Some(Error::Displaced)));
}

#[test]
fn a_client_that_talks_nonsense_does_not_keep_others_out() {
    let mut bench = Bench::new();
    for (message, error) in [
        (&b"hello"[..], Error::Protocol),
        (&[0x7f; 16], Error::Size(0x7f7f_7f7f)),
    ] {
        let (mut connection, address) = (
            bench.near.open(&Options::new()).unwrap(),
            bench.address(DEFAULT_PORT),
        );
        bench.near.connect(&connection, address, &[]).unwrap();
        bench.until(|bench| {
            (bench.near.connection_state(&connection) == Ok(ConnectionState::Connected))
                .then_some(())
        });
        connection.send(message).unwrap();
        assert_eq!(bench.ending(), (0, Some(error)));
    }
    bench.ping(64, 1);
}
