//! Making and tuning queue sets.

use core::alloc::Layout;
use core::sync::atomic::Ordering::{Acquire, Release};
use core::time::Duration;

use bareverbs_hal::{BusAddress, DmaKind, Platform, Shared};
use zerocopy::FromZeros;

use crate::cmd::Command;
use crate::hca::{Notice, Step};
use crate::hw::{Opcode, PAGE};
use crate::owned::{Number, Owned};
use crate::queue::context::{CqContext, Numbered};
use crate::queue::cq::CompletionQueue;
use crate::queue::hardware::{CqHardware, RingMemory};
use crate::queue::set::Queues;
use crate::queue::signal::{SetSignals, Worklist};
use crate::queue::slab::Slab;
use crate::queue::uar::Uar;
use crate::queue::{QueueSet, SetOptions, WITH_SRQ};
use crate::{CqNumber, Device, Error, Pending, ResourceKind};

/// MODIFY_CQ's opcode modifiers.
const RESIZE: u8 = 0;
const MODERATE: u8 = 1;

fn ring_context(ring: &RingMemory, entries: u32) -> CqContext {
    let mut context = CqContext::new_zeroed();
    context.logsize_usrpage = Numbered::new().with_lead(entries.ilog2() as u8);
    context.mtt = ring.translation();
    context
}

impl<P: Platform> Device<P> {
    pub(super) fn allocate_ring(&mut self, bytes: usize) -> Result<Owned<RingMemory>, Error> {
        let layout = Layout::from_size_align(RingMemory::block_len(bytes), PAGE);
        let layout = layout.map_err(|_| Error::Invalid("the ring is too large"))?;
        let count = bytes.div_ceil(PAGE);
        let pages = self.hca.allocate_mtt(count as u32)?;
        let block = match self.hca.platform.allocate(layout, DmaKind::Coherent) {
            Ok(block) => block,
            Err(error) => {
                self.hca.tables.mtt.free(pages);
                return Err(error.into());
            }
        };
        let first: BusAddress = block.bus();
        let ring = self.hca.own(RingMemory { block, pages })?;
        self.hca.write_mtt(
            &ring.pages,
            (0..count).map(|page| first.offset(page * PAGE)),
        )?;
        Ok(ring)
    }

    fn completion_entries(&self, requests: u32) -> Result<u32, Error> {
        let limit = CompletionQueue::requests_for(
            self.capabilities()
                .max_cq_entries
                .min(CompletionQueue::MOST_ENTRIES),
        );
        Error::check_limit("requests in a queue set", requests, limit)?;
        Ok(CompletionQueue::entries_for(requests))
    }

    /// A UAR page, and whether it is the set's own. When the card has none left, a set rings on
    /// another's. That needs no lock if it does without BlueFlame, and arming is one store.
    fn doorbell_page(&mut self) -> Result<(Owned<Number>, bool), Error> {
        match self.hca.own_number(ResourceKind::DoorbellPage) {
            Err(full @ Error::Exhausted { .. }) if cfg!(target_pointer_width = "64") => {
                let other = self.hca.tables.queues.sets.iter().flatten().next();
                Ok((other.ok_or(full)?.doorbell_page.clone(), false))
            }
            page => Ok((page?, true)),
        }
    }

    /// Creates an empty queue set.
    #[doc(alias = "ibv_create_cq")]
    pub fn create_queue_set(
        &mut self,
        options: &SetOptions,
    ) -> Result<Pending<QueueSet<P>>, Error> {
        self.reserve_commands(1)?;
        let entries = self.completion_entries(options.requests)?;
        Error::check_limit(
            "queue pairs in a set",
            options.qps,
            self.hca.tables.queues.qps.len() as u32,
        )?;
        let srqs = if WITH_SRQ { options.srqs } else { 0 };
        Error::check_limit(
            "shared receive queues in a set",
            srqs,
            self.hca.profile.shared_receive_queues,
        )?;
        let (qps, srqs) = (options.qps as usize, srqs as usize);

        let memory = self.table_memory();
        let queues = Queues {
            qps: Slab::new(memory, qps)?,
            srqs: Slab::new(memory, srqs)?,
            ..Queues::default()
        };
        let abandoned = Worklist::new(memory, qps + srqs)?;
        let (doorbell_page, is_own) = self.doorbell_page()?;
        let (page, blue_flame) = self.hca.map_uar(doorbell_page.1)?;
        let blue_flame = blue_flame.filter(|_| is_own);
        let (memory, room) = (self.table_memory(), CompletionQueue::requests_for(entries));
        let signals = SetSignals::new(memory, qps + srqs, room, doorbell_page)?;
        let signals = Shared::new(memory, || signals)?;
        let ring = self.allocate_ring(CompletionQueue::shape(entries).bytes())?;
        let number = CqNumber::new(self.hca.allocate_number(ResourceKind::CompletionQueue)?);
        let hardware = self.hca.own(CqHardware {
            number,
            ring,
            signals,
        })?;

        let (bus, ring) = (self.hca.platform.bus(), &hardware.ring);
        let register_bytes = self.capabilities().blue_flame_bytes as usize;
        // SAFETY: the set holds the ring's memory, and BlueFlame is this set's alone.
        let (cqes, record, uar) = unsafe {
            let uar = Uar::new(page, blue_flame.map(|window| (window, register_bytes)));
            (
                ring.ring(0, CompletionQueue::shape(entries)),
                ring.record(),
                uar,
            )
        };
        let cq = CompletionQueue::new(cqes, record, &bus);
        let mut context = ring_context(ring, entries);
        context
            .logsize_usrpage
            .set_number(hardware.signals.doorbell_page.1);
        context.comp_eqn = self.hca.eq.number.into();
        context.db_rec_addr = ring.record_address();
        let pending = self.hca.submit(
            &Command::new(Opcode::Sw2HwCq, number.get()).inbox(&context),
            Notice::new(&hardware.signals, Step::CreateCq(number)).into(),
        )?;
        if let Some(entry) = self.hca.set_entry(number) {
            *entry = Some(hardware.signals.clone());
        }
        Ok(pending.with(QueueSet {
            queues,
            cq,
            uar,
            bus,
            home: self.hca.home.clone(),
            signals: hardware.signals.clone(),
            abandoned,
            draining: None,
            stopped: false,
            strays: 0,
            failed_cqe: None,
            reserved: 0,
            news: self.hca.tables.queues.news.clone(),
            number,
            hardware,
        }))
    }

    /// Refuses a set of another card, or from before this one was last reset.
    pub(super) fn check_set(&self, set: &QueueSet<P>) -> Result<(), Error> {
        self.ensure_running()?;
        if set.home != self.hca.home {
            return Err(Error::WrongDevice);
        }
        let position = self
            .hca
            .tables
            .numbers(ResourceKind::CompletionQueue)
            .position(set.number.get());
        self.hca
            .tables
            .queues
            .sets
            .get(position)
            .and_then(Option::as_ref)
            .map(drop)
            .ok_or(Error::Stale)
    }

    /// As [`check_set`](Self::check_set), and refuses one that can complete nothing more.
    pub(super) fn check_working_set(&self, set: &QueueSet<P>) -> Result<(), Error> {
        self.check_set(set)?;
        match set.signals.fault.get() {
            Some(_) => Err(Error::Invalid(
                "the set's completion queue has failed: drop the set and create another",
            )),
            None => Ok(()),
        }
    }

    /// Gives a set room for `requests`, more or fewer than before, while its queues go on working.
    ///
    /// The set must have been polled empty since the last resize.
    #[doc(alias = "ibv_resize_cq")]
    pub fn resize_queue_set(
        &mut self,
        set: &mut QueueSet<P>,
        requests: u32,
    ) -> Result<Pending<()>, Error> {
        self.check_working_set(set)?;
        self.reserve_commands(1)?;
        if set.signals.resizing.load(Acquire) {
            return Err(Error::Invalid("the set's last resize has not ended"));
        }
        set.tidy();
        let entries = self.completion_entries(requests)?;
        let room = CompletionQueue::requests_for(entries);
        Error::check_room("requests", set.reserved, room)?;
        if set.queues.next_ring.is_some() && !set.signals.resize_failed.load(Acquire) {
            return Err(Error::Invalid(
                "the set has not been polled since it was last resized",
            ));
        }
        if entries == set.cq.entries() {
            return Ok(Pending::ready(()));
        }
        let ring = self.allocate_ring(CompletionQueue::shape(entries).bytes())?;
        let context = ring_context(&ring, entries);
        // SAFETY: the set holds the memory until it has gone on to another ring.
        set.cq.resized = Some(unsafe { ring.ring(0, CompletionQueue::shape(entries)) });
        set.queues.next_ring = Some(ring);
        set.signals.resize_failed.store(false, Release);
        set.signals.resizing.store(true, Release);
        let from = set.signals.room.fetch_min(room, Release);
        let notice = Notice::new(&set.signals, Step::Resize { from, to: room }).into();
        self.hca.submit(
            &Command::new(Opcode::ModifyCq, set.number.get())
                .op_modifier(RESIZE)
                .inbox(&context),
            notice,
        )
    }

    /// Holds back an [armed](QueueSet::arm) set's event until there are `count` entries, or `delay`
    /// has passed since the first. The delay counts in microseconds, up to 65,535.
    #[doc(alias = "ibv_modify_cq")]
    pub fn moderate_queue_set(
        &mut self,
        set: &QueueSet<P>,
        count: u16,
        delay: Duration,
    ) -> Result<Pending<()>, Error> {
        self.check_set(set)?;
        let micros = delay.as_micros().try_into().unwrap_or(u32::MAX);
        Error::check_limit("microseconds of moderation", micros, u16::MAX.into())?;
        let mut context = CqContext::new_zeroed();
        (context.cq_max_count, context.cq_period) = (count.into(), (micros as u16).into());
        self.hca.submit(
            &Command::new(Opcode::ModifyCq, set.number.get())
                .op_modifier(MODERATE)
                .inbox(&context),
            Notice::new(&set.signals, Step::Use).into(),
        )
    }
}
