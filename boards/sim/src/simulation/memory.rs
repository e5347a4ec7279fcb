//! A host's DMA memory: what is allocated or pinned, and where the card finds it.

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{Ordering, fence};

use bareverbs_hal::{BusAddress, DmaAccess, DmaBlock, DmaKind, Error, Pinned};

use super::cache::{Cache, LINE};
use super::{Breach, Host, pages};
use crate::{DmaFault, HostMemory};

/// Unmapped bus addresses left after each mapping, so that an overrun faults.
const GUARD: u64 = 4096;
/// How far off a host with [`Breach::WrongPayloadAddresses`] is.
const ADDRESS_ERROR: u64 = 1 << 52;
const DIRT: u8 = 0xa5;
/// Each access to memory that is doubted takes a system call. A multiple of every MTU.
const BURST_BYTES: u32 = 64 << 10;

/// What a host has handed out and not got back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// Allocated DMA blocks.
    pub dma_blocks: usize,
    /// Their size in bytes.
    pub dma_bytes: usize,
    /// Pinned ranges.
    pub pinned_ranges: usize,
    /// Bytes of table memory.
    pub table_bytes: usize,
}

impl MemoryUse {
    /// Whether everything has been given back.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// A run of bus addresses.
struct Mapping {
    cpu: usize,
    len: usize,
    writable: bool,
    cached: bool,
    /// The program may have unmapped it.
    doubted: bool,
}

impl Mapping {
    fn guarded_end(&self, start: u64) -> u64 {
        (start + self.len as u64).saturating_add(GUARD)
    }
}

/// An allocated block or a pinned range.
struct Loan {
    len: usize,
    allocated: bool,
    /// The bus address of each run, in CPU order.
    runs: Vec<u64>,
}

pub(super) struct Memory {
    host: Host,
    /// Whether payload mapped from now on lies behind the cache.
    pub(super) caches_payload: bool,
    cache: Cache,
    mappings: BTreeMap<u64, Mapping>,
    /// By CPU address and reported bus address, since pinned ranges may overlap.
    loans: BTreeMap<(usize, u64), Loan>,
    /// The bus address of each coherent block, by CPU address.
    coherent: BTreeMap<usize, Range<u64>>,
    /// Blocks that an earlier boot never freed.
    abandoned: Vec<Range<usize>>,
    /// Bus addresses are handed out in a circle, so that a stale one stays unmapped for long.
    next_address: u64,
    /// Where the card last found pinned memory gone.
    taken_away: Option<u64>,
    pub(super) used: MemoryUse,
    pub(super) peak_dma_bytes: usize,
}

impl Memory {
    pub(super) fn new(host: Host) -> Self {
        Self {
            caches_payload: false,
            cache: Cache::default(),
            mappings: BTreeMap::new(),
            loans: BTreeMap::new(),
            coherent: BTreeMap::new(),
            abandoned: Vec::new(),
            next_address: host.bus_addresses.start,
            taken_away: None,
            used: MemoryUse::default(),
            peak_dma_bytes: 0,
            host,
        }
    }

    /// Maps a run at a bus address that is `phase` past a multiple of `align`.
    fn map(&mut self, mapping: Mapping, align: u64, phase: u64) -> Option<u64> {
        let window = self.host.bus_addresses.clone();
        let search = |mut from: u64| loop {
            let start = from.checked_next_multiple_of(align.max(GUARD))? + phase;
            let end = start
                .checked_add(mapping.len as u64)
                .filter(|&end| end <= window.end)?;
            match self.mappings.range(..end.saturating_add(GUARD)).next_back() {
                Some((&other, taken)) if taken.guarded_end(other) > start => {
                    from = taken.guarded_end(other)
                }
                _ => return Some(start),
            }
        };
        let start = search(self.next_address).or_else(|| search(window.start))?;
        self.next_address = mapping.guarded_end(start);
        self.mappings.insert(start, mapping);
        Some(start)
    }

    fn reported(&self, address: u64, kind: DmaKind) -> u64 {
        let wrong = kind == DmaKind::Payload && self.host.has(Breach::WrongPayloadAddresses);
        if wrong {
            address ^ ADDRESS_ERROR
        } else {
            address
        }
    }

    fn out_of_memory(&self, needed: usize) -> Error {
        let window = &self.host.bus_addresses;
        let most = self
            .host
            .dma_budget
            .min(usize::try_from(window.end - window.start).unwrap_or(usize::MAX));
        Error::OutOfDmaMemory {
            needed,
            available: most.saturating_sub(self.used.dma_bytes),
        }
    }

    pub(super) fn allocate(&mut self, layout: Layout, kind: DmaKind) -> Result<DmaBlock, Error> {
        let len = layout.size();
        let refusal = self.out_of_memory(len);
        if len > self.host.dma_budget - self.used.dma_bytes {
            return Err(refusal);
        }
        let memory = pages::map(len).ok_or(refusal)?;
        let cpu = memory.as_ptr().expose_provenance();
        let cached =
            self.host.has(Breach::CachedRings) || (kind == DmaKind::Payload && self.caches_payload);
        let Some(bus) = self.map(
            Mapping {
                cpu,
                len,
                writable: true,
                cached,
                doubted: false,
            },
            layout.align() as u64,
            0,
        ) else {
            // SAFETY: mapped just above, and given to nobody.
            unsafe { pages::unmap(cpu..cpu + len) };
            return Err(refusal);
        };
        if self.host.has(Breach::DirtyMemory) {
            // SAFETY: `len` bytes were mapped just above.
            unsafe { memory.write_bytes(DIRT, len) };
        }
        if kind == DmaKind::Coherent {
            self.coherent.insert(cpu, bus..bus + len as u64);
        }
        let reported = self.reported(bus, kind);
        self.loans.insert(
            (cpu, reported),
            Loan {
                len,
                allocated: true,
                runs: vec![bus],
            },
        );
        self.used.dma_blocks += 1;
        self.used.dma_bytes += len;
        self.peak_dma_bytes = self.peak_dma_bytes.max(self.used.dma_bytes);
        Ok(DmaBlock::new(
            NonNull::slice_from_raw_parts(memory, len),
            BusAddress(reported),
        ))
    }

    /// # Safety
    ///
    /// `memory` stays mapped until it is taken back.
    pub(super) unsafe fn pin(
        &mut self,
        memory: NonNull<[u8]>,
        access: DmaAccess,
    ) -> Result<Pinned, Error> {
        let (start, page) = (memory.as_ptr().expose_provenance(), self.host.page_bytes);
        let end = start
            .checked_add(memory.len())
            .ok_or(Error::NotMapped { address: start })?;
        match pages::check(start..end, access) {
            // There is no descriptor free to ask with, or no /proc. Each access is checked anyway.
            Err(Error::OutOfReach { .. }) if self.host.doubts_pins => {}
            checked => checked?,
        }
        let mut runs = Vec::new();
        let mut cpu = start;
        while cpu < end {
            let len = if self.host.scatters_pages {
                (page - cpu % page).min(end - cpu)
            } else {
                end - cpu
            };
            let mapping = Mapping {
                cpu,
                len,
                writable: access == DmaAccess::ReadWrite,
                cached: self.caches_payload,
                doubted: self.host.doubts_pins,
            };
            let Some(bus) = self.map(mapping, page as u64, (cpu % page) as u64) else {
                self.mappings.retain(|bus, _| !runs.contains(bus));
                return Err(Error::OutOfReach { address: cpu });
            };
            runs.push(bus);
            cpu += len;
        }
        let reported = self.reported(
            *runs.first().ok_or(Error::NotMapped { address: start })?,
            DmaKind::Payload,
        );
        self.loans.insert(
            (start, reported),
            Loan {
                len: memory.len(),
                allocated: false,
                runs,
            },
        );
        self.used.pinned_ranges += 1;
        Ok(Pinned::new(memory, BusAddress(reported)))
    }

    pub(super) fn bus_run(&self, pinned: &Pinned, offset: usize) -> Option<(BusAddress, usize)> {
        let start = pinned.memory().addr().get();
        let runs = &self.loans.get(&(start, pinned.bus().0))?.runs;
        let cpu = start + offset;
        let bus = runs[runs.partition_point(|bus| self.mappings[bus].cpu <= cpu) - 1];
        let run = &self.mappings[&bus];
        let address = BusAddress(self.reported(bus, DmaKind::Payload)).offset(cpu - run.cpu);
        Some((address, run.cpu + run.len - cpu))
    }

    /// Ends a loan, if there is one just like this, and returns the bus addresses it had.
    ///
    /// # Safety
    ///
    /// The CPU does not use an allocated block again.
    pub(super) unsafe fn take_back(
        &mut self,
        memory: NonNull<[u8]>,
        bus: BusAddress,
        allocated: bool,
    ) -> Option<Vec<Range<u64>>> {
        let key = (memory.addr().get(), bus.0);
        self.loans
            .get(&key)
            .filter(|loan| loan.len == memory.len() && loan.allocated == allocated)?;
        let (loan, cpu) = (self.loans.remove(&key)?, key.0..key.0 + memory.len());
        if allocated {
            self.used.dma_blocks -= 1;
            self.used.dma_bytes -= loan.len;
            self.coherent.remove(&cpu.start);
            // SAFETY: `allocate` mapped it, and the caller is done with it.
            unsafe { pages::unmap(cpu.clone()) };
        } else {
            self.used.pinned_ranges -= 1;
        }
        if self.caches_payload && self.cached_parts(cpu.clone()).is_empty() {
            self.cache.forget(cpu);
        }
        let withdraw = |bus| Some(bus..bus + self.mappings.remove(&bus)?.len as u64);
        loan.runs.into_iter().map(withdraw).collect()
    }

    /// The parts of `memory` that are lent and lie behind the cache, and whether each is writable.
    fn cached_parts(&self, memory: Range<usize>) -> Vec<(Range<usize>, bool)> {
        let loans = self.loans.range(..(memory.end, 0));
        let part = |(&(start, _), loan): (&(usize, u64), &Loan)| {
            let part = memory.start.max(start)..memory.end.min(start + loan.len);
            let run = self.mappings.get(&loan.runs[0]).filter(|run| run.cached)?;
            Some((part, run.writable))
        };
        loans
            .filter(|&(&(start, _), loan)| start + loan.len > memory.start)
            .filter_map(part)
            .collect()
    }

    /// The lent parts of the cache lines that cover `memory`. Real maintenance would hit the rest of
    /// those lines too, but that is not the simulator's to touch.
    fn covering_lines(&self, memory: NonNull<[u8]>) -> Vec<(Range<usize>, bool)> {
        let start = memory.addr().get();
        if memory.is_empty() {
            return Vec::new();
        }
        self.cached_parts(start / LINE * LINE..(start + memory.len()).next_multiple_of(LINE))
    }

    pub(super) fn write_back(&mut self, memory: NonNull<[u8]>) {
        for (part, _) in self.covering_lines(memory) {
            // SAFETY: lent memory is mapped.
            unsafe { self.cache.write_back(part) };
        }
    }

    /// Discards cache lines, and returns the address of a store that this lost.
    pub(super) fn discard(&mut self, memory: NonNull<[u8]>) -> Option<usize> {
        let writable = self
            .covering_lines(memory)
            .into_iter()
            .filter(|(_, writable)| *writable);
        // SAFETY: the memory is lent, for writing.
        writable
            .filter_map(|(part, _)| unsafe { self.cache.discard(part) })
            .min()
    }

    /// Where the card finds a byte of coherent memory.
    pub(super) fn coherent_address(&self, cpu: usize) -> Option<u64> {
        let (&start, bus) = self.coherent.range(..=cpu).next_back()?;
        Some(bus.start + (cpu - start) as u64).filter(|address| bus.contains(address))
    }

    /// Withdraws everything from the card. Allocated blocks stay valid for the CPU.
    pub(super) fn reboot(&mut self) {
        let mut abandoned = std::mem::take(&mut self.abandoned);
        let blocks = self.loans.iter().filter(|(_, loan)| loan.allocated);
        abandoned.extend(blocks.map(|(&(cpu, _), loan)| cpu..cpu + loan.len));
        *self = Self {
            abandoned,
            next_address: self.next_address,
            ..Self::new(self.host.clone())
        };
    }

    /// # Safety
    ///
    /// Nothing uses the blocks of earlier boots.
    pub(super) unsafe fn free_abandoned(&mut self) {
        for block in self.abandoned.drain(..) {
            // SAFETY: `allocate` mapped it, and the caller vouches for the rest.
            unsafe { pages::unmap(block) };
        }
    }

    /// The CPU address of `len` bytes on the bus, and the run that holds them.
    fn translate(
        &self,
        mut address: u64,
        len: usize,
        write: bool,
    ) -> Result<(usize, &Mapping), DmaFault> {
        if self.host.has(Breach::TruncatedAddresses) {
            address = u64::from(address as u32);
        }
        let (&start, run) = self
            .mappings
            .range(..=address)
            .next_back()
            .ok_or(DmaFault { address })?;
        let end = start + run.len as u64;
        if write && !run.writable {
            Err(DmaFault { address })
        } else if address >= end || len as u64 > end - address {
            Err(DmaFault {
                address: address.max(end),
            })
        } else {
            Ok((run.cpu + (address - start) as usize, run))
        }
    }

    fn fault_unless(&mut self, copied: bool, address: u64) -> Result<(), DmaFault> {
        self.taken_away = (!copied).then_some(address);
        copied.then_some(()).ok_or(DmaFault { address })
    }
}

impl HostMemory for Memory {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), DmaFault> {
        match self.translate(address, into.len(), false)? {
            (cpu, run) if run.cached => self.cache.read_ram(cpu, into),
            (cpu, run) if run.doubted => {
                // SAFETY: `into` is the simulator's own.
                let copied = unsafe {
                    pages::try_copy(cpu, into.as_mut_ptr().expose_provenance(), into.len())
                };
                return self.fault_unless(copied, address);
            }
            // SAFETY: the range lies in a loan, which stays mapped until it is taken back.
            (cpu, _) => unsafe { pages::read(cpu, into) },
        }
        // Another thread may have posted what this read announces.
        fence(Ordering::Acquire);
        Ok(())
    }

    fn write(&mut self, address: u64, data: &[u8]) -> Result<(), DmaFault> {
        // Another thread may be polling the owner bit that this write carries.
        fence(Ordering::Release);
        match self.translate(address, data.len(), true)? {
            (cpu, run) if run.cached => self.cache.write_ram(cpu, data),
            (cpu, run) if run.doubted => {
                // SAFETY: the loan is for writing.
                let copied =
                    unsafe { pages::try_copy(data.as_ptr().expose_provenance(), cpu, data.len()) };
                return self.fault_unless(copied, address);
            }
            // SAFETY: as for `read`, and the loan is for writing.
            (cpu, _) => unsafe { pages::write(cpu, data) },
        }
        Ok(())
    }

    fn is_mapped(&self, address: u64, len: u64) -> bool {
        usize::try_from(len).is_ok_and(|len| self.translate(address, len, true).is_ok())
    }

    fn burst_bytes(&self) -> u32 {
        if self.host.doubts_pins {
            BURST_BYTES
        } else {
            0
        }
    }

    fn was_taken_away(&self, address: u64) -> bool {
        self.taken_away == Some(address)
    }
}
