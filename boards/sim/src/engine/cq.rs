//! Completion queues.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use zerocopy::IntoBytes;
use zerocopy::big_endian::{U16, U64};

use super::agenda::{Agenda, Timer};
use super::cqe::{Cqe, Verdict};
use super::keys::WITHOUT_MAILBOX;
use super::layout::{LOW_24, Number, Pages, words};
use super::mtt::{Ring, Unreachable};
use super::watch::{Watch, Watched};
use super::{check_uar, doorbell_record, require};
use crate::chip::event::Event;
use crate::chip::icm::Object;
use crate::chip::{Chip, Command, Outcome};
use crate::layout::layout;
use crate::profile::Feature;
use crate::{Rule, Status};

/// What firmware fills a new ring with.
const FILLER: u8 = 0xcc;
const OWNER_BIT: u8 = 0x80;
const RECORD_ALIGNMENT: u64 = 8;
const INITIALISED_BY_SOFTWARE: u8 = 1;
const MODIFY_RESIZE: u8 = 0;
const MODIFY_MODERATION: u8 = 1;
const STATUS_OVERFLOW: u8 = 0x9;
const STATUS_WRITE_FAILED: u8 = 0xa;
const ARM_SOLICITED: u8 = 1;
const ARM_NEXT: u8 = 2;

words! {
    Flags { status: u8 = 4, __: u16 = 10, ignores_overrun: bool = 1, __: u32 = 17 }

    PageOffset { __: u32 = 20, entries_of_32: u8 = 7, __: u8 = 5 }

    SizeAndUar { __: u8 = 3, log_size: u8 = 5, uar: u32 = 24 }

    EventQueue { __: u32 = 23, eq: u32 = 9 }

    /// The first word of an arming doorbell, with the CQ; or the record's second, with the index.
    Arm { __: u8 = 2, sequence: u8 = 2, __: u8 = 2, command: u8 = 2, number: u32 = 24 }
}

layout! {
    pub(in crate::engine) struct Context[64] {
        0x00 => flags: Flags,
        0x08 => page_offset: PageOffset,
        0x0c => size_and_uar: SizeAndUar,
        0x10 => moderation_microseconds: U16,
        0x12 => moderation_count: U16,
        0x14 => events: EventQueue,
        0x18 => pages: Pages,
        0x20 => last_notified: Number,
        0x24 => last_solicited: Number,
        0x28 => consumer: Number,
        0x2c => producer: Number,
        0x38 => record: U64,
    }
}

pub(super) struct Cq {
    number: u32,
    context: Context,
    pub(super) ring: Ring,
    record: u64,
    producer: u32,
    /// The consumer index as last read, which is only reread when the ring seems full.
    consumer: u32,
    /// The producer index just after the last solicited or failed completion.
    solicited: Option<u32>,
    /// While armed: the command, and the consumer index that came with it.
    armed: Option<(u8, u32)>,
    events: u64,
    moderation_deadline: Option<Duration>,
    /// The QPs that complete here.
    pub(super) users: u32,
}

#[derive(Default)]
pub(super) struct Cqs(BTreeMap<u32, Cq>);

fn ring_of(chip: &mut Chip, context: &Context) -> Result<Ring, Status> {
    let log_size = context.size_and_uar.log_size();
    require(
        chip,
        (1..=chip.profile.log_max_cqes()).contains(&log_size),
        format_args!("a CQ of 2^{log_size} entries"),
    )?;
    let start = u64::from(context.page_offset.entries_of_32()) * size_of::<Cqe>() as u64;
    Ok(Ring {
        pages: context.pages.list(chip)?,
        start,
        entries: 1 << log_size,
        stride: chip.setup.cqe_bytes,
        name: "a CQ",
    })
}

/// Overwrites a ring so that every entry from `producer` on reads as not yet written.
fn initialise(chip: &mut Chip, ring: &Ring, producer: u32) -> Result<(), Unreachable> {
    const ENTRIES_PER_WRITE: u32 = 128;
    let mut block = vec![FILLER; (ring.entries.min(ENTRIES_PER_WRITE) * ring.stride) as usize];
    for first in (0..ring.entries).step_by(ENTRIES_PER_WRITE as usize) {
        for (index, entry) in (first..).zip(block.chunks_mut(ring.stride as usize)) {
            let next_use = producer.wrapping_add(index.wrapping_sub(producer) % ring.entries);
            entry[entry.len() - 1] = if ring.parity(next_use) {
                FILLER & !OWNER_BIT
            } else {
                FILLER
            };
        }
        ring.write(chip, ring.offset(first), &block)?;
    }
    Ok(())
}

fn check_initialised(chip: &mut Chip, ring: &Ring, number: u32) -> Result<(), Status> {
    for index in 0..ring.entries {
        let mut last = [0];
        ring.read(
            chip,
            ring.offset(index) + u64::from(ring.stride) - 1,
            &mut last,
        )?;
        require(
            chip,
            last[0] & OWNER_BIT != 0,
            format_args!(
                "software was to initialise CQ {number:#x}, but entry {index} lacks its owner bit"
            ),
        )?;
    }
    Ok(())
}

impl Cqs {
    pub(super) fn get(&mut self, number: u32) -> Option<&mut Cq> {
        self.0.get_mut(&number)
    }

    fn named(&mut self, chip: &mut Chip, command: &Command) -> Result<&mut Cq, Status> {
        self.get(command.in_modifier).ok_or_else(|| {
            let message = format_args!(
                "{} of CQ {:#x}, which the card does not own",
                command.opcode, command.in_modifier
            );
            chip.refuse(Status::BAD_RESOURCE_STATE, Rule::ContextState, message)
        })
    }

    pub(super) fn create(
        &mut self,
        chip: &mut Chip,
        watch: &mut Watch,
        command: &Command,
    ) -> Outcome {
        let (context, number): (Context, _) = (chip.input(command)?, command.in_modifier & LOW_24);
        if self.get(number).is_some() {
            let message = format_args!("SW2HW_CQ of CQ {number:#x}, which the card already owns");
            return Err(chip.refuse(Status::BAD_RESOURCE_STATE, Rule::ContextState, message));
        }
        let eq = context.events.eq();
        require(
            chip,
            chip.eq_exists(eq),
            format_args!("CQ {number:#x} reports to EQ {eq}, which does not exist"),
        )?;
        check_uar(chip, context.size_and_uar.uar())?;
        let ring = ring_of(chip, &context)?;
        let record = doorbell_record(chip, context.record.get(), RECORD_ALIGNMENT);
        if command.op_modifier == INITIALISED_BY_SOFTWARE {
            chip.offers(Feature::SoftwareCqInit)?;
            check_initialised(chip, &ring, number)?;
        } else {
            initialise(chip, &ring, 0)?;
        }
        let cq = Cq {
            number,
            context,
            ring,
            record,
            producer: 0,
            consumer: 0,
            solicited: None,
            armed: None,
            events: 0,
            moderation_deadline: None,
            users: 0,
        };
        chip.claim(Object::Cq, number)?;
        self.0.insert(number, cq);
        watch.add_counted_ring(chip, Watched::Cq(number), &ring, record);
        Ok(0)
    }

    pub(super) fn query(&mut self, chip: &mut Chip, command: &Command) -> Outcome {
        let cq = self.named(chip, command)?;
        chip.output(
            command,
            &Context {
                producer: Number::of(cq.producer),
                consumer: Number::of(cq.consumer),
                ..cq.context
            },
        )
    }

    pub(super) fn destroy(
        &mut self,
        chip: &mut Chip,
        watch: &mut Watch,
        command: &Command,
    ) -> Outcome {
        let &mut Cq { number, users, .. } = self.named(chip, command)?;
        if users != 0 {
            let message = format_args!(
                "HW2SW_CQ of CQ {number:#x}, where {users} work queues still complete"
            );
            return Err(chip.refuse(Status::RESOURCE_BUSY, Rule::QueueInUse, message));
        }
        if command.op_modifier != WITHOUT_MAILBOX {
            self.query(chip, command)?;
        }
        self.0.remove(&number);
        watch.remove(Watched::Cq(number));
        chip.release(Object::Cq, number);
        Ok(0)
    }

    pub(super) fn modify(
        &mut self,
        chip: &mut Chip,
        watch: &mut Watch,
        command: &Command,
    ) -> Outcome {
        let change: Context = chip.input(command)?;
        let cq = self.named(chip, command)?;
        match command.op_modifier {
            MODIFY_RESIZE => {
                cq.resize(chip, &change)?;
                watch.remove(Watched::Cq(cq.number));
                watch.add_counted_ring(chip, Watched::Cq(cq.number), &cq.ring, cq.record);
            }
            MODIFY_MODERATION => {
                cq.context.moderation_microseconds = change.moderation_microseconds;
                cq.context.moderation_count = change.moderation_count;
            }
            _ => return Err(Status::BAD_OPCODE),
        }
        Ok(0)
    }
}

impl Cq {
    pub(super) fn uar(&self) -> u32 {
        self.context.size_and_uar.uar()
    }

    fn unread(&self) -> u32 {
        self.producer.wrapping_sub(self.consumer) & LOW_24
    }

    /// The counters of the entries that software owns.
    pub(super) fn unread_counters(&self) -> Range<u32> {
        self.consumer..self.consumer + self.unread()
    }

    fn read_consumer(&mut self, chip: &mut Chip) -> Result<(), Unreachable> {
        let mut index = Number::new();
        chip.dma_read(self.record, index.as_mut_bytes(), "a CQ's doorbell record")?;
        self.set_consumer(chip, index);
        Ok(())
    }

    pub(super) fn set_consumer(&mut self, chip: &mut Chip, index: Number) {
        if index.value().wrapping_sub(self.consumer) & LOW_24 > self.unread() {
            let (number, producer) = (self.number, self.producer & LOW_24);
            let message = format_args!(
                "CQ {number:#x} has produced {producer} entries, but its record went from {} to {} consumed",
                self.consumer,
                index.value()
            );
            chip.violate(Rule::DoorbellRecord, message);
        } else {
            self.consumer = index.value();
        }
    }

    fn resize(&mut self, chip: &mut Chip, change: &Context) -> Result<(), Status> {
        let ring = ring_of(chip, change)?;
        self.read_consumer(chip)?;
        if self.unread() >= ring.entries.min(self.ring.entries) {
            return Err(Status::BAD_SIZE);
        }
        initialise(chip, &ring, self.producer.wrapping_add(1))?;
        self.write(chip, Cqe::resize_marker())?;
        self.ring = ring;
        self.context
            .size_and_uar
            .set_log_size(change.size_and_uar.log_size());
        self.context.pages = change.pages;
        Ok(())
    }

    fn write(&mut self, chip: &mut Chip, mut cqe: Cqe) -> Result<(), Unreachable> {
        cqe.verdict.set_owner(self.ring.parity(self.producer));
        let offset =
            self.ring.offset(self.producer) + u64::from(self.ring.stride) - size_of::<Cqe>() as u64;
        let (body, verdict) = cqe
            .as_bytes()
            .split_at(size_of::<Cqe>() - size_of::<Verdict>());
        self.ring.write(chip, offset, body)?;
        self.ring.write(chip, offset + body.len() as u64, verdict)?;
        self.producer = self.producer.wrapping_add(1);
        Ok(())
    }

    /// Stops the CQ for good, as one completion too many does.
    pub(super) fn overrun(&mut self, chip: &mut Chip) {
        if self.context.flags.status() == 0 {
            self.context.flags.set_status(STATUS_OVERFLOW);
            chip.raise(Event::CqOverrun { cq: self.number });
        }
    }

    /// Adds a completion, and says whether the CQ could take it. `spare` entries must stay free.
    pub(super) fn push(
        &mut self,
        chip: &mut Chip,
        agenda: &mut Agenda,
        cqe: Cqe,
        solicited: bool,
        spare: u32,
    ) -> bool {
        let (cq, capacity) = (self.number, self.ring.entries - spare);
        if self.context.flags.status() != 0 {
            return false;
        }
        let full = |cq: &Self| cq.unread() >= capacity && !cq.context.flags.ignores_overrun();
        if full(self) && (self.read_consumer(chip).is_err() || full(self)) {
            chip.violate(
                Rule::CqOverrun,
                format_args!(
                    "CQ {cq:#x} of {} entries holds {} unread",
                    self.ring.entries,
                    self.unread()
                ),
            );
            self.overrun(chip);
            return false;
        }
        if self.write(chip, cqe).is_err() {
            self.context.flags.set_status(STATUS_WRITE_FAILED);
            chip.raise(Event::CqAccessError { cq });
            return false;
        }
        if solicited || cqe.is_error() {
            self.solicited = Some(self.producer);
        }
        self.notify(chip, agenda);
        true
    }

    /// An arming doorbell. `synchronous` says that the host cannot have run on since it rang.
    pub(super) fn arm(
        &mut self,
        chip: &mut Chip,
        agenda: &mut Agenda,
        request: Arm,
        consumer: u32,
        synchronous: bool,
    ) {
        const SEQUENCES: u64 = 4;
        let (number, sequence) = (self.number, u64::from(request.sequence()));
        let (mut record, arming_word) = (Arm::new(), self.record + size_of::<Number>() as u64);
        if synchronous
            && chip.dma_peek(arming_word, record.as_mut_bytes())
            && record != request.with_number(consumer)
        {
            let message = format_args!(
                "CQ {number:#x} was armed with {request:?} at index {consumer}, but its record holds {record:?}"
            );
            chip.violate(Rule::CqArming, message);
        }

        if chip.stores.is_unflushed(&(arming_word..arming_word + 1)) {
            let message =
                format_args!("the arming doorbell of CQ {number:#x} may overtake its record");
            chip.violate(Rule::MissingBarrier, message);
        }
        let expected = (self.events + 1) % SEQUENCES;
        // The driver has not yet seen the last event, which will bring it back here.
        let stale = self.events > 0 && sequence == self.events % SEQUENCES;
        let sequence_passes = sequence == expected
            || (self.events > 0 && chip.model.unknowns.stale_arming_takes_effect);
        if !matches!(request.command(), ARM_SOLICITED | ARM_NEXT) || !(sequence_passes || stale) {
            let message = format_args!(
                "CQ {number:#x} was armed with {request:?}; its sequence number is {expected}"
            );
            chip.violate(Rule::CqArming, message);
        } else if sequence_passes {
            let command = request
                .command()
                .max(self.armed.map_or(ARM_SOLICITED, |(command, _)| command));
            self.armed = Some((command, consumer));
            self.notify(chip, agenda);
        }
    }

    /// Raises the completion event if the CQ is armed and moderation allows.
    pub(super) fn notify(&mut self, chip: &mut Chip, agenda: &mut Agenda) {
        let Some((command, consumer)) = self.armed else {
            return;
        };
        let after_consumer = |index: u32| index.wrapping_sub(consumer) & LOW_24;
        let waiting = after_consumer(self.producer);
        let wanted = if command == ARM_NEXT {
            Some(self.producer)
        } else {
            self.solicited
        };
        if !wanted.is_some_and(|index| (1..=waiting).contains(&after_consumer(index))) {
            return;
        }
        let (timer, period) = (
            Timer::Cq(self.number),
            Duration::from_micros(self.context.moderation_microseconds.into()),
        );
        let deadline = self.moderation_deadline.unwrap_or(chip.now + period);
        if waiting < self.context.moderation_count.into() && chip.now < deadline {
            return agenda.move_timer(timer, &mut self.moderation_deadline, Some(deadline));
        }
        agenda.move_timer(timer, &mut self.moderation_deadline, None);
        self.armed = None;
        self.events += 1;
        chip.raise(Event::Completion {
            eq: self.context.events.eq(),
            cq: self.number,
        });
    }
}
