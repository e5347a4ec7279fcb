//! Who may bind what.

use std::ptr::null_mut;

use crate::support::*;

unsafe fn fresh() -> Id {
    unsafe { new_id(null_mut(), RDMA_PS_TCP) }
}

#[test]
fn a_port_of_the_hosts_is_one_processs_until_it_lets_go() {
    unsafe fn first() {
        unsafe {
            let (_, id) = listener(RDMA_PS_TCP, "0.0.0.0:7000");
            post("bound");
            wait_for("refused");
            ok(rdma_destroy_id(id));
            post("free");
            wait_for("taken");
        }
    }
    unsafe fn second() {
        unsafe {
            let id = fresh();
            wait_for("bound");
            fails(rdma_bind_addr(id, at("0.0.0.0:7000")), EADDRNOTAVAIL);
            ok(rdma_bind_addr(
                new_id(null_mut(), RDMA_PS_UDP),
                at("0.0.0.0:7000"),
            ));
            post("refused");
            wait_for("free");
            ok(rdma_bind_addr(id, at("0.0.0.0:7000")));
            post("taken");
        }
    }
    run(&["ib"], &[first, second]);
}

#[test]
fn binding_and_options_follow_linuxs_rules() {
    unsafe fn with(option: i32) -> Id {
        let (id, mut on) = (unsafe { fresh() }, 1);
        ok(unsafe { rdma_set_option(id, RDMA_OPTION_ID, option, (&raw mut on).cast(), 4) });
        id
    }
    unsafe fn alone() {
        unsafe {
            let id = fresh();
            fails(rdma_bind_addr(id, at("192.0.2.1:7000")), ENODEV);
            fails(rdma_bind_addr(id, &mut sockaddr::default()), EINVAL);
            fails(rdma_resolve_route(id, 2000), EINVAL);
            fails(
                rdma_resolve_addr(id, null_mut(), at("192.0.2.1:7000"), 2000),
                ENETUNREACH,
            );
            fails(
                rdma_set_option(id, RDMA_OPTION_ID, 99, null_mut(), 0),
                ENOSYS,
            );
            let mut wide = 0;
            let tos = (&raw mut wide).cast::<i32>().cast();
            fails(
                rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, tos, 4),
                EINVAL,
            );
            ok(rdma_listen(id, 0));
            assert!(u16::from_be(rdma_get_src_port(id)) >= 32768 && (*id).verbs.is_null());
            fails(rdma_bind_addr(id, at("0.0.0.0:7000")), EINVAL);

            ok(rdma_bind_addr(fresh(), at("0.0.0.0:7000")));
            fails(rdma_bind_addr(fresh(), at("[::]:7000")), EADDRNOTAVAIL);
            ok(rdma_bind_addr(with(RDMA_OPTION_ID_AFONLY), at("[::]:7000")));

            let sharers = [(); 2].map(|()| with(RDMA_OPTION_ID_REUSEADDR));
            sharers
                .iter()
                .for_each(|&id| ok(rdma_bind_addr(id, at("127.0.0.1:7001"))));
            fails(rdma_listen(sharers[0], 0), EADDRNOTAVAIL);
            ok(rdma_destroy_id(sharers[1]));
            ok(rdma_listen(sharers[0], 0));
            let mut count = 0;
            assert_eq!(
                (*rdma_get_devices(&mut count), count),
                ((*sharers[0]).verbs, 1)
            );
        }
    }
    run(&["ib"], &[alone]);
}
