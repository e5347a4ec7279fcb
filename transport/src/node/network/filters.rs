//! The addresses that each link's queue pair is attached to.

use core::task::Poll;

use bareverbs_hal::Platform;
use bareverbs_mlx4::{Device, LinkLayer, Pending, PortNumber, Qpn};

use super::Network;
use super::setup::{SetUp, Step};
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

impl<P: Platform> Network<P> {
    /// The addresses that a link should receive for, some perhaps twice.
    fn targets(
        &self,
        device: &Device<P>,
        (port, link): (PortNumber, usize),
    ) -> impl Iterator<Item = Target> {
        let own = &self.ports[port.index()];
        let status = device.port(port).ok().zip(own.links[link].partition);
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
    pub(super) fn filters_needed(&self, device: &Device<P>) -> usize {
        let links = |port| (0..crate::net::MAX_LINKS).map(move |link| (port, link));
        let all = PortNumber::ALL.into_iter().flat_map(links);
        all.map(|link| self.targets(device, link).count()).sum()
    }
}

impl<P: Platform> SetUp<'_, P> {
    /// Detaches the link from each address that it no longer needs, then attaches it to each that
    /// it lacks.
    pub(super) fn attach(&mut self) -> Step {
        let Some(qpn) = self.link().frames.as_ref().map(|frames| frames.qpn()) else {
            return Poll::Ready(Ok(()));
        };
        let (link, filters) = ((self.port, self.index), &self.network.filters);
        let own = || filters.iter().filter(|filter| filter.link == link);
        let targets = || self.network.targets(self.device, link);
        let unused = (own().copied()).find(|old| targets().all(|new| new != old.target));
        let missing = targets().find(|&new| own().all(|old| old.target != new));
        let Some(filter) = unused.or(missing.map(|target| Filter { link, target })) else {
            return Poll::Ready(Ok(()));
        };
        if unused.is_none() && filters.len() == filters.capacity() {
            return Poll::Ready(Err(Closed::Ip(IpError::TooManyMemberships(
                filters.capacity(),
            ))));
        }
        let command = filter.set(self.device, qpn, unused.is_none());
        let command = command.map_err(Closed::Device)?;
        match unused {
            Some(_) => self.network.filters.retain(|old| *old != filter),
            None => drop(self.network.filters.push(filter)),
        }
        self.wait_for(command)
    }
}
