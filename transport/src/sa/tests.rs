extern crate std;

use std::vec::Vec;

use bareverbs_mlx4::{Guid, Lid, Mtu, PKey, PortNumber};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::wire::sa::{MemberRecord, Message, PathQuality, PathRecord, Selected};
use crate::wire::{method, view_mut};

const GROUP: Gid = Gid::from_parts(0xff12_401b_ffff_0000, Guid::new(1));
const MAX_GROUPS: usize = 12;
const START: Instant = Instant::ZERO;
const PORT: LocalPort = LocalPort {
    number: PortNumber::One,
    lid: Lid::new(5),
    gid: gid(5),
    pkey: PKey::DEFAULT,
    mtu: Mtu::Bytes2048,
    manager_lid: Lid::new(1),
    manager_service_level: 0,
};

const fn gid(guid: u64) -> Gid {
    Gid::from_parts(Gid::DEFAULT_PREFIX, Guid::new(guid))
}

fn client(seed: u8) -> Client {
    let mut client = Client::for_tests(Random::new([seed; 16]));
    client.set_port(Some(PORT));
    client
}

fn queries(client: &mut Client, now: Instant) -> Vec<(AddressVector, Mad)> {
    let mut mad = Mad::default();
    core::iter::from_fn(|| client.transmit(now, &mut mad).map(|av| (av, mad))).collect()
}

#[track_caller]
fn query(client: &mut Client, now: Instant) -> (AddressVector, Mad) {
    let sent = queries(client, now);
    assert_eq!(sent.len(), 1);
    sent[0]
}

/// Answers with a record that leads to `lid`.
fn answer(client: &mut Client, (av, mut mad): (AddressVector, Mad), status: u16, lid: u16) {
    let mtu = Selected::exactly(Mtu::Bytes4096.code());
    let is_path = mad.header.attribute == sa::attribute::PATH_RECORD;
    let record = &mut mad.body_mut::<Message>().record;
    if is_path {
        let record: &mut PathRecord = view_mut(record);
        (record.destination_lid, record.quality) = (lid.into(), PathQuality::new().with_mtu(mtu));
    } else {
        let record: &mut MemberRecord = view_mut(record);
        (record.lid, record.mtu) = (lid.into(), mtu);
    }
    mad.respond(status);
    client.receive(&av, &mad);
}

fn lid_of(client: &mut Client, now: Instant, guid: u64) -> Poll<Result<u16, Error>> {
    client
        .path(now, gid(guid))
        .map_ok(|path| path.av.remote_lid.get())
}

#[test]
fn equal_questions_share_a_query_whose_answer_is_kept_briefly() {
    let mut client = client(1);
    assert!(client.path(START, gid(7)).is_pending() && client.path(START, gid(7)).is_pending());
    let asked = query(&mut client, START);
    answer(&mut client, asked, status::OK, 7);
    let late = START + PATH_LIFETIME * 3;
    assert_eq!(
        client.path(late, gid(7)).map_ok(|path| path.mtu),
        Poll::Ready(Ok(PORT.mtu))
    );
    assert_eq!(
        lid_of(&mut client, late + PATH_LIFETIME, 7),
        Poll::Ready(Ok(7))
    );
    assert_eq!(client.deadline(), Instant::NEVER);
    assert!(client.path(late + PATH_LIFETIME * 2, gid(7)).is_pending());
}

#[test]
fn dropped_busy_and_unserved_queries_back_off_with_jitter_and_then_fail() {
    let waits = [1, 2].map(|seed| {
        let (mut client, mut now, mut waits) = (client(seed), START, Vec::new());
        while client.path(now, gid(7)).is_pending() {
            if let Some(&asked) = queries(&mut client, now).first() {
                if let Some(&code) = [status::BUSY, status::UNSUPPORTED].get(waits.len() % 3) {
                    answer(&mut client, asked, code, 0);
                }
                waits.push(client.deadline().since(now));
                now = client.deadline();
            }
        }
        assert_eq!(client.path(now, gid(7)), Poll::Ready(Err(Error::NoAnswer)));
        assert!(
            client
                .path(now + Duration::from_nanos(1), gid(7))
                .is_pending()
        );
        waits
    });
    assert_eq!(waits[0].len(), usize::from(ATTEMPTS));
    for (attempt, (&one, &other)) in waits[0].iter().zip(&waits[1]).enumerate() {
        let least = LONGEST_WAIT.min(FIRST_WAIT * (1 << attempt));
        assert!((least..least * 3 / 2).contains(&one) && one != other);
    }
}

#[test]
fn an_answer_that_nobody_came_for_is_asked_anew() {
    for status in [status::OK, sa::status::NO_RECORDS] {
        let mut client = client(1);
        _ = client.path(START, gid(7));
        let asked = query(&mut client, START);
        answer(&mut client, asked, status, 7);
        let later = START + Duration::from_secs(60);
        assert!(client.path(later, gid(7)).is_pending());
        let asked = query(&mut client, later);
        answer(&mut client, asked, status::OK, 8);
        assert_eq!(lid_of(&mut client, later, 7), Poll::Ready(Ok(8)));
    }
}

#[test]
fn each_kind_of_bad_answer_has_its_own_error() {
    let cases = [
        (sa::status::NO_RECORDS, 7, Error::NoSuchRecord),
        (sa::status::INVALID_REQUEST, 7, Error::Refused(0x0200)),
        (status::OK, 0xc000, Error::BadRecord),
    ];
    for (status, lid, error) in cases {
        let mut client = client(1);
        _ = client.path(START, gid(7));
        let asked = query(&mut client, START);
        answer(&mut client, asked, status, lid);
        assert_eq!(client.path(START, gid(7)), Poll::Ready(Err(error)));
    }
}

#[test]
fn a_new_manager_is_followed_and_late_or_repeated_answers_are_ignored() {
    let mut client = client(1);
    _ = client.path(START, gid(7));
    let old = query(&mut client, START);
    client.set_port(Some(LocalPort {
        manager_lid: Lid::new(2),
        ..PORT
    }));
    let new = query(&mut client, START);
    assert_eq!((old.0.remote_lid.get(), new.0.remote_lid.get()), (1, 2));
    answer(&mut client, (new.0, old.1), status::OK, 6);
    answer(&mut client, (old.0, new.1), status::OK, 6);
    assert!(client.path(START, gid(7)).is_pending());
    answer(&mut client, new, status::OK, 7);
    answer(&mut client, new, status::OK, 8);
    assert_eq!(lid_of(&mut client, START, 7), Poll::Ready(Ok(7)));
}

#[test]
fn questions_that_nobody_comes_for_give_way_to_those_that_are_wanted() {
    let (mut client, mut now) = (client(1), START);
    for guid in 2..100 {
        now += Duration::from_millis(1);
        _ = (client.path(now, gid(1)), client.path(now, gid(guid)));
    }
    for asked in queries(&mut client, now) {
        answer(&mut client, asked, status::OK, 7);
    }
    assert_eq!(
        [1, 99].map(|guid| lid_of(&mut client, now, guid)),
        [Poll::Ready(Ok(7)); 2]
    );
}

#[test]
fn a_group_is_joined_again_on_request_until_it_is_left() {
    let mut client = client(1);
    assert!(client.join(START, GROUP, Join::Broadcast).is_pending());
    for lid in [0xc000, 0xc001] {
        let asked = query(&mut client, START);
        assert_eq!(asked.1.header.method, method::SET);
        answer(&mut client, asked, status::OK, lid);
        let joined = client
            .join(START, GROUP, Join::Broadcast)
            .map_ok(|group| group.path.av.remote_lid.get());
        assert_eq!(joined, Poll::Ready(Ok(lid)));
        client.reregister();
    }
    client.leave_unless(&|_| false);
    let asked = query(&mut client, START);
    assert_eq!(asked.1.header.method, method::DELETE);
    answer(&mut client, asked, status::OK, 0xc001);
    client.reregister();
    assert_eq!(client.deadline(), Instant::NEVER);
}

#[test]
fn a_group_is_made_like_the_present_managers_broadcast_group() {
    let (mut client, qkey) = (client(1), QKey::new(7));
    let other = Gid::from_parts(GROUP.prefix(), Guid::new(2));
    let of_another_partition = Gid::from_parts(0xff12_401b_8001_0000, Guid::new(1));
    _ = client.join(START, of_another_partition, Join::Broadcast);
    let refused = query(&mut client, START);
    answer(&mut client, refused, sa::status::NO_RECORDS, 0);
    _ = client.join(START, other, Join::Creating(PKey::DEFAULT, None));
    _ = client.join(START, GROUP, Join::Broadcast);
    for rate in [7, 3] {
        let mut broadcast = query(&mut client, START);
        assert!(client.deadline() > START);
        let record: &mut MemberRecord = view_mut(&mut broadcast.1.body_mut::<Message>().record);
        record.rate = Selected::exactly(rate);
        record.qkey.set(qkey.get());
        answer(&mut client, broadcast, status::OK, 0xc000);
        let mut creation = query(&mut client, START).1;
        let record: &mut MemberRecord = view_mut(&mut creation.body_mut::<Message>().record);
        assert_eq!(
            (record.group, record.rate.value(), record.qkey.get()),
            (other.octets(), rate, qkey.get())
        );
        client.leave_unless(&|gid| gid != of_another_partition);
        client.reregister();
    }
}

#[test]
fn a_programs_group_is_joined_with_the_components_that_rdma_cm_gives() {
    let mut client = client(1);
    _ = client.join(START, GROUP, Join::Broadcast);
    let broadcast = query(&mut client, START);
    answer(&mut client, broadcast, status::OK, 0xc000);
    let other = Gid::from_parts(GROUP.prefix(), Guid::new(2));
    _ = client.join(
        START,
        other,
        Join::Creating(PKey::DEFAULT, Some(QKey::new(7))),
    );
    let join = query(&mut client, START).1;
    assert_eq!(join.body::<Message>().components.get(), 0x1_30c7);
}

#[test]
fn memberships_leave_room_for_paths() {
    let mut client = client(1);
    let mut join = |guid| {
        client.join(
            START,
            Gid::from_parts(GROUP.prefix(), Guid::new(guid)),
            Join::Broadcast,
        )
    };
    assert!((0..MAX_GROUPS as u64).all(|guid| join(guid).is_pending()));
    assert_eq!(join(99), Poll::Ready(Err(Error::TooManyGroups)));
    _ = client.path(START, gid(7));
    assert_eq!(queries(&mut client, START).len(), MAX_GROUPS + 1);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_record_gives_an_error_or_a_usable_address(mut record in any::<[u8; 200]>(), mtu in 0..7u8) {
        view_mut::<PathRecord, _>(&mut record).quality.set_mtu(Selected::exactly(mtu));
        view_mut::<MemberRecord, _>(&mut record).mtu = Selected::exactly(mtu);
        let mut client = client(1);
        _ = (client.path(START, gid(7)), client.join(START, GROUP, Join::Broadcast));
        for (av, mut mad) in queries(&mut client, START) {
            mad.body_mut::<Message>().record = record;
            mad.respond(status::OK);
            client.receive(&av, &mad);
        }
        let path = client.path(START, gid(7)).map_ok(|path| path.av.remote_lid.is_unicast() && path.mtu <= PORT.mtu);
        let group = client.join(START, GROUP, Join::Broadcast).map_ok(|group| group.path.av.remote_lid.is_multicast());
        for outcome in [path, group] {
            prop_assert!(matches!(outcome, Poll::Ready(Ok(true) | Err(Error::BadRecord))));
        }
    }
}
