//! RoCE and raw frames.

use bareverbs_mlx4::{FIRST_VLAN_INDEX, Feature, Gid, MacAddress, PKey, PortState, RoceVersion};
use bareverbs_sim::LinkLayer;

use super::datagrams::{general_mad, next_mad};
use super::rig::*;
use crate::fixture::await_state;

const VLAN: u16 = 100;

fn cabled(sim: &Simulation, card_type: CardType) -> [End<'_>; 2] {
    let cards = [(); 2].map(|()| {
        sim.add_card_with(
            sim.next_model(card_type).with_link(LinkLayer::Ethernet),
            Host::default(),
        )
    });
    sim.connect(&cards[0], &cards[1]);
    let mut ends = cards.map(|card| End::new(sim, card.platform(), card));
    ends.iter_mut()
        .for_each(|end| await_state(sim, &mut end.device, PORT, PortState::Active));
    ends
}

fn mac(end: &End<'_>) -> MacAddress {
    end.device.port(PORT).unwrap().mac
}

/// Gives each end its GID, and returns the path from each to the other.
fn paths<'a>(
    a: &mut End<'a>,
    b: &mut End<'a>,
    prefix: &str,
    version: RoceVersion,
    tagged: bool,
) -> [Path; 2] {
    let gids: [Gid; 2] = [1, 2].map(|host| format!("{prefix}{host}").parse().unwrap());
    let macs = [mac(a), mac(b)];
    for (end, gid) in [a, b].into_iter().zip(gids) {
        end.run(|device, _| device.set_gids(PORT, &[(gid, version)]));
        end.run(|device, _| device.set_vlans(PORT, &[VLAN]));
    }
    [(0, 1), (1, 0)].map(|(from, to)| {
        let ethernet = Ethernet::new(0, macs[from], macs[to], version);
        let ethernet = if tagged {
            ethernet.vlan(FIRST_VLAN_INDEX, VLAN)
        } else {
            ethernet
        };
        Path::ethernet(PORT, Global::new(0, gids[from], gids[to]), ethernet)
            .service_level(if tagged { 3 } else { 0 })
    })
}

#[test]
fn connections_datagrams_and_management_work_on_each_version_with_and_without_a_vlan() {
    let links = [
        (CardType::ConnectX2, "fe80::", RoceVersion::V1),
        (CardType::ConnectX3, "::ffff:10.0.0.", RoceVersion::V1),
        (CardType::ConnectX3Pro, "fe80::", RoceVersion::V1),
        (CardType::ConnectX3Pro, "::ffff:10.0.0.", RoceVersion::V2),
        (CardType::ConnectX3Pro, "fd00::", RoceVersion::V2),
    ];
    for ((card_type, prefix, version), tagged) in links
        .into_iter()
        .flat_map(|link| [(link, false), (link, true)])
    {
        let sim = Simulation::new(1);
        let [mut a, mut b] = cabled(&sim, card_type);
        let [to_b, to_a] = paths(&mut a, &mut b, prefix, version, tagged);
        let (qa, qb) = (a.qp(&QpOptions::reliable()), b.qp(&QpOptions::reliable()));
        a.run(|device, _| device.connect_qp(qa, &Route::new(to_b, qb.number(), Mtu::Bytes1024)));
        b.run(|device, _| device.connect_qp(qb, &Route::new(to_a, qa.number(), Mtu::Bytes1024)));
        b.receive(qb, 0, 3000);
        let message = a.holding(&pattern(1, 3000));
        a.post(qa, Request::send(message));
        assert_eq!([b.bytes(0), a.bytes(0)], [(); 2].map(|()| pattern(1, 3000)));

        let (qa, qb) = (
            a.qp(&QpOptions::datagram(PORT, QKEY)),
            b.qp(&QpOptions::datagram(PORT, QKEY)),
        );
        let old = b.holding(&[0xee; 64]);
        b.set.receive(qb, 0, old).unwrap();
        let there = Destination::new(&a.pd, &to_b, qb.number(), QKEY);
        a.post(qa, Request::send(b"datagram").to(&there));
        let datagram = b.bytes(0);
        assert_eq!(datagram[GRH_LEN..], *b"datagram");
        match version == RoceVersion::V2 && prefix.starts_with("::ffff") {
            true => assert_eq!((&datagram[..20], datagram[20]), (&[0; 20][..], 0x45)),
            false => assert_eq!(datagram[0] >> 4, 6),
        }

        let [mut ours, mut theirs] =
            [&mut a, &mut b].map(|end| end.run(|device, _| device.open_management(4)));
        ours.send(
            MadQp::General,
            &to_b,
            Qpn::GENERAL_SERVICES,
            QKey::GENERAL_SERVICES,
            PKey::DEFAULT,
            &general_mad(1),
        )
        .unwrap();
        let got = next_mad(&mut b, &mut theirs);
        assert_eq!(
            (got.bytes, got.sender.mac(), got.sender.vlan()),
            (general_mad(1), mac(&a), tagged.then_some(VLAN))
        );
        assert_eq!(
            (got.sender.priority(), &got.grh.unwrap()[36..]),
            (
                to_b.service_level,
                &to_b.global.unwrap().destination.octets()[12..]
            )
        );
    }
}

#[test]
fn a_path_that_the_port_or_card_cannot_take_is_refused() {
    let sim = Simulation::new(2);
    let [mut a, mut b] = cabled(&sim, CardType::ConnectX3);
    let [mut path, _] = paths(&mut a, &mut b, "fe80::", RoceVersion::V1, false);
    path.ethernet.as_mut().unwrap().version = RoceVersion::V2;
    let qp = a.qp(&QpOptions::reliable());
    let mut connect = |path| {
        a.device
            .connect_qp(qp, &Route::new(path, qp.number(), Mtu::Bytes1024))
            .unwrap_err()
    };
    assert_eq!(connect(path), Error::Unsupported(Feature::RoceV2));
    assert!(matches!(connect(b.path()), Error::WrongLinkLayer { .. }));
}

#[test]
fn raw_frames_arrive_unchanged_tags_and_all() {
    let sim = Simulation::new(3);
    let [mut a, mut b] = cabled(&sim, CardType::ConnectX3);
    let (qa, qb) = (
        a.qp(&QpOptions::ethernet(PORT)),
        b.qp(&QpOptions::ethernet(PORT)),
    );
    let address = mac(&b);
    b.run(|device, _| device.set_vlans(PORT, &[VLAN]));
    b.run(|device, _| device.attach_mac(PORT, qb.number(), address));
    for tag in [&[][..], &[0x81, 0, 0, VLAN as u8]] {
        let frame = [
            &address.octets()[..],
            &mac(&a).octets(),
            tag,
            &[0x88, 0xb5],
            &pattern(1, 1500),
        ]
        .concat();
        b.receive(qb, 0, 2048);
        let buffer = a.holding(&frame);
        a.post(qa, Request::frame(buffer));
        assert_eq!([b.bytes(0), a.bytes(0)], [&frame[..]; 2]);
    }
    let runt = a.holding(&[0; 16]);
    assert_eq!(
        refusal(a.set.post(qa, Request::frame(runt))),
        PostError::BufferTooShort { needed: 17 }
    );
}
