//! A port's IP addresses, and the routes that start from them.

use core::net::IpAddr;
use core::task::{Poll, ready};

use bareverbs_hal::Platform;
use bareverbs_mlx4::{LinkLayer, PKey, PortNumber};

use super::{Link, Network, Node};
use crate::net::{AddressState, LinkAddress, Segment};
use crate::path::{AddressVector, Path};
use crate::sa::PathQuery;
use crate::{Closed, Error, IpAddress, IpError};

impl<P: Platform> Link<P> {
    fn is_in(&self, segment: Segment) -> bool {
        self.partition
            .is_some_and(|partition| segment.is_in(partition))
    }

    /// Whether the subnet manager has said that the port cannot have IP in this partition.
    fn is_refused(&self) -> bool {
        match self.failure {
            #[cfg(feature = "ipoib")]
            Some(Closed::NoGroup(why)) => why != crate::SaError::NoAnswer,
            _ => false,
        }
    }
}

impl<P: Platform> Network<P> {
    /// Whether the port that `from` leads to has `address` in that partition and VLAN.
    pub(in crate::node) fn has_address(&self, from: &AddressVector, address: IpAddr) -> bool {
        let port = &self.ports[from.port.index()];
        let heard = Segment {
            vlan: from.ethernet.and_then(|ethernet| ethernet.vlan),
            partition: Some(from.pkey),
        };
        port.links
            .iter()
            .any(|link| link.is_in(heard) && !link.is_refused())
            && port.interface.claims().any(|(own, state, _)| {
                own.address == address
                    && own.segment().covers(heard)
                    && state != AddressState::Duplicate
            })
    }

    /// Has the neighbour that `av` leads to asked for anew.
    pub(in crate::node) fn forget_neighbour(&mut self, av: &AddressVector) {
        self.ports[av.port.index()]
            .interface
            .forget(&|hardware| match hardware {
                #[cfg(feature = "roce")]
                LinkAddress::Ethernet(mac) => {
                    av.ethernet.is_some_and(|ethernet| ethernet.mac == mac)
                }
                LinkAddress::InfiniBand { gid, .. } => gid == av.remote_gid,
            });
    }
}

impl<P: Platform> Node<P> {
    /// Gives a port an IP address, at any time. The address outlasts a [restart](Self::restart).
    ///
    /// The port asks for 0.3 s whether another host has the address. It then answers ARP, neighbour
    /// discovery and ping, and can connect and be connected to by IP. What the card cannot do is an
    /// error here if it is running, and otherwise in [`ip_ready`](Self::ip_ready).
    ///
    /// Adding an address again changes its settings, or tries again for one that was taken.
    pub fn add_address(&mut self, address: IpAddress) -> Result<(), Error> {
        if self.device.ensure_running().is_ok() {
            self.check_address(&address)?;
        }
        self.network.ports[address.port.index()]
            .interface
            .add(address)?;
        self.poll_again = true;
        self.network.start_over(address.port);
        Ok(())
    }

    /// Takes an address from its port, VLAN and partition.
    ///
    /// On InfiniBand, connections live on. On Ethernet the address is their GID, so this is refused
    /// until they have closed, and datagram destinations that were made from it must not be used.
    pub fn remove_address(&mut self, address: IpAddress) -> Result<(), Error> {
        #[cfg(feature = "roce")]
        if self.has_connections(&address) {
            return Err(IpError::HasConnections(address.address).into());
        }
        self.network.ports[address.port.index()]
            .interface
            .remove(&address)?;
        self.poll_again = true;
        self.network.start_over(address.port);
        Ok(())
    }

    #[cfg(feature = "roce")]
    fn has_connections(&mut self, own: &IpAddress) -> bool {
        (0..self.slots.capacity()).any(|index| {
            let is_open = |slot: &&mut crate::node::slots::Slot| {
                !slot.is_datagram() && !matches!(slot.state, crate::ConnectionState::Closed(_))
            };
            let cm_id = self
                .slots
                .at(index)
                .filter(is_open)
                .and_then(|slot| slot.cm_id);
            let terms = cm_id.and_then(|id| self.cm.agreement(id).ok());
            terms.map(|terms| terms.path.av).is_some_and(|av| {
                (av.port, av.local_gid) == (own.port, own.address.into())
                    && av
                        .ethernet
                        .is_some_and(|ethernet| ethernet.vlan == own.vlan)
            })
        })
    }

    /// A port's IP addresses. An Ethernet port gives itself a link-local one, which is its GID.
    pub fn addresses(&self, port: PortNumber) -> &[IpAddress] {
        self.network.ports[port.index()].interface.addresses()
    }

    /// Whether peers can find the port by each of its addresses, or why they cannot.
    pub fn ip_ready(&self, port: PortNumber) -> Result<bool, Error> {
        let mut is_ready = !self.addresses(port).is_empty();
        for own in self.addresses(port) {
            is_ready &= self.is_usable(own, own.segment())?;
        }
        Ok(is_ready)
    }

    /// Whether `own` can be used in `segment` yet, or why it cannot be.
    pub(super) fn is_usable(&self, own: &IpAddress, segment: Segment) -> Result<bool, Closed> {
        let port = &self.network.ports[own.port.index()];
        port.fault.map_or(Ok(()), Err)?;
        if let Some(partition) = segment.partition {
            self.check_partition(own.port, partition)?;
        }
        let links = || port.links.iter().filter(|link| link.is_in(segment));
        let mut sound = links().filter(|link| link.failure.is_none()).peekable();
        match (port.interface.state(own), links().next(), sound.peek()) {
            (Some(AddressState::Duplicate), ..) => {
                Err(Closed::Ip(IpError::AddressInUse(own.address)))
            }
            (
                _,
                Some(Link {
                    failure: Some(reason),
                    ..
                }),
                None,
            ) => Err(*reason),
            (_, None, _) if port.needs_review || !self.knows_partitions(own.port) => Ok(false),
            (_, None, _) => Err(Closed::Ip(IpError::TooManyPartitions)),
            (state, ..) => {
                Ok(state == Some(AddressState::Assigned) && sound.all(|link| link.is_ready))
            }
        }
    }

    pub(super) fn check_address(&self, address: &IpAddress) -> Result<(), Closed> {
        let invalid = |why| Err(Closed::Ip(IpError::InvalidAddress(why)));
        let status = self.device.port(address.port).map_err(Closed::Device)?;
        match status.link_layer {
            #[cfg(feature = "roce")]
            LinkLayer::Ethernet if address.partition.is_some_and(|key| key != PKey::DEFAULT) => {
                invalid("an Ethernet port has VLANs, and no partition but the default one")
            }
            #[cfg(feature = "roce")]
            LinkLayer::Ethernet => self.roce_version(address).map(drop).map_err(Closed::Device),
            #[cfg(feature = "ipoib")]
            LinkLayer::InfiniBand if address.vlan.is_none() && address.roce.is_none() => Ok(()),
            #[cfg(feature = "ipoib")]
            LinkLayer::InfiniBand => invalid("an InfiniBand port has neither VLANs nor RoCE"),
            #[cfg(not(all(feature = "ipoib", feature = "roce")))]
            _ => invalid("this kind of port needs the `ipoib` or `roce` feature"),
        }
    }

    /// Refuses a destination that the port's route to it cannot reach.
    pub(in crate::node) fn check_route(
        &self,
        port: PortNumber,
        destination: IpAddr,
        partition: Option<PKey>,
    ) -> Result<(), Error> {
        match self.network.ports[port.index()]
            .interface
            .route(destination, partition)
        {
            Some(source) if source.has_broadcast(destination) => Err(Error::NoHost),
            Some(source) => Ok(self.check_routable(source, destination)?),
            None => Ok(()),
        }
    }

    fn check_routable(&self, _source: &IpAddress, _destination: IpAddr) -> Result<(), Closed> {
        #[cfg(feature = "roce")]
        if self.is_ethernet(_source.port)
            && !_source.is_on_link(_destination)
            && self.roce_version(_source) == Ok(crate::RoceVersion::V1)
        {
            return Err(Closed::Ip(IpError::NotRoutable(_destination)));
        }
        Ok(())
    }

    /// The path from `port` to `destination`, and the address to use as the source.
    pub(in crate::node) fn resolve_ip(
        &mut self,
        port: PortNumber,
        destination: IpAddr,
        query: PathQuery,
    ) -> Poll<Result<(Path, IpAddr), Closed>> {
        let own = &self.network.ports[port.index()];
        let Some(&source) = own.interface.route(destination, query.partition) else {
            // An Ethernet port has no link-local address until it is set up.
            let [link, ..] = &own.links;
            let is_ethernet = |status: &crate::PortStatus| status.link_layer == LinkLayer::Ethernet;
            return match own.fault.or(link.failure) {
                Some(reason) => Poll::Ready(Err(reason)),
                None if !link.is_ready && self.device.port(port).is_ok_and(is_ethernet) => {
                    Poll::Pending
                }
                None => Poll::Ready(Err(Closed::NoRoute(destination))),
            };
        };
        self.check_routable(&source, destination)?;
        let segment = Segment {
            partition: query.partition.or(source.partition),
            ..source.segment()
        };
        if !self.is_usable(&source, segment)? {
            return Poll::Pending;
        }
        let interface = &mut self.network.ports[port.index()].interface;
        let reserved =
            interface.reserve_neighbour(self.device.table_memory(), self.slots.capacity());
        reserved.map_err(|error| Closed::Device(error.into()))?;
        let neighbour = interface.resolve(self.now, &source, segment, destination);
        let path = match ready!(neighbour).map_err(Closed::Ip)? {
            #[cfg(feature = "roce")]
            LinkAddress::Ethernet(mac) => {
                (self.roce_path(&source, destination.into(), mac)).map_err(Closed::Device)
            }
            neighbour @ LinkAddress::InfiniBand { gid, partition, .. } => {
                let query = PathQuery {
                    destination: gid,
                    partition: Some(partition),
                    is_ipv4: destination.is_ipv4(),
                    ..query
                };
                let path = ready!(self.ports[port.index()].sa.path(self.now, query));
                if path.is_err() {
                    interface.forget(&|found| found == neighbour);
                }
                path.map_err(Closed::NoPath)
            }
        };
        Poll::Ready(path.map(|path| (path, source.address)))
    }
}
