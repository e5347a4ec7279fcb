//! One manager with its program, and what each action may and may not do to it.

extern crate std;

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::vec::Vec;

use bareverbs_hal::{Heap, Instant};
use bareverbs_mlx4::{Guid, Lid, Mtu, PKey, PortNumber, Qpn};

use super::invariants::{self, last_words};
use crate::cm::{
    Cm, ConnectionId, Error, ListenerId, Offer, PortSpace, RejectReason, Service, ServiceId, Stage,
    State, Transport,
};
use crate::fuzz::damage;
use crate::path::{AddressVector, Path};
use crate::random::Random;
use crate::wire::cm::attribute;
use crate::wire::{Mad, class};

const fn by_ip(address: IpAddr) -> Service {
    Service::Ip {
        space: PortSpace::Tcp,
        address: SocketAddr::new(address, 7),
    }
}

const BY_ID: Service = Service::Id(ServiceId::new(0x1234));
const BY_IPV4: Service = by_ip(IpAddr::V4(Ipv4Addr::new(10, 0, 0, 2)));
const BY_IPV6: Service = by_ip(IpAddr::V6(Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 2)));
const BY_GID: Service = Service::Gid {
    space: PortSpace::Ib,
    port: 7,
};

/// Both sides listen on all of these.
pub(super) const SERVICES: [(Service, Transport); 6] = [
    (BY_ID, Transport::Rc),
    (BY_ID, Transport::Ud),
    (BY_IPV4, Transport::Rc),
    (BY_IPV6, Transport::Uc),
    (BY_GID, Transport::Xrc),
    (BY_IPV4, Transport::Ud),
];

const PORT_MTU: Mtu = Mtu::Bytes2048;

type Arguments = [u8; 6];

pub(super) struct Side {
    pub(super) cm: Cm,
    lid: u8,
    boots: u8,
    backlog: usize,
    peer: AddressVector,
    listeners: Vec<ListenerId>,
    /// Newest first, each with the state that the program knows of.
    pub(super) held: Vec<(ConnectionId, State)>,
    /// Everything that the peer has sent, arrived or not.
    pub(super) heard: Vec<Mad>,
    pub(super) established: usize,
}

fn boot(lid: u8, boots: u8, slots: usize) -> Cm {
    let mut seed = [lid; 16];
    seed[0] = boots;
    let mut cm = Cm::new(&mut Heap, slots, SERVICES.len(), Random::new(seed)).unwrap();
    cm.set_card(Guid::new(lid.into()), 15);
    cm
}

fn offer(transport: Transport, [qpn, depth, mtu, retries, timeout, _]: Arguments) -> Offer {
    Offer {
        transport,
        qpn: Qpn::new(u32::from(qpn % 4) + 0x40),
        responder_resources: depth % 16,
        initiator_depth: depth / 16,
        mtu: Mtu::from_code(mtu % 8).unwrap_or(PORT_MTU),
        retries: retries ^ 3,
        response_timeout: (timeout ^ 18) % 22,
        ..Offer::default()
    }
}

fn private_data([.., length]: Arguments) -> Vec<u8> {
    (0..length).collect()
}

impl Side {
    pub(super) fn new(lid: u8, slots: usize, backlog: usize) -> Self {
        let mut side = Self {
            cm: boot(lid, 0, slots),
            lid,
            boots: 0,
            backlog,
            peer: AddressVector::to_lid(PortNumber::One, Lid::new((3 - lid).into())),
            listeners: Vec::new(),
            held: Vec::new(),
            heard: Vec::new(),
            established: 0,
        };
        side.relisten(Instant::ZERO);
        side
    }

    pub(super) fn reboot(&mut self) {
        self.boots = self.boots.wrapping_add(1);
        self.cm = boot(self.lid, self.boots, self.cm.slots.len());
        self.held.clear();
        self.listeners.clear();
        self.relisten(Instant::ZERO);
    }

    pub(super) fn relisten(&mut self, now: Instant) {
        for listener in self.listeners.drain(..) {
            self.cm.stop_listening(now, listener);
        }
        let listen =
            |(service, transport)| self.cm.listen(&service, transport, self.backlog).unwrap();
        self.listeners.extend(SERVICES.map(listen));
    }

    fn pick(&self, pick: u8) -> Option<ConnectionId> {
        let at = usize::from(pick).checked_rem(self.held.len())?;
        Some(self.held[at].0)
    }

    fn hold(&mut self, id: ConnectionId) {
        assert!(self.held.iter().all(|held| held.0.index() != id.index()));
        self.held.insert(0, (id, self.cm.state(id)));
    }

    /// The program knows what its own call has done.
    fn note(&mut self, id: ConnectionId) {
        let state = self.cm.state(id);
        let known = &mut self.held.iter_mut().find(|held| held.0 == id).unwrap().1;
        assert!(!matches!(known, State::Closed(_)) || *known == state);
        self.established += usize::from(state == State::Established && *known != state);
        *known = state;
    }

    pub(super) fn open(&mut self, now: Instant, kind: u8, arguments: Arguments) {
        let (service, transport) = SERVICES[usize::from(kind % 64) % SERVICES.len()];
        let unsent = last_words(&self.cm);
        let opened = self.cm.open(
            &service,
            &offer(transport, arguments),
            &private_data(arguments),
        );
        assert_eq!(last_words(&self.cm), unsent);
        let Ok(id) = opened else {
            return;
        };
        self.hold(id);
        if kind < 0x80 {
            self.start(now, id).unwrap();
            self.note(id);
        }
    }

    fn start(&mut self, now: Instant, id: ConnectionId) -> Result<(), Error> {
        let path = Path {
            av: self.peer,
            mtu: Mtu::Bytes4096,
            packet_lifetime: 14,
            ..Path::default()
        };
        let source = match self.cm.slots[self.cm.index(id)?].service {
            Service::Ip { address, .. } => Some(address.ip()),
            _ => None,
        };
        self.cm.start(now, id, &path, source)
    }

    fn accept(&mut self, id: ConnectionId, arguments: Arguments) -> Result<(), Error> {
        let request = self.cm.request(id)?;
        let (offer, asked) = (offer(request.transport, arguments), *request.terms);
        let terms = self.cm.accept(id, &offer, &private_data(arguments))?;
        assert!(terms.path.mtu <= PORT_MTU);
        assert!(
            terms.responder_resources <= offer.responder_resources.min(asked.responder_resources)
        );
        assert!(terms.initiator_depth <= offer.initiator_depth.min(asked.initiator_depth));
        Ok(())
    }

    pub(super) fn advance(&mut self, now: Instant, pick: u8, arguments: Arguments) {
        let taken = self
            .listeners
            .iter()
            .find_map(|&listener| self.cm.take_request(listener));
        if let Some(id) = taken {
            assert_eq!(self.cm.state(id), State::Requested);
            let service = self.cm.slots[id.index()].service;
            assert!(SERVICES.iter().any(|known| known.0 == service));
            return self.hold(id);
        }
        let Some(id) = self.pick(pick) else {
            return;
        };
        let arguments = [arguments[0], arguments[1], 0, 0, 0, arguments[5] % 128];
        match self.cm.state(id) {
            State::Prepared => self.start(now, id),
            State::Requested => self.accept(id, arguments),
            State::Accepted => self.cm.reply(now, id),
            State::Replied => self.cm.confirm(id, &private_data(arguments)),
            // A datagram service has been found, which is all there is to it.
            State::Established if self.cm.slots[id.index()].is_lookup() => Ok(()),
            State::Established | State::DisconnectRequested => {
                self.cm.disconnect(now, id, &private_data(arguments))
            }
            _ => Ok(()),
        }
        .unwrap();
        self.note(id);
    }

    pub(super) fn call(&mut self, now: Instant, pick: u8, arguments: Arguments) {
        let Some(id) = self.pick(pick) else {
            return;
        };
        let (before, data) = (
            invariants::summary(&self.cm, id.index()),
            private_data(arguments),
        );
        let [_, number, call, ..] = arguments;
        let outcome = match call % 9 {
            0 => self.cm.acknowledge(now, id, number % 28, &data),
            1 => self
                .cm
                .reject(now, id, RejectReason::new(number.into()), &data),
            2 => self.cm.disconnect(now, id, &data),
            3 => self.cm.confirm(id, &data),
            4 => self.cm.reply(now, id),
            5 => self.accept(id, arguments),
            6 => self.start(now, id),
            7 => {
                self.cm.data_arrived(id);
                Ok(())
            }
            _ => {
                self.cm.end(now, id);
                assert!(matches!(
                    self.cm.state(id),
                    State::DisconnectSent | State::Closed(_)
                ));
                Ok(())
            }
        };
        assert!(outcome.is_ok() || invariants::summary(&self.cm, id.index()) == before);
        self.note(id);
    }

    pub(super) fn release(&mut self, now: Instant, pick: u8) {
        if let Some(id) = self.pick(pick) {
            self.held.retain(|held| held.0 != id);
            self.cm.release(now, id);
            assert_eq!(self.cm.state(id), State::Vacant);
            assert!(self.cm.private_data(id, Stage::Opening).is_empty());
        }
    }

    pub(super) fn release_all(&mut self, now: Instant) {
        (0..self.held.len()).for_each(|_| self.release(now, 0));
    }

    /// What is queued for the peer.
    pub(super) fn transmit(&mut self, now: Instant) -> Vec<Mad> {
        let (mut mad, mut sent, mut count) = (Mad::default(), Vec::new(), 0);
        let mut unsent = last_words(&self.cm);
        while let Some(av) = self.cm.transmit(now, &mut mad) {
            count += 1;
            assert!(count <= 1 + self.cm.slots.len());
            assert!(mad.header.class == class::CONNECTION && mad.has_known_version());
            unsent.retain(|last| last != zerocopy::IntoBytes::as_bytes(&mad));
            sent.extend(av.same_peer(&self.peer).then_some(mad));
        }
        assert!(unsent.is_empty() && self.cm.deadline() > now);
        sent
    }

    pub(super) fn send(&mut self, now: Instant, to: &mut Self) {
        for mad in self.transmit(now) {
            to.cm.receive(now, &to.peer, &mad, PORT_MTU);
            to.heard.push(mad);
        }
    }

    pub(super) fn forge(&mut self, now: Instant, pick: u8, arguments: Arguments, intruder: bool) {
        let [kind, source, flips @ ..] = arguments;
        let Some(mut mad) = self.heard.iter().rev().nth(usize::from(pick % 16)).copied() else {
            return;
        };
        if kind % 12 != 0 {
            mad.header
                .attribute
                .set(attribute::REQ + u16::from(kind % 12) - 1);
        }
        damage(&mut mad, &flips);
        let mut from = self.peer;
        match source {
            _ if !intruder => {}
            0 => from.port = PortNumber::Two,
            1 => from.pkey = PKey::new(0x8001),
            _ => from.remote_lid = Lid::new(u16::from(source % 16) + 3),
        }
        let others = |side: &Self| -> Vec<_> {
            let indices = side.held.iter().map(|held| held.0.index());
            indices
                .filter(|&index| !side.cm.slots[index].agreement.path.av.same_peer(&from))
                .map(|index| invariants::summary(&side.cm, index))
                .collect()
        };
        let (before, unsent) = (others(self), last_words(&self.cm));
        self.cm.receive(now, &from, &mad, PORT_MTU);
        assert!(
            others(self) == before,
            "one peer has touched another's connection"
        );
        let after = last_words(&self.cm);
        assert!(unsent.iter().all(|last| after.contains(last)));
    }

    /// Every change is reported, and the tables agree with each other.
    pub(super) fn check(&mut self) {
        while let Some(id) = self.cm.next_change() {
            self.note(id);
        }
        for &(id, known) in &self.held {
            assert_eq!(self.cm.state(id), known);
        }
        let held = self.cm.slots.iter().filter(|slot| slot.held);
        assert_eq!(held.count(), self.held.len());
        invariants::check(&self.cm, self.backlog.max(1));
    }
}
