//! Many requests at once.

use std::time::Duration;

use bareverbs::{Closed, Config, ConnectionState, Error, Node, Options, RejectReason, Transport};
use bareverbs_sim::{CardType, Simulation};

use crate::pair::{Connection, Pair};

/// Opens and connects `count` connections without a poll in between.
fn connect_all(pair: &mut Pair, count: usize) -> Vec<Connection> {
    let (address, options) = (
        pair.address(),
        Options::new().send_depth(2).receive_depth(2),
    );
    let open = |_| pair.client.open(&options).unwrap();
    let clients: Vec<_> = (0..count).map(open).collect();
    for client in &clients {
        pair.client.connect(client, address, b"").unwrap();
    }
    clients
}

fn states(pair: &Pair, clients: &[Connection]) -> Vec<ConnectionState> {
    let state = |client| pair.client.connection_state(client).unwrap();
    clients.iter().map(state).collect()
}

/// Accepts whatever is asked for, until no client is still connecting.
fn serve(pair: &mut Pair, clients: &[Connection]) -> Vec<Connection> {
    let mut servers = Vec::new();
    pair.until_true(|pair| {
        while let Some(request) = pair.server.next_request(pair.listener).unwrap() {
            let server = pair.server.open(&Options::new()).unwrap();
            pair.server.accept(&request, &server, b"").unwrap();
            servers.push(server);
        }
        !states(pair, clients).contains(&ConnectionState::Connecting)
    });
    servers
}

#[test]
fn a_full_backlog_has_clients_ask_again() {
    let mut pair = Pair::active(1, Config::for_connections(40));
    pair.server.stop_listening(pair.listener).unwrap();
    pair.listener = (pair.server.listen_for(pair.address(), Transport::Rc, 4)).unwrap();
    let clients = connect_all(&mut pair, 40);
    pair.run_for(Duration::from_millis(500));
    let _servers = serve(&mut pair, &clients);
    assert_eq!(states(&pair, &clients), [ConnectionState::Connected; 40]);
}

#[test]
fn only_a_server_whose_every_place_is_in_use_rejects() {
    let configs = [
        Config::for_connections(8),
        Config::minimal().subnet_manager(true),
    ];
    let mut pair = Pair::starting(1, configs, |model| model);
    pair.activate();
    let clients = connect_all(&mut pair, 3);
    let _servers = serve(&mut pair, &clients);
    let full = Closed::Rejected(RejectReason::NO_RESOURCES);
    assert_eq!(pair.client_closed(&clients[2]), full);
    assert_eq!(
        states(&pair, &clients[..2]),
        [ConnectionState::Connected; 2]
    );
}

#[test]
fn a_request_waits_while_a_datagram_endpoint_has_the_last_place() {
    let mut pair = Pair::active(1, Config::minimal());
    let endpoints = [(); 2].map(|()| pair.server.open(&Options::datagram()).unwrap());
    let clients = connect_all(&mut pair, 1);
    pair.run_for(Duration::from_secs(2));
    assert!(pair.server.next_request(pair.listener).unwrap().is_none());
    drop(endpoints);
    let _servers = serve(&mut pair, &clients);
    assert_eq!(states(&pair, &clients), [ConnectionState::Connected]);
}

#[test]
fn a_node_that_cannot_start_gives_its_platform_back() {
    let sim = Simulation::new(1);
    let card = sim.add_card(CardType::ConnectX3);
    let mut platform = card.platform();
    for nth in 1.. {
        card.fail_allocation(nth);
        match Node::try_start(platform, &Config::minimal()) {
            Ok(_) => return assert!(nth > 10),
            Err(refused) => {
                assert!(matches!(refused.error, Error::Device(_)));
                assert!(card.memory_in_use().is_empty());
                platform = refused.value;
            }
        }
    }
}
