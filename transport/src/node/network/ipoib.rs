//! Datagram IPoIB: a queue pair for each partition, in the broadcast group and in those of IPv6.

use core::net::{IpAddr, Ipv4Addr};
use core::task::Poll;

use bareverbs_hal::Platform;
use bareverbs_mlx4::queue::{GRH_LEN, QpOptions};
use bareverbs_mlx4::{Gid, PKey, PortNumber};
use smoltcp::wire::IPV6_LINK_LOCAL_ALL_NODES;

use super::frames::{Broadcast, Frames};
use super::{IpPort, Node, Step};
use crate::net::{Hardware, MAX_LINKS, ipoib_group, solicited_node};
use crate::{Closed, sa};

/// Little traffic comes this way, and each buffer is large.
const SENDS: usize = 4;
/// The card reads 2 KiB ahead in a send queue. Long entries make that few, and each takes RAM.
const ROOMY_ENTRIES: u32 = 128;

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
        let (table, addresses) = (&self.ports[port.index()].partitions, self.addresses(port));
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

    /// Joins the broadcast group, whose parameters all other groups of the partition take.
    pub(super) fn join_broadcast(
        &mut self,
        port: PortNumber,
        partition: PKey,
    ) -> Poll<Result<sa::Group, Closed>> {
        self.ports[port.index()]
            .sa
            .join(self.now, broadcast_group(partition), sa::Join::Broadcast)
            .map_err(Closed::NoGroup)
    }

    pub(super) fn ipoib_step(
        &mut self,
        port: PortNumber,
        link: usize,
        partition: PKey,
    ) -> Result<Step, Closed> {
        let Poll::Ready(group) = self.join_broadcast(port, partition)? else {
            let interface = &mut self.network.ports[port.index()].interface;
            interface.set_hardware(self.now, link, None);
            return Ok(Step::Waiting);
        };
        let own = &self.network.ports[port.index()];
        let mut is_waiting = false;
        for gid in own.ipv6_groups(partition) {
            let how = sa::Join::Creating(partition, None);
            let joined = self.ports[port.index()].sa.join(self.now, gid, how);
            is_waiting |= joined.map_err(Closed::NoGroup)?.is_pending();
        }
        if is_waiting {
            return Ok(Step::Waiting);
        }
        let broadcast = Broadcast {
            path: self.full_card_path(&group.path)?,
            qkey: group.qkey,
            mtu: group.path.mtu.bytes(),
        };
        let frames = own.links[link].frames.as_ref();
        let Some(frames) = frames.filter(|frames| frames.sender.broadcast == Some(broadcast))
        else {
            return self
                .open_ipoib(port, link, broadcast)
                .map_err(Closed::Device);
        };
        let hardware = Hardware::InfiniBand {
            qpn: frames.qpn(),
            gid: group.path.route.local_gid,
            partition,
        };
        Ok(self
            .attach_step(port, link)?
            .unwrap_or(Step::Done(hardware)))
    }

    fn open_ipoib(
        &mut self,
        port: PortNumber,
        link: usize,
        broadcast: Broadcast,
    ) -> Result<Step, crate::DeviceError> {
        self.network.close_link(port, link);
        let options = QpOptions::datagram(port, broadcast.qkey)
            .pkey_index(broadcast.path.pkey_index)
            .inline(ROOMY_ENTRIES);
        // A datagram that does not fit would stop the queue pair, so there is room for any.
        let longest = GRH_LEN + self.device.port(port)?.max_mtu.bytes();
        let (created, mut frames) = Frames::open(&mut self.device, options, SENDS, longest)?;
        frames.sender.broadcast = Some(broadcast);
        self.network.ports[port.index()].links[link].frames = Some(frames);
        Ok(Step::Taken(created))
    }
}
