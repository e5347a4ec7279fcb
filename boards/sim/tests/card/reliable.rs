//! The reliable transport between two cards.

use bareverbs_sim::{CardType, Direction, Faults, Model, Opcode};

use crate::rig::*;
use crate::verbs::*;

#[test]
fn sends_of_every_awkward_length_arrive_whole() {
    let (mut a, mut b, _) = End::connected(RC);
    a.poke(a.memory, &pattern(70_000));
    for len in [1, 1023, 1024, 1025, 70_000] {
        b.post_receive(&[b.local(5, 100), b.local(105, 70_000)]);
        assert_eq!(a.run(SEND, &[a.local(0, len)]), Ok(()));
        assert_eq!(b.only().unwrap().get(20, 4), u64::from(len));
        assert_eq!(
            b.contents(5, len as usize + 1),
            [pattern(len as usize), vec![0]].concat()
        );
    }
}

#[test]
fn an_empty_write_delivers_its_immediate_data_with_no_key() {
    let (mut a, mut b, _) = End::connected(RC);
    b.post_receive(&[]);
    assert_eq!(a.run(WRITE_IMMEDIATE, &[remote(0, 0), inline(&[])]), Ok(()));
    let cqe = b.only().unwrap();
    assert_eq!(
        (cqe.get(4, 4), cqe.get(20, 4), cqe.get(31, 1)),
        (0xabcd, 0, 0)
    );
}

#[test]
fn a_blueflame_burst_needs_no_doorbell() {
    let (mut a, b, _) = End::connected(RC);
    a.blueflame(
        a.wqe(WRITE, SIGNAL, &[b.exposed(0), inline(b"at once")]),
        |burst| burst,
    );
    assert_eq!(a.outcomes(), [Ok(())]);
    assert_eq!(b.contents(0, 7), b"at once");
    assert_eq!(a.card().counters().doorbells, 0);
}

#[test]
fn only_signalled_requests_complete_and_the_ring_wraps() {
    let (mut a, b, _) = End::connected(RC);
    for round in 0..10 {
        for index in 0..20 {
            a.place(&a.wqe(
                WRITE,
                if index == 19 { SIGNAL } else { 0 },
                &[b.exposed(index), inline(&[round])],
            ));
        }
        a.ring();
        assert_eq!(a.only().unwrap().get(24, 2), u64::from(a.sent - 1));
        assert_eq!(b.contents(0, 20), [round; 20]);
    }
}

#[test]
fn every_operation_happens_exactly_once_on_a_bad_cable() {
    const PART: u32 = 9000;
    let (mut a, mut b, cable) = End::connected(RC);
    a.set_faults(
        cable,
        Faults::none()
            .loss(0.03)
            .duplication(0.03)
            .reordering(0.03)
            .corruption(0.03),
    );
    let one = Bytes::zeroed(16).with64(0, 1).0;
    for round in 0..200_u64 {
        let message: Vec<_> = pattern(PART as usize)
            .iter()
            .map(|byte| byte ^ round as u8)
            .collect();
        a.poke(a.memory, &message);
        b.receive_at(0x2_0000, PART);
        a.request(WRITE, &[b.exposed(0x1_0000), a.local(0, PART)]);
        a.request(READ, &[b.exposed(0x1_0000), a.local(0x1_0000, PART)]);
        a.request(
            FETCH_ADD,
            &[b.exposed(0), one.clone(), a.local(0x3_0000, 8)],
        );
        a.request(READ, &[b.exposed(0x1_0000), a.local(0x2_0000, PART)]);
        a.request(SEND, &[a.local(0, PART)]);
        assert_eq!(a.outcomes(), [Ok(()); 5], "round {round}");
        assert_eq!(b.outcomes(), [Ok(())]);
        assert_eq!(a.contents(0x3_0000, 8), round.to_le_bytes());
        for (end, offset) in [(&a, 0x1_0000), (&a, 0x2_0000), (&b, 0x2_0000)] {
            assert!(
                end.contents(offset, PART as usize) == message,
                "round {round}"
            );
        }
    }
    let seen = a.fabric().traffic(cable, Direction::Forward);
    assert!(
        [seen.lost, seen.duplicated, seen.reordered, seen.corrupted]
            .iter()
            .all(|&count| count > 50)
    );
}

#[test]
fn more_reads_than_the_depth_wait_their_turn() {
    let (mut a, b, _) = End::connected(RC);
    b.poke(b.memory, &pattern(20 * 40_000));
    for offset in (0..20).map(|index| index * 40_000) {
        a.request(READ, &[b.exposed(offset), a.local(offset, 40_000)]);
    }
    assert_eq!(a.outcomes(), [Ok(()); 20]);
    assert!(a.contents(0, 20 * 40_000) == pattern(20 * 40_000));
}

#[test]
fn a_write_overtakes_an_earlier_read_unless_it_is_fenced() {
    for (fence, last_byte_read) in [(0, 9), (1 << 6, 0)] {
        let (mut a, b, _) = End::connected(RC);
        a.place(&a.wqe(READ, SIGNAL, &[b.exposed(0), a.local(0, 50_000)]));
        a.submit(
            &a.wqe(WRITE, SIGNAL, &[b.exposed(49_999), inline(&[9])])
                .with8(7, fence | 3),
        );
        assert_eq!(a.outcomes(), [Ok(()); 2]);
        assert_eq!(a.contents(49_999, 1), [last_byte_read]);
    }
}

#[test]
fn compare_and_swap_swaps_only_what_it_expects() {
    let (mut a, b, _) = End::connected(RC);
    for (compare, original, after) in [(5, 0_u64, 0_u64), (0, 0, 7), (0, 7, 7)] {
        let operands = Bytes::zeroed(16).with64(0, 7).with64(8, compare).0;
        assert_eq!(
            a.run(COMPARE_SWAP, &[b.exposed(8), operands, a.local(0, 8)]),
            Ok(())
        );
        assert_eq!(
            [a.contents(0, 8), b.contents(8, 8)],
            [original.to_le_bytes(), after.to_le_bytes()]
        );
    }
}

#[test]
fn a_send_waits_for_a_late_receive() {
    let (mut a, mut b, _) = End::connected(RC);
    a.request(SEND, &[a.local(0, 3000)]);
    assert_eq!(a.outcomes(), []);
    assert!(b.card().counters().rnr_naks_sent > 7);
    b.receive_at(0, 3000);
    assert_eq!((a.outcomes(), b.outcomes()), (vec![Ok(())], vec![Ok(())]));
}

#[test]
fn rnr_retries_run_out() {
    let (mut a, b, _) = End::connected_with(RC, |context| context.with32(0x78, 7 << 16 | 2 << 13));
    assert_eq!(a.run(SEND, &[]), Err(0x16));
    assert_eq!(b.card().counters().rnr_naks_sent, 3);
}

#[test]
fn a_silent_peer_fails_the_oldest_request_and_flushes_the_rest() {
    let (mut a, b, cable) = End::connected(RC);
    a.set_faults(cable, Faults::none().loss(1.0));
    a.receive_at(0, 1);
    a.place(&a.wqe(WRITE, 0, &[b.exposed(0)]));
    a.submit(&a.wqe(WRITE, 0, &[b.exposed(0)]));
    a.wait(8 * MOMENT);
    assert_eq!(a.poll(), None, "eight waits of 1.05 ms have not passed");
    assert_eq!(a.outcomes(), [Err(0x15), Err(0x05), Err(0x05)]);
    assert_eq!(a.fabric().traffic(cable, Direction::Forward).frames, 2 * 8);
}

#[test]
fn requests_posted_after_the_error_are_flushed_too() {
    let mut end = End::looped();
    end.order(Opcode::TO_ERR_QP, QP).unwrap();
    end.wait(5000 * MOMENT);
    end.receive_at(0, 1);
    assert_eq!(end.outcomes(), [Err(0x05)]);
    assert_eq!(end.run(SEND, &[]), Err(0x05));
}

#[test]
fn a_message_too_long_for_its_receive_fails_both_ends() {
    let (mut a, mut b, _) = End::connected(RC);
    b.receive_at(0, 10);
    assert_eq!(a.run(SEND, &[a.local(0, 11)]), Err(0x12));
    assert_eq!((b.outcomes(), b.state()), (vec![Err(0x01)], 6));
}

#[test]
fn data_before_ready_to_send_establishes_the_connection() {
    let (mut a, mut b, _) = End::pair();
    let contexts = (a.qp_context(RC, 2), b.qp_context(RC, 1));
    a.start(&contexts.0).unwrap();
    b.modify(Opcode::RST2INIT_QP, &contexts.1).unwrap();
    b.modify(Opcode::INIT2RTR_QP, &contexts.1).unwrap();
    for _ in 0..2 {
        assert_eq!(a.run(WRITE, &[b.exposed(0), inline(b"x")]), Ok(()));
    }
    assert_eq!(b.event_types(), [0x02]);
}

#[test]
fn an_optional_field_changes_only_under_its_bit() {
    let mut end = End::looped();
    end.modify(Opcode::RTS2RTS_QP, &Bytes::zeroed(256)).unwrap();
    assert_eq!(end.run(WRITE, &[end.exposed(0), inline(b"x")]), Ok(()));
    end.modify(Opcode::RTS2RTS_QP, &Bytes::zeroed(256).with32(0, 1 << 3))
        .unwrap();
    end.request(WRITE, &[end.exposed(0), inline(b"x")]);
    assert!(end.only().is_err());
    assert_eq!(end.event_types(), [0x10]);
}

#[test]
fn a_drained_queue_holds_new_requests_back() {
    let mut end = End::looped();
    end.order(Opcode::RTS2SQD_QP, 1 << 31 | QP).unwrap();
    end.request(WRITE, &[end.exposed(0)]);
    assert_eq!((end.outcomes(), end.event_types()), (vec![], vec![0x03]));
    end.modify(Opcode::SQD2RTS_QP, &Bytes::zeroed(256)).unwrap();
    assert_eq!(end.outcomes(), [Ok(())]);
}

#[test]
fn an_srq_follows_its_list_and_warns_once_below_its_limit() {
    let (mut a, mut b, _) = End::pair();
    b.make_srq(SRQ);
    let contexts = (
        a.qp_context(RC, 2),
        b.qp_context(RC, 1).with32(0xb4, 1 << 24 | SRQ),
    );
    a.start(&contexts.0).unwrap();
    b.start(&contexts.1).unwrap();
    (0..4).for_each(|offset| b.post_shared(offset, 1));
    b.command(Opcode::ARM_SRQ, 0, SRQ, 2).unwrap();
    for (byte, index, events) in [
        (1, 0, vec![]),
        (2, 3, vec![]),
        (3, 6, vec![0x14]),
        (4, 1, vec![]),
    ] {
        assert_eq!(a.run(SEND, &[inline(&[byte])]), Ok(()));
        assert_eq!(
            (b.only().unwrap().get(24, 2), b.event_types()),
            (index, events)
        );
    }
    assert_eq!(b.contents(0, 4), [1, 2, 3, 4]);
    b.order(Opcode::TO_ERR_QP, QP).unwrap();
    assert_eq!(b.event_types(), [0x13]);
}

#[test]
fn xrc_delivers_only_to_an_srq_of_its_domain() {
    for (domain, outcome) in [(5, Ok(())), (6, Err(0x12))] {
        let (mut a, mut b, _) = End::connected_with(XRC, |context| context.with32(0xa0, domain));
        b.make_srq(SRQ);
        b.post_shared(0, 8);
        a.submit(&a.wqe(SEND, SRQ << 8 | SIGNAL, &[inline(b"xrc")]));
        assert_eq!(a.outcomes(), [outcome]);
        assert_eq!(
            b.poll().map(|cqe| cqe.unwrap().get(9, 3)),
            outcome.ok().map(|()| SRQ.into())
        );
    }
}

#[test]
fn a_write_of_no_bytes_checks_no_key_and_completes_nothing_at_the_responder() {
    let (mut a, mut b, _) = End::connected(RC);
    b.receive_at(0, 100);
    assert_eq!(a.run(WRITE, &[remote(u64::MAX, 0xbad)]), Ok(()));
    assert_eq!((b.outcomes(), b.event_types()), (vec![], vec![]));
}

#[test]
fn two_limited_members_of_a_partition_cannot_talk() {
    const RETRIES_EXCEEDED: u8 = 0x15;
    for (keys, outcome) in [
        ([0x0001, 0x8001], Ok(())),
        ([0x0001, 0x0001], Err(RETRIES_EXCEEDED)),
        ([0x8001, 0x8002], Err(RETRIES_EXCEEDED)),
    ] {
        let (mut a, mut b, _) = End::connected_with(RC, |context| context.with8(0x23, 1));
        for (end, key) in [&mut a, &mut b].into_iter().zip(keys) {
            let table = Bytes::zeroed(64).with16(0, 0xffff).with16(2, key);
            end.ask(&Rig::smp(0x16, 0, Some(&table))).unwrap();
        }
        assert_eq!(a.run(WRITE, &[b.exposed(0), a.local(0, 8)]), outcome);
    }
}

#[test]
fn with_an_lmc_a_connection_uses_the_lids_of_its_path() {
    const RETRIES_EXCEEDED: u8 = 0x15;
    for (path_bits, outcome) in [(3, Ok(())), (0, Err(RETRIES_EXCEEDED))] {
        let (mut a, mut b, _) = End::pair();
        for (end, base, bits, peer) in [(&mut a, 4, 1, 11), (&mut b, 8, path_bits, 5)] {
            end.edit_port(|info| info.with16(16, base).with8(34, 2))
                .unwrap();
            let context = end.qp_context(RC, peer).with8(0x25, bits);
            end.start(&context).unwrap();
        }
        assert_eq!(a.run(WRITE, &[b.exposed(0), a.local(0, 8)]), outcome);
    }
}

#[test]
fn a_query_that_shows_an_idle_send_queue_frees_its_slots() {
    let mut end = End::looped();
    for _ in 0..2 * SEND_SLOTS {
        end.submit(&end.wqe(WRITE, 0, &[end.exposed(0)]));
        end.wait(MOMENT);
        let context = end.query(Opcode::QUERY_QP, QP).unwrap();
        assert_eq!(context.get(0xbe, 2), u64::from(end.sent));
    }
    assert_eq!(end.outcomes(), []);
}

#[test]
fn what_a_query_shows_during_an_rnr_wait_is_a_guess() {
    const FIRST_PSN: u64 = 0xff_fff0;
    for (psn, counter) in [(false, false), (true, false), (false, true)] {
        let mut model = Model::new(CardType::ConnectX3, 1);
        model.unknowns.retry_rewinds_psn = psn;
        model.unknowns.retry_rewinds_wqe_counter = counter;
        let (mut a, mut b, _) = End::pair_of(&model);
        for (end, peer) in [(&mut a, 2), (&mut b, 1)] {
            let longest_wait = end.qp_context(RC, peer).with8(0x9c, 0);
            end.start(&longest_wait).unwrap();
        }
        a.request(SEND, &[]);
        a.wait(MOMENT);
        let context = a.query(Opcode::QUERY_QP, QP).unwrap();
        assert_eq!(
            [
                context.get(0x91, 3),
                context.get(0x81, 3),
                context.get(0xbe, 2)
            ],
            [
                FIRST_PSN - 1,
                FIRST_PSN + u64::from(!psn),
                u64::from(!counter)
            ]
        );
    }
}
