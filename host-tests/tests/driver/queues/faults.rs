//! Queues that end in the middle of something: every buffer comes back.

use std::time::Duration;

use bareverbs_mlx4::PKey;
use bareverbs_sim::{Fault, Opcode};

use super::datagrams::{general_mad, next_mad};
use super::rig::*;
use crate::fixture::commands_during;

/// Has `qp` send a message of which only the first packet arrives.
fn send_half(a: &mut End<'_>, cable: &Cable, qp: Qp, srq: Option<Srq>) {
    let mut packets = 0;
    cable.drop_when(move |_, _| {
        packets += 1;
        packets > 1
    });
    let request = Request::send(a.holding(&pattern(1, 3000)));
    match srq {
        Some(srq) => a.post(qp, request.srq(srq.number())),
        None => a.post(qp, request),
    }
    a.sim.run_for(Duration::from_millis(1));
}

#[test]
fn a_shared_receive_that_a_message_is_half_way_into_comes_back_however_its_queue_pair_ends() {
    type Ending = fn(&mut Device<SimPlatform>, Qp) -> Result<Pending<()>, Error>;
    let endings: [Ending; 3] = [Device::destroy_qp, Device::reset_qp, Device::flush_qp];
    for (kind, end) in (0..3).flat_map(|kind| endings.map(|end| (kind, end))) {
        let sim = Simulation::new(1);
        let ([mut a, mut b], cable) = linked(&sim, CardType::ConnectX3);
        let domain = b.device.create_xrc_domain().unwrap();
        let (srq, xrc) = (
            b.srq(&SrqOptions::new(2)),
            b.srq(&SrqOptions::new(2).xrc(&domain)),
        );
        let (sender, receiver, srq) = match kind {
            0 => (QpOptions::reliable(), QpOptions::reliable().srq(srq), srq),
            1 => (
                QpOptions::unreliable(),
                QpOptions::unreliable().srq(srq),
                srq,
            ),
            _ => (
                QpOptions::xrc_initiator(),
                QpOptions::xrc_target(&domain),
                xrc,
            ),
        };
        let (qa, qb) = (a.qp(&sender), b.qp(&receiver));
        join(&mut a, &mut b, (qa, qb), |route| route);
        (0..2).for_each(|id| b.receive_shared(srq, id, 4096));
        send_half(&mut a, &cable, qa, (srq == xrc).then_some(xrc));
        assert_eq!(b.rest(), []);

        let start = sim.now();
        b.run(|device, _| end(device, qb));
        assert!(sim.now().since(start) < Duration::from_millis(5));
        assert_eq!(b.rest(), [(0, Err(Failure::Flushed), true)], "{kind}");
    }
}

#[test]
fn dropping_the_set_of_an_xrc_target_returns_the_receive_that_it_was_filling() {
    let sim = Simulation::new(2);
    let ([mut a, mut b], cable) = linked(&sim, CardType::ConnectX3);
    let domain = b.device.create_xrc_domain().unwrap();
    let srq = b.srq(&SrqOptions::new(2).xrc(&domain));
    b.receive_shared(srq, 7, 4096);
    let mut other = b.run(|device, _| device.create_queue_set(&SetOptions::new()));
    let target = b
        .device
        .create_qp(&mut other, &b.pd, &QpOptions::xrc_target(&domain));
    let qps = (
        a.qp(&QpOptions::xrc_initiator()),
        b.device.wait(target.unwrap()).unwrap(),
    );
    join(&mut a, &mut b, qps, |route| route);
    send_half(&mut a, &cable, qps.0, Some(srq));
    drop(other);
    assert_eq!(b.rest(), [(7, Err(Failure::Flushed), true)]);
}

#[test]
fn only_a_queue_pair_that_may_hold_a_shared_receive_is_flushed_before_its_reset() {
    let sim = Simulation::new(3);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let shared = QpOptions::reliable().srq(b.srq(&SrqOptions::new(2)));
    let (_, plain) = connect(&mut a, &mut b, &QpOptions::reliable());
    let (unconnected, qps) = (b.qp(&shared), (a.qp(&QpOptions::reliable()), b.qp(&shared)));
    join(&mut a, &mut b, qps, |route| route);
    let flushes = [plain, unconnected, qps.1].map(|qp| {
        let commands =
            commands_during(&b.card.clone(), || b.run(|device, _| device.destroy_qp(qp)));
        let flushes = commands
            .iter()
            .filter(|command| command.opcode == Opcode::TO_ERR_QP);
        flushes.count()
    });
    assert_eq!(flushes, [0, 0, 1]);
}

fn failures(end: &mut End<'_>) -> Vec<(Qp, QpEvent)> {
    let of_qp = |event| match event {
        Event::Qp { qp, event } if event != QpEvent::LastReceiveTaken => Some((qp, event)),
        _ => None,
    };
    let mut events: Vec<_> = end.events().into_iter().filter_map(of_qp).collect();
    events.sort_by_key(|(qp, _)| qp.tag());
    events
}

fn sorted_rest(end: &mut End<'_>) -> Vec<(u64, Result<(), Failure>, bool)> {
    let mut rest = end.rest();
    rest.sort_by_key(|&(id, ..)| id);
    rest
}

#[test]
fn an_overrun_closes_each_queue_of_its_set_with_the_cause_and_returns_every_buffer() {
    let sim = Simulation::new(4);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let srq = b.srq(&SrqOptions::new(2));
    let (qa, busy) = connect(&mut a, &mut b, &QpOptions::reliable());
    let (_, idle) = connect(&mut a, &mut b, &QpOptions::reliable().tag(1));
    let sharing = b.qp(&QpOptions::reliable().srq(srq).tag(2));
    (0..3).for_each(|id| b.receive(busy, id, 64));
    b.receive(idle, 3, 64);
    let unanswered = b.holding(b"no receive awaits this");
    b.post(idle, Request::send(unanswered).id(4));
    b.receive_shared(srq, 5, 64);
    b.card.inject(Fault::CqOverrun { qp: None, after: 1 });
    (0..2).for_each(|_| a.post(qa, Request::send(b"message")));

    let overrun = Failure::CqOverrun;
    assert_eq!(
        failures(&mut b),
        [busy, idle, sharing].map(|qp| (qp, QpEvent::Failed(overrun)))
    );
    let diagnosis = b.device.diagnose(&b.set, idle).unwrap();
    assert_eq!(diagnosis.findings()[0], Finding::Broken(overrun));
    assert!(
        diagnosis
            .to_string()
            .contains("the completion queue overran")
    );
    assert_eq!(b.bytes(0), b"message");
    assert_eq!(
        sorted_rest(&mut b),
        [1, 2, 3, 4, 5].map(|id| (id, Err(overrun), true))
    );

    assert_eq!(
        refusal(b.set.post(idle, Request::send(()))),
        PostError::Closed
    );
    assert_eq!(refusal(b.set.receive_shared(srq, 0, ())), PostError::Closed);
    let refusals = [
        b.try_qp(&QpOptions::reliable()).unwrap_err(),
        b.attempt(|device, set| device.restart_qp(set, idle))
            .unwrap_err(),
    ];
    for refusal in refusals {
        assert!(refusal.to_string().contains("completion queue has failed"));
    }
    b.run(|device, _| device.destroy_qp(sharing));
    b.run(|device, set| device.destroy_srq(set, srq));
    b.finish();
}

#[test]
fn a_failed_shared_queue_takes_its_queue_pairs_with_it_and_no_other() {
    let sim = Simulation::new(6);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let srq = b.srq(&SrqOptions::new(2));
    let (qa, sharing) = (
        a.qp(&QpOptions::reliable()),
        b.qp(&QpOptions::reliable().srq(srq)),
    );
    join(&mut a, &mut b, (qa, sharing), |route| route);
    let (from, healthy) = connect(&mut a, &mut b, &QpOptions::reliable());
    (0..2).for_each(|id| b.receive_shared(srq, id, 64));
    b.receive(healthy, 2, 64);
    b.card.inject(Fault::SrqFails {
        srq: srq.number().get(),
    });
    a.post(qa, Request::send(b"lost"));

    let fault = Failure::SrqFault;
    assert_eq!(failures(&mut b), [(sharing, QpEvent::Failed(fault))]);
    let diagnosis = b.device.diagnose(&b.set, sharing).unwrap();
    assert_eq!(diagnosis.findings()[0], Finding::Broken(fault));
    assert_eq!(sorted_rest(&mut b), [0, 1].map(|id| (id, Err(fault), true)));
    let restart = b.attempt(|device, set| device.restart_qp(set, sharing));
    assert_eq!(
        restart,
        Err(Error::Invalid("its shared receive queue has failed"))
    );
    a.post(from, Request::send(b"unharmed"));
    assert_eq!(b.bytes(2), b"unharmed");
    b.run(|device, _| device.destroy_qp(sharing));
    b.run(|device, set| device.destroy_srq(set, srq));
    b.finish();
}

#[test]
fn a_queue_pair_that_the_card_fails_without_flushing_returns_every_buffer() {
    let sim = Simulation::new(7);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let (_, qb) = connect(&mut a, &mut b, &QpOptions::reliable());
    b.receive(qb, 0, 64);
    let unanswered = b.holding(b"no receive awaits this");
    b.post(qb, Request::send(unanswered).id(1));
    b.card.inject(Fault::QpFails {
        qp: qb.number().get(),
    });
    assert_eq!(failures(&mut b), [(qb, QpEvent::Fatal)]);
    let diagnosis = b.device.diagnose(&b.set, qb).unwrap();
    assert_eq!(diagnosis.findings()[0], Finding::ErrorEvent(QpEvent::Fatal));
    assert_eq!(
        sorted_rest(&mut b),
        [0, 1].map(|id| (id, Err(Failure::Flushed), true))
    );
    b.finish();
}

#[test]
fn management_outlives_an_overrun() {
    let sim = Simulation::new(5);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let [mut ours, mut theirs] =
        [&mut a, &mut b].map(|end| end.run(|device, _| device.open_management(4)));
    let (path, qkey) = (b.path(), QKey::GENERAL_SERVICES);
    let mut send = |seed| {
        let (to, mad) = (Qpn::GENERAL_SERVICES, general_mad(seed));
        ours.send(MadQp::General, &path, to, qkey, PKey::DEFAULT, &mad)
            .unwrap();
    };
    b.card.inject(Fault::CqOverrun { qp: None, after: 0 });
    send(1);
    for _ in 0..4 {
        b.idle();
        assert!(theirs.receive().is_none());
        theirs.recover(&mut b.device).unwrap();
    }
    assert!(!b.card.has_pending_fault());
    send(2);
    assert_eq!(next_mad(&mut b, &mut theirs).bytes, general_mad(2));
    drop(theirs);
    b.finish();
}
