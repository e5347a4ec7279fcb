//! Multicast memberships: kept through a change of manager, and reported to Ethernet switches.

use std::net::IpAddr;
use std::time::Duration;

use bareverbs::internals::wire::method;
use bareverbs::internals::wire::sa::{Message, member_component};
use bareverbs::{Error, Event, IpError, Options, PortNumber, SaError};
use bareverbs_sim::wire::Frame;
use smoltcp::wire::{Icmpv4Packet, Icmpv6Packet, Ipv4Packet, Ipv6Packet};

use super::site::{CLIENT, Site};
use crate::ip::{ROCE_V2, addresses, ip, wait_for_ip, with_addresses};
use crate::pair::{Connection, Pair, events};
use crate::wiretap::{FROM_CLIENT, FROM_SERVER, Wiretap, ethernet, payload};

const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const SECOND: Duration = Duration::from_secs(1);

fn member() -> (Site, Connection, IpAddr) {
    let mut site = Site::new([&[0xffff]; 2]);
    let (endpoint, group) = (
        site.pair.client.open(&Options::datagram()).unwrap(),
        ip("239.1.2.3"),
    );
    site.join(CLIENT, &endpoint, group).unwrap();
    (site, endpoint, group)
}

#[test]
fn a_membership_outlives_a_manager_that_is_silent_for_minutes() {
    let (mut site, _endpoint, _) = member();
    site.is_silent = true;
    site.ask_to_reregister(CLIENT);
    site.queries.clear();
    site.run_for(300 * SECOND);
    assert!(
        (25..50).contains(&site.queries.len()),
        "{}",
        site.queries.len()
    );
    site.is_silent = false;
    site.queries.clear();
    site.run_for(13 * SECOND);
    // The broadcast group, and then the program's with all that it takes to create it.
    let joins = site.queries.iter().map(|(_, mad)| {
        let creates = mad.body::<Message>().components.get() & member_component::QKEY != 0;
        (mad.header.method, creates)
    });
    assert_eq!(
        Vec::from_iter(joins),
        [(method::SET, false), (method::SET, true)]
    );
    assert_eq!(events(&mut site.pair.client), []);
}

#[test]
fn a_refused_rejoin_is_reported_and_tried_until_it_succeeds() {
    let (mut site, endpoint, group) = member();
    site.refuses_programs_groups = true;
    site.ask_to_reregister(CLIENT);
    site.run_for(60 * SECOND);
    let (id, why) = (endpoint.id(), SaError::Refused(0x0200));
    assert_eq!(
        events(&mut site.pair.client),
        [Event::GroupLost(id, group.into(), why)]
    );
    assert!(site.join(CLIENT, &endpoint, group).is_err());
    site.refuses_programs_groups = false;
    site.run_for(13 * SECOND);
    assert_eq!(
        events(&mut site.pair.client),
        [Event::GroupRejoined(id, group.into())]
    );
}

#[test]
fn a_groups_new_lid_is_reported() {
    let (mut site, endpoint, group) = member();
    site.group_lid += 1;
    site.ask_to_reregister(CLIENT);
    site.run_for(SECOND);
    assert_eq!(
        events(&mut site.pair.client),
        [Event::GroupRejoined(endpoint.id(), group.into())]
    );
}

#[test]
fn a_first_join_that_is_refused_is_not_tried_again() {
    let (mut site, endpoint, _) = member();
    site.refuses_programs_groups = true;
    assert!(site.join(CLIENT, &endpoint, ip("239.9.9.9")).is_err());
    site.queries.clear();
    site.run_for(60 * SECOND);
    assert!(site.queries.is_empty() && events(&mut site.pair.client).is_empty());
}

#[test]
fn memberships_follow_the_profile_and_then_are_refused_without_harm() {
    let (mut site, endpoint, _) = member();
    site.add_addresses([None; 2]);
    let mut joins =
        (0..=u8::MAX).map(|last| site.join(CLIENT, &endpoint, IpAddr::from([239, 0, 0, last])));
    // Of 64, the first group has one and IP has three.
    assert_eq!(joins.by_ref().take(60).filter(Result::is_ok).count(), 60);
    assert_eq!(
        joins.next().unwrap().err(),
        Some(IpError::TooManyMemberships(64).into())
    );

    let mut pair = with_addresses(ROCE_V2, |address| address);
    let endpoint = pair.client.open(&Options::datagram()).unwrap();
    let refused = (0..=u8::MAX).find_map(|last| {
        let joining = pair.until(|pair| {
            Some(
                pair.client
                    .join_multicast(&endpoint, IpAddr::from([239, 0, 0, last])),
            )
            .filter(|joined| !joined.as_ref().is_err_and(Error::is_busy))
        });
        joining.and_then(|joining| pair.client.wait(joining)).err()
    });
    assert_eq!(refused, Some(IpError::TooManyMemberships(64).into()));
    pair.run_for(5 * SECOND);
    assert_eq!(pair.client.ip_ready(PortNumber::One), Ok(true));
}

/// The type and group of a sound IGMP or MLD message.
fn report(frame: &Frame) -> Option<(u8, IpAddr)> {
    if let Some(bytes) = payload(frame, IPV4).filter(|bytes| bytes[9] == 2) {
        let packet = Ipv4Packet::new_checked(bytes).unwrap();
        assert!(packet.verify_checksum() && packet.hop_limit() == 1);
        assert_eq!(bytes[20..24], [0x94, 4, 0, 0], "the router alert");
        let igmp = packet.payload();
        assert!(Icmpv4Packet::new_unchecked(igmp).verify_checksum());
        return Some((igmp[0], IpAddr::from(*igmp.last_chunk::<4>()?)));
    }
    let packet =
        Ipv6Packet::new_checked(payload(frame, IPV6).filter(|bytes| bytes[6] == 0)?).unwrap();
    let (alert, mld) = packet.payload().split_at(8);
    assert_eq!(alert[..6], [58, 0, 5, 2, 0, 0]);
    assert!(packet.src_addr().is_unicast_link_local() && packet.hop_limit() == 1);
    assert!(
        Icmpv6Packet::new_unchecked(mld).verify_checksum(&packet.src_addr(), &packet.dst_addr())
    );
    Some((mld[0], IpAddr::from(*mld.last_chunk::<16>()?)))
}

fn reports_within(pair: &mut Pair, tap: &Wiretap, time: Duration) -> Vec<(u8, IpAddr)> {
    pair.run_for(time);
    let mut reports = Vec::from_iter(tap.take(FROM_CLIENT).iter().filter_map(report));
    reports.sort();
    reports
}

/// An IGMPv3 or MLDv2 query that allows a second, for `group` or if that is unspecified for all.
fn query(group: IpAddr) -> Frame {
    const QUERIER: [u8; 6] = [2, 0, 0, 0, 0, 9];
    match group {
        IpAddr::V4(group) => {
            let to = if group.is_unspecified() {
                [224, 0, 0, 1]
            } else {
                group.octets()
            };
            let header = [0x46, 0xc0, 0, 36, 0, 0, 0x40, 0, 1, 2, 0, 0, 10, 0, 0, 9];
            let mut bytes = [
                &header[..],
                &to,
                &[0x94, 4, 0, 0, 0x11, 10, 0, 0],
                &group.octets(),
                &[2, 125, 0, 0],
            ]
            .concat();
            Icmpv4Packet::new_unchecked(&mut bytes[24..]).fill_checksum();
            Ipv4Packet::new_unchecked(&mut bytes).fill_checksum();
            ethernet(
                [1, 0, 0x5e, to[1] & 0x7f, to[2], to[3]],
                QUERIER,
                IPV4,
                &bytes,
            )
        }
        IpAddr::V6(group) => {
            let from: std::net::Ipv6Addr = "fe80::9".parse().unwrap();
            let to = if group.is_unspecified() {
                "ff02::1".parse().unwrap()
            } else {
                group
            };
            let start = [58, 0, 5, 2, 0, 0, 1, 0, 130, 0, 0, 0, 0x03, 0xe8, 0, 0];
            let mut bytes = [
                &[0x60, 0, 0, 0, 0, 36, 0, 1],
                &from.octets()[..],
                &to.octets(),
                &start,
                &group.octets(),
                &[2, 125, 0, 0],
            ]
            .concat();
            Icmpv6Packet::new_unchecked(&mut bytes[48..]).fill_checksum(&from, &to);
            let [.., a, b, c, d] = to.octets();
            ethernet([0x33, 0x33, a, b, c, d], QUERIER, IPV6, &bytes)
        }
    }
}

/// A pair that has nothing more to report.
fn quiet() -> (Pair, Wiretap) {
    let mut pair = with_addresses(ROCE_V2, |address| address);
    pair.run_for(5 * SECOND);
    let tap = Wiretap::new(&pair);
    (pair, tap)
}

#[test]
fn a_programs_group_is_reported_when_joined_queried_and_left() {
    for (group, any, joined, left) in [
        ("239.1.2.3", "0.0.0.0", 0x16, 0x17),
        ("ff0e::123", "::", 131, 132),
    ] {
        let ((mut pair, tap), group) = (quiet(), ip(group));
        let endpoints = [(); 2].map(|()| pair.client.open(&Options::datagram()).unwrap());
        for endpoint in &endpoints {
            let joining = pair.client.join_multicast(endpoint, group).unwrap();
            pair.client.wait(joining).unwrap();
        }
        assert_eq!(
            reports_within(&mut pair, &tap, 5 * SECOND),
            [(joined, group); 2]
        );
        for asked in [group, ip(any)] {
            pair.cable.inject(FROM_SERVER, query(asked));
            let mut answers = reports_within(&mut pair, &tap, SECOND);
            answers.retain(|answer| asked == group || !answer.1.to_string().starts_with("ff02"));
            assert_eq!(answers, [(joined, group)]);
        }
        let [first, second] = endpoints;
        drop(first);
        assert_eq!(reports_within(&mut pair, &tap, SECOND), []);
        drop(pair.client.leave_multicast(&second, group).unwrap());
        assert_eq!(reports_within(&mut pair, &tap, SECOND), [(left, group)]);
        pair.cable.inject(FROM_SERVER, query(group));
        assert_eq!(reports_within(&mut pair, &tap, SECOND), []);
    }
}

#[test]
fn the_solicited_node_group_of_each_ipv6_address_is_reported() {
    let (mut pair, tap) = quiet();
    let (new, group) = (addresses(3)[1], ip("ff02::1:ff00:3"));
    pair.client.add_address(new).unwrap();
    wait_for_ip(&mut pair);
    assert_eq!(
        reports_within(&mut pair, &tap, 5 * SECOND),
        [(131, group); 2]
    );
    pair.cable.inject(FROM_SERVER, query(ip("::")));
    let [.., a, b, c] = pair.client.port(PortNumber::One).unwrap().mac.octets();
    let link_local = IpAddr::from([0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0xff, a, b, c]);
    let mut all = [ip("ff02::1:ff00:1"), group, link_local].map(|group| (131, group));
    all.sort();
    assert_eq!(reports_within(&mut pair, &tap, SECOND), all);
    pair.client.remove_address(new).unwrap();
    assert_eq!(reports_within(&mut pair, &tap, SECOND), [(132, group)]);
}
