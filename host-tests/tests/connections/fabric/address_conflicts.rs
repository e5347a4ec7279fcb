//! Taking an address, defending it, and giving it up.

use std::net::Ipv4Addr;
use std::time::Duration;

use bareverbs::internals::wire::method;
use bareverbs::{Closed, Error, Event, IpAddress, IpError, Options, PortNumber};

use super::site::{CLIENT, Site};
use crate::ip::{
    INFINIBAND, ROCE_V1, ROCE_V2, addresses, at, ip, talk_with, wait_for_ip, with_addresses,
};
use crate::pair::{Connection, Pair, events};
use crate::wiretap::{FROM_CLIENT, FROM_SERVER, Wiretap, announcement, arp_addresses};

const PORT: PortNumber = PortNumber::One;

fn talk(pair: &mut Pair, host: &str) -> (Connection, Connection) {
    talk_with(pair, host, &[Options::new(), Options::new()])
}

#[test]
fn an_address_is_probed_for_and_announced_within_a_third_of_a_second() {
    let mut pair = with_addresses(ROCE_V2, |address| address);
    // The last announcement has yet to leave.
    pair.run_for(Duration::from_millis(1));
    let (tap, start) = (Wiretap::new(&pair), pair.sim.now());
    pair.client.add_address(addresses(3)[0]).unwrap();
    wait_for_ip(&mut pair);
    assert!(pair.sim.now().since(start) < Duration::from_millis(333));
    pair.run_for(Duration::from_secs(1));
    let own = Ipv4Addr::new(10, 0, 0, 3);
    let (probe, sent) = ([Ipv4Addr::UNSPECIFIED, own], tap.take(FROM_CLIENT));
    assert_eq!(
        Vec::from_iter(sent.iter().filter_map(arp_addresses)),
        [probe, probe, probe, [own; 2]]
    );
}

#[test]
fn an_address_that_another_host_has_is_reported_and_never_used() {
    for link in [INFINIBAND, ROCE_V2] {
        for taken in addresses(2) {
            let mut pair = with_addresses(link, |address| address);
            events(&mut pair.client);
            pair.client.add_address(taken).unwrap();
            let refused = pair.until(|pair| pair.client.ip_ready(PORT).err());
            assert_eq!(
                refused,
                Closed::Ip(IpError::AddressInUse(taken.ip())).into()
            );
            pair.run_for(Duration::from_secs(5));
            assert_eq!(events(&mut pair.client), [Event::AddressConflict(taken)]);
            // The owner would have heard an announcement.
            assert_eq!(events(&mut pair.server), []);
            talk(&mut pair, &taken.ip().to_string());

            pair.run_for(Duration::from_secs(1));
            pair.server.remove_address(taken).unwrap();
            pair.client.add_address(taken).unwrap();
            wait_for_ip(&mut pair);
        }
    }
}

#[test]
fn a_later_conflict_is_reported_and_the_address_defended_once_in_ten_seconds() {
    let mut pair = with_addresses(ROCE_V2, |address| address);
    let (tap, own) = (Wiretap::new(&pair), Ipv4Addr::new(10, 0, 0, 1));
    pair.run_for(Duration::from_millis(1));
    tap.take_all();
    for _ in 0..5 {
        pair.cable
            .inject(FROM_SERVER, announcement([2, 0, 0, 0, 0, 9], own));
        pair.run_for(Duration::from_secs(1));
    }
    assert_eq!(
        events(&mut pair.client),
        [Event::AddressConflict(addresses(1)[0])]
    );
    assert_eq!(
        Vec::from_iter(tap.take(FROM_CLIENT).iter().filter_map(arp_addresses)),
        [[own; 2]]
    );
    assert_eq!(pair.client.ip_ready(PORT), Ok(true));
}

#[test]
fn a_removed_address_is_not_answered_for_and_the_others_connections_live_on() {
    for (link, vlan) in [(INFINIBAND, None), (ROCE_V1, None), (ROCE_V2, Some(7))] {
        let place = |address: IpAddress| match vlan {
            Some(id) => address.vlan(id + u16::from(address.ip().is_ipv6())),
            None => address,
        };
        let mut pair = with_addresses(link, place);
        let (mut client, mut server) = talk(&mut pair, "fd00::2");
        let gone = place(addresses(2)[0]);
        pair.server.remove_address(gone).unwrap();
        assert_eq!(
            pair.server.remove_address(gone),
            Err(IpError::NoSuchAddress(gone.ip()).into())
        );
        assert!(!pair.server.addresses(PORT).contains(&gone));
        let attempt = pair.client.open(&Options::new()).unwrap();
        pair.client.connect(&attempt, at("10.0.0.2"), b"").unwrap();
        assert_eq!(
            pair.client_closed(&attempt),
            Closed::Ip(IpError::NoNeighbour(gone.ip()))
        );
        pair.transfer(&mut client, &mut server, 5000);

        // Its place can be used again, any number of times.
        for host in 10..30 {
            let new = place(addresses(host)[host % 2]);
            pair.server.add_address(new).unwrap();
            wait_for_ip(&mut pair);
            pair.server.remove_address(new).unwrap();
        }
        pair.server.add_address(gone).unwrap();
        wait_for_ip(&mut pair);
        talk(&mut pair, "10.0.0.2");
        pair.transfer(&mut client, &mut server, 5000);
    }
}

#[test]
fn an_address_that_is_a_gid_in_use_is_not_removed() {
    let mut pair = with_addresses(ROCE_V2, |address| address);
    let ((client, server), own) = (talk(&mut pair, "10.0.0.2"), addresses(2)[0]);
    assert_eq!(
        pair.server.remove_address(own),
        Err(IpError::HasConnections(ip("10.0.0.2")).into())
    );
    pair.client.disconnect(&client, b"").unwrap();
    pair.server_closed(&server);
    assert_eq!(pair.server.remove_address(own), Ok(()));
    let link_local = pair
        .server
        .addresses(PORT)
        .iter()
        .find(|own| !addresses(2).contains(own));
    let refused = pair.server.remove_address(*link_local.unwrap());
    assert!(matches!(
        refused,
        Err(Error::Ip(IpError::InvalidAddress(_)))
    ));
}

#[test]
fn the_groups_of_removed_addresses_are_left() {
    let mut site = Site::new([&[0xffff]; 2]);
    site.add_addresses([None; 2]);
    site.queries.clear();
    // The group of all nodes and the solicited one, and then the broadcast group.
    for (address, leaves) in addresses(1).into_iter().rev().zip([2, 1]) {
        site.node(CLIENT).remove_address(address).unwrap();
        site.run_for(Duration::from_secs(1));
        let methods = Vec::from_iter(site.queries.drain(..).map(|(_, mad)| mad.header.method));
        assert_eq!(methods, vec![method::DELETE; leaves]);
    }
}
