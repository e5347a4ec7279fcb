//! Ethernet ports: the card's address tables, and routes in terms of them.
//!
//! Each address has two neighbouring entries in the GID table, one for each version of RoCE, so a
//! peer may connect with either.

use core::net::{IpAddr, Ipv6Addr};

use bareverbs_hal::Platform;
use bareverbs_mlx4::queue::{self, GRH_LEN, Global, QpOptions, Sender};
use bareverbs_mlx4::{
    Capabilities, FIRST_VLAN_INDEX, Feature, Gid, Lid, LinkLayer, MacAddress, PKey, Pending,
    PortNumber,
};
use smoltcp::wire::{
    IPV4_HEADER_LEN, IPV6_LINK_LOCAL_ALL_NODES, IpProtocol, Ipv4Packet, Ipv6Packet,
};

use super::frames::{Frames, SENDS};
use super::{Network, Node, Step};
use crate::net::{HOP_LIMIT, Hardware, MAX_ADDRESSES, ethernet_group, solicited_node};
use crate::route::{Ethernet, Path, Route};
use crate::{DeviceError, IpAddress, RoceVersion};

const VERSIONS: [RoceVersion; 2] = [RoceVersion::V1, RoceVersion::V2];
const LINK_LOCAL_PREFIX: u8 = 64;
/// The link header with a VLAN tag, and the checksum.
const FRAME_OVERHEAD: usize = 22;
/// 67 ms, as with this stack's own subnet manager.
const PACKET_LIFETIME: u8 = 14;

/// The steps of the set-up. Those from `ADDRESS_GROUPS` on are one for each address.
mod step {
    pub(super) const VLANS: usize = 0;
    pub(super) const GIDS: usize = 1;
    pub(super) const OWN_MAC: usize = 2;
    pub(super) const BROADCAST: usize = 3;
    pub(super) const ALL_NODES: usize = 4;
    pub(super) const ADDRESS_GROUPS: usize = 5;
}

/// The port's VLAN table. Entries keep their places, since addresses are only ever added.
fn vlans(addresses: &[IpAddress]) -> heapless::Vec<u16, MAX_ADDRESSES> {
    let mut vlans = heapless::Vec::new();
    for id in addresses.iter().filter_map(|address| address.vlan) {
        if !vlans.contains(&id) {
            _ = vlans.push(id);
        }
    }
    vlans
}

fn require(card: &Capabilities, version: RoceVersion) -> Result<(), DeviceError> {
    card.require(if version == RoceVersion::V2 {
        Feature::RoceV2
    } else {
        Feature::RoceV1
    })
}

impl<P: Platform> Network<P> {
    /// Refuses a card that lacks the version of RoCE in the node's configuration.
    pub(in crate::node) fn check_card(&self, card: &Capabilities) -> Result<(), DeviceError> {
        self.roce.map_or(Ok(()), |version| require(card, version))
    }
}

impl<P: Platform> Node<P> {
    pub(in crate::node) fn is_ethernet(&self, port: PortNumber) -> bool {
        self.device
            .port(port)
            .is_ok_and(|status| status.link_layer == LinkLayer::Ethernet)
    }

    /// The version that connections from `address` use, if the card has it.
    pub(super) fn roce_version(&self, address: &IpAddress) -> Result<RoceVersion, DeviceError> {
        let card = self.device.capabilities();
        let newest = if card.has(Feature::RoceV2) {
            RoceVersion::V2
        } else {
            RoceVersion::V1
        };
        let version = address.roce.or(self.network.roce).unwrap_or(newest);
        require(card, version).map(|()| version)
    }

    pub(super) fn ethernet_step(&mut self, port: PortNumber) -> Result<Step, DeviceError> {
        let status = *self.device.port(port)?;
        let link = &mut self.network.links[port.index()];
        let Some(qpn) = link.frames.as_ref().map(Frames::qpn) else {
            link.interface.add_link_local(
                IpAddress::new(Ipv6Addr::from(status.gid).into(), LINK_LOCAL_PREFIX).port(port),
            );
            let longest = usize::from(status.ethernet_mtu) + FRAME_OVERHEAD;
            let (created, frames) =
                Frames::open(&mut self.device, QpOptions::ethernet(port), SENDS, longest)?;
            link.frames = Some(frames);
            return Ok(Step::Taken(created));
        };
        let (device, addresses) = (&mut self.device, link.interface.addresses());
        let command = match link.steps {
            step::VLANS => device.set_vlans(port, &vlans(addresses))?,
            step::GIDS => {
                let has_v2 = device.capabilities().has(Feature::RoceV2);
                let unused = (Gid::UNSPECIFIED, RoceVersion::V1);
                let mut table = [[unused; VERSIONS.len()]; MAX_ADDRESSES];
                for (entries, address) in table.iter_mut().zip(addresses) {
                    let [v1, v2] = VERSIONS.map(|version| (Gid::from(address.address), version));
                    *entries = [v1, if has_v2 { v2 } else { unused }];
                }
                device.set_gids(port, table.as_flattened())?
            }
            step::OWN_MAC => device.attach_mac(port, qpn, status.mac)?,
            step::BROADCAST => device.attach_mac(port, qpn, MacAddress::BROADCAST)?,
            step::ALL_NODES => {
                device.attach_mac(port, qpn, ethernet_group(IPV6_LINK_LOCAL_ALL_NODES.into()))?
            }
            later => match addresses
                .get(later - step::ADDRESS_GROUPS)
                .map(|address| address.address)
            {
                Some(IpAddr::V6(address)) => {
                    device.attach_mac(port, qpn, ethernet_group(solicited_node(address).into()))?
                }
                Some(IpAddr::V4(_)) => Pending::ready(()),
                None => return Ok(Step::Done(Hardware::Ethernet(status.mac))),
            },
        };
        link.steps += 1;
        Ok(Step::Taken(command))
    }

    /// The path from `source` to `destination`, whose frames go to `mac`.
    pub(super) fn roce_path(
        &self,
        source: &IpAddress,
        destination: Gid,
        mac: MacAddress,
    ) -> Result<Path, DeviceError> {
        let route = Route {
            port: source.port,
            pkey: PKey::DEFAULT,
            local_gid: source.address.into(),
            remote_gid: destination,
            global: true,
            hop_limit: HOP_LIMIT,
            ethernet: Some(Ethernet {
                mac,
                vlan: source.vlan,
                version: self.roce_version(source)?,
            }),
            ..Route::default()
        };
        let mtu = self.device.port(source.port)?.mtu;
        Ok(Path {
            route,
            local_lid: Lid::UNASSIGNED,
            mtu,
            rate: 0,
            packet_lifetime: PACKET_LIFETIME,
        })
    }

    /// `route` in terms of the port's tables; None if it does not start from one of its addresses.
    pub(in crate::node) fn roce_card_path(
        &self,
        route: &Route,
        Ethernet { mac, vlan, version }: Ethernet,
    ) -> Option<queue::Path> {
        let addresses = self.addresses(route.port);
        let position = addresses
            .iter()
            .position(|own| Gid::from(own.address) == route.local_gid && own.vlan == vlan)?;
        let gid_index = position * VERSIONS.len() + usize::from(version == RoceVersion::V2);
        let global = Global::new(gid_index as u8, route.local_gid, route.remote_gid)
            .hop_limit(route.hop_limit)
            .traffic_class(route.traffic_class)
            .flow_label(route.flow_label);
        let mut ethernet =
            queue::Ethernet::new(0, self.device.port(route.port).ok()?.mac, mac, version);
        if let Some(id) = vlan {
            ethernet = ethernet.vlan(
                FIRST_VLAN_INDEX + vlans(addresses).iter().position(|&known| known == id)? as u8,
                id,
            );
        }
        Some(queue::Path::ethernet(route.port, global, ethernet).service_level(route.service_level))
    }

    /// The way back to the sender of a datagram that came in on an Ethernet port.
    pub(in crate::node) fn roce_route_back(
        &self,
        port: PortNumber,
        sender: &Sender,
        header: &[u8; GRH_LEN],
    ) -> Option<Route> {
        let (v4, v6) = (
            Ipv4Packet::new_unchecked(header.last_chunk::<IPV4_HEADER_LEN>()?),
            Ipv6Packet::new_unchecked(header),
        );
        // In front of an IPv4 header lies whatever the buffer held before, so its checksum decides.
        let is_v4 = v4.version() == 4
            && usize::from(v4.header_len()) == IPV4_HEADER_LEN
            && v4.verify_checksum();
        let (source, destination, traffic_class, protocol): (IpAddr, IpAddr, _, _) = if is_v4 {
            (
                v4.src_addr().into(),
                v4.dst_addr().into(),
                v4.dscp() << 2,
                v4.next_header(),
            )
        } else {
            (
                v6.src_addr().into(),
                v6.dst_addr().into(),
                v6.traffic_class(),
                v6.next_header(),
            )
        };
        let ethernet = Ethernet {
            mac: sender.mac(),
            vlan: sender.vlan().filter(|&id| id != 0),
            version: if protocol == IpProtocol::Udp {
                RoceVersion::V2
            } else {
                RoceVersion::V1
            },
        };
        let route = Route {
            port,
            service_level: sender.priority(),
            pkey: PKey::DEFAULT,
            local_gid: destination.into(),
            remote_gid: source.into(),
            global: true,
            traffic_class,
            hop_limit: HOP_LIMIT,
            ethernet: Some(ethernet),
            ..Route::default()
        };
        Some(route)
    }
}
