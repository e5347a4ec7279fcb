//! Addresses, GID tables and groups, for queue pairs that the program owns.

use core::net::IpAddr;
use core::task::{Poll, ready};

use bareverbs_hal::Platform;
use bareverbs_mlx4::{Gid, PortNumber, QKey, RoceVersion, queue};

use super::ipoib::join_broadcast;
use super::multicast::{Member, Owner};
use super::roce::VERSIONS;
use crate::net::{LinkAddress, ethernet_group};
use crate::node::verbs_cm::{PathRecord, VerbsCm};
use crate::options::DATAGRAM_KEY;
use crate::{Closed, DeviceError, Error, Group, IpAddress, Node, PortSpace};

impl<P: Platform> Node<P> {
    /// An entry of the port's GID table, unless it is empty. On Ethernet each address has two
    /// neighbouring ones, for RoCE v1 and v2. InfiniBand has one, which counts as v1.
    #[doc(alias = "ibv_query_gid")]
    pub fn gid(&self, port: PortNumber, index: u8) -> Option<(Gid, RoceVersion)> {
        if !self.is_ethernet(port) {
            let gid = self.device.port(port).ok()?.gid;
            return (index == 0).then_some((gid, RoceVersion::V1));
        }
        let own = self.gid_entry(port, index)?;
        Some((own.address.into(), own.roce?))
    }

    /// The path from an entry of an Ethernet port's GID table to a port or a group. Ask again after
    /// each poll until it is ready, which it is in bounded time.
    #[doc(alias = "ibv_resolve_eth_l2_from_gid")]
    pub fn resolve_gid(
        &mut self,
        port: PortNumber,
        source_index: u8,
        destination: Gid,
    ) -> Poll<Result<queue::Path, Error>> {
        let no_entry = DeviceError::Invalid("that entry of the GID table is empty");
        let source = self.gid_entry(port, source_index).ok_or(no_entry)?;
        let ip = destination.to_ip();
        self.poll_again = true;
        let mac = if ip.is_multicast() {
            ethernet_group(ip)
        } else {
            source.rank_for(ip).ok_or(Closed::NoRoute(ip))?;
            if !self.is_usable(&source, source.segment())? {
                return Poll::Pending;
            }
            let interface = &mut self.network.ports[port.index()].interface;
            match ready!(interface.resolve(self.now, &source, source.segment(), ip))? {
                LinkAddress::Ethernet(mac) => mac,
                LinkAddress::InfiniBand { .. } => return Poll::Ready(Err(no_entry.into())),
            }
        };
        let path = self.roce_path(&source, destination, mac)?;
        Poll::Ready(Ok(self.full_card_path(&path)?))
    }

    /// The address at `index` of an Ethernet port's GID table, tied to that entry's version.
    fn gid_entry(&self, port: PortNumber, index: u8) -> Option<IpAddress> {
        let (wanted, version) = (
            usize::from(index) / VERSIONS.len(),
            VERSIONS[usize::from(index) % VERSIONS.len()],
        );
        let mut claims = self.network.ports[port.index()].interface.claims();
        let (own, ..) = claims.find(|&(.., place)| place == wanted)?;
        Some(own.roce(version))
            .filter(|own| self.is_ethernet(port) && self.roce_version(own).is_ok())
    }
}

impl<P: Platform> VerbsCm<'_, P> {
    /// The address that `port` sends to `destination` from, if it has a route there.
    #[must_use]
    pub fn source_for(&self, port: PortNumber, destination: IpAddr) -> Option<IpAddr> {
        let interface = &self.0.network.ports[port.index()].interface;
        interface.route(destination, None).map(IpAddress::ip)
    }

    /// The Q_Key of datagrams in `space`. IPoIB's is that of the broadcast group.
    pub fn datagram_key(
        &mut self,
        port: PortNumber,
        space: PortSpace,
    ) -> Poll<Result<QKey, Error>> {
        if space != PortSpace::Ipoib || self.0.is_ethernet(port) {
            return Poll::Ready(Ok(DATAGRAM_KEY));
        }
        let (partition, node) = (self.default_partition(port), &mut *self.0);
        node.poll_again = true;
        let group = join_broadcast(&mut node.ports[port.index()].sa, node.now, partition);
        group.map_ok(|group| group.qkey).map_err(Error::from)
    }

    /// Has `port` be a member of `group`, and yields the way to it and its Q_Key. Attaching a queue
    /// pair is up to the program.
    ///
    /// Ask again after each poll until it is ready, and later to see whether that still holds. After
    /// any answer the port stays a member, or keeps trying, until it [leaves](Self::leave_group).
    #[doc(alias = "rdma_join_multicast")]
    pub fn join_group(
        &mut self,
        port: PortNumber,
        group: Group,
        space: PortSpace,
    ) -> Poll<Result<(PathRecord, QKey), Error>> {
        let qkey = ready!(self.datagram_key(port, space))?;
        let (partition, node) = (self.default_partition(port), &mut *self.0);
        let named = match group {
            // IPoIB's own groups lack the signature of rdma_cm's.
            Group::Ip(ip) if space == PortSpace::Ipoib && ip.is_multicast() => {
                match node.is_ethernet(port) {
                    true => group,
                    false => crate::net::ipoib_group(ip, partition).into(),
                }
            }
            _ => group,
        };
        node.poll_again = true;
        let owner = Owner::Program(group, space);
        let joined = node.member_of(owner, port, partition, qkey, named);
        let path = joined.and_then(|member| {
            if !node.network.members.iter().any(|old| old.is(owner, port)) {
                node.add_member(member)?;
            }
            node.group_path(&member)
        });
        match path {
            Err(error) if error.is_busy() => Poll::Pending,
            path => Poll::Ready(Ok((self.record(path?)?, qkey))),
        }
    }

    /// Undoes [`join_group`](Self::join_group), however often that was called.
    #[doc(alias = "rdma_leave_multicast")]
    pub fn leave_group(&mut self, port: PortNumber, group: Group, space: PortSpace) {
        let is_it = |member: &Member| member.is(Owner::Program(group, space), port);
        self.0.forget_members(&is_it);
        self.0.poll_again = true;
    }
}
