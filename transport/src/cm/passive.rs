//! The side that listens.

use bareverbs_hal::{Instant, TableMemory};
use bareverbs_mlx4::{Gid, Guid, Lid, Mtu, Psn, QKey, Qpn};
use zerocopy::IntoBytes;

use super::lists::Lane;
use super::private_data::PrivateData;
use super::slot::{Refusal, Slot, begin_sidr_rep, explain, fill};
use super::timers::{LONGEST_PEER_TIMEOUT, MAX_EXPONENT, SERVICE_TIMEOUT, duration};
use super::{
    Agreement, Arrival, Cm, CmMessage, ConnectionId, Ending, Error, Offer, RejectReason, Request,
    Service, ServiceId, State, Transport,
};
use crate::path::{AddressVector, Path};
use crate::wire::cm::{
    AcceptableMtu, FAILOVER_UNSUPPORTED, Ids, IpHeader, Mra, Number, Rep, RepTerms, Req, Rtu,
    SidrReq, Subject, Timeout, attribute, sidr_status, subject, transport,
};
use crate::wire::{Mad, view};

/// What a REQ and a SIDR_REQ have in common.
struct Incoming<'m> {
    id: u32,
    guid: Guid,
    service_id: ServiceId,
    ip_header: &'m IpHeader,
    private_data: &'m [u8],
    /// None for a datagram look-up.
    req: Option<&'m Req>,
}

impl<'m> Incoming<'m> {
    fn new(mad: &'m Mad) -> Self {
        if mad.header.attribute == attribute::SIDR_REQ {
            let SidrReq {
                request_id,
                service_id,
                private_data,
                ..
            } = mad.body();
            let service_id = ServiceId::new(service_id.get());
            return Self {
                id: request_id.get(),
                guid: Guid::default(),
                service_id,
                ip_header: view(private_data),
                private_data,
                req: None,
            };
        }
        let req = mad.body::<Req>();
        Self {
            id: req.local_id.get(),
            guid: Guid::new(req.ca_guid.get()),
            service_id: ServiceId::new(req.service_id.get()),
            ip_header: view(&req.private_data),
            private_data: &req.private_data,
            req: Some(req),
        }
    }

    fn transport(&self) -> Option<Transport> {
        let Some(req) = self.req else {
            return Some(Transport::Ud);
        };
        match (req.service.transport(), req.limits.extended_transport()) {
            transport::RC => Some(Transport::Rc),
            transport::UC => Some(Transport::Uc),
            transport::XRC => Some(Transport::Xrc),
            _ => None,
        }
    }
}

impl Cm {
    /// What the peer asked for.
    pub(crate) fn request(&self, id: ConnectionId) -> Result<Request<'_>, Error> {
        let slot = &self.slots[self.index(id)?];
        let opening = &slot.opening;
        Ok(Request {
            transport: slot.offer.transport,
            ip_header: opening
                .first_chunk::<{ size_of::<IpHeader>() }>()
                .filter(|_| slot.header_bytes > 0)
                .map(view),
            terms: &slot.agreement,
        })
    }

    /// The peer's address, if the service is by IP.
    pub(crate) fn peer_ip(&self, id: ConnectionId) -> Option<core::net::SocketAddr> {
        let slot = &self.slots[self.index(id).ok()?];
        match slot.service {
            _ if slot.passive => super::source_of(self.request(id).ok()?.ip_header?),
            super::Service::Ip { address, .. } => Some(address),
            _ => None,
        }
    }

    /// Settles the terms and prepares the reply. Nothing is sent until [`Cm::reply`].
    pub(crate) fn accept(
        &mut self,
        id: ConnectionId,
        offer: &Offer,
        private_data: &[u8],
    ) -> Result<Agreement, Error> {
        let index = self.index_in(id, State::Requested)?;
        let (slot, offer) = (&mut self.slots[index], offer.clamped());
        if offer.transport != slot.offer.transport {
            return Err(Error::WrongTransport);
        }
        if slot.is_lookup() {
            CmMessage::LookupReply
        } else {
            CmMessage::Reply
        }
        .check(private_data)?;
        self.lists.unlink(Lane::Transmit, index);
        slot.set_state(State::Accepted);
        slot.offer.qpn = offer.qpn;
        let agreement = &mut slot.agreement;
        agreement.responder_resources =
            agreement.responder_resources.min(offer.responder_resources);
        agreement.initiator_depth = agreement.initiator_depth.min(offer.initiator_depth);
        agreement.ack_timeout = offer.ack_timeout.unwrap_or(agreement.ack_timeout);
        fill(
            compose_reply(slot, &offer, self.ca_guid, self.ack_delay),
            private_data,
        );
        Ok(slot.agreement)
    }

    /// Sends the reply that [`Cm::accept`] prepared. That is the end of a datagram look-up.
    pub(crate) fn reply(&mut self, now: Instant, id: ConnectionId) -> Result<(), Error> {
        let index = self.index_in(id, State::Accepted)?;
        if self.slots[index].is_lookup() {
            self.send(index);
            self.close(now, index, Ending::Local);
        } else {
            self.slots[index].set_state(State::ReplySent);
            self.send_reliably(now, index, self.slots[index].offer.retries);
        }
        Ok(())
    }

    /// The queue pair has received a packet, which is as good as the RTU that it overtook.
    pub(crate) fn data_arrived(&mut self, id: ConnectionId) {
        if let Ok(index) = self.index_in(id, State::ReplySent) {
            self.establish(index);
        }
    }

    /// Sends an MRA: the answer to the peer's request or reply may take 4.096 µs × 2^`service_timeout`.
    pub(crate) fn acknowledge(
        &mut self,
        now: Instant,
        id: ConnectionId,
        service_timeout: u8,
        private_data: &[u8],
    ) -> Result<(), Error> {
        CmMessage::Acknowledgement.check(private_data)?;
        let index = self
            .index_in(id, State::Requested)
            .or_else(|_| self.index_in(id, State::Replied))?;
        let slot = &mut self.slots[index];
        if slot.is_lookup() {
            return Err(Error::WrongTransport);
        }
        let passive = slot.passive;
        let mra = slot.compose(attribute::MRA);
        write_mra(mra, passive, service_timeout);
        fill(&mut mra.private_data, private_data);
        self.send(index);
        self.arm(now, index, service_timeout.max(SERVICE_TIMEOUT));
        Ok(())
    }

    /// Answers a repeated REQ or REP that the program is still working on.
    pub(super) fn send_mra(&mut self, index: usize) {
        let slot = &self.slots[index];
        if slot.last_sent() == attribute::MRA {
            return self.send(index);
        }
        let (av, ids, passive) = (slot.agreement.path.av, slot.ids(), slot.passive);
        let mra = self
            .answer(&av, attribute::MRA, slot.transaction)
            .body_mut::<Mra>();
        mra.ids = ids;
        write_mra(mra, passive, SERVICE_TIMEOUT);
    }

    pub(super) fn on_mra(
        &mut self,
        now: Instant,
        from: &AddressVector,
        mra: &Mra,
        memory: &mut dyn TableMemory,
    ) {
        let Some(index) = self.by_known_ids(from, &mra.ids) else {
            return log!(debug, "dropped it: its sender has no such connection");
        };
        let slot = &mut self.slots[index];
        let awaited = matches!(
            (slot.state, mra.subject.message()),
            (State::RequestSent, subject::REQ) | (State::ReplySent, subject::REP)
        );
        if awaited {
            let Some(data) = PrivateData::received(memory, &mra.private_data) else {
                return;
            };
            // Only the first counts, or a peer could keep this side waiting for ever.
            let exponent = mra.service_timeout.exponent().min(SERVICE_TIMEOUT + 2);
            slot.mra_until.get_or_insert(now + duration(exponent));
            slot.progress = data;
            let state = slot.state;
            self.enter(index, state);
        } else {
            log!(debug, "dropped it: the connection is {:?}", slot.state);
        }
    }

    pub(super) fn on_rtu(&mut self, from: &AddressVector, rtu: &Rtu, memory: &mut dyn TableMemory) {
        let awaited = |&index: &usize| {
            let slot = &self.slots[index];
            slot.passive && matches!(slot.state, State::ReplySent | State::Established)
        };
        if let Some(index) = self.by_ids(from, &rtu.ids).filter(awaited) {
            let Some(data) = PrivateData::received(memory, &rtu.private_data) else {
                return;
            };
            self.slots[index].progress = data;
            self.establish(index);
        } else {
            log!(debug, "dropped it: no such REP is waiting");
        }
    }

    pub(super) fn on_request(
        &mut self,
        now: Instant,
        from: &AddressVector,
        mad: &Mad,
        at: &Arrival<'_>,
    ) {
        let incoming = Incoming::new(mad);
        let Err(reason) = self.admit(now, from, mad, &incoming, at) else {
            return;
        };
        log!(
            debug,
            "rejecting the request for service {:#x}: {}",
            incoming.service_id.get(),
            reason
        );
        let attribute = if incoming.req.is_some() {
            attribute::REJ
        } else {
            attribute::SIDR_REP
        };
        let answer = self.answer(from, attribute, mad.header.transaction.get());
        let ids = Ids {
            local: 0.into(),
            remote: incoming.id.into(),
        };
        Refusal {
            ids,
            service_id: incoming.service_id.get(),
            subject: subject::REQ,
            reason,
        }
        .write(answer);
        if reason == RejectReason::INVALID_MTU {
            explain(
                answer.body_mut(),
                AcceptableMtu::new().with_mtu(at.mtu.code()).as_bytes(),
            );
        }
    }

    fn admit(
        &mut self,
        now: Instant,
        from: &AddressVector,
        mad: &Mad,
        incoming: &Incoming<'_>,
        at: &Arrival<'_>,
    ) -> Result<(), RejectReason> {
        if !mad.has_known_version() {
            return Err(RejectReason::INVALID_CLASS_VERSION);
        }
        let (by_id, mut by_qpn) = (self.id_bucket(from, incoming.id), None);
        if let Some(index) = self.by_remote_id(by_id, from, incoming.guid, incoming.id) {
            return self.on_repeated_request(index);
        }
        let mut mtu = at.mtu;
        if let Some(req) = incoming.req {
            let qpn = Qpn::new(req.qpn.number());
            let bucket = *by_qpn.insert(self.qpn_bucket(from, qpn));
            // This request may itself be an old one that was delayed, so neither survives.
            if let Some(stale) = self.by_remote_qpn(bucket, from, incoming.guid, qpn) {
                self.end_stale(now, stale);
                return Err(RejectReason::STALE_CONNECTION);
            }
            mtu = Mtu::from_code(req.limits.mtu())
                .filter(|&mtu| mtu <= at.mtu)
                .ok_or(RejectReason::INVALID_MTU)?;
        }
        let (listener, service) = self.choose_listener(incoming, at)?;
        let Some(index) = self.join_backlog(listener, from) else {
            // A rejection is final, while silence has the peer ask again.
            if !self.is_congested() {
                return Err(RejectReason::NO_RESOURCES);
            }
            log!(debug, "dropped it: the backlog or the table is full");
            return Ok(());
        };

        let slot = &mut self.slots[index];
        (slot.passive, slot.service, slot.header_bytes) =
            (true, service, service.header_bytes() as u8);
        (slot.remote_id, slot.remote_guid) = (incoming.id, incoming.guid);
        slot.transaction = mad.header.transaction.get();
        slot.offer.transport = self.listeners[listener].transport;
        (slot.agreement.path.av, slot.agreement.path.mtu) = (*from, mtu);
        slot.keep_opening(incoming.private_data);
        if let Some(req) = incoming.req {
            take_path(&mut slot.agreement.path, req);
            take_terms(slot, req);
            #[cfg(feature = "verbs-cm")]
            slot.note_request(req);
        }
        self.lists.push(by_id, index);
        if let Some(by_qpn) = by_qpn {
            self.lists.push(by_qpn, index);
        }
        self.arm(now, index, SERVICE_TIMEOUT);
        Ok(())
    }

    fn choose_listener(
        &self,
        incoming: &Incoming<'_>,
        at: &Arrival<'_>,
    ) -> Result<(usize, Service), RejectReason> {
        let mut reason = RejectReason::NO_LISTENER;
        for (index, listener) in self.listeners.iter().enumerate() {
            if let Some(service) = &listener.service
                && service.admits(incoming.service_id, incoming.ip_header, at.has_address)
            {
                if Some(listener.transport) == incoming.transport() {
                    return Ok((index, *service));
                }
                reason = RejectReason::INVALID_TRANSPORT;
            }
        }
        Err(reason)
    }

    fn on_repeated_request(&mut self, index: usize) -> Result<(), RejectReason> {
        let slot = &self.slots[index];
        match (slot.state, slot.last_sent()) {
            (State::Waiting | State::Requested | State::Accepted, _) if !slot.is_lookup() => {
                self.send_mra(index)
            }
            (State::ReplySent, _) | (State::Closed(_), attribute::REJ | attribute::SIDR_REP) => {
                self.send(index)
            }
            (State::Closed(_), _) => return Err(RejectReason::STALE_CONNECTION),
            (state, _) => log!(debug, "dropped a repeat: the connection is {:?}", state),
        }
        Ok(())
    }
}

/// Adds what `req` says to the way back to its sender.
///
/// The addresses are the packet's own, so that nobody can direct this side's traffic at a third party.
fn take_path(path: &mut Path, req: &Req) {
    let (offered, class, av) = (&req.primary, req.primary.class, &mut path.av);
    // From beyond a router, the request names the service level of another subnet.
    let is_routed = !class.subnet_local() && offered.local_lid == Lid::PERMISSIVE.get();
    if !is_routed || av.ethernet.is_some() {
        av.service_level = class.service_level();
    }
    av.traffic_class = class.traffic_class();
    av.flow_label = offered.flow.flow_label();
    av.hop_limit = class.hop_limit();
    if !av.global {
        av.local_gid = Gid::read(&offered.remote_gid);
        av.remote_gid = Gid::read(&offered.local_gid);
    }
    path.rate = offered.flow.rate();
    let ack_timeout = class.ack_timeout().min(LONGEST_PEER_TIMEOUT);
    path.packet_lifetime = ack_timeout.saturating_sub(1);
}

/// A starting PSN is the one that its sender expects to receive, and one side's responder
/// resources bound the other's initiator depth.
fn take_terms(slot: &mut Slot, req: &Req) {
    slot.offer.response_timeout = req.start.local_response_timeout().min(LONGEST_PEER_TIMEOUT);
    slot.offer.retries = req.limits.max_retries();
    let terms = &mut slot.agreement;
    terms.remote_qpn = Qpn::new(req.qpn.number());
    terms.remote_qkey = QKey::new(req.qkey.get());
    terms.send_psn = Psn::new(req.start.psn());
    terms.responder_resources = req.eecn.extra();
    terms.initiator_depth = req.qpn.extra();
    terms.ack_timeout = req.primary.class.ack_timeout();
    terms.retry_count = req.start.retry_count();
    terms.rnr_retry_count = req.limits.rnr_retry_count();
}

/// Returns the reply's private data.
fn compose_reply<'s>(
    slot: &'s mut Slot,
    offer: &Offer,
    ca_guid: Guid,
    ack_delay: u8,
) -> &'s mut [u8] {
    let qpn = Number::new().with_number(offer.qpn.get());
    if slot.is_lookup() {
        slot.compose::<Ids>(attribute::SIDR_REP);
        let rep = begin_sidr_rep(
            &mut slot.outgoing,
            slot.remote_id,
            slot.service.id().get(),
            sidr_status::OK,
        );
        rep.qpn = qpn;
        rep.qkey.set(offer.qkey.get());
        return &mut rep.private_data;
    }
    let Agreement {
        receive_psn,
        responder_resources,
        initiator_depth,
        ..
    } = slot.agreement;
    let rep = slot.compose::<Rep>(attribute::REP);
    let terms = RepTerms::new()
        .with_responder_resources(responder_resources)
        .with_ack_delay(ack_delay)
        .with_failover(FAILOVER_UNSUPPORTED)
        .with_rnr_retry_count(offer.rnr_retry_count);
    if offer.transport == Transport::Xrc {
        (rep.eecn, rep.terms) = (qpn, terms.with_srq(true));
    } else {
        rep.qpn = qpn;
        rep.terms = terms
            .with_initiator_depth(initiator_depth)
            .with_flow_control(true)
            .with_srq(offer.shared_receive_queue);
    }
    rep.psn = Number::new().with_number(receive_psn.get());
    rep.ca_guid.set(ca_guid.get());
    rep.qkey.set(offer.qkey.get());
    &mut rep.private_data
}

fn write_mra(mra: &mut Mra, passive: bool, service_timeout: u8) {
    mra.subject = Subject::new().with_message(if passive { subject::REQ } else { subject::REP });
    mra.service_timeout = Timeout::new().with_exponent(service_timeout.min(MAX_EXPONENT));
}
