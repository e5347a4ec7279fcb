//! Page lists in the memory translation table, and the rings that live behind them.

use std::ops::Range;

use zerocopy::big_endian::U64;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::layout::Pages;
use crate::chip::icm::{MTT_PRESENT, Table};
use crate::chip::{Chip, Command, Outcome};
use crate::layout::layout;
use crate::{DmaFault, Rule, Status};

const ENTRY_BYTES: u64 = size_of::<U64>() as u64;
const LOG_4K: u8 = 12;
const LARGEST_LOG_PAGE: u8 = 40;

/// The card could not reach memory; the reason has been recorded as a violation.
#[derive(Clone, Copy, Debug)]
pub(super) struct Unreachable;

impl From<DmaFault> for Unreachable {
    fn from(_: DmaFault) -> Self {
        Self
    }
}

impl From<Unreachable> for Status {
    fn from(_: Unreachable) -> Self {
        Self::INTERNAL_ERROR
    }
}

/// A run of MTT entries.
#[derive(Clone, Copy, Debug)]
pub(super) struct PageList {
    pub(super) first: u64,
    pub(super) log_page: u8,
}

impl PageList {
    /// `offset` is in bytes from the start of the table, as contexts give it.
    pub(super) fn new(chip: &mut Chip, offset: u64, log_page: u8) -> Result<Self, Status> {
        let (first, reserved) = (offset / ENTRY_BYTES, chip.profile.reserved_mtts());
        if !offset.is_multiple_of(ENTRY_BYTES)
            || first < reserved.into()
            || log_page > LARGEST_LOG_PAGE
        {
            let message = format_args!(
                "MTT offset {offset:#x} with pages of 2^{log_page} bytes: the offset is 8 times an index of at least {reserved}"
            );
            return Err(chip.refuse(Status::BAD_PARAMETER, Rule::MttEntry, message));
        }
        Ok(Self { first, log_page })
    }

    /// The entries under the bytes at `offsets`.
    pub(super) fn entries(self, offsets: Range<u64>) -> Range<u64> {
        let entry = |page: u64| self.first.saturating_add(page);
        entry(offsets.start >> self.log_page)..entry(offsets.end.div_ceil(1 << self.log_page))
    }

    /// The bus address of the byte at `offset`, and how much of its page is left.
    pub(super) fn locate(self, chip: &mut Chip, offset: u64) -> Result<(u64, u64), Unreachable> {
        let (index, page_bytes) = (self.first + (offset >> self.log_page), 1 << self.log_page);
        let mut entry = U64::ZERO;
        chip.icm_read(Table::Mtt, index, entry.as_mut_bytes())
            .map_err(|_| Unreachable)?;
        if entry.get() % page_bytes != MTT_PRESENT {
            let message = format_args!(
                "MTT entry {index:#x} is {:#x}, not the address of a {page_bytes}-byte page with bit 0 set",
                entry.get()
            );
            chip.violate(Rule::MttEntry, message);
            return Err(Unreachable);
        }
        let within = offset % page_bytes;
        Ok((entry.get() - MTT_PRESENT + within, page_bytes - within))
    }

    /// Calls `visit` with the bus address of each page's share of `len` bytes at `offset`.
    pub(super) fn walk(
        self,
        chip: &mut Chip,
        offset: u64,
        len: usize,
        mut visit: impl FnMut(&mut Chip, u64, Range<usize>) -> Result<(), DmaFault>,
    ) -> Result<(), Unreachable> {
        let mut done = 0;
        while done < len {
            let (address, mut left) = self.locate(chip, offset.saturating_add(done as u64))?;
            while left < ((len - done) as u64).min(chip.host.burst_bytes().into()) {
                match self.locate(chip, offset.saturating_add(done as u64 + left))? {
                    (next, more) if Some(next) == address.checked_add(left) => left += more,
                    _ => break,
                }
            }
            let end = done + left.min((len - done) as u64) as usize;
            visit(chip, address, done..end)?;
            done = end;
        }
        Ok(())
    }
}

/// A queue's entries in host memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ring {
    pub(super) pages: PageList,
    /// Where entry 0 lies, from the start of the first page.
    pub(super) start: u64,
    pub(super) entries: u32,
    pub(super) stride: u32,
    /// What it is, for messages.
    pub(super) name: &'static str,
}

impl Pages {
    pub(super) fn list(&self, chip: &mut Chip) -> Result<PageList, Status> {
        let offset =
            u64::from(self.high.mtt_offset()) << u32::BITS | u64::from(self.mtt_offset_low.get());
        PageList::new(chip, offset, LOG_4K + self.high.log_4k_pages())
    }
}

impl Ring {
    pub(super) fn bytes(&self) -> u64 {
        u64::from(self.entries) * u64::from(self.stride)
    }

    /// The offset in the ring of the entry that a running `counter` selects.
    pub(super) fn offset(&self, counter: u32) -> u64 {
        u64::from(counter % self.entries) * u64::from(self.stride)
    }

    /// Whether `counter` is on an odd pass round the ring.
    pub(super) fn parity(&self, counter: u32) -> bool {
        counter & self.entries != 0
    }

    /// Reads from `offset`, going on at the start of the ring after its end.
    pub(super) fn read(
        &self,
        chip: &mut Chip,
        offset: u64,
        into: &mut [u8],
    ) -> Result<(), Unreachable> {
        let (tail, head) = into.split_at_mut(into.len().min((self.bytes() - offset) as usize));
        for (offset, into) in [(offset, tail), (0, head)] {
            let len = into.len();
            self.pages
                .walk(chip, self.start + offset, len, |chip, at, part| {
                    chip.dma_read(at, &mut into[part], self.name)
                })?;
        }
        Ok(())
    }

    pub(super) fn get<T: FromBytes + IntoBytes>(
        &self,
        chip: &mut Chip,
        offset: u64,
    ) -> Result<T, Unreachable> {
        let mut value = T::new_zeroed();
        self.read(chip, offset, value.as_mut_bytes())?;
        Ok(value)
    }

    pub(super) fn write(
        &self,
        chip: &mut Chip,
        offset: u64,
        data: &[u8],
    ) -> Result<(), Unreachable> {
        self.pages
            .walk(chip, self.start + offset, data.len(), |chip, at, part| {
                chip.dma_write(at, &data[part], self.name)
            })
    }
}

/// As many entries as a 4 KiB mailbox holds after its header.
const ENTRIES_PER_MAILBOX: usize = 510;

layout! {
    pub(in crate::engine) struct WriteMttHeader[16] {
        0x00 => offset: U64,
    }
}

pub(super) fn write_entries(chip: &mut Chip, command: &Command) -> Outcome {
    let count = command.in_modifier as usize;
    if count > ENTRIES_PER_MAILBOX {
        let message = format_args!("WRITE_MTT of {count} entries overruns its mailbox");
        return Err(chip.refuse(Status::BAD_PARAMETER, Rule::MttEntry, message));
    }
    let mut header = WriteMttHeader::new_zeroed();
    let mut mailbox = vec![0; size_of_val(&header) + count * ENTRY_BYTES as usize];
    chip.input_bytes(command, &mut mailbox)?;
    let (head, entries) = mailbox.split_at(size_of_val(&header));
    header.as_mut_bytes().copy_from_slice(head);
    let list = PageList::new(chip, header.offset.get(), LOG_4K)?;
    chip.icm_write(Table::Mtt, list.first, entries)?;
    Ok(0)
}
