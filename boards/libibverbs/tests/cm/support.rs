//! Each test runs its parts as processes of their own, since a process has one card.

use std::ffi::{CStr, CString, c_int};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::ptr::null_mut;
use std::time::{Duration, Instant};
use std::{env, fs, io, slice, thread};

pub(crate) use bareverbs_ibverbs::abi::*;
pub(crate) use bareverbs_ibverbs::cm::abi::*;
pub(crate) use bareverbs_ibverbs::cm::*;
pub(crate) use bareverbs_ibverbs::verbs::*;

const PART: &str = "BAREVERBS_TEST_PART";
const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) type Id = *mut rdma_cm_id;
pub(crate) type Channel = *mut rdma_event_channel;

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// Runs the `parts` at once on a fabric of their own, once for each of the `links`.
pub(crate) fn run(links: &[&str], parts: &[unsafe fn()]) {
    if let Ok(part) = env::var(PART) {
        return unsafe { parts[part.parse::<usize>().unwrap()]() };
    }
    let test = thread::current().name().unwrap().to_owned();
    for link in links {
        let folder = tempfile::tempdir().unwrap();
        let start = |part: usize| {
            let mut command = Command::new(env::current_exe().unwrap());
            command.args(["--exact", &test, "--nocapture"]);
            command
                .env(PART, part.to_string())
                .env("BAREVERBS_LINK", link);
            command.env("BAREVERBS_FABRIC", folder.path().join("fabric"));
            command.env_remove("BAREVERBS_DEVICE").stdout(Stdio::null());
            Process(command.spawn().unwrap())
        };
        let mut running = Vec::from_iter((0..parts.len()).map(|part| (part, start(part))));
        until("the parts to end", || {
            running.retain_mut(|(part, process)| {
                let status = process.0.try_wait().unwrap();
                assert!(
                    status.is_none_or(|it| it.success()),
                    "part {part} has failed on {link}"
                );
                status.is_none()
            });
            running.is_empty().then_some(())
        });
    }
}

pub(crate) fn until<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = look() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "waited in vain for {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

fn note(name: &str) -> PathBuf {
    PathBuf::from(env::var_os("BAREVERBS_FABRIC").unwrap()).with_file_name(name)
}

/// Tells the other parts.
pub(crate) fn post(name: &str) {
    fs::write(note(name), "").unwrap();
}

pub(crate) fn wait_for(name: &str) {
    until(name, || note(name).exists().then_some(()));
}

#[track_caller]
pub(crate) fn ok(result: c_int) {
    assert_eq!(result, 0, "{}", io::Error::last_os_error());
}

#[track_caller]
pub(crate) fn fails(result: c_int, errno: c_int) {
    assert_eq!(
        (result, io::Error::last_os_error().raw_os_error()),
        (-1, Some(errno))
    );
}

pub(crate) fn info(address: &str, hints: rdma_addrinfo) -> *mut rdma_addrinfo {
    let (host, port) = address.rsplit_once(':').unwrap();
    let [host, port] = [host.trim_matches(['[', ']']), port].map(|it| CString::new(it).unwrap());
    let mut info = null_mut();
    ok(unsafe { rdma_getaddrinfo(host.as_ptr(), port.as_ptr(), &hints, &mut info) });
    info
}

pub(crate) fn at(address: &str) -> *mut sockaddr {
    unsafe { (*info(address, rdma_addrinfo::default())).ai_dst_addr }
}

/// This side's address and the peer's.
pub(crate) unsafe fn ends(id: Id) -> [SocketAddr; 2] {
    let addresses = unsafe { &(*id).route.addr };
    [&addresses.src_storage, &addresses.dst_storage].map(|storage| {
        let start = std::ptr::from_ref(storage);
        let (v4, v6) = unsafe { (*start.cast::<sockaddr_in>(), *start.cast::<sockaddr_in6>()) };
        match storage.ss_family {
            AF_INET => (v4.sin_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into(),
            _ => (v6.sin6_addr, u16::from_be(v6.sin6_port)).into(),
        }
    })
}

pub(crate) unsafe fn new_id(channel: Channel, space: u32) -> Id {
    let mut id = null_mut();
    ok(unsafe { rdma_create_id(channel, &mut id, null_mut(), space) });
    id
}

pub(crate) unsafe fn listener(space: u32, address: &str) -> (Channel, Id) {
    unsafe {
        let channel = rdma_create_event_channel();
        let id = new_id(channel, space);
        ok(rdma_bind_addr(id, at(address)));
        ok(rdma_listen(id, 0));
        (channel, id)
    }
}

/// An ID on a new channel, with its route to `address`.
pub(crate) unsafe fn routed(space: u32, address: &str) -> (Channel, Id) {
    unsafe {
        let channel = rdma_create_event_channel();
        let id = new_id(channel, space);
        ok(rdma_resolve_addr(id, null_mut(), at(address), 2000));
        expect(channel, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
        ok(rdma_resolve_route(id, 2000));
        expect(channel, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
        (channel, id)
    }
}

pub(crate) fn is_readable(channel: Channel, milliseconds: c_int) -> bool {
    let mut fd = libc::pollfd {
        fd: unsafe { (*channel).fd },
        events: libc::POLLIN,
        revents: 0,
    };
    unsafe { libc::poll(&mut fd, 1, milliseconds) == 1 }
}

/// The next event, acknowledged, and its private data.
#[track_caller]
pub(crate) unsafe fn expect(
    channel: Channel,
    kind: u32,
    status: c_int,
) -> (rdma_cm_event, Vec<u8>) {
    let name = |kind| unsafe { CStr::from_ptr(rdma_event_str(kind)) };
    assert!(
        is_readable(channel, PATIENCE.as_millis() as c_int),
        "no {:?}",
        name(kind)
    );
    unsafe {
        let mut given = null_mut();
        ok(rdma_get_cm_event(channel, &mut given));
        let (event, parameters) = (*given, (*given).param.conn);
        assert_eq!((name(event.event), event.status), (name(kind), status));
        let data = match parameters.private_data_len {
            0 => Vec::new(),
            length => slice::from_raw_parts(parameters.private_data.cast(), length.into()).into(),
        };
        ok(rdma_ack_cm_event(given));
        (event, data)
    }
}

pub(crate) fn saying(data: &[u8]) -> rdma_conn_param {
    rdma_conn_param {
        private_data: data.as_ptr().cast(),
        private_data_len: data.len() as u8,
        retry_count: 7,
        rnr_retry_count: 7,
        ..rdma_conn_param::default()
    }
}

/// `text`, and zeros up to `length`.
pub(crate) fn padded(text: &[u8], length: usize) -> Vec<u8> {
    [text, &vec![0; length - text.len()]].concat()
}

pub(crate) fn sizes(qp_type: u32) -> ibv_qp_init_attr {
    let cap = ibv_qp_cap {
        max_send_wr: 2,
        max_recv_wr: 2,
        max_send_sge: 1,
        max_recv_sge: 1,
        max_inline_data: 16,
    };
    ibv_qp_init_attr {
        cap,
        qp_type,
        sq_sig_all: 1,
        ..ibv_qp_init_attr::default()
    }
}

/// A posted receive.
pub(crate) struct Inbox(*mut ibv_qp, *mut [u8; 64]);

impl Inbox {
    pub(crate) unsafe fn new(qp: *mut ibv_qp) -> Self {
        let buffer = Box::into_raw(Box::new([0; 64]));
        unsafe {
            let mr = ibv_reg_mr((*qp).pd, buffer.cast(), 64, IBV_ACCESS_LOCAL_WRITE as c_int);
            let mut sge = ibv_sge {
                addr: buffer as u64,
                length: 64,
                lkey: (*mr).lkey,
            };
            let mut wr = ibv_recv_wr {
                sg_list: &mut sge,
                num_sge: 1,
                ..ibv_recv_wr::default()
            };
            ok(match (*qp).srq {
                srq if srq.is_null() => ibv_post_recv(qp, &mut wr, &mut null_mut()),
                srq => ibv_post_srq_recv(srq, &mut wr, &mut null_mut()),
            });
        }
        Self(qp, buffer)
    }

    /// Gives the queue pair a receive, after making it.
    pub(crate) unsafe fn of(id: Id) -> Self {
        unsafe {
            ok(rdma_create_qp(id, null_mut(), &mut sizes((*id).qp_type)));
            Self::new((*id).qp)
        }
    }

    /// The message, or the status of the failure.
    pub(crate) unsafe fn take(self) -> Result<Vec<u8>, u32> {
        let (done, buffer) = unsafe { (completion((*self.0).recv_cq), *self.1) };
        match done.status {
            IBV_WC_SUCCESS => Ok(buffer[..done.byte_len as usize].into()),
            status => Err(status),
        }
    }
}

unsafe fn completion(cq: *mut ibv_cq) -> ibv_wc {
    let mut done = ibv_wc::default();
    until("a completion", || {
        (unsafe { ibv_poll_cq(cq, 1, &mut done) } == 1).then_some(done)
    })
}

pub(crate) unsafe fn send(qp: *mut ibv_qp, text: &[u8], to: Option<rdma_ud_param>) {
    let mut sge = ibv_sge {
        addr: text.as_ptr() as u64,
        length: text.len() as u32,
        lkey: 0,
    };
    let mut wr = ibv_send_wr {
        sg_list: &mut sge,
        num_sge: 1,
        opcode: IBV_WR_SEND,
        send_flags: IBV_SEND_INLINE,
        ..ibv_send_wr::default()
    };
    unsafe {
        if let Some(mut to) = to {
            wr.wr.ud = Ud {
                ah: ibv_create_ah((*qp).pd, &mut to.ah_attr),
                remote_qpn: to.qp_num,
                remote_qkey: to.qkey,
            };
        }
        ok(ibv_post_send(qp, &mut wr, &mut null_mut()));
        assert_eq!(completion((*qp).send_cq).status, IBV_WC_SUCCESS);
    }
}
