//! How a disk is opened.

use core::fmt;
use core::time::Duration;

use bareverbs::driver::Guid;

use crate::info::Uuid;
use crate::{Error, Name, Protocol, nvme};

/// How a [`Disk`](crate::Disk) or a [`Listing`](crate::Listing) connects, and how long it waits.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) connection: bareverbs::Options,
    pub(crate) depth: u32,
    pub(crate) timeout: Duration,
    pub(crate) reconnect_time: Duration,
    pub(crate) write_back: bool,
    pub(crate) staging: usize,
    host_name: Option<Name>,
    pub(crate) chap: Option<Chap>,
}

impl Options {
    /// The greatest [`depth`](Self::depth).
    pub const MAX_DEPTH: u32 = 64;

    /// The defaults.
    pub fn new() -> Self {
        Self {
            connection: bareverbs::Options::new(),
            depth: 32,
            timeout: Duration::from_secs(30),
            reconnect_time: Duration::from_secs(60),
            write_back: false,
            staging: 1 << 20,
            host_name: None,
            chap: None,
        }
    }

    /// The port, partition, class of service and timeouts of the connections. Their sizes, rights
    /// and domain are the disk's own.
    pub fn connection(self, connection: bareverbs::Options) -> Self {
        Self { connection, ..self }
    }

    /// The requests that can be submitted, and the commands that can be in flight; 32 unless set.
    /// The card needs one [memory key](bareverbs::Profile::memory_keys) more than this.
    pub fn depth(self, depth: u32) -> Self {
        Self { depth, ..self }
    }

    /// How long connecting may take, and how long a command may go unanswered before its
    /// connection counts as lost; 30 s unless set.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How long the disk tries to reconnect, or to repeat a command that the target puts off,
    /// before requests fail; 60 s unless set.
    pub fn reconnect_time(self, reconnect_time: Duration) -> Self {
        Self {
            reconnect_time,
            ..self
        }
    }

    /// Lets the target answer a write from a volatile cache. Should the target then lose power
    /// before the next flush, the write is lost and nothing reports it. Unless set, each write asks
    /// for the medium (FUA).
    pub fn write_back(self, write_back: bool) -> Self {
        Self { write_back, ..self }
    }

    /// The size of the buffer that [`read_at`](crate::Disk::read_at) and
    /// [`write_at`](crate::Disk::write_at) allocate at their first use; 1 MiB unless set.
    pub fn staging(self, staging: usize) -> Self {
        Self { staging, ..self }
    }

    /// The host NQN or the initiator name; unless set, one made of the card's node GUID.
    pub fn host_name(mut self, name: Name) -> Self {
        self.host_name = Some(name);
        self
    }

    /// What a target calls the host whose card has this node GUID.
    pub fn name_of_host(&self, protocol: Protocol, card: Guid) -> Name {
        let given = self.host_name.clone();
        given.unwrap_or_else(|| match protocol {
            Protocol::Nvme => Name::formatted(format_args!(
                "nqn.2014-08.org.nvmexpress:uuid:{}",
                Uuid(&nvme::host_id(card))
            )),
            Protocol::Iser => Name::formatted(format_args!("eui.{:016x}", card.get())),
        })
    }

    /// Proves this host to an iSER target that asks for that.
    pub fn chap(mut self, chap: Chap) -> Self {
        self.chap = Some(chap);
        self
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

/// An account at an iSCSI target. Nothing shows its secret, `Debug` included.
#[derive(Clone)]
pub struct Chap {
    pub(crate) user: heapless::String<255>,
    pub(crate) secret: heapless::Vec<u8, 255>,
}

impl Chap {
    /// Each has 1 to 255 bytes.
    pub fn new(user: &str, secret: &[u8]) -> Result<Self, Error> {
        let user = heapless::String::try_from(user).ok();
        let user = user.filter(|user| !user.is_empty() && !user.contains('\0'));
        let secret = heapless::Vec::from_slice(secret).ok();
        let secret = secret.filter(|secret| !secret.is_empty());
        Ok(Self {
            user: user.ok_or(Error::Invalid("a CHAP user has 1 to 255 bytes"))?,
            secret: secret.ok_or(Error::Invalid("a CHAP secret has 1 to 255 bytes"))?,
        })
    }

    /// The secret in the text of a file: its only line, without the white space around it. U+FFFD
    /// stands for bytes that could not be decoded, and is refused. No error quotes the text.
    pub fn secret_in(text: &str) -> Result<&[u8], Error> {
        Err(Error::Invalid(match text.trim() {
            line if line.contains([char::REPLACEMENT_CHARACTER, '\0']) => {
                "it is not text: save it as UTF-8"
            }
            "" => "it is empty",
            lines if lines.contains(['\n', '\r']) => "it has more than one line",
            line => return Ok(line.as_bytes()),
        }))
    }
}

impl fmt::Debug for Chap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Chap")
            .field("user", &self.user)
            .finish_non_exhaustive()
    }
}
