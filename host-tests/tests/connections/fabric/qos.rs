//! Service levels, DSCPs, priorities, flow control and large frames.

use bareverbs::driver::{LinkLayer, Profile};
use bareverbs::internals::wire::sa::{Message, PathRecord, path_component};
use bareverbs::internals::wire::view;
use bareverbs::{Address, ConnectionState, Gid, Options, PortNumber, Request, ServiceId};
use bareverbs_sim::wire::{Frame, Route};

use super::site::Site;
use crate::ip::{ROCE_V1, ROCE_V2, at, ip, talk_with, with_addresses};
use crate::pair::{Pair, SERVICE, events, filled, small};
use crate::wiretap::{FROM_CLIENT, FROM_SERVER, Wiretap, distinct, link_header};

/// The traffic classes and priorities of the RoCE packets among `frames`.
fn marks(frames: &[Frame]) -> Vec<(u8, u16)> {
    distinct(frames, |packet| {
        Some((
            packet.route.global()?.traffic_class,
            link_header(packet)?.1? >> 13,
        ))
    })
}

fn on_ethernet(profile: Profile) -> Pair {
    let profile = profile.link_layer(PortNumber::One, LinkLayer::Ethernet);
    let mut pair = Pair::starting(1, [small().profile(profile); 2], |model| {
        model.with_link(bareverbs_sim::LinkLayer::Ethernet)
    });
    pair.activate();
    pair
}

#[test]
fn each_service_gets_the_level_that_the_managers_policy_gives_it() {
    const STORAGE: ServiceId = ServiceId::new(0x0106_1144);
    let mut site = Site::new([&[0xffff]; 2]);
    site.policy = |path| {
        path.quality
            .set_service_level(2 * u8::from(path.service_id == STORAGE.get()))
    };
    let storage = site
        .pair
        .server
        .listen(Address::service(Gid::UNSPECIFIED, STORAGE))
        .unwrap();
    // Within the time for which a path is remembered.
    for (id, listener, level) in [(SERVICE, site.pair.listener, 0), (STORAGE, storage, 2)] {
        site.talk(
            &Options::new(),
            Address::service(site.pair.server_gid(), id),
            listener,
        )
        .unwrap();
        for side in [FROM_CLIENT, FROM_SERVER] {
            let levels = distinct(&site.sent(side), |packet| match packet.route {
                Route::InfiniBand(local, _) if packet.transport.destination_qp > 1 => {
                    Some(local.service_level)
                }
                _ => None,
            });
            assert_eq!(levels, [level]);
        }
    }
}

#[test]
fn a_path_query_has_the_components_of_rdma_cms() {
    use path_component::*;
    let mut site = Site::new([&[0xffff]; 2]);
    site.add_addresses([None; 2]);
    let listener = site.pair.server.listen(at("::")).unwrap();
    for (host, class, values) in [
        ("10.0.0.2", QOS_CLASS, (104, 0)),
        ("fd00::2", TRAFFIC_CLASS, (0, 104)),
    ] {
        site.talk(&Options::new().dscp(26), at(host), listener)
            .unwrap();
        let (_, query) = site.queries.pop().unwrap();
        let message = query.body::<Message>();
        let record: &PathRecord = view(&message.record);
        assert_eq!(message.components.get() ^ class, 0x380f);
        assert_eq!(record.service_id.get(), 0x0106_0000 + 7174);
        assert_eq!(
            (record.quality.qos_class(), record.selection.traffic_class()),
            values
        );
    }
}

#[test]
fn a_dscp_and_a_priority_mark_every_packet_and_the_peer_follows_unless_it_has_its_own() {
    let plain = Options::new;
    for link in [ROCE_V1, ROCE_V2] {
        for (options, expected) in [
            ([plain(), plain()], [(0, 0); 2]),
            ([plain().dscp(26), plain()], [(104, 3); 2]),
            ([plain().dscp(46).priority(2), plain()], [(184, 2); 2]),
            ([plain().priority(5), plain().dscp(26)], [(0, 5), (104, 3)]),
        ] {
            let mut pair = with_addresses(link, |address| address.vlan(7));
            let tap = Wiretap::new(&pair);
            let _ends = talk_with(&mut pair, "10.0.0.2", &options);
            let seen = [FROM_CLIENT, FROM_SERVER].map(|side| marks(&tap.take(side)));
            assert_eq!(seen, expected.map(|marks| vec![marks]));
        }
    }
}

#[test]
fn datagrams_to_a_group_and_their_answers_are_marked() {
    let mut pair = with_addresses(ROCE_V2, |address| address.vlan(7));
    let (mut client, mut server) = pair.open(&Options::datagram().dscp(26));
    let group = ip("239.1.2.3");
    let joining = pair.client.join_multicast(&client, group).unwrap();
    let to = pair.client.wait(joining).unwrap();
    let joining = pair.server.join_multicast(&server, group).unwrap();
    pair.server.wait(joining).unwrap();
    let tap = Wiretap::new(&pair);
    server.receive(pair.server.buffer(100).unwrap()).unwrap();
    client
        .post(Request::send(filled(&mut pair.client, b"all")).to(&to))
        .unwrap();
    let arrived = pair.completion(&mut server);
    let back = pair.server.sender(&server, &arrived).unwrap();
    client.receive(pair.client.buffer(100).unwrap()).unwrap();
    server
        .post(Request::send(filled(&mut pair.server, b"one")).to(&back))
        .unwrap();
    let answer = pair.until(|_| client.poll().filter(|done| done.is_receive()));
    assert!(answer.buffer().unwrap().ends_with(b"one"));
    for side in [FROM_CLIENT, FROM_SERVER] {
        assert_eq!(marks(&tap.take(side)), [(104, 3)]);
    }
}

#[test]
fn priority_flow_control_replaces_the_pause_frames() {
    for (priorities, pauses) in [(0, true), (1 << 3 | 1 << 6, false)] {
        let pair = on_ethernet(Profile::minimal().pfc(priorities));
        let set = pair.client_card.with(|card| card.flow_control(1)).unwrap();
        assert_eq!([set.sends_pfc, set.obeys_pfc], [priorities; 2]);
        assert_eq!([set.sends_pause, set.obeys_pause], [pauses; 2]);
    }
}

#[test]
fn jumbo_frames_carry_packets_of_4096_bytes() {
    let mut pair = on_ethernet(Profile::minimal().ethernet_mtu(9000));
    let (mut client, mut server) = pair.connected(&Options::new());
    let tap = Wiretap::new(&pair);
    pair.transfer(&mut client, &mut server, 3 * 4096);
    assert_eq!(
        distinct(&tap.take(FROM_CLIENT), |packet| Some(packet.payload.len())),
        [4096]
    );
}

#[test]
fn congestion_notifications_upset_nothing() {
    // A card without RoCE v2 hands them to the port's IP stack.
    for link in [ROCE_V2, ROCE_V1] {
        let mut pair = with_addresses(link, |address| address);
        let tap = Wiretap::new(&pair);
        let (mut client, mut server) =
            talk_with(&mut pair, "10.0.0.2", &[(); 2].map(|()| Options::new()));
        events(&mut pair.client);
        tap.take(FROM_CLIENT);
        let frames = tap.take(FROM_SERVER);
        let packets = frames.iter().flat_map(Frame::packet).collect::<Vec<_>>();
        assert!(packets.len() >= 2, "a reply and an acknowledgement");
        for mut packet in packets.into_iter().cycle().take(100) {
            if let Route::RoceV1(mac, global) = packet.route {
                let udp = bareverbs_sim::wire::UdpRoute {
                    source_port: 0,
                    destination_port: 4791,
                };
                packet.route = Route::RoceV2(mac, global, udp);
            }
            pair.cable
                .inject(FROM_SERVER, packet.congestion_notification());
        }
        pair.transfer(&mut client, &mut server, 10_000);
        assert_eq!(
            pair.client.connection_state(&client),
            Ok(ConnectionState::Connected)
        );
        assert!(client.poll().is_none() && events(&mut pair.client).is_empty());
        assert_eq!(pair.client.ip_ready(PortNumber::One), Ok(true));
        assert!(
            tap.take(FROM_CLIENT)
                .iter()
                .all(|frame| frame.packet().is_ok())
        );
    }
}
