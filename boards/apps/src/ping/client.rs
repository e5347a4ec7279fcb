//! The side that sends pings and checks the answers.

use core::fmt::Write;
use core::task::Poll;
use core::time::Duration;

use bareverbs::driver::Pending;
use bareverbs::hal::{Instant, Platform};
use bareverbs::{
    Access, Address, ConnectionId, ConnectionState, Exposed, Node, Options, PortNumber,
};

use super::{Error, Link, News, SIZES, stack};

/// Exposed memory is reached by copy, this much at a time.
const CHUNK: usize = 256;
/// Keep-alive finds a dead server, but not one that has hung or speaks another protocol.
const ANSWER_LIMIT: Duration = Duration::from_secs(60);

/// A ping that came back intact.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pong {
    /// Which ping, from 0.
    pub sequence: u64,
    /// From the first message to the last.
    pub round_trip: Duration,
}

enum Turn {
    Registering(Pending<()>),
    Idle,
    SourceNamed(Instant),
    SinkNamed(Instant),
}

/// Pings for as long as it is polled.
pub struct Client<P: Platform> {
    link: Link<P>,
    /// The ping, then room for the answer.
    memory: Exposed<P>,
    size: usize,
    sequence: u64,
    turn: Turn,
}

impl<P: Platform> Client<P> {
    /// Starts to connect from `port`, which is active, for pings of `size` bytes.
    pub fn connect(
        node: &mut Node<P>,
        port: PortNumber,
        to: Address,
        size: usize,
    ) -> Result<Self, Error> {
        Self::connect_with(node, Options::new().port(port), to, size)
    }

    /// Like [`connect`](Self::connect), with the port, partition and class of service of `options`.
    pub fn connect_with(
        node: &mut Node<P>,
        options: Options,
        to: Address,
        size: usize,
    ) -> Result<Self, Error> {
        if !SIZES.contains(&size) {
            return Err(Error::Size(size));
        }
        let link = Link::open(node, options)?;
        let (buffer, access) = (
            node.buffer(2 * size).map_err(stack)?,
            Access::REMOTE_READ | Access::REMOTE_WRITE,
        );
        let (registered, memory) = node
            .device_mut()
            .expose(link.connection.pd(), buffer, access)
            .map_err(stack)?
            .into_parts()
            .map_err(stack)?;
        node.connect(&link.connection, to, &[]).map_err(stack)?;
        Ok(Self {
            link,
            memory,
            size,
            sequence: 0,
            turn: Turn::Registering(registered),
        })
    }

    /// The connection, to [disconnect](Node::disconnect) when there have been enough pings.
    pub fn connection(&self) -> ConnectionId {
        self.link.connection.id()
    }

    /// Does what there is to do. Call it after each [`Node::poll`].
    pub fn poll(&mut self, node: &mut Node<P>) -> Result<Option<Pong>, Error> {
        if let Turn::Registering(pending) = &mut self.turn
            && let Poll::Ready(outcome) = node.device_mut().check(pending)
        {
            outcome.map_err(stack)?;
            self.turn = Turn::Idle;
        }
        match (self.link.poll(node)?, &self.turn) {
            (None, Turn::Idle)
                if node.connection_state(self.connection()) == Ok(ConnectionState::Connected) =>
            {
                self.fill()?;
                self.turn = Turn::SourceNamed(node.now());
                self.name_half(0)?;
            }
            (None, &(Turn::SourceNamed(start) | Turn::SinkNamed(start)))
                if node.now().since(start) > ANSWER_LIMIT =>
            {
                return Err(Error::Silent);
            }
            (None, _) => {}
            (Some(News::Message(_)), &Turn::SourceNamed(start)) => {
                self.turn = Turn::SinkNamed(start);
                self.name_half(self.size)?;
            }
            (Some(News::Message(_)), &Turn::SinkNamed(start)) => {
                let pong = Pong {
                    sequence: self.sequence,
                    round_trip: node.now().since(start),
                };
                self.verify()?;
                (self.sequence, self.turn) = (self.sequence + 1, Turn::Idle);
                return Ok(Some(pong));
            }
            _ => return Err(Error::Protocol),
        }
        Ok(None)
    }

    fn name_half(&mut self, offset: usize) -> Result<(), Error> {
        let half = self.memory.remote().slice(offset as u64, self.size as u64);
        self.link.send(&half.ok_or(Error::Size(self.size))?.into())
    }

    /// `rping` treats a ping as a C string. Every letter moves on with each ping, so that a stale
    /// answer cannot pass.
    fn text(&self) -> impl Iterator<Item = u8> + use<P> {
        let mut label = heapless::Vec::<u8, 32>::new();
        // The longest label is exactly that long.
        write!(label, "rdma-ping-{}: ", self.sequence).ok();
        let letters = b'A'..=b'z';
        let letters = letters
            .clone()
            .cycle()
            .skip((self.sequence % letters.len() as u64) as usize);
        label
            .into_iter()
            .chain(letters)
            .take(self.size - 1)
            .chain([0])
    }

    fn fill(&mut self) -> Result<(), Error> {
        let mut text = self.text();
        for offset in (0..self.size).step_by(CHUNK) {
            let chunk: heapless::Vec<u8, CHUNK> = text.by_ref().take(CHUNK).collect();
            self.memory.write(offset, &chunk).map_err(memory_error)?;
        }
        Ok(())
    }

    fn verify(&self) -> Result<(), Error> {
        let (mut text, mut chunk) = (self.text(), [0; CHUNK]);
        for offset in (0..self.size).step_by(CHUNK) {
            let chunk = &mut chunk[..CHUNK.min(self.size - offset)];
            self.memory
                .read(self.size + offset, chunk)
                .map_err(memory_error)?;
            if let Some(index) = chunk.iter().position(|&byte| Some(byte) != text.next()) {
                return Err(Error::Mismatch(offset + index));
            }
        }
        Ok(())
    }
}

fn memory_error(error: bareverbs::driver::MemoryError) -> Error {
    stack(bareverbs::DeviceError::from(error))
}
