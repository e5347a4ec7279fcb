//! Messages and bytes over a reliable connection, paced by credits.

mod credits;
mod format;
mod options;
mod sleep;
mod stream;

use core::cell::Cell;
use core::fmt;
use core::time::Duration;

use bareverbs_hal::{Fifo, Platform, Shared};
use bareverbs_mlx4::queue::{Completion, Failure, Payload, PostError, Request, Safe};
use bareverbs_mlx4::{Access, Buffer, Refused, RemoteKey, RemoteSlice};
use zerocopy::{FromBytes, IntoBytes};

use crate::list::List;
use crate::node::Handshake;
use crate::{
    Address, ChannelError, Connection, ConnectionId, DeviceError, Error, Incoming, Node, Pd, Stage,
    Transport,
};
use credits::{Credits, SPARE_RECEIVES};
use format::{Greeting, Header, Kind, Offer};
pub use options::ChannelOptions;

/// Messages up to this size are copied into the send queue.
const INLINE: usize = 44;
/// The IDs of requests that are not messages.
const FETCH: u64 = 1;
const CREDIT: u64 = 2;

/// What [`Channel::receive`] found.
#[derive(Debug)]
#[non_exhaustive]
pub enum Received<'a> {
    /// A message, where the card put it.
    Message(&'a [u8]),
    /// A large message of this many bytes waits in the peer's memory. It stays next in line until
    /// it is [fetched](Channel::fetch) or [skipped](Channel::skip).
    Offer(usize),
    /// The large message that was fetched.
    Fetched(Buffer),
    /// The peer has [finished](Channel::finish).
    End,
}

/// How far the first of the unread frames has come.
enum Head {
    /// This many of its bytes have been read as a stream.
    Unread(usize),
    /// It is done with, as soon as the program's borrow of it ends.
    Spent,
    Fetching,
    Fetched(Buffer),
}

/// Reliable, ordered messages in both directions, or a [byte stream](Self::stream).
///
/// Nothing is sent unless the peer has room for it, so a slow reader slows its sender down without
/// stalling the card. A send that cannot go yet fails with an error that [is busy](Error::is_busy).
/// A large message is read straight from the sender's memory into the receiver's.
pub struct Channel<P: Platform> {
    connection: Connection<P>,
    greeting: Greeting,
    /// Whether it has been told to connect or to accept.
    has_begun: Cell<bool>,
    handshake: Shared<Handshake>,
    grants_reads: bool,
    /// The longest message that both sides have room for; zero until the connection is up.
    message_size: usize,
    credits: Credits,
    spare: List<Buffer>,
    sending: usize,
    unread: Fifo<(Kind, Buffer)>,
    head: Head,
    /// The first error. After one of the peer's own, nothing more is taken in.
    broken: Option<Error>,
    is_deaf: bool,
    /// The card has flushed a request. The node knows the cause, or will.
    was_flushed: bool,
    /// Something has come in or been handed out since it was last armed.
    has_moved: bool,
}

impl<P: Platform> Channel<P> {
    /// Makes a channel, with its receives posted.
    pub fn open(node: &mut Node<P>, options: &ChannelOptions) -> Result<Self, Error> {
        if options.connection.terms.offer.transport != Transport::Rc {
            return Err(DeviceError::Invalid("a channel needs a reliable connection").into());
        }
        let (window, size) = (usize::from(options.window), options.slot_size()?);
        let receives = window + SPARE_RECEIVES;
        let depths = options.connection.clone().send_depth(receives as u32 + 1);
        let mut connection = node.open(&depths.receive_depth(receives as u32))?;
        let memory = node.buffer(size.saturating_mul(receives + window))?;
        let mut slots = memory.into_chunks(size)?;
        for slot in slots.by_ref().take(receives) {
            connection.receive(slot)?;
        }
        let handshake = node.share_handshake(connection.id(), connection.queues().waker())?;
        let tables = node.device_mut().table_memory();
        let mut spare = List::new(tables, window)?;
        slots.for_each(|slot| _ = spare.push(slot));
        Ok(Self {
            connection,
            greeting: Greeting::new(options.window, size as u32),
            has_begun: Cell::new(false),
            handshake,
            grants_reads: options.connection.access.contains(Access::REMOTE_READ),
            message_size: 0,
            credits: Credits::new(options.window),
            spare,
            sending: 0,
            unread: Fifo::new(tables, window)?,
            head: Head::Unread(0),
            broken: None,
            is_deaf: false,
            was_flushed: false,
            has_moved: false,
        })
    }

    /// Starts to connect to a peer that accepts with a channel.
    pub fn connect(&self, node: &mut Node<P>, to: Address) -> Result<(), Error> {
        node.connect(self, to, self.greeting.as_bytes())?;
        self.has_begun.set(true);
        Ok(())
    }

    /// Starts to accept `request`, or rejects it if it is not for a channel that this one can serve.
    pub fn accept(&self, node: &mut Node<P>, request: &Incoming) -> Result<(), Error> {
        if let Err(error) = Greeting::parse(request.private_data()) {
            node.reject(request, self.greeting.as_bytes())?;
            return Err(error.into());
        }
        node.accept(request, self, self.greeting.as_bytes())?;
        self.has_begun.set(true);
        Ok(())
    }

    /// Whether the connection has come up. The error says why it never will.
    pub fn is_ready(&mut self, node: &Node<P>) -> Result<bool, Error> {
        let id = self.connection.id();
        if self.message_size == 0
            && node.connected(id)?.is_some()
            && node.private_data(id, Stage::Opening).is_empty()
        {
            // It went with the card.
            node.ensure_open(id)?;
        }
        Ok(self.take_greeting()?)
    }

    /// The longest message that [`send`](Self::send) takes; zero until the connection is up.
    pub fn max_message(&self) -> usize {
        let peer = self.peer_greeting().ok().flatten();
        peer.map_or(0, |peer| {
            peer.message_size().min(self.greeting.message_size())
        })
    }

    /// The domain in which to publish or expose a large message.
    pub fn pd(&self) -> &Pd {
        self.connection.pd()
    }

    /// Sends a copy of `message`.
    #[inline]
    pub fn send(&mut self, message: &[u8]) -> Result<(), Error> {
        // What has arrived can only give it room, or explain a refusal.
        self.post_message(message).or_else(|_| {
            self.take_in()?;
            self.post_message(message)
        })
    }

    fn post_message(&mut self, message: &[u8]) -> Result<(), Error> {
        self.repost_spent();
        if (1..message.len()).contains(&self.message_size) {
            return Err(PostError::MessageTooLong {
                limit: self.message_size as u32,
            }
            .into());
        }
        let header = self.header(Kind::Data)?;
        if message.len() <= INLINE {
            return Ok(self.post(header, message)?);
        }
        let mut buffer = self.spare.pop().ok_or(PostError::Full)?;
        buffer.set(message)?;
        self.post(header, buffer).map_err(|refused| {
            self.spare.push(refused.value);
            refused.error.into()
        })
    }

    /// Sends a large message with no copy: the peer reads `message`, which must stay readable in
    /// the channel's [domain](Self::pd) while it counts among the [open offers](Self::open_offers).
    pub fn offer(&mut self, message: RemoteSlice) -> Result<(), Error> {
        const LONGEST: u32 = 1 << 30;
        if message.len > LONGEST.into() {
            return Err(PostError::MessageTooLong { limit: LONGEST }.into());
        }
        let offer = Offer {
            address: message.address.into(),
            key: message.key.get().into(),
            length: (message.len as u32).into(),
        };
        if !self.grants_reads || self.take_greeting()? && !self.handshake.serves_reads() {
            return Err(ChannelError::NoReads.into());
        }
        let header = self.permit(Kind::Offer)?;
        Ok(self.post(header, offer.as_bytes())?)
    }

    /// Large messages that the peer is not known to be done with: the last none, one or two.
    pub fn open_offers(&self) -> usize {
        self.credits.open_offers()
    }

    /// Tells the peer that no more will be sent. Receiving goes on. Like a message, this needs room
    /// at the peer, and once it is accepted a drop or a disconnection still delivers it.
    pub fn finish(&mut self) -> Result<(), Error> {
        let header = self.permit(Kind::End)?;
        Ok(self.post(header, ())?)
    }

    /// Whether all that was sent has arrived, and the peer is done with every offer.
    pub fn is_flushed(&mut self) -> Result<bool, Error> {
        let polled = self.poll();
        if self.sending == 0 && self.open_offers() == 0 {
            return Ok(true);
        }
        polled.map(|()| false)
    }

    /// The next thing that the peer has sent. What arrived before an error comes before it.
    pub fn receive(&mut self) -> Result<Option<Received<'_>>, Error> {
        if !self.is_readable()? {
            return Ok(None);
        }
        let (&Head::Unread(offset), Some((Kind::Data, _))) = (&self.head, self.unread.front())
        else {
            return Ok(Some(self.receive_other()));
        };
        self.head = Head::Spent;
        self.note_reading();
        let message = self.unread.front();
        Ok(message.map(|(_, message)| Received::Message(&message[offset..])))
    }

    /// What is next in line, which is no plain message. An offer and the end stay there, however
    /// often they are seen.
    #[cold]
    fn receive_other(&mut self) -> Received<'static> {
        if let Some(offer) = self.next_offer() {
            return Received::Offer(offer.len as usize);
        }
        match core::mem::replace(&mut self.head, Head::Unread(0)) {
            Head::Fetched(message) => {
                self.note_reading();
                self.consume();
                Received::Fetched(message)
            }
            _ => Received::End,
        }
    }

    /// Starts to read the large message that is next in line into `buffer`.
    pub fn fetch(&mut self, buffer: Buffer) -> Result<(), Refused<Buffer, Error>> {
        let Some(offer) = self.next_offer() else {
            return Err(Refused {
                error: ChannelError::NoOffer.into(),
                value: buffer,
            });
        };
        let posted = self.connection.post(Request::read(buffer, offer).id(FETCH));
        posted.map_err(|refused| Refused {
            error: refused.error.into(),
            value: refused.value,
        })?;
        self.head = Head::Fetching;
        Ok(())
    }

    /// Passes over the large message that is next in line.
    pub fn skip(&mut self) -> Result<(), Error> {
        self.next_offer().ok_or(ChannelError::NoOffer)?;
        self.note_reading();
        self.consume();
        Ok(())
    }

    /// Takes in what has arrived and returns credits. Every other call does so too, but for a
    /// [`send`](Self::send) that has room.
    ///
    /// The error of a connection that has ended is why it did, once the node has been polled.
    pub fn poll(&mut self) -> Result<(), Error> {
        self.take_in()?;
        self.broken.map_or(Ok(()), Err)
    }

    /// Polls, and leaves any error but a bad greeting in `broken`.
    #[inline]
    fn take_in(&mut self) -> Result<(), ChannelError> {
        self.repost_spent();
        if self.message_size == 0 {
            self.take_greeting()?;
        }
        self.take_completions();
        if self.was_flushed && self.handshake.has_ended() {
            let cause = self.handshake.ending().map(Error::Closed);
            (self.broken).get_or_insert(cause.unwrap_or(Failure::Flushed.into()));
        }
        self.return_credits();
        Ok(())
    }

    #[inline]
    fn take_completions(&mut self) {
        if self.is_deaf {
            return;
        }
        // However fast the peer sends credit frames, this ends.
        for _ in 0..2 * (self.spare.capacity() + SPARE_RECEIVES) + 1 {
            let Some(completion) = self.connection.poll() else {
                break;
            };
            self.has_moved = true;
            // Messages can lie behind a failed send.
            match completion.status() {
                Ok(()) => {
                    if let Err(error) = self.complete(completion) {
                        self.is_deaf = true;
                        self.broken.get_or_insert(error.into());
                        return;
                    }
                }
                Err(Failure::Flushed) => self.was_flushed = true,
                Err(failure) => _ = self.broken.get_or_insert(failure.into()),
            }
        }
    }

    /// Polls `node` until `action` is neither busy nor without a value.
    ///
    /// ```no_run
    /// # use bareverbs::{*, hal::Platform};
    /// # fn example<P: Platform>(node: &mut Node<P>, channel: &mut Channel<P>) -> Result<(), Error> {
    /// # let timeout = core::time::Duration::from_secs(1);
    /// channel.wait(node, timeout, |channel| channel.send(b"hello").map(Some))?;
    /// # Ok(()) }
    /// ```
    pub fn wait<T>(
        &mut self,
        node: &mut Node<P>,
        timeout: Duration,
        mut action: impl FnMut(&mut Self) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        node.wait_for(timeout, "the channel", |node| {
            self.attempt(node, &mut action)
        })
    }

    /// Polls `node` until there is something to [`receive`](Self::receive).
    pub fn wait_receive(
        &mut self,
        node: &mut Node<P>,
        timeout: Duration,
    ) -> Result<Received<'_>, Error> {
        self.wait(node, timeout, Self::readable)?;
        Ok(self.receive()?.unwrap_or(Received::End))
    }

    pub(crate) fn queues(&mut self) -> &mut crate::QueueSet<P> {
        self.connection.queues()
    }

    pub(crate) fn readable(&mut self) -> Result<Option<()>, Error> {
        Ok(self.is_readable()?.then_some(()))
    }

    /// One try at `action`, with a flush turned into its cause.
    pub(crate) fn attempt<T>(
        &mut self,
        node: &Node<P>,
        action: impl FnOnce(&mut Self) -> Result<Option<T>, Error>,
    ) -> Result<Option<T>, Error> {
        match self.is_ready(node) {
            Ok(true) => {}
            Ok(false) if self.has_begun.get() => return Ok(None),
            Ok(false) => return Err(PostError::NotReady.into()),
            // The peer's messages can overtake a confirmation that never comes.
            Err(_) if self.is_readable() == Ok(true) => {}
            Err(error) => return Err(error),
        }
        match action(self) {
            Err(error) if error.is_busy() => Ok(None),
            Err(error) if error.is_aftermath() => {
                node.ensure_open(self.connection.id()).map(|()| None)
            }
            Err(Error::Closed(_)) if self.handshake.has_ended() => {
                node.ensure_open(self.connection.id()).map(|()| None)
            }
            outcome => outcome,
        }
    }

    fn peer_greeting(&self) -> Result<Option<Greeting>, ChannelError> {
        let greeting = self.handshake.greeting();
        greeting.map(|bytes| Greeting::parse(&bytes)).transpose()
    }

    /// Opens the peer's window once the connection is up, and says whether it is.
    fn take_greeting(&mut self) -> Result<bool, ChannelError> {
        if self.message_size == 0
            && let Some(peer) = self.peer_greeting()?
        {
            self.credits.open(peer.window());
            self.message_size = self.max_message();
        }
        Ok(self.message_size > 0)
    }

    #[inline]
    fn is_readable(&mut self) -> Result<bool, Error> {
        let polled = self.take_in();
        if !self.unread.is_empty() && !matches!(self.head, Head::Fetching) {
            return Ok(true);
        }
        polled?;
        self.broken.map_or(Ok(false), Err)
    }

    fn next_offer(&self) -> Option<RemoteSlice> {
        let (Head::Unread(_), (Kind::Offer, frame)) = (&self.head, self.unread.front()?) else {
            return None;
        };
        let offer = Offer::read_from_bytes(frame).ok()?;
        Some(RemoteSlice {
            address: offer.address.get(),
            len: offer.length.get().into(),
            key: RemoteKey::new(offer.key.get()),
        })
    }

    fn permit(&mut self, kind: Kind) -> Result<Header, Error> {
        self.take_in()?;
        self.header(kind)
    }

    /// The header for a frame of `kind`, or why none may go.
    #[inline]
    fn header(&self, kind: Kind) -> Result<Header, Error> {
        if let Some(error) = &self.broken {
            return Err(*error);
        }
        if self.credits.end_sent() {
            return Err(ChannelError::Finished.into());
        }
        if let Some(reason) = self.handshake.ending() {
            return Err(reason.into());
        }
        if !self.has_begun.get() {
            return Err(PostError::NotReady.into());
        }
        // After a flush it is busy until the node has the cause.
        let header = self.credits.header(kind).filter(|_| !self.was_flushed);
        Ok(header.ok_or(PostError::Full)?)
    }

    #[inline]
    fn post<D: Payload + Safe>(
        &mut self,
        header: Header,
        payload: D,
    ) -> Result<(), Refused<D, PostError>> {
        // Credits are not worth waiting for before a disconnection.
        let counts = header.kind != Kind::Credit;
        let request = Request::send(payload).immediate(header.immediate());
        self.connection
            .post(request.id(if counts { 0 } else { CREDIT }))?;
        self.credits.sent(header);
        self.sending += usize::from(counts);
        Ok(())
    }

    #[inline]
    fn return_credits(&mut self) {
        if let Some(header) = self.credits.header(Kind::Credit) {
            self.post_credits(header);
        }
    }

    #[cold]
    fn post_credits(&mut self, header: Header) {
        // If the queue is full they go with the next poll; if it is closed nobody wants them.
        let _ = self.post(header, ());
    }

    fn consume(&mut self) {
        self.repost();
        self.return_credits();
    }

    #[inline]
    fn repost_spent(&mut self) {
        if matches!(self.head, Head::Spent) {
            self.repost();
        }
    }

    /// Offers the first unread frame's buffer for another.
    #[inline(always)] // For `round_trip_channel`.
    fn repost(&mut self) {
        self.head = Head::Unread(0);
        if let Some((kind, buffer)) = self.unread.pop()
            && self.connection.receive(buffer).is_ok()
        {
            self.credits.consumed(kind);
        }
    }

    #[inline]
    fn complete(&mut self, completion: Completion) -> Result<(), ChannelError> {
        let (id, is_receive, immediate) = (
            completion.id(),
            completion.is_receive(),
            completion.immediate(),
        );
        let is_write = completion.is_write();
        match (completion.into_buffer(), id) {
            (Some(frame), _) if is_receive => {
                let header = Header::parse(
                    immediate
                        .filter(|_| !is_write)
                        .ok_or(ChannelError::BadFrame)?,
                )?;
                if header.kind == Kind::Offer && frame.len() != size_of::<Offer>() {
                    return Err(ChannelError::BadFrame);
                }
                self.credits.received(header)?;
                match header.kind {
                    // If the connection has closed, a flush will say so after the last message.
                    Kind::Credit => drop(self.connection.receive(frame)),
                    kind => self.unread.push((kind, frame)),
                }
            }
            (Some(message), FETCH) => self.head = Head::Fetched(message),
            (_, CREDIT) => {}
            (buffer, _) => {
                self.sending -= 1;
                buffer.map(|buffer| self.spare.push(buffer));
            }
        }
        Ok(())
    }
}

impl<P: Platform> From<&Channel<P>> for ConnectionId {
    fn from(channel: &Channel<P>) -> Self {
        channel.connection.id()
    }
}

impl<P: Platform> fmt::Debug for Channel<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Channel").field(&self.connection).finish()
    }
}
