//! Making and destroying queue pairs.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ffi::c_int;

use bareverbs::driver::queue::{self, QpOptions};
use bareverbs::driver::verbs::QueuePair;
use bareverbs::driver::{self, QKey};
use bareverbs::{DeviceError, Gid, PortNumber};

use super::object::{Kind, Object};
use super::{Context, Cq, Pd, SharedQueue, Srq, Xrcd, qp_limits};
use crate::abi::*;
use crate::call;
use crate::card::Card;
use crate::device::{Core, Device};
use crate::error::{Error, Result, ensure};
use crate::lock::{Held, SpinLock};

/// What the data path needs of a queue pair.
pub(super) struct Work {
    pub(super) qp: QueuePair<Card>,
    pub(super) kind: u32,
    /// What every send has beside its own.
    pub(super) send_flags: u32,
    pub(super) is_ethernet: bool,
    pub(super) srq: Option<Arc<SharedQueue>>,
    pub(super) device: &'static Device,
}

/// A queue pair on the card, which its CQs and each opening of an XRC target share.
pub(super) struct Queues {
    pub(super) work: SpinLock<Work>,
    pub(super) name: queue::Qp,
    /// Its sizes, and the attributes that have been set.
    settings: SpinLock<ibv_qp_attr>,
    pub(super) groups: SpinLock<Vec<Gid>>,
    /// It does not get what it sends to a group itself.
    pub(super) blocks_loopback: bool,
}

pub(super) struct Qp {
    pub(super) queues: Arc<Queues>,
    links: Links,
}

/// What a queue pair keeps busy.
#[derive(Default)]
struct Links {
    pd: Option<Arc<Object<Pd>>>,
    /// For sends, then any other for receives.
    cqs: Vec<Arc<Object<Cq>>>,
    srq: Option<Arc<Object<Srq>>>,
    xrcd: Option<Arc<Object<Xrcd>>>,
}

impl Qp {
    pub(super) fn settings(&self) -> Held<'_, ibv_qp_attr> {
        self.queues.settings.lock()
    }

    /// Drops its completions, once the card has let go of it.
    pub(super) fn purge(&self) {
        let qpn = self.queues.name.number().get();
        for cq in &self.links.cqs {
            cq.poller.lock().purge(|wc| wc.qp_num == qpn);
        }
    }
}

impl Kind for Qp {
    type C = ibv_qp;

    fn release(qp: &Object<Self>, core: &mut Core) -> Result<()> {
        ensure(
            qp.queues.groups.lock().is_empty(),
            EBUSY,
            "it is still attached to a group",
        )?;
        let (name, qpn) = (qp.queues.name, qp.queues.name.number().get());
        let openings = core.verbs.qps.entry(qpn).or_default();
        openings.retain(|other| !core::ptr::eq(other.as_ptr(), qp));
        if openings.is_empty() {
            core.verbs.qps.remove(&qpn);
            // A card that fails to give it up is reset.
            _ = core.run(|device| device.destroy_qp(name));
            qp.purge();
            qp.links
                .cqs
                .iter()
                .for_each(|cq| cq.poller.lock().remove(qpn));
        }
        Ok(())
    }

    fn abandon(&self) {
        // The driver detaches what it destroys.
        self.queues.groups.lock().clear();
    }
}

impl Links {
    /// # Safety
    ///
    /// The pointers are those of a call from C.
    unsafe fn new(context: &Context, attr: &ibv_qp_init_attr_ex) -> Result<Self> {
        let (mut links, has) = (Self::default(), |bit| attr.comp_mask & bit != 0);
        // SAFETY: the caller's promise.
        unsafe {
            if attr.qp_type == IBV_QPT_XRC_RECV {
                ensure(
                    has(IBV_QP_INIT_ATTR_XRCD),
                    EINVAL,
                    "an XRC target needs a domain",
                )?;
                links.xrcd = Some(Object::share(attr.xrcd, context)?);
                return Ok(links);
            }
            ensure(
                has(IBV_QP_INIT_ATTR_PD),
                EINVAL,
                "a protection domain is needed",
            )?;
            links.pd = Some(Object::share(attr.pd, context)?);
            links.cqs.push(Object::share(attr.send_cq.cast(), context)?);
            if attr.qp_type != IBV_QPT_XRC_SEND {
                links.srq = Object::share_any(attr.srq, context)?;
                if attr.recv_cq != attr.send_cq {
                    links.cqs.push(Object::share(attr.recv_cq.cast(), context)?);
                }
            }
        }
        Ok(links)
    }

    fn options(
        &self,
        attr: &ibv_qp_init_attr_ex,
        card: &driver::Capabilities,
    ) -> Result<QpOptions> {
        let first_port = card.ports().next().unwrap_or(PortNumber::One);
        let options = match (attr.qp_type, &self.xrcd) {
            (_, Some(xrcd)) => return Ok(QpOptions::xrc_target(&xrcd.0.xrc)),
            (IBV_QPT_RC, _) => QpOptions::reliable(),
            (IBV_QPT_UC, _) => QpOptions::unreliable(),
            (IBV_QPT_UD, _) => QpOptions::datagram(first_port, QKey::new(0)),
            (IBV_QPT_XRC_SEND, _) => QpOptions::xrc_initiator(),
            (IBV_QPT_RAW_PACKET, _) => {
                return Err(Error::new(EOPNOTSUPP, "raw Ethernet is not offered"));
            }
            _ => return Err(Error::invalid("there is no such kind of queue pair")),
        };
        let (mut cap, (depth, most_segments)) = (attr.cap, qp_limits(card));
        if self.srq.is_some() || attr.qp_type == IBV_QPT_XRC_SEND {
            (cap.max_recv_wr, cap.max_recv_sge) = (0, 0);
        }
        let segments = cap.max_send_sge.max(cap.max_recv_sge);
        ensure(
            cap.max_send_wr.max(cap.max_recv_wr) <= depth,
            EINVAL,
            "a queue is deeper than max_qp_wr",
        )?;
        ensure(
            segments <= most_segments,
            EINVAL,
            "a list is longer than max_sge",
        )?;
        let options = options
            .send_depth(cap.max_send_wr)
            .receive_depth(cap.max_recv_wr);
        Ok(options.segments(segments).inline(cap.max_inline_data))
    }

    fn create(
        &self,
        device: &mut driver::Device<Card>,
        options: &QpOptions,
    ) -> core::result::Result<QueuePair<Card>, DeviceError> {
        if let Some(domain) = self.xrcd.as_ref().map(|xrcd| &xrcd.0) {
            return QueuePair::create(device, &domain.pd, options, &domain.cq, &domain.cq, None);
        }
        // Only the holder of the device's lock takes two of these, so their order does not matter.
        let cqs: Vec<_> = self.cqs.iter().map(|cq| cq.poller.lock()).collect();
        let srq = self.srq.as_ref().map(|srq| srq.queue.lock());
        let (Some(pd), Some(sends), Some(receives)) = (&self.pd, cqs.first(), cqs.last()) else {
            return Err(DeviceError::Invalid(
                "a domain and a completion queue are needed",
            ));
        };
        let srq = srq.as_ref().and_then(|srq| srq.as_ref());
        QueuePair::create(device, &pd.0, options, &sends.ring, &receives.ring, srq)
    }
}

/// Gives the program a handle of `queues`.
fn open(core: &mut Core, context: &Arc<Context>, qp: Qp, c: ibv_qp) -> *mut ibv_qp {
    let qp_num = qp.queues.name.number().get();
    let qp = Object::create(core, context, qp, |handle| ibv_qp {
        context: context.handle(),
        handle,
        qp_num,
        ..c
    });
    core.verbs
        .qps
        .entry(qp_num)
        .or_default()
        .push(Arc::downgrade(&qp));
    qp.handle()
}

/// Makes a queue pair, and puts the sizes that it has in `attr`.
///
/// # Safety
///
/// The pointers are those of a call from C.
unsafe fn create(context: *mut ibv_context, attr: &mut ibv_qp_init_attr_ex) -> Result<*mut ibv_qp> {
    // SAFETY: the caller's promise.
    let context = unsafe { Context::share(context) }?;
    let core = &mut *context.device.lock()?;
    // SAFETY: likewise.
    let links = unsafe { Links::new(&context, attr) }?;
    let options = links.options(attr, core.node.device().capabilities())?;
    let qp = core.attempt(|device| links.create(device, &options))?;
    let (name, sizes, sends) = (qp.handle(), qp.sizes(), u32::from(links.xrcd.is_none()));
    attr.cap = ibv_qp_cap {
        max_send_wr: sizes.send_depth * sends,
        max_recv_wr: sizes.receive_depth,
        max_send_sge: sizes.segments * sends,
        max_recv_sge: sizes.segments * u32::from(sizes.receive_depth != 0),
        max_inline_data: sizes.inline * sends,
    };
    let work = Work {
        qp,
        kind: attr.qp_type,
        send_flags: IBV_SEND_SIGNALED * u32::from(attr.sq_sig_all != 0),
        is_ethernet: false,
        srq: links.srq.as_ref().map(|srq| srq.queue.clone()),
        device: context.device,
    };
    let queues = Arc::new(Queues {
        work: SpinLock::new(work),
        name,
        settings: SpinLock::new(ibv_qp_attr {
            cap: attr.cap,
            ..Default::default()
        }),
        groups: SpinLock::default(),
        blocks_loopback: attr.create_flags != 0,
    });
    (links.cqs.iter()).for_each(|cq| cq.poller.lock().add(name.number().get(), &queues));
    let c = ibv_qp {
        qp_context: attr.qp_context,
        pd: links
            .pd
            .as_ref()
            .map_or(core::ptr::null_mut(), Object::handle),
        send_cq: attr.send_cq,
        recv_cq: attr.recv_cq,
        srq: attr.srq,
        qp_type: attr.qp_type,
        ..Default::default()
    };
    Ok(open(core, &context, Qp { queues, links }, c))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_qp(
    pd: *mut ibv_pd,
    attr: *mut ibv_qp_init_attr,
) -> *mut ibv_qp {
    // SAFETY: the program's promise. The longer structure starts with the shorter.
    call::pointer("ibv_create_qp", || unsafe {
        let mut all = ibv_qp_init_attr_ex::default();
        (&raw mut all)
            .cast::<ibv_qp_init_attr>()
            .write(*call::input(attr)?);
        (all.comp_mask, all.pd) = (IBV_QP_INIT_ATTR_PD, pd);
        create(call::input(pd)?.context, &mut all).inspect(|_| (*attr).cap = all.cap)
    })
}

pub unsafe extern "C" fn ibv_create_qp_ex(
    context: *mut ibv_context,
    attr: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    const KNOWN: u32 = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD | IBV_QP_INIT_ATTR_CREATE_FLAGS;
    // SAFETY: the program's promise.
    call::pointer("ibv_create_qp_ex", || unsafe {
        let mut all = *call::input(attr)?;
        all.create_flags *= u32::from(all.comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS != 0);
        let has_flags = all.create_flags & !IBV_QP_CREATE_BLOCK_SELF_MCAST_LB != 0;
        let why = "ibv_wr_* and Ethernet offloads are not offered";
        ensure(all.comp_mask & !KNOWN == 0 && !has_flags, EOPNOTSUPP, why)?;
        create(context, &mut all).inspect(|_| (*attr).cap = all.cap)
    })
}

pub unsafe extern "C" fn ibv_open_qp(
    context: *mut ibv_context,
    attr: *mut ibv_qp_open_attr,
) -> *mut ibv_qp {
    const NEEDED: u32 = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
    // SAFETY: the program's promise.
    call::pointer("ibv_open_qp", || unsafe {
        let (context, attr) = (Context::share(context)?, call::input(attr)?);
        let is_whole = attr.comp_mask & !IBV_QP_OPEN_ATTR_CONTEXT == NEEDED
            && attr.qp_type == IBV_QPT_XRC_RECV;
        ensure(
            is_whole,
            EINVAL,
            "only an XRC target can be opened, by its number and domain",
        )?;
        let core = &mut *context.device.lock()?;
        let xrcd = Object::<Xrcd>::share(attr.xrcd, &context)?;
        let is_in_it = |qp: &Arc<Object<Qp>>| {
            qp.links
                .xrcd
                .as_ref()
                .is_some_and(|its| Arc::ptr_eq(&its.0, &xrcd.0))
        };
        let found = core.verbs.qps(attr.qp_num).find(is_in_it);
        let queues = found
            .ok_or(Error::invalid(
                "the domain has no such queue pair in this process",
            ))?
            .queues
            .clone();
        let mut c = ibv_qp {
            qp_type: attr.qp_type,
            ..Default::default()
        };
        if attr.comp_mask & IBV_QP_OPEN_ATTR_CONTEXT != 0 {
            c.qp_context = attr.qp_context;
        }
        let links = Links {
            xrcd: Some(xrcd),
            ..Links::default()
        };
        Ok(open(core, &context, Qp { queues, links }, c))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int {
    // SAFETY: the program's promise.
    call::errno("ibv_destroy_qp", || unsafe { Object::<Qp>::destroy(qp) })
}
