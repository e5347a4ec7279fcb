//! The way to a peer's port.

use bitfield_struct::bitfield;

use super::wqe::{DatagramSeg, PortPd};
use crate::memory::Pd;
use crate::{Gid, Lid, LinkLayer, Mtu, PortNumber, QKey, Qpn};
#[cfg(feature = "roce")]
use crate::{MacAddress, RoceVersion};

/// The global route header of a packet, or on RoCE v2 its IP header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[must_use]
pub struct Global {
    /// Where the port's GID table holds `source`.
    pub source_index: u8,
    /// Our address.
    pub source: Gid,
    /// The peer's address.
    pub destination: Gid,
    /// How many routers the packet may pass.
    pub hop_limit: u8,
    /// The traffic class, or type of service.
    pub traffic_class: u8,
    /// The flow label, in the low 20 bits.
    pub flow_label: u32,
}

impl Global {
    /// A header with a hop limit of 64.
    pub const fn new(source_index: u8, source: Gid, destination: Gid) -> Self {
        Self {
            source_index,
            source,
            destination,
            hop_limit: 64,
            traffic_class: 0,
            flow_label: 0,
        }
    }

    /// Sets the hop limit.
    pub const fn hop_limit(self, hop_limit: u8) -> Self {
        Self { hop_limit, ..self }
    }

    /// Sets the traffic class.
    pub const fn traffic_class(mut self, traffic_class: u8) -> Self {
        self.traffic_class = traffic_class;
        self
    }

    /// Sets the flow label.
    pub const fn flow_label(self, flow_label: u32) -> Self {
        Self { flow_label, ..self }
    }

    pub(crate) fn class_and_flow(&self) -> ClassAndFlow {
        ClassAndFlow::new()
            .with_class(self.traffic_class)
            .with_flow(self.flow_label % (1 << ClassAndFlow::FLOW_BITS))
    }
}

/// The first word of a global route header, which contexts and datagram segments imitate.
#[bitfield(u32, order = Msb)]
pub(crate) struct ClassAndFlow {
    /// The IP version in a header; the service level in a datagram segment.
    #[bits(4)]
    pub(crate) lead: u8,
    pub(crate) class: u8,
    #[bits(20)]
    pub(crate) flow: u32,
}

/// The Ethernet header of a RoCE packet.
#[cfg(feature = "roce")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[must_use]
pub struct Ethernet {
    /// Where the port's MAC table holds `source`.
    pub source_index: u8,
    /// Our address.
    pub source: MacAddress,
    /// The address of the peer, or of the router on the way to it.
    pub destination: MacAddress,
    /// The version that the source GID was registered with.
    pub version: RoceVersion,
    /// Where the port's VLAN table holds the VLAN, and its ID.
    pub vlan: Option<(u8, u16)>,
}

#[cfg(feature = "roce")]
impl Ethernet {
    /// A header with no VLAN tag.
    pub const fn new(
        source_index: u8,
        source: MacAddress,
        destination: MacAddress,
        version: RoceVersion,
    ) -> Self {
        Self {
            source_index,
            source,
            destination,
            version,
            vlan: None,
        }
    }

    /// Tags packets with VLAN `id`, which is at `index` in the port's table.
    pub const fn vlan(self, index: u8, id: u16) -> Self {
        Self {
            vlan: Some((index, id)),
            ..self
        }
    }
}

#[cfg(feature = "roce")]
#[bitfield(u16, order = Msb)]
pub(crate) struct VlanTag {
    #[bits(3)]
    pub(crate) priority: u8,
    __: bool,
    #[bits(12)]
    id: u16,
}

/// How to reach a peer's port from one of ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[must_use]
pub struct Path {
    /// Our port.
    pub port: PortNumber,
    /// The peer's LID; unassigned on Ethernet.
    pub lid: Lid,
    /// The low 7 bits of our LID, where the port has several.
    pub source_bits: u8,
    /// The service level in 4 bits, or on Ethernet the priority in 3.
    pub service_level: u8,
    /// The entry of the port's P_Key table that a connection uses.
    pub pkey_index: u8,
    /// A limit on the rate, in a path record's encoding; 0 for none.
    pub rate: u8,
    /// The global route header, if any.
    pub global: Option<Global>,
    /// The Ethernet header, on RoCE.
    #[cfg(feature = "roce")]
    pub ethernet: Option<Ethernet>,
}

impl Path {
    /// A path within an InfiniBand subnet.
    pub const fn infiniband(port: PortNumber, lid: Lid) -> Self {
        Self {
            port,
            lid,
            source_bits: 0,
            service_level: 0,
            pkey_index: 0,
            rate: 0,
            global: None,
            #[cfg(feature = "roce")]
            ethernet: None,
        }
    }

    /// A RoCE path.
    #[cfg(feature = "roce")]
    pub const fn ethernet(port: PortNumber, global: Global, ethernet: Ethernet) -> Self {
        Self {
            global: Some(global),
            ethernet: Some(ethernet),
            ..Self::infiniband(port, Lid::UNASSIGNED)
        }
    }

    /// Sets the source path bits.
    pub const fn source_bits(mut self, source_bits: u8) -> Self {
        self.source_bits = source_bits;
        self
    }

    /// Sets the service level or priority.
    pub const fn service_level(mut self, service_level: u8) -> Self {
        self.service_level = service_level;
        self
    }

    /// Sets the P_Key index.
    pub const fn pkey_index(self, pkey_index: u8) -> Self {
        Self { pkey_index, ..self }
    }

    /// Sets the rate limit.
    pub const fn rate(self, rate: u8) -> Self {
        Self { rate, ..self }
    }

    /// Adds a global route header, as multicast needs.
    pub const fn global(mut self, global: Global) -> Self {
        self.global = Some(global);
        self
    }

    /// The kind of port that it starts from.
    #[must_use]
    pub const fn link_layer(&self) -> LinkLayer {
        #[cfg(feature = "roce")]
        if self.ethernet.is_some() {
            return LinkLayer::Ethernet;
        }
        LinkLayer::InfiniBand
    }

    /// The service level in the four bits that the card has for it.
    pub(crate) fn level(&self) -> u8 {
        match self.link_layer() {
            LinkLayer::InfiniBand => self.service_level % 16,
            LinkLayer::Ethernet => (self.service_level % 8) << 1,
        }
    }

    pub(crate) fn source(&self) -> Source {
        Source::new()
            .with_global(self.global.is_some())
            .with_bits(self.source_bits % 128)
    }

    /// The card's code for the fastest rate within the limit, of those that are a bit in `offered`;
    /// or for no limit, if there is none. No port is much faster than the rates listed here.
    pub(crate) fn rate_code(&self, offered: u16) -> u8 {
        const OFFSET: u8 = 5;
        /// 40, 30, 20, 10, 5 and 2.5 Gb/s.
        const FASTEST_FIRST: &[u8] = &[7, 4, 6, 3, 5, 2];
        let within = FASTEST_FIRST.iter().skip_while(|&&rate| rate != self.rate);
        let mut codes = within.map(|rate| rate + OFFSET);
        codes.find(|code| offered >> code & 1 != 0).unwrap_or(0)
    }

    #[cfg(feature = "roce")]
    pub(crate) fn vlan_tag(&self) -> Option<VlanTag> {
        let (_, id) = self.ethernet?.vlan?;
        Some(
            VlanTag::new()
                .with_priority(self.service_level % 8)
                .with_id(id % (1 << VlanTag::ID_BITS)),
        )
    }
}

#[bitfield(u8, order = Msb)]
pub(crate) struct Source {
    pub(crate) global: bool,
    /// The low bits of our LID, or an index into the MAC table.
    #[bits(7)]
    pub(crate) bits: u8,
}

/// Where a datagram goes: an address handle with the peer's queue pair and key.
///
/// It is plain data, made without the card, and works on the datagram queue pairs of one domain.
#[doc(alias("ibv_ah", "ibv_create_ah"))]
#[derive(Clone, Copy, Debug)]
pub struct Destination {
    pub(crate) segment: DatagramSeg,
    pub(crate) port_and_domain: (u8, u32),
    pub(crate) longest: u32,
}

impl Destination {
    /// The queue pair `qpn` at the end of `path`; [`Qpn::MULTICAST`] for a group.
    #[must_use]
    pub fn new(pd: &Pd, path: &Path, qpn: Qpn, qkey: QKey) -> Self {
        let flow = path
            .global
            .map_or(ClassAndFlow::new(), |global| global.class_and_flow());
        let mut segment = DatagramSeg {
            port_pd: PortPd::new()
                .with_port(path.port.get())
                .with_pd(pd.number()),
            g_slid: path.source().into(),
            dlid: path.lid.get().into(),
            stat_rate: path.rate_code(pd.0.home().static_rates()),
            sl_tclass_flowlabel: flow.with_lead(path.level()).into_bits().into(),
            dqpn: qpn.get().into(),
            qkey: qkey.get().into(),
            ..DatagramSeg::default()
        };
        if let Some(global) = &path.global {
            (segment.gid_index, segment.hop_limit) = (global.source_index, global.hop_limit);
            segment.dgid = global.destination.octets();
        }
        #[cfg(feature = "roce")]
        if let Some(ethernet) = &path.ethernet {
            segment.mac = ethernet.destination.octets();
            segment.port_pd.set_vlan_present(ethernet.vlan.is_some());
            segment.vlan = path.vlan_tag().map_or(0, u16::from).into();
            if ethernet.destination.is_multicast() {
                // The card goes by the LID even here.
                segment.dlid = Lid::FIRST_MULTICAST.get().into();
            }
        }
        Self {
            segment,
            port_and_domain: (path.port.get(), pd.number()),
            longest: u32::MAX,
        }
    }

    /// Another queue pair at the end of the same path.
    #[inline]
    #[must_use]
    pub fn peer(mut self, qpn: Qpn, qkey: QKey) -> Self {
        (self.segment.dqpn, self.segment.qkey) = (qpn.get().into(), qkey.get().into());
        self
    }

    /// Has datagrams longer than the path's `mtu` refused, as are those longer than the port's.
    #[must_use]
    pub fn mtu(self, mtu: Mtu) -> Self {
        Self {
            longest: mtu.bytes() as u32,
            ..self
        }
    }
}

#[test]
fn a_rate_is_lowered_to_one_that_the_card_offers() {
    let path = Path::infiniband(PortNumber::One, Lid::new(1));
    let codes = |offered| [0, 2, 5, 3, 6, 4, 7, 12].map(|rate| path.rate(rate).rate_code(offered));
    assert_eq!(codes(0xffff), [0, 7, 10, 8, 11, 9, 12, 0]);
    assert_eq!(codes(0x03ff), [0, 7, 7, 8, 8, 9, 9, 0]);
    assert_eq!(codes(0), [0; 8]);
}
