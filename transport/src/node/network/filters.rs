//! The addresses that each link's queue pair is attached to.

use bareverbs_hal::Platform;
use bareverbs_mlx4::{Device, LinkLayer, Pending, PortNumber, Qpn};

use super::{Node, Step};
use crate::{Closed, DeviceError, IpError};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Target {
    #[cfg(feature = "roce")]
    Mac(bareverbs_mlx4::MacAddress),
    #[cfg(feature = "ipoib")]
    Group(bareverbs_mlx4::Gid),
}

/// One of the card's multicast attachments.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Filter {
    pub(super) link: (PortNumber, usize),
    target: Target,
}

impl Filter {
    fn set<P: Platform>(
        self,
        device: &mut Device<P>,
        qpn: Qpn,
        is_on: bool,
    ) -> Result<Pending<()>, DeviceError> {
        match (self.target, is_on) {
            #[cfg(feature = "roce")]
            (Target::Mac(mac), true) => device.attach_mac(self.link.0, qpn, mac),
            #[cfg(feature = "roce")]
            (Target::Mac(mac), false) => device.detach_mac(self.link.0, qpn, mac),
            #[cfg(feature = "ipoib")]
            (Target::Group(gid), true) => device.attach_multicast(qpn, gid),
            #[cfg(feature = "ipoib")]
            (Target::Group(gid), false) => device.detach_multicast(qpn, gid),
        }
    }
}

impl<P: Platform> Node<P> {
    /// The addresses that a link should receive for, some perhaps twice.
    fn targets(&self, (port, link): (PortNumber, usize)) -> impl Iterator<Item = Target> {
        let own = &self.network.ports[port.index()];
        let status = self.device.port(port).ok().zip(own.links[link].partition);
        let on = move |layer| status.filter(|(status, _)| status.link_layer == layer);
        let targets = core::iter::empty();
        #[cfg(feature = "roce")]
        let targets = targets.chain(on(LinkLayer::Ethernet).into_iter().flat_map(|(status, _)| {
            let all_nodes = smoltcp::wire::IPV6_LINK_LOCAL_ALL_NODES.into();
            let groups = [all_nodes].into_iter().chain(own.interface.groups());
            [status.mac, bareverbs_mlx4::MacAddress::BROADCAST]
                .into_iter()
                .chain(groups.map(crate::net::ethernet_group))
                .map(Target::Mac)
        }));
        #[cfg(feature = "ipoib")]
        let targets = targets.chain(
            (on(LinkLayer::InfiniBand).into_iter())
                .flat_map(|(_, partition)| own.ipoib_groups(partition).map(Target::Group)),
        );
        targets
    }

    /// The attachments that all links take, once they are set up.
    pub(super) fn filters_needed(&self) -> usize {
        let links = |port| (0..crate::net::MAX_LINKS).map(move |link| (port, link));
        let all = PortNumber::ALL.into_iter().flat_map(links);
        all.map(|link| self.targets(link).count()).sum()
    }

    /// Detaches a link from one address that it no longer needs, or attaches it to one that it
    /// lacks. None if all is as it should be.
    pub(super) fn attach_step(
        &mut self,
        port: PortNumber,
        link: usize,
    ) -> Result<Option<Step>, Closed> {
        let Some(frames) = &self.network.ports[port.index()].links[link].frames else {
            return Ok(None);
        };
        let (qpn, link, filters) = (frames.qpn(), (port, link), &self.network.filters);
        let own = || filters.iter().filter(|filter| filter.link == link);
        let is_unused = |old: &&Filter| self.targets(link).all(|new| new != old.target);
        let unused = own().find(is_unused).copied();
        let missing = self
            .targets(link)
            .find(|&new| own().all(|old| old.target != new));
        let Some(filter) = unused.or(missing.map(|target| Filter { link, target })) else {
            return Ok(None);
        };
        if unused.is_none() && filters.len() == filters.capacity() {
            return Err(Closed::Ip(IpError::TooManyMemberships(filters.capacity())));
        }
        let command = filter.set(&mut self.device, qpn, unused.is_none());
        let command = command.map_err(Closed::Device)?;
        match unused {
            Some(_) => self.network.filters.retain(|old| *old != filter),
            None => drop(self.network.filters.push(filter)),
        }
        Ok(Some(Step::Taken(command)))
    }
}
