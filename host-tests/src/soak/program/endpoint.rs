//! A datagram endpoint, which calls the next station's and echoes every call that it gets.
//!
//! Datagrams may be lost, doubled and swapped, so each says in its first bytes what it must hold.

use bareverbs::driver::queue::{Destination, Finding, GRH_LEN};
use bareverbs::{
    Address, Buffer, Completion, Connection, ConnectionState, Error, Node, Options, Platform,
    Refused, Request,
};

use super::spare::{Spare, UNTOUCHED, unpack};
use super::verbs::DEPTH;
use crate::soak::ledger::{Work, pattern};
use crate::soak::{Bite, Dice, Feature, Scene};

/// The smallest MTU of any link here.
const LONGEST: usize = 1024;
/// The size of a receive. A few datagrams are too long for it.
const ROOM: usize = 896;
/// After so many moves with no echo, the next station may have another endpoint.
const PATIENCE: u32 = 3;

/// The origin of a call that no station made.
pub(in crate::soak) const STRANGER: u8 = u8::MAX;
const CALL: u8 = 0;
pub(in crate::soak) const ECHO: u8 = 1;
const HEADER: usize = 6;

/// A call from station `origin`, of any length that the link carries.
pub(in crate::soak) fn call(origin: u8, dice: &mut Dice) -> Vec<u8> {
    let len = HEADER + dice.below(LONGEST - HEADER + 1);
    datagram(CALL, origin, dice.below(1 << 16) as u16, len as u16)
}

pub(in crate::soak) fn datagram(kind: u8, origin: u8, key: u16, len: u16) -> Vec<u8> {
    let body = pattern(key.into(), usize::from(len).saturating_sub(HEADER));
    let header = [[kind, origin], key.to_le_bytes(), len.to_le_bytes()];
    [header.as_flattened(), &body].concat()
}

/// Checks what a receive holds, and gives the datagram's kind and origin.
pub(in crate::soak) fn inspect(received: &[u8]) -> (u8, u8) {
    let (route, bytes) = received.split_at(GRH_LEN);
    assert!(
        !route.windows(8).any(|part| part == &UNTOUCHED[..8]),
        "a datagram starts with its buffer's old contents"
    );
    let [kind, origin, a, b, c, d] = bytes.first_chunk().copied().unwrap_or_default();
    let [key, len] = [[a, b], [c, d]].map(u16::from_le_bytes);
    let is_intact = bytes == datagram(kind, origin, key, len);
    assert!(is_intact, "a datagram arrived damaged");
    (kind, origin)
}

pub(in crate::soak) struct Endpoint<P: Platform> {
    pub(in crate::soak) connection: Connection<P>,
    pub(in crate::soak) number: usize,
    station: u8,
    pub(super) spare: Vec<Spare>,
    unanswered_moves: u32,
    /// Datagrams that it has dropped.
    too_long: u32,
}

impl<P: Platform> Endpoint<P> {
    pub(super) fn open(node: &mut Node<P>, station: u8, scene: &mut Scene) -> Result<Self, Error> {
        let depth = DEPTH as u32;
        let options = Options::datagram().send_depth(depth).receive_depth(depth);
        let connection = node.open(&options)?;
        let sends = node.buffer(DEPTH * LONGEST)?.into_chunks(LONGEST)?;
        let receives = node.buffer(DEPTH * ROOM)?.into_chunks(ROOM)?;
        let mut endpoint = Self {
            connection,
            number: scene.ledger.open(),
            station,
            spare: sends.map(Spare::new).collect(),
            unanswered_moves: PATIENCE,
            too_long: 0,
        };
        scene.ledger.connected(endpoint.number, scene.journal.now);
        receives.for_each(|buffer| endpoint.post_receive(buffer, scene));
        Ok(endpoint)
    }

    pub(super) fn is_open(&self, node: &Node<P>) -> bool {
        let state = node.connection_state(&self.connection);
        self.is_free(node) || state == Ok(ConnectionState::Connecting)
    }

    /// Whether it is open, and no look-up is under way.
    fn is_free(&self, node: &Node<P>) -> bool {
        use ConnectionState::*;
        let state = node.connection_state(&self.connection);
        matches!(state, Ok(Idle | Connected | LookupFailed(_)))
    }

    pub(super) fn make_move(
        &mut self,
        node: &mut Node<P>,
        next: Address,
        scene: &mut Scene,
    ) -> Result<(), Error> {
        self.count_long_datagrams(node, scene);
        if self.unanswered_moves >= PATIENCE && self.is_free(node) {
            node.connect(&self.connection, next, b"")?;
            self.unanswered_moves = 0;
        } else if let Ok(destination) = node.destination(&self.connection) {
            self.send(&call(self.station, &mut scene.dice), &destination, scene);
            self.unanswered_moves += 1;
        } else if self.is_free(node) {
            self.unanswered_moves = PATIENCE;
        }
        Ok(())
    }

    fn count_long_datagrams(&mut self, node: &Node<P>, scene: &mut Scene) {
        let qp = self.connection.id().qp();
        let diagnosis = node.device().diagnose(self.connection.queues(), qp);
        for finding in diagnosis.iter().flat_map(|one| one.findings()) {
            if let &Finding::TooLong(count) = finding {
                let new = count - std::mem::replace(&mut self.too_long, count);
                scene.journal.tally.count(Bite::LongDatagram, new.into());
            }
        }
    }

    fn send(&mut self, bytes: &[u8], to: &Destination, scene: &mut Scene) {
        let Some(spare) = self.spare.pop_if(|one| one.0.capacity() == LONGEST) else {
            return;
        };
        let mut buffer = spare.take();
        buffer.set(bytes).unwrap();
        let (address, id) = (buffer.as_ptr().addr(), scene.ledger.next_id(self.number));
        match self.connection.post(Request::send(buffer).to(to).id(id)) {
            Ok(()) => scene.ledger.posted(self.number, address, Work::Datagram),
            Err(Refused { value, .. }) => self.spare.push(Spare::new(value)),
        }
    }

    fn post_receive(&mut self, buffer: Buffer, scene: &mut Scene) {
        let buffer = Spare::new(buffer).0;
        let address = buffer.as_ptr().addr();
        match self.connection.receive(buffer) {
            Ok(()) => scene.ledger.posted_receive(self.number, address),
            Err(Refused { value, .. }) => self.spare.push(Spare::new(value)),
        }
    }

    /// Says whether an echo has arrived.
    pub(super) fn poll(&mut self, node: &Node<P>, scene: &mut Scene) -> bool {
        let mut heard = false;
        while let Some(completion) = self.connection.poll() {
            if !completion.is_receive() {
                (self.spare).push(Spare::from_request(self.number, completion, scene));
                continue;
            }
            heard |= completion.status().is_ok() && self.read(node, &completion, scene);
            let (buffer, _) = unpack(self.number, completion, scene);
            scene.ledger.pass_over_receives(self.number, &buffer);
            scene.ledger.returned(self.number, &buffer);
            self.post_receive(buffer, scene);
        }
        heard
    }

    /// Echoes a call, or says that it is an echo.
    fn read(&mut self, node: &Node<P>, completion: &Completion, scene: &mut Scene) -> bool {
        let received = completion.buffer().expect("a request kept its buffer");
        let (kind, origin) = inspect(received);
        if kind == ECHO {
            let is_ours = origin == self.station;
            // After a fault, another station may have the address that the call came from.
            assert!(is_ours || !scene.ledger.is_calm(), "an echo went astray");
            scene.journal.note_if(is_ours, Feature::Datagram);
            self.unanswered_moves = 0;
            return is_ours;
        }
        scene.journal.bite_if(origin == STRANGER, Bite::Stranger);
        if let Ok(sender) = node.sender(&self.connection, completion) {
            let echo = [&[ECHO], &received[GRH_LEN + 1..]].concat();
            self.send(&echo, &sender, scene);
        }
        false
    }
}
