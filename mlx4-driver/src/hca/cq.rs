//! Making and tuning completion queues.

use core::alloc::Layout;
use core::sync::atomic::Ordering::{Acquire, Release};
use core::time::Duration;

use bareverbs_hal::{Bar, BarUse, BusAddress, DmaKind, Platform};
use zerocopy::FromZeros;

use super::registry::CqRecord;
use super::vector::NewEq;
use super::{Hca, Pending, Then};
use crate::cmd::Command;
use crate::hw::{DOORBELL_BAR, Opcode, PAGE};
use crate::owned::{Number, Owned};
use crate::verbs::CompletionQueue;
use crate::verbs::context::{CqContext, Numbered};
use crate::verbs::cqe::CqRing;
use crate::verbs::hardware::{CqHardware, RingMemory};
use crate::verbs::signal::CqSignals;
use crate::verbs::uar::Uar;
use crate::{CqNumber, Error, Feature, ResourceKind};

/// MODIFY_CQ's opcode modifiers.
const RESIZE: u8 = 0;
const MODERATE: u8 = 1;

/// A resize under way.
pub(crate) struct Resize {
    number: CqNumber,
    ring: Owned<RingMemory>,
    /// The room for requests before, and after.
    from: u32,
    to: u32,
}

/// A new CQ, and the hold through which its poller reaches what it keeps there.
type NewCq<P, T> = (CompletionQueue<P>, Owned<CqHardware<T>>);

fn ring_context(ring: &RingMemory, entries: u32) -> CqContext {
    let mut context = CqContext::new_zeroed();
    context.logsize_usrpage = Numbered::new().with_lead(entries.ilog2() as u8);
    context.mtt = ring.translation();
    context
}

impl<P: Platform> Hca<P> {
    pub(super) fn own_ring(&mut self, bytes: usize) -> Result<Owned<RingMemory>, Error> {
        let ring = self.allocate_ring(bytes)?;
        Ok(self.own(ring)?)
    }

    /// The ring of the QP or SRQ with a new `number`, which is freed if there is none.
    pub(super) fn allocate_ring_for(
        &mut self,
        Number(kind, number): Number,
        bytes: usize,
    ) -> Result<RingMemory, Error> {
        (self.allocate_ring(bytes)).inspect_err(|_| self.tables.numbers_mut(kind).free(number))
    }

    fn allocate_ring(&mut self, bytes: usize) -> Result<RingMemory, Error> {
        let layout = Layout::from_size_align(RingMemory::block_len(bytes), PAGE);
        let layout = layout.map_err(|_| Error::Invalid("the ring is too large"))?;
        let count = bytes.div_ceil(PAGE);
        let pages = self.allocate_mtt(count as u32)?;
        let block = match self.platform.allocate(layout, DmaKind::Coherent) {
            Ok(block) => block,
            Err(error) => {
                self.tables.mtt.free(pages);
                return Err(error.into());
            }
        };
        let first: BusAddress = block.bus();
        // It fails only on a card that is not running, which gives no entries.
        _ = self.write_mtt(&pages, (0..count).map(|page| first.offset(page * PAGE)));
        Ok(RingMemory { block, pages })
    }

    /// The entries of a CQ for `requests`, unless the card cannot have so many.
    pub(crate) fn cq_entries(&self, requests: u32) -> Result<u32, Error> {
        let most = self.capabilities.max_cq_entries.min(CqRing::MOST_ENTRIES);
        Error::check_limit(
            "requests in a queue set",
            requests,
            CqRing::requests_for(most),
        )?;
        Ok(CqRing::entries_for(requests))
    }

    /// A UAR, and whether it is the CQ's own. When the card has none left, a CQ rings on another's.
    /// That needs no lock if it does without BlueFlame, and arming is one store.
    fn allocate_uar(&mut self) -> Result<(Owned<Number>, bool), Error> {
        match self.own_number(ResourceKind::DoorbellPage) {
            Err(full @ Error::Exhausted { .. }) if cfg!(target_pointer_width = "64") => {
                let other = self.tables.queues.cqs.iter().flatten().next();
                Ok((other.ok_or(full)?.signals.uar.clone(), false))
            }
            page => Ok((page?, true)),
        }
    }

    /// Maps the UAR `number`, with BlueFlame if the card has that, it is wanted, and the UAR `is_own`.
    pub(crate) fn map_uar(&mut self, number: u32, is_own: bool) -> Result<Uar<P::Bar>, Error> {
        let (card, offset) = (&self.capabilities, u64::from(number) * PAGE as u64);
        let mut map = |offset, purpose| self.platform.map_bar(DOORBELL_BAR, offset, PAGE, purpose);
        let doorbells = map(offset, BarUse::Registers)?;
        let blue_flame = (is_own && card.has(Feature::BlueFlame))
            .then(|| map(offset + u64::from(card.doorbell_area_bytes), BarUse::Bursts))
            .transpose()?;
        let is_wanted = |page: &P::Bar| page.combines_writes() || self.profile.uncached_blue_flame;
        let blue_flame = blue_flame
            .filter(is_wanted)
            .map(|window| (window, card.blue_flame_bytes as usize));
        // SAFETY: both are pages, and BlueFlame goes only to the one owner.
        Ok(unsafe { Uar::new(doorbells, blue_flame) })
    }

    /// Queues SW2HW_CQ for a ring of [`entries`](Self::cq_entries), whose poller follows up to `queues`.
    /// Its events go to `eq`, if there is one, for which a second command has been reserved.
    pub(crate) fn create_cq<T: Default + Send + 'static>(
        &mut self,
        entries: u32,
        queues: usize,
        eq: Option<NewEq>,
    ) -> Result<(Pending<()>, NewCq<P, T>), Error> {
        let (page, is_own) = self.allocate_uar()?;
        let uar = self.map_uar(page.1, is_own)?;
        let signals = CqSignals::new(
            &mut *self.platform,
            queues,
            CqRing::requests_for(entries),
            page,
        )?;
        let ring = self.own_ring(CqRing::shape(entries).bytes())?;
        let number = CqNumber::new(self.allocate_number(ResourceKind::CompletionQueue)?);
        let hardware = self.own(CqHardware {
            number,
            ring,
            signals,
            _eq: eq.as_ref().map(|eq| eq.hardware.keep_alive()),
            kept: T::default(),
        })?;

        let (bus, ring, signals) = (self.platform.bus(), &hardware.ring, &hardware.signals);
        // SAFETY: the CQ holds the memory.
        let (cqes, record) = unsafe { (ring.ring(0, CqRing::shape(entries)), ring.record()) };
        let cq = CompletionQueue {
            ring: CqRing::new(cqes, record, &bus),
            uar,
            bus,
            signals: signals.clone(),
            memory: None,
            next_memory: None,
            number,
            hardware: hardware.keep_alive(),
        };
        let mut context = ring_context(ring, entries);
        context.logsize_usrpage.set_number(signals.uar.1);
        let eqn = eq.as_ref().map_or(self.eq.number, |eq| eq.hardware.number);
        context.comp_eqn = eqn.into();
        context.db_rec_addr = ring.record_address();
        let command = Command::new(Opcode::Sw2HwCq, number.get()).inbox(&context);
        if let Some(eq) = eq.filter(|_| P::INTERRUPTS) {
            self.queue_eq(&eq);
        }
        let pending = self.submit(&command, Then::OpenCq(number))?;
        if let Some(entry) = self.cq_entry(number) {
            *entry = Some(CqRecord {
                number,
                signals: signals.clone(),
                // SAFETY: the entry is cleared as the CQ is freed, before its memory is.
                record: unsafe { ring.record() },
                ring: None,
            });
        }
        Ok((pending, (cq, hardware)))
    }

    pub(super) fn open_cq(&mut self, number: CqNumber, succeeded: bool) {
        if let Some(Some(CqRecord { signals, .. })) = self.cq_entry(number) {
            if let Some(answered) = signals.arming.open(succeeded) {
                self.answer(number, answered);
            }
            self.watch_new_cq(number);
        }
    }

    /// Refuses a CQ of another card, or from before this one was last reset.
    pub(crate) fn check_cq(&self, cq: &CompletionQueue<P>) -> Result<(), Error> {
        self.ensure_running()?;
        if *cq.hardware.home() != self.home {
            return Err(Error::WrongDevice);
        }
        let record = self
            .tables
            .queues
            .cqs
            .get(self.position(Number::cq(cq.number)));
        record
            .and_then(Option::as_ref)
            .map(drop)
            .ok_or(Error::Stale)
    }

    /// As [`check_cq`](Self::check_cq), and refuses one that can complete nothing more.
    pub(crate) fn check_working_cq(&self, cq: &CompletionQueue<P>) -> Result<(), Error> {
        self.check_cq(cq)?;
        match cq.signals.fault.get() {
            Some(_) => Err(Error::Invalid(
                "the completion queue has failed: drop it, or its set, and create another",
            )),
            None => Ok(()),
        }
    }

    /// Gives a CQ room for `requests`, unless that is less than is `reserved`.
    pub(crate) fn resize_cq(
        &mut self,
        cq: &mut CompletionQueue<P>,
        requests: u32,
        reserved: u32,
    ) -> Result<Pending<()>, Error> {
        self.check_working_cq(cq)?;
        self.batch(1)?;
        let (signals, number) = (&cq.signals, cq.number);
        if signals.resizing.load(Acquire) {
            return Err(Error::Invalid("the last resize has not ended"));
        }
        let entries = self.cq_entries(requests)?;
        let to = CqRing::requests_for(entries);
        Error::check_room("requests", reserved, to)?;
        if cq.next_memory.is_some() && !signals.resize_failed.load(Acquire) {
            return Err(Error::Invalid(
                "the completion queue has not been polled since it was last resized",
            ));
        }
        if entries == cq.ring.entries() {
            return Ok(Pending::ready(()));
        }
        let ring = self.own_ring(CqRing::shape(entries).bytes())?;
        let context = ring_context(&ring, entries);
        // SAFETY: the CQ holds the memory until it has gone on to another ring.
        cq.ring.resized = Some(unsafe { ring.ring(0, CqRing::shape(entries)) });
        cq.next_memory = Some(ring.clone());
        signals.resize_failed.store(false, Release);
        signals.resizing.store(true, Release);
        let from = signals.room.fetch_min(to, Release);
        let then = Then::ResizeCq(Resize {
            number,
            ring,
            from,
            to,
        });
        self.modify_cq(number, RESIZE, &context, then)
    }

    pub(super) fn end_resize(&mut self, resize: Resize, succeeded: bool) {
        if let Some(Some(CqRecord { signals, ring, .. })) = self.cq_entry(resize.number) {
            let mut room = resize.from;
            if succeeded {
                (room, *ring) = (resize.to, Some(resize.ring));
            }
            signals.room.store(room, Release);
            signals.resize_failed.store(!succeeded, Release);
            signals.resizing.store(false, Release);
        }
    }

    pub(crate) fn moderate_cq(
        &mut self,
        cq: &CompletionQueue<P>,
        count: u16,
        delay: Duration,
    ) -> Result<Pending<()>, Error> {
        self.check_cq(cq)?;
        let micros = delay.as_micros().try_into().unwrap_or(u32::MAX);
        Error::check_limit("microseconds of moderation", micros, u16::MAX.into())?;
        let mut context = CqContext::new_zeroed();
        (context.cq_max_count, context.cq_period) = (count.into(), (micros as u16).into());
        self.modify_cq(cq.number, MODERATE, &context, Then::Nothing)
    }

    fn modify_cq(
        &mut self,
        number: CqNumber,
        change: u8,
        context: &CqContext,
        then: Then,
    ) -> Result<Pending<()>, Error> {
        let command = Command::new(Opcode::ModifyCq, number.get()).op_modifier(change);
        self.submit_for(Some(Number::cq(number)), &command.inbox(context), then)
    }
}
