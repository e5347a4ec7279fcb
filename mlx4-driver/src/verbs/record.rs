//! The device's half of a queue pair: its state, and what the card has been told of it.

use core::sync::atomic::Ordering::{Acquire, Release};

use bareverbs_hal::Shared;
use zerocopy::big_endian::U64;

use super::context::MttBase;
use super::handle::Qp;
use super::hardware::WqHardware;
use super::options::{QpPlan, Service};
use super::path::Path;
use super::signal::{Phase, QueueSignal};
use super::supervise::Position;
use crate::hw::QpState;
use crate::owned::Owned;
use crate::{Access, CqNumber, Mtu, PortNumber, Psn, QKey, QpEvent, Qpn, SrqNumber};

/// Whether a queue pair may hold a receive of a shared queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Drain {
    Done,
    Needed,
    /// It has been told to flush, on the way to a reset.
    Flushing,
}

pub(crate) struct QpRecord {
    pub(crate) qp: Qp,
    pub(crate) signal: Shared<QueueSignal>,
    // What it was made with.
    pub(crate) service: Service,
    pub(crate) plan: QpPlan,
    pub(crate) pd: u32,
    pub(crate) xrcd: u16,
    pub(crate) send_cq: CqNumber,
    pub(crate) recv_cq: CqNumber,
    pub(crate) srq: Option<SrqNumber>,
    pub(crate) uar: u32,
    pub(crate) mtt: MttBase,
    pub(crate) db_rec_addr: U64,
    pub(crate) mac_index: u8,
    // What the last transition that succeeded, or an event of the card's, has left. `state()` adds
    // what only the owner has seen.
    pub(crate) state: QpState,
    pub(crate) port: PortNumber,
    pub(crate) qkey: QKey,
    pub(crate) pkey_index: u8,
    pub(crate) access: Access,
    pub(crate) peer: Option<(Path, Qpn)>,
    pub(crate) responder_depth: u8,
    pub(crate) fatal_event: Option<QpEvent>,
    pub(crate) drain: Drain,
    /// How many operations must have ended for the last of its transitions to be among them.
    pub(crate) settles_at: u64,
    /// A reset has been queued since it last entered INIT.
    pub(crate) is_taken_back: bool,
    pub(crate) destroyed: bool,
    /// Keeps a supervised queue pair on the card after its set has been dropped.
    pub(crate) hold: Option<Owned<WqHardware>>,
    /// Where the send queue last seemed idle.
    pub(crate) idle_at: Option<Position>,
    /// The PSN that was next when the last probe was posted. It moves on once that is acknowledged.
    pub(crate) probed_at: Option<Psn>,
}

impl QpRecord {
    /// Whether `qp` names it, and it can take commands.
    #[inline]
    pub(crate) fn is_live(&self, qp: Qp) -> bool {
        self.qp == qp && !self.destroyed && self.signal.is_held()
    }

    /// Its state, with the failures that only its owner has seen.
    pub(crate) fn state(&self) -> QpState {
        match self.state {
            state @ (QpState::Reset | QpState::Error) => state,
            state if self.signal.syndrome.load(Acquire) == 0 => state,
            _ if self.signal.send_only.load(Acquire) => QpState::SendError,
            _ => QpState::Error,
        }
    }

    /// Whether the card cannot be relied on to flush it.
    pub(crate) fn is_broken(&self) -> bool {
        self.signal.fault.get().is_some() || self.fatal_event == Some(QpEvent::Fatal)
    }

    /// Follows a card that has failed it.
    pub(crate) fn close(&mut self) {
        if self.state != QpState::Reset {
            self.state = QpState::Error;
        }
        self.signal.announce(Phase::Closed);
    }

    /// Tells the owner of a datagram queue pair its port, and how long its datagrams may be.
    pub(crate) fn follow_port(&self, mtus: [Mtu; 2]) {
        if self.service == Service::Datagram {
            self.signal.port.store(self.port.get(), Release);
            (self.signal.mtu).store(mtus[self.port.index()].code(), Release);
            self.signal.notify();
        }
    }
}
