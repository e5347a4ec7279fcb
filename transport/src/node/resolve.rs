//! From a host to a path.

use core::net::IpAddr;
use core::task::Poll;
use core::time::Duration;

use bareverbs_hal::{Instant, OutOfTableMemory, Platform, TableMemory};
use bareverbs_mlx4::{PortNumber, PortState};

use super::worklist::Worklist;
use super::{BUDGET, Node};
use crate::address::Host;
use crate::options::Terms;
use crate::path::Path;
use crate::sa::PathQuery;
use crate::{Closed, ConnectionState, DeviceError, Error, RejectReason, cm};

/// A query that found its table full hears nothing when there is room, so all are tried this often.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// The connections that need a path.
pub(super) struct Resolver<P: Platform> {
    waiting: Worklist,
    /// How many of them have not been tried since something last changed.
    untried: usize,
    next_retry: Instant,
    /// [`Node::resolve_paths`], from the first [`Node::connect`] on, so that an image that only
    /// listens does not link the 9 KiB that find paths.
    run: Option<fn(&mut Node<P>)>,
}

impl<P: Platform> Resolver<P> {
    pub(super) fn new(
        memory: &mut dyn TableMemory,
        connections: usize,
    ) -> Result<Self, OutOfTableMemory> {
        Ok(Self {
            waiting: Worklist::new(memory, connections)?,
            untried: 0,
            next_retry: Instant::ZERO,
            run: None,
        })
    }

    pub(super) fn add(&mut self, index: usize) {
        self.run = Some(Node::resolve_paths);
        self.waiting.add(index);
        self.retry_all();
    }

    /// Something has happened that may have found a path, or shown that there is none.
    pub(super) fn retry_all(&mut self) {
        self.untried = self.waiting.len();
    }

    pub(super) fn deadline(&self) -> Instant {
        match (self.waiting.len(), self.untried) {
            (0, _) => Instant::NEVER,
            (_, 0) => self.next_retry,
            _ => Instant::ZERO,
        }
    }
}

pub(super) fn table_bytes(connections: usize) -> usize {
    Worklist::table_bytes(connections)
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
    /// It is asked again after each [`Resolver::retry_all`] until it is ready, and must become ready
    /// in bounded time.
    pub(super) fn resolve(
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
        let sa = &mut self.ports[port.index()].sa;
        let reserved = sa.reserve_path(self.device.table_memory(), self.slots.capacity());
        reserved.map_err(|error| Closed::Device(error.into()))?;
        match host {
            #[cfg(feature = "roce")]
            Host::Gid(gid) if self.is_ethernet(port) => self
                .resolve_ip(port, gid.to_ip(), query)
                .map_ok(|(path, _)| (path, None)),
            Host::Gid(destination) => {
                let query = PathQuery {
                    destination,
                    prefers_first: self.ports[port.index()].pkeys.iter().nth(1).is_some(),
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

    pub(super) fn advance_resolver(&mut self) {
        if self.resolver.next_retry <= self.now {
            self.resolver.retry_all();
            self.resolver.next_retry = self.now + RETRY_INTERVAL;
        }
        if let (1.., Some(resolve_paths)) = (self.resolver.untried, self.resolver.run) {
            resolve_paths(self);
        }
    }

    fn resolve_paths(&mut self) {
        let (mut budget, mut has_failed) = (BUDGET, false);
        while self.resolver.untried > 0 && budget > 0 {
            (self.resolver.untried, budget) = (self.resolver.untried - 1, budget - 1);
            if let Some(index) = self.resolver.waiting.take()
                && let Some(Err(reason)) = self.resolve_one(index)
                && !matches!(reason, Closed::NoRoute(_) | Closed::PortLost(_))
                && !core::mem::replace(&mut has_failed, true)
            {
                // A failed search is remembered only for this instant, and others may wait for it.
                self.resolver.retry_all();
                budget = self.resolver.untried;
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
            policy.mark(&mut path.av);
            self.check_partition(port, path.av.pkey)?;
            if is_datagram {
                self.set_endpoint_pkey(index, path.av.pkey)?;
            }
            Ok((path, source))
        });
        let found = match found {
            Poll::Pending | Poll::Ready(Err(Closed::Device(DeviceError::Busy))) => {
                self.resolver.waiting.add(index);
                // A question for a neighbour or for the subnet administrator may be due.
                self.poll_again = true;
                return None;
            }
            Poll::Ready(found) => found,
        };
        self.slots.at(index)?.host = None;
        self.owes_turn = true;
        let started = found.and_then(|(path, source)| {
            log!(debug, "the path to {} has MTU {}", path.av.peer(), path.mtu);
            self.cm
                .start(self.now, cm_id, &path, source)
                .map_err(|_| match host {
                    Host::Ip(ip) => Closed::NoRoute(ip),
                    // It needs no source address, so the attempt has been given up meanwhile.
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
    pub(super) fn invalidate_path(&mut self, cm_id: cm::ConnectionId, reason: Closed) {
        let is_elsewhere = match reason {
            Closed::Here | Closed::ByPeer | Closed::Device(_) => false,
            Closed::Rejected(why) => why == RejectReason::NO_LISTENER,
            _ => true,
        };
        if let (true, Ok(agreement)) = (is_elsewhere, self.cm.agreement(cm_id)) {
            let av = agreement.path.av;
            log!(debug, "forgetting the path to {}", av.peer());
            self.ports[av.port.index()].sa.forget_paths(av.remote_gid);
            #[cfg(feature = "ip")]
            self.network.forget_neighbour(&av);
        }
    }
}
