//! Ethernet ports: the card's address tables, and routes in terms of them.
//!
//! Each address has two neighbouring entries in the GID table, one for each version of RoCE, so a
//! peer may connect with either.

use core::net::{IpAddr, Ipv6Addr};
use core::task::{Poll, ready};

use bareverbs_hal::Platform;
use bareverbs_mlx4::queue::{self, GRH_LEN, Global, QpOptions, Sender};
use bareverbs_mlx4::{
    Capabilities, FIRST_VLAN_INDEX, Feature, Gid, Lid, LinkLayer, MacAddress, PKey, PortNumber,
    PortStatus,
};
use smoltcp::wire::{IPV4_HEADER_LEN, IpProtocol, Ipv4Packet, Ipv6Packet};

use super::frames::{Frames, SENDS};
use super::setup::{SetUp, Step};
use super::{Network, Node};
use crate::net::{HOP_LIMIT, LinkAddress, MAX_ADDRESSES};
use crate::path::{AddressVector, Ethernet, Path};
use crate::{Closed, DeviceError, IpAddress, RoceVersion};

pub(super) const VERSIONS: [RoceVersion; 2] = [RoceVersion::V1, RoceVersion::V2];
const LINK_LOCAL_PREFIX: u8 = 64;
/// The link header with a VLAN tag, and the checksum.
const FRAME_OVERHEAD: usize = 22;
/// The bits of a traffic class that are not its DSCP.
const ECN: u8 = 0b11;
/// 67 ms, as with this stack's own subnet manager.
const PACKET_LIFETIME: u8 = 14;

impl<P: Platform> SetUp<'_, P> {
    pub(super) fn roce(&mut self, status: &PortStatus) -> Step<LinkAddress> {
        ready!(self.create_raw_qp(status))?;
        ready!(self.set_vlan_table())?;
        ready!(self.set_gid_table())?;
        ready!(self.attach())?;
        Poll::Ready(Ok(LinkAddress::Ethernet(status.mac)))
    }

    /// The queue pair for ARP and neighbour discovery, and with it the link-local address.
    fn create_raw_qp(&mut self, status: &PortStatus) -> Step {
        if self.link().frames.is_some() {
            return Poll::Ready(Ok(()));
        }
        let (port, own) = (self.port, self.ip());
        let link_local = IpAddress::new(Ipv6Addr::from(status.gid).into(), LINK_LOCAL_PREFIX);
        own.interface.add_link_local(link_local.port(port));
        own.tables.follow(own.interface.addresses());
        let longest = usize::from(status.ethernet_mtu) + FRAME_OVERHEAD;
        let opened = Frames::open(self.device, QpOptions::ethernet(port), SENDS, longest);
        let (created, frames) = opened.map_err(Closed::Device)?;
        self.link().frames = Some(frames);
        self.wait_for(created)
    }

    fn set_vlan_table(&mut self) -> Step {
        let tables = &mut self.network.ports[self.port.index()].tables;
        if tables.has_sent_vlans {
            return Poll::Ready(Ok(()));
        }
        let command = self.device.set_vlans(self.port, &tables.vlans);
        tables.has_sent_vlans = command.is_ok();
        self.wait_for(command.map_err(Closed::Device)?)
    }

    fn set_gid_table(&mut self) -> Step {
        let own = &mut self.network.ports[self.port.index()];
        if own.tables.has_sent_gids {
            return Poll::Ready(Ok(()));
        }
        let has_v2 = self.device.capabilities().has(Feature::RoceV2);
        let unused = (Gid::UNSPECIFIED, RoceVersion::V1);
        let mut table = [[unused; VERSIONS.len()]; MAX_ADDRESSES];
        for (address, _, place) in own.interface.claims() {
            let [v1, v2] = VERSIONS.map(|version| (Gid::from(address.address), version));
            table[place] = [v1, if has_v2 { v2 } else { unused }];
        }
        let command = self.device.set_gids(self.port, table.as_flattened());
        own.tables.has_sent_gids = command.is_ok();
        self.wait_for(command.map_err(Closed::Device)?)
    }
}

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

    /// The path from `source` to `destination`, whose frames go to `mac`.
    pub(super) fn roce_path(
        &self,
        source: &IpAddress,
        destination: Gid,
        mac: MacAddress,
    ) -> Result<Path, DeviceError> {
        let av = AddressVector {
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
            ..AddressVector::default()
        };
        let mtu = self.device.port(source.port)?.mtu;
        Ok(Path {
            av,
            local_lid: Lid::UNASSIGNED,
            mtu,
            rate: 0,
            packet_lifetime: PACKET_LIFETIME,
        })
    }

    /// `av` in terms of the port's tables; None if it does not start from one of its addresses.
    pub(in crate::node) fn roce_card_path(
        &self,
        av: &AddressVector,
        Ethernet { mac, vlan, version }: Ethernet,
    ) -> Option<queue::Path> {
        let port = &self.network.ports[av.port.index()];
        let (.., position) = (port.interface.claims())
            .find(|(own, ..)| Gid::from(own.address) == av.local_gid && own.vlan == vlan)?;
        let gid_index = position * VERSIONS.len() + usize::from(version == RoceVersion::V2);
        let global = Global::new(gid_index as u8, av.local_gid, av.remote_gid)
            .hop_limit(av.hop_limit)
            .traffic_class(av.traffic_class)
            .flow_label(av.flow_label);
        let mut ethernet =
            queue::Ethernet::new(0, self.device.port(av.port).ok()?.mac, mac, version);
        if let Some(id) = vlan {
            ethernet = ethernet.vlan(FIRST_VLAN_INDEX + port.tables.position(id)? as u8, id);
        }
        Some(queue::Path::ethernet(av.port, global, ethernet).service_level(av.service_level))
    }

    /// The way back to the sender of a datagram that came in on an Ethernet port.
    pub(in crate::node) fn roce_av_from_wc(
        &self,
        port: PortNumber,
        sender: &Sender,
        header: &[u8; GRH_LEN],
    ) -> Option<AddressVector> {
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
                Some(LinkAddress::Ethernet(mac)) if protocol == IpProtocol::Udp => mac,
                _ => sender.mac(),
            },
            vlan,
            version: if protocol == IpProtocol::Udp {
                RoceVersion::V2
            } else {
                RoceVersion::V1
            },
        };
        let av = AddressVector {
            port,
            service_level: sender.priority(),
            pkey: PKey::DEFAULT,
            local_gid: destination.into(),
            remote_gid: source.into(),
            global: true,
            traffic_class: traffic_class & !ECN,
            hop_limit: HOP_LIMIT,
            ethernet: Some(ethernet),
            ..AddressVector::default()
        };
        Some(av)
    }
}
