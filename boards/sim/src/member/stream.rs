//! Frames from one member to another. They go through a ring, which the sender hands over on a Unix
//! socket with its greeting. After that the socket only wakes either end, and tells of its death.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromZeros, IntoBytes};

use super::fork::Uninherited;
use super::ring::{CAPACITY, End, Ring};
use crate::layout::layout;
use crate::wire::Frame;

pub(super) const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// How much is read from one member before the card answers.
const BATCH_BYTES: usize = 128 << 10;
/// With this much unread the card waits. The rest is for the burst that it is in, and for answers.
const FULL: usize = CAPACITY - (384 << 10);
/// How long a peer that reads nothing holds up the card, like a switch's head-of-queue lifetime.
pub(super) const LONGEST_STALL: Duration = Duration::from_secs(2);
/// A peer that has been silent this long, with frames unread, is waiting for a CPU.
const SILENCE: Duration = Duration::from_millis(1);
/// After this long it counts as dead.
const PATIENCE: Duration = Duration::from_secs(10);

pub(super) type Socket = Uninherited<OwnedFd>;

layout! {
    /// What the sender has done with its frames, so that the receiver does not do it again.
    pub(super) struct Greeting[24] {
        0 => version: u8,
        1 => loses_frames: u8,
        2 => lid: U16,
        /// The device and inode of its capture.
        8 => capture: [U64; 2],
    }
}

impl Greeting {
    pub(super) const VERSION: u8 = 2;
}

fn ring_bell(socket: &Socket, other: &End) {
    if other.take_wish() {
        _ = net::send(&**socket, &[0], SendFlags::NOSIGNAL);
    }
}

/// Silences the bell, and says whether the other end is still there.
pub(super) fn answer_bell(socket: &Socket) -> bool {
    let heard = rustix::io::read(&**socket, &mut [0; 64]);
    matches!(heard, Ok(1..) | Err(Errno::AGAIN | Errno::INTR))
}

pub(super) struct Sender {
    pub(super) socket: Socket,
    ring: Ring,
    /// While the ring is full: how far the peer has read, and since when.
    blocked: Option<(u32, Instant)>,
    heard: Instant,
    /// When frames were first found unread, since the peer was last heard.
    unread: Option<Instant>,
}

impl Sender {
    pub(super) fn connect(path: &Path, greeting: &Greeting) -> io::Result<Self> {
        let open = || net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SOCKET_FLAGS, None);
        let socket = Socket::open(open)?;
        net::connect(&*socket, &SocketAddrUnix::new(path)?)?;
        let memory = Ring::create()?;
        let (ring, handed) = (Ring::map(&memory)?, [memory.as_fd()]);
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut room);
        control.push(SendAncillaryMessage::ScmRights(&handed));
        let greeting = [IoSlice::new(greeting.as_bytes())];
        net::sendmsg(&*socket, &greeting, &mut control, SendFlags::NOSIGNAL)?;
        Ok(Self {
            socket,
            ring,
            blocked: None,
            heard: Instant::now(),
            unread: None,
        })
    }

    pub(super) fn push(&mut self, frame: &[u8]) {
        self.ring.push(frame);
    }

    /// Wakes the peer if it has frames to read, and says whether the card is to wait for it.
    pub(super) fn flush(&mut self) -> bool {
        let (unread, reader) = (self.ring.unread(), self.ring.reader());
        if unread > 0 {
            ring_bell(&self.socket, reader);
        }
        self.blocked = (unread >= FULL).then(|| {
            let stalled = self.blocked.filter(|&(read, _)| read == reader.position());
            stalled.unwrap_or_else(|| (reader.position(), Instant::now()))
        });
        (self.blocked).is_some_and(|(_, since)| since.elapsed() < LONGEST_STALL)
    }

    /// Whether a peer whose ring was full has read some of it.
    pub(super) fn has_news(&self) -> bool {
        let reader = self.ring.reader();
        (self.blocked)
            .is_some_and(|(read, _)| read != reader.position() || self.ring.unread() < FULL)
    }

    pub(super) fn want_bell(&self, wanted: bool) {
        (self.ring.writer()).want_bell(wanted && self.blocked.is_some());
    }

    pub(super) fn note_heard(&mut self) {
        (self.heard, self.unread) = (Instant::now(), None);
    }

    /// Whether the peer has yet to look at frames that a real card would long have answered.
    pub(super) fn is_late(&mut self) -> bool {
        self.unread = (self.ring.unread() > 0).then(|| self.unread.unwrap_or_else(Instant::now));
        self.unread
            .is_some_and(|since| since.elapsed() < PATIENCE && self.heard.elapsed() > SILENCE)
    }
}

pub(super) struct Receiver {
    /// None once the sender has gone. What it has left in the ring still arrives.
    pub(super) socket: Option<Socket>,
    /// None until the greeting has come.
    source: Option<(Greeting, Ring)>,
}

impl Receiver {
    pub(super) fn new(socket: Socket) -> Self {
        Self {
            socket: Some(socket),
            source: None,
        }
    }

    /// Reads the socket, which is readable.
    pub(super) fn attend(&mut self) -> io::Result<()> {
        match (&self.socket, &self.source) {
            (Some(socket), None) => match greeting(socket) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                source => self.source = Some(source.inspect_err(|_| self.socket = None)?),
            },
            _ => _ = self.socket.take_if(|socket| !answer_bell(socket)),
        }
        Ok(())
    }

    pub(super) fn has_news(&self) -> bool {
        (self.source.as_ref()).is_some_and(|(_, ring)| ring.unread() > 0)
    }

    pub(super) fn want_bell(&self, wanted: bool) {
        (self.source.iter()).for_each(|(_, ring)| ring.reader().want_bell(wanted));
    }

    /// Hands over a batch of frames, each in `frame`. Gives the sender's LID if there were any.
    pub(super) fn read(
        &mut self,
        frame: &mut Frame,
        mut take: impl FnMut(&Greeting, &Frame),
    ) -> Option<u16> {
        let (greeting, ring) = self.source.as_mut().filter(|(_, ring)| ring.unread() > 0)?;
        let mut bytes = 0;
        while bytes < BATCH_BYTES && ring.unread() > 0 {
            if ring.pop(&mut frame.bytes).is_none() {
                (self.socket, self.source) = (None, None);
                return None;
            }
            take(greeting, frame);
            bytes += 1 + frame.bytes.len();
        }
        (self.socket.iter()).for_each(|socket| ring_bell(socket, ring.writer()));
        Some(greeting.lid.get())
    }
}

fn greeting(socket: &Socket) -> io::Result<(Greeting, Ring)> {
    let mut greeting = Greeting::new_zeroed();
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut room);
    let into = &mut [IoSliceMut::new(greeting.as_mut_bytes())];
    let received = net::recvmsg(&**socket, into, &mut control, RecvFlags::CMSG_CLOEXEC)?;
    if received.flags.contains(ReturnFlags::CTRUNC) {
        return Err(Errno::MFILE.into());
    } else if received.bytes == 0 {
        return Err(ErrorKind::ConnectionReset.into());
    }
    let memory = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut handed) => handed.next(),
        _ => None,
    });
    let is_known = received.bytes == size_of::<Greeting>() && greeting.version == Greeting::VERSION;
    let stranger = || io::Error::new(ErrorKind::InvalidData, "it is of another release");
    let memory = memory.filter(|_| is_known).ok_or_else(stranger)?;
    Ok((greeting, Ring::map(&memory.into())?))
}
