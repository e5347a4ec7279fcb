//! One peer against another's connection and memory.

use std::time::Duration;

use bareverbs::driver::RemoteKey;
use bareverbs::internals::wire::cm::{Dreq, Ids, Rej, RejCause, Rep, Req, attribute};
use bareverbs::internals::wire::{class, method};
use bareverbs::{
    Access, Closed, ConnectionState, Failure, Options, RejectReason, RemoteSlice, Request,
};

use crate::forged_mads::{CapturedMad, TO_CLIENT, TO_SERVER, Tap};
use crate::ip::{INFINIBAND, ROCE_V1, ROCE_V2, at, with_addresses};
use crate::pair::*;

/// Each message that ends a connection, as its client would send it, and how it ends.
fn endings(tap: &Tap) -> [(CapturedMad, Closed); 4] {
    let request = tap.last(TO_SERVER, class::CONNECTION, REQ);
    let req = *request.mad.body::<Req>();
    let rep = *tap
        .last(TO_CLIENT, class::CONNECTION, attribute::REP)
        .mad
        .body::<Rep>();
    let message = |attribute| {
        let mut datagram = request.clone();
        datagram
            .mad
            .begin(class::CONNECTION, method::SEND, attribute, 1);
        *datagram.mad.body_mut() = Ids {
            local: req.local_id,
            remote: rep.ids.local,
        };
        datagram
    };
    let mut dreq = message(DREQ);
    dreq.mad.body_mut::<Dreq>().remote_qpn = rep.qpn;
    // This one names the connection by the client's ID and GUID alone.
    let mut timeout = message(attribute::REJ);
    let rej = timeout.mad.body_mut::<Rej>();
    rej.ids.remote.set(0);
    rej.cause = RejCause::new().with_reason(RejectReason::TIMEOUT.code());
    rej.information[..8].copy_from_slice(&req.ca_guid.to_bytes());
    let mut restarted = request.clone();
    restarted.mad.body_mut::<Req>().local_id ^= 1;
    [
        (dreq, Closed::ByPeer),
        (
            message(attribute::REJ),
            Closed::Rejected(RejectReason::new(0)),
        ),
        (timeout, Closed::Rejected(RejectReason::TIMEOUT)),
        (restarted, Closed::PeerRestarted),
    ]
}

#[test]
fn a_stranger_who_knows_every_id_ends_no_connection_on_any_link() {
    for link in [INFINIBAND, ROCE_V1, ROCE_V2] {
        let mut pair = with_addresses(link, |address| address);
        let tap = Tap::new(&pair);
        for kind in 0..4 {
            let (mut client, mut server) = pair.open(&Options::new());
            pair.client.connect(&client, at("10.0.0.2"), b"").unwrap();
            let request = pair.until(|pair| pair.server.next_request(pair.listener).unwrap());
            pair.server.accept(&request, &server, b"").unwrap();
            pair.establish(&client, &server);

            let (datagram, reason) = endings(&tap)[kind].clone();
            datagram.clone().of_stranger().inject(&pair);
            pair.run_for(Duration::from_millis(1));
            assert_eq!(
                pair.server.connection_state(&server),
                Ok(ConnectionState::Connected)
            );
            pair.transfer(&mut client, &mut server, 100);
            // Only its source kept it from working.
            datagram.inject(&pair);
            assert_eq!(pair.server_closed(&server), reason);
        }
    }
}

#[test]
fn the_ids_of_one_connection_lead_to_no_other_between_the_same_ports() {
    let mut pair = Pair::new();
    let tap = Tap::new(&pair);
    let _own = pair.connected(&Options::new());
    let own: Ids = *endings(&tap)[0].0.mad.body();
    let (mut client, mut server) = pair.connected(&Options::new());
    let [dreq, rej, ..] = endings(&tap).map(|ending| ending.0);
    let right: Ids = *dreq.mad.body();

    let near = |id: u32| (1..=64).flat_map(move |by| [id.wrapping_add(by), id.wrapping_sub(by)]);
    let guesses = |own: u32, right: u32| near(own).chain([0, right ^ 1, right ^ 1 << 31]);
    // Each guess is generous: the other ID is right.
    let (local, remote) = (right.local.get(), right.remote.get());
    let locals = guesses(own.local.get(), local).map(|guess| (guess, remote));
    for (local, remote) in
        locals.chain(guesses(own.remote.get(), remote).map(|guess| (local, guess)))
    {
        for mut datagram in [dreq.clone(), rej.clone()] {
            *datagram.mad.body_mut() = Ids {
                local: local.into(),
                remote: remote.into(),
            };
            datagram.inject(&pair);
        }
        pair.run_for(Duration::from_micros(10));
    }
    assert_eq!(
        pair.server.connection_state(&server),
        Ok(ConnectionState::Connected)
    );
    pair.transfer(&mut client, &mut server, 100);
}

#[test]
fn a_peer_reaches_nothing_with_anothers_key_or_with_the_key_of_the_nodes_buffers() {
    let mut pair = Pair::new();
    let (mut owner, owner_end) = pair.connected(&Options::new());
    let rights = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
    let memory = pair.expose(owner_end.pd(), b"a secret", rights);
    let private = filled(&mut pair.server, b"a secret");
    let by_local_key = RemoteSlice {
        address: private.address(),
        len: 8,
        key: RemoteKey::new(private.local_key().get()),
    };
    for (remote, operation) in [memory.remote(), by_local_key]
        .into_iter()
        .flat_map(|remote| [0, 1, 2].map(|operation| (remote, operation)))
    {
        let (mut stranger, stranger_end) = pair.connected(&Options::new());
        let buffer = filled(&mut pair.client, b"stranger");
        match operation {
            0 => stranger.read(buffer, remote),
            1 => stranger.write(buffer, remote),
            _ => stranger.post(Request::fetch_add(buffer, remote, 1)),
        }
        .unwrap();
        let completion = pair.completion(&mut stranger);
        assert_eq!(completion.status(), Err(Failure::RemoteAccess));
        let mut buffer = completion.into_buffer().unwrap();
        buffer.reset_len();
        assert_eq!(buffer[..8], *b"stranger");
        assert_eq!(pair.server_closed(&stranger_end), Closed::AccessViolation);
    }
    owner
        .read(pair.client.buffer(8).unwrap(), memory.remote())
        .unwrap();
    assert_eq!(*pair.returned(&mut owner), *b"a secret");
    assert_eq!(*private, *b"a secret");
}
