//! Ports that can be either link layer, or neither.

use std::time::Duration;

use bareverbs_sim::{CardType, LinkLayer, Model, Opcode, PortMode, PortState, Rule, Status};

use crate::rig::*;

const SECOND: Duration = Duration::from_secs(1);
/// Each link layer, with its answer to `SENSE_PORT` and its form of `SET_PORT`.
const LAYERS: [(LinkLayer, u64, u8); 2] =
    [(LinkLayer::InfiniBand, 1, 0), (LinkLayer::Ethernet, 2, 1)];

fn sensing() -> Model {
    Model::new(CardType::ConnectX3, 1).with_auto_sensing()
}

fn cabled(model: Model, layer: LinkLayer) -> Rig {
    let rig = Rig::new(model).boot();
    let tap = rig.fabric().add_tap(layer);
    rig.fabric().connect(rig.node.port(1), tap.port(1));
    rig
}

#[test]
fn query_port_gives_the_layers_the_suggestion_and_the_wish_to_sense() {
    for (mode, link, byte) in [
        (PortMode::AutoSensing, LinkLayer::InfiniBand, 0x13),
        (PortMode::Either, LinkLayer::Ethernet, 0x0b),
        (PortMode::Absent, LinkLayer::Ethernet, 0),
    ] {
        let mut model = sensing().with_link(link);
        model.port_modes[0] = mode;
        let mut rig = Rig::new(model).run_firmware();
        assert_eq!(rig.query(Opcode::QUERY_PORT, 1).unwrap().0[0], byte);
    }
}

#[test]
fn a_port_links_only_as_what_its_cable_carries() {
    for (cable, sensed, _) in LAYERS {
        let mut rig = cabled(sensing(), cable);
        for (opened_as, _, form) in LAYERS {
            assert_eq!(rig.order(Opcode::SENSE_PORT, 1), Ok(sensed));
            rig.give(Opcode::SET_PORT, form, 1, &Bytes::zeroed(4))
                .unwrap();
            rig.order(Opcode::INIT_PORT, 1).unwrap();
            rig.wait(3 * SECOND);
            let up = rig.card().port_state(1) > Some(PortState::Down);
            assert_eq!(up, opened_as == cable);
            rig.order(Opcode::CLOSE_PORT, 1).unwrap();
        }
    }
}

#[test]
fn nothing_is_sensed_too_early_or_of_a_closed_port() {
    let mut model = sensing();
    model.unknowns.sensing_time = SECOND;
    let (mut rig, mut peer, _) = Rig::pair(&model);
    peer.order(Opcode::INIT_PORT, 1).unwrap();
    assert_eq!(rig.order(Opcode::SENSE_PORT, 1), Ok(0));
    rig.wait(SECOND);
    assert_eq!(rig.order(Opcode::SENSE_PORT, 1), Ok(1));
    assert_eq!(peer.order(Opcode::SENSE_PORT, 1), Ok(0));
}

#[test]
fn an_open_port_keeps_its_link_layer() {
    let mut rig = cabled(sensing(), LinkLayer::Ethernet);
    rig.order(Opcode::INIT_PORT, 1).unwrap();
    let refused = rig.give(Opcode::SET_PORT, 1, 1, &Bytes::zeroed(4));
    assert_eq!(refused, Err(Status::BAD_PARAMETER));
    rig.expect(Rule::PortCommand);
}

#[test]
fn a_port_with_no_link_layer_can_be_set_up_but_not_opened() {
    let mut model = sensing().with_two_ports();
    model.port_modes[0] = PortMode::Absent;
    let mut rig = cabled(model, LinkLayer::InfiniBand);
    rig.give(Opcode::SET_PORT, 0, 1, &Bytes::zeroed(4)).unwrap();
    rig.order(Opcode::INIT_PORT, 2).unwrap();
    assert_eq!(rig.order(Opcode::INIT_PORT, 1), Err(Status::BAD_PARAMETER));
    rig.expect(Rule::PortCommand);
}
