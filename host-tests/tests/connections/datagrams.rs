//! Datagram endpoints, and strangers who send to them.

use bareverbs::driver::queue::{Destination, GRH_LEN};
use bareverbs::{ConnectionState, Options, Request, Transport};

use crate::pair::*;

/// A client's endpoint and a server's, and the way from the first to the second.
pub(crate) fn endpoints(
    pair: &mut Pair,
    options: &Options,
) -> (Connection, Connection, Destination) {
    let listener = pair
        .server
        .listen_for(pair.address(), Transport::Ud, 1)
        .unwrap();
    let (client, server) = pair.open(options);
    pair.client.connect(&client, pair.address(), b"").unwrap();
    let request = pair.until(|pair| pair.server.next_request(listener).unwrap());
    pair.server.accept(&request, &server, b"").unwrap();
    let to = pair.until(|pair| pair.client.destination(&client).ok());
    pair.server.stop_listening(listener).unwrap();
    (client, server, to)
}

#[test]
fn no_datagram_closes_an_endpoint_with_4096_byte_receives_or_arrives_cut() {
    for fails_qp in [false, true] {
        let mut pair = Pair::starting(1, [small(), small().subnet_manager(true)], |mut model| {
            model.unknowns.long_datagram_fails_qp = fails_qp;
            model
        });
        pair.activate();
        let (mut client, mut server, to) = endpoints(&mut pair, &Options::datagram());
        for _ in 0..3 {
            server.receive(pair.server.buffer(4096).unwrap()).unwrap();
        }
        for len in [4057, 4096, 4056] {
            let datagram = filled(&mut pair.client, &pattern(len));
            client.post(Request::send(datagram).to(&to)).unwrap();
        }
        let received = server.wait(&mut pair.server, LIMIT).unwrap();
        assert!(received.buffer().unwrap()[GRH_LEN..] == pattern(4056));
        pair.run_for(LIMIT / 100);
        assert!(server.check(&pair.server).unwrap().is_none());
        assert_eq!(
            pair.server.connection_state(&server),
            Ok(ConnectionState::Idle)
        );
        let qp = server.id().qp();
        assert_eq!(server.queues().outstanding(qp).receives, 2);
    }
}

#[test]
fn an_echo_of_the_whole_buffer_gives_away_nothing_that_it_held_before() {
    let mut pair = Pair::new();
    let (mut client, mut server, to) = endpoints(&mut pair, &Options::datagram());
    server
        .receive(filled(&mut pair.server, &[b's'; 256]))
        .unwrap();
    client.receive(pair.client.buffer(256).unwrap()).unwrap();
    client.post(Request::send(b"ping").to(&to)).unwrap();
    assert_eq!(pair.completion(&mut client).status(), Ok(()));
    let ping = pair.completion(&mut server);
    let back = pair.server.sender(&server, &ping).unwrap();
    server
        .post(Request::send(ping.into_buffer().unwrap()).to(&back))
        .unwrap();
    assert_eq!(
        *pair.returned(&mut client),
        [&[0; 2 * GRH_LEN][..], b"ping"].concat()
    );
}
