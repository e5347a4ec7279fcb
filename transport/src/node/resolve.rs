//! From a host to a path, and from a path to what the card needs.

use core::net::IpAddr;
use core::task::Poll;

use bareverbs_hal::Platform;
use bareverbs_mlx4::queue::{self, GRH_LEN, Global, Sender};
use bareverbs_mlx4::{Gid, PortNumber, PortState};
use bitfield_struct::bitfield;
use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, Immutable, KnownLayout, transmute_ref};

use super::{BUDGET, Node};
use crate::address::Host;
use crate::cm::{self, Agreement};
use crate::options::Terms;
use crate::route::{Path, Route};
use crate::sa::PathQuery;
use crate::{Closed, ConnectionState, DeviceError, Error, RejectReason};

#[bitfield(u32, order = Msb)]
struct Flow {
    #[bits(4)]
    __: u8,
    class: u8,
    #[bits(20)]
    label: u32,
}

#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct GlobalHeader {
    flow: U32,
    _length_and_hops: U32,
    source: [u8; 16],
    _destination: [u8; 16],
}

/// The header of an answer from `own` to the sender of `grh`.
pub(super) fn global_back(own: Gid, grh: &[u8; GRH_LEN]) -> Global {
    let header: &GlobalHeader = transmute_ref!(grh);
    let flow = Flow::from_bits(header.flow.get());
    Global::new(0, own, Gid::read(&header.source))
        .hop_limit(u8::MAX)
        .traffic_class(flow.class())
        .flow_label(flow.label())
}

impl<P: Platform> Node<P> {
    /// Refuses what is sure not to reach `host`, whatever the fabric answers.
    pub(super) fn check_destination(&self, terms: &Terms, host: Host) -> Result<(), Error> {
        self.check_policy(&terms.policy, terms.port)?;
        match host {
            #[cfg(feature = "ip")]
            Host::Ip(ip) => self.check_route(terms.port, ip, terms.policy.partition),
            #[cfg(feature = "roce")]
            Host::Gid(gid) if self.is_ethernet(terms.port) => {
                self.check_route(terms.port, gid.to_ip(), None)
            }
            _ => Ok(()),
        }
    }

    /// The path to `host`, and our own address if it has an IP one.
    ///
    /// It is asked again after each `Progress::ask_again` until it is ready, and must become ready
    /// in bounded time.
    fn resolve(
        &mut self,
        port: PortNumber,
        host: Host,
        query: PathQuery,
    ) -> Poll<Result<(Path, Option<IpAddr>), Closed>> {
        if !self
            .device
            .port(port)
            .is_ok_and(|status| status.state == PortState::Active)
        {
            return Poll::Ready(Err(Closed::PortLost(port)));
        }
        if let Some(partition) = query.partition {
            self.check_partition(port, partition)?;
        }
        match host {
            #[cfg(feature = "roce")]
            Host::Gid(gid) if self.is_ethernet(port) => self
                .resolve_ip(port, gid.to_ip(), query)
                .map_ok(|(path, _)| (path, None)),
            Host::Gid(destination) => {
                let query = PathQuery {
                    destination,
                    prefers_first: self.ports[port.index()].partitions.iter().nth(1).is_some(),
                    ..query
                };
                let path = self.ports[port.index()].sa.path(self.now, query);
                path.map_ok(|path| (path, None)).map_err(Closed::NoPath)
            }
            #[cfg(feature = "ip")]
            Host::Ip(ip) => self
                .resolve_ip(port, ip, query)
                .map_ok(|(path, source)| (path, Some(source))),
            #[cfg(not(feature = "ip"))]
            Host::Ip(ip) => Poll::Ready(Err(Closed::NoRoute(ip))),
        }
    }

    pub(super) fn resolve_paths(&mut self) {
        let (mut budget, mut has_failed) = (BUDGET, false);
        while self.progress.unasked > 0 && budget > 0 {
            (self.progress.unasked, budget) = (self.progress.unasked - 1, budget - 1);
            self.stirred = true;
            if let Some(index) = self.progress.resolving.take()
                && let Some(Err(reason)) = self.resolve_one(index)
                && !matches!(reason, Closed::NoRoute(_) | Closed::PortLost(_))
                && !core::mem::replace(&mut has_failed, true)
            {
                // A failed search is remembered only for this instant, and others may wait for it.
                self.progress.ask_again();
                budget = self.progress.unasked;
            }
        }
    }

    /// The outcome, once it is known.
    fn resolve_one(&mut self, index: usize) -> Option<Result<(), Closed>> {
        let slot = self.slots.at(index).filter(|slot| slot.ending.is_none())?;
        let (port, host, cm_id, is_datagram) =
            (slot.terms.port, slot.host?, slot.cm_id?, slot.is_datagram());
        let policy = slot.terms.policy;
        let query = PathQuery {
            partition: slot.partition(),
            service: self.cm.service_id(cm_id).ok()?,
            type_of_service: policy.type_of_service(),
            ..PathQuery::default()
        };
        let found = self.resolve(port, host, query).map(|found| {
            let (mut path, source) = found?;
            policy.mark(&mut path.route);
            self.check_partition(port, path.route.pkey)?;
            if is_datagram {
                self.move_endpoint(index, path.route.pkey)?;
            }
            Ok((path, source))
        });
        let found = match found {
            Poll::Pending | Poll::Ready(Err(Closed::Device(DeviceError::Busy))) => {
                self.progress.resolving.add(index);
                return None;
            }
            Poll::Ready(found) => found,
        };
        self.slots.at(index)?.host = None;
        let started = found.and_then(|(path, source)| {
            self.cm
                .start(self.now, cm_id, &path, source)
                .map_err(|_| match host {
                    Host::Ip(ip) => Closed::NoRoute(ip),
                    Host::Gid(_) => Closed::Here,
                })
        });
        match started {
            Err(reason) if is_datagram => self
                .slots
                .announce(index, ConnectionState::LookupFailed(reason)),
            Err(reason) => self.slots.fail(index, reason),
            Ok(()) => {}
        }
        Some(started)
    }

    /// Forgets how a peer was found, if `reason` suggests that it is no longer there.
    pub(super) fn distrust_path(&mut self, cm_id: cm::ConnectionId, reason: Closed) {
        let is_elsewhere = match reason {
            Closed::Here | Closed::ByPeer | Closed::Device(_) => false,
            Closed::Rejected(why) => why == RejectReason::NO_LISTENER,
            _ => true,
        };
        if let (true, Ok(agreement)) = (is_elsewhere, self.cm.agreement(cm_id)) {
            let route = agreement.path.route;
            self.ports[route.port.index()]
                .sa
                .forget_paths(route.remote_gid);
            #[cfg(feature = "ip")]
            self.network.forget_neighbour(&route);
        }
    }

    /// The way back to the sender of a datagram, in the default partition.
    pub(super) fn route_back(
        &self,
        port: PortNumber,
        sender: &Sender,
        grh: Option<&[u8; GRH_LEN]>,
    ) -> Option<Route> {
        #[cfg(feature = "roce")]
        if self.is_ethernet(port) {
            return self.roce_route_back(port, sender, grh?);
        }
        let mut route = Route::to_lid(port, sender.lid());
        (route.service_level, route.path_bits) = (sender.service_level(), sender.path_bits());
        route.local_gid = self.device.port(port).ok()?.gid;
        if let Some(grh) = grh {
            let back = global_back(route.local_gid, grh);
            (route.global, route.remote_gid) = (true, back.destination);
            (route.traffic_class, route.flow_label) = (back.traffic_class, back.flow_label);
            route.hop_limit = back.hop_limit;
        }
        Some(route)
    }

    /// `route` in terms of the port's tables; None if they no longer hold its addresses.
    pub(super) fn card_path(&self, route: &Route) -> Option<queue::Path> {
        #[cfg(feature = "roce")]
        if let Some(ethernet) = route.ethernet {
            return self.roce_card_path(route, ethernet);
        }
        let index = self.ports[route.port.index()]
            .partitions
            .index_of(route.pkey);
        let path = queue::Path::infiniband(route.port, route.remote_lid)
            .source_bits(route.path_bits)
            .service_level(route.service_level)
            .pkey_index(index?);
        let global = Global::new(0, route.local_gid, route.remote_gid)
            .hop_limit(route.hop_limit)
            .traffic_class(route.traffic_class)
            .flow_label(route.flow_label);
        Some(if route.global {
            path.global(global)
        } else {
            path
        })
    }

    pub(super) fn full_card_path(&self, path: &Path) -> Result<queue::Path, Closed> {
        let card_path = self.card_path(&path.route);
        Ok(card_path
            .ok_or(Closed::PortLost(path.route.port))?
            .rate(path.rate))
    }

    pub(super) fn card_route(
        &self,
        agreement: &Agreement,
        terms: &Terms,
    ) -> Result<queue::Route, Closed> {
        let path = self.full_card_path(&agreement.path)?;
        let route = queue::Route::new(path, agreement.remote_qpn, agreement.path.mtu)
            .psns(agreement.send_psn, agreement.receive_psn)
            .read_depths(agreement.initiator_depth, agreement.responder_resources)
            .ack_timeout_code(terms.ack_timeout(agreement.ack_timeout))
            .retries(agreement.retry_count)
            .rnr_retries(agreement.rnr_retry_count);
        Ok(terms.rnr_code.map_or(route, |code| route.rnr_code(code)))
    }
}
