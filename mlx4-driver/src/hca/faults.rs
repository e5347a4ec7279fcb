//! Queues that the card has given up on.
//!
//! A broken completion queue takes no flushes, and a broken queue pair or shared receive queue may
//! make none. So the device takes such queues back, and their set completes what they held.

use bareverbs_hal::{Platform, Shared};

use super::registry::{Entry, Registry};
use super::{Hca, Notice, Operation};
use crate::hw::QpState;
use crate::owned::Number;
use crate::queue::record::QpRecord;
use crate::queue::signal::{Fault, Phase, QueueSignal, SetSignals};
use crate::queue::{Srq, WITH_SRQ};
use crate::{CqNumber, Error, QpEvent, ResourceKind, SrqNumber};

/// The device's half of a shared receive queue.
pub(crate) struct SrqRecord {
    pub(crate) srq: Srq,
    pub(crate) signals: Shared<SetSignals>,
    /// Among the signals.
    pub(crate) index: u32,
    pub(crate) is_taken_back: bool,
}

impl SrqRecord {
    /// Its signal, while its set has it.
    fn signal(&self) -> Option<&QueueSignal> {
        self.signals.of(self.index, self.srq.0)
    }

    fn fail(&self, fault: Fault) {
        if let Some(signal) = self.signal() {
            signal.fault.set(fault);
            self.signals.announce(self.index, Phase::Closed);
        }
    }
}

impl QpRecord {
    /// Whether the card cannot be relied on to flush it.
    pub(crate) fn is_broken(&self) -> bool {
        self.signal().fault.get().is_some() || self.fatal_event == Some(QpEvent::Fatal)
    }
}

impl Registry {
    /// Closes the queue pairs that `fault` has struck, and has them reported and taken back.
    fn fail_qps(&mut self, fault: Fault, is_struck: impl Fn(&QpRecord) -> bool) {
        for (position, entry) in (0..).zip(self.qps.iter()) {
            if let Entry::Live(record) = entry
                && record.is_in_place()
                && is_struck(record)
                && record.signal().fault.set(fault)
            {
                record.close();
                self.news.add(position);
            }
        }
        self.unchecked = Some(0);
    }
}

impl<P: Platform> Hca<P> {
    pub(super) fn note_cq_error(&mut self, number: CqNumber, fault: Fault) {
        let Some(Some(signals)) = self.set_entry(number).cloned() else {
            return;
        };
        signals.fault.set(fault);
        let registry = &mut self.tables.queues;
        let is_in_set = |theirs| Shared::ptr_eq(&signals, theirs);
        for record in registry.srqs.iter().flatten() {
            if is_in_set(&record.signals) {
                record.fail(fault);
            }
        }
        registry.fail_qps(fault, |record| record.cq == number);
    }

    pub(super) fn note_srq_error(&mut self, number: SrqNumber) {
        if let Some(Some(record)) = self.srq_entry(number) {
            record.fail(Fault::Srq);
            let draws_on_it = |record: &QpRecord| record.srq.is_some_and(|(_, srq)| srq == number);
            self.tables.queues.fail_qps(Fault::Srq, draws_on_it);
        }
    }

    /// Takes broken queues back for as long as there is room for commands: first queue pairs, then
    /// the shared receive queues that they use.
    pub(super) fn take_back_broken(&mut self) {
        while let Some(position) = self.tables.queues.unchecked {
            let Registry { qps, srqs, .. } = &self.tables.queues;
            let (first_srq, end) = (qps.len(), qps.len() + srqs.len());
            let outcome = match qps.get(position) {
                Some(Entry::Live(record))
                    if record.is_live(record.qp)
                        && record.is_broken()
                        && record.state() != QpState::Reset =>
                {
                    self.take_back_qp(record.qp, false).map(drop)
                }
                None if WITH_SRQ && position < end => self.take_back_srq(position - first_srq),
                _ => Ok(()),
            };
            if outcome == Err(Error::Busy) {
                return;
            }
            self.tables.queues.unchecked = Some(position + 1).filter(|&next| next < end);
        }
    }

    fn take_back_srq(&mut self, position: usize) -> Result<(), Error> {
        let is_due = |record: &&SrqRecord| {
            let fault = record.signal().and_then(|signal| signal.fault.get());
            fault.is_some() && !record.is_taken_back
        };
        let Some(record) = self.tables.queues.srqs[position].as_ref().filter(is_due) else {
            return Ok(());
        };
        let number = Number(ResourceKind::SharedReceiveQueue, record.srq.number().get());
        let notice = Notice::enter(&record.signals, record.index, QpState::Reset, false);
        // A card that refuses is reset.
        drop(self.queue(Operation::TakeBack(number), notice.into())?);
        if let Some(record) = &mut self.tables.queues.srqs[position] {
            record.is_taken_back = true;
        }
        Ok(())
    }
}
