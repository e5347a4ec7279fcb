//! Arming, moderating and resizing CQs.

use bareverbs_sim::{Opcode, Status};

use crate::rig::*;
use crate::verbs::*;

const COMPLETION_EVENT: u8 = 0;
const NOTHING: [u8; 0] = [];

fn complete(end: &mut End, count: usize) {
    (0..count).for_each(|_| end.request(WRITE, &[end.exposed(0)]));
    end.wait(MOMENT);
}

#[test]
fn an_armed_cq_fires_once_and_at_once_if_it_has_unread_entries() {
    let mut end = End::looped();
    end.arm(1, false);
    assert_eq!(end.event_types(), NOTHING);
    complete(&mut end, 2);
    assert_eq!(end.event_types(), [COMPLETION_EVENT]);
    end.arm(1, false);
    assert_eq!(
        end.event_types(),
        NOTHING,
        "the sequence number is that of the event already raised"
    );
    end.arm(2, false);
    assert_eq!(end.event_types(), [COMPLETION_EVENT]);
}

#[test]
fn a_cq_armed_for_solicited_completions_ignores_others() {
    let mut end = End::looped();
    end.arm(1, true);
    for (flags, events) in [(0, vec![]), (SOLICIT, vec![COMPLETION_EVENT])] {
        end.post_receive(&[]);
        end.submit(&end.wqe(SEND, flags, &[]));
        assert_eq!((end.outcomes(), end.event_types()), (vec![Ok(())], events));
    }
}

#[test]
fn moderation_holds_the_event_until_its_count_or_its_period() {
    let mut end = End::looped();
    end.give(
        Opcode::MODIFY_CQ,
        1,
        CQ,
        &Bytes::zeroed(64).with16(16, 5000).with16(18, 3),
    )
    .unwrap();
    for sequence in [1, 2] {
        end.arm(sequence, false);
        complete(&mut end, 2);
        assert_eq!(end.event_types(), NOTHING);
        if sequence == 1 {
            complete(&mut end, 1)
        } else {
            end.wait(5 * MOMENT)
        }
        assert_eq!(end.event_types(), [COMPLETION_EVENT]);
        end.completions();
    }
}

#[test]
fn a_resize_marks_the_old_ring_and_goes_on_in_the_new() {
    let mut end = End::looped();
    complete(&mut end, 5);
    let old_ring = end.cq_ring;
    (end.cq_ring, end.cq_entries) = (end.allocate(2 * PAGE), 4);
    let context = end.cq_context();
    assert_eq!(
        end.give(Opcode::MODIFY_CQ, 0, CQ, &context),
        Err(Status::BAD_SIZE)
    );

    end.poke(end.records, &5_u32.to_be_bytes());
    end.give(Opcode::MODIFY_CQ, 0, CQ, &context).unwrap();
    assert_eq!(end.peek(old_ring + 5 * 32, 32).get(31, 1), 0x16);
    end.polled = 6;
    for _ in 0..9 {
        assert_eq!(end.run(WRITE, &[end.exposed(0)]), Ok(()));
    }
}
