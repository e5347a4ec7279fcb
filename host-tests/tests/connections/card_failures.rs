//! Cards and platforms that fail under a node.

use std::time::Duration;

use bareverbs::{
    Closed, Config, ConnectionState, DeviceError, Error, Event, IpAddress, Node, NodeState,
    Options, PortNumber,
};
use bareverbs_sim::{Fault, LinkLayer, SimCard, Status};

use crate::pair::*;

fn fail_command(card: &SimCard, after: u64) {
    card.with(|card| {
        card.inject(Fault::CommandFails {
            opcode: None,
            after,
            status: Status::INTERNAL_ERROR,
        })
    });
}

/// Opens and connects both ends, or gives the first reason why not.
fn attempt(pair: &mut Pair) -> Result<(Connection, Connection), Error> {
    let (client, server) = (
        pair.client.open(&Options::new())?,
        pair.server.open(&Options::new())?,
    );
    pair.client.connect(&client, pair.address(), b"")?;
    let outcome = pair.until(|pair| {
        if let Some(request) = pair.server.next_request(pair.listener).unwrap()
            && let Err(error) = pair.server.accept(&request, &server, b"")
        {
            pair.server.reject(&request, b"").unwrap();
            return Some(Err(error));
        }
        match (
            pair.client.connection_state(&client).unwrap(),
            pair.server.connection_state(&server).unwrap(),
        ) {
            (ConnectionState::Connected, ConnectionState::Connected) => Some(Ok(())),
            (ConnectionState::Closed(reason @ Closed::Device(_)), _)
            | (_, ConnectionState::Closed(reason @ Closed::Device(_))) => Some(Err(reason.into())),
            _ => None,
        }
    });
    outcome.map(|()| (client, server))
}

/// Fails the `nth` step on either side for each `nth` in turn, and says how many steps there were.
fn fail_in_turn(fail: impl Fn(&SimCard, u64), check: impl Fn(Error)) -> u64 {
    let counts = [true, false].map(|on_client| {
        let mut pair = Pair::active(1, Config::minimal());
        pair.run_for(Duration::from_millis(100));
        let card = if on_client {
            &pair.client_card
        } else {
            &pair.server_card
        }
        .clone();
        let idle = card.memory_in_use();
        let mut nth = 0;
        loop {
            fail(&card, nth);
            match attempt(&mut pair) {
                Err(error) => check(error),
                Ok((mut client, mut server)) => {
                    fail(&card, u64::MAX - 1);
                    pair.transfer(&mut client, &mut server, 100);
                    return nth;
                }
            }
            pair.run_for(Duration::from_millis(50));
            assert_eq!(card.memory_in_use(), idle, "step {nth}");
            nth += 1;
        }
    });
    assert_eq!(counts[0], counts[1]);
    counts[0]
}

#[test]
fn each_command_of_a_connection_can_fail_and_there_are_no_more_than_linux_needs() {
    let fail = |card: &SimCard, nth| {
        card.with(|card| card.clear_faults());
        fail_command(card, nth);
    };
    let commands = fail_in_turn(fail, |error| {
        assert!(
            matches!(
                error,
                Error::Closed(Closed::Device(DeviceError::Command { .. }))
            ),
            "{error}"
        );
    });
    // SW2HW_CQ, RST2INIT, INIT2RTR and RTR2RTS.
    assert_eq!(commands, 4);
}

#[test]
fn a_connection_that_the_card_refuses_to_make_says_why_although_it_is_polled_first() {
    let mut pair = Pair::new();
    pair.run_for(Duration::from_millis(100));
    // The completion queue, then the queue pair.
    for (after, hangs_up) in [(0, false), (1, false), (1, true)] {
        fail_command(&pair.client_card, after);
        let mut client = pair.client.open(&Options::new()).unwrap();
        client.receive(pair.client.buffer(100).unwrap()).unwrap();
        if hangs_up {
            pair.client.disconnect(&client, b"").unwrap();
        }
        pair.completion(&mut client).into_buffer().unwrap();
        assert!(client.poll().is_none());
        pair.run_for(Duration::from_millis(10));
        let reason = pair.client_closed(&client);
        match reason {
            Closed::Device(DeviceError::Command { .. }) => assert!(!hangs_up),
            _ => assert_eq!((reason, hangs_up), (Closed::Here, true)),
        }
        let ending = Event::Closed(client.id(), reason);
        assert_eq!(events(&mut pair.client), [ending]);
    }
}

#[test]
fn each_allocation_of_a_connection_can_fail() {
    let allocations = fail_in_turn(
        |card, nth| card.fail_allocation((nth + 1).min(1 << 40)),
        |error| {
            assert!(
                matches!(error, Error::Device(DeviceError::Platform(_))),
                "{error}"
            );
        },
    );
    println!("{allocations} allocations");
    assert!(allocations > 2);
}

#[test]
fn each_allocation_and_command_of_a_start_can_fail() {
    let sim = bareverbs_sim::Simulation::new(1);
    let start = |card: &SimCard| {
        let mut node = Node::start(card.platform(), &Config::minimal().subnet_manager(true))?;
        node.wait_for(LIMIT, "the start", |node| {
            Ok((node.state() == NodeState::Running).then_some(()))
        })?;
        card.with(|card| card.clear_faults());
        Ok::<_, Error>((card.allocations(), card.counters().commands))
    };
    let new_card = || sim.add_card(bareverbs_sim::CardType::ConnectX3);
    let card = new_card();
    let (allocations, commands) = start(&card).unwrap();
    for nth in 1..=allocations {
        card.fail_allocation(nth);
        let started = start(&card);
        assert!(
            matches!(started, Err(Error::Device(DeviceError::Platform(_)))),
            "allocation {nth} of {allocations}: {started:?}"
        );
        assert!(card.memory_in_use().is_empty(), "allocation {nth}");
    }
    for nth in 0..commands {
        fail_command(&card, nth);
        // Some commands only improve matters, and the start goes on without them.
        assert!(
            matches!(
                start(&card),
                Ok(_) | Err(Error::Device(DeviceError::Command { .. }))
            ),
            "command {nth}"
        );
        assert!(card.memory_in_use().is_empty(), "command {nth}");
    }
}

#[test]
fn a_node_whose_card_dies_says_so_gives_the_buffers_back_and_restarts() {
    let mut pair = Pair::active(1, Config::minimal());
    for fault in [Fault::FatalError, Fault::Vanish, Fault::FatalError] {
        let (client, mut server) = pair.connected(&Options::new());
        server.receive(pair.server.buffer(100).unwrap()).unwrap();
        events(&mut pair.server);
        pair.server_card.with(|card| card.inject(fault));
        let cause = pair.until(|pair| match pair.server.state() {
            NodeState::Failed(cause) => Some(cause),
            _ => None,
        });
        assert!(matches!(
            cause,
            DeviceError::FirmwareCrashed { .. } | DeviceError::Vanished
        ));
        assert_eq!(pair.server.wait_active(LIMIT), Err(cause.into()));

        pair.server_card.with(|card| card.clear_faults());
        pair.server.restart().unwrap();
        let buffer = pair.completion(&mut server).into_buffer().unwrap();
        assert_eq!(
            events(&mut pair.server),
            [Event::Closed(server.id(), Closed::Device(cause))]
        );
        drop((client, server));
        pair.activate();

        let (mut client, mut server) = pair.connected(&Options::new());
        server.receive(buffer).unwrap();
        client.send(b"again").unwrap();
        assert_eq!(&*pair.returned(&mut server), b"again");
        drop((client, server));
        pair.run_for(Duration::from_millis(100));
    }
    pair.finish();
}

#[test]
fn a_full_node_names_its_limit() {
    let mut pair = Pair::active(1, Config::minimal());
    let _both = [
        pair.connected(&Options::new()),
        pair.connected(&Options::new()),
    ];
    let error = pair.client.open(&Options::new()).unwrap_err();
    assert_eq!(error.to_string(), "all 2 connections are in use");
}

#[test]
fn a_configuration_states_its_memory_beforehand() {
    let configs = [Config::minimal(), Config::new().subnet_manager(true)];
    let links = [LinkLayer::InfiniBand, LinkLayer::Ethernet];
    for (config, link) in configs
        .into_iter()
        .flat_map(|config| links.map(|link| (config, link)))
    {
        let mut pair = Pair::starting(1, [config, config.subnet_manager(true)], |model| {
            model.with_two_ports().with_link(link)
        });
        pair.sim
            .connect(pair.client_card.port(2), pair.server_card.port(2));
        for (port, address) in PortNumber::ALL
            .into_iter()
            .zip(["10.0.0.1/24", "10.0.1.1/24"])
        {
            let address: IpAddress = address.parse().unwrap();
            pair.client.add_address(address.port(port)).unwrap();
        }
        pair.until_true(|pair| {
            PortNumber::ALL.map(|port| pair.client.ip_ready(port)) == [Ok(true); 2]
        });
        let (dma, tables) = (
            pair.client_card.peak_dma_bytes(),
            pair.client_card.memory_in_use().table_bytes,
        );
        assert!(
            (dma..dma + (1 << 20)).contains(&config.dma_bytes()),
            "{dma} {}",
            config.dma_bytes()
        );
        // It also covers private data and a path of its own for every connection.
        assert!(
            (tables..tables * 7 / 4).contains(&config.table_bytes()),
            "{tables} {}",
            config.table_bytes()
        );
    }
}

#[test]
fn a_node_rests_while_its_card_takes_no_more_management_datagrams() {
    // Path queries must be repeated before the next health check, whenever that is.
    for delay in [10, 340, 670].map(Duration::from_millis) {
        let mut pair = Pair::new();
        let all = [(); 8].map(|()| pair.client.open(&Options::new()).unwrap());
        pair.run_for(delay);
        pair.client_card.inject(Fault::FatalError);
        for (host, one) in (1..).zip(&all) {
            let to = format!("service:1@fe80::{host}").parse().unwrap();
            pair.client.connect(one, to, b"").unwrap();
            pair.run_for(Duration::from_millis(1));
        }
        let mut rush = 0;
        pair.until_true(|pair| {
            let now = pair.sim.now();
            let is_rushed = pair.client.poll(now) <= now;
            rush = if is_rushed { rush + 1 } else { 0 };
            assert!(rush < 100, "the node keeps asking to be polled at once");
            pair.client.state() != NodeState::Running
        });
    }
}
