//! The node's connection manager, paths and groups, for queue pairs that the program owns.
//!
//! A [`Connection`](crate::Connection) has its queue pair moved from state to state by the node.
//! Here the program does that, with [`driver::verbs`](crate::driver::verbs), and the node only
//! talks to the peer and to the subnet administrator. So there is no keep-alive and no lingering.
//!
//! ```text
//!  resolve                                     Node::listen_for, by service ID
//!  connect  Waiting      ------- REQ ------->  Requested    take_request
//!           Replied      <------ REP --------  Waiting      accept
//!  confirm  Established  ------- RTU ------->  Established
//! ```
//!
//! After each [`Node::poll`], collect [`VerbsCm::next_change`] and [`VerbsCm::take_request`], and
//! ask again for what was pending.

mod paths;
mod types;

use bareverbs_hal::Platform;

use super::Node;
use crate::cm::{self, Service};
use crate::{DeviceError, Error, Listener, RejectReason, ServiceId, Stage};
pub use types::{CmId, IpHeader, Offer, PathRecord, Purpose, State, Target, Terms};

/// A node, as the program's own queue pairs use it.
#[derive(Debug)]
#[doc(alias("ib_cm", "rdma_cm"))]
pub struct VerbsCm<'n, P: Platform>(pub(super) &'n mut Node<P>);

impl<P: Platform> Node<P> {
    /// Connects queue pairs that the program has made and moves itself.
    pub fn verbs_cm(&mut self) -> VerbsCm<'_, P> {
        VerbsCm(self)
    }
}

impl<P: Platform> VerbsCm<'_, P> {
    /// Sends a REQ, or for a datagram queue pair a SIDR_REQ. All of the private data is the
    /// program's, an [`IpHeader`] included.
    #[doc(alias = "ib_send_cm_req")]
    pub fn connect(
        &mut self,
        path: &PathRecord,
        service: ServiceId,
        offer: &Offer,
        private_data: &[u8],
    ) -> Result<CmId, Error> {
        self.0.ensure_running()?;
        if self.0.cm.is_held_up() {
            self.flush();
            return Err(DeviceError::Busy.into());
        }
        let (now, cm) = (self.0.now(), &mut self.0.cm);
        let id = cm.open(&Service::Id(service), &offer.into(), private_data)?;
        cm.hand_over(id);
        cm.start(now, id, &path.found, None)?;
        self.flush();
        Ok(CmId(id))
    }

    /// The next request that waits at `listener`.
    pub fn take_request(&mut self, listener: Listener) -> Result<Option<CmId>, Error> {
        let request = self.0.cm.take_request(self.0.listening(listener)?);
        Ok(request.inspect(|&id| self.0.cm.hand_over(id)).map(CmId))
    }

    /// Sends the REP, or the SIDR_REP that ends a look-up.
    #[doc(alias = "ib_send_cm_rep")]
    pub fn accept(&mut self, id: CmId, offer: &Offer, private_data: &[u8]) -> Result<(), Error> {
        let (now, cm, offer) = (self.0.now(), &mut self.0.cm, offer.into());
        cm.insist(id.0, &offer)?;
        cm.accept(id.0, &offer, private_data)?;
        cm.reply(now, id.0)?;
        self.flush();
        Ok(())
    }

    /// Sends the RTU.
    #[doc(alias = "ib_send_cm_rtu")]
    pub fn confirm(&mut self, id: CmId) -> Result<(), Error> {
        self.0.cm.confirm(id.0, &[])?;
        self.flush();
        Ok(())
    }

    /// Takes a packet that the queue pair has received for the RTU that it overtook.
    #[doc(alias = "ib_cm_notify")]
    pub fn data_arrived(&mut self, id: CmId) {
        self.0.cm.data_arrived(id.0);
    }

    /// Refuses the peer's request or reply.
    #[doc(alias = "ib_send_cm_rej")]
    pub fn reject(
        &mut self,
        id: CmId,
        reason: RejectReason,
        private_data: &[u8],
    ) -> Result<(), Error> {
        let now = self.0.now();
        self.0.cm.reject(now, id.0, reason, private_data)?;
        self.flush();
        Ok(())
    }

    /// Sends a DREQ, or the DREP that the peer waits for. Does nothing if that has been done.
    #[doc(alias("ib_send_cm_dreq", "ib_send_cm_drep"))]
    pub fn disconnect(&mut self, id: CmId) -> Result<(), Error> {
        let now = self.0.now();
        self.0.cm.disconnect(now, id.0, &[])?;
        self.flush();
        Ok(())
    }

    /// Ends the connection in any state, tells the peer, and gives the ID up.
    #[doc(alias = "ib_destroy_cm_id")]
    pub fn release(&mut self, id: CmId) {
        let now = self.0.now();
        self.0.cm.release(now, id.0);
        self.flush();
    }

    /// An ID whose state may have changed since it was last returned.
    pub fn next_change(&mut self) -> Option<CmId> {
        let id = self.0.cm.next_program_change()?;
        if let (State::TimedOut | State::Stale, Ok(agreement)) =
            (self.state(CmId(id)), self.0.cm.agreement(id))
        {
            // The peer may be elsewhere by now.
            let av = agreement.path.av;
            self.0.ports[av.port.index()].sa.forget_paths(av.remote_gid);
            self.0.network.forget_neighbour(&av);
        }
        Some(CmId(id))
    }

    /// Where `id` stands; `Closed` once it has been released.
    #[must_use]
    pub fn state(&self, id: CmId) -> State {
        self.0.cm.state(id.0).into()
    }

    /// The whole private-data field of the peer's message for `stage`; empty if none has come.
    #[must_use]
    pub fn private_data(&self, id: CmId, stage: Stage) -> &[u8] {
        self.0.cm.private_data(id.0, stage)
    }

    /// What to set the queue pair to. Until the peer's request or reply has come, only the path counts.
    #[doc(alias = "ib_cm_init_qp_attr")]
    pub fn terms(&self, id: CmId) -> Result<Terms, Error> {
        let agreement: &cm::Agreement = self.0.cm.agreement(id.0)?;
        let peer = self.0.cm.peer_offer(id.0)?;
        Ok(Terms {
            path: self.record(agreement.path)?,
            peer_qpn: agreement.remote_qpn,
            peer_qkey: agreement.remote_qkey,
            peer_has_srq: peer.shared_receive_queue,
            peer_has_flow_control: peer.flow_control,
            send_psn: agreement.send_psn,
            receive_psn: agreement.receive_psn,
            responder_resources: peer.initiator_depth,
            initiator_depth: peer.responder_resources,
            ack_timeout: agreement.ack_timeout,
            retry_count: agreement.retry_count,
            rnr_retry_count: agreement.rnr_retry_count,
        })
    }

    /// Whether every message has left the card.
    pub fn is_quiet(&mut self) -> bool {
        !self.0.cm.has_unsent() && self.0.mads.is_quiet()
    }

    /// Sends at once, or the program's next message would take this one's place.
    fn flush(&mut self) {
        self.0.transmit_mads();
        self.0.poll_again = true;
    }
}
