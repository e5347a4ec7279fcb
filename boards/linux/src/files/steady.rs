//! Notices a file that changes while it is read.

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::time::{Duration, SystemTime};

use bareverbs_apps::copy::Summary;

use super::os::{self, Inode};

/// A file written this lately can change again under the same times: they are coarse, and a store
/// through a mapping sets them only if its page has been written back since the last.
const RECENT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
    inode: Inode,
}

impl From<Metadata> for Stamp {
    fn from(metadata: Metadata) -> Self {
        Self {
            len: metadata.len(),
            modified: metadata.modified().ok(),
            inode: os::inode(&metadata),
        }
    }
}

/// A regular file, and how it stood before the first read.
pub(super) struct Steady {
    file: File,
    /// Standard input may have been read in part.
    start: u64,
    stamp: Stamp,
    trusts_times: bool,
}

impl Steady {
    /// Gives back what can be read only once.
    pub(super) fn new(mut file: File, metadata: Metadata) -> Result<Self, File> {
        let (true, Ok(start)) = (metadata.is_file(), file.stream_position()) else {
            return Err(file);
        };
        let stamp = Stamp::from(metadata);
        let age = stamp.modified.and_then(|time| time.elapsed().ok());
        Ok(Self {
            trusts_times: age > Some(RECENT) && !os::is_in_memory(&file),
            file,
            start,
            stamp,
        })
    }

    /// The bytes to expect. Files in `/proc` claim to have none.
    pub(super) fn size(&self) -> Option<u64> {
        (self.stamp.len > 0).then(|| self.stamp.len.saturating_sub(self.start))
    }

    /// Fails unless the file still holds what was `read`. In any doubt it is read again.
    pub(super) fn confirm(&mut self, read: Summary) -> io::Result<()> {
        let before = self.stamp_now()?;
        let is_beyond_doubt = match self.start + read.bytes == before.len {
            true => self.trusts_times,
            // The kernel makes such a file up at each reading.
            false => !before.inode.is_on_disk,
        };
        if before == self.stamp && is_beyond_doubt {
            return Ok(());
        }
        self.file.seek(SeekFrom::Start(self.start))?;
        let mut again = Checksum::default();
        let bytes = io::copy(
            &mut io::BufReader::with_capacity(super::CHUNK_BYTES, &mut *self),
            &mut again,
        )?;
        let crc32 = again.0.finalize();
        match (Summary { bytes, crc32 }) == read && self.stamp_now()?.modified == before.modified {
            true => Ok(()),
            false => Err(io::Error::other("it changed during the copy")),
        }
    }

    fn stamp_now(&self) -> io::Result<Stamp> {
        let (now, was) = (Stamp::from(self.file.metadata()?), self.stamp.len);
        match now.len {
            len if len == was => Ok(now),
            len => Err(io::Error::other(format!(
                "it changed during the copy, from {was} bytes to {len}"
            ))),
        }
    }
}

impl Read for Steady {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        // At once, or a file that keeps growing would never end.
        self.stamp_now()?;
        self.file.read(into)
    }
}

#[derive(Default)]
struct Checksum(crc32fast::Hasher);

impl io::Write for Checksum {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
