//! Data over connections that are up.

use std::time::Duration;

use bareverbs::driver::Profile;
use bareverbs::{
    Access, Closed, Config, ConnectionState, Event, Failure, Mtu, Options, PostError, Request,
};
use bareverbs_sim::{CardType, Direction, Faults};

use crate::pair::*;
use crate::wiretap::Wiretap;

#[test]
fn every_card_connects_sends_writes_and_reads() {
    for card_type in [
        CardType::ConnectX2,
        CardType::ConnectX3,
        CardType::ConnectX3Pro,
    ] {
        let configs = [Config::minimal(), Config::minimal().subnet_manager(true)];
        let mut pair = Pair::starting(1, configs, |mut model| {
            model.card_type = card_type;
            model
        });
        pair.activate();
        let (mut client, mut server) = pair.connected(&Options::new());
        assert_eq!(events(&mut pair.client), [Event::Connected(client.id())]);
        assert_eq!(events(&mut pair.server), [Event::Connected(server.id())]);
        pair.transfer(&mut client, &mut server, 10_000);

        let memory = pair.expose(
            server.pd(),
            &[0; 5000],
            Access::REMOTE_READ | Access::REMOTE_WRITE,
        );
        client
            .write(filled(&mut pair.client, &pattern(5000)), memory.remote())
            .unwrap();
        let mut buffer = pair.returned(&mut client);
        buffer.fill(0);
        client.read(buffer, memory.remote()).unwrap();
        assert!(*pair.returned(&mut client) == pattern(5000));
        drop((client, server, memory));
        pair.finish();
    }
}

#[test]
fn any_two_mtus_agree_on_the_smaller() {
    let mtus = [
        (Mtu::Bytes256, 256),
        (Mtu::Bytes1024, 1024),
        (Mtu::Bytes4096, 4096),
    ];
    for (first, second) in mtus
        .iter()
        .flat_map(|first| mtus.map(|second| (*first, second)))
    {
        let config = |mtu| Config::minimal().profile(Profile::minimal().max_mtu(mtu));
        let mut pair = Pair::starting(
            1,
            [config(first.0), config(second.0).subnet_manager(true)],
            |model| model,
        );
        pair.activate();
        let (mut client, mut server) = pair.connected(&Options::new());
        let (mtu, bytes) = first.min(second);
        assert_eq!(pair.client.agreed(&client).unwrap().mtu, mtu);
        assert_eq!(pair.server.agreed(&server).unwrap().mtu, mtu);
        for len in [bytes - 1, bytes, bytes + 1, 1 << 20] {
            pair.transfer(&mut client, &mut server, len);
        }
    }
}

#[test]
fn read_depths_are_the_least_that_both_sides_allow() {
    let mut pair = Pair::new();
    let client = pair
        .client
        .open(&Options::new().initiator_depth(255).responder_depth(2))
        .unwrap();
    let server = pair
        .server
        .open(&Options::new().initiator_depth(8).responder_depth(255))
        .unwrap();
    pair.join(&client, &server);
    let depths = |agreed: bareverbs::Agreed| (agreed.initiator_depth, agreed.responder_depth);
    assert_eq!(pair.client.agreed(&client).map(depths), Ok((16, 2)));
    assert_eq!(pair.server.agreed(&server).map(depths), Ok((2, 16)));
}

#[test]
fn connections_are_made_used_and_ended_on_a_bad_cable() {
    for seed in 0..8 {
        let mut pair = Pair::active(seed, small());
        pair.cable.set_faults(
            Faults::none()
                .loss(0.1)
                .duplication(0.1)
                .reordering(0.1)
                .corruption(0.02),
        );
        for _ in 0..4 {
            let (mut client, mut server) = pair.connected(&Options::new());
            pair.transfer(&mut client, &mut server, 20_000);
            pair.client.disconnect(&client, b"").unwrap();
            assert_eq!(pair.server_closed(&server), Closed::ByPeer);
            assert_eq!(pair.client_closed(&client), Closed::Here);
            assert!(pair.server.next_request(pair.listener).unwrap().is_none());
        }
        assert!(pair.cable.traffic(Direction::Forward).lost > 0);
        pair.finish();
    }
}

#[test]
fn a_first_message_finds_its_receive_and_stands_in_for_a_lost_confirmation() {
    let mut pair = Pair::new();
    let tap = Wiretap::dropping(&pair, |_, frame| is_cm(frame, RTU));
    let (mut client, mut server) = pair.open(&Options::new());
    for _ in 0..2 {
        server.receive(pair.server.buffer(64).unwrap()).unwrap();
    }
    assert_eq!(
        client.send(b"early").unwrap_err().error,
        PostError::NotReady
    );
    let request = pair.request(&client, b"");
    pair.server.accept(&request, &server, b"").unwrap();
    pair.until_true(|pair| pair.client.connection_state(&client) == Ok(ConnectionState::Connected));
    client.send(b"first").unwrap();
    assert_eq!(&*pair.returned(&mut server), b"first");
    assert_eq!(
        pair.server.connection_state(&server),
        Ok(ConnectionState::Connecting)
    );

    pair.run_for(LIMIT);
    assert_eq!(events(&mut pair.server), [Event::Connected(server.id())]);
    assert!(server.poll().is_none());
    assert_eq!(pair.server_card.counters().rnr_naks_sent, 0);
    assert_eq!(tap.count(|frame| is_cm(frame, RTU)), 1);
}

#[test]
fn a_missing_receive_delays_a_message_by_about_a_millisecond_unless_told_otherwise() {
    let slow = Duration::from_millis(40);
    for (options, delays) in [
        (Options::new(), Duration::ZERO..Duration::from_millis(1)),
        (Options::new().rnr_delay(slow), slow * 9 / 10..slow * 2),
    ] {
        let mut pair = Pair::new();
        let (mut client, mut server) = pair.connected(&options);
        client.send(b"late").unwrap();
        pair.until_true(|pair| pair.server_card.counters().rnr_naks_sent == 1);
        let start = pair.sim.now();
        server.receive(pair.server.buffer(64).unwrap()).unwrap();
        assert_eq!(&*pair.returned(&mut server), b"late");
        assert!(delays.contains(&pair.sim.now().since(start)));
    }
}

#[test]
fn a_key_opens_nothing_to_another_connection_unless_the_domain_is_shared() {
    let mut pair = Pair::new();
    let (mut owner, owner_end) = pair.connected(&Options::new());
    let (mut stranger, stranger_end) = pair.connected(&Options::new());
    let mut friend = pair.client.open(&Options::new()).unwrap();
    let friend_end = pair
        .server
        .open(&Options::new().pd(owner_end.pd()))
        .unwrap();
    pair.join(&friend, &friend_end);
    let memory = pair.expose(
        owner_end.pd(),
        &[0; 8],
        Access::REMOTE_WRITE | Access::REMOTE_ATOMIC,
    );

    stranger.write(b"stranger", memory.remote()).unwrap();
    assert_eq!(
        pair.completion(&mut stranger).status(),
        Err(Failure::RemoteAccess)
    );
    assert_eq!(pair.server_closed(&stranger_end), Closed::AccessViolation);
    assert_eq!(
        pair.client_closed(&stranger),
        Closed::Failed(Failure::RemoteAccess)
    );
    for allowed in [&mut owner, &mut friend] {
        allowed
            .post(Request::fetch_add(
                pair.client.buffer(8).unwrap(),
                memory.remote(),
                1,
            ))
            .unwrap();
        pair.returned(allowed);
    }
    assert_eq!(memory.read_u64(0), Ok(2));
}

#[test]
fn a_connection_moves_data_on_another_thread() {
    let mut pair = Pair::new();
    let (mut client, mut server) = pair.connected(&Options::new());
    server.receive(pair.server.buffer(64).unwrap()).unwrap();
    std::thread::scope(|scope| {
        scope
            .spawn(|| client.send(b"from afar").is_ok())
            .join()
            .unwrap()
    });
    assert_eq!(&*pair.returned(&mut server), b"from afar");
}
