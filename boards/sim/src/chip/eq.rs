//! Event queues and the interrupts they raise.

use std::collections::{BTreeMap, BTreeSet};

use bitfield_struct::bitfield;
use zerocopy::IntoBytes;
use zerocopy::big_endian::{U16, U32, U64};

use super::event::Event;
use super::firmware::PAGE_BYTES;
use super::icm::{MTT_PRESENT, Object, Table};
use super::{Chip, Command, Outcome};
use crate::layout::layout;
use crate::profile::EQS_PER_UAR;
use crate::{Rule, Status};

const LOG_MAX_EQ_ENTRIES: u8 = 22;
const ARMED: u8 = 0x9;
const FIRED: u8 = 0xa;
const ALWAYS_ARMED: u8 = 0xb;
const COUNTER_MASK: u32 = 0xff_ffff;
const NUMBER_MASK: u32 = 0x3ff;
/// These first UAR pages hold the EQ doorbells.
pub(crate) const EQ_DOORBELL_PAGES: u32 = 128;
pub(crate) const EQ_DOORBELLS: u32 = 0x800;
const DOORBELL_STRIDE: u32 = 8;
/// The part of an entry that holds the event; a 64-byte entry has as much padding first.
const EVENT_BYTES: usize = 32;
const OWNER: u32 = 0x80;

layout! {
    struct Context[0x40] {
        0x00 => flags: U32,
        0x0a => page_offset: U16,
        0x0c => log_entries: u8,
        0x16 => vector: U16,
        0x18 => translation: U64,
        0x28 => consumer: U32,
        0x2c => producer: U32,
    }
}

#[bitfield(u32)]
struct Flags {
    __: u8,
    #[bits(4)]
    state: u8,
    #[bits(5)]
    __: u8,
    ignore_overrun: bool,
    #[bits(14)]
    __: u16,
}

#[bitfield(u64)]
struct Translation {
    #[bits(3)]
    __: u8,
    #[bits(37)]
    first_mtt: u64,
    __: u16,
    #[bits(6)]
    log_page_4k: u8,
    #[bits(2)]
    __: u8,
}

#[bitfield(u32)]
struct Doorbell {
    #[bits(24)]
    consumer: u32,
    #[bits(7)]
    __: u8,
    arm: bool,
}

#[derive(Debug)]
struct Eq {
    context: Context,
    flags: Flags,
    consumer: u32,
    producer: u32,
    /// The bus address of each 4 KiB of the ring, from the page that it starts in.
    pages: Vec<u64>,
    /// Where the ring starts in the first of them.
    start: u64,
    /// The EQ was made after a port came up, and never interrupts.
    stuck: bool,
}

impl Eq {
    fn entries(&self) -> u32 {
        1 << self.context.log_entries
    }

    fn unread(&self) -> u32 {
        self.producer.wrapping_sub(self.consumer) & COUNTER_MASK
    }

    fn address(&self, offset: u64) -> u64 {
        let offset = self.start + offset;
        self.pages[(offset / PAGE_BYTES) as usize] + offset % PAGE_BYTES
    }

    /// The vector to raise, if the EQ is armed and has something to read.
    fn fire(&mut self) -> Option<u16> {
        let state = self.flags.state();
        if self.stuck || state == FIRED || self.unread() == 0 {
            return None;
        }
        if state == ARMED {
            self.flags.set_state(FIRED);
        }
        Some(self.context.vector.get())
    }

    fn current_context(&self) -> Context {
        let (consumer, producer) = (self.consumer.into(), self.producer.into());
        Context {
            flags: self.flags.into_bits().into(),
            consumer,
            producer,
            ..self.context
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct EventQueues {
    queues: BTreeMap<u32, Eq>,
    /// The EQ for each type of event.
    routes: BTreeMap<u8, u32>,
    /// The EQ that has each 4 KiB page, by bus address.
    ring_pages: BTreeMap<u64, u32>,
    fired: BTreeSet<u16>,
}

impl EventQueues {
    /// An address in the given range that belongs to an EQ's ring, and that EQ.
    pub(super) fn ring_within(&self, address: u64, len: u64) -> Option<(u64, u32)> {
        let (&page, &eq) = self
            .ring_pages
            .range(address..address.saturating_add(len))
            .next()?;
        Some((page, eq))
    }
}

impl Chip {
    pub(crate) fn has_interrupt(&self) -> bool {
        !self.eqs.fired.is_empty()
    }

    pub(crate) fn take_interrupt(&mut self) -> Option<u16> {
        self.eqs.fired.pop_first()
    }

    /// Whether the card owns EQ `eq`.
    pub(crate) fn eq_exists(&self, eq: u32) -> bool {
        self.eqs.queues.contains_key(&eq)
    }

    fn commanded_eq(&mut self, command: &Command) -> Result<u32, Status> {
        let number = command.in_modifier & NUMBER_MASK;
        if self.eq_exists(number) {
            return Ok(number);
        }
        let message = format_args!(
            "{} names EQ {number}, which the card does not own",
            command.opcode
        );
        Err(self.refuse(Status::BAD_RESOURCE_STATE, Rule::EqContext, message))
    }

    pub(super) fn create_eq(&mut self, command: &Command) -> Outcome {
        let number = command.in_modifier & NUMBER_MASK;
        let context: Context = self.input(command)?;
        let flags = Flags::from_bits(context.flags.get());
        let problem = if self.eq_exists(number) {
            "the card owns it already"
        } else if !(1..=LOG_MAX_EQ_ENTRIES).contains(&context.log_entries) {
            "its size must be from 2 entries to the card's limit"
        } else if ![ARMED, FIRED, ALWAYS_ARMED].contains(&flags.state()) {
            "its state must be armed (9), fired (10) or always armed (11)"
        } else if context.vector.get() >= self.profile.pci.msix_vectors {
            "its interrupt vector is beyond the MSI-X table"
        } else if !u32::from(context.page_offset.get()).is_multiple_of(self.setup.eqe_bytes) {
            "its page offset is not a whole number of entries"
        } else {
            ""
        };
        if !problem.is_empty() {
            return Err(self.refuse(
                Status::BAD_PARAMETER,
                Rule::EqContext,
                format_args!("SW2HW_EQ of EQ {number}: {problem}"),
            ));
        }
        let start = u64::from(context.page_offset.get()) % PAGE_BYTES;
        let bytes = u64::from(self.setup.eqe_bytes) << context.log_entries;
        let pages = self.ring_pages(number, &context, start + bytes)?;
        let stuck = self.eqs.queues.is_empty() && self.ports.iter().any(|port| port.is_open());
        if stuck {
            self.violate(
                Rule::PortBeforeEq,
                format_args!(
                    "EQ {number} will never interrupt: INIT_PORT came before the first SW2HW_EQ"
                ),
            );
        }
        let flags = if stuck {
            flags.with_state(FIRED)
        } else {
            flags
        };
        let eq = Eq {
            context,
            flags,
            consumer: 0,
            producer: 0,
            pages,
            start,
            stuck,
        };
        self.claim(Object::Eq, number)?;
        self.scribble(number, &eq, bytes)
            .inspect_err(|_| self.release(Object::Eq, number))?;
        self.eqs
            .ring_pages
            .extend(eq.pages.iter().map(|&page| (page, number)));
        self.eqs.queues.insert(number, eq);
        Ok(0)
    }

    fn ring_pages(
        &mut self,
        number: u32,
        context: &Context,
        bytes: u64,
    ) -> Result<Vec<u64>, Status> {
        let translation = Translation::from_bits(context.translation.get());
        let page_bytes = PAGE_BYTES << translation.log_page_4k().min(u32::BITS as u8);
        let mut entries = vec![U64::ZERO; bytes.div_ceil(page_bytes) as usize];
        let first = translation.first_mtt();
        self.icm_read(Table::Mtt, first, entries.as_mut_bytes())?;
        let absent = entries
            .iter()
            .position(|entry| entry.get() & MTT_PRESENT == 0);
        if let Some(index) = absent.or((first < self.profile.reserved_mtts().into()).then_some(0)) {
            let entry = first + index as u64;
            let message = format_args!(
                "SW2HW_EQ of EQ {number}: MTT entry {entry} is firmware's own or lacks its present bit"
            );
            return Err(self.refuse(Status::BAD_PARAMETER, Rule::EqContext, message));
        }
        let address = |offset: u64| {
            (entries[(offset / page_bytes) as usize].get() & !(PAGE_BYTES - 1))
                .wrapping_add(offset % page_bytes)
        };
        Ok((0..bytes)
            .step_by(PAGE_BYTES as usize)
            .map(address)
            .collect())
    }

    /// Firmware fills a new ring with a pattern that happens to set every owner bit.
    fn scribble(&mut self, number: u32, eq: &Eq, bytes: u64) -> Result<(), Status> {
        let mut pattern = [0xcc; PAGE_BYTES as usize];
        for entry in pattern.chunks_mut(self.setup.eqe_bytes as usize) {
            let padding = entry.len() - EVENT_BYTES;
            entry[..padding].fill(0xee);
        }
        let mut done = 0;
        while done < bytes {
            let address = eq.address(done);
            let len = (PAGE_BYTES - address % PAGE_BYTES).min(bytes - done);
            self.dma_write(
                address,
                &pattern[..len as usize],
                format_args!("the ring of EQ {number}"),
            )
            .map_err(|_| Status::INTERNAL_ERROR)?;
            done += len;
        }
        Ok(())
    }

    pub(super) fn query_eq(&mut self, command: &Command) -> Outcome {
        let number = self.commanded_eq(command)?;
        self.output(command, &self.eqs.queues[&number].current_context())
    }

    pub(super) fn destroy_eq(&mut self, command: &Command) -> Outcome {
        let number = self.commanded_eq(command)?;
        // Linux gives no mailbox, and says so with modifier 1. iPXE gives both.
        if command.op_modifier == 0 || command.out_param != 0 {
            self.query_eq(command)?;
        }
        self.eqs.queues.remove(&number);
        self.eqs.ring_pages.retain(|_, eq| *eq != number);
        self.eqs.routes.retain(|_, eq| *eq != number);
        self.release(Object::Eq, number);
        Ok(0)
    }

    pub(super) fn map_events(&mut self, command: &Command) -> Outcome {
        const UNMAP: u32 = 1 << 31;
        let number = self.commanded_eq(command)?;
        for kind in (0..u64::BITS as u8).filter(|kind| command.in_param >> kind & 1 != 0) {
            if command.in_modifier & UNMAP == 0 {
                self.eqs.routes.insert(kind, number);
            } else {
                self.eqs.routes.remove(&kind);
            }
        }
        Ok(0)
    }

    /// The EQ that would take `event`.
    pub(crate) fn eq_for(&self, event: Event) -> Option<u32> {
        match event {
            Event::Completion { eq, .. } => Some(eq),
            _ => self.eqs.routes.get(&event.kind()).copied(),
        }
    }

    /// Writes `event` to its EQ. One that has no EQ is dropped, as on silicon.
    pub(crate) fn raise(&mut self, event: Event) {
        let entry_bytes = u64::from(self.setup.eqe_bytes);
        let Some(number) = self.eq_for(event).filter(|_| self.bus_master) else {
            return;
        };
        let Some(eq) = self.eqs.queues.get_mut(&number) else {
            return;
        };
        let entries = eq.entries();
        if eq.unread() >= entries && !eq.flags.ignore_overrun() {
            let message = format_args!(
                "{event:?} was lost: all {entries} entries of EQ {number} are unread, by its doorbell"
            );
            return self.violate(Rule::EqOverrun, message);
        }
        let slot = u64::from(eq.producer & (entries - 1));
        let address = eq.address((slot + 1) * entry_bytes - EVENT_BYTES as u64);
        let owner = U32::new(if eq.producer & entries == 0 { 0 } else { OWNER });
        eq.producer = (eq.producer + 1) & COUNTER_MASK;
        let vector = eq.fire();

        let (body, purpose) = (event.body(), format_args!("an entry of EQ {number}"));
        let owner_address = address + size_of_val(&body) as u64;
        let written = self
            .dma_write(address, body.as_bytes(), purpose)
            .and_then(|()| self.dma_write(owner_address, owner.as_bytes(), purpose));
        self.interrupt(vector.filter(|_| written.is_ok()));
    }

    fn interrupt(&mut self, vector: Option<u16>) {
        if let Some(vector) = vector {
            self.counters.interrupts += 1;
            self.eqs.fired.insert(vector);
        }
    }

    pub(crate) fn eq_doorbell(&mut self, page: u32, offset: u32, data: &[u8]) {
        self.counters.eq_doorbells += 1;
        let number = (0..EQS_PER_UAR)
            .find(|slot| EQ_DOORBELLS + slot * DOORBELL_STRIDE == offset)
            .map(|slot| page * EQS_PER_UAR + slot);
        let target = number.and_then(|number| Some((number, self.eqs.queues.get_mut(&number)?)));
        let (Some((number, eq)), Some(word)) = (target, data.first_chunk()) else {
            let message = format_args!(
                "offset {offset:#x} of UAR page {page} is not the doorbell of an EQ that the card owns; other queues use pages 128 and up"
            );
            return self.violate(Rule::EqDoorbell, message);
        };
        let doorbell = Doorbell::from_bits(u32::from_be_bytes(*word));
        let (consumer, producer) = (doorbell.consumer(), eq.producer);
        if consumer.wrapping_sub(eq.consumer) & COUNTER_MASK > eq.unread() {
            let message = format_args!(
                "EQ {number} was given consumer index {consumer}, which goes back or passes its {producer} entries"
            );
            return self.violate(Rule::EqDoorbell, message);
        }
        eq.consumer = consumer;
        if doorbell.arm() && eq.flags.state() == FIRED && !eq.stuck {
            eq.flags.set_state(ARMED);
        }
        let vector = eq.fire();
        self.interrupt(vector);
    }
}
