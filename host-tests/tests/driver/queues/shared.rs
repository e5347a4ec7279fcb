//! Shared receive queues and XRC.

use super::rig::*;

#[test]
fn queue_pairs_share_a_receive_queue_whose_limit_raises_one_event() {
    for card_type in CardType::ALL {
        let sim = Simulation::new(1);
        let ([mut a, mut b], _) = linked(&sim, card_type);
        let srq = b.srq(&SrqOptions::new(5).segments(2));
        let pairs = [
            QpOptions::reliable(),
            QpOptions::reliable(),
            QpOptions::unreliable(),
        ]
        .map(|options| {
            let qps = (a.qp(&options), b.qp(&options.srq(srq)));
            join(&mut a, &mut b, qps, |route| route);
            qps
        });
        (0..5).for_each(|id| b.receive_shared(srq, id, 64));
        assert_eq!(refusal(b.set.receive_shared(srq, 5, ())), PostError::Full);
        // Several times through the list of free entries.
        for id in 0..30 {
            let (qa, qb) = pairs[id as usize % 3];
            a.post(qa, Request::send(&[id as u8]));
            let received = b.done(id);
            assert_eq!(
                (received.qp(), &received.buffer().unwrap()[..]),
                (Some(qb), &[id as u8][..])
            );
            b.set
                .receive_shared(srq, id + 5, received.into_buffer().unwrap())
                .unwrap();
        }

        b.run(|device, set| device.arm_srq(set, srq, 4));
        assert_eq!(b.run(|device, set| device.query_srq_limit(set, srq)), 4);
        let events = [(); 3].map(|()| {
            a.post(pairs[0].0, Request::send(()));
            b.events()
        });
        assert_eq!(
            events,
            [vec![], vec![Event::SrqLimit(srq.number())], vec![]]
        );
        assert_eq!(b.run(|device, set| device.query_srq_limit(set, srq)), 0);
        b.finish();
    }
}

#[test]
fn a_shared_queue_outlives_its_queue_pairs_and_then_flushes_what_is_left() {
    let sim = Simulation::new(2);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let srq = b.srq(&SrqOptions::new(4).segments(2).tag(5));
    let (qa, qb) = (
        a.qp(&QpOptions::reliable()),
        b.qp(&QpOptions::reliable().srq(srq)),
    );
    join(&mut a, &mut b, (qa, qb), |route| route);
    let list = [b.empty(2), b.empty(64)];
    b.set.receive_shared(srq, 0, list).unwrap();
    (1..3).for_each(|id| b.receive_shared(srq, id, 64));
    a.post(qa, Request::send(b"split"));
    assert_eq!([b.bytes(0), b.bytes(0)], [&b"sp"[..], b"lit"]);

    assert!(matches!(
        b.device.destroy_srq(&mut b.set, srq),
        Err(Error::Invalid(_))
    ));
    b.run(|device, _| device.flush_qp(qb));
    assert_eq!(
        b.events(),
        [Event::Qp {
            qp: qb,
            event: QpEvent::LastReceiveTaken
        }]
    );
    b.run(|device, _| device.destroy_qp(qb));
    b.run(|device, set| device.destroy_srq(set, srq));
    assert_eq!(refusal(b.set.receive_shared(srq, 0, ())), PostError::Closed);
    let left = b.next();
    assert_eq!(
        (left.id(), left.srq(), left.tag(), left.status()),
        (1, Some(srq), 5, Err(Failure::Flushed))
    );
    assert_eq!(b.rest(), [(2, Err(Failure::Flushed), true)]);
    assert_eq!(
        refusal(b.set.receive_shared(srq, 0, ())),
        PostError::StaleHandle
    );
    assert_eq!(b.try_qp(&QpOptions::reliable().srq(srq)), Err(Error::Stale));
}

#[test]
fn one_xrc_connection_reaches_each_queue_of_its_domain_in_any_set_and_no_other() {
    for card_type in CardType::ALL {
        let sim = Simulation::new(3);
        let ([mut a, mut b], _) = linked(&sim, card_type);
        let [domain, other_domain] = [(); 2].map(|()| b.device.create_xrc_domain().unwrap());
        let (initiator, target) = (
            a.qp(&QpOptions::xrc_initiator()),
            b.qp(&QpOptions::xrc_target(&domain).access(ALL_RIGHTS)),
        );
        join(&mut a, &mut b, (initiator, target), |route| route);
        let (near, foreign) = (
            b.srq(&SrqOptions::new(4).xrc(&domain)),
            b.srq(&SrqOptions::new(4).xrc(&other_domain)),
        );
        let mut far_set =
            b.run(|device, _| device.create_queue_set(&SetOptions::new().qps(0).srqs(1)));
        let far = b
            .device
            .create_srq(&mut far_set, &b.pd, &SrqOptions::new(4).xrc(&domain))
            .unwrap();
        let far = b.device.wait(far).unwrap();
        b.receive_shared(near, 1, 64);
        b.receive_shared(foreign, 2, 64);
        far_set.receive_shared(far, 3, b.empty(64)).unwrap();
        assert!(matches!(
            b.try_qp(&QpOptions::reliable().srq(near)),
            Err(Error::Invalid(_))
        ));

        let (memory, sink) = (b.expose(b"by XRC"), a.empty(8));
        a.post(initiator, Request::send(b"near").srq(near.number()));
        a.post(initiator, Request::send(b"far").srq(far.number()));
        a.post(
            initiator,
            Request::read(sink, memory.remote())
                .srq(near.number())
                .id(1),
        );
        assert!(
            [a.done(0), a.done(0)]
                .iter()
                .all(|sent| sent.qp() == Some(initiator))
        );
        assert_eq!(a.bytes(1), b"by XRC");
        for (received, srq, bytes) in [
            (b.done(1), near, &b"near"[..]),
            (far_set.poll().unwrap(), far, b"far"),
        ] {
            assert_eq!(
                (received.srq(), &received.buffer().unwrap()[..]),
                (Some(srq), bytes)
            );
        }

        a.post(initiator, Request::send(b"trespass").srq(foreign.number()));
        assert_eq!(a.next().status(), Err(Failure::RemoteInvalidRequest));
        assert_eq!(b.rest(), []);
        drop((domain, other_domain, far_set, memory));
        b.finish();
    }
}
