//! Host memory that the driver has lent to firmware, and the commands that lend it.

use std::collections::BTreeMap;
use std::fmt;

use zerocopy::big_endian::U64;
use zerocopy::{FromZeros, IntoBytes};

use super::firmware::PAGE_BYTES;
use super::{Chip, Command, Outcome};
use crate::layout::layout;
use crate::{Rule, Status};

const MAX_MAP_ENTRIES: u32 = 256;
const LOG_PAGES_MASK: u64 = 0x3f;
/// No block is as large as the 2^52 bytes that ICM can span.
const MAX_LOG_PAGES: u64 = 40;

layout! {
    struct MapEntry[16] {
        0x0 => icm_address: U64,
        /// The low bits give the size, as the log of a count of pages.
        0x8 => block: U64,
    }
}

/// One entry of a `MAP_*` mailbox, checked.
pub(super) struct Block {
    pub(super) icm_address: u64,
    pub(super) address: u64,
    pub(super) len: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    FirmwareArea,
    Auxiliary,
    Icm,
}

impl fmt::Display for Purpose {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::FirmwareArea => "the firmware area",
            Self::Auxiliary => "auxiliary ICM",
            Self::Icm => "ICM",
        })
    }
}

/// Lengths and purposes by bus address. Blocks do not overlap.
#[derive(Debug, Default)]
pub(super) struct Loans(BTreeMap<u64, (u64, Purpose)>);

impl Loans {
    /// The addresses and lengths lent for `purpose`.
    pub(super) fn blocks(&self, purpose: Purpose) -> impl Iterator<Item = (u64, u64)> {
        let blocks = self.0.iter().filter(move |(_, loan)| loan.1 == purpose);
        blocks.map(|(&address, &(len, _))| (address, len))
    }

    fn overlapping(&self, address: u64, len: u64) -> Option<(u64, Purpose)> {
        let (&start, &(lent, purpose)) = self.0.range(..address.saturating_add(len)).next_back()?;
        (address < start + lent).then_some((start.max(address), purpose))
    }
}

impl Chip {
    /// Reads and checks the mailbox of `MAP_FA`, `MAP_ICM_AUX` or `MAP_ICM`.
    pub(super) fn blocks_to_map(&mut self, command: &Command) -> Result<Vec<Block>, Status> {
        let (opcode, count) = (command.opcode, command.in_modifier);
        if !(1..=MAX_MAP_ENTRIES).contains(&count) {
            let message = format_args!(
                "{opcode} has {count} entries; a mailbox holds 1 to {MAX_MAP_ENTRIES}"
            );
            return Err(self.refuse(Status::BAD_PARAMETER, Rule::MapEntry, message));
        }
        let mut entries = vec![MapEntry::new_zeroed(); count as usize];
        self.input_bytes(command, entries.as_mut_bytes())?;
        entries
            .iter()
            .map(|entry| self.check_block(command, entry))
            .collect()
    }

    fn check_block(&mut self, command: &Command, entry: &MapEntry) -> Result<Block, Status> {
        let address = entry.block.get() & !(PAGE_BYTES - 1);
        let len = PAGE_BYTES << (entry.block.get() & LOG_PAGES_MASK).min(MAX_LOG_PAGES);
        let block = format_args!("{} maps {len:#x} bytes at {address:#x}", command.opcode);
        if !address.is_multiple_of(len) {
            let message = format_args!("{block}; a block must be aligned to its own size");
            return Err(self.refuse(Status::BAD_PARAMETER, Rule::MapEntry, message));
        }
        if !self.host.is_mapped(address, len) {
            let message = format_args!("{block}, which the host has not mapped for DMA");
            return Err(self.refuse(Status::INTERNAL_ERROR, Rule::DmaUnmapped, message));
        }
        Ok(Block {
            icm_address: entry.icm_address.get() & !(PAGE_BYTES - 1),
            address,
            len,
        })
    }

    pub(super) fn map_area(&mut self, command: &Command, purpose: Purpose) -> Outcome {
        for block in self.blocks_to_map(command)? {
            self.borrow(block.address, block.len, purpose)?;
        }
        Ok(0)
    }

    pub(super) fn borrow(
        &mut self,
        address: u64,
        len: u64,
        purpose: Purpose,
    ) -> Result<(), Status> {
        if let Some((at, first)) = self.loans.overlapping(address, len) {
            let message = format_args!(
                "bus address {at:#x} was mapped for {purpose} while it serves {first}"
            );
            return Err(self.refuse(Status::BAD_PARAMETER, Rule::MappedTwice, message));
        }
        self.loans.0.insert(address, (len, purpose));
        let counters = &mut self.counters;
        counters.host_bytes_mapped += len;
        counters.host_bytes_mapped_peak = counters
            .host_bytes_mapped_peak
            .max(counters.host_bytes_mapped);
        Ok(())
    }

    /// Ends the loan that starts at `address`.
    pub(super) fn give_back(&mut self, address: u64) {
        if let Some((len, _)) = self.loans.0.remove(&address) {
            self.counters.host_bytes_mapped -= len;
        }
    }

    /// The host has just withdrawn `len` bytes at `address` from DMA.
    ///
    /// Firmware does not outlive its memory. Losing it is a violation too, unless bus mastering was
    /// turned off first, as a kernel does for a process that has died.
    pub(crate) fn host_unmapped(&mut self, address: u64, len: u64) {
        let (at, user) = if let Some((at, purpose)) = self.loans.overlapping(address, len) {
            (at, purpose.to_string())
        } else if let Some((at, eq)) = self.eqs.ring_within(address, len) {
            (at, format!("EQ {eq}"))
        } else {
            return;
        };
        self.firmware.dead = true;
        if self.bus_master {
            let message = format_args!(
                "bus address {at:#x} was freed while it serves {user}; take it back or reset the card first"
            );
            self.violate(Rule::FreedInUse, message);
        }
    }
}
