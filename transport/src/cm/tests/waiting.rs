//! How long each state lasts, and who gives way when there is no room.

use super::*;
use crate::wire::cm::{Mra, Number, Req, subject};
use timers::duration;

/// The time from now until the client next acts.
fn client_waits(pair: &mut Pair) -> Duration {
    let start = pair.now;
    pair.await_client();
    pair.now.since(start)
}

#[test]
fn a_stale_request_pauses_four_times_as_long_each_time_and_keeps_its_repeats() {
    let mut pair = Pair::new();
    pair.start(
        &SERVICE,
        &Offer {
            retries: 2,
            ..offer(1)
        },
        &[],
    );
    for pause in [12, 14, 16] {
        pair.client_sends(&[REQ]);
        let server = pair.server.take_request(pair.listener).unwrap();
        pair.server
            .reject(pair.now, server, RejectReason::STALE_CONNECTION, &[])
            .unwrap();
        pair.server_sends(&[REJ]);
        assert_eq!(client_waits(&mut pair), duration(pause));
    }
    for _ in 0..3 {
        pair.client_loses(&[REQ]);
        pair.await_client();
    }
    pair.client_loses(&[REJ]);
}

#[test]
fn timewait_lasts_eight_repeats_and_then_the_peers_id_is_forgotten() {
    let mut pair = Pair::new();
    pair.start(&SERVICE, &offer(1), &[]);
    let req = pair.client_sends(&[REQ])[0];
    let server = pair.server.take_request(pair.listener).unwrap();
    pair.server
        .reject(pair.now, server, RejectReason::APPLICATION, &[])
        .unwrap();
    pair.server_loses(&[REJ]);
    assert_eq!(pair.server.deadline(), pair.now + 8 * duration(18));
    pair.await_server();
    pair.server_loses(&[]);
    pair.deliver_to_server(&req);
    assert!(pair.server.waiting_transport(pair.listener).is_some());
}

#[test]
fn a_peer_cannot_ask_for_long_waits() {
    let mut pair = Pair::new();
    let slow = Offer {
        response_timeout: 31,
        ack_timeout: Some(31),
        ..offer(1)
    };
    let (_, server) = pair.request(&slow);
    pair.accept(server, &offer(2), &[]);
    assert_eq!(pair.server.deadline(), pair.now + duration(22));

    let mut pair = Pair::new();
    let (client, server) = pair.request(&Offer {
        retries: 0,
        ..offer(1)
    });
    pair.server.acknowledge(pair.now, server, 31, &[]).unwrap();
    pair.server_sends(&[MRA]);
    while pair.client.state(client) == State::RequestSent {
        pair.await_client();
        drain(&mut pair.client, pair.now);
    }
    assert_eq!(pair.now, Instant::ZERO + duration(26));
}

#[test]
fn an_acknowledgement_is_repeated_as_it_was_and_counts_only_for_the_message_it_names() {
    let mut pair = Pair::new();
    let (client, server) = pair.request(&offer(1));
    pair.server
        .acknowledge(pair.now, server, 20, b"soon")
        .unwrap();
    pair.server_loses(&[MRA]);
    pair.await_client();
    pair.client_sends(&[REQ]);
    let mra = pair.server_loses(&[MRA])[0];
    let mut of_reply = mra;
    of_reply.body_mut::<Mra>().subject.set_message(subject::REP);
    pair.deliver_to_client(&of_reply);
    assert_eq!(pair.client.next_change(), None);
    pair.deliver_to_client(&mra);
    assert!(
        pair.client
            .private_data(client, Stage::Progress)
            .starts_with(b"soon")
    );
}

#[test]
fn a_repeat_of_the_peers_is_answered_at_once_and_only_when_an_answer_is_due() {
    let mut pair = Pair::new();
    let client = pair.start(&SERVICE, &offer(1), &[]);
    let req = pair.client_sends(&[REQ])[0];
    let server = pair.server.take_request(pair.listener).unwrap();
    pair.accept(server, &offer(2), &[]);
    pair.server_loses(&[REP]);
    pair.deliver_to_server(&req);
    let rep = pair.server_sends(&[REP])[0];
    pair.client.confirm(client, &[]).unwrap();
    pair.client_sends(&[RTU]);
    pair.deliver_to_server(&req);
    pair.server_loses(&[]);

    pair.client.disconnect(pair.now, client, &[]).unwrap();
    let dreq = pair.client_sends(&[DREQ])[0];
    pair.deliver_to_client(&rep);
    pair.client_loses(&[]);

    pair.server.disconnect(pair.now, server, &[]).unwrap();
    let drep = pair.server_sends(&[DREP])[0];
    assert_eq!(drep.header.transaction, dreq.header.transaction);
    // The client's last message is its own DREQ, which is no answer to one.
    let mut back = drep;
    back.header.attribute.set(DREQ);
    back.body_mut::<crate::wire::cm::Dreq>().remote_qpn = Number::new().with_number(1);
    pair.deliver_to_client(&back);
    pair.client_loses(&[DREP]);
}

#[test]
fn one_call_ends_only_so_many_timers() {
    let mut pair = Pair::listening(&SERVICE, Transport::Rc, 1, 40);
    let once = Offer {
        retries: 0,
        ..offer(1)
    };
    (0..40).for_each(|_| _ = pair.start(&SERVICE, &once, &[]));
    pair.client_loses(&[REQ; 40]);
    pair.await_client();
    pair.client.transmit(pair.now, &mut Mad::default());
    assert_eq!(
        core::iter::from_fn(|| pair.client.next_change()).count(),
        16
    );
}

/// Sends a request from each LID in turn. Gives the LIDs that are refused, and then those that are
/// served, both in order.
fn queue_up(backlog: usize, connections: usize, lids: &[u16]) -> [Vec<u16>; 2] {
    let mut pair = Pair::listening(&SERVICE, Transport::Rc, backlog, connections);
    pair.start(&SERVICE, &offer(1), &[]);
    let (mut req, mut refused) = (pair.client_loses(&[REQ])[0], Vec::new());
    for (number, &lid) in (1u32..).zip(lids) {
        let fields = req.body_mut::<Req>();
        (fields.local_id, fields.qpn) = (number.into(), Number::new().with_number(number));
        pair.server
            .receive(pair.now, &from_lid(lid), &req, Mtu::Bytes4096);
        let answer = pair.server.transmit(pair.now, &mut Mad::default());
        refused.extend(answer.map(|to| to.remote_lid.get()));
    }
    let served = core::iter::from_fn(|| {
        let id = pair.server.take_request(pair.listener)?;
        Some(pair.server.agreement(id).unwrap().path.av.remote_lid.get())
    });
    [refused, served.collect()]
}

#[test]
fn peers_are_served_in_turn_and_the_one_with_most_waiting_gives_way() {
    for (backlog, connections) in [(5, 16), (16, 5)] {
        let [refused, served] = queue_up(backlog, connections, &[7, 7, 7, 7, 7, 7, 8, 8, 8, 9]);
        // Two against three is as fair as five can be.
        assert_eq!(served, [8, 9, 7, 8, 7]);
        assert!(refused.is_empty(), "the rest are left to ask again");
    }
}

#[test]
fn more_peers_than_a_backlog_tells_apart_are_all_served() {
    let lids: Vec<u16> = (10..40).collect();
    let [refused, mut served] = queue_up(30, 30, &lids);
    served.sort_unstable();
    assert_eq!((refused, served), (Vec::new(), lids));
}

#[test]
fn a_stopped_listener_does_not_reach_its_successor() {
    let mut pair = Pair::new();
    let old = pair.listener;
    pair.server.stop_listening(pair.now, old);
    assert!(!pair.server.is_listening(old));
    let new = pair.server.listen(&SERVICE, Transport::Rc, 1).unwrap();
    pair.server.stop_listening(pair.now, old);
    assert!(pair.server.is_listening(new) && !pair.server.is_listening(old));
}
