use bareverbs_mlx4::QKey;

use super::*;
use crate::wire::cm::{Apr, Rep, Req};

#[test]
fn both_sides_settle_on_the_same_terms() {
    let mut pair = Pair::new();
    let asks = Offer {
        responder_resources: 2,
        initiator_depth: 16,
        retry_count: 5,
        rnr_retry_count: 3,
        ..offer(0x11)
    };
    let gives = Offer {
        responder_resources: 4,
        initiator_depth: 8,
        rnr_retry_count: 6,
        ..offer(0x22)
    };
    let (client, server) = pair.request(&asks);
    pair.accept(server, &gives, &[]);
    pair.server_sends(&[REP]);
    assert_eq!(pair.client.next_change(), Some(client));
    assert_eq!(
        pair.states(client, server),
        [State::Replied, State::ReplySent]
    );

    let (near, far) = (
        pair.client.agreement(client).unwrap(),
        pair.server.agreement(server).unwrap(),
    );
    assert_eq!((near.remote_qpn, far.remote_qpn), (gives.qpn, asks.qpn));
    assert_eq!(
        (near.send_psn, near.receive_psn),
        (far.receive_psn, far.send_psn)
    );
    assert_eq!((near.initiator_depth, far.responder_resources), (4, 4));
    assert_eq!((near.responder_resources, far.initiator_depth), (2, 2));
    assert_eq!((near.retry_count, far.retry_count), (5, 5));
    assert_eq!((near.rnr_retry_count, far.rnr_retry_count), (6, 3));
    assert_eq!((near.ack_timeout, far.ack_timeout), (16, 16));
    assert_eq!(
        (far.path.av.remote_gid, far.path.rate),
        (near.path.av.local_gid, 7)
    );
    assert_eq!(far.path.av.remote_lid.get(), CLIENT_LID);
}

#[test]
fn an_established_connection_has_no_timer() {
    let mut pair = Pair::new();
    pair.connect(1);
    assert_eq!(
        [pair.client.deadline(), pair.server.deadline()],
        [Instant::NEVER; 2]
    );
}

#[test]
fn each_lost_message_is_made_up_for() {
    let mut pair = Pair::new();
    let client = pair.start(&SERVICE, &offer(1), &[]);
    pair.client_loses(&[REQ]);
    pair.await_client();
    pair.client_sends(&[REQ]);
    let server = pair.server.take_request(pair.listener).unwrap();
    pair.accept(server, &offer(2), &[]);
    pair.server_loses(&[REP]);
    pair.await_server();
    pair.server_sends(&[REP]);
    pair.client.confirm(client, &[]).unwrap();
    pair.client_loses(&[RTU]);
    pair.await_server();
    pair.server_sends(&[REP]);
    pair.client_sends(&[RTU]);
    assert_eq!(pair.states(client, server), [State::Established; 2]);
}

#[test]
fn a_silent_peer_is_asked_a_stated_number_of_times() {
    let mut pair = Pair::new();
    let client = pair.start(
        &SERVICE,
        &Offer {
            retries: 3,
            ..offer(1)
        },
        &[],
    );
    for _ in 0..4 {
        pair.client_loses(&[REQ]);
        pair.await_client();
    }
    assert_eq!(rejection(&pair.client_loses(&[REJ])), RejectReason::TIMEOUT);
    assert_eq!(pair.client.state(client), State::Closed(Ending::TimedOut));
    assert_eq!(pair.now, Instant::ZERO + 4 * timers::duration(18));
}

#[test]
fn data_that_overtakes_the_rtu_establishes_the_connection() {
    let mut pair = Pair::new();
    let (client, server) = pair.request(&offer(1));
    pair.accept(server, &offer(2), &[]);
    pair.server_sends(&[REP]);
    pair.client.confirm(client, b"late").unwrap();
    let rtu = pair.client_loses(&[RTU]);
    pair.server.data_arrived(server);
    assert_eq!(
        (pair.server.state(server), pair.server.deadline()),
        (State::Established, Instant::NEVER)
    );
    pair.deliver_to_server(&rtu[0]);
    assert!(
        pair.server
            .private_data(server, Stage::Progress)
            .starts_with(b"late")
    );
}

#[test]
fn a_slow_program_is_waited_for_but_not_for_ever() {
    let mut pair = Pair::new();
    let (client, server) = pair.request(&Offer {
        retries: 1,
        ..offer(1)
    });
    while pair.client.deadline() < pair.server.deadline() {
        pair.await_client();
        pair.client_sends(&[REQ]);
        pair.server_sends(&[MRA]);
        assert!(pair.server.waiting_transport(pair.listener).is_none());
    }
    pair.await_server();
    assert_eq!(
        pair.now,
        Instant::ZERO + timers::duration(timers::SERVICE_TIMEOUT)
    );
    pair.server_sends(&[REJ]);
    let refused = Ending::Rejected(RejectReason::NO_RESOURCES);
    assert_eq!(
        pair.states(client, server),
        [refused, Ending::TimedOut].map(State::Closed)
    );
}

#[test]
fn endless_acknowledgements_do_not_keep_a_request_alive() {
    let mut pair = Pair::new();
    let (client, server) = pair.request(&offer(1));
    pair.server.acknowledge(pair.now, server, 20, &[]).unwrap();
    let mra = pair.server_loses(&[MRA]);
    while pair.client.state(client) == State::RequestSent {
        pair.deliver_to_client(&mra[0]);
        pair.await_client();
        drain(&mut pair.client, pair.now);
        assert!(pair.now < Instant::ZERO + Duration::from_secs(22));
    }
    assert!(pair.now > Instant::ZERO + Duration::from_secs(20));
}

#[test]
fn a_repeated_reply_is_acknowledged_while_the_queue_pair_comes_up() {
    let mut pair = Pair::new();
    let (_, server) = pair.request(&offer(1));
    pair.accept(server, &offer(2), &[]);
    let rep = pair.server_sends(&[REP]);
    pair.deliver_to_client(&rep[0]);
    pair.client_sends(&[MRA]);
    assert_eq!(pair.server.private_data(server, Stage::Progress), [0; 222]);
}

#[test]
fn a_lost_rejection_is_repeated_without_asking_the_program_again() {
    let mut pair = Pair::new();
    let (client, server) = pair.request(&offer(1));
    pair.server
        .reject(pair.now, server, RejectReason::APPLICATION, b"busy")
        .unwrap();
    pair.server.release(pair.now, server);
    pair.server_loses(&[REJ]);
    pair.await_client();
    pair.client_sends(&[REQ]);
    pair.server_sends(&[REJ]);
    assert!(pair.server.waiting_transport(pair.listener).is_none());
    assert_eq!(
        pair.client.state(client),
        State::Closed(Ending::Rejected(RejectReason::APPLICATION))
    );
    assert!(
        pair.client
            .private_data(client, Stage::Closing)
            .starts_with(b"busy")
    );
}

#[test]
fn reject_reasons_have_names() {
    let text = |code| std::format!("{}", RejectReason::new(code));
    assert_eq!(text(10), "stale connection (reason 10)");
    assert_eq!(text(28), "refused by the application (reason 28)");
    assert_eq!(text(999), "unknown (reason 999)");
    assert!(
        RejectReason::STALE_CONNECTION.is_retryable() && !RejectReason::NO_LISTENER.is_retryable()
    );
}

#[test]
fn every_pair_of_mtus_agrees_on_the_smaller() {
    for (near, far) in Mtu::ALL
        .into_iter()
        .flat_map(|near| Mtu::ALL.map(|far| (near, far)))
    {
        let mut pair = Pair {
            server_mtu: far,
            ..Pair::new()
        };
        let client = pair.start(
            &SERVICE,
            &Offer {
                mtu: near,
                ..offer(1)
            },
            &[],
        );
        pair.client_sends(&[REQ]);
        if near > far {
            assert_eq!(
                rejection(&pair.server_sends(&[REJ])),
                RejectReason::INVALID_MTU
            );
            pair.await_client();
            pair.client_sends(&[REQ]);
        }
        let server = pair.finish(client, 2);
        let agreed = [pair.client.agreement(client), pair.server.agreement(server)];
        assert_eq!(
            agreed.map(|terms| terms.unwrap().path.mtu),
            [near.min(far); 2]
        );
    }
}

#[test]
fn xrc_uses_the_fields_that_linux_does() {
    let mut pair = Pair::listening(&SERVICE, Transport::Xrc, 1, 2);
    let xrc = |qpn| Offer {
        transport: Transport::Xrc,
        responder_resources: 4,
        initiator_depth: 4,
        ..offer(qpn)
    };
    let client = pair.start(&SERVICE, &xrc(0x11), &[]);
    let req = *pair.client_sends(&[REQ])[0].body::<Req>();
    assert_eq!(
        (req.service.transport(), req.limits.extended_transport()),
        (3, 1)
    );
    assert_eq!(
        [
            req.qpn.extra(),
            req.start.retry_count(),
            req.limits.rnr_retry_count()
        ],
        [0; 3]
    );
    let server = pair.server.take_request(pair.listener).unwrap();
    assert_eq!(
        pair.server.accept(server, &offer(0x22), &[]),
        Err(Error::WrongTransport)
    );
    pair.accept(server, &xrc(0x22), &[]);
    let rep = *pair.server_sends(&[REP])[0].body::<Rep>();
    assert_eq!(
        (rep.qpn.number(), rep.eecn.number(), rep.terms.srq()),
        (0, 0x22, true)
    );
    let terms = pair.client.agreement(client).unwrap();
    assert_eq!(
        (
            terms.remote_qpn.get(),
            terms.initiator_depth,
            terms.retry_count
        ),
        (0x22, 4, 7)
    );
}

#[test]
fn a_datagram_service_is_looked_up_despite_a_lost_answer() {
    let mut pair = Pair::listening(&SERVICE, Transport::Ud, 1, 2);
    let datagram = Offer {
        transport: Transport::Ud,
        qkey: QKey::new(0x0123_4567),
        ..offer(0x22)
    };
    let client = pair.start(&SERVICE, &datagram, &pattern(216));
    pair.client_sends(&[SIDR_REQ]);
    let server = pair.server.take_request(pair.listener).unwrap();
    assert_eq!(
        pair.server.private_data(server, Stage::Opening),
        pattern(216)
    );
    assert!(
        pair.server
            .accept(server, &datagram, &pattern(137))
            .is_err()
    );
    pair.accept(server, &datagram, &pattern(136));
    pair.server.release(pair.now, server);
    pair.server_loses(&[SIDR_REP]);
    pair.await_client();
    pair.client_sends(&[SIDR_REQ]);
    pair.server_sends(&[SIDR_REP]);
    let found = pair.client.agreement(client).unwrap();
    assert_eq!(
        (found.remote_qpn, found.remote_qkey),
        (datagram.qpn, datagram.qkey)
    );
    assert_eq!(
        pair.client.private_data(client, Stage::Opening),
        pattern(136)
    );
    pair.client.release(pair.now, client);
    pair.client_loses(&[]);
}

#[test]
fn a_refused_look_up_says_why() {
    let mut pair = Pair::listening(&SERVICE, Transport::Ud, 1, 2);
    let datagram = Offer {
        transport: Transport::Ud,
        ..offer(1)
    };
    let unknown = pair.start(&Service::Id(ServiceId::new(9)), &datagram, &[]);
    let refused = pair.start(&SERVICE, &datagram, &[]);
    pair.client_sends(&[SIDR_REQ; 2]);
    let server = pair.server.take_request(pair.listener).unwrap();
    pair.server
        .reject(pair.now, server, RejectReason::APPLICATION, &pattern(136))
        .unwrap();
    pair.server_sends(&[SIDR_REP; 2]);
    assert_eq!(
        [unknown, refused].map(|id| pair.client.state(id)),
        [RejectReason::NO_LISTENER, RejectReason::APPLICATION]
            .map(|reason| State::Closed(Ending::Rejected(reason)))
    );
    assert_eq!(
        pair.client.private_data(refused, Stage::Closing),
        pattern(136)
    );
}

#[test]
fn an_alternate_path_is_declined_and_the_connection_stays() {
    let mut pair = Pair::new();
    let (client, server) = pair.connect(1);
    let mut lap = pair.client.slots[client.index()].outgoing;
    lap.header.attribute.set(attribute::LAP);
    pair.deliver_to_server(&lap);
    assert_eq!(
        pair.server_sends(&[attribute::APR])[0].body::<Apr>().status,
        2
    );
    assert_eq!(pair.states(client, server), [State::Established; 2]);
}

#[test]
fn ten_thousand_connections_come_and_go() {
    const COUNT: usize = 10_000;
    let mut pair = Pair::listening(&SERVICE, Transport::Rc, 1, COUNT);
    let all: Vec<_> = (0..COUNT as u32).map(|qpn| pair.connect(qpn)).collect();
    assert_eq!(
        pair.client.open(&SERVICE, &offer(0), &[]),
        Err(Error::TooManyConnections(COUNT))
    );
    for (client, server) in all {
        pair.client.release(pair.now, client);
        pair.client_sends(&[DREQ]);
        pair.server.release(pair.now, server);
        pair.server_sends(&[DREP]);
    }
    // Every slot is in timewait, which gives way.
    pair.connect(0);
}
