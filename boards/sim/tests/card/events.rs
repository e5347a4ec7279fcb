//! Event queues, interrupts and event-mode commands.

use std::time::Duration;

use bareverbs_sim::{Fault, Opcode};

use crate::rig::*;

const MOMENT: Duration = Duration::from_millis(1);

fn nop(rig: &mut Rig) {
    rig.post(u32::from(Opcode::NOP.0) | EVENT, 0, 0x1f);
    rig.wait(MOMENT);
}

#[test]
fn an_event_mode_command_reports_its_token_status_and_result() {
    let (mut rig, mut peer, _) = Rig::pair(&bareverbs_sim::Model::new(Default::default(), 1));
    peer.order(Opcode::INIT_PORT, 1).unwrap();
    rig.post(u32::from(Opcode::SENSE_PORT.0) | EVENT, 0, 1);
    assert!(rig.is_busy());
    rig.wait(MOMENT);
    assert!(!rig.is_busy());
    rig.post(0x777 | EVENT, 0, 0);
    rig.wait(MOMENT);
    let fields = |event: &Bytes| {
        [
            event.get(1, 1),
            event.get(6, 2),
            event.get(15, 1),
            event.get(16, 8),
        ]
    };
    assert_eq!(
        rig.events().iter().map(fields).collect::<Vec<_>>(),
        [[0x0a, 0x1234, 0, 1], [0x0a, 0x1234, 2, 0]]
    );
}

#[test]
fn an_eq_interrupts_once_until_armed_and_at_once_if_armed_late() {
    let mut rig = Rig::booted();
    nop(&mut rig);
    assert_eq!(rig.card().take_interrupt(), Some(VECTOR));
    nop(&mut rig);
    assert_eq!(rig.card().take_interrupt(), None);
    rig.ring_eq(1, true);
    assert_eq!(rig.card().take_interrupt(), Some(VECTOR));
    rig.ring_eq(2, true);
    assert_eq!(rig.card().take_interrupt(), None);
}

#[test]
fn owner_bits_flip_on_each_pass_of_the_ring() {
    let mut rig = Rig::booted();
    for _ in 0..3 * EQ_ENTRIES {
        nop(&mut rig);
        assert_eq!(rig.events().len(), 1);
    }
    assert_eq!(
        rig.query(Opcode::QUERY_EQ, EQ).unwrap().get(0x2c, 4),
        u64::from(3 * EQ_ENTRIES)
    );
}

#[test]
fn a_large_entry_is_scribbled_at_creation_and_used_in_its_second_half() {
    let mut rig = Rig::cold().open(&Rig::hca_parameters().with32(0x58, 1 << 29));
    let context = rig.eq_context();
    rig.give(Opcode::SW2HW_EQ, 0, EQ, &context).unwrap();
    assert_eq!(
        rig.peek(rig.eq_ring + PAGE, 64).0,
        [[0xee; 32], [0xcc; 32]].concat()
    );
    rig.command(Opcode::MAP_EQ, 0, EQ, 1 << 0x0a).unwrap();
    nop(&mut rig);
    let entry = rig.peek(rig.eq_ring, 64);
    assert_eq!([entry.0[1], entry.0[33], entry.0[63]], [0xee, 0x0a, 0]);
}

const GROUP: [u8; 6] = [1, 0, 0x5e, 0, 0, 9];

/// A card that steers by group, and the request that its firmware has made.
pub(crate) fn asked_to_attach() -> (Rig, Bytes) {
    let mut rig = Rig::cold().open(&Rig::hca_parameters().with8(0xd8, 1 << 3));
    let context = rig.eq_context();
    rig.give(Opcode::SW2HW_EQ, 0, EQ, &context).unwrap();
    rig.command(Opcode::MAP_EQ, 0, EQ, 1 << 0x1a).unwrap();
    rig.card().inject(Fault::SteeringRequired {
        port: 1,
        group: GROUP,
        attach: true,
    });
    assert_eq!(rig.events()[0].0[1], 0x1a);
    let request = rig.query(Opcode::GET_OP_REQ, 0).unwrap();
    (rig, request)
}

#[test]
fn firmware_asks_for_a_multicast_entry_and_counts_the_answers() {
    let (mut rig, request) = asked_to_attach();
    let entry = Bytes(request.0[0x20..0x60].to_vec());
    assert_eq!(request.get(0x1a, 2), 0x26);
    assert_eq!(
        (entry.get(4, 4), &entry.0[26..32]),
        (1 << 30 | 1, &GROUP[..])
    );
    let hash = rig.give(Opcode::MGID_HASH, 1, 0, &Bytes(entry.0[16..32].to_vec()));
    rig.give(Opcode::WRITE_MCG, 0, hash.unwrap() as u32, &entry)
        .unwrap();
    let token = request.get(0x14, 2) as u32;
    rig.command(Opcode::GET_OP_REQ, 1, token << 16, 0).unwrap();

    rig.card().inject(Fault::UnknownOperationRequired);
    rig.query(Opcode::GET_OP_REQ, 0).unwrap();
    rig.command(Opcode::GET_OP_REQ, 1, 22, 0).unwrap();
    rig.wait(Duration::from_secs(60));
    let counters = rig.card().counters().clone();
    assert_eq!(
        [counters.operations_served, counters.operations_declined],
        [1, 1]
    );
}
