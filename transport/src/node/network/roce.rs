//! Ethernet ports: the card's address tables, and routes in terms of them.
//!
//! Each address has two neighbouring entries in the GID table, one for each version of RoCE, so a
//! peer may connect with either.

use core::net::{IpAddr, Ipv6Addr};

use bareverbs_hal::Platform;
use bareverbs_mlx4::queue::{self, GRH_LEN, Global, QpOptions, Sender};
use bareverbs_mlx4::{
    Capabilities, FIRST_VLAN_INDEX, Feature, Gid, Lid, LinkLayer, MacAddress, PKey, PortNumber,
};
use smoltcp::wire::{IPV4_HEADER_LEN, IpProtocol, Ipv4Packet, Ipv6Packet};

use super::frames::{Frames, SENDS};
use super::{IpPort, Network, Node, Step};
use crate::net::{HOP_LIMIT, Hardware, MAX_ADDRESSES};
use crate::route::{Ethernet, Path, Route};
use crate::{Closed, DeviceError, IpAddress, RoceVersion};

const VERSIONS: [RoceVersion; 2] = [RoceVersion::V1, RoceVersion::V2];
const LINK_LOCAL_PREFIX: u8 = 64;
/// The link header with a VLAN tag, and the checksum.
const FRAME_OVERHEAD: usize = 22;
/// The bits of a traffic class that are not its DSCP.
const ECN: u8 = 0b11;
/// 67 ms, as with this stack's own subnet manager.
const PACKET_LIFETIME: u8 = 14;

/// An Ethernet port's VLAN table, and how far the card has been told of its addresses.
#[derive(Default)]
pub(super) struct Tables {
    /// Zero for a free entry. Entries keep their places, since connections name them.
    vlans: [u16; MAX_ADDRESSES],
    has_sent_vlans: bool,
    has_sent_gids: bool,
}

impl Tables {
    pub(super) fn follow(&mut self, addresses: &[IpAddress]) {
        let used = || addresses.iter().filter_map(|address| address.vlan);
        self.vlans = self
            .vlans
            .map(|id| used().find(|&used| used == id).unwrap_or(0));
        for id in used() {
            if let (None, Some(free)) = (self.position(id), self.position(0)) {
                self.vlans[free] = id;
            }
        }
        (self.has_sent_vlans, self.has_sent_gids) = (false, false);
    }

    fn position(&self, vlan: u16) -> Option<usize> {
        self.vlans.iter().position(|&id| id == vlan)
    }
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

    pub(super) fn ethernet_step(&mut self, port: PortNumber) -> Result<Step, Closed> {
        let status = *self.device.port(port).map_err(Closed::Device)?;
        let IpPort {
            interface,
            links: [link, ..],
            tables,
            ..
        } = &mut self.network.ports[port.index()];
        if link.frames.is_none() {
            interface.add_link_local(
                IpAddress::new(Ipv6Addr::from(status.gid).into(), LINK_LOCAL_PREFIX).port(port),
            );
            tables.follow(interface.addresses());
            let longest = usize::from(status.ethernet_mtu) + FRAME_OVERHEAD;
            let (created, frames) =
                Frames::open(&mut self.device, QpOptions::ethernet(port), SENDS, longest)
                    .map_err(Closed::Device)?;
            link.frames = Some(frames);
            return Ok(Step::Taken(created));
        }
        if !tables.has_sent_vlans {
            let command = self
                .device
                .set_vlans(port, &tables.vlans)
                .map_err(Closed::Device)?;
            tables.has_sent_vlans = true;
            return Ok(Step::Taken(command));
        }
        if !tables.has_sent_gids {
            let has_v2 = self.device.capabilities().has(Feature::RoceV2);
            let unused = (Gid::UNSPECIFIED, RoceVersion::V1);
            let mut table = [[unused; VERSIONS.len()]; MAX_ADDRESSES];
            for (own, _, place) in interface.claims() {
                let [v1, v2] = VERSIONS.map(|version| (Gid::from(own.address), version));
                table[place] = [v1, if has_v2 { v2 } else { unused }];
            }
            let command = self
                .device
                .set_gids(port, table.as_flattened())
                .map_err(Closed::Device)?;
            tables.has_sent_gids = true;
            return Ok(Step::Taken(command));
        }
        let step = self.attach_step(port, 0)?;
        Ok(step.unwrap_or(Step::Done(Hardware::Ethernet(status.mac))))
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
        let port = &self.network.ports[route.port.index()];
        let (.., position) = (port.interface.claims())
            .find(|(own, ..)| Gid::from(own.address) == route.local_gid && own.vlan == vlan)?;
        let gid_index = position * VERSIONS.len() + usize::from(version == RoceVersion::V2);
        let global = Global::new(gid_index as u8, route.local_gid, route.remote_gid)
            .hop_limit(route.hop_limit)
            .traffic_class(route.traffic_class)
            .flow_label(route.flow_label);
        let mut ethernet =
            queue::Ethernet::new(0, self.device.port(route.port).ok()?.mac, mac, version);
        if let Some(id) = vlan {
            ethernet = ethernet.vlan(FIRST_VLAN_INDEX + port.tables.position(id)? as u8, id);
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
        let interface = &self.network.ports[port.index()].interface;
        let vlan = sender.vlan().filter(|&id| id != 0);
        let destination = match destination.is_multicast() {
            true => interface.route(source.to_canonical(), None)?.address,
            false => destination,
        };
        // The router that the packet came from need not be the one to answer through, and behind
        // VRRP it may fail while the gateway's address lives on.
        let gateway = interface.gateway_to(vlan, destination, source);
        let ethernet = Ethernet {
            mac: match gateway {
                Some(Hardware::Ethernet(mac)) if protocol == IpProtocol::Udp => mac,
                _ => sender.mac(),
            },
            vlan,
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
            traffic_class: traffic_class & !ECN,
            hop_limit: HOP_LIMIT,
            ethernet: Some(ethernet),
            ..Route::default()
        };
        Some(route)
    }
}
