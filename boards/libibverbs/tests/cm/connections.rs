//! Making and ending connections.

use std::ptr::null_mut;

use crate::support::*;

#[test]
fn a_loopback_address_reaches_the_process_that_listens() {
    unsafe fn server() {
        unsafe {
            wait_for("resolved");
            let (channel, listener) = listener(RDMA_PS_TCP, "[::]:7000");
            post("listening");
            for host in ["127.0.0.1", "[::1]"] {
                let (request, data) = expect(channel, RDMA_CM_EVENT_CONNECT_REQUEST, 0);
                let (id, asked) = (request.id, request.param.conn);
                assert_eq!((request.listen_id, data.len()), (listener, 56));
                assert_eq!((asked.responder_resources, asked.initiator_depth), (4, 2));
                let [own, peer] = ends(id);
                assert_eq!(own.to_string(), format!("{host}:7000"));
                assert_eq!(data, padded(peer.to_string().as_bytes(), 56));
                let inbox = Inbox::of(id);
                fails(rdma_accept(id, &mut saying(&[1; 197])), EINVAL);
                ok(rdma_accept(id, &mut saying(b"welcome")));
                expect(channel, RDMA_CM_EVENT_ESTABLISHED, 0);
                assert_eq!(inbox.take().unwrap(), b"hello");
                expect(channel, RDMA_CM_EVENT_DISCONNECTED, 0);
                ok(rdma_disconnect(id));
                rdma_destroy_ep(id);
            }
        }
    }
    unsafe fn client() {
        unsafe {
            let ids = ["127.0.0.1:7000", "[::1]:7000"].map(|to| routed(RDMA_PS_TCP, to));
            post("resolved");
            wait_for("listening");
            for (channel, id) in ids {
                let (inbox, own) = (Inbox::of(id), ends(id)[0].to_string());
                fails(rdma_connect(id, &mut saying(&[1; 57])), EINVAL);
                let mut parameters = saying(own.as_bytes());
                (parameters.responder_resources, parameters.initiator_depth) = (2, 4);
                ok(rdma_connect(id, &mut parameters));
                let (_, data) = expect(channel, RDMA_CM_EVENT_ESTABLISHED, 0);
                assert_eq!(data, padded(b"welcome", 196));
                send((*id).qp, b"hello", None);
                ok(rdma_disconnect(id));
                expect(channel, RDMA_CM_EVENT_DISCONNECTED, 0);
                assert_eq!(inbox.take(), Err(IBV_WC_WR_FLUSH_ERR));
            }
        }
    }
    run(&["ib", "roce2"], &[server, client]);
}

#[test]
fn synchronous_endpoints_connect_with_a_shared_receive_queue() {
    unsafe fn endpoint(ai_flags: i32, sizes: *mut ibv_qp_init_attr) -> Id {
        let hints = rdma_addrinfo {
            ai_flags,
            ..rdma_addrinfo::default()
        };
        let (info, mut id) = (info("127.0.0.1:7000", hints), null_mut());
        unsafe {
            ok(rdma_create_ep(&mut id, info, null_mut(), sizes));
            rdma_freeaddrinfo(info);
        }
        id
    }
    unsafe fn server() {
        unsafe {
            let (listener, mut id) = (endpoint(RAI_PASSIVE, &mut sizes(0)), null_mut());
            ok(rdma_listen(listener, 1));
            post("listening");
            ok(rdma_get_request(listener, &mut id));
            assert_ne!((*id).channel, (*listener).channel);
            ok(rdma_accept(id, null_mut()));
            send((*id).qp, b"hello", None);
            ok(rdma_disconnect(id));
            assert_eq!((*(*id).event).event, RDMA_CM_EVENT_DISCONNECTED);
            [id, listener]
                .into_iter()
                .for_each(|id| rdma_destroy_ep(id));
        }
    }
    unsafe fn client() {
        unsafe {
            wait_for("listening");
            let (id, mut shared) = (endpoint(0, null_mut()), ibv_srq_init_attr::default());
            (shared.attr.max_wr, shared.attr.max_sge) = (2, 1);
            ok(rdma_create_srq(id, null_mut(), &mut shared));
            let inbox = Inbox::of(id);
            assert_eq!((*(*id).qp).srq, (*id).srq);
            ok(rdma_connect(id, null_mut()));
            assert_eq!(inbox.take().unwrap(), b"hello");
            ok(rdma_disconnect(id));
            rdma_destroy_ep(id);
        }
    }
    run(&["ib"], &[server, client]);
}

#[test]
fn a_program_moves_queue_pairs_of_its_own_within_one_process() {
    unsafe fn own_qp(id: Id) -> *mut ibv_qp {
        let mut sizes = sizes(IBV_QPT_RC);
        unsafe {
            let cq = || ibv_create_cq((*id).verbs, 4, null_mut(), null_mut(), 0);
            (sizes.send_cq, sizes.recv_cq) = (cq(), cq());
            ibv_create_qp((*id).pd, &mut sizes)
        }
    }
    unsafe fn bring_up(id: Id, qp: *mut ibv_qp) {
        for qp_state in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS] {
            let (mut to, mut mask) = (ibv_qp_attr::default(), 0);
            to.qp_state = qp_state;
            ok(unsafe { rdma_init_qp_attr(id, &mut to, &mut mask) });
            ok(unsafe { ibv_modify_qp(qp, &mut to, mask) });
        }
    }
    unsafe fn both() {
        unsafe {
            let naming = |qp: *mut ibv_qp| rdma_conn_param {
                qp_num: (*qp).qp_num,
                ..saying(b"")
            };
            let (servers, _) = listener(RDMA_PS_TCP, "0.0.0.0:7000");
            let (clients, client) = routed(RDMA_PS_TCP, "127.0.0.1:7000");
            fails(rdma_connect(client, null_mut()), EINVAL);
            let sender = own_qp(client);
            ok(rdma_connect(client, &mut naming(sender)));
            let server = expect(servers, RDMA_CM_EVENT_CONNECT_REQUEST, 0).0.id;
            let receiver = own_qp(server);
            bring_up(server, receiver);
            let inbox = Inbox::new(receiver);
            ok(rdma_accept(server, &mut naming(receiver)));
            let (reply, _) = expect(clients, RDMA_CM_EVENT_CONNECT_RESPONSE, 0);
            assert_eq!(reply.param.conn.qp_num, (*receiver).qp_num);
            bring_up(client, sender);
            send(sender, b"early", None);
            assert_eq!(inbox.take().unwrap(), b"early");
            assert!(!is_readable(servers, 0));
            ok(rdma_notify(server, IBV_EVENT_COMM_EST));
            expect(servers, RDMA_CM_EVENT_ESTABLISHED, 0);
            fails(rdma_notify(server, IBV_EVENT_COMM_EST), EISCONN);
            ok(rdma_establish(client));
            ok(rdma_destroy_id(client));
            expect(servers, RDMA_CM_EVENT_DISCONNECTED, 0);
        }
    }
    run(&["ib", "roce2"], &[both]);
}

#[test]
fn refusals_carry_the_reasons_that_linux_gives() {
    unsafe fn both() {
        unsafe {
            let (servers, listener) = listener(RDMA_PS_TCP, "127.0.0.1:7000");
            let connect = |to| {
                let (channel, id) = routed(RDMA_PS_TCP, to);
                let inbox = Inbox::of(id);
                ok(rdma_connect(id, null_mut()));
                (channel, inbox)
            };
            for nobodys in ["127.0.0.1:7001", "127.0.0.2:7000"] {
                expect(connect(nobodys).0, RDMA_CM_EVENT_REJECTED, 8);
            }
            let (channel, inbox) = connect("127.0.0.1:7000");
            let request = expect(servers, RDMA_CM_EVENT_CONNECT_REQUEST, 0).0.id;
            ok(rdma_reject(request, b"full".as_ptr().cast(), 4));
            assert_eq!(
                expect(channel, RDMA_CM_EVENT_REJECTED, 28).1,
                padded(b"full", 148)
            );
            assert_eq!(inbox.take(), Err(IBV_WC_WR_FLUSH_ERR));

            let (channel, _) = connect("127.0.0.1:7000");
            assert!(is_readable(servers, 60_000));
            ok(rdma_destroy_id(listener));
            assert!(!is_readable(servers, 0));
            expect(channel, RDMA_CM_EVENT_REJECTED, 28);
        }
    }
    run(&["ib"], &[both]);
}

/// perftest's server starts to listen as its client connects, and the client dies of a refusal.
#[test]
fn a_server_that_listens_a_moment_late_gets_the_request() {
    const PORTS: [(u32, &str); 3] = [
        (RDMA_PS_TCP, "127.0.0.1:7000"),
        (RDMA_PS_TCP, "127.0.0.1:7001"),
        (RDMA_PS_UDP, "127.0.0.1:7002"),
    ];
    unsafe fn server() {
        unsafe {
            let channel = rdma_create_event_channel();
            let listeners = PORTS.map(|(space, _)| new_id(channel, space));
            // Its own card refuses for a port that is bound, and the client's for one that is not.
            ok(rdma_bind_addr(listeners[0], at(PORTS[0].1)));
            post("started");
            for (listener, (_, address)) in listeners.into_iter().zip(PORTS) {
                wait_for(address);
                if listener != listeners[0] {
                    ok(rdma_bind_addr(listener, at(address)));
                }
                ok(rdma_listen(listener, 0));
                let (request, data) = expect(channel, RDMA_CM_EVENT_CONNECT_REQUEST, 0);
                assert_eq!(request.listen_id, listener);
                assert!(data.starts_with(b"early"));
                Inbox::of(request.id);
                ok(rdma_accept(request.id, &mut saying(b"late")));
                if (*listener).qp_type == IBV_QPT_RC {
                    expect(channel, RDMA_CM_EVENT_ESTABLISHED, 0);
                }
            }
            wait_for("connected");
        }
    }
    unsafe fn client() {
        unsafe {
            wait_for("started");
            for (space, address) in PORTS {
                let (channel, id) = routed(space, address);
                Inbox::of(id);
                ok(rdma_connect(id, &mut saying(b"early")));
                assert!(!is_readable(channel, 50), "{address} refuses at once");
                post(address);
                let (_, data) = expect(channel, RDMA_CM_EVENT_ESTABLISHED, 0);
                assert!(data.starts_with(b"late"));
            }
            post("connected");
        }
    }
    run(&["ib", "roce2"], &[server, client]);
}

#[test]
fn a_server_that_dies_before_it_listens_is_reported_as_absent() {
    const ADDRESS: &str = "127.0.0.1:7000";
    unsafe fn both() {
        unsafe {
            let server = libc::fork();
            if server == 0 {
                let id = new_id(rdma_create_event_channel(), RDMA_PS_TCP);
                post("started");
                wait_for("connecting");
                ok(rdma_bind_addr(id, at(ADDRESS)));
                // So the repeated request is unanswered when it dies.
                libc::raise(libc::SIGSTOP);
                libc::_exit(0);
            }
            wait_for("started");
            let (channel, id) = routed(RDMA_PS_TCP, ADDRESS);
            Inbox::of(id);
            ok(rdma_connect(id, null_mut()));
            post("connecting");
            assert_eq!(libc::waitpid(server, null_mut(), libc::WUNTRACED), server);
            is_readable(channel, 400);
            ok(libc::kill(server, libc::SIGKILL));
            expect(channel, RDMA_CM_EVENT_REJECTED, 8);
        }
    }
    run(&["ib"], &[both]);
}

#[test]
fn the_end_of_a_process_disconnects_its_peers_however_it_ends() {
    unsafe fn server() {
        unsafe {
            let (channel, _) = listener(RDMA_PS_TCP, "0.0.0.0:7000");
            for turn in ["exit", "vanish"] {
                post(turn);
                let id = expect(channel, RDMA_CM_EVENT_CONNECT_REQUEST, 0).0.id;
                Inbox::of(id);
                ok(rdma_accept(id, null_mut()));
                expect(channel, RDMA_CM_EVENT_ESTABLISHED, 0);
                post(&format!("{turn} now"));
                assert_eq!(expect(channel, RDMA_CM_EVENT_DISCONNECTED, 0).0.id, id);
                ok(rdma_disconnect(id));
                rdma_destroy_ep(id);
            }
        }
    }
    unsafe fn connect(turn: &str) {
        unsafe {
            let (channel, id) = routed(RDMA_PS_TCP, "127.0.0.1:7000");
            Inbox::of(id);
            wait_for(turn);
            ok(rdma_connect(id, null_mut()));
            expect(channel, RDMA_CM_EVENT_ESTABLISHED, 0);
        }
        wait_for(&format!("{turn} now"));
    }
    let exits = || unsafe { connect("exit") };
    // Like a signal, this runs none of the library's code.
    let vanishes = || unsafe {
        connect("vanish");
        libc::_exit(0)
    };
    run(&["ib", "roce2"], &[server, exits, vanishes]);
}
