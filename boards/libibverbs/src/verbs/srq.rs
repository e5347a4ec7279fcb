//! Shared receive queues.

use alloc::sync::Arc;
use core::ffi::c_int;

use bareverbs::DeviceError;
use bareverbs::driver::queue::SrqOptions;
use bareverbs::driver::verbs::SharedReceiveQueue;

use super::object::{Kind, Object};
use super::{Cq, Pd, Xrcd};
use crate::abi::*;
use crate::call;
use crate::card::Card;
use crate::device::Core;
use crate::error::{Error, Result, ensure};
use crate::lock::SpinLock;

/// It is `None` once it has been destroyed.
pub(super) type SharedQueue = SpinLock<Option<SharedReceiveQueue<Card>>>;

type XrcHome = (Arc<Object<Xrcd>>, Arc<Object<Cq>>);

pub(super) struct Srq {
    pub(super) queue: Arc<SharedQueue>,
    number: u32,
    sizes: ibv_srq_attr,
    xrc: Option<XrcHome>,
    _pd: Arc<Object<Pd>>,
}

impl Kind for Srq {
    type C = ibv_srq;

    fn release(srq: &Object<Self>, core: &mut Core) -> Result<()> {
        // The queue pairs that drew on it are gone from the driver after this.
        core.settle();
        core.verbs.srqs.remove(&srq.number);
        let queue = srq.queue.lock().take();
        if let Some(pending) = queue.and_then(|queue| queue.destroy(core.node.device_mut()).ok()) {
            // A card that fails to give it up is reset.
            _ = core.wait(pending);
        }
        if let Some((_, cq)) = &srq.xrc {
            let mut poller = cq.poller.lock();
            poller.empty_ring();
            poller.xrc_srqs.remove(&srq.number);
        }
        Ok(())
    }
}

impl Srq {
    fn with<T>(
        &self,
        call: impl FnOnce(&SharedReceiveQueue<Card>) -> core::result::Result<T, DeviceError>,
    ) -> core::result::Result<T, DeviceError> {
        call(self.queue.lock().as_ref().ok_or(DeviceError::Stale)?)
    }
}

/// Gives the queue, and the sizes that it has.
///
/// # Safety
///
/// The pointers are those of a call from C.
unsafe fn create(
    attr: &ibv_srq_init_attr_ex,
    is_xrc: bool,
) -> Result<(*mut ibv_srq, ibv_srq_attr)> {
    // SAFETY: the caller's promise.
    let pd = unsafe { Object::enter(attr.pd) }?;
    let context = pd.context.clone();
    // SAFETY: likewise.
    let xrc = is_xrc.then(|| unsafe {
        Ok::<_, Error>((
            Object::<Xrcd>::share(attr.xrcd, &context)?,
            Object::<Cq>::share(attr.cq.cast(), &context)?,
        ))
    });
    let (xrc, core) = (xrc.transpose()?, &mut *pd.lock_device()?);
    let sizes = ibv_srq_attr {
        max_wr: attr.attr.max_wr.max(1),
        max_sge: attr.attr.max_sge.max(1),
        srq_limit: 0,
    };
    let options = SrqOptions::new(sizes.max_wr).segments(sizes.max_sge);
    let queue = core.run(|device| match &xrc {
        Some((xrcd, cq)) => {
            let options = options.clone().xrc(&xrcd.0.xrc);
            SharedReceiveQueue::create(device, &pd.0, &options, Some(&cq.poller.lock().ring))
        }
        None => SharedReceiveQueue::create(device, &pd.0, &options, None),
    })?;
    let number = queue.handle().number().get();
    let queue = Arc::new(SpinLock::new(Some(queue)));
    if let Some((_, cq)) = &xrc {
        cq.poller.lock().xrc_srqs.insert(number, queue.clone());
    }
    let srq = Srq {
        queue,
        number,
        sizes,
        xrc,
        _pd: pd,
    };
    let srq = Object::create(core, &context, srq, |handle| ibv_srq {
        context: context.handle(),
        srq_context: attr.srq_context,
        pd: attr.pd,
        handle,
        ..Default::default()
    });
    core.verbs.srqs.insert(number, Arc::downgrade(&srq));
    Ok((srq.handle(), sizes))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_srq(
    pd: *mut ibv_pd,
    attr: *mut ibv_srq_init_attr,
) -> *mut ibv_srq {
    // SAFETY: the program's promise.
    call::pointer("ibv_create_srq", || unsafe {
        let (given, srq) = (*call::input(attr)?, ibv_srq_init_attr_ex::default());
        let (srq_context, sizes) = (given.srq_context, given.attr);
        let (srq, sizes) = create(
            &ibv_srq_init_attr_ex {
                srq_context,
                attr: sizes,
                pd,
                ..srq
            },
            false,
        )?;
        ((*attr).attr.max_wr, (*attr).attr.max_sge) = (sizes.max_wr, sizes.max_sge);
        Ok(srq)
    })
}

pub unsafe extern "C" fn ibv_create_srq_ex(
    _: *mut ibv_context,
    attr: *mut ibv_srq_init_attr_ex,
) -> *mut ibv_srq {
    // SAFETY: the program's promise.
    call::pointer("ibv_create_srq_ex", || unsafe {
        let given = *call::input(attr)?;
        let has = |bits| given.comp_mask & bits == bits;
        let kind = if has(IBV_SRQ_INIT_ATTR_TYPE) {
            given.srq_type
        } else {
            IBV_SRQT_BASIC
        };
        ensure(
            kind <= IBV_SRQT_XRC,
            EOPNOTSUPP,
            "the card cannot match tags",
        )?;
        let for_xrc =
            (IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ) * u32::from(kind == IBV_SRQT_XRC);
        ensure(
            has(IBV_SRQ_INIT_ATTR_PD | for_xrc),
            EINVAL,
            "comp_mask lacks the PD, or XRC's domain or CQ",
        )?;
        let (srq, sizes) = create(&given, kind == IBV_SRQT_XRC)?;
        ((*attr).attr.max_wr, (*attr).attr.max_sge) = (sizes.max_wr, sizes.max_sge);
        Ok(srq)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int {
    // SAFETY: the program's promise.
    call::errno("ibv_destroy_srq", || unsafe { Object::<Srq>::destroy(srq) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_modify_srq(
    srq: *mut ibv_srq,
    attr: *mut ibv_srq_attr,
    mask: c_int,
) -> c_int {
    call::errno("ibv_modify_srq", || {
        // SAFETY: the program's promise.
        let (srq, attr) = unsafe { (Object::<Srq>::get(srq)?, call::input(attr)?) };
        ensure(
            mask & IBV_SRQ_MAX_WR == 0,
            EINVAL,
            "the card cannot resize a shared receive queue",
        )?;
        match mask & IBV_SRQ_LIMIT {
            0 => Ok(()),
            _ => (srq.lock_device()?)
                .run(|device| srq.with(|queue| queue.arm(device, attr.srq_limit))),
        }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_srq(srq: *mut ibv_srq, attr: *mut ibv_srq_attr) -> c_int {
    // SAFETY: the program's promise.
    call::errno("ibv_query_srq", || unsafe {
        let srq = Object::<Srq>::get(srq)?;
        let srq_limit =
            (srq.lock_device()?).run(|device| srq.with(|queue| queue.query_limit(device)))?;
        call::output(
            attr,
            ibv_srq_attr {
                srq_limit,
                ..srq.sizes
            },
        )
    })
}

pub unsafe extern "C" fn ibv_get_srq_num(srq: *mut ibv_srq, number: *mut u32) -> c_int {
    // SAFETY: the program's promise.
    call::errno("ibv_get_srq_num", || unsafe {
        let srq = Object::<Srq>::get(srq)?;
        ensure(
            srq.xrc.is_some(),
            EOPNOTSUPP,
            "only an XRC queue has a number for peers",
        )?;
        call::output(number, srq.number)
    })
}
