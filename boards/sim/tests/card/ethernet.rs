//! Ethernet ports.

use std::time::Duration;

use bareverbs_sim::{CardType, LinkLayer, Model, Opcode, Rule, Status};

use crate::rig::*;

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
