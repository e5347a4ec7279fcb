//! The InfiniBand switch, set up by directed routes from a card.

use bareverbs_sim::{CableId, CardType, Direction, LinkLayer, Model, Opcode, Plug, PortState};

use crate::rig::*;
use crate::verbs::*;

const NODE_INFO: u16 = 0x11;
const SWITCH_INFO: u16 = 0x12;
const PORT_INFO: u16 = 0x15;
const SM_INFO: u16 = 0x20;
const UNICAST_TABLE: u16 = 0x19;
const MULTICAST_TABLE: u16 = 0x1b;
const SWITCH_LID: u16 = 9;

/// Sends an SMP along `path`, and gives the attribute that comes back.
fn directed(
    manager: &mut End,
    path: &[u8],
    attribute: u16,
    modifier: u32,
    new: Option<Bytes>,
) -> Bytes {
    ask(manager, path, Rig::smp(attribute, modifier, new.as_ref())).expect("an answer")
}

fn ask(manager: &mut End, path: &[u8], smp: Bytes) -> Option<Bytes> {
    let smp = smp.with8(1, 0x81).with(6, &[1, path.len() as u8]);
    manager.poke(manager.memory, &smp.with32(32, u32::MAX).with(129, path).0);
    manager.receive_at(PAGE, 296);
    manager.send_mad(
        3 << 16,
        0xffff,
        &management_headers(0xffff, 0).with16(6, 0xffff),
    );
    let outcomes = manager.outcomes();
    if outcomes == [Ok(())] {
        return None;
    }
    assert_eq!(outcomes, [Ok(()); 2]);
    assert_eq!(
        manager.peek(manager.memory + PAGE + 40, 8).get(3, 4),
        0x8180_0001,
        "a good response, at its last hop"
    );
    Some(manager.peek(manager.memory + PAGE + 40 + 64, 64))
}

/// A manager with LID 1 and three cards with LIDs 2 to 4, each on the port of that number.
fn subnet() -> (End, [(End, CableId); 3]) {
    let mut lid = 0;
    let [(mut manager, _), others @ ..] =
        Rig::star::<4>(&Model::new(CardType::ConnectX3, 1)).map(|(mut rig, cable)| {
            lid += 1;
            rig.order(Opcode::INIT_PORT, 1).unwrap();
            rig.wait(10 * MOMENT);
            rig.activate(lid);
            (End::new(rig, lid), cable)
        });
    manager.start_special(0);
    directed(
        &mut manager,
        &[1],
        PORT_INFO,
        0,
        Some(Bytes::zeroed(64).with16(16, SWITCH_LID).with16(18, 1)),
    );
    directed(
        &mut manager,
        &[1],
        SWITCH_INFO,
        0,
        Some(Bytes::zeroed(64).with16(6, SWITCH_LID).with8(11, 4)),
    );
    for (port, state) in (1..=4).flat_map(|port| [(port, 3), (port, 4)]) {
        directed(
            &mut manager,
            &[1],
            PORT_INFO,
            port,
            Some(Bytes::zeroed(64).with8(32, state)),
        );
    }
    (manager, others)
}

fn route(manager: &mut End) {
    directed(
        manager,
        &[1],
        UNICAST_TABLE,
        0,
        Some(Bytes(vec![0xff; 64]).with(1, &[1, 2, 3, 4])),
    );
}

#[test]
fn directed_routes_find_the_switch_and_the_cards_behind_it() {
    let (mut manager, others) = subnet();
    assert_eq!(
        directed(&mut manager, &[1], NODE_INFO, 0, None).0[2..4],
        [2, 4]
    );
    for (end, _) in &others {
        let guid = end.card().model().node_guid;
        assert_eq!(
            directed(&mut manager, &[1, end.lid as u8], NODE_INFO, 0, None).get(12, 8),
            guid
        );
    }
}

#[test]
fn data_follows_the_forwarding_tables() {
    let (mut manager, [(mut a, _), (mut b, _), (_c, third)]) = subnet();
    for end in [&mut a, &mut b] {
        let context = end.qp_context(UD, 0);
        end.start(&context).unwrap();
    }
    b.receive_at(0, 100);
    for arrivals in [0, 1] {
        assert_eq!(a.run(SEND, &[datagram(b.lid, QP, QUEUE_KEY).0]), Ok(()));
        assert_eq!(b.completions().len(), arrivals);
        route(&mut manager);
    }
    directed(
        &mut manager,
        &[1],
        MULTICAST_TABLE,
        0,
        Some(Bytes::zeroed(64).with16(2, 1 << 2 | 1 << 4)),
    );
    for (group, frames) in [(0xc000, 0), (0xc001, 1)] {
        assert_eq!(
            a.run(
                SEND,
                &[datagram(group, 0xff_ffff, QUEUE_KEY).with8(5, 0x80).0]
            ),
            Ok(())
        );
        assert_eq!(
            a.fabric().traffic(third, Direction::Backward).frames,
            frames
        );
    }
}

#[test]
fn a_pulled_cable_is_reported_to_the_manager() {
    let (mut manager, [(_a, cable), ..]) = subnet();
    route(&mut manager);
    assert_eq!(
        directed(&mut manager, &[1], SWITCH_INFO, 0, None).get(11, 1),
        0
    );
    manager.receive_at(0, 296);
    manager.fabric().set_plugged(cable, false);
    assert_eq!(manager.only().unwrap().get(14, 2), u64::from(SWITCH_LID));
    assert_eq!(manager.peek(manager.memory + 40 + 64, 64).get(4, 2), 128);
    assert_eq!(
        directed(&mut manager, &[1], SWITCH_INFO, 0, None).get(11, 1),
        4
    );
    assert_eq!(
        directed(&mut manager, &[1], PORT_INFO, 2, None).get(32, 1) & 0xf,
        1
    );
}

#[test]
fn a_set_to_down_is_answered_from_either_end_of_a_link() {
    let down = || Some(Bytes::zeroed(64).with8(32, 1));
    for (path, port) in [(&[1][..], 2), (&[1, 2], 1)] {
        let (mut manager, [(end, _), ..]) = subnet();
        directed(&mut manager, path, PORT_INFO, port, down());
        assert_eq!(end.card().port_state(1), Some(PortState::Init));
        let facing = directed(&mut manager, &[1], PORT_INFO, 2, None);
        assert_eq!(facing.get(32, 1) & 0xf, PortState::Init as u64);
    }
}

#[test]
fn a_switch_keeps_to_its_level_of_m_key_protection() {
    const KEY: u64 = 0xfeed;
    for (level, seen, violations) in [(0, Some(KEY), 1), (1, Some(0), 1), (2, None, 2)] {
        let (mut manager, _others) = subnet();
        let protected = Bytes::zeroed(64).with64(0, KEY).with8(34, level << 6);
        directed(&mut manager, &[1], PORT_INFO, 0, Some(protected));
        let get = Rig::smp(PORT_INFO, 0, None);
        let key = ask(&mut manager, &[1], get.clone()).map(|info| info.get(0, 8));
        assert_eq!(key, seen);
        let set = Rig::smp(PORT_INFO, 0, Some(&Bytes::zeroed(64)));
        assert_eq!(ask(&mut manager, &[1], set), None);
        let info = ask(&mut manager, &[1], get.with64(24, KEY)).unwrap();
        assert_eq!((info.get(0, 8), info.get(44, 2)), (KEY, violations));
        directed(&mut manager, &[1, 2], NODE_INFO, 0, None);
    }
}

/// A manager on port 1 of a switch, and end ports on the others.
fn end_ports() -> (End, [Plug; 2]) {
    let mut rig = Rig::booted();
    let ends = {
        let mut fabric = rig.fabric();
        let switch = fabric.add_switch(LinkLayer::InfiniBand, 3);
        fabric.connect(rig.node.port(1), switch.port(1));
        [2, 3].map(|port| {
            let end = fabric.add_end_port();
            fabric.connect(end, switch.port(port));
            end
        })
    };
    rig.order(Opcode::INIT_PORT, 1).unwrap();
    rig.wait(10 * MOMENT);
    let mut manager = End::new(rig, 1);
    manager.start_special(0);
    (manager, ends)
}

#[test]
fn end_ports_have_guids_of_their_own_and_take_a_lid() {
    let (mut manager, [first, _]) = end_ports();
    let guids =
        [2, 3].map(|port| directed(&mut manager, &[1, port], NODE_INFO, 0, None).get(20, 8));
    assert_ne!(guids[0], guids[1]);
    let armed = Bytes::zeroed(64).with16(16, 77).with8(32, 3);
    directed(&mut manager, &[1, 2], PORT_INFO, 1, Some(armed));
    let info = manager
        .fabric()
        .attribute(first, PORT_INFO, 1, None)
        .unwrap();
    assert_eq!((info[17], info[32] & 0xf), (77, 3));
}

#[test]
fn an_end_port_shows_a_manager_while_told_to() {
    const IS_SM: u64 = 1 << 1;
    let (mut manager, [first, _]) = end_ports();
    manager.fabric().set_manager(first, Some(7));
    let info = directed(&mut manager, &[1, 2], SM_INFO, 0, None);
    assert_eq!(info.get(20, 1), 0x73);
    for shown in [IS_SM, 0] {
        let info = directed(&mut manager, &[1, 2], PORT_INFO, 1, None);
        assert_eq!(info.get(20, 4) & IS_SM, shown);
        manager.fabric().set_manager(first, None);
    }
    assert_eq!(
        manager.fabric().attribute(first, SM_INFO, 0, None),
        Err(0x0c)
    );
}
