//! The host's addresses and names, and the ports of a simulated fabric.

use core::ffi::{CStr, c_int, c_void};
use core::net::{IpAddr, SocketAddr};
use core::{iter, mem, ptr};
use std::io;

use bareverbs::driver::LinkLayer;
use bareverbs::driver::queue::Path;
use bareverbs::verbs_cm::{IpHeader, Target};
use bareverbs::{Gid, PortSpace, RoceVersion};
use bareverbs_sim::Peer;

use super::Host;
use crate::abi::{EIO, ENETUNREACH, EOPNOTSUPP};
use crate::call;
use crate::cm::{self, Lookup};
use crate::error::{Error, Result};

/// Keeps the fabric's other members from a port. A real card's ports are all its own.
pub(crate) struct PortClaim {
    _held: Option<bareverbs_sim::PortClaim>,
}

fn registry_error(error: io::Error) -> Error {
    log::warn!("{error}");
    let errno = error.raw_os_error().unwrap_or(EIO);
    Error::new(errno, "the fabric's table of ports cannot be used")
}

impl Host {
    /// Whether `ip` is the host's, and so on a simulated fabric every member's.
    pub(crate) fn shares_address(&self, ip: IpAddr) -> bool {
        self.member.is_some() && (ip.is_loopback() || is_on_an_interface(ip))
    }

    /// None if another process has the port.
    pub(crate) fn claim_port(&self, space: PortSpace, port: u16) -> Result<Option<PortClaim>> {
        let claim = (self.member.as_ref()).map(|member| member.claim_port(space as u16, port));
        match claim.transpose() {
            Ok(_held) => Ok(Some(PortClaim { _held })),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => Ok(None),
            Err(error) => Err(registry_error(error)),
        }
    }

    /// The card of the process that has claimed a port.
    pub(crate) fn find_port(
        &self,
        space: PortSpace,
        port: u16,
        link: LinkLayer,
    ) -> Result<Option<Target>> {
        let found = (self.member.as_ref()).map(|member| member.find_port(space as u16, port));
        let found = found.transpose().map_err(registry_error)?.flatten();
        if found.is_none() && self.member.is_some() {
            log::info!(
                "no process has port {port} on this fabric and link: is the server up, with the same --fabric and --link?"
            );
        }
        Ok(found.map(|peer| match link {
            LinkLayer::InfiniBand => Target::Gid(peer.gid().into()),
            LinkLayer::Ethernet => Target::Ip(peer.ipv4().into()),
        }))
    }

    /// Puts the two cards' addresses in place of the host's, if the member at `gid` knows only those.
    pub(crate) fn translate(&self, header: &mut IpHeader, gid: Gid) {
        if let (Some(member), Some(peer)) = (&self.member, Peer::from_ip(gid.to_ip()))
            && !member.has_host_addresses(peer)
            && self.shares_address(header.destination)
        {
            header.destination = peer.ip_like(header.destination);
            (header.source).set_ip(member.address().ip_like(header.destination));
        }
    }

    /// Fails if `path` leads to a simulated card that would never answer.
    pub(crate) fn check_path(&self, path: &Path) -> Result<()> {
        let is_v2 = (path.ethernet).is_some_and(|it| it.version == RoceVersion::V2);
        let peer = (path.global).and_then(|it| Peer::from_ip(it.destination.to_ip()));
        let (Some(member), Some(peer), true) = (&self.member, peer, is_v2) else {
            return Ok(());
        };
        member.ensure_roce_v2(peer).map_err(|error| {
            log::warn!("{error}");
            Error::new(ENETUNREACH, "the peer has no RoCE v2")
        })
    }

    /// Whether the process whose simulated card has `gid` still runs; None if that is not known.
    pub(crate) fn is_alive(&self, gid: Gid) -> Option<bool> {
        let peer = Peer::from_ip(gid.to_ip())?;
        self.member.as_ref()?.is_alive(peer).ok()
    }
}

fn is_on_an_interface(ip: IpAddr) -> bool {
    let mut first = ptr::null_mut();
    // SAFETY: the list is read only between its making and its freeing.
    unsafe {
        if libc::getifaddrs(&mut first) != 0 {
            return false;
        }
        let is_there = iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref())
            .filter_map(|entry| cm::socket_address(entry.ifa_addr.cast()))
            .any(|address| address.ip() == ip);
        libc::freeifaddrs(first);
        is_there
    }
}

/// The resolver's first answer, or its code for the failure.
pub(crate) fn look_up(question: &Lookup<'_>) -> core::result::Result<SocketAddr, c_int> {
    let flag = |is_set, flag| if is_set { flag } else { 0 };
    let text = |text: Option<&CStr>| text.map_or(ptr::null(), CStr::as_ptr);
    let hints = libc::addrinfo {
        ai_flags: flag(question.is_passive, libc::AI_PASSIVE)
            | flag(question.is_numeric, libc::AI_NUMERICHOST),
        ai_family: question.family,
        ai_socktype: match question.is_datagram {
            true => libc::SOCK_DGRAM,
            false => libc::SOCK_STREAM,
        },
        // SAFETY: the rest is integers and pointers.
        ..unsafe { mem::zeroed() }
    };
    let mut first = ptr::null_mut();
    // SAFETY: the list is read only between its making and its freeing.
    unsafe {
        match libc::getaddrinfo(
            text(question.host),
            text(question.service),
            &hints,
            &mut first,
        ) {
            0 => {}
            code => return Err(code),
        }
        let address = cm::socket_address((*first).ai_addr.cast());
        libc::freeaddrinfo(first);
        address.ok_or(libc::EAI_FAMILY)
    }
}

unsafe extern "C-unwind" {
    fn poll(fds: *mut libc::pollfd, count: libc::nfds_t, milliseconds: c_int) -> c_int;
    fn select(
        count: c_int,
        read: *mut c_void,
        write: *mut c_void,
        failed: *mut c_void,
        limit: *mut c_void,
    ) -> c_int;
}

/// There are no rsockets, so every descriptor is a plain one.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rpoll(
    fds: *mut libc::pollfd,
    count: libc::nfds_t,
    milliseconds: c_int,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { poll(fds, count, milliseconds) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rselect(
    count: c_int,
    read: *mut c_void,
    write: *mut c_void,
    failed: *mut c_void,
    limit: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { select(count, read, write, failed, limit) }
}

/// A program that only has the choice of rsockets must still load.
macro_rules! refuse {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> isize {
            call::or(-1, stringify!($name), || Err(Error::new(EOPNOTSUPP, "there are no rsockets")))
        }
    )*};
}

refuse! {
    rsocket rbind rlisten raccept rconnect rshutdown rclose rrecv rrecvfrom rrecvmsg rsend rsendto
    rsendmsg rread rreadv rwrite rwritev rgetpeername rgetsockname rsetsockopt rgetsockopt rfcntl
    riomap riounmap riowrite
}
