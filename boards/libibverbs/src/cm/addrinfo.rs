//! From names to addresses.

use alloc::boxed::Box;
use core::ffi::{CStr, c_char, c_int};
use core::net::SocketAddr;
use core::ptr;

use bareverbs::PKey;

use super::abi::*;
use super::address::Address;
use super::optional_address;
use crate::abi::*;
use crate::error::{Result, ensure};
use crate::{call, sys};

/// A question for the system's resolver.
#[cfg_attr(
    not(target_os = "linux"),
    expect(dead_code, reason = "firmware has no resolver")
)]
pub(crate) struct Lookup<'a> {
    pub(crate) host: Option<&'a CStr>,
    pub(crate) service: Option<&'a CStr>,
    /// Zero for any.
    pub(crate) family: c_int,
    /// No host then means every address, and otherwise the loopback one.
    pub(crate) is_passive: bool,
    pub(crate) is_numeric: bool,
    pub(crate) is_datagram: bool,
}

/// The answer without its addresses, and the source and the destination; or the resolver's error.
type Answer = core::result::Result<(rdma_addrinfo, [Option<Address>; 2]), c_int>;

fn look_up(host: Option<&CStr>, service: Option<&CStr>, hints: &rdma_addrinfo) -> Answer {
    let is_datagram = hints.ai_qp_type == IBV_QPT_UD
        || hints.ai_qp_type == 0 && matches!(hints.ai_port_space, RDMA_PS_UDP | RDMA_PS_IPOIB);
    let (is_passive, is_by_gid) = (
        hints.ai_flags & RAI_PASSIVE != 0,
        hints.ai_family == c_int::from(AF_IB),
    );
    let found = sys::look_up(&Lookup {
        host,
        service,
        family: if is_by_gid { 0 } else { hints.ai_family },
        is_passive,
        is_numeric: hints.ai_flags & RAI_NUMERICHOST != 0,
        is_datagram,
    })?;
    let (qp_type, space) = match is_datagram {
        true => (IBV_QPT_UD, RDMA_PS_UDP),
        false => (IBV_QPT_RC, RDMA_PS_TCP),
    };
    let or = |given, otherwise| if given == 0 { otherwise } else { given };
    let space = or(hints.ai_port_space, space);
    let as_written = RAI_FAMILY | RAI_NUMERICHOST;
    let address = match found {
        SocketAddr::V6(gid) if is_by_gid && hints.ai_flags & as_written == as_written => {
            Address::Ib {
                gid: (*gid.ip()).into(),
                pkey: PKey::DEFAULT,
                service: Address::Ip(found).service(space).get(),
            }
        }
        _ => Address::Ip(found),
    };
    let answer = rdma_addrinfo {
        ai_flags: hints.ai_flags & RAI_PASSIVE,
        ai_family: address.family().into(),
        ai_qp_type: or(hints.ai_qp_type, qp_type),
        ai_port_space: space,
        ..rdma_addrinfo::default()
    };
    Ok((
        answer,
        [is_passive, !is_passive].map(|it| it.then_some(address)),
    ))
}

fn allocate(address: Option<Address>) -> (*mut sockaddr, u32) {
    address.map_or((ptr::null_mut(), 0), |address| {
        let (storage, length) = address.stored();
        (Box::into_raw(Box::new(storage)).cast(), length)
    })
}

/// Fails with -1 and `errno`, or with one of `getaddrinfo`'s own codes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_getaddrinfo(
    host: *const c_char,
    service: *const c_char,
    hints: *const rdma_addrinfo,
    result: *mut *mut rdma_addrinfo,
) -> c_int {
    // SAFETY: the caller's promise.
    call::or(-1, "rdma_getaddrinfo", || unsafe {
        call::output(result, ptr::null_mut())?;
        let [host, service] = [host, service].map(|it| (!it.is_null()).then(|| CStr::from_ptr(it)));
        let has_names = host.or(service).is_some();
        ensure(
            has_names || !hints.is_null(),
            EINVAL,
            "there is nothing to look up",
        )?;
        let hints = hints.as_ref().copied().unwrap_or_default();
        let hinted = |address, length| -> Result<_> {
            optional_address(if length == 0 { ptr::null() } else { address })
        };
        let (mut answer, [source, destination]) =
            match has_names.then(|| look_up(host, service, &hints)) {
                Some(Ok(found)) => found,
                Some(Err(code)) => return Ok(code),
                None => {
                    let answer = rdma_addrinfo {
                        ai_flags: hints.ai_flags,
                        ai_family: hints.ai_family,
                        ai_qp_type: hints.ai_qp_type,
                        ai_port_space: hints.ai_port_space,
                        ..rdma_addrinfo::default()
                    };
                    (answer, [None, hinted(hints.ai_dst_addr, hints.ai_dst_len)?])
                }
            };
        let source = source.or(hinted(hints.ai_src_addr, hints.ai_src_len)?);
        (answer.ai_src_addr, answer.ai_src_len) = allocate(source);
        (answer.ai_dst_addr, answer.ai_dst_len) = allocate(destination);
        call::output(result, Box::into_raw(Box::new(answer))).map(|()| 0)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_freeaddrinfo(mut list: *mut rdma_addrinfo) {
    while !list.is_null() {
        // SAFETY: it is from `rdma_getaddrinfo`, as are its addresses.
        unsafe {
            let info = Box::from_raw(list);
            for address in [info.ai_src_addr, info.ai_dst_addr] {
                if !address.is_null() {
                    drop(Box::from_raw(address.cast::<sockaddr_storage>()));
                }
            }
            list = info.ai_next;
        }
    }
}
