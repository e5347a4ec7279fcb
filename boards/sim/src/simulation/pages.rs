//! This process's own pages.

use std::ops::Range;
use std::ptr::{self, NonNull};

use bareverbs_hal::{DmaAccess, Error};

/// Maps zeroed pages, which take no memory until they are touched.
pub(super) fn map(len: usize) -> Option<NonNull<u8>> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: a new anonymous mapping at an address of the kernel's choosing disturbs nothing.
    let address = unsafe {
        libc::mmap(
            ptr::null_mut(),
            len,
            libc::PROT_READ | libc::PROT_WRITE,
            flags,
            -1,
            0,
        )
    };
    NonNull::new(address.cast()).filter(|_| address != libc::MAP_FAILED)
}

/// # Safety
///
/// `memory` came from [`map`] and is not used again.
pub(super) unsafe fn unmap(memory: Range<usize>) {
    // SAFETY: the caller's promise.
    unsafe { libc::munmap(ptr::with_exposed_provenance_mut(memory.start), memory.len()) };
}

/// Checks that the process may access all of `memory`, as the kernel does when it pins.
pub(super) fn check(memory: Range<usize>, access: DmaAccess) -> Result<(), Error> {
    let maps = std::fs::read("/proc/self/maps").map_err(|_| Error::OutOfReach {
        address: memory.start,
    })?;
    let mut address = memory.start;
    for (mapping, permissions) in String::from_utf8_lossy(&maps)
        .lines()
        .filter_map(parse_mapping)
    {
        if mapping.contains(&address) && permissions.starts_with('r') {
            if access == DmaAccess::ReadWrite && !permissions.contains('w') {
                return Err(Error::ReadOnly { address });
            }
            address = mapping.end;
            if address >= memory.end {
                return Ok(());
            }
        }
    }
    Err(Error::NotMapped { address })
}

fn parse_mapping(line: &str) -> Option<(Range<usize>, &str)> {
    let mut fields = line.split(' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let number = |text| usize::from_str_radix(text, 16).ok();
    Some((number(start)?..number(end)?, fields.next()?))
}

/// # Safety
///
/// `into.len()` bytes at `address` are readable.
pub(super) unsafe fn read(address: usize, into: &mut [u8]) {
    // SAFETY: the caller's promise; `into` is the simulator's own buffer, so they do not overlap.
    unsafe {
        ptr::copy_nonoverlapping(
            ptr::with_exposed_provenance(address),
            into.as_mut_ptr(),
            into.len(),
        )
    }
}

/// # Safety
///
/// `data.len()` bytes at `address` are writable, and lent to the card.
pub(super) unsafe fn write(address: usize, data: &[u8]) {
    // SAFETY: as for `read`.
    unsafe {
        ptr::copy_nonoverlapping(
            data.as_ptr(),
            ptr::with_exposed_provenance_mut(address),
            data.len(),
        )
    }
}
