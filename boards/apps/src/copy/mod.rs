//! A file copy by RDMA writes.
//!
//! The receiver exposes a window of eight 128 KiB slots. The sender writes each chunk to the next
//! slot, with its length as immediate data, and the receiver frees slots as it stores them. Memory
//! therefore does not grow with the file, and no message ever finds the other side unprepared.
//! The request's private data is left to the caller.
//!
//! # Format, version 1
//!
//! Numbers are big-endian. The reply's private data is `bvcp`, the version (4 bytes) and the
//! window as [`RemoteSlice::to_bytes`](bareverbs::RemoteSlice::to_bytes) gives it. A message is a
//! kind (4 bytes), a word (4) and a count (8):
//!
//! | Kind | From | Word | Count |
//! |---|---|---|---|
//! | 1, offer; the name follows | sender | 0 | the expected size, or all ones |
//! | 2, freed | receiver | 0 | chunks stored so far |
//! | 3, end | sender | CRC-32 of the file | its size |
//! | 4, verdict | receiver | 0 stored, 1 differs, 2 cannot store, 3 bad name | 0 |

mod format;
mod link;
mod name;
mod receiver;
mod sender;

use bareverbs::ServiceId;

pub use self::name::{BadName, Name};
pub use self::receiver::Receiver;
pub use self::sender::Sender;

/// The port for a copy by GID or IP address, unless both sides choose another.
pub const DEFAULT_PORT: u16 = 7175;
/// The plain service ID for a copy. Its first byte marks it as locally administered.
pub const SERVICE: ServiceId = ServiceId::new(0x0200_0000_6276_6370);

/// Where a [`Sender`] gets the file.
pub trait Source {
    /// Why reading failed.
    type Error;

    /// Fills the start of `into` and says how much of it; 0 at the end of the file.
    fn read(&mut self, into: &mut [u8]) -> Result<usize, Self::Error>;
}

/// Where a [`Receiver`] puts the file. One that is dropped before [`commit`](Self::commit) should
/// leave nothing behind.
pub trait Store {
    /// Why storing failed.
    type Error;

    /// A file is coming. The size is only the peer's word.
    fn begin(&mut self, name: &Name, size: Option<u64>) -> Result<(), Self::Error>;

    /// The next bytes.
    fn write(&mut self, bytes: &[u8]) -> Result<(), Self::Error>;

    /// The file is complete and its checksum right. The sender is told once this has succeeded.
    fn commit(&mut self) -> Result<(), Self::Error>;
}

/// The size and checksum of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Summary {
    /// The size.
    pub bytes: u64,
    /// The CRC-32 that zlib and `crc32` compute.
    pub crc32: u32,
}

/// Why a copy failed. `E` is the error of the [`Source`] or [`Store`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error<E> {
    /// The connection or the card failed.
    #[error(transparent)]
    Stack(#[from] bareverbs::Error),
    /// The file could not be read or stored.
    #[error(transparent)]
    File(E),
    /// The peer's messages make no sense, or are of another version.
    #[error("the peer does not speak this version of the copy protocol")]
    Protocol,
    /// The peer has stopped talking, without disconnecting.
    #[error("the peer has been silent for a minute")]
    Silent,
    /// The bytes that arrived are not those that were sent.
    #[error("the file arrived with another size or checksum, and was discarded")]
    Differs,
    /// The name that the peer gave is more than a name.
    #[error("the peer's file name was refused: {0}")]
    Name(BadName),
    /// The receiver would not take the file's name.
    #[error("the receiver refused the file's name")]
    NameRefused,
    /// The receiver's store failed; its own output says why.
    #[error("the receiver could not store the file")]
    NotStored,
}

fn stack<E>(error: impl Into<bareverbs::Error>) -> Error<E> {
    Error::Stack(error.into())
}

/// Counts and checksums the bytes that pass.
#[derive(Default)]
struct Tally {
    bytes: u64,
    crc32: crc32fast::Hasher,
}

impl Tally {
    fn add(&mut self, bytes: &[u8]) {
        self.bytes += bytes.len() as u64;
        self.crc32.update(bytes);
    }

    fn summary(&self) -> Summary {
        Summary {
            bytes: self.bytes,
            crc32: self.crc32.clone().finalize(),
        }
    }
}
