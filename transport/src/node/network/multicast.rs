//! Multicast groups for the program's datagram endpoints.

use bareverbs_hal::Platform;
use bareverbs_mlx4::queue::Destination;
use bareverbs_mlx4::{Gid, LinkLayer, PKey, Pending, PortNumber, PortState, QKey, Qpn};

use super::Node;
use crate::list::List;
use crate::path::Path;
use crate::{Closed, ConnectionId, DeviceError, Error, Group, IpError};

/// An Ethernet port also listens for the queries about a group, and for those about all groups.
const FILTERS_PER_GROUP: usize = 2;

/// For whom a port is in a group.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Owner {
    Endpoint(ConnectionId),
    /// The program's own queue pairs, which know the group by this name.
    #[cfg(feature = "verbs-cm")]
    Program(Group, crate::PortSpace),
}

impl Owner {
    fn endpoint(self) -> Option<ConnectionId> {
        match self {
            Self::Endpoint(endpoint) => Some(endpoint),
            #[cfg(feature = "verbs-cm")]
            Self::Program(..) => None,
        }
    }
}

/// A membership of a group.
#[derive(Clone, Copy)]
#[cfg_attr(not(all(feature = "ipoib", feature = "roce")), allow(dead_code))]
pub(super) struct Member {
    owner: Owner,
    group: Group,
    port: PortNumber,
    partition: PKey,
    vlan: Option<u16>,
    gid: Gid,
    qkey: QKey,
    /// The group's LID, or why the port is no longer in it. None until the first join succeeds.
    outcome: Option<Result<bareverbs_mlx4::Lid, crate::SaError>>,
    has_changed: bool,
}

#[cfg(feature = "ipoib")]
impl Member {
    /// Whether it keeps `port` in the group `gid`.
    pub(super) fn needs(&self, port: PortNumber, gid: Gid) -> bool {
        self.port == port
            && [self.gid, super::ipoib::broadcast_group(self.partition)].contains(&gid)
    }

    #[cfg(feature = "verbs-cm")]
    pub(super) fn is(&self, owner: Owner, port: PortNumber) -> bool {
        (self.owner, self.port) == (owner, port)
    }

    pub(super) fn take_event(&mut self) -> Option<crate::Event> {
        let has_changed = core::mem::take(&mut self.has_changed);
        let endpoint = self.owner.endpoint()?;
        Some(match self.outcome.filter(|_| has_changed)? {
            Ok(_) => crate::Event::GroupRejoined(endpoint, self.group),
            Err(why) => crate::Event::GroupLost(endpoint, self.group, why),
        })
    }

    fn join(
        &self,
        sa: &mut crate::sa::Client,
        now: bareverbs_hal::Instant,
    ) -> core::task::Poll<Result<Path, crate::SaError>> {
        let how = crate::sa::Join::Creating(self.partition, Some(self.qkey));
        sa.join(now, self.gid, how).map_ok(|group| group.path)
    }
}

impl<P: Platform> Node<P> {
    /// Has a datagram endpoint receive what is sent to `group`, and yields where to send to it.
    ///
    /// On InfiniBand this [is busy](Error::is_busy) until the subnet manager has answered; a group
    /// that does not exist is created, in the endpoint's partition. When the manager changes, the
    /// port joins again for as long as that takes. An [`Event`](crate::Event) says if it is refused,
    /// and when to call this again for a new destination.
    #[doc(alias("rdma_join_multicast", "ibv_attach_mcast"))]
    pub fn join_multicast(
        &mut self,
        endpoint: impl Into<ConnectionId>,
        group: impl Into<Group>,
    ) -> Result<Pending<Destination>, Error> {
        let endpoint = endpoint.into();
        let member = self.member(endpoint, group.into())?;
        let is_it = |old: &Member| (old.owner, old.gid) == (member.owner, member.gid);
        self.poll_again = true;
        // Recorded first, so that a join that is given up half-way is left with the endpoint.
        if !self.network.members.iter().any(is_it) {
            self.add_member(member)?;
            self.slots.get_mut(endpoint)?.terms.policy.partition = Some(member.partition);
        }
        let joined = self.group_path(&member).and_then(|mut path| {
            let slot = self.slots.get(endpoint)?;
            slot.terms.policy.mark(&mut path.av);
            let card_path = self.full_card_path(&path)?;
            let destination = Destination::new(slot.pd()?, &card_path, Qpn::MULTICAST, member.qkey);
            let qpn = endpoint.qp().number();
            let attached = self.device.attach_multicast(qpn, member.gid)?;
            for own in self.network.members.iter_mut().filter(|old| is_it(old)) {
                own.outcome = Some(Ok(path.av.remote_lid));
            }
            Ok(attached.with(destination))
        });
        if joined.as_ref().is_err_and(|error| !error.is_busy()) {
            self.forget_members(&|old| is_it(old) && old.outcome.is_none());
        }
        joined
    }

    /// Undoes [`join_multicast`](Self::join_multicast). An endpoint that is dropped leaves by itself.
    #[doc(alias("rdma_leave_multicast", "ibv_detach_mcast"))]
    pub fn leave_multicast(
        &mut self,
        endpoint: impl Into<ConnectionId>,
        group: impl Into<Group>,
    ) -> Result<Pending<()>, Error> {
        let (endpoint, group) = (endpoint.into(), group.into());
        if !self.slots.get(endpoint)?.is_datagram() {
            return Err(Error::NotDatagram);
        }
        let is_it = |old: &Member| {
            old.owner == Owner::Endpoint(endpoint) && [old.group, old.gid.into()].contains(&group)
        };
        let Some(gid) = self
            .network
            .members
            .iter()
            .find(|old| is_it(old))
            .map(|old| old.gid)
        else {
            return Ok(Pending::ready(()));
        };
        let detached = self.device.detach_multicast(endpoint.qp().number(), gid)?;
        self.forget_members(&is_it);
        self.poll_again = true;
        Ok(detached)
    }

    /// Leaves the groups of an endpoint whose queue pair is gone.
    pub(in crate::node) fn leave_groups(&mut self, index: usize) {
        self.forget_members(&|member| {
            member
                .owner
                .endpoint()
                .is_some_and(|id| id.index() == index)
        });
    }

    pub(super) fn add_member(&mut self, member: Member) -> Result<(), Error> {
        let is_ethernet = self.port(member.port)?.link_layer == LinkLayer::Ethernet;
        let (most, needed_by_ip) = (
            self.network.filters.capacity(),
            self.network.filters_needed(&self.device),
        );
        let network = &mut self.network;
        if network.members.capacity() == 0 {
            network.members = List::new(self.device.table_memory(), most)?;
        }
        // Running out later would cost the port its IP addresses.
        let needed = 1 + usize::from(is_ethernet) * FILTERS_PER_GROUP;
        if network.members.len() + needed_by_ip + needed > most {
            return Err(IpError::TooManyMemberships(most).into());
        }
        self.network.members.push(member);
        self.subscribe(&member, true);
        Ok(())
    }

    pub(super) fn forget_members(&mut self, is_leaving: &dyn Fn(&Member) -> bool) {
        loop {
            let Some(&gone) = self.network.members.iter().find(|old| is_leaving(old)) else {
                return;
            };
            self.network
                .members
                .retain(|old| !(is_leaving(old) && old.gid == gone.gid));
            self.subscribe(&gone, false);
        }
    }

    /// Has the network hear that `member` has come or gone.
    fn subscribe(&mut self, member: &Member, _joins: bool) {
        #[cfg(feature = "roce")]
        if self.is_ethernet(member.port) {
            let interface = &mut self.network.ports[member.port.index()].interface;
            interface.subscribe(member.vlan, member.gid.to_ip(), _joins);
        }
        #[cfg(feature = "ipoib")]
        self.leave_unused_groups(member.port);
        self.network.review(member.port);
    }

    /// Notes the groups that the subnet manager has refused, admitted again or moved.
    #[cfg(feature = "ipoib")]
    pub(super) fn follow_groups(&mut self, port: PortNumber) {
        use core::task::Poll::Ready;
        if !self
            .device
            .port(port)
            .is_ok_and(|status| status.link_layer == LinkLayer::InfiniBand)
        {
            return;
        }
        let members = self.network.members.iter_mut();
        for member in members.filter(|member| member.port == port && member.outcome.is_some()) {
            let outcome = match member.join(&mut self.ports[port.index()].sa, self.now) {
                // A manager that is silent may only be busy with its first sweep.
                Ready(outcome) if outcome != Err(crate::SaError::NoAnswer) => {
                    Some(outcome.map(|path| path.av.remote_lid))
                }
                _ => continue,
            };
            member.has_changed |= core::mem::replace(&mut member.outcome, outcome) != outcome;
        }
    }

    fn member(&self, endpoint: ConnectionId, group: Group) -> Result<Member, Error> {
        let slot = self.slots.get(endpoint)?;
        if !slot.is_datagram() {
            return Err(Error::NotDatagram);
        }
        self.ensure_open(endpoint)?;
        let (port, partition) = (slot.terms.port, slot.terms.policy.entry.1);
        let (owner, qkey) = (Owner::Endpoint(endpoint), slot.terms.offer.qkey);
        self.member_of(owner, port, partition, qkey, group)
    }

    pub(super) fn member_of(
        &self,
        owner: Owner,
        port: PortNumber,
        partition: PKey,
        qkey: QKey,
        group: Group,
    ) -> Result<Member, Error> {
        let gid = match (group, self.port(port)?.link_layer) {
            (Group::Gid(gid), _) if gid.is_multicast() => gid,
            #[cfg(feature = "ipoib")]
            (Group::Ip(ip), LinkLayer::InfiniBand) if ip.is_multicast() => {
                // One byte of the signature sets rdma_cm's groups apart from IPoIB's own.
                const RDMA_CM: u8 = 1;
                let mut octets = crate::net::ipoib_group(ip, partition).octets();
                let [_, _, _, signature, ..] = &mut octets;
                *signature = RDMA_CM;
                Gid::new(octets)
            }
            #[cfg(feature = "roce")]
            (Group::Ip(ip), LinkLayer::Ethernet) if ip.is_multicast() => {
                /// RoCE v1 has no IPv4 header, so its groups take the form of IPv6 ones.
                const GLOBAL_GROUP: u64 = 0xff0e << 48;
                let gid = Gid::from(ip);
                let is_v1 =
                    self.roce_version(self.group_source(port, gid)?)? == crate::RoceVersion::V1;
                if is_v1 && ip.is_ipv4() {
                    Gid::from_parts(GLOBAL_GROUP, gid.guid())
                } else {
                    gid
                }
            }
            _ => {
                return Err(
                    IpError::InvalidAddress("it names no multicast group of this port").into(),
                );
            }
        };
        let state = self.port(port)?.state;
        if state != PortState::Active {
            return Err(Error::PortNotActive { port, state });
        }
        let vlan = match self.port(port)?.link_layer {
            #[cfg(feature = "roce")]
            LinkLayer::Ethernet => self.group_source(port, gid)?.vlan,
            #[cfg(feature = "ipoib")]
            LinkLayer::InfiniBand if !self.ports[port.index()].pkeys.is_settled() => {
                return Err(DeviceError::Busy.into());
            }
            _ => None,
        };
        Ok(Member {
            owner,
            group,
            port,
            partition,
            vlan,
            gid,
            qkey,
            outcome: None,
            has_changed: false,
        })
    }

    /// The address that datagrams to a group come from: the first of its IP version.
    #[cfg(feature = "roce")]
    fn group_source(&self, port: PortNumber, group: Gid) -> Result<&crate::IpAddress, Error> {
        const MAPPED_IPV4: u64 = 0xffff;
        let is_v4 = group.guid().get() >> u32::BITS == MAPPED_IPV4;
        let source = self
            .addresses(port)
            .iter()
            .find(|own| own.address.is_ipv4() == is_v4);
        Ok(source.ok_or(Closed::NoRoute(group.to_ip()))?)
    }

    pub(super) fn group_path(&mut self, member: &Member) -> Result<Path, Error> {
        let port = member.port;
        match self.port(port)?.link_layer {
            #[cfg(feature = "ipoib")]
            LinkLayer::InfiniBand => {
                let sa = &mut self.ports[port.index()].sa;
                if super::ipoib::join_broadcast(sa, self.now, member.partition)?.is_ready()
                    && let core::task::Poll::Ready(path) = member.join(sa, self.now)
                {
                    return Ok(path.map_err(Closed::NoGroup)?);
                }
                Err(DeviceError::Busy.into())
            }
            #[cfg(feature = "roce")]
            LinkLayer::Ethernet => {
                let source = self.group_source(port, member.gid)?;
                if !self.is_usable(source, source.segment())? {
                    return Err(DeviceError::Busy.into());
                }
                let mac = crate::net::ethernet_group(member.gid.to_ip());
                Ok(self.roce_path(source, member.gid, mac)?)
            }
            #[cfg(not(all(feature = "ipoib", feature = "roce")))]
            _ => Err(DeviceError::Invalid("multicast needs the `ipoib` or `roce` feature").into()),
        }
    }
}
