//! A file copy by RDMA writes.
//!
//! The receiver exposes a window of eight 128 KiB slots. The sender writes each chunk to the next
//! slot, with its length as immediate data, and the receiver frees slots as it stores them. Memory
//! therefore does not grow with the file, and no message ever finds the other side unprepared.
//! The request's private data is left to the caller.
//!
//! # Format, version 1
//!
//! Numbers are big-endian. The reply's private data is `bvcp`, the version (4 bytes), the window
//! as [`RemoteSlice::to_bytes`](bareverbs::RemoteSlice::to_bytes) gives it, and a byte of features.
//! Its bit 0 says that the receiver heeds a mode. A message is a kind (4 bytes), a word (4) and a
//! count (8):
//!
//! | Kind | From | Word | Count |
//! |---|---|---|---|
//! | 1, offer; the name follows | sender | 0, or bit 31 and the [`Mode`] | the expected size, or all ones |
//! | 2, freed | receiver | 0 | chunks stored so far |
//! | 3, end | sender | CRC-32 of the file | its size |
//! | 4, verdict | receiver | 0 stored, 1 differs, 2 cannot store, 3 bad name | with 2, the [`Cause`] |
//!
//! Release 0.1.0 sends zeros for the features, the mode and the cause, and ignores all three. It
//! also gives up after a minute of silence, so a sender with nothing to send writes empty chunks.

mod format;
mod link;
mod name;
mod receiver;
mod sender;

use core::task::Poll;

use bareverbs::ServiceId;

pub use self::name::{BadName, Escaped, Name};
pub use self::receiver::Receiver;
pub use self::sender::Sender;

/// The port for a copy by GID or IP address, unless both sides choose another.
pub const DEFAULT_PORT: u16 = 7175;
/// The plain service ID for a copy. Its first byte marks it as locally administered.
pub const SERVICE: ServiceId = ServiceId::new(0x0200_0000_6276_6370);

/// What a sender says of its file. To the receiver it is only the peer's word.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    /// What to call it.
    pub name: Name,
    /// For showing progress.
    pub size: Option<u64>,
    /// Who may use it. A stream has none.
    pub mode: Option<Mode>,
}

/// The nine permission bits of a Unix file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mode(u32);

impl Mode {
    /// Drops every other bit, so that no peer can make a set-id file.
    pub const fn new(bits: u32) -> Self {
        Self(bits & 0o777)
    }

    /// As `chmod` takes them.
    pub const fn bits(self) -> u32 {
        self.0
    }

    /// Whether anybody is kept from reading.
    pub const fn is_private(self) -> bool {
        self.0 & 0o044 != 0o044
    }
}

/// Where a [`Sender`] gets the file. A call that would block gives `Pending`, and is made again at
/// the next poll.
pub trait Source {
    /// Why reading failed.
    type Error;

    /// Fills the start of `into` and says how much of it; 0 at the end of the file.
    fn read(&mut self, into: &mut [u8]) -> Poll<Result<usize, Self::Error>>;

    /// The receiver has all that was `read`, and will keep it unless this fails: because the file
    /// has changed meanwhile, say.
    fn confirm(&mut self, read: Summary) -> Poll<Result<(), Self::Error>> {
        let _ = read;
        Poll::Ready(Ok(()))
    }
}

/// Where a [`Receiver`] puts the file. A call that would block gives `Pending`, and is made again
/// at the next poll. A store that is dropped before [`commit`](Self::commit) should leave nothing.
pub trait Store {
    /// Why storing failed.
    type Error;

    /// A file is coming.
    fn begin(&mut self, offer: &Offer) -> Result<(), Self::Error>;

    /// Whether a [`write`](Self::write) would be taken at once. It is asked at every poll, so work
    /// that went on in the background can fail here.
    fn ready(&mut self) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    /// The next bytes.
    fn write(&mut self, bytes: &[u8]) -> Result<(), Self::Error>;

    /// The file is complete and its checksum right. This is for the slow part of keeping it, during
    /// which the copy can still be called off.
    fn flush(&mut self) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    /// Keeps the file. The sender is told once this has succeeded.
    fn commit(&mut self) -> Poll<Result<(), Self::Error>>;

    /// What the sender is told of `error`.
    fn cause(_error: &Self::Error) -> Cause {
        Cause::Unknown
    }
}

/// Why a receiver did not store the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// None of the others.
    #[error("its own output says why")]
    Unknown = 0,
    /// The name is in use.
    #[error("it has a file of that name")]
    Exists = 1,
    /// The disk or the quota is full.
    #[error("it has no space left")]
    Full = 2,
    /// It lacks the permission.
    #[error("it may not write there")]
    Denied = 3,
    /// It wants one file, and another sender was first.
    #[error("it has taken another sender's file")]
    Taken = 4,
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
    /// The peer disconnected before the end.
    #[error("the other side gave up; its own output says why")]
    Abandoned,
    /// The connection ended between the end of the file and the verdict.
    #[error("the file was sent, but the receiver did not say whether it has kept it: {0}")]
    Unconfirmed(bareverbs::Error),
    /// The file is not for all to read, and the receiver ignores modes. Nothing was sent.
    #[error("the receiver is of an older release, which would let anyone read the file")]
    WouldExpose,
    /// The bytes that arrived are not those that were sent.
    #[error("the file arrived with another size or checksum, and was discarded")]
    Differs,
    /// The name that the peer gave is more than a name.
    #[error("the peer's file name was refused: {0}")]
    Name(BadName),
    /// The receiver would not take the file's name.
    #[error("the receiver refused the file's name")]
    NameRefused,
    /// The receiver's store failed.
    #[error("the receiver could not store the file: {0}")]
    NotStored(Cause),
}

fn stack<E>(error: impl Into<bareverbs::Error>) -> Error<E> {
    Error::Stack(error.into())
}

/// The value of a call to a [`Source`] or [`Store`], unless that is pending.
fn finished<T, E>(call: Poll<Result<T, E>>) -> Result<Option<T>, Error<E>> {
    match call {
        Poll::Ready(outcome) => outcome.map(Some).map_err(Error::File),
        Poll::Pending => Ok(None),
    }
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
