//! Event channels under threads, `fork` and non-blocking reads.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use std::{fs, thread};

use crate::support::*;

unsafe fn with_event() -> (Channel, Id) {
    unsafe {
        let channel = rdma_create_event_channel();
        let id = new_id(channel, RDMA_PS_TCP);
        ok(rdma_resolve_addr(
            id,
            null_mut(),
            at("127.0.0.1:7000"),
            2000,
        ));
        assert!(is_readable(channel, 60_000));
        (channel, id)
    }
}

#[test]
fn a_waiting_event_moves_with_its_id_and_holds_back_its_end_once_collected() {
    static IS_ACKNOWLEDGED: AtomicBool = AtomicBool::new(false);
    unsafe fn alone() {
        unsafe {
            let ((old, id), new) = (with_event(), rdma_create_event_channel());
            ok(rdma_migrate_id(id, new));
            let mut event = null_mut();
            ok(libc::fcntl((*old).fd, libc::F_SETFL, libc::O_NONBLOCK));
            fails(rdma_get_cm_event(old, &mut event), EAGAIN);
            ok(rdma_get_cm_event(new, &mut event));
            let event = event as usize;
            thread::spawn(move || {
                thread::sleep(Duration::from_millis(20));
                IS_ACKNOWLEDGED.store(true, SeqCst);
                rdma_ack_cm_event(event as _)
            });
            ok(rdma_destroy_id(id));
            assert!(IS_ACKNOWLEDGED.load(SeqCst));
        }
    }
    run(&["ib"], &[alone]);
}

#[test]
fn a_thread_can_be_cancelled_while_it_waits_and_leaves_nothing_open() {
    type Start = unsafe extern "C-unwind" fn(*mut c_void) -> *mut c_void;
    unsafe extern "C" {
        fn pthread_create(_: &mut libc::pthread_t, _: usize, _: Start, _: *mut c_void) -> i32;
    }
    unsafe extern "C-unwind" fn wait(channel: *mut c_void) -> *mut c_void {
        unsafe { rdma_get_cm_event(channel.cast(), &mut null_mut()) };
        null_mut()
    }
    unsafe fn alone() {
        unsafe {
            let (channel, mut waiter, mut result) = (rdma_create_event_channel(), 0, null_mut());
            let descriptor = format!("/proc/self/fd/{}", (*channel).fd);
            ok(pthread_create(&mut waiter, 0, wait, channel.cast()));
            ok(libc::pthread_cancel(waiter));
            ok(libc::pthread_join(waiter, &mut result));
            assert_eq!(result as isize, -1, "it was not cancelled");
            assert!(fs::read_link(&descriptor).is_ok());
            rdma_destroy_event_channel(channel);
            assert!(fs::read_link(&descriptor).is_err());
        }
    }
    run(&["ib"], &[alone]);
}

#[test]
fn the_child_of_a_fork_takes_nothing_from_its_parent() {
    unsafe fn alone() {
        unsafe {
            let ((channel, id), mut status) = (with_event(), 0);
            let child = libc::fork();
            if child == 0 {
                let results = [
                    rdma_get_cm_event(channel, &mut null_mut()),
                    rdma_destroy_id(id),
                ];
                rdma_destroy_event_channel(channel);
                libc::exit(i32::from(results != [-1; 2]));
            }
            assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
            expect(channel, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
            ok(rdma_resolve_route(id, 2000));
            expect(channel, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
        }
    }
    run(&["ib"], &[alone]);
}
