//! Requests from other subnets, ports and VLANs.

use std::time::Duration;

use bareverbs::{Closed, IpAddress, IpError, Options, PortNumber, RejectReason};
use bareverbs_sim::wire::{Frame, Route};

use crate::ip::{ROCE_V1, ROCE_V2, addresses, at, ip, wait_for_ip, with_addresses};
use crate::pair::{Pair, REQ, is_cm, small};
use crate::wiretap::{
    FROM_CLIENT, FROM_SERVER, Wiretap, announcement, arp_addresses, distinct, link_header,
};

/// The client reaches 192.0.2.0/24 by sending to the server, as if that were a router.
fn route_through_server(pair: &mut Pair) {
    pair.client
        .add_address(addresses(1)[0].gateway(ip("10.0.0.2")))
        .unwrap();
    wait_for_ip(pair);
}

fn ending(pair: &mut Pair, host: &str) -> Closed {
    let client = pair.client.open(&Options::new()).unwrap();
    pair.client.connect(&client, at(host), b"").unwrap();
    pair.client_closed(&client)
}

#[test]
fn a_request_from_another_subnet_is_answered_through_the_gateway() {
    const VIRTUAL_ROUTER: [u8; 6] = [0, 0, 0x5e, 0, 1, 1];
    const PHYSICAL_ROUTER: [u8; 6] = [2, 0, 0, 0, 0, 7];
    let mut pair = with_addresses(ROCE_V2, |address| address);
    let tap = Wiretap::dropping(&pair, |_, frame| {
        is_cm(frame, REQ) && frame.bytes[6..12] != PHYSICAL_ROUTER
    });
    let gateway = "10.0.0.254".parse().unwrap();
    pair.server
        .add_address(addresses(2)[0].gateway(ip("10.0.0.254")))
        .unwrap();
    pair.until_true(|_| {
        tap.take(FROM_SERVER)
            .iter()
            .any(|frame| arp_addresses(frame).is_some_and(|asked| asked[1] == gateway))
    });
    pair.cable
        .inject(FROM_CLIENT, announcement(VIRTUAL_ROUTER, gateway));

    let (client, server) = pair.open(&Options::new());
    pair.client.connect(&client, at("10.0.0.2"), b"").unwrap();
    let req = pair.until(|_| {
        tap.take(FROM_CLIENT)
            .into_iter()
            .find(|frame| is_cm(frame, REQ))
    });
    let packet = req.packet().unwrap();
    let Route::RoceV2(mut mac, mut global, udp) = packet.route else {
        panic!("{packet:?}");
    };
    (mac.source, global.source) = (
        PHYSICAL_ROUTER,
        bareverbs::Gid::from(ip("192.0.2.1")).octets(),
    );
    pair.cable.inject(
        FROM_CLIENT,
        Frame::build(
            &Route::RoceV2(mac, global, udp),
            &packet.transport,
            packet.payload,
        ),
    );
    let request = pair.until(|pair| pair.server.next_request(pair.listener).unwrap());
    pair.server.accept(&request, &server, b"").unwrap();
    pair.run_for(Duration::from_millis(10));
    let mut server = server;
    server.send(b"data").unwrap();
    pair.run_for(Duration::from_millis(10));
    let sent = distinct(&tap.take(FROM_SERVER), |packet| {
        Some((packet.transport.destination_qp > 1, link_header(packet)?.0))
    });
    assert_eq!(sent, [(false, VIRTUAL_ROUTER), (true, VIRTUAL_ROUTER)]);
}

#[test]
fn roce_v1_to_another_subnet_is_refused_at_once() {
    let mut pair = with_addresses(ROCE_V1, |address| address);
    route_through_server(&mut pair);
    for options in [Options::new(), Options::datagram()] {
        let client = pair.client.open(&options).unwrap();
        let refused = pair
            .client
            .connect(&client, at("192.0.2.1"), b"")
            .unwrap_err();
        assert_eq!(
            refused,
            Closed::Ip(IpError::NotRoutable(ip("192.0.2.1"))).into()
        );
        assert!(
            refused
                .to_string()
                .contains("RoCE v1 does not cross routers")
        );
    }
}

#[test]
fn a_listener_on_any_address_takes_no_request_for_one_that_the_port_lacks() {
    let mut pair = with_addresses(crate::ip::INFINIBAND, |address| address);
    route_through_server(&mut pair);
    assert_eq!(
        ending(&mut pair, "192.0.2.1"),
        Closed::Rejected(RejectReason::NO_LISTENER)
    );
}

#[test]
fn a_listener_takes_no_request_for_an_address_of_the_other_port() {
    let configs = [small(), small().subnet_manager(true)];
    let mut pair = Pair::starting(1, configs, |model| model.with_two_ports());
    pair.sim
        .connect(pair.client_card.port(2), pair.server_card.port(2));
    let other: IpAddress = "192.0.2.1/24".parse().unwrap();
    pair.server
        .add_address(other.port(PortNumber::Two))
        .unwrap();
    pair.server.add_address(addresses(2)[0]).unwrap();
    route_through_server(&mut pair);
    pair.until_true(|pair| pair.server.ip_ready(PortNumber::Two).unwrap());
    pair.server.listen(at("192.0.2.1")).unwrap();
    assert_eq!(
        ending(&mut pair, "192.0.2.1"),
        Closed::Rejected(RejectReason::NO_LISTENER)
    );
}

#[test]
fn a_listener_takes_no_request_for_an_address_of_another_vlan() {
    let mut pair = with_addresses(ROCE_V2, |address| address);
    let other: IpAddress = "192.0.2.1/24".parse().unwrap();
    pair.server.add_address(other.vlan(7)).unwrap();
    wait_for_ip(&mut pair);
    let tap = Wiretap::dropping(&pair, |_, frame| is_cm(frame, REQ));
    let client = pair.client.open(&Options::new()).unwrap();
    pair.client.connect(&client, at("10.0.0.2"), b"").unwrap();
    let req = pair.until(|_| {
        tap.take(FROM_CLIENT)
            .into_iter()
            .find(|frame| is_cm(frame, REQ))
    });
    let packet = req.packet().unwrap();
    // Only the IP header in the private data names the other address.
    let mut forged = packet.payload.to_vec();
    forged[196..200].copy_from_slice(&[192, 0, 2, 1]);
    assert_eq!(packet.payload[196..200], [10, 0, 0, 2]);
    Wiretap::new(&pair);
    pair.cable.inject(
        FROM_CLIENT,
        Frame::build(&packet.route, &packet.transport, &forged),
    );
    assert_eq!(
        pair.client_closed(&client),
        Closed::Rejected(RejectReason::NO_LISTENER)
    );
}
