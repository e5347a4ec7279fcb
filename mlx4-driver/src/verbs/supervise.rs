//! How far a send queue has come, as the card reports it.

use bareverbs_hal::Bus;

use super::context::QpContext;
use super::probe::BorrowedRing;
use super::record::QpRecord;
use crate::cmd::{Reply, parse};
use crate::hw::QpState;
use crate::{Error, Psn, Qpn};

/// How far a send queue has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Position {
    pub(crate) wqe_counter: u16,
    pub(crate) next_psn: Psn,
}

/// What the card has said of a send queue, for [`Device::review_sends`](crate::Device::review_sends).
#[derive(Debug)]
pub struct SendReport {
    pub(crate) qpn: Qpn,
    pub(crate) state: QpState,
    /// None while a packet is unacknowledged. A card that waits to try again may have moved its
    /// PSN back, so this alone proves nothing.
    pub(crate) idle_at: Option<Position>,
}

/// Where the sends of a [supervised](crate::queue::QpOptions::supervised) queue pair stand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Sends {
    /// The card has finished them all.
    Done,
    /// It seems to have. A second report settles that.
    Settling,
    /// Some are under way.
    Outstanding,
    /// The queue pair has failed. Polling its set gives the cause.
    Failed,
    /// It has failed, and the last thing posted was a probe. Polling its set gives any other cause.
    PeerDead,
}

pub(crate) fn decode(reply: &Reply) -> Result<SendReport, Error> {
    let context: QpContext = parse(reply);
    let position = Position {
        wqe_counter: context.sq_wqe_counter.get(),
        next_psn: Psn::new(context.next_send_psn.get()),
    };
    let unacknowledged = Psn::new(context.last_acked_psn.get().wrapping_add(1));
    Ok(SendReport {
        qpn: Qpn::new(context.local_qpn.get()),
        state: QpState::from_code(context.flags.state()),
        idle_at: (unacknowledged == position.next_psn).then_some(position),
    })
}

impl QpRecord {
    pub(crate) fn ring(&self) -> Result<BorrowedRing, Error> {
        let unsupervised = Error::Invalid("the queue pair is not supervised");
        let memory = &self.hold.as_ref().ok_or(unsupervised)?.ring;
        Ok(BorrowedRing {
            // SAFETY: the record holds the memory, and the ring is used only beside the record.
            ring: unsafe { memory.ring(self.plan.offsets().0, self.plan.send) },
            depth: self.plan.send_depth,
        })
    }

    /// Whether the set has posted nothing from WQE `counter` on, and is not about to.
    pub(crate) fn ends_at(&self, ring: &BorrowedRing, counter: u16, bus: &impl Bus) -> bool {
        let follower = self.signal.follower.as_ref();
        follower.is_some_and(|(set, _)| !set.is_posting(self.qp))
            && ring.ends_at(counter, bus)
            && self.signal.loan.is_borrowed()
    }
}
