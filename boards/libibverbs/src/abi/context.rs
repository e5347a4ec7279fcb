//! An open device, and the tables through which the header's inline functions call.

use core::ffi::{c_int, c_void};

use super::*;
use crate::sys::PthreadMutex;

/// Posts a list of `W` to a `Q`, and says which was refused.
pub type Post<Q, W> = Option<unsafe extern "C" fn(*mut Q, *mut W, *mut *mut W) -> c_int>;
/// Makes a `T` with the attributes `A`.
pub type Create<A, T> = Option<unsafe extern "C" fn(*mut ibv_context, *mut A) -> *mut T>;

c_structs! {
    STRUCTS:

    struct ibv_context_ops {
        _compat_query_device: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_device_attr) -> c_int>,
        _compat_query_port: Option<unsafe extern "C" fn(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int>,
        _before_windows: [usize; 5],
        alloc_mw: Option<unsafe extern "C" fn(*mut ibv_pd, u32) -> *mut ibv_mw>,
        bind_mw: Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_mw, *mut ibv_mw_bind) -> c_int>,
        dealloc_mw: Option<unsafe extern "C" fn(*mut ibv_mw) -> c_int>,
        _before_polls: usize,
        poll_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int>,
        req_notify_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int>,
        _before_srq: [usize; 7],
        post_srq_recv: Post<ibv_srq, ibv_recv_wr>,
        _before_posts: [usize; 4],
        post_send: Post<ibv_qp, ibv_send_wr>,
        post_recv: Post<ibv_qp, ibv_recv_wr>,
        _rest: [usize; 5],
    }

    struct ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        mutex: PthreadMutex,
        abi_compat: *mut c_void,
    }

    struct verbs_context {
        query_port: Option<unsafe extern "C" fn(*mut ibv_context, u8, *mut ibv_port_attr, usize) -> c_int>,
        _before_modify_cq: [usize; 16],
        modify_cq: Option<unsafe extern "C" fn(*mut ibv_cq, *mut ibv_modify_cq_attr) -> c_int>,
        _before_create_cq: [usize; 7],
        create_cq_ex: Create<ibv_cq_init_attr_ex, ibv_cq_ex>,
        _private: usize,
        query_device_ex: Option<unsafe extern "C" fn(*mut ibv_context, *const u32, *mut ibv_device_attr_ex, usize) -> c_int>,
        _flows: [usize; 4],
        open_qp: Create<ibv_qp_open_attr, ibv_qp>,
        create_qp_ex: Create<ibv_qp_init_attr_ex, ibv_qp>,
        get_srq_num: Option<unsafe extern "C" fn(*mut ibv_srq, *mut u32) -> c_int>,
        create_srq_ex: Create<ibv_srq_init_attr_ex, ibv_srq>,
        open_xrcd: Create<ibv_xrcd_init_attr, ibv_xrcd>,
        close_xrcd: Option<unsafe extern "C" fn(*mut ibv_xrcd) -> c_int>,
        _placeholder: u64,
        sz: usize,
        context: ibv_context,
    }
}
