//! What QUERY_QP says of a queue pair.

use core::time::Duration;

use super::context::QpContext;
use super::route::rnr_delay;
use crate::cmd::{Reply, parse};
use crate::hw::{Opcode, QpState};
use crate::{Access, Error, Gid, Lid, Mtu, Psn, QKey, Qpn};

/// A queue pair as the card has it. What does not apply to its kind or state means nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpStatus {
    /// Its state.
    pub state: QpState,
    /// The peer's queue pair.
    pub peer: Qpn,
    /// The peer's LID.
    pub lid: Lid,
    /// The peer's GID.
    pub gid: Gid,
    /// The MTU of the path.
    pub mtu: Option<Mtu>,
    /// The sequence number of the next packet to send.
    pub send_psn: Psn,
    /// How many send WQEs the card has taken up, in 16 bits.
    pub send_wqe_counter: u16,
    /// The sequence number of the next packet expected.
    pub receive_psn: Psn,
    /// What the peer may do.
    pub access: Access,
    /// The key of a datagram queue pair.
    pub qkey: QKey,
    /// How many reads and atomics it may have outstanding.
    pub initiator_depth: u8,
    /// How many of the peer's it serves at once.
    pub responder_depth: u8,
    /// See [`Route::ack_timeout_code`](crate::queue::Route::ack_timeout_code).
    pub ack_timeout_code: u8,
    /// See [`Route::retries`](crate::queue::Route::retries).
    pub retries: u8,
    /// See [`Route::rnr_retries`](crate::queue::Route::rnr_retries).
    pub rnr_retries: u8,
    /// See [`Route::rnr_delay`](crate::queue::Route::rnr_delay).
    pub rnr_delay: Duration,
}

pub(crate) fn decode(reply: &Reply) -> Result<QpStatus, Error> {
    let context: QpContext = parse(reply);
    let (params1, params2, rnr_nextrecvpsn) =
        (context.params1, context.params2, context.rnr_nextrecvpsn);
    let mut access = Access::empty();
    access.set(Access::REMOTE_READ, params2.rre());
    access.set(Access::REMOTE_WRITE, params2.rwe());
    access.set(Access::REMOTE_ATOMIC, params2.rae());
    Ok(QpStatus {
        state: *QpState::ALL
            .get(usize::from(context.flags.state()))
            .ok_or(Error::BadReply {
                command: Opcode::QueryQp,
                field: "state",
            })?,
        peer: Qpn::new(context.remote_qpn.get()),
        lid: Lid::new(context.pri_path.rlid.get()),
        gid: Gid::new(context.pri_path.rgid),
        mtu: Mtu::from_code(context.sizes.mtu()),
        send_psn: Psn::new(context.next_send_psn.get()),
        send_wqe_counter: context.sq_wqe_counter.get(),
        receive_psn: Psn::new(rnr_nextrecvpsn.number()),
        access,
        qkey: QKey::new(context.qkey.get()),
        initiator_depth: 1 << params1.log_sra_max(),
        responder_depth: 1 << params2.log_rra_max(),
        ack_timeout_code: context.pri_path.link.ack_timeout(),
        retries: params1.retry_count(),
        rnr_retries: params1.rnr_retry(),
        rnr_delay: rnr_delay(rnr_nextrecvpsn.lead() % 32),
    })
}
