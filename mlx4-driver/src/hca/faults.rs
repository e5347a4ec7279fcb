//! Queues that the card has given up on.
//!
//! A broken completion queue takes no flushes, and a broken queue pair or shared receive queue may
//! make none. So the device takes such queues back, and their set completes what they held.

use bareverbs_hal::Platform;

use super::registry::{Entry, Registry, SrqRecord};
use super::{Hca, Operation, Then};
use crate::owned::Number;
use crate::verbs::WITH_SRQ;
use crate::verbs::record::QpRecord;
use crate::verbs::signal::{Fault, Phase};
use crate::{CqNumber, Error, SrqNumber};

impl SrqRecord {
    fn fail(&self, fault: Fault) {
        self.signal.fault.set(fault);
        self.signal.announce(Phase::Closed);
    }
}

impl Registry {
    /// Closes the queue pairs that `fault` has struck, and has them reported and taken back.
    fn fail_qps(&mut self, fault: Fault, is_struck: impl Fn(&QpRecord) -> bool) {
        let news = self.news.clone();
        for (position, record) in self.held_qps() {
            if is_struck(record) && record.signal.fault.set(fault) {
                record.close();
                news.add(position);
            }
        }
        self.unchecked = Some(0);
    }
}

impl<P: Platform> Hca<P> {
    pub(super) fn note_cq_error(&mut self, number: CqNumber, fault: Fault) {
        let Some(Some(cq)) = self.cq_entry(number) else {
            return;
        };
        cq.signals.fault.set(fault);
        let registry = &mut self.tables.queues;
        let srqs = registry.srqs.iter().flatten();
        srqs.filter(|srq| srq.cq == Some(number))
            .for_each(|srq| srq.fail(fault));
        registry.fail_qps(fault, |qp| qp.send_cq == number || qp.recv_cq == number);
    }

    pub(super) fn note_srq_error(&mut self, number: SrqNumber) {
        if let Some(Some(record)) = self.srq_entry(number) {
            record.fail(Fault::Srq);
            (self.tables.queues).fail_qps(Fault::Srq, |qp| qp.srq == Some(number));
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
                    if record.is_live(record.qp) && record.is_broken() && !record.is_taken_back =>
                {
                    self.take_back_qp(record.qp, false).map(drop)
                }
                None if WITH_SRQ && position < end => self.take_back_srq(position - first_srq),
                _ => Ok(()),
            };
            if let Err(Error::Busy) = outcome {
                return;
            }
            self.tables.queues.unchecked = Some(position + 1).filter(|&next| next < end);
        }
    }

    fn take_back_srq(&mut self, position: usize) -> Result<(), Error> {
        let is_due = |srq: &&mut SrqRecord| {
            srq.signal.is_held() && srq.signal.fault.get().is_some() && !srq.is_taken_back
        };
        let Some(record) = self.tables.queues.srqs[position].as_mut().filter(is_due) else {
            return Ok(());
        };
        let batch = &mut self.tables.operations;
        batch.reserve(1)?;
        record.is_taken_back = true;
        let take_back = Operation::TakeBack(Number::srq(record.srq.number()));
        batch.push(
            take_back,
            Then::Announce(record.signal.clone(), Phase::Reset),
        );
        // A card that refuses is reset.
        drop(batch.end_batch());
        Ok(())
    }
}
