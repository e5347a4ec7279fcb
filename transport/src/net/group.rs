//! How a program names a multicast group.

use core::net::IpAddr;

use bareverbs_mlx4::Gid;

/// A multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Group {
    /// The group that Linux's `rdma_join_multicast` joins for this address in `RDMA_PS_UDP`.
    Ip(IpAddr),
    /// The group with this GID.
    Gid(Gid),
}

impl From<IpAddr> for Group {
    fn from(address: IpAddr) -> Self {
        Self::Ip(address)
    }
}

impl From<Gid> for Group {
    fn from(gid: Gid) -> Self {
        Self::Gid(gid)
    }
}
