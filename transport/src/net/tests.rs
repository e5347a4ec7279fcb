extern crate std;

use core::time::Duration;
use std::vec::Vec;

use bareverbs_mlx4::{Gid, Guid, MacAddress, PKey, Qpn};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    Icmpv4Packet, Icmpv4Repr, Icmpv6Packet, Icmpv6Repr, IpProtocol, IpRepr, Ipv6Packet,
};

use super::link::LinkHeader;
use super::*;

/// Long after the link has come up.
const START: Instant = Instant::from_nanos(60_000_000_000);

fn ethernet(host: u8) -> LinkAddress {
    LinkAddress::Ethernet(MacAddress::new([2, 0, 0, 0, 0, host]))
}

fn infiniband(host: u8) -> LinkAddress {
    LinkAddress::InfiniBand {
        qpn: Qpn::new(0x48),
        gid: Gid::from_parts(Gid::DEFAULT_PREFIX, Guid::new(host.into())),
        partition: PKey::DEFAULT,
    }
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn address(text: &str) -> IpAddress {
    text.parse().unwrap()
}

/// Host 1 or 2, with its announcements already made.
fn host(link: fn(u8) -> LinkAddress, number: u8, vlan: Option<u16>) -> Interface {
    let mut interface = new_host(link, number, vlan);
    run(&mut interface, Instant::ZERO, START);
    assert_eq!(interface.deadline(), Instant::NEVER);
    interface
}

/// What is sent from one time to another, and when.
fn run(interface: &mut Interface, from: Instant, to: Instant) -> Vec<(Instant, Vec<u8>)> {
    let mut frames = Vec::new();
    while interface.deadline() <= to {
        let now = interface.deadline().max(from);
        frames.extend(sent(interface, now).into_iter().map(|frame| (now, frame)));
    }
    frames
}

/// The same, on a link that has just come up.
fn new_host(link: fn(u8) -> LinkAddress, number: u8, vlan: Option<u16>) -> Interface {
    let mut interface = Interface::for_tests();
    interface.set_link_address(Instant::ZERO, 0, Some(link(number)));
    for text in [
        std::format!("10.0.0.{number}/24"),
        std::format!("fd00::{number}/64"),
    ] {
        interface
            .add(vlan.into_iter().fold(address(&text), IpAddress::vlan))
            .unwrap();
    }
    interface
}

fn sent(interface: &mut Interface, now: Instant) -> Vec<Vec<u8>> {
    interface
        .due_frames(now)
        .map(|frame| frame.to_vec())
        .collect()
}

fn parse(own: LinkAddress, bytes: &[u8]) -> Option<Frame<'_>> {
    match own {
        LinkAddress::Ethernet(_) => Frame::ethernet(bytes, None),
        LinkAddress::InfiniBand { .. } => Frame::ipoib(bytes),
    }
}

fn deliver(interface: &mut Interface, bytes: &[u8]) -> Option<Vec<u8>> {
    let mut out = [0xaa; 200];
    match interface.receive(
        START,
        0,
        &parse(interface.link_address(0)?, bytes)?,
        &mut out,
    ) {
        Verdict::Answered(answer) => Some(out[..answer.length].to_vec()),
        Verdict::Passed => None,
    }
}

fn resolve(
    interface: &mut Interface,
    now: Instant,
    destination: &str,
) -> Poll<Result<LinkAddress, Error>> {
    let source = *interface.route(ip(destination), None).unwrap();
    interface.resolve(now, &source, source.segment(), ip(destination))
}

fn question(asker: &mut Interface, destination: &str) -> Vec<u8> {
    assert!(resolve(asker, START, destination).is_pending());
    sent(asker, START).remove(0)
}

/// Host 1's echo request, or the reply that it expects, as smoltcp writes them.
fn echo(link: fn(u8) -> LinkAddress, [one, two]: [&str; 2], reply: bool, data: &[u8]) -> Vec<u8> {
    let (from, to, source, destination) = if reply {
        (2, 1, ip(two), ip(one))
    } else {
        (1, 2, ip(one), ip(two))
    };
    let (protocol, icmp) = if source.is_ipv4() {
        (EthernetProtocol::Ipv4, IpProtocol::Icmp)
    } else {
        (EthernetProtocol::Ipv6, IpProtocol::Icmpv6)
    };
    let header = IpRepr::new(
        source.into(),
        destination.into(),
        icmp,
        8 + data.len(),
        HOP_LIMIT,
    );
    let link_header = LinkHeader {
        destination: MacAddress::new([2, 0, 0, 0, 0, to]),
        vlan: None,
        protocol,
    };
    let (mut out, checksums, ident, seq_no) = ([0; 400], ChecksumCapabilities::default(), 7, 9);
    let (frame, packet) = link(from)
        .begin_frame(&link_header, header.buffer_len(), &mut out)
        .unwrap();
    header.emit(&mut *packet, &checksums);
    let message = &mut packet[header.header_len()..];
    if let (IpAddr::V6(source), IpAddr::V6(destination)) = (source, destination) {
        let echo = if reply {
            Icmpv6Repr::EchoReply {
                ident,
                seq_no,
                data,
            }
        } else {
            Icmpv6Repr::EchoRequest {
                ident,
                seq_no,
                data,
            }
        };
        echo.emit(
            &source,
            &destination,
            &mut Icmpv6Packet::new_unchecked(message),
            &checksums,
        );
    } else {
        let echo = if reply {
            Icmpv4Repr::EchoReply {
                ident,
                seq_no,
                data,
            }
        } else {
            Icmpv4Repr::EchoRequest {
                ident,
                seq_no,
                data,
            }
        };
        echo.emit(&mut Icmpv4Packet::new_unchecked(message), &checksums);
    }
    out[..frame.length].to_vec()
}

const LINKS: [fn(u8) -> LinkAddress; 2] = [ethernet, infiniband];
const PAIRS: [[&str; 2]; 2] = [["10.0.0.1", "10.0.0.2"], ["fd00::1", "fd00::2"]];

#[test]
fn a_neighbour_is_found_on_each_link_with_each_ip_version_and_later_forgotten() {
    for (link, vlan) in [(LINKS[0], None), (LINKS[0], Some(7)), (LINKS[1], None)] {
        for [_, target] in PAIRS {
            let (mut one, mut two) = (host(link, 1, vlan), host(link, 2, vlan));
            let answer = deliver(&mut two, &question(&mut one, target)).unwrap();
            assert_eq!(deliver(&mut one, &answer), None);
            assert_eq!(resolve(&mut one, START, target), Poll::Ready(Ok(link(2))));
            assert!(resolve(&mut one, START + neighbours::LIFETIME * 2, target).is_pending());
        }
    }
}

#[test]
fn an_address_is_unknown_outside_its_vlan() {
    for (asker, owner) in [(None, Some(7)), (Some(7), None), (Some(7), Some(8))] {
        for [_, target] in PAIRS {
            assert_eq!(
                deliver(
                    &mut host(ethernet, 2, owner),
                    &question(&mut host(ethernet, 1, asker), target)
                ),
                None
            );
        }
    }
}

#[test]
fn a_silent_neighbour_is_an_error_that_names_it() {
    let (mut one, mut now, mut questions) = (host(ethernet, 1, None), START, 0);
    one.addresses[0].gateway = Some(ip("10.0.0.254"));
    while resolve(&mut one, now, "192.0.2.1").is_pending() {
        now = one.deadline();
        questions += sent(&mut one, now).len();
    }
    assert_eq!((questions, now), (20, START + Duration::from_secs(10)));
    assert_eq!(
        resolve(&mut one, now, "192.0.2.2"),
        Poll::Ready(Err(Error::NoNeighbour(ip("10.0.0.254"))))
    );
}

#[test]
fn a_silence_that_nobody_came_for_is_forgotten() {
    let (mut one, mut now) = (host(ethernet, 1, None), START);
    question(&mut one, "10.0.0.9");
    while one.deadline() != Instant::NEVER {
        now = one.deadline();
        sent(&mut one, now);
    }
    assert!(resolve(&mut one, now + Duration::from_secs(5), "10.0.0.9").is_pending());
}

#[test]
fn abandoned_questions_make_room_for_a_new_one() {
    let (mut one, mut now) = (host(ethernet, 1, None), START);
    for silent in 0..8 {
        question(&mut one, &std::format!("10.0.0.{}", 100 + silent));
    }
    while one.deadline() != Instant::NEVER {
        now = one.deadline();
        sent(&mut one, now);
    }
    now += Duration::from_secs(1);
    assert!(resolve(&mut one, now, "10.0.0.2").is_pending());
    assert_eq!(sent(&mut one, now).len(), 1);
}

#[test]
fn a_neighbour_that_comes_back_with_other_hardware_is_followed() {
    for [_, target] in PAIRS {
        let (mut one, mut two) = (host(infiniband, 1, None), host(infiniband, 2, None));
        let answer = deliver(&mut two, &question(&mut one, target)).unwrap();
        deliver(&mut one, &answer);
        two.set_link_address(START, 0, Some(infiniband(3)));
        let frames = run(&mut two, START, START + Duration::from_secs(1));
        for (_, announcement) in &frames[frames.len() - 2..] {
            assert_eq!(
                [
                    deliver(&mut one, announcement),
                    deliver(&mut two, announcement)
                ],
                [None, None]
            );
        }
        assert_eq!(
            resolve(&mut one, START, target),
            Poll::Ready(Ok(infiniband(3)))
        );
    }
}

#[test]
fn ping_is_answered_if_it_is_ours_intact_and_fits() {
    for (link, pair) in LINKS
        .into_iter()
        .flat_map(|link| PAIRS.map(|pair| (link, pair)))
    {
        let (mut two, data) = (host(link, 2, None), [0x5a; 57]);
        let mut request = echo(link, pair, false, &data);
        assert_eq!(
            deliver(&mut two, &request),
            Some(echo(link, pair, true, &data))
        );
        assert_eq!(deliver(&mut host(link, 3, None), &request), None);
        assert_eq!(deliver(&mut two, &echo(link, pair, false, &[0; 300])), None);
        *request.last_mut().unwrap() ^= 1;
        assert_eq!(deliver(&mut two, &request), None);
    }
}

#[test]
fn the_longest_prefix_wins_and_a_gateway_comes_last() {
    let mut interface = Interface::for_tests();
    for new in [
        address("10.0.0.1/8").gateway(ip("10.0.0.254")),
        address("10.1.0.1/16"),
        address("fd00::1/64"),
    ] {
        interface.add(new).unwrap();
    }
    let source = |destination| interface.route(ip(destination), None).map(IpAddress::ip);
    assert_eq!(
        ["10.1.2.3", "10.2.0.1", "192.0.2.1"].map(source),
        ["10.1.0.1", "10.0.0.1", "10.0.0.1"].map(|text| Some(ip(text)))
    );
    assert_eq!(
        ["fd00::9", "fd01::9"].map(source),
        [Some(ip("fd00::1")), None]
    );
}

#[test]
fn unusable_addresses_are_refused() {
    for text in [
        "10.0.0.1",
        "10.0.0.1/33",
        "fd00::1/129",
        "0.0.0.0/0",
        "224.0.0.1/4",
        "127.0.0.1/8",
        "::ffff:10.0.0.1/120",
        "x/8",
    ] {
        assert!(text.parse::<IpAddress>().is_err(), "{text}");
    }
    let (mut interface, good) = (Interface::for_tests(), address("10.0.0.1/24"));
    for bad in [
        good.vlan(0),
        good.vlan(4095),
        good.gateway(ip("10.0.1.1")),
        good.gateway(ip("fe80::1")),
    ] {
        assert!(matches!(interface.add(bad), Err(Error::InvalidAddress(_))));
    }
    (1..MAX_ADDRESSES).for_each(|vlan| interface.add(good.vlan(vlan as u16)).unwrap());
    assert_eq!(interface.add(good), Err(Error::TooManyAddresses));
}

#[test]
fn groups_map_as_the_rfcs_say() {
    let cases = [
        ("255.255.255.255", "ff12:401b:8001::ffff:ffff"),
        ("239.129.2.3", "ff12:401b:8001::f81:203"),
        ("ff02::1:ff00:2", "ff12:601b:8001::1:ff00:2"),
    ];
    for (group, gid) in cases {
        assert_eq!(Ok(ipoib_group(ip(group), PKey::new(1))), gid.parse());
    }
    assert_eq!(
        Ok(ethernet_group(ip("239.129.2.3"))),
        "01:00:5e:01:02:03".parse()
    );
    assert_eq!(
        Ok(ethernet_group(ip("ff02::1:ff00:2"))),
        "33:33:ff:00:00:02".parse()
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 3000, ..Default::default() })]

    #[test]
    fn a_damaged_frame_gets_no_answer_or_a_well_formed_one(
        (link, pair, ping) in (0..2usize, 0..2usize, any::<bool>()),
        changes in prop::collection::vec((0..100usize, prop_oneof![0..9u8, any::<u8>()]), 0..4),
        length in 0..300usize,
    ) {
        let (link, pair) = (LINKS[link], PAIRS[pair]);
        let mut bytes = if ping { echo(link, pair, false, &[1; 20]) } else { question(&mut host(link, 1, None), pair[1]) };
        changes.into_iter().for_each(|(at, byte)| bytes.get_mut(at).into_iter().for_each(|old| *old = byte));
        bytes.truncate(length);
        // Mend the checksum, so that the damage gets past it.
        let header = bytes.len() - parse(link(2), &bytes).map_or(0, |frame| frame.payload.len());
        if let Ok(mut packet) = Ipv6Packet::new_checked(&mut bytes[header..]) && packet.payload_len() >= 4 {
            let (source, destination) = (packet.src_addr(), packet.dst_addr());
            Icmpv6Packet::new_unchecked(packet.payload_mut()).fill_checksum(&source, &destination);
        }
        if let Some(answer) = deliver(&mut host(link, 2, None), &bytes) {
            prop_assert_eq!(parse(link(1), &answer).map(|frame| frame.protocol), parse(link(2), &bytes).map(|frame| frame.protocol));
            prop_assert_eq!(deliver(&mut host(link, 1, None), &answer), None);
        }
    }
}
