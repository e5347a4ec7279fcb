//! Closing delivers what was accepted, and the peer hears of it.

use std::time::Duration;

use bareverbs::driver::queue::SetOptions;
use bareverbs::{
    Closed, ConnectionState, Error, Event, Failure, NodeState, Options, PortNumber, Request, Stage,
    Transport,
};
use bareverbs_host_tests::crowd::Crowd;
use bareverbs_sim::Faults;

use crate::pair::{Connection, DREQ, Pair, closed, events, filled, is_cm, pattern, small};

const COUNT: usize = 32;
const LEN: usize = 64 << 10;
const LINGER: Duration = Duration::from_secs(10);

#[test]
fn the_places_of_dropped_connections_can_be_taken_at_once() {
    for disconnects in [false, true] {
        let mut pair = Pair::active(1, small());
        let (mut clients, _servers): (Vec<_>, Vec<_>) =
            (0..8).map(|_| pair.connected(&Options::new())).unzip();
        let full = pair.client.open(&Options::new()).unwrap_err();
        assert_eq!(full.to_string(), "all 8 connections are in use");
        for client in clients.iter().filter(|_| disconnects) {
            pair.client.disconnect(client, b"").unwrap();
            pair.client_closed(client);
        }
        clients.clear();
        clients.extend((0..8).map(|_| pair.client.open(&Options::new()).unwrap()));
    }
}

/// A connection with `COUNT` long sends just posted.
fn sending(pair: &mut Pair, options: &Options, signalled: bool) -> (Connection, Connection) {
    let (mut client, mut server) = pair.connected(options);
    for _ in 0..COUNT {
        server.receive(pair.server.buffer(LEN).unwrap()).unwrap();
        let request = Request::send(filled(&mut pair.client, &pattern(LEN)));
        let posted = client.post(if signalled {
            request
        } else {
            request.unsignalled()
        });
        posted.unwrap();
    }
    (client, server)
}

/// How many requests have succeeded, and how many were flushed.
fn outcomes(connection: &mut Connection) -> (usize, usize) {
    let all: Vec<_> = std::iter::from_fn(|| connection.poll()).collect();
    let count = |status| all.iter().filter(|done| done.status() == status).count();
    let whole = all.iter().filter(|done| done.status().is_ok());
    assert!(
        whole
            .into_iter()
            .all(|done| **done.buffer().unwrap() == pattern(LEN))
    );
    (count(Ok(())), count(Err(Failure::Flushed)))
}

#[test]
fn every_way_of_closing_delivers_what_was_posted() {
    type Close = fn(&mut Pair, Connection) -> Option<Connection>;
    let ways: [Close; 3] = [
        |pair, client| pair.client.disconnect(&client, b"").map(|()| client).ok(),
        |_, _| None,
        |pair, client| {
            pair.client.begin_shutdown();
            Some(client)
        },
    ];
    let kinds = [
        (Options::new(), Transport::Rc, true),
        (Options::new(), Transport::Rc, false),
        (Options::unreliable(), Transport::Uc, true),
    ];
    for (close, (options, transport, signalled)) in ways
        .iter()
        .flat_map(|way| kinds.iter().map(move |kind| (way, kind)))
    {
        let mut pair = Pair::new();
        pair.server.stop_listening(pair.listener).unwrap();
        pair.listener = (pair.server.listen_for(pair.address(), *transport, 1)).unwrap();
        let (client, mut server) = sending(&mut pair, options, *signalled);
        let client = close(&mut pair, client);
        assert_eq!(pair.server_closed(&server), Closed::ByPeer);
        assert_eq!(outcomes(&mut server), (COUNT, 0));
        if let Some(mut client) = client {
            assert_eq!(pair.client_closed(&client), Closed::Here);
            assert_eq!(outcomes(&mut client), (COUNT, 0));
        }
        drop(server);
        pair.finish();
    }
}

#[test]
fn dropping_the_node_delivers_and_tells_the_peer() {
    let mut pair = Pair::new();
    let (client, mut server) = sending(&mut pair, &Options::new(), true);
    let Pair {
        client: node,
        server: mut peer,
        sim,
        ..
    } = pair;
    let id = server.id();
    let (_, reason) = sim.run_both(|| drop((client, node)), || peer.wait_closed(id, LINGER));
    assert_eq!(
        (reason, outcomes(&mut server)),
        (Ok(Closed::ByPeer), (COUNT, 0))
    );
}

#[test]
fn releasing_delivers_what_was_posted() {
    let mut pair = Pair::new();
    let set = SetOptions::for_qps(1, &Options::new().queue_pair());
    let pending = pair.client.device_mut().create_queue_set(&set).unwrap();
    let mut set = pair.client.wait(pending).unwrap();
    let id = pair.client.open_on(&mut set, &Options::new()).unwrap();
    let mut server = pair.server.open(&Options::new()).unwrap();
    pair.join(id, &server);
    for _ in 0..COUNT {
        server.receive(pair.server.buffer(LEN).unwrap()).unwrap();
        let buffer = filled(&mut pair.client, &pattern(LEN));
        set.post(id.qp(), Request::send(buffer)).unwrap();
    }
    pair.client.release(id).unwrap();
    assert_eq!(pair.server_closed(&server), Closed::ByPeer);
    assert_eq!(outcomes(&mut server), (COUNT, 0));
    let done = std::iter::from_fn(|| set.poll()).filter(|done| done.status().is_ok());
    assert_eq!(done.count(), COUNT);
    pair.until_true(|pair| pair.client.connection_state(id) == Err(Error::StaleHandle));
}

#[test]
fn a_closing_connection_refuses_sends_and_its_private_data_follows_the_last() {
    let mut pair = Pair::new();
    let (mut client, mut server) = sending(&mut pair, &Options::new(), true);
    pair.client.disconnect(&client, b"bye").unwrap();
    assert_eq!(
        pair.client.connection_state(&client),
        Ok(ConnectionState::Closing)
    );
    assert_eq!(pair.client.private_data(&client, Stage::Closing), b"");
    assert!(!Error::from(client.send(b"late").unwrap_err()).is_busy());
    pair.server_closed(&server);
    assert_eq!(outcomes(&mut server), (COUNT, 0));
    assert!(
        pair.server
            .private_data(&server, Stage::Closing)
            .starts_with(b"bye\0")
    );
}

#[test]
fn aborting_does_not_wait() {
    let mut pair = Pair::new();
    let (mut client, mut server) = sending(&mut pair, &Options::new(), true);
    pair.client.disconnect(&client, b"").unwrap();
    pair.client.abort(&client).unwrap();
    assert_eq!(pair.client_closed(&client), Closed::Here);
    let (sent, flushed) = outcomes(&mut client);
    assert!(sent + flushed == COUNT && flushed > COUNT / 2);
    assert_eq!(pair.server_closed(&server), Closed::ByPeer);
    assert!(outcomes(&mut server).0 < COUNT / 2);
}

/// A connection whose one send finds no receive.
fn stalled(pair: &mut Pair, options: Options) -> (Connection, Connection) {
    let (mut client, server) = pair.connected(&options.rnr_delay(Duration::from_millis(100)));
    client.send(b"unwanted").unwrap();
    events(&mut pair.client);
    (client, server)
}

#[test]
fn closing_gives_up_after_the_linger_time_and_says_so() {
    let brief = Duration::from_secs(1);
    for (options, linger) in [
        (Options::new(), LINGER),
        (Options::new().linger(brief), brief),
    ] {
        let mut pair = Pair::new();
        let (mut client, server) = stalled(&mut pair, options);
        pair.client.disconnect(&client, b"").unwrap();
        pair.run_for(linger - Duration::from_millis(1));
        assert_eq!(closed(&pair.client, client.id()), None);
        pair.run_for(Duration::from_millis(100));
        assert_eq!(closed(&pair.client, client.id()), Some(Closed::Undelivered));
        assert_eq!(outcomes(&mut client), (0, 1));
        assert_eq!(closed(&pair.server, server.id()), Some(Closed::ByPeer));
    }
}

#[test]
fn what_arrives_while_the_node_is_not_polled_counts_as_delivered() {
    for polls in 1..6 {
        let mut pair = Pair::new();
        let (client, _server) = sending(&mut pair, &Options::new(), true);
        pair.client.disconnect(&client, b"").unwrap();
        for _ in 0..polls {
            let next = pair.client.poll(pair.sim.now());
            pair.sim.step(next);
        }
        pair.sim.run_for(2 * LINGER);
        assert_eq!(pair.client_closed(&client), Closed::Here);
    }
}

#[test]
fn a_dropped_connection_that_loses_sends_has_an_event() {
    let mut pair = Pair::new();
    let (client, server) = stalled(&mut pair, Options::new());
    let id = client.id();
    drop(client);
    pair.server_closed(&server);
    pair.run_for(Duration::from_secs(1));
    assert_eq!(
        events(&mut pair.client),
        [Event::Closed(id, Closed::Undelivered)]
    );
    drop(server);
    pair.finish();
}

#[test]
fn that_event_outlasts_the_place_of_its_connection() {
    let mut pair = Pair::new();
    let (client, _server) = stalled(&mut pair, Options::new());
    let id = client.id();
    drop(client);
    pair.run_for(2 * LINGER);
    let all: Vec<_> = std::iter::from_fn(|| pair.client.open(&Options::new()).ok()).collect();
    assert!(all.iter().any(|new| new.id().index() == id.index()));
    assert_eq!(
        events(&mut pair.client),
        [Event::Closed(id, Closed::Undelivered)]
    );
    assert_eq!(pair.client.shutdown(), Ok(()));
}

#[test]
fn a_dropped_connection_whose_peer_leaves_has_an_event_too() {
    for (is_dropped_first, reason) in [(true, Closed::Undelivered), (false, Closed::ByPeer)] {
        let mut pair = Pair::new();
        let (client, server) = stalled(&mut pair, Options::new());
        let id = client.id();
        let client = (!is_dropped_first).then_some(client);
        pair.server.abort(&server).unwrap();
        pair.until_true(|pair| pair.client.connection_state(id) == Ok(ConnectionState::Closing));
        drop(client);
        pair.run_for(Duration::from_secs(1));
        assert_eq!(events(&mut pair.client), [Event::Closed(id, reason)]);
    }
}

#[test]
fn a_shutdown_that_loses_sends_stops_the_card_and_fails() {
    let mut pair = Pair::new();
    let (client, _server) = stalled(&mut pair, Options::new());
    drop(client);
    assert_eq!(pair.client.shutdown(), Err(Closed::Undelivered.into()));
    assert_eq!(pair.client.state(), NodeState::Stopped);
}

#[test]
fn a_shutdown_reports_an_earlier_loss_once_unless_its_event_was_collected() {
    for (collected, is_reused) in (0..=2).flat_map(|count| [(count, false), (count, true)]) {
        let mut pair = Pair::new();
        let ends = [(); 2].map(|()| stalled(&mut pair, Options::new()));
        let _servers = ends.map(|(_client, server)| server);
        pair.run_for(LINGER + Duration::from_secs(2));
        let others = (0..8 * usize::from(is_reused)).map(|_| pair.client.open(&Options::new()));
        let _others = Vec::from_iter(others.map(Result::unwrap));
        let news = std::iter::from_fn(|| pair.client.next_event());
        let losses = news.filter(|event| matches!(event, Event::Closed(_, Closed::Undelivered)));
        assert_eq!(losses.take(collected).count(), collected);
        let unheard = (collected < 2).then_some(Closed::Undelivered.into());
        assert_eq!(pair.client.shutdown().err(), unheard);
        assert_eq!(pair.client.shutdown(), Ok(()));
    }
}

#[test]
fn a_silent_peer_is_asked_to_disconnect_for_as_long_as_the_manual_says() {
    let mut pair = Pair::new();
    let (client, _server) = pair.connected(&Options::new());
    pair.cable.drop_when(|_, frame| is_cm(frame, DREQ));
    let start = pair.sim.now();
    pair.client.disconnect(&client, b"").unwrap();
    assert_eq!(pair.client_closed(&client), Closed::Here);
    let taken = pair.sim.now().since(start);
    assert!((5_300..5_400).contains(&taken.as_millis()), "{taken:?}");
}

#[test]
fn a_peer_that_leaves_ends_the_wait() {
    let mut pair = Pair::new();
    let (mut client, server) = stalled(&mut pair, Options::new());
    pair.client.disconnect(&client, b"").unwrap();
    drop(server);
    let reason = pair.try_until(Duration::from_secs(1), |pair| {
        closed(&pair.client, client.id())
    });
    assert_eq!(
        (reason, outcomes(&mut client)),
        (Some(Closed::ByPeer), (0, 1))
    );
}

#[test]
fn a_shutdown_reaches_every_peer_over_a_lossy_cable() {
    let mut crowd = Crowd::new(100);
    crowd.connect();
    crowd.cable.set_faults(Faults::default().loss(0.1));
    assert_eq!(crowd.shut_down(), 100);
}

#[test]
fn a_shutdown_reaches_thousands_of_peers_with_slow_firmware() {
    let mut crowd = Crowd::with(5_000, |mut model| {
        // Each command takes a random share of this.
        model.unknowns.command_time = Duration::from_micros(400);
        model
    });
    crowd.connect();
    assert_eq!(crowd.shut_down(), 5_000);
}

#[test]
fn unsignalled_sends_come_back_however_the_connection_ends() {
    for is_ended_here in [true, false] {
        let mut pair = Pair::new();
        let (mut client, mut server) = pair.connected(&Options::new());
        server.receive(pair.server.buffer(8).unwrap()).unwrap();
        let request = bareverbs::Request::send(pair.client.buffer(8).unwrap());
        client.post(request.unsignalled()).unwrap();
        pair.returned(&mut server);
        pair.run_for(Duration::from_millis(1));
        match is_ended_here {
            true => pair.client.abort(&client).unwrap(),
            false => pair.server.abort(&server).unwrap(),
        }
        pair.client_closed(&client);
        assert!(client.poll().unwrap().into_buffer().is_some());
    }
}

#[test]
fn sends_that_a_leaving_peer_turned_down_do_not_fail_a_later_shutdown() {
    let mut pair = Pair::new();
    let (client, server) = stalled(&mut pair, Options::new());
    drop(client);
    pair.run_for(Duration::from_millis(10));
    drop(server);
    pair.run_for(Duration::from_secs(1));
    assert_eq!(pair.client.shutdown(), Ok(()));
}

#[test]
fn a_send_that_arrived_is_no_loss_however_soon_the_peer_leaves() {
    let configs = [small(), small().subnet_manager(true)];
    let mut pair = Pair::starting(1, configs, |mut model| {
        model.unknowns.command_time = Duration::from_micros(400);
        model
    });
    pair.activate();
    for delay in (0..1000).step_by(25).map(Duration::from_micros) {
        let (mut client, mut server) = pair.connected(&Options::new());
        server.receive(pair.server.buffer(8).unwrap()).unwrap();
        events(&mut pair.client);
        client.send(b"last").unwrap();
        drop(client);
        pair.returned(&mut server);
        pair.run_for(delay);
        pair.server.abort(&server).unwrap();
        pair.run_for(Duration::from_millis(100));
        assert_eq!(events(&mut pair.client), [], "{delay:?}");
    }
}

#[test]
fn a_shutdown_ends_although_the_program_holds_the_command_queue() {
    for free in 0..5 {
        let mut pair = Pair::new();
        let (_client, _server) = stalled(&mut pair, Options::new());
        let query = || {
            pair.client
                .device_mut()
                .query_pkeys(PortNumber::One, 0)
                .ok()
        };
        let mut unchecked = Vec::from_iter(std::iter::from_fn(query));
        unchecked.truncate(unchecked.len() - free);
        pair.run_for(Duration::from_millis(10));
        let start = pair.sim.now();
        pair.client.begin_shutdown();
        pair.until_true(|pair| pair.client.state() == NodeState::Stopped);
        let taken = pair.sim.now().since(start);
        assert!((LINGER..2 * LINGER).contains(&taken), "{free}: {taken:?}");
        assert_eq!(pair.client.shutdown(), Err(Closed::Undelivered.into()));
    }
}
