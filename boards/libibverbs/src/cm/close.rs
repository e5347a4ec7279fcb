//! Rejecting and disconnecting.

use core::ffi::{c_int, c_void};

use bareverbs::{RejectReason, Transport};

use super::abi::*;
use super::{Cm, Id, Stage, blocking, bytes};
use crate::call::{self, guarded};
use crate::error::Result;

const UNSUPPORTED_VENDOR_OPTION: RejectReason = RejectReason::new(35);

impl Cm<'_> {
    fn disconnect(&mut self, id: Id) -> Result<()> {
        let record = self.state.record(id);
        match record.stage {
            Stage::Dialling | Stage::Over => return Ok(()),
            Stage::Disconnecting | Stage::PeerLeft => {}
            Stage::Accepted | Stage::Connected if record.transport != Transport::Ud => {
                record.stage = Stage::Disconnecting;
            }
            // The original ignores that there is nothing to end.
            _ => return record.connection().map(drop),
        }
        Ok(self.node.verbs_cm().disconnect(record.connection()?)?)
    }

    pub(super) fn reject(
        &mut self,
        id: Id,
        reason: RejectReason,
        private_data: &[u8],
    ) -> Result<()> {
        let connection = self.state.record(id).connection()?;
        (self.node.verbs_cm()).reject(connection, reason, private_data)?;
        self.state.record(id).stage = Stage::Over;
        Ok(())
    }
}

/// # Safety
///
/// As for `rdma_reject`.
unsafe fn reject(id: *mut rdma_cm_id, reason: RejectReason, data: &[u8]) -> c_int {
    call::minus_one("rdma_reject", || {
        // SAFETY: the caller's promise.
        let id = unsafe { Id::of(id) }?;
        id.locked(|cm| cm.reject(id, reason, data))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_reject(
    id: *mut rdma_cm_id,
    data: *const c_void,
    length: u8,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { reject(id, RejectReason::APPLICATION, bytes(data, length)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_reject_ece(
    id: *mut rdma_cm_id,
    data: *const c_void,
    length: u8,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { reject(id, UNSUPPORTED_VENDOR_OPTION, bytes(data, length)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_disconnect(id: *mut rdma_cm_id) -> c_int {
    blocking("rdma_disconnect", || {
        // SAFETY: the caller's promise.
        let id = unsafe { Id::of(id) }?;
        let end = || {
            id.fail_qp()
                .and_then(|()| id.locked(|cm| cm.disconnect(id)))
        };
        match guarded(|| id.locked(|cm| Ok(cm.state.record(id).stage)))? {
            Stage::Accepted | Stage::Connected | Stage::Disconnecting => id.perform(end),
            // The event has come, if there is to be one. A synchronous ID takes it if it still waits.
            _ if id.has_waiting_event() => id.perform(end),
            _ => guarded(end),
        }
    })
}
