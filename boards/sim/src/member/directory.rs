//! The folder that names a fabric: a socket for each member, and one file of locks.
//!
//! All that a member holds is a lock on a range of that file, so the kernel gives it back however
//! the process ends.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::ops::{Range, RangeInclusive};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use zerocopy::{FromZeros, IntoBytes};

use super::address::{NUMBERS, Peer};
use super::failed;
use super::fork::Uninherited;
use crate::LinkLayer;
use crate::layout::layout;

const LOCKS: &str = "locks";
/// Linux's default for `ip_local_port_range`.
const EPHEMERAL_PORTS: RangeInclusive<u16> = 32768..=60999;
const LONGEST_SOCKET_PATH: usize = 107;

/// The default fabric, which other users can neither join nor have prepared.
pub(super) fn private_fabric() -> io::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let path = std::env::temp_dir().join(format!("bareverbs-{user}"));
    let made = DirBuilder::new().recursive(true).mode(0o700).create(&path);
    let found = made.and_then(|()| fs::symlink_metadata(&path));
    let found = found.map_err(failed("cannot make", &path))?;
    if found.is_dir() && found.uid() == user && found.mode() & 0o077 == 0 {
        return Ok(path);
    }
    let why = "it is not a folder that only you can use; remove it, or name another fabric";
    let error = io::Error::new(ErrorKind::PermissionDenied, why);
    Err(failed("cannot use", &path)(error))
}

/// One opening of the file of locks. Its locks conflict with those of any other.
#[derive(Debug)]
struct Locks(Uninherited<File>);

impl Locks {
    fn control(&self, command: i32, kind: i32, range: Range<i64>) -> io::Result<libc::flock> {
        // SAFETY: all zeros is a valid `flock`.
        let mut lock: libc::flock = unsafe { std::mem::zeroed() };
        (lock.l_type, lock.l_start) = (kind as _, range.start as _);
        lock.l_len = (range.end - range.start) as _;
        // SAFETY: the descriptor is open, and these commands take a `flock`.
        match unsafe { libc::fcntl(self.0.as_raw_fd(), command, &raw mut lock) } {
            0 => Ok(lock),
            _ => Err(io::Error::last_os_error()),
        }
    }

    fn try_lock(&self, range: Range<i64>) -> io::Result<bool> {
        match self.control(libc::F_OFD_SETLK, libc::F_WRLCK, range) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
                Ok(false)
            }
            outcome => outcome.map(|_| true),
        }
    }

    /// Another's lock on any of `range`.
    fn holder(&self, range: Range<i64>) -> io::Result<Option<libc::flock>> {
        let found = self.control(libc::F_OFD_GETLK, libc::F_WRLCK, range)?;
        Ok((i32::from(found.l_type) != libc::F_UNLCK).then_some(found))
    }

    fn unlock(&self, range: Range<i64>) {
        _ = self.control(libc::F_OFD_SETLK, libc::F_UNLCK, range);
    }
}

fn seat_range(peer: Peer) -> Range<i64> {
    peer.lid().into()..i64::from(peer.lid()) + 1
}

/// Every claim on a port starts at the same byte, and its length says whose it is.
fn port_range(space: u16, port: u16, holder: Peer) -> Range<i64> {
    let start = (1 + (i64::from(space) << u16::BITS | i64::from(port))) << u16::BITS;
    start..start + i64::from(holder.lid())
}

/// A port number that no other claim on the fabric has, until this is dropped or its process ends.
#[derive(Debug)]
pub struct PortClaim {
    locks: Locks,
    range: Range<i64>,
    port: u16,
}

impl PortClaim {
    /// The port number.
    pub fn port(&self) -> u16 {
        self.port
    }
}

impl Drop for PortClaim {
    fn drop(&mut self) {
        // Closing is not enough while a child that is being started has the descriptor too.
        self.locks.unlock(self.range.clone());
    }
}

layout! {
    /// What others may need to know of a member. The file of locks has one at each LID.
    pub(super) struct Traits[2] {
        0 => lacks_roce_v2: u8,
        1 => has_host_addresses: u8,
    }
}

fn traits_offset(peer: Peer) -> u64 {
    u64::from(peer.lid()) * size_of::<Traits>() as u64
}

/// A member's place in a fabric.
pub(super) struct Directory {
    path: PathBuf,
    folder: File,
    locks: Locks,
    pub(super) own: Peer,
}

impl Directory {
    /// Takes a free number in `fabric`, and listens under it.
    pub(super) fn join(
        fabric: &Path,
        layer: LinkLayer,
    ) -> io::Result<(Self, Uninherited<UnixListener>)> {
        // Cards of different link layers cannot talk, so they share no ports either.
        let path = std::path::absolute(fabric)?.join(match layer {
            LinkLayer::InfiniBand => "infiniband",
            LinkLayer::Ethernet => "ethernet",
        });
        fs::create_dir_all(&path).map_err(|error| dangling_link(&path).unwrap_or(error))?;
        let locks = open_locks(&path)?;
        let directory = Self {
            own: take_number(&locks)?,
            folder: File::open(&path)?,
            locks,
            path,
        };
        directory.remove_the_dead()?;
        let listener = Uninherited::open(|| UnixListener::bind(directory.socket(directory.own)))?;
        Ok((directory, listener))
    }

    fn remove_the_dead(&self) -> io::Result<()> {
        for peer in self.members() {
            if self.locks.try_lock(seat_range(peer))? {
                _ = fs::remove_file(self.socket(peer));
                if peer != self.own {
                    self.locks.unlock(seat_range(peer));
                }
            }
        }
        Ok(())
    }

    /// Those who have a socket, some of whom may have died.
    pub(super) fn members(&self) -> Vec<Peer> {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        let peer = |entry: fs::DirEntry| {
            let name = entry.file_name();
            Peer::from_lid(name.to_str()?.strip_suffix(".sock")?.parse().ok()?)
        };
        entries.filter_map(peer).collect()
    }

    pub(super) fn socket(&self, peer: Peer) -> PathBuf {
        let name = format!("{}.sock", peer.lid());
        match self.path.join(&name) {
            path if path.as_os_str().len() <= LONGEST_SOCKET_PATH => path,
            _ => format!("/proc/self/fd/{}/{name}", self.folder.as_raw_fd()).into(),
        }
    }

    pub(super) fn claim_port(&self, space: u16, wanted: u16) -> io::Result<PortClaim> {
        let locks = open_locks(&self.path)?;
        let ports = match wanted {
            0 => EPHEMERAL_PORTS,
            port => port..=port,
        };
        let (count, skipped) = (ports.len(), super::entropy() as usize % ports.len());
        for port in ports.cycle().skip(skipped).take(count) {
            let range = port_range(space, port, self.own);
            if locks.try_lock(range.clone())? {
                return Ok(PortClaim { locks, range, port });
            }
        }
        Err(io::Error::from_raw_os_error(libc::EADDRINUSE))
    }

    pub(super) fn is_alive(&self, peer: Peer) -> io::Result<bool> {
        Ok(peer == self.own || self.locks.holder(seat_range(peer))?.is_some())
    }

    pub(super) fn publish(&self, traits: Traits) -> io::Result<()> {
        (self.locks.0).write_all_at(traits.as_bytes(), traits_offset(self.own))
    }

    /// None unless `peer` is alive.
    pub(super) fn traits(&self, peer: Peer) -> Option<Traits> {
        let (mut traits, offset) = (Traits::new_zeroed(), traits_offset(peer));
        (self.locks.0.read_exact_at(traits.as_mut_bytes(), offset)).ok()?;
        self.is_alive(peer).ok()?.then_some(traits)
    }

    pub(super) fn find_port(&self, space: u16, port: u16) -> io::Result<Option<Peer>> {
        let found = self.locks.holder(port_range(space, port, self.own))?;
        Ok(found.and_then(|lock| Peer::from_lid(lock.l_len as u16)))
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        _ = fs::remove_file(self.socket(self.own));
    }
}

fn open_locks(folder: &Path) -> io::Result<Locks> {
    let mut options = File::options();
    options.read(true).write(true).create(true).truncate(false);
    Uninherited::open(|| options.open(folder.join(LOCKS))).map(Locks)
}

/// The kernel says of a link to nothing only that it exists.
fn dangling_link(path: &Path) -> Option<io::Error> {
    let link = (path.ancestors()).find(|it| it.is_symlink() && !it.exists())?;
    let target = link.read_link().ok()?;
    let why = format!("{link:?} is a link to {target:?}, which does not exist");
    Some(io::Error::new(ErrorKind::NotFound, why))
}

/// Numbers are handed out in a circle, so that what peers remember of a member that has gone is
/// not taken for a new one's. The file's first bytes say where to start, and may be anything.
fn take_number(locks: &Locks) -> io::Result<Peer> {
    let mut last = [0; 2];
    locks.0.read_at(&mut last, 0)?;
    let last = u16::from_le_bytes(last);
    let later = NUMBERS.filter(|&number| number > last);
    for peer in later.chain(NUMBERS).filter_map(Peer::from_lid) {
        if locks.try_lock(seat_range(peer))? {
            locks.0.write_all_at(&peer.lid().to_le_bytes(), 0)?;
            return Ok(peer);
        }
    }
    Err(io::Error::other("it has no free LID"))
}
