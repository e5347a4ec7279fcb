//! The two BARs: which register an access reaches.

use std::ops::Range;

use super::config::{MSIX_PENDING, MSIX_TABLE};
use crate::chip::CORE_CLOCK_MHZ;
use crate::chip::eq::{EQ_DOORBELL_PAGES, EQ_DOORBELLS};
use crate::{Card, Model, Rule};

const HCR: Range<u64> = 0x80680..0x8069c;
const OWNERSHIP: u64 = 0x8069c;
const RESET: u64 = 0xf0010;
const RESET_SEMAPHORE: u64 = 0xf03fc;
/// The vector table and its pending bits, which the bus side (QEMU, or the platform) models.
const MSIX_PAGES: Range<u64> = MSIX_TABLE..MSIX_PENDING + 0x1000;

/// A word that is taken by reading it, and freed by writing 0.
#[derive(Debug)]
struct Semaphore {
    taken: bool,
}

impl Semaphore {
    fn read(&mut self) -> u32 {
        u32::from(std::mem::replace(&mut self.taken, true))
    }

    fn write(&mut self, value: u32) {
        self.taken = value != 0;
    }
}

#[derive(Debug)]
pub(super) struct Registers {
    ownership: Semaphore,
    reset_semaphore: Semaphore,
}

impl Registers {
    pub(super) fn new(model: &Model) -> Self {
        let [ownership, reset_semaphore] =
            [model.starts_owned, model.starts_with_flash_busy].map(|taken| Semaphore { taken });
        Self {
            ownership,
            reset_semaphore,
        }
    }

    pub(super) fn reset(&mut self, frees_ownership: bool) {
        self.ownership.taken &= !frees_ownership;
        self.reset_semaphore.taken = false;
    }

    pub(super) fn reset_semaphore_is_taken(&self) -> bool {
        self.reset_semaphore.taken
    }
}

impl Card {
    /// Whether a driver holds the ownership word. Unlike reading the word, this does not take it.
    pub fn is_owned(&self) -> bool {
        self.registers.ownership.taken
    }

    /// One read of BAR 0 or 2, in bus byte order.
    pub fn bar_read(&mut self, bar: u8, offset: u64, into: &mut [u8]) {
        self.chip.counters.register_reads += 1;
        into.fill(0xff);
        if !self.accepts("read", bar, offset, into.len()) {
            return;
        }
        if bar != 0 {
            return into.fill(0);
        }
        for (at, word) in (offset..).step_by(4).zip(into.as_chunks_mut().0) {
            *word = self.read_register(at).to_be_bytes();
        }
    }

    /// One write to BAR 0 or 2, in bus byte order.
    pub fn bar_write(&mut self, bar: u8, offset: u64, data: &[u8]) {
        self.chip.counters.register_writes += 1;
        if !self.accepts("write", bar, offset, data.len())
            || self.chip.profile.clears_interrupt(bar, offset)
        {
            return;
        }
        if bar != 0 {
            return self.write_uar(offset, data);
        }
        for (at, word) in (offset..).step_by(4).zip(data.as_chunks().0) {
            self.write_register(at, u32::from_be_bytes(*word));
        }
    }

    fn accepts(&mut self, verb: &str, bar: u8, offset: u64, len: usize) -> bool {
        let access = format_args!("a {len}-byte {verb} at BAR {bar} + {offset:#x}");
        self.flush_reset_write();
        if self.refuses_access(access) || self.reset.unnoticed {
            return false;
        }
        let index = usize::from(bar != 0);
        let inside = self.chip.profile.bar_bytes(bar) >= Some(offset.saturating_add(len as u64));
        let (rule, why) = if !inside {
            (Rule::UnknownRegister, "it is outside the card's BARs")
        } else if let Some(why) = self.config.why_not_decoded(index) {
            (Rule::DecodingOff, why)
        } else if !offset.is_multiple_of(4) || !len.is_multiple_of(4) {
            (
                Rule::RegisterWidth,
                "registers take only whole, aligned 32-bit words",
            )
        } else {
            return true;
        };
        self.chip
            .violate(rule, format_args!("{access} was lost: {why}"));
        false
    }

    fn read_register(&mut self, offset: u64) -> u32 {
        let (errors, clock) = (self.chip.profile.error_buffer(), self.chip.profile.clock());
        match offset {
            OWNERSHIP => self.registers.ownership.read(),
            RESET_SEMAPHORE => self.registers.reset_semaphore.read(),
            _ if HCR.contains(&offset) => self.hcr.read((offset - HCR.start) as usize / 4),
            _ if errors.contains(&offset) && self.chip.firmware.dead => {
                let word = (offset - errors.start) as usize / 4;
                self.chip.profile.last_words.get(word).copied().unwrap_or(0)
            }
            _ if errors.contains(&offset) || MSIX_PAGES.contains(&offset) => 0,
            _ if clock.contains(&offset) => {
                let cycles = self.chip.now.as_nanos() * u128::from(CORE_CLOCK_MHZ) / 1000;
                (cycles >> if offset == clock.start { 32 } else { 0 }) as u32
            }
            _ => {
                self.unknown_register("read", offset);
                0
            }
        }
    }

    fn write_register(&mut self, offset: u64, value: u32) {
        match offset {
            OWNERSHIP => self.registers.ownership.write(value),
            RESET_SEMAPHORE => self.registers.reset_semaphore.write(value),
            RESET => self.write_reset_register(value),
            _ if HCR.contains(&offset) => self.write_hcr((offset - HCR.start) as usize / 4, value),
            _ if MSIX_PAGES.contains(&offset) => {}
            _ => self.unknown_register("written", offset),
        }
    }

    fn unknown_register(&mut self, verb: &str, offset: u64) {
        let message = format_args!(
            "BAR 0 + {offset:#x} was {verb}, which neither Linux nor iPXE does; it can hang a card"
        );
        self.chip.violate(Rule::UnknownRegister, message);
    }

    fn write_uar(&mut self, offset: u64, data: &[u8]) {
        // With no open HCA there is no page size. A late doorbell to a stopped card is harmless.
        if !self.chip.is_running() {
            return;
        }
        let page_bytes = u64::from(self.chip.setup.uar_page_bytes);
        let area_bytes = self.chip.profile.uar_area_bytes();
        let page = (offset % area_bytes / page_bytes) as u32;
        let within = (offset % page_bytes) as u32;
        if offset >= area_bytes {
            self.engine.blueflame(&mut self.chip, page, within, data);
        } else if page < self.chip.setup.first_queue_uar
            || page < EQ_DOORBELL_PAGES && within >= EQ_DOORBELLS
        {
            self.chip.eq_doorbell(page, within, data);
        } else {
            self.engine.doorbell(&mut self.chip, page, within, data);
        }
    }
}
