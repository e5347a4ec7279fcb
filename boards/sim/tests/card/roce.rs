//! RoCE and raw Ethernet QPs.

use std::net::Ipv4Addr;

use bareverbs_sim::wire::{Frame, Route};
use bareverbs_sim::{CardType, Direction, LinkLayer, Model, Opcode, Rule};

use crate::rig::*;
use crate::verbs::*;

fn model() -> Model {
    Model::new(CardType::ConnectX3Pro, 1).with_link(LinkLayer::Ethernet)
}

pub(crate) fn mac(host: u16) -> [u8; 6] {
    [2, 0, 0, 0, 0, host as u8]
}

fn gid(host: u16) -> [u8; 16] {
    Ipv4Addr::new(192, 0, 2, host as u8)
        .to_ipv6_mapped()
        .octets()
}

/// Fills the port's tables: one MAC, VLAN 5 at index 2, and one GID as v1 at 0 and as v2 at 1.
fn address(end: &mut End) {
    let macs = Bytes::zeroed(8).with8(0, 0x80).with(2, &mac(end.lid));
    let gids = Bytes::zeroed(64)
        .with(0, &gid(end.lid))
        .with(32, &gid(end.lid))
        .with8(32 + 27, 2);
    end.give(Opcode::SET_PORT, 1, 0x201, &macs).unwrap();
    end.give(
        Opcode::SET_PORT,
        1,
        0x301,
        &Bytes::zeroed(12).with32(8, 1 << 31 | 5),
    )
    .unwrap();
    end.give(Opcode::SET_PORT, 1, 0xd01, &gids).unwrap();
    end.give(
        Opcode::CONFIG_DEV,
        0,
        0,
        &Bytes::zeroed(0x18).with32(0, 1 << 3).with16(0x16, 4791),
    )
    .unwrap();
}

fn start(end: &mut End, service: u8, peer: u16, v2: bool, edit: impl FnOnce(Bytes) -> Bytes) {
    address(end);
    let context = end
        .qp_context(service, 0)
        .with8(0x13, u8::from(v2) << 7)
        .with8(0x25, 0x80);
    let context = context
        .with(0x28, &[8 << 3 | 1, v2.into()])
        .with(0x30, &gid(peer))
        .with(0x46, &mac(peer));
    end.start(&edit(context)).unwrap();
}

#[test]
fn both_versions_carry_a_tagged_connection_through_a_switch() {
    for v2 in [false, true] {
        let [(mut a, _), (mut b, _), (mut bystander, third)] = Rig::star(&model());
        bystander.order(Opcode::INIT_PORT, 1).unwrap();
        a.train(&mut b);
        let (mut a, mut b) = (End::new(a, 1), End::new(b, 2));
        start(&mut a, RC, 2, v2, |context| {
            context.with8(0x20, 0x40).with8(0x41, 2)
        });
        start(&mut b, RC, 1, v2, |context| {
            context.with8(0x20, 0x40).with8(0x41, 2)
        });
        b.poke(b.memory, &pattern(5000));
        assert_eq!(a.run(READ, &[b.exposed(0), a.local(0, 5000)]), Ok(()));
        assert_eq!(a.contents(0, 5000), pattern(5000));
        assert_eq!(
            a.fabric().traffic(third, Direction::Backward).frames,
            1,
            "only the first frame is flooded"
        );
    }
}

/// The first packet of a RoCE v2 write of `length` bytes, from a QP whose context `edit` changes
/// and a port whose frames are limited to `frame_bytes`.
fn first_packet(length: u32, frame_bytes: u16, edit: impl FnOnce(Bytes) -> Bytes) -> Option<Frame> {
    let mut rig = Rig::new(model()).boot();
    let tap = rig.fabric().add_tap(LinkLayer::Ethernet);
    rig.fabric().connect(rig.node.port(1), tap.port(1));
    rig.order(Opcode::INIT_PORT, 1).unwrap();
    rig.wait(3000 * MOMENT);
    let general = Bytes::zeroed(8).with8(3, 1).with16(6, frame_bytes);
    rig.give(Opcode::SET_PORT, 1, 1, &general).unwrap();
    let mut end = End::new(rig, 1);
    start(&mut end, RC, 2, true, edit);
    end.request(WRITE, &[remote(0, 0), end.local(0, length)]);
    end.wait(MOMENT);
    end.fabric().tap_receive(tap)
}

#[test]
fn a_paths_priority_and_traffic_class_are_on_the_wire() {
    let frame = first_packet(8, 1522, |context| {
        let tagged = context.with8(0x20, 0x40).with(0x40, &[0x83 | 3 << 3, 2]);
        tagged.with32(0x2c, 26 << 2 << 20)
    });
    let Route::RoceV2(mac, ip, _) = frame.unwrap().packet().unwrap().route else {
        panic!("not RoCE v2");
    };
    assert_eq!(
        (mac.vlan_tag, ip.traffic_class >> 2),
        (Some(3 << 13 | 5), 26)
    );
}

#[test]
fn a_jumbo_frame_leaves_only_if_it_fits_with_its_fcs() {
    const FRAME: u16 = 14 + 20 + 8 + 12 + 16 + 4096 + 4;
    for (limit, sent) in [(FRAME + 3, None), (FRAME + 4, Some(FRAME.into()))] {
        let frame = first_packet(4096, limit, |context| context.with8(0x10, 5 << 5 | 30));
        assert_eq!(frame.map(|frame| frame.bytes.len()), sent);
    }
}

#[test]
fn a_congestion_notification_leaves_a_connection_as_it_was() {
    let (mut a, mut b, cable) = End::pair_of(&model());
    start(&mut a, RC, 2, true, |context| context);
    start(&mut b, RC, 1, true, |context| context);
    let like_those_of_a = first_packet(8, 1522, |context| context).unwrap();
    let notification = like_those_of_a.packet().unwrap().congestion_notification();
    b.receive_at(0, 100);
    b.fabric().inject(cable, Direction::Forward, notification);
    assert_eq!((b.outcomes(), b.event_types()), (vec![], vec![]));
    assert_eq!(b.fabric().traffic(cable, Direction::Backward).frames, 0);
    assert_eq!(
        b.query(Opcode::DUMP_ETH_STATS, 1)
            .map(|_| b.peek(b.outbox + 0xb8c, 4).get(0, 4)),
        Ok(0)
    );
    assert_eq!(a.run(SEND, &[inline(b"after")]), Ok(()));
    assert_eq!(b.outcomes(), [Ok(())]);
}

#[test]
fn an_ipv4_header_fills_the_end_of_the_grh_slot() {
    let (mut a, mut b, _) = End::pair_of(&model());
    start(&mut a, UD, 0, true, |context| context);
    start(&mut b, UD, 0, true, |context| context);
    b.receive_at(0, 100);
    let address = datagram(0, QP, QUEUE_KEY)
        .with8(5, 0x80)
        .with8(9, 1)
        .with(16, &gid(2))
        .with(42, &mac(2));
    assert_eq!(a.run(SEND, &[address.0, inline(b"v2")]), Ok(()));
    assert_eq!(b.only().unwrap().0[14..20], mac(1));
    assert_eq!(
        (b.contents(20, 1), b.contents(32, 10)),
        (
            vec![0x45],
            [&[192, 0, 2, 1, 192, 0, 2, 2][..], b"v2"].concat()
        )
    );
}

#[test]
fn a_v2_gid_on_a_v1_qp_is_a_violation() {
    let (mut a, ..) = End::pair_of(&model());
    start(&mut a, RC, 2, true, |context| context.with8(0x13, 0));
    a.expect(Rule::UnusableAddress);
}

/// A UDP datagram from Microsoft's RSS verification suite, with no checksums.
pub(crate) fn udp_frame(to: [u8; 6]) -> Bytes {
    let frame = Bytes::zeroed(60)
        .with(0, &to)
        .with(6, &mac(1))
        .with16(12, 0x0800);
    let ip = frame
        .with8(14, 0x45)
        .with16(16, 46)
        .with16(22, 64 << 8 | 17)
        .with(26, &[66, 9, 149, 187, 161, 142, 100, 80]);
    ip.with16(34, 2794).with16(36, 1766).with16(38, 26)
}

pub(crate) fn start_raw(end: &mut End, edit: impl FnOnce(Bytes) -> Bytes) {
    start(end, MLX, 0, false, |context| {
        edit(context.with8(0x10, 0xff))
    });
}

/// Makes the QP that receives frames no filter claims.
fn receive_everything(end: &mut End, qp: u32) {
    let settings = Bytes::zeroed(32)
        .with32(0, qp)
        .with32(20, 1 << 31 | qp)
        .with32(24, 2 << 30 | qp);
    end.give(Opcode::SET_PORT, 1, 0x101, &settings).unwrap();
}

#[test]
fn a_raw_qp_gets_checksums_filled_in_and_its_tag_inserted_and_stripped() {
    let (mut a, mut b, _) = End::pair_of(&model());
    start_raw(&mut a, |context| context);
    start_raw(&mut b, |context| context);
    receive_everything(&mut b, QP);
    b.give(Opcode::SET_VLAN_FLTR, 0, 1, &Bytes(vec![0xff; 512]))
        .unwrap();
    b.receive_at(0, 100);
    a.poke(a.memory, &udp_frame(mac(2)).0);
    a.submit(
        &a.wqe(SEND, SOLICIT | 3 << 4, &[a.local(0, 60)])
            .with(4, &[0, 5, 1 << 6]),
    );
    let cqe = b.only().unwrap();
    assert_eq!(
        (cqe.get(0, 1), cqe.get(12, 2), cqe.get(20, 4)),
        (0x20, 5, 60)
    );

    let frame = b.peek(b.memory, 60);
    let sum = |words: std::ops::Range<usize>, start| {
        words
            .step_by(2)
            .fold(start, |sum, at| sum + frame.get(at, 2))
            % 0xffff
    };
    assert_eq!((sum(14..34, 0), sum(26..60, 17 + 26)), (0, 0));
}

#[test]
fn rss_picks_a_qp_by_the_toeplitz_hash() {
    const KEY_START: u128 = 0x6d5a56da_255b0ec2_4167253d_43a38fb0;
    let (_a, mut b, cable) = End::pair_of(&model());
    b.qp = QP + 1;
    start_raw(&mut b, |context| {
        let rss = context
            .with32(0x08, 7 << 16 | 1 << 13)
            .with32(0x44, 3 << 24 | QP)
            .with32(0x48, QP + 7);
        rss.with32(0x4c, 1 << 8 | 0x22)
            .with(0x50, &KEY_START.to_be_bytes())
    });
    b.qp = QP;
    start_raw(&mut b, |context| context);
    receive_everything(&mut b, QP + 1);
    b.receive_at(0, 100);
    b.fabric().inject(
        cable,
        Direction::Forward,
        Frame {
            layer: LinkLayer::Ethernet,
            bytes: udp_frame(mac(2)).0,
        },
    );
    assert_eq!(b.only().unwrap().get(4, 4), 0x51cc_c178);
}
