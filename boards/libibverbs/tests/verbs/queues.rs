//! Limits, states, and what becomes of completions.

use crate::rig::*;

#[test]
fn the_limits_that_the_device_reports_are_exact() {
    unsafe {
        let (rig, mut device) = (Rig::new(), ibv_device_attr::default());
        assert_eq!(ibv_query_device(rig.context, &mut device), 0);
        let (depth, segments) = (device.max_qp_wr as u32, device.max_sge as u32);
        for kind in [IBV_QPT_RC, IBV_QPT_UD] {
            let create = |depth, segments| {
                let mut attr = rig.sizes(kind);
                attr.cap = ibv_qp_cap {
                    max_send_wr: depth,
                    max_recv_wr: depth,
                    max_send_sge: segments,
                    max_recv_sge: segments,
                    max_inline_data: 0,
                };
                ibv_create_qp(rig.pd, &mut attr)
            };
            assert_eq!(
                [create(depth, 1), create(1, segments)].map(|qp| ibv_destroy_qp(made(qp))),
                [0; 2]
            );
            assert_eq!(
                [
                    refused(create(depth + 1, 1)),
                    refused(create(1, segments + 1))
                ],
                [EINVAL; 2]
            );
        }
        for (entries, vector) in [(0, 0), (-1, 0), (device.max_cqe + 1, 0), (1, 1)] {
            assert_eq!(
                refused(ibv_create_cq(
                    rig.context,
                    entries,
                    null_mut(),
                    null_mut(),
                    vector
                )),
                EINVAL
            );
        }
        assert_eq!(
            ibv_query_port(
                rig.context,
                device.phys_port_cnt + 1,
                &mut Default::default()
            ),
            EINVAL
        );
    }
}

#[test]
fn an_object_is_busy_while_another_uses_it() {
    unsafe {
        let rig = Rig::new();
        let channel = made(ibv_create_comp_channel(rig.context));
        let (pd, cq) = (
            made(ibv_alloc_pd(rig.context)),
            made(ibv_create_cq(rig.context, 1, null_mut(), channel, 0)),
        );
        let srq = made(ibv_create_srq(pd, &mut Default::default()));
        let qp = made(ibv_create_qp(
            pd,
            &mut ibv_qp_init_attr {
                recv_cq: cq,
                srq,
                ..rig.sizes(IBV_QPT_RC)
            },
        ));
        let destroy = || {
            [
                ibv_destroy_srq(srq),
                ibv_destroy_cq(cq),
                ibv_destroy_comp_channel(channel),
                ibv_dealloc_pd(pd),
            ]
        };
        assert_eq!(destroy(), [EBUSY; 4]);
        assert_eq!(ibv_destroy_qp(qp), 0);
        assert_eq!(destroy(), [0; 4]);
        assert_eq!(
            refused(ibv_create_qp(Rig::new().pd, &mut rig.sizes(IBV_QPT_RC))),
            EINVAL
        );
    }
}

#[test]
fn a_transition_needs_its_attributes_and_a_query_gives_them_back() {
    unsafe {
        let rig = Rig::new();
        let qp = made(ibv_create_qp(rig.pd, &mut rig.sizes(IBV_QPT_RC)));
        assert_eq!(
            [IBV_QPS_INIT, IBV_QPS_RTS, 9, IBV_QPS_RESET].map(|state| enter(qp, state)),
            [EINVAL, EINVAL, EINVAL, 0]
        );
        assert_eq!(post(qp, request(0, IBV_WR_SEND), &[]), EINVAL);
        rig.connect(qp, qp);
        let attr = query(qp);
        assert_eq!(
            (attr.qp_state, attr.dest_qp_num, attr.path_mtu, attr.timeout),
            (IBV_QPS_RTS, (*qp).qp_num, IBV_MTU_1024, 18)
        );
        assert_eq!(
            ibv_modify_qp(qp, &mut { attr }, IBV_QP_ALT_PATH),
            EOPNOTSUPP
        );
        assert_eq!(enter(qp, IBV_QPS_SQD), 0);
        eventually(|| (query(qp).sq_draining == 0).then_some(()));
        assert_eq!(
            ibv_modify_qp(qp, &mut { attr }, IBV_QP_PORT | IBV_QP_TIMEOUT),
            0
        );
        assert_eq!((enter(qp, IBV_QPS_RTS), (*qp).state), (0, IBV_QPS_RTS));
        assert_eq!(receive(qp, 1, rig.sge(0, 1)), 0);
        assert_eq!(rig.deliver(qp, request(0, IBV_WR_SEND), &[]).wr_id, 1);
    }
}

#[test]
fn a_reset_or_a_destruction_takes_only_its_own_completions_away() {
    unsafe {
        let rig = Rig::new();
        let ([a, b], [c, _]) = (
            rig.pair(rig.sizes(IBV_QPT_RC)),
            rig.pair(rig.sizes(IBV_QPT_RC)),
        );
        for (id, qp) in [(1, a), (2, b), (3, c), (4, b)] {
            assert_eq!(
                [receive(qp, id, rig.sge(0, 8)), enter(qp, IBV_QPS_ERR)],
                [0; 2]
            );
        }
        assert_eq!([enter(a, IBV_QPS_RESET), ibv_destroy_qp(c)], [0; 2]);
        assert_eq!(
            [next(rig.cq), next(rig.cq)].map(|wc| (wc.wr_id, wc.status)),
            [2, 4].map(|id| (id, IBV_WC_WR_FLUSH_ERR))
        );
        rig.connect(a, a);
        assert_eq!(receive(a, 5, rig.sge(0, 8)), 0);
        assert_eq!(rig.deliver(a, request(6, IBV_WR_SEND), &[]).wr_id, 5);
        assert_eq!(ibv_poll_cq(rig.cq, 1, &mut Default::default()), 0);
    }
}

#[test]
fn a_resize_keeps_what_is_waiting_and_an_extended_poll_reads_it() {
    unsafe {
        let rig = Rig::new();
        let mut attr = ibv_cq_init_attr_ex {
            cqe: 8,
            wc_flags: IBV_WC_STANDARD_FLAGS,
            ..Default::default()
        };
        let cq = made(ibv_create_cq_ex(rig.context, &mut attr));
        let [a, b] = rig.pair(ibv_qp_init_attr {
            recv_cq: cq.cast(),
            ..rig.sizes(IBV_QPT_RC)
        });
        for (id, entries) in [(1, 1000), (2, 5000), (3, 3)] {
            assert_eq!(receive(b, id, rig.sge(0, 8)), 0);
            assert_eq!(
                rig.run(a, request(0, IBV_WR_SEND), &[rig.sge(8, id as u32)])
                    .status,
                IBV_WC_SUCCESS
            );
            assert_eq!(ibv_resize_cq(cq.cast(), entries), 0);
            assert!((entries..2 * entries + 100).contains(&(*cq).cqe));
        }
        assert_eq!(ibv_resize_cq(cq.cast(), 2), EINVAL);
        let (mut errno, mut seen) = ((*cq).start_poll.unwrap()(cq, &mut 0), vec![]);
        while errno == 0 {
            seen.push(((*cq).wr_id, (*cq).read_byte_len.unwrap()(cq)));
            errno = (*cq).next_poll.unwrap()(cq);
        }
        (*cq).end_poll.unwrap()(cq);
        assert_eq!((errno, seen), (ENOENT, vec![(1, 1), (2, 2), (3, 3)]));
        assert_eq!(
            [(); 2].map(|()| (*cq).start_poll.unwrap()(cq, &mut 0)),
            [ENOENT; 2]
        );
    }
}

#[test]
fn what_went_with_its_context_can_still_be_destroyed() {
    unsafe {
        let rig = Rig::new();
        let (pd, cq, mr, [qp, _]) = (rig.pd, rig.cq, rig.mr, rig.pair(rig.sizes(IBV_QPT_RC)));
        drop(rig);
        assert_eq!(
            [
                ibv_destroy_qp(qp),
                ibv_dereg_mr(mr),
                ibv_destroy_cq(cq),
                ibv_dealloc_pd(pd)
            ],
            [0; 4]
        );
    }
}
