//! The side that has the file.

use core::time::Duration;

use bareverbs::hal::{Instant, Platform};
use bareverbs::{Address, Buffer, Closed, Node, Options, RemoteSlice, Request, Stage};
use zerocopy::IntoBytes;

use super::format::{
    MESSAGE_BYTES, Message, SLOT_BYTES, SLOTS, Verdict, WINDOW_BYTES, Welcome, slot_offset,
};
use super::link::{Link, unless_closing};
use super::{Error, Mode, Offer, Source, Summary, Tally, finished, stack};

/// Well within the minute after which a receiver of release 0.1.0 gives up.
const LONGEST_SILENCE: Duration = Duration::from_secs(20);

type Chunks = heapless::Vec<Buffer, SLOTS>;

enum Phase {
    /// Holds the offer until the connection is up.
    Connecting(Buffer),
    Writing(RemoteSlice),
    /// The source has ended, and is asked for its last word once the receiver has every chunk.
    Confirming(RemoteSlice),
    AwaitingVerdict,
}

/// Sends one file to a [`Receiver`](super::Receiver). Dropping it disconnects.
pub struct Sender<P: Platform, S> {
    link: Link<P>,
    source: S,
    phase: Phase,
    is_private: bool,
    idle: Chunks,
    written: u64,
    freed: u64,
    last_write: Instant,
    tally: Tally,
}

impl<P: Platform, S: Source> Sender<P, S> {
    /// Starts to connect to `to`, with `private_data` in the request.
    pub fn connect(
        node: &mut Node<P>,
        options: Options,
        to: Address,
        private_data: &[u8],
        offer: &Offer,
        source: S,
    ) -> Result<Self, Error<S::Error>> {
        let link = Link::open(node, options)?;
        let idle = node
            .buffer(WINDOW_BYTES)?
            .into_chunks(SLOT_BYTES)
            .map_err(stack)?
            .collect();
        let Offer {
            ref name,
            size,
            mode,
        } = *offer;
        let header = Message::Offer { size, mode }.header();
        let mut offer = node.buffer(MESSAGE_BYTES)?;
        offer
            .set_len(size_of_val(&header) + name.as_bytes().len())
            .map_err(stack)?;
        let (start, rest) = offer.split_at_mut(size_of_val(&header));
        start.copy_from_slice(header.as_bytes());
        rest.copy_from_slice(name.as_bytes());
        node.connect(&link.connection, to, private_data)?;
        let phase = Phase::Connecting(offer);
        Ok(Self {
            link,
            source,
            phase,
            is_private: mode.is_some_and(Mode::is_private),
            idle,
            written: 0,
            freed: 0,
            last_write: node.now(),
            tally: Tally::default(),
        })
    }

    /// The bytes handed to the card so far.
    pub fn bytes(&self) -> u64 {
        self.tally.bytes
    }

    /// Whether the receiver has all that it needs to keep the file, even if this side now stops.
    pub fn awaits_verdict(&self) -> bool {
        matches!(self.phase, Phase::AwaitingVerdict)
    }

    /// Does what there is to do; call it after each [`Node::poll`]. Gives the summary once the
    /// receiver has verified and stored the file.
    pub fn poll(&mut self, node: &mut Node<P>) -> Result<Option<Summary>, Error<S::Error>> {
        let verdict = match self.listen(node) {
            Ok(None) => return unless_closing(self.advance(node)).map(|()| None),
            Ok(Some(verdict)) => verdict,
            Err(Error::Abandoned) if self.awaits_verdict() => {
                return Err(Error::Unconfirmed(Closed::ByPeer.into()));
            }
            Err(Error::Stack(why)) if self.awaits_verdict() => return Err(Error::Unconfirmed(why)),
            Err(error) => return Err(error),
        };
        // The verdict stands, whatever becomes of the connection.
        node.disconnect(&self.link.connection, &[]).ok();
        match verdict {
            Verdict::Stored => Ok(Some(self.tally.summary())),
            Verdict::Differs => Err(Error::Differs),
            Verdict::CannotStore(cause) => Err(Error::NotStored(cause)),
            Verdict::BadName => Err(Error::NameRefused),
        }
    }

    fn listen(&mut self, node: &Node<P>) -> Result<Option<Verdict>, Error<S::Error>> {
        for completion in self.link.poll(node)? {
            let is_receive = completion.is_receive();
            match completion.into_buffer() {
                Some(buffer) if is_receive => {
                    if let Some(verdict) = self.hear(buffer)? {
                        return Ok(Some(verdict));
                    }
                }
                Some(buffer) if buffer.capacity() == SLOT_BYTES => self.idle.extend([buffer]),
                _ => {}
            }
        }
        Ok(None)
    }

    fn advance(&mut self, node: &Node<P>) -> Result<(), Error<S::Error>> {
        match self.phase {
            _ if !self.link.is_up(node) => Ok(()),
            Phase::Connecting(_) => self.send_offer(node),
            Phase::Writing(window) => {
                let chunks = self.read_chunks(window)?;
                self.write_chunks(chunks, window, node.now())
            }
            Phase::Confirming(_) if self.freed < self.written => Ok(()),
            Phase::Confirming(window) => {
                if finished(self.source.confirm(self.tally.summary()))?.is_none() {
                    return self.write_chunks(Chunks::new(), window, node.now());
                }
                self.link.say(Message::End(self.tally.summary()))?;
                self.phase = Phase::AwaitingVerdict;
                Ok(())
            }
            Phase::AwaitingVerdict => Ok(()),
        }
    }

    fn send_offer(&mut self, node: &Node<P>) -> Result<(), Error<S::Error>> {
        let reply = node.private_data(&self.link.connection, Stage::Opening);
        let (window, heeds_mode) = Welcome::parse(reply).ok_or(Error::Protocol)?;
        if self.is_private && !heeds_mode {
            return Err(Error::WouldExpose);
        }
        if let Phase::Connecting(offer) =
            core::mem::replace(&mut self.phase, Phase::Writing(window))
        {
            self.link.connection.send(offer).map_err(stack)?;
        }
        Ok(())
    }

    fn hear(&mut self, buffer: Buffer) -> Result<Option<Verdict>, Error<S::Error>> {
        let ended = self.awaits_verdict();
        match Message::parse(&buffer) {
            Some((Message::Freed { chunks }, []))
                if chunks > self.freed && chunks <= self.written =>
            {
                self.freed = chunks;
                unless_closing(self.link.connection.receive(buffer).map_err(stack))?;
                Ok(None)
            }
            Some((Message::Verdict(verdict), [])) if ended || verdict != Verdict::Stored => {
                Ok(Some(verdict))
            }
            _ => Err(Error::Protocol),
        }
    }

    /// Reads a chunk for every slot that is free. A short read ends the batch: the source has no
    /// more at hand, and the receiver must not be kept waiting.
    fn read_chunks(&mut self, window: RemoteSlice) -> Result<Chunks, Error<S::Error>> {
        let free = SLOTS - (self.written - self.freed) as usize;
        let mut filled = Chunks::new();
        while filled.len() < free
            && let Some(buffer) = self.idle.last_mut()
        {
            buffer.reset_len();
            let Some(len) = finished(self.source.read(buffer))? else {
                break;
            };
            if len == 0 {
                self.phase = Phase::Confirming(window);
                break;
            }
            buffer.set_len(len).map_err(stack)?;
            self.tally.add(buffer);
            filled.extend(self.idle.pop());
            if len < SLOT_BYTES {
                break;
            }
        }
        Ok(filled)
    }

    /// Posts `filled` with one doorbell and one completion entry; after a long silence, an empty chunk.
    fn write_chunks(
        &mut self,
        mut filled: Chunks,
        window: RemoteSlice,
        now: Instant,
    ) -> Result<(), Error<S::Error>> {
        if filled.is_empty() {
            let is_due =
                self.freed == self.written && now.since(self.last_write) >= LONGEST_SILENCE;
            let Some(mut empty) = is_due.then(|| self.idle.pop()).flatten() else {
                return Ok(());
            };
            empty.set_len(0).map_err(stack)?;
            filled.extend([empty]);
        }
        self.last_write = now;
        let (qp, last) = (
            self.link.connection.id().qp(),
            self.written + filled.len() as u64,
        );
        let mut batch = self.link.connection.queues().batch(qp).map_err(stack)?;
        for buffer in filled {
            let (offset, len) = (slot_offset(self.written) as u64, buffer.len() as u32);
            let slot = window.slice(offset, len.into()).ok_or(Error::Protocol)?;
            let request = Request::write(buffer, slot).immediate(len);
            self.written += 1;
            let request = if self.written == last {
                request
            } else {
                request.unsignalled()
            };
            batch.post(request).map_err(stack)?;
        }
        Ok(())
    }
}
