//! Why memory was refused.

use bareverbs_hal::BusAddress;

use crate::Access;

/// What is wrong with a range of memory, or with its description.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
// Every error of the stack keeps its own tag in this one. With a byte for a tag, a CPU that cannot
// make unaligned accesses would copy the rest of each error byte by byte.
#[repr(usize)]
pub enum MemoryError {
    /// There are no bytes.
    #[error("the range of memory is empty")]
    Empty,
    /// The range wraps around the address space.
    #[error("{len} bytes from {start:#x} overflow the address space")]
    Overflow {
        /// The first address.
        start: u64,
        /// The size in bytes.
        len: u64,
    },
    /// An access or a split falls outside the memory.
    #[error("{len} bytes at offset {offset} do not fit in {capacity}")]
    OutOfBounds {
        /// Where it starts.
        offset: usize,
        /// Its size in bytes.
        len: usize,
        /// The size of the memory.
        capacity: usize,
    },
    /// On a platform whose caches are not coherent, the card's writes would share a cache line
    /// with the CPU's.
    #[error(
        "memory that the card writes must start and end on this platform's {unit}-byte cache lines"
    )]
    SharesCacheLine {
        /// The size of a cache line.
        unit: usize,
    },
    /// A word is not aligned to its size.
    #[error("the word at offset {offset} is not 8-byte aligned")]
    WordMisaligned {
        /// Where it starts.
        offset: usize,
    },
    /// The memory is in several pieces on the bus, which the reserved key cannot cover.
    #[error("the memory is scattered on the bus: register it in a protection domain instead")]
    Scattered,
    /// A peer may still reach the memory.
    #[error("a peer may still reach the memory: revoke it and wait for that first")]
    StillExposed,
    /// Another handle covers the same memory.
    #[error("another buffer or region still covers the memory: drop it first")]
    StillShared,
    /// A fast region's last registration has not completed, so the card may still read its list.
    #[error("the fast region's last registration has not completed: poll for it first")]
    StillRegistering,
    /// The key has been taken from the card.
    #[error(
        "the key is withdrawn: its memory was revoked, re-registered or dropped, or the card was reset"
    )]
    Withdrawn,
    /// A further grant would repeat a key that a peer may still hold.
    #[error(
        "the window or fast region has granted all of its 255 keys: drop it and create another"
    )]
    KeysUsedUp,
    /// A window or fast region is used on a queue pair of another protection domain.
    #[error("the key and the queue pair are in different protection domains")]
    WrongDomain,
    /// The memory under a window was exposed without a right that the window needs.
    #[error("the memory was exposed without {missing:?}")]
    MissingRights {
        /// The rights that it lacks.
        missing: Access,
    },
    /// The buffer was not made from a value of the type asked for, or has a key of its own.
    #[error("the buffer was not made by `adopt` from a value of that type")]
    NotAdopted,
    /// A page list's page size is unusable.
    #[error("a page size of {page_size} is not a power of two of at least 4096")]
    PageSize {
        /// The size given.
        page_size: u64,
    },
    /// A page does not start on a multiple of the page size.
    #[error("page {index} of the list, at {page}, is not aligned to the page size")]
    PageMisaligned {
        /// Its place in the list.
        index: usize,
        /// Its address.
        page: BusAddress,
    },
    /// A page list is too short or too long for its range.
    #[error("the list has {given} pages, but its offset and length cover {needed}")]
    PageCount {
        /// The pages in the list.
        given: usize,
        /// The pages that the range touches.
        needed: u64,
    },
    /// A page list's range starts after its first page.
    #[error("a first-byte offset of {offset} lies beyond the first page of {page_size} bytes")]
    OffsetBeyondFirstPage {
        /// The offset given.
        offset: u64,
        /// The size of a page.
        page_size: u64,
    },
    /// The I/O address and the first-byte offset name different places in a page.
    #[error(
        "I/O address {io_address:#x} does not lie {offset} bytes into a page, as the first byte does"
    )]
    IoAddressOffset {
        /// The address given.
        io_address: u64,
        /// The first-byte offset.
        offset: u64,
    },
}

impl MemoryError {
    pub(crate) fn check_rights(needed: Access, held: Access) -> Result<(), Self> {
        match needed - held {
            missing if missing.is_empty() => Ok(()),
            missing => Err(Self::MissingRights { missing }),
        }
    }

    /// Refuses `len` bytes at `offset` unless they lie within `capacity`.
    #[inline]
    pub(crate) fn check_bounds(offset: usize, len: usize, capacity: usize) -> Result<(), Self> {
        if offset <= capacity && len <= capacity - offset {
            return Ok(());
        }
        Err(Self::OutOfBounds {
            offset,
            len,
            capacity,
        })
    }
}
