//! What is known of a port.

use crate::{Gid, Lid, LinkLayer, MacAddress, Mtu};

described! {
    /// How far a port is from carrying data.
    PortState {
        Closed = "closed",
        NoLink = "no link",
        NoManager = "link up, no subnet manager",
        Armed = "being activated by the subnet manager",
        Active = "active",
    }
}

/// Bits of an InfiniBand port's capability mask, which tell the fabric what the node offers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct PortCapabilities(u32);

bitflags::bitflags! {
    impl PortCapabilities: u32 {
        /// A subnet manager runs here.
        const SUBNET_MANAGER = 1 << 1;
        /// The link can run faster than QDR.
        const EXTENDED_SPEEDS = 1 << 14;
        /// A connection manager runs here.
        const CONNECTION_MANAGER = 1 << 16;
        /// The port honours a subnet manager's request to register again.
        const REREGISTRATION = 1 << 25;
        const _ = !0;
    }
}

/// A port as the driver last saw it. What does not apply to its link layer is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortStatus {
    /// What it speaks.
    pub link_layer: LinkLayer,
    /// How far it is from carrying data.
    pub state: PortState,
    /// Its first GID: the subnet prefix and its GUID, or on Ethernet its link-local address.
    pub gid: Gid,
    /// The Ethernet address that it left the factory with.
    pub mac: MacAddress,
    /// Its base LID.
    pub lid: Lid,
    /// It answers to two to this power of LIDs.
    pub lmc: u8,
    /// Where the subnet manager is.
    pub sm_lid: Lid,
    /// The service level that leads there.
    pub sm_service_level: u8,
    /// A packet crosses the subnet within 4.096 µs times two to this power.
    pub subnet_timeout: u8,
    /// The virtual lane that each service level leaves on; 15 if its packets are dropped.
    pub virtual_lanes: [u8; 16],
    /// The MTU of its link.
    pub mtu: Mtu,
    /// The largest MTU that it supports.
    pub max_mtu: Mtu,
    /// The largest payload of an Ethernet frame.
    pub ethernet_mtu: u16,
    /// The signalling rate of its link in Mbit/s, as `ibstat` counts it; 0 with no link.
    pub rate_mbps: u32,
    /// What it tells the fabric that the node offers.
    pub capabilities: PortCapabilities,
    /// Entries in its GID table.
    pub gid_table_len: u16,
    /// Entries in its table of partition keys.
    pub pkey_table_len: u16,
}

impl PortStatus {
    pub(crate) fn check_pkey_index(&self, index: u8) -> Result<(), crate::Error> {
        let entries = self.pkey_table_len.max(1);
        crate::Error::check_limit("P_Keys", u32::from(index) + 1, entries.into())
    }

    pub(super) const UNKNOWN: Self = Self {
        link_layer: LinkLayer::InfiniBand,
        state: PortState::Closed,
        gid: Gid::UNSPECIFIED,
        mac: MacAddress::new([0; 6]),
        lid: Lid::UNASSIGNED,
        lmc: 0,
        sm_lid: Lid::UNASSIGNED,
        sm_service_level: 0,
        subnet_timeout: 0,
        virtual_lanes: [0; 16],
        mtu: Mtu::Bytes256,
        max_mtu: Mtu::Bytes256,
        ethernet_mtu: 0,
        rate_mbps: 0,
        capabilities: PortCapabilities::empty(),
        gid_table_len: 0,
        pkey_table_len: 0,
    };
}

/// What happened to a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum PortEvent {
    /// It is now in this state.
    State(PortState),
    /// Its LID changed.
    Lid,
    /// Its subnet manager's address changed.
    SubnetManager,
    /// One of its GIDs changed.
    Gid,
    /// Its table of partition keys changed.
    Partitions,
    /// Its table of service levels and virtual lanes changed.
    ServiceLevels,
    /// The subnet manager has forgotten its groups and services, which must be registered again.
    Reregister,
    /// Its cable is faulty or of an unsupported kind.
    BadCable,
}
