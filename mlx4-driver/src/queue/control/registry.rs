//! How a device finds its queues by number, and turns their news into events.

use core::mem;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use bareverbs_hal::{OutOfTableMemory, Platform, Shared, Table, TableMemory};

use super::QpState;
use super::drain::Drain;
use super::faults::SrqRecord;
use super::record::QpRecord;
use crate::command::CommandQueue;
use crate::icm::SPECIAL_QPS;
use crate::queue::signal::{Fault, Phase, SetSignals, Worklist};
use crate::queue::{Failure, Qp, WITH_SRQ};
use crate::{
    CqNumber, Device, Error, Event, LinkLayer, Mtu, PortState, Profile, QpEvent, Qpn, ResourceKind,
    SrqNumber,
};

#[derive(Default)]
pub(super) enum Entry {
    #[default]
    Vacant,
    /// The record is never shared: this is only a box.
    Live(Shared<QpRecord>),
    /// Its last event has not been collected.
    Destroyed(Qp),
}

/// The queues that the card holds.
pub(crate) struct Registry {
    pub(super) qps: Table<Entry>,
    pub(super) sets: Table<Option<Shared<SetSignals>>>,
    pub(super) srqs: Table<Option<SrqRecord>>,
    /// From where in `qps`, followed by `srqs`, there may be broken queues to take back.
    pub(super) unchecked: Option<usize>,
    /// The longest datagram of each port, as the sets know it.
    pub(super) mtus: [Mtu; 2],
    /// Positions in `qps` that have failed or been destroyed. However many do at once, the
    /// news is not lost, as it could be in the backlog of events.
    pub(super) news: Shared<Worklist>,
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

impl<P: Platform> Device<P> {
    pub(super) fn qp_position(&self, number: Qpn) -> usize {
        self.tables
            .numbers(ResourceKind::QueuePair)
            .position(number.get())
    }

    pub(super) fn set_entry(
        &mut self,
        number: CqNumber,
    ) -> Option<&mut Option<Shared<SetSignals>>> {
        let position = self
            .tables
            .numbers(ResourceKind::CompletionQueue)
            .position(number.get());
        self.tables.queues.sets.get_mut(position)
    }

    pub(super) fn srq_entry(&mut self, number: SrqNumber) -> Option<&mut Option<SrqRecord>> {
        let position = self
            .tables
            .numbers(ResourceKind::SharedReceiveQueue)
            .position(number.get());
        self.tables.queues.srqs.get_mut(position)
    }

    /// Whether `qp` still has its number, which it keeps until it is destroyed and polled out.
    pub(in crate::queue) fn remembers(&mut self, qp: Qp) -> bool {
        self.numbered_record(qp.number())
            .is_some_and(|record| record.qp == qp)
    }

    pub(super) fn numbered_record(&mut self, number: Qpn) -> Option<&mut QpRecord> {
        let position = self.qp_position(number);
        self.tables.queues.numbered(position, number)
    }

    pub(in crate::queue) fn record(&self, qp: Qp) -> Result<&QpRecord, Error> {
        self.ensure_running()?;
        match self.tables.queues.qps.get(self.qp_position(qp.number())) {
            Some(Entry::Live(record)) if record.is_live(qp) => Ok(record),
            _ => Err(Error::Stale),
        }
    }

    /// The record of `qp`, and the queue with room for a batch of `count` commands.
    pub(super) fn batch_for(
        &mut self,
        qp: Qp,
        count: usize,
    ) -> Result<(&mut QpRecord, &mut CommandQueue), Error> {
        self.reserve_commands(count)?;
        let position = self.qp_position(qp.number());
        let record = self.tables.queues.numbered(position, qp.number());
        let record = record
            .filter(|record| record.is_live(qp))
            .ok_or(Error::Stale)?;
        Ok((record, &mut self.tables.commands))
    }

    pub(super) fn forget_set(&mut self, number: CqNumber) {
        self.set_entry(number).map(Option::take);
    }

    pub(super) fn forget_qp(&mut self, number: Qpn) {
        let position = self.qp_position(number);
        let Registry { qps, news, .. } = &mut self.tables.queues;
        if let Entry::Live(record) = &qps[position] {
            qps[position] = Entry::Destroyed(record.qp);
            news.add(position as u32);
        }
    }

    /// Records a new queue pair, and says where.
    pub(super) fn register_qp(&mut self, record: Shared<QpRecord>) -> u32 {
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
    pub(crate) fn note_queue_event(&mut self, event: Event) {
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
    pub(crate) fn follow_queues(&mut self) {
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
    pub(crate) fn note_qp_event(&mut self, number: Qpn, event: QpEvent) {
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
