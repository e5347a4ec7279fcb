//! Datagrams on InfiniBand: the program's own, and management's.

use bareverbs_mlx4::{Gid, MAD_BYTES, PKey};

use super::rig::*;
use crate::fixture::subnet_request;

fn global_path(from: &End<'_>, to: &End<'_>) -> Path {
    let gid = |end: &End<'_>| end.device.port(PORT).unwrap().gid;
    to.path().global(
        Global::new(0, gid(from), gid(to))
            .traffic_class(0xab)
            .flow_label(0xcdef1),
    )
}

#[test]
fn a_datagram_of_a_full_mtu_arrives_after_the_room_for_its_header_and_names_its_sender() {
    for card_type in CardType::ALL {
        let sim = Simulation::new(1);
        let ([mut a, mut b], _) = linked(&sim, card_type);
        let (qa, qb) = (
            a.qp(&QpOptions::datagram(PORT, QKEY)),
            b.qp(&QpOptions::datagram(PORT, QKEY)),
        );
        let mtu = a.device.port(PORT).unwrap().mtu.bytes();
        for path in [b.path().service_level(5), global_path(&a, &b)] {
            let there = Destination::new(&a.pd, &path, qb.number(), QKEY);
            (0..2).for_each(|id| b.receive(qb, id, GRH_LEN + mtu));
            let full = a.holding(&pattern(1, mtu));
            a.post(qa, Request::send(full).to(&there));
            a.post(qa, Request::send(&[7; 60]).immediate(3).to(&there));
            assert_eq!(b.bytes(0)[GRH_LEN..], pattern(1, mtu));
            let short = b.done(1);
            let (bytes, sender) = (short.buffer().unwrap(), short.sender());
            assert_eq!(
                (&bytes[GRH_LEN..], short.immediate()),
                (&[7; 60][..], Some(3))
            );
            assert_eq!(
                (sender.qpn(), sender.lid(), sender.service_level()),
                (qa.number(), a.lid, path.service_level)
            );
            assert_eq!(sender.is_global(), path.global.is_some());
            if let Some(global) = path.global {
                assert_eq!(
                    (&bytes[..4], &bytes[8..24]),
                    (&[0x6a, 0xbc, 0xde, 0xf1][..], &global.source.octets()[..])
                );
            }
        }
    }
}

#[test]
fn only_the_current_key_gets_a_datagram_through() {
    let sim = Simulation::new(2);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let (qa, qb) = (
        a.qp(&QpOptions::datagram(PORT, QKEY)),
        b.qp(&QpOptions::datagram(PORT, QKEY)),
    );
    b.run(|device, _| device.set_qp_qkey(qb, QKey::new(2)));
    (0..2).for_each(|id| b.receive(qb, id, 64));
    for (qkey, bytes) in [(QKEY, b"old"), (QKey::new(2), b"new")] {
        a.post(
            qa,
            Request::send(bytes).to(&Destination::new(&a.pd, &b.path(), qb.number(), qkey)),
        );
    }
    assert_eq!((&b.bytes(0)[GRH_LEN..], b.rest()), (&b"new"[..], vec![]));
}

#[test]
fn a_group_reaches_its_members_until_they_leave_or_are_destroyed() {
    let sim = Simulation::new(3);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let group: Gid = "ff12:401b::1".parse().unwrap();
    let (sender, members) = (
        a.qp(&QpOptions::datagram(PORT, QKEY)),
        [(); 3].map(|()| b.qp(&QpOptions::datagram(PORT, QKEY))),
    );
    let path = Path::infiniband(PORT, Lid::FIRST_MULTICAST).global(Global::new(
        0,
        a.device.port(PORT).unwrap().gid,
        group,
    ));
    let everyone = Destination::new(&a.pd, &path, Qpn::MULTICAST, QKEY);
    for (id, member) in (0..).zip(members) {
        b.run(|device, _| device.attach_multicast(member.number(), group));
        (0..2).for_each(|_| b.receive(member, id, 64));
    }
    a.post(sender, Request::send(b"all").to(&everyone));
    assert_eq!(b.rest().len(), 3);
    b.run(|device, _| device.detach_multicast(members[0].number(), group));
    b.run(|device, _| device.destroy_qp(members[1]));
    a.post(sender, Request::send(b"one").to(&everyone));
    assert_eq!(
        b.rest(),
        [(2, Ok(()), true), (1, Err(Failure::Flushed), true)]
    );
}

#[test]
fn a_failed_datagram_stops_only_the_send_queue_and_that_can_be_resumed() {
    let sim = Simulation::new(4);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let (qa, qb) = (
        a.qp(&QpOptions::datagram(PORT, QKEY)),
        b.qp(&QpOptions::datagram(PORT, QKEY)),
    );
    let (to_b, to_a) = (
        Destination::new(&a.pd, &b.path(), qb.number(), QKEY),
        Destination::new(&b.pd, &a.path(), qa.number(), QKEY),
    );
    let nonsense = Segment::new(0, 8, bareverbs_mlx4::LocalKey::new(0xdead_0000));
    // SAFETY: no region has this key, so the card touches nothing.
    unsafe { a.set.post_raw(qa, Request::send(nonsense).to(&to_b)) }.unwrap();
    a.post(qa, Request::send(()).to(&to_b).id(1));
    assert_eq!(a.next().status(), Err(Failure::LocalProtection));
    assert_eq!(
        refusal(a.set.post(qa, Request::send(()).to(&to_b))),
        PostError::Closed
    );
    a.run(|device, _| device.resume_qp(qa));
    assert_eq!(a.rest(), [(1, Err(Failure::Flushed), false)]);

    a.receive(qa, 2, 64);
    b.receive(qb, 2, 64);
    b.post(qb, Request::send(b"in").to(&to_a).id(2));
    assert_eq!(a.bytes(2)[GRH_LEN..], *b"in");
    a.post(qa, Request::send(b"out").to(&to_b).id(3));
    a.done(3);
}

pub(super) fn general_mad(seed: u8) -> [u8; MAD_BYTES] {
    let mut mad: [u8; MAD_BYTES] = pattern(seed, MAD_BYTES).try_into().unwrap();
    mad[..4].copy_from_slice(&[1, 7, 2, 3]);
    mad
}

pub(super) fn next_mad(end: &mut End<'_>, mads: &mut MadQueues<SimPlatform>) -> ReceivedMad {
    end.sim
        .run_until(std::time::Duration::from_secs(1), |_| mads.receive())
        .expect("a datagram")
}

#[test]
fn management_datagrams_cross_the_cable_on_both_queue_pairs_of_every_card() {
    for card_type in CardType::ALL {
        let sim = Simulation::new(5);
        let ([mut a, mut b], _) = linked(&sim, card_type);
        let [mut ours, mut theirs] =
            [&mut a, &mut b].map(|end| end.run(|device, _| device.open_management(4)));
        // More than there are buffers or entries.
        for round in 0..40 {
            let path = if round % 2 == 0 {
                b.path().service_level(3)
            } else {
                global_path(&a, &b)
            };
            let mad = general_mad(round);
            ours.send(
                MadQp::General,
                &path,
                Qpn::GENERAL_SERVICES,
                QKey::GENERAL_SERVICES,
                PKey::DEFAULT,
                &mad,
            )
            .unwrap();
            let got = next_mad(&mut b, &mut theirs);
            assert_eq!(
                (got.bytes, got.qp, got.port, got.grh.is_some()),
                (mad, MadQp::General, PORT, path.global.is_some())
            );
            assert_eq!(
                (
                    got.sender.lid(),
                    got.sender.qpn(),
                    got.sender.service_level()
                ),
                (a.lid, Qpn::GENERAL_SERVICES, path.service_level)
            );
            assert_eq!((ours.receive().is_none(), ours.sending()), (true, 0));
        }

        let mut directed = subnet_request(1, 0x11, 0);
        (directed[1], directed[6], directed[7], directed[129]) = (0x81, 1, 1, 1);
        directed[32..36].fill(0xff);
        for (lid, from, mad) in [
            (b.lid, a.lid, subnet_request(1, 0x11, 0)),
            (Lid::PERMISSIVE, Lid::PERMISSIVE, directed),
        ] {
            ours.send(
                MadQp::Subnet,
                &Path::infiniband(PORT, lid),
                Qpn::SUBNET_MANAGEMENT,
                QKey::new(0),
                PKey::DEFAULT,
                &mad,
            )
            .unwrap();
            let got = next_mad(&mut b, &mut theirs);
            assert_eq!(
                (got.bytes, got.qp, got.sender.lid()),
                (mad, MadQp::Subnet, from)
            );
        }
        assert!(matches!(
            a.device.open_management(4),
            Err(Error::Invalid(_))
        ));
        drop(ours);
        a.finish();
    }
}

/// In the simulator packets flow either way, so only the mailbox shows this.
#[test]
fn subnet_management_alone_is_scheduled_on_its_own_lane() {
    const SCHEDULE: usize = 0x40;
    let sim = Simulation::new(5);
    let ([mut a, _b], _) = linked(&sim, CardType::ConnectX3);
    let commands = crate::fixture::commands_during(&a.card.clone(), || {
        a.run(|device, _| device.open_management(4));
    });
    let schedules: Vec<u8> = commands
        .iter()
        .filter(|command| command.opcode == bareverbs_sim::Opcode::INIT2RTR_QP)
        .map(|command| command.input[SCHEDULE])
        .collect();
    assert_eq!(schedules, [0x3f, 0x83]);
}

#[test]
fn management_that_sends_faster_than_it_polls_is_told_to_wait() {
    let sim = Simulation::new(6);
    let ([mut a, b], _) = linked(&sim, CardType::ConnectX3);
    let mut mads = a.run(|device, _| device.open_management(2));
    let send = |mads: &mut MadQueues<_>| {
        mads.send(
            MadQp::General,
            &b.path(),
            Qpn::GENERAL_SERVICES,
            QKey::GENERAL_SERVICES,
            PKey::DEFAULT,
            &general_mad(0),
        )
    };
    for _ in 0..20 {
        assert_eq!(
            [(); 3].map(|()| send(&mut mads)),
            [Ok(()), Ok(()), Err(PostError::Full)]
        );
        a.idle();
        assert!(mads.receive().is_none());
    }
}
