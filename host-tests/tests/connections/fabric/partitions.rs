//! Connections, IP and datagrams outside the first entry of the P_Key table.

use std::time::Duration;

use bareverbs::driver::queue::{Destination, GRH_LEN};
use bareverbs::{
    Address, Closed, Config, Error, IpError, Listener, Options, PKey, PortNumber, RejectReason,
    Request, SaError, Transport,
};

use super::site::{CLIENT, SERVER, Site, not_in};
use crate::ip::{addresses, at, ip};
use crate::pair::{Connection, filled};
use crate::wiretap::{FROM_CLIENT, distinct};

/// The tables of the client and the server, and the partition that they should meet in.
const FABRICS: [([&[u16]; 2], u16); 6] = [
    ([&[0x8001, 0xffff], &[0xffff]], 0xffff),
    ([&[0xffff], &[0x8001, 0xffff]], 0xffff),
    // The usual site: only the manager is a full member of the default partition.
    ([&[0x7fff, 0x8001], &[0x7fff, 0x8001]], 0x8001),
    ([&[0x7fff, 0x0001], &[0x7fff, 0x8001]], 0x8001),
    ([&[0x7fff, 0x8001], &[0x7fff, 0x0001]], 0x8001),
    (
        [&[0x7fff, 0x8001, 0x8002], &[0x7fff, 0x8003, 0x8002]],
        0x8002,
    ),
];
const BOTH: &[u16] = &[0xffff, 0x8001];

fn within(partition: u16) -> Options {
    Options::new().partition(PKey::new(partition))
}

fn listen_for_lookups(site: &mut Site, address: Address) -> Listener {
    site.pair
        .server
        .listen_for(address, Transport::Ud, 8)
        .unwrap()
}

#[track_caller]
fn deliver(
    site: &mut Site,
    side: usize,
    from: &mut Connection,
    to: &Destination,
    receiver: &mut Connection,
) -> bareverbs::Completion {
    receiver
        .receive(site.node(1 - side).buffer(100).unwrap())
        .unwrap();
    from.post(Request::send(filled(site.node(side), b"datagram")).to(to))
        .unwrap();
    let arrived = site.until(|_| receiver.poll().filter(|done| done.is_receive()));
    assert_eq!(arrived.buffer().unwrap()[GRH_LEN..], *b"datagram");
    arrived
}

/// The client sends to the service that it has looked up, and the server answers.
#[track_caller]
fn echo(site: &mut Site, client: &mut Connection, server: &mut Connection) {
    let to = site.pair.client.destination(&*client).unwrap();
    let arrived = deliver(site, CLIENT, client, &to, server);
    let back = site.pair.server.sender(&*server, &arrived).unwrap();
    deliver(site, SERVER, server, &back, client);
}

#[test]
fn a_shared_partition_is_found_by_gid_and_by_ip() {
    for (tables, shared) in FABRICS {
        let mut site = Site::new(tables);
        assert_eq!(site.talk_by_gid(&Options::new()), Ok(shared), "{tables:x?}");
        site.add_addresses([None; 2]);
        let listener = site.pair.server.listen(at("::")).unwrap();
        for host in ["10.0.0.2", "fd00::2"] {
            assert_eq!(
                site.talk(&Options::new(), at(host), listener),
                Ok(shared),
                "{tables:x?}"
            );
        }
        site.pair.finish();
    }
}

#[test]
fn the_smallest_node_finds_a_shared_partition_by_ip() {
    let mut site = Site::with(Config::minimal(), FABRICS[0].0, 0);
    site.add_addresses([None; 2]);
    let listener = site.pair.server.listen(at("::")).unwrap();
    assert_eq!(
        site.talk(&Options::new(), at("10.0.0.2"), listener),
        Ok(0xffff)
    );
}

#[test]
fn a_look_up_leads_both_endpoints_into_a_shared_partition() {
    for (tables, _) in FABRICS {
        let mut site = Site::new(tables);
        let (mut client, mut server) = site.pair.open(&Options::datagram());
        site.add_addresses([None; 2]);
        for address in [site.pair.address(), at("10.0.0.2")] {
            let listener = listen_for_lookups(&mut site, address);
            site.connect((&client, &server), address, listener).unwrap();
            echo(&mut site, &mut client, &mut server);
        }
    }
}

#[test]
fn an_option_chooses_the_partition_of_every_packet() {
    let mut site = Site::new([BOTH; 2]);
    site.add_addresses([None; 2]);
    let listener = site.pair.server.listen(at("::")).unwrap();
    assert_eq!(site.talk_by_gid(&Options::new()), Ok(0xffff));
    site.sent(FROM_CLIENT);
    for key in [0x8001, 0x0001] {
        assert_eq!(site.talk_by_gid(&within(key)), Ok(0x8001));
        assert_eq!(
            site.talk(&within(key), at("10.0.0.2"), listener),
            Ok(0x8001)
        );
    }
    let is_data = |qpn| qpn > 1;
    let keys = distinct(&site.sent(FROM_CLIENT), |packet| {
        is_data(packet.transport.destination_qp).then_some(packet.transport.partition_key)
    });
    assert_eq!(keys, [0x8001]);
}

#[test]
fn the_whole_table_is_used() {
    let mut table = [0; 128];
    (table[0], table[127]) = (0x7fff, 0x8001);
    assert_eq!(
        Site::new([&table; 2]).talk_by_gid(&Options::new()),
        Ok(0x8001)
    );
}

#[test]
fn a_peer_whose_address_is_in_one_partition_reaches_one_that_names_none() {
    for partitions in [[Some(0x8001), None], [None, Some(0x8001)]] {
        let mut site = Site::new([BOTH; 2]);
        site.add_addresses(partitions);
        let listener = site.pair.server.listen(at("::")).unwrap();
        assert_eq!(
            site.talk(&Options::new(), at("10.0.0.2"), listener),
            Ok(0x8001)
        );
    }
}

#[test]
fn a_partition_without_ipoib_is_passed_over_and_asked_about_ever_less_often() {
    let mut site = Site::new([BOTH; 2]);
    site.ipoib = Some(vec![0x8001]);
    site.add_addresses([None; 2]);
    site.run_for(Duration::from_secs(30));
    site.queries.clear();
    site.run_for(Duration::from_secs(60));
    let asked = site
        .queries
        .iter()
        .filter(|(side, _)| *side == CLIENT)
        .count();
    assert!((4..=8).contains(&asked), "{asked}");
    let listener = site.pair.server.listen(at("::")).unwrap();
    assert_eq!(
        site.talk(&Options::new(), at("10.0.0.2"), listener),
        Ok(0x8001)
    );
    let refused = site.talk(&within(0xffff), at("10.0.0.2"), listener);
    assert_eq!(refused, Err(Closed::NoGroup(SaError::NoSuchRecord).into()));
}

#[test]
fn each_way_of_sharing_no_partition_has_its_own_error() {
    let mut site = Site::new([&[0x7fff, 0x8001], &[0x7fff, 0x8002]]);
    let no_path = Err(Closed::NoPath(SaError::NoSuchRecord).into());
    assert_eq!(site.talk_by_gid(&Options::new()), no_path);
    assert_eq!(site.talk_by_gid(&within(0x8001)), no_path);
    assert_eq!(
        site.talk_by_gid(&within(0x8002)),
        Err(not_in(0x8002).into())
    );
    let client = &mut site.pair.client;
    let is_in = |key| client.is_in_partition(PortNumber::One, PKey::new(key));
    assert_eq!([1, 2].map(is_in), [Some(true), Some(false)]);
    let endpoint = client.open(&Options::datagram().partition(PKey::new(0x8002)));
    assert_eq!(endpoint.err(), Some(not_in(0x8002).into()));
    client
        .add_address(addresses(1)[0].partition(PKey::new(0x8002)))
        .unwrap();
    assert_eq!(client.ip_ready(PortNumber::One), Err(not_in(0x8002).into()));
}

#[test]
fn ip_in_more_partitions_than_there_is_room_for_is_refused() {
    let keys = [0x7fff, 0x8001, 0x8002, 0x8003, 0x8004];
    let mut site = Site::new([&keys; 2]);
    site.add_addresses([None; 2]);
    let listener = site.pair.server.listen(at("::")).unwrap();
    let too_many = IpError::TooManyPartitions;
    assert_eq!(
        site.talk(&within(0x8004), at("10.0.0.2"), listener),
        Err(Closed::Ip(too_many).into())
    );
    site.pair.client.remove_address(addresses(1)[1]).unwrap();
    let mut add = |key| {
        site.pair
            .client
            .add_address(addresses(9)[0].partition(PKey::new(key)))
    };
    assert_eq!(
        [2, 3, 4, 1].map(&mut add),
        [Ok(()), Ok(()), Ok(()), Err(too_many.into())]
    );
}

#[test]
fn a_request_from_another_partition_is_not_accepted_by_what_is_tied_to_one() {
    let mut site = Site::new([BOTH; 2]);
    let (address, other) = (site.pair.address(), PKey::new(0x8001));
    let client = site.pair.client.open(&within(0x8001)).unwrap();
    let server = site.pair.server.open(&within(0xffff)).unwrap();
    let accepted = site.connect((&client, &server), address, site.pair.listener);
    assert_eq!(accepted, Err(Error::WrongPartition(other)));

    let listener = listen_for_lookups(&mut site, address);
    let (mut first, mut server) = site.pair.open(&Options::datagram());
    site.connect((&first, &server), address, listener).unwrap();
    let second = site
        .pair
        .client
        .open(&Options::datagram().partition(other))
        .unwrap();
    let accepted = site.connect((&second, &server), address, listener);
    assert_eq!(accepted, Err(Error::WrongPartition(other)));
    echo(&mut site, &mut first, &mut server);
}

#[test]
fn a_listener_by_ip_takes_no_request_for_an_address_of_another_partition() {
    let mut site = Site::new([BOTH; 2]);
    site.add_addresses([Some(0xffff); 2]);
    let tenants = "192.0.2.1/24".parse::<bareverbs::IpAddress>().unwrap();
    site.pair
        .server
        .add_address(tenants.partition(PKey::new(0x8001)))
        .unwrap();
    // The client's requests for it then come in the default partition.
    let through = addresses(1)[0]
        .partition(PKey::DEFAULT)
        .gateway(ip("10.0.0.2"));
    site.pair.client.add_address(through).unwrap();
    site.until_true(|pair| pair.server.ip_ready(PortNumber::One).unwrap());
    for bound in ["192.0.2.1", "0.0.0.0"] {
        let listener = site.pair.server.listen(at(bound)).unwrap();
        let refused = site.talk(&Options::new(), at("192.0.2.1"), listener);
        assert_eq!(
            refused,
            Err(Closed::Rejected(RejectReason::NO_LISTENER).into())
        );
        site.pair.server.stop_listening(listener).unwrap();
    }
}

#[test]
fn an_endpoint_follows_its_partition_to_another_entry_and_closes_when_it_is_gone() {
    let mut site = Site::new([&[0x7fff, 0x8001]; 2]);
    let address = site.pair.address();
    let listener = listen_for_lookups(&mut site, address);
    let (mut client, mut server) = site.pair.open(&Options::datagram());
    site.connect((&client, &server), address, listener).unwrap();
    site.set_table(SERVER, &[0x7fff, 0x8002, 0x8001]);
    site.run_for(Duration::from_millis(10));
    echo(&mut site, &mut client, &mut server);
    site.set_table(SERVER, &[0x7fff, 0x8002, 0x8003]);
    assert_eq!(site.pair.server_closed(&server), not_in(0x8001));
}

#[test]
fn a_group_is_joined_in_the_endpoints_partition() {
    let mut site = Site::new([&[0x7fff, 0x8001], &[0xffff, 0x0001]]);
    let options = Options::datagram().partition(PKey::new(1));
    let (mut client, mut server) = site.pair.open(&options);
    let group = ip("239.1.2.3");
    let to = site.join(CLIENT, &client, group).unwrap();
    site.join(SERVER, &server, group).unwrap();
    deliver(&mut site, CLIENT, &mut client, &to, &mut server);
    let groups = distinct(&site.sent(FROM_CLIENT), |packet| {
        Some(packet.route.global()?.destination)
    });
    assert_eq!(
        groups,
        ["ff12:4001:8001::f01:203"
            .parse::<bareverbs::Gid>()
            .unwrap()
            .octets()]
    );
}

#[test]
fn a_configuration_states_the_memory_that_further_partitions_take() {
    let config = Config::minimal();
    let [one, three] = [&[0xffff][..], &[0xffff, 0x8001, 0x8002]].map(|table| {
        let mut site = Site::with(config, [table; 2], 0);
        site.add_addresses([None; 2]);
        let card = &site.pair.client_card;
        [card.memory_in_use().table_bytes, card.peak_dma_bytes()]
    });
    for (kind, stated) in [config.table_bytes(), config.dma_bytes()]
        .into_iter()
        .enumerate()
    {
        // The second port could have three more.
        let each = (three[kind] - one[kind]) / 2;
        assert!(
            each > 0 && three[kind] + 3 * each <= stated,
            "{one:?} {three:?} {stated}"
        );
    }
}
