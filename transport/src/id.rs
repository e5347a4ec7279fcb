//! How connections and listeners are named.

use bareverbs_mlx4::queue::{Completion, Qp};

use crate::cm;

/// Names a connection to its [`Node`](crate::Node). It is all there is of a connection on a shared queue set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "rdma_cm_id")]
pub struct ConnectionId(pub(crate) Qp);

impl ConnectionId {
    /// The connection that a completion is of, if it [has one](Completion::qp).
    #[inline]
    pub fn of(completion: &Completion) -> Option<Self> {
        completion.qp().map(Self)
    }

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

/// Names an address that a [`Node`](crate::Node) listens on, until
/// [`stop_listening`](crate::Node::stop_listening).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listener {
    pub(crate) node: u32,
    pub(crate) id: cm::ListenerId,
}
