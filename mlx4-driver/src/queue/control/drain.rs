//! Getting a shared receive back before a queue pair is reset.
//!
//! 2RST completes nothing, and only the card knows which receive of a shared queue a message is
//! half-way into. So, as Linux's IPoIB does, the queue pair first enters the error state, which
//! flushes that receive, and is reset once the card reports its last WQE.

use core::sync::atomic::Ordering::Acquire;
use core::time::Duration;

use bareverbs_hal::{Instant, Platform};

use super::QpState;
use crate::command::{Command, Opcode};
use crate::queue::WITH_SRQ;
use crate::{Device, Qpn, ResourceKind};

/// The longest wait for the last-WQE event, which a broken queue pair may never raise.
const PATIENCE: Duration = Duration::from_millis(100);
/// An XRC target is not known to raise it at all.
const XRC_PATIENCE: Duration = Duration::from_micros(200);
const POLL_INTERVAL: Duration = Duration::from_micros(50);

/// Whether a queue pair may hold a receive of a shared queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Drain {
    Done,
    Needed,
    /// 2ERR has been started.
    Flushing,
    Awaited(Instant),
}

impl<P: Platform> Device<P> {
    /// Holds back a 2RST at the head of the command queue until its queue pair has drained, and
    /// says when to ask again. No command is running.
    pub(crate) fn drain_qp(&mut self, now: Instant) -> Option<Instant> {
        let request = self.tables.commands.head()?.request;
        if !WITH_SRQ || request.opcode != Opcode::ToRstQp {
            return None;
        }
        let numbers = self.tables.numbers_mut(ResourceKind::QueuePair);
        numbers
            .entry_mut(request.subject)
            .filter(|entry| entry.on_card)?;
        let record = self.numbered_record(Qpn::new(request.subject))?;
        let is_xrc = record.service.is_xrc_target();
        // Any other shared queue goes with the set.
        if !is_xrc && record.signals.dropped.load(Acquire) {
            return None;
        }
        let deadline = match record.drain {
            Drain::Done => return None,
            Drain::Needed => {
                record.drain = Drain::Flushing;
                let context = record.context(QpState::Error);
                let flush = Command::new(Opcode::ToErrQp, request.subject).input(&context);
                self.begin_aside(&flush, now);
                return Some(now);
            }
            Drain::Flushing => now + if is_xrc { XRC_PATIENCE } else { PATIENCE },
            Drain::Awaited(deadline) => deadline,
        };
        record.drain = Drain::Awaited(deadline);
        (now < deadline).then(|| deadline.min(now + POLL_INTERVAL))
    }
}
