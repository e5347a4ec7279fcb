//! Finds connections whose data has overtaken a lost RTU.
//!
//! Their queue pairs can send before the REP goes out, so that a program can answer any message it
//! receives. The card raises COMM_EST only for one that cannot, so the receive PSN is queried.

use core::task::Poll;
use core::time::Duration;

use bareverbs_hal::{Instant, OutOfTableMemory, Platform, TableMemory};
use bareverbs_mlx4::{Device, Pending, Psn};

use super::BUDGET;
use super::slots::Slots;
use super::worklist::Worklist;
use crate::ConnectionId;
use crate::cm::{self, Cm};

const QUERY_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct RtuWatch {
    /// Those that have sent a REP, and how many of them are left in this round.
    waiting: Worklist,
    left: usize,
    next_round: Instant,
    query: Option<(ConnectionId, Pending<Psn>)>,
}

impl RtuWatch {
    pub(super) fn new(
        memory: &mut dyn TableMemory,
        connections: usize,
    ) -> Result<Self, OutOfTableMemory> {
        Ok(Self {
            waiting: Worklist::new(memory, connections)?,
            left: 0,
            next_round: Instant::NEVER,
            query: None,
        })
    }

    pub(super) fn table_bytes(connections: usize) -> usize {
        Worklist::table_bytes(connections)
    }

    pub(super) fn add(&mut self, now: Instant, index: usize) {
        self.waiting.add(index);
        self.next_round = self.next_round.min(now + QUERY_INTERVAL);
    }

    /// When to [poll](Self::poll).
    #[inline]
    pub(super) fn deadline(&self) -> Instant {
        match self.query.is_some() || self.left != 0 {
            true => Instant::ZERO,
            false => self.next_round,
        }
    }

    /// Returns when to come back.
    pub(super) fn poll<P: Platform>(
        &mut self,
        now: Instant,
        device: &mut Device<P>,
        slots: &mut Slots,
        cm: &mut Cm,
    ) -> Instant {
        let mut next = Instant::NEVER;
        if let Some((id, pending)) = &mut self.query {
            let (id, Poll::Ready(outcome)) = (*id, device.check(pending)) else {
                return Instant::NEVER;
            };
            self.query = None;
            if let (Some((cm_id, first)), Ok(expected)) = (awaited(slots, cm, id.index()), outcome)
                && expected != first
                && slots.get(id).is_ok()
            {
                log!(debug, "QP {} has data, but no RTU", id.qp().number());
                cm.data_arrived(cm_id);
                next = now;
            }
        }
        if self.next_round <= now {
            (self.left, self.next_round) = (self.waiting.len(), Instant::NEVER);
        }
        for _ in 0..self.left.min(BUDGET) {
            (self.left, next) = (self.left - 1, now);
            if let Some(index) = self.waiting.take()
                && awaited(slots, cm, index).is_some()
                && let Some(slot) = slots.at(index)
            {
                self.waiting.add(index);
                self.next_round = now + QUERY_INTERVAL;
                // One that has only just replied is spared the command.
                if core::mem::replace(&mut slot.overdue, true) {
                    let query = device.query_receive_psn(slot.id.qp());
                    self.query = query.ok().map(|query| (slot.id, query));
                }
                break;
            }
        }
        next.min(self.next_round)
    }
}

/// The PSN of the first packet, if the connection still awaits its RTU.
fn awaited(slots: &mut Slots, cm: &Cm, index: usize) -> Option<(cm::ConnectionId, Psn)> {
    let cm_id = (slots.at(index)?.cm_id).filter(|&id| cm.state(id) == cm::State::ReplySent)?;
    Some((cm_id, cm.agreement(cm_id).ok()?.receive_psn))
}
