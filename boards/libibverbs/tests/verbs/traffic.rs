//! Each kind of request, on each kind of queue pair.

use std::thread;

use crate::rig::*;

#[test]
fn a_send_brings_its_bytes_and_immediate_data() {
    for kind in [IBV_QPT_RC, IBV_QPT_UC] {
        unsafe {
            let rig = Rig::new();
            let [a, b] = rig.pair(rig.sizes(kind));
            assert_eq!(receive(b, 7, rig.sge(1000, 64)), 0);
            let wr = ibv_send_wr {
                imm_data: 0x0102_0304,
                ..request(5, IBV_WR_SEND_WITH_IMM)
            };
            let wc = rig.deliver(
                a,
                wr,
                &[rig.store(0, b"hel"), rig.sge(0, 0), rig.store(100, b"lo")],
            );
            assert_eq!(
                (wc.wr_id, wc.opcode, wc.byte_len, wc.qp_num),
                (7, IBV_WC_RECV, 5, (*b).qp_num)
            );
            assert_eq!(
                (wc.wc_flags & IBV_WC_WITH_IMM, wc.imm_data),
                (IBV_WC_WITH_IMM, 0x0102_0304)
            );
            assert_eq!(&rig.load(1000), b"hello");
        }
    }
}

#[test]
fn inline_data_is_gathered_from_unregistered_memory_up_to_the_limit() {
    unsafe {
        let rig = Rig::new();
        let [a, b] = rig.pair(rig.sizes(IBV_QPT_RC));
        let bytes: [u8; 2000] = std::array::from_fn(|index| index as u8);
        let part = |at: usize, length| ibv_sge {
            addr: bytes[at..].as_ptr() as u64,
            length,
            lkey: 0,
        };
        let wr = ibv_send_wr {
            send_flags: IBV_SEND_SIGNALED | IBV_SEND_INLINE,
            ..request(1, IBV_WR_SEND)
        };
        let most = query(a).cap.max_inline_data;
        for list in [&[part(0, most)][..], &[part(0, 30), part(30, most - 30)]] {
            assert_eq!(receive(b, 2, rig.store(0, &[0; 1024])), 0);
            assert_eq!(rig.deliver(a, wr, list).byte_len, most);
            assert_eq!(rig.load::<100>(0), bytes[..100]);
        }
        assert_eq!(post(a, wr, &[part(0, 1000)]), ENOMEM);
        assert_eq!(post(a, wr, &[part(0, 1000), part(0, 1000)]), ENOMEM);
    }
}

#[test]
fn writes_reads_and_atomics_reach_the_peers_memory() {
    unsafe {
        let rig = Rig::new();
        let [a, _] = rig.pair(rig.sizes(IBV_QPT_RC));
        let (remote_addr, rkey) = (rig.sge(4096, 0).addr.next_multiple_of(8), (*rig.mr).rkey);
        let word = rig.store(0, &40u64.to_ne_bytes());
        assert_eq!(
            rig.run(a, rdma(IBV_WR_RDMA_WRITE, remote_addr, rkey), &[word])
                .opcode,
            IBV_WC_RDMA_WRITE
        );
        let atomic = |opcode, compare_add, swap| {
            let atomic = Atomic {
                remote_addr,
                compare_add,
                swap,
                rkey,
            };
            ibv_send_wr {
                wr: Remote { atomic },
                ..request(0, opcode)
            }
        };
        for (wr, opcode, before) in [
            (
                atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 2, 0),
                IBV_WC_FETCH_ADD,
                40,
            ),
            (
                atomic(IBV_WR_ATOMIC_CMP_AND_SWP, 42, 99),
                IBV_WC_COMP_SWAP,
                42,
            ),
            (
                rdma(IBV_WR_RDMA_READ, remote_addr, rkey),
                IBV_WC_RDMA_READ,
                99,
            ),
        ] {
            let wc = rig.run(a, wr, &[word]);
            assert_eq!(
                (wc.status, wc.opcode, wc.byte_len),
                (IBV_WC_SUCCESS, opcode, 8)
            );
            assert_eq!(u64::from_ne_bytes(rig.load(0)), before);
        }
    }
}

#[test]
fn a_datagram_is_answered_through_its_completion() {
    unsafe {
        let rig = Rig::new();
        let [a, b] = rig.pair(rig.sizes(IBV_QPT_UD));
        let to = |ah, remote_qpn| {
            let ud = Ud {
                ah: made(ah),
                remote_qpn,
                remote_qkey: QKEY,
            };
            ibv_send_wr {
                wr: Remote { ud },
                ..request(1, IBV_WR_SEND)
            }
        };
        assert_eq!(
            [
                receive(b, 2, rig.sge(1024, 100)),
                receive(a, 3, rig.sge(2048, 100))
            ],
            [0; 2]
        );
        let there = to(ibv_create_ah(rig.pd, &mut rig.address()), (*b).qp_num);
        let mut wc = rig.deliver(a, there, &[rig.store(0, b"ping")]);
        assert_eq!(
            (wc.byte_len, wc.src_qp, wc.wc_flags),
            (44, (*a).qp_num, IBV_WC_GRH)
        );
        let back = ibv_create_ah_from_wc(rig.pd, &mut wc, rig.memory.byte_add(1024).cast(), 1);
        assert_eq!(
            rig.deliver(b, to(back, wc.src_qp), &[rig.store(0, b"pong")])
                .wr_id,
            3
        );
        assert_eq!([&rig.load(1064), &rig.load(2088)], [b"ping", b"pong"]);
        assert_eq!(post(a, to(back, 0), &[rig.sge(0, 1); 4]), ENOMEM);
        assert_eq!(
            post(a, request(1, IBV_WR_SEND), &[]),
            EINVAL,
            "it has no address handle"
        );
    }
}

#[test]
fn a_group_reaches_its_members_and_keeps_them_busy() {
    unsafe {
        let rig = Rig::new();
        let [a, b] = rig.pair(rig.sizes(IBV_QPT_UD));
        let mut way = rig.address();
        way.grh.dgid.raw = "ff12:401b:ffff::7"
            .parse::<std::net::Ipv6Addr>()
            .unwrap()
            .octets();
        if way.dlid == 0 {
            way.grh.dgid.raw = std::net::Ipv4Addr::new(239, 1, 2, 3)
                .to_ipv6_mapped()
                .octets();
        }
        way.dlid = 0xc123;
        assert_eq!(ibv_attach_mcast(b, &way.grh.dgid, way.dlid), 0);
        assert_eq!(receive(b, 2, rig.sge(1024, 100)), 0);
        let ud = Ud {
            ah: made(ibv_create_ah(rig.pd, &mut way)),
            remote_qpn: 0xff_ffff,
            remote_qkey: QKEY,
        };
        let wr = ibv_send_wr {
            wr: Remote { ud },
            ..request(1, IBV_WR_SEND)
        };
        assert_eq!(
            rig.deliver(a, wr, &[rig.store(0, b"all")]).qp_num,
            (*b).qp_num
        );

        let ibv_qp_init_attr {
            send_cq,
            recv_cq,
            cap,
            qp_type,
            ..
        } = rig.sizes(IBV_QPT_UD);
        let (comp_mask, create_flags) = (
            IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS,
            IBV_QP_CREATE_BLOCK_SELF_MCAST_LB,
        );
        let mut attr = ibv_qp_init_attr_ex {
            send_cq,
            recv_cq,
            cap,
            qp_type,
            comp_mask,
            create_flags,
            pd: rig.pd,
            ..Default::default()
        };
        let deaf = made(ibv_create_qp_ex(rig.context, &mut attr));
        rig.connect(deaf, deaf);
        assert_eq!(
            [
                ibv_attach_mcast(deaf, &way.grh.dgid, way.dlid),
                receive(deaf, 3, rig.sge(2048, 100)),
                receive(b, 4, rig.sge(1024, 100))
            ],
            [0; 3]
        );
        assert_eq!(rig.deliver(deaf, wr, &[]).wr_id, 4);
        assert_eq!(
            rig.deliver(a, wr, &[]).wr_id,
            3,
            "it hears others, and has not heard itself"
        );

        assert_eq!(ibv_destroy_qp(b), EBUSY);
        assert_eq!(
            [(); 2].map(|()| ibv_detach_mcast(b, &way.grh.dgid, way.dlid)),
            [0, EINVAL]
        );
        assert_eq!(ibv_destroy_qp(b), 0);
    }
}

#[test]
fn xrc_delivers_to_the_queue_that_a_request_names_while_any_opening_lasts() {
    unsafe {
        let rig = Rig::new();
        let xrcd = made(ibv_open_xrcd(
            rig.context,
            &mut ibv_xrcd_init_attr {
                comp_mask: 3,
                fd: -1,
                oflags: libc::O_CREAT,
            },
        ));
        let mut shared = ibv_srq_init_attr_ex {
            comp_mask: 15,
            srq_type: IBV_SRQT_XRC,
            pd: rig.pd,
            xrcd,
            cq: rig.cq,
            ..Default::default()
        };
        let (srq, mut wr) = (
            made(ibv_create_srq_ex(rig.context, &mut shared)),
            request(1, IBV_WR_SEND),
        );
        assert_eq!(ibv_get_srq_num(srq, &mut wr.qp_type), 0);
        let mut attr = ibv_qp_init_attr_ex {
            qp_type: IBV_QPT_XRC_RECV,
            comp_mask: IBV_QP_INIT_ATTR_XRCD,
            xrcd,
            ..Default::default()
        };
        let target = made(ibv_create_qp_ex(rig.context, &mut attr));
        let initiator = made(ibv_create_qp(rig.pd, &mut rig.sizes(IBV_QPT_XRC_SEND)));
        rig.connect(initiator, target);
        rig.connect(target, initiator);
        let mut again = ibv_qp_open_attr {
            comp_mask: 11,
            qp_num: (*target).qp_num,
            xrcd,
            qp_type: IBV_QPT_XRC_RECV,
            ..Default::default()
        };
        let opened = made(ibv_open_qp(rig.context, &mut again));
        assert_eq!([ibv_destroy_qp(target), ibv_close_xrcd(xrcd)], [0, EBUSY]);

        assert_eq!(
            ibv_post_srq_recv(
                srq,
                &mut receipt(9, &mut rig.sge(1024, 100)),
                &mut null_mut()
            ),
            0
        );
        assert_eq!(rig.deliver(initiator, wr, &[rig.store(0, b"xrc")]).wr_id, 9);
        assert_eq!(
            [
                ibv_destroy_qp(opened),
                ibv_destroy_srq(srq),
                ibv_close_xrcd(xrcd)
            ],
            [0; 3]
        );
    }
}

#[test]
fn a_list_is_posted_up_to_the_request_that_is_refused() {
    unsafe {
        let rig = Rig::new();
        let [a, _] = rig.pair(rig.sizes(IBV_QPT_RC));
        let mut list = [rdma(IBV_WR_RDMA_WRITE, rig.sge(0, 0).addr, (*rig.mr).rkey); 20];
        let (first, mut bad) = (list.as_mut_ptr(), null_mut());
        for index in 0..19 {
            ((*first.add(index)).next, (*first.add(index)).wr_id) =
                (first.add(index + 1), index as u64);
        }
        assert_eq!(
            (ibv_post_send(a, first, &mut bad), bad),
            (ENOMEM, first.add(16))
        );
        assert!((0..16).all(|id| next(rig.cq).wr_id == id));
        assert_eq!(post(a, request(0, 77), &[]), EINVAL);
    }
}

#[test]
fn threads_share_a_queue_pair_and_a_completion_queue() {
    const EACH: u64 = 100;
    let rig = unsafe { &Rig::new() };
    let [qp, _] = unsafe { rig.pair(rig.sizes(IBV_QPT_RC)) }.map(|qp| qp as usize);
    let work = |first: u64| unsafe {
        let write = rdma(IBV_WR_RDMA_WRITE, rig.sge(8, 0).addr, (*rig.mr).rkey);
        let ids = (first..first + EACH).map(|wr_id| {
            rig.run(qp as _, ibv_send_wr { wr_id, ..write }, &[rig.sge(0, 8)])
                .wr_id
        });
        ids.collect::<Vec<_>>()
    };
    let mut seen = thread::scope(|scope| {
        let threads = [0, 1, 2, 3].map(|index| scope.spawn(move || work(index * EACH)));
        threads.map(|thread| thread.join().unwrap()).concat()
    });
    seen.sort_unstable();
    assert!(seen.into_iter().eq(0..4 * EACH));
}
