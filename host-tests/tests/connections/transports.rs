//! UC, XRC, datagrams and shared receive queues.

use std::time::Duration;

use bareverbs::driver::queue::{GRH_LEN, QueueSet, SetOptions, Srq, SrqOptions};
use bareverbs::{
    Address, Closed, CmError, ConnectionState, Error, Event, Failure, Options, RejectReason,
    Request, Transport,
};
use bareverbs_sim::{Fault, SimPlatform};

use crate::pair::*;

#[test]
fn an_unreliable_connection_carries_messages() {
    let mut pair = Pair::new();
    let refused = pair.client.open(&Options::unreliable()).unwrap();
    pair.client.connect(&refused, pair.address(), b"").unwrap();
    assert_eq!(
        pair.client_closed(&refused),
        Closed::Rejected(RejectReason::INVALID_TRANSPORT)
    );

    pair.listener = pair
        .server
        .listen_for(pair.address(), Transport::Uc, 1)
        .unwrap();
    let (mut client, mut server) = pair.open(&Options::unreliable());
    let request = pair.request(&client, b"");
    let reliable = pair.server.open(&Options::new()).unwrap();
    assert_eq!(
        pair.server.accept(&request, &reliable, b""),
        Err(CmError::WrongTransport.into())
    );
    pair.server.accept(&request, &server, b"").unwrap();
    pair.establish(&client, &server);
    pair.transfer(&mut client, &mut server, 10_000);
}

#[test]
fn one_xrc_connection_delivers_to_several_shared_queues() {
    let mut pair = Pair::new();
    pair.listener = pair
        .server
        .listen_for(pair.address(), Transport::Xrc, 1)
        .unwrap();
    let node = &mut pair.server;
    let (domain, pd) = (
        node.device_mut().create_xrc_domain().unwrap(),
        node.device_mut().create_pd().unwrap(),
    );
    let set = node
        .device_mut()
        .create_queue_set(&SetOptions::new().srqs(2))
        .unwrap();
    let mut set = node.wait(set).unwrap();
    let srqs = [(); 2].map(|()| {
        let srq = node
            .device_mut()
            .create_srq(&mut set, &pd, &SrqOptions::new(4).xrc(&domain))
            .unwrap();
        let srq = node.wait(srq).unwrap();
        set.receive_shared(srq, 0, node.buffer(64).unwrap())
            .unwrap();
        srq
    });
    let target = node.open(&Options::xrc_target(&domain)).unwrap();
    let mut initiator = pair.client.open(&Options::xrc_initiator()).unwrap();
    pair.join(&initiator, &target);

    for (srq, message) in srqs.into_iter().zip([b"one", b"two"]) {
        initiator
            .post(Request::send(message).srq(srq.number()))
            .unwrap();
        let completion = pair.until(|_| set.poll());
        assert_eq!(completion.srq(), Some(srq));
        assert_eq!(&*completion.into_buffer().unwrap(), message);
    }
    drop(target);
    assert_eq!(pair.client_closed(&initiator), Closed::ByPeer);
}

#[test]
fn a_failed_look_up_is_not_reported_after_the_next_has_begun() {
    let mut pair = Pair::new();
    pair.listener = pair
        .server
        .listen_for(pair.address(), Transport::Ud, 1)
        .unwrap();
    let (client, server) = pair.open(&Options::datagram());
    let nobody = Address::gid(pair.server_gid(), 1);
    pair.client.connect(&client, nobody, b"").unwrap();
    pair.until_true(|pair| {
        let state = pair.client.connection_state(&client);
        matches!(state, Ok(ConnectionState::LookupFailed(_)))
    });

    let request = pair.request(&client, b"");
    pair.server.accept(&request, &server, b"").unwrap();
    pair.until_true(|pair| pair.client.connection_state(&client) == Ok(ConnectionState::Connected));
    assert_eq!(events(&mut pair.client), [Event::Connected(client.id())]);
}

#[test]
fn an_endpoint_finds_a_service_sends_to_it_and_is_answered() {
    let mut pair = Pair::new();
    pair.listener = pair
        .server
        .listen_for(pair.address(), Transport::Ud, 1)
        .unwrap();
    let (mut client, mut server) = pair.open(&Options::datagram());
    pair.client
        .connect(&client, Address::gid(pair.server_gid(), 1), b"")
        .unwrap();
    let reason = Closed::Rejected(RejectReason::NO_LISTENER);
    assert_eq!(
        pair.until(|pair| events(&mut pair.client).pop()),
        Event::LookupFailed(client.id(), reason)
    );
    assert_eq!(
        pair.client.connection_state(&client),
        Ok(ConnectionState::LookupFailed(reason))
    );
    assert_eq!(
        pair.client.wait_connected(&client, LIMIT),
        Err(reason.into())
    );

    // More look-ups than the nodes have places.
    for _ in 0..10 {
        server.receive(pair.server.buffer(256).unwrap()).unwrap();
        client.receive(pair.client.buffer(256).unwrap()).unwrap();
        let request = pair.request(&client, b"");
        pair.server.accept(&request, &server, b"").unwrap();
        pair.until_true(|pair| {
            pair.client.connection_state(&client) == Ok(ConnectionState::Connected)
        });
        client
            .post(Request::send(b"ping").to(&pair.client.destination(&client).unwrap()))
            .unwrap();
        assert_eq!(pair.completion(&mut client).status(), Ok(()));

        let ping = pair.completion(&mut server);
        assert_eq!(&ping.buffer().unwrap()[GRH_LEN..], b"ping");
        server
            .post(Request::send(b"pong").to(&pair.server.sender(&server, &ping).unwrap()))
            .unwrap();
        assert_eq!(pair.completion(&mut server).status(), Ok(()));
        assert_eq!(&pair.returned(&mut client)[GRH_LEN..], b"pong");
    }
}

#[test]
fn a_call_for_another_kind_of_connection_says_which_it_needs() {
    let mut pair = Pair::new();
    let (address, node) = (pair.address(), &mut pair.client);
    let reliable = node.open(&Options::new()).unwrap();
    assert_eq!(node.destination(&reliable).err(), Some(Error::NotDatagram));
    let group = std::net::IpAddr::from([239, 0, 0, 1]);
    assert_eq!(
        node.join_multicast(&reliable, group).err(),
        Some(Error::NotDatagram)
    );
    let domain = node.device_mut().create_xrc_domain().unwrap();
    let target = node.open(&Options::xrc_target(&domain)).unwrap();
    let refusal = node.connect(&target, address, b"").unwrap_err();
    assert!(refusal.to_string().ends_with("an XRC target only accepts"));
}

/// A set with a shared queue of four receives.
fn shared_set(node: &mut SimNode) -> (QueueSet<SimPlatform>, Srq) {
    let pd = node.device_mut().create_pd().unwrap();
    let set = node
        .device_mut()
        .create_queue_set(&SetOptions::new().qps(2).srqs(1).requests(256))
        .unwrap();
    let mut set = node.wait(set).unwrap();
    let srq = node
        .device_mut()
        .create_srq(&mut set, &pd, &SrqOptions::new(4))
        .unwrap();
    let srq = node.wait(srq).unwrap();
    (set, srq)
}

#[test]
fn releasing_connections_in_mid_message_starves_no_shared_queue() {
    let mut pair = Pair::new();
    let (mut set, srq) = shared_set(&mut pair.server);
    for _ in 0..4 {
        set.receive_shared(srq, 0, pair.server.buffer(1 << 16).unwrap())
            .unwrap();
    }
    for _ in 0..6 {
        let server = pair
            .server
            .open_on(&mut set, &Options::new().srq(srq))
            .unwrap();
        let mut client = pair.client.open(&Options::new()).unwrap();
        pair.join(&client, server);
        let mut packets = 0;
        pair.cable.drop_when(move |_, frame| {
            packets += usize::from(management(frame).is_none());
            packets > 2 && management(frame).is_none()
        });
        client.send(pair.client.buffer(1 << 16).unwrap()).unwrap();
        pair.run_for(Duration::from_millis(1));
        pair.server.release(server).unwrap();
        let flushed = pair.until(|_| set.poll());
        assert_eq!(flushed.status(), Err(Failure::Flushed));
        set.receive_shared(srq, 0, flushed.into_buffer().unwrap())
            .unwrap();
        pair.client_closed(&client);
        assert!(set.poll().is_none());
    }
}

#[test]
fn an_overrun_ends_its_connection_with_the_cause_after_what_had_arrived() {
    let mut pair = Pair::new();
    let (mut client, mut server) = pair.connected(&Options::new());
    let (mut other_client, mut other_server) = pair.connected(&Options::new());
    let qp = server.id().qp();
    pair.server_card.inject(Fault::CqOverrun {
        qp: Some(qp.number().get()),
        after: 1,
    });
    for _ in 0..3 {
        server.receive(pair.server.buffer(64).unwrap()).unwrap();
        client.send(b"message").unwrap();
    }
    assert_eq!(
        pair.server_closed(&server),
        Closed::Failed(Failure::CqOverrun)
    );
    let diagnosis = pair.server.device().diagnose(server.queues(), qp).unwrap();
    assert!(
        diagnosis
            .to_string()
            .contains("the completion queue overran")
    );
    let returned: Vec<_> = std::iter::from_fn(|| server.poll())
        .map(|done| (done.status(), done.into_buffer().unwrap().len()))
        .collect();
    let lost = (Err(Failure::CqOverrun), 0);
    assert_eq!(returned, [(Ok(()), 7), lost, lost]);
    pair.client_closed(&client);
    pair.transfer(&mut other_client, &mut other_server, 100);
    drop((client, server, other_client, other_server));
    pair.finish();
}

#[test]
fn a_message_behind_a_failed_send_comes_before_the_error() {
    let mut pair = Pair::new();
    pair.listener = pair
        .server
        .listen_for(pair.address(), Transport::Uc, 1)
        .unwrap();
    let (mut client, mut server) = pair.connected(&Options::unreliable());
    let elsewhere = pair.server.device_mut().create_pd().unwrap();
    let foreign = pair
        .server
        .device_mut()
        .register(&elsewhere, vec![0; 64])
        .unwrap();
    let foreign = pair.server.wait(foreign).unwrap();
    server.receive(pair.server.buffer(64).unwrap()).unwrap();
    server.send(foreign).unwrap();
    pair.run_for(Duration::from_millis(1));
    client.send(b"behind").unwrap();
    pair.run_for(Duration::from_millis(1));
    let message = server.wait(&mut pair.server, LIMIT).unwrap();
    assert_eq!(&**message.buffer().unwrap(), b"behind");
    assert_eq!(
        server.wait(&mut pair.server, LIMIT).unwrap_err(),
        Closed::Failed(Failure::LocalProtection).into()
    );
}

#[test]
fn connections_in_one_set_share_its_receives() {
    let mut pair = Pair::new();
    let (mut set, srq) = shared_set(&mut pair.server);
    for _ in 0..2 {
        set.receive_shared(srq, 0, pair.server.buffer(64).unwrap())
            .unwrap();
        let server = pair
            .server
            .open_on(&mut set, &Options::new().srq(srq))
            .unwrap();
        let mut client = pair.client.open(&Options::new()).unwrap();
        pair.join(&client, server);
        client.send(b"shared").unwrap();
        let completion = pair.until(|_| set.poll());
        assert_eq!(
            (completion.qp(), completion.tag() as usize),
            (Some(server.qp()), server.index())
        );
        assert_eq!(&*completion.into_buffer().unwrap(), b"shared");
        pair.server.release(server).unwrap();
        assert_eq!(pair.client_closed(&client), Closed::ByPeer);
    }
}
