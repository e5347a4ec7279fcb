//! The driver's own bookkeeping, all of it sized by the profile.

use bareverbs_hal::{Backlog, OutOfTableMemory, TableMemory};

use super::OperationQueue;
use super::registry::Registry;
use crate::cmd::Command;
use crate::event::Event;
use crate::firmware::{FIRST_QUEUE_DOORBELL_PAGE, Limits};
use crate::hw::{Opcode, PAGE};
use crate::icm::{IcmLayout, MttAllocator, Numbers, SPECIAL_QPS, TableId};
use crate::mcg::Groups;
use crate::owned::{Home, Number};
use crate::{Capabilities, Profile, ResourceKind};

/// The kinds up to here are numbered objects.
const NUMBERED: usize = ResourceKind::InterruptVector as usize + 1;
/// The bits above these name a function on a card with virtual functions.
const MAX_PROTECTION_DOMAINS: u32 = 1 << 17;
/// A QP context has 16 bits for its domain.
const MAX_XRC_DOMAINS: u32 = 1 << 16;

/// For each numbered kind, how many numbers are fixed and how many are handed out.
fn counts(profile: &Profile) -> [(u32, u32); NUMBERED] {
    [
        (SPECIAL_QPS, profile.queue_pairs),
        (0, profile.completion_queues),
        (0, profile.shared_receive_queues),
        (0, profile.memory_keys),
        (0, profile.protection_domains),
        (0, profile.xrc_domains),
        (0, profile.completion_queues),
        (0, profile.interrupt_vectors),
    ]
}

pub(crate) struct Tables {
    pub(crate) operations: OperationQueue,
    pub(crate) backlog: Backlog<Event>,
    pub(crate) mtt: MttAllocator,
    pub(crate) groups: Groups,
    pub(crate) queues: Registry,
    numbers: heapless::Vec<Numbers, NUMBERED, u8>,
}

impl Tables {
    pub(super) fn table_bytes(profile: &Profile) -> usize {
        let numbers = counts(profile).map(|(fixed, count)| Numbers::table_bytes(fixed + count));
        OperationQueue::table_bytes(profile.slot_count())
            + Backlog::<Event>::table_bytes(profile.event_backlog())
            + MttAllocator::table_bytes(profile.translation_table_len())
            + Groups::table_bytes(profile.multicast_attachments)
            + Registry::table_bytes(profile)
            + numbers.iter().sum::<usize>()
    }

    pub(super) fn new(
        memory: &mut dyn TableMemory,
        profile: &Profile,
        home: &Home,
    ) -> Result<Self, OutOfTableMemory> {
        let mut numbers = heapless::Vec::new();
        for (&kind, counts) in ResourceKind::ALL.iter().zip(counts(profile)) {
            _ = numbers.push(Numbers::new(memory, kind, counts)?);
        }
        Ok(Self {
            operations: OperationQueue::new(memory, home.clone())?,
            backlog: Backlog::new(memory, profile.event_backlog())?,
            mtt: MttAllocator::new(memory, profile.translation_table_len())?,
            groups: Groups::new(memory, profile.multicast_attachments)?,
            queues: Registry::new(memory, profile)?,
            numbers,
        })
    }

    /// Keeps an event for the program.
    pub(crate) fn report(&mut self, event: Event) {
        if !matches!(event, Event::Completion(_)) {
            log!(debug, "event: {:?}", event);
        }
        self.backlog.push(event);
    }

    /// Moves each kind of number past what the firmware reserves.
    pub(crate) fn place(&mut self, limits: &Limits, layout: &IcmLayout, card: &Capabilities) {
        let end = |table| 1 << layout.log_entries(table);
        let at_most = |(first, end): (u32, u32), most| (first, end.min(most));
        let doorbell_pages = card.doorbell_area_bytes / PAGE as u32;
        // The EQs' numbers are known only later.
        let ranges: [_; NUMBERED - 1] = [
            (limits.tables.special_qp_base(), end(TableId::Qp)),
            (limits.tables.reserved_cqs, end(TableId::Cq)),
            (limits.tables.reserved_srqs, end(TableId::Srq)),
            (limits.tables.reserved_mpts, end(TableId::Mpt)),
            at_most(limits.protection_domains, MAX_PROTECTION_DOMAINS),
            at_most(limits.xrc_domains, MAX_XRC_DOMAINS),
            (FIRST_QUEUE_DOORBELL_PAGE, doorbell_pages),
        ];
        for (numbers, (first, end)) in self.numbers.iter_mut().zip(ranges) {
            numbers.place(first, end);
        }
    }

    /// The numbers of `kind`, which is a numbered one.
    #[inline]
    pub(crate) fn numbers(&self, kind: ResourceKind) -> &Numbers {
        &self.numbers[kind as usize]
    }

    #[inline]
    pub(crate) fn numbers_mut(&mut self, kind: ResourceKind) -> &mut Numbers {
        &mut self.numbers[kind as usize]
    }

    /// Records whether the card holds an object.
    pub(crate) fn set_on_card(&mut self, Number(kind, number): Number, is_on_card: bool) {
        if let Some(entry) = self.numbers_mut(kind).entry_mut(number) {
            entry.on_card = is_on_card;
        }
    }

    pub(crate) fn is_on_card(&mut self, Number(kind, number): Number) -> bool {
        (self.numbers_mut(kind).entry_mut(number)).is_some_and(|entry| entry.on_card)
    }

    /// The command that takes an object from the card, if that holds it.
    pub(crate) fn take_back_command(&mut self, object: Number) -> Option<Command<'static>> {
        let Number(kind, number) = self.is_on_card(object).then_some(object)?;
        Some(match kind {
            ResourceKind::QueuePair => Command::take_back(Opcode::ToRstQp, number),
            ResourceKind::CompletionQueue => Command::take_back(Opcode::Hw2SwCq, number),
            ResourceKind::SharedReceiveQueue => Command::take_back(Opcode::Hw2SwSrq, number),
            ResourceKind::InterruptVector => Command::take_back(Opcode::Hw2SwEq, number),
            _ => Command::take_back(Opcode::Hw2SwMpt, self.numbers(kind).untagged(number)),
        })
    }

    /// Records that the card holds nothing.
    pub(super) fn clear_card(&mut self) {
        self.numbers.iter_mut().for_each(Numbers::clear_card);
        self.groups.clear();
    }
}
