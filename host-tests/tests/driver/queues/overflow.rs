//! Datagrams that do not fit their receives, and the bytes in front of those that do.

use bareverbs_mlx4::MAD_BYTES;

use super::datagrams::{general_mad, next_mad};
use super::rig::*;
use crate::fixture::card_with;

/// On cards that a long datagram would fail.
fn strict<P: Platform>(sim: &Simulation, platform: fn(&SimCard) -> P) -> [End<'_, P>; 2] {
    let cards = [(); 2].map(|()| {
        card_with(sim, CardType::ConnectX3, |model| {
            model.unknowns.long_datagram_fails_qp = true
        })
    });
    link(cards, sim, platform).0
}

fn send<P: Platform>(a: &mut End<'_, P>, from: Qp, to: &Destination, bytes: &[u8]) {
    let buffer = a.holding(bytes);
    a.post(from, Request::send(buffer).to(to));
    a.done(0);
}

fn with_blank_header(payload: &[u8]) -> Vec<u8> {
    [&[0; GRH_LEN], payload].concat()
}

/// Every receive of `parts`, full of old bytes, meets a datagram that just fits and two that do not.
fn drops_what_does_not_fit<P: Platform, const N: usize>(
    platform: fn(&SimCard) -> P,
    parts: [usize; N],
) {
    const DEPTH: u64 = 4;
    for is_shared in [false, true] {
        let sim = Simulation::new(1);
        let [mut a, mut b] = strict(&sim, platform);
        let options = QpOptions::datagram(PORT, QKEY)
            .receive_depth(DEPTH as u32)
            .segments(N as u32);
        let srq = b.srq(&SrqOptions::new(DEPTH as u32).segments(N as u32));
        let dirty = |b: &mut End<'_, P>| parts.map(|len| b.holding(&vec![0xee; len]));
        // A shared queue is stocked before it is known to be for datagrams.
        for id in (0..DEPTH).filter(|_| is_shared) {
            let list = dirty(&mut b);
            b.set.receive_shared(srq, id, list).unwrap();
        }
        let qa = a.qp(&options);
        let qb = b.qp(&if is_shared { options.srq(srq) } else { options });
        let post = |b: &mut End<'_, P>, id| {
            let list = dirty(b);
            match is_shared {
                true => b.set.receive_shared(srq, id, list).unwrap(),
                false => b.set.receive(qb, id, list).unwrap(),
            }
        };
        (0..DEPTH)
            .filter(|_| !is_shared)
            .for_each(|id| post(&mut b, id));
        let there = Destination::new(&a.pd, &b.path(), qb.number(), QKEY);
        let fitting = parts.iter().sum::<usize>() - GRH_LEN;
        // Several times round the ring.
        for round in 0..12 {
            for len in [fitting + 1, 4096, fitting] {
                send(&mut a, qa, &there, &pattern(round, len));
            }
            let id = (u64::from(round) * 3 + 2) % DEPTH;
            let bytes: Vec<u8> = (0..N).flat_map(|_| b.bytes(id)).collect();
            assert!(bytes == with_blank_header(&pattern(round, fitting)));
            post(&mut b, id);
        }
        assert_eq!((b.rest(), b.events()), (vec![], vec![]));
        let diagnosis = b.device.diagnose(&b.set, qb).unwrap();
        assert_eq!(diagnosis.findings(), [Finding::TooLong(24)]);
        assert_eq!(diagnosis.outstanding.receives, DEPTH as u32);
        b.finish();
    }
}

#[test]
fn a_datagram_too_long_for_its_receive_is_dropped_and_the_receive_kept() {
    for len in [GRH_LEN, 64, 4096] {
        drops_what_does_not_fit(SimCard::platform, [len]);
    }
    drops_what_does_not_fit(SimCard::platform, [16, 16, 100]);
    drops_what_does_not_fit(SimCard::non_coherent_platform, [4096]);
    drops_what_does_not_fit(SimCard::non_coherent_platform, [24, 100]);
}

#[test]
fn connections_and_datagrams_can_share_receives_and_neither_gets_a_cut_message() {
    let sim = Simulation::new(2);
    let [mut a, mut b] = strict(&sim, SimCard::platform);
    let srq = b.srq(&SrqOptions::new(4));
    let (qa, qb) = (
        a.qp(&QpOptions::reliable()),
        b.qp(&QpOptions::reliable().srq(srq)),
    );
    join(&mut a, &mut b, (qa, qb), |route| route);
    let datagrams = QpOptions::datagram(PORT, QKEY);
    b.receive_shared(srq, 0, 64);
    let refusal = b.try_qp(&datagrams.clone().srq(srq)).unwrap_err();
    assert!(
        refusal
            .to_string()
            .ends_with("create its datagram queue pairs first")
    );
    a.post(qa, Request::send(b"first"));
    assert_eq!(b.bytes(0), b"first");
    a.done(0);

    b.receive_shared(srq, 1, GRH_LEN + 4096);
    let (from, to) = (a.qp(&datagrams), b.qp(&datagrams.srq(srq)));
    let there = Destination::new(&a.pd, &b.path(), to.number(), QKEY);
    b.receive_shared(srq, 2, 64);
    (0..2).for_each(|_| send(&mut a, from, &there, &pattern(1, 4096)));
    assert!(b.bytes(1) == with_blank_header(&pattern(1, 4096)));
    assert_eq!(b.rest(), []);

    let long = a.holding(&[1; 65]);
    a.post(qa, Request::send(long));
    let cut = b.next();
    assert_eq!(
        (cut.status(), cut.buffer().unwrap().len()),
        (Err(Failure::LocalLength), 0)
    );
    let event = QpEvent::Failed(Failure::LocalLength);
    assert_eq!(b.events(), [Event::Qp { qp: qb, event }]);
}

#[test]
fn a_shared_queue_of_connections_alone_tells_the_sender_of_a_message_too_long() {
    let sim = Simulation::new(3);
    let [mut a, mut b] = strict(&sim, SimCard::platform);
    let srq = b.srq(&SrqOptions::new(4));
    b.receive_shared(srq, 0, 4);
    let (qa, qb) = (
        a.qp(&QpOptions::reliable()),
        b.qp(&QpOptions::reliable().srq(srq)),
    );
    join(&mut a, &mut b, (qa, qb), |route| route);
    a.post(qa, Request::send(b"too long"));
    assert_eq!(a.next().status(), Err(Failure::RemoteInvalidRequest));
    assert_eq!(b.next().status(), Err(Failure::LocalLength));
}

#[test]
fn management_drops_a_datagram_too_long_for_it_and_misses_nothing() {
    let sim = Simulation::new(4);
    let [mut a, mut b] = strict(&sim, SimCard::platform);
    let mut mads = b.run(|device, _| device.open_management(2));
    let qa = a.qp(&QpOptions::datagram(PORT, QKey::GENERAL_SERVICES));
    let there = Destination::new(
        &a.pd,
        &b.path(),
        Qpn::GENERAL_SERVICES,
        QKey::GENERAL_SERVICES,
    );
    for (round, len) in (0..).zip([MAD_BYTES + 1, 280, 281, 1000, 4096]) {
        let mut long = general_mad(0xff).to_vec();
        long.resize(len, 1);
        send(&mut a, qa, &there, &long);
        send(&mut a, qa, &there, &general_mad(round));
        assert_eq!(next_mad(&mut b, &mut mads).bytes, general_mad(round));
    }
}
