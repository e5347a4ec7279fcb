//! An ID's queue pair and shared receive queue, with completion queues where the program gives none.

use core::ffi::c_int;
use core::{mem, ptr};

use super::abi::*;
use super::{Id, made};
use crate::abi::*;
use crate::call;
use crate::error::{Error, Result, ensure};
use crate::verbs::*;

const O_CREAT: c_int = 0o100;

type Side = fn(&mut rdma_cm_id) -> (&mut *mut ibv_cq, &mut *mut ibv_comp_channel);
const SEND: Side = |id| (&mut id.send_cq, &mut id.send_cq_channel);
const RECEIVE: Side = |id| (&mut id.recv_cq, &mut id.recv_cq_channel);

// Every pointer in an ID is null or an object of libibverbs, which each `unsafe` here relies on.
impl Id {
    fn context(self) -> Result<*mut ibv_context> {
        let context = Some(self.get().verbs).filter(|context| !context.is_null());
        context.ok_or(Error::invalid("the ID is not bound to a device"))
    }

    /// The program's CQ if it has `given` one, and else the ID's, which is made if it needs `entries`.
    fn cq(self, side: Side, given: *mut ibv_cq, entries: u32) -> Result<*mut ibv_cq> {
        let own = self.update(|id| *side(id).0);
        if !given.is_null() {
            let why = "the ID has another completion queue";
            return ensure(own.is_null() || own == given, EINVAL, why).map(|()| given);
        } else if !own.is_null() || entries == 0 {
            return Ok(own);
        }
        let (context, entries) = (self.context()?, entries.try_into().unwrap_or(c_int::MAX));
        // SAFETY: see above.
        let channel = made(unsafe { ibv_create_comp_channel(context) })?;
        self.update(|id| *side(id).1 = channel);
        // SAFETY: see above.
        let cq =
            made(unsafe { ibv_create_cq(context, entries, self.pointer().cast(), channel, 0) })?;
        self.update(|id| *side(id).0 = cq);
        Ok(cq)
    }

    /// Destroys the completion queues that nothing of the ID's needs any more.
    fn destroy_cqs(self) {
        let id = self.get();
        let is_needed = !id.qp.is_null() || id.qp_type == IBV_QPT_XRC_RECV && !id.srq.is_null();
        if is_needed {
            return;
        }
        let take = |side: Side| {
            self.update(|id| {
                let (cq, channel) = side(id);
                (
                    mem::replace(cq, ptr::null_mut()),
                    mem::replace(channel, ptr::null_mut()),
                )
            })
        };
        let [(send, send_channel), (receive, receive_channel)] = [SEND, RECEIVE].map(take);
        // SAFETY: see above.
        unsafe {
            distinct(send, receive).for_each(|cq| _ = ibv_destroy_cq(cq));
            distinct(send_channel, receive_channel).for_each(|it| _ = ibv_destroy_comp_channel(it));
        }
    }

    /// The program's domain if it has `given` one, and else the one that all IDs share.
    fn xrcd(self, given: Option<*mut ibv_xrcd>) -> Result<*mut ibv_xrcd> {
        let known = given.filter(|given| !given.is_null());
        let known = known.map_or_else(|| self.locked(|cm| Ok(cm.shared.xrcd)), Ok)?;
        if !known.is_null() {
            return Ok(known);
        }
        let mut attributes = ibv_xrcd_init_attr {
            comp_mask: IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
            fd: -1,
            oflags: O_CREAT,
        };
        // SAFETY: see above.
        let new = made(unsafe { ibv_open_xrcd(self.context()?, &mut attributes) })?;
        let first = self.locked(|cm| {
            cm.shared.xrcd = if cm.shared.xrcd.is_null() {
                new
            } else {
                cm.shared.xrcd
            };
            cm.state.shared = Some(cm.shared);
            Ok(cm.shared.xrcd)
        })?;
        if first != new {
            // SAFETY: nothing has used it.
            unsafe { ibv_close_xrcd(new) };
        }
        Ok(first)
    }

    /// # Safety
    ///
    /// The objects that `attributes` names are good.
    unsafe fn create_qp_ex(self, attributes: &mut ibv_qp_init_attr_ex) -> Result<()> {
        let (id, context) = (self.get(), self.context()?);
        ensure(id.qp.is_null(), EINVAL, "the ID has a queue pair already")?;
        if attributes.comp_mask & IBV_QP_INIT_ATTR_PD == 0 || attributes.pd.is_null() {
            attributes.comp_mask |= IBV_QP_INIT_ATTR_PD;
            attributes.pd = id.pd;
        }
        // SAFETY: the caller's promise.
        let is_ours = unsafe { call::input(attributes.pd) }?.context == context;
        ensure(is_ours, EINVAL, "the domain is not of the ID's context")?;
        if id.qp_type == IBV_QPT_XRC_RECV {
            let has_xrcd = attributes.comp_mask & IBV_QP_INIT_ATTR_XRCD != 0;
            attributes.xrcd = self.xrcd(has_xrcd.then_some(attributes.xrcd))?;
            attributes.comp_mask |= IBV_QP_INIT_ATTR_XRCD;
        }
        if attributes.srq.is_null() {
            attributes.srq = id.srq;
        }
        let states: &[u32] = match attributes.qp_type {
            IBV_QPT_UD => &[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS],
            _ => &[IBV_QPS_INIT],
        };
        // SAFETY: the caller's promise.
        let mut create = || unsafe {
            attributes.send_cq = self.cq(SEND, attributes.send_cq, attributes.cap.max_send_wr)?;
            attributes.recv_cq =
                self.cq(RECEIVE, attributes.recv_cq, attributes.cap.max_recv_wr)?;
            let qp = made(ibv_create_qp_ex(context, attributes))?;
            (self.take_through(qp, states)).inspect_err(|_| _ = ibv_destroy_qp(qp))?;
            self.update(|id| (id.qp, id.pd) = (qp, attributes.pd));
            Ok(())
        };
        create().inspect_err(|_| self.destroy_cqs())
    }

    /// # Safety
    ///
    /// As for [`Self::create_qp_ex`].
    pub(super) unsafe fn create_qp(
        self,
        pd: *mut ibv_pd,
        given: &mut ibv_qp_init_attr,
    ) -> Result<()> {
        let mut extended = ibv_qp_init_attr_ex {
            comp_mask: IBV_QP_INIT_ATTR_PD,
            pd,
            ..ibv_qp_init_attr_ex::default()
        };
        // The extended attributes start with the plain ones, but for the padding at their end.
        let length = mem::offset_of!(ibv_qp_init_attr_ex, comp_mask);
        // SAFETY: both are that long; and the caller's promise.
        unsafe {
            let given = ptr::from_mut(given).cast::<u8>();
            given.copy_to_nonoverlapping((&raw mut extended).cast(), length);
            self.create_qp_ex(&mut extended)?;
            given.copy_from_nonoverlapping((&raw const extended).cast(), length);
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`Self::create_qp_ex`].
    unsafe fn create_srq(self, attributes: &mut ibv_srq_init_attr_ex) -> Result<()> {
        let (mask, context) = (attributes.comp_mask, self.context()?);
        ensure(
            mask & IBV_SRQ_INIT_ATTR_TYPE != 0,
            EINVAL,
            "the attributes name no type",
        )?;
        if mask & IBV_SRQ_INIT_ATTR_PD == 0 || attributes.pd.is_null() {
            attributes.comp_mask |= IBV_SRQ_INIT_ATTR_PD;
            attributes.pd = self.get().pd;
        }
        let mut create = || {
            if attributes.srq_type == IBV_SRQT_XRC {
                let has_xrcd = mask & IBV_SRQ_INIT_ATTR_XRCD != 0;
                attributes.xrcd = self.xrcd(has_xrcd.then_some(attributes.xrcd))?;
                if mask & IBV_SRQ_INIT_ATTR_CQ == 0 || attributes.cq.is_null() {
                    attributes.cq = self.cq(RECEIVE, ptr::null_mut(), attributes.attr.max_wr)?;
                }
                attributes.comp_mask |= IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
            }
            // SAFETY: the caller's promise.
            let srq = made(unsafe { ibv_create_srq_ex(context, attributes) })?;
            self.update(|id| id.srq = srq);
            Ok(())
        };
        create().inspect_err(|_| self.destroy_cqs())
    }

    pub(super) fn destroy_qp(self) {
        let qp = self.update(|id| mem::replace(&mut id.qp, ptr::null_mut()));
        if !qp.is_null() {
            // SAFETY: see above.
            unsafe { ibv_destroy_qp(qp) };
            self.destroy_cqs();
        }
    }

    pub(super) fn destroy_srq(self) {
        let srq = self.update(|id| mem::replace(&mut id.srq, ptr::null_mut()));
        if !srq.is_null() {
            // SAFETY: see above.
            unsafe { ibv_destroy_srq(srq) };
            self.destroy_cqs();
        }
    }
}

/// Each of the two that is not null, once.
fn distinct<T>(one: *mut T, other: *mut T) -> impl Iterator<Item = *mut T> {
    let both = [Some(one), (other != one).then_some(other)];
    both.into_iter().flatten().filter(|it| !it.is_null())
}

/// # Safety
///
/// `attributes` is null, or good for the call.
unsafe fn in_and_out<'a, T>(attributes: *mut T) -> Result<&'a mut T> {
    // SAFETY: the caller's promise.
    unsafe { attributes.as_mut() }.ok_or(Error::invalid("the attributes are null"))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_create_qp(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    attributes: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the caller's promise.
    call::minus_one("rdma_create_qp", || unsafe {
        Id::of(id)?.create_qp(pd, in_and_out(attributes)?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_create_qp_ex(
    id: *mut rdma_cm_id,
    attributes: *mut ibv_qp_init_attr_ex,
) -> c_int {
    // SAFETY: the caller's promise.
    call::minus_one("rdma_create_qp_ex", || unsafe {
        Id::of(id)?.create_qp_ex(in_and_out(attributes)?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_destroy_qp(id: *mut rdma_cm_id) {
    call::minus_one("rdma_destroy_qp", || {
        // SAFETY: the caller's promise.
        unsafe { Id::of(id) }.map(Id::destroy_qp)
    });
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_create_srq(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    attributes: *mut ibv_srq_init_attr,
) -> c_int {
    // SAFETY: the caller's promise.
    call::minus_one("rdma_create_srq", || unsafe {
        let (id, given) = (Id::of(id)?, in_and_out(attributes)?);
        let is_xrc = id.get().qp_type == IBV_QPT_XRC_RECV;
        let mut extended = ibv_srq_init_attr_ex {
            srq_context: given.srq_context,
            attr: given.attr,
            comp_mask: IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD,
            srq_type: if is_xrc { IBV_SRQT_XRC } else { IBV_SRQT_BASIC },
            pd,
            ..ibv_srq_init_attr_ex::default()
        };
        id.create_srq(&mut extended)?;
        given.attr = extended.attr;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_create_srq_ex(
    id: *mut rdma_cm_id,
    attributes: *mut ibv_srq_init_attr_ex,
) -> c_int {
    // SAFETY: the caller's promise.
    call::minus_one("rdma_create_srq_ex", || unsafe {
        Id::of(id)?.create_srq(in_and_out(attributes)?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_destroy_srq(id: *mut rdma_cm_id) {
    call::minus_one("rdma_destroy_srq", || {
        // SAFETY: the caller's promise.
        unsafe { Id::of(id) }.map(Id::destroy_srq)
    });
}
