//! The subnet administrator's answers, as its client reads them.
//!
//! A step asks a question, lets time pass, or answers a query: rightly, then damaged.

extern crate std;

use core::task::Poll;
use core::time::Duration;
use std::vec::Vec;

use bareverbs_hal::Instant;
use bareverbs_mlx4::{Gid, Guid, Lid, Mtu, PKey, PortNumber, QKey};

use super::{damage, steps};
use crate::path::{AddressVector, LocalPort, Path};
use crate::random::Random;
use crate::sa::{Client, Error, Join};
use crate::wire::sa::{MemberRecord, Message, PathRecord, Selected, attribute};
use crate::wire::{Mad, status, view_mut};

const PATH: u8 = 0;
const JOIN: u8 = 1;
const ANSWER: u8 = 2;
const LEAVE: u8 = 3;
const WAIT: u8 = 4;
const REREGISTER: u8 = 5;
const STRANGER: u8 = 6;

const MANAGER: Lid = Lid::new(1);
const MTU: Mtu = Mtu::Bytes2048;
/// More than the client's table holds.
const NAMES: u8 = 20;

fn gid(prefix: u64, number: u8) -> Gid {
    Gid::from_parts(prefix, Guid::new((number % NAMES).into()))
}

fn answer(mut mad: Mad) -> Mad {
    let is_path = mad.header.attribute == attribute::PATH_RECORD;
    let (record, mtu) = (&mut mad.body_mut::<Message>().record, Selected::exactly(5));
    if is_path {
        let record: &mut PathRecord = view_mut(record);
        record.destination_lid.set(3);
        record.quality.set_mtu(mtu);
    } else {
        let record: &mut MemberRecord = view_mut(record);
        (record.lid, record.mtu) = (0xc000.into(), mtu);
    }
    mad.respond(status::OK);
    mad
}

fn check(found: Poll<Result<Path, Error>>, to: Gid) -> usize {
    let Poll::Ready(Ok(path)) = found else {
        return 0;
    };
    let lid = path.av.remote_lid;
    assert!(path.av.remote_gid == to && path.mtu <= MTU);
    assert!(if to.is_multicast() {
        lid.is_multicast()
    } else {
        lid.is_unicast()
    });
    1
}

fn drain(client: &mut Client, now: Instant, queries: &mut Vec<Mad>) {
    let (mut mad, before) = (Mad::default(), queries.len());
    while let Some(av) = client.transmit(now, &mut mad) {
        assert!(av.remote_lid == MANAGER && mad.has_known_version() && !mad.is_response());
        queries.push(mad);
        assert!(queries.len() - before <= NAMES.into());
    }
    assert!(client.deadline() > now);
}

pub(super) fn run(input: &[u8]) -> usize {
    let mut client = Client::for_tests(Random::new([1; 16]));
    client.set_port(Some(LocalPort {
        number: PortNumber::One,
        lid: Lid::new(2),
        gid: gid(Gid::DEFAULT_PREFIX, 2),
        pkey: PKey::DEFAULT,
        mtu: MTU,
        manager_lid: MANAGER,
        manager_service_level: 0,
    }));
    let (mut now, mut queries, mut found) = (Instant::ZERO, Vec::new(), 0);
    for [action, which, flips @ ..] in steps::<8>(input) {
        let (port, group) = (
            gid(Gid::DEFAULT_PREFIX, which),
            gid(0xff12_401b_ffff << 16, which),
        );
        match action % (STRANGER + 1) {
            PATH => found += check(client.path(now, port), port),
            JOIN => {
                let how = match which % NAMES {
                    0 => Join::Broadcast,
                    other => {
                        Join::Creating(PKey::DEFAULT, (other % 2 == 0).then_some(QKey::new(1)))
                    }
                };
                found += check(
                    client.join(now, group, how).map_ok(|group| group.path),
                    group,
                );
            }
            LEAVE => client.leave_unless(&|gid| gid != group),
            WAIT => now += Duration::from_millis(u64::from(which) * 20),
            REREGISTER => client.reregister(),
            action => {
                let Some(&query) = queries.iter().rev().nth(usize::from(which % 32)) else {
                    continue;
                };
                let (mut mad, deadline) = (answer(query), client.deadline());
                damage(&mut mad, &flips);
                let from = if action == ANSWER {
                    MANAGER
                } else {
                    Lid::new(9)
                };
                client.receive(&AddressVector::to_lid(PortNumber::One, from), &mad);
                assert!(action == ANSWER || client.deadline() == deadline);
            }
        }
        drain(&mut client, now, &mut queries);
    }
    // Every question but a join is settled in the end, answered or not.
    client.leave_unless(&|_| false);
    let limit = now + Duration::from_secs(60);
    while client.deadline() != Instant::NEVER {
        now = client.deadline();
        assert!(now < limit);
        drain(&mut client, now, &mut queries);
    }
    found
}

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let script = |steps: &[[u8; 2]]| {
        let padded = |&[action, which]: &[u8; 2]| [action, which, 4, 0, 70, 0, 100, 0];
        steps.iter().flat_map(padded).collect()
    };
    let join = |group| [[JOIN, group], [ANSWER, 0], [JOIN, group]];
    std::vec![
        script(&[[PATH, 3], [STRANGER, 0], [WAIT, 20], [ANSWER, 1], [PATH, 3]]),
        script(
            &[
                join(0),
                join(1),
                join(2),
                [[LEAVE, 1], [ANSWER, 0], [REREGISTER, 0]]
            ]
            .concat()
        ),
        script(&(0..NAMES).flat_map(join).collect::<Vec<_>>()),
        script(
            &(0..NAMES)
                .flat_map(|to| [[PATH, to], [ANSWER, 0], [PATH, to]])
                .collect::<Vec<_>>()
        ),
    ]
}
