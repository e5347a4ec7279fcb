//! Frames from one member to another, on a Unix socket: a greeting, then each after its length.
//!
//! These calls go straight to the kernel, so none is a point at which a thread can be cancelled.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, IntoBytes};

use crate::layout::layout;

pub(super) const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// How much is written or read in one call.
pub(super) const BATCH_BYTES: usize = 256 << 10;
/// What is kept for a peer that has stopped reading. Later frames are lost.
const MOST_QUEUED_BYTES: usize = 4 << 20;
/// How long a peer that reads nothing holds up the card, like a switch's head-of-queue lifetime.
pub(super) const LONGEST_STALL: Duration = Duration::from_secs(2);
/// A peer that has been silent this long, with frames unread, is waiting for a CPU.
const SILENCE: Duration = Duration::from_millis(1);
/// After this long it counts as dead.
const PATIENCE: Duration = Duration::from_secs(10);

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
    pub(super) const VERSION: u8 = 1;
}

pub(super) struct Sender {
    pub(super) socket: OwnedFd,
    queue: Vec<u8>,
    /// Since when the socket has taken none of the queue.
    blocked: Option<Instant>,
    heard: Instant,
    /// When frames were first found unread, since the peer was last heard.
    unread: Option<Instant>,
}

impl Sender {
    pub(super) fn connect(path: &Path, greeting: &Greeting) -> Result<Self> {
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SOCKET_FLAGS, None)?;
        net::connect(&socket, &SocketAddrUnix::new(path)?)?;
        net::sockopt::set_socket_send_buffer_size(&socket, 2 * BATCH_BYTES)?;
        Ok(Self {
            socket,
            queue: greeting.as_bytes().into(),
            blocked: None,
            heard: Instant::now(),
            unread: None,
        })
    }

    pub(super) fn queued(&self) -> usize {
        self.queue.len()
    }

    pub(super) fn push(&mut self, frame: &[u8]) {
        if let Ok(len) = u16::try_from(frame.len())
            && self.queue.len() < MOST_QUEUED_BYTES
        {
            self.queue.extend_from_slice(U16::new(len).as_bytes());
            self.queue.extend_from_slice(frame);
        }
    }

    /// Writes what the socket takes. An error means that the peer has gone.
    pub(super) fn flush(&mut self) -> Result<()> {
        let written = match net::send(&self.socket, &self.queue, SendFlags::NOSIGNAL) {
            Err(Errno::AGAIN | Errno::INTR) => 0,
            outcome => outcome?,
        };
        self.queue.drain(..written);
        let since = self.blocked.filter(|_| written == 0);
        self.blocked = (!self.queue.is_empty()).then(|| since.unwrap_or_else(Instant::now));
        Ok(())
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.blocked.is_some()
    }

    /// Whether the card is to wait for this peer.
    pub(super) fn pushes_back(&self) -> bool {
        self.blocked
            .is_some_and(|since| since.elapsed() < LONGEST_STALL)
    }

    pub(super) fn note_heard(&mut self) {
        (self.heard, self.unread) = (Instant::now(), None);
    }

    /// Whether the peer has yet to look at frames that a real card would long have answered.
    pub(super) fn is_late(&mut self) -> bool {
        let mut unread: libc::c_int = 0;
        // SAFETY: the descriptor is open, and this request stores an `int`.
        unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut unread) };
        let is_behind = unread > 0 || !self.queue.is_empty();
        self.unread = is_behind.then(|| self.unread.unwrap_or_else(Instant::now));
        self.unread
            .is_some_and(|since| since.elapsed() < PATIENCE && self.heard.elapsed() > SILENCE)
    }
}

pub(super) struct Receiver {
    pub(super) socket: OwnedFd,
    pub(super) greeting: Option<Greeting>,
    /// The start of a frame whose end is still to come.
    partial: Vec<u8>,
}

impl Receiver {
    pub(super) fn new(socket: OwnedFd) -> Self {
        Self {
            socket,
            greeting: None,
            partial: Vec::new(),
        }
    }

    /// Reads once, and hands over each whole frame. An error ends the stream.
    pub(super) fn read(&mut self, mut take: impl FnMut(&Greeting, &[u8])) -> Result<()> {
        self.partial.reserve(BATCH_BYTES);
        match rustix::io::read(&self.socket, spare_capacity(&mut self.partial)) {
            Ok(0) => return Err(Errno::PIPE),
            Ok(_) | Err(Errno::AGAIN | Errno::INTR) => {}
            Err(error) => return Err(error),
        }
        let mut rest = &self.partial[..];
        let greeting = match (self.greeting, Greeting::read_from_prefix(rest)) {
            (Some(greeting), _) => greeting,
            (None, Ok((greeting, after))) if greeting.version == Greeting::VERSION => {
                rest = after;
                *self.greeting.insert(greeting)
            }
            (None, Ok(_)) => return Err(Errno::PROTO),
            (None, Err(_)) => return Ok(()),
        };
        while let Ok((len, after)) = U16::read_from_prefix(rest)
            && let Some((frame, after)) = after.split_at_checked(len.get().into())
        {
            take(&greeting, frame);
            rest = after;
        }
        self.partial.drain(..self.partial.len() - rest.len());
        Ok(())
    }
}
