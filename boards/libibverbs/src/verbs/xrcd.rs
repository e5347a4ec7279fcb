//! XRC domains. They belong to a card, and so to one process.

use alloc::sync::{Arc, Weak};
use core::ffi::c_int;

use bareverbs::driver::queue::XrcDomain;
use bareverbs::driver::verbs::CompletionQueue;

use super::Context;
use super::object::{Kind, Object};
use crate::abi::*;
use crate::card::Card;
use crate::device::Core;
use crate::error::{Result, ensure};
use crate::{call, sys};

const O_CREAT: c_int = 0o100;
const O_EXCL: c_int = 0o200;

pub(super) struct Domain {
    pub(super) xrc: XrcDomain,
    /// The card wants these of every queue pair, although a target has no use for them.
    pub(super) pd: bareverbs::Pd,
    pub(super) cq: CompletionQueue<Card>,
}

// SAFETY: the CQ is only read, under the device's lock.
unsafe impl Sync for Domain {}

impl Domain {
    fn create(core: &mut Core) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            xrc: core.attempt(|device| device.create_xrc_domain())?,
            pd: core.attempt(|device| device.create_pd())?,
            cq: core.run(|device| CompletionQueue::create(device, 1))?,
        }))
    }

    fn of_file(core: &mut Core, fd: c_int, flags: c_int) -> Result<Arc<Self>> {
        let file = sys::file_identity(fd)?;
        core.verbs
            .domains
            .retain(|_, domain| domain.strong_count() != 0);
        if let Some(domain) = core.verbs.domains.get(&file).and_then(Weak::upgrade) {
            return ensure(flags & O_EXCL == 0, EINVAL, "the file has a domain already")
                .map(|()| domain);
        }
        ensure(
            flags & O_CREAT != 0,
            EAGAIN,
            "the file has no domain in this process",
        )?;
        let domain = Self::create(core)?;
        core.verbs.domains.insert(file, Arc::downgrade(&domain));
        Ok(domain)
    }
}

pub(super) struct Xrcd(pub(super) Arc<Domain>);

impl Kind for Xrcd {
    type C = ibv_xrcd;
}

pub unsafe extern "C" fn ibv_open_xrcd(
    context: *mut ibv_context,
    attr: *mut ibv_xrcd_init_attr,
) -> *mut ibv_xrcd {
    call::pointer("ibv_open_xrcd", || {
        // SAFETY: the program's promise.
        let (own, attr) = unsafe { (Context::share(context)?, call::input(attr)?) };
        let needed = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
        ensure(
            attr.comp_mask & !needed == 0,
            EOPNOTSUPP,
            "comp_mask has an unknown bit",
        )?;
        ensure(
            attr.comp_mask == needed,
            EINVAL,
            "a file descriptor and its flags are needed",
        )?;
        let core = &mut *own.device.lock()?;
        let domain = match attr.fd {
            -1 => Domain::create(core)?,
            fd => Domain::of_file(core, fd, attr.oflags)?,
        };
        Ok(Object::create(core, &own, Xrcd(domain), |_| ibv_xrcd { context }).handle())
    })
}

pub unsafe extern "C" fn ibv_close_xrcd(xrcd: *mut ibv_xrcd) -> c_int {
    // SAFETY: the program's promise.
    call::errno("ibv_close_xrcd", || unsafe {
        Object::<Xrcd>::destroy(xrcd)
    })
}
