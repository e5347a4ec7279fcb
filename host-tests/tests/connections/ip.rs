//! By IP, over InfiniBand and RoCE.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bareverbs::driver::LinkLayer;
use bareverbs::{
    Address, Closed, Config, ConnectionState, DeviceError, IpAddress, IpError, NodeState, Options,
    PortNumber, Profile, RoceVersion,
};
use bareverbs_sim::CardType;
use bareverbs_sim::wire::{Frame, Packet, Route};
use smoltcp::iface::{Interface, SocketSet, SocketStorage};
use smoltcp::socket::tcp;

use crate::pair::{Connection, Pair, SimNode, management, pattern};
use crate::wiretap::{FROM_CLIENT, FROM_SERVER, Wiretap, arp_addresses, distinct, link_header};

const PORT: u16 = 7174;
const MESSAGE_BYTES: usize = 10_000;
const SERVER: [&str; 2] = ["10.0.0.2", "fd00::2"];

/// A link, as the card type and the version of RoCE.
pub(crate) type Link = (CardType, Option<RoceVersion>);

pub(crate) const INFINIBAND: Link = (CardType::ConnectX3, None);
pub(crate) const ROCE_V1: Link = (CardType::ConnectX3, Some(RoceVersion::V1));
pub(crate) const ROCE_V2: Link = (CardType::ConnectX3Pro, Some(RoceVersion::V2));
const LINKS: [Link; 5] = [
    INFINIBAND,
    ROCE_V1,
    ROCE_V2,
    (CardType::ConnectX2, Some(RoceVersion::V1)),
    (CardType::ConnectX3Pro, Some(RoceVersion::V1)),
];

pub(crate) fn addresses(host: usize) -> [IpAddress; 2] {
    [format!("10.0.0.{host}/24"), format!("fd00::{host}/64")].map(|text| text.parse().unwrap())
}

pub(crate) fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub(crate) fn at(host: &str) -> Address {
    SocketAddr::new(ip(host), PORT).into()
}

/// Two nodes that are starting. Only the client is told which version of RoCE to use.
pub(crate) fn starting(link: Link) -> Pair {
    starting_with(link, 8)
}

pub(crate) fn starting_with((card, roce): Link, connections: u32) -> Pair {
    let layer = roce.map_or(LinkLayer::InfiniBand, |_| LinkLayer::Ethernet);
    let config = Config::for_connections(connections)
        .profile(Profile::for_connections(connections).link_layer(PortNumber::One, layer));
    let configs = [
        roce.map_or(config, |version| config.roce(version)),
        config.subnet_manager(true),
    ];
    let serial = std::cell::Cell::new(0);
    Pair::starting(1, configs, |_| {
        let model = bareverbs_sim::Model::new(card, serial.replace(serial.get() + 1) + 1);
        if roce.is_some() {
            model.with_link(bareverbs_sim::LinkLayer::Ethernet)
        } else {
            model
        }
    })
}

pub(crate) fn with_addresses(link: Link, adjust: impl Fn(IpAddress) -> IpAddress) -> Pair {
    let mut pair = starting(link);
    for (node, host) in [(&mut pair.client, 1), (&mut pair.server, 2)] {
        addresses(host)
            .into_iter()
            .for_each(|address| node.add_address(adjust(address)).unwrap());
    }
    pair.listener = pair.server.listen(at("::")).unwrap();
    wait_for_ip(&mut pair);
    pair
}

pub(crate) fn wait_for_ip(pair: &mut Pair) {
    pair.until_true(|pair| {
        [&pair.client, &pair.server]
            .iter()
            .all(|node| node.ip_ready(PortNumber::One).unwrap())
    });
}

/// Connects, checks the private data, and moves a message of several packets.
#[track_caller]
fn talk(pair: &mut Pair, server_ip: &str) -> Connection {
    talk_with(pair, server_ip, &[Options::new(), Options::new()]).0
}

/// The client's options and its end come first.
#[track_caller]
pub(crate) fn talk_with(
    pair: &mut Pair,
    server_ip: &str,
    options: &[Options; 2],
) -> (Connection, Connection) {
    let mut client = pair.until(|pair| pair.client.open(&options[0]).ok());
    let mut server = pair.server.open(&options[1]).unwrap();
    pair.client
        .connect(&client, at(server_ip), &pattern(56))
        .unwrap();
    let request = pair.until(|pair| {
        assert_eq!(
            pair.client.connection_state(&client),
            Ok(ConnectionState::Connecting)
        );
        pair.server.next_request(pair.listener).unwrap()
    });
    assert_eq!(request.private_data(), pattern(56));
    assert_eq!(
        request.peer_ip().unwrap().is_ipv4(),
        ip(server_ip).is_ipv4()
    );
    pair.server.accept(&request, &server, b"").unwrap();
    pair.establish(&client, &server);
    pair.transfer(&mut client, &mut server, MESSAGE_BYTES);
    (client, server)
}

/// What the client and the server have sent since the last call, which must be one whole [`talk`].
#[track_caller]
fn one_talk(tap: &Wiretap) -> [Vec<Frame>; 2] {
    let sent = [FROM_CLIENT, FROM_SERVER].map(|side| tap.take(side));
    let packets = sent[0].iter().filter_map(|frame| frame.packet().ok());
    // Datagrams, of the connection manager and of IPoIB, are shorter than the message's packets.
    let lengths = packets.map(|packet| packet.payload.len());
    assert_eq!(
        lengths.filter(|&len| len > 256).sum::<usize>(),
        MESSAGE_BYTES
    );
    // The REQ and the RTU, and the REP.
    for (frames, least) in sent.iter().zip([2, 1]) {
        assert!(frames.iter().filter_map(management).count() >= least);
    }
    sent
}

/// Zero on InfiniBand.
fn version(packet: Packet<'_>) -> Option<u8> {
    Some(match packet.route {
        Route::InfiniBand(..) => 0,
        Route::RoceV1(..) => 1,
        Route::RoceV2(..) => 2,
    })
}

#[test]
fn every_link_carries_connections_by_ipv4_and_ipv6_in_the_version_that_the_client_chose() {
    for link in LINKS {
        let mut pair = with_addresses(link, |address| address);
        let chosen = link
            .1
            .map_or(0, |roce| 1 + u8::from(roce == RoceVersion::V2));
        let tap = Wiretap::new(&pair);
        for server in SERVER {
            talk(&mut pair, server);
            for frames in one_talk(&tap) {
                assert_eq!(distinct(&frames, version), [chosen], "{link:?} {server}");
            }
        }
        pair.finish();
    }
}

#[test]
fn roce_needs_no_address_to_connect_by_gid_and_1500_byte_frames_give_an_mtu_of_1024() {
    for link in [ROCE_V1, ROCE_V2] {
        let mut pair = starting(link);
        pair.activate();
        let (mut client, mut server) = pair.connected(&Options::new());
        assert_eq!(pair.client.agreed(&client).unwrap().mtu.bytes(), 1024);
        [1023, 1024, 1025, 1 << 20]
            .into_iter()
            .for_each(|len| pair.transfer(&mut client, &mut server, len));
    }
}

#[test]
fn a_vlan_tags_every_rdma_packet() {
    for link in [ROCE_V1, ROCE_V2] {
        let mut pair = with_addresses(link, |address| address.vlan(7));
        let tap = Wiretap::new(&pair);
        talk(&mut pair, SERVER[0]);
        for frames in one_talk(&tap) {
            let tags = distinct(&frames, |packet| Some(link_header(packet)?.1));
            assert_eq!(tags, [Some(7)], "{link:?}");
        }
    }
}

#[test]
fn another_subnet_is_reached_through_the_gateway() {
    // The server's first address stands in for a router in front of its second.
    let mut pair = with_addresses(ROCE_V2, |address| address);
    let tap = Wiretap::new(&pair);
    pair.server
        .add_address("192.0.2.1/24".parse().unwrap())
        .unwrap();
    pair.client
        .add_address(addresses(1)[0].gateway(ip(SERVER[0])))
        .unwrap();
    wait_for_ip(&mut pair);
    talk(&mut pair, "192.0.2.1");

    let [sent, _] = one_talk(&tap);
    let gateway = pair.server.port(PortNumber::One).unwrap().mac.octets();
    assert_eq!(distinct(&sent, link_header), [(gateway, None)]);
    let destinations = distinct(&sent, |packet| match packet.route {
        Route::RoceV2(_, header, _) => Some(header.destination),
        _ => None,
    });
    assert_eq!(
        destinations,
        [bareverbs::Gid::from(ip("192.0.2.1")).octets()]
    );
    // Both addresses have one MAC, so only ARP shows which of them the client took for its next hop.
    let asked_for = |host| {
        let messages = sent.iter().filter_map(arp_addresses);
        messages.filter(|&[_, target]| target == ip(host)).count()
    };
    assert!(asked_for(SERVER[0]) > 0);
    assert_eq!(asked_for("192.0.2.1"), 0);
}

#[test]
fn roce_v2_on_a_card_without_it_fails_at_set_up() {
    let mut pair = with_addresses(ROCE_V1, |address| address);
    let refused = pair
        .client
        .add_address(addresses(3)[0].roce(RoceVersion::V2))
        .unwrap_err();
    assert!(refused.to_string().contains("RoCE v2"), "{refused}");

    let mut pair = starting((CardType::ConnectX3, Some(RoceVersion::V2)));
    pair.until_true(|pair| {
        matches!(
            pair.client.state(),
            NodeState::Failed(DeviceError::Unsupported(_))
        )
    });
}

#[test]
fn each_way_of_not_reaching_an_address_has_its_own_error() {
    for link in [INFINIBAND, ROCE_V2] {
        let mut pair = with_addresses(link, |address| address);
        let ending = |pair: &mut Pair, host| {
            let client = pair.client.open(&Options::new()).unwrap();
            pair.client.connect(&client, at(host), b"").unwrap();
            pair.client_closed(&client)
        };
        assert_eq!(
            ending(&mut pair, "192.0.2.1"),
            Closed::NoRoute(ip("192.0.2.1"))
        );
        assert_eq!(
            ending(&mut pair, "10.0.0.9"),
            Closed::Ip(IpError::NoNeighbour(ip("10.0.0.9")))
        );
        if link == ROCE_V2 {
            pair.cable.drop_when(|_, frame| frame.packet().is_ok());
            assert_eq!(
                ending(&mut pair, SERVER[0]).to_string(),
                "no answer from ::ffff:10.0.0.2 over RoCE v2"
            );
        }
    }
}

#[test]
fn addresses_outlast_a_cable_pull_and_a_restart() {
    for link in [INFINIBAND, ROCE_V1] {
        let mut pair = with_addresses(link, |address| address);
        pair.cable.unplug();
        pair.until_true(|pair| pair.client.ip_ready(PortNumber::One) == Ok(false));
        pair.cable.plug_in();
        wait_for_ip(&mut pair);
        talk(&mut pair, SERVER[1]);

        pair.server.shutdown().unwrap();
        pair.server.restart().unwrap();
        pair.run_for(Duration::from_secs(10));
        wait_for_ip(&mut pair);
        talk(&mut pair, SERVER[1]);
    }
}

#[test]
fn tcp_runs_through_smoltcp_beside_rdma() {
    for adjust in [|address| address, |address: IpAddress| address.vlan(7)] {
        let mut pair = with_addresses(ROCE_V1, adjust);
        let time = |node: &SimNode| {
            smoltcp::time::Instant::from_micros((node.now().as_nanos() / 1000) as i64)
        };
        let [mut near, mut far] =
            [(&mut pair.client, 1), (&mut pair.server, 2)].map(|(node, host)| {
                let address = adjust(addresses(host)[0]);
                node.share_ethernet(address).unwrap();
                let mac = smoltcp::wire::EthernetAddress(
                    node.port(PortNumber::One).unwrap().mac.octets(),
                );
                let now = time(node);
                let mut interface =
                    Interface::new(smoltcp::iface::Config::new(mac.into()), node, now);
                interface
                    .update_ip_addrs(|own| own.push(address.to_string().parse().unwrap()).unwrap());
                let buffer = || tcp::SocketBuffer::new(vec![0; 1 << 16].leak());
                let mut sockets = SocketSet::new(vec![SocketStorage::EMPTY].leak());
                let socket = sockets.add(tcp::Socket::new(buffer(), buffer()));
                (interface, sockets, socket)
            });
        far.1.get_mut::<tcp::Socket<'_>>(far.2).listen(7).unwrap();
        near.1
            .get_mut::<tcp::Socket<'_>>(near.2)
            .connect(near.0.context(), (ip(SERVER[0]), 7), 50_000)
            .unwrap();

        let (message, mut sent) = (pattern(50_000), 0);
        pair.until_true(|pair| {
            sent += near
                .1
                .get_mut::<tcp::Socket<'_>>(near.2)
                .send_slice(&message[sent..])
                .unwrap_or(0);
            near.0
                .poll(time(&pair.client), &mut pair.client, &mut near.1);
            far.0.poll(time(&pair.server), &mut pair.server, &mut far.1);
            far.1.get::<tcp::Socket<'_>>(far.2).recv_queue() == message.len()
        });
        assert!(
            far.1
                .get_mut::<tcp::Socket<'_>>(far.2)
                .peek(message.len())
                .unwrap()
                == message
        );
        talk(&mut pair, SERVER[0]);
    }
}
