//! A connection that ends says why, once, and gives every buffer back.

use std::time::Duration;

use bareverbs::{
    Address, Closed, ConnectionState, Error, Event, Failure, Gid, Node, NodeState, Options,
    PostError, RejectReason,
};
use bareverbs_sim::{Fault, Opcode, Status};

use crate::pair::*;
use crate::wiretap::Wiretap;

/// Posts three receives and three sends that the peer has no receive for.
fn load(node: &mut SimNode, connection: &mut Connection) {
    for _ in 0..3 {
        connection.receive(node.buffer(100).unwrap()).unwrap();
        connection.send(node.buffer(100).unwrap()).unwrap();
    }
}

#[track_caller]
fn assert_all_returned(pair: &mut Pair, connection: &mut Connection) {
    for _ in 0..6 {
        let completion = pair.completion(connection);
        assert!(completion.status().is_err());
        assert_eq!(completion.into_buffer().unwrap().capacity(), 100);
    }
    assert!(connection.poll().is_none());
}

#[test]
fn an_abort_flushes_both_ends() {
    let mut pair = Pair::new();
    let (mut client, mut server) = pair.connected(&Options::new());
    pair.cable.drop_when(|_, frame| management(frame).is_none());
    load(&mut pair.client, &mut client);
    load(&mut pair.server, &mut server);
    pair.server.abort(&server).unwrap();
    assert_eq!(pair.client_closed(&client), Closed::ByPeer);
    assert_eq!(pair.server_closed(&server), Closed::Here);
    assert_all_returned(&mut pair, &mut client);
    assert_all_returned(&mut pair, &mut server);
    assert_eq!(
        client.wait(&mut pair.client, LIMIT).unwrap_err(),
        Closed::ByPeer.into()
    );
}

#[test]
fn crossing_disconnections_end_each_side_once() {
    let mut pair = Pair::new();
    let (client, server) = pair.connected(&Options::new());
    for (node, id) in [
        (&mut pair.client, client.id()),
        (&mut pair.server, server.id()),
    ] {
        events(node);
        node.disconnect(id, b"").unwrap();
        node.disconnect(id, b"").unwrap();
    }
    pair.run_for(LIMIT);
    assert_eq!(
        events(&mut pair.client),
        [Event::Closed(client.id(), Closed::Here)]
    );
    assert_eq!(
        events(&mut pair.server),
        [Event::Closed(server.id(), Closed::Here)]
    );
}

#[test]
fn a_dead_peer_is_reported_once_within_the_stated_time() {
    let mut pair = Pair::new();
    let (mut client, _server) = pair.connected(
        &Options::new()
            .ack_timeout(Duration::from_millis(10))
            .retries(3),
    );
    let limit = pair.client.agreed(&client).unwrap().detection_time.unwrap();
    assert!(limit < Duration::from_millis(300));
    events(&mut pair.client);
    pair.cable.drop_when(|_, _| true);
    load(&mut pair.client, &mut client);
    let start = pair.sim.now();
    assert_all_returned(&mut pair, &mut client);
    let reason = pair.client_closed(&client);
    assert!(pair.sim.now().since(start) <= limit);
    assert_eq!(reason, Closed::Failed(Failure::RetriesExceeded));
    assert_eq!(client.send(b"more").unwrap_err().error, PostError::Closed);
    pair.run_for(LIMIT);
    assert_eq!(
        events(&mut pair.client),
        [Event::Closed(client.id(), reason)]
    );
}

#[test]
fn a_request_that_nobody_answers_names_the_silent_port() {
    let mut pair = Pair::new();
    let tap = Wiretap::dropping(&pair, |_, frame| is_cm(frame, REQ));
    let mut client = pair.client.open(&Options::new().setup_retries(2)).unwrap();
    client.receive(pair.client.buffer(100).unwrap()).unwrap();
    pair.client.connect(&client, pair.address(), b"").unwrap();
    let reason = pair.client_closed(&client);
    assert_eq!(tap.count(|frame| is_cm(frame, REQ)), 3);
    assert_eq!(
        reason.to_string(),
        format!("no answer from {}", pair.server_gid())
    );
    assert_eq!(
        pair.completion(&mut client)
            .into_buffer()
            .unwrap()
            .capacity(),
        100
    );
}

#[test]
fn either_side_reconnects_after_losing_power() {
    let mut pair = Pair::new();
    let mut forgotten = Vec::new();
    for client_reboots in [true, true, false, false] {
        let (mut client, mut server) = pair.connected(&Options::new());
        pair.transfer(&mut client, &mut server, 100);
        if client_reboots {
            pair.client_card.reboot();
            pair.client = Node::start(pair.client_card.platform(), &small()).unwrap();
        } else {
            pair.server_card.reboot();
            (pair.server, pair.listener) =
                start_server(&pair.server_card, &small().subnet_manager(true));
        }
        forgotten.push((client, server));
        pair.activate();
    }
    let (mut client, mut server) = pair.connected(&Options::new());
    pair.transfer(&mut client, &mut server, 100);
}

#[test]
fn dropping_a_connection_at_any_moment_tells_the_peer_and_frees_its_place() {
    let mut pair = Pair::new();
    for steps in 0.. {
        let (client, server) = pair.open(&Options::new());
        pair.client.connect(&client, pair.address(), b"").unwrap();
        let mut left = steps;
        pair.until_true(|pair| {
            if let Some(request) = pair.server.next_request(pair.listener).unwrap() {
                pair.server.accept(&request, &server, b"").unwrap();
            }
            left -= 1;
            left < 0
        });
        let was = pair.server.connection_state(&server).unwrap();
        drop(client);
        pair.run_for(Duration::from_secs(1));
        assert!(pair.server.next_request(pair.listener).unwrap().is_none());
        if was != ConnectionState::Idle {
            assert!(matches!(
                pair.server_closed(&server),
                Closed::ByPeer | Closed::Rejected(_)
            ));
        }
        if was == ConnectionState::Connected {
            assert!(steps > 8, "there are more attempts than places");
            break;
        }
    }
    pair.finish();
}

#[test]
fn a_shutdown_tells_the_peers_even_of_connections_just_dropped() {
    let mut pair = Pair::new();
    let (mut kept, kept_end) = pair.connected(&Options::new());
    let (dropped, dropped_end) = pair.connected(&Options::new());
    kept.receive(pair.client.buffer(100).unwrap()).unwrap();
    drop(dropped);
    pair.client.begin_shutdown();
    pair.until_true(|pair| pair.client.state() == NodeState::Stopped);
    assert_eq!(pair.server_closed(&kept_end), Closed::ByPeer);
    assert_eq!(pair.server_closed(&dropped_end), Closed::ByPeer);
    assert_eq!(pair.client_closed(&kept), Closed::Here);
    assert_eq!(kept.poll().unwrap().into_buffer().unwrap().capacity(), 100);
    assert!(pair.client.open(&Options::new()).is_err());
}

#[test]
fn a_shutdown_does_not_wait_long_for_a_silent_peer() {
    let mut pair = Pair::new();
    let (client, _server) = pair.connected(&Options::new());
    let tap = Wiretap::dropping(&pair, |_, frame| is_cm(frame, DREQ));
    let start = pair.sim.now();
    pair.client.shutdown().unwrap();
    assert!(pair.sim.now().since(start) < Duration::from_secs(3));
    assert_eq!(pair.client_closed(&client), Closed::Here);
    assert_eq!(tap.count(|frame| is_cm(frame, DREQ)), 8);
}

#[test]
fn a_connection_outlives_its_node() {
    let mut pair = Pair::new();
    let (mut client, _server) = pair.connected(&Options::new());
    load(&mut pair.client, &mut client);
    drop(pair.client);
    let buffers: Vec<_> = std::iter::from_fn(|| client.poll()?.into_buffer()).collect();
    assert_eq!(buffers.len(), 6);
    assert_eq!(
        client.send(b"more").unwrap_err().error,
        PostError::CardStopped
    );
}

#[test]
fn a_stopped_listener_rejects_its_backlog_and_those_that_ask_again() {
    let mut pair = Pair::new();
    let address = Address::gid(pair.server_gid(), 1);
    let listener = pair
        .server
        .listen_for(address, bareverbs::Transport::Rc, 1)
        .unwrap();
    let [first, second] = [(); 2].map(|()| {
        let client = pair.client.open(&Options::new()).unwrap();
        pair.client.connect(&client, address, b"").unwrap();
        pair.run_for(Duration::from_millis(100));
        client
    });
    pair.server.stop_listening(listener).unwrap();
    for client in [first, second] {
        assert_eq!(
            pair.client_closed(&client),
            Closed::Rejected(RejectReason::NO_LISTENER)
        );
    }
}

#[test]
fn a_shutdown_rejects_the_requests_that_have_no_answer_yet() {
    let mut pair = Pair::new();
    let [taken, waiting] = [(); 2].map(|()| pair.client.open(&Options::new()).unwrap());
    let request = pair.request(&taken, b"");
    pair.client.connect(&waiting, pair.address(), b"").unwrap();
    pair.run_for(Duration::from_millis(10));
    pair.server.begin_shutdown();
    assert_eq!(pair.server.reject(&request, b""), Err(Error::RequestGone));
    pair.run_for(Duration::from_millis(10));
    for client in [taken, waiting] {
        let reason = Closed::Rejected(RejectReason::NO_LISTENER);
        assert_eq!(closed(&pair.client, client.id()), Some(reason));
    }
    pair.finish();
}

#[test]
fn a_listener_that_has_stopped_is_refused() {
    let mut pair = Pair::new();
    let (stopped, stale) = (pair.listener, Some(Error::StaleHandle));
    pair.server.stop_listening(stopped).unwrap();
    for _ in 0..2 {
        assert_eq!(pair.server.next_request(stopped).err(), stale);
        assert_eq!(pair.server.wait_request(stopped, LIMIT).err(), stale);
        assert_eq!(pair.server.stop_listening(stopped).err(), stale);
        // Another takes its place.
        let _ = pair.server.listen(pair.address());
    }
}

#[test]
fn the_listeners_and_requests_of_another_node_are_refused() {
    let mut pair = Pair::new();
    // Each node has its first listener, and its first request.
    let gid = pair.client.port(bareverbs::PortNumber::One).unwrap().gid;
    let own = pair.client.listen(Address::service(gid, SERVICE)).unwrap();
    let (client, server) = pair.open(&Options::new());
    let foreign = pair.request(&client, b"");
    let address = Address::service(gid, SERVICE);
    pair.server.connect(&server, address, b"").unwrap();
    pair.run_for(Duration::from_millis(10));

    let (node, stale) = (&mut pair.client, Some(Error::StaleHandle));
    let spare = node.open(&Options::new()).unwrap();
    assert_eq!(node.next_request(pair.listener).err(), stale);
    assert_eq!(node.stop_listening(pair.listener).err(), stale);
    let request = node.next_request(own).unwrap().unwrap();
    assert_eq!(node.accept(&foreign, &spare, b"").err(), stale);
    assert_eq!(node.postpone(&foreign, LIMIT, b"").err(), stale);
    assert_eq!(node.reject(&foreign, b"").err(), stale);
    node.accept(&request, &spare, b"").unwrap();
    pair.establish(&spare, &server);
}

#[test]
fn a_connection_that_the_card_refuses_to_flush_gives_its_buffers_back() {
    let mut pair = Pair::new();
    let (mut client, _server) = pair.connected(&Options::new());
    load(&mut pair.client, &mut client);
    pair.client_card.inject(Fault::CommandFails {
        opcode: Some(Opcode(bareverbs::driver::Opcode::ToErrQp.code())),
        after: 0,
        status: Status::INTERNAL_ERROR,
    });
    pair.client.abort(&client).unwrap();
    assert_eq!(pair.client_closed(&client), Closed::Here);
    assert!(!pair.client_card.has_pending_fault());
    assert_all_returned(&mut pair, &mut client);
    assert_eq!(pair.client.state(), NodeState::Running);
}

#[test]
fn requests_that_are_taken_and_left_do_not_use_up_the_node() {
    let mut pair = Pair::new();
    for _ in 0..10 {
        let client = pair.client.open(&Options::new()).unwrap();
        drop(pair.request(&client, b""));
        assert!(matches!(
            pair.client_closed(&client),
            Closed::Rejected(_) | Closed::NoAnswer(_)
        ));
    }
    pair.connected(&Options::new());
}

#[test]
fn misuse_is_refused_with_its_cause() {
    let mut pair = Pair::new();
    let (client, server) = pair.open(&Options::new());
    assert_eq!(
        pair.client.connect(&server, pair.address(), b""),
        Err(Error::StaleHandle)
    );
    assert_eq!(
        pair.client
            .connect(&client, Address::gid(Gid::UNSPECIFIED, 1), b""),
        Err(Error::NoHost)
    );
    pair.join(&client, &server);
    assert_eq!(
        pair.client.connect(&client, pair.address(), b""),
        Err(bareverbs::CmError::WrongState.into())
    );
    let id = client.id();
    drop(client);
    pair.until_true(|pair| pair.client.connection_state(id) == Err(Error::StaleHandle));
}
