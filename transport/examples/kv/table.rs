//! The table's layout, which clients read directly.
//!
//! A key's CRC-32 picks a bucket of eight entries. A PUT is one entry as a message, and its answer
//! one byte. Numbers are little-endian.

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

pub(crate) const BUCKET_BYTES: usize = size_of::<Bucket>();
pub(crate) const STORED: u8 = 0;
pub(crate) const BUCKET_FULL: u8 = 1;
pub(crate) const MALFORMED: u8 = 2;

pub(crate) type Bucket = [Entry; 8];
pub(crate) type Key = [u8; 32];

/// All zeros when vacant.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Entry {
    /// Of the rest. A read that meets a write may see a part of each, and this tells.
    checksum: U32,
    pub(crate) key: Key,
    len: U32,
    value: [u8; 88],
}

impl Entry {
    pub(crate) fn new(key: &str, value: &[u8]) -> Result<Self, &'static str> {
        let mut entry = Self::new_zeroed();
        (entry.key, entry.len) = (pad(key)?, U32::new(value.len() as u32));
        let room = entry.value.get_mut(..value.len());
        room.ok_or("a value has at most 88 bytes")?
            .copy_from_slice(value);
        entry.checksum.set(entry.sum());
        Ok(entry)
    }

    pub(crate) fn is_vacant(&self) -> bool {
        self.as_bytes().iter().all(|&byte| byte == 0)
    }

    /// None unless the entry is whole.
    pub(crate) fn value(&self) -> Option<&[u8]> {
        let value = self.value.get(..self.len.get() as usize);
        value.filter(|_| self.checksum == self.sum())
    }

    fn sum(&self) -> u32 {
        crc32fast::hash(&self.as_bytes()[size_of::<U32>()..])
    }
}

pub(crate) fn pad(key: &str) -> Result<Key, &'static str> {
    let mut padded = Key::default();
    let room = padded.get_mut(..key.len());
    room.ok_or("a key has at most 32 bytes")?
        .copy_from_slice(key.as_bytes());
    Ok(padded)
}

/// Where the bucket of `key` starts in a table of `len` bytes.
pub(crate) fn bucket_of(key: &Key, len: usize) -> usize {
    crc32fast::hash(key) as usize % (len / BUCKET_BYTES) * BUCKET_BYTES
}
