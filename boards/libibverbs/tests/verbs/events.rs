//! Completion channels and asynchronous events.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use crate::rig::*;

unsafe fn next_event(rig: &Rig) -> (usize, u32) {
    assert!(is_readable((*rig.context).async_fd, PATIENCE));
    let mut event = ibv_async_event::default();
    assert_eq!(ibv_get_async_event(rig.context, &mut event), 0);
    ibv_ack_async_event(&mut event);
    (event.element as usize, event.event_type)
}

/// A channel, and a CQ whose event is on it.
unsafe fn raised(rig: &Rig) -> (*mut ibv_comp_channel, *mut ibv_cq) {
    let channel = made(ibv_create_comp_channel(rig.context));
    let cq = made(ibv_create_cq(rig.context, 8, 77 as _, channel, 0));
    let [a, b] = rig.pair(ibv_qp_init_attr {
        recv_cq: cq,
        ..rig.sizes(IBV_QPT_RC)
    });
    assert_eq!(
        [
            ibv_req_notify_cq(cq, 1),
            receive(b, 1, rig.sge(0, 8)),
            receive(b, 2, rig.sge(0, 8))
        ],
        [0; 3]
    );
    rig.run(a, request(0, IBV_WR_SEND), &[]);
    assert!(
        !is_readable((*channel).fd, Duration::from_millis(20)),
        "it was not solicited"
    );
    let send_flags = IBV_SEND_SIGNALED | IBV_SEND_SOLICITED;
    rig.run(
        a,
        ibv_send_wr {
            send_flags,
            ..request(0, IBV_WR_SEND)
        },
        &[],
    );
    assert!(is_readable((*channel).fd, PATIENCE));
    assert_eq!([a, b].map(|qp| ibv_destroy_qp(qp)), [0; 2]);
    (channel, cq)
}

#[test]
fn a_cq_is_destroyed_only_once_its_event_has_been_acknowledged() {
    unsafe {
        let rig = Rig::new();
        let ((channel, cq), mut event) = (raised(&rig), (null_mut(), null_mut()));
        assert_eq!(ibv_get_cq_event(channel, &mut event.0, &mut event.1), 0);
        assert_eq!(event, (cq, 77 as _));
        let (cq, is_acknowledged) = (cq as usize, AtomicBool::new(false));
        thread::scope(|scope| {
            scope.spawn(|| {
                assert_eq!(
                    (ibv_destroy_cq(cq as _), is_acknowledged.load(SeqCst)),
                    (0, true)
                )
            });
            thread::sleep(Duration::from_millis(30));
            is_acknowledged.store(true, SeqCst);
            ibv_ack_cq_events(cq as _, 1);
        });
    }
}

#[test]
fn an_event_that_nobody_took_goes_with_its_cq() {
    unsafe {
        let rig = Rig::new();
        let (channel, cq) = raised(&rig);
        assert_eq!(ibv_destroy_cq(cq), 0);
        libc::fcntl((*channel).fd, libc::F_SETFL, libc::O_NONBLOCK);
        assert_eq!(
            (
                ibv_get_cq_event(channel, &mut null_mut(), &mut null_mut()),
                errno()
            ),
            (-1, EAGAIN)
        );
    }
}

#[test]
fn a_shared_queue_reports_its_limit_and_its_queue_pair_its_last_receive() {
    unsafe {
        let rig = Rig::new();
        let mut attr = ibv_srq_attr {
            max_wr: 2,
            max_sge: 1,
            srq_limit: 2,
        };
        let srq = made(ibv_create_srq(
            rig.pd,
            &mut ibv_srq_init_attr {
                attr,
                ..Default::default()
            },
        ));
        let [a, b] = rig.pair(ibv_qp_init_attr {
            srq,
            ..rig.sizes(IBV_QPT_RC)
        });
        let offer =
            |id| ibv_post_srq_recv(srq, &mut receipt(id, &mut rig.sge(0, 8)), &mut null_mut());
        assert_eq!([1, 2, 3].map(offer), [0, 0, ENOMEM]);
        assert_eq!(receive(b, 1, rig.sge(0, 8)), EINVAL);
        assert_eq!(
            [IBV_SRQ_MAX_WR, IBV_SRQ_LIMIT].map(|mask| ibv_modify_srq(srq, &mut attr, mask)),
            [EINVAL, 0]
        );
        assert_eq!(rig.deliver(a, request(0, IBV_WR_SEND), &[]).wr_id, 1);
        assert_eq!(
            next_event(&rig),
            (srq as usize, IBV_EVENT_SRQ_LIMIT_REACHED)
        );
        assert_eq!((ibv_query_srq(srq, &mut attr), attr.srq_limit), (0, 0));
        assert_eq!(enter(b, IBV_QPS_ERR), 0);
        assert_eq!(
            next_event(&rig),
            (b as usize, IBV_EVENT_QP_LAST_WQE_REACHED)
        );
    }
}

#[test]
fn a_bad_key_fails_both_ends() {
    unsafe {
        let rig = Rig::new();
        let [a, b] = rig.pair(rig.sizes(IBV_QPT_RC));
        let wc = rig.run(
            a,
            rdma(IBV_WR_RDMA_READ, 0, (*rig.mr).rkey),
            &[rig.sge(0, 8)],
        );
        assert_eq!((wc.status, wc.qp_num), (IBV_WC_REM_ACCESS_ERR, (*a).qp_num));
        assert_eq!(next_event(&rig), (b as usize, IBV_EVENT_QP_ACCESS_ERR));
        assert_eq!([a, b].map(|qp| query(qp).qp_state), [IBV_QPS_ERR; 2]);
        assert_eq!(
            rig.run(a, request(0, IBV_WR_SEND), &[]).status,
            IBV_WC_WR_FLUSH_ERR
        );
    }
}

#[test]
fn arming_before_polling_gives_one_event_for_each_completion_and_no_more() {
    unsafe {
        let rig = Rig::new();
        let channel = made(ibv_create_comp_channel(rig.context));
        let cq = made(ibv_create_cq(rig.context, 8, null_mut(), channel, 0));
        let [a, b] = rig.pair(ibv_qp_init_attr {
            recv_cq: cq,
            ..rig.sizes(IBV_QPT_RC)
        });
        assert_eq!(ibv_req_notify_cq(cq, 0), 0);
        for id in 0..3 {
            assert_eq!(receive(b, id, rig.sge(0, 8)), 0);
            rig.run(a, request(0, IBV_WR_SEND), &[]);
        }
        for id in 0..3 {
            assert!(is_readable((*channel).fd, PATIENCE));
            assert_eq!(
                ibv_get_cq_event(channel, &mut null_mut(), &mut null_mut()),
                0
            );
            ibv_ack_cq_events(cq, 1);
            assert_eq!((ibv_req_notify_cq(cq, 0), next(cq).wr_id), (0, id));
            // The rest are then no longer in the ring.
            assert!(id != 0 || ibv_resize_cq(cq, 500) == 0);
        }
        assert!(!is_readable((*channel).fd, Duration::from_millis(50)));
    }
}
