//! The side that connects.

use core::net::{IpAddr, SocketAddr};

use bareverbs_hal::{Instant, TableMemory};
use bareverbs_mlx4::{Guid, Lid, Mtu, Psn, QKey, Qpn};
use zerocopy::IntoBytes;

use super::lists::Lane;
use super::service::make_header;
use super::slot::{Slot, fill};
use super::timers::{SERVICE_TIMEOUT, round_trip_and};
use super::{
    Cm, CmMessage, ConnectionId, Ending, Error, Offer, RejectReason, Service, State, Transport,
};
use crate::path::{AddressVector, Path};
use crate::wire::Mad;
use crate::wire::cm::{
    AcceptableMtu, Number, PathClass, PathFlow, Rej, RejCause, Rep, Req, ReqLimits, ReqPath,
    ReqService, ReqStart, Rtu, SidrRep, SidrReq, attribute, sidr_status, subject, transport,
};

/// A request that is rejected as stale is made again this many times, while the peer ends the
/// connection that it remembers from before this side restarted.
pub(super) const STALE_RETRIES: u8 = 4;

/// The pause before the first of those, 17 ms. Each later one is four times as long.
const FIRST_STALE_PAUSE: u8 = 12;

/// The start of the dynamic range of ports; the range is all that have these bits.
const DYNAMIC_PORTS: u16 = 0xc000;

impl Cm {
    /// Prepares a request. Nothing is sent until [`Cm::start`].
    pub(crate) fn open(
        &mut self,
        service: &Service,
        offer: &Offer,
        private_data: &[u8],
    ) -> Result<ConnectionId, Error> {
        service.check(offer.transport, private_data)?;
        self.on_answer = Some(Self::on_answer);
        let index = self
            .allocate_over(0)
            .ok_or(Error::TooManyConnections(self.slots.len()))?;
        let slot = &mut self.slots[index];
        (slot.held, slot.service, slot.offer) = (true, *service, offer.clamped());
        slot.set_state(State::Prepared);
        slot.compose::<Req>(if slot.is_lookup() {
            attribute::SIDR_REQ
        } else {
            attribute::REQ
        });
        fill(
            &mut request_data(slot)[service.header_bytes()..],
            private_data,
        );
        Ok(self.id(index))
    }

    /// Sends a prepared request along `path`. A service addressed by IP needs `source`.
    pub(crate) fn start(
        &mut self,
        now: Instant,
        id: ConnectionId,
        path: &Path,
        source: Option<IpAddr>,
    ) -> Result<(), Error> {
        let index = self.index_in(id, State::Prepared)?;
        let slot = &mut self.slots[index];
        if let Service::Ip { address, .. } = slot.service {
            let port = self.random.next() as u16 | DYNAMIC_PORTS;
            let header =
                source.and_then(|source| make_header(SocketAddr::new(source, port), address.ip()));
            fill(
                request_data(slot),
                header.ok_or(Error::NoSourceAddress)?.as_bytes(),
            );
        }
        slot.agreement.path = Path {
            mtu: path.mtu.min(slot.offer.mtu),
            ..*path
        };
        slot.set_state(State::RequestSent);
        self.write_request(index);
        self.send_reliably(now, index, self.slots[index].offer.retries);
        Ok(())
    }

    /// Tells the peer that this side's queue pair is up.
    pub(crate) fn confirm(&mut self, id: ConnectionId, private_data: &[u8]) -> Result<(), Error> {
        CmMessage::ReadyToUse.check(private_data)?;
        let index = self.index_in(id, State::Replied)?;
        fill(
            &mut self.slots[index]
                .compose::<Rtu>(attribute::RTU)
                .private_data,
            private_data,
        );
        self.send(index);
        self.establish(index);
        Ok(())
    }

    pub(super) fn establish(&mut self, index: usize) {
        self.lists.unlink(Lane::Timer, index);
        self.enter(index, State::Established);
    }

    /// Writes all of the request but its private data, as a new transaction.
    fn write_request(&mut self, index: usize) {
        let slot = &mut self.slots[index];
        slot.begin_transaction(attribute::REQ);
        slot.outgoing.header.transaction.set(slot.transaction);
        let (offer, path) = (&slot.offer, &slot.agreement.path);
        let (transport, extended_transport) = match offer.transport {
            Transport::Rc => transport::RC,
            Transport::Uc => transport::UC,
            Transport::Xrc => transport::XRC,
            Transport::Ud => {
                let req = slot.outgoing.body_mut::<SidrReq>();
                req.request_id.set(slot.local_id);
                req.pkey.set(path.av.pkey.get());
                return req.service_id.set(slot.service.id().get());
            }
        };
        // An XRC initiator receives nothing, so the terms for the other direction stay zero.
        let receives = offer.transport != Transport::Xrc;
        let if_receiving = |value| if receives { value } else { 0 };
        let ack_timeout = offer
            .ack_timeout
            .unwrap_or(round_trip_and(path.packet_lifetime, self.ack_delay));

        let req = slot.outgoing.body_mut::<Req>();
        req.local_id.set(slot.local_id);
        req.service_id.set(slot.service.id().get());
        req.ca_guid.set(self.ca_guid.get());
        req.qkey.set(offer.qkey.get());
        req.qpn = Number::new()
            .with_number(offer.qpn.get())
            .with_extra(if_receiving(offer.responder_resources));
        req.eecn = Number::new().with_extra(offer.initiator_depth);
        req.service = ReqService::new()
            .with_remote_response_timeout(offer.response_timeout)
            .with_transport(transport)
            .with_flow_control(true);
        req.start = ReqStart::new()
            .with_psn(slot.agreement.receive_psn.get())
            .with_local_response_timeout(offer.response_timeout)
            .with_retry_count(if_receiving(offer.retry_count));
        req.limits = ReqLimits::new()
            .with_pkey(path.av.pkey.get())
            .with_mtu(path.mtu.code())
            .with_rnr_retry_count(if_receiving(offer.rnr_retry_count))
            .with_max_retries(offer.retries)
            .with_srq(receives && offer.shared_receive_queue)
            .with_extended_transport(extended_transport);
        req.primary = describe(path, ack_timeout);
    }

    /// Makes the request anew if `reason` can be cured, and says whether it did. `hint` is the
    /// first byte of a REJ's information.
    fn try_again(&mut self, now: Instant, index: usize, reason: RejectReason, hint: u8) -> bool {
        let slot = &mut self.slots[index];
        let path = &mut slot.agreement.path;
        let pause = match reason {
            RejectReason::STALE_CONNECTION if slot.stale_attempts < STALE_RETRIES => {
                slot.stale_attempts += 1;
                FIRST_STALE_PAUSE + 2 * (slot.stale_attempts - 1)
            }
            RejectReason::INVALID_MTU => {
                let named = Mtu::from_code(AcceptableMtu::from_bits(hint).mtu());
                match named.or(Mtu::from_code(path.mtu.code() - 1)) {
                    Some(smaller) if smaller < path.mtu => path.mtu = smaller,
                    _ => return false,
                }
                0
            }
            _ => return false,
        };
        log!(
            debug,
            "ID {:#010x} asks again, with a new ID: {}",
            slot.local_id,
            reason
        );
        // The end of the pause counts as a repeat.
        (slot.retries_left, slot.mra_until) = (slot.offer.retries + 1, None);
        self.draw_id_and_psn(index);
        self.write_request(index);
        self.arm(now, index, pause);
        true
    }

    /// Takes an answer to one of this side's requests, and says whether the message was one.
    pub(super) fn on_answer(
        &mut self,
        now: Instant,
        from: &AddressVector,
        mad: &Mad,
        memory: &mut dyn TableMemory,
    ) -> bool {
        let attribute = mad.header.attribute.get();
        let asked = matches!(attribute, attribute::REP | attribute::REJ)
            .then(|| self.by_known_ids(from, mad.body()))
            .flatten()
            .filter(|&index| !self.slots[index].passive);
        match (attribute, asked) {
            (attribute::SIDR_REP, _) => self.on_sidr_rep(now, from, mad.body(), memory),
            (attribute::REP, Some(index)) => self.on_rep(now, index, from, mad),
            (attribute::REJ, Some(index)) if self.slots[index].state == State::RequestSent => {
                let rej = mad.body::<Rej>();
                let reason = RejectReason::new(rej.cause.reason());
                return self.try_again(now, index, reason, rej.information[0]);
            }
            _ => return false,
        }
        true
    }

    fn on_rep(&mut self, now: Instant, index: usize, from: &AddressVector, mad: &Mad) {
        let slot = &self.slots[index];
        match slot.state {
            State::RequestSent => self.take_reply(now, index, from, mad),
            State::Replied => self.send_mra(index),
            _ if matches!(slot.last_sent(), attribute::RTU | attribute::REJ) => self.send(index),
            state => log!(debug, "dropped it: the connection is {:?}", state),
        }
    }

    pub(super) fn refuse_reply(&mut self, from: &AddressVector, mad: &Mad, reason: RejectReason) {
        log!(debug, "rejecting it: {}", reason);
        let rej = self.answer_to(from, mad, attribute::REJ).body_mut::<Rej>();
        rej.cause = RejCause::new()
            .with_subject(subject::REP)
            .with_reason(reason.code());
    }

    fn take_reply(&mut self, now: Instant, index: usize, from: &AddressVector, mad: &Mad) {
        let (offer, rep) = (self.slots[index].offer, mad.body::<Rep>());
        let guid = Guid::new(rep.ca_guid.get());
        let qpn = Qpn::new(
            if offer.transport == Transport::Xrc {
                rep.eecn
            } else {
                rep.qpn
            }
            .number(),
        );
        self.lists.unlink(Lane::Transmit, index);
        let by_qpn = self.qpn_bucket(from, qpn);
        // Neither survives: this side's old queue pair may still be sending to the peer's new one.
        if let Some(stale) = self.by_remote_qpn(by_qpn, from, guid, qpn) {
            const REASON: RejectReason = RejectReason::STALE_CONNECTION;
            self.end_stale(now, stale);
            self.refuse_reply(from, mad, REASON);
            if !self.try_again(now, index, REASON, 0) {
                self.close(now, index, Ending::Rejected(REASON));
            }
            return;
        }
        let slot = &mut self.slots[index];
        (slot.remote_id, slot.remote_guid) = (rep.ids.local.get(), guid);
        slot.keep_opening(&rep.private_data);
        #[cfg(feature = "verbs-cm")]
        slot.note_reply(rep);
        let agreement = &mut slot.agreement;
        agreement.remote_qpn = qpn;
        agreement.remote_qkey = QKey::new(rep.qkey.get());
        agreement.send_psn = Psn::new(rep.psn.number());
        agreement.responder_resources = offer.responder_resources.min(rep.terms.initiator_depth());
        agreement.initiator_depth = offer.initiator_depth.min(rep.terms.responder_resources());
        agreement.ack_timeout = offer.ack_timeout.unwrap_or(round_trip_and(
            agreement.path.packet_lifetime,
            rep.terms.ack_delay(),
        ));
        agreement.retry_count = offer.retry_count;
        agreement.rnr_retry_count = rep.terms.rnr_retry_count();
        let by_id = self.id_bucket(from, self.slots[index].remote_id);
        self.lists.push(by_id, index);
        self.lists.push(by_qpn, index);
        self.arm(now, index, SERVICE_TIMEOUT);
        self.enter(index, State::Replied);
    }

    fn on_sidr_rep(
        &mut self,
        now: Instant,
        from: &AddressVector,
        rep: &SidrRep,
        memory: &mut dyn TableMemory,
    ) {
        let asking = |&index: &usize| {
            self.slots[index].is_lookup() && self.slots[index].state == State::RequestSent
        };
        let Some(index) = self.by_local_id(from, rep.request_id.get()).filter(asking) else {
            return log!(debug, "dropped it: no such look-up is waiting");
        };
        self.lists.unlink(Lane::Transmit, index);
        let slot = &mut self.slots[index];
        if rep.status != sidr_status::OK {
            if slot.keep_closing(memory, &rep.private_data) {
                let reason = RejectReason::from_sidr_status(rep.status);
                self.close(now, index, Ending::Rejected(reason));
            }
            return;
        }
        slot.keep_opening(&rep.private_data);
        slot.agreement.remote_qpn = Qpn::new(rep.qpn.number());
        slot.agreement.remote_qkey = QKey::new(rep.qkey.get());
        self.establish(index);
    }
}

fn request_data(slot: &mut Slot) -> &mut [u8] {
    if slot.is_lookup() {
        &mut slot.outgoing.body_mut::<SidrReq>().private_data
    } else {
        &mut slot.outgoing.body_mut::<Req>().private_data
    }
}

fn describe(path: &Path, ack_timeout: u8) -> ReqPath {
    let av = &path.av;
    let subnet_local = av.hop_limit <= 1;
    // Beyond a router LIDs mean nothing; the receiver takes them from the packet.
    let lid = |lid: Lid| {
        if subnet_local { lid } else { Lid::PERMISSIVE }
            .get()
            .into()
    };
    let (flow, class) = (PathFlow::new(), PathClass::new());
    let flow = flow.with_flow_label_checked(av.flow_label).unwrap_or(flow);
    ReqPath {
        local_lid: lid(path.local_lid),
        remote_lid: lid(av.remote_lid),
        local_gid: av.local_gid.octets(),
        remote_gid: av.remote_gid.octets(),
        flow: flow.with_rate_checked(path.rate).unwrap_or(flow),
        class: class
            .with_service_level_checked(av.service_level)
            .unwrap_or(class)
            .with_traffic_class(av.traffic_class)
            .with_hop_limit(av.hop_limit)
            .with_subnet_local(subnet_local)
            .with_ack_timeout(ack_timeout),
    }
}
