//! What connected queue pairs do when all goes well, and on a bad cable.

use bareverbs_sim::{Counters, Faults};

use super::rig::*;

fn wide() -> QpOptions {
    QpOptions::reliable()
        .access(ALL_RIGHTS)
        .segments(6)
        .inline(400)
}

fn every_verb<P: Platform>(mut a: End<'_, P>, mut b: End<'_, P>) {
    let (qa, qb) = connect(&mut a, &mut b, &wide().tag(9));
    for len in [1, 1023, 1024, 1025, 10_000] {
        let message = pattern(1, len);
        b.receive(qb, 1, 10_000);
        let buffer = a.holding(&message);
        a.post(qa, Request::send(buffer).immediate(0xfeed_f00d).id(2));
        let received = b.done(1);
        assert_eq!(
            (received.qp(), received.tag(), received.is_receive()),
            (Some(qb), 9, true)
        );
        assert_eq!(
            (received.len(), received.immediate(), received.is_write()),
            (len, Some(0xfeed_f00d), false)
        );
        assert_eq!(received.buffer().unwrap()[..], message);
        let sent = a.done(2);
        assert_eq!(
            (sent.qp(), sent.is_receive(), sent.immediate()),
            (Some(qa), false, None)
        );
        assert_eq!(sent.into_buffer().unwrap()[..], message);
    }

    let target = b.expose(&[0; 5000]);
    let (data, sink) = (a.holding(&pattern(2, 4000)), a.empty(8192));
    let part = target.remote().slice(8, 4000).unwrap();
    b.receive(qb, 3, 64);
    a.post(qa, Request::write(data, part).immediate(7).id(4));
    a.post(qa, Request::read(sink, part).id(5));
    a.done(4);
    assert_eq!(a.bytes(5), pattern(2, 4000));
    let notice = b.done(3);
    assert_eq!(
        (notice.is_write(), notice.immediate(), notice.len()),
        (true, Some(7), 4000)
    );
    assert!(notice.buffer().unwrap().is_empty());
    assert_eq!(
        contents(&target),
        [&[0; 8][..], &pattern(2, 4000), &[0; 992]].concat()
    );

    let [first, second, third] = [(); 3].map(|()| a.empty(64));
    a.post(qa, Request::fetch_add(first, target.remote(), 5).id(6));
    a.post(
        qa,
        Request::compare_swap(second, target.remote(), 4, 100).id(7),
    );
    a.post(
        qa,
        Request::compare_swap(third, target.remote(), 5, 1 << 40).id(8),
    );
    let originals = [6, 7, 8].map(|id| u64::from_ne_bytes(a.bytes(id).try_into().unwrap()));
    assert_eq!((originals, target.read_u64(0)), ([0, 5, 5], Ok(1 << 40)));

    let shared = a.holding(&pattern(3, 300)).freeze();
    b.receive(qb, 9, 512);
    a.post(qa, Request::send(shared).fence().id(10));
    assert_eq!(b.bytes(9), pattern(3, 300));
    assert!(a.done(10).into_buffer().is_none());

    drop((target, notice));
    a.finish();
    b.finish();
}

#[test]
fn every_verb_works_on_every_card() {
    for card_type in CardType::ALL {
        let sim = Simulation::new(1);
        let ([a, b], _) = linked(&sim, card_type);
        every_verb(a, b);
    }
}

#[test]
fn every_verb_works_where_caches_are_not_coherent() {
    let sim = Simulation::new(2);
    let ([a, b], _) = link(
        [(); 2].map(|()| sim.add_card(CardType::ConnectX3)),
        &sim,
        SimCard::non_coherent_platform,
    );
    every_verb(a, b);
}

#[test]
fn every_verb_works_on_a_32_bit_host_without_write_combining() {
    let sim = Simulation::new(3);
    let host = || {
        Host::default()
            .with_32_bit_cpu()
            .with_32_bit_dma()
            .without_write_combining()
    };
    let cards = [(); 2].map(|()| sim.add_card_with(sim.next_model(CardType::ConnectX2), host()));
    let ([a, b], _) = link(cards, &sim, SimCard::platform);
    every_verb(a, b);
}

#[test]
fn an_unreliable_connection_sends_and_writes() {
    for card_type in CardType::ALL {
        let sim = Simulation::new(4);
        let ([mut a, mut b], _) = linked(&sim, card_type);
        let (qa, qb) = connect(
            &mut a,
            &mut b,
            &QpOptions::unreliable().access(Access::REMOTE_WRITE),
        );
        let (target, data) = (b.expose(&[0; 3000]), a.holding(&pattern(1, 3000)));
        b.receive(qb, 1, 64);
        a.post(qa, Request::write(data, target.remote()).unsignalled());
        a.post(qa, Request::send(b"written"));
        assert_eq!(
            (b.bytes(1), contents(&target)),
            (b"written".to_vec(), pattern(1, 3000))
        );
    }
}

/// Several times round the ring, so that long entries are followed by short ones and restamped.
#[test]
fn inline_data_of_every_length_arrives_in_sends_and_writes() {
    let sim = Simulation::new(5);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let (qa, qb) = connect(&mut a, &mut b, &wide().send_depth(8));
    let (target, mut buffer) = (b.expose(&[0; 400]), b.empty(400));
    for len in (0..=400).map(|step| step * 173 % 401) {
        let bytes = pattern(len as u8, len);
        b.set.receive(qb, 1, buffer).unwrap();
        a.post(qa, Request::write(&bytes[..], target.remote()).id(2));
        a.post(qa, Request::send(&bytes[..]).id(3));
        buffer = b.done(1).into_buffer().unwrap();
        assert_eq!(
            (&buffer[..], &contents(&target)[..len]),
            (&bytes[..], &bytes[..])
        );
        assert!(a.done(2).buffer().is_none() && a.done(3).buffer().is_none());
    }
}

#[test]
fn each_buffer_of_a_list_comes_back_in_order_holding_its_share() {
    let sim = Simulation::new(6);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let (qa, qb) = connect(&mut a, &mut b, &wide());
    let message = pattern(1, 600);
    let parts = |end: &mut End<'_>, id, count| -> Vec<_> {
        (0..count)
            .map(|_| end.done(id))
            .map(|part| (part.buffer().unwrap().to_vec(), part.has_more()))
            .collect()
    };
    let split = |ends: &[usize]| -> Vec<_> {
        let starts = [0].iter().chain(ends);
        starts
            .zip(ends)
            .enumerate()
            .map(|(index, (&from, &to))| (message[from..to].to_vec(), index + 1 < ends.len()))
            .collect()
    };

    let sinks = [250, 250, 250, 250].map(|capacity| b.empty(capacity));
    b.set.receive(qb, 1, sinks).unwrap();
    let sources = [0, 1, 2, 3, 4, 5].map(|index| a.holding(&message[index * 100..][..100]));
    a.post(qa, Request::send(sources).id(2).unsignalled());
    let (source, sinks) = (
        b.expose(&message),
        [512, 512].map(|capacity| a.empty(capacity)),
    );
    a.post(qa, Request::read(sinks, source.remote()).id(3));
    assert_eq!(parts(&mut b, 1, 4), split(&[250, 500, 600, 600]));
    assert_eq!(parts(&mut a, 2, 6), split(&[100, 200, 300, 400, 500, 600]));
    assert_eq!(parts(&mut a, 3, 2), split(&[512, 600]));
}

/// The card would read a segment of length 0 as 2 GiB.
#[test]
fn empty_messages_and_empty_parts_of_a_list_arrive_with_the_right_length() {
    let sim = Simulation::new(7);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let (qa, qb) = connect(&mut a, &mut b, &wide());
    let target = b.expose(&[0; 8]);
    let nowhere = target.remote().slice(0, 0).unwrap();
    (0..5).for_each(|id| b.receive(qb, id, 64));
    b.set.receive(qb, 5, ()).unwrap();
    let ([empty, also_empty], list) = (
        [(); 2].map(|()| a.holding(b"")),
        [&b"ab"[..], b"", b"cde"].map(|bytes| a.holding(bytes)),
    );
    let sink = a.empty(8);
    a.post(qa, Request::send(()));
    a.post(qa, Request::send(empty));
    a.post(qa, Request::send(b""));
    a.post(qa, Request::send(list));
    a.post(qa, Request::write(also_empty, nowhere).immediate(1));
    a.post(qa, Request::write((), nowhere).immediate(2));
    a.post(qa, Request::read(sink, nowhere));
    assert_eq!(
        [0, 1, 2, 3, 4, 5].map(|id| b.done(id).len()),
        [0, 0, 0, 5, 0, 0]
    );
    assert_eq!(
        a.rest()
            .iter()
            .map(|(_, status, _)| *status)
            .collect::<Vec<_>>(),
        [Ok(()); 9]
    );
}

#[test]
fn raw_requests_move_data_and_only_signalled_ones_are_reported() {
    let sim = Simulation::new(8);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let (qa, qb) = connect(&mut a, &mut b, &wide());
    let (source, sink) = (a.holding(b"raw"), b.empty(64));
    let list = [
        Segment::from(&source),
        Segment::new(0, 0, source.local_key()),
        Segment::from(&source),
    ];
    let mut ids = Vec::new();
    // SAFETY: both buffers outlive the requests, which hold no others.
    let received = unsafe {
        b.set.receive_raw(qb, 1, Segment::from(&sink)).unwrap();
        a.set.post_raw(qa, Request::send(&list[..]).id(2)).unwrap();
        let nowhere = RemoteSlice {
            address: 0,
            len: 0,
            key: Default::default(),
        };
        a.set
            .post_raw(qa, Request::write((), nowhere).id(3).unsignalled())
            .unwrap();
        a.set
            .post_raw(qa, Request::write((), nowhere).id(4))
            .unwrap();
        a.idle();
        a.set.poll_each_raw(16, |done| ids.push(done.id()));
        b.set.poll_raw().unwrap()
    };
    assert_eq!(
        (received.len(), &sink[..6], ids),
        (6, &b"rawraw"[..], vec![2, 4])
    );
    assert_eq!(a.set.outstanding(qa).sends, 0);
}

/// More than 65,536 requests, the most that the card counts.
#[test]
fn counters_and_rings_wrap() {
    let sim = Simulation::new(9);
    let host = || Host::default().without_store_checks();
    let cards = [(); 2].map(|()| sim.add_card_with(sim.next_model(CardType::ConnectX3), host()));
    let ([mut a, mut b], _) = link(cards, &sim, SimCard::platform);
    let (qa, qb) = connect(
        &mut a,
        &mut b,
        &QpOptions::reliable().send_depth(100).receive_depth(100),
    );
    for round in 0..660 {
        let ids = round * 100..(round + 1) * 100;
        ids.clone()
            .for_each(|id| b.set.receive(qb, id, ()).unwrap());
        let mut batch = a.set.batch(qa).unwrap();
        for id in ids.clone() {
            let request = Request::send(()).immediate(id as u32).id(id);
            batch
                .post(if id % 10 == 9 {
                    request
                } else {
                    request.unsignalled()
                })
                .unwrap();
        }
        drop(batch);
        sim.run_for(std::time::Duration::from_millis(1));
        let (mut sent, mut received) = (ids.clone(), ids);
        while a.set.poll_each(7, |done| {
            assert_eq!((Some(done.id()), done.status()), (sent.next(), Ok(())))
        }) != 0
        {}
        b.set.poll_each(1000, |done| {
            assert_eq!(
                [Some(done.id()), done.immediate().map(u64::from)],
                [received.next(); 2]
            )
        });
        assert!(sent.is_empty() && received.is_empty());
    }
}

#[test]
fn a_bad_cable_changes_nothing_but_the_time_taken() {
    for seed in 0..4 {
        let sim = Simulation::new(seed);
        let ([mut a, mut b], cable) = linked(&sim, CardType::ConnectX3);
        let (qa, qb) = connect(&mut a, &mut b, &wide());
        let (counter, source) = (b.expose(&[0; 8]), b.expose(&pattern(9, 5000)));
        cable.set_faults(
            Faults::none()
                .loss(0.03)
                .duplication(0.03)
                .reordering(0.03)
                .corruption(0.01),
        );
        for round in 0..20 {
            let (message, sink, original) =
                (a.holding(&pattern(round, 3000)), a.empty(5000), a.empty(8));
            b.receive(qb, 0, 3000);
            a.post(qa, Request::send(message).id(1).unsignalled());
            a.post(qa, Request::read(sink, source.remote()).id(2));
            a.post(qa, Request::fetch_add(original, counter.remote(), 1).id(3));
            assert_eq!(
                [b.bytes(0), a.bytes(1)],
                [(); 2].map(|()| pattern(round, 3000))
            );
            assert_eq!(
                (a.bytes(2), a.bytes(3)),
                (pattern(9, 5000), u64::from(round).to_ne_bytes().to_vec())
            );
        }
        assert!(a.card.counters().retransmissions > 0);
    }
}

/// Register reads, doorbells and BlueFlame bursts.
fn bus_traffic(end: &mut End<'_>, action: impl FnOnce(&mut End<'_>)) -> [u64; 3] {
    let read = |counters: Counters| {
        [
            counters.register_reads,
            counters.doorbells,
            counters.blueflame_bursts,
        ]
    };
    let before = read(end.card.counters());
    action(end);
    end.sim.run_for(std::time::Duration::from_millis(1));
    assert_ne!(
        end.set
            .poll_each(64, |done| assert_eq!(done.status(), Ok(()))),
        0
    );
    let after = read(end.card.counters());
    [0, 1, 2].map(|index| after[index] - before[index])
}

#[test]
fn a_batch_costs_one_doorbell_and_a_short_request_one_burst_if_that_is_quicker() {
    for combines in [true, false] {
        let sim = Simulation::new(10);
        let host = || {
            if combines {
                Host::default()
            } else {
                Host::default().without_write_combining()
            }
        };
        let cards =
            [(); 2].map(|()| sim.add_card_with(sim.next_model(CardType::ConnectX3), host()));
        let ([mut a, mut b], _) = link(cards, &sim, SimCard::platform);
        let (qa, _) = connect(&mut a, &mut b, &wide());
        let (target, buffer) = (b.expose(&[0; 400]), a.holding(&[1; 8]));
        let write =
            |len| move |a: &mut End<'_>, to| a.post(qa, Request::write(&[1; 400][..len], to));
        let (doorbell, burst) = ([0, 1, 0], [0, 0, 1]);
        assert_eq!(
            bus_traffic(&mut a, |a| write(16)(a, target.remote())),
            burst
        );
        assert_eq!(
            bus_traffic(&mut a, |a| write(200)(a, target.remote())),
            if combines { burst } else { doorbell }
        );
        assert_eq!(
            bus_traffic(&mut a, |a| write(400)(a, target.remote())),
            doorbell
        );
        assert_eq!(
            bus_traffic(&mut a, |a| a
                .post(qa, Request::write(buffer, target.remote()))),
            doorbell
        );
        let sixteen = |a: &mut End<'_>| {
            let mut batch = a.set.batch(qa).unwrap();
            (0..16).for_each(|_| batch.post(Request::write(b"x", target.remote())).unwrap());
        };
        assert_eq!(bus_traffic(&mut a, sixteen), doorbell);
    }
}

#[test]
fn a_completion_says_what_its_request_did() {
    use CompletionOpcode::*;
    let sim = Simulation::new(1);
    let ([mut a, mut b], _cable) = linked(&sim, CardType::ConnectX3);
    let (qa, qb) = connect(&mut a, &mut b, &wide());
    let target = b.expose(&[0; 8]);
    let (remote, [first, second, third]) = (target.remote(), [(); 3].map(|()| a.empty(8)));
    let list = [a.holding(b"a"), a.holding(b"b")];
    (0..3).for_each(|id| b.receive(qb, id, 8));
    a.post(qa, Request::write((), remote).immediate(1).id(1));
    a.post(qa, Request::send(()).unsignalled().id(0));
    a.post(qa, Request::read(first, remote).id(2));
    a.post(qa, Request::fetch_add(second, remote, 1).id(3));
    a.post(qa, Request::compare_swap(third, remote, 0, 1).id(4));
    assert_eq!(a.done(1).opcode(), Some(Write));
    assert_eq!(a.done(0).opcode(), None);
    let opcodes = [2, 3, 4].map(|id| a.done(id).opcode());
    assert_eq!(opcodes, [Read, FetchAdd, CompareSwap].map(Some));
    a.post(qa, Request::send(list).id(5));
    assert_eq!([5, 5].map(|id| a.done(id).opcode()), [Some(Send); 2]);
    let opcodes = [0, 1, 2].map(|id| b.done(id).opcode());
    assert_eq!(opcodes, [ReceiveWrite, Receive, Receive].map(Some));

    let (key, data) = (bareverbs_mlx4::RemoteKey::new(0), a.holding(b"a"));
    a.post(qa, Request::write(data, RemoteSlice { key, ..remote }));
    let failed = a.next();
    assert_eq!(failed.status(), Err(Failure::RemoteAccess));
    assert_eq!(failed.opcode(), None);
}
