//! A write-back cache that PCI does not snoop, at its worst: it holds everything and evicts nothing.
//!
//! The process's memory plays the cache. The RAM behind it, which the card sees, is kept here.

use std::collections::BTreeMap;
use std::ops::Range;

use super::pages;

pub(super) const LINE: usize = 64;

#[derive(Clone, Copy)]
struct Line {
    ram: [u8; LINE],
    /// What the cache held when it was last filled or written back; a difference means dirty.
    clean: [u8; LINE],
}

impl Line {
    const ZERO: Self = Self {
        ram: [0; LINE],
        clean: [0; LINE],
    };
}

#[derive(Default)]
pub(super) struct Cache {
    lines: BTreeMap<usize, Line>,
}

/// Cuts `memory` at line boundaries, giving each line's address and the bytes of it that are meant.
fn pieces(memory: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    let lines = (memory.start / LINE * LINE..memory.end).step_by(LINE);
    lines.map(move |line| {
        (
            line,
            memory.start.max(line) - line..(memory.end - line).min(LINE),
        )
    })
}

impl Cache {
    fn line(&mut self, address: usize) -> &mut Line {
        self.lines.entry(address).or_insert(Line::ZERO)
    }

    pub(super) fn read_ram(&self, address: usize, into: &mut [u8]) {
        for (line, part) in pieces(address..address + into.len()) {
            let ram = &self.lines.get(&line).unwrap_or(&Line::ZERO).ram;
            into[line + part.start - address..][..part.len()].copy_from_slice(&ram[part]);
        }
    }

    pub(super) fn write_ram(&mut self, address: usize, data: &[u8]) {
        for (line, part) in pieces(address..address + data.len()) {
            let data = &data[line + part.start - address..][..part.len()];
            self.line(line).ram[part].copy_from_slice(data);
        }
    }

    /// Copies dirty lines to RAM.
    ///
    /// # Safety
    ///
    /// `memory` is readable.
    pub(super) unsafe fn write_back(&mut self, memory: Range<usize>) {
        for (address, part) in pieces(memory) {
            let cached = &mut [0; LINE][part.clone()];
            // SAFETY: the caller's promise.
            unsafe { pages::read(address + part.start, cached) };
            let line = self.line(address);
            if line.clean[part.clone()] != *cached {
                line.clean[part.clone()].copy_from_slice(cached);
                line.ram[part].copy_from_slice(cached);
            }
        }
    }

    /// Replaces lines with what RAM holds. Returns the address of a store that this lost.
    ///
    /// # Safety
    ///
    /// `memory` is writable, and the CPU has lent it to the card.
    pub(super) unsafe fn discard(&mut self, memory: Range<usize>) -> Option<usize> {
        let mut lost = None;
        for (address, part) in pieces(memory) {
            let cached = &mut [0; LINE][part.clone()];
            let (line, start) = (self.line(address), address + part.start);
            // SAFETY: the caller's promise.
            unsafe {
                pages::read(start, cached);
                pages::write(start, &line.ram[part.clone()]);
            }
            if line.clean[part.clone()] != *cached {
                lost = lost.or(Some(start));
            }
            line.clean[part.clone()].copy_from_slice(&line.ram[part]);
        }
        lost
    }

    /// Forgets memory that the card can no longer reach.
    pub(super) fn forget(&mut self, memory: Range<usize>) {
        let first = memory.start / LINE * LINE;
        let known: Vec<_> = self
            .lines
            .range(first..memory.end)
            .map(|(&address, _)| address)
            .collect();
        for address in known {
            let part = memory.start.max(address) - address..(memory.end - address).min(LINE);
            if part.len() == LINE {
                self.lines.remove(&address);
            } else {
                let line = self.line(address);
                line.ram[part.clone()].fill(0);
                line.clean[part].fill(0);
            }
        }
    }
}
