//! A platform whose card writes nonsense into mailboxes, event queues and completion queues.
//!
//! The simulated card stays sound. Its writes are changed in memory just before the driver looks.

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::ptr::{NonNull, with_exposed_provenance_mut};
use std::sync::{Arc, Mutex};

use bareverbs_hal::{
    Bar, BarIndex, BarUse, Bus, DmaBlock, DmaKind, Error, Platform, TableBlock, TableMemory,
};
use bareverbs_sim::{SimBar, SimBus, SimPlatform};

use crate::hostile::damage;

/// The command register, in BAR 0.
const OUTPUT_HIGH: u64 = 0x8068c;
const OUTPUT_LOW: u64 = 0x80690;
const CONTROL: u64 = 0x80698;
const GO: u32 = 1 << 23;
const MAILBOX_BYTES: usize = 256;

const ENTRY_BYTES: usize = 32;
/// In the last byte of an entry, on the first pass over its ring.
const CARD_OWNS: u8 = 0x80;

type Entry = [u8; ENTRY_BYTES];

/// Where a lie is told. Each counts from zero, in the order in which the driver meets them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Place {
    /// The reply to a command that has one.
    Mailbox(u8),
    /// The status and the output parameter of any command.
    Result(u8),
    /// An entry of a ring.
    Entry { ring: u8, index: u8 },
    /// The same, before the card has written it: the one before it comes again.
    Stray { ring: u8, index: u8 },
}

#[derive(Default)]
pub(super) struct Lies {
    /// Pairs of an offset and a mask.
    untold: BTreeMap<Place, Vec<u8>>,
    /// The bus address and length of each coherent block, by its CPU address.
    blocks: BTreeMap<usize, (u64, usize)>,
    mailbox: Option<usize>,
    /// CPU addresses, in the order of their first polls.
    rings: Vec<usize>,
    output: u64,
    is_running: bool,
    commands: u8,
    replies: u8,
    /// A mask for the status, then those for the output parameter.
    result: [u8; 9],
}

impl Lies {
    pub(super) fn add(&mut self, place: Place, flips: &[u8]) {
        self.untold.entry(place).or_default().extend(flips);
    }

    fn on_write(&mut self, register: u64, value: u32) {
        match register {
            OUTPUT_HIGH => self.output = u64::from(value) << 32,
            OUTPUT_LOW => self.output |= u64::from(value),
            CONTROL => (self.is_running, self.result) = (true, [0; _]),
            _ => {}
        }
    }

    fn on_read(&mut self, register: u64, value: u32) -> u32 {
        let [status, a, b, c, d, e, f, g, h] = self.result;
        match register {
            CONTROL if self.is_running && value & GO == 0 => {
                self.end_command();
                self.on_read(register, value)
            }
            CONTROL => value ^ u32::from(status) << 24,
            OUTPUT_HIGH => value ^ u32::from_be_bytes([a, b, c, d]),
            OUTPUT_LOW => value ^ u32::from_be_bytes([e, f, g, h]),
            _ => value,
        }
    }

    fn end_command(&mut self) {
        self.is_running = false;
        if let Some(flips) = self.untold.remove(&Place::Result(self.commands)) {
            damage(&mut self.result, &flips);
        }
        self.commands = self.commands.wrapping_add(1);
        let block = self.blocks.iter().find_map(|(&cpu, &(bus, len))| {
            let offset = self.output.checked_sub(bus)? as usize;
            (offset < len).then_some((cpu, offset))
        });
        let Some((cpu, offset)) = block else {
            return;
        };
        self.mailbox = Some(cpu + offset);
        if let Some(flips) = self.untold.remove(&Place::Mailbox(self.replies)) {
            let reply = with_exposed_provenance_mut::<[u8; MAILBOX_BYTES]>(cpu + offset);
            // SAFETY: the mailbox is in a live block, and the command that wrote it has ended.
            damage(unsafe { &mut *reply }, &flips);
        }
        self.replies = self.replies.wrapping_add(1);
    }

    /// The driver is about to load the last word of what may be an entry of a ring.
    fn on_look(&mut self, entry: usize) -> Option<()> {
        let (&block, &(_, len)) = self.blocks.range(..=entry).next_back()?;
        let is_reply = self
            .mailbox
            .is_some_and(|start| (start..start + MAILBOX_BYTES).contains(&entry));
        if is_reply || entry >= block + len {
            return None;
        }
        // A ring is first polled at its start.
        let in_block = |start: &usize| (block..=entry).contains(start);
        let ring = self.rings.iter().rposition(in_block).unwrap_or_else(|| {
            self.rings.push(entry);
            self.rings.len() - 1
        });
        let index = u8::try_from((entry - self.rings[ring]) / ENTRY_BYTES).ok()?;
        let (ring, entry) = (ring as u8, with_exposed_provenance_mut::<Entry>(entry));
        // SAFETY: the entry, and any before it in the ring, are in a live block. The card runs on
        // this thread.
        unsafe {
            let mut bytes = entry.read();
            let flips = if bytes[ENTRY_BYTES - 1] & CARD_OWNS == 0 {
                self.untold.remove(&Place::Entry { ring, index })?
            } else {
                bytes = if index == 0 {
                    [0; _]
                } else {
                    entry.sub(1).read()
                };
                self.untold.remove(&Place::Stray { ring, index })?
            };
            damage(&mut bytes, &flips);
            entry.write(bytes);
        }
        Some(())
    }
}

pub(super) struct Sick<T = SimPlatform>(pub(super) T, pub(super) Arc<Mutex<Lies>>);

impl<T: Clone> Clone for Sick<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), self.1.clone())
    }
}

// SAFETY: forwarded.
unsafe impl TableMemory for Sick {
    fn allocate_table(&mut self, layout: Layout) -> Result<TableBlock, Error> {
        self.0.allocate_table(layout)
    }
}

// SAFETY: forwarded; what is changed is memory that the card could have written.
unsafe impl Platform for Sick {
    /// With its place in BAR 0, if it is there.
    type Bar = Sick<(SimBar, Option<u64>)>;
    type Bus = Sick<SimBus>;

    crate::forward_platform! {
        fn read_config(offset: u16) -> Result<u32, Error>;
        @unsafe fn write_config(offset: u16, value: u32) -> Result<(), Error>;
        fn bar_size(bar: BarIndex) -> Result<u64, Error>;
        @unsafe fn pin(memory: NonNull<[u8]>, access: bareverbs_hal::DmaAccess)
            -> Result<bareverbs_hal::Pinned, Error>;
        @unsafe fn unpin(pinned: &bareverbs_hal::Pinned) -> Result<(), bareverbs_hal::Error>;
        fn pause(until: bareverbs_hal::Instant);
        fn fill_entropy(bytes: &mut [u8]) -> Result<(), Error>;
    }

    fn now(&self) -> bareverbs_hal::Instant {
        self.0.now()
    }

    fn map_bar(
        &mut self,
        bar: BarIndex,
        offset: u64,
        len: usize,
        purpose: BarUse,
    ) -> Result<Self::Bar, Error> {
        let window = self.0.map_bar(bar, offset, len, purpose)?;
        Ok(Sick(
            (window, (bar.0 == 0).then_some(offset)),
            self.1.clone(),
        ))
    }

    fn bus(&self) -> Self::Bus {
        Sick(self.0.bus(), self.1.clone())
    }

    fn allocate(&mut self, layout: Layout, kind: DmaKind) -> Result<DmaBlock, Error> {
        let block = self.0.allocate(layout, kind)?;
        if kind == DmaKind::Coherent {
            let cpu = block.cpu().as_ptr().expose_provenance();
            self.1
                .lock()
                .unwrap()
                .blocks
                .insert(cpu, (block.bus().0, block.len()));
        }
        Ok(block)
    }

    unsafe fn free(&mut self, block: DmaBlock) {
        let (start, lies) = (block.cpu().addr().get(), &mut *self.1.lock().unwrap());
        lies.blocks.remove(&start);
        for ring in &mut lies.rings {
            if (start..start + block.len()).contains(ring) {
                *ring = 0;
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.0.free(block) }
    }
}

// SAFETY: the defaults are right for the simulator's coherent memory.
unsafe impl Bus for Sick<SimBus> {
    unsafe fn load32(&self, from: NonNull<u32>) -> u32 {
        let end = from.addr().get() + size_of::<u32>();
        if end.is_multiple_of(ENTRY_BYTES) {
            self.1.lock().unwrap().on_look(end - ENTRY_BYTES);
        }
        // SAFETY: the caller's promise.
        unsafe { self.0.load32(from) }
    }
}

impl Bar for Sick<(SimBar, Option<u64>)> {
    unsafe fn read(&self, offset: usize) -> [u8; 4] {
        let Self((bar, start), lies) = self;
        // SAFETY: the caller's promise.
        let value = u32::from_be_bytes(unsafe { bar.read(offset) });
        let told = |start| lies.lock().unwrap().on_read(start + offset as u64, value);
        start.map_or(value, told).to_be_bytes()
    }

    unsafe fn write(&self, offset: usize, value: [u8; 4]) {
        let Self((bar, start), lies) = self;
        if let Some(start) = start {
            lies.lock()
                .unwrap()
                .on_write(start + offset as u64, u32::from_be_bytes(value));
        }
        // SAFETY: the caller's promise.
        unsafe { bar.write(offset, value) }
    }

    unsafe fn write_wide(&self, offset: usize, value: [u8; 8]) {
        // SAFETY: the caller's promise.
        unsafe { self.0.0.write_wide(offset, value) }
    }

    unsafe fn write_burst(&self, offset: usize, source: *const u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.0.0.write_burst(offset, source, len) }
    }

    fn combines_writes(&self) -> bool {
        self.0.0.combines_writes()
    }
}
