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
    let QpContext {
        requester,
        responder,
        receiving,
        ..
    } = context;
    let access = Access::REMOTE_READ.only_if(responder.read())
        | Access::REMOTE_WRITE.only_if(responder.write())
        | Access::REMOTE_ATOMIC.only_if(responder.atomic());
    Ok(QpStatus {
        state: *QpState::ALL
            .get(usize::from(context.identity.state()))
            .ok_or(Error::BadReply {
                command: Opcode::QueryQp,
                field: "state",
            })?,
        peer: Qpn::new(context.peer.get()),
        lid: Lid::new(context.path.lid.get()),
        gid: Gid::new(context.path.gid),
        mtu: Mtu::from_code(context.sizes.mtu()),
        send_psn: Psn::new(context.send_psn.get()),
        receive_psn: Psn::new(receiving.number()),
        access,
        qkey: QKey::new(context.qkey.get()),
        initiator_depth: 1 << requester.log_depth(),
        responder_depth: 1 << responder.log_depth(),
        ack_timeout_code: context.path.timers.ack_timeout(),
        retries: requester.retries(),
        rnr_retries: requester.rnr_retries(),
        rnr_delay: rnr_delay(receiving.lead() % 32),
    })
}
