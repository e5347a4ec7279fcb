//! The side that stores the file.

use bareverbs::driver::Pending;
use bareverbs::hal::Platform;
use bareverbs::{Access, Buffer, Completion, Exposed, Incoming, Node, Options};
use core::task::Poll;
use zerocopy::IntoBytes;

use super::format::{Message, SLOT_BYTES, Verdict, WINDOW_BYTES, Welcome, slot_offset};
use super::link::{Link, RECEIVES, unless_closing};
use super::{Cause, Error, Name, Offer, Store, Summary, Tally, finished, stack};

enum Phase<E> {
    AwaitingOffer,
    Storing,
    Flushing(Summary),
    /// From here on the outcome is the store's, whatever becomes of the connection.
    Committing(Summary),
    /// The verdict is on its way.
    Closing(Result<Summary, Error<E>>),
}

/// Takes one file from a [`Sender`](super::Sender). Dropping it disconnects.
pub struct Receiver<P: Platform, S: Store> {
    link: Link<P>,
    store: S,
    phase: Phase<S::Error>,
    offer: Option<Offer>,
    /// Writes and messages that wait for the store. Each holds one of the receives.
    arrived: heapless::Deque<Completion, RECEIVES>,
    /// Our messages that the sender's card has yet to acknowledge.
    unacknowledged: usize,
    window: Exposed<P>,
    exposing: Option<Pending<()>>,
    /// The peer can change the window at any time, so a chunk is copied out before it is checked.
    chunk: Buffer,
    stored: u64,
    tally: Tally,
}

impl<P: Platform, S: Store> Receiver<P, S> {
    /// Starts to accept `request`.
    pub fn accept(
        node: &mut Node<P>,
        options: Options,
        request: &Incoming,
        store: S,
    ) -> Result<Self, Error<S::Error>> {
        let link = Link::open(node, options.access(Access::REMOTE_WRITE))?;
        let (window, chunk) = (node.buffer(WINDOW_BYTES)?, node.buffer(SLOT_BYTES)?);
        let exposing = node
            .device_mut()
            .expose(link.connection.pd(), window, Access::REMOTE_WRITE);
        // Commands run in order, so the key is good before the reply that carries it leaves.
        let (exposing, window) = exposing.map_err(stack)?.into_parts().map_err(stack)?;
        node.accept(
            request,
            &link.connection,
            Welcome::new(window.remote()).as_bytes(),
        )?;
        let (phase, exposing) = (Phase::AwaitingOffer, Some(exposing));
        Ok(Self {
            link,
            store,
            phase,
            offer: None,
            arrived: heapless::Deque::new(),
            unacknowledged: 0,
            window,
            exposing,
            chunk,
            stored: 0,
            tally: Tally::default(),
        })
    }

    /// The bytes stored so far.
    pub fn bytes(&self) -> u64 {
        self.tally.bytes
    }

    /// The store.
    pub fn store(&self) -> &S {
        &self.store
    }

    /// What the sender has offered, if it has yet.
    pub fn offer(&self) -> Option<&Offer> {
        self.offer.as_ref()
    }

    /// Whether it is too late to call the copy off: to stop polling now could leave the file stored
    /// and the sender unaware.
    pub fn is_committing(&self) -> bool {
        matches!(self.phase, Phase::Committing(_) | Phase::Closing(Ok(_)))
    }

    /// Calls the copy off, and tells the sender why if it can.
    pub fn refuse(mut self, cause: Cause) {
        self.say(Message::Verdict(Verdict::CannotStore(cause))).ok();
    }

    /// Does what there is to do; call it after each [`Node::poll`]. Gives the summary once the file
    /// is verified and stored, and the sender has been told or has gone.
    pub fn poll(&mut self, node: &mut Node<P>) -> Result<Option<Summary>, Error<S::Error>> {
        let heard = self.listen(node);
        let outcome = match self.phase {
            Phase::Closing(_) => None,
            Phase::Committing(summary) => finished(self.store.commit())
                .map(|done| done.map(|()| summary))
                .transpose(),
            _ => {
                heard?;
                return self
                    .advance(node)
                    .or_else(|error| self.conclude(Err(error)))
                    .map(|()| None);
            }
        };
        if let Some(outcome) = outcome {
            self.conclude(outcome)?;
        }
        match core::mem::replace(&mut self.phase, Phase::AwaitingOffer) {
            Phase::Closing(outcome) if heard.is_err() || self.unacknowledged == 0 => {
                outcome.map(Some)
            }
            phase => {
                self.phase = phase;
                Ok(None)
            }
        }
    }

    fn listen(&mut self, node: &mut Node<P>) -> Result<(), Error<S::Error>> {
        if let Some(pending) = &mut self.exposing
            && let Poll::Ready(outcome) = node.device_mut().check(pending)
        {
            self.exposing = None;
            outcome.map_err(stack)?;
        }
        for completion in self.link.poll(node)? {
            if completion.is_receive() {
                self.arrived
                    .push_back(completion)
                    .map_err(|_| Error::Protocol)?;
            } else {
                self.unacknowledged -= 1;
            }
        }
        Ok(())
    }

    fn advance(&mut self, node: &Node<P>) -> Result<(), Error<S::Error>> {
        let stored = self.stored;
        while !matches!(self.phase, Phase::Flushing(_))
            && finished(self.store.ready())?.is_some()
            && let Some(completion) = self.arrived.pop_front()
        {
            self.digest(&completion)?;
            if let Some(buffer) = completion.into_buffer() {
                unless_closing(self.link.connection.receive(buffer).map_err(stack))?;
            }
        }
        if self.stored != stored {
            unless_closing(self.say(Message::Freed {
                chunks: self.stored,
            }))?;
        }
        // A sender that has gone has reported a failure, so its file is not kept.
        if let Phase::Flushing(summary) = self.phase
            && finished(self.store.flush())?.is_some()
            && self.link.is_up(node)
        {
            self.phase = Phase::Committing(summary);
        }
        Ok(())
    }

    /// Acts on one write or message.
    fn digest(&mut self, completion: &Completion) -> Result<(), Error<S::Error>> {
        let message = completion
            .buffer()
            .and_then(|buffer| Message::parse(buffer));
        match (&self.phase, completion.immediate(), message) {
            (Phase::AwaitingOffer, None, Some((Message::Offer { size, mode }, name))) => {
                let name = Name::new(name).map_err(Error::Name)?;
                let offer = self.offer.insert(Offer { name, size, mode });
                self.store.begin(offer).map_err(Error::File)?;
                self.phase = Phase::Storing;
            }
            (Phase::Storing, Some(len), _) if completion.is_write() => {
                let chunk = self.chunk.get_mut(..len as usize).ok_or(Error::Protocol)?;
                self.window
                    .read(slot_offset(self.stored), chunk)
                    .map_err(stack)?;
                self.store.write(chunk).map_err(Error::File)?;
                self.tally.add(chunk);
                self.stored += 1;
            }
            (Phase::Storing, None, Some((Message::End(sent), []))) => {
                if sent != self.tally.summary() {
                    return Err(Error::Differs);
                }
                self.phase = Phase::Flushing(sent);
            }
            _ => return Err(Error::Protocol),
        }
        Ok(())
    }

    /// Sends the verdict, or gives back an error that has none.
    fn conclude(
        &mut self,
        outcome: Result<Summary, Error<S::Error>>,
    ) -> Result<(), Error<S::Error>> {
        let verdict = match outcome {
            Ok(_) => Verdict::Stored,
            Err(Error::Differs) => Verdict::Differs,
            Err(Error::File(ref error)) => Verdict::CannotStore(S::cause(error)),
            Err(Error::Name(_)) => Verdict::BadName,
            Err(error) => return Err(error),
        };
        self.phase = Phase::Closing(outcome);
        // The outcome stands even if the sender cannot be told.
        self.say(Message::Verdict(verdict)).ok();
        Ok(())
    }

    fn say(&mut self, message: Message) -> Result<(), Error<S::Error>> {
        self.link.say(message)?;
        self.unacknowledged += 1;
        Ok(())
    }
}
