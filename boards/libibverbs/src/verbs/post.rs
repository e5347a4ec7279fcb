//! Posting: from C's work requests to the driver's.
//!
//! A lone request that is plain, as most are, is posted at once. Anything else is left to a function
//! that takes any list. So is a refusal, which changes nothing.

use core::ffi::c_int;
use core::{ptr, slice};

use bareverbs::driver::queue::Segment;
use bareverbs::driver::verbs::{Gather, SendWr, WrOpcode};
use bareverbs::driver::{LocalKey, QKey, Qpn, RemoteKey, SrqNumber};
use bareverbs::{PostError, RemoteSlice};

use super::object::Object;
use super::{Ah, Qp, Srq, Work, to_access, window_kind};
use crate::abi::*;
use crate::error::{Error, Result, ensure};
use crate::{call, sys};

/// More than any queue pair takes inline.
const LONGEST_INLINE: usize = 1024;

const _: () = assert!(
    cfg!(target_endian = "little"),
    "only then is an `ibv_sge` a `Segment`"
);

/// # Safety
///
/// The list is that of a request from C, which outlives the result.
#[inline]
unsafe fn segments<'a>(list: *const ibv_sge, count: c_int) -> &'a [Segment] {
    match count {
        // SAFETY: the caller's promise, and the layouts are the same.
        1.. => unsafe { slice::from_raw_parts(list.cast(), count as usize) },
        _ => &[],
    }
}

/// # Safety
///
/// `bad` is null, which some programs get away with until a post fails, or writable.
#[cold]
unsafe fn refuse<W>(name: &str, error: Error, wr: *mut W, bad: *mut *mut W) -> c_int {
    // SAFETY: the caller's promise.
    _ = unsafe { call::output(bad, wr) };
    call::fail(name, error)
}

/// Calls `post` for each request of a list from C, up to the first that is refused.
///
/// # Safety
///
/// The pointers are those of a call from C, and `next` follows the list.
#[inline(always)]
unsafe fn post_each<W>(
    name: &str,
    (mut wr, bad): (*mut W, *mut *mut W),
    next: fn(&W) -> *mut W,
    mut post: impl FnMut(&W) -> Result<()>,
) -> c_int {
    // SAFETY: the caller's promise.
    while let Some(request) = unsafe { wr.as_ref() } {
        if let Err(error) = sys::contain(|| post(request)) {
            // SAFETY: likewise.
            return unsafe { refuse(name, error, wr, bad) };
        }
        wr = next(request);
    }
    0
}

pub unsafe extern "C" fn ibv_post_recv(
    qp: *mut ibv_qp,
    wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the program's promise, which covers the memory that it posts. Only the last call can panic.
    unsafe {
        if let Some(request) = wr.as_ref().filter(|wr| wr.next.is_null())
            && let Some(mut work) = Object::<Qp>::at(qp).queues.work.try_lock()
            && receive_plain(&mut work, request)
        {
            return 0;
        }
        post_receives(qp, wr, bad)
    }
}

/// # Safety
///
/// `wr` is from a call of `ibv_post_recv`.
#[inline(always)]
unsafe fn receive_plain(work: &mut Work, wr: &ibv_recv_wr) -> bool {
    // SAFETY: the caller's promise.
    wr.num_sge == 1 && unsafe { work.qp.post_plain_receive(wr.wr_id, *wr.sg_list.cast()) }
}

#[inline(never)]
unsafe extern "C" fn post_receives(
    qp: *mut ibv_qp,
    wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the program's promise, which covers the memory that it posts.
    unsafe {
        let work = &mut *Object::<Qp>::at(qp).queues.work.lock();
        let post = |wr: &ibv_recv_wr| match receive_plain(work, wr) {
            true => Ok(()),
            false => Ok(work
                .qp
                .post_receive(wr.wr_id, segments(wr.sg_list, wr.num_sge))?),
        };
        post_each("ibv_post_recv", (wr, bad), |wr| wr.next, post)
    }
}

pub unsafe extern "C" fn ibv_post_srq_recv(
    srq: *mut ibv_srq,
    wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the program's promise, which covers the memory that it posts.
    unsafe {
        let srq = &mut *Object::<Srq>::at(srq).queue.lock();
        post_each(
            "ibv_post_srq_recv",
            (wr, bad),
            |wr| wr.next,
            |wr| {
                let srq = srq.as_mut().ok_or(PostError::Closed)?;
                Ok(srq.post(wr.wr_id, segments(wr.sg_list, wr.num_sge))?)
            },
        )
    }
}

pub unsafe extern "C" fn ibv_post_send(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the program's promise, which covers the memory that it posts.
    unsafe {
        if let Some(request) = wr.as_ref().filter(|wr| wr.next.is_null())
            && let Some(mut work) = Object::<Qp>::at(qp).queues.work.try_lock()
            && work.device.ensure_own().is_ok()
        {
            match sys::contain(
                #[inline(always)]
                || Ok(post_plain(&mut work, request)),
            ) {
                Ok(true) => return 0,
                Ok(false) => {}
                Err(_) => return refuse("ibv_post_send", Error::PANIC, wr, bad),
            }
        }
        post_sends(qp, wr, bad)
    }
}

/// Posts a send or a write of one segment on a connection, and says whether it has.
///
/// # Safety
///
/// As for [`post_any`].
#[inline(always)]
unsafe fn post_plain(work: &mut Work, wr: &ibv_send_wr) -> bool {
    if wr.num_sge != 1 || wr.send_flags & !IBV_SEND_SIGNALED != 0 {
        return false;
    }
    // SAFETY: the caller's promise.
    unsafe {
        let list = [*wr.sg_list.cast()];
        let request = |opcode| SendWr::new(wr.wr_id, opcode, Gather::List(&list));
        match wr.opcode {
            _ if (*wr.sg_list).length == 0 => false,
            IBV_WR_SEND => post(work, wr, request(WrOpcode::Send(None))).is_ok(),
            IBV_WR_RDMA_WRITE => post(work, wr, request(WrOpcode::Write(rdma(wr), None))).is_ok(),
            _ => false,
        }
    }
}

#[inline(never)]
unsafe extern "C" fn post_sends(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the program's promise, which covers the memory that it posts.
    unsafe {
        let work = &mut *Object::<Qp>::at(qp).queues.work.lock();
        // A child's doorbell would be its parent's.
        if let Err(error) = work.device.ensure_own() {
            return refuse("ibv_post_send", error, wr, bad);
        }
        let post = |wr: &ibv_send_wr| match post_plain(work, wr) {
            true => Ok(()),
            false => post_any(work, wr),
        };
        let errno = post_each("ibv_post_send", (wr, bad), |wr| wr.next, post);
        work.qp.ring_doorbell();
        errno
    }
}

/// # Safety
///
/// `request` is made from `wr`, which is from a call of `ibv_post_send`.
#[inline(always)]
unsafe fn post(
    work: &mut Work,
    wr: &ibv_send_wr,
    mut request: SendWr<'_>,
) -> core::result::Result<(), PostError> {
    request.signalled = (wr.send_flags | work.send_flags) & IBV_SEND_SIGNALED != 0;
    // SAFETY: the caller's promise.
    unsafe { work.qp.post_one(&request, wr.next.is_null()) }
}

/// # Safety
///
/// `wr` is from a call of `ibv_post_send`.
#[inline]
unsafe fn post_any(work: &mut Work, wr: &ibv_send_wr) -> Result<()> {
    let has = |flag| wr.send_flags & flag != 0;
    ensure(
        !has(IBV_SEND_IP_CSUM),
        EINVAL,
        "checksums are not offloaded",
    )?;
    // SAFETY: the caller's promise.
    unsafe {
        let (opcode, mut gathered, destination) =
            (opcode(wr)?, core::mem::MaybeUninit::uninit(), wr.wr.ud);
        let payload = match opcode {
            WrOpcode::Send(_) | WrOpcode::SendInvalidate(_) | WrOpcode::Write(..)
                if has(IBV_SEND_INLINE) =>
            {
                Gather::Inline(inline_bytes(wr, &mut gathered)?)
            }
            _ => Gather::List(segments(wr.sg_list, wr.num_sge)),
        };
        let to = match work.kind {
            IBV_QPT_UD => Some(Object::<Ah>::get(destination.ah)?.destination),
            _ => None,
        };
        let to = to.map(|to| {
            to.peer(
                Qpn::new(destination.remote_qpn),
                QKey::new(destination.remote_qkey),
            )
        });
        let mut request = SendWr::new(wr.wr_id, opcode, payload);
        (request.fence, request.solicited) = (has(IBV_SEND_FENCE), has(IBV_SEND_SOLICITED));
        request.to = to.as_ref();
        request.srq = (work.kind == IBV_QPT_XRC_SEND).then(|| SrqNumber::new(wr.qp_type));
        Ok(post(work, wr, request)?)
    }
}

/// The bytes that a request's list names. Several parts are gathered in `room`.
///
/// # Safety
///
/// As for [`post_any`].
#[inline]
unsafe fn inline_bytes<'a>(
    wr: &'a ibv_send_wr,
    room: &'a mut core::mem::MaybeUninit<[u8; LONGEST_INLINE]>,
) -> Result<&'a [u8]> {
    // SAFETY: the caller's promise.
    let parts = (0..wr.num_sge.max(0) as usize).map(|index| unsafe {
        let ibv_sge { addr, length, .. } = *wr.sg_list.add(index);
        match length {
            0 => &[][..],
            _ => {
                slice::from_raw_parts(ptr::with_exposed_provenance(addr as usize), length as usize)
            }
        }
    });
    if let (1, Some(only)) = (wr.num_sge, parts.clone().next()) {
        return Ok(only);
    }
    let (room, mut len) = (room.write([0; _]), 0);
    for part in parts {
        let place = room[len..].get_mut(..part.len());
        place
            .ok_or(Error::new(ENOMEM, "there is too much inline data"))?
            .copy_from_slice(part);
        len += part.len();
    }
    Ok(&room[..len])
}

#[inline]
fn remote(address: u64, len: u64, key: u32) -> RemoteSlice {
    let key = RemoteKey::new(key);
    RemoteSlice { address, len, key }
}

#[inline]
fn rdma(wr: &ibv_send_wr) -> RemoteSlice {
    // SAFETY: any bytes are such a member.
    let Rdma { remote_addr, rkey } = unsafe { wr.wr.rdma };
    remote(remote_addr, 0, rkey)
}

/// # Safety
///
/// As for [`post_any`].
#[inline]
unsafe fn opcode(wr: &ibv_send_wr) -> Result<WrOpcode> {
    // SAFETY: any bytes are such a member.
    let atomic = unsafe { &wr.wr.atomic };
    let word = || remote(atomic.remote_addr, 0, atomic.rkey);
    let (immediate, key) = (Some(u32::from_be(wr.imm_data)), RemoteKey::new(wr.imm_data));
    Ok(match wr.opcode {
        IBV_WR_SEND => WrOpcode::Send(None),
        IBV_WR_SEND_WITH_IMM => WrOpcode::Send(immediate),
        IBV_WR_SEND_WITH_INV => WrOpcode::SendInvalidate(key),
        IBV_WR_RDMA_WRITE => WrOpcode::Write(rdma(wr), None),
        IBV_WR_RDMA_WRITE_WITH_IMM => WrOpcode::Write(rdma(wr), immediate),
        IBV_WR_RDMA_READ => WrOpcode::Read(rdma(wr)),
        IBV_WR_ATOMIC_CMP_AND_SWP => WrOpcode::CompareSwap(word(), atomic.compare_add, atomic.swap),
        IBV_WR_ATOMIC_FETCH_AND_ADD => WrOpcode::FetchAdd(word(), atomic.compare_add),
        IBV_WR_LOCAL_INV => WrOpcode::Invalidate(key),
        // SAFETY: the caller's promise. A bind that only closes a window needs no region.
        IBV_WR_BIND_MW => unsafe {
            let BindMw {
                mw,
                rkey,
                bind_info: info,
            } = wr.bind_mw;
            WrOpcode::Bind(
                remote(info.addr, info.length, rkey),
                LocalKey::new(info.mr.as_ref().map_or(0, |mr| mr.lkey)),
                to_access(info.mw_access_flags),
                window_kind(call::input(mw)?.r#type)?,
            )
        },
        _ => return Err(Error::invalid("the card has no such opcode")),
    })
}
