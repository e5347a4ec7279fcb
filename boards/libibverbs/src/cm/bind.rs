//! Which addresses are this program's, and who has each port.
//!
//! On a simulated fabric the host's own addresses are every member's, so a port that is bound at one
//! of them, or at a wildcard, is claimed for the whole fabric.

use alloc::vec::Vec;
use core::ffi::c_int;
use core::net::IpAddr;
use core::ops::RangeInclusive;

use bareverbs::{Gid, PortNumber, PortState, ServiceId};

use super::abi::*;
use super::address::Address;
use super::{Cm, Id, Record, Stage};
use crate::abi::*;
use crate::error::{Error, Result};
use crate::{call, sys};

/// Linux's own.
const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;

#[derive(Default)]
pub(super) struct Port {
    pub(super) users: Vec<Id>,
    claim: Option<sys::PortClaim>,
}

impl Record {
    /// The port that it has, if it is among that one's users.
    pub(super) fn service(&self) -> Option<ServiceId> {
        Some(self.source?.service(self.space as u32))
    }

    /// Whether a wildcard stands only for the addresses of its own family.
    pub(super) fn keeps_to_family(&self, address: Address) -> bool {
        (self.is_for_one_family).unwrap_or(address.family() != AF_INET6)
    }
}

/// Linux counts a loopback address as a wildcard here.
fn clash(one: IpAddr, other: IpAddr) -> Error {
    let is_any = |host: IpAddr| host.is_unspecified() || host.is_loopback();
    let errno = match is_any(one) || is_any(other) {
        true => EADDRNOTAVAIL,
        false => EADDRINUSE,
    };
    Error::new(
        errno,
        "another ID, perhaps another process's, has this port",
    )
}

impl Cm<'_> {
    /// The port for an address that names none.
    pub(super) fn default_port(&self) -> PortNumber {
        let rank = |&port: &PortNumber| {
            let status = self.node.port(port);
            let is_active = status.is_ok_and(|status| status.state == PortState::Active);
            (!is_active, usize::MAX - self.node.addresses(port).len())
        };
        let best = PortNumber::ALL.into_iter().min_by_key(rank);
        best.unwrap_or(PortNumber::One)
    }

    /// The port that has the host of `address` itself.
    pub(super) fn card_port(&self, address: Address) -> Option<PortNumber> {
        PortNumber::ALL.into_iter().find(|&port| {
            let has_gid = |gid| self.node.port(port).is_ok_and(|status| status.gid == gid);
            let mut own = self.node.addresses(port).iter();
            matches!(address, Address::Ib { gid, .. } if has_gid(gid))
                || own.any(|own| Gid::from(own.ip()) == Gid::from(address.host()))
        })
    }

    /// Whether `address` is one of the host's, which no card has, and which reaches whoever listens.
    pub(super) fn is_hosts(&self, address: Address) -> bool {
        let host = address.host();
        host.is_loopback() || matches!(address, Address::Ip(_)) && self.host.shares_address(host)
    }

    pub(super) fn bind(&mut self, id: Id, mut address: Address) -> Result<()> {
        let record = self.state.record(id);
        record.expect(&[Stage::Idle], "the ID is bound already")?;
        let space = record.space as u32;
        let whole = address.service(space);
        if let Address::Ib { service, .. } = &mut address {
            *service = whole.get();
        }
        let own = self.card_port(address);
        let port = match own {
            _ if address.host().is_unspecified() => None,
            None if self.is_hosts(address) => Some(self.default_port()),
            None => return Err(Error::new(ENODEV, "the card does not have this address")),
            own => own,
        };
        let is_shared = own.is_none() && address.family() != AF_IB;
        let address = match address.port() {
            0 => self.take_any_port(id, address, is_shared)?,
            _ => self.take_port(id, address, is_shared)?,
        };
        self.state.record(id).stage = Stage::Bound;
        self.set_source(id, address, port);
        Ok(())
    }

    fn take_any_port(&mut self, id: Id, address: Address, is_shared: bool) -> Result<Address> {
        let mut random = [0; 2];
        self.node.device_mut().fill_entropy(&mut random)?;
        let first = usize::from(u16::from_ne_bytes(random)) % EPHEMERAL.len();
        let space = self.state.record(id).space as u32;
        for port in EPHEMERAL.cycle().skip(first).take(EPHEMERAL.len()) {
            let address = address.with_port(port);
            if !self.state.ports.contains_key(&address.service(space)) {
                match self.take_port(id, address, is_shared) {
                    Err(error) if matches!(error.errno, EADDRINUSE | EADDRNOTAVAIL) => {}
                    outcome => return outcome,
                }
            }
        }
        Err(Error::new(EADDRNOTAVAIL, "every port is in use"))
    }

    fn take_port(&mut self, id: Id, address: Address, is_shared: bool) -> Result<Address> {
        self.check_port(id, address)?;
        let space = self.state.record(id).space;
        let service = address.service(space as u32);
        let is_claimed = (self.state.ports.get(&service)).is_some_and(|port| port.claim.is_some());
        let claim = (is_shared && !is_claimed).then(|| {
            let claim = self.host.claim_port(space, address.port())?;
            claim.ok_or(clash(address.host(), address.host()))
        });
        let claim = claim.transpose()?;
        let port = self.state.ports.entry(service).or_default();
        port.claim = port.claim.take().or(claim);
        port.users.push(id);
        Ok(address)
    }

    /// Fails if another ID of this process stands in the way of `id` at `address`.
    pub(super) fn check_port(&self, id: Id, address: Address) -> Result<()> {
        let (record, host) = (&self.state.ids[&id], address.host());
        let port = self.state.ports.get(&address.service(record.space as u32));
        let users = port.into_iter().flat_map(|port| &port.users);
        let others = users.filter(|&&other| other != id);
        for other in others.map(|other| &self.state.ids[other]) {
            let Some(theirs) = other.source else { continue };
            let are_apart = record.reuses_address && other.reuses_address
                || address.family() != theirs.family()
                    && record.keeps_to_family(address)
                    && other.keeps_to_family(theirs)
                || host != theirs.host()
                    && !host.is_unspecified()
                    && !theirs.host().is_unspecified();
            if !are_apart {
                return Err(clash(host, theirs.host()));
            }
        }
        Ok(())
    }

    pub(super) fn unbind(&mut self, id: Id) {
        let Some(service) = self.state.record(id).service() else {
            return;
        };
        if let Some(port) = self.state.ports.get_mut(&service) {
            port.users.retain(|&user| user != id);
            if port.users.is_empty() {
                self.state.ports.remove(&service);
            }
        }
        self.stop_unused_listener(service);
    }

    /// Shows the program where `id` is. With a port it gets the device.
    pub(super) fn set_source(&mut self, id: Id, address: Address, port: Option<PortNumber>) {
        let record = self.state.record(id);
        (record.source, record.port) = (Some(address), port);
        id.update(|id| id.route.addr.src_storage = address.stored().0);
        let Some(port) = port else { return };
        let pkey = match address {
            Address::Ib { pkey, .. } if pkey.partition() != 0 => pkey,
            _ => self.node.verbs_cm().default_partition(port),
        };
        let gid = self.source_gid(port, address.host());
        id.update(|id| {
            (id.verbs, id.port_num) = (self.shared.context, port.get());
            id.pd = if id.pd.is_null() {
                self.shared.pd
            } else {
                id.pd
            };
            id.route.addr.addr.sgid.raw = gid.octets();
            id.route.addr.addr.pkey = pkey.get().to_be();
        });
    }

    /// On Ethernet that is `host`, or for one of the host's addresses the card's of the same family.
    fn source_gid(&self, port: PortNumber, host: IpAddr) -> Gid {
        let Ok(status) = self.node.port(port) else {
            return Gid::UNSPECIFIED;
        };
        let own = self.node.addresses(port).iter().map(|own| own.ip());
        let best = own.min_by_key(|&own| (own != host, own.is_ipv4() != host.is_ipv4()));
        let is_ethernet = status.link_layer == bareverbs::driver::LinkLayer::Ethernet;
        best.filter(|_| is_ethernet).map_or(status.gid, Gid::from)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_bind_addr(id: *mut rdma_cm_id, address: *mut sockaddr) -> c_int {
    call::minus_one("rdma_bind_addr", || {
        // SAFETY: the caller's promise.
        let (id, address) = unsafe { (Id::of(id)?, Address::read(address)?) };
        id.locked(|cm| cm.bind(id, address))
    })
}

fn port_of(storage: &sockaddr_storage) -> u16 {
    // SAFETY: it is as long as any address.
    let address = unsafe { Address::read(core::ptr::from_ref(storage).cast()) };
    address.map_or(0, |address| address.port().to_be())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_get_src_port(id: *mut rdma_cm_id) -> u16 {
    // SAFETY: the caller's promise.
    unsafe { Id::of(id) }.map_or(0, |id| port_of(&id.get().route.addr.src_storage))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_get_dst_port(id: *mut rdma_cm_id) -> u16 {
    // SAFETY: the caller's promise.
    unsafe { Id::of(id) }.map_or(0, |id| port_of(&id.get().route.addr.dst_storage))
}
