//! Ranges of this process's address space that it unmaps when done.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};

/// The huge page that x86-64 and Arm with 4 KiB pages have in common.
pub(super) const HUGE_PAGE: usize = 2 << 20;

pub(super) fn page_size() -> usize {
    // SAFETY: `sysconf` only reads, and every Linux has a page size.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Readable and writable pages, unmapped on drop.
pub(super) struct Mapping {
    whole: NonNull<[u8]>,
    memory: NonNull<[u8]>,
}

// SAFETY: a mapping belongs to the process, and is only reached through raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(len: usize, flags: libc::c_int, fd: libc::c_int, offset: u64) -> io::Result<Self> {
        let offset = offset.try_into().map_err(|_| io::ErrorKind::InvalidInput)?;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe {
            libc::mmap(
                ptr::null_mut(),
                len,
                libc::PROT_READ | libc::PROT_WRITE,
                flags,
                fd,
                offset,
            )
        };
        match NonNull::new(start.cast()) {
            Some(first) if start != libc::MAP_FAILED => {
                let whole = NonNull::slice_from_raw_parts(first, len);
                Ok(Self {
                    whole,
                    memory: whole,
                })
            }
            _ => Err(io::Error::last_os_error()),
        }
    }

    pub(super) fn shared(file: &File, offset: u64, len: usize) -> io::Result<Self> {
        Self::new(len, libc::MAP_SHARED, file.as_raw_fd(), offset)
    }

    /// `len` bytes, a multiple of [`HUGE_PAGE`]: reserved huge pages if there are enough, else
    /// memory that the kernel may back with transparent ones.
    pub(super) fn anonymous(len: usize) -> io::Result<Self> {
        let private = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let mapping = Self::new(len, private | libc::MAP_HUGETLB | libc::MAP_HUGE_2MB, -1, 0)
            .or_else(|_| {
                let mut padded = Self::new(len.saturating_add(HUGE_PAGE), private, -1, 0)?;
                let first = padded.whole.cast::<u8>();
                // SAFETY: the padding leaves `len` bytes after the first boundary.
                let aligned = unsafe { first.add(first.addr().get().wrapping_neg() % HUGE_PAGE) };
                padded.memory = NonNull::slice_from_raw_parts(aligned, len);
                padded.advise(libc::MADV_HUGEPAGE);
                io::Result::Ok(padded)
            })?;
        // After a fork, a store would otherwise move us to a copy that the card does not see.
        mapping.advise(libc::MADV_DONTFORK);
        Ok(mapping)
    }

    fn advise(&self, advice: libc::c_int) {
        // SAFETY: neither kind of advice given here changes the contents.
        unsafe { libc::madvise(self.memory.as_ptr().cast(), self.memory.len(), advice) };
    }

    pub(super) fn memory(&self) -> NonNull<[u8]> {
        self.memory
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and its owner has finished with it.
        unsafe { libc::munmap(self.whole.as_ptr().cast(), self.whole.len()) };
    }
}
