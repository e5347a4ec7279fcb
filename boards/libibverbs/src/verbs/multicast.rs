//! A queue pair's multicast groups.

use core::ffi::c_int;

use bareverbs::Gid;
use bareverbs::driver::Lid;

use super::Qp;
use super::object::Object;
use crate::abi::*;
use crate::call;
use crate::error::ensure;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_attach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, lid: u16) -> c_int {
    call::errno("ibv_attach_mcast", || {
        // SAFETY: the program's promise.
        let (qp, group) = unsafe { (Object::<Qp>::get(qp)?, Gid::from(*call::input(gid)?)) };
        let core = &mut *qp.lock_device()?;
        let (kind, is_ethernet) = {
            let work = qp.queues.work.lock();
            (work.kind, work.is_ethernet)
        };
        ensure(
            kind == IBV_QPT_UD,
            EINVAL,
            "only a datagram queue pair can join a group",
        )?;
        let is_placed = qp.settings().port_num != 0;
        ensure(
            is_ethernet || !is_placed || Lid::new(lid).is_multicast(),
            EINVAL,
            "the LID is not a group's",
        )?;
        let qpn = qp.queues.name.number();
        core.run(|device| match qp.queues.blocks_loopback {
            true => device.attach_multicast_from_others(qpn, group),
            false => device.attach_multicast(qpn, group),
        })?;
        let mut groups = qp.queues.groups.lock();
        groups.retain(|&other| other != group);
        groups.push(group);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_detach_mcast(
    qp: *mut ibv_qp,
    gid: *const ibv_gid,
    _lid: u16,
) -> c_int {
    call::errno("ibv_detach_mcast", || {
        // SAFETY: the program's promise.
        let (qp, group) = unsafe { (Object::<Qp>::get(qp)?, Gid::from(*call::input(gid)?)) };
        let core = &mut *qp.lock_device()?;
        let detached = core.run(|device| device.detach_multicast(qp.queues.name.number(), group));
        // A card that has failed has no groups.
        qp.queues.groups.lock().retain(|&other| other != group);
        detached
    })
}
