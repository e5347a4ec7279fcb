//! Look-ups and groups.

use std::ptr::null_mut;

use crate::support::*;

const GRH: usize = 40;

#[test]
fn a_look_up_leads_to_the_listeners_queue_pair() {
    unsafe fn server() {
        unsafe {
            let (channel, _) = listener(RDMA_PS_UDP, "0.0.0.0:7000");
            post("listening");
            let (request, data) = expect(channel, RDMA_CM_EVENT_CONNECT_REQUEST, 0);
            assert_eq!(data, padded(b"who?", 180));
            let inbox = Inbox::of(request.id);
            ok(rdma_accept(request.id, &mut saying(b"me")));
            assert_eq!(&inbox.take().unwrap()[GRH..], b"hello");
        }
    }
    unsafe fn client() {
        unsafe {
            let look_up = |to| {
                let (channel, id) = routed(RDMA_PS_UDP, to);
                Inbox::of(id);
                ok(rdma_connect(id, &mut saying(b"who?")));
                (channel, id)
            };
            expect(look_up("127.0.0.1:7001").0, RDMA_CM_EVENT_UNREACHABLE, 1);
            wait_for("listening");
            let (channel, id) = look_up("127.0.0.1:7000");
            let (found, data) = expect(channel, RDMA_CM_EVENT_ESTABLISHED, 0);
            assert_eq!(
                (found.param.ud.qkey, data),
                (RDMA_UDP_QKEY, padded(b"me", 136))
            );
            send((*id).qp, b"hello", Some(found.param.ud));
        }
    }
    run(&["ib", "roce2"], &[server, client]);
}

#[test]
fn a_group_carries_datagrams_between_its_members() {
    const GROUP: &str = "239.1.2.3:0";
    unsafe fn join() -> (Id, Inbox, rdma_ud_param) {
        unsafe {
            let channel = rdma_create_event_channel();
            let id = new_id(channel, RDMA_PS_UDP);
            fails(rdma_join_multicast(id, at(GROUP), null_mut()), EINVAL);
            ok(rdma_resolve_addr(id, null_mut(), at(GROUP), 2000));
            expect(channel, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
            let inbox = Inbox::of(id);
            ok(rdma_join_multicast(id, at(GROUP), id.cast()));
            let group = expect(channel, RDMA_CM_EVENT_MULTICAST_JOIN, 0).0.param.ud;
            assert_eq!(
                (group.private_data, group.qp_num),
                (id.cast_const().cast(), 0xff_ffff)
            );
            (id, inbox, group)
        }
    }
    unsafe fn receiver() {
        unsafe {
            let (id, inbox, _) = join();
            post("joined");
            assert_eq!(&inbox.take().unwrap()[GRH..], b"to all");
            ok(rdma_leave_multicast(id, at(GROUP)));
            fails(rdma_leave_multicast(id, at(GROUP)), EADDRNOTAVAIL);
            // That would fail while it is attached.
            ok(ibv_destroy_qp((*id).qp));
        }
    }
    unsafe fn sender() {
        unsafe {
            let (id, _, group) = join();
            wait_for("joined");
            send((*id).qp, b"to all", Some(group));
        }
    }
    run(&["ib", "roce2"], &[receiver, sender]);
}
