//! How a peer is reached.

use core::fmt;

use bareverbs_mlx4::{Gid, Guid, Lid, MacAddress, Mtu, PKey, PortNumber, RoceVersion};

/// The key of `pkey`'s partition as queries, requests and group GIDs give it.
pub(crate) const fn full_member(pkey: PKey) -> PKey {
    const FULL_MEMBER: u16 = 1 << 15;
    PKey::new(pkey.get() | FULL_MEMBER)
}

/// The part of a [`AddressVector`] that only RoCE has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ethernet {
    /// The peer's address, or the gateway's.
    pub(crate) mac: MacAddress,
    pub(crate) vlan: Option<u16>,
    pub(crate) version: RoceVersion,
}

/// What it takes to address a packet to a peer. A received packet's leads back to its sender.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct AddressVector {
    pub(crate) port: PortNumber,
    pub(crate) remote_lid: Lid,
    /// Which of the port's LIDs packets come from, where its LMC gives it several.
    pub(crate) path_bits: u8,
    /// On Ethernet, the priority.
    pub(crate) service_level: u8,
    pub(crate) pkey: PKey,
    pub(crate) local_gid: Gid,
    pub(crate) remote_gid: Gid,
    /// Whether packets carry the GIDs, in a global route header.
    pub(crate) global: bool,
    pub(crate) traffic_class: u8,
    pub(crate) flow_label: u32,
    pub(crate) hop_limit: u8,
    pub(crate) ethernet: Option<Ethernet>,
}

impl AddressVector {
    /// To `lid` in the port's own subnet and the default partition.
    pub(crate) fn to_lid(port: PortNumber, lid: Lid) -> Self {
        Self {
            port,
            remote_lid: lid,
            pkey: PKey::DEFAULT,
            ..Self::default()
        }
    }

    /// For a packet that lists the ports it passes.
    #[cfg(any(test, feature = "subnet-manager"))]
    pub(crate) fn directed(port: PortNumber) -> Self {
        Self::to_lid(port, Lid::PERMISSIVE)
    }

    pub(crate) fn peer(&self) -> Peer {
        match self.ethernet {
            Some(_) => Peer::Gid(self.remote_gid),
            None => Peer::Lid(self.remote_lid),
        }
    }

    /// The address that every packet from the peer carries.
    pub(crate) fn peer_address(&self) -> Gid {
        match self.ethernet {
            Some(_) if cfg!(feature = "roce") => self.remote_gid,
            _ => Gid::from_parts(0, Guid::new(self.remote_lid.get().into())),
        }
    }

    /// Whether both lead to one peer, as far as packets can tell.
    pub(crate) fn same_peer(&self, other: &Self) -> bool {
        self.port == other.port
            && self.peer_address() == other.peer_address()
            && self.pkey.partition() == other.pkey.partition()
            && !(self.global && other.global && self.remote_gid != other.remote_gid)
    }
}

/// A peer as the logs name it.
#[derive(Clone, Copy)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub(crate) enum Peer {
    Lid(Lid),
    Gid(Gid),
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Lid(lid) => write!(f, "LID {lid}"),
            Self::Gid(gid) => write!(f, "GID {gid}"),
        }
    }
}

/// What a path record says: an address vector, and what the fabric along it can carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Path {
    pub(crate) av: AddressVector,
    /// What a request names as its source. The side that accepts has no use for it.
    pub(crate) local_lid: Lid,
    pub(crate) mtu: Mtu,
    /// InfiniBand's code for the slowest link's rate; zero means the port's own.
    pub(crate) rate: u8,
    /// A packet lives at most 4.096 µs × 2 to this power.
    pub(crate) packet_lifetime: u8,
}

impl Default for Path {
    fn default() -> Self {
        Self {
            av: AddressVector::default(),
            local_lid: Lid::UNASSIGNED,
            mtu: Mtu::Bytes256,
            rate: 0,
            packet_lifetime: 0,
        }
    }
}

/// An active InfiniBand port, as its subnet manager has set it up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LocalPort {
    pub(crate) number: PortNumber,
    pub(crate) lid: Lid,
    pub(crate) gid: Gid,
    /// The partition to try first.
    pub(crate) pkey: PKey,
    pub(crate) mtu: Mtu,
    pub(crate) manager_lid: Lid,
    pub(crate) manager_service_level: u8,
}
