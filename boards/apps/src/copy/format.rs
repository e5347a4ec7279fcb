//! The bytes that the two sides exchange.

use bareverbs::RemoteSlice;
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Cause, Mode, Name, Summary};

pub(super) const SLOTS: usize = 8;
pub(super) const SLOT_BYTES: usize = 128 << 10;
pub(super) const WINDOW_BYTES: usize = SLOTS * SLOT_BYTES;
/// Room for the longest message, in whole cache lines of any platform.
pub(super) const MESSAGE_BYTES: usize = (size_of::<Header>() + Name::MAX_LEN).next_power_of_two();

const MAGIC: [u8; 4] = *b"bvcp";
const VERSION: u32 = 1;
const HEEDS_MODE: u8 = 1 << 0;
const UNKNOWN_SIZE: u64 = u64::MAX;
const HAS_MODE: u32 = 1 << 31;

const OFFER: u32 = 1;
const FREED: u32 = 2;
const END: u32 = 3;
const VERDICT: u32 = 4;

/// Where in the window chunk number `chunk` goes.
pub(super) fn slot_offset(chunk: u64) -> usize {
    (chunk % SLOTS as u64) as usize * SLOT_BYTES
}

/// The private data of the receiver's reply.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Welcome {
    magic: [u8; 4],
    version: U32,
    window: [u8; RemoteSlice::WIRE_LEN],
    features: u8,
}

impl Welcome {
    pub(super) fn new(window: RemoteSlice) -> Self {
        Self {
            magic: MAGIC,
            version: VERSION.into(),
            window: window.to_bytes(),
            features: HEEDS_MODE,
        }
    }

    /// The window, and whether the receiver heeds a mode.
    pub(super) fn parse(private_data: &[u8]) -> Option<(RemoteSlice, bool)> {
        let (welcome, _) = Self::read_from_prefix(private_data).ok()?;
        let known = welcome.magic == MAGIC && welcome.version == VERSION;
        let window = RemoteSlice::from_bytes(&welcome.window)
            .filter(|window| known && window.len == WINDOW_BYTES as u64)?;
        Some((window, welcome.features & HEEDS_MODE != 0))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Stored,
    Differs,
    CannotStore(Cause),
    BadName,
}

impl Verdict {
    fn word_and_count(self) -> (u32, u64) {
        match self {
            Self::Stored => (0, 0),
            Self::Differs => (1, 0),
            Self::CannotStore(cause) => (2, cause as u64),
            Self::BadName => (3, 0),
        }
    }

    fn parse(word: u32, count: u64) -> Option<Self> {
        let mut causes = [Cause::Exists, Cause::Full, Cause::Denied, Cause::Taken].into_iter();
        let cause = causes.find(|&cause| cause as u64 == count);
        let cannot_store = Self::CannotStore(cause.unwrap_or(Cause::Unknown));
        [Self::Stored, Self::Differs, cannot_store, Self::BadName]
            .into_iter()
            .find(|verdict| verdict.word_and_count().0 == word)
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    kind: U32,
    word: U32,
    count: U64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Message {
    Offer {
        size: Option<u64>,
        mode: Option<Mode>,
    },
    Freed {
        chunks: u64,
    },
    End(Summary),
    Verdict(Verdict),
}

impl Message {
    pub(super) fn header(self) -> Header {
        let (kind, word, count) = match self {
            Self::Offer { size, mode } => {
                let word = mode.map_or(0, |mode| HAS_MODE | mode.bits());
                (OFFER, word, size.unwrap_or(UNKNOWN_SIZE))
            }
            Self::Freed { chunks } => (FREED, 0, chunks),
            Self::End(summary) => (END, summary.crc32, summary.bytes),
            Self::Verdict(verdict) => {
                let (word, count) = verdict.word_and_count();
                (VERDICT, word, count)
            }
        };
        Header {
            kind: kind.into(),
            word: word.into(),
            count: count.into(),
        }
    }

    /// The message, and the bytes that follow it.
    pub(super) fn parse(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (header, rest) = Header::read_from_prefix(bytes).ok()?;
        let (word, count) = (header.word.get(), header.count.get());
        let message = match header.kind.get() {
            OFFER => Self::Offer {
                size: Some(count).filter(|&size| size != UNKNOWN_SIZE),
                mode: (word & HAS_MODE != 0).then_some(Mode::new(word)),
            },
            FREED => Self::Freed { chunks: count },
            END => Self::End(Summary {
                bytes: count,
                crc32: word,
            }),
            VERDICT => Self::Verdict(Verdict::parse(word, count)?),
            _ => return None,
        };
        Some((message, rest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_keep_their_documented_bytes() {
        let offer = |size, mode| Message::Offer { size, mode };
        for (message, kind, word, count) in [
            (offer(Some(7), None), 1, 0, 7),
            (offer(Some(7), Some(Mode::new(0o640))), 1, 0x8000_01a0, 7),
            (offer(None, None), 1, 0, u64::MAX),
            (Message::Freed { chunks: 9 }, 2, 0, 9),
            (
                Message::End(Summary {
                    bytes: 1 << 40,
                    crc32: 0xabcd,
                }),
                3,
                0xabcd,
                1 << 40,
            ),
            (Message::Verdict(Verdict::BadName), 4, 3, 0),
            (
                Message::Verdict(Verdict::CannotStore(Cause::Unknown)),
                4,
                2,
                0,
            ),
            (Message::Verdict(Verdict::CannotStore(Cause::Full)), 4, 2, 2),
        ] {
            let bytes = (kind << 96 | word << 64 | u128::from(count)).to_be_bytes();
            assert_eq!(message.header().as_bytes(), bytes);
            assert_eq!(Message::parse(&bytes), Some((message, &[][..])));
            assert_eq!(Message::parse(&bytes[1..]), None);
        }
    }

    #[test]
    fn another_version_or_window_is_not_taken() {
        let key = bareverbs::driver::RemoteKey::new(5);
        let window = RemoteSlice {
            address: 64,
            len: WINDOW_BYTES as u64,
            key,
        };
        let mut welcome = Welcome::new(window);
        assert_eq!(welcome.as_bytes()[..8], *b"bvcp\0\0\0\x01");
        assert_eq!(Welcome::parse(welcome.as_bytes()), Some((window, true)));
        welcome.version.set(2);
        assert_eq!(Welcome::parse(welcome.as_bytes()), None);
        assert_eq!(
            Welcome::parse(Welcome::new(RemoteSlice { len: 1, ..window }).as_bytes()),
            None
        );
    }
}
