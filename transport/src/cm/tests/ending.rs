use super::*;
use crate::wire::cm::{Dreq, Number, Rej, Req, subject};

const STALE: State = State::Closed(Ending::Rejected(RejectReason::STALE_CONNECTION));

#[test]
fn every_message_carries_its_full_capacity_and_not_a_byte_more() {
    #[track_caller]
    fn fills<T: core::fmt::Debug>(
        message: CmMessage,
        limit: usize,
        mut send: impl FnMut(&[u8]) -> Result<T, Error>,
    ) -> T {
        let length = limit + 1;
        assert_eq!(
            send(&pattern(length)).unwrap_err(),
            Error::PrivateDataTooLong {
                message,
                length,
                limit
            }
        );
        send(&pattern(limit)).unwrap()
    }
    let mut pair = Pair::new();
    let now = pair.now;
    let client = fills(CmMessage::Request, 92, |data| {
        pair.client.open(&SERVICE, &offer(1), data)
    });
    pair.client.start(now, client, &path(), None).unwrap();
    pair.client_sends(&[REQ]);
    let server = pair.server.take_request(pair.listener).unwrap();
    assert_eq!(
        pair.server.private_data(server, Stage::Opening),
        pattern(92)
    );

    fills(CmMessage::Acknowledgement, 222, |data| {
        pair.server.acknowledge(now, server, 20, data)
    });
    pair.server_sends(&[MRA]);
    fills(CmMessage::Reply, 196, |data| {
        pair.server.accept(server, &offer(2), data)
    });
    pair.server.reply(now, server).unwrap();
    pair.server_sends(&[REP]);
    fills(CmMessage::ReadyToUse, 224, |data| {
        pair.client.confirm(client, data)
    });
    pair.client_sends(&[RTU]);
    fills(CmMessage::DisconnectRequest, 220, |data| {
        pair.client.disconnect(now, client, data)
    });
    pair.client_sends(&[DREQ]);
    fills(CmMessage::DisconnectReply, 224, |data| {
        pair.server.disconnect(now, server, data)
    });
    pair.server_sends(&[DREP]);

    let stages = [Stage::Opening, Stage::Progress, Stage::Closing];
    assert_eq!(
        stages.map(|stage| pair.client.private_data(client, stage)),
        [196, 222, 224].map(pattern)
    );
    assert_eq!(
        stages.map(|stage| pair.server.private_data(server, stage)),
        [92, 224, 220].map(pattern)
    );
    assert_eq!(
        pair.states(client, server),
        [Ending::Local, Ending::Peer].map(State::Closed)
    );

    let (client, server) = pair.request(&offer(3));
    fills(CmMessage::Reject, 148, |data| {
        pair.server
            .reject(now, server, RejectReason::APPLICATION, data)
    });
    pair.server_sends(&[REJ]);
    assert_eq!(
        pair.client.private_data(client, Stage::Closing),
        pattern(148)
    );
}

#[test]
fn crossing_disconnects_close_both_sides() {
    let mut pair = Pair::new();
    let (client, server) = pair.connect(1);
    pair.client.disconnect(pair.now, client, &[]).unwrap();
    pair.server.disconnect(pair.now, server, &[]).unwrap();
    let crossing = pair.server_loses(&[DREQ]);
    pair.client_sends(&[DREQ]);
    pair.deliver_to_client(&crossing[0]);
    pair.server_sends(&[DREP]);
    pair.client_sends(&[DREP]);
    assert_eq!(
        pair.states(client, server),
        [State::Closed(Ending::Local); 2]
    );
}

#[test]
fn timewait_repeats_a_lost_drep_and_refuses_an_old_request() {
    let mut pair = Pair::new();
    let client = pair.start(&SERVICE, &offer(1), &[]);
    let old_request = pair.client_sends(&[REQ]);
    let server = pair.finish(client, 2);
    pair.client.disconnect(pair.now, client, &[]).unwrap();
    pair.client_sends(&[DREQ]);
    pair.server.disconnect(pair.now, server, b"bye").unwrap();
    pair.server.release(pair.now, server);
    pair.server_loses(&[DREP]);
    pair.await_client();
    pair.client_sends(&[DREQ]);
    pair.server_sends(&[DREP]);
    assert!(
        pair.client
            .private_data(client, Stage::Closing)
            .starts_with(b"bye")
    );

    pair.deliver_to_server(&old_request[0]);
    assert_eq!(
        rejection(&pair.server_loses(&[REJ])),
        RejectReason::STALE_CONNECTION
    );
    pair.await_server();
    pair.server_loses(&[]);
    assert_eq!(pair.server.deadline(), Instant::NEVER);
}

#[test]
fn disconnecting_from_a_dead_peer_ends() {
    let mut pair = Pair::new();
    let (client, _) = pair.connect(1);
    pair.client.disconnect(pair.now, client, &[]).unwrap();
    for _ in 0..5 {
        pair.client_loses(&[DREQ]);
        pair.await_client();
    }
    pair.client_loses(&[]);
    assert_eq!(pair.client.state(client), State::Closed(Ending::Local));
}

#[test]
fn a_dreq_for_another_queue_pair_is_ignored() {
    let mut pair = Pair::new();
    let (client, server) = pair.connect(1);
    pair.client.disconnect(pair.now, client, &[]).unwrap();
    let mut dreq = pair.client_loses(&[DREQ])[0];
    dreq.body_mut::<Dreq>().remote_qpn = Number::new().with_number(99);
    pair.deliver_to_server(&dreq);
    pair.server_loses(&[]);
    assert_eq!(pair.server.state(server), State::Established);
}

#[test]
fn a_restarted_client_reconnects_at_the_second_attempt() {
    let mut pair = Pair::new();
    let client = pair.start(&SERVICE, &offer(1), &[]);
    let before = *pair.client_sends(&[REQ])[0].body::<Req>();
    let old = pair.finish(client, 2);

    pair.client = boot(CLIENT_LID, 8, 3);
    let client = pair.start(&SERVICE, &offer(1), &[]);
    let after = *pair.client_sends(&[REQ])[0].body::<Req>();
    assert!(after.local_id != before.local_id && after.start.psn() != before.start.psn());
    assert_eq!(
        rejection(&pair.server_sends(&[REJ, DREQ])[..1]),
        RejectReason::STALE_CONNECTION
    );
    assert_eq!(pair.server.state(old), State::Closed(Ending::Stale));
    pair.client_sends(&[DREP]);
    pair.await_client();
    pair.client_sends(&[REQ]);
    pair.finish(client, 3);
}

#[test]
fn a_restarted_servers_stale_reply_is_rejected_and_the_request_made_again() {
    let mut pair = Pair::new();
    let (old, _) = pair.connect(1);
    pair.server = boot(SERVER_LID, 8, 3);
    pair.listener = pair.server.listen(&SERVICE, Transport::Rc, 1).unwrap();
    let (client, server) = pair.request(&offer(2));
    pair.accept(server, &offer(1), &[]);
    pair.server_sends(&[REP]);
    let rej = pair.client_sends(&[REJ, DREQ])[0];
    assert_eq!(rej.body::<Rej>().cause.subject(), subject::REP);
    pair.server_sends(&[DREP]);
    assert_eq!(pair.client.state(old), State::Closed(Ending::Stale));
    assert_eq!(pair.states(client, server), [State::RequestSent, STALE]);
    pair.await_client();
    pair.client_sends(&[REQ]);
    pair.finish(client, 1);
}

#[test]
fn a_request_whose_every_reply_is_stale_fails_after_five() {
    let mut pair = Pair::listening(&SERVICE, Transport::Rc, 4, 16);
    (0..=active::STALE_RETRIES).for_each(|qpn| _ = pair.connect(qpn.into()));
    pair.server = boot(SERVER_LID, 8, 3);
    pair.listener = pair.server.listen(&SERVICE, Transport::Rc, 1).unwrap();
    let client = pair.start(&SERVICE, &offer(9), &[]);
    for qpn in 0..=active::STALE_RETRIES {
        pair.client_sends(&[REQ]);
        let server = pair.server.take_request(pair.listener).unwrap();
        pair.accept(server, &offer(qpn.into()), &[]);
        pair.server_sends(&[REP]);
        pair.client_sends(&[REJ, DREQ]);
        pair.server_sends(&[DREP]);
        pair.await_client();
    }
    assert_eq!(pair.client.state(client), STALE);
}

#[test]
fn a_slot_is_not_reused_before_its_last_message_has_gone() {
    for last in [REJ, DREQ] {
        let mut pair = Pair::listening(&SERVICE, Transport::Rc, 1, 1);
        pair.client = boot(CLIENT_LID, 2, 1);
        let (_, server) = match last {
            REJ => pair.request(&offer(1)),
            _ => pair.connect(1),
        };
        pair.server.release(pair.now, server);
        assert!(pair.server.is_held_up());
        assert!(pair.server.open(&SERVICE, &offer(2), &[]).is_err());
        pair.start(&SERVICE, &offer(2), &[]);
        pair.client_sends(&[REQ]);
        // The request gets no answer, so it comes again.
        pair.server_loses(&[last]);
        assert!(!pair.server.is_held_up());
        pair.server.open(&SERVICE, &offer(2), &[]).unwrap();
    }
}

#[test]
fn timewait_outlasts_a_message_that_has_not_gone() {
    let mut pair = Pair::new();
    let (_, server) = pair.request(&offer(1));
    pair.server.release(pair.now, server);
    pair.now += Duration::from_secs(3600);
    pair.server_loses(&[REJ]);
    pair.await_server();
    pair.server_loses(&[]);
    assert_eq!(pair.server.deadline(), Instant::NEVER);
}

#[test]
fn a_peer_that_stays_stale_is_reported_after_five_attempts() {
    let mut pair = Pair::new();
    let client = pair.start(&SERVICE, &offer(1), &[]);
    for _ in 0..=active::STALE_RETRIES {
        pair.client_sends(&[REQ]);
        let server = pair.server.take_request(pair.listener).unwrap();
        pair.server
            .reject(pair.now, server, RejectReason::STALE_CONNECTION, &[])
            .unwrap();
        pair.server_sends(&[REJ]);
        pair.await_client();
    }
    assert_eq!(
        pair.client.state(client),
        State::Closed(Ending::Rejected(RejectReason::STALE_CONNECTION))
    );
}

#[test]
fn releasing_in_any_state_tells_the_peer() {
    let rejected = |reason| State::Closed(Ending::Rejected(reason));
    let mut pair = Pair::new();
    let unsent = pair.client.open(&SERVICE, &offer(1), &[]).unwrap();
    pair.client.release(pair.now, unsent);
    pair.client_loses(&[]);

    let (client, server) = pair.request(&offer(2));
    pair.client.release(pair.now, client);
    pair.client_sends(&[REJ]);
    assert_eq!(
        pair.states(client, server),
        [State::Vacant, rejected(RejectReason::TIMEOUT)]
    );

    let (client, server) = pair.request(&offer(3));
    pair.server.release(pair.now, server);
    pair.server_sends(&[REJ]);
    assert_eq!(
        pair.client.state(client),
        rejected(RejectReason::APPLICATION)
    );

    let (client, server) = pair.request(&offer(4));
    pair.accept(server, &offer(4), &[]);
    pair.server_sends(&[REP]);
    pair.client.release(pair.now, client);
    pair.client_sends(&[REJ]);
    assert_eq!(
        pair.server.state(server),
        rejected(RejectReason::APPLICATION)
    );

    let (client, server) = pair.connect(5);
    pair.server.release(pair.now, server);
    pair.server_sends(&[DREQ]);
    assert_eq!(pair.client.state(client), State::DisconnectRequested);
}

#[test]
fn a_released_id_does_not_reach_the_slots_next_connection() {
    let mut cm = boot(CLIENT_LID, 1, 1);
    let old = cm.open(&SERVICE, &offer(1), &[]).unwrap();
    cm.release(Instant::ZERO, old);
    let new = cm.open(&SERVICE, &offer(2), &[]).unwrap();
    assert_eq!(
        cm.start(Instant::ZERO, old, &path(), None),
        Err(Error::WrongState)
    );
    cm.release(Instant::ZERO, old);
    assert_eq!(cm.state(new), State::Prepared);
}

#[test]
fn a_disconnection_must_name_both_ends_rightly() {
    let mut pair = Pair::new();
    let (client, server) = pair.connect(1);
    pair.client.disconnect(pair.now, client, &[]).unwrap();
    let genuine = pair.client_loses(&[DREQ])[0];
    for (sender, receiver, qpn) in [(1, 0, 0), (0, 1, 0), (0, 0, 1)] {
        let mut mad = genuine;
        let dreq = mad.body_mut::<crate::wire::cm::Dreq>();
        dreq.ids.local ^= sender;
        dreq.ids.remote ^= receiver;
        dreq.remote_qpn.set_number(dreq.remote_qpn.number() ^ qpn);
        pair.deliver_to_server(&mad);
        assert_eq!(pair.server.state(server), State::Established);
    }
    pair.deliver_to_server(&genuine);
    assert_eq!(pair.server.state(server), State::DisconnectRequested);
}
