//! The channel's bytes on the wire. `docs/channel.md` is the specification.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

use super::ChannelError;

/// The two leading zeros let a greeting pass through Linux's AF_IB unharmed.
const MAGIC: [u8; 4] = *b"\0\0BV";
const VERSION: u8 = 1;

/// Private data of the request and of the reply: what its sender can receive.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Greeting {
    magic: [u8; 4],
    version: u8,
    reserved: u8,
    window: U16,
    message_size: U32,
}

impl Greeting {
    pub(super) fn new(window: u16, message_size: u32) -> Self {
        Self {
            magic: MAGIC,
            version: VERSION,
            reserved: 0,
            window: window.into(),
            message_size: message_size.into(),
        }
    }

    pub(super) fn parse(private_data: &[u8]) -> Result<Self, ChannelError> {
        let (greeting, _) =
            Self::read_from_prefix(private_data).map_err(|_| ChannelError::NotAChannel)?;
        if greeting.magic != MAGIC {
            return Err(ChannelError::NotAChannel);
        }
        if greeting.version != VERSION {
            return Err(ChannelError::Version(greeting.version));
        }
        if greeting.window() == 0 || greeting.message_size() < size_of::<Offer>() {
            return Err(ChannelError::NoRoom);
        }
        Ok(greeting)
    }

    pub(super) fn window(&self) -> u16 {
        self.window.get()
    }

    pub(super) fn message_size(&self) -> usize {
        self.message_size.get() as usize
    }
}

/// What a frame's payload is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub(super) enum Kind {
    /// One message.
    Data = 1,
    /// Nothing: the frame only returns credits, and costs none.
    Credit = 2,
    /// An [`Offer`].
    Offer = 3,
    /// Nothing: its sender has no more messages.
    End = 4,
}

/// The immediate data of every frame: its kind, a reserved byte, and its credits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    pub(super) kind: Kind,
    /// Messages consumed since the last frame that returned credits.
    pub(super) credits: u16,
}

impl Header {
    #[inline]
    pub(super) fn parse(immediate: u32) -> Result<Self, ChannelError> {
        let [kind, _, high, low] = immediate.to_be_bytes();
        let kind = Kind::try_read_from_bytes(&[kind]).map_err(|_| ChannelError::BadFrame)?;
        let credits = u16::from_be_bytes([high, low]);
        Ok(Self { kind, credits })
    }

    #[inline]
    pub(super) fn immediate(self) -> u32 {
        let [high, low] = self.credits.to_be_bytes();
        u32::from_be_bytes([self.kind as u8, 0, high, low])
    }
}

/// A large message, left in its sender's memory for the receiver to read.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Offer {
    pub(super) address: U64,
    pub(super) key: U32,
    pub(super) length: U32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn greeting_has_the_documented_bytes() {
        assert_eq!(
            Greeting::new(16, 4096).as_bytes(),
            [0, 0, b'B', b'V', 1, 0, 0, 16, 0, 0, 0x10, 0]
        );
    }

    #[test]
    fn a_greeting_that_cannot_work_is_refused_with_its_fault() {
        let parse = |bytes: &[u8]| Greeting::parse(bytes).map(drop);
        assert_eq!(parse(&[0; 92]), Err(ChannelError::NotAChannel));
        assert_eq!(parse(b"\0\0BV"), Err(ChannelError::NotAChannel));
        assert_eq!(
            parse(b"\0\0BV\x02\0\0\x10\0\0\x10\0"),
            Err(ChannelError::Version(2))
        );
        for small in [Greeting::new(0, 4096), Greeting::new(1, 15)] {
            assert_eq!(parse(small.as_bytes()), Err(ChannelError::NoRoom));
        }
    }

    #[test]
    fn header_has_the_documented_bits() {
        let header = Header {
            kind: Kind::Offer,
            credits: 0x0102,
        };
        assert_eq!(header.immediate(), 0x0300_0102);
        assert_eq!(Header::parse(0x0300_0102), Ok(header));
        assert_eq!(Header::parse(0x0500_0000), Err(ChannelError::BadFrame));
    }
}
