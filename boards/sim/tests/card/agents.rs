//! InfiniBand ports and their management agents.

use std::time::Duration;

use bareverbs_sim::{CardType, Model, Opcode, PortState, Status};

use crate::rig::*;

const BAD_VALUE: u16 = 0x1c;
const SECOND: Duration = Duration::from_secs(1);

fn trained(card_type: CardType) -> (Rig, Rig) {
    let (mut rig, mut peer, _) = Rig::pair(&Model::new(card_type, 1));
    rig.train(&mut peer);
    (rig, peer)
}

/// Each event's type and subtype.
fn kinds(rig: &mut Rig) -> Vec<[u8; 2]> {
    rig.events()
        .iter()
        .map(|event| [event.0[1], event.0[3]])
        .collect()
}

#[test]
fn a_link_needs_both_ends_open_and_reaches_init_in_silence() {
    let (mut rig, mut peer, cable) = Rig::pair(&Model::new(CardType::ConnectX2, 1));
    rig.order(Opcode::INIT_PORT, 1).unwrap();
    rig.wait(SECOND);
    assert_eq!(rig.card().port_state(1), Some(PortState::Down));
    rig.train(&mut peer);
    assert_eq!(rig.card().port_state(1), Some(PortState::Init));
    assert!(kinds(&mut rig).is_empty());
    rig.activate(5);
    rig.fabric().set_plugged(cable, false);
    assert_eq!(kinds(&mut rig), [[0x09, 4], [0x09, 1]]);
}

#[test]
fn a_manager_cannot_skip_armed_and_a_refused_set_changes_nothing() {
    let (mut rig, _peer) = trained(CardType::ConnectX3);
    assert_eq!(
        rig.edit_port(|info| info.with16(16, 9).with8(32, 4)),
        Err(BAD_VALUE)
    );
    assert_eq!(
        rig.edit_port(|info| info.with16(16, 0xc000)),
        Err(BAD_VALUE)
    );
    assert_eq!(rig.card().port_lid(1), None);
}

#[test]
fn a_port_starts_with_all_its_vls_operational() {
    for (card_type, code) in [(CardType::ConnectX2, 3), (CardType::ConnectX3, 4)] {
        let mut rig = Rig::new(Model::new(card_type, 1)).boot();
        let info = rig.ask(&Rig::smp(0x15, 1, None)).unwrap();
        assert_eq!([info.0[37] >> 4, info.0[43] >> 4], [code; 2]);
    }
}

#[test]
fn setting_a_port_down_leaves_both_ends_in_init_at_once() {
    let (mut rig, mut peer) = trained(CardType::ConnectX3);
    rig.activate(1);
    peer.activate(2);
    rig.edit_port(|info| info.with8(32, 1)).unwrap();
    assert_eq!(
        [rig, peer].map(|end| end.card().port_state(1)),
        [Some(PortState::Init); 2]
    );
}

#[test]
fn only_newer_cards_announce_what_a_manager_changed() {
    for (card_type, announced) in [
        (CardType::ConnectX2, &[][..]),
        (CardType::ConnectX3, &[[0x1d, 0x15], [0x1d, 0x16]]),
    ] {
        let (mut rig, _peer) = trained(card_type);
        rig.edit_port(|info| info.with16(16, 7)).unwrap();
        let pkeys = Bytes::zeroed(64).with16(2, 0x8001);
        for _ in 0..2 {
            assert_eq!(rig.ask(&Rig::smp(0x16, 3, Some(&pkeys))), Ok(pkeys.clone()));
        }
        assert_eq!(kinds(&mut rig), announced);
        assert_eq!(rig.ask(&Rig::smp(0x16, 4, None)), Err(BAD_VALUE));
    }
}

#[test]
fn node_info_tells_node_port_and_system_guids_apart() {
    let model = Model::new(CardType::ConnectX3, 1).with_two_ports();
    let node = model.node_guid;
    let info = Rig::new(model)
        .boot()
        .ask(&Rig::smp(0x11, 0, None))
        .unwrap();
    assert_eq!(info.0[3], 2);
    assert_eq!(
        [4, 12, 20].map(|offset| info.get(offset, 8)),
        [node + 3, node, node + 1]
    );
}

#[test]
fn the_direction_bit_is_left_to_the_driver() {
    let mut rig = Rig::booted();
    rig.ask(&Rig::smp(0x11, 0, None).with8(1, 0x81)).unwrap();
    assert_eq!(rig.peek(rig.outbox, 6).0, [1, 0x81, 1, 0x81, 0, 0]);
}

#[test]
fn a_set_without_the_m_key_is_dropped_and_counted() {
    let mut rig = Rig::booted();
    rig.edit_port(|info| info.with64(0, 0xfeed)).unwrap();
    let set = Rig::smp(0x17, 0, Some(&Bytes::zeroed(64)));
    assert_eq!(
        rig.give(Opcode::MAD_IFC, 0, 1, &set),
        Err(Status::BAD_PACKET)
    );
    assert_eq!(
        rig.give(Opcode::MAD_IFC, 0, 1, &set.with64(24, 0xfeed)),
        Ok(0)
    );
    assert_eq!(rig.ask(&Rig::smp(0x15, 1, None)).unwrap().get(44, 2), 1);
}

#[test]
fn a_connectx2_has_no_room_for_eight_vls_at_the_largest_mtu() {
    let mut rig = Rig::new(Model::new(CardType::ConnectX2, 1)).boot();
    let settings = |vls: u32| {
        Bytes::zeroed(8)
            .with32(0, 3 << 21 | 5 << 12 | vls << 4)
            .with32(4, 1 << 16)
    };
    assert_eq!(
        rig.give(Opcode::SET_PORT, 0, 1, &settings(8)),
        Err(Status::BAD_SIZE)
    );
    rig.give(Opcode::SET_PORT, 0, 1, &settings(4)).unwrap();
    let info = rig.ask(&Rig::smp(0x15, 1, None)).unwrap();
    assert_eq!((info.0[37] >> 4, info.get(20, 4)), (3, 0x0241_0868));
}

#[test]
fn the_performance_agent_counts_link_losses_and_clears_on_request() {
    let (mut rig, mut peer) = trained(CardType::ConnectX3);
    peer.order(Opcode::CLOSE_PORT, 1).unwrap();
    let get = Rig::smp(0x12, 0, None).with8(1, 4).with8(65, 1);
    assert_eq!(rig.ask(&get).unwrap().0[7], 1);
    assert_eq!(
        rig.ask(&get.clone().with8(3, 2).with16(66, !4)).unwrap().0[7],
        1
    );
    assert_eq!(rig.ask(&get.with8(3, 2).with16(66, 4)).unwrap().0[7], 0);
}

#[test]
fn an_idle_card_lets_a_link_train_only_if_the_model_says_so() {
    for (signals, state) in [(false, PortState::Down), (true, PortState::Init)] {
        let mut model = Model::new(CardType::ConnectX3, 1);
        model.unknowns.idle_port_signals = signals;
        let (mut rig, mut peer, _) = Rig::pair(&model);
        peer.reset();
        rig.order(Opcode::INIT_PORT, 1).unwrap();
        rig.wait(SECOND);
        assert_eq!(rig.card().port_state(1), Some(state));
    }
}

#[test]
fn a_new_capability_sends_the_manager_a_trap_through_qp0() {
    const IS_SM: u32 = 1 << 1;
    let (mut end, _peer, _) = crate::verbs::End::pair();
    end.start_special(0);
    end.receive_at(0, 296);
    end.give(Opcode::SET_PORT, 0, 1, &Bytes::zeroed(8).with32(4, IS_SM))
        .unwrap();
    assert_eq!(end.only().unwrap().get(14, 2), 0, "it comes from LID 0");
    let trap = end.peek(end.memory + 40, 256);
    assert_eq!((trap.0[3], trap.get(68, 2)), (0x05, 144));
    assert_ne!(trap.get(80, 4) as u32 & IS_SM, 0);
}
