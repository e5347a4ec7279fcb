//! What a path record or a packet says about the way to a peer.

use bareverbs::Options;
use bareverbs::internals::wire::Mad;
use bareverbs::internals::wire::cm::Req;
use bareverbs::internals::wire::sa::PathRecord;
use bareverbs_sim::wire::{Frame, Packet, Route};
use zerocopy::{FromBytes, IntoBytes};

use super::site::{LIDS, Site};
use crate::ip::at;
use crate::pair::{REQ, is_cm, small};
use crate::wiretap::{ARP, FROM_CLIENT, FROM_SERVER, distinct};

const DEFAULT: [&[u16]; 2] = [&[0xffff]; 2];

fn lids(packet: Packet<'_>) -> Option<[u16; 2]> {
    let Route::InfiniBand(local, _) = packet.route else {
        return None;
    };
    Some([local.source, local.destination])
}

fn use_other_lids(path: &mut PathRecord) {
    path.source_lid += 1;
    path.destination_lid += 2;
}

#[test]
fn packets_have_a_grh_if_the_hop_limit_is_above_zero() {
    for has_grh in [false, true] {
        let mut site = Site::new(DEFAULT);
        if has_grh {
            site.policy = |path| path.routing.set_hop_limit(1);
        }
        site.talk_by_gid(&Options::new()).unwrap();
        for side in [FROM_CLIENT, FROM_SERVER] {
            let seen = distinct(&site.sent(side), |packet| {
                Some(packet.route.global().is_some())
            });
            assert_eq!(seen, [has_grh]);
        }
    }
}

#[test]
fn with_several_lids_each_side_uses_the_one_in_the_path() {
    // A routed request names no LID, so only its packet tells.
    for is_routed in [false, true] {
        let mut site = Site::with(small(), DEFAULT, 2);
        site.policy = match is_routed {
            false => use_other_lids,
            true => |path| {
                use_other_lids(path);
                path.routing.set_hop_limit(64);
            },
        };
        site.talk_by_gid(&Options::new()).unwrap();
        let (near, far) = (LIDS[0] + 1, LIDS[1] + 2);
        assert_eq!(distinct(&site.sent(FROM_CLIENT), lids), [[near, far]]);
        assert_eq!(distinct(&site.sent(FROM_SERVER), lids), [[far, near]]);
    }
}

#[test]
fn a_routed_request_is_answered_at_the_service_level_of_its_packet() {
    let mut site = Site::new(DEFAULT);
    site.policy = |path| {
        path.routing.set_hop_limit(64);
        path.quality.set_service_level(3);
    };
    site.talk_by_gid(&Options::new()).unwrap();
    let sent = site.sent(FROM_CLIENT);
    let packet = sent
        .iter()
        .find(|frame| is_cm(frame, REQ))
        .unwrap()
        .packet()
        .unwrap();
    let mut mad = Mad::read_from_bytes(packet.payload).unwrap();
    let req = mad.body_mut::<Req>();
    // Another request, made in a subnet where the level is 5.
    req.local_id += 1;
    req.qpn.set_number(0x99);
    req.primary.class.set_service_level(5);
    site.pair.cable.inject(
        FROM_CLIENT,
        Frame::build(&packet.route, &packet.transport, mad.as_bytes()),
    );
    let request = site.until(|pair| pair.server.next_request(pair.listener).unwrap());
    site.pair.server.reject(&request, b"").unwrap();
    let levels = distinct(&site.sent(FROM_SERVER), |packet| match packet.route {
        Route::InfiniBand(local, _) => Some(local.service_level),
        _ => None,
    });
    assert_eq!(levels, [3]);
}

#[test]
fn a_neighbour_is_answered_at_the_queue_pair_in_its_hardware_address_and_at_its_gid() {
    const IPV6: u16 = 0x86dd;
    for (host, protocol) in [("10.0.0.2", ARP), ("fd00::2", IPV6)] {
        let mut site = Site::new(DEFAULT);
        site.add_addresses([None; 2]);
        site.sent(FROM_CLIENT);
        let listener = site.pair.server.listen(at("::")).unwrap();
        site.talk(&Options::new(), at(host), listener).unwrap();
        let is_ours = |packet: &Packet<'_>| packet.payload.starts_with(&protocol.to_be_bytes());
        let sent = site.sent(FROM_CLIENT);
        let question = sent.iter().flat_map(Frame::packet).find(is_ours).unwrap();
        // As from a driver with several send queues.
        let mut transport = question.transport;
        transport.source_qp += 0x100;
        site.sent(FROM_SERVER);
        site.pair.cable.inject(
            FROM_CLIENT,
            Frame::build(&question.route, &transport, question.payload),
        );
        let answered = distinct(&site.sent(FROM_SERVER), |packet| {
            let gid = packet.route.global().map(|global| global.destination);
            is_ours(&packet).then_some((packet.transport.destination_qp, gid))
        });
        let gid = site.pair.client_card.gid(1).octets();
        assert_eq!(answered, [(question.transport.source_qp, Some(gid))]);
    }
}

#[test]
fn a_path_that_led_nowhere_is_asked_for_again() {
    let mut site = Site::new(DEFAULT);
    site.policy =
        |path| (path.destination_lid, path.packet_lifetime) = (0x30.into(), Default::default());
    let hasty = Options::new()
        .setup_timeout(std::time::Duration::from_millis(1))
        .setup_retries(1);
    assert!(site.talk_by_gid(&hasty).is_err());
    site.policy = |_| {};
    assert_eq!(site.talk_by_gid(&hasty), Ok(0xffff));
}
