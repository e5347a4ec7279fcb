//! Frames from one process to another in shared memory, each after its length.
//!
//! Each end stores only its own position, and only once the bytes are in place or taken. So either
//! may die at any moment, and what has been written can still be read.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::process::{Resource, getrlimit};
use zerocopy::transmute;

pub(super) const CAPACITY: usize = CELLS * CELL_BYTES;
/// A power of two, so that positions may wrap.
const CELLS: usize = 1 << 15;
const CELL_BYTES: usize = size_of::<Cell>();

/// A frame takes one for its length, and as many as its bytes need.
type Cell = [AtomicU64; 4];

/// What one process tells the other, in a cache line of its own.
#[repr(C, align(64))]
pub(super) struct End {
    /// How many cells it has written or read.
    position: AtomicU32,
    wants_bell: AtomicU32,
}

impl End {
    /// Asks to be told when the other end moves, or no longer. Look at the ring after asking.
    pub(super) fn want_bell(&self, wanted: bool) {
        self.wants_bell.store(wanted.into(), SeqCst);
    }

    /// Whether it has asked to be told, which it now will be.
    pub(super) fn take_wish(&self) -> bool {
        self.wants_bell.load(SeqCst) != 0 && self.wants_bell.swap(0, SeqCst) != 0
    }

    pub(super) fn position(&self) -> u32 {
        self.position.load(SeqCst)
    }
}

#[repr(C)]
struct Memory {
    writer: End,
    reader: End,
    cells: [Cell; CELLS],
}

/// One process's mapping. Nothing that the other stores there makes it reach beyond.
pub(super) struct Ring(NonNull<Memory>);

// SAFETY: the mapping is the process's, and is all atomics.
unsafe impl Send for Ring {}

fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    (result >= 0)
        .then_some(result)
        .ok_or_else(io::Error::last_os_error)
}

impl Ring {
    /// The memory of an empty ring.
    pub(super) fn create() -> io::Result<File> {
        // The kernel would kill the process.
        if (getrlimit(Resource::Fsize).current).is_some_and(|it| it < size_of::<Memory>() as u64) {
            let why = "the limit on file sizes (ulimit -f) is below the 1.1 MB of a ring";
            return Err(io::Error::new(ErrorKind::FileTooLarge, why));
        }
        let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
        // SAFETY: the name is a C string, and the descriptor is new.
        let file = unsafe {
            File::from_raw_fd(checked(libc::memfd_create(c"bareverbs".as_ptr(), flags))?)
        };
        file.set_len(size_of::<Memory>() as u64)?;
        // SAFETY: the descriptor is open, and the command takes an integer.
        checked(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, libc::F_SEAL_SHRINK) })?;
        Ok(file)
    }

    pub(super) fn map(file: &File) -> io::Result<Self> {
        let (fd, len) = (file.as_raw_fd(), size_of::<Memory>());
        // SAFETY: the descriptor is open, and the command takes nothing.
        let seals = checked(unsafe { libc::fcntl(fd, libc::F_GET_SEALS) })?;
        if seals & libc::F_SEAL_SHRINK == 0 || file.metadata()?.len() != len as u64 {
            return Err(ErrorKind::InvalidData.into());
        }
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping at an address of the kernel's choosing disturbs nothing.
        let address = unsafe { libc::mmap(ptr::null_mut(), len, access, libc::MAP_SHARED, fd, 0) };
        let memory = NonNull::new(address.cast()).filter(|_| address != libc::MAP_FAILED);
        memory.map(Self).ok_or_else(io::Error::last_os_error)
    }

    fn memory(&self) -> &Memory {
        // SAFETY: it is mapped, and any bytes are valid atomics.
        unsafe { self.0.as_ref() }
    }

    pub(super) fn writer(&self) -> &End {
        &self.memory().writer
    }

    pub(super) fn reader(&self) -> &End {
        &self.memory().reader
    }

    /// In bytes.
    pub(super) fn unread(&self) -> usize {
        let cells = (self.writer().position()).wrapping_sub(self.reader().position());
        (cells as usize).min(CELLS) * CELL_BYTES
    }

    /// The cell at `position`, which moves on.
    fn next_cell(&self, position: &mut u32) -> &Cell {
        let index = std::mem::replace(position, position.wrapping_add(1));
        &self.memory().cells[index as usize % CELLS]
    }

    /// Adds a frame, if there is room for it.
    pub(super) fn push(&mut self, frame: &[u8]) {
        if self.unread() + CELL_BYTES + frame.len() > CAPACITY {
            return;
        }
        let mut position = self.writer().position();
        let mut put = |words: [u64; 4]| {
            let cell = self.next_cell(&mut position);
            (cell.iter().zip(words)).for_each(|(to, word)| to.store(word, Relaxed));
        };
        put([frame.len() as u64, 0, 0, 0]);
        let (whole, rest) = frame.as_chunks::<CELL_BYTES>();
        whole.iter().for_each(|&bytes| put(transmute!(bytes)));
        if !rest.is_empty() {
            let mut padded = [0_u8; CELL_BYTES];
            padded[..rest.len()].copy_from_slice(rest);
            put(transmute!(padded));
        }
        self.writer().position.store(position, SeqCst);
    }

    /// Puts the oldest frame in `frame`. None if there is no whole one.
    pub(super) fn pop(&mut self, frame: &mut Vec<u8>) -> Option<()> {
        let most = self.unread().checked_sub(CELL_BYTES)?;
        let mut position = self.reader().position();
        let mut take = || (self.next_cell(&mut position).each_ref()).map(|it| it.load(Relaxed));
        let len = usize::try_from(take()[0]).ok().filter(|&len| len <= most)?;
        frame.resize(len.next_multiple_of(CELL_BYTES), 0);
        for bytes in frame.as_chunks_mut::<CELL_BYTES>().0 {
            *bytes = transmute!(take());
        }
        frame.truncate(len);
        self.reader().position.store(position, SeqCst);
        Some(())
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: `map` mapped it, and nothing borrows it any more.
        unsafe { libc::munmap(self.0.as_ptr().cast(), size_of::<Memory>()) };
    }
}

#[test]
fn frames_wrap_round_and_outlive_their_writer_and_those_without_room_are_lost_whole() {
    let file = Ring::create().unwrap();
    let [mut writer, mut reader] = [(); 2].map(|()| Ring::map(&file).unwrap());
    for end in [writer.writer(), writer.reader()] {
        end.position.store(u32::MAX, SeqCst);
    }
    let frame = |index: usize| Vec::from_iter((index..index + 4001).map(|it| it as u8));
    (0..300).for_each(|index| writer.push(&frame(index)));
    drop(writer);
    let mut read = Vec::new();
    for index in 0..CAPACITY / 4064 {
        assert!(reader.pop(&mut read).is_some() && read == frame(index));
    }
    assert_eq!((reader.pop(&mut read), reader.unread()), (None, 0));

    // A position in the middle of a frame, which no writer would store.
    reader.push(&frame(0));
    reader.writer().position.fetch_sub(1, SeqCst);
    assert_eq!(reader.pop(&mut read), None);
    assert!(Ring::map(&tempfile::tempfile().unwrap()).is_err());
}
