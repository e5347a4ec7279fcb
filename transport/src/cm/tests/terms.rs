//! What a request and a reply say on the wire, and what is made of it.

use bareverbs_mlx4::PKey;
use zerocopy::IntoBytes;

use super::*;
use crate::wire::cm::{Rej, Rep, Req, SidrReq};

fn generous() -> Offer {
    Offer {
        shared_receive_queue: true,
        responder_resources: 3,
        initiator_depth: 5,
        retry_count: 6,
        rnr_retry_count: 2,
        mtu: Mtu::Bytes1024,
        response_timeout: 17,
        retries: 9,
        ..offer(0x12_3456)
    }
}

fn request_along(pair: &mut Pair, offer: &Offer, av: AddressVector) -> Mad {
    let id = pair.client.open(&SERVICE, offer, &[]).unwrap();
    let path = Path { av, ..path() };
    pair.client.start(pair.now, id, &path, None).unwrap();
    drain(&mut pair.client, pair.now)[0]
}

/// The bytes are worked out from the tables in chapter 12 of the specification.
#[test]
fn a_request_and_its_reply_have_each_field_where_the_specification_puts_it() {
    let mut pair = Pair::new();
    let av = AddressVector {
        service_level: 0xa,
        traffic_class: 0x5b,
        flow_label: 0xc_def1,
        hop_limit: 1,
        ..path().av
    };
    let req = request_along(&mut pair, &generous(), av);
    let body = req.body;
    assert_eq!(body[8..24], (0x1234 << 64 | 1u128).to_be_bytes());
    assert_eq!(
        body[32..44],
        [0x12, 0x34, 0x56, 3, 0, 0, 0, 5, 0, 0, 0, 17 << 3 | 1]
    );
    assert_eq!(
        body[47..56],
        [17 << 3 | 6, 0xff, 0xff, 3 << 4 | 2, 9 << 4 | 8, 0, 1, 0, 2]
    );
    assert_eq!(body[88..96], [0xcd, 0xef, 0x10, 7, 0x5b, 1, 0xa8, 16 << 3]);

    pair.deliver_to_server(&req);
    let server = pair.server.take_request(pair.listener).unwrap();
    pair.accept(server, &generous(), &[]);
    let rep = pair.server_loses(&[REP])[0];
    assert_eq!(rep.header.transaction, req.header.transaction);
    assert_eq!(rep.body[4..8], body[..4]);
    assert_eq!(rep.body[12..20], [0x12, 0x34, 0x56, 0, 0, 0, 0, 0]);
    assert_eq!(
        rep.body[24..28],
        [3, 3, ACK_DELAY << 3 | 1 << 1 | 1, 2 << 5 | 1 << 4]
    );
    assert_eq!(rep.body[28..36], 2u64.to_be_bytes());

    let back = Path {
        av: AddressVector {
            remote_lid: Lid::new(CLIENT_LID),
            local_gid: av.remote_gid,
            remote_gid: av.local_gid,
            ..av
        },
        local_lid: Lid::UNASSIGNED,
        mtu: Mtu::Bytes1024,
        rate: 7,
        packet_lifetime: 15,
    };
    assert_eq!(pair.server.agreement(server).unwrap().path, back);
}

#[test]
fn a_routed_request_names_no_lids_and_is_answered_at_its_packets_addresses() {
    let mut pair = Pair::new();
    let routed = AddressVector {
        hop_limit: 2,
        ..path().av
    };
    let req = request_along(&mut pair, &offer(1), routed);
    let primary = req.body::<Req>().primary;
    assert_eq!(
        [primary.local_lid.get(), primary.remote_lid.get()],
        [0xffff; 2]
    );
    assert!(!primary.class.subnet_local());

    let from = AddressVector {
        global: true,
        remote_gid: "fec0::9".parse().unwrap(),
        ..from_lid(CLIENT_LID)
    };
    pair.server.receive(pair.now, &from, &req, Mtu::Bytes4096);
    let server = pair.server.take_request(pair.listener).unwrap();
    let av = pair.server.agreement(server).unwrap().path.av;
    assert_eq!((av.remote_gid, av.hop_limit), (from.remote_gid, 2));
}

#[test]
fn an_offer_beyond_its_fields_is_cut_to_fit() {
    let beyond = Offer {
        retry_count: 8,
        rnr_retry_count: 8,
        ack_timeout: Some(32),
        response_timeout: 32,
        retries: 16,
        ..offer(1)
    };
    let req = *request_along(&mut Pair::new(), &beyond, path().av).body::<Req>();
    let counts = [
        req.start.retry_count(),
        req.limits.rnr_retry_count(),
        req.limits.max_retries(),
    ];
    assert_eq!(counts, [7, 7, 15]);
    assert_eq!(
        [
            req.primary.class.ack_timeout(),
            req.start.local_response_timeout()
        ],
        [31; 2]
    );
}

#[test]
fn only_a_side_that_receives_from_a_shared_queue_says_so() {
    for (transport, shares, said) in [
        (Transport::Rc, false, false),
        (Transport::Uc, true, true),
        (Transport::Xrc, true, false),
    ] {
        let offer = Offer {
            transport,
            shared_receive_queue: shares,
            ..offer(1)
        };
        let req = request_along(&mut Pair::new(), &offer, path().av);
        assert_eq!(req.body::<Req>().limits.srq(), said);
    }
}

#[test]
fn a_look_up_names_its_partition() {
    let datagram = Offer {
        transport: Transport::Ud,
        ..offer(1)
    };
    let av = AddressVector {
        pkey: PKey::new(0x8123),
        ..path().av
    };
    let mad = request_along(&mut Pair::new(), &datagram, av);
    assert_eq!(mad.body::<SidrReq>().pkey, 0x8123);
}

#[test]
fn a_timeout_is_a_round_trip_and_the_far_sides_delay_to_the_nearest_power_of_two() {
    let timeouts = [8, 9, 10, 11, 12, 13].map(|delay| timers::round_trip_and(10, delay));
    assert_eq!(timeouts, [11, 11, 12, 12, 13, 13]);
    assert_eq!(timers::round_trip_and(255, 31), 31);
    assert_eq!(timers::duration(3), Duration::from_nanos(32_768));
}

#[test]
fn what_is_not_for_this_manager_is_ignored_and_another_version_refused() {
    let mut pair = Pair::new();
    let req = request_along(&mut pair, &offer(1), path().av);
    let changed = |mut mad: Mad, offset: usize| {
        mad.as_mut_bytes()[offset] += 1;
        mad
    };
    let [base_version, class, class_version, method] = [0, 1, 2, 3];
    for field in [base_version, class, method] {
        pair.deliver_to_server(&changed(req, field));
        pair.server_loses(&[]);
    }
    pair.deliver_to_server(&changed(req, class_version));
    assert_eq!(
        rejection(&pair.server_loses(&[REJ])),
        RejectReason::INVALID_CLASS_VERSION
    );
    assert!(pair.server.waiting_transport(pair.listener).is_none());

    // No connection has these IDs, which only a message of our version is told.
    let mut rep = req;
    rep.header.attribute.set(REP);
    rep.body_mut::<Rep>().ids.remote.set(7);
    pair.deliver_to_server(&changed(rep, class_version));
    pair.server_loses(&[]);
    pair.deliver_to_server(&rep);
    let rej = pair.server_loses(&[REJ]);
    assert_eq!(rejection(&rej), RejectReason::INVALID_COMMUNICATION_ID);
    assert_eq!(rej[0].body::<Rej>().ids.local, 7);
}

#[test]
fn a_refused_mtu_is_lowered_to_the_one_named_or_by_a_step_and_never_raised() {
    for (asked, named, next) in [
        (Mtu::Bytes4096, 2, Some(2)),
        (Mtu::Bytes4096, 0, Some(4)),
        (Mtu::Bytes1024, 3, None),
        (Mtu::Bytes1024, 5, None),
        (Mtu::Bytes256, 0, None),
    ] {
        let mut pair = Pair::new();
        let (client, server) = pair.request(&Offer {
            mtu: asked,
            ..offer(1)
        });
        pair.server
            .reject(pair.now, server, RejectReason::INVALID_MTU, &[])
            .unwrap();
        let mut rej = pair.server_loses(&[REJ])[0];
        rej.body_mut::<Rej>().information[0] = named << 4;
        pair.deliver_to_client(&rej);
        pair.await_client();
        let again = drain(&mut pair.client, pair.now);
        assert_eq!(
            again.first().map(|req| req.body::<Req>().limits.mtu()),
            next
        );
        assert_eq!(
            pair.client.state(client) == State::RequestSent,
            next.is_some()
        );
    }
}
