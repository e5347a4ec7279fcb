//! A context with a domain, a CQ and a region, and short forms of the calls.

use std::ffi::c_int;
use std::path::Path;
pub(crate) use std::ptr::null_mut;
use std::sync::Once;
use std::time::{Duration, Instant};
use std::{env, io, thread};

pub(crate) use bareverbs_ibverbs::abi::*;
pub(crate) use bareverbs_ibverbs::verbs::*;

pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
pub(crate) const BYTES: usize = 16 << 10;
pub(crate) const QKEY: u32 = 0x1234;
pub(crate) const RIGHTS: c_int = (IBV_ACCESS_MW_BIND * 2 - 1) as c_int;

pub(crate) fn errno() -> c_int {
    io::Error::last_os_error().raw_os_error().unwrap()
}

#[track_caller]
pub(crate) fn made<T>(object: *mut T) -> *mut T {
    assert!(!object.is_null(), "{}", io::Error::last_os_error());
    object
}

#[track_caller]
pub(crate) fn refused<T>(object: *mut T) -> c_int {
    assert!(object.is_null());
    errno()
}

#[track_caller]
pub(crate) fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = look() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "it never happened");
        thread::sleep(Duration::from_micros(200));
    }
}

pub(crate) unsafe fn is_readable(fd: c_int, patience: Duration) -> bool {
    let (events, revents) = (libc::POLLIN, 0);
    libc::poll(
        &mut libc::pollfd {
            fd,
            events,
            revents,
        },
        1,
        patience.as_millis() as c_int,
    ) == 1
}

pub(crate) unsafe fn open() -> *mut ibv_context {
    static FABRIC: Once = Once::new();
    // Every test comes here first, so none is reading the environment.
    FABRIC.call_once(|| {
        let link = env::var("BAREVERBS_LINK").unwrap_or("ib".into());
        let fabric = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("verbs-{link}"));
        env::set_var("BAREVERBS_FABRIC", fabric);
        env::remove_var("BAREVERBS_DEVICE");
    });
    let list = ibv_get_device_list(null_mut());
    let context = made(ibv_open_device(*list));
    ibv_free_device_list(list);
    context
}

pub(crate) unsafe fn next(cq: *mut ibv_cq) -> ibv_wc {
    let mut wc = ibv_wc::default();
    eventually(|| (ibv_poll_cq(cq, 1, &mut wc) == 1).then_some(wc))
}

pub(crate) unsafe fn post(qp: *mut ibv_qp, mut wr: ibv_send_wr, list: &[ibv_sge]) -> c_int {
    (wr.sg_list, wr.num_sge) = (list.as_ptr().cast_mut(), list.len() as c_int);
    ibv_post_send(qp, &mut wr, &mut null_mut())
}

pub(crate) fn request(wr_id: u64, opcode: u32) -> ibv_send_wr {
    ibv_send_wr {
        wr_id,
        opcode,
        send_flags: IBV_SEND_SIGNALED,
        ..Default::default()
    }
}

pub(crate) fn rdma(opcode: u32, remote_addr: u64, rkey: u32) -> ibv_send_wr {
    let rdma = Rdma { remote_addr, rkey };
    ibv_send_wr {
        wr: Remote { rdma },
        ..request(0, opcode)
    }
}

pub(crate) fn receipt(wr_id: u64, sge: &mut ibv_sge) -> ibv_recv_wr {
    ibv_recv_wr {
        wr_id,
        next: null_mut(),
        sg_list: sge,
        num_sge: 1,
    }
}

pub(crate) unsafe fn receive(qp: *mut ibv_qp, id: u64, mut sge: ibv_sge) -> c_int {
    ibv_post_recv(qp, &mut receipt(id, &mut sge), &mut null_mut())
}

pub(crate) unsafe fn enter(qp: *mut ibv_qp, qp_state: u32) -> c_int {
    ibv_modify_qp(
        qp,
        &mut ibv_qp_attr {
            qp_state,
            ..Default::default()
        },
        IBV_QP_STATE,
    )
}

pub(crate) unsafe fn query(qp: *mut ibv_qp) -> ibv_qp_attr {
    let mut attr = ibv_qp_attr::default();
    assert_eq!(ibv_query_qp(qp, &mut attr, !0, &mut Default::default()), 0);
    attr
}

pub(crate) struct Rig {
    pub(crate) context: *mut ibv_context,
    pub(crate) pd: *mut ibv_pd,
    pub(crate) cq: *mut ibv_cq,
    pub(crate) mr: *mut ibv_mr,
    pub(crate) memory: *mut [u8; BYTES],
}

unsafe impl Sync for Rig {}

impl Rig {
    pub(crate) unsafe fn new() -> Self {
        let context = open();
        let (pd, memory) = (
            made(ibv_alloc_pd(context)),
            Box::into_raw(Box::new([0; BYTES])),
        );
        let cq = made(ibv_create_cq(context, 256, null_mut(), null_mut(), 0));
        let mr = made(ibv_reg_mr(pd, memory.cast(), BYTES, RIGHTS));
        Self {
            context,
            pd,
            cq,
            mr,
            memory,
        }
    }

    pub(crate) unsafe fn sge(&self, offset: usize, length: u32) -> ibv_sge {
        let addr = (self.memory.expose_provenance() + offset) as u64;
        ibv_sge {
            addr,
            length,
            lkey: (*self.mr).lkey,
        }
    }

    pub(crate) unsafe fn store(&self, offset: usize, bytes: &[u8]) -> ibv_sge {
        (&mut *self.memory)[offset..][..bytes.len()].copy_from_slice(bytes);
        self.sge(offset, bytes.len() as u32)
    }

    pub(crate) unsafe fn load<const N: usize>(&self, offset: usize) -> [u8; N] {
        self.memory
            .cast::<u8>()
            .add(offset)
            .cast::<[u8; N]>()
            .read_volatile()
    }

    /// The way to the card's own port.
    pub(crate) unsafe fn address(&self) -> ibv_ah_attr {
        let mut port = ibv_port_attr::default();
        assert_eq!(ibv_query_port(self.context, 1, &mut port), 0);
        let mut entries = [ibv_gid_entry::default(); 16];
        let count = _ibv_query_gid_table(
            self.context,
            entries.as_mut_ptr(),
            16,
            0,
            size_of::<ibv_gid_entry>(),
        );
        let is_ipv4 = |entry: &&ibv_gid_entry| entry.gid.raw[10..12] == [0xff; 2];
        let entry = entries[..count as usize]
            .iter()
            .rfind(is_ipv4)
            .unwrap_or(&entries[0]);
        let grh = ibv_global_route {
            dgid: entry.gid,
            sgid_index: entry.gid_index as u8,
            hop_limit: 1,
            ..Default::default()
        };
        ibv_ah_attr {
            grh,
            dlid: port.lid,
            is_global: 1,
            port_num: 1,
            ..Default::default()
        }
    }

    pub(crate) fn sizes(&self, qp_type: u32) -> ibv_qp_init_attr {
        let cap = ibv_qp_cap {
            max_send_wr: 16,
            max_recv_wr: 16,
            max_send_sge: 3,
            max_recv_sge: 1,
            max_inline_data: 100,
        };
        ibv_qp_init_attr {
            send_cq: self.cq,
            recv_cq: self.cq,
            cap,
            qp_type,
            ..Default::default()
        }
    }

    /// Two queue pairs that are ready for each other.
    pub(crate) unsafe fn pair(&self, mut attr: ibv_qp_init_attr) -> [*mut ibv_qp; 2] {
        let [a, b] = [(); 2].map(|()| made(ibv_create_qp(self.pd, &mut attr)));
        self.connect(a, b);
        self.connect(b, a);
        [a, b]
    }

    pub(crate) unsafe fn connect(&self, qp: *mut ibv_qp, peer: *mut ibv_qp) {
        let way = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        let responder = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        let requester =
            IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
        let [init, rtr, rts] = match (*qp).qp_type {
            IBV_QPT_UD => [IBV_QP_QKEY, 0, 0],
            IBV_QPT_UC => [IBV_QP_ACCESS_FLAGS, way, 0],
            _ => [IBV_QP_ACCESS_FLAGS, way | responder, requester],
        };
        let mut attr = ibv_qp_attr {
            port_num: 1,
            qkey: QKEY,
            qp_access_flags: RIGHTS as u32,
            ah_attr: self.address(),
            path_mtu: IBV_MTU_1024,
            dest_qp_num: (*peer).qp_num,
            max_rd_atomic: 4,
            max_dest_rd_atomic: 4,
            min_rnr_timer: 1,
            timeout: 18,
            retry_cnt: 7,
            rnr_retry: 7,
            ..Default::default()
        };
        for mask in [
            init | IBV_QP_PORT | IBV_QP_PKEY_INDEX,
            rtr,
            rts | IBV_QP_SQ_PSN,
        ] {
            attr.qp_state += 1;
            assert_eq!(ibv_modify_qp(qp, &mut attr, mask | IBV_QP_STATE), 0);
        }
    }

    /// Posts a request, and gives its completion.
    pub(crate) unsafe fn run(&self, qp: *mut ibv_qp, wr: ibv_send_wr, list: &[ibv_sge]) -> ibv_wc {
        assert_eq!(post(qp, wr, list), 0);
        next((*qp).send_cq)
    }

    /// Sends a message that a posted receive awaits, and gives the receive's completion.
    pub(crate) unsafe fn deliver(
        &self,
        qp: *mut ibv_qp,
        wr: ibv_send_wr,
        list: &[ibv_sge],
    ) -> ibv_wc {
        let mut both = [self.run(qp, wr, list), next(self.cq)];
        both.sort_by_key(|wc| wc.opcode);
        assert_eq!(both.map(|wc| wc.status), [IBV_WC_SUCCESS; 2]);
        assert_eq!(both[0].wr_id, wr.wr_id);
        both[1]
    }
}

impl Drop for Rig {
    /// Whatever the test has left goes with the context.
    fn drop(&mut self) {
        unsafe {
            assert_eq!(ibv_close_device(self.context), 0);
            drop(Box::from_raw(self.memory));
        }
    }
}
