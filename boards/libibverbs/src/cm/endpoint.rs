//! Synchronous IDs that are made ready in one call.

use core::ffi::c_int;
use core::ptr;

use super::abi::*;
use super::address::Address;
use super::{Id, blocking, optional_address, outcome_of};
use crate::abi::*;
use crate::call::{self, guarded};
use crate::error::{Error, Result, ensure};

impl Id {
    /// # Safety
    ///
    /// As for `rdma_create_ep`.
    unsafe fn prepare(
        self,
        info: &rdma_addrinfo,
        pd: *mut ibv_pd,
        mut attributes: Option<&mut ibv_qp_init_attr>,
    ) -> Result<()> {
        if let Some(attributes) = &mut attributes {
            attributes.qp_type = info.ai_qp_type;
        }
        if info.ai_flags & RAI_PASSIVE != 0 {
            // SAFETY: the caller's promise.
            let source = unsafe { Address::read(info.ai_src_addr) }?;
            self.update(|id| id.pd = pd);
            return guarded(|| {
                self.locked(|cm| {
                    cm.state.record(self).template = attributes.copied();
                    cm.bind(self, source)
                })
            });
        }
        // SAFETY: the caller's promise.
        let (from, to) = unsafe {
            (
                optional_address(info.ai_src_addr)?,
                Address::read(info.ai_dst_addr)?,
            )
        };
        self.perform(|| self.locked(|cm| cm.resolve_address(self, from, to, 0)))?;
        self.perform(|| self.locked(|cm| cm.resolve_route(self, 0)))?;
        attributes.map_or(Ok(()), |attributes| {
            // SAFETY: the caller's promise.
            guarded(|| unsafe { self.create_qp(pd, attributes) })
        })
    }

    fn destroy_endpoint(self) -> Result<()> {
        self.destroy_qp();
        self.destroy_srq();
        self.destroy()
    }

    /// The ID of the request that `event` brings this listener, with its queue pair.
    fn take_request(self, event: &rdma_cm_event) -> Result<Self> {
        outcome_of(event)?;
        ensure(
            event.event == RDMA_CM_EVENT_CONNECT_REQUEST,
            EINVAL,
            "the event is no request",
        )?;
        // SAFETY: it is this library's, and the program does not have it yet.
        let request = unsafe { Self::of(event.id) }?;
        if let Some(mut attributes) = self.locked(|cm| Ok(cm.state.record(self).template))? {
            // SAFETY: the program has promised these to `rdma_create_ep`.
            let created = unsafe { request.create_qp(self.get().pd, &mut attributes) };
            created.inspect_err(|_| _ = request.destroy())?;
        }
        Ok(request)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_create_ep(
    id: *mut *mut rdma_cm_id,
    info: *mut rdma_addrinfo,
    pd: *mut ibv_pd,
    attributes: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the caller's promise.
    blocking("rdma_create_ep", || unsafe {
        call::output(id, ptr::null_mut())?;
        let info = call::input(info)?;
        let new =
            guarded(|| Id::create(None, ptr::null_mut(), info.ai_port_space, info.ai_qp_type))?;
        let prepared = new.prepare(info, pd, attributes.as_mut());
        prepared.inspect_err(|_| _ = guarded(|| new.destroy_endpoint()))?;
        call::output(id, new.pointer())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_destroy_ep(id: *mut rdma_cm_id) {
    call::minus_one("rdma_destroy_ep", || {
        // SAFETY: the caller's promise.
        unsafe { Id::of(id) }?.destroy_endpoint()
    });
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_get_request(
    listener: *mut rdma_cm_id,
    id: *mut *mut rdma_cm_id,
) -> c_int {
    // SAFETY: the caller's promise.
    blocking("rdma_get_request", || unsafe {
        call::output(id, ptr::null_mut())?;
        let listener = Id::of(listener)?;
        let channel = guarded(|| listener.own_channel())?;
        let channel = channel.ok_or(Error::invalid("the listener is not synchronous"))?;
        listener.acknowledge_own_event();
        let event = channel.next()?;
        let request = guarded(|| listener.take_request(&*event));
        request.unwrap_or(listener).update(|id| id.event = event);
        call::output(id, request?.pointer())
    })
}
