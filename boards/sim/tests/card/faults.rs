//! Injected failures of the card.

use std::time::Duration;

use bareverbs_sim::{CardType, Fault, Model, Opcode, PortState, Rule, Status};

use crate::rig::*;
use crate::verbs::{CQ, End, QP, RC, SEND, SRQ, WRITE};

const ERROR_BUFFER: u64 = 0x1f020;
const QP_ERROR: u64 = 6;

fn nop_hangs(rig: &mut Rig) -> bool {
    rig.post(Opcode::NOP.0.into(), 0, 0);
    rig.wait(Duration::from_secs(60));
    rig.is_busy()
}

#[test]
fn the_chosen_command_fails_once_and_does_nothing() {
    let mut rig = Rig::booted();
    let status = Status::RESOURCE_BUSY;
    rig.card().inject(Fault::CommandFails {
        opcode: Some(Opcode::INIT_PORT),
        after: 1,
        status,
    });
    rig.order(Opcode::INIT_PORT, 1).unwrap();
    rig.order(Opcode::CLOSE_PORT, 1).unwrap();
    assert!(rig.card().has_pending_fault());
    assert_eq!(rig.order(Opcode::INIT_PORT, 1), Err(status));
    assert!(!rig.card().port_is_open(1));
    assert_eq!(rig.order(Opcode::INIT_PORT, 1), Ok(0));
}

#[test]
fn a_reset_cures_a_hung_command_but_not_a_wedged_card() {
    for (fault, survives) in [
        (
            Fault::CommandHangs {
                opcode: None,
                after: 0,
            },
            false,
        ),
        (Fault::Wedge, true),
    ] {
        let mut rig = Rig::cold();
        rig.card().inject(fault);
        assert!(nop_hangs(&mut rig));
        rig.reset();
        assert_eq!(nop_hangs(&mut rig), survives);
    }
}

#[test]
fn after_a_fatal_error_only_the_error_buffer_tells() {
    let (mut rig, mut peer, _) = Rig::pair(&Model::new(CardType::ConnectX3, 1));
    rig.train(&mut peer);
    rig.card().inject(Fault::FatalError);
    assert!(nop_hangs(&mut rig));
    assert_eq!(rig.events(), []);
    assert_eq!(peer.card().port_state(1), Some(PortState::Init));
    assert_ne!(rig.read(ERROR_BUFFER), 0);
    rig.reset();
    assert_eq!(rig.read(ERROR_BUFFER), 0);
}

#[test]
fn a_vanished_card_reads_all_ones_and_holds_no_memory() {
    let mut rig = Rig::booted();
    rig.card().inject(Fault::Vanish);
    assert_eq!(
        [rig.config(0), rig.read(HCR + 24), rig.read(ERROR_BUFFER)],
        [u32::MAX; 3]
    );
    rig.card().host_unmapped(0, u64::MAX);
    rig.card().clear_faults();
    rig.reset();
    assert!(!nop_hangs(&mut rig));
}

#[test]
fn memory_withdrawn_after_bus_mastering_stops_kills_firmware_blamelessly() {
    let rig = Rig::booted();
    rig.set_config(0x04, 0x2);
    rig.card().host_unmapped(0, u64::MAX);
    assert_ne!(rig.read(ERROR_BUFFER), 0);
}

#[test]
fn a_driver_is_blameless_for_a_reset_of_the_cards_own_until_it_enables_the_card() {
    let rig = Rig::booted();
    rig.card().inject(Fault::Reset);
    for ids in [u32::MAX, 0x1003_15b3] {
        rig.write(HCR, 0);
        assert_eq!((rig.config(0), rig.read(HCR)), (ids, u32::MAX));
        rig.wait(Duration::from_secs(1));
    }
    assert!(!rig.card().holds_host_memory() && rig.card().violations().is_empty());
    // What a driver restores if it saved configuration space too late.
    rig.set_config(0x10, rig.config(0x10));
    rig.set_config(0x04, 0x6);
    rig.read(HCR);
    rig.expect(Rule::DecodingOff);
}

#[test]
fn an_overrun_cq_takes_nothing_more_and_its_qp_fails() {
    let mut end = End::looped();
    for (qp, after) in [(QP + 1, 0), (QP, 1)] {
        end.card().inject(Fault::CqOverrun {
            qp: Some(qp),
            after,
        });
    }
    end.receive_at(0, 100);
    for _ in 0..3 {
        end.request(WRITE, &[end.exposed(0)]);
    }
    assert_eq!(end.outcomes(), [Ok(())]);
    let events = end.events();
    let describe = |event: &Bytes| (event.0[1], event.get(4, 4) as u32, event.0[15]);
    assert_eq!(
        events.iter().map(describe).collect::<Vec<_>>(),
        [(0x04, CQ, 1), (0x05, QP, 0)]
    );
    assert_eq!(end.state(), QP_ERROR);
    assert_eq!(end.query(Opcode::QUERY_CQ, CQ).unwrap().0[0] >> 4, 9);
    assert!(end.card().has_pending_fault(), "the other QP's still waits");
}

#[test]
fn a_qp_that_fails_flushes_nothing() {
    let mut end = End::looped();
    end.receive_at(0, 100);
    end.card().inject(Fault::QpFails { qp: QP });
    end.request(SEND, &[]);
    assert_eq!((end.outcomes(), end.event_types()), (vec![], vec![0x05]));
    assert_eq!(end.state(), QP_ERROR);
}

#[test]
fn an_srq_that_fails_takes_down_the_qp_that_next_needs_it() {
    let (mut a, mut b, _) = End::pair();
    b.make_srq(SRQ);
    let (sending, receiving) = (a.qp_context(RC, 2), b.qp_context(RC, 1));
    a.start(&sending).unwrap();
    b.start(&receiving.with32(0xb4, 1 << 24 | SRQ)).unwrap();
    b.post_shared(0, 100);
    b.card().inject(Fault::SrqFails { srq: SRQ });
    assert_eq!(b.event_types(), [0x12]);
    assert_eq!(a.run(SEND, &[]), Err(0x14));
    assert_eq!((b.outcomes(), b.event_types()), (vec![], vec![0x05, 0x13]));
}
