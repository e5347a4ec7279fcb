//! Describing a range of bus memory with as few translation entries as possible.

use bareverbs_hal::BusAddress;

use crate::MemoryError;

/// Linux gives the card no smaller page, although the card reports that it would take one.
pub(super) const MIN_PAGE_SHIFT: u8 = 12;
const MAX_PAGE_SHIFT: u8 = 31;

/// Bytes that are contiguous on the bus.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    pub(crate) bus: u64,
    pub(crate) len: u64,
}

/// Yields the run that starts at a byte offset of a range. It may reach past the range's end.
pub(crate) type Runs<'a> = &'a dyn Fn(u64) -> Run;

/// A range of I/O addresses, cut into equal pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Paging {
    pub(crate) io_address: u64,
    pub(crate) len: u64,
    /// The logarithm of the page size; zero for bus addresses, which need no pages.
    pub(crate) shift: u8,
}

impl Paging {
    /// Chooses the largest page that fits, up to the first size that needs only one entry.
    ///
    /// A page size fits if I/O and bus addresses agree within a page, and runs meet only at page
    /// boundaries. The range is not empty and does not wrap, and 4 KiB pages fit.
    pub(crate) fn largest(io_address: u64, len: u64, runs: Runs<'_>) -> Self {
        let mut misaligned = 0;
        let mut offset = 0;
        let mut previous_end = None;
        while offset < len {
            let run = runs(offset);
            let io = io_address + offset;
            misaligned |= io ^ run.bus;
            if previous_end.is_some_and(|end| end != run.bus) {
                misaligned |= io;
            }
            previous_end = Some(run.bus.wrapping_add(run.len));
            offset = offset.saturating_add(run.len);
        }
        let spanned = u64::BITS - (io_address ^ (io_address + (len - 1))).leading_zeros();
        let shift = misaligned.trailing_zeros().min(spanned) as u8;
        Self {
            io_address,
            len,
            shift: shift.clamp(MIN_PAGE_SHIFT, MAX_PAGE_SHIFT),
        }
    }

    pub(crate) fn entries(self) -> u64 {
        let last = self.io_address + (self.len - 1);
        (last >> self.shift) - (self.io_address >> self.shift) + 1
    }

    /// The bus address of page `entry`. The first may begin before the range does: the card
    /// checks an access against the range, not against the pages.
    pub(crate) fn page(self, entry: u64, runs: Runs<'_>) -> BusAddress {
        let in_page = (1 << self.shift) - 1;
        let offset = (entry << self.shift).saturating_sub(self.io_address & in_page);
        BusAddress(runs(offset).bus & !in_page)
    }
}

/// Physical pages that together hold one range of bytes.
#[derive(Clone, Copy, Debug)]
pub struct PageList<'a> {
    pages: &'a [BusAddress],
    page_size: u64,
    first_byte_offset: u64,
    pub(crate) len: u64,
    io_address: Option<u64>,
}

impl<'a> PageList<'a> {
    /// `len` bytes in `pages`, in that order, each of `page_size` bytes and aligned to it.
    pub const fn new(pages: &'a [BusAddress], page_size: u64, len: u64) -> Self {
        Self {
            pages,
            page_size,
            first_byte_offset: 0,
            len,
            io_address: None,
        }
    }

    /// Where the range starts in the first page; 0 by default.
    #[must_use]
    pub const fn first_byte_offset(mut self, offset: u64) -> Self {
        self.first_byte_offset = offset;
        self
    }

    /// The address by which requests name the first byte; its bus address by default. The card
    /// takes the offset in the first page from this address, so the two must agree.
    #[must_use]
    pub const fn io_address(mut self, address: u64) -> Self {
        self.io_address = Some(address);
        self
    }

    /// The paging of this list, or why it cannot describe its range.
    pub(crate) fn paging(&self) -> Result<Paging, MemoryError> {
        let (pages, page_size) = (self.pages, self.page_size);
        let (offset, len) = (self.first_byte_offset, self.len);
        if !page_size.is_power_of_two() || page_size < 1 << MIN_PAGE_SHIFT {
            return Err(MemoryError::PageSize { page_size });
        }
        if offset >= page_size {
            return Err(MemoryError::OffsetBeyondFirstPage { offset, page_size });
        }
        let needed = (last_byte(offset, len)? >> page_size.ilog2()) + 1;
        if needed != pages.len() as u64 {
            return Err(MemoryError::PageCount {
                given: pages.len(),
                needed,
            });
        }
        if let Some(index) = pages.iter().position(|page| page.0 & (page_size - 1) != 0) {
            return Err(MemoryError::PageMisaligned {
                index,
                page: pages[index],
            });
        }
        let io_address = self.io_address.unwrap_or(pages[0].0 + offset);
        if io_address & (page_size - 1) != offset {
            return Err(MemoryError::IoAddressOffset { io_address, offset });
        }
        last_byte(io_address, len)?;
        Ok(Paging::largest(io_address, len, &|offset| self.run(offset)))
    }

    pub(crate) fn run(&self, offset: u64) -> Run {
        let position = self.first_byte_offset + offset;
        let in_page = position & (self.page_size - 1);
        let page = self.pages[(position >> self.page_size.ilog2()) as usize];
        Run {
            bus: page.0 + in_page,
            len: self.page_size - in_page,
        }
    }
}

/// The address of the last of `len` bytes from `start`.
pub(crate) fn last_byte(start: u64, len: u64) -> Result<u64, MemoryError> {
    let span = len.checked_sub(1).ok_or(MemoryError::Empty)?;
    start
        .checked_add(span)
        .ok_or(MemoryError::Overflow { start, len })
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: u64 = 4096;

    fn pages<const N: usize>(numbers: [u64; N]) -> [BusAddress; N] {
        numbers.map(|number| BusAddress(number * PAGE))
    }

    /// The page size and entries, after checking that every byte lands where the list says.
    fn shape(list: PageList<'_>) -> (u64, u64) {
        let paging = list.paging().unwrap();
        let size = 1 << paging.shift;
        for offset in (0..list.len).step_by(509).chain([list.len - 1]) {
            let position = paging.io_address % size + offset;
            let page = paging.page(position / size, &|offset| list.run(offset));
            assert!(position / size < paging.entries());
            assert_eq!(
                page.0 + position % size,
                list.run(offset).bus,
                "byte {offset}"
            );
        }
        (size, paging.entries())
    }

    #[test]
    fn scattered_pages_take_an_entry_each() {
        let scattered = pages([9, 3, 7]);
        assert_eq!(
            shape(PageList::new(&scattered, PAGE, 10_000).first_byte_offset(100)),
            (PAGE, 3)
        );
    }

    #[test]
    fn neighbours_merge_into_the_largest_page_that_fits() {
        assert_eq!(
            shape(PageList::new(&pages([8, 9, 10, 11]), PAGE, 4 * PAGE)),
            (4 * PAGE, 1)
        );
        assert_eq!(
            shape(PageList::new(&pages([9, 2, 3, 6]), PAGE, 4 * PAGE)),
            (2 * PAGE, 3)
        );
        assert_eq!(
            shape(PageList::new(&pages([8, 9, 3, 4]), PAGE, 4 * PAGE)),
            (PAGE, 4)
        );
    }

    #[test]
    fn a_break_inside_a_larger_page_rules_that_page_out() {
        assert_eq!(
            shape(PageList::new(&pages([8, 17]), PAGE, 2 * PAGE)),
            (PAGE, 2)
        );
    }

    #[test]
    fn the_io_address_limits_the_page_size() {
        let contiguous = pages([8, 9, 10, 11]);
        let list = PageList::new(&contiguous, PAGE, 4 * PAGE);
        assert_eq!(shape(list.io_address(0)), (4 * PAGE, 1));
        assert_eq!(shape(list.io_address(2 * PAGE)), (2 * PAGE, 2));
        assert_eq!(shape(list.io_address(PAGE)), (PAGE, 4));
    }

    #[test]
    fn a_contiguous_gibibyte_takes_two_entries_at_most() {
        for bus in [0x123, 0x4000_0000, 0x7fff_f001, 0x12_3456_7000] {
            let run = |offset| Run {
                bus: bus + offset,
                len: (1 << 30) - offset,
            };
            assert!(
                Paging::largest(bus, 1 << 30, &run).entries() <= 2,
                "{bus:#x}"
            );
        }
    }

    #[test]
    fn a_list_that_cannot_describe_its_range_says_why() {
        use MemoryError::*;
        let three = pages([1, 5, 9]);
        let list = PageList::new(&three, PAGE, 10_000);
        let top = u64::MAX - (PAGE - 1);
        let refusal = |list: PageList<'_>| list.paging().unwrap_err();
        let count = |given, needed| PageCount { given, needed };
        assert_eq!(refusal(PageList::new(&three, PAGE, 0)), Empty);
        assert_eq!(refusal(PageList::new(&[], PAGE, 10_000)), count(0, 3));
        assert_eq!(refusal(PageList::new(&three, PAGE, 100)), count(3, 1));
        assert_eq!(refusal(list.first_byte_offset(2289)), count(3, 4));
        let (offset, page_size) = (PAGE, PAGE);
        assert_eq!(
            refusal(list.first_byte_offset(PAGE)),
            OffsetBeyondFirstPage { offset, page_size }
        );
        for (page_size, len) in [(5000, 10_000), (512, 1500)] {
            assert_eq!(
                refusal(PageList::new(&three, page_size, len)),
                PageSize { page_size }
            );
        }
        let (index, page) = (0, three[0]);
        assert_eq!(
            refusal(PageList::new(&three, 2 * PAGE, 20_000)),
            PageMisaligned { index, page }
        );
        let (io_address, offset) = (0x1008, 0);
        assert_eq!(
            refusal(list.io_address(io_address)),
            IoAddressOffset { io_address, offset }
        );
        let (start, len) = (top, 10_000);
        assert_eq!(refusal(list.io_address(start)), Overflow { start, len });
    }
}
