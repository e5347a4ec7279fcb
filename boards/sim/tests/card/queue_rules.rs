//! Each rule of the queues, the keys and the transport, broken.

use bareverbs_sim::{Opcode, Status};

use crate::keys::{OTHER_KEY, fast_register, free_region};
use crate::rig::*;
use crate::verbs::*;

/// Runs `step` on a QP that is connected to itself, and lets the card act on it.
fn looped(step: impl FnOnce(&mut End)) -> Rig {
    let mut end = End::looped();
    step(&mut end);
    end.wait(MOMENT);
    end.rig
}

#[track_caller]
fn refused(status: Status, step: impl FnOnce(&mut End) -> Result<u64, Status>) -> Rig {
    looped(|end| assert_eq!(step(end), Err(status)))
}

/// Starts a QP from an edited context, and checks the outcome.
#[track_caller]
fn started(outcome: Result<u64, Status>, edit: impl FnOnce(&mut End, Bytes) -> Bytes) -> Rig {
    let (mut end, ..) = End::pair();
    let context = end.qp_context(RC, 2);
    let context = edit(&mut end, context);
    assert_eq!(end.start(&context), outcome);
    end.rig
}

fn bad_context(offset: usize, bytes: &[u8]) -> Rig {
    started(Err(Status::BAD_PARAMETER), |_, context| {
        context.with(offset, bytes)
    })
}

fn hangs(edit: impl FnOnce(Bytes) -> Bytes) -> Rig {
    looped(|end| {
        end.submit(&edit(end.wqe(
            WRITE,
            SIGNAL,
            &[end.exposed(0), end.local(0, 1)],
        )));
        assert_eq!(end.outcomes(), []);
    })
}

fn lost_mad(qp: u32, flags: u32, lid: u16, edit: impl FnOnce(Bytes) -> Bytes) -> Rig {
    let (mut a, mut b, _) = End::pair();
    a.start_special(qp);
    b.start_special(qp);
    b.receive_at(0, 296);
    a.send_mad(flags, lid, &edit(management_headers(2, qp)));
    assert_eq!((a.outcomes(), b.outcomes()), (vec![Ok(())], vec![]));
    a.rig
}

fn with_srq(step: impl FnOnce(&mut End)) -> Rig {
    let (mut end, ..) = End::pair();
    end.make_srq(SRQ);
    let context = end.qp_context(RC, 1).with32(0xb4, 1 << 24 | SRQ);
    end.start(&context).unwrap();
    step(&mut end);
    end.rig
}

breaches! {
    ContextState: fn skipping_a_qp_state() {
        refused(Status::BAD_QP_STATE, |end| end.modify(Opcode::INIT2RTR_QP, &Bytes::zeroed(256)))
    }
    ContextState: fn reusing_a_qp_slot_under_another_tag() {
        refused(Status::BAD_QP_STATE, |end| end.order(Opcode::RST2INIT_QP, 0x1_0000 | QP))
    }
    ContextState: fn creating_a_cq_twice() {
        refused(Status::BAD_RESOURCE_STATE, |end| end.give(Opcode::SW2HW_CQ, 0, CQ, &Bytes::zeroed(64)))
    }
    ContextState: fn destroying_a_key_that_was_never_made() {
        refused(Status::BAD_RESOURCE_STATE, |end| end.command(Opcode::HW2SW_MPT, 1, 0x105, 0))
    }
    ContextField: fn a_send_stride_under_64_bytes() { bad_context(0x12, &[6 << 3 | 1]) }
    ContextField: fn a_queue_on_an_eq_doorbell_page() { bad_context(0x17, &[127]) }
    ContextField: fn a_qp_in_a_reserved_pd() { bad_context(0x0f, &[1]) }
    ContextField: fn a_qp_in_a_pd_beyond_the_cards() {
        bad_context(0x0d, &[2])
    }
    ContextField: fn a_qp_whose_cq_does_not_exist() { bad_context(0x87, &[0x81]) }
    ContextField: fn a_qp_with_no_mtu() { bad_context(0x10, &[30]) }
    ContextField: fn a_qp_on_a_port_that_does_not_exist() { bad_context(0x40, &[0xc3]) }
    ContextField: fn more_responder_resources_than_icm_holds() { bad_context(0x99, &[5 << 5]) }
    ContextField: fn a_qp_on_an_srq_that_reports_credits() {
        started(Err(Status::BAD_PARAMETER), |end, context| {
            end.make_srq(SRQ);
            context.with32(0x98, 0).with32(0xb4, 1 << 24 | SRQ)
        })
    }
    ContextField: fn misaligned_special_qps() {
        refused(Status::BAD_PARAMETER, |end| end.order(Opcode::CONF_SPECIAL_QP, 0x44))
    }
    QueueInUse: fn destroying_a_cq_before_its_qp() {
        refused(Status::RESOURCE_BUSY, |end| end.command(Opcode::HW2SW_CQ, 1, CQ, 0))
    }
    QueueInUse: fn destroying_an_srq_before_its_qp() {
        with_srq(|end| assert_eq!(end.command(Opcode::HW2SW_SRQ, 1, SRQ, 0), Err(Status::RESOURCE_BUSY)))
    }
    KeyIndex: fn putting_the_key_where_its_index_belongs() {
        refused(Status::BAD_INDEX, |end| {
            let entry = end.region(OTHER_KEY, EVERY_RIGHT, PAGE);
            end.give(Opcode::SW2HW_MPT, 0, 0x101, &entry)
        })
    }
    MttEntry: fn an_mtt_index_where_a_byte_offset_belongs() { bad_context(0xd6, &[0, 72]) }
    MttEntry: fn a_page_that_is_not_present() {
        looped(|end| {
            let entry = end.region(0x101, EVERY_RIGHT, PAGE).with64(24, 2 * PAGE);
            end.give(Opcode::SW2HW_MPT, 0, 0x101, &entry).unwrap();
            assert_eq!(end.run(SEND, &[data(end.memory + PAGE, 1, OTHER_KEY)]), Err(0x04));
        })
    }
    FastRegisterList: fn a_misaligned_page_list() {
        looped(|end| {
            free_region(end);
            end.submit(&end.wqe(FAST_REGISTER, STRONG_ORDER, &[fast_register(end.memory + 8)]));
            assert_eq!(end.outcomes(), [Err(0x06)]);
        })
    }
    StrongOrdering: fn invalidating_without_the_ordering_bit() {
        looped(|end| end.request(INVALIDATE, &[Bytes::zeroed(32).with32(8, KEY).0]))
    }
    SendRingUnprepared: fn a_clear_owner_bit() {
        started(Ok(0), |end, context| {
            end.poke(end.rings + 9 * SEND_STRIDE, &[0]);
            context
        })
    }
    SendRingUnprepared: fn a_missing_stamp() {
        started(Ok(0), |end, context| {
            end.poke(end.rings + 9 * SEND_STRIDE + 64, &[0]);
            context
        })
    }
    SendHeadroom: fn posting_one_request_into_the_headroom() {
        looped(|end| {
            (0..SEND_SLOTS - 17).for_each(|_| end.submit(&end.wqe(WRITE, 0, &[end.exposed(0)])));
            end.wait(MOMENT);
            assert_eq!(end.card().violations(), []);
            end.request(WRITE, &[end.exposed(0)]);
        })
    }
    MalformedWqe: fn a_size_of_zero() { hangs(|wqe| wqe.with8(7, 0)) }
    MalformedWqe: fn a_size_that_leaves_out_the_remote_address() { hangs(|wqe| wqe.with8(7, 1)) }
    MalformedWqe: fn a_size_that_takes_in_a_stamp() { hangs(|wqe| wqe.with8(7, 5)) }
    MalformedWqe: fn sending_from_an_xrc_target_with_linuxs_short_stride() {
        let (mut a, ..) = End::connected_with(XRC, |context| context.with8(0x12, 6 << 3 | 1));
        a.request(SEND, &[]);
        assert_eq!(a.outcomes(), []);
        a.rig
    }
    InlineCrossesChunk: fn one_inline_segment_of_45_bytes() {
        looped(|end| end.request(SEND, &[inline(&[0; 45])]))
    }
    EmptySegment: fn a_send_segment_of_no_bytes() {
        looped(|end| assert_eq!(end.run(SEND, &[end.local(0, 0)]), Err(0x01)))
    }
    EmptySegment: fn a_receive_segment_of_no_bytes() {
        looped(|end| {
            end.receive_at(0, 0);
            end.request(SEND, &[]);
        })
    }
    UnusableAddress: fn a_path_from_an_empty_gid_entry() {
        started(Ok(0), |_, context| context.with8(0x25, 0x80).with8(0x29, 100))
    }
    UnusableAddress: fn an_ethernet_path_on_an_infiniband_port() {
        started(Ok(0), |_, context| context.with8(0x28, 1))
    }
    StaticRate: fn a_path_at_a_rate_that_the_card_lacks() {
        started(Ok(0), |_, context| context.with8(0x2a, 12))
    }
    SoftwareHeaders: fn qp0_without_the_vl15_flag() { lost_mad(0, 0, 2, |headers| headers) }
    SoftwareHeaders: fn a_control_segment_with_another_lid() { lost_mad(1, 0, 3, |headers| headers) }
    SoftwareHeaders: fn a_length_that_leaves_out_the_icrc() {
        lost_mad(1, 0, 2, |headers| headers.with16(4, 71))
    }
    DoorbellTarget: fn ringing_another_uar() {
        looped(|end| end.write_uar((UAR + 1) * PAGE + 0x14, &(QP << 8).to_be_bytes()))
    }
    DoorbellTarget: fn ringing_in_the_wrong_byte_order() {
        looped(|end| end.write_uar(UAR * PAGE + 0x14, &(QP << 8).to_le_bytes()))
    }
    DoorbellRecord: fn a_cq_record_aligned_to_4_bytes() {
        looped(|end| {
            let context = end.cq_context().with64(56, end.records + 20);
            end.give(Opcode::SW2HW_CQ, 0, CQ + 1, &context).unwrap();
        })
    }
    DoorbellRecord: fn announcing_more_receives_than_fit() {
        looped(|end| {
            end.poke(end.records + 8, &65_u32.to_be_bytes());
            end.request(SEND, &[]);
        })
    }
    BlueFlameBurst: fn a_burst_that_differs_from_the_ring() {
        looped(|end| end.blueflame(end.wqe(SEND, 0, &[inline(b"ring")]), |burst| burst.with8(20, 0)))
    }
    BlueFlameBurst: fn a_burst_that_stops_at_the_end_of_its_wqe() {
        looped(|end| (0..2).for_each(|_| end.blueflame(end.wqe(SEND, 0, &[]), |burst| Bytes(burst.0[..16].to_vec()))))
    }
    CqOverrun: fn filling_the_spare_entry() {
        looped(|end| {
            for _ in 0..CQ_ENTRIES {
                assert_eq!(end.card().violations(), []);
                end.request(WRITE, &[end.exposed(0)]);
                end.wait(MOMENT);
            }
            assert_eq!(end.event_types(), [0x04, 0x05]);
        })
    }
    CqArming: fn arming_first_with_sequence_number_0() { looped(|end| end.arm(0, false)) }
    CqArming: fn writing_the_index_word_first() {
        looped(|end| end.write_uar(UAR * PAGE + 0x24, &[0; 4]))
    }
    SrqList: fn posting_the_spare_srq_entry() {
        with_srq(|end| {
            (0..8).for_each(|offset| end.post_shared(offset, 1));
            assert!(end.run(SEND, &[]).is_err());
            assert!(end.event_types().contains(&0x12));
        })
    }
}
