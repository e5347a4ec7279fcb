//! This process's own pages.

use std::io::{PipeReader, PipeWriter, Read};
use std::ops::Range;
use std::os::fd::AsRawFd;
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

/// Has the kernel copy `len` bytes, and says whether it could: where the CPU would raise a signal,
/// it only fails.
///
/// # Safety
///
/// Whatever is mapped at `to` may be overwritten.
pub(super) unsafe fn try_copy(from: usize, to: usize, len: usize) -> bool {
    let [from, to] = [from, to].map(|address| libc::iovec {
        iov_base: ptr::with_exposed_provenance_mut(address),
        iov_len: len,
    });
    // SAFETY: the caller's promise; the kernel checks both ranges.
    #[cfg(target_os = "linux")]
    match unsafe { libc::process_vm_readv(own_process(), &to, 1, &from, 1, 0) } {
        // A sandbox forbids the call.
        -1 if std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT) => {}
        copied => return copied == len as isize,
    }
    // SAFETY: the caller's promise.
    unsafe { copy_through_pipe(from, to) }
}

/// Asking for each copy would double the system calls. A forked child forgets the answer.
#[cfg(target_os = "linux")]
fn own_process() -> libc::pid_t {
    use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
    static KNOWN: AtomicI32 = AtomicI32::new(0);
    extern "C" fn forget() {
        KNOWN.store(0, Relaxed);
    }
    if KNOWN.load(Relaxed) == 0 {
        // SAFETY: the handler only touches an atomic.
        unsafe { libc::pthread_atfork(None, None, Some(forget)) };
        KNOWN.store(std::process::id().cast_signed(), Relaxed);
    }
    KNOWN.load(Relaxed)
}

/// # Safety
///
/// As for [`try_copy`].
unsafe fn copy_through_pipe(from: libc::iovec, to: libc::iovec) -> bool {
    /// What an empty pipe always takes.
    const PIECE: usize = 4096;
    thread_local!(static PIPE: Option<(PipeReader, PipeWriter)> = std::io::pipe().ok());
    let copy = |(reader, writer): &(PipeReader, PipeWriter)| {
        (0..from.iov_len).step_by(PIECE).all(|offset| {
            let len = PIECE.min(from.iov_len - offset);
            let [from, to] = [from, to].map(|range| range.iov_base.wrapping_byte_add(offset));
            // SAFETY: the kernel checks the range, and only reads it.
            let written = unsafe { libc::write(writer.as_raw_fd(), from, len) }.max(0) as usize;
            // SAFETY: the caller's promise; the kernel checks the range.
            let read = unsafe { libc::read(reader.as_raw_fd(), to, written) }.max(0) as usize;
            _ = (&*reader).read_exact(&mut [0; PIECE][..written - read]);
            read == len
        })
    };
    PIPE.try_with(|pipe| pipe.as_ref().is_some_and(copy)) == Ok(true)
}

#[test]
fn a_pipe_copies_what_is_mapped_and_survives_what_is_not() {
    let copy = |from: *const u8, to: *mut u8, iov_len| {
        let [from, to] = [from.cast_mut(), to].map(|at| libc::iovec {
            iov_base: at.cast(),
            iov_len,
        });
        // SAFETY: the target is the test's own, or is not mapped.
        unsafe { copy_through_pipe(from, to) }
    };
    let (source, mut target) = (
        Vec::from_iter((0..10_000).map(|it| it as u8)),
        vec![0; 10_000],
    );
    assert!(!copy(ptr::dangling(), target.as_mut_ptr(), 100));
    assert!(!copy(source[7..].as_ptr(), ptr::dangling_mut(), 100));
    assert!(copy(source.as_ptr(), target.as_mut_ptr(), source.len()));
    assert_eq!(source, target);
}
