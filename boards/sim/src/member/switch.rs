//! One member's share of the fabric's switch: where its frames go, and what comes to it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::sync::Arc;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use zerocopy::FromBytes;

use super::address::{MANAGER_LID, Peer};
use super::directory::Directory;
use super::stream::{BATCH_BYTES, Greeting, Receiver, SOCKET_FLAGS, Sender};
use crate::LinkLayer;
use crate::wire::{Frame, Lrh, MULTICAST_LIDS, ethernet};

/// What an event is about: the listener, a receiver by its descriptor, or a sender by its LID.
const LISTENER: u64 = u64::MAX;
const RECEIVER: u64 = 1 << 32;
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
    listener: UnixListener,
    senders: BTreeMap<Peer, Sender>,
    receivers: BTreeMap<u64, Receiver>,
    /// The other members, if the folder has been read since the last flush.
    others: Option<Vec<Peer>>,
}

impl Switch {
    pub(super) fn new(
        directory: Arc<Directory>,
        listener: UnixListener,
        greeting: Greeting,
    ) -> io::Result<Self> {
        let events = epoll::create(CreateFlags::CLOEXEC)?;
        listener.set_nonblocking(true)?;
        // By edge, or a process that is out of descriptors would be woken without end.
        let flags = EventFlags::IN | EventFlags::ET;
        epoll::add(&events, &listener, EventData::new_u64(LISTENER), flags)?;
        Ok(Self {
            events: Arc::new(events),
            greeting,
            directory,
            listener,
            senders: BTreeMap::new(),
            receivers: BTreeMap::new(),
            others: None,
        })
    }

    /// Queues a frame for `peer`. As on any fabric, one for a port that is not there is lost.
    pub(super) fn forward(&mut self, peer: Peer, frame: &[u8]) {
        let sender = match self.senders.entry(peer) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let token = EventData::new_u64(peer.lid().into());
                let made = Sender::connect(&self.directory.socket(peer), &self.greeting);
                let watch =
                    |it: &Sender| epoll::add(&self.events, &it.socket, token, EventFlags::HUP);
                match made.ok().filter(|sender| watch(sender).is_ok()) {
                    Some(sender) => entry.insert(sender),
                    None => return,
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

    pub(super) fn has_a_batch(&self) -> bool {
        (self.senders.values()).any(|it| it.queued() >= BATCH_BYTES / 2 && !it.is_blocked())
    }

    /// Writes what the peers' sockets take, and says whether the card is to wait for one of them.
    pub(super) fn flush(&mut self) -> bool {
        self.others = None;
        self.senders.retain(|peer, sender| {
            let was_blocked = sender.is_blocked();
            if sender.queued() > 0 && sender.flush().is_err() {
                _ = epoll::delete(&self.events, &sender.socket);
                return false;
            }
            if sender.is_blocked() != was_blocked {
                let token = EventData::new_u64(peer.lid().into());
                let wanted = if was_blocked {
                    EventFlags::HUP
                } else {
                    EventFlags::OUT
                };
                _ = epoll::modify(&self.events, &sender.socket, token, wanted);
            }
            true
        });
        self.senders.values().any(Sender::pushes_back)
    }

    pub(super) fn a_peer_is_late(&mut self) -> bool {
        self.senders.values_mut().any(Sender::is_late)
    }

    /// Hands over frames that have arrived, a bounded number of them.
    pub(super) fn receive(&mut self, mut take: impl FnMut(&Greeting, &[u8])) {
        let mut events = [std::mem::MaybeUninit::uninit(); EVENTS_AT_ONCE];
        let at_once = Some(&Timespec::default());
        let Ok((events, _)) = epoll::wait(&self.events, &mut events, at_once) else {
            return;
        };
        for &mut epoll::Event { flags, data, .. } in events {
            match data.u64() {
                LISTENER => self.accept(),
                token if token & RECEIVER != 0 => self.read(token, &mut take),
                lid if flags.intersects(EventFlags::HUP | EventFlags::ERR) => {
                    let gone = Peer::from_lid(lid as u16).and_then(|it| self.senders.remove(&it));
                    _ = gone.map(|sender| epoll::delete(&self.events, &sender.socket));
                }
                // There is room for the next flush.
                _ => {}
            }
        }
    }

    fn accept(&mut self) {
        while let Ok(socket) = rustix::net::accept_with(&self.listener, SOCKET_FLAGS) {
            let token = RECEIVER | socket.as_raw_fd() as u64;
            if epoll::add(
                &self.events,
                &socket,
                EventData::new_u64(token),
                EventFlags::IN,
            )
            .is_ok()
            {
                self.receivers.insert(token, Receiver::new(socket));
            }
        }
    }

    fn read(&mut self, token: u64, take: impl FnMut(&Greeting, &[u8])) {
        let Some(receiver) = self.receivers.get_mut(&token) else {
            return;
        };
        if receiver.read(take).is_err() {
            // Closing would not end the watch while a forked child has the socket too.
            _ = epoll::delete(&self.events, &receiver.socket);
            self.receivers.remove(&token);
        } else if let Some(peer) = receiver
            .greeting
            .and_then(|it| Peer::from_lid(it.lid.get()))
            && let Some(sender) = self.senders.get_mut(&peer)
        {
            sender.note_heard();
        }
    }
}
