//! Destruction in every order, failing commands and dying cards: each buffer comes back once.

use std::time::Duration;

use bareverbs_mlx4::{ResourceKind, State};
use bareverbs_sim::{Fault, Status};

use super::rig::*;
use crate::fixture::{assert_left_clean, poll_until};

/// Leaves a send (1) and two receives (2 and 3) outstanding on a new queue pair of `a`.
fn busy_qp(a: &mut End<'_>, b: &mut End<'_>) -> (Qp, Qp) {
    let (qa, qb) = connect(a, b, &QpOptions::reliable().segments(2));
    let (message, list) = (a.holding(b"never received"), [a.empty(64), a.empty(64)]);
    a.post(qa, Request::send(message).id(1));
    a.receive(qa, 2, 64);
    a.set.receive(qa, 3, list).unwrap();
    (qa, qb)
}

fn all_ended_by(failure: Failure) -> [(u64, Result<(), Failure>, bool); 4] {
    [1, 2, 3, 3].map(|id| (id, Err(failure), true))
}

fn usage(device: &Device<SimPlatform>) -> Vec<u32> {
    ResourceKind::ALL
        .iter()
        .map(|&kind| device.usage(kind).used)
        .collect()
}

#[test]
fn destroying_a_queue_pair_flushes_it_and_frees_its_place() {
    let sim = Simulation::new(1);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let (unused, mut previous) = (usage(&a.device), None);
    // More rounds than the set, or the card, has room for queue pairs.
    for _ in 0..20 {
        let (qa, qb) = busy_qp(&mut a, &mut b);
        if let Some(stale) = previous.replace(qa) {
            assert_eq!(
                refusal(a.set.post(stale, Request::send(()))),
                PostError::StaleHandle
            );
            assert_eq!(a.device.destroy_qp(stale).err(), Some(Error::Stale));
        }
        let pending = a.device.destroy_qp(qa).unwrap();
        assert_eq!(
            refusal(a.set.post(qa, Request::send(()))),
            PostError::Closed
        );
        assert!(a.set.poll().is_none(), "the card may still use the buffers");
        a.device.wait(pending).unwrap();
        assert_eq!(a.rest(), all_ended_by(Failure::Flushed));
        assert_eq!(
            a.events(),
            [Event::Qp {
                qp: qa,
                event: QpEvent::Destroyed
            }]
        );
        b.run(|device, _| device.destroy_qp(qb));
    }
    assert_eq!(usage(&a.device), unused);
}

#[test]
fn what_completed_before_a_queue_pair_was_destroyed_is_still_reported() {
    let sim = Simulation::new(2);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let (qa, qb) = connect(&mut a, &mut b, &QpOptions::reliable());
    (1..=2).for_each(|id| b.receive(qb, id, 64));
    a.post(qa, Request::send(b"last words"));
    a.done(0);
    b.run(|device, _| device.destroy_qp(qb));
    b.qp(&QpOptions::reliable());
    assert_eq!(b.bytes(1), b"last words");
    assert_eq!(b.rest(), [(2, Err(Failure::Flushed), true)]);
}

#[test]
fn handles_can_be_dropped_in_any_order_while_the_peer_is_sending() {
    let orders = [
        [0, 1, 2],
        [0, 2, 1],
        [1, 0, 2],
        [1, 2, 0],
        [2, 0, 1],
        [2, 1, 0],
    ];
    for (seed, order) in (0..).zip(orders) {
        let sim = Simulation::new(seed);
        let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
        let (qa, qb) = connect(&mut a, &mut b, &QpOptions::reliable());
        for id in 0..8 {
            b.receive(qb, id, 100_000);
            let message = a.empty(100_000);
            a.post(qa, Request::send(message));
        }
        let End {
            card,
            set,
            pd,
            device,
            ..
        } = b;
        let mut handles: [Option<Box<dyn Send>>; 3] = [
            Some(Box::new(set)),
            Some(Box::new(pd)),
            Some(Box::new(device)),
        ];
        order.into_iter().for_each(|index| handles[index] = None);
        // The simulation fails the test if the card writes to memory that has been freed.
        sim.run_for(Duration::from_secs(1));
        assert_eq!(a.rest().len(), 8);
        if order[0] == 0 || order[..2] == [1, 0] {
            assert_left_clean(&card);
        }
    }
}

#[test]
fn a_set_dropped_on_another_thread_is_destroyed_by_the_next_polls() {
    let sim = Simulation::new(3);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let (unused, memory) = (usage(&a.device), a.card.memory_in_use());
    let other = a.run(|device, _| device.create_queue_set(&SetOptions::new()));
    let first = std::mem::replace(&mut a.set, other);
    let (qa, _) = busy_qp(&mut a, &mut b);
    let busy = std::mem::replace(&mut a.set, first);
    std::thread::spawn(move || drop(busy)).join().unwrap();
    assert_eq!(
        a.events(),
        [Event::Qp {
            qp: qa,
            event: QpEvent::Destroyed
        }]
    );
    assert_eq!((usage(&a.device), a.card.memory_in_use()), (unused, memory));
}

#[test]
fn a_forgotten_set_keeps_its_buffers_under_the_card() {
    let sim = Simulation::new(4);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let (qa, qb) = connect(&mut a, &mut b, &QpOptions::reliable());
    b.receive(qb, 0, 64);
    let other = b.run(|device, _| device.create_queue_set(&SetOptions::new()));
    std::mem::forget(std::mem::replace(&mut b.set, other));
    b.idle();
    a.post(qa, Request::send(b"into the void"));
    a.done(0);
    assert_eq!(b.device.shutdown(), Ok(()));
}

#[test]
fn a_card_that_stops_or_dies_gives_every_buffer_back_and_can_start_again() {
    for dies in [false, true] {
        let sim = Simulation::new(5);
        let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
        let (qa, _) = busy_qp(&mut a, &mut b);
        let srq = a.srq(&SrqOptions::new(4));
        a.receive_shared(srq, 0, 64);
        if dies {
            a.card.with(|card| card.inject(Fault::FatalError));
        } else {
            a.device.begin_shutdown();
        }
        let has_stopped =
            |device: &mut Device<_>| matches!(device.state(), State::Stopped | State::Failed(_));
        assert!(poll_until(
            &sim,
            &mut a.device,
            Duration::from_secs(60),
            has_stopped
        ));
        let refusals = [
            refusal(a.set.post(qa, Request::send(()))),
            refusal(a.set.receive(qa, 0, ())),
            refusal(a.set.receive_shared(srq, 0, ())),
        ];
        assert_eq!(refusals, [PostError::CardStopped; 3]);
        let mut rest = a.rest();
        rest.sort_by_key(|&(id, ..)| id);
        assert_eq!(
            (rest[0], &rest[1..]),
            (
                (0, Err(Failure::CardStopped), true),
                &all_ended_by(Failure::CardStopped)[..]
            )
        );

        a.device.restart().unwrap();
        a.device.wait_until_running().unwrap();
        assert_eq!(
            [
                a.try_qp(&QpOptions::reliable()).err(),
                a.device.flush_qp(qa).err()
            ],
            [Some(Error::Stale); 2]
        );
        a.set = a.run(|device, _| device.create_queue_set(&SetOptions::new()));
        a.qp(&QpOptions::reliable());
        a.finish();
    }
}

/// Makes one of everything in a set of its own.
fn build_all(a: &mut End<'_>) -> Result<(), Error> {
    let End { device, pd, .. } = a;
    let pending = device.create_queue_set(&SetOptions::new().qps(2).srqs(1).requests(400))?;
    let mut set = device.wait(pending)?;
    let pending = device.create_srq(&mut set, pd, &SrqOptions::new(4).segments(2))?;
    let srq = device.wait(pending)?;
    let pending = device.create_qp(&mut set, pd, &QpOptions::datagram(PORT, QKEY).segments(2))?;
    device.wait(pending)?;
    let pending = device.create_qp(&mut set, pd, &QpOptions::reliable().srq(srq))?;
    let qp = device.wait(pending)?;
    let pending = device.connect_qp(
        qp,
        &Route::new(Path::infiniband(PORT, LIDS[1]), qp.number(), Mtu::Bytes256),
    )?;
    device.wait(pending)?;
    let pending = device.resize_queue_set(&mut set, 2000)?;
    device.wait(pending)?;
    let pending = device.open_management(4)?;
    device.wait(pending).map(drop)
}

#[test]
fn each_allocation_and_each_command_of_making_queues_can_fail_and_nothing_leaks() {
    let sim = Simulation::new(6);
    let ([mut a, _b], _) = linked(&sim, CardType::ConnectX3);
    let unused = (usage(&a.device), a.card.memory_in_use());
    let (allocations, commands) = (a.card.allocations(), a.card.counters().commands);
    build_all(&mut a).unwrap();
    let (allocations, commands) = (
        a.card.allocations() - allocations,
        a.card.counters().commands - commands,
    );
    for nth in 1..=allocations {
        a.events();
        a.card.fail_allocation(nth);
        assert!(
            matches!(build_all(&mut a), Err(Error::Platform(_))),
            "allocation {nth}"
        );
        a.events();
        assert_eq!(
            (usage(&a.device), a.card.memory_in_use()),
            unused,
            "allocation {nth}"
        );
    }
    // The commands that destroy the first set come last, and their failure is fatal.
    assert_eq!(commands, 16);
    for after in 0..commands {
        a.card.with(|card| {
            card.inject(Fault::CommandFails {
                opcode: None,
                after,
                status: Status::INTERNAL_ERROR,
            })
        });
        assert!(
            matches!(build_all(&mut a), Err(Error::Command { .. })),
            "command {after}"
        );
        a.events();
        assert_eq!(
            (usage(&a.device), a.card.memory_in_use()),
            unused,
            "command {after}"
        );
    }
}

#[test]
fn a_queue_pair_whose_creation_fails_leaves_its_place_and_one_whose_connection_fails_can_try_again()
{
    let sim = Simulation::new(7);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let fail = |a: &End<'_>, after| {
        a.card.with(|card| {
            card.inject(Fault::CommandFails {
                opcode: None,
                after,
                status: Status::INTERNAL_ERROR,
            })
        })
    };
    for round in 0..12 {
        a.idle();
        fail(&a, round % 3);
        assert!(matches!(
            a.try_qp(&QpOptions::datagram(PORT, QKEY)),
            Err(Error::Command { .. })
        ));
        a.rest();
    }
    let (qa, qb) = (a.qp(&QpOptions::reliable()), b.qp(&QpOptions::reliable()));
    a.idle();
    fail(&a, 0);
    assert!(
        a.attempt(|device, _| device.connect_qp(qa, &b.route_to(qb)))
            .is_err()
    );
    assert_eq!(
        refusal(a.set.post(qa, Request::send(()))),
        PostError::NotReady
    );
    join(&mut a, &mut b, (qa, qb), |route| route);
    b.receive(qb, 0, 8);
    a.post(qa, Request::send(b"at last"));
    assert_eq!(b.bytes(0), b"at last");
}

#[test]
fn commands_queued_behind_a_failed_creation_never_reach_the_card() {
    for after in 0..3 {
        let sim = Simulation::new(8);
        let ([mut a, b], _) = linked(&sim, CardType::ConnectX3);
        a.card.with(|card| {
            card.inject(Fault::CommandFails {
                opcode: None,
                after,
                status: Status::INTERNAL_ERROR,
            })
        });
        let End { device, pd, .. } = &mut a;
        let (_, mut set) = device
            .create_queue_set(&SetOptions::new().srqs(1))
            .unwrap()
            .into_parts()
            .unwrap();
        let (_, srq) = device
            .create_srq(&mut set, pd, &SrqOptions::new(4))
            .unwrap()
            .into_parts()
            .unwrap();
        let (_, qp) = device
            .create_qp(&mut set, pd, &QpOptions::reliable().srq(srq))
            .unwrap()
            .into_parts()
            .unwrap();
        let query = device.query_qp(qp).unwrap();
        drop([
            device.arm_srq(&set, srq, 1),
            device.connect_qp(qp, &b.route_to(qp)),
            device.flush_qp(qp),
        ]);
        assert_eq!(device.wait(query), Err(Error::Stale));
        a.idle();
        drop(set);
        assert_eq!(a.device.flush_qp(qp).err(), Some(Error::Stale));
        a.finish();
    }
}

#[test]
fn footprints_are_what_queues_take() {
    let sim = Simulation::new(9);
    let ([mut a, _b], _) = linked(&sim, CardType::ConnectX3);
    let mut check = |footprint: Footprint, make: &dyn Fn(&mut End<'_>)| {
        let before = a.card.memory_in_use();
        make(&mut a);
        let after = a.card.memory_in_use();
        let taken = (
            (after.dma_bytes - before.dma_bytes).next_multiple_of(4096),
            after.table_bytes - before.table_bytes,
        );
        assert_eq!((footprint.dma_bytes, footprint.table_bytes), taken);
    };
    for options in [
        QpOptions::reliable(),
        QpOptions::datagram(PORT, QKEY)
            .segments(5)
            .inline(300)
            .receive_depth(9),
    ] {
        check(options.footprint(), &|a| _ = a.qp(&options));
    }
    let (srq, set) = (
        SrqOptions::new(100).segments(3),
        SetOptions::new().qps(5).srqs(2),
    );
    check(srq.footprint(), &|a| _ = a.srq(&srq));
    check(set.footprint(), &|a| {
        std::mem::forget(a.run(|device, _| device.create_queue_set(&set)))
    });
    assert_eq!(
        QpOptions::reliable()
            .send_depth(u32::MAX)
            .footprint()
            .dma_bytes,
        usize::MAX
    );
}

#[test]
fn the_handle_of_a_failed_queue_pair_cannot_touch_the_one_that_takes_its_place() {
    let sim = Simulation::new(10);
    let ([mut a, b], _) = linked(&sim, CardType::ConnectX3);
    a.card.with(|card| {
        card.inject(Fault::CommandFails {
            opcode: None,
            after: 0,
            status: Status::INTERNAL_ERROR,
        })
    });
    let End {
        device, set, pd, ..
    } = &mut a;
    let (pending, old) = device
        .create_qp(set, pd, &QpOptions::reliable())
        .unwrap()
        .into_parts()
        .unwrap();
    assert!(device.wait(pending).is_err());
    drop([
        device.connect_qp(old, &b.route_to(old)),
        device.destroy_qp(old),
    ]);
    let (pending, new) = device
        .create_qp(set, pd, &QpOptions::datagram(PORT, QKEY))
        .unwrap()
        .into_parts()
        .unwrap();
    assert_eq!(device.destroy_qp(old).err(), Some(Error::Stale));
    a.receive(new, 0, 64);
    a.device.wait(pending).unwrap();
    assert_eq!(
        (a.rest(), a.run(|device, _| device.query_qp(new)).state),
        (vec![], QpState::ReadyToSend)
    );
}

#[test]
fn no_doorbell_is_rung_while_a_failed_card_is_being_reset() {
    let sim = Simulation::new(11);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let (qa, _) = busy_qp(&mut a, &mut b);
    a.card.with(|card| card.inject(Fault::FatalError));
    assert!(poll_until(
        &sim,
        &mut a.device,
        Duration::from_secs(5),
        |device| device.fault().is_some()
    ));
    assert_eq!(
        refusal(a.set.post(qa, Request::send(()))),
        PostError::Closed
    );
    assert!(a.set.poll().is_none(), "the card may still use the buffers");
}
