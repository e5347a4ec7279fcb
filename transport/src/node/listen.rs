//! Listening, and answering those who ask.

use core::net::SocketAddr;
use core::time::Duration;

use bareverbs_hal::Platform;
use bareverbs_mlx4::{Gid, PKey, PortNumber};

use super::Node;
use super::connect::OPENING_COMMANDS;
use crate::options::doublings;
use crate::wire::cm::IpHeader;
use crate::{
    Address, CmError, CmMessage, ConnectionId, Error, Event, Listener, RejectReason, Transport, cm,
};

/// A peer's request for a connection, or its look-up of a datagram service.
///
/// One that is neither accepted nor rejected is given up after about a minute.
#[derive(Clone, Debug)]
#[must_use = "the peer waits to be accepted or rejected"]
#[doc(alias = "RDMA_CM_EVENT_CONNECT_REQUEST")]
pub struct Incoming {
    node: u32,
    id: cm::ConnectionId,
    port: PortNumber,
    partition: PKey,
    peer_gid: Gid,
    ip_header: Option<IpHeader>,
    transport: Transport,
    private_data: heapless::Vec<u8, { CmMessage::Lookup.capacity() }, u8>,
}

impl Incoming {
    /// The request's private data, less the IP header if the listener's address is an IP one.
    ///
    /// The wire carries no length, so this is the whole field, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// The port that it came in on.
    pub fn port(&self) -> PortNumber {
        self.port
    }

    /// The partition that it came in, as the key of a full member.
    pub fn partition(&self) -> PKey {
        self.partition
    }

    /// The port that it came from; unspecified for a look-up whose packet did not say.
    pub fn peer_gid(&self) -> Gid {
        self.peer_gid
    }

    /// The address that the peer gives as its own, if the listener's is an IP one.
    #[doc(alias = "rdma_get_peer_addr")]
    pub fn peer_ip(&self) -> Option<SocketAddr> {
        self.ip_header.as_ref().and_then(cm::source_of)
    }
}

impl<P: Platform> Node<P> {
    /// Listens on every port for reliable connections. This works before the card has started,
    /// and lasts through a restart.
    ///
    /// A listener by IP takes a request only for an address of the port, partition and VLAN that
    /// the request came by.
    #[doc(alias("rdma_listen", "rdma_bind_addr"))]
    pub fn listen(&mut self, address: Address) -> Result<Listener, Error> {
        self.listen_for(address, Transport::Rc, usize::MAX)
    }

    /// Listens for any transport. While `backlog` requests are waiting, further ones get no
    /// answer, so that their senders ask again.
    #[doc(alias = "rdma_listen")]
    pub fn listen_for(
        &mut self,
        address: Address,
        transport: Transport,
        backlog: usize,
    ) -> Result<Listener, Error> {
        address.host().check_listener()?;
        let service = address.to_service(transport);
        Ok(Listener {
            node: self.serial,
            id: self.cm.listen(&service, transport, backlog)?,
        })
    }

    /// Stops listening, and rejects the requests that still wait.
    #[doc(alias = "rdma_destroy_id")]
    pub fn stop_listening(&mut self, listener: Listener) -> Result<(), Error> {
        self.cm
            .stop_listening(self.now(), self.listening(listener)?);
        self.poll_again = true;
        Ok(())
    }

    /// The next request that waits at `listener`, once the node has room to open a connection for it.
    #[doc(alias = "rdma_get_request")]
    #[inline]
    pub fn next_request(&mut self, listener: Listener) -> Result<Option<Incoming>, Error> {
        let listener = self.listening(listener)?;
        self.cm.set_announced(listener, false);
        match self.cm.has_requests() && self.can_take_request(listener) {
            true => Ok(self.take_request(listener)),
            false => Ok(None),
        }
    }

    fn take_request(&mut self, listener: cm::ListenerId) -> Option<Incoming> {
        self.has_connection_work = true;
        let id = self.cm.take_request(listener)?;
        self.incoming(id)
    }

    /// Tells of a listener that has a request to give, once between two calls of `next_request`.
    pub(super) fn next_request_event(&mut self) -> Option<Event> {
        self.cm.has_requests().then_some(())?;
        let id = (0..self.cm.listener_limit()).find_map(|index| {
            let id = self.cm.unannounced(index)?;
            self.can_take_request(id).then_some(id)
        })?;
        self.cm.set_announced(id, true);
        let node = self.serial;
        Some(Event::Request(Listener { node, id }))
    }

    fn can_take_request(&mut self, listener: cm::ListenerId) -> bool {
        let Some(transport) = self.cm.waiting_transport(listener) else {
            return false;
        };
        let is_busy =
            self.reserve_commands(OPENING_COMMANDS).is_err() && self.device.has_commands();
        transport == Transport::Ud || (!is_busy && self.slots.has_place())
    }

    pub(crate) fn listener_limit(&self) -> usize {
        self.cm.listener_limit()
    }

    #[inline]
    pub(super) fn listening(&self, listener: Listener) -> Result<cm::ListenerId, Error> {
        match listener.node == self.serial && self.cm.is_listening(listener.id) {
            true => Ok(listener.id),
            false => Err(Error::StaleHandle),
        }
    }

    /// Fails unless `request` is this node's, and still awaits an answer.
    fn ensure_unanswered(&self, request: &Incoming) -> Result<(), Error> {
        match self.cm.state(request.id) {
            _ if request.node != self.serial => Err(Error::StaleHandle),
            cm::State::Requested => Ok(()),
            cm::State::Vacant | cm::State::Closed(_) => Err(Error::RequestGone),
            _ => Err(CmError::WrongState.into()),
        }
    }

    fn incoming(&self, id: cm::ConnectionId) -> Option<Incoming> {
        let request = self.cm.request(id).ok()?;
        let av = request.terms.path.av;
        Some(Incoming {
            node: self.serial,
            id,
            port: av.port,
            partition: crate::path::full_member(av.pkey),
            peer_gid: av.remote_gid,
            ip_header: request.ip_header.copied(),
            transport: request.transport,
            private_data: self.cm.opening_data(id).try_into().ok()?,
        })
    }

    /// Starts to accept `request` with an open connection of the same transport.
    ///
    /// After an error the request can still be accepted or rejected, unless the peer has given up.
    #[doc(alias = "rdma_accept")]
    pub fn accept(
        &mut self,
        request: &Incoming,
        connection: impl Into<ConnectionId>,
        private_data: &[u8],
    ) -> Result<(), Error> {
        let id = connection.into();
        let slot = self.idle_slot(id)?;
        let (terms, is_datagram) = (slot.terms, slot.is_datagram());
        if terms.is_xrc_target != (request.transport == Transport::Xrc) {
            return Err(CmError::WrongTransport.into());
        }
        if is_datagram && terms.port != request.port {
            return Err(Error::WrongPort(request.port));
        }
        self.ensure_unanswered(request)?;
        self.check_policy(&terms.policy, request.port)?;
        if slot.partition().is_some_and(|own| own != request.partition) {
            return Err(Error::WrongPartition(request.partition));
        }
        if is_datagram {
            self.set_endpoint_pkey(id.index(), request.partition)
                .map_err(crate::Closed::into_error)?;
        }
        let slot = self.slots.get(id)?;
        // Datagrams to an endpoint that the card is still making would be lost, so one answer waits.
        let answers_at_once = is_datagram && slot.commands == 0;
        if !answers_at_once && slot.cm_id.is_some() {
            return Err(crate::DeviceError::Busy.into());
        }
        self.cm.accept(request.id, &terms.offer, private_data)?;
        self.has_connection_work = true;
        terms.policy.mark(self.cm.av_mut(request.id)?);
        if is_datagram {
            self.slots.get_mut(id)?.terms.policy.partition = Some(request.partition);
        }
        if answers_at_once {
            self.cm.reply(self.now(), request.id)?;
            self.cm.release(self.now(), request.id);
        } else {
            self.slots.bind(id.index(), request.id);
        }
        Ok(())
    }

    /// Refuses `request`.
    #[doc(alias = "rdma_reject")]
    pub fn reject(&mut self, request: &Incoming, private_data: &[u8]) -> Result<(), Error> {
        let now = self.now();
        self.ensure_unanswered(request)?;
        self.cm
            .reject(now, request.id, RejectReason::APPLICATION, private_data)?;
        self.cm.release(now, request.id);
        self.poll_again = true;
        Ok(())
    }

    /// Tells the peer that the answer to `request` may take as long as `wait`.
    ///
    /// Without this a peer that asks again is told to wait about a minute. A peer on this stack
    /// heeds only the first such message, and for 275 seconds at most.
    #[doc(alias = "ib_send_cm_mra")]
    pub fn postpone(
        &mut self,
        request: &Incoming,
        wait: Duration,
        private_data: &[u8],
    ) -> Result<(), Error> {
        self.ensure_unanswered(request)?;
        self.cm
            .acknowledge(self.now(), request.id, doublings(wait), private_data)?;
        // At once, or the answer would take its place.
        self.transmit_mads();
        self.poll_again = true;
        Ok(())
    }
}
