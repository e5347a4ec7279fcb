//! Protection domains and memory regions.

use alloc::sync::Arc;
use core::ffi::{c_int, c_uint, c_void};
use core::ptr::NonNull;

use bareverbs::driver::{Region, Status};
use bareverbs::{Access, DeviceError};

use super::Context;
use super::object::{Kind, Object};
use crate::abi::*;
use crate::call;
use crate::device::Core;
use crate::error::{Error, Result, ensure};
use crate::lock::SpinLock;

pub(super) struct Pd(pub(super) bareverbs::Pd);

impl Kind for Pd {
    type C = ibv_pd;
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    call::pointer("ibv_alloc_pd", || {
        // SAFETY: the program's promise.
        let own = unsafe { Context::share(context) }?;
        let core = &mut *own.device.lock()?;
        let pd = Pd(core.attempt(|device| device.create_pd())?);
        Ok(Object::create(core, &own, pd, |handle| ibv_pd { context, handle }).handle())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: the program's promise.
    call::errno("ibv_dealloc_pd", || unsafe { Object::<Pd>::destroy(pd) })
}

impl Object<Pd> {
    /// Keeps it busy for a new object in it.
    ///
    /// # Safety
    ///
    /// As for [`Object::get`].
    pub(super) unsafe fn enter(pd: *mut ibv_pd) -> Result<Arc<Self>> {
        // SAFETY: the caller's promise.
        unsafe { Self::share(pd, &Self::get(pd)?.context) }
    }
}

const RIGHTS: [(u32, Access); 5] = [
    (IBV_ACCESS_LOCAL_WRITE, Access::LOCAL_WRITE),
    (IBV_ACCESS_REMOTE_WRITE, Access::REMOTE_WRITE),
    (IBV_ACCESS_REMOTE_READ, Access::REMOTE_READ),
    (IBV_ACCESS_REMOTE_ATOMIC, Access::REMOTE_ATOMIC),
    (IBV_ACCESS_MW_BIND, Access::BIND),
];

pub(super) fn to_access(flags: u32) -> Access {
    let granted = RIGHTS.iter().filter(|&(flag, _)| flags & flag != 0);
    granted.map(|&(_, right)| right).collect()
}

pub(super) fn from_access(access: Access) -> u32 {
    let granted = RIGHTS.iter().filter(|&&(_, right)| access.contains(right));
    granted.map(|(flag, _)| flag).sum()
}

fn region_access(flags: u32) -> Result<Access> {
    // Ten flags, relaxed ordering among them, are hints that any card may ignore.
    const KNOWN: u32 = (IBV_ACCESS_HUGETLB * 2 - 1) | (IBV_ACCESS_OPTIONAL_FIRST * 0x3ff);
    let peer_writes = flags & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) != 0;
    let is_sound = !peer_writes || flags & IBV_ACCESS_LOCAL_WRITE != 0;
    ensure(
        is_sound,
        EINVAL,
        "remote writes and atomics need IBV_ACCESS_LOCAL_WRITE",
    )?;
    ensure(flags & !KNOWN == 0, EINVAL, "an access flag is unknown")?;
    ensure(
        flags & IBV_ACCESS_ON_DEMAND == 0,
        EOPNOTSUPP,
        "the card cannot page on demand",
    )?;
    Ok(to_access(flags))
}

/// What a region opens.
#[derive(Clone)]
struct Extent {
    pd: Arc<Object<Pd>>,
    memory: NonNull<[u8]>,
    io_address: u64,
    access: Access,
}

impl Extent {
    /// # Safety
    ///
    /// The memory is the program's to give to the card.
    unsafe fn register(
        &self,
        core: &mut Core,
        mut predecessor: Option<&mut Region>,
    ) -> Result<Region> {
        let place = (self.memory, self.io_address);
        // SAFETY: the caller's promise. No Rust reference covers a program's memory.
        core.run(|device| unsafe {
            device.register_memory_at(&self.pd.0, place, self.access, predecessor.as_deref_mut())
        })
    }
}

fn memory(start: *mut c_void, len: usize) -> Result<NonNull<[u8]>> {
    ensure(
        len != 0 && start.addr().checked_add(len).is_some(),
        EINVAL,
        "the range is empty, or wraps",
    )?;
    let start = NonNull::new(start.cast()).ok_or(Error::new(EFAULT, "the address is null"))?;
    Ok(NonNull::slice_from_raw_parts(start, len))
}

/// Takes a key from the card, unless windows are bound to it.
fn close(core: &mut Core, region: &Region) -> Result<()> {
    core.settle();
    let closing = core.node.device_mut().close_region(region);
    match closing.map(|pending| core.wait(pending)) {
        Ok(Err(error)) if error.is_status(Status::WINDOWS_BOUND) => Err(error.with_errno(EBUSY)),
        // A card that has failed holds no key.
        Ok(_) | Err(DeviceError::Stale | DeviceError::NotRunning) => Ok(()),
        Err(_) if core.node.device().fault().is_some() => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Frees a key, and unpins its memory before the program can unmap that.
pub(super) fn deregister(core: &mut Core, region: Option<Region>) -> Result<()> {
    core.settle();
    let pending = region.map(|region| core.node.device_mut().deregister(region));
    match pending {
        Some(Ok(pending)) => core.wait(pending),
        // Dropping it does as much as can be done for a card that has failed.
        _ => Ok(()),
    }
}

pub(super) struct Mr(SpinLock<(Option<Region>, Extent)>);

impl Kind for Mr {
    type C = ibv_mr;

    fn release(mr: &Object<Self>, core: &mut Core) -> Result<()> {
        let (region, _) = &mut *mr.0.lock();
        region.iter().try_for_each(|region| close(core, region))?;
        deregister(core, region.take())
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: c_uint,
) -> *mut ibv_mr {
    // SAFETY: the program's promise.
    call::pointer("ibv_reg_mr", || unsafe {
        let extent = Extent {
            access: region_access(access)?,
            memory: memory(addr, length)?,
            io_address: iova,
            pd: Object::enter(pd)?,
        };
        let (context, core) = (extent.pd.context.clone(), &mut *extent.pd.lock_device()?);
        let region = extent.register(core, None)?;
        let c = ibv_mr {
            context: context.handle(),
            pd,
            addr,
            length,
            handle: 0,
            lkey: region.local_key().get(),
            rkey: region.remote().key.get(),
        };
        let mr = Mr(SpinLock::new((Some(region), extent)));
        Ok(Object::create(core, &context, mr, |handle| ibv_mr { handle, ..c }).handle())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_reg_mr_iova(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: c_int,
) -> *mut ibv_mr {
    // SAFETY: the program's promise.
    unsafe { ibv_reg_mr_iova2(pd, addr, length, iova, access.cast_unsigned()) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_reg_mr(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    access: c_int,
) -> *mut ibv_mr {
    // SAFETY: the program's promise.
    unsafe { ibv_reg_mr_iova(pd, addr, length, addr.addr() as u64, access) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_rereg_mr(
    mr: *mut ibv_mr,
    flags: c_int,
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    access: c_int,
) -> c_int {
    let changes = [
        IBV_REREG_MR_CHANGE_TRANSLATION,
        IBV_REREG_MR_CHANGE_PD,
        IBV_REREG_MR_CHANGE_ACCESS,
    ];
    let [moves, changes_pd, changes_access] = changes.map(|change| flags & change != 0);
    if flags & !changes.iter().sum::<c_int>() != 0
        || (moves && (addr.is_null() || length == 0))
        || (access != 0 && !changes_access)
    {
        call::fail(
            "ibv_rereg_mr",
            Error::invalid("the flags do not fit the arguments"),
        );
        return IBV_REREG_MR_ERR_INPUT;
    }
    // SAFETY: the program's promise.
    call::or(IBV_REREG_MR_ERR_CMD, "ibv_rereg_mr", || unsafe {
        let own = Object::<Mr>::get(mr)?;
        let core = &mut *own.lock_device()?;
        let (region, extent) = &mut *own.0.lock();
        let mut new = extent.clone();
        if moves {
            (new.memory, new.io_address) = (memory(addr, length)?, addr.addr() as u64);
        }
        if changes_pd {
            new.pd = Object::share(pd, &own.context)?;
        }
        if changes_access {
            new.access = region_access(access.cast_unsigned())?;
        }
        region.iter().try_for_each(|region| close(core, region))?;
        let successor = new.register(core, region.as_mut())?;
        ((*mr).pd, (*mr).addr, (*mr).length) = (
            new.pd.handle(),
            new.memory.as_ptr().cast(),
            new.memory.len(),
        );
        *extent = new;
        deregister(core, region.replace(successor)).map(|()| 0)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int {
    // SAFETY: the program's promise.
    call::errno("ibv_dereg_mr", || unsafe { Object::<Mr>::destroy(mr) })
}
