//! The message channel and the byte stream.

use std::time::Duration;

use bareverbs::{
    Channel, ChannelError, ChannelOptions, Closed, Error, Options, PostError, Received,
    RejectReason, Request, Stage,
};
use bareverbs_sim::{Faults, SimPlatform};
use embedded_io::{Read, Write};

use crate::pair::*;

pub(crate) fn channels(
    pair: &mut Pair,
    options: [&ChannelOptions; 2],
) -> [Channel<SimPlatform>; 2] {
    let mut client = Channel::open(&mut pair.client, options[0]).unwrap();
    let mut server = Channel::open(&mut pair.server, options[1]).unwrap();
    let address = pair.address();
    client.connect(&mut pair.client, address).unwrap();
    let request = pair.until(|pair| pair.server.next_request(pair.listener).unwrap());
    server.accept(&mut pair.server, &request).unwrap();
    pair.until_true(|pair| {
        client.is_ready(&pair.client).unwrap() & server.is_ready(&pair.server).unwrap()
    });
    [client, server]
}

fn numbered(number: usize) -> Vec<u8> {
    pattern(number + number * 37 % 257).split_off(number)
}

#[test]
fn a_slow_reader_gets_every_message_in_order_and_causes_no_rnr() {
    const COUNT: usize = 200;
    for (windows, loss) in [([1, 1], 0.0), ([3, 16], 0.0), ([8, 8], 0.05)] {
        let mut pair = Pair::new();
        let options = windows.map(|window| ChannelOptions::new().window(window).message_size(256));
        let mut ends = channels(&mut pair, options.each_ref());
        pair.cable.set_faults(Faults::none().loss(loss));
        let (mut sent, mut received, mut turn, mut held_back) = ([0; 2], [0; 2], 0, false);
        pair.until_true(|_| {
            turn += 1;
            for (side, end) in ends.iter_mut().enumerate() {
                if sent[side] < COUNT {
                    match end.send(&numbered(sent[side])) {
                        Ok(()) => sent[side] += 1,
                        Err(error) => held_back |= error.is_busy(),
                    }
                }
                end.poll().unwrap();
                if turn % 7 == 0
                    && let Some(Received::Message(message)) = end.receive().unwrap()
                {
                    assert_eq!(message, numbered(received[side]));
                    received[side] += 1;
                }
            }
            received == [COUNT; 2]
        });
        assert!(held_back);
        assert_eq!(
            [&pair.client_card, &pair.server_card].map(|card| card.counters().rnr_naks_sent),
            [0; 2]
        );
    }
}

#[test]
fn a_large_message_is_read_from_where_it_lies_and_keeps_its_place_in_line() {
    let mut pair = Pair::new();
    let [mut client, mut server] = channels(&mut pair, [&ChannelOptions::new(); 2]);
    let large = filled(&mut pair.client, &pattern(1 << 20)).freeze();
    assert_eq!(
        client.send(&large),
        Err(PostError::MessageTooLong { limit: 4096 }.into())
    );
    let region = pair
        .client
        .device_mut()
        .publish(client.pd(), &large)
        .unwrap();
    let region = pair.client.wait(region).unwrap();
    client.offer(region.remote()).unwrap();
    client.offer(region.remote()).unwrap();
    assert!(client.offer(region.remote()).unwrap_err().is_busy());
    client.send(b"after").unwrap();
    client.finish().unwrap();
    assert_eq!(client.send(b"too late"), Err(ChannelError::Finished.into()));

    let node = &mut pair.server;
    assert!(
        matches!(server.wait_receive(node, LIMIT), Ok(Received::Offer(len)) if len == large.len())
    );
    let short = server.fetch(node.buffer(100).unwrap()).unwrap_err();
    assert_eq!(
        short.error,
        PostError::BufferTooShort { needed: 1 << 20 }.into()
    );
    server.fetch(node.buffer(2 << 20).unwrap()).unwrap();
    assert!(
        matches!(server.wait_receive(node, LIMIT), Ok(Received::Fetched(message)) if *message == *large)
    );
    assert_eq!(
        server.read(&mut [0]),
        Err(ChannelError::OfferInStream.into())
    );
    server.skip().unwrap();
    assert_eq!(server.skip(), Err(ChannelError::NoOffer.into()));
    assert!(matches!(
        server.wait_receive(node, LIMIT),
        Ok(Received::Message(b"after"))
    ));
    assert!(matches!(
        server.wait_receive(node, LIMIT),
        Ok(Received::End)
    ));
    pair.until_true(|_| client.is_flushed().unwrap());
    assert_eq!(client.open_offers(), 0);
}

#[test]
fn a_stream_carries_bytes_in_any_pieces_and_tells_an_end_from_a_break() {
    for finishes in [true, false] {
        let mut pair = Pair::new();
        let [mut writer, mut reader] = channels(&mut pair, [&ChannelOptions::new().window(4); 2]);
        let Pair {
            client,
            server,
            sim,
            ..
        } = &mut pair;
        let ((), (bytes, ending)) = sim.run_both(
            || {
                for piece in pattern(100_000).chunks(9001) {
                    writer.stream(client, LIMIT).write_all(piece).unwrap();
                }
                if finishes {
                    writer
                        .wait(client, LIMIT, |writer| writer.finish().map(Some))
                        .unwrap();
                }
                writer.stream(client, LIMIT).flush().unwrap();
                client.shutdown().unwrap();
            },
            || {
                let (mut stream, mut bytes, mut piece) =
                    (reader.stream(server, LIMIT), Vec::<u8>::new(), [0; 777]);
                loop {
                    match stream.read(&mut piece) {
                        Ok(count @ 1..) => bytes.extend(&piece[..count]),
                        ending => return (bytes, ending),
                    }
                }
            },
        );
        assert!(bytes == pattern(100_000));
        assert_eq!(
            ending,
            if finishes {
                Ok(0)
            } else {
                Err(Closed::ByPeer.into())
            }
        );
    }
}

#[test]
fn a_peer_that_is_no_channel_is_rejected_with_a_greeting() {
    let mut pair = Pair::new();
    let client = pair.client.open(&Options::new()).unwrap();
    let server = Channel::open(&mut pair.server, &ChannelOptions::new()).unwrap();
    let request = pair.request(&client, b"\0\0BV\x02");
    assert_eq!(
        server.accept(&mut pair.server, &request),
        Err(ChannelError::Version(2).into())
    );
    assert_eq!(
        pair.client_closed(&client),
        Closed::Rejected(RejectReason::APPLICATION)
    );
    assert!(
        pair.client
            .private_data(&client, Stage::Closing)
            .starts_with(b"\0\0BV\x01")
    );
}

#[test]
fn a_peer_that_breaks_the_protocol_is_an_error_after_its_good_messages() {
    const DATA: u32 = 1 << 24;
    for (immediates, fault) in [
        (&[DATA, 0][..], ChannelError::BadFrame),
        (&[DATA, 3 << 24], ChannelError::BadFrame),
        (&[DATA, DATA | 1], ChannelError::UnearnedCredit),
        (&[DATA, DATA], ChannelError::Overrun),
    ] {
        let mut pair = Pair::new();
        let mut client = pair.client.open(&Options::new()).unwrap();
        let mut server = Channel::open(&mut pair.server, &ChannelOptions::new().window(1)).unwrap();
        let request = pair.request(&client, b"\0\0BV\x01\0\0\x01\0\0\x01\0");
        server.accept(&mut pair.server, &request).unwrap();
        pair.establish(&client, &server);
        for &immediate in immediates {
            client
                .post(Request::send(b"frame").immediate(immediate))
                .unwrap();
        }
        pair.run_for(Duration::from_millis(10));
        assert!(matches!(
            server.wait_receive(&mut pair.server, LIMIT),
            Ok(Received::Message(b"frame"))
        ));
        assert_eq!(
            server.wait_receive(&mut pair.server, LIMIT).unwrap_err(),
            Error::Channel(fault)
        );
    }
}

#[test]
fn the_first_error_of_a_polled_channel_is_why_its_connection_ended() {
    for cause in [Closed::ByPeer, Closed::PeerDead] {
        let mut pair = Pair::new();
        let [mut client, mut server] = channels(&mut pair, [&ChannelOptions::new(); 2]);
        server.send(b"last").unwrap();
        pair.run_for(Duration::from_millis(10));
        match cause {
            Closed::ByPeer => pair.server.abort(&server).unwrap(),
            _ => pair.cable.drop_when(|_, _| true),
        }
        pair.run_for(Duration::from_millis(10));
        let first = client.receive();
        assert!(matches!(first, Ok(Some(Received::Message(b"last")))));
        assert_eq!(pair.until(|_| client.receive().err()), cause.into());
        assert_eq!(client.send(b"late"), Err(cause.into()));
    }
}
