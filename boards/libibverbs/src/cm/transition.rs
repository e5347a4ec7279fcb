//! What a queue pair is set to in each state, and taking an ID's own through them.

use core::ffi::c_int;
use core::task::Poll;

use bareverbs::driver::QKey;
use bareverbs::verbs_cm::Terms;
use bareverbs::{PKey, Transport};

use super::abi::*;
use super::{Cm, Id, Stage, done, with_linux_errno};
use crate::abi::*;
use crate::call;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::verbs::{ah, ibv_modify_qp};

/// Linux's choice, 655 ms. Programs count their RNR retries by it.
const RNR_TIMER: u8 = 0;

impl Cm<'_> {
    /// What the peer has asked for, with the read depths that this side goes by; None before that.
    fn terms(&mut self, id: Id) -> Result<Option<Terms>> {
        let record = self.state.record(id);
        let Some(connection) = record
            .connection
            .filter(|_| record.stage != Stage::Connecting)
        else {
            return Ok(None);
        };
        let mut terms = self.node.verbs_cm().terms(connection)?;
        let card = self.node.device().capabilities();
        (terms.responder_resources, terms.initiator_depth) = record.depths.unwrap_or((
            terms.responder_resources.min(card.max_responder_depth),
            terms.initiator_depth.min(card.max_initiator_depth),
        ));
        terms.ack_timeout = record.ack_timeout.unwrap_or(terms.ack_timeout);
        Ok(Some(terms))
    }

    /// The attributes for entering `state`, and their mask.
    fn attributes(&mut self, id: Id, state: u32, qkey: QKey) -> Result<(ibv_qp_attr, c_int)> {
        let (terms, public) = (self.terms(id)?, id.get());
        let record = self.state.record(id);
        let (port, transport) = (record.port()?, record.transport);
        let serves_reads = transport == Transport::Rc || public.qp_type == IBV_QPT_XRC_RECV;
        let asks = transport == Transport::Rc || public.qp_type == IBV_QPT_XRC_SEND;
        let only = |condition: bool, mask: c_int| if condition { mask } else { 0 };
        let pkey = PKey::new(u16::from_be(public.route.addr.addr.pkey));
        let pkey_index = self.node.verbs_cm().pkey_index(port, pkey);
        let mut to = ibv_qp_attr {
            qp_state: state,
            port_num: port.get(),
            pkey_index: (pkey_index.ok_or(Error::invalid("the port is not in the partition"))?)
                .into(),
            qkey: qkey.get(),
            ..ibv_qp_attr::default()
        };
        let place = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
        let mask = match (state, terms) {
            (IBV_QPS_INIT, _) if transport == Transport::Ud => place | IBV_QP_QKEY,
            (IBV_QPS_RTR, _) if transport == Transport::Ud => 0,
            (IBV_QPS_RTS, _) if transport == Transport::Ud => IBV_QP_SQ_PSN,
            (IBV_QPS_INIT, terms) => {
                let reads = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
                to.qp_access_flags = match terms.map(|terms| terms.responder_resources) {
                    None => 0,
                    Some(1..) if serves_reads => IBV_ACCESS_REMOTE_WRITE | reads,
                    Some(_) => IBV_ACCESS_REMOTE_WRITE,
                };
                place | IBV_QP_ACCESS_FLAGS
            }
            (IBV_QPS_RTR, Some(terms)) => {
                to.ah_attr = ah::from_path(&terms.path.path);
                to.path_mtu = terms.path.mtu.code().into();
                (to.dest_qp_num, to.rq_psn) = (terms.peer_qpn.get(), terms.receive_psn.get());
                (to.max_dest_rd_atomic, to.min_rnr_timer) = (terms.responder_resources, RNR_TIMER);
                let route = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
                route
                    | only(
                        serves_reads,
                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
                    )
            }
            (IBV_QPS_RTS, Some(terms)) => {
                (to.sq_psn, to.timeout) = (terms.send_psn.get(), terms.ack_timeout);
                (to.retry_cnt, to.rnr_retry) = (terms.retry_count, terms.rnr_retry_count);
                to.max_rd_atomic = terms.initiator_depth;
                let retries = IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
                IBV_QP_SQ_PSN | only(asks, retries) | only(asks || serves_reads, IBV_QP_TIMEOUT)
            }
            _ => {
                return Err(Error::invalid(
                    "the ID has no attributes for that state yet",
                ));
            }
        };
        Ok((to, mask | IBV_QP_STATE))
    }
}

impl Id {
    /// In IPoIB's port space this may have to wait for the subnet manager.
    pub(super) fn datagram_key(self) -> Result<QKey> {
        let (port, space) = self.locked(|cm| {
            let record = cm.state.record(self);
            Ok((record.port()?, record.space))
        })?;
        Device::get()?.wait_until(|core| -> Poll<Result<_>> {
            let key = core.node.verbs_cm().datagram_key(port, space);
            key.map_err(with_linux_errno)
        })
    }

    fn attributes(self, state: u32) -> Result<(ibv_qp_attr, c_int)> {
        let qkey = self.datagram_key()?;
        self.locked(|cm| cm.attributes(self, state, qkey))
    }

    /// # Safety
    ///
    /// `qp` is a queue pair.
    pub(super) unsafe fn take_through(self, qp: *mut ibv_qp, states: &[u32]) -> Result<()> {
        states.iter().try_for_each(|&state| {
            let (mut attributes, mask) = self.attributes(state)?;
            // SAFETY: the caller's promise.
            done(unsafe { ibv_modify_qp(qp, &mut attributes, mask) })
        })
    }

    /// Gives the ID's queue pair, if it has one, its rights and its peer.
    pub(super) fn connect_qp(self) -> Result<()> {
        match self.get().qp {
            qp if qp.is_null() => Ok(()),
            // SAFETY: it is the ID's.
            qp => unsafe { self.take_through(qp, &[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS]) },
        }
    }

    /// Has the ID's queue pair, if it has one, flush its requests.
    pub(super) fn fail_qp(self) -> Result<()> {
        let mut to = ibv_qp_attr {
            qp_state: IBV_QPS_ERR,
            ..ibv_qp_attr::default()
        };
        match self.get().qp {
            qp if qp.is_null() => Ok(()),
            // SAFETY: it is the ID's.
            qp => done(unsafe { ibv_modify_qp(qp, &mut to, IBV_QP_STATE) }),
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_init_qp_attr(
    id: *mut rdma_cm_id,
    attributes: *mut ibv_qp_attr,
    mask: *mut c_int,
) -> c_int {
    // SAFETY: the caller's promise.
    call::minus_one("rdma_init_qp_attr", || unsafe {
        let (values, valid) = Id::of(id)?.attributes(call::input(attributes)?.qp_state)?;
        call::output(attributes, values)?;
        call::output(mask, valid)
    })
}
