//! Operations that are queued behind one another, of which the card refuses the first.

use std::time::Duration;

use bareverbs_sim::{Fault, Opcode, Status};

use super::rig::*;

fn refuse_next(card: &SimCard, opcode: Opcode) {
    card.inject(Fault::CommandFails {
        opcode: Some(opcode),
        after: 0,
        status: Status::INTERNAL_ERROR,
    });
}

#[test]
fn buffers_stay_with_the_card_until_a_queued_reset_has_run() {
    let sim = Simulation::new(1);
    let ([mut a, mut b], _cable) = linked(&sim, CardType::ConnectX3);
    let (ours, theirs) = (a.qp(&QpOptions::reliable()), b.qp(&QpOptions::reliable()));
    a.receive(ours, 1, 64);
    refuse_next(&a.card, Opcode::INIT2INIT_QP);
    drop(a.device.set_qp_access(ours, ALL_RIGHTS).unwrap());
    drop(a.device.connect_qp(ours, &b.route_to(theirs)).unwrap());
    let mut reset = a.device.reset_qp(ours).unwrap();

    let returned = sim.run_until(Duration::from_secs(5), |now| {
        a.device.poll(now);
        a.set.poll()
    });
    assert_eq!(returned.unwrap().status(), Err(Failure::Flushed));
    assert!(!a.card.has_pending_fault());
    assert_eq!(a.device.check(&mut reset), Ok(()).into());
}

#[test]
fn a_resize_waits_for_the_last_and_a_refused_one_leaves_the_room() {
    let sim = Simulation::new(1);
    let ([mut a, _b], _cable) = linked(&sim, CardType::ConnectX3);
    refuse_next(&a.card, Opcode::MODIFY_CQ);
    let shrink = a.device.resize_queue_set(&mut a.set, 60).unwrap();
    assert_eq!(
        a.device.resize_queue_set(&mut a.set, 2000).unwrap_err(),
        Error::Invalid("the last resize has not ended")
    );
    assert!(matches!(a.device.wait(shrink), Err(Error::Command { .. })));
    a.qp(&QpOptions::reliable().send_depth(400).receive_depth(400));
}
