//! Extended completion queues, whose completions are read field by field.

use core::ffi::c_int;

use super::object::Object;
use super::{Cq, cq, ibv_poll_cq};
use crate::abi::*;
use crate::call;
use crate::error::ensure;

pub unsafe extern "C" fn ibv_create_cq_ex(
    context: *mut ibv_context,
    attr: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    // SAFETY: the program's promise.
    call::pointer("ibv_create_cq_ex", || unsafe {
        let attr = call::input(attr)?;
        ensure(
            attr.comp_mask & !IBV_CQ_INIT_ATTR_MASK_FLAGS == 0,
            EINVAL,
            "comp_mask has an unknown bit",
        )?;
        let is_plain = attr.comp_mask == 0 || attr.flags & !IBV_CREATE_CQ_ATTR_SINGLE_THREADED == 0;
        ensure(is_plain, EOPNOTSUPP, "the card cannot ignore an overrun")?;
        ensure(
            attr.wc_flags & !IBV_WC_STANDARD_FLAGS == 0,
            EOPNOTSUPP,
            "completions have only the standard fields",
        )?;
        cq::create(context, attr)
    })
}

/// The table of an extended CQ.
pub(super) fn extended() -> ibv_cq_ex {
    macro_rules! read {
        ($field:ident: $type:ty) => {{
            unsafe extern "C" fn read(cq: *mut ibv_cq_ex) -> $type {
                // SAFETY: the program has started a poll, and the hold goes on.
                core::mem::ManuallyDrop::new(unsafe { Object::<Cq>::at(cq).current.resume() })
                    .$field
                    .into()
            }
            Some(read)
        }};
    }
    ibv_cq_ex {
        start_poll: Some(start_poll),
        next_poll: Some(next_poll),
        end_poll: Some(end_poll),
        read_opcode: read!(opcode: u32),
        read_vendor_err: read!(vendor_err: u32),
        read_byte_len: read!(byte_len: u32),
        read_imm_data: read!(imm_data: u32),
        read_qp_num: read!(qp_num: u32),
        read_src_qp: read!(src_qp: u32),
        read_wc_flags: read!(wc_flags: u32),
        read_slid: read!(slid: u32),
        read_sl: read!(sl: u8),
        read_dlid_path_bits: read!(dlid_path_bits: u8),
        ..Default::default()
    }
}

unsafe extern "C" fn start_poll(cq: *mut ibv_cq_ex, comp_mask: *mut u32) -> c_int {
    // SAFETY: the program's promise.
    unsafe {
        if comp_mask.as_ref().is_some_and(|&mask| mask != 0) {
            return EINVAL;
        }
        core::mem::forget(Object::<Cq>::at(cq).current.lock());
        let errno = next_poll(cq);
        if errno != 0 {
            end_poll(cq);
        }
        errno
    }
}

unsafe extern "C" fn next_poll(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the program has started a poll, and the hold goes on.
    unsafe {
        let mut current = core::mem::ManuallyDrop::new(Object::<Cq>::at(cq).current.resume());
        match ibv_poll_cq(cq.cast(), 1, &mut **current) {
            0 => ENOENT,
            1 => {
                ((*cq).wr_id, (*cq).status) = (current.wr_id, current.status);
                0
            }
            _ => EIO,
        }
    }
}

unsafe extern "C" fn end_poll(cq: *mut ibv_cq_ex) {
    // SAFETY: the program has started a poll.
    drop(unsafe { Object::<Cq>::at(cq).current.resume() });
}
