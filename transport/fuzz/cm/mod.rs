//! A fuzz target: two connection managers, whose programs, cable and clock follow a script.
//!
//! The first step sizes the tables. Each later one is an action, with its side in the top bit, a
//! byte that picks a connection or a message, and six bytes of arguments.

extern crate std;

mod invariants;
mod side;

use core::time::Duration;
use std::vec::Vec;

use bareverbs_hal::Instant;

use super::{State, timers};
use crate::fuzz::steps;
use side::Side;

const OPEN: u8 = 0;
/// The program takes a request, or does the next thing to a connection.
const ADVANCE: u8 = 1;
/// It makes a call, whatever the state.
const CALL: u8 = 2;
const RELEASE: u8 = 3;
/// The side's queued messages reach the other.
const SEND: u8 = 4;
const LOSE: u8 = 5;
/// An old message comes again, perhaps as another kind or damaged.
const FORGE: u8 = 6;
/// The same, from a third port.
const INTRUDE: u8 = 7;
const WAIT: u8 = 8;
const RELISTEN: u8 = 9;
const REBOOT: u8 = 10;

const SERVER: u8 = 0x80;

/// Says how many connections came up.
pub fn run(input: &[u8]) -> usize {
    let mut script = steps::<8>(input);
    let [slots, backlog, ..] = script.next().unwrap_or_default();
    let mut sides = [1, 2].map(|lid| Side::new(lid, usize::from(slots % 8), (backlog % 6).into()));
    let mut now = Instant::ZERO;
    for [action, pick, arguments @ ..] in script {
        let [side, other] = &mut sides;
        let (side, other) = match action & SERVER {
            0 => (side, other),
            _ => (other, side),
        };
        match (action & !SERVER) % (REBOOT + 1) {
            OPEN => side.open(now, pick, arguments),
            ADVANCE => side.advance(now, pick, arguments),
            CALL => side.call(now, pick, arguments),
            RELEASE => side.release(now, pick),
            SEND => side.send(now, other),
            LOSE => other.heard.extend(side.transmit(now)),
            FORGE => side.forge(now, pick, arguments, false),
            INTRUDE => side.forge(now, pick, arguments, true),
            WAIT => now += timers::duration(pick % 27),
            RELISTEN => side.relisten(now),
            _ => side.reboot(),
        }
        side.check();
        other.check();
    }
    let established = sides.iter().map(|side| side.established).sum();
    recover(now, sides);
    established
}

/// Whatever has happened, every slot comes back and the two can connect.
fn recover(start: Instant, mut sides: [Side; 2]) {
    let mut now = start;
    for side in &mut sides {
        side.release_all(now);
        while side.cm.deadline() != Instant::NEVER {
            now = now.max(side.cm.deadline());
            assert!(now < start + Duration::from_secs(3600));
            side.transmit(now);
        }
        side.transmit(now);
        side.check();
        assert!(side.cm.slots.iter().all(|slot| slot.state == State::Vacant));
    }
    let [client, server] = &mut sides;
    if client.cm.slots.is_empty() {
        return;
    }
    client.open(now, 0, [0; 6]);
    client.send(now, server);
    (0..3).for_each(|_| server.advance(now, 0, [0; 6]));
    server.send(now, client);
    client.advance(now, 0, [0; 6]);
    client.send(now, server);
    let [ours, theirs] = [&*client, &*server].map(|side| {
        assert_eq!(side.cm.state(side.held[0].0), State::Established);
        *side.cm.agreement(side.held[0].0).unwrap()
    });
    assert_eq!(
        (ours.send_psn, ours.receive_psn, ours.path.mtu),
        (theirs.receive_psn, theirs.send_psn, theirs.path.mtu)
    );
}

/// A life for each kind of service, each with the slots to spare and without.
pub fn seeds() -> Vec<Vec<u8>> {
    let step = |action, pick| [action, pick, 0, 0, 0, 0, 0, 0];
    let each = |actions: &[u8]| -> Vec<u8> {
        actions.iter().flat_map(|&action| step(action, 0)).collect()
    };
    let accept = SERVER | ADVANCE;
    let handshake = each(&[SEND, accept, accept, accept, SERVER | SEND, ADVANCE, SEND]);
    let endings = [
        each(&[
            ADVANCE,
            SEND,
            accept,
            SERVER | SEND,
            RELEASE,
            SERVER | RELEASE,
        ]),
        each(&[
            SERVER | FORGE,
            SERVER | INTRUDE,
            FORGE,
            SERVER | CALL,
            RELEASE,
            LOSE,
        ]),
        [
            each(&[REBOOT, OPEN, SEND, SERVER | SEND]),
            step(WAIT, 13).into(),
            handshake.clone(),
        ]
        .concat(),
        [
            each(&[SERVER | REBOOT]),
            std::vec![OPEN, 0, 1, 0, 0, 0, 0, 0],
            handshake.clone(),
        ]
        .concat(),
        each(&[OPEN, OPEN, OPEN, SEND, SERVER | RELISTEN, SERVER | SEND]),
    ];
    let mut seeds = Vec::new();
    for kind in 0..side::SERVICES.len() as u8 {
        for (slots, ending) in [2, 7].into_iter().cycle().skip(kind.into()).zip(&endings) {
            seeds.push([&step(slots, 2)[..], &step(OPEN, kind), &handshake, ending].concat());
        }
    }
    seeds
}

#[test]
fn no_script_of_calls_and_forged_messages_breaks_an_invariant() {
    crate::fuzz::endure(run, &seeds(), 400);
}
