//! Who is at the other end of a connection.

use core::net::SocketAddr;

use bareverbs_hal::Platform;
use bareverbs_mlx4::Gid;

use super::Node;
use crate::ConnectionId;

impl<P: Platform> Node<P> {
    /// The peer's port, once the path to it is known. That lasts beyond the connection's end.
    pub fn peer_gid(&self, connection: impl Into<ConnectionId>) -> Option<Gid> {
        let cm_id = self.slots.get(connection.into()).ok()?.cm_id?;
        let gid = self.cm.agreement(cm_id).ok()?.path.av.remote_gid;
        (gid != Gid::UNSPECIFIED).then_some(gid)
    }

    /// For a connection made by IP: the address that it connected to, or the one that the peer
    /// which it accepted gave as its own.
    #[doc(alias("rdma_get_peer_addr", "peer_addr"))]
    pub fn peer_ip(&self, connection: impl Into<ConnectionId>) -> Option<SocketAddr> {
        self.cm
            .peer_ip(self.slots.get(connection.into()).ok()?.cm_id?)
    }
}
