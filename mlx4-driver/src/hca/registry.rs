//! How a device finds its queues by number, and turns their news into events.

use core::mem;
use core::sync::atomic::Ordering::Acquire;

use bareverbs_hal::{OutOfTableMemory, Platform, Shared, Table, TableMemory};

use super::{Hca, OperationQueue};
use crate::error::Failure;
use crate::hw::QpState;
use crate::icm::SPECIAL_QPS;
use crate::owned::{Number, Owned};
use crate::verbs::WITH_SRQ;
use crate::verbs::handle::{Qp, Srq};
use crate::verbs::hardware::RingMemory;
use crate::verbs::record::{Drain, QpRecord};
use crate::verbs::ring::DoorbellRecord;
use crate::verbs::signal::{CqSignals, Fault, Phase, QueueSignal};
use crate::verbs::worklist::Worklist;
use crate::{CqNumber, Error, Event, LinkLayer, Mtu, PortState, Profile, QpEvent, Qpn, SrqNumber};

/// The device's half of a CQ.
pub(crate) struct CqRecord {
    pub(super) number: CqNumber,
    pub(super) signals: Shared<CqSignals>,
    pub(super) record: DoorbellRecord,
    /// The ring that the card writes since a resize.
    pub(super) ring: Option<Owned<RingMemory>>,
}

/// The device's half of an SRQ.
pub(crate) struct SrqRecord {
    pub(super) srq: Srq,
    pub(super) signal: Shared<QueueSignal>,
    /// The CQ that it fails with.
    pub(super) cq: Option<CqNumber>,
    pub(super) is_taken_back: bool,
}

#[derive(Default)]
pub(crate) enum Entry {
    #[default]
    Vacant,
    /// The record is never shared: this is only a box.
    Live(Shared<QpRecord>),
    /// Its last event has not been collected.
    Destroyed(Qp),
}

/// The queues that the card holds.
pub(crate) struct Registry {
    pub(crate) qps: Table<Entry>,
    pub(crate) cqs: Table<Option<CqRecord>>,
    pub(crate) srqs: Table<Option<SrqRecord>>,
    /// From where in `qps`, followed by `srqs`, there may be broken queues to take back.
    pub(super) unchecked: Option<usize>,
    /// The longest datagram of each port, as the sets know it.
    pub(crate) mtus: [Mtu; 2],
    /// Positions in `qps` that have failed or been destroyed. However many do at once, the
    /// news is not lost, as it could be in the backlog of events.
    pub(crate) news: Shared<Worklist>,
}

impl Registry {
    const fn lens(profile: &Profile) -> (usize, usize, usize) {
        (
            (SPECIAL_QPS + profile.queue_pairs) as usize,
            profile.completion_queues as usize,
            profile.shared_receive_queues as usize * WITH_SRQ as usize,
        )
    }

    pub(crate) const fn table_bytes(profile: &Profile) -> usize {
        let (qps, cqs, srqs) = Self::lens(profile);
        Table::<Entry>::bytes_for(qps)
            + Table::<Option<SrqRecord>>::bytes_for(srqs)
            + Table::<Option<CqRecord>>::bytes_for(cqs)
            + Shared::<Worklist>::BYTES
            + Worklist::bytes_for(qps)
    }

    pub(crate) fn new(
        memory: &mut dyn TableMemory,
        profile: &Profile,
    ) -> Result<Self, OutOfTableMemory> {
        let (qps, cqs, srqs) = Self::lens(profile);
        let news = Worklist::new(memory, qps)?;
        Ok(Self {
            qps: Table::from_fn(memory, qps, |_| Entry::Vacant)?,
            cqs: Table::from_fn(memory, cqs, |_| None)?,
            srqs: Table::from_fn(memory, srqs, |_| None)?,
            unchecked: None,
            mtus: [Mtu::Bytes4096; 2],
            news: Shared::new(memory, || news)?,
        })
    }

    #[inline]
    fn numbered(&mut self, position: usize, number: Qpn) -> Option<&mut QpRecord> {
        let Entry::Live(record) = self.qps.get_mut(position)? else {
            return None;
        };
        Shared::get_mut(record).filter(|record| record.qp.number() == number)
    }

    /// The queue pairs that their owners still have, with their positions.
    pub(super) fn held_qps(&mut self) -> impl Iterator<Item = (u32, &mut QpRecord)> {
        (0..)
            .zip(self.qps.iter_mut())
            .filter_map(|(position, entry)| match entry {
                Entry::Live(record) if record.signal.is_held() => {
                    Some((position, Shared::get_mut(record)?))
                }
                _ => None,
            })
    }

    /// Stops the owners from ringing the doorbells of a card that is about to be reset or shut down.
    pub(crate) fn close_all(&mut self) {
        for cq in self.cqs.iter().flatten() {
            cq.signals.arming.close();
        }
        for srq in self.srqs.iter().flatten() {
            srq.signal.announce(Phase::Closed);
        }
        for (_, record) in self.held_qps() {
            record.signal.announce(Phase::Closed);
        }
    }

    /// Makes every handle stale, and has the sets give their buffers back.
    pub(crate) fn card_stopped(&mut self) {
        self.qps.iter_mut().for_each(|entry| *entry = Entry::Vacant);
        self.srqs.iter_mut().for_each(|record| *record = None);
        for CqRecord { signals, .. } in self.cqs.iter_mut().filter_map(Option::take) {
            signals.announce(signals.stop_index());
        }
    }

    /// A failure or a destruction that has not been reported.
    pub(crate) fn next_event(&mut self) -> Option<Event> {
        core::iter::from_fn(|| self.news.take()).find_map(|position| {
            let entry = &mut self.qps[position as usize];
            let (qp, event) = match &mut *entry {
                Entry::Vacant => return None,
                Entry::Live(record) => (record.qp, Shared::get_mut(record)?.news()?),
                &mut Entry::Destroyed(qp) => {
                    *entry = Entry::Vacant;
                    (qp, QpEvent::Destroyed)
                }
            };
            Some(Event::Qp { qp, event })
        })
    }
}

impl QpRecord {
    /// What its set has just done that the program should hear of.
    fn news(&mut self) -> Option<QpEvent> {
        if !self.signal.is_held() {
            let event = QpEvent::SetDropped { lingers: false };
            return self.hold.take().map(|_| event);
        }
        let signal = &self.signal;
        Some(match signal.syndrome.load(Acquire) {
            _ if signal.lingers.load(Acquire) => QpEvent::SetDropped { lingers: true },
            0 => QpEvent::Failed(signal.fault.get()?),
            syndrome => match Failure::from_syndrome(syndrome) {
                Failure::RetriesExceeded if signal.loan.has_probed() => QpEvent::PeerDead,
                failure => QpEvent::Failed(failure),
            },
        })
    }
}

impl<P: Platform> Hca<P> {
    /// Where the registry has an object.
    pub(crate) fn position(&self, Number(kind, number): Number) -> usize {
        self.tables.numbers(kind).position(number)
    }

    pub(super) fn cq_entry(&mut self, number: CqNumber) -> Option<&mut Option<CqRecord>> {
        let position = self.position(Number::cq(number));
        self.tables.queues.cqs.get_mut(position)
    }

    pub(super) fn srq_entry(&mut self, number: SrqNumber) -> Option<&mut Option<SrqRecord>> {
        let position = self.position(Number::srq(number));
        self.tables.queues.srqs.get_mut(position)
    }

    /// The record of a number, which a queue pair keeps until it is destroyed and polled out.
    pub(crate) fn record_at(&self, number: Qpn) -> Option<&QpRecord> {
        match self
            .tables
            .queues
            .qps
            .get(self.position(Number::qp(number)))?
        {
            Entry::Live(record) if record.qp.number() == number => Some(record),
            _ => None,
        }
    }

    pub(crate) fn numbered_record(&mut self, number: Qpn) -> Option<&mut QpRecord> {
        let position = self.position(Number::qp(number));
        self.tables.queues.numbered(position, number)
    }

    pub(crate) fn record(&self, qp: Qp) -> Result<&QpRecord, Error> {
        self.ensure_running()?;
        let record = self.record_at(qp.number());
        record
            .filter(|record| record.is_live(qp))
            .ok_or(Error::Stale)
    }

    /// The record of `qp`, and the queue with room for a batch of `count` commands.
    pub(crate) fn batch_for(
        &mut self,
        qp: Qp,
        count: usize,
    ) -> Result<(&mut QpRecord, &mut OperationQueue), Error> {
        self.batch(count)?;
        let position = self.position(Number::qp(qp.number()));
        let record = self.tables.queues.numbered(position, qp.number());
        let record = record
            .filter(|record| record.is_live(qp))
            .ok_or(Error::Stale)?;
        Ok((record, &mut self.tables.operations))
    }

    pub(super) fn forget_qp(&mut self, number: Qpn) {
        self.tables.groups.orphan(Some(number));
        let position = self.position(Number::qp(number));
        let Registry { qps, news, .. } = &mut self.tables.queues;
        if let Entry::Live(record) = &qps[position] {
            qps[position] = Entry::Destroyed(record.qp);
            news.add(position as u32);
        }
    }

    pub(super) fn register_qp(&mut self, record: Shared<QpRecord>) {
        let position = self.position(Number::qp(record.qp.number()));
        if let Entry::Destroyed(qp) =
            mem::replace(&mut self.tables.queues.qps[position], Entry::Live(record))
        {
            self.tables.report(Event::Qp {
                qp,
                event: QpEvent::Destroyed,
            });
        }
    }

    /// Acts on the card's news of a completion queue or a shared receive queue.
    pub(super) fn note_queue_event(&mut self, event: Event) {
        match event {
            Event::CqError { cq, overrun: true } => self.note_cq_error(cq, Fault::CqOverrun),
            Event::CqError { cq, .. } => self.note_cq_error(cq, Fault::CqAccess),
            Event::SrqError(number) if WITH_SRQ => self.note_srq_error(number),
            _ => {}
        }
    }

    /// Keeps the queues in step with their ports' MTUs.
    pub(crate) fn follow_mtus(&mut self) {
        let mtus = core::array::from_fn(|index| {
            let status = &self.ports[index].status;
            // An InfiniBand port has its MTU from the subnet manager.
            match status.link_layer == LinkLayer::InfiniBand && status.state != PortState::Active {
                true => status.max_mtu,
                false => status.mtu,
            }
        });
        if mem::replace(&mut self.tables.queues.mtus, mtus) != mtus {
            for (_, record) in self.tables.queues.held_qps() {
                record.follow_port(mtus);
            }
        }
    }

    /// Reports the card's news of a queue pair, unless that is gone.
    pub(super) fn note_qp_event(&mut self, number: Qpn, event: QpEvent) {
        let Some(record) = self.numbered_record(number) else {
            return;
        };
        let fatal = matches!(
            event,
            QpEvent::Fatal | QpEvent::InvalidRequest | QpEvent::AccessViolation
        );
        let (qp, is_held) = (record.qp, record.signal.is_held());
        if event == QpEvent::LastReceiveTaken {
            // Nobody waits for it if the flush was the first step of a reset.
            if mem::replace(&mut record.drain, Drain::Done) != Drain::Needed {
                return;
            }
        } else if fatal && is_held && record.signal.fault.get().is_some() {
            // It would hide the cause.
            return;
        } else if fatal && is_held && record.state != QpState::Reset {
            record.fatal_event.get_or_insert(event);
            record.close();
            if record.is_broken() {
                self.tables.queues.unchecked = Some(0);
            }
        }
        self.tables.report(Event::Qp { qp, event });
    }
}
