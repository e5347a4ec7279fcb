//! Ethernet ports.

use std::time::Duration;

use bareverbs_sim::wire::Frame;
use bareverbs_sim::{
    CableId, CardType, Direction, FlowControl, LinkLayer, Model, Opcode, Rule, Status,
};

use crate::rig::*;
use crate::roce::{mac, start_raw, udp_frame};
use crate::verbs::{End, MOMENT, QP, SOLICIT, pattern};

const GROUP: [u8; 6] = [1, 0, 0x5e, 0, 0, 1];
const BROADCAST: [u8; 6] = [0xff; 6];

fn model(card_type: CardType) -> Model {
    Model::new(card_type, 1).with_link(LinkLayer::Ethernet)
}

#[test]
fn an_ethernet_only_port_suggests_infiniband_and_takes_two_seconds_to_link() {
    let (mut rig, mut peer, _) = Rig::pair(&model(CardType::ConnectX3));
    for end in [&mut rig, &mut peer] {
        end.order(Opcode::INIT_PORT, 1).unwrap();
    }
    rig.wait(Duration::from_millis(1700));
    assert_eq!(rig.query(Opcode::QUERY_PORT, 1).unwrap().0[0], 0x02);
    rig.wait(Duration::from_millis(400));
    let port = rig.query(Opcode::QUERY_PORT, 1).unwrap();
    assert_eq!((port.0[0], port.get(0x10, 8)), (0x82, 0x0002_c9b0_0011));
    assert_eq!(rig.events().len(), 1);
}

#[test]
fn only_the_pro_takes_roce_v2_settings() {
    let udp_port = Bytes::zeroed(0x18).with32(0, 1 << 3).with16(0x16, 4791);
    let table = Bytes::zeroed(32);

    let mut pro = Rig::new(model(CardType::ConnectX3Pro)).boot();
    pro.give(Opcode::SET_PORT, 1, 0xd01, &table).unwrap();
    pro.give(Opcode::CONFIG_DEV, 0, 0, &udp_port).unwrap();
    pro.command(Opcode::CONFIG_DEV, 1, 0, 0).unwrap();
    assert_eq!(pro.peek(pro.outbox, 0x18).get(0x16, 2), 4791);

    let mut plain = Rig::new(model(CardType::ConnectX3)).boot();
    assert_eq!(
        plain.give(Opcode::CONFIG_DEV, 0, 0, &udp_port),
        Err(Status::BAD_OPCODE)
    );
    assert_eq!(
        plain.give(Opcode::SET_PORT, 1, 0xd01, &table),
        Err(Status::BAD_PARAMETER)
    );
    plain.expect(Rule::PortCommand);
}

#[test]
fn a_port_takes_global_pause_or_pfc_but_not_both() {
    let mut rig = Rig::new(model(CardType::ConnectX3)).boot();
    let general = |sending: [u8; 2], obeying: [u8; 2]| {
        Bytes::zeroed(16)
            .with8(3, 6)
            .with(8, &sending)
            .with(12, &obeying)
    };
    rig.give(Opcode::SET_PORT, 1, 1, &general([0x80, 0], [0, 1 << 3]))
        .unwrap();
    assert_eq!(
        rig.give(Opcode::SET_PORT, 1, 1, &general([0x80, 1], [0, 0])),
        Err(Status::BAD_PARAMETER)
    );
    rig.expect(Rule::PortCommand);
    let chosen = FlowControl {
        sends_pause: true,
        obeys_pfc: 1 << 3,
        ..FlowControl::default()
    };
    assert_eq!(rig.card().flow_control(1), Some(chosen));
}

/// Whether `frame`, sent down `cable`, reaches the QP at its far end.
fn arrives(end: &mut End, cable: CableId, frame: Bytes) -> bool {
    end.receive_at(0, 100);
    let frame = Frame {
        layer: LinkLayer::Ethernet,
        bytes: frame.0,
    };
    end.fabric().inject(cable, Direction::Forward, frame);
    end.wait(MOMENT);
    end.poll().is_some()
}

#[test]
fn frames_pass_by_the_mac_table_and_the_vlan_and_multicast_filters() {
    let (_a, mut b, cable) = End::pair_of(&model(CardType::ConnectX3Pro));
    start_raw(&mut b, |context| context);
    let receivers = Bytes::zeroed(32).with32(0, QP).with32(24, 2 << 30 | QP);
    b.give(Opcode::SET_PORT, 1, 0x101, &receivers).unwrap();
    let other_group = [1, 0, 0x5e, 0, 0, 2];
    let passing = |b: &mut End| {
        [mac(2), mac(3), BROADCAST, GROUP, other_group].map(|to| arrives(b, cable, udp_frame(to)))
    };
    assert_eq!(passing(&mut b), [true, false, true, true, true]);

    let address = Bytes::zeroed(8).with(2, &GROUP).get(0, 8);
    b.command(Opcode::SET_MCAST_FLTR, 0, 1, 1 << 63 | address)
        .unwrap();
    b.command(Opcode::SET_MCAST_FLTR, 2, 1, 0).unwrap();
    assert_eq!(passing(&mut b), [true, false, true, true, false]);

    // The last word but one holds VLANs 32 to 63.
    b.give(
        Opcode::SET_VLAN_FLTR,
        0,
        1,
        &Bytes::zeroed(512).with32(504, 1 << 8),
    )
    .unwrap();
    let tagged = |id| udp_frame(mac(2)).with16(12, 0x8100).with16(14, id);
    assert_eq!(
        [40, 41].map(|id| arrives(&mut b, cable, tagged(id))),
        [true, false]
    );

    let received = |b: &mut End, modifier| {
        b.query(Opcode::DUMP_ETH_STATS, modifier)
            .unwrap()
            .get(0x540, 8)
    };
    assert_eq!(
        [0x101, 0x001].map(|modifier| received(&mut b, modifier)),
        [12, 0]
    );
}

#[test]
fn steering_by_group_follows_a_chain_and_falls_back_on_promiscuous_qps() {
    let mut model = model(CardType::ConnectX3Pro);
    model.unknowns.groups_collide = true;
    let (mut a, mut b, cable) = Rig::pair(&model);
    b.order(Opcode::CLOSE_HCA, 0).unwrap();
    b.give(
        Opcode::INIT_HCA,
        0,
        0,
        &Rig::hca_parameters().with8(0xd8, 1 << 3),
    )
    .unwrap();
    let context = b.eq_context();
    b.give(Opcode::SW2HW_EQ, 0, EQ, &context).unwrap();
    a.train(&mut b);
    let mut b = End::new(b, 2);
    start_raw(&mut b, |context| context);

    let members = Bytes::zeroed(64).with32(4, 1 << 30 | 1).with32(32, QP);
    let entry = |to: [u8; 6], unicast: u8| {
        members
            .clone()
            .with8(21, 1)
            .with8(23, unicast << 1)
            .with(26, &to)
    };
    b.give(Opcode::WRITE_MCG, 0, 0, &entry(GROUP, 0).with32(0, 64 << 6))
        .unwrap();
    // This link closes a loop, which must not hang the card.
    b.give(
        Opcode::WRITE_MCG,
        0,
        64,
        &entry(mac(2), 1).with32(0, 64 << 6),
    )
    .unwrap();
    let passing =
        |b: &mut End| [GROUP, mac(2), mac(3), BROADCAST].map(|to| arrives(b, cable, udp_frame(to)));
    assert_eq!(passing(&mut b), [true, true, false, false]);
    b.give(Opcode::WRITE_MCG, 1, 1 << 16 | 2, &members).unwrap();
    assert_eq!(passing(&mut b), [true, true, true, false]);
}

#[test]
fn a_long_tcp_frame_leaves_as_segments_with_their_own_headers() {
    const SEGMENTED: u8 = 0x0e;
    const ACK_AND_PUSH: u8 = 0x18;
    let (mut a, mut b, _) = End::pair_of(&model(CardType::ConnectX3Pro));
    for end in [&mut a, &mut b] {
        start_raw(end, |context| context);
    }
    b.give(Opcode::SET_PORT, 1, 0x101, &Bytes::zeroed(32).with32(0, QP))
        .unwrap();
    for slot in 0..3 {
        b.receive_at(slot * PAGE, 2000);
    }
    let headers = udp_frame(mac(2))
        .with8(23, 6)
        .with32(38, 7)
        .with(46, &[0x50, ACK_AND_PUSH]);
    let headers = Bytes::zeroed(64)
        .with16(0, 1000)
        .with16(2, 54)
        .with(4, &headers.0[..54]);
    a.poke(a.memory, &pattern(2500));
    a.submit(&a.wqe(SEGMENTED, SOLICIT | 3 << 4, &[headers.0, a.local(0, 2500)]));
    assert_eq!(b.outcomes(), [Ok(()); 3]);

    let frames = [0, 1, 2].map(|slot| b.peek(b.memory + slot * PAGE, 1054));
    let fields = |frame: &Bytes| {
        [
            frame.get(16, 2),
            frame.get(18, 2),
            frame.get(38, 4),
            frame.get(47, 1),
        ]
    };
    assert_eq!(
        frames.each_ref().map(fields),
        [
            [1040, 0, 7, 0x10],
            [1040, 1, 1007, 0x10],
            [540, 2, 2007, 0x18]
        ]
    );
    assert_eq!(
        frames.map(|frame| frame.0[54..].to_vec()).concat()[..2500],
        pattern(2500)
    );
}
