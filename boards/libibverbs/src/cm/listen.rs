//! Listening, and a new ID for each request.
//!
//! The IDs that listen on one port, each at its own address, share one of the node's listeners.

use alloc::vec::Vec;
use core::ffi::c_int;
use core::net::{Ipv4Addr, SocketAddr};

use bareverbs::verbs_cm::{CmId, IpHeader, PathRecord};
use bareverbs::{Gid, Listener, RejectReason, ServiceId, Stage as Message, Transport};

use super::abi::*;
use super::address::Address;
use super::{Channel, Cm, Event, Id, Record, Stage, parameters_of, show_path, with_linux_errno};
use crate::abi::*;
use crate::call;
use crate::error::{Error, Result, ensure};

/// Also what a backlog of 0 means.
const LONGEST_BACKLOG: isize = 1024;

#[derive(Clone, Copy)]
pub(super) struct Listening {
    listener: Listener,
    transport: Transport,
}

impl Cm<'_> {
    fn listen(&mut self, id: Id, backlog: c_int) -> Result<()> {
        if self.state.record(id).stage == Stage::Idle {
            self.bind(id, Address::Ip((Ipv4Addr::UNSPECIFIED, 0).into()))?;
        }
        let record = self.state.record(id);
        record.expect(&[Stage::Bound], "the ID is in use already")?;
        let (transport, source) = (record.transport, record.source()?);
        let service = source.service(record.space as u32);
        // A port is shared only until one of its users listens.
        let reused = core::mem::take(&mut record.reuses_address);
        (self.check_port(id, source))
            .inspect_err(|_| self.state.record(id).reuses_address = reused)?;
        if let Some(other) = self.state.listeners.get(&service) {
            let why = "the port has a listener for another kind of queue pair";
            ensure(other.transport == transport, EADDRINUSE, why)?;
        } else {
            let address = bareverbs::Address::service(Gid::UNSPECIFIED, service);
            let listener = self.node.listen_for(address, transport, usize::MAX);
            let listener = listener.map_err(with_linux_errno)?;
            let new = Listening {
                listener,
                transport,
            };
            self.state.listeners.insert(service, new);
        }
        let record = self.state.record(id);
        log::info!("listening on {}, port {}", source.host(), source.port());
        record.stage = Stage::Listening;
        record.backlog_room = match backlog as isize {
            backlog @ 1..LONGEST_BACKLOG => backlog,
            _ => LONGEST_BACKLOG,
        };
        Ok(())
    }

    fn listening_on(&self, service: ServiceId) -> impl Iterator<Item = (Id, &Record)> {
        let port = self.state.ports.get(&service);
        let users = port.into_iter().flat_map(|port| &port.users);
        (users.map(|id| (*id, &self.state.ids[id])))
            .filter(|(_, record)| record.stage == Stage::Listening)
    }

    pub(super) fn stop_unused_listener(&mut self, service: ServiceId) {
        if self.listening_on(service).next().is_none()
            && let Some(unused) = self.state.listeners.remove(&service)
        {
            _ = self.node.stop_listening(unused.listener);
        }
    }

    /// Those that find no room stay with the node, which asks their senders to wait.
    pub(super) fn take_requests(&mut self) {
        let mut requests = Vec::new();
        for (&service, listening) in &self.state.listeners {
            let room = self
                .listening_on(service)
                .map(|(_, id)| id.backlog_room)
                .max();
            let mut cm = self.node.verbs_cm();
            let waiting =
                (0..room.unwrap_or(0)).map_while(|_| cm.take_request(listening.listener).ok()?);
            requests.extend(waiting.map(|request| (service, request)));
        }
        for (service, request) in requests {
            if let Err(error) = self.admit(service, request) {
                log::debug!("rejecting a request for {service}: {error}");
                let mut cm = self.node.verbs_cm();
                _ = cm.reject(request, RejectReason::NO_LISTENER, &[]);
                cm.release(request);
            }
        }
    }

    fn admit(&mut self, service: ServiceId, request: CmId) -> Result<()> {
        let cm = self.node.verbs_cm();
        let terms = cm.terms(request)?;
        let private_data = cm.private_data(request, Message::Opening).to_vec();
        let header = IpHeader::parse(&private_data);
        let header = header.filter(|header| self.is_for_us(header, &terms.path));
        let find = |header| {
            self.listening_on(service).find_map(|(id, record)| {
                let ends = record.ends_of(header, &terms.path)?;
                Some((id, record.space, record.transport, ends))
            })
        };
        let found = find(header).or_else(|| find(Some(self.for_host(service, header?)?)));
        let nobody = Error::invalid("nobody listens at the address that it names");
        let (listener, space, transport, [source, destination]) = found.ok_or(nobody)?;
        let inherited = self.state.record(listener);
        inherited.backlog_room -= 1;
        let (type_of_service, ack_timeout) = (inherited.type_of_service, inherited.ack_timeout);

        let id = self.add(space, transport, listener.get().qp_type);
        self.set_source(id, source, Some(terms.path.path.port));
        self.set_destination(id, destination);
        show_path(id, &terms.path);
        self.set_connection(id, request, Stage::Requested);
        let record = self.state.record(id);
        (record.type_of_service, record.ack_timeout) = (type_of_service, ack_timeout);

        let mut event = Event::new(listener, RDMA_CM_EVENT_CONNECT_REQUEST, 0);
        (event.public.id, event.public.listen_id) = (id.pointer(), listener.pointer());
        if transport != Transport::Ud {
            event.public.param.conn = parameters_of(&terms);
        }
        let start = if source.family() == AF_IB {
            0
        } else {
            IpHeader::LEN
        };
        self.post(event.with_data(&private_data[start..]));
        Ok(())
    }

    /// A node that is sent to an address of the host's names the card's. This is its request as it
    /// would have been, if an ID listens at such an address.
    fn for_host(&self, service: ServiceId, mut header: IpHeader) -> Option<IpHeader> {
        let (named, is_shared) = (header.destination, |ip| self.host.shares_address(ip));
        let mut bound = (self.listening_on(service)).filter_map(|(_, id)| Some(id.source?.host()));
        header.destination = bound.find(|&ip| ip.is_ipv4() == named.is_ipv4() && is_shared(ip))?;
        (!is_shared(named)).then_some(header)
    }

    /// Whether a request that came by `path` may name the destination in `header`.
    fn is_for_us(&mut self, header: &IpHeader, path: &PathRecord) -> bool {
        let destination = header.destination;
        self.node.verbs_cm().has_address(path, destination)
            || destination.is_loopback() && path.source == path.destination
            || self.host.shares_address(destination)
    }
}

impl Record {
    /// This side's address and the peer's, if this listener takes the request.
    fn ends_of(&self, header: Option<IpHeader>, path: &PathRecord) -> Option<[Address; 2]> {
        let bound = self.source?;
        let is_any = bound.host().is_unspecified();
        if let Address::Ib { service, .. } = bound {
            let (pkey, gids) = (path.pkey, [path.source, path.destination]);
            let is_here = self.port.is_none_or(|port| port == path.path.port);
            return is_here.then(|| gids.map(|gid| Address::Ib { gid, pkey, service }));
        }
        let header = header?;
        let asked = Address::Ip(SocketAddr::new(header.destination, bound.port()));
        let is_in_family = asked.family() == bound.family() || !self.keeps_to_family(bound);
        (is_any && is_in_family || asked.host() == bound.host())
            .then_some([asked, Address::Ip(header.source)])
    }
}

impl Id {
    /// Gives the ID of a request what its listener has now, as the program collects it.
    pub(super) fn adopt(self, request: Self) -> Result<()> {
        let adopted = self.own_channel().and_then(|own| {
            let own = own.map(|_| Channel::new()).transpose()?;
            self.locked(|cm| {
                let (listener, is_synchronous) = (cm.state.record(self), own.is_some());
                listener.backlog_room += 1;
                let channel = own.or(listener.channel.clone());
                let channel = channel.ok_or(Error::invalid("the channel is destroyed"))?;
                cm.attach(request, channel, is_synchronous);
                request.update(|id| id.context = self.get().context);
                Ok(())
            })
        });
        adopted.inspect_err(|error| {
            log::warn!("a connection request is refused: {error}");
            _ = self.locked(|cm| {
                cm.state.record(self).backlog_room += 1;
                Ok(())
            });
            _ = request.destroy();
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_listen(id: *mut rdma_cm_id, backlog: c_int) -> c_int {
    call::minus_one("rdma_listen", || {
        // SAFETY: the caller's promise.
        let id = unsafe { Id::of(id) }?;
        id.locked(|cm| cm.listen(id, backlog))
    })
}
