//! Why nothing is happening.

use core::fmt;
use core::time::Duration;

use bareverbs_hal::{Instant, Platform};

use super::{Failure, Path, Qp, QueueSet};
use crate::hw::QpState;
use crate::{LinkLayer, PortNumber, PortState, QpEvent, Qpn};

/// The requests of a queue pair that have had no completion yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Outstanding {
    /// Sends, writes, reads and the like.
    pub sends: u32,
    /// Receives, in its own queue or the shared one.
    pub receives: u32,
}

impl<P: Platform> QueueSet<P> {
    /// What `qp` has outstanding; nothing once it is gone. It has drained when both are 0.
    #[must_use]
    pub fn outstanding(&self, qp: Qp) -> Outstanding {
        let Some(pair) = self.queues.qps.get(qp.0) else {
            return Outstanding::default();
        };
        let shared = pair.srq.and_then(|srq| self.queues.srqs.get(srq));
        let receives = shared.map_or(pair.qp.rq.wq.outstanding(), |queue| {
            queue.srq.rq.wq.outstanding()
        });
        Outstanding {
            sends: pair.qp.sq.wq.outstanding(),
            receives,
        }
    }

    /// How many of the latest sends on `qp` are unsignalled, and so complete only with a later one.
    #[must_use]
    pub fn unsignalled(&self, qp: Qp) -> u32 {
        let pair = self.queues.qps.get(qp.0);
        pair.map_or(0, |pair| pair.qp.sq.unsignalled(&self.cq.bus))
    }

    /// The first CQE of a failed request since the last call, as the card wrote it, for a bug report.
    pub fn take_failed_cqe(&mut self) -> Option<[u8; 32]> {
        self.failed_cqe.take()
    }

    /// For how long calls of this method have seen sends outstanding on `qp` and none completing.
    ///
    /// A peer with no receives posted can stall a sender for ever, with no error. Call this now and
    /// then to notice; it costs the data path nothing.
    pub fn stalled_for(&mut self, qp: Qp, now: Instant) -> Duration {
        let Some(pair) = self.queues.qps.get_mut(qp.0) else {
            return Duration::ZERO;
        };
        let tail = pair.qp.sq.wq.tail;
        let watch = pair
            .watch
            .filter(|&(seen, _)| seen == tail)
            .unwrap_or((tail, now));
        pair.watch = (pair.qp.sq.wq.outstanding() != 0).then_some(watch);
        now.since(watch.1)
    }
}

/// One reason why a queue pair may be making no progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Finding {
    /// Its port cannot carry data.
    #[error("port {0} is not active: {1}")]
    PortDown(PortNumber, PortState),
    /// The card has reported an error that no completion shows.
    #[error("the card has failed the queue pair with the event {0:?}")]
    ErrorEvent(QpEvent),
    /// Its completion queue or shared receive queue has failed, and with it the queue pair.
    #[error("{0}, which has closed the queue pair")]
    Broken(Failure),
    /// A request has failed, and with it the queue pair.
    #[error("a request has failed: {0}")]
    Failed(Failure),
    /// It is not in the state in which it sends.
    #[error("the queue pair is in state {0}, not RTS")]
    NotSending(QpState),
    /// The set holds completions.
    #[error("completions are waiting: poll the set")]
    NotPolled,
    /// No request is outstanding, so no completion can come.
    #[error("nothing is posted, so nothing can complete")]
    NothingPosted,
    /// The latest sends will not be reported until a signalled one follows.
    #[error("the last {0} sends are unsignalled, and complete only with a later signalled one")]
    Unsignalled(u32),
    /// Sends are with the card.
    #[error("{0} sends are outstanding: is the peer there, with receives posted?")]
    AwaitingPeer(u32),
    /// A message from the peer would find no receive.
    #[error("no receive is posted, so the peer's messages cannot arrive")]
    NoReceives,
    /// Datagrams have arrived that did not fit a receive.
    #[error("{0} datagrams were dropped because they were longer than their receives")]
    TooLong(u32),
    /// The card has written entries that fit no request.
    #[error("the card has written {0} completion entries that fit no request")]
    Strays(u32),
}

/// What the driver can see of a queue pair. It displays as a report, the likeliest cause first.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Diagnosis {
    /// Its number.
    pub number: Qpn,
    /// Its state, as of the commands that have ended and the completions polled so far.
    pub state: QpState,
    /// The way to its peer and the peer's queue pair, as programmed.
    pub peer: Option<(Path, Qpn)>,
    /// Its requests.
    pub outstanding: Outstanding,
    pub(crate) findings: heapless::Vec<Finding, 12, u8>,
}

impl Diagnosis {
    /// What stands in the way, the likeliest cause first.
    #[must_use]
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            number,
            state,
            outstanding: Outstanding { sends, receives },
            ..
        } = self;
        write!(
            f,
            "queue pair {number} in {state}, {sends} sends and {receives} receives outstanding"
        )?;
        if let Some((path, qpn)) = &self.peer {
            write!(f, "; peer {qpn}")?;
            if path.link_layer() == LinkLayer::InfiniBand {
                write!(f, " at LID {}", path.lid)?;
            }
            if let Some(global) = &path.global {
                write!(f, " at GID {}", global.destination)?;
            }
            write!(f, " through port {}", path.port)?;
        }
        self.findings
            .iter()
            .try_for_each(|finding| write!(f, "\n- {finding}"))
    }
}
