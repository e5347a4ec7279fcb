//! Small NVMe and iSER targets on a simulated card, with faults.
//!
//! They share no layout with the initiators, and panic at a request that a stock target would
//! refuse as malformed. `cargo lab storage` runs the stock ones.

mod iser;
mod nvme;
mod scsi;
mod server;
mod storage;

use bareverbs::RemoteSlice;

pub use self::server::{HOST, Server};
pub use self::storage::{Fault, Io, Storage, Target, Unit};

/// The address of a [`Server`].
pub const ADDRESS: &str = "10.0.0.1";

/// The target's end of one connection. It does no I/O.
pub enum Peer {
    /// An NVMe queue.
    Nvme(nvme::Queue),
    /// An iSCSI session.
    Iser(iser::Session),
}

/// The memory that a request names.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// Where it is.
    pub remote: RemoteSlice,
    /// Whether the target reads it.
    pub is_input: bool,
}

/// What a target makes of a request.
#[derive(Debug, Default)]
pub struct Reply {
    /// To be written to the request's memory.
    pub data: Vec<u8>,
    /// To be sent after that, unless it is empty.
    pub message: Vec<u8>,
}

impl Peer {
    /// One that has yet to get its Connect.
    pub fn nvme() -> Self {
        Self::Nvme(nvme::Queue::default())
    }

    /// One that has yet to log in.
    pub fn iser() -> Self {
        Self::Iser(iser::Session::default())
    }

    /// The memory that `request` names.
    pub fn transfer(&self, request: &[u8]) -> Option<Transfer> {
        match self {
            Self::Nvme(_) => nvme::transfer(request),
            Self::Iser(_) => iser::transfer(request),
        }
    }

    /// Carries out a request, whose `input` has been fetched.
    pub fn execute(&mut self, storage: &mut Storage, request: &[u8], input: &[u8]) -> Reply {
        let room = self
            .transfer(request)
            .map_or(0, |it| it.remote.len as usize);
        match self {
            Self::Nvme(queue) => queue.execute(storage, request, input, room),
            Self::Iser(session) => session.execute(storage, request, input, room),
        }
    }
}

/// Data, and a message.
pub type Answer = (Vec<u8>, Vec<u8>);

/// A target for the fuzzer's seeds, with no card. It takes a request and its data, or `None` for a
/// new connection, and gives data and a message.
pub fn scripted(url: &str) -> impl FnMut(Option<&[u8]>, &[u8]) -> Answer + use<> {
    let new = if url.starts_with("iser") {
        Peer::iser
    } else {
        Peer::nvme
    };
    let mut storage = Storage {
        chap: Some(("u".into(), b"s".into())),
        text_limit: if url.ends_with("10.0.0.1") { 40 } else { 8192 },
        ..Storage::default()
    };
    storage.targets[0].name = b"a".into();
    storage.targets[0].units.insert(300, Unit::new(9, 4096));
    let mut peer = new();
    move |request, input| {
        let Some(request) = request else {
            peer = new();
            return Default::default();
        };
        let Reply { data, message } = peer.execute(&mut storage, request, input);
        (data, message)
    }
}

fn big_endian(bytes: &[u8]) -> u64 {
    (bytes.iter()).fold(0, |value, &byte| value << 8 | u64::from(byte))
}

fn little_endian(bytes: &[u8]) -> u64 {
    (bytes.iter()).rfold(0, |value, &byte| value << 8 | u64::from(byte))
}

fn put(bytes: &mut [u8], offset: usize, field: impl AsRef<[u8]>) {
    bytes[offset..][..field.as_ref().len()].copy_from_slice(field.as_ref());
}
