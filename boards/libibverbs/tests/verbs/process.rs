//! Cancellation, `fork`, `exit` and the environment. A test that needs a process to itself has one.

use std::env;
use std::ffi::{c_int, c_void};
use std::process::{Command, Output};
use std::time::Duration;

use crate::rig::*;

fn run_tests(arguments: &[&str], (name, value): (&str, &str)) -> Output {
    let mut command = Command::new(env::current_exe().unwrap());
    command
        .args(arguments)
        .arg("--nocapture")
        .env(name, value)
        .output()
        .unwrap()
}

/// Whether this is the process that the test `name` has to itself. If not, that has passed.
fn is_alone(name: &str) -> bool {
    const ALONE: (&str, &str) = ("TEST_IS_ALONE", "1");
    let is_alone = env::var_os(ALONE.0).is_some();
    if !is_alone {
        let output = run_tests(&[name], ALONE);
        assert!(
            output.status.success() && output.stderr.is_empty(),
            "{output:?}"
        );
        assert!(String::from_utf8_lossy(&output.stdout).contains("running 1 test"));
    }
    is_alone
}

unsafe fn works(rig: &Rig) -> bool {
    let [a, b] = rig.pair(rig.sizes(IBV_QPT_RC));
    receive(b, 1, rig.sge(0, 8)) == 0 && rig.deliver(a, request(0, IBV_WR_SEND), &[]).wr_id == 1
}

#[test]
fn the_rest_hold_on_roce_too() {
    let output = run_tests(&["--skip", "process::"], ("BAREVERBS_LINK", "roce2"));
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
    );
}

#[test]
fn a_bad_setting_is_named() {
    let output = run_tests(&["a_bad_key_fails"], ("BAREVERBS_LINK", "token-ring"));
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(
        errors.contains("BAREVERBS_LINK") && errors.contains("No such device"),
        "{errors}"
    );
}

#[test]
fn a_thread_that_waits_for_an_event_can_be_cancelled() {
    type Body = unsafe extern "C-unwind" fn(*mut c_void) -> *mut c_void;
    unsafe extern "C-unwind" fn wait(channel: *mut c_void) -> *mut c_void {
        ibv_get_cq_event(channel.cast(), &mut null_mut(), &mut null_mut());
        null_mut()
    }
    unsafe {
        let (rig, mut thread, mut result) = (Rig::new(), 0, null_mut());
        let channel = made(ibv_create_comp_channel(rig.context));
        let body = std::mem::transmute::<Body, extern "C" fn(*mut c_void) -> *mut c_void>(wait);
        assert_eq!(
            libc::pthread_create(&mut thread, null_mut(), body, channel.cast()),
            0
        );
        std::thread::sleep(Duration::from_millis(10));
        assert_eq!(
            [
                libc::pthread_cancel(thread),
                libc::pthread_join(thread, &mut result)
            ],
            [0; 2]
        );
        assert_eq!(result as isize, -1, "PTHREAD_CANCELED");
        assert_eq!(ibv_destroy_comp_channel(channel), 0);
        assert!(works(&rig));
    }
}

#[test]
fn a_child_has_a_card_of_its_own_and_cannot_harm_its_parents() {
    if !is_alone("a_child_has_a_card") {
        return;
    }
    unsafe {
        let rig = Rig::new();
        let [a, b] = rig.pair(rig.sizes(IBV_QPT_RC));
        let parents = ibv_get_device_guid((*rig.context).device);
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            let errnos = [
                post(a, request(0, IBV_WR_SEND), &[]),
                enter(a, IBV_QPS_ERR),
                ibv_destroy_qp(b),
                ibv_dereg_mr(rig.mr),
            ];
            let own = Rig::new();
            let is_new = ibv_get_device_guid((*own.context).device) != parents;
            // With live objects.
            libc::exit((errnos != [EIO, EIO, 0, 0] || !is_new || !works(&own)).into());
        }
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
        assert_eq!(receive(b, 1, rig.sge(100, 8)), 0);
        rig.deliver(a, request(0, IBV_WR_SEND), &[rig.store(0, b"still")]);
        assert_eq!(&rig.load(100), b"still");
    }
}

#[test]
fn a_signal_handler_may_exit_while_its_thread_does_the_cards_work() {
    extern "C" fn leave(_: c_int) {
        unsafe { libc::exit(0) }
    }
    if !is_alone("a_signal_handler_may_exit") {
        return;
    }
    // Each child is caught at another point.
    for microseconds in [3000, 4000, 5000, 6000] {
        let (child, mut status) = (unsafe { libc::fork() }, -1);
        if child == 0 {
            unsafe {
                let rig = Rig::new();
                let [qp, _] = rig.pair(rig.sizes(IBV_QPT_RC));
                let write = rdma(IBV_WR_RDMA_WRITE, rig.sge(8, 8).addr, (*rig.mr).rkey);
                let mut timer: libc::itimerval = std::mem::zeroed();
                timer.it_value.tv_usec = microseconds;
                libc::signal(libc::SIGALRM, leave as *const () as usize);
                libc::setitimer(libc::ITIMER_REAL, &timer, null_mut());
                loop {
                    post(qp, write, &[rig.sge(0, 8)]);
                    (0..64).for_each(|_| _ = ibv_poll_cq(rig.cq, 1, &mut ibv_wc::default()));
                }
            }
        }
        eventually(|| {
            (unsafe { libc::waitpid(child, &mut status, libc::WNOHANG) } == child).then_some(())
        });
        assert_eq!(status, 0);
    }
}
