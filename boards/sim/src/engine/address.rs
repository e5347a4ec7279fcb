//! Paths and address vectors, and the packet headers they stand for.

use zerocopy::big_endian::{U16, U32};

use super::layout::{Number, words};
use crate::LinkLayer;
use crate::chip::Chip;
use crate::chip::port::{Gid, Mac, RoceVersion};
use crate::layout::layout;
use crate::wire::{GlobalRoute, LocalRoute, MacRoute, Route, UdpRoute};

/// RoCE v2 source ports lie from here up.
const FIRST_SOURCE_PORT: u16 = 0xc000;
const PRIORITY_SHIFT: u32 = 13;

words! {
    PathFlags { force_loopback: bool = 1, tagged: bool = 1, __: u32 = 23, partition_index: u8 = 7 }

    /// On Ethernet `path_bits` is an index into the MAC table.
    LocalAddress { __: u8 = 8, has_grh: bool = 1, path_bits: u8 = 7, lid: u16 = 16 }

    Hops {
        log_ack_timeout: u8 = 5,
        __: u8 = 2,
        ethernet: bool = 1,
        __: u8 = 1,
        gid_index: u8 = 7,
        static_rate: u8 = 8,
        hop_limit: u8 = 8,
    }

    /// `service_level` is used in address vectors only.
    Flow { service_level: u8 = 4, traffic_class: u8 = 8, label: u32 = 20 }

    /// On Ethernet the priority is the upper three bits of `service_level`.
    Schedule {
        __: u8 = 1,
        second_port: bool = 1,
        service_level: u8 = 4,
        __: u8 = 1,
        lowest_queue_bit: bool = 1,
        __: u8 = 1,
        vlan_index: u8 = 7,
        __: u16 = 16,
    }

    PortAndDomain {
        force_loopback: bool = 1,
        __: u8 = 1,
        tagged: bool = 1,
        __: u8 = 3,
        port: u8 = 2,
        pd: u32 = 24,
    }
}

layout! {
    /// Where a connected QP sends.
    pub(in crate::engine) struct Path[44] {
        0x00 => flags: PathFlags,
        0x04 => local: LocalAddress,
        0x08 => hops: Hops,
        0x0c => flow: Flow,
        0x10 => gid: Gid,
        0x20 => schedule: Schedule,
        0x26 => mac: Mac,
    }

    /// Where one datagram goes.
    pub(in crate::engine) struct Datagram[48] {
        0x00 => owner: PortAndDomain,
        0x04 => local: LocalAddress,
        0x08 => hops: Hops,
        0x0c => flow: Flow,
        0x10 => gid: Gid,
        0x20 => qp: Number,
        0x24 => queue_key: U32,
        0x28 => vlan_tag: U16,
        0x2a => mac: Mac,
    }
}

/// What a path and an address vector have in common.
struct Address {
    local: LocalAddress,
    hops: Hops,
    flow: Flow,
    gid: Gid,
    mac: Mac,
    mac_index: u8,
    vlan_tag: Option<u16>,
    source_port: u16,
}

impl Address {
    fn route(&self, chip: &Chip, port: u8) -> Result<Route, &'static str> {
        let port = chip.port(port).ok_or("the card has no such port")?;
        let global = || {
            let (source, version) = port
                .gid(self.hops.gid_index())
                .ok_or("its GID index names an empty entry")?;
            let (traffic_class, flow_label, hop_limit) = (
                self.flow.traffic_class(),
                self.flow.label(),
                self.hops.hop_limit(),
            );
            Ok((
                GlobalRoute {
                    traffic_class,
                    flow_label,
                    hop_limit,
                    source,
                    destination: self.gid,
                },
                version,
            ))
        };
        if port.link_layer == LinkLayer::InfiniBand {
            let service_level = self.flow.service_level();
            let local = LocalRoute {
                lane: port.sl_to_vl[usize::from(service_level)],
                service_level,
                destination: self.local.lid(),
                source: port.lid | (u16::from(self.local.path_bits()) % (1 << port.lmc)),
            };
            let global = self.local.has_grh().then(global).transpose()?;
            return Ok(Route::InfiniBand(local, global.map(|(global, _)| global)));
        }
        let source = port
            .mac(self.mac_index)
            .ok_or("its source MAC index names an empty entry")?;
        let mac = MacRoute {
            destination: self.mac,
            source,
            vlan_tag: self.vlan_tag,
        };
        match global()? {
            (global, RoceVersion::V1) => Ok(Route::RoceV1(mac, global)),
            (global, RoceVersion::V2) => {
                let destination_port = chip
                    .roce_v2_udp_port
                    .ok_or("CONFIG_DEV has not set the RoCE v2 UDP port")?;
                Ok(Route::RoceV2(
                    mac,
                    global,
                    UdpRoute {
                        source_port: self.source_port,
                        destination_port,
                    },
                ))
            }
        }
    }
}

impl Path {
    pub(super) fn port(&self) -> u8 {
        1 + u8::from(self.schedule.second_port())
    }

    /// The headers of this path's packets, from the port's tables as they are now.
    pub(super) fn route(&self, chip: &Chip, source_port: u16) -> Result<Route, &'static str> {
        let (port, service_level) = (self.port(), self.schedule.service_level());
        let mut vlan_tag = None;
        if self.hops.ethernet() && self.flags.tagged() {
            let id = chip
                .port(port)
                .and_then(|port| port.vlan(self.schedule.vlan_index()));
            vlan_tag = Some(
                u16::from(service_level >> 1) << PRIORITY_SHIFT
                    | id.ok_or("its VLAN index names an empty entry")?,
            );
        }
        let Self {
            local,
            hops,
            gid,
            mac,
            ..
        } = *self;
        let (flow, mac_index) = (
            self.flow.with_service_level(service_level),
            local.path_bits(),
        );
        Address {
            local,
            hops,
            flow,
            gid,
            mac,
            mac_index,
            vlan_tag,
            source_port,
        }
        .route(chip, port)
    }
}

impl Datagram {
    /// The headers of this datagram, sent by QP `qp` whose own path is `path`.
    pub(super) fn route(&self, chip: &Chip, qp: u32, path: &Path) -> Result<Route, &'static str> {
        let Self {
            local,
            hops,
            flow,
            gid,
            mac,
            ..
        } = *self;
        let vlan_tag = self.owner.tagged().then(|| self.vlan_tag.get());
        let source_port = FIRST_SOURCE_PORT | (qp ^ self.qp.value()) as u16;
        Address {
            local,
            hops,
            flow,
            gid,
            mac,
            mac_index: path.local.path_bits(),
            vlan_tag,
            source_port,
        }
        .route(chip, path.port())
    }
}
