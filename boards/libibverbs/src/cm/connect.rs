//! Connecting and accepting.

use alloc::vec::Vec;
use core::ffi::{c_int, c_void};
use core::net::SocketAddr;
use core::slice;
use core::task::{Poll, ready};
use core::time::Duration;

use bareverbs::driver::{QKey, Qpn};
use bareverbs::verbs_cm::{CmId, IpHeader, Offer, State};
use bareverbs::{CmMessage, Instant, RejectReason, Transport};

use super::abi::*;
use super::address::Address;
use super::{Cm, Id, LEAST_PATIENCE, Record, Stage, blocking, with_linux_errno};
use crate::abi::*;
use crate::call::{self, guarded};
use crate::error::{Error, Result, ensure};

const MOST_RETRIES: u8 = 7;
const REDIAL_TIME: Duration = Duration::from_secs(1);
const REDIAL_PAUSE: Duration = Duration::from_millis(100);

/// What a request or a reply says.
struct Message {
    offer: Offer,
    private_data: Vec<u8>,
}

/// What the program has asked of `rdma_connect`.
pub(super) struct Request {
    message: Message,
    due: Instant,
    /// When it first found no listener.
    refused_at: Option<Instant>,
}

impl Record {
    pub(super) fn connection(&self) -> Result<CmId> {
        (self.connection).ok_or(Error::invalid("the ID has no connection"))
    }

    fn request(&mut self) -> &mut Request {
        self.request.as_mut().expect("it has been told to connect")
    }

    /// Whether its request is on its way again, having found no listener.
    pub(super) fn is_redialling(&mut self) -> bool {
        self.stage == Stage::Connecting && self.request().refused_at.is_some()
    }

    /// What goes before the program's private data.
    fn header(&self, adjust: impl FnOnce(&mut IpHeader)) -> Result<Vec<u8>> {
        let (Address::Ip(_), destination) = (self.source()?, self.destination()?) else {
            return Ok(Vec::new());
        };
        let mut header = IpHeader {
            source: SocketAddr::new(self.source()?.host(), self.source()?.port()),
            destination: destination.host(),
        };
        adjust(&mut header);
        let mixed = Error::invalid("the source and the destination are of different IP versions");
        Ok(header.to_bytes().ok_or(mixed)?.into())
    }
}

impl Cm<'_> {
    /// The program's `parameters`, with read depths of at most `wanted` where it leaves them open.
    ///
    /// # Safety
    ///
    /// Their private data, and the ID's queue pair, are good.
    unsafe fn message(
        &mut self,
        id: Id,
        parameters: Option<&rdma_conn_param>,
        wanted: (u8, u8),
    ) -> Result<Message> {
        // SAFETY: the caller's promise.
        let qp = unsafe { id.get().qp.as_ref() };
        let why = "the ID has no queue pair, and no parameters name one";
        ensure(qp.is_some() || parameters.is_some(), EINVAL, why)?;
        let given = parameters.copied().unwrap_or(rdma_conn_param {
            responder_resources: RDMA_MAX_RESP_RES,
            initiator_depth: RDMA_MAX_INIT_DEPTH,
            retry_count: MOST_RETRIES,
            rnr_retry_count: MOST_RETRIES,
            ..rdma_conn_param::default()
        });
        let (card, record) = (self.node.device().capabilities(), self.state.record(id));
        let depth = |given: u8, wanted: u8, most: u8| match given {
            _ if !matches!(record.transport, Transport::Rc | Transport::Xrc) => Ok(0),
            RDMA_MAX_RESP_RES => Ok(wanted.min(most)),
            _ => ensure(given <= most, EINVAL, "the card has fewer reads at once").map(|()| given),
        };
        let offer = Offer {
            transport: record.transport,
            qpn: Qpn::new(qp.map_or(given.qp_num, |qp| qp.qp_num)),
            qkey: QKey::new(0),
            shared_receive_queue: qp.map_or(given.srq != 0, |qp| !qp.srq.is_null()),
            responder_resources: depth(
                given.responder_resources,
                wanted.0,
                card.max_responder_depth,
            )?,
            initiator_depth: depth(given.initiator_depth, wanted.1, card.max_initiator_depth)?,
            retry_count: given.retry_count,
            rnr_retry_count: given.rnr_retry_count,
            ack_timeout: record.ack_timeout,
        };
        // SAFETY: the caller's promise.
        let private_data = unsafe { bytes(given.private_data, given.private_data_len) }.into();
        Ok(Message {
            offer,
            private_data,
        })
    }

    fn connect(&mut self, id: Id, mut request: Message) -> Result<()> {
        let record = self.state.record(id);
        let header = record.header(|_| {})?;
        if let (true, Some(first)) = (header.is_empty(), request.private_data.first_mut()) {
            // Linux does this, and refuses a request from anybody who does not.
            *first = 0;
        }
        let message = match record.transport {
            Transport::Ud => CmMessage::Lookup,
            _ => CmMessage::Request,
        };
        let fits = header.len() + request.private_data.len() <= message.capacity();
        ensure(fits, EINVAL, "the private data does not fit a request")?;
        let now = self.node.now();
        record.request = Some(Request {
            message: request,
            due: now,
            refused_at: None,
        });
        (record.stage, record.deadline) = (Stage::Dialling, now + LEAST_PATIENCE);
        match self.dial(id) {
            Poll::Pending => _ = self.state.asking.insert(id),
            Poll::Ready(sent) => {
                sent.inspect_err(|_| self.state.record(id).stage = Stage::HasRoute)?
            }
        }
        Ok(())
    }

    /// Sends the request. Its listener may have started, or moved, since the route was resolved.
    pub(super) fn dial(&mut self, id: Id) -> Poll<Result<()>> {
        if self.node.now() < self.state.record(id).request().due {
            return Poll::Pending;
        }
        let target = self.target(id)?;
        let path = match self.state.record(id).path {
            Some((known, path)) if known == target => path,
            _ => ready!(self.find_path(id, target))?,
        };
        let record = self.state.record(id);
        let service = record.destination()?.service(record.space as u32);
        let mut private_data = record.header(|it| self.host.translate(it, path.destination))?;
        let request = &record.request().message;
        private_data.extend(&request.private_data);
        let connection =
            match self
                .node
                .verbs_cm()
                .connect(&path, service, &request.offer, &private_data)
            {
                Err(error) if error.is_busy() && self.node.now() < record.deadline => {
                    return Poll::Pending;
                }
                sent => sent.map_err(with_linux_errno)?,
            };
        self.set_connection(id, connection, Stage::Connecting);
        Poll::Ready(Ok(()))
    }

    /// Arranges to repeat a request that has found no listener on a simulated fabric, and says
    /// whether it has. Programs tell their peer to connect and then listen, which is in time
    /// between two hosts, but not where both ends take turns on one CPU.
    pub(super) fn redial(&mut self, id: Id) -> bool {
        let is_simulated = self.host.is_alive(id.peer_gid()).is_some();
        let (request, now) = (self.state.record(id).request(), self.node.now());
        if !is_simulated || now.since(*request.refused_at.get_or_insert(now)) >= REDIAL_TIME {
            return false;
        }
        let due = now + REDIAL_PAUSE;
        request.due = due;
        self.release_connection(id);
        let record = self.state.record(id);
        (record.stage, record.deadline) = (Stage::Dialling, due + LEAST_PATIENCE);
        self.state.asking.insert(id);
        true
    }

    pub(super) fn set_connection(&mut self, id: Id, new: CmId, stage: Stage) {
        self.state.connections.insert(new.index(), id);
        let record = self.state.record(id);
        (record.connection, record.stage, record.peer_is_gone) = (Some(new), stage, false);
        self.check_soon();
    }
}

impl Id {
    /// Answers the peer's reply, once the ID's queue pair, if it has one, is up.
    pub(super) fn establish(self) -> Result<()> {
        let confirmed = self.connect_qp().and_then(|()| {
            self.locked(|cm| {
                let record = cm.state.record(self);
                let (connection, mut peer) = (record.connection()?, cm.node.verbs_cm());
                // A peer that has left already was connected; the program hears of that next.
                if peer.state(connection) != State::DisconnectRequested {
                    peer.confirm(connection)?;
                    record.stage = Stage::Connected;
                }
                Ok(())
            })
        });
        if confirmed.is_err() && !self.get().qp.is_null() {
            _ = self.fail_qp();
            _ = self.locked(|cm| cm.reject(self, RejectReason::APPLICATION, &[]));
        }
        confirmed
    }

    /// # Safety
    ///
    /// As for [`Cm::message`].
    unsafe fn accept(self, parameters: Option<&rdma_conn_param>) -> Result<()> {
        let (connection, mut reply) = self.locked(|cm| {
            let record = cm.state.record(self);
            record.expect(
                &[Stage::Requested],
                "the ID has no request that awaits an answer",
            )?;
            let connection = record.connection()?;
            let terms = cm.node.verbs_cm().terms(connection)?;
            let wanted = (terms.responder_resources, terms.initiator_depth);
            // SAFETY: the caller's promise.
            let reply = unsafe { cm.message(self, parameters, wanted) }?;
            let message = match reply.offer.transport {
                Transport::Ud => CmMessage::LookupReply,
                _ => CmMessage::Reply,
            };
            let fits = reply.private_data.len() <= message.capacity();
            ensure(fits, EINVAL, "the private data does not fit a reply")?;
            let depths = (reply.offer.responder_resources, reply.offer.initiator_depth);
            cm.state.record(self).depths = Some(depths);
            Ok((connection, reply))
        })?;
        let is_lookup = reply.offer.transport == Transport::Ud;
        match is_lookup {
            true => reply.offer.qkey = self.datagram_key()?,
            false => self.connect_qp()?,
        }
        let sent = self.locked(|cm| {
            (cm.node.verbs_cm()).accept(connection, &reply.offer, &reply.private_data)?;
            cm.state.record(self).stage = if is_lookup {
                Stage::Over
            } else {
                Stage::Accepted
            };
            Ok(())
        });
        sent.inspect_err(|_| _ = self.fail_qp())
    }
}

/// # Safety
///
/// `start` is null, or has that many bytes.
pub(super) unsafe fn bytes<'a>(start: *const c_void, length: u8) -> &'a [u8] {
    match start.is_null() {
        true => &[],
        // SAFETY: the caller's promise.
        false => unsafe { slice::from_raw_parts(start.cast(), length.into()) },
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_connect(
    id: *mut rdma_cm_id,
    parameters: *mut rdma_conn_param,
) -> c_int {
    blocking("rdma_connect", || {
        // SAFETY: the caller's promise.
        let (id, parameters) = unsafe { (Id::of(id)?, parameters.as_ref()) };
        id.perform(|| {
            id.locked(|cm| {
                let why = "the ID's route is not resolved, or it has connected already";
                cm.state.record(id).expect(&[Stage::HasRoute], why)?;
                // SAFETY: the caller's promise.
                let request = unsafe { cm.message(id, parameters, (u8::MAX, u8::MAX)) }?;
                cm.connect(id, request)
            })
        })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_accept(
    id: *mut rdma_cm_id,
    parameters: *mut rdma_conn_param,
) -> c_int {
    blocking("rdma_accept", || {
        // SAFETY: the caller's promise.
        let id = unsafe { Id::of(id) }?;
        // SAFETY: the caller's promise.
        let accept = || unsafe { id.accept(parameters.as_ref()) };
        match guarded(|| id.locked(|cm| Ok(cm.state.record(id).transport)))? {
            // No event follows the answer to a look-up.
            Transport::Ud => guarded(accept).map(|()| id.acknowledge_own_event()),
            _ => id.perform(accept),
        }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_establish(id: *mut rdma_cm_id) -> c_int {
    call::minus_one("rdma_establish", || {
        // SAFETY: the caller's promise.
        let id = unsafe { Id::of(id) }?;
        let why = "an ID with a queue pair of its own is established for the program";
        ensure(id.get().qp.is_null(), EINVAL, why)?;
        id.establish()
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_notify(id: *mut rdma_cm_id, event: u32) -> c_int {
    call::minus_one("rdma_notify", || {
        // SAFETY: the caller's promise.
        let id = unsafe { Id::of(id) }?;
        ensure(
            event == IBV_EVENT_COMM_EST,
            EINVAL,
            "only IBV_EVENT_COMM_EST is of use",
        )?;
        id.locked(|cm| {
            let record = cm.state.record(id);
            ensure(
                record.stage != Stage::Connected,
                EISCONN,
                "it is connected already",
            )?;
            record.expect(&[Stage::Accepted], "the ID has not accepted a request")?;
            cm.node.verbs_cm().data_arrived(record.connection()?);
            Ok(())
        })
    })
}
