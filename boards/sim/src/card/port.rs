//! A port's state and address tables.

use crate::Model;

/// What a port speaks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum LinkLayer {
    /// InfiniBand.
    #[default]
    InfiniBand,
    /// Ethernet, which carries RoCE.
    Ethernet,
}

/// A port's logical state. An Ethernet port is only ever down or active.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum PortState {
    /// No link.
    Down = 1,
    /// The link is up and carries only subnet management.
    Init = 2,
    /// The port receives data but does not yet send it.
    Armed = 3,
    /// The port carries everything.
    Active = 4,
}

pub(crate) type Gid = [u8; 16];
pub(crate) type Mac = [u8; 6];

/// How packets from a GID are framed on Ethernet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RoceVersion {
    V1,
    V2,
}

/// What the engine counts for the performance agent and the Ethernet statistics.
#[derive(Clone, Debug, Default)]
pub(crate) struct PortCounters {
    pub(crate) sent_packets: u64,
    pub(crate) sent_bytes: u64,
    pub(crate) received_packets: u64,
    pub(crate) received_bytes: u64,
    /// Packets with a bad CRC or a malformed header.
    pub(crate) receive_errors: u64,
    pub(crate) send_discards: u64,
    pub(crate) vl15_dropped: u64,
    pub(crate) pkey_violations: u64,
    pub(crate) qkey_violations: u64,
}

#[derive(Clone, Debug)]
pub(crate) struct Port {
    pub(crate) link_layer: LinkLayer,
    pub(crate) state: PortState,
    pub(crate) lid: u16,
    pub(crate) lmc: u8,
    pub(crate) pkeys: Vec<u16>,
    pub(crate) sl_to_vl: [u8; 16],
    /// The largest payload on InfiniBand, or the largest frame on Ethernet.
    pub(crate) mtu_bytes: u32,
    pub(crate) counters: PortCounters,
}

impl Port {
    pub(super) fn new(model: &Model, number: u8) -> Self {
        Self {
            link_layer: model.links[usize::from(number - 1)],
            state: PortState::Down,
            lid: 0,
            lmc: 0,
            pkeys: vec![0xffff],
            sl_to_vl: [0; 16],
            mtu_bytes: 4096,
            counters: PortCounters::default(),
        }
    }

    /// Whether `lid` is one of this port's, given its LMC.
    pub(crate) fn has_lid(&self, lid: u16) -> bool {
        self.lid != 0 && lid >> self.lmc == self.lid >> self.lmc
    }

    /// Entry `index` of the GID table, unless it is empty. The version matters on Ethernet only.
    pub(crate) fn gid(&self, index: u8) -> Option<(Gid, RoceVersion)> {
        let _ = index;
        None
    }

    pub(crate) fn gid_index(&self, gid: &Gid, version: RoceVersion) -> Option<u8> {
        let _ = (gid, version);
        None
    }

    /// Entry `index` of the MAC table, if it is valid.
    pub(crate) fn mac(&self, index: u8) -> Option<Mac> {
        let _ = index;
        None
    }

    pub(crate) fn mac_index(&self, mac: &Mac) -> Option<u8> {
        let _ = mac;
        None
    }

    /// The VLAN ID in entry `index` of the VLAN table, if it is valid.
    pub(crate) fn vlan(&self, index: u8) -> Option<u16> {
        let _ = index;
        None
    }
}
