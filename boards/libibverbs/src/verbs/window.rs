//! Memory windows.

use alloc::sync::Arc;
use core::ffi::c_int;
use core::ptr;

use bareverbs::driver::{Region, WindowKind};

use super::object::{Kind, Object};
use super::{Pd, deregister, ibv_post_send};
use crate::abi::*;
use crate::call;
use crate::device::Core;
use crate::error::{Error, Result};
use crate::lock::SpinLock;

struct Mw {
    key: SpinLock<Option<Region>>,
    _pd: Arc<Object<Pd>>,
}

impl Kind for Mw {
    type C = ibv_mw;

    fn release(mw: &Object<Self>, core: &mut Core) -> Result<()> {
        deregister(core, mw.key.lock().take())
    }
}

/// Takes every window from the card, which cannot shut down in good order while one is bound.
#[cfg(target_os = "linux")]
pub(crate) fn withdraw_windows(core: &mut Core) -> Result<()> {
    let objects = core
        .verbs
        .objects
        .values()
        .map(|it| &**it as &dyn core::any::Any);
    let windows = objects.filter_map(|it| it.downcast_ref::<Object<Mw>>());
    let keys: alloc::vec::Vec<_> = windows.map(|mw| mw.key.lock().take()).collect();
    keys.into_iter().try_for_each(|key| deregister(core, key))
}

pub(super) fn window_kind(kind: u32) -> Result<WindowKind> {
    match kind {
        IBV_MW_TYPE_1 => Ok(WindowKind::Type1),
        IBV_MW_TYPE_2 => Ok(WindowKind::Type2),
        _ => Err(Error::invalid("a window is of type 1 or 2")),
    }
}

pub unsafe extern "C" fn ibv_alloc_mw(pd: *mut ibv_pd, r#type: u32) -> *mut ibv_mw {
    call::pointer("ibv_alloc_mw", || {
        // SAFETY: the program's promise.
        let (domain, kind) = (unsafe { Object::enter(pd) }?, window_kind(r#type)?);
        let (context, core) = (domain.context.clone(), &mut *domain.lock_device()?);
        let key = core.run(|device| device.create_raw_window(&domain.0, kind))?;
        let rkey = key.remote().key.get();
        let mw = Mw {
            key: SpinLock::new(Some(key)),
            _pd: domain,
        };
        let c = |handle| ibv_mw {
            context: context.handle(),
            pd,
            rkey,
            handle,
            r#type,
        };
        Ok(Object::create(core, &context, mw, c).handle())
    })
}

pub unsafe extern "C" fn ibv_dealloc_mw(mw: *mut ibv_mw) -> c_int {
    // SAFETY: the program's promise.
    call::errno("ibv_dealloc_mw", || unsafe { Object::<Mw>::destroy(mw) })
}

pub unsafe extern "C" fn ibv_bind_mw(
    qp: *mut ibv_qp,
    mw: *mut ibv_mw,
    bind: *mut ibv_mw_bind,
) -> c_int {
    // SAFETY: the program's promise.
    unsafe {
        // Each bind has the next of the 256 keys.
        let [tag, rest @ ..] = (*mw).rkey.to_le_bytes();
        let rkey = u32::from_le_bytes([tag.wrapping_add(1), rest[0], rest[1], rest[2]]);
        let mut wr = ibv_send_wr {
            wr_id: (*bind).wr_id,
            opcode: IBV_WR_BIND_MW,
            send_flags: (*bind).send_flags,
            bind_mw: BindMw {
                mw,
                rkey,
                bind_info: (*bind).bind_info,
            },
            ..Default::default()
        };
        let errno = ibv_post_send(qp, &mut wr, &mut ptr::null_mut());
        if errno == 0 {
            (*mw).rkey = rkey;
        }
        errno
    }
}
