//! How a connection is named.

use bareverbs_mlx4::queue::Qp;

/// Names a connection to its [`Node`](crate::Node). It is all there is of a connection on a shared queue set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "rdma_cm_id")]
pub struct ConnectionId(pub(crate) Qp);

impl ConnectionId {
    /// The queue pair to post to.
    #[inline]
    pub const fn qp(self) -> Qp {
        self.0
    }

    /// A number below the node's count of connections, which no other open connection has. It is
    /// the [tag](crate::Completion::tag) of the connection's completions.
    #[inline]
    pub const fn index(self) -> usize {
        self.0.tag() as usize
    }
}
