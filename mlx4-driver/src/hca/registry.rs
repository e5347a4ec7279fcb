//! How a device finds its queues by number, and turns their news into events.

use core::mem;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::time::Duration;

use bareverbs_hal::{OutOfTableMemory, Platform, Shared, Table, TableMemory};

use super::{Hca, Notice, Operation, OperationQueue, Pending, SrqRecord};
use crate::hw::QpState;
use crate::icm::SPECIAL_QPS;
use crate::owned::Number;
use crate::queue::context::QpContext;
use crate::queue::record::{Drain, QpRecord};
use crate::queue::signal::{Fault, Phase, SetSignals, Worklist};
use crate::queue::{Failure, Qp, WITH_SRQ};
use crate::{
    CqNumber, Error, Event, LinkLayer, Mtu, PortState, Profile, QpEvent, Qpn, ResourceKind,
    SrqNumber,
};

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
    pub(crate) sets: Table<Option<Shared<SetSignals>>>,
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
        let (qps, sets, srqs) = Self::lens(profile);
        Table::<Entry>::bytes_for(qps)
            + Table::<Option<SrqRecord>>::bytes_for(srqs)
            + Table::<Option<Shared<SetSignals>>>::bytes_for(sets)
            + Shared::<Worklist>::BYTES
            + Worklist::bytes_for(qps)
    }

    pub(crate) fn new(
        memory: &mut dyn TableMemory,
        profile: &Profile,
    ) -> Result<Self, OutOfTableMemory> {
        let (qps, sets, srqs) = Self::lens(profile);
        let news = Worklist::new(memory, qps)?;
        Ok(Self {
            qps: Table::from_fn(memory, qps, |_| Entry::Vacant)?,
            sets: Table::from_fn(memory, sets, |_| None)?,
            srqs: Table::from_fn(memory, srqs, |_| None)?,
            unchecked: None,
            mtus: [Mtu::Bytes4096; 2],
            news: Shared::new(memory, || news)?,
        })
    }

    fn numbered(&mut self, position: usize, number: Qpn) -> Option<&mut QpRecord> {
        let Entry::Live(record) = self.qps.get_mut(position)? else {
            return None;
        };
        Shared::get_mut(record).filter(|record| record.qp.number() == number)
    }

    /// Stops the sets from ringing the doorbells of a card that is about to be reset.
    pub(crate) fn card_failed(&self) {
        for set in self.sets.iter().flatten() {
            set.opened.store(false, Release);
        }
        for entry in self.qps.iter() {
            if let Entry::Live(record) = entry
                && record.is_in_place()
            {
                record.signals.announce(record.qp.place(), Phase::Closed);
            }
        }
    }

    /// Makes every handle stale, and has the sets give their buffers back.
    pub(crate) fn card_stopped(&mut self) {
        self.qps.iter_mut().for_each(|entry| *entry = Entry::Vacant);
        self.srqs.iter_mut().for_each(|record| *record = None);
        self.sets
            .iter_mut()
            .filter_map(Option::take)
            .for_each(|set| set.announce_stop());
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
        if !self.is_in_place() {
            let event = QpEvent::SetDropped { lingers: false };
            return self.hold.take().map(|_| event);
        }
        let signal = self.signal();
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
    fn qp_position(&self, number: Qpn) -> usize {
        self.tables
            .numbers(ResourceKind::QueuePair)
            .position(number.get())
    }

    pub(crate) fn set_entry(
        &mut self,
        number: CqNumber,
    ) -> Option<&mut Option<Shared<SetSignals>>> {
        let position = self
            .tables
            .numbers(ResourceKind::CompletionQueue)
            .position(number.get());
        self.tables.queues.sets.get_mut(position)
    }

    pub(crate) fn srq_entry(&mut self, number: SrqNumber) -> Option<&mut Option<SrqRecord>> {
        let position = self
            .tables
            .numbers(ResourceKind::SharedReceiveQueue)
            .position(number.get());
        self.tables.queues.srqs.get_mut(position)
    }

    /// Whether `qp` still has its number, which it keeps until it is destroyed and polled out.
    pub(crate) fn remembers(&mut self, qp: Qp) -> bool {
        self.numbered_record(qp.number())
            .is_some_and(|record| record.qp == qp)
    }

    fn numbered_record(&mut self, number: Qpn) -> Option<&mut QpRecord> {
        let position = self.qp_position(number);
        self.tables.queues.numbered(position, number)
    }

    pub(crate) fn record(&self, qp: Qp) -> Result<&QpRecord, Error> {
        self.ensure_running()?;
        match self.tables.queues.qps.get(self.qp_position(qp.number())) {
            Some(Entry::Live(record)) if record.is_live(qp) => Ok(record),
            _ => Err(Error::Stale),
        }
    }

    /// The record of `qp`, and the queue with room for a batch of `count` commands.
    pub(crate) fn batch_for(
        &mut self,
        qp: Qp,
        count: usize,
    ) -> Result<(&mut QpRecord, &mut OperationQueue), Error> {
        self.batch(count)?;
        let position = self.qp_position(qp.number());
        let record = self.tables.queues.numbered(position, qp.number());
        let record = record
            .filter(|record| record.is_live(qp))
            .ok_or(Error::Stale)?;
        Ok((record, &mut self.tables.operations))
    }

    /// Queues the 2RST of a queue pair. If it is `for_good`, its set then gives its place up.
    pub(crate) fn take_back_qp(&mut self, qp: Qp, for_good: bool) -> Result<Pending<()>, Error> {
        let (record, batch) = self.batch_for(qp, 1)?;
        if [record.state(), record.signal().confirmed()] == [QpState::Reset; 2] && !for_good {
            return Ok(Pending::ready(()));
        }
        record.destroyed = for_good;
        record.hold.take_if(|_| for_good);
        record.signal().plan(QpState::Reset);
        record.signals.announce(qp.place(), Phase::Closed);
        let notice = Notice::enter(&record.signals, qp.place(), QpState::Reset, for_good);
        let number = Number(ResourceKind::QueuePair, qp.number().get());
        batch.push(Operation::TakeBack(number), notice.into());
        let pending = batch.end_batch();
        if for_good {
            // The card should not deliver a group's datagrams to a queue pair that it does not hold.
            self.tables.groups.orphan(Some(qp.number()));
        }
        Ok(pending)
    }

    /// The record of a queue pair that may hold a shared receive which somebody wants back. Any
    /// SRQ but an XRC one goes with the queue pair's set.
    fn draining(&mut self, qpn: Qpn, drain: Drain) -> Option<&mut QpRecord> {
        self.numbered_record(qpn).filter(|record| {
            let is_wanted = record.service.is_xrc_target() || !record.signals.dropped.load(Acquire);
            WITH_SRQ && is_wanted && record.drain == drain
        })
    }

    /// If a queue pair must be flushed before its reset: 2ERR's context, and how long to wait.
    pub(crate) fn begin_drain(&mut self, qpn: Qpn) -> Option<(QpContext, Duration)> {
        /// A broken queue pair may never report its last WQE.
        const PATIENCE: Duration = Duration::from_millis(100);
        /// An XRC target is not known to report it at all.
        const XRC_PATIENCE: Duration = Duration::from_micros(200);
        let numbers = self.tables.numbers_mut(ResourceKind::QueuePair);
        numbers.entry_mut(qpn.get()).filter(|entry| entry.on_card)?;
        let record = self.draining(qpn, Drain::Needed)?;
        record.drain = Drain::Flushing;
        let patience = if record.service.is_xrc_target() {
            XRC_PATIENCE
        } else {
            PATIENCE
        };
        Some((record.context(QpState::Error), patience))
    }

    pub(crate) fn awaits_last_wqe(&mut self, qpn: Qpn) -> bool {
        self.draining(qpn, Drain::Flushing).is_some()
    }

    pub(super) fn forget_qp(&mut self, number: Qpn) {
        self.tables.groups.orphan(Some(number));
        let position = self.qp_position(number);
        let Registry { qps, news, .. } = &mut self.tables.queues;
        if let Entry::Live(record) = &qps[position] {
            qps[position] = Entry::Destroyed(record.qp);
            news.add(position as u32);
        }
    }

    /// Records a new queue pair, and says where.
    pub(crate) fn register_qp(&mut self, record: Shared<QpRecord>) -> u32 {
        let position = self.qp_position(record.qp.number());
        if let Entry::Destroyed(qp) =
            mem::replace(&mut self.tables.queues.qps[position], Entry::Live(record))
        {
            self.tables.backlog.push(Event::Qp {
                qp,
                event: QpEvent::Destroyed,
            });
        }
        position as u32
    }

    /// Acts on the card's news of a completion queue or a shared receive queue.
    pub(super) fn note_queue_event(&mut self, event: Event) {
        match event {
            // The count changes how the set must be armed next.
            Event::Completion(number) => {
                if let Some(Some(set)) = self.set_entry(number) {
                    set.events
                        .store(set.events.load(Relaxed).wrapping_add(1), Release);
                }
            }
            Event::CqError { cq, overrun: true } => self.note_cq_error(cq, Fault::CqOverrun),
            Event::CqError { cq, .. } => self.note_cq_error(cq, Fault::CqAccess),
            Event::SrqError(number) if WITH_SRQ => self.note_srq_error(number),
            _ => {}
        }
    }

    /// Keeps the queues in step with the card's faults and its ports' MTUs.
    pub(super) fn follow_queues(&mut self) {
        self.take_back_broken();
        let mtus = self.ports.each_ref().map(|port| {
            let status = &port.status;
            // An InfiniBand port has its MTU from the subnet manager.
            match status.link_layer == LinkLayer::InfiniBand && status.state != PortState::Active {
                true => status.max_mtu,
                false => status.mtu,
            }
        });
        if mem::replace(&mut self.tables.queues.mtus, mtus) != mtus {
            for entry in self.tables.queues.qps.iter() {
                if let Entry::Live(record) = entry
                    && record.is_in_place()
                {
                    record.follow_mtu(mtus);
                }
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
        let (qp, is_in_place) = (record.qp, record.is_in_place());
        if event == QpEvent::LastReceiveTaken {
            // Nobody waits for it if the flush was the first step of a reset.
            if mem::replace(&mut record.drain, Drain::Done) != Drain::Needed {
                return;
            }
        } else if fatal && is_in_place && record.signal().fault.get().is_some() {
            // It would hide the cause.
            return;
        } else if fatal && is_in_place && record.state() != QpState::Reset {
            record.fatal_event.get_or_insert(event);
            record.close();
            if record.is_broken() {
                self.tables.queues.unchecked = Some(0);
            }
        }
        self.tables.backlog.push(Event::Qp { qp, event });
    }
}
