//! One member's share of the fabric's switch: where its frames go, and what comes to it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::Arc;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::net::accept_with;
use zerocopy::FromBytes;

use super::address::{MANAGER_LID, Peer};
use super::directory::Directory;
use super::fork::Uninherited;
use super::stream::{Greeting, Receiver, SOCKET_FLAGS, Sender, Socket, answer_bell};
use crate::LinkLayer;
use crate::wire::{Frame, Lrh, MULTICAST_LIDS, ethernet};

/// What an event is about: the listener, a sender by its LID, or a receiver.
const LISTENER: u64 = u64::MAX;
const FIRST_RECEIVER: u64 = 1 << 32;
const EVENTS_AT_ONCE: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Destination {
    Member(Peer),
    Everyone,
    Manager,
}

impl Destination {
    pub(super) fn of(frame: &Frame) -> Option<Self> {
        match frame.layer {
            LinkLayer::InfiniBand => {
                match Lrh::read_from_prefix(&frame.bytes).ok()?.0.destination() {
                    MANAGER_LID => Some(Self::Manager),
                    lid if MULTICAST_LIDS.contains(&lid) => Some(Self::Everyone),
                    lid => Peer::from_lid(lid).map(Self::Member),
                }
            }
            LinkLayer::Ethernet => {
                let mac = ethernet::split(&frame.bytes)?.0.destination;
                Some(Peer::from_mac(mac).map_or(Self::Everyone, Self::Member))
            }
        }
    }
}

pub(super) struct Switch {
    pub(super) events: Arc<OwnedFd>,
    pub(super) greeting: Greeting,
    directory: Arc<Directory>,
    listener: Uninherited<UnixListener>,
    senders: BTreeMap<Peer, Sender>,
    receivers: BTreeMap<u64, Receiver>,
    /// The other members, if the folder has been read since the last flush.
    others: Option<Vec<Peer>>,
    /// The kinds of trouble that have been reported.
    troubles: Vec<ErrorKind>,
}

impl Switch {
    pub(super) fn new(
        directory: Arc<Directory>,
        listener: Uninherited<UnixListener>,
        greeting: Greeting,
    ) -> io::Result<Self> {
        let events = epoll::create(CreateFlags::CLOEXEC)?;
        listener.set_nonblocking(true)?;
        // By edge, or a process that is out of descriptors would be woken without end.
        let flags = EventFlags::IN | EventFlags::ET;
        epoll::add(&events, &*listener, EventData::new_u64(LISTENER), flags)?;
        Ok(Self {
            events: Arc::new(events),
            greeting,
            directory,
            listener,
            senders: BTreeMap::new(),
            receivers: BTreeMap::new(),
            others: None,
            troubles: Vec::new(),
        })
    }

    /// Sends a frame to `peer`. As on any fabric, one for a port that is not there is lost.
    pub(super) fn forward(&mut self, peer: Peer, frame: &[u8]) {
        let sender = match self.senders.entry(peer) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let watched =
                    |it: Sender| watch(&self.events, &it.socket, peer.lid().into()).map(|()| it);
                match Sender::connect(&self.directory.socket(peer), &self.greeting)
                    .and_then(watched)
                {
                    Ok(made) => entry.insert(made),
                    Err(error) => return self.complain(error),
                }
            }
        };
        sender.push(frame);
    }

    pub(super) fn flood(&mut self, frame: &[u8]) {
        let others = self.others.take();
        let mut others = others.unwrap_or_else(|| self.directory.members());
        others.retain(|&peer| peer != self.directory.own);
        others.iter().for_each(|&peer| self.forward(peer, frame));
        self.others = Some(others);
    }

    /// Wakes the peers that have frames to read, and says whether the card is to wait for one.
    pub(super) fn flush(&mut self) -> bool {
        self.others = None;
        (self.senders.values_mut()).fold(false, |waits, sender| sender.flush() | waits)
    }

    pub(super) fn a_peer_is_late(&mut self) -> bool {
        self.senders.values_mut().any(Sender::is_late)
    }

    /// Whether frames have arrived, or a full ring has room.
    pub(super) fn has_news(&self) -> bool {
        self.receivers.values().any(Receiver::has_news)
            || self.senders.values().any(Sender::has_news)
    }

    /// Has later news make [`Self::events`] readable, or not.
    pub(super) fn want_bells(&self, wanted: bool) {
        self.receivers.values().for_each(|it| it.want_bell(wanted));
        self.senders.values().for_each(|it| it.want_bell(wanted));
    }

    /// Hands over a batch of frames from each member, each in `frame`.
    pub(super) fn receive(&mut self, frame: &mut Frame, mut take: impl FnMut(&Greeting, &Frame)) {
        self.receivers.retain(|_, receiver| {
            let heard = receiver.read(frame, &mut take).and_then(Peer::from_lid);
            if let Some(sender) = heard.and_then(|peer| self.senders.get_mut(&peer)) {
                sender.note_heard();
            }
            receiver.socket.is_some() || receiver.has_news()
        });
    }

    /// Sees to members that come, ring or go.
    pub(super) fn attend(&mut self) {
        let mut events = [std::mem::MaybeUninit::uninit(); EVENTS_AT_ONCE];
        let at_once = Some(&Timespec::default());
        let Ok((events, _)) = epoll::wait(&self.events, &mut events, at_once) else {
            return;
        };
        for token in events.iter().map(|&epoll::Event { data, .. }| data.u64()) {
            if token == LISTENER {
                let Err(error) = self.accept();
                self.complain(error);
            } else if let Some(receiver) = self.receivers.get_mut(&token) {
                receiver
                    .attend()
                    .unwrap_or_else(|error| self.complain(error));
            } else if let Some(peer) = token.try_into().ok().and_then(Peer::from_lid)
                && (self.senders.get(&peer)).is_some_and(|it| !answer_bell(&it.socket))
            {
                self.senders.remove(&peer);
            }
        }
        (self.receivers).retain(|_, it| it.socket.is_some() || it.has_news());
    }

    /// Accepts until that fails, as it does when nobody else is waiting.
    fn accept(&mut self) -> io::Result<Infallible> {
        loop {
            let socket = Socket::open(|| accept_with(&*self.listener, SOCKET_FLAGS))?;
            let token = (self.receivers.last_key_value()).map_or(FIRST_RECEIVER, |it| it.0 + 1);
            watch(&self.events, &socket, token)?;
            let mut receiver = Receiver::new(socket);
            receiver
                .attend()
                .unwrap_or_else(|error| self.complain(error));
            self.receivers.insert(token, receiver);
        }
    }

    /// Says once why frames are lost, unless a member is only absent or busy. The program itself
    /// will see nothing but a peer that does not answer.
    fn complain(&mut self, error: io::Error) {
        use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound, WouldBlock};
        let kind = error.kind();
        let is_usual = [
            BrokenPipe,
            ConnectionRefused,
            ConnectionReset,
            NotFound,
            WouldBlock,
        ]
        .contains(&kind);
        if !is_usual && !self.troubles.contains(&kind) {
            self.troubles.push(kind);
            super::print(format_args!("cannot talk to another process: {error}"));
        }
    }
}

fn watch(events: &OwnedFd, socket: &Socket, token: u64) -> io::Result<()> {
    Ok(epoll::add(
        events,
        &**socket,
        EventData::new_u64(token),
        EventFlags::IN,
    )?)
}
