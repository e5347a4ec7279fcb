//! Asking the card about a queue pair.

use core::time::Duration;

use bareverbs_hal::Platform;

use super::QpState;
use super::context::QpContext;
use super::notice::{Notice, Step};
use crate::command::{Command, Opcode, Reply, parse};
use crate::memory::Access;
use crate::queue::Qp;
use crate::queue::route::rnr_delay;
use crate::{Device, Error, Gid, Lid, Mtu, Pending, Psn, QKey, Qpn};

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

fn decode(reply: &Reply) -> Result<QpStatus, Error> {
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

impl<P: Platform> Device<P> {
    /// Asks the card about a queue pair.
    pub fn query_qp(&mut self, qp: Qp) -> Result<Pending<QpStatus>, Error> {
        self.query(qp, decode)
    }

    /// As much of [`query_qp`](Self::query_qp) as a node needs.
    #[doc(hidden)]
    pub fn query_receive_psn(&mut self, qp: Qp) -> Result<Pending<Psn>, Error> {
        self.query(qp, |reply| {
            Ok(Psn::new(parse::<QpContext>(reply).receiving.number()))
        })
    }

    pub(super) fn query<T>(
        &mut self,
        qp: Qp,
        decode: fn(&Reply) -> Result<T, Error>,
    ) -> Result<Pending<T>, Error> {
        let record = self.record(qp)?;
        let notice = Notice::new(&record.signals, Step::Use).needing(qp.place(), None);
        if record.state() == QpState::Reset {
            // The card holds no context for it.
            return decode(&[0; size_of::<Reply>()]).map(Pending::ready);
        }
        Ok(self
            .submit(
                &Command::new(Opcode::QueryQp, qp.number().get()).with_reply(),
                notice.into(),
            )?
            .decode(decode))
    }
}
