//! Every message carries its whole capacity unchanged, and refuses one byte more.

use std::time::Duration;

use bareverbs::{
    Address, Closed, CmError, ConnectionState, Error, Event, Options, PortSpace, RejectReason,
    ServiceId, Stage, Transport,
};
use bareverbs_sim::Direction;

use crate::pair::*;

/// Checks that `send` refuses one byte over `capacity` with nothing sent, then gives it all that fits.
#[track_caller]
fn fill(
    pair: &mut Pair,
    capacity: usize,
    mut send: impl FnMut(&mut Pair, &[u8]) -> Result<(), Error>,
) {
    let frames = |pair: &Pair| {
        [Direction::Forward, Direction::Backward].map(|way| pair.cable.traffic(way).frames)
    };
    pair.run_for(Duration::from_millis(1));
    let before = frames(pair);
    let error = send(pair, &pattern(capacity + 1)).unwrap_err();
    assert!(
        matches!(error, Error::Cm(CmError::PrivateDataTooLong { limit, .. }) if limit == capacity),
        "{error}"
    );
    assert!(error.to_string().contains(&capacity.to_string()));
    pair.run_for(Duration::from_millis(1));
    assert_eq!(frames(pair), before);
    send(pair, &pattern(capacity)).unwrap();
}

#[test]
fn each_message_of_a_connection_carries_its_capacity() {
    let mut pair = Pair::new();
    let (client, server) = pair.open(&Options::new().manual_replies(true));

    fill(&mut pair, 92, |pair, data| {
        pair.client.connect(&client, pair.address(), data)
    });
    let request = pair.until(|pair| pair.server.next_request(pair.listener).unwrap());
    assert_eq!(request.private_data(), pattern(92));

    fill(&mut pair, 222, |pair, data| {
        pair.server.postpone(&request, LIMIT, data)
    });
    pair.until_true(|pair| pair.client.private_data(&client, Stage::Progress) == pattern(222));

    fill(&mut pair, 196, |pair, data| {
        pair.server.accept(&request, &server, data)
    });
    pair.until_true(|pair| pair.client.connection_state(&client) == Ok(ConnectionState::Replied));
    assert_eq!(
        pair.client.private_data(&client, Stage::Opening),
        pattern(196)
    );

    fill(&mut pair, 224, |pair, data| {
        pair.client.confirm(&client, data)
    });
    pair.establish(&client, &server);
    assert_eq!(
        pair.server.private_data(&server, Stage::Progress),
        pattern(224)
    );

    fill(&mut pair, 220, |pair, data| {
        pair.client.disconnect(&client, data)
    });
    assert_eq!(pair.server_closed(&server), Closed::ByPeer);
    assert_eq!(
        pair.server.private_data(&server, Stage::Closing),
        pattern(220)
    );

    fill(&mut pair, 224, |pair, data| {
        pair.server.disconnect(&server, data)
    });
    assert_eq!(pair.client_closed(&client), Closed::Here);
    assert_eq!(
        pair.client.private_data(&client, Stage::Closing),
        pattern(224)
    );

    let (near, far) = (client.id(), server.id());
    assert_eq!(
        events(&mut pair.client),
        [
            Event::Replied(near),
            Event::Connected(near),
            Event::Closed(near, Closed::Here)
        ]
    );
    assert_eq!(
        events(&mut pair.server),
        [Event::Connected(far), Event::Closed(far, Closed::ByPeer)]
    );
}

#[test]
fn a_reject_has_its_reason_by_name_and_its_private_data() {
    let mut pair = Pair::new();
    let (client, server) = pair.open(&Options::new());
    let request = pair.request(&client, b"");
    fill(&mut pair, 148, |pair, data| {
        pair.server.reject(&request, data)
    });
    assert_eq!(
        pair.client_closed(&client),
        Closed::Rejected(RejectReason::APPLICATION)
    );
    assert_eq!(
        pair.client.private_data(&client, Stage::Closing),
        pattern(148)
    );
    assert_eq!(
        pair.server.accept(&request, &server, b""),
        Err(Error::RequestGone)
    );

    let unheard = pair.client.open(&Options::new()).unwrap();
    pair.client
        .connect(
            &unheard,
            Address::service(pair.server_gid(), ServiceId::new(1)),
            b"",
        )
        .unwrap();
    let reason = pair.client_closed(&unheard);
    assert_eq!(reason, Closed::Rejected(RejectReason::NO_LISTENER));
    assert!(reason.to_string().contains("listen"), "{reason}");
}

#[test]
fn a_look_up_and_its_answer_carry_their_capacity() {
    let mut pair = Pair::new();
    let listener = pair
        .server
        .listen_for(pair.address(), Transport::Ud, 1)
        .unwrap();
    let (client, server) = pair.open(&Options::datagram());
    fill(&mut pair, 216, |pair, data| {
        pair.client.connect(&client, pair.address(), data)
    });
    let request = pair.until(|pair| pair.server.next_request(listener).unwrap());
    assert_eq!(request.private_data(), pattern(216));
    fill(&mut pair, 136, |pair, data| {
        pair.server.accept(&request, &server, data)
    });
    pair.until_true(|pair| pair.client.connection_state(&client) == Ok(ConnectionState::Connected));
    assert_eq!(
        pair.client.private_data(&client, Stage::Opening),
        pattern(136)
    );
}

#[test]
fn short_private_data_arrives_as_the_whole_field_padded_with_zeros() {
    let mut pair = Pair::new();
    let client = pair.client.open(&Options::new()).unwrap();
    let mut expected = b"WHAZ UP SERVER?".to_vec();
    let request = pair.request(&client, &expected);
    expected.resize(92, 0);
    assert_eq!(request.private_data(), expected);
}

#[test]
fn by_gid_and_port_what_linux_would_alter_or_refuse_is_an_error_that_names_the_cure() {
    let mut pair = Pair::new();
    let address = Address::gid(pair.server_gid(), 7471);
    let listener = pair.server.listen(address).unwrap();
    let client = pair.client.open(&Options::new()).unwrap();
    for (data, fault) in [
        (&b"WHAZ UP SERVER?"[..], CmError::LooksLikeIpHeader),
        (b"\x01", CmError::FirstByteNotZero),
    ] {
        assert_eq!(
            pair.client.connect(&client, address, data),
            Err(fault.into())
        );
        assert!(fault.to_string().contains("connect by IP or service ID"));
    }
    let data = [vec![0, 0], pattern(90)].concat();
    pair.client.connect(&client, address, &data).unwrap();
    assert_eq!(
        pair.until(|pair| pair.server.next_request(listener).unwrap())
            .private_data(),
        data
    );
}

#[test]
fn the_listener_decides_how_a_request_is_read_never_the_payload() {
    let mut pair = Pair::new();
    let listener = pair.server.listen("gid:7471".parse().unwrap()).unwrap();
    let same_service =
        Address::service(pair.server_gid(), ServiceId::for_port(PortSpace::Ib, 7471));
    let like_an_ip_header = [vec![0, 0x40], pattern(90)].concat();
    let client = pair.client.open(&Options::new()).unwrap();
    pair.client
        .connect(&client, same_service, &like_an_ip_header)
        .unwrap();
    let request = pair.until(|pair| pair.server.next_request(listener).unwrap());
    assert_eq!(
        (request.private_data(), request.peer_ip()),
        (&like_an_ip_header[..], None)
    );
}

#[test]
fn a_message_is_not_lost_to_the_next_call_before_a_poll() {
    let mut pair = Pair::new();
    let (client, server) = pair.open(&Options::new().manual_replies(true));
    let request = pair.request(&client, b"");
    pair.server.postpone(&request, LIMIT, b"wait").unwrap();
    pair.server.accept(&request, &server, b"").unwrap();
    pair.until_true(|pair| pair.client.connection_state(&client) == Ok(ConnectionState::Replied));
    assert!(
        pair.client
            .private_data(&client, Stage::Progress)
            .starts_with(b"wait")
    );

    pair.client.confirm(&client, b"ready").unwrap();
    pair.client.disconnect(&client, b"").unwrap();
    assert_eq!(pair.server_closed(&server), Closed::ByPeer);
    assert!(
        pair.server
            .private_data(&server, Stage::Progress)
            .starts_with(b"ready")
    );
}

#[test]
fn only_private_data_takes_memory_and_a_message_that_finds_none_is_repeated() {
    let mut pair = Pair::new();
    let (client, server) = pair.connected(&Options::new());
    assert_eq!(pair.server.private_data(&server, Stage::Progress), [0; 224]);
    let tables = |pair: &Pair| pair.server_card.memory_in_use().table_bytes;
    let before = tables(&pair);

    pair.client_card.fail_allocation(1);
    let refused = pair.client.disconnect(&client, b"bye").unwrap_err();
    assert!(
        refused.to_string().contains("out of table memory"),
        "{refused}"
    );
    pair.server_card.fail_allocation(1);
    pair.client.disconnect(&client, b"bye").unwrap();
    pair.run_for(Duration::from_millis(100));
    assert_eq!(closed(&pair.server, server.id()), None);
    assert_eq!(pair.server_closed(&server), Closed::ByPeer);
    assert!((pair.server.private_data(&server, Stage::Closing)).starts_with(b"bye\0"));
    assert_eq!(tables(&pair) - before, 256);
}
