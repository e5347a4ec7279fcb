//! The side that answers pings.

use core::fmt;
use core::net::Ipv6Addr;
use core::time::Duration;

use bareverbs::hal::{Instant, Platform};
use bareverbs::{Address, Buffer, Closed, Gid, Incoming, Listener, Node, NodeState, Options};
use zerocopy::FromZeros;

use super::{Advert, DEFAULT_PORT, Error, Link, News, SIZES, stack};
use crate::task::breathe;

/// A client that has been silent for this long is idle.
const IDLE_AFTER: Duration = Duration::from_secs(3);

/// What [`Server::poll`] reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A client on this port has been accepted.
    Accepted(Gid),
    /// The client has gone.
    #[non_exhaustive]
    Finished {
        /// How many pings were answered.
        pings: u64,
        /// What went wrong, unless it simply disconnected.
        error: Option<Error>,
    },
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Accepted(gid) => write!(f, "accepted {gid}"),
            Self::Finished { pings, error: None } => write!(f, "answered {pings} pings"),
            Self::Finished {
                pings,
                error: Some(error),
            } => write!(f, "failed after {pings} pings: {error}"),
        }
    }
}

/// Serves up to `CLIENTS` at once, each with a connection and 64 KiB of DMA memory. A further
/// client waits until one leaves or has been idle for three seconds, and takes its place.
pub struct Server<P: Platform, const CLIENTS: usize = 1> {
    listener: Listener,
    options: Options,
    /// A request that is waiting for a place.
    request: Option<Incoming>,
    sessions: heapless::Vec<Session<P>, CLIENTS>,
}

enum Turn {
    AwaitSource(Buffer),
    Reading,
    AwaitSink(Buffer),
    Writing,
}

struct Session<P: Platform> {
    link: Link<P>,
    turn: Turn,
    pings: u64,
}

impl<P: Platform> Server<P> {
    /// Listens on `address`, for one client at a time.
    pub fn listen(node: &mut Node<P>, address: Address) -> Result<Self, Error> {
        Self::listen_with(node, Options::new(), address)
    }
}

impl<P: Platform, const CLIENTS: usize> Server<P, CLIENTS> {
    /// Listens on `address`, and accepts with the partition and class of service of `options`. The
    /// node needs room for one connection more than `CLIENTS`.
    pub fn listen_with(
        node: &mut Node<P>,
        options: Options,
        address: Address,
    ) -> Result<Self, Error> {
        Ok(Self {
            listener: node.listen(address).map_err(stack)?,
            options,
            request: None,
            sessions: heapless::Vec::new(),
        })
    }

    /// Whether a client is connected.
    pub fn has_client(&self) -> bool {
        !self.sessions.is_empty()
    }

    /// Whether no client is pinging, so that the program may sleep between polls.
    pub fn is_idle(&self, now: Instant) -> bool {
        self.sessions.iter().all(|session| session.is_idle(now))
    }

    /// Does what there is to do. Call it after each [`Node::poll`].
    // Its large temporaries are then off the stack while the node is polled.
    #[inline(never)]
    pub fn poll(&mut self, node: &mut Node<P>) -> Option<Event> {
        for (index, session) in self.sessions.iter_mut().enumerate() {
            if let Err(error) = session.advance(node) {
                return Some(self.finish(index, error));
            }
        }
        let waiting = self.request.take().map(Ok);
        let error = match waiting.or_else(|| node.next_request(self.listener).transpose())? {
            Ok(request) if self.sessions.is_full() => {
                self.request = Some(request);
                return self.displace(node.now());
            }
            Ok(request) => match Session::accept(node, self.options.clone(), &request) {
                Ok(session) => {
                    self.sessions.extend([session]);
                    return Some(Event::Accepted(request.peer_gid()));
                }
                Err(Error::Stack(error)) if error.is_busy() => {
                    self.request = Some(request);
                    return None;
                }
                // A client that gave up while it waited has not been failed.
                Err(Error::Stack(bareverbs::Error::RequestGone)) => return None,
                Err(error) => {
                    // This fails only if the client has given up, which is then the error already.
                    node.reject(&request, &[]).ok();
                    error
                }
            },
            Err(error) => stack(error),
        };
        Some(Event::Finished {
            pings: 0,
            error: Some(error),
        })
    }

    /// Drops the client that has been idle the longest, if any is.
    fn displace(&mut self, now: Instant) -> Option<Event> {
        let sessions = self.sessions.iter().enumerate();
        let (index, _) = sessions
            .filter(|(_, session)| session.is_idle(now))
            .min_by_key(|(_, session)| session.link.heard)?;
        Some(self.finish(index, Error::Displaced))
    }

    fn finish(&mut self, index: usize, error: Error) -> Event {
        let has_left = matches!(
            error,
            Error::Stack(bareverbs::Error::Closed(Closed::ByPeer))
        );
        // `swap_remove` would link a kilobyte of `memmove`.
        let (pings, last) = (self.sessions[index].pings, self.sessions.pop());
        if let Some((place, last)) = self.sessions.get_mut(index).zip(last) {
            *place = last;
        }
        Event::Finished {
            pings,
            error: (!has_left).then_some(error),
        }
    }
}

impl<P: Platform> Session<P> {
    fn is_idle(&self, now: Instant) -> bool {
        now.since(self.link.heard) >= IDLE_AFTER
    }

    fn accept(node: &mut Node<P>, options: Options, request: &Incoming) -> Result<Self, Error> {
        let link = Link::open(node, options)?;
        let buffer = node.buffer(*SIZES.end()).map_err(stack)?;
        node.accept(request, &link.connection, &[]).map_err(stack)?;
        Ok(Self {
            link,
            turn: Turn::AwaitSource(buffer),
            pings: 0,
        })
    }

    fn advance(&mut self, node: &Node<P>) -> Result<(), Error> {
        while let Some(news) = self.link.poll(node)? {
            let connection = &mut self.link.connection;
            self.turn = match (core::mem::replace(&mut self.turn, Turn::Reading), news) {
                (Turn::AwaitSource(buffer), News::Message(source)) => {
                    if source.len > buffer.capacity() as u64 {
                        return Err(Error::Size(source.len as usize));
                    }
                    connection.read(buffer, source).map_err(stack)?;
                    Turn::Reading
                }
                (Turn::Reading, News::Transferred(buffer)) => {
                    self.link.send(&Advert::new_zeroed())?;
                    Turn::AwaitSink(buffer)
                }
                (Turn::AwaitSink(buffer), News::Message(sink)) => {
                    connection.write(buffer, sink).map_err(stack)?;
                    Turn::Writing
                }
                (Turn::Writing, News::Transferred(buffer)) => {
                    self.link.send(&Advert::new_zeroed())?;
                    self.pings += 1;
                    Turn::AwaitSource(buffer)
                }
                _ => return Err(Error::Protocol),
            };
        }
        Ok(())
    }
}

/// Answers pings on every IP address of `node` while `keep_going` says so, and then shuts the node
/// down. That is asked after each poll, and told of any event.
pub async fn serve<P: Platform>(
    node: &mut Node<P>,
    mut keep_going: impl FnMut(&Node<P>, Option<Event>) -> bool,
) -> Result<(), Error> {
    let mut server = Server::listen(
        node,
        Address::ip((Ipv6Addr::UNSPECIFIED, DEFAULT_PORT).into()),
    )?;
    let mut serving = true;
    loop {
        let next = node.poll(node.now());
        let event = server.poll(node);
        match node.state() {
            NodeState::Failed(error) => return Err(stack(error)),
            NodeState::Stopped => return Ok(()),
            _ if serving && !keep_going(node, event) => {
                serving = false;
                node.begin_shutdown();
            }
            _ => breathe(node, next).await.map_err(stack)?,
        }
    }
}
