//! The list of devices, and opening and closing one.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::cell::UnsafeCell;
use core::ffi::{c_char, c_int};
use core::mem::offset_of;
use core::ptr;

use super::*;
use crate::abi::*;
use crate::call;
use crate::device::{Core, Device};
use crate::error::{Result, ensure};
use crate::events::EventQueue;

/// Where the original would have the device's files.
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub(crate) const SYSFS_PATH: &str = "/sys/class/infiniband/mlx4_0";

/// rdma-core's providers look behind a device to see whether it is one of theirs.
#[repr(C)]
struct Listed(ibv_device, [usize; 8]);

static LISTED: Listed = Listed(
    ibv_device {
        _ops: [0; _],
        node_type: IBV_NODE_CA,
        transport_type: IBV_TRANSPORT_IB,
        name: text("mlx4_0"),
        dev_name: text("uverbs0"),
        dev_path: text("/sys/class/infiniband_verbs/uverbs0"),
        ibdev_path: text(SYSFS_PATH),
    },
    [0; _],
);

/// As much of `text` as fits a field of C's, with its terminator.
pub(super) const fn text<const N: usize>(text: &str) -> [c_char; N] {
    let (mut field, mut index) = ([0; N], 0);
    while index < text.len() && index < N - 1 {
        field[index] = text.as_bytes()[index] as c_char;
        index += 1;
    }
    field
}

fn listed() -> *mut ibv_device {
    (&raw const LISTED).cast_mut().cast()
}

/// One opening of the device.
#[repr(C)]
pub(crate) struct Context {
    c: UnsafeCell<verbs_context>,
    pub(super) device: &'static Device,
    pub(super) events: EventQueue<ibv_async_event>,
}

// SAFETY: C's part does not change, and the events name objects that any thread may use.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub(super) fn handle(self: &Arc<Self>) -> *mut ibv_context {
        let start = Arc::as_ptr(self).cast_mut();
        start
            .wrapping_byte_add(offset_of!(verbs_context, context))
            .cast()
    }

    /// # Safety
    ///
    /// `handle` is null, or that of a context which outlives the result.
    pub(super) unsafe fn get<'a>(handle: *mut ibv_context) -> Result<&'a Self> {
        ensure(!handle.is_null(), EINVAL, "the context is null")?;
        // SAFETY: the caller's promise.
        Ok(unsafe { &*handle.byte_sub(offset_of!(verbs_context, context)).cast() })
    }

    /// # Safety
    ///
    /// As for [`get`](Self::get).
    pub(super) unsafe fn share(handle: *mut ibv_context) -> Result<Arc<Self>> {
        // SAFETY: the caller's promise; each context is an `Arc`'s.
        unsafe {
            Self::get(handle)?;
            let start = handle
                .byte_sub(offset_of!(verbs_context, context))
                .cast::<Self>();
            Arc::increment_strong_count(start);
            Ok(Arc::from_raw(start))
        }
    }

    pub(super) fn ensure_is(&self, other: &Self) -> Result<()> {
        ensure(
            ptr::eq(self, other),
            EINVAL,
            "the objects belong to different contexts",
        )
    }

    /// Destroys what the program has left, as a kernel would. Users go before what they use.
    fn clear(&self, core: &mut Core) {
        loop {
            let objects = core.verbs.objects.iter().rev();
            let serials: Vec<u64> = objects
                .filter(|(_, it)| it.is_of(self))
                .map(|(&serial, _)| serial)
                .collect();
            let before = core.verbs.objects.len();
            for serial in serials {
                let Some(object) = core.verbs.objects.remove(&serial) else {
                    continue;
                };
                if Arc::strong_count(&object) > 1 || object.abandon(core).is_err() {
                    core.verbs.objects.insert(serial, object);
                } else {
                    core::mem::forget(Arc::downgrade(&object));
                }
            }
            if core.verbs.objects.len() == before {
                return;
            }
        }
    }
}

fn tables(async_fd: c_int) -> verbs_context {
    let ops = ibv_context_ops {
        _compat_query_device: Some(ibv_query_device),
        _compat_query_port: Some(ibv_query_port),
        alloc_mw: Some(ibv_alloc_mw),
        bind_mw: Some(ibv_bind_mw),
        dealloc_mw: Some(ibv_dealloc_mw),
        poll_cq: Some(ibv_poll_cq),
        req_notify_cq: Some(ibv_req_notify_cq),
        post_srq_recv: Some(ibv_post_srq_recv),
        post_send: Some(ibv_post_send),
        post_recv: Some(ibv_post_recv),
        ..Default::default()
    };
    verbs_context {
        query_port: Some(query_port),
        modify_cq: Some(ibv_modify_cq),
        create_cq_ex: Some(ibv_create_cq_ex),
        query_device_ex: Some(query_device_ex),
        open_qp: Some(ibv_open_qp),
        create_qp_ex: Some(ibv_create_qp_ex),
        get_srq_num: Some(ibv_get_srq_num),
        create_srq_ex: Some(ibv_create_srq_ex),
        open_xrcd: Some(ibv_open_xrcd),
        close_xrcd: Some(ibv_close_xrcd),
        sz: size_of::<verbs_context>(),
        context: ibv_context {
            device: listed(),
            ops,
            cmd_fd: -1,
            async_fd,
            num_comp_vectors: 1,
            // This says that the extended table comes before it.
            abi_compat: ptr::without_provenance_mut(usize::MAX),
            ..Default::default()
        },
        ..Default::default()
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device {
    // SAFETY: it is null if the program does not want it.
    _ = unsafe { call::output(count, 1) };
    Box::into_raw(Box::new([listed(), ptr::null_mut()])).cast()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_free_device_list(list: *mut *mut ibv_device) {
    if !list.is_null() {
        // SAFETY: it came from `ibv_get_device_list`.
        drop(unsafe { Box::from_raw(list.cast::<[*mut ibv_device; 2]>()) });
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_device_name(_: *mut ibv_device) -> *const c_char {
    LISTED.0.name.as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_device_index(_: *mut ibv_device) -> c_int {
    // As with a kernel that numbers no devices.
    -1
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_device_guid(_: *mut ibv_device) -> u64 {
    call::or(0, "ibv_get_device_guid", || {
        let core = Device::get()?.lock()?;
        Ok(core.node.device().capabilities().node_guid.get().to_be())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    call::pointer("ibv_open_device", || {
        ensure(device == listed(), ENODEV, "that is no device of the list")?;
        let (device, events) = (Device::get()?, EventQueue::new()?);
        let c = UnsafeCell::new(tables(events.fd()));
        let context = Arc::new(Context { c, device, events });
        let core = &mut *device.lock()?;
        core.verbs.follow_ports(&core.node);
        core.verbs.contexts.push(context.clone());
        Ok(context.handle())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    call::minus_one("ibv_close_device", || {
        // SAFETY: the program's promise.
        let context = unsafe { Context::share(context) }?;
        if let Ok(mut core) = context.device.lock() {
            context.clear(&mut core);
            (core.verbs.contexts).retain(|other| !Arc::ptr_eq(other, &context));
        }
        Ok(())
    })
}
