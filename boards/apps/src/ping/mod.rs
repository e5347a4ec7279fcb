//! Both ends of the protocol of librdmacm's `rping`.
//!
//! For each ping the client names a buffer, which the server reads, and then a second one, to
//! which the server writes the same bytes. The server acknowledges each step with a message.

mod client;
mod server;

use core::ops::RangeInclusive;

use bareverbs::driver::RemoteKey;
use bareverbs::hal::{Instant, Platform};
use bareverbs::{Buffer, Completion, Connection, ConnectionState, Node, Options, RemoteSlice};
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub use self::client::{Client, Pong};
pub use self::server::{Event, Server, serve};

/// The port that `rping` uses unless told otherwise.
pub const DEFAULT_PORT: u16 = 7174;
/// The sizes of a ping that `rping` allows.
pub const SIZES: RangeInclusive<usize> = 26..=65_535;

const DEPTH: u32 = 4;
/// The card reads 2 KiB ahead in a send queue. Long entries make that few, and each takes RAM.
const ROOMY_ENTRIES: u32 = 160;

/// Why pinging stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Error {
    /// The connection or the card failed.
    #[error(transparent)]
    Stack(bareverbs::Error),
    /// The size of a ping is not among [`SIZES`].
    #[error("a ping of {0} bytes is not from {least} to {most}", least = SIZES.start(), most = SIZES.end())]
    Size(usize),
    /// The peer's message is of the wrong size, or came out of turn.
    #[error("the peer does not speak rping's protocol")]
    Protocol,
    /// The answer differs from the ping.
    #[error("the answer differs from the ping at byte {0}")]
    Mismatch(usize),
    /// The server is there, but leaves a ping unanswered.
    #[error("the peer has been silent for a minute")]
    Silent,
    /// The server was full, and gave this client's place to a new one.
    #[error("it was idle while another client waited")]
    Displaced,
}

fn stack(error: impl Into<bareverbs::Error>) -> Error {
    Error::Stack(error.into())
}

/// The one message of the protocol. The server's are all zeros.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, align(8))]
struct Advert {
    address: U64,
    key: U32,
    len: U32,
}

impl From<RemoteSlice> for Advert {
    fn from(slice: RemoteSlice) -> Self {
        Self {
            address: slice.address.into(),
            key: slice.key.get().into(),
            len: (slice.len as u32).into(),
        }
    }
}

/// What a connection has brought.
enum News {
    Message(RemoteSlice),
    /// A read or a write has completed.
    Transferred(Buffer),
}

/// A connection that always has a receive posted.
struct Link<P: Platform> {
    connection: Connection<P>,
    /// When the connection last brought news.
    heard: Instant,
}

impl<P: Platform> Link<P> {
    fn open(node: &mut Node<P>, options: Options) -> Result<Self, Error> {
        let options = options
            .send_depth(DEPTH)
            .receive_depth(DEPTH)
            .inline(ROOMY_ENTRIES)
            .initiator_depth(1)
            .responder_depth(1);
        let mut connection = node.open(&options).map_err(stack)?;
        connection
            .receive(node.buffer(size_of::<Advert>()).map_err(stack)?)
            .map_err(stack)?;
        Ok(Self {
            connection,
            heard: node.now(),
        })
    }

    fn send(&mut self, advert: &Advert) -> Result<(), Error> {
        self.connection.send(advert.as_bytes()).map_err(stack)
    }

    /// The next news, once the connection is up. A failed request ends the connection, which is
    /// then the error.
    fn poll(&mut self, node: &Node<P>) -> Result<Option<News>, Error> {
        let state = node.connection_state(&self.connection).map_err(stack)?;
        if let ConnectionState::Closed(reason) = state {
            return Err(stack(reason));
        }
        while matches!(state, ConnectionState::Connected)
            && let Some(completion) = self.connection.poll()
        {
            if let Some(news) = self.digest(completion)? {
                self.heard = node.now();
                return Ok(Some(news));
            }
        }
        Ok(None)
    }

    fn digest(&mut self, completion: Completion) -> Result<Option<News>, Error> {
        let (succeeded, is_receive) = (completion.status().is_ok(), completion.is_receive());
        let Some(buffer) = completion.into_buffer().filter(|_| succeeded) else {
            return Ok(None);
        };
        if !is_receive {
            return Ok(Some(News::Transferred(buffer)));
        }
        let advert = *Advert::ref_from_bytes(&buffer).map_err(|_| Error::Protocol)?;
        self.connection.receive(buffer).map_err(stack)?;
        let key = RemoteKey::new(advert.key.get());
        Ok(Some(News::Message(RemoteSlice {
            address: advert.address.get(),
            len: advert.len.get().into(),
            key,
        })))
    }
}
