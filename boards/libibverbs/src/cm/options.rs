//! The options of an ID.

use core::ffi::{c_int, c_void};

use bareverbs::Transport;

use super::abi::*;
use super::{Id, Record, Stage};
use crate::abi::*;
use crate::call;
use crate::error::{Error, ensure};

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_set_option(
    id: *mut rdma_cm_id,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    length: usize,
) -> c_int {
    let sized = |size| {
        let why = "the option's value has another size";
        ensure(length == size && !value.is_null(), EINVAL, why)
    };
    // SAFETY: the caller's promise.
    let byte = || sized(1).map(|()| unsafe { value.cast::<u8>().read() });
    let switch = || {
        // SAFETY: the caller's promise.
        sized(size_of::<c_int>()).map(|()| unsafe { value.cast::<c_int>().read_unaligned() } != 0)
    };
    let set = |record: &mut Record| {
        match (level, name) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS) => record.type_of_service = byte()?,
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR) => {
                let is_early = match switch()? {
                    true => record.stage != Stage::Listening,
                    false => record.stage == Stage::Idle,
                };
                ensure(is_early, EINVAL, "the ID's address is in use already")?;
                record.reuses_address = switch()?;
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY) => {
                record.expect(&[Stage::Idle, Stage::Bound], "the ID is in use already")?;
                record.is_for_one_family = Some(switch()?);
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT) => {
                let is_reliable = matches!(record.transport, Transport::Rc | Transport::Xrc);
                ensure(is_reliable, EINVAL, "only RC and XRC have an ACK timeout")?;
                record.ack_timeout = Some(byte()?);
            }
            (RDMA_OPTION_IB, RDMA_OPTION_IB_PATH) => {
                return Err(Error::new(EOPNOTSUPP, "paths come from rdma_resolve_route"));
            }
            _ => return Err(Error::new(ENOSYS, "there is no such option")),
        }
        Ok(())
    };
    call::minus_one("rdma_set_option", || {
        // SAFETY: the caller's promise.
        let id = unsafe { Id::of(id) }?;
        id.locked(|cm| set(cm.state.record(id)))
    })
}

/// These cards have no options to negotiate, so none is sent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_set_local_ece(id: *mut rdma_cm_id, ece: *mut ibv_ece) -> c_int {
    // SAFETY: the caller's promise.
    call::minus_one("rdma_set_local_ece", || unsafe {
        let is_valid = call::input(id)?.qp.is_null() && call::input(ece)?.comp_mask == 0;
        ensure(
            is_valid,
            EINVAL,
            "the ID has a queue pair, or the mask is not 0",
        )
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_get_remote_ece(id: *mut rdma_cm_id, ece: *mut ibv_ece) -> c_int {
    // SAFETY: the caller's promise.
    call::minus_one("rdma_get_remote_ece", || unsafe {
        ensure(
            call::input(id)?.qp.is_null(),
            EINVAL,
            "the ID has a queue pair",
        )?;
        call::output(ece, ibv_ece::default())
    })
}
