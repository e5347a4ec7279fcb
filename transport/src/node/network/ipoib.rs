//! Datagram IPoIB: a queue pair for each partition, in the broadcast group and in those of IPv6.

use core::net::{IpAddr, Ipv4Addr};
use core::task::{Poll, ready};

use bareverbs_hal::{Instant, Platform};
use bareverbs_mlx4::queue::{GRH_LEN, QpOptions};
use bareverbs_mlx4::{Gid, PKey, PortNumber, Qpn};
use smoltcp::wire::IPV6_LINK_LOCAL_ALL_NODES;

use super::frames::{Broadcast, Frames};
use super::setup::{SetUp, Step};
use super::{IpPort, Node};
use crate::net::{LinkAddress, MAX_LINKS, ipoib_group, solicited_node};
use crate::node::addressing::infiniband_path;
use crate::{Closed, sa};

/// Little traffic comes this way, and each buffer is large.
const SENDS: usize = 4;
/// The card reads 2 KiB ahead in a send queue. Long entries make that few, and each takes RAM.
const INLINE_BYTES: u32 = 128;

impl<P: Platform> SetUp<'_, P> {
    pub(super) fn ipoib(&mut self, partition: PKey) -> Step<LinkAddress> {
        let broadcast = ready!(self.join_broadcast_group(partition))?;
        ready!(self.join_ipv6_groups(partition))?;
        let qpn = ready!(self.create_ud_qp(&broadcast))?;
        ready!(self.attach())?;
        Poll::Ready(Ok(LinkAddress::InfiniBand {
            qpn,
            gid: broadcast.path.av.local_gid,
            partition,
        }))
    }

    /// The link is down until the port is in the group.
    fn join_broadcast_group(&mut self, partition: PKey) -> Step<sa::Group> {
        let (now, index) = (self.now, self.index);
        let joined = join_broadcast(&mut self.subnet.sa, now, partition);
        if joined.is_pending() {
            self.ip().interface.set_link_address(now, index, None);
        }
        joined
    }

    /// Asks for all of them at once.
    fn join_ipv6_groups(&mut self, partition: PKey) -> Step {
        let mut all = Poll::Ready(Ok(()));
        for gid in self.network.ports[self.port.index()].ipv6_groups(partition) {
            let joined = (self.subnet.sa).join(self.now, gid, sa::Join::Creating(partition, None));
            if joined.map_err(Closed::NoGroup)?.is_pending() {
                all = Poll::Pending;
            }
        }
        all
    }

    /// Replaces a queue pair that was made for a group with other parameters.
    fn create_ud_qp(&mut self, group: &sa::Group) -> Step<Qpn> {
        let path = infiniband_path(&self.subnet.pkeys, &group.path.av);
        let broadcast = Broadcast {
            path: (path.ok_or(Closed::PortLost(self.port))?).rate(group.path.rate),
            qkey: group.qkey,
            mtu: group.path.mtu.bytes(),
        };
        if let Some(frames) = &self.link().frames
            && frames.sender.broadcast == Some(broadcast)
        {
            return Poll::Ready(Ok(frames.qpn()));
        }
        self.network.close_link(self.port, self.index);
        let options = QpOptions::datagram(self.port, broadcast.qkey)
            .pkey_index(broadcast.path.pkey_index)
            .inline(INLINE_BYTES);
        // A datagram that does not fit would stop the queue pair, so there is room for any.
        let max_mtu = self.device.port(self.port).map_err(Closed::Device)?.max_mtu;
        let opened = Frames::open(self.device, options, SENDS, GRH_LEN + max_mtu.bytes());
        let (created, mut frames) = opened.map_err(Closed::Device)?;
        frames.sender.broadcast = Some(broadcast);
        self.link().frames = Some(frames);
        self.wait_for(created)
    }
}

/// Joins the broadcast group, whose parameters all other groups of the partition take.
pub(super) fn join_broadcast(
    sa: &mut sa::Client,
    now: Instant,
    partition: PKey,
) -> Step<sa::Group> {
    sa.join(now, broadcast_group(partition), sa::Join::Broadcast)
        .map_err(Closed::NoGroup)
}

pub(super) fn broadcast_group(partition: PKey) -> Gid {
    ipoib_group(Ipv4Addr::BROADCAST.into(), partition)
}

impl<P: Platform> IpPort<P> {
    /// The groups in which the port's IPv6 addresses are asked for and defended.
    fn ipv6_groups(&self, partition: PKey) -> impl Iterator<Item = Gid> {
        let addresses = self.interface.addresses().iter();
        addresses
            .filter(move |own| cfg!(feature = "ipv6") && own.segment().is_in(partition))
            .filter_map(|own| match own.address {
                IpAddr::V6(address) => Some([IPV6_LINK_LOCAL_ALL_NODES, solicited_node(address)]),
                IpAddr::V4(_) => None,
            })
            .flatten()
            .map(move |group| ipoib_group(group.into(), partition))
    }

    pub(super) fn ipoib_groups(&self, partition: PKey) -> impl Iterator<Item = Gid> {
        [broadcast_group(partition)]
            .into_iter()
            .chain(self.ipv6_groups(partition))
    }
}

impl<P: Platform> Node<P> {
    /// The partitions to have IP in: those that addresses name, and for the others the port's first.
    pub(super) fn ipoib_partitions(&self, port: PortNumber) -> heapless::Vec<PKey, MAX_LINKS> {
        let (table, addresses) = (&self.ports[port.index()].pkeys, self.addresses(port));
        let named = addresses.iter().filter_map(|own| own.partition);
        let wants_any = addresses.iter().any(|own| own.partition.is_none());
        let mut chosen = heapless::Vec::new();
        for partition in named.chain(table.iter().filter(|_| wants_any)) {
            if table.index_of(partition).is_some() && !chosen.contains(&partition) {
                _ = chosen.push(partition);
            }
        }
        chosen
    }

    /// Tells the subnet manager of the groups that neither IP nor an endpoint needs any more.
    pub(super) fn leave_unused_groups(&mut self, port: PortNumber) {
        let (network, own) = (&self.network, &self.network.ports[port.index()]);
        self.ports[port.index()].sa.leave_unless(&|gid| {
            let mut partitions = own.links.iter().filter_map(|link| link.partition);
            partitions.any(|partition| own.ipoib_groups(partition).any(|group| group == gid))
                || network.members.iter().any(|member| member.needs(port, gid))
        });
    }
}
