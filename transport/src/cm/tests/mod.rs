//! Two connection managers on a virtual clock, with the test as the cable.

extern crate std;

mod addressing;
mod ending;
mod handshake;
mod strangers;
mod terms;
mod waiting;

use core::time::Duration;
use std::vec::Vec;

use bareverbs_hal::Heap;
use bareverbs_mlx4::{Gid, Lid, PortNumber, Qpn};

use super::*;
use crate::path::Path;
use attribute::{DREP, DREQ, MRA, REJ, REP, REQ, RTU, SIDR_REP, SIDR_REQ};

const SERVICE: Service = Service::Id(ServiceId::new(0x1234));
const CLIENT_LID: u16 = 1;
const SERVER_LID: u16 = 2;
const ACK_DELAY: u8 = 15;

fn boot(lid: u16, connections: usize, seed: u8) -> Cm {
    let random = Random::new([seed; 16]);
    let mut cm = Cm::new(&mut Heap, connections, 4, random).unwrap();
    cm.set_card(Guid::new(lid.into()), ACK_DELAY);
    cm
}

fn from_lid(lid: u16) -> AddressVector {
    AddressVector::to_lid(PortNumber::One, Lid::new(lid))
}

fn path() -> Path {
    let gid = |lid: u16| Gid::from_parts(Gid::DEFAULT_PREFIX, Guid::new(lid.into()));
    let av = AddressVector {
        local_gid: gid(CLIENT_LID),
        remote_gid: gid(SERVER_LID),
        ..from_lid(SERVER_LID)
    };
    Path {
        av,
        local_lid: Lid::new(CLIENT_LID),
        mtu: Mtu::Bytes4096,
        rate: 7,
        packet_lifetime: 14,
    }
}

fn offer(qpn: u32) -> Offer {
    Offer {
        qpn: Qpn::new(qpn),
        ..Offer::default()
    }
}

/// `length` bytes, none of them zero.
fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|at| (at % 255) as u8 + 1).collect()
}

fn drain(cm: &mut Cm, now: Instant) -> Vec<Mad> {
    let mut mad = Mad::default();
    core::iter::from_fn(|| cm.transmit(now, &mut mad).map(|_| mad)).collect()
}

fn kinds(mads: &[Mad]) -> Vec<u16> {
    mads.iter().map(|mad| mad.header.attribute.get()).collect()
}

fn rejection(mads: &[Mad]) -> RejectReason {
    assert_eq!(kinds(mads), [REJ]);
    RejectReason::new(mads[0].body::<crate::wire::cm::Rej>().cause.reason())
}

struct Pair {
    now: Instant,
    client: Cm,
    server: Cm,
    server_mtu: Mtu,
    listener: ListenerId,
}

impl Pair {
    fn new() -> Self {
        Self::listening(&SERVICE, Transport::Rc, 4, 8)
    }

    fn listening(
        service: &Service,
        transport: Transport,
        backlog: usize,
        connections: usize,
    ) -> Self {
        let mut server = boot(SERVER_LID, connections, 2);
        let listener = server.listen(service, transport, backlog).unwrap();
        let client = boot(CLIENT_LID, connections, 1);
        Self {
            now: Instant::ZERO,
            client,
            server,
            server_mtu: Mtu::Bytes4096,
            listener,
        }
    }

    /// The client must send exactly `expected`, which the cable loses.
    #[track_caller]
    fn client_loses(&mut self, expected: &[u16]) -> Vec<Mad> {
        let sent = drain(&mut self.client, self.now);
        assert_eq!(kinds(&sent), expected);
        sent
    }

    #[track_caller]
    fn server_loses(&mut self, expected: &[u16]) -> Vec<Mad> {
        let sent = drain(&mut self.server, self.now);
        assert_eq!(kinds(&sent), expected);
        sent
    }

    /// The client must send exactly `expected`, which arrives.
    #[track_caller]
    fn client_sends(&mut self, expected: &[u16]) -> Vec<Mad> {
        let sent = self.client_loses(expected);
        sent.iter().for_each(|mad| self.deliver_to_server(mad));
        sent
    }

    #[track_caller]
    fn server_sends(&mut self, expected: &[u16]) -> Vec<Mad> {
        let sent = self.server_loses(expected);
        sent.iter().for_each(|mad| self.deliver_to_client(mad));
        sent
    }

    fn deliver_to_server(&mut self, mad: &Mad) {
        self.server
            .receive(self.now, &from_lid(CLIENT_LID), mad, self.server_mtu);
    }

    fn deliver_to_client(&mut self, mad: &Mad) {
        self.client
            .receive(self.now, &from_lid(SERVER_LID), mad, Mtu::Bytes4096);
    }

    fn await_client(&mut self) {
        self.now = self.client.deadline();
    }

    fn await_server(&mut self) {
        self.now = self.server.deadline();
    }

    fn start(&mut self, service: &Service, offer: &Offer, private_data: &[u8]) -> ConnectionId {
        let id = self.client.open(service, offer, private_data).unwrap();
        let source = match service {
            Service::Ip { address, .. } if address.is_ipv4() => "10.0.0.1",
            _ => "fd00::1",
        };
        self.client
            .start(self.now, id, &path(), source.parse().ok())
            .unwrap();
        id
    }

    /// Up to the server's program holding the request.
    fn request(&mut self, offer: &Offer) -> (ConnectionId, ConnectionId) {
        let client = self.start(&SERVICE, offer, &[]);
        self.client_sends(&[REQ]);
        (client, self.server.take_request(self.listener).unwrap())
    }

    fn accept(&mut self, server: ConnectionId, offer: &Offer, private_data: &[u8]) {
        self.server.accept(server, offer, private_data).unwrap();
        self.server.reply(self.now, server).unwrap();
    }

    /// From a request that has reached the server to an established connection.
    fn finish(&mut self, client: ConnectionId, qpn: u32) -> ConnectionId {
        let server = self.server.take_request(self.listener).unwrap();
        self.accept(server, &offer(qpn), &[]);
        self.server_sends(&[REP]);
        self.client.confirm(client, &[]).unwrap();
        self.client_sends(&[RTU]);
        assert_eq!(self.states(client, server), [State::Established; 2]);
        server
    }

    fn connect(&mut self, qpn: u32) -> (ConnectionId, ConnectionId) {
        let client = self.start(&SERVICE, &offer(qpn), &[]);
        self.client_sends(&[REQ]);
        (client, self.finish(client, qpn))
    }

    fn states(&self, client: ConnectionId, server: ConnectionId) -> [State; 2] {
        [self.client.state(client), self.server.state(server)]
    }
}
