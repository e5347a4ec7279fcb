//! A stranger that sends management datagrams without end.

use std::time::Duration;

use bareverbs::internals::wire::cm::{Number, Req, attribute};
use bareverbs::internals::wire::{class, method, smp};
use bareverbs::{Address, Closed, Config, ConnectionState, Gid, Options, PortNumber};

use crate::forged_mads::{CapturedMad, TO_CLIENT, TO_SERVER, Tap};
use crate::pair::*;

const PORT_COUNTERS: u16 = 0x12;
/// The most datagrams that one poll takes.
const BUDGET: usize = 32;

/// A different request each time, or if `mixed` each kind of datagram that costs an answer in turn.
fn nuisance(model: &CapturedMad, number: u32, mixed: bool) -> CapturedMad {
    let mut datagram = model.clone().of_stranger();
    let req = datagram.mad.body_mut::<Req>();
    (req.local_id, req.qpn) = (number.into(), Number::new().with_number(number));
    let header = &mut datagram.mad.header;
    match number % 12 {
        _ if !mixed => {}
        0 => header.attribute.set(attribute::SIDR_REQ),
        1 => header.attribute.set(attribute::DREQ),
        2 => header.attribute.set(attribute::REP),
        3 => datagram
            .mad
            .begin(class::PERFORMANCE, method::GET, PORT_COUNTERS, 1),
        4 => datagram
            .mad
            .begin(class::SUBNET_ADMINISTRATION, method::GET, 1, 1),
        5 => header.method = method::GET,
        _ => {}
    }
    datagram
}

#[test]
fn a_flood_takes_no_memory_and_one_poll_answers_only_so_much_of_it() {
    let mut pair = Pair::active(1, Config::for_connections(128));
    let tap = Tap::new(&pair);
    let _connection = pair.connected(&Options::new());
    let mut model = tap.last(TO_SERVER, class::CONNECTION, REQ);
    let memory = |pair: &Pair| {
        (
            pair.server_card.memory_in_use(),
            pair.server_card.allocations(),
        )
    };
    let before = memory(&pair);

    // These fill the backlog and the table, and are then ignored.
    for burst in 0..6 {
        (0..100)
            .for_each(|number| nuisance(&model, 1000 + 100 * burst + number, true).inject(&pair));
        pair.run_for(Duration::from_millis(1));
    }
    assert_eq!(memory(&pair), before);

    model.mad.body_mut::<Req>().service_id.set(0);
    (0..100).for_each(|number| nuisance(&model, 5000 + number, false).inject(&pair));
    pair.sim.run_for(Duration::from_millis(1));
    let mut refusals = tap.all(TO_CLIENT, class::CONNECTION, attribute::REJ).len();
    for expected in [BUDGET, BUDGET, BUDGET, 100 - 3 * BUDGET, 0] {
        let now = pair.sim.now();
        assert_eq!(pair.server.poll(now) == now, expected > 0);
        pair.sim.run_for(Duration::from_millis(1));
        refusals += expected;
        assert_eq!(
            tap.all(TO_CLIENT, class::CONNECTION, attribute::REJ).len(),
            refusals
        );
    }
    assert_eq!(memory(&pair), before);
}

#[test]
fn data_disconnections_and_new_connections_get_through_a_flood() {
    let mut pair = Pair::new();
    let tap = Tap::new(&pair);
    let (mut client, mut server) = pair.connected(&Options::new());
    let (other_client, other_server) = pair.connected(&Options::new());
    let model = tap.last(TO_SERVER, class::CONNECTION, REQ);
    let mut numbers = 1000..;
    // Nothing may have to wait for a repeat, which would take a second.
    let mut amid_flood = |pair: &mut Pair, done: &mut dyn FnMut(&mut Pair) -> bool| {
        let happened = (0..500).any(|_| {
            for number in numbers.by_ref().take(4) {
                nuisance(&model, number, true).inject(pair);
            }
            pair.run_for(Duration::from_micros(4));
            done(pair)
        });
        assert!(happened);
    };
    // Many times what fills the table.
    let mut rounds = 0..100;
    amid_flood(&mut pair, &mut |_| rounds.next().is_none());

    server.receive(pair.server.buffer(10_000).unwrap()).unwrap();
    client
        .send(filled(&mut pair.client, &pattern(10_000)))
        .unwrap();
    amid_flood(&mut pair, &mut |_| {
        server
            .poll()
            .inspect(|done| assert!(**done.buffer().unwrap() == pattern(10_000)))
            .is_some()
    });

    // The flooded node connects, and is connected to, while its table is full.
    let listener = pair
        .client
        .listen(Address::service(Gid::UNSPECIFIED, SERVICE))
        .unwrap();
    let to_client = Address::service(pair.client.port(PortNumber::One).unwrap().gid, SERVICE);
    let (accepting, outgoing) = pair.open(&Options::new());
    pair.server.connect(&outgoing, to_client, b"").unwrap();
    amid_flood(&mut pair, &mut |pair| {
        if let Some(request) = pair.client.next_request(listener).unwrap() {
            pair.client.accept(&request, &accepting, b"").unwrap();
        }
        pair.client.connection_state(&accepting) == Ok(ConnectionState::Connected)
    });
    let (connecting, incoming) = pair.open(&Options::new());
    pair.client
        .connect(&connecting, pair.address(), b"genuine")
        .unwrap();
    amid_flood(&mut pair, &mut |pair| {
        match pair.server.next_request(pair.listener).unwrap() {
            Some(request) if request.private_data().starts_with(b"genuine") => {
                pair.server.accept(&request, &incoming, b"").unwrap()
            }
            Some(request) => pair.server.reject(&request, b"").unwrap(),
            None => {}
        }
        pair.server.connection_state(&incoming) == Ok(ConnectionState::Connected)
    });

    pair.client.disconnect(&client, b"").unwrap();
    pair.server.disconnect(&other_server, b"").unwrap();
    amid_flood(&mut pair, &mut |pair| {
        let ours = [&server, &other_server].map(|end| closed(&pair.server, end.id()));
        let theirs = [&other_client, &client].map(|end| closed(&pair.client, end.id()));
        [ours, theirs] == [[Some(Closed::ByPeer), Some(Closed::Here)]; 2]
    });
}

#[test]
fn a_flood_for_the_firmware_leaves_room_for_the_subnet_manager() {
    let config = Config::for_connections(32);
    let mut pair = Pair::starting(1, [config, config.subnet_manager(true)], |model| model);
    let tap = Tap::new(&pair);
    pair.activate();
    let _connection = pair.connected(&Options::new());
    let node_info =
        |direction| tap.all(direction, class::SUBNET_DIRECTED, smp::attribute::NODE_INFO);
    let (question, answers) = (
        node_info(TO_CLIENT).pop().unwrap(),
        node_info(TO_SERVER).len(),
    );

    let mut counters = tap
        .last(TO_CLIENT, class::CONNECTION, attribute::REP)
        .of_stranger();
    counters
        .mad
        .begin(class::PERFORMANCE, method::GET, PORT_COUNTERS, 1);
    (0..20).for_each(|_| counters.inject(&pair));
    (0..4).for_each(|_| question.inject(&pair));
    pair.run_for(Duration::from_millis(5));
    assert_eq!(node_info(TO_SERVER).len(), answers + 4);
}
