//! Attaching queue pairs to multicast groups.

use bareverbs_hal::Platform;

use crate::hca::{Operation, Then};
use crate::mcg::Membership;
use crate::{Device, Error, Feature, Gid, Pending, Qpn, ResourceKind};

impl<P: Platform> Device<P> {
    /// How many queue pairs can be attached to one group.
    pub const GROUP_MEMBERS: usize = crate::mcg::MEMBERS_PER_GROUP;

    /// Has the datagram queue pair `qpn` receive what is sent to `group`.
    ///
    /// This tells only the card: on InfiniBand the port must also join the group through the
    /// subnet administrator. Attaching twice is harmless, and a queue pair that is destroyed
    /// leaves its groups.
    #[doc(alias = "ibv_attach_mcast")]
    pub fn attach_multicast(&mut self, qpn: Qpn, group: Gid) -> Result<Pending<()>, Error> {
        let membership = self.group_membership(qpn, group)?;
        self.join(membership)
    }

    /// As [`attach_multicast`](Self::attach_multicast), but without what `qpn` sends itself.
    #[doc(alias = "IBV_QP_CREATE_BLOCK_SELF_MCAST_LB")]
    pub fn attach_multicast_from_others(
        &mut self,
        qpn: Qpn,
        group: Gid,
    ) -> Result<Pending<()>, Error> {
        let mut membership = self.group_membership(qpn, group)?;
        membership.blocks_loopback = true;
        self.join(membership)
    }

    /// Undoes [`attach_multicast`](Self::attach_multicast).
    #[doc(alias = "ibv_detach_mcast")]
    pub fn detach_multicast(&mut self, qpn: Qpn, group: Gid) -> Result<Pending<()>, Error> {
        let membership = self.group_membership(qpn, group)?;
        self.hca.queue(Operation::Detach(membership), Then::Nothing)
    }

    fn group_membership(&self, qpn: Qpn, group: Gid) -> Result<Membership, Error> {
        self.ensure_running()?;
        self.capabilities().require(Feature::Multicast)?;
        // On RoCE v2 an IPv4 group is its mapped address.
        if !(group.is_multicast() || cfg!(feature = "roce") && group.to_ip().is_multicast()) {
            return Err(Error::Invalid("the GID is not a multicast address"));
        }
        Ok(Membership {
            address: group,
            ethernet: false,
            blocks_loopback: false,
            qpn,
        })
    }

    pub(super) fn join(&mut self, membership: Membership) -> Result<Pending<()>, Error> {
        self.ensure_qpn_in_use(membership.qpn)?;
        self.hca.queue(Operation::Attach(membership), Then::Nothing)
    }

    pub(super) fn ensure_qpn_in_use(&self, qpn: Qpn) -> Result<(), Error> {
        let is_held = self
            .hca
            .tables
            .numbers(ResourceKind::QueuePair)
            .holds(qpn.get());
        is_held.then_some(()).ok_or(Error::Stale)
    }
}
