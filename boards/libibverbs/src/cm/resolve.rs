//! From a destination to a port, a source address and a path.

use core::ffi::c_int;
use core::task::{Poll, ready};
use core::time::Duration;

use bareverbs::verbs_cm::{PathRecord, Purpose, Target};
use bareverbs::{Closed, PortNumber};

use super::abi::*;
use super::address::Address;
use super::{Cm, Event, Id, Stage, blocking};
use crate::abi::*;
use crate::error::{Error, Result, ensure};

/// Programs choose their limits for a kernel, which has most answers in its caches.
pub(super) const LEAST_PATIENCE: Duration = Duration::from_secs(5);

impl Cm<'_> {
    pub(super) fn resolve_address(
        &mut self,
        id: Id,
        source: Option<Address>,
        destination: Address,
        milliseconds: c_int,
    ) -> Result<()> {
        let destination = destination.or_loopback();
        if self.state.record(id).stage == Stage::Idle {
            let source = source.map_or_else(|| self.source_for(None, destination), Ok)?;
            self.bind(id, source)?;
        }
        let record = self.state.record(id);
        record.expect(&[Stage::Bound], "the ID has a destination already")?;
        let (source, port) = (record.source.unwrap_or(destination), record.port);
        let why = "the source and the destination are of different families";
        ensure(source.family() == destination.family(), EINVAL, why)?;
        if port.is_none() {
            let found = self.source_for(None, destination)?;
            let port = self.card_port(found).unwrap_or(self.default_port());
            self.set_source(id, source.with_host(found.host()), Some(port));
        } else {
            self.source_for(port, destination)?;
        }
        self.set_destination(id, destination);
        self.ask(id, Stage::FindingAddress, milliseconds);
        Ok(())
    }

    pub(super) fn resolve_route(&mut self, id: Id, milliseconds: c_int) -> Result<()> {
        let why = "the ID's address is not resolved, or its route is";
        self.state.record(id).expect(&[Stage::HasAddress], why)?;
        self.ask(id, Stage::FindingRoute, milliseconds);
        Ok(())
    }

    fn ask(&mut self, id: Id, stage: Stage, milliseconds: c_int) {
        let patience = Duration::from_millis(milliseconds.max(0) as u64).max(LEAST_PATIENCE);
        let record = self.state.record(id);
        (record.stage, record.deadline) = (stage, self.node.now() + patience);
        self.state.asking.insert(id);
    }

    /// The address to reach `destination` from, on `only` that port or on any. Its port is 0.
    fn source_for(&mut self, only: Option<PortNumber>, destination: Address) -> Result<Address> {
        let (host, any) = (destination.host(), destination.wildcard());
        let default = only.unwrap_or(self.default_port());
        let found = match destination {
            Address::Ib { .. } => Some(self.node.port(default)?.gid.to_ip()),
            _ if self.is_hosts(destination) => return Ok(destination.with_port(0)),
            _ if host.is_multicast() => {
                let mut own = self.node.addresses(default).iter().map(|own| own.ip());
                own.find(|own| own.is_ipv4() == host.is_ipv4())
            }
            _ => (PortNumber::ALL.into_iter())
                .filter(|&port| only.is_none_or(|only| only == port))
                .find_map(|port| self.node.verbs_cm().source_for(port, host)),
        };
        let no_route = Error::from(bareverbs::Error::from(Closed::NoRoute(host)));
        Ok(any.with_host(found.ok_or(no_route.with_errno(ENETUNREACH))?))
    }

    pub(super) fn set_destination(&mut self, id: Id, address: Address) {
        self.state.record(id).destination = Some(address);
        id.update(|id| id.route.addr.dst_storage = address.stored().0);
    }

    /// The port that `id` is to connect to. One of the host's addresses leads to whoever has the
    /// port now, and else to this card, which refuses.
    pub(super) fn target(&mut self, id: Id) -> Result<Target> {
        let record = self.state.record(id);
        let (port, space, destination) = (record.port()?, record.space, record.destination()?);
        let status = *self.node.port(port)?;
        Ok(match destination {
            _ if self.is_hosts(destination) => {
                let owner = self
                    .host
                    .find_port(space, destination.port(), status.link_layer)?;
                owner.unwrap_or(Target::Gid(status.gid))
            }
            Address::Ip(_) => Target::Ip(destination.host()),
            Address::Ib { gid, .. } => Target::Gid(gid),
        })
    }

    /// Finds the path to `target`, and shows it to the program.
    pub(super) fn find_path(&mut self, id: Id, target: Target) -> Poll<Result<PathRecord>> {
        let record = self.state.record(id);
        let purpose = Purpose {
            service: record.destination()?.service(record.space as u32),
            type_of_service: record.type_of_service,
            partition: match record.source {
                Some(Address::Ib { pkey, .. }) if pkey.partition() != 0 => Some(pkey),
                _ => None,
            },
        };
        let found = self
            .node
            .verbs_cm()
            .resolve(record.port()?, target, &purpose);
        let path = match found {
            Poll::Pending if self.node.now() < record.deadline => return Poll::Pending,
            Poll::Pending => Err(Error::new(ETIMEDOUT, "the peer was not found in time")),
            Poll::Ready(found) => found.map_err(with_linux_errno),
        }?;
        self.host.check_path(&path.path)?;
        record.path = Some((target, path));
        show_path(id, &path);
        Poll::Ready(Ok(path))
    }

    /// Takes the search for an address or a route a step further.
    pub(super) fn advance_search(&mut self, id: Id) -> Poll<()> {
        let record = self.state.record(id);
        let (stage, destination) = (record.stage, record.destination);
        let outcome = match destination {
            Some(group) if group.host().is_multicast() && stage == Stage::FindingAddress => Ok(()),
            _ => match self.target(id) {
                Ok(target) => ready!(self.find_path(id, target)).map(drop),
                Err(error) => Err(error),
            },
        };
        let (stage, kind, outcome) = match (stage, outcome) {
            (Stage::FindingRoute, Ok(())) => {
                (Stage::HasRoute, RDMA_CM_EVENT_ROUTE_RESOLVED, Ok(()))
            }
            (Stage::FindingRoute, failed) => (Stage::HasAddress, RDMA_CM_EVENT_ROUTE_ERROR, failed),
            // That the subnet manager has no path is for the second step to find.
            (_, Err(error)) if error.errno != EINVAL => {
                (Stage::Bound, RDMA_CM_EVENT_ADDR_ERROR, outcome)
            }
            _ => (Stage::HasAddress, RDMA_CM_EVENT_ADDR_RESOLVED, Ok(())),
        };
        self.state.record(id).stage = stage;
        self.post(Event::of_outcome(id, kind, outcome));
        Poll::Ready(())
    }
}

pub(super) fn with_linux_errno(error: bareverbs::Error) -> Error {
    use bareverbs::Error::{Closed as Because, Cm, Ip, NoHost, PortNotActive};
    use bareverbs::{CmError, IpError, SaError};
    let errno = match error {
        Because(Closed::NoPath(SaError::NoAnswer) | Closed::NoGroup(SaError::NoAnswer)) => {
            ETIMEDOUT
        }
        Because(Closed::NoPath(_) | Closed::NoGroup(_)) => EINVAL,
        Because(Closed::Ip(IpError::NoNeighbour(_))) => ETIMEDOUT,
        Because(Closed::NoRoute(_) | Closed::Ip(_)) | NoHost => ENETUNREACH,
        Because(Closed::PortLost(_) | Closed::NotInPartition { .. }) | PortNotActive { .. } => {
            ENETDOWN
        }
        Cm(CmError::TooManyConnections(_) | CmError::TooManyListeners(_))
        | Ip(IpError::TooManyMemberships(_)) => ENOMEM,
        Cm(CmError::AddressInUse) => EADDRINUSE,
        _ => return error.into(),
    };
    Error::from(error).with_errno(errno)
}

pub(super) fn show_path(id: Id, record: &PathRecord) {
    const EXACTLY: u8 = 2;
    let gid = |gid: bareverbs::Gid| ibv_gid { raw: gid.octets() };
    let (sgid, dgid) = (gid(record.source), gid(record.destination));
    let (path, pkey) = (&record.path, record.pkey.get().to_be());
    id.update(|id| id.route.addr.addr = rdma_ib_addr { sgid, dgid, pkey });
    id.set_path(ibv_sa_path_rec {
        dgid,
        sgid,
        dlid: path.lid.get().to_be(),
        slid: record.source_lid.get().to_be(),
        flow_label: path.global.map_or(0, |global| global.flow_label.to_be()),
        hop_limit: path.global.map_or(0, |global| global.hop_limit),
        traffic_class: path.global.map_or(0, |global| global.traffic_class),
        reversible: 1,
        numb_path: 1,
        pkey,
        sl: path.service_level,
        mtu_selector: EXACTLY,
        mtu: record.mtu.code(),
        rate_selector: EXACTLY,
        rate: path.rate,
        packet_life_time_selector: EXACTLY,
        packet_life_time: record.packet_lifetime,
        ..ibv_sa_path_rec::default()
    });
}

/// # Safety
///
/// As for [`Address::read`].
pub(super) unsafe fn optional_address(address: *const sockaddr) -> Result<Option<Address>> {
    // SAFETY: the caller's promise.
    let address = (!address.is_null()).then(|| unsafe { Address::read(address) });
    address.transpose()
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_resolve_addr(
    id: *mut rdma_cm_id,
    source: *mut sockaddr,
    destination: *mut sockaddr,
    milliseconds: c_int,
) -> c_int {
    blocking("rdma_resolve_addr", || {
        // SAFETY: the caller's promise.
        let (id, from, to) = unsafe {
            (
                Id::of(id)?,
                optional_address(source)?,
                Address::read(destination)?,
            )
        };
        id.perform(|| id.locked(|cm| cm.resolve_address(id, from, to, milliseconds)))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_resolve_route(
    id: *mut rdma_cm_id,
    milliseconds: c_int,
) -> c_int {
    blocking("rdma_resolve_route", || {
        // SAFETY: the caller's promise.
        let id = unsafe { Id::of(id) }?;
        id.perform(|| id.locked(|cm| cm.resolve_route(id, milliseconds)))
    })
}
